"""Reading Parquet paths and pyarrow datasets."""

import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from helpers import make_frame

from pt_core_plugin import read_batches
from pt_core_plugin.data import sources
from pt_core_plugin.data.shuffling import iterate_windows
from pt_core_plugin.data.sources import SourceTable


def write_files(*tables, **settings):
    Path("rows").mkdir()
    for index, table in enumerate(tables):
        pq.write_table(pa.table(table), f"rows/{index:03}.parquet", **settings)
    return "rows"


def read_all(source, **settings):
    return pd.concat(read_batches(source, **settings))


@pytest.mark.parametrize("convert", [str, Path, ds.dataset, lambda path: ds.dataset(pq.read_table(path))])
def test_batches_have_every_row_in_order(convert):
    frame = make_frame()
    path = write_files(frame[:7], frame[7:7], frame[7:100], frame[100:], row_group_size=20)
    Path("rows/_SUCCESS").touch()
    batches = list(read_batches(convert(path), batch_size=50))
    assert [len(batch) for batch in batches] == [50, 50, 50, 10]
    pd.testing.assert_frame_equal(pd.concat(batches), frame)


def test_category_dtype_is_kept_and_pandas_index_is_dropped():
    frame = make_frame().astype({"colour": "category"}).sample(frac=1, random_state=0)
    frame.to_parquet("rows.parquet")
    pd.testing.assert_frame_equal(read_all("rows.parquet"), frame.reset_index(drop=True), check_categorical=False)


@pytest.mark.parametrize("writer", ["pandas", "polars"])
def test_hive_partitions_are_columns(writer):
    frame = make_frame()[["a", "tier", "colour"]].assign(row=range(160))
    frame.loc[:9, "colour"] = None
    if writer == "pandas":
        pq.write_to_dataset(pa.table(frame), "rows", ["tier", "colour"])
    else:
        pl.from_pandas(frame).write_parquet("rows", partition_by=["tier", "colour"])
    result = read_all("rows").sort_values("row", ignore_index=True)
    pd.testing.assert_frame_equal(result, frame, check_like=True, check_dtype=False)
    assert read_all("rows", columns=["tier"])["tier"].tolist() == sorted(frame["tier"])


@pytest.mark.parametrize("file_format", ["parquet", "ipc", "csv"])
def test_filter_of_a_dataset_applies(file_format):
    frame = make_frame()[["a", "count", "tier"]].assign(row=range(160))
    partitioning = {"partitioning": ["tier"], "partitioning_flavor": "hive"}
    ds.write_dataset(pa.table(frame), "rows", format=file_format, max_rows_per_group=16, **partitioning)
    dataset = ds.dataset("rows", format=file_format, partitioning="hive")
    dataset = dataset.filter((ds.field("tier") > 0) & (ds.field("count") > 1))
    assert sorted(read_all(dataset, columns=["row"])["row"]) == frame.query("tier > 0 and count > 1")["row"].tolist()


def test_harmless_schema_differences_are_reconciled():
    day, last_day = datetime.datetime(2020, 1, 2), datetime.datetime(9999, 12, 31)
    first = {"n": [1], "s": pa.array(["x"]).dictionary_encode(), "t": pa.array([day], pa.timestamp("ns"))}
    second = {"t": pa.array([last_day.date()]), "s": pa.array(["y"], pa.large_string()), "n": [2.5], "extra": [0]}
    empty = dict.fromkeys("nst", pa.nulls(1, pa.float64()))
    result = read_all(write_files(empty, first, second, empty | {"n": [None]}), columns=["n", "s", "t"])
    assert result.dropna().to_numpy().tolist() == [[1, "x", day], [2.5, "y", last_day]]
    assert result.isna().all(axis=1).tolist() == [True, False, False, True]


@pytest.mark.parametrize("index", [0, 2])
@pytest.mark.parametrize("fault", ["empty", "truncated", "page", "missing column", "extra column", "type"])
def test_invalid_file_is_named(fault, index):
    frame, path = make_frame(), Path(f"rows/{index:03}.parquet")
    write_files(frame, frame, frame, write_page_checksum=True)
    contents = path.read_bytes()
    corrupted = {"empty": b"", "truncated": contents[:-100], "page": contents[:100] + b"corrupt" + contents[107:]}
    changed = {
        "missing column": frame.drop(columns="b"),
        "extra column": frame.assign(z=1),
        "type": frame.assign(b="x"),
    }
    if fault in corrupted:
        path.write_bytes(corrupted[fault])
    else:
        changed[fault].to_parquet(path)
    with pytest.raises(ValueError, match=path.name):
        read_batches("rows")


def test_invalid_sources_raise():
    with pytest.raises(FileNotFoundError, match="absent"):
        read_batches("absent")
    with pytest.raises(ValueError, match="is empty"):
        read_batches(write_files())
    make_frame().to_parquet("rows/a.parquet")
    with pytest.raises(ValueError, match=r"missing the columns \['z'\]"):
        read_batches("rows", ["a", "z"])
    batches = read_batches("rows")
    make_frame(100).to_parquet("rows/a.parquet")
    with pytest.raises(ValueError, match=r"a\.parquet.*has changed"):
        list(batches)


def test_sample_is_seeded_and_uniform_across_uneven_files():
    rows = pd.DataFrame({"row": range(20_000)})
    source = SourceTable(write_files(rows[:100], rows[100:15_000], rows[15_000:], row_group_size=700))
    sample = source.sample(0, 2000)
    assert sample["row"].tolist() == sample.index.tolist() and sample.index.is_unique
    assert np.abs(np.bincount(sample["row"] // 2000) - 200).max() < 50
    assert sample.equals(source.sample(0, 2000)) and not sample.equals(source.sample(1, 2000))
    positions = [99, 800, 801, 9000, 19_999]  # Most row groups are skipped.
    assert next(source.iterate_frames(np.array(positions)))["row"].tolist() == positions


@pytest.mark.parametrize("table", [{f"x{index}": [0.5] * 500 for index in range(125)}, {"text": ["x" * 992] * 500}])
def test_sample_of_large_rows_has_fewer_rows(table, monkeypatch):
    monkeypatch.setattr(sources, "_MAX_SAMPLE_BYTE_COUNT", 100_000)
    assert len(SourceTable(write_files(table)).sample(0)) == pytest.approx(100, abs=2)


@pytest.mark.parametrize("process_count", [1, 2, 3])
@pytest.mark.parametrize("sizes", [[60_001], [5000] * 12, [50] * 1200, [40_000, 0, 7, *[500] * 40]])
def test_windows_are_bounded_mixed_and_partition_the_rows(sizes, process_count):
    bounds = np.cumsum([0, *sizes])
    shards = [list(iterate_windows(bounds, 5000, 0, 0, rank, process_count)) for rank in range(process_count)]
    indices = [np.concatenate(windows) for windows in shards]
    assert {len(shard) for shard in indices} == {-(-bounds[-1] // process_count)}
    assert np.array_equal(np.unique(np.concatenate(indices)), np.arange(bounds[-1]))
    for window in (window for windows in shards for window in windows):
        assert len(window) < 5200 and abs(np.mean(window < bounds[-1] / 2) - 0.5) < 0.1 * process_count
    assert not np.array_equal(shards[0][0], next(iterate_windows(bounds, 5000, 0, 1, 0, process_count)))


def test_processes_read_different_row_groups():
    bounds = np.arange(0, 8001, 1000)
    first, second = (set(np.concatenate(list(iterate_windows(bounds, 500, 0, 0, rank, 2))) // 1000) for rank in (0, 1))
    assert len(first) == len(second) == 4 and not first & second
