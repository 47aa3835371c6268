"""The files of a Parquet path or a pyarrow dataset, and their common schema."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.fs as fs
import pyarrow.parquet as pq

from pt_core_plugin.data.frames import Source

_READ_BUFFER_SIZE = 65_536  # in bytes for each column. Without it, pyarrow loads the column's whole row group.
_SCAN_BATCH_SIZE = 4096


class SourceFile:
    """One fragment of a dataset. A fragment that is not a Parquet file counts as one row group.

    It keeps no Parquet footer, because the footers of many files can be larger than the rows in memory.

    Args:
        fragment: The fragment.
        partition_schema: The partition columns of the dataset.
        row_filter: The filter of the dataset, or `None`.

    Attributes:
        types: The type of each column, including the partition columns.
        index_columns: The columns in which pandas stored a frame's index.
        row_counts: The number of rows of each row group that pass the filter.
    """

    def __init__(self, fragment: ds.Fragment, partition_schema: pa.Schema, row_filter: pc.Expression | None) -> None:
        self.fragment, self.row_filter = fragment, row_filter
        self.path: str = getattr(fragment, "path", "in memory")
        with self.report_errors():
            if isinstance(fragment, ds.ParquetFileFragment):
                with self._open_parquet() as file:
                    schema, metadata = file.schema_arrow, file.metadata
                    row_counts = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
            else:
                schema, row_counts = fragment.physical_schema, [fragment.count_rows()]
            if duplicated := [name for name, count in Counter(schema.names).items() if count > 1]:
                raise ValueError(f"It has more than one column named {duplicated}.")
            keys = ds.get_partition_keys(fragment.partition_expression)
            fields = [field for field in partition_schema if field.name not in schema.names]
            self.partition_values = {field.name: pa.scalar(keys.get(field.name), field.type) for field in fields}
            self.types: dict[str, pa.DataType] = {field.name: field.type for field in (*schema, *fields)}
            self.index_columns = (schema.pandas_metadata or {}).get("index_columns", [])
            if row_filter is not None:
                groups = range(len(row_counts))
                row_counts = [sum(map(len, self.read_tables([group], [], _SCAN_BATCH_SIZE))) for group in groups]
        self.row_counts = np.array(row_counts, np.int64)

    @contextmanager
    def report_errors(self) -> Iterator[None]:
        """Adds the file's path to the errors of reading it, which pyarrow's messages lack."""
        try:
            yield
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            raise ValueError(f"The file {self.path} cannot be read. {error}") from error

    @contextmanager
    def _open_parquet(self) -> Iterator[pq.ParquetFile]:
        with self.fragment.open() as stream:
            yield pq.ParquetFile(
                stream, buffer_size=_READ_BUFFER_SIZE, pre_buffer=False, page_checksum_verification=True
            )

    def _read_batches(self, row_groups: Sequence[int], columns: list[str], batch_size: int) -> Iterator[pa.RecordBatch]:
        if isinstance(self.fragment, ds.ParquetFileFragment):  # Its `to_batches` decodes a whole row group at once.
            with self._open_parquet() as file:
                yield from file.iter_batches(batch_size, row_groups, columns, use_threads=False)
        else:
            yield from self.fragment.to_batches(columns=columns, batch_size=batch_size, use_threads=False)

    def read_tables(self, row_groups: Sequence[int], columns: Sequence[str], batch_size: int) -> Iterator[pa.Table]:
        """Yields the rows of `row_groups` in order, as tables of at most `batch_size` rows that include `columns`."""
        names = columns if self.row_filter is None else list(self.types)  # The filter may refer to any column.
        stored_names = [name for name in names if name not in self.partition_values]
        for batch in self._read_batches(row_groups, stored_names, batch_size):
            table = pa.Table.from_batches([batch])
            for name in self.partition_values.keys() & names:
                table = table.append_column(name, pa.repeat(self.partition_values[name], len(batch)))
            yield table if self.row_filter is None else table.filter(self.row_filter)

    def has_values(self, name: str) -> bool:
        """Returns whether the column `name` has a value that is not null."""
        with self.report_errors():
            tables = self.read_tables(range(len(self.row_counts)), [name], _SCAN_BATCH_SIZE)
            return any(table[name].null_count < len(table) for table in tables)


def list_files(source: Source) -> list[SourceFile]:
    """Returns the files of `source` that have rows. Only their metadata is read, unless the dataset has a filter."""
    if isinstance(source, ds.Dataset):
        # pyarrow has no public accessor for the filter or the fragments of a filtered dataset.
        row_filter = source._scan_options.get("filter")
        fragments = list(source._get_fragments(row_filter))
        keys = {key for fragment in fragments for key in ds.get_partition_keys(fragment.partition_expression)}
        partition_schema = pa.schema([field for field in source.schema if field.name in keys])
    else:
        row_filter, (fragments, partition_schema) = None, _discover_fragments(os.fspath(source))
    files = [SourceFile(fragment, partition_schema, row_filter) for fragment in fragments]
    return [file for file in files if file.row_counts.any()]


def _discover_fragments(location: str) -> tuple[list[ds.Fragment], pa.Schema]:
    """Returns the Parquet files at a path or URI, and the schema of their hive partitions.

    `pyarrow.dataset.dataset` rejects files that also store a partition column, as those of Polars do.
    """
    filesystem, path = fs.FileSystem.from_uri(location if "://" in location else Path(location).expanduser().absolute())
    file_type, file_format = filesystem.get_file_info(path).type, ds.ParquetFileFormat()
    if file_type == fs.FileType.NotFound:
        raise FileNotFoundError(f"There is no Parquet file or directory at {location}.")
    if file_type == fs.FileType.File:
        return [file_format.make_fragment(path, filesystem)], pa.schema([])
    options = ds.FileSystemFactoryOptions(path, ds.HivePartitioning.discover())
    factory = ds.FileSystemDatasetFactory(filesystem, fs.FileSelector(path, recursive=True), file_format, options)
    partition_schema = factory.inspect_schemas()[-1]
    return list(factory.finish(partition_schema).get_fragments()), partition_schema


def find_common_type(files: Sequence[SourceFile], name: str) -> pa.DataType:
    """Returns the type that holds the values of the column `name` in all files, or names a file that has none."""
    if lacking := [file for file in files if name not in file.types]:
        example = next(file for file in files if name in file.types)
        raise ValueError(
            f"The file {lacking[0].path} lacks the column {name!r}, which {example.path} has. The column is in "
            f"{len(files) - len(lacking)} of {len(files)} files."
        )
    try:
        return _promote_file_types(files, name)
    except ValueError:  # A column without values has an arbitrary type, such as float64 if pandas wrote it.
        return _promote_file_types([file for file in files if file.has_values(name)] or files[:1], name)


def _promote_file_types(files: Sequence[SourceFile], name: str) -> pa.DataType:
    """Starts from the most frequent type, so that an error names a file of the minority."""
    examples = {file.types[name]: file for file in reversed(files)}
    stored_types = [stored_type for stored_type, _ in Counter(file.types[name] for file in files).most_common()]
    common_type = pa.null()
    for stored_type in stored_types:
        try:
            common_type = _promote_types(common_type, _get_value_type(stored_type))
        except pa.ArrowException:
            raise ValueError(
                f"The file {examples[stored_type].path} stores the column {name!r} as {stored_type}, but "
                f"{examples[stored_types[0]].path} stores it as {stored_types[0]}. Give it one type in all files."
            ) from None
    return common_type


def _get_value_type(stored_type: pa.DataType) -> pa.DataType:
    value_type = stored_type.value_type if pa.types.is_dictionary(stored_type) else stored_type
    return pa.large_string() if value_type in (pa.string(), pa.string_view()) else value_type


def _promote_types(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """Adds dates and time zones to pyarrow's rules. Microseconds hold any date, whereas nanoseconds overflow."""
    are_dates = all(pa.types.is_timestamp(each) or pa.types.is_date(each) for each in (first, second))
    first_zone, second_zone = getattr(first, "tz", None), getattr(second, "tz", None)
    if are_dates and (first_zone is None) == (second_zone is None):
        return pa.timestamp("us", first_zone)
    schemas = [pa.schema({"column": each}) for each in (first, second)]
    return pa.unify_schemas(schemas, promote_options="permissive").types[0]


def cast_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Returns the columns of `schema` in its order, with the types that `find_common_type` gave them."""
    return pa.Table.from_arrays([_cast_column(table[field.name], field.type) for field in schema], schema=schema)


def _cast_column(column: pa.ChunkedArray, common_type: pa.DataType) -> pa.ChunkedArray | pa.Array:
    if column.type == common_type:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), common_type)
    return pc.cast(column, options=pc.CastOptions(common_type, allow_float_truncate=True, allow_time_truncate=True))
