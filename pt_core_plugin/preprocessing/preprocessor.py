"""The fitted transformation from a frame's input columns to an `EncodedTable`."""

import copy
import warnings
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.data.table import EncodedTable, Schema
from pt_core_plugin.preprocessing.base import (
    CONTINUOUS_TYPES,
    DECLARED,
    MIN_WARNING_ROW_COUNT,
    ColumnEncoder,
    ColumnType,
    DerivedFeatures,
)
from pt_core_plugin.preprocessing.categorical import CategoricalEncoder
from pt_core_plugin.preprocessing.datetime import DateColumn, DatetimeEncoder
from pt_core_plugin.preprocessing.derived.category_profiles import fit_category_profiles
from pt_core_plugin.preprocessing.derived.date_cycles import DateCycles
from pt_core_plugin.preprocessing.derived.text import TextFeatures
from pt_core_plugin.preprocessing.numeric import NumericEncoder
from pt_core_plugin.preprocessing.parsing import ColumnFormat
from pt_core_plugin.preprocessing.scaling import Scaling
from pt_core_plugin.state import stored


@stored(
    "tabular_preprocessor",
    "numeric_encoder",
    "categorical_encoder",
    "other_encoders",
    "missing_indicator_columns",
    "text_columns",
    "derived_features",
)
class TabularPreprocessor:
    """Coordinates one `ColumnEncoder` per column type.

    The encoded table has every encoder's continuous features, then the derived features, and then every
    encoder's categorical features.

    Args:
        continuous: The input columns of numbers, dates and durations that each become one continuous feature.
        categorical: The input columns that each become one categorical feature.
        dates: The input columns that are expanded into calendar fields.
        scaling: The unfitted scaling of the `continuous` columns. The default computes z-scores.
        allow_missing: If false, a missing value raises `ValueError`.
        allow_unseen: If false, an unseen category raises `ValueError`.
        reserved_category_count: The cardinality of an ignored categorical column, for `refit_ignored_columns`.
        text_columns: The `categorical` columns that hold free text. A text that repeats is also a category.

    Attributes:
        missing_indicator_columns: The indices of the continuous features that had missing values in training.
        derived_features: The further continuous features of texts, dates and high-cardinality categories.
    """

    def __init__(
        self,
        continuous: list[Hashable],
        categorical: list[Hashable],
        dates: Sequence[DateColumn] = (),
        scaling: Scaling | None = None,
        *,
        allow_missing: bool = True,
        allow_unseen: bool = True,
        reserved_category_count: int = 1,
        text_columns: Sequence[Hashable] = (),
    ) -> None:
        self.numeric_encoder = NumericEncoder(continuous, scaling or Scaling(), allow_missing=allow_missing)
        self.categorical_encoder = CategoricalEncoder(categorical, allow_missing, allow_unseen, reserved_category_count)
        datetime_encoder = DatetimeEncoder(dates, allow_missing=allow_missing, allow_unseen=allow_unseen)
        self.other_encoders: list[ColumnEncoder] = [datetime_encoder] if dates else []
        self.missing_indicator_columns: list[int] | None = None
        self.text_columns = list(text_columns)
        self.derived_features: list[DerivedFeatures] = []

    @property
    def encoders(self) -> list[ColumnEncoder]:
        return [self.numeric_encoder, self.categorical_encoder, *self.other_encoders]

    @property
    def is_fitted(self) -> bool:
        return self.missing_indicator_columns is not None

    @property
    def continuous(self) -> list[Hashable]:
        """The numeric encoder's input columns, which are the first continuous features."""
        return self.numeric_encoder.columns

    @property
    def categorical(self) -> list[Hashable]:
        """The categorical encoder's input columns, which are the first categorical features."""
        return self.categorical_encoder.columns

    @property
    def scaling(self) -> Scaling:
        return self.numeric_encoder.scaling

    @property
    def column_formats(self) -> dict[Hashable, ColumnFormat]:
        return self.numeric_encoder.column_formats

    @property
    def input_columns(self) -> list[Hashable]:
        """The columns that a frame must have."""
        return list(dict.fromkeys(name for encoder in self.encoders for name in encoder.columns))

    @cached_property
    def names(self) -> list[Hashable]:
        """The name of each feature of the encoded table."""
        continuous_names = [name for encoder in self.encoders for name in encoder.continuous_names]
        continuous_names += [name for features in self.derived_features for name in features.names]
        return continuous_names + [name for encoder in self.encoders for name in encoder.categorical_names]

    @property
    def feature_to_input_column(self) -> dict[Hashable, Hashable]:
        """The input column from which each feature is computed, by feature name."""
        input_columns: dict[Hashable, Hashable] = {
            name: features.column for features in self.derived_features for name in features.names
        }
        for encoder in self.encoders:
            feature_names = (*encoder.continuous_names, *encoder.categorical_names)
            input_columns |= {name: encoder.get_input_column(name) for name in feature_names}
        return {name: input_columns[name] for name in self.names}

    @property
    def categories(self) -> list[list[Hashable]]:
        """The categories of each categorical feature. A leading `None` stands for missing values."""
        return [categories for encoder in self.encoders for categories in encoder.categories]

    @cached_property
    def ignored(self) -> dict[Hashable, str]:
        """The reason for each ignored column or calendar field."""
        reasons = {name: reason for encoder in self.encoders for name, reason in encoder.ignored.items()}
        for features in self.derived_features:
            reasons.pop(features.column, None)
        return reasons

    @cached_property
    def schema(self) -> Schema:
        continuous_count = sum(len(encoder.continuous_names) for encoder in self.encoders)
        derived_sources: list[int] = []
        component_ranges = []
        for features in self.derived_features:
            component_ranges.append((continuous_count, continuous_count + features.component_count))
            derived_sources += [self.names.index(features.column)] * len(features.names)
            continuous_count += len(features.names)
        with_missing = [index for index, values in enumerate(self.categories, continuous_count) if values[0] is None]
        return Schema(
            continuous_count,
            cardinalities=tuple(map(len, self.categories)),
            columns_with_missing=(*(self.missing_indicator_columns or ()), *with_missing),
            derived_sources=tuple(derived_sources),
            component_ranges=tuple(component_ranges),
        )

    @property
    def column_types(self) -> pd.Series:
        """The type of each input column as a string, or the reason why it is ignored."""
        reasons = {name: f"ignored: {reason}" for name, reason in self.ignored.items()}
        return pd.Series(self._input_types | reasons, name="type")

    @cached_property
    def _input_types(self) -> dict[Hashable, str]:
        types = {
            name: self.column_formats.get(name, ColumnFormat()).column_type or ColumnType.NUMBER
            for name in self.continuous
        }
        types |= dict.fromkeys(self.categorical, ColumnType.CATEGORY)
        types |= {name: ColumnType.IGNORE for name, reason in self.ignored.items() if reason == DECLARED}
        types |= dict.fromkeys(self.text_columns, ColumnType.TEXT)
        return {name: column_type.value for name, column_type in types.items()}

    def get_type(self, name: Hashable) -> str:
        """Return the `ColumnType` value with which the input column `name` is parsed."""
        return self._input_types.get(name, "date")  # Only a source of calendar fields has no type of its own.

    def declare_types(self, column_types: Mapping[Hashable, str]) -> None:
        """Record the user's types before fitting. `split_columns_by_type` has already assigned the columns."""
        for name, column_type in column_types.items():
            if column_type in CONTINUOUS_TYPES:
                self.column_formats[name] = ColumnFormat(ColumnType(column_type))
            elif column_type == ColumnType.IGNORE:
                self.categorical_encoder.ignored[name] = DECLARED

    def fit_transform(
        self,
        subsets: Sequence[FrameSubset],
        category_subsets: Sequence[FrameSubset] | None = None,
        *,
        derives_features: bool = False,
    ) -> EncodedTable:
        """Fit on `subsets` and encode them.

        Args:
            subsets: The training rows.
            category_subsets: The rows from which categories are taken. The default is `subsets`.
            derives_features: Whether `derived_features` are fitted. Otherwise each column has only its own feature.

        Returns:
            The concatenated rows, of shape (row_count, len(names)).
        """
        for encoder in self.encoders:
            encoder.fit(subsets, category_subsets or subsets)
        self._clear_cache()
        self.derived_features = self._fit_date_and_text_features(subsets) if derives_features else []
        self._clear_cache()
        table = self.transform(subsets, is_training=True)
        # A column's sum is NaN exactly when one of its values is.
        self.missing_indicator_columns = table.continuous.sum(0).isnan().nonzero().flatten().tolist()
        self._clear_cache()
        table = EncodedTable(table.values, self.schema)
        return self._add_category_profiles(table) if derives_features else table

    def _fit_date_and_text_features(self, subsets: Sequence[FrameSubset]) -> list[DerivedFeatures]:
        date_columns = [name for name in self.continuous if self.get_type(name) == ColumnType.DATE]
        candidates: list[DerivedFeatures | None] = [
            DateCycles.fit([subset.get_column(name) for subset in subsets], self.column_formats[name])
            for name in date_columns
        ]
        for name in self.text_columns:
            candidates.append(
                TextFeatures.fit(pd.concat([subset.get_column(name).astype(object) for subset in subsets]))
            )
        return [features for features in candidates if features is not None and features.names]

    def _add_category_profiles(self, table: EncodedTable) -> EncodedTable:
        """Fit the profiles, which depend on all other features, and return `table` with them."""
        column_indices = {name: index for index, name in enumerate(self.categorical, table.schema.continuous)}
        profiles = fit_category_profiles(table, column_indices)
        if not profiles:
            return table
        self.derived_features += profiles
        self._clear_cache()
        continuous, categorical = table.values.tensor_split([table.schema.continuous], dim=1)
        blocks = [each.transform_indices(table.values[:, column_indices[each.column]]) for each in profiles]
        return EncodedTable(torch.cat([continuous, *blocks, categorical], dim=1), self.schema)

    def refit_ignored_columns(self, subsets: Sequence[FrameSubset]) -> "TabularPreprocessor":
        """Return a copy with the same schema, in which the ignored columns are fitted on `subsets`."""
        refitted = copy.deepcopy(self)
        for encoder in refitted.encoders:
            encoder.refit_ignored_columns(subsets)
        refitted._clear_cache()
        return refitted

    def transform(self, subsets: Sequence[FrameSubset], *, is_training: bool = False) -> EncodedTable:
        """Encode rows.

        Args:
            subsets: The rows, which must have the `input_columns`.
            is_training: Whether these are training rows, in which unseen categories and empty columns are expected.

        Returns:
            The concatenated rows, of shape (row_count, len(names)).
        """
        encoders, names = self.encoders, self.names
        widths = [len(encoder.continuous_names) for encoder in encoders]
        widths += [len(features.names) for features in self.derived_features]
        widths += [len(encoder.categorical_names) for encoder in encoders]
        row_counts = [len(subset.positions) for subset in subsets]
        values = np.zeros((sum(row_counts), sum(widths)), np.float32)
        for subset, rows in zip(subsets, np.split(values, np.cumsum(row_counts)[:-1]), strict=True):
            blocks = np.split(rows, np.cumsum(widths)[:-1], axis=1)
            for encoder, continuous, categorical in zip(encoders, blocks, blocks[-len(encoders) :], strict=False):
                encoder.transform(subset, continuous, categorical, is_training=is_training)
            for features, block in zip(self.derived_features, blocks[len(encoders) :], strict=False):
                block[:] = features.transform(subset.get_column(features.column), rows[:, names.index(features.column)])
        if not is_training and len(values) >= MIN_WARNING_ROW_COUNT:
            self._warn_about_empty_columns(values)
        return EncodedTable(torch.from_numpy(values), self.schema)

    def _clear_cache(self) -> None:
        """Discard the cached properties. Call it whenever the fitted state changes."""
        for name in ("names", "schema", "ignored", "_input_types"):
            vars(self).pop(name, None)

    def _warn_about_empty_columns(self, values: np.ndarray) -> None:
        """A feature that was complete in training and is now entirely missing suggests a failed join."""
        for index in np.setdiff1d(np.flatnonzero(np.isnan(values[0])), self.missing_indicator_columns or []):
            if self.names[index] not in self.ignored and np.isnan(values[:, index]).all():
                warnings.warn(
                    f"Column {self.names[index]!r} is empty, but had no missing values in training. "
                    "The mean is imputed.",
                    stacklevel=2,
                )
