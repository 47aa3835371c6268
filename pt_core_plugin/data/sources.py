"""Reading a table that is larger than memory: in batches, by row position, or as a random sample."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds

from pt_core_plugin.config_utils import check_number
from pt_core_plugin.data.frames import Source, is_source
from pt_core_plugin.data.source_files import SourceFile, cast_table, find_common_type, list_files

_MAX_SAMPLE_ROW_COUNT, _MAX_SAMPLE_BYTE_COUNT = 500_000, 160_000_000
_MAX_BATCH_ROW_COUNT, _MAX_BATCH_BYTE_COUNT = 65_536, 16_000_000
_PROBED_GROUP_COUNT, _PROBED_ROW_COUNT = 8, 256
_PARSED_VALUE_SIZE = 8  # Preprocessing converts every number to float64.


class SourceTable:
    """The rows of all files of a source, numbered in the order of the files.

    Args:
        source: A Parquet file or directory, or a pyarrow dataset.
        columns: The columns to read. By default, all are read except those of a stored pandas index.
        name: The source's name in error messages.

    Attributes:
        group_bounds: The position of each row group's first row, followed by the number of rows.

    Raises:
        ValueError: A file's metadata is corrupt, or the file lacks one of `columns` or has an incompatible type.
    """

    def __init__(self, source: Source, columns: Sequence[Hashable] | None = None, name: str = "source") -> None:
        self.files = list_files(source)
        if not self.files:
            raise ValueError(f"{name} is empty: it has no file with rows.")
        stored_names = dict.fromkeys(column for file in self.files for column in file.types)
        if columns is None:
            names = source.schema.names if isinstance(source, ds.Dataset) else stored_names
            columns = [column for column in names if not any(column in file.index_columns for file in self.files)]
        if len(columns) == 0:
            raise ValueError(f"{name} has no columns to read.")
        if missing := [column for column in columns if column not in stored_names]:
            raise ValueError(f"{name} is missing the columns {missing}, as in the file {self.files[0].path}.")
        self.schema = pa.schema({column: find_common_type(self.files, column) for column in map(str, columns)})
        self.category_columns = [
            column
            for column in self.schema.names
            if all(pa.types.is_dictionary(file.types[column]) for file in self.files)
        ]
        self.group_bounds = np.cumsum(np.concatenate([[0], *(file.row_counts for file in self.files)]))
        self.file_bounds = np.cumsum([0, *(file.row_counts.sum() for file in self.files)])
        self.row_size = self._estimate_row_size()
        self.batch_size = min(_MAX_BATCH_ROW_COUNT, _MAX_BATCH_BYTE_COUNT // self.row_size + 1)

    def __len__(self) -> int:
        return int(self.group_bounds[-1])

    def _estimate_row_size(self) -> int:
        """Returns the bytes of a row in memory, from the first rows of several row groups. Texts may be long."""
        groups = [(file, group) for file in self.files for group in np.flatnonzero(file.row_counts).tolist()]
        sizes = [_PARSED_VALUE_SIZE * len(self.schema)]
        for index in np.unique(np.linspace(0, len(groups) - 1, _PROBED_GROUP_COUNT, dtype=int)):
            file, group = groups[index]
            with file.report_errors():
                table = next(filter(len, file.read_tables([group], self.schema.names, _PROBED_ROW_COUNT)))
                sizes.append(cast_table(table, self.schema).nbytes // len(table))
        return max(sizes)

    def get_paths(self, positions: np.ndarray) -> list[str]:
        """Returns the paths of the files that hold the rows at `positions`."""
        return [self.files[index].path for index in np.unique(self.file_bounds.searchsorted(positions, "right") - 1)]

    def _read_file(self, file: SourceFile, offsets: np.ndarray | None, scans_all: bool) -> Iterator[pa.Table]:
        """Yields the rows at the ascending `offsets` in `file`, or all rows."""
        is_read = file.row_counts > 0
        if offsets is not None and not scans_all:
            selected_counts = np.diff(offsets.searchsorted(file.row_counts.cumsum()), prepend=0)
            is_read = selected_counts > 0
            offsets = offsets - np.repeat((file.row_counts * ~is_read).cumsum(), selected_counts)
        if not is_read.any():
            return
        start = 0
        with file.report_errors():
            for table in file.read_tables(np.flatnonzero(is_read).tolist(), self.schema.names, self.batch_size):
                stop = start + len(table)
                if offsets is not None:
                    table = table.take(_select_offsets(offsets, start, stop))
                yield cast_table(table, self.schema)
                start = stop
            if start != file.row_counts[is_read].sum():
                raise ValueError("Its number of rows has changed since it was opened.")

    def _read_tables(self, positions: np.ndarray | None, scans_all: bool) -> Iterator[pa.Table]:
        for file, start, stop in zip(self.files, self.file_bounds, self.file_bounds[1:], strict=False):
            offsets = None if positions is None else _select_offsets(positions, start, stop)
            yield from self._read_file(file, offsets, scans_all)

    def iterate_frames(
        self, positions: np.ndarray | None = None, batch_size: int | None = None, *, scans_all: bool = False
    ) -> Iterator[pd.DataFrame]:
        """Yields the rows at the ascending `positions`, or all rows, as frames whose index holds the positions.

        Each frame but the last has `batch_size` rows. The default depends on the size of a row. A row group without
        any of the rows is skipped, unless `scans_all` is true.
        """
        batch_size, row_count = batch_size or self.batch_size, len(self) if positions is None else len(positions)
        tables: list[pa.Table] = []
        start = read_count = 0
        for table in self._read_tables(positions, scans_all):
            tables.append(table)
            read_count += len(table)
            while start < (stop := min(start + batch_size, row_count)) <= read_count:
                pending = pa.concat_tables(tables)
                tables = [pending.slice(stop - start)]
                frame = pending.slice(0, stop - start).to_pandas(categories=self.category_columns, use_threads=False)
                frame.index = pd.RangeIndex(start, stop) if positions is None else pd.Index(positions[start:stop])
                yield frame
                start = stop

    def sample(self, seed: int, max_row_count: int = _MAX_SAMPLE_ROW_COUNT) -> pd.DataFrame:
        """Returns a uniform random sample of bounded size, in order and with the rows' positions as its index."""
        row_count = min(len(self), max_row_count, _MAX_SAMPLE_BYTE_COUNT // self.row_size + 1)
        positions = np.sort(np.random.default_rng(seed).choice(len(self), row_count, replace=False))
        (frame,) = self.iterate_frames(positions, row_count, scans_all=True)  # This finds corrupt pages early.
        return frame


def _select_offsets(positions: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Returns those of the ascending `positions` that are in `range(start, stop)`, relative to `start`."""
    return positions[positions.searchsorted(start) : positions.searchsorted(stop)] - start


def read_batches(
    source: Source, columns: Sequence[str] | None = None, batch_size: int | None = None
) -> Iterator[pd.DataFrame]:
    """Reads a table that is larger than memory as consecutive pandas frames.

    Args:
        source: A Parquet file or directory, or a `pyarrow.dataset.Dataset`.
        columns: The columns to read. By default, all are read except those of a stored pandas index.
        batch_size: The number of rows of each frame but the last. The default is at most 65,536 rows and about 16 MB.

    Returns:
        An iterator of frames, whose index holds the positions of their rows in `source`.

    Raises:
        ValueError: A file is corrupt, or lacks one of the columns, or has an incompatible type.
    """
    if not is_source(source):
        raise TypeError(f"source must be a path or a pyarrow dataset, got {type(source).__name__}.")
    check_number("batch_size", batch_size, 1, integer=True, optional=True)
    return SourceTable(source, columns).iterate_frames(batch_size=batch_size)
