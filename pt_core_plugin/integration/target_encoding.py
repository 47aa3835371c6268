"""The target handling of the data module: parsing, outlier clipping, target transforms and extrapolators."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
import torch
from pytorch_tabular import TabularDatamodule

from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.data.outliers import clip_target_outliers
from pt_core_plugin.preprocessing import extrapolation, labels, parsing
from pt_core_plugin.preprocessing.preprocessor import TabularPreprocessor
from pt_core_plugin.preprocessing.separators import check_separator_is_known
from pt_core_plugin.training.dataset import Dataset, get_target_dtype


class TargetEncodingDatamodule(TabularDatamodule):
    """The base class of `Datamodule` that converts target columns to tensors of shape (row_count, target_count).

    Attributes:
        target: The names of the target columns. It is empty in pretraining.
        classes: The sorted class labels of each target. It is empty except in classification.
        target_transforms: The fitted `target_transform` of each regression target, or `None`.
        extrapolators: One extrapolator per regression target. It is empty if no target has a trend.
    """

    preprocessor: TabularPreprocessor
    classes: list[list[Hashable]]
    extrapolators: list[extrapolation.Extrapolator]

    def _fit_encode_targets(self, subsets: Sequence[FrameSubset]) -> list[torch.Tensor | None]:
        """Fits the encoding, and returns the targets of the training subset and of the optional validation subset."""
        if self.config.task == "classification":
            self._fit_classes(subsets)
        if self.config.task != "regression":
            return [self._encode_targets(subset) for subset in subsets]
        self.preprocessor.numeric_encoder.fit_column_formats(subsets, self.target)
        for name in self.target:
            check_separator_is_known(name, self.preprocessor.column_formats.get(name))
        frame = pd.concat([self._parse_targets(subset) for subset in subsets])
        for name in self.target:
            frame[name] = clip_target_outliers(frame[name].to_numpy(), name, frame.index)
        train_row_count = len(subsets[0].positions)
        frames = {"fit": frame.iloc[:train_row_count], "inference": frame.iloc[train_row_count:]}
        return [self._transform_targets(values.copy(), stage) for stage, values in frames.items() if len(values)]

    def add_classes(self, subset: FrameSubset) -> None:
        """Adds an output for each class that only `subset` has, so that `evaluate` accepts those rows."""
        if not self.classes:
            return
        datasets = (self.train_dataset, self.validation_dataset)
        self._fit_classes([*(dataset.source for dataset in datasets), subset])
        for dataset in datasets:
            dataset.target = self._encode_targets(dataset.source)

    def _fit_classes(self, subsets: Sequence[FrameSubset]) -> None:
        self.classes = [labels.find_classes(*(subset.get_column(name) for subset in subsets)) for name in self.target]

    def _encode_targets(self, subset: FrameSubset) -> torch.Tensor | None:
        """Returns class indices or transformed regression values, or `None` in pretraining."""
        if self.classes:
            pairs = zip(map(subset.get_column, self.target), self.classes, strict=True)
            return torch.from_numpy(np.stack([labels.encode_classes(*pair) for pair in pairs], 1))
        return self._transform_targets(self._parse_targets(subset), "inference") if self.target else None

    def _parse_targets(self, subset: FrameSubset) -> pd.DataFrame:
        frame = subset.frame[self.target].take(subset.positions)
        values = parsing.parse_numbers(frame, self.preprocessor.column_formats)
        if np.isnan(values).any():
            row, column = np.argwhere(np.isnan(values))[0]
            raise ValueError(
                f"Target {self.target[column]!r} holds {frame.iat[row, column]!r}, which is not a finite number. "
                "Use NaN for a missing label."
            )
        return pd.DataFrame(values, frame.index, self.target)

    def _transform_targets(self, frame: pd.DataFrame, stage: str) -> torch.Tensor:
        values = self._target_transform(frame, stage).to_numpy(float)
        if not np.isfinite(values).all():
            raise ValueError(f"target_transform turned values of {self.target} into NaN or infinity.")
        return torch.tensor(values, dtype=get_target_dtype(self.config.accelerator))

    def _fit_extrapolators(self, train: Dataset) -> list[extrapolation.Extrapolator]:
        """Fits trends for an unbounded regression with quantile scaling, which prevents a network's extrapolation."""
        has_quantile_transform = "quantile" in str(self.config.continuous_feature_transform)
        is_unbounded_regression = self.config.task == "regression" and self.config.target_range is None
        if not (is_unbounded_regression and (self.config.quantile_scores or has_quantile_transform)):
            return []
        assert train.source is not None and train.target is not None
        extrapolators = [
            extrapolation.fit_extrapolator(train.source, self.preprocessor, train.rows, column)
            for column in train.target.double().numpy().T
        ]
        return extrapolators if any(extrapolator.has_trend for extrapolator in extrapolators) else []

    def _make_dataset(self, subset: FrameSubset, target: torch.Tensor | None) -> Dataset:
        """Encodes validation or inference rows, with the trend that the extrapolators add to their predictions."""
        rows = self.preprocessor.transform([subset])
        if not self.extrapolators:
            return Dataset(rows, target, source=subset)
        columns = [extrapolator.read_columns(subset, self.preprocessor) for extrapolator in self.extrapolators]
        values, trend = extrapolation.apply_trends(self.extrapolators, rows.values, columns)
        return Dataset(rows.like(values), target, source=subset, trend=trend)
