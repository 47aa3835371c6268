"""A generalized additive model (GAM): a sum of one piecewise-linear function for each column."""

from dataclasses import replace

import numpy as np
from sklearn.linear_model import LogisticRegression

from pt_core_plugin.data.table import MAX_ONE_HOT_CATEGORY_COUNT
from pt_core_plugin.data.targets import BINARY_LOGIT_FACTORS, Targets
from pt_core_plugin.ensemble.base import CrossValidationData, RefitLearner
from pt_core_plugin.ensemble.representations import FeatureSets
from pt_core_plugin.ensemble.ridge import MAX_SOLVER_ITERATION_COUNT, LinearModel, fit_ridge
from pt_core_plugin.state import stored

_KNOTS = np.linspace(-1.75, 1.75, 8, dtype=np.float32)
_RAMP_WIDTH = 0.5
_MAX_SPLINE_COLUMN_COUNT = 300
_MAX_GRAM_MATRIX_SIZE = 3000
_MAX_RARE_CATEGORY_COUNT = 1000
_ITERATION_COUNT = 2
_RELEVANCE_EXPONENT, _MIN_RELEVANCE = 0.25, 1e-6


@stored("gam_learner", "model", "rare_columns", "rare_categories")
class GAMLearner(RefitLearner):
    """Iteratively reweighted ridge regression on a spline basis. Each iteration lowers useful columns' penalties."""

    def is_applicable(self, data: CrossValidationData) -> bool:
        feature_count = _expand_basis(data.features.select_rows(slice(1))).shape[1]
        return min(len(data.targets), feature_count) <= _MAX_GRAM_MATRIX_SIZE

    def fit(self, features: FeatureSets, targets: Targets) -> None:
        self.rare_columns, self.rare_categories = _find_rare_categories(features)
        basis = self._make_inputs(features)
        one_hot_columns = features.schema.map_bounded_one_hot_to_columns()
        spline_columns = _get_spline_columns(features).repeat(len(_KNOTS))
        feature_to_column = np.concatenate([one_hot_columns, spline_columns, self.rare_columns])
        scales = np.ones(len(feature_to_column))
        result = fit_ridge(basis, targets.matrix, targets.weights)
        for _ in range(_ITERATION_COUNT):
            relevances = np.bincount(feature_to_column, np.square(result.model.coefficients).sum(1) * scales**2)
            scales = (relevances[feature_to_column] / (relevances.mean() or 1) + _MIN_RELEVANCE) ** _RELEVANCE_EXPONENT
            result = fit_ridge(basis * scales, targets.matrix, targets.weights)
        model = result.model
        if targets.is_binary and np.ptp(targets.values):
            model = _fit_logistic_regression(basis * scales, targets, result.penalty)
        self.model = replace(model, coefficients=model.coefficients * scales[:, None])

    def predict(self, features: FeatureSets) -> np.ndarray:
        return self.model.predict(self._make_inputs(features))

    def _make_inputs(self, features: FeatureSets) -> np.ndarray:
        indicators = features["ordinal"][:, self.rare_columns] == self.rare_categories
        return np.concatenate([_expand_basis(features), indicators], axis=1)


def _find_rare_categories(features: FeatureSets) -> tuple[np.ndarray, np.ndarray]:
    """Returns the column and category indices of the most frequent categories in `features` that `one_hot` omits."""
    categories = features.rows.categorical.numpy()
    row_indices, column_indices = np.nonzero(categories >= MAX_ONE_HOT_CATEGORY_COUNT)
    pairs = np.column_stack([features.schema.continuous + column_indices, categories[row_indices, column_indices]])
    pairs, counts = np.unique(pairs, axis=0, return_counts=True)
    pairs = pairs[np.argsort(-counts, kind="stable")[:_MAX_RARE_CATEGORY_COUNT]]
    return pairs[:, 0], pairs[:, 1]


def _get_spline_columns(features: FeatureSets) -> np.ndarray:
    """Principal components enter only linearly."""
    indices = np.setdiff1d(np.arange(features.schema.continuous), features.schema.get_component_indices())
    return indices if len(indices) <= _MAX_SPLINE_COLUMN_COUNT else indices[:0]


def _expand_basis(features: FeatureSets) -> np.ndarray:
    continuous = features["one_hot"][:, _get_spline_columns(features), None]
    ramps = (continuous - _KNOTS).clip(-_RAMP_WIDTH / 2, _RAMP_WIDTH / 2)
    return np.concatenate([features["one_hot"], ramps.reshape(len(features), -1)], axis=1)


def _fit_logistic_regression(basis: np.ndarray, targets: Targets, ridge_penalty: float) -> LinearModel:
    """The penalty is converted with p (1 - p), the curvature of the log loss at the class prior p."""
    # scikit-learn 1.10 deprecates `C`. Scaling the sample weights by it gives the same objective in every version.
    inverse_penalty = 1 / (ridge_penalty * targets.mean.prod())
    model = LogisticRegression(tol=1e-3, max_iter=MAX_SOLVER_ITERATION_COUNT)
    model.fit(basis, targets.values, sample_weight=inverse_penalty * targets.weights)
    return LinearModel(model.coef_.T * BINARY_LOGIT_FACTORS, model.intercept_ * BINARY_LOGIT_FACTORS)
