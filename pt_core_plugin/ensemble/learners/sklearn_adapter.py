"""The user's scikit-learn estimators as base learners."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.utils.validation import has_fit_parameter

from pt_core_plugin.data.targets import BINARY_LOGIT_FACTORS, Targets, Task
from pt_core_plugin.ensemble.base import CrossValidationData, RefitLearner
from pt_core_plugin.ensemble.representations import FeatureSets
from pt_core_plugin.state import stored

NamedEstimators = Mapping[str, BaseEstimator] | Iterable[tuple[str, BaseEstimator]]
_PROBABILITY_SMOOTHING = 0.01


@stored("sklearn_learner", "estimator", "output_dim", "is_constant", "seen_classes")
class SklearnLearner(RefitLearner):
    """Fits a clone of `estimator` on the `one_hot` feature set, which is numeric and has no missing values."""

    is_thread_safe = False  # The estimator may use the global random state.

    def __init__(self, estimator: BaseEstimator) -> None:
        self.estimator = estimator

    def prepare(self, data: CrossValidationData) -> None:
        self.seed = data.seed
        unset_names = [name for name, value in self.estimator.get_params().items() if value is None]
        seeds = {name: self.seed for name in unset_names if name.endswith("random_state")}
        self.estimator = clone(self.estimator).set_params(**seeds)

    def fit(self, features: FeatureSets, targets: Targets) -> None:
        self.estimator = clone(self.estimator)
        self.output_dim = targets.output_dim
        indices, fit_parameters = np.arange(len(targets)), {}
        is_weighted = np.ptp(targets.weights) > 0
        if is_weighted and has_fit_parameter(self.estimator, "sample_weight"):
            fit_parameters["sample_weight"] = targets.weights
        elif is_weighted:  # Resampling the rows by weight is equivalent in expectation.
            probabilities = targets.weights / targets.weights.sum()
            indices = np.random.default_rng(self.seed).choice(indices, len(indices), p=probabilities)
        unique_values, class_indices = np.unique(targets.values[indices], return_inverse=True)
        self.is_constant = len(unique_values) == 1
        self.seen_classes = unique_values if targets.is_classification else None
        if not self.is_constant:
            y = class_indices if targets.is_classification else targets.values[indices]
            self.estimator.fit(features["one_hot"][indices], y, **fit_parameters)

    def predict(self, features: FeatureSets) -> np.ndarray:
        inputs = features["one_hot"]
        if self.is_constant:
            return np.zeros((len(inputs), self.output_dim))
        if self.seen_classes is None:
            return np.reshape(self.estimator.predict(inputs), (-1, 1))
        if hasattr(self.estimator, "predict_proba"):
            scores = np.log(self.estimator.predict_proba(inputs) + _PROBABILITY_SMOOTHING / self.output_dim)
        else:
            scores = self.estimator.decision_function(inputs)
            scores = scores if scores.ndim == 2 else np.outer(scores, BINARY_LOGIT_FACTORS)
        predictions = np.repeat(scores.min(1, keepdims=True), self.output_dim, axis=1)
        predictions[:, self.seen_classes] = scores
        return predictions


def make_sklearn_learners(
    estimators: NamedEstimators | None, reserved_names: Collection[str], task: Task
) -> dict[str, SklearnLearner]:
    """Validates the `extra_estimators` parameter, and returns a learner for each of its estimators."""
    pairs = list(estimators.items() if isinstance(estimators, Mapping) else estimators or [])
    kind, has_kind = ("classifier", is_classifier) if task is Task.CLASSIFICATION else ("regressor", is_regressor)
    learners: dict[str, SklearnLearner] = {}
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[1], BaseEstimator)):
            raise TypeError(f"extra_estimators must contain (name, estimator) pairs, but contains {pair!r}.")
        name, estimator = pair
        if name in reserved_names or name in learners:
            raise ValueError(f"extra_estimators contains the name {name!r}, which is already in use.")
        if not has_kind(estimator):
            raise ValueError(f"{name!r} in extra_estimators must be a {kind}.")
        learners[name] = SklearnLearner(estimator)
    return learners
