"""Conversion of input tables to pandas frames, and row subsets of frames."""

import os
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds

_CHUNK_ELEMENT_COUNT = 500_000
_MIN_CHUNK_ROW_COUNT = 1024

# A table that is read from files: a Parquet file or directory, or a pyarrow dataset.
Source: TypeAlias = str | os.PathLike[str] | ds.Dataset


def is_source(table: object) -> bool:
    return isinstance(table, str | os.PathLike | ds.Dataset)


def reject_source(table: object, name: str) -> None:
    """Raise `TypeError` if the argument `name`, which must be in memory, is a path or a pyarrow dataset."""
    if is_source(table):
        raise TypeError(
            f"{name} must be a DataFrame in this call, got {type(table).__name__}. Load it with `pandas.read_parquet`, "
            "or in parts with `pt_core_plugin.read_batches`. `pretrain` and `unlabeled=` accept a path or a dataset."
        )


def to_pandas(table: object) -> object:
    """Convert a Polars or Arrow frame or column to pandas. Any other object is returned unchanged."""
    if isinstance(table, pd.DataFrame | pd.Series):
        return table
    if isinstance(table, pa.RecordBatch):
        return table.to_pandas()
    wrapped = nw.from_native(table, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError("The table is a lazy frame. Collect it first.")
    return wrapped.to_pandas() if isinstance(wrapped, nw.DataFrame | nw.Series) else table


def validate_frame(table: object, columns: Sequence[Hashable], name: str) -> pd.DataFrame:
    """Convert `table` to a pandas frame, and check that it has rows and exactly one of each of `columns`.

    Args:
        table: A pandas, Polars or Arrow frame.
        columns: The names of the required columns.
        name: The table's name in error messages.

    Returns:
        The frame, with all of its columns.
    """
    reject_source(table, name)
    frame = to_pandas(table)
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"{name} must be a pandas, Polars or Arrow DataFrame, got {type(frame).__name__}.")
    if len(frame) == 0:
        raise ValueError(f"{name} is empty: it has no rows.")
    if missing := [column for column in columns if column not in frame.columns]:
        raise ValueError(f"{name} is missing the columns {missing}.")
    if duplicated := sorted(set(frame.columns[frame.columns.duplicated()]) & set(columns), key=str):
        raise ValueError(f"{name} has more than one column named {duplicated}.")
    return frame


class FrameSubset(NamedTuple):
    """The rows of `frame` at the ascending indices `positions`. It avoids copying a large frame."""

    frame: pd.DataFrame
    positions: np.ndarray

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> "FrameSubset":
        return cls(frame, np.arange(len(frame)))

    def get_column(self, name: Hashable) -> pd.Series:
        """Return the subset's values of the column `name`."""
        column = self.frame[name]
        return column if len(self.positions) == len(column) else column.take(self.positions)

    def iterate_chunks(self) -> Iterator[pd.DataFrame]:
        """Yield the subset's rows in order, as frames of bounded size."""
        size = max(_MIN_CHUNK_ROW_COUNT, _CHUNK_ELEMENT_COUNT // self.frame.shape[1])
        for start in range(0, len(self.positions), size):
            if len(self.positions) == len(self.frame):
                yield self.frame.iloc[start : start + size]
            else:
                yield self.frame.take(self.positions[start : start + size])


def get_distinct_frames(subsets: Sequence[FrameSubset]) -> list[pd.DataFrame]:
    """Return each frame that the subsets refer to once, the longest first."""
    return sorted({id(subset.frame): subset.frame for subset in subsets}.values(), key=len, reverse=True)
