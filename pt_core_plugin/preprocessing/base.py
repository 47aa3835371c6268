"""The column types, and the interfaces of the classes that turn input columns into features."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from enum import StrEnum

import numpy as np
import pandas as pd

from pt_core_plugin.data.frames import FrameSubset

# The reasons for ignoring a column. `column_types_` shows them, and saved models store them.
EMPTY, CONSTANT, UNIQUE, DECLARED = "empty", "constant", "each row has its own value", "set in column_types"
MIN_WARNING_ROW_COUNT = 20  # A smaller batch is no evidence of a distribution shift.


class ColumnType(StrEnum):
    """The type of an input column. The values are those of the `column_types` parameter."""

    NUMBER = "number"
    DATE = "date"
    DURATION = "duration"
    CATEGORY = "category"
    TEXT = "text"
    IGNORE = "ignore"


CONTINUOUS_TYPES = (ColumnType.NUMBER, ColumnType.DATE, ColumnType.DURATION)


class ColumnEncoder(ABC):
    """Encodes all input columns of one type, each as any number of continuous and categorical features.

    A subclass declares its state with `@stored`. Several encoders may read the same input column.

    Attributes:
        columns: The names of the input columns.
        continuous_names: The names of the continuous features.
        categorical_names: The names of the categorical features.
        categories: The categories of each categorical feature. A leading `None` stands for missing values.
        ignored: The reason for each feature that has no information. Its input values are not read.
    """

    columns: list[Hashable]
    ignored: dict[Hashable, str]
    continuous_names: Sequence[Hashable] = ()
    categorical_names: Sequence[Hashable] = ()
    categories: Sequence[list[Hashable]] = ()

    @abstractmethod
    def fit(self, subsets: Sequence[FrameSubset], category_subsets: Sequence[FrameSubset]) -> None:
        """Fit statistics on `subsets`, and categories on `category_subsets`."""

    @abstractmethod
    def transform(
        self, subset: FrameSubset, continuous: np.ndarray, categorical: np.ndarray, *, is_training: bool
    ) -> None:
        """Write the features of `subset` into zero-initialized float32 views of the encoded table.

        Args:
            subset: The rows to encode.
            continuous: The output of shape (row_count, len(continuous_names)), with NaN for missing values.
            categorical: The output of shape (row_count, len(categorical_names)), for category indices.
            is_training: Whether these are training rows, in which unseen categories are not reported.
        """

    def refit_ignored_columns(self, subsets: Sequence[FrameSubset]) -> None:  # noqa: B027
        """Fit the ignored columns again, without changing the schema. By default they stay ignored."""

    def get_input_column(self, feature_name: Hashable) -> Hashable:
        """Return the name of the input column from which a feature is computed."""
        return feature_name


class DerivedFeatures(ABC):
    """Fitted, scaled and never missing continuous features. A subclass declares its state with `@stored`.

    Attributes:
        column: The name of the input column.
    """

    column: Hashable

    @property
    @abstractmethod
    def part_names(self) -> list[str]:
        """The name of each feature, without the column's name."""

    @property
    def component_count(self) -> int:
        """The number of leading features that are principal components, in order of decreasing variance."""
        return 0

    @property
    def names(self) -> list[str]:
        return [f"{self.column}[{part}]" for part in self.part_names]

    @abstractmethod
    def transform(self, values: pd.Series, encoded: np.ndarray) -> np.ndarray:
        """Returns the features, of shape (row_count, len(names)).

        Args:
            values: The input column.
            encoded: The column's own feature, of shape (row_count,).
        """


def make_missing_value_error(name: Hashable) -> ValueError:
    return ValueError(f"Column {name!r} has missing values, and handle_missing_values is False.")
