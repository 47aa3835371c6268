"""The stacked ensemble: cross-validation, calibration and blending of base learners."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from pt_core_plugin.data.folds import assign_folds, count_groups_by_class
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.data.targets import Targets
from pt_core_plugin.data.weights import truncate_weights
from pt_core_plugin.ensemble.base import CrossValidationData, Learner, Predictor
from pt_core_plugin.ensemble.combiner import LinearCombiner, fit_combiner
from pt_core_plugin.ensemble.date_screening import find_irrelevant_cycles
from pt_core_plugin.ensemble.grouping import infer_groups
from pt_core_plugin.ensemble.learners.linear import LinearLearner
from pt_core_plugin.ensemble.representations import MAX_UNLABELED_ROW_COUNT, FeatureSets, FeatureSetTransformer
from pt_core_plugin.ops.threads import map_tasks, start_tasks
from pt_core_plugin.state import stored

# Reserved row names in `summary_`.
CONSTANT, LABELS_ONLY, BLEND, LINEAR = "constant", "labels only", "blend", "linear"
DEFAULT_FOLD_COUNT = 5
# The rows of one prediction task.
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 256, 4096
_MIN_SCORABLE_ROW_COUNT = 12
_MIN_SCORABLE_FRACTION = 0.5
Result = TypeVar("Result")


@stored("stacked_ensemble", "transformer", "learners", "combiner")
class StackedEnsemble:
    """Base learners, combined with weights that are fitted to their out-of-fold predictions.

    Construct it, call `cross_validate_learners` one or more times, and call `finalize` before `predict_raw`.

    Args:
        rows: The labeled rows, followed by the unlabeled rows.
        targets: The labels.
        encoder: A pretrained encoder in evaluation mode, or `None`.
        seed: The random seed.
        groups: The group index of each labeled row. If it is `None` and `folds` is a number, groups are inferred.
        folds: The maximum number of folds, or the fold index of each labeled row.
        effort: The estimator's `effort`.

    Attributes:
        transformer: The map from rows to the learners' feature sets.
        learners: The learners by name. After `finalize`, only those with a weight remain.
        combiner: The weights and the calibration.
        data: The training data. `finalize` deletes it, with `oof_predictions` and `fold_predictors`.
    """

    combiner: LinearCombiner

    def __init__(
        self,
        rows: EncodedTable,
        targets: Targets,
        encoder: nn.Module | None,
        seed: int,
        groups: np.ndarray | None = None,
        folds: int | np.ndarray = DEFAULT_FOLD_COUNT,
        effort: float = 1.0,
    ) -> None:
        unlabeled = rows[len(targets) :].subsample(MAX_UNLABELED_ROW_COUNT, torch.Generator().manual_seed(seed))
        sample = rows.like(torch.cat([rows.values[: len(targets)], unlabeled.values]))
        irrelevant_indices = find_irrelevant_cycles(rows[: len(targets)], targets)
        self.transformer = FeatureSetTransformer(sample, encoder, irrelevant_indices)
        features = self.transformer.transform(sample)
        if not isinstance(folds, np.ndarray):
            groups = infer_groups(features["pca"], targets) if groups is None else groups
            fold_count = min(folds, len(targets) if groups is None else groups.max() + 1)
            folds = assign_folds(targets.values, targets.task, fold_count, seed, groups)
        weights = truncate_weights(targets.weights, targets.values if targets.is_classification else None)
        targets = replace(targets, weights=weights / weights.mean())
        self.data = CrossValidationData(features, targets, folds, seed, groups, effort)
        self.learners: dict[str, Learner] = {}
        self.fold_predictors: dict[str, list[Predictor]] = {}
        self.oof_predictions: dict[str, np.ndarray] = {}

    @property
    def scorable_mask(self) -> np.ndarray:
        """A mask of the labeled rows whose class also occurs in another fold. In regression, it selects all rows."""
        targets = self.data.targets
        if not targets.is_classification:
            return np.ones(len(targets), bool)
        return count_groups_by_class(targets.values, self.data.folds)[targets.values] > 1

    @property
    def has_enough_labels(self) -> bool:
        """Whether cross-validation can calibrate the learners. If not, the ensemble is one linear model."""
        mask, targets = self.scorable_mask, self.data.targets
        has_two_classes = not targets.is_classification or len(np.unique(targets.values[mask])) > 1
        return bool(has_two_classes and mask.sum() >= _MIN_SCORABLE_ROW_COUNT and mask.mean() > _MIN_SCORABLE_FRACTION)

    def cross_validate_learners(self, learners: Mapping[str, Learner]) -> None:
        """Fits the applicable `learners` on each fold, adds them to the ensemble, and refits the combiner."""
        applicable = {name: learner for name, learner in learners.items() if learner.is_applicable(self.data)}
        if not self.has_enough_labels and LINEAR not in self.learners:
            applicable[LINEAR] = LinearLearner()
        self.learners |= applicable
        for name, results in _map_learners(self._cross_validate_learner, applicable).items():
            self.fold_predictors[name], self.oof_predictions[name] = results
        self.combiner = self._fit_combiner(self.learners)

    def _cross_validate_learner(self, learner: Learner) -> tuple[list[Predictor], np.ndarray]:
        predictors = learner.fit_folds(self.data)
        return predictors, self.data.predict_out_of_fold(predictors)

    def _fit_combiner(self, names: Iterable[str]) -> LinearCombiner:
        if not self.has_enough_labels:
            return LinearCombiner({LINEAR: 1.0}, {LINEAR: 1.0}, np.zeros(self.data.targets.output_dim))
        mask = self.scorable_mask
        return fit_combiner({name: self.oof_predictions[name][mask] for name in names}, self.data.targets[mask])

    def predict_out_of_fold(self) -> np.ndarray:
        """Returns the combined out-of-fold predictions, of shape (label_count, output_dim)."""
        return self.combiner.combine(self.oof_predictions)

    def get_calibrated_oof_predictions(self) -> dict[str, np.ndarray]:
        """Returns the out-of-fold predictions of `CONSTANT`, each learner, `LABELS_ONLY` and `BLEND`, by name."""
        targets = self.data.targets
        predictions = {CONSTANT: np.tile(targets.baseline_prediction, (len(targets), 1))}
        for name, values in self.oof_predictions.items():
            is_calibrated = self.has_enough_labels
            predictions[name] = self._fit_combiner([name]).combine({name: values}) if is_calibrated else values
        supervised_names = [name for name, learner in self.learners.items() if not learner.uses_unlabeled]
        predictions[LABELS_ONLY] = self._fit_combiner(supervised_names).combine(self.oof_predictions)
        predictions[BLEND] = self.predict_out_of_fold()
        return predictions

    def predict_by_fold(self, rows: EncodedTable) -> np.ndarray:
        """Returns each fold's blend, of shape (fold_count, row_count, output_dim). Call it before `finalize`."""
        features = self.transformer.transform(rows)

        def predict_fold(fold: int) -> np.ndarray:
            predictions = {name: self.fold_predictors[name][fold](features) for name in self.combiner.weights}
            return self.combiner.combine(predictions)

        return np.stack(map_tasks(predict_fold, range(len(self.data.validation_masks))))

    def finalize(self) -> None:
        """Keeps the learners that have a weight, fits them on all labels, and deletes the training data."""
        self.learners = {name: self.learners[name] for name in self.combiner.weights}
        _map_learners(lambda learner: learner.finalize(self.data), self.learners)
        del self.data, self.fold_predictors, self.oof_predictions

    def adjust_logits(self, offsets: np.ndarray) -> None:
        """Adds `offsets`, of shape (class_count,), to all later predictions."""
        self.combiner = replace(self.combiner, bias=self.combiner.bias + offsets)

    def predict_raw(self, features: FeatureSets) -> np.ndarray:
        """Returns logits or z-scores, of shape (row_count, output_dim)."""
        size = min(max(len(features) // 2 + 1, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
        batches = [features.select_rows(slice(start, start + size)) for start in range(0, len(features), size)]
        return np.concatenate(map_tasks(self._predict_batch, batches))

    def _predict_batch(self, features: FeatureSets) -> np.ndarray:
        return self.combiner.combine({name: learner.predict(features) for name, learner in self.learners.items()})


def _map_learners(function: Callable[[Learner], Result], learners: Mapping[str, Learner]) -> dict[str, Result]:
    """Returns the result of `function` for each learner, by name.

    The thread-safe learners run in worker threads. Meanwhile, the others run sequentially in the calling thread.
    """
    concurrent = {name: learner for name, learner in learners.items() if learner.is_thread_safe}
    with start_tasks(function, list(concurrent.values())) as concurrent_results:
        results = {name: function(learner) for name, learner in learners.items() if name not in concurrent}
        results |= dict(zip(concurrent, concurrent_results, strict=True))
    return {name: results[name] for name in learners}
