"""The predictors' `explain` and `measure_drift`, and the statistics that `fit` stores for them."""

import numpy as np
import pandas as pd
import torch

from pt_core_plugin.config_utils import check_number
from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.data.targets import TargetMetadata, Targets
from pt_core_plugin.diagnostics.drift import DriftReference, sample_row_indices, warn_of_drift
from pt_core_plugin.ensemble.stacking import StackedEnsemble
from pt_core_plugin.estimators.base import TableEstimator, TableLike
from pt_core_plugin.estimators.explanation import Background, Explainer
from pt_core_plugin.estimators.pretraining import PretrainedEncoder
from pt_core_plugin.ops.busy_waiting import limit_busy_waiting
from pt_core_plugin.preprocessing.extrapolation import Extrapolator

# The stored attributes, by key. All are `None` in an estimator from a release that did not have them.
DIAGNOSIS_STATE = {"background": "_background", "drift_reference": "_drift_reference", "drift": "drift_"}
_MAX_PERMUTATION_COUNT = 4096


class DiagnosableEstimator(TableEstimator):
    """A predictor that explains its predictions, and compares tables with its labeled rows."""

    _pretrained: PretrainedEncoder
    _ensemble: StackedEnsemble
    _target: TargetMetadata
    _background: Background | None
    _drift_reference: DriftReference | None
    drift_: pd.DataFrame | None

    def _postprocess_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Converts logits or z-scores to probabilities or to the target's unit."""
        raise NotImplementedError

    def _get_extrapolator(self) -> Extrapolator:
        return Extrapolator.make_empty()

    def _compute_population_weights(self, sample_weights: np.ndarray, targets: Targets) -> np.ndarray:
        """Returns the weights with which the labeled rows stand for the population."""
        return sample_weights

    def _make_explainer(self) -> Explainer:
        parts = (self._pretrained.preprocessor, self._ensemble, self._get_extrapolator(), self._target)
        return Explainer(*parts, self._postprocess_outputs, self.progress)

    def _fit_diagnostics(
        self, frame: pd.DataFrame, table: EncodedTable, weights: np.ndarray, groups: np.ndarray | None
    ) -> None:
        """Stores the statistics, sets `drift_`, and warns of drift.

        Args:
            frame: All rows, labeled or not.
            table: The encoded labeled rows, followed by the encoded unlabeled rows.
            weights: The population weight of each labeled row.
            groups: The group index of each labeled row, or `None`.
        """
        self._background = self._make_explainer().fit_background(frame)
        self._drift_reference, self.drift_ = DriftReference.from_rows(table, weights, groups), None
        if unlabeled := table[len(weights) :]:
            sample = unlabeled[torch.from_numpy(sample_row_indices(len(unlabeled), table.schema.columns))]
            self.drift_ = self._drift_reference.compare_rows(sample, self._pretrained.preprocessor, self._column_names)
            warn_of_drift(self.drift_)

    @limit_busy_waiting()
    def explain(
        self, X: TableLike, *, target: object = None, background: TableLike = None, permutation_count: int = 32
    ) -> pd.DataFrame:
        """Estimates each input column's Shapley value for each row. It needs captum.

        A row's values add up to its prediction minus the mean prediction of the background. The prediction is a
        regressor's `predict`, or a classifier's probability of one class.

        Args:
            X: The rows to explain.
            target: A class label, or one label for each row, such as `predict(X)`. The default is the last of
                `classes_`, which is the positive class of a binary target.
            background: The rows with which `X` is compared. The default is the training rows, labeled or not, of
                which the estimator stores only the mean prediction and each column's quantiles.
            permutation_count: The number of sampled column orders. The time is proportional to it.

        Returns:
            The values, of shape (row_count, column_count), with the index of `X`. `attrs["mean_prediction"]` is the
            mean prediction, or a dict by class if the rows explain different classes. If all rows explain one class,
            `attrs["target"]` is its label, which the header of a multiclass result shows too.
        """
        frame = self._validate_table(X)
        check_number("permutation_count", permutation_count, 1, _MAX_PERMUTATION_COUNT, integer=True)
        reference = self._background if background is None else self._validate_table(background, name="background")
        if reference is None:
            raise ValueError(
                "This estimator was saved by an earlier release, so it has no statistics of its training rows. "
                "Pass some of those rows as background, or fit it again."
            )
        values = self._make_explainer().explain_rows(frame, target, reference, permutation_count)
        return values[self._column_names]

    def measure_drift(self, X: TableLike) -> pd.DataFrame:
        """Tests whether each column of `X` is distributed as in the labeled rows.

        Args:
            X: The rows. A random sample of at most 10,000 is tested.

        Returns:
            One row for each input column. `distance`, from 0 to 1, is the Kolmogorov-Smirnov distance of numbers or
            the total variation distance of categories. `p_value` is corrected for the number of tests. `drifted` is
            whether `p_value` is below 0.005 and `distance` is at least 0.1. An ignored column has NaN and `False`.
        """
        frame = self._validate_table(X)
        if self._drift_reference is None:
            raise ValueError(
                "This estimator was saved by an earlier release, so it has no statistics of its labeled rows. "
                "Fit it again to use measure_drift."
            )
        preprocessor = self._pretrained.preprocessor
        subset = FrameSubset(frame, sample_row_indices(len(frame), len(preprocessor.names)))
        # The result reports unseen categories and empty columns, so their warnings are off, as in training.
        rows = preprocessor.transform([subset], is_training=True)
        return self._drift_reference.compare_rows(rows, preprocessor, self._column_names)
