"""Gaussian process regression with a Matérn kernel. Inducing points keep the time linear in the label count."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from pt_core_plugin.data.targets import Targets
from pt_core_plugin.ensemble.base import CrossValidationData
from pt_core_plugin.ensemble.neighbors import compute_distances, summarize_rows
from pt_core_plugin.ensemble.ridge import LinearModel, RidgeResult, fit_ridge

_MIN_INDUCING_POINT_COUNT, _MAX_INDUCING_POINT_COUNT = 500, 1000
_MAX_ROWS_PER_INDUCING_POINT = 10  # More rows barely improve a fit with so few parameters.
_SELECTION_POINT_COUNT, _SELECTION_ROWS_PER_POINT = 500, 4
_MIN_ROW_COUNT = 1000
_PREDICTION_BLOCK_SIZE = 256  # The kernel values of a block stay in the cache.
_JITTER = 1e-6


def compute_matern_kernel(scaled_distances: np.ndarray) -> np.ndarray:
    """Returns (1 + d) exp(-d), the Matérn 3/2 kernel of distances d in units of the length scale."""
    distances = torch.from_numpy(scaled_distances)  # NumPy's float64 `exp` would take a tenth of a prediction.
    decay = distances.neg().exp_()
    return decay.addcmul_(decay, distances).numpy()


def predict_with_kernel(model: LinearModel, points: np.ndarray, inducing_points: np.ndarray) -> np.ndarray:
    """Applies `model` to the kernel values of `points`. Both arrays are in units of the length scale."""
    blocks = np.split(points, range(_PREDICTION_BLOCK_SIZE, len(points), _PREDICTION_BLOCK_SIZE))
    kernels = (compute_matern_kernel(compute_distances(block, inducing_points)) for block in blocks)
    return np.concatenate([model.predict(kernel) for kernel in kernels])


def select_inducing_points(points: np.ndarray, data: CrossValidationData) -> np.ndarray:
    """Returns local means around the labeled rows, and around unlabeled rows too if there are few labels.

    Args:
        points: A representation of each row of `data.features`.
        data: The training data.
    """
    label_count = len(data.targets)
    count = round(data.size_factor * np.clip(label_count, _MIN_INDUCING_POINT_COUNT, _MAX_INDUCING_POINT_COUNT))
    candidate_count = max(label_count, min(count, len(points)))
    center_indices = np.random.default_rng(0).permutation(candidate_count)[:count]
    return summarize_rows(points[center_indices], points, data.features["ordinal"])


def get_selection_points(inducing_points: np.ndarray) -> np.ndarray:
    """Returns the inducing points with which hyperparameters are selected. They are a random subset."""
    return inducing_points[:_SELECTION_POINT_COUNT]


class NystroemBasis:
    """Features whose inner products approximate the kernel.

    Args:
        inducing_points: An array of shape (point_count, feature_count).
        relative_length_scale: The length scale, as a multiple of the mean distance between inducing points.
    """

    def __init__(self, inducing_points: np.ndarray, relative_length_scale: float) -> None:
        distances = compute_distances(inducing_points, inducing_points)
        self.inducing_points = inducing_points
        self.length_scale = relative_length_scale * (distances.mean() or 1)
        kernel = compute_matern_kernel(distances / self.length_scale) + _JITTER * np.eye(len(inducing_points))
        self.cholesky_factor = torch.linalg.cholesky(torch.from_numpy(kernel), upper=True)

    def fit(self, points: np.ndarray, targets: Targets, *, is_selection: bool = False) -> RidgeResult:
        """Fits a linear model of the kernel values of `points`. A fit that selects hyperparameters uses fewer rows."""
        rows_per_point = _SELECTION_ROWS_PER_POINT if is_selection else _MAX_ROWS_PER_INDUCING_POINT
        subset = targets.sample_indices(max(rows_per_point * len(self.inducing_points), _MIN_ROW_COUNT))
        kernel = compute_matern_kernel(compute_distances(points[subset], self.inducing_points) / self.length_scale)
        solve = partial(torch.linalg.solve_triangular, self.cholesky_factor, upper=True)
        features = solve(torch.from_numpy(kernel), left=False).numpy()
        result = fit_ridge(features, targets[subset].matrix, targets.weights[subset])
        coefficients = solve(torch.from_numpy(result.model.coefficients)).numpy()
        return replace(result, model=replace(result.model, coefficients=coefficients))
