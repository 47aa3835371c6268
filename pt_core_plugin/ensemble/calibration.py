"""Affine calibration of a learner's out-of-fold predictions."""

import numpy as np
from scipy.optimize import minimize

from pt_core_plugin.data.targets import Targets

SOLVER_SETTINGS = {"jac": True, "method": "L-BFGS-B", "options": {"maxiter": 50, "ftol": 1e-7}}
_BIAS_PRIOR_PRECISION = 1.0
_SLOPE_PRIOR_PRECISION = 0.02
_INITIAL_SLOPE = 0.5


def fit_calibration(predictions: np.ndarray, targets: Targets) -> tuple[float, np.ndarray]:
    """Returns the maximum a posteriori slope and bias of `slope * predictions + bias`.

    Args:
        predictions: Out-of-fold predictions, of shape (row_count, output_dim).
        targets: Their labels.

    Returns:
        One non-negative slope (an inverse temperature), and a bias of shape (output_dim,).
    """
    # As in discriminant analysis, a prediction midway between the class means starts at the class priors.
    class_balance = 1 / targets.mean[targets.values] if targets.is_classification else 1
    center = np.average(predictions, axis=0, weights=class_balance * targets.weights)
    centered = predictions - center
    if targets.is_classification:
        centered -= centered.mean(1, keepdims=True)
    scale = centered.std() + 1e-9
    scores = centered / scale
    baseline = targets.baseline_prediction

    def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slope, bias = parameters[0], parameters[1:]
        nll, gradient = targets.compute_nll_and_gradient(slope * scores + baseline + bias)
        prior = (_SLOPE_PRIOR_PRECISION * slope**2 + _BIAS_PRIOR_PRECISION * bias @ bias) / 2
        slope_gradient = np.vdot(gradient, scores) + _SLOPE_PRIOR_PRECISION * slope
        bias_gradient = gradient.sum(0) + _BIAS_PRIOR_PRECISION * bias
        return nll + prior, np.append(slope_gradient, bias_gradient)

    initial = np.append(_INITIAL_SLOPE, np.zeros(len(center)))
    bounds = [(0, None)] + [(None, None)] * len(center)
    solution = minimize(compute_objective, initial, bounds=bounds, **SOLVER_SETTINGS).x
    slope = solution[0] / scale
    return slope, baseline + solution[1:] - slope * center
