"""The semi-supervised classifier."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from pt_core_plugin.config_utils import check_choice
from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.data.targets import TargetMetadata, Targets, Task
from pt_core_plugin.ensemble.base import CrossValidationData
from pt_core_plugin.ensemble.learners.sklearn_adapter import NamedEstimators
from pt_core_plugin.ensemble.representations import FeatureSets
from pt_core_plugin.estimators.base import ColumnLike, RandomState, TableLike
from pt_core_plugin.estimators.fit_arguments import Labels
from pt_core_plugin.estimators.priors import ValuesByClass, estimate_prior, parse_class_prior, parse_class_weight
from pt_core_plugin.estimators.semi_supervised import PREDICTOR_STATE, SemiSupervisedEstimator
from pt_core_plugin.preprocessing.categories import encode_categories
from pt_core_plugin.preprocessing.labels import encode_classes, find_classes
from pt_core_plugin.preprocessing.parsing import parse_numbers
from pt_core_plugin.state import stored

_MIN_PRIOR_ESTIMATION_ROW_COUNT = 100
_MAX_SELF_TRAINING_ERROR_RATIO = 0.2  # of the error rate of the majority class


@stored("semi_supervised_classifier", **PREDICTOR_STATE, classes="classes_", class_prior="class_prior_")
class SemiSupervisedClassifier(ClassifierMixin, SemiSupervisedEstimator):
    """A classifier for tables with many rows and few labels.

    It also has the parameters and attributes of `SemiSupervisedEstimator`, with `pseudo_labels=True` by default.

    Args:
        missing_label: The label that marks an unlabeled row, such as -1, or `None` if no label does. By default, a -1
            that could be a class or such a marker raises an error.
        class_weight: `"balanced"`, or the weight of each class.
        class_prior: The frequency of each class in the population, if the labeled rows are not a random sample of it.
            `"estimate"` estimates the frequencies from the unlabeled rows.

    Attributes:
        classes_: The sorted class labels.
        class_prior_: The class frequencies of the population: as given, as estimated, or those of the labels.
    """

    def __init__(
        self,
        *,
        column_types: Mapping[Hashable, str] | None = None,
        effort: float = 1.0,
        folds: int = 5,
        pretraining: Any = "default",
        pseudo_labels: bool = True,
        knockoffs: Any = None,
        extra_estimators: NamedEstimators | None = None,
        missing_label: Hashable = "auto",
        class_weight: ValuesByClass | None = None,
        class_prior: ValuesByClass | None = None,
        random_state: RandomState = None,
        accelerator: str = "auto",
        progress: bool = True,
    ) -> None:
        super().__init__(
            column_types=column_types,
            effort=effort,
            folds=folds,
            pretraining=pretraining,
            pseudo_labels=pseudo_labels,
            knockoffs=knockoffs,
            extra_estimators=extra_estimators,
            random_state=random_state,
            accelerator=accelerator,
            progress=progress,
        )
        self.missing_label = missing_label
        self.class_weight = class_weight
        self.class_prior = class_prior

    def _should_self_train(self) -> bool:
        """Pseudo-labels help only if the classes are well separated, and the labels have the population's priors."""
        targets = self._ensemble.data.targets
        is_wrong = self._ensemble.predict_out_of_fold().argmax(1) != targets.values
        error_ratio = np.average(is_wrong, weights=targets.weights) / (1 - targets.mean.max())
        return self.pseudo_labels and self.class_prior is None and error_ratio < _MAX_SELF_TRAINING_ERROR_RATIO

    def _encode_target(self, labels: Labels, unlabeled: FrameSubset) -> Targets:
        y, weights = labels.values, labels.weights
        classes = find_classes(y)
        self.classes_, self._target = np.array(classes), TargetMetadata(Task.CLASSIFICATION, "y", classes)
        if self.classes_.dtype.kind == "f":
            parse_numbers(y.to_frame())
            check_classification_targets(self.classes_)
        indices = encode_classes(y, classes)
        self.class_prior_ = frequencies = np.bincount(indices, weights) / weights.sum()
        if isinstance(self.class_prior, str):
            check_choice("class_prior", self.class_prior, ["estimate"])
            if len(unlabeled.positions) < _MIN_PRIOR_ESTIMATION_ROW_COUNT:
                raise ValueError(
                    f"class_prior='estimate' needs {_MIN_PRIOR_ESTIMATION_ROW_COUNT} unlabeled rows, "
                    f"got {len(unlabeled.positions)}."
                )
        elif self.class_prior is not None:
            self.class_prior_ = parse_class_prior(self.class_prior, self.classes_)
        weights = weights * parse_class_weight(self.class_weight, self.classes_, frequencies)[indices]
        return Targets(Task.CLASSIFICATION, indices, weights / weights.mean(), len(classes))

    def _fit_postprocessing(
        self, labeled: FrameSubset, targets: Targets, data: CrossValidationData, oof_predictions: dict[str, np.ndarray]
    ) -> Targets:
        """Bayes' rule adjusts the logits from the class frequencies of the labels to those of the population."""
        if self.class_prior is None:
            return targets
        if isinstance(self.class_prior, str):
            logits = self._ensemble.predict_raw(data.features.select_rows(slice(len(targets), None)))
            self.class_prior_ = estimate_prior(logits - data.targets.baseline_prediction)
        if isinstance(self.class_weight, str):  # Balanced classes count equally, whatever their priors.
            return targets
        class_weights = parse_class_weight(self.class_weight, self.classes_, self.class_prior_)
        label_counts = np.bincount(targets.values, targets.weights) / class_weights
        factors = self.class_prior_ * label_counts.sum() / label_counts
        self._ensemble.adjust_logits(np.log(factors))
        oof_predictions.update({name: logits + np.log(factors) for name, logits in oof_predictions.items()})
        return replace(targets, weights=targets.weights * factors[targets.values])

    def _compute_population_weights(self, sample_weights: np.ndarray, targets: Targets) -> np.ndarray:
        return sample_weights * (self.class_prior_ / np.bincount(targets.values, sample_weights))[targets.values]

    def _postprocess_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return softmax(outputs, axis=1)

    def _compute_acquisition_scores(self, features: FeatureSets, outputs: np.ndarray) -> np.ndarray:
        return 1 - softmax(outputs, axis=1).max(1)

    def predict_proba(self, X: TableLike) -> np.ndarray:
        """Returns the probabilities of `classes_` for the rows of `X`, of shape (row_count, class_count)."""
        return self._map_table(X, self._predict_estimates)

    def predict(self, X: TableLike) -> np.ndarray:
        """Returns the most probable class of each row of `X`, of shape (row_count,)."""
        indices = self._map_table(X, self._predict_class_indices)
        return self.classes_[indices]

    def _predict_class_indices(self, frame: pd.DataFrame) -> np.ndarray:
        return self._map_chunks(frame, lambda subset: self._predict_outputs(subset)[1].argmax(1))

    def score(self, X: TableLike, y: ColumnLike, sample_weight: ColumnLike = None) -> float:
        """Returns the accuracy on the rows of `X` that have a label in `y`."""
        frame = self._validate_table(X)
        is_minus_one_a_class = self.missing_label == "auto" and {-1, "-1"} & set(self.classes_.tolist())
        labels = Labels.from_arguments(X, frame, y, None if is_minus_one_a_class else self.missing_label, sample_weight)
        indices, _ = encode_categories(labels.values, self.classes_.tolist())
        is_correct = (indices >= 0) & (self.classes_[indices] == self.predict(X)[labels.positions])
        return float(np.average(is_correct, weights=labels.weights))
