"""The encoder of the calendar features of date columns. Linear time is a feature of `NumericEncoder`."""

import copy
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from pt_core_plugin.data.frames import FrameSubset, get_distinct_frames
from pt_core_plugin.preprocessing.base import ColumnEncoder, ColumnType
from pt_core_plugin.preprocessing.categorical import CategoricalEncoder
from pt_core_plugin.preprocessing.parsing import ColumnFormat, fit_time_zone, parse_dates
from pt_core_plugin.state import stored

# The column's name, its `strftime` format, and pytorch-tabular's names of the calendar fields, such as "Month".
DateColumn = tuple[Hashable, str | None, list[str]]


@stored(
    "datetime_encoder",
    "columns",
    "categorical_names",
    "categories",
    "ignored",
    "date_columns",
    "column_formats",
    "field_encoder",
)
class DatetimeEncoder(ColumnEncoder):
    """Expands each date column into one categorical feature per calendar field, named `<column>_<field>`."""

    def __init__(self, date_columns: Sequence[DateColumn], *, allow_missing: bool, allow_unseen: bool) -> None:
        self.date_columns = list(date_columns)
        self.column_formats: dict[Hashable, ColumnFormat] = {}
        self.columns = [name for name, _, _ in date_columns]
        self.categorical_names = [f"{name}_{field}" for name, _, fields in date_columns for field in fields]
        self.field_encoder = CategoricalEncoder([*self.categorical_names], allow_missing, allow_unseen)
        self.ignored = self.field_encoder.ignored

    def get_input_column(self, feature_name: Hashable) -> Hashable:
        input_columns = [name for name, _, fields in self.date_columns for _ in fields]
        return input_columns[self.categorical_names.index(feature_name)]

    def fit(self, subsets: Sequence[FrameSubset], category_subsets: Sequence[FrameSubset]) -> None:
        for frame in get_distinct_frames(subsets):
            for name, date_format, _ in self.date_columns:
                if name not in self.column_formats:
                    self.column_formats[name] = ColumnFormat(ColumnType.DATE, masks_sentinels=True)
                    fit_time_zone(frame[name], self.column_formats[name])
                parse_dates(frame[name], self.column_formats[name], date_format)
        field_subsets = [self._extract_fields(subset) for subset in category_subsets]
        self.field_encoder.fit(field_subsets, field_subsets)
        self.categories = self.field_encoder.categories

    def transform(
        self, subset: FrameSubset, continuous: np.ndarray, categorical: np.ndarray, *, is_training: bool
    ) -> None:
        self.field_encoder.transform(self._extract_fields(subset), continuous, categorical, is_training=is_training)

    def _extract_fields(self, subset: FrameSubset) -> FrameSubset:
        """Return a table with one float column per calendar field, with NaN for missing dates."""
        field_values = {}
        for name, date_format, fields in self.date_columns:
            times = parse_dates(subset.get_column(name), copy.copy(self.column_formats[name]), date_format)
            for field in fields:
                values = times.dt.isocalendar().week if field == "Week" else getattr(times.dt, field.lower())
                field_values[f"{name}_{field}"] = values.astype(float).where(times.notna()).to_numpy()
        return FrameSubset.from_frame(pd.DataFrame(field_values))
