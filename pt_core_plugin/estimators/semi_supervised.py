"""The base class of the semi-supervised classifier and regressor."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from pytorch_tabular import TabularModel
from sklearn.base import is_regressor
from sklearn.utils.validation import check_is_fitted

from pt_core_plugin.config_utils import check_choice, check_number, load_config_dict, rollback_on_error
from pt_core_plugin.data.batching import concatenate_batches
from pt_core_plugin.data.folds import check_groups
from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.data.targets import TargetMetadata, Targets
from pt_core_plugin.data.weights import warn_of_truncated_weights
from pt_core_plugin.ensemble.base import CrossValidationData, Learner
from pt_core_plugin.ensemble.learners.sklearn_adapter import NamedEstimators, make_sklearn_learners
from pt_core_plugin.ensemble.registry import make_base_learners
from pt_core_plugin.ensemble.representations import FeatureSets
from pt_core_plugin.ensemble.stacking import BLEND, CONSTANT, LABELS_ONLY, LINEAR, StackedEnsemble
from pt_core_plugin.ensemble.summary import summarize_predictions
from pt_core_plugin.estimators.active_learning import sample_candidates, select_informative_rows
from pt_core_plugin.estimators.base import INPUT_STATE, ColumnLike, RandomState, TableLike
from pt_core_plugin.estimators.diagnosis import DIAGNOSIS_STATE, DiagnosableEstimator
from pt_core_plugin.estimators.distillation import distill_ensemble
from pt_core_plugin.estimators.fit_arguments import Labels, collect_unlabeled_rows
from pt_core_plugin.estimators.labeled_rows import LabeledRows
from pt_core_plugin.estimators.network_training import NetworkTrainer
from pt_core_plugin.estimators.neural_learner import FineTuningLearner, SelfTrainingLearner
from pt_core_plugin.estimators.pretraining import PretrainedEncoder, get_used_columns, prepare_pretraining
from pt_core_plugin.methods.vime import VIMEConfig
from pt_core_plugin.ops.busy_waiting import limit_busy_waiting
from pt_core_plugin.ops.threads import select_threads
from pt_core_plugin.preprocessing.column_types import validate_column_types
from pt_core_plugin.preprocessing.duplicates import drop_placeholder_rows, group_duplicate_rows
from pt_core_plugin.training.dataset import Dataset

FINE_TUNED, SELF_TRAINED = "fine-tuned", "self-trained"
# The stored attributes that both predictors have, by key.
PREDICTOR_STATE = INPUT_STATE | {
    **DIAGNOSIS_STATE,
    "pretrained": "_pretrained",
    "ensemble": "_ensemble",
    "target": "_target",
    "labeled_rows": "_labeled_rows",
    "row_count": "_row_count",
    "summary": "summary_",
    "oof_predictions": "oof_predictions_",
}
_MAX_UNLABELED_ROW_COUNT, _MAX_UNLABELED_TEXT_COUNT = 100_000, 10_000  # for the learners, not for pretraining
_MIN_DISTILLATION_ROW_COUNT = 100
_PREDICTION_WORK_PER_ROW = 100_000  # the multiply-adds of the learners that are not networks
_MAX_CHUNK_VALUE_COUNT, _MAX_CHUNK_ROW_COUNT = 1_000_000, 16_384


class SemiSupervisedEstimator(DiagnosableEstimator):
    """Pretrains an encoder on all rows, cross-validates several learners on the labels, and blends them.

    A missing value in `y` marks an unlabeled row. The types of the columns of `X` are inferred.

    Args:
        column_types: The types of columns by name, which override the inferred types.
        effort: A factor on the networks' training steps. Its square root scales the sizes of the other learners.
        folds: The number of cross-validation folds.
        pretraining: A self-supervised config, `"default"` for `VIMEConfig()`, `None` for no pretraining, or a
            `TabularModel` that has been pretrained on the same columns.
        pseudo_labels: Whether a network also trains on its own predictions for the unlabeled rows. The classifier
            does so only if the classes are well separated. It is off by default in the regressor.
        knockoffs: A `KnockoffConfig` or a sampler's name, with which pretraining and self-training corrupt rows. By
            default they use the columns' marginal distributions.
        extra_estimators: Further scikit-learn estimators for the ensemble, by name. They receive scaled numbers and
            one-hot categories, without missing values.
        random_state: The seed of all randomness.
        accelerator: The device on which networks train: `"auto"`, `"cpu"` or `"gpu"`.
        progress: Whether progress bars are shown on a terminal or in a notebook.

    Attributes:
        summary_: The out-of-fold scores of a constant, of each learner, of the blend of the learners that use only
            labels, and of the whole blend. The blends' scores are slightly optimistic, because the same folds
            determined their weights.
        drift_: The result of `measure_drift` for the unlabeled rows, or `None` if there were none.
        oof_predictions_: The blend's out-of-fold probabilities or values, for each labeled row in order.
        column_types_: The type of each column, or the reason why it is ignored.
    """

    missing_label: Hashable = None

    def __init__(
        self,
        *,
        column_types: Mapping[Hashable, str] | None = None,
        effort: float = 1.0,
        folds: int = 5,
        pretraining: Any = "default",
        pseudo_labels: bool = False,
        knockoffs: Any = None,
        extra_estimators: NamedEstimators | None = None,
        random_state: RandomState = None,
        accelerator: str = "auto",
        progress: bool = True,
    ) -> None:
        self.column_types = column_types
        self.effort = effort
        self.folds = folds
        self.pretraining = pretraining
        self.pseudo_labels = pseudo_labels
        self.knockoffs = knockoffs
        self.extra_estimators = extra_estimators
        self.random_state = random_state
        self.accelerator = accelerator
        self.progress = progress

    def _encode_target(self, labels: Labels, unlabeled: FrameSubset) -> Targets:
        """Validates the labels and the parameters that concern them, and sets `_target`."""
        raise NotImplementedError

    def _fit_postprocessing(
        self, labeled: FrameSubset, targets: Targets, data: CrossValidationData, oof_predictions: dict[str, np.ndarray]
    ) -> Targets:
        """Fits what follows the ensemble, and applies it to `oof_predictions`. Returns the targets to score them on."""
        raise NotImplementedError

    def _compute_acquisition_scores(self, features: FeatureSets, outputs: np.ndarray) -> np.ndarray:
        """Returns how informative each row's label would be."""
        raise NotImplementedError

    def _should_self_train(self) -> bool:
        return self.pseudo_labels

    def fit(
        self,
        X: TableLike,
        y: ColumnLike,
        sample_weight: ColumnLike = None,
        groups: ColumnLike = None,
        unlabeled: TableLike = None,
    ) -> Self:
        """Fits the estimator to the labeled and the unlabeled rows.

        Args:
            X: The features, of shape (row_count, column_count).
            y: The label of each row, or a missing value if the row is unlabeled.
            sample_weight: The weight of each row. The weights of unlabeled rows are ignored.
            groups: The group of each row, such as its customer or its month. A group stays in one fold.
            unlabeled: Further unlabeled rows, for scikit-learn's tools that do not accept missing values in `y`. Of a
                Parquet file or directory, or a pyarrow dataset, a random sample of up to 500,000 rows is used.

        Returns:
            The estimator.
        """
        with rollback_on_error(self), limit_busy_waiting():
            check_number("folds", self.folds, 2, 32, integer=True)
            check_choice("pseudo_labels", self.pseudo_labels, [True, False])
            frame = self._validate_table(X, is_fitting=True)
            all_labels = Labels.from_arguments(
                X, frame, y, self.missing_label, sample_weight, groups, is_regression=is_regressor(self)
            )
            labels = all_labels.drop_zero_weights()
            unlabeled_rows = collect_unlabeled_rows(frame, all_labels, self._read_unlabeled(unlabeled))
            targets = self._encode_target(labels, unlabeled_rows)
            self._target.name = y.name if isinstance(getattr(y, "name", None), str) else "target"
            labeled_rows = FrameSubset(unlabeled_rows.frame, labels.positions)
            table, group_indices = self._fit_ensemble(labeled_rows, unlabeled_rows, targets, labels.get_group_indices())
            oof_predictions = self._finalize_ensemble(labeled_rows, targets)

            is_used = all_labels.weights > 0
            self.oof_predictions_ = np.empty((len(is_used), *oof_predictions.shape[1:]))
            self.oof_predictions_[is_used] = oof_predictions
            if not is_used.all():  # No learner has trained on these labels.
                self.oof_predictions_[~is_used] = self._predict_estimates(frame.take(all_labels.positions[~is_used]))
            preprocessor = self._pretrained.preprocessor
            self.column_types_ = preprocessor.column_types[self._column_names]
            self._labeled_rows = LabeledRows.from_subset(FrameSubset(frame, all_labels.positions), preprocessor)
            self._row_count = len(frame)
            weights = self._compute_population_weights(labels.weights, targets)
            self._fit_diagnostics(labeled_rows.frame, table, weights, group_indices)
        return self

    def _fit_ensemble(
        self, labeled: FrameSubset, unlabeled: FrameSubset, targets: Targets, groups: np.ndarray | None
    ) -> tuple[EncodedTable, np.ndarray | None]:
        """Pretrains the encoder, and cross-validates the learners. Returns the encoded rows and the labels' groups."""
        learners: dict[str, Learner] = make_base_learners()
        reserved_names = [*learners, FINE_TUNED, SELF_TRAINED, LINEAR, CONSTANT, LABELS_ONLY, BLEND]
        learners |= make_sklearn_learners(self.extra_estimators, reserved_names, targets.task)
        trainer, column_types = self._make_trainer(), validate_column_types(self.column_types, self._column_names)
        columns = get_used_columns(self._column_names, column_types)
        if targets.is_classification and groups is not None:
            check_groups(targets.values, groups)

        pretrained = self._pretrain_encoder(labeled.frame, column_types, trainer)
        positions = drop_placeholder_rows(unlabeled, columns, labeled).positions
        max_row_count = _MAX_UNLABELED_TEXT_COUNT if pretrained.preprocessor.text_columns else _MAX_UNLABELED_ROW_COUNT
        sample = np.sort(np.random.default_rng(trainer.seed).permutation(positions)[:max_row_count])
        subsets = [labeled, FrameSubset(labeled.frame, sample)] if len(sample) else [labeled]
        preprocessor = pretrained.preprocessor.refit_ignored_columns(subsets)
        self._pretrained = replace(pretrained, preprocessor=preprocessor)
        table = preprocessor.transform(subsets, is_training=not isinstance(self.pretraining, TabularModel))
        columns = [name for name in columns if name not in preprocessor.ignored] or columns
        groups = group_duplicate_rows(labeled, subsets[1:], columns, targets.values, targets.task, groups)

        is_pretrained = self.pretraining is not None
        encoder = pretrained.encoder if is_pretrained else None
        self._ensemble = StackedEnsemble(table, targets, encoder, trainer.seed, groups, self.folds, self.effort)
        warn_of_truncated_weights(targets.weights, self._ensemble.data.targets.weights)
        learners[FINE_TUNED] = FineTuningLearner(trainer, self._pretrained, is_pretrained=is_pretrained)
        self._ensemble.cross_validate_learners(learners)
        if len(sample) and self._should_self_train():
            learner = SelfTrainingLearner(trainer, self._pretrained, table, self.knockoffs)
            self._ensemble.cross_validate_learners({SELF_TRAINED: learner})
        elif self.knockoffs is not None and not self._accepts_knockoffs_in_pretraining():
            message = "knockoffs had no effect: pretraining has its own setting, and no network was self-trained."
            warnings.warn(message, stacklevel=3)
        return table, groups

    def _accepts_knockoffs_in_pretraining(self) -> bool:
        """Returns whether `pretraining` is a config whose `knockoffs` field is unset."""
        if self.pretraining is None or isinstance(self.pretraining, TabularModel):
            return False
        return (
            self.pretraining == "default"
            or load_config_dict("pretraining", self.pretraining).get("knockoffs", "") is None
        )

    def _pretrain_encoder(
        self, frame: pd.DataFrame, column_types: Mapping[Hashable, str], trainer: NetworkTrainer
    ) -> PretrainedEncoder:
        if isinstance(self.pretraining, TabularModel):
            return PretrainedEncoder.from_model(self.pretraining, self._column_names, column_types)
        method = VIMEConfig() if self.pretraining == "default" else self.pretraining
        if self._accepts_knockoffs_in_pretraining():
            method = load_config_dict("pretraining", method) | {"knockoffs": self.knockoffs}
        preprocessor, rows, objective, job = prepare_pretraining(
            frame, method, column_types, trainer, is_for_ensemble=True
        )
        if method is not None:
            trainer.fit(objective, rows, Dataset(rows), job)
        return PretrainedEncoder(objective.config, preprocessor, objective.encoder)

    def _finalize_ensemble(self, labeled: FrameSubset, targets: Targets) -> np.ndarray:
        """Refits the learners on all labels, sets `summary_`, and returns the out-of-fold probabilities or values."""
        ensemble, data = self._ensemble, self._ensemble.data
        oof_predictions = ensemble.get_calibrated_oof_predictions()
        weights = dict.fromkeys(ensemble.learners, 0.0) | ensemble.combiner.weights | {BLEND: 1.0}
        has_enough_labels = ensemble.has_enough_labels
        ensemble.finalize()
        scored_targets = self._fit_postprocessing(labeled, targets, data, oof_predictions)
        self.summary_ = summarize_predictions(oof_predictions, scored_targets, data.groups, self._target.std)
        if not has_enough_labels:  # A fold can lack the class that it scores, so the scores would mislead.
            self.summary_[:] = np.nan
        self.summary_.insert(0, "weight", pd.Series(weights))
        return self._postprocess_outputs(oof_predictions[BLEND])

    @property
    def models_(self) -> dict[str, TabularModel]:
        """A new `TabularModel` for each neural learner in the blend. They predict class indices or z-scores of `y`."""
        check_is_fitted(self)
        target = TargetMetadata(self._target.task, "y", list(range(len(self._target.classes))))
        learners = self._ensemble.learners.items()
        networks = {name: learner.network for name, learner in learners if isinstance(learner, FineTuningLearner)}
        return {name: self._pretrained.wrap_network(network, target) for name, network in networks.items()}

    def _encode_rows(self, subset: FrameSubset) -> EncodedTable:
        return self._pretrained.preprocessor.transform([subset])

    def _predict_outputs(self, subset: FrameSubset) -> tuple[FeatureSets, np.ndarray]:
        """Returns the rows' feature sets, and their logits or z-scores."""
        features = self._ensemble.transformer.transform(self._encode_rows(subset))
        return features, self._ensemble.predict_raw(features)

    def _map_chunks(self, frame: pd.DataFrame, function: Callable[[FrameSubset], np.ndarray]) -> np.ndarray:
        """Concatenates the results of `function` on chunks of `frame`, which bounds the memory."""
        width = max(len(self._target.classes), frame.shape[1])
        chunk_size = min(_MAX_CHUNK_ROW_COUNT, _MAX_CHUNK_VALUE_COUNT // width + 1)
        chunks = (frame.iloc[start : start + chunk_size] for start in range(0, len(frame), chunk_size))
        with select_threads(len(frame) * _PREDICTION_WORK_PER_ROW):
            return concatenate_batches((function(FrameSubset.from_frame(chunk)) for chunk in chunks), len(frame))

    def _predict_estimates(self, frame: pd.DataFrame) -> np.ndarray:
        return self._map_chunks(frame, lambda subset: self._postprocess_outputs(self._predict_outputs(subset)[1]))

    @limit_busy_waiting()
    def rows_to_label(self, X: TableLike, n: int) -> np.ndarray:
        """Selects the rows whose labels would be most informative: uncertain, representative and diverse ones.

        Args:
            X: The candidate rows. Rows that had a label in `fit` are recognized by their values, and skipped.
            n: The number of rows to select.

        Returns:
            The positions of the selected rows in `X`, of shape (n,).
        """
        frame = self._validate_table(X)
        check_number("n", n, 1, len(frame), integer=True)
        positions = sample_candidates(self._labeled_rows.find_candidates(frame, self._pretrained.preprocessor, n), n)
        features, outputs = self._predict_outputs(FrameSubset(frame, positions))
        scores = self._compute_acquisition_scores(features, outputs)
        return positions[select_informative_rows(features["pca"], scores, n)]

    @limit_busy_waiting()
    def distill(self, X: TableLike) -> TabularModel:
        """Trains one network to imitate the blend.

        Args:
            X: The rows on which it imitates the blend. They need no labels. Pass all that you have, and at least 100.

        Returns:
            A `TabularModel` that stores no rows, predicts faster than the estimator, and exports to ONNX.
        """
        frame = self._validate_table(X)
        min_row_count = min(_MIN_DISTILLATION_ROW_COUNT, self._row_count)
        if len(frame) < min_row_count:
            raise ValueError(f"distill needs at least {min_row_count} rows, but X has {len(frame)}.")
        return distill_ensemble(self._ensemble, self._pretrained, self._target, frame, self._make_trainer())
