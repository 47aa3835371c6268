"""The encoder of categorical columns."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.data.table import UNKNOWN
from pt_core_plugin.preprocessing.base import (
    CONSTANT,
    DECLARED,
    EMPTY,
    MIN_WARNING_ROW_COUNT,
    UNIQUE,
    ColumnEncoder,
    make_missing_value_error,
)
from pt_core_plugin.preprocessing.categories import encode_categories, fit_categories
from pt_core_plugin.state import stored

_HIGH_CARDINALITY_RARE_FRACTION = 0.25


@stored(
    "categorical_encoder",
    "columns",
    "categorical_names",
    "allow_missing",
    "allow_unseen",
    "reserved_category_count",
    "categories",
    "ignored",
    "high_cardinality_columns",
)
@dataclass
class CategoricalEncoder(ColumnEncoder):
    """Encodes each column as one feature of category indices.

    Attributes:
        reserved_category_count: The cardinality of an ignored column. `refit_ignored_columns` fills these entries,
            which are `None` until then.
        high_cardinality_columns: The columns in which unseen categories are expected, and cause no warning.
    """

    columns: list[Hashable]
    allow_missing: bool = True
    allow_unseen: bool = True
    reserved_category_count: int = 1
    categories: list[list[Hashable]] = field(default_factory=list)
    ignored: dict[Hashable, str] = field(default_factory=dict)
    high_cardinality_columns: list[Hashable] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.categorical_names = self.columns

    def fit(self, subsets: Sequence[FrameSubset], category_subsets: Sequence[FrameSubset]) -> None:
        self.categories = [self._fit_column(category_subsets, name) for name in self.columns]

    def refit_ignored_columns(self, subsets: Sequence[FrameSubset]) -> None:
        for index, name in enumerate(self.columns):
            if self.ignored.get(name) not in (None, DECLARED):
                del self.ignored[name]
                categories = [category for category in self._fit_column(subsets, name) if category is not None]
                cardinality = len(self.categories[index])
                self.categories[index] = [None, *categories, *[None] * cardinality][:cardinality]

    def transform(
        self, subset: FrameSubset, continuous: np.ndarray, categorical: np.ndarray, *, is_training: bool
    ) -> None:
        for index, name in enumerate(self.columns):
            if name not in self.ignored:
                column = subset.get_column(name)
                categorical[:, index], is_missing = encode_categories(column, self.categories[index])
                if not self.allow_missing and is_missing.any():
                    raise make_missing_value_error(name)
                is_unseen = (categorical[:, index] == UNKNOWN) & ~is_missing
                if not is_training and is_unseen.any():
                    self._report_unseen(column[is_unseen], present_count=(~is_missing).sum())

    def _fit_column(self, subsets: Sequence[FrameSubset], name: Hashable) -> list[Hashable]:
        """Return the column's categories, and ignore it if they cannot distinguish any rows."""
        if self.ignored.get(name) == DECLARED:
            return [None]
        categories, rare_fraction = fit_categories([subset.get_column(name) for subset in subsets])
        if rare_fraction > _HIGH_CARDINALITY_RARE_FRACTION:
            self.high_cardinality_columns.append(name)
        if len(categories) + (rare_fraction > 0) > 1:
            return categories
        self.ignored[name] = UNIQUE if rare_fraction else EMPTY if categories == [None] else CONSTANT
        return [None] * self.reserved_category_count

    def _report_unseen(self, unseen: pd.Series, present_count: int) -> None:
        """Raise `ValueError` if unseen categories are not allowed, and warn if they are an unexpected majority."""
        name, value = unseen.name, unseen.tolist()[0]
        if not self.allow_unseen:
            raise ValueError(
                f"Column {name!r} holds the unseen category {value!r}, and handle_unknown_categories is False. "
                "A category that occurs in only one training row counts as unseen."
            )
        is_majority = present_count >= MIN_WARNING_ROW_COUNT and len(unseen) > present_count / 2
        if is_majority and name not in self.high_cardinality_columns:
            warnings.warn(
                f"Column {name!r} mostly holds categories unseen in training, such as {value!r}. "
                "They are encoded as unknown.",
                stacklevel=2,
            )
