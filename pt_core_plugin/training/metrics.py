"""Metrics over a whole epoch. pytorch-tabular averages them over batches, and ignores their parameters."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torchmetrics.functional
from torch import Tensor

_PROBABILITY_METRICS = ("auroc", "average_precision", "calibration_error", "hinge_loss")
_MICRO_AVERAGED_METRICS = ("accuracy", "exact_match", "hamming_distance")
_MULTICLASS_PARAMETERS = {"task", "average", "top_k", "num_classes"}


@dataclass
class Metric:
    """A function of predictions and targets, with its keyword `parameters`."""

    function: Callable[..., Tensor]
    parameters: dict[str, Any]
    takes_probabilities: bool

    @property
    def name(self) -> str:
        return get_metric_name(self.function)

    def compute(self, output: Tensor, target: Tensor, class_counts: Sequence[int]) -> list[float]:
        """Returns the metric of each target. `output` has logits, or regression values if `class_counts` is empty."""
        if class_counts:
            pairs = zip(output.split(list(class_counts), dim=1), target.t(), strict=True)
            return [self._compute_for_classes(logits, labels) for logits, labels in pairs]
        if self.name == "mean_squared_log_error":
            output, target = output.clamp(min=0), target.clamp(min=0)
        pairs = zip(output.t().contiguous(), target.t().contiguous(), strict=True)
        return [float(self.function(predictions, values, **self.parameters)) for predictions, values in pairs]

    def _compute_for_classes(self, logits: Tensor, labels: Tensor) -> float:
        """Defaults to the binary form or the macro average. torchmetrics' own default makes F1 equal the accuracy."""
        explicit = getattr(self.function, "keywords", {}) | self.parameters
        defaults: dict[str, Any] = {"task": "multiclass", "num_classes": logits.shape[1]}
        if self.name not in _MICRO_AVERAGED_METRICS:
            is_binary = logits.shape[1] == 2 and not _MULTICLASS_PARAMETERS & explicit.keys()
            defaults = {"task": "binary"} if is_binary else defaults | {"average": "macro"}
        accepted_names = inspect.signature(self.function).parameters
        parameters = {name: value for name, value in defaults.items() if name in accepted_names} | explicit
        needs_probabilities = self.takes_probabilities or parameters.get("top_k", 1) > 1
        predictions = logits.softmax(1) if needs_probabilities else logits.argmax(1)
        if needs_probabilities and parameters.get("task") == "binary":
            predictions = predictions[:, 1]
        return float(self.function(predictions, labels, **parameters))


def compute_metrics(
    metrics: Sequence[Metric], output: Tensor, target: Tensor, class_counts: Sequence[int]
) -> dict[str, float]:
    """Returns each metric's sum over the targets. With several targets, it also returns each as `<name>_<index>`."""
    if len(output) == 1:  # Some metrics, such as R squared, reject a single row.
        output, target = output.repeat(2, 1), target.repeat(2, 1)
    results = {}
    for metric in metrics:
        values = metric.compute(output, target, class_counts)
        results[metric.name] = sum(values)
        if len(values) > 1:
            results |= {f"{metric.name}_{index}": value for index, value in enumerate(values)}
    return results


def get_metric_name(metric: str | Callable[..., Tensor]) -> str:
    function = getattr(metric, "func", metric)  # A `functools.partial` has the name of its function.
    return metric if isinstance(metric, str) else getattr(function, "__name__", type(metric).__name__)


def build_metrics(
    metrics: Sequence[Any], parameters: Sequence[dict[str, Any]] | None, takes_probabilities: Sequence[bool] | None
) -> list[Metric]:
    """Builds metrics from functions, or from their names in `torchmetrics.functional`."""
    for name, values in {"metrics_params": parameters, "metrics_prob_input": takes_probabilities}.items():
        if values is not None and len(values) != len(metrics):
            raise ValueError(f"{name} must have one entry for each of the {len(metrics)} metrics, got {values!r}.")
    results = []
    for index, metric in enumerate(metrics):
        function = getattr(torchmetrics.functional, metric, None) if isinstance(metric, str) else metric
        if not callable(function):
            raise ValueError(f"metrics holds {metric!r}, which is not in torchmetrics.functional.")
        is_declared_probabilistic = bool(takes_probabilities and takes_probabilities[index])
        is_probabilistic = is_declared_probabilistic or get_metric_name(metric) in _PROBABILITY_METRICS
        results.append(Metric(function, dict(parameters[index]) if parameters else {}, is_probabilistic))
    return results
