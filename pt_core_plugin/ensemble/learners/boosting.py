"""Gradient-boosted trees, which find sharp thresholds among many irrelevant columns."""

import math
from collections.abc import Mapping, Sequence

import lightgbm
import numpy as np

from pt_core_plugin.data.table import UNKNOWN
from pt_core_plugin.data.targets import BINARY_LOGIT_FACTORS, Targets
from pt_core_plugin.ensemble.base import CrossValidationData, RefitLearner
from pt_core_plugin.ensemble.representations import FeatureSets
from pt_core_plugin.ensemble.target_encoding import TargetEncoding
from pt_core_plugin.state import stored

_SETTINGS = {"bagging_freq": 1, "lambda_l2": 2, "min_data_per_group": 10}
# On macOS, LightGBM's OpenMP workers can crash a process in which torch has started its own.
_THREAD_COUNT = 1
_BAGGING_FRACTION, _MAX_ROWS_PER_TREE = 0.7, 6000
_MAX_CLASS_COUNT = 50
_MAX_TREE_COUNT = 1000
_LEARNING_RATE = 0.04
_MAX_FEATURES_PER_TREE = 150
_MAX_UNSCREENED_COLUMN_COUNT, _SCREENED_COLUMN_COUNT = 1000, 200
_MAX_MIN_LEAF_SIZE = 8
_MIN_BAGGING_ROW_COUNT = 10
_MIN_VARIANCE = 1e-3
_IMPUTATION_COUNT = 6
_LEADING_COMPONENT_COUNT = 8  # of each text column. Splits on the other components overfit.


