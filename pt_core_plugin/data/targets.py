"""One target column: its encoded values, and the metadata that decodes predictions."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np
from scipy.special import log_softmax, softmax

from pt_core_plugin.data.weights import compute_effective_sample_size
from pt_core_plugin.state import stored

REFERENCE_LABEL_COUNT = 500  # Hyperparameters that grow with the label count are specified for this count.
BINARY_LOGIT_FACTORS = np.array([-0.5, 0.5])  # These factors convert log odds to two logits.
_EPSILON = 1e-12
_MAX_FLOOR_IN_STDS = 0.1


class Task(StrEnum):
    """The type of a target. The values are pytorch-tabular's task names."""

    CLASSIFICATION = "classification"
    REGRESSION = "regression"


@dataclass(frozen=True)
class Targets:
    """The labels of one target. Predictions for them are logits or z-scores of shape (row_count, output_dim).

    Attributes:
        task: The type of the target.
        values: Class indices or z-scores, of shape (row_count,).
        weights: Positive sample weights with a mean near 1, of shape (row_count,).
        output_dim: The class count in classification, and 1 in regression.
    """

    task: Task
    values: np.ndarray
    weights: np.ndarray
    output_dim: int = 1

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: np.ndarray) -> "Targets":
        return replace(self, values=self.values[index], weights=self.weights[index])

    @property
    def is_classification(self) -> bool:
        return self.task is Task.CLASSIFICATION

    @property
    def is_binary(self) -> bool:
        return self.is_classification and self.output_dim == 2

    @property
    def matrix(self) -> np.ndarray:
        """The values in the shape of predictions: one-hot classes, or one column of z-scores."""
        column = self.values[:, None]
        matrix = column == np.arange(self.output_dim) if self.is_classification else column
        return matrix.astype(np.float32)

    @property
    def mean(self) -> np.ndarray:
        """The weighted mean of `matrix`. Class frequencies are smoothed, so none is 0."""
        if not self.is_classification:
            return np.average(self.values, weights=self.weights, keepdims=True)
        counts = np.bincount(self.values, self.weights, self.output_dim) + self.weights.min() / 2
        return counts / counts.sum()

    @property
    def baseline_prediction(self) -> np.ndarray:
        """The best constant prediction."""
        return np.log(self.mean) if self.is_classification else self.mean

    def sample_indices(self, max_count: int) -> np.ndarray:
        """Returns at most `max_count` row indices, in a fixed random order."""
        return np.random.default_rng(0).permutation(len(self))[:max_count]

    def compute_losses(self, predictions: np.ndarray) -> np.ndarray:
        """Returns each row's log loss or squared error."""
        if not self.is_classification:
            return (predictions[:, 0] - self.values) ** 2
        return -log_softmax(predictions, axis=1)[np.arange(len(self)), self.values]

    def compute_nll_and_gradient(self, predictions: np.ndarray) -> tuple[float, np.ndarray]:
        """Returns the total negative log likelihood, and its gradient with respect to `predictions`.

        The total counts as many observations as the effective sample size of the weights. Regression errors are
        Gaussian, with the maximum-likelihood variance.
        """
        sample_size = compute_effective_sample_size(self.weights)
        weights = self.weights * sample_size / self.weights.sum()
        total_loss = weights @ self.compute_losses(predictions)
        if self.is_classification:
            return total_loss, weights[:, None] * (softmax(predictions, axis=1) - self.matrix)
        weighted_errors = weights[:, None] * (predictions - self.values[:, None])
        total_loss += _EPSILON
        return sample_size / 2 * np.log(total_loss), sample_size * weighted_errors / total_loss


@stored("target_metadata", "task", "name", "classes", "mean", "std", "floor")
@dataclass
class TargetMetadata:
    """The map from logits or z-scores to the user's target.

    Attributes:
        task: The type of the target.
        name: The name of the target column.
        classes: The class label of each logit. It is empty in regression.
        mean: The mean that was subtracted from a regression target.
        std: The standard deviation by which a regression target was divided.
        floor: The lowest value that is predicted.
    """

    task: Task
    name: str
    classes: list[Hashable] = field(default_factory=list)
    mean: float = 0.0
    std: float = 1.0
    floor: float = -np.inf

    @classmethod
    def from_regression_values(cls, values: np.ndarray, *, has_floor: bool = False) -> "TargetMetadata":
        """Computes the statistics of a regression target.

        With `has_floor`, the floor is 0, or positive if all `values` are. It is small relative to their spread, so a
        falling trend can continue.
        """
        metadata = cls(Task.REGRESSION, "y", mean=float(values.mean()), std=float(values.std()) or 1.0)
        if has_floor:
            metadata.floor = min(max(float(values.min()), 0.0), _MAX_FLOOR_IN_STDS * metadata.std)
        return metadata

    @property
    def has_floor(self) -> bool:
        return self.floor > -np.inf

    def standardize(self, values: np.ndarray) -> np.ndarray:
        return (values - self.mean) / self.std

    def unstandardize(self, z_scores: np.ndarray) -> np.ndarray:
        """Converts z-scores to float64 values in the target's unit, without applying `floor`."""
        return self.mean + self.std * z_scores.astype(float)
