"""Locally adaptive conformal prediction intervals, from out-of-fold errors."""

import math

import lightgbm
import numpy as np

from pt_core_plugin.config_utils import check_number
from pt_core_plugin.data.weights import compute_effective_sample_size
from pt_core_plugin.ensemble.base import CrossValidationData
from pt_core_plugin.ensemble.learners.boosting import predict_booster, train_booster
from pt_core_plugin.ensemble.neighbors import find_nearest_neighbors, summarize_rows
from pt_core_plugin.ensemble.representations import FeatureSets
from pt_core_plugin.state import stored

_ROUND_COUNT = 50
_BOOSTER_SETTINGS = {"objective": "poisson", "learning_rate": 0.1, "num_leaves": 4, "min_data_in_leaf": 20}
_MAX_FEATURE_COUNT = 100
_MIN_ERROR = 1e-6
_MAX_PROTOTYPE_COUNT = 1000
_TYPICAL_DISTANCE_QUANTILE = 0.95
_TOLERANCE = 1e-9


@stored("conformal_calibrator", "booster", "prototypes", "typical_distance", "scores", "coverages")
class ConformalCalibrator:
    """Ranks the out-of-fold errors relative to a predicted error scale.

    Boosted trees predict the scale from a row and its prediction. The scale also grows in proportion to the row's
    distance from the labeled rows, where that exceeds their typical distance from each other.

    Args:
        data: The ensemble's training data.
        oof_predictions: The ensemble's out-of-fold z-scores, of shape (label_count, 1).
        weights: The sample weights that define the population which the intervals cover.
    """

    prototypes: np.ndarray | None  # local means of the labeled rows

    def __init__(self, data: CrossValidationData, oof_predictions: np.ndarray, weights: np.ndarray) -> None:
        labeled = data.labeled_features
        inputs = _make_booster_inputs(labeled, oof_predictions)
        errors = np.abs(oof_predictions[:, 0] - data.targets.values) + _MIN_ERROR
        scales, distances = np.empty((2, len(errors)))
        for mask in data.validation_masks:
            self._fit_scale(labeled.select_rows(~mask), inputs[~mask], errors[~mask], data.targets.weights[~mask])
            scales[mask] = predict_booster(self.booster, inputs[mask])
            distances[mask] = self._compute_distances(labeled.select_rows(mask))
        self._fit_scale(labeled, inputs, errors, data.targets.weights)
        self.typical_distance = float(np.quantile(distances, _TYPICAL_DISTANCE_QUANTILE)) or math.inf

        scores = errors / (scales * (distances / self.typical_distance).clip(min=1))
        order = scores.argsort()
        self.scores = scores[order]
        # The row to be predicted counts as one more of the effective observations.
        sample_size = compute_effective_sample_size(weights)
        weighted_coverages = weights[order].cumsum() / weights.sum() * sample_size / (sample_size + 1)
        # A weighted quantile is noisy, so the intervals are never narrower than those without weights.
        self.coverages = np.minimum(weighted_coverages, np.arange(1, len(scores) + 1) / (len(scores) + 1))

    def _fit_scale(self, features: FeatureSets, inputs: np.ndarray, errors: np.ndarray, weights: np.ndarray) -> None:
        self.booster: lightgbm.Booster = train_booster(_BOOSTER_SETTINGS, _ROUND_COUNT, inputs, errors, weights)
        queries = features["pca"][:: math.ceil(len(features) / _MAX_PROTOTYPE_COUNT)]
        self.prototypes = summarize_rows(queries, features["pca"], features["ordinal"])

    def _compute_distances(self, features: FeatureSets) -> np.ndarray:
        if self.prototypes is None:
            return np.zeros(len(features))
        return find_nearest_neighbors(features["pca"], self.prototypes, 1)[0][:, 0]

    def get_quantile(self, coverage: float) -> float:
        """Returns the half-width of an interval with that `coverage`, as a multiple of the error scale."""
        check_number("coverage", coverage, 0, 1, exclude_min=True)
        max_coverage = self.coverages[-1]
        if coverage > max_coverage + _TOLERANCE:
            sample_size = max_coverage / (1 - max_coverage)
            is_weighted = not math.isclose(sample_size, len(self.scores), rel_tol=1e-6)
            cause = f" with this sample_weight (effective sample size {sample_size:.1f})" if is_weighted else ""
            raise ValueError(
                f"coverage is {coverage}, but {len(self.scores)} labels{cause} support a coverage of at most "
                f"{math.floor(max_coverage * 1e4) / 1e4}."
            )
        return self.scores[self.coverages.searchsorted(coverage - _TOLERANCE)]

    def predict_error_scale(self, features: FeatureSets, predictions: np.ndarray) -> np.ndarray:
        """Returns each row's expected absolute error in z-scores, of shape (row_count,)."""
        scales = predict_booster(self.booster, _make_booster_inputs(features, predictions))
        return scales * (self._compute_distances(features) / self.typical_distance).clip(min=1)


def _make_booster_inputs(features: FeatureSets, predictions: np.ndarray) -> np.ndarray:
    return np.concatenate([predictions, features["pca"][:, :_MAX_FEATURE_COUNT]], axis=1)