@stored(
    "lightgbm_learner", "booster", "uses_residuals", "is_binary", "column_indices", "seen_categories", "target_encoding"
)
class LightGBMLearner(RefitLearner):
    """LightGBM with fixed hyperparameters that grow with the label count.

    Args:
        round_count: The number of boosting rounds at the reference label count.
        leaf_count: The number of leaves at the reference label count.
        uses_residuals: Whether the trees also split on the `residuals` feature set, which gives oblique boundaries.
    """

    def __init__(self, round_count: int, leaf_count: int, *, uses_residuals: bool) -> None:
        self.round_count = round_count
        self.leaf_count = leaf_count
        self.uses_residuals = uses_residuals

    def is_applicable(self, data: CrossValidationData) -> bool:
        return data.targets.output_dim <= _MAX_CLASS_COUNT

    def prepare(self, data: CrossValidationData) -> None:
        self.seed = data.seed
        self.is_binary = data.targets.is_binary
        self.label_count_ratio = max(data.label_count_ratio, 1)
        self.size_factor = data.size_factor

    def _get_inputs(self, features: FeatureSets, target_means: list[np.ndarray]) -> np.ndarray:
        inputs = [features["ordinal"].take(self.column_indices, axis=1), *target_means]
        return np.concatenate([*inputs, features["residuals"]] if self.uses_residuals else inputs, axis=1)

    def fit(self, features: FeatureSets, targets: Targets) -> None:
        unused_indices = [*features.schema.get_component_indices(_LEADING_COMPONENT_COUNT), *features.excluded_indices]
        self.column_indices = np.setdiff1d(_screen_columns(features, targets), unused_indices)
        self.target_encoding = TargetEncoding()
        inputs = self._get_inputs(features, self.target_encoding.fit_transform(features, targets))
        trees_per_round = 1 if self.is_binary else targets.output_dim
        ideal_round_count = self.round_count * self.label_count_ratio**0.25
        round_count = min(round(self.size_factor * ideal_round_count), _MAX_TREE_COUNT // trees_per_round)
        classification_objective = "binary" if self.is_binary else "multiclass"
        settings = _SETTINGS | {
            "objective": classification_objective if targets.is_classification else "regression",
            "num_class": trees_per_round,
            "learning_rate": _LEARNING_RATE * ideal_round_count / round_count,
            "num_leaves": round(self.leaf_count * math.sqrt(self.label_count_ratio)),
            "min_data_in_leaf": min(_MAX_MIN_LEAF_SIZE, len(targets) // 15 + 2),
            "feature_fraction": min(0.5, _MAX_FEATURES_PER_TREE / inputs.shape[1]),
            "max_bin": 255 if inputs.shape[1] <= _MAX_FEATURES_PER_TREE else 63,
            "bagging_fraction": min(_BAGGING_FRACTION, _MAX_ROWS_PER_TREE / len(targets)),
            "seed": self.seed,
        }
        categorical = np.flatnonzero(self.column_indices >= features.schema.continuous).tolist()
        self.booster = train_booster(settings, round_count, inputs, targets.values, targets.weights, categorical)
        seen_categories = {index: np.setdiff1d(inputs[:, index], UNKNOWN) for index in categorical}
        self.seen_categories = {index: seen for index, seen in seen_categories.items() if len(seen)}

    def predict(self, features: FeatureSets) -> np.ndarray:
        """LightGBM treats an unseen category as one particular seen one. This averages over several imputations."""
        inputs = self._get_inputs(features, self.target_encoding.transform(features))
        is_unseen = np.zeros(inputs.shape, bool)
        for index, seen in self.seen_categories.items():
            is_unseen[:, index] = ~np.isin(inputs[:, index], seen)
        predictions = self._predict_inputs(inputs)
        has_unseen = is_unseen.any(1)
        if has_unseen.any():
            imputations = self._make_imputations(inputs.shape[1])
            imputed = (np.where(is_unseen[has_unseen], imputation, inputs[has_unseen]) for imputation in imputations)
            predictions[has_unseen] = np.mean([self._predict_inputs(each) for each in imputed], axis=0)
        return predictions

    def _make_imputations(self, input_count: int) -> np.ndarray:
        """Returns rows of category indices that are evenly spaced among each column's seen categories."""
        imputations = np.zeros((_IMPUTATION_COUNT, input_count), np.float32)
        for index, seen in self.seen_categories.items():
            imputations[:, index] = seen[np.arange(_IMPUTATION_COUNT) * len(seen) // _IMPUTATION_COUNT]
        return imputations

    def _predict_inputs(self, inputs: np.ndarray) -> np.ndarray:
        scores = predict_booster(self.booster, inputs, raw_score=True).reshape(len(inputs), -1)
        return scores * BINARY_LOGIT_FACTORS if self.is_binary else scores


def _screen_columns(features: FeatureSets, targets: Targets) -> np.ndarray:
    """Returns all column indices or, in a very wide table, those whose values or magnitudes correlate most with y."""
    column_count = features.schema.columns
    if column_count <= _MAX_UNSCREENED_COLUMN_COUNT:
        return np.arange(column_count)
    residuals = (targets.weights[:, None] * (targets.matrix - targets.mean)).astype(np.float32)
    relevances = np.zeros(column_count)
    for values in (features["one_hot"], np.abs(features["one_hot"])):
        explained_variance = np.square(residuals.T @ values).sum(0) / (values.var(0) + _MIN_VARIANCE)
        np.maximum.at(relevances, features.schema.map_bounded_one_hot_to_columns(), explained_variance)
    return np.sort(np.argsort(-relevances)[:_SCREENED_COLUMN_COUNT])


def train_booster(
    settings: Mapping[str, object],
    round_count: int,
    inputs: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    categorical_indices: Sequence[int] = (),
) -> lightgbm.Booster:
    """Trains LightGBM silently on one thread. Bagging is disabled if there are too few rows for it."""
    settings = {**settings, "force_col_wise": True, "num_threads": _THREAD_COUNT, "verbose": -1}
    if len(targets) < _MIN_BAGGING_ROW_COUNT:
        settings["bagging_freq"] = 0
    dataset = lightgbm.Dataset(inputs, targets, weight=weights, categorical_feature=list(categorical_indices))
    return lightgbm.train(settings, dataset, round_count)


def predict_booster(booster: lightgbm.Booster, inputs: np.ndarray, *, raw_score: bool = False) -> np.ndarray:
    return np.asarray(booster.predict(inputs, raw_score=raw_score, num_threads=_THREAD_COUNT))
