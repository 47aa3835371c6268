"""The semi-supervised regressor."""

from dataclasses import replace

import numpy as np
from pytorch_tabular import TabularModel
from scipy.stats import norm
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.data.outliers import clip_target_outliers
from pt_core_plugin.data.table import EncodedTable
from pt_core_plugin.data.targets import TargetMetadata, Targets, Task
from pt_core_plugin.ensemble.base import CrossValidationData
from pt_core_plugin.ensemble.conformal import ConformalCalibrator
from pt_core_plugin.ensemble.representations import FeatureSets
from pt_core_plugin.ensemble.stacking import BLEND
from pt_core_plugin.estimators.base import ColumnLike, TableLike
from pt_core_plugin.estimators.fit_arguments import Labels
from pt_core_plugin.estimators.semi_supervised import PREDICTOR_STATE, SemiSupervisedEstimator
from pt_core_plugin.preprocessing.extrapolation import Extrapolator, fit_extrapolator
from pt_core_plugin.preprocessing.separators import parse_target
from pt_core_plugin.state import stored

_MIN_LABEL_COUNT_FOR_FLOOR = 20


@stored(
    "semi_supervised_regressor",
    **PREDICTOR_STATE,
    calibrator="_calibrator",
    extrapolator="_extrapolator",
    target_decimal="_target_decimal",
)
class SemiSupervisedRegressor(RegressorMixin, SemiSupervisedEstimator):
    """A regressor for tables with many rows and few labels.

    It has the parameters and attributes of `SemiSupervisedEstimator`.
    """

    _extrapolator: Extrapolator

    def _encode_target(self, labels: Labels, unlabeled: FrameSubset) -> Targets:
        y = labels.values
        values, self._target_decimal = parse_target(y, unlabeled.frame)
        values = clip_target_outliers(values, y.name, y.index)
        has_floor = len(values) >= _MIN_LABEL_COUNT_FOR_FLOOR and values.min() >= 0
        self._target = TargetMetadata.from_regression_values(values, has_floor=has_floor)
        return Targets(Task.REGRESSION, self._target.standardize(values), labels.weights / labels.weights.mean())

    def _fit_postprocessing(
        self, labeled: FrameSubset, targets: Targets, data: CrossValidationData, oof_predictions: dict[str, np.ndarray]
    ) -> Targets:
        oof_predictions.update({name: self._apply_floor(outputs) for name, outputs in oof_predictions.items()})
        self._calibrator = ConformalCalibrator(data, oof_predictions[BLEND], targets.weights)
        values = self._target.std * targets.values
        self._extrapolator = fit_extrapolator(
            labeled, self._pretrained.preprocessor, data.labeled_features.rows, values
        )
        return targets

    def _get_extrapolator(self) -> Extrapolator:
        return self._extrapolator

    def _apply_floor(self, z_scores: np.ndarray) -> np.ndarray:
        return z_scores.clip(min=(self._target.floor - self._target.mean) / self._target.std)

    def _convert_to_target_unit(self, z_scores: np.ndarray) -> np.ndarray:
        return self._target.unstandardize(z_scores).clip(min=self._target.floor)

    def _postprocess_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return self._convert_to_target_unit(outputs[:, 0])

    def _encode_rows(self, subset: FrameSubset) -> EncodedTable:
        rows = super()._encode_rows(subset)
        return rows.like(self._extrapolator.clip_values(rows.values)) if self._extrapolator.has_trend else rows

    def _predict_outputs(self, subset: FrameSubset) -> tuple[FeatureSets, np.ndarray]:
        features, outputs = super()._predict_outputs(subset)
        if self._extrapolator.has_trend:
            offsets = self._extrapolator.compute_offsets(
                self._extrapolator.read_columns(subset, self._pretrained.preprocessor)
            )
            outputs = outputs + offsets.numpy()[:, None] / self._target.std
        return features, self._apply_floor(outputs)

    def _compute_acquisition_scores(self, features: FeatureSets, outputs: np.ndarray) -> np.ndarray:
        return np.square(self._calibrator.predict_error_scale(features, outputs))

    def predict(self, X: TableLike) -> np.ndarray:
        """Returns the predicted value of each row of `X`, of shape (row_count,)."""
        return self._map_table(X, self._predict_estimates)

    def predict_interval(self, X: TableLike, coverage: float = 0.9) -> np.ndarray:
        """Predicts conformal intervals.

        Args:
            X: The rows.
            coverage: The fraction of the targets that the intervals contain, for rows like the labeled ones.

        Returns:
            The lower and upper bounds, of shape (row_count, 2).
        """
        frame = self._validate_table(X)
        quantile = self._calibrator.get_quantile(coverage)

        def predict_bounds(subset: FrameSubset) -> np.ndarray:
            features, outputs = self._predict_outputs(subset)
            half_widths = quantile * self._calibrator.predict_error_scale(features, outputs)
            values = self._extrapolator.read_columns(subset, self._pretrained.preprocessor)
            error_stds = self._extrapolator.compute_error_stds(values).numpy() / self._target.std
            half_widths += norm.ppf((1 + coverage) / 2) * error_stds
            return self._convert_to_target_unit(outputs + np.outer(half_widths, [-1, 1]))

        return self._map_chunks(frame, predict_bounds)

    @property
    def models_(self) -> dict[str, TabularModel]:
        """A new `TabularModel` for each neural learner in the blend. They predict z-scores of `y`, with the trend."""
        models = super().models_
        if self._extrapolator.has_trend:
            extrapolator = replace(self._extrapolator, slopes=self._extrapolator.slopes / self._target.std)
            for model in models.values():
                model.datamodule.extrapolators = [extrapolator]
        return models

    def distill(self, X: TableLike) -> TabularModel:
        """Trains one network to imitate the blend on the rows of `X`, and returns it as a `TabularModel`."""
        model = super().distill(X)
        if self._extrapolator.has_trend:
            model.datamodule.extrapolators = [self._extrapolator]
        return model

    def score(self, X: TableLike, y: ColumnLike, sample_weight: ColumnLike = None) -> float:
        """Returns R squared on the rows of `X` that have a label in `y`."""
        frame = self._validate_table(X)
        labels = Labels.from_arguments(X, frame, y, None, sample_weight, is_regression=True)
        values, _ = parse_target(labels.values, frame, self._target_decimal)
        return float(r2_score(values, self.predict(X)[labels.positions], sample_weight=labels.weights))
