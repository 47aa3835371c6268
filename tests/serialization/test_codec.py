import datetime
import io
from collections import OrderedDict, namedtuple
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from zoneinfo import ZoneInfo

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from omegaconf import OmegaConf
from pytorch_tabular.config import TrainerConfig
from pytorch_tabular.models import GANDALFConfig

from pt_core_plugin import KnockoffConfig, SemiSupervisedConfig, VIMEConfig
from pt_core_plugin.data.table import Schema
from pt_core_plugin.serialization.codec import decode, encode

Point = namedtuple("Point", "x y")
TIMES = pd.to_datetime(["2021-10-31 00:30", "2021-10-31 01:30", None], utc=True)
VALUES = [
    *(None, True, 2**100, -0.0, float("nan"), "é", b"", b"\xff\x00", 1 + 2j, range(1, 9, 2), slice(1, None)),
    *((), ("tuple", [1]), ("object", 1), {1: "a", (2, None): [3], "b": ()}, {1}, frozenset("a"), OrderedDict(a=1)),
    *(Decimal("1.10"), Fraction(1, 3), Path("a/b"), pd.NA, pd.NaT, np.dtype(">i2"), torch.float16),
    *(datetime.date(1, 1, 1), datetime.time(1, 2, 3, 4, datetime.UTC), datetime.timedelta(-1, 2, 3)),
    *(datetime.datetime(9999, 12, 31), datetime.datetime(2021, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))),
    *(pd.Timestamp(1), TIMES[1].tz_convert("Europe/Paris"), pd.Timestamp("2020-01-01 00:00+05:30")),
    *(pd.Timedelta(1), pd.Period("2020Q1"), pd.Period("2020-01", "M"), pd.Interval(0, 1.5, "left")),
    *(np.float32(1.5), np.float64(2), np.str_("a"), np.bool_(True), np.uint64(2**63), np.datetime64("2020-01")),
    *(np.array(["a", "bc"]), np.array([[1, "a"], [None, (1, 2)]], object), np.zeros((0, 3), np.float16)),
    *(np.array([(1, "a")], "i4,O"), np.array([(1, 2)], "i4,f8"), np.array([1], "m8[s]"), np.array(["a"], "T")),
    *(pd.RangeIndex(3, name="a"), pd.Index([(1, 2)], tupleize_cols=False), pd.MultiIndex.from_tuples([(1, "a")])),
    *(OmegaConf.create({"a": [1, {"b": None}]}), Schema(1, (3,)), KnockoffConfig("ddlk"), TrainerConfig()),
    *(VIMEConfig(GANDALFConfig(task="backbone")), SemiSupervisedConfig(task="regression")),
]
COLUMNS = {
    "float32": np.array([1, np.nan, 3], np.float32),
    "object": pd.Series([TIMES[0], TIMES[1], None], dtype=object),
    "nullable": pd.array([2**62 + 1, None, 3], "Int64"),
    "boolean": pd.array([True, None, False]),
    "string": pd.array(["a", None, "c"], "string"),
    "arrow_backed_string": pd.array(["a", None, "c"], "string[pyarrow]"),
    "arrow_string": pd.array(["a", None, "c"], pd.ArrowDtype(pa.string())),
    "arrow_decimal": pd.array([Decimal("1.5"), None, Decimal(2)], pd.ArrowDtype(pa.decimal128(5, 2))),
    "category": pd.Categorical(["b", None, "a"], ["b", "a", "unused"], ordered=True),
    "bins": pd.cut([1, 2, 3], 2),
    "naive": TIMES.tz_localize(None).as_unit("s"),
    "pytz": TIMES.tz_convert("Europe/Paris"),
    "period": pd.PeriodIndex(["2020-01", None, "2020-03"], freq="M"),
    "sparse": pd.arrays.SparseArray([0, 0, 1]),
}


def round_trip(value, trusted=False):
    file = io.BytesIO()
    torch.save(encode(value), file)
    file.seek(0)
    return decode(torch.load(file, weights_only=True), trusted=trusted)


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_value_keeps_its_type_and_contents(value):
    loaded = round_trip(value)
    assert type(loaded) is type(value)
    assert repr(loaded) == repr(value)


@pytest.mark.parametrize("name", COLUMNS)
def test_pandas_containers_keep_their_dtype(name):
    series = pd.Series(COLUMNS[name], name=name).set_axis([5, 5, 1])
    frame = pd.concat([series, series], axis=1)
    pd.testing.assert_series_equal(round_trip(series), series)
    pd.testing.assert_frame_equal(round_trip(frame), frame)
    pd.testing.assert_extension_array_equal(round_trip(series.array), series.array)
    index = pd.Index(series, dtype=series.dtype)
    pd.testing.assert_index_equal(round_trip(index), index)


def test_config_is_equal_after_loading():
    config = VIMEConfig(GANDALFConfig(task="backbone", gflu_stages=2))
    assert round_trip(config) == config


@pytest.mark.parametrize("make_generator", [np.random.default_rng, np.random.RandomState])
def test_random_generator_continues_its_sequence(make_generator):
    generator = make_generator(0)
    generator.normal()
    assert round_trip(generator).normal(size=3).tolist() == generator.normal(size=3).tolist()


def test_booster_keeps_its_predictions():
    features = np.random.default_rng(0).normal(size=(100, 2))
    booster = lightgbm.train({"verbose": -1}, lightgbm.Dataset(features, features[:, 0]), 3)
    np.testing.assert_array_equal(round_trip(booster).predict(features), booster.predict(features))


def test_shared_object_stays_shared():
    array = np.arange(3)
    first, second = round_trip([array, {"array": array}])
    assert first is second["array"]


def test_tensor_view_is_saved_without_the_rest_of_its_storage():
    loaded = round_trip(torch.arange(100, dtype=torch.uint8)[3:5])
    assert loaded.untyped_storage().tolist() == [3, 4]


def test_user_object_requires_trust():
    with pytest.raises(ValueError, match=r"Point.*trusted=True"):
        round_trip({"key": [Point(1, 2)]})
    assert round_trip([Point(1, 2)], trusted=True)[0].y == 2
