"""The interface of a base learner."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pt_core_plugin.data.targets import REFERENCE_LABEL_COUNT, Targets
from pt_core_plugin.ensemble.representations import FeatureSets

Predictor = Callable[[FeatureSets], np.ndarray]
_SIZE_FACTOR_RANGE = (0.2, 2.0)
_MAX_LABEL_COUNT_FOR_ALL_FOLDS = 10_000
_MAX_LABEL_COUNT_RATIO = 20


@dataclass
class CrossValidationData:
    """The training data of the learners.

    Attributes:
        features: The labeled rows, followed by a random sample of the unlabeled rows.
        targets: The labels.
        folds: The fold index of each labeled row.
        seed: The random seed.
        groups: The group index of each labeled row, or `None` if the rows are independent.
        effort: The estimator's `effort`.
    """

    features: FeatureSets
    targets: Targets
    folds: np.ndarray
    seed: int
    groups: np.ndarray | None = None
    effort: float = 1.0

    @property
    def label_count_ratio(self) -> float:
        """The label count divided by the reference count. It is capped, so that trees and networks stop growing."""
        return min(len(self.targets) / REFERENCE_LABEL_COUNT, _MAX_LABEL_COUNT_RATIO)

    @property
    def size_factor(self) -> float:
        """The factor on a learner's numbers of trees, graph nodes or inducing points."""
        return float(np.clip(self.effort**0.5, *_SIZE_FACTOR_RANGE))

    @property
    def labeled_features(self) -> FeatureSets:
        return self.features.select_rows(slice(len(self.targets)))

    @property
    def validation_masks(self) -> list[np.ndarray]:
        """For each fold, a mask of the labeled rows that it holds out."""
        return [self.folds == fold for fold in range(self.folds.max() + 1)]

    def predict_out_of_fold(self, fold_predictors: list[Predictor]) -> np.ndarray:
        """Returns each labeled row's prediction by the predictor that did not train on it."""
        predictions = np.empty((len(self.targets), self.targets.output_dim), np.float32)
        for predict, mask in zip(fold_predictors, self.validation_masks, strict=True):
            outputs = predict(self.labeled_features.select_rows(mask))
            if np.shape(outputs) != predictions[mask].shape or not np.isfinite(outputs).all():
                raise ValueError(
                    f"{getattr(predict, '__qualname__', predict)} must return finite values of shape "
                    f"{predictions[mask].shape}, but returned shape {np.shape(outputs)} or a non-finite value."
                )
            predictions[mask] = outputs
        return predictions


class Learner(ABC):
    """A model of one target. Its predictions may have any scale, because the ensemble calibrates them.

    Attributes:
        uses_unlabeled: Whether it uses unlabeled rows or the pretrained embeddings, which excludes it from the
            `labels only` baseline. Using unlabeled rows only for scaling or as inducing points does not count.
        is_thread_safe: Whether it may be fitted in a worker thread, concurrently with other learners.
    """

    uses_unlabeled = False
    is_thread_safe = False

    def is_applicable(self, data: CrossValidationData) -> bool:
        """Returns whether the learner supports the task and the size of `data`."""
        return True

    @abstractmethod
    def fit_folds(self, data: CrossValidationData) -> list[Predictor]:
        """Returns, for each fold, a predictor that was fitted without that fold's labels."""

    @abstractmethod
    def finalize(self, data: CrossValidationData) -> None:
        """Prepares the learner for `predict`. It runs after `fit_folds`, and only if the learner received a weight.

        The learner is then saved with the estimator, so a built-in learner must retain no training row.
        """

    @abstractmethod
    def predict(self, features: FeatureSets) -> np.ndarray:
        """Returns class scores or regression values, of shape (row_count, output_dim). Threads may share it."""


class RefitLearner(Learner):
    """A learner that is fitted once for each fold, and finally on all labels."""

    is_thread_safe = True

    def prepare(self, data: CrossValidationData) -> None:
        """Computes the state that all folds share, once before the first `fit`. It must not depend on the labels."""

    @abstractmethod
    def fit(self, features: FeatureSets, targets: Targets) -> None:
        """Fits the labeled rows. Each fold has a shallow copy of the learner, so assign attributes; do not mutate."""

    def fit_folds(self, data: CrossValidationData) -> list[Predictor]:
        self.prepare(data)
        fold_count = len(data.validation_masks)
        # With many labels, half of them suffice to weigh a learner. The even and the odd folds then share one fit each.
        fit_count = fold_count if len(data.targets) <= _MAX_LABEL_COUNT_FOR_ALL_FOLDS else min(fold_count, 2)
        predictors: list[Predictor] = []
        for index in range(fit_count):
            fold_learner, mask = copy.copy(self), data.folds % fit_count == index
            fold_learner.fit(data.labeled_features.select_rows(~mask), data.targets[~mask])
            predictors.append(fold_learner.predict)
        return [predictors[fold % fit_count] for fold in range(fold_count)]

    def finalize(self, data: CrossValidationData) -> None:
        self.fit(data.labeled_features, data.targets)
