"""A Gaussian process with automatic relevance determination (ARD), as in a diagonal recursive feature machine."""

import numpy as np

from pt_core_plugin.data.targets import Targets
from pt_core_plugin.ensemble.base import CrossValidationData, RefitLearner
from pt_core_plugin.ensemble.neighbors import compute_distances
from pt_core_plugin.ensemble.nystroem import (
    NystroemBasis,
    get_selection_points,
    predict_with_kernel,
    select_inducing_points,
)
from pt_core_plugin.ensemble.representations import FeatureSets
from pt_core_plugin.ensemble.ridge import LinearModel
from pt_core_plugin.state import stored

_ITERATION_COUNT = 2
_RELATIVE_LENGTH_SCALE = 1.5
_RELEVANCE_EXPONENT, _MIN_RELEVANCE = 0.35, 0.01
_RESIDUAL_SCALE = 0.7
_MAX_GRADIENT_ROW_COUNT, _MAX_GRADIENT_OUTPUT_COUNT = 500, 30


@stored("ard_kernel_learner", "inducing_points", "feature_scales", "length_scale", "model")
class ARDKernelLearner(RefitLearner):
    """Each iteration scales the features by a power of the previous fit's mean squared gradients."""

    def prepare(self, data: CrossValidationData) -> None:
        self.inducing_points = select_inducing_points(_get_points(data.features), data)

    def fit(self, features: FeatureSets, targets: Targets) -> None:
        points = _get_points(features)
        gradient_points = points[targets.sample_indices(_MAX_GRADIENT_ROW_COUNT)]
        scales = np.ones(points.shape[1])
        for _ in range(_ITERATION_COUNT):
            basis = NystroemBasis(get_selection_points(self.inducing_points) * scales, _RELATIVE_LENGTH_SCALE)
            model = basis.fit(points * scales, targets, is_selection=True).model
            relevances = _compute_squared_gradients(basis, model, gradient_points * scales) * scales**2
            scales = (relevances / (relevances.mean() or 1) + _MIN_RELEVANCE) ** _RELEVANCE_EXPONENT
        basis = NystroemBasis(self.inducing_points * scales, _RELATIVE_LENGTH_SCALE)
        self.model = basis.fit(points * scales, targets).model
        self.feature_scales, self.length_scale = scales, basis.length_scale

    def predict(self, features: FeatureSets) -> np.ndarray:
        scales = self.feature_scales / self.length_scale
        return predict_with_kernel(self.model, _get_points(features) * scales, self.inducing_points * scales)


def _compute_squared_gradients(basis: NystroemBasis, model: LinearModel, points: np.ndarray) -> np.ndarray:
    """Returns each feature's squared gradient up to a constant factor, summed over points and outputs.

    The kernel's gradient is proportional to exp(-distance) times the difference from the inducing point.
    """
    decay = np.exp(-compute_distances(points, basis.inducing_points) / basis.length_scale)
    total = np.zeros(points.shape[1])
    for coefficients in model.coefficients.T[:_MAX_GRADIENT_OUTPUT_COUNT]:
        weights = decay * coefficients
        total += np.square(weights @ basis.inducing_points - weights.sum(1, keepdims=True) * points).sum(0)
    return total


def _get_points(features: FeatureSets) -> np.ndarray:
    return np.concatenate([features["pca"], _RESIDUAL_SCALE * features["residuals"]], axis=1)
