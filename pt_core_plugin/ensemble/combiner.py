"""The meta-learner: a calibrated, weighted sum of the base learners' predictions."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from pt_core_plugin.data.targets import Targets
from pt_core_plugin.ensemble.calibration import SOLVER_SETTINGS, fit_calibration
from pt_core_plugin.state import stored

_MAX_PREDICTION_VALUE_COUNT = 500_000
_UNIFORM_PRIOR_STRENGTH = 6.0  # the factor on the weights' KL divergence from uniform weights
_MIN_WEIGHT = 0.04


@stored("linear_combiner", "weights", "coefficients", "bias")
@dataclass
class LinearCombiner:
    """Combines predictions into logits or z-scores.

    Attributes:
        weights: The weight of each learner that is used. The weights sum to 1.
        coefficients: The factor on each learner's predictions: its weight times its calibration slopes.
        bias: The intercept, of shape (output_dim,).
    """

    weights: dict[str, float]
    coefficients: dict[str, float]
    bias: np.ndarray

    def combine(self, predictions: Mapping[str, np.ndarray]) -> np.ndarray:
        return self.bias + sum(coefficient * predictions[name] for name, coefficient in self.coefficients.items())


def fit_combiner(oof_predictions: Mapping[str, np.ndarray], targets: Targets) -> LinearCombiner:
    """Calibrates each learner, fits their weights, drops the learners with small weights, and calibrates the sum.

    Args:
        oof_predictions: Each learner's out-of-fold predictions, of shape (row_count, output_dim).
        targets: Their labels.
    """
    sample_indices = targets.sample_indices(_MAX_PREDICTION_VALUE_COUNT // targets.output_dim)
    targets = targets[sample_indices]
    predictions = {name: values[sample_indices].astype(float) for name, values in oof_predictions.items()}
    slopes, calibrated = {}, []
    for name, values in predictions.items():
        slopes[name], bias = fit_calibration(values, targets)
        calibrated.append(slopes[name] * values + bias)

    all_weights = _fit_simplex_weights(np.stack(calibrated), targets)
    min_weight = min(_MIN_WEIGHT, all_weights.max())
    kept_total = all_weights[all_weights >= min_weight].sum()
    named_weights = zip(predictions, all_weights, strict=True)
    weights = {name: weight / kept_total for name, weight in named_weights if weight >= min_weight}

    weighted_sum = np.sum([weight * slopes[name] * predictions[name] for name, weight in weights.items()], axis=0)
    slope, bias = fit_calibration(weighted_sum, targets)
    return LinearCombiner(weights, {name: slope * weight * slopes[name] for name, weight in weights.items()}, bias)


def _fit_simplex_weights(predictions: np.ndarray, targets: Targets) -> np.ndarray:
    """Fits weights for predictions of shape (learner_count, row_count, output_dim).

    Few labels cannot rank the learners reliably, so the weights are regularized toward uniform.
    """

    def compute_objective(logits: np.ndarray) -> tuple[float, np.ndarray]:
        log_weights = log_softmax(logits)
        weights = np.exp(log_weights)
        nll, gradient = targets.compute_nll_and_gradient(np.tensordot(weights, predictions, 1))
        weight_gradient = np.tensordot(predictions, gradient, 2) + _UNIFORM_PRIOR_STRENGTH * log_weights
        logit_gradient = weights * (weight_gradient - weights @ weight_gradient)
        return nll + _UNIFORM_PRIOR_STRENGTH * weights @ log_weights, logit_gradient

    return softmax(minimize(compute_objective, np.zeros(len(predictions)), **SOLVER_SETTINGS).x)
