"""How the values of Python and of third-party libraries are stored. Each converter returns simpler values."""

import datetime
import io
from collections import OrderedDict
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import lightgbm
import numpy as np
import pandas as pd
import torch
from omegaconf import DictConfig, ListConfig, OmegaConf
from pandas.api.extensions import ExtensionArray, ExtensionDtype
from sklearn.preprocessing import PowerTransformer, QuantileTransformer

from pt_core_plugin.config_utils import to_builtin_types
from pt_core_plugin.state import Converter, build_instance

_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}


def _get_array_state(array: np.ndarray) -> bytes | tuple[Any, ...]:
    """Returns the array in NumPy's NPY format or, if it holds Python objects, its items, dtype and shape."""
    if array.dtype.hasobject:
        return array.ravel().tolist(), array.dtype, array.shape
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _build_array(state: bytes | tuple[Any, ...]) -> np.ndarray:
    if isinstance(state, bytes):
        return np.load(io.BytesIO(state), allow_pickle=False)
    items, dtype, shape = state
    return (np.array(items, dtype) if dtype.kind == "T" else np.fromiter(items, dtype)).reshape(shape)


def _build_random_generator(cls: Any, state: dict[str, Any]) -> np.random.Generator | np.random.RandomState:
    bit_generator = _BIT_GENERATORS[state["bit_generator"]]()
    bit_generator.state = state
    generator = cls(bit_generator)
    if cls is np.random.RandomState:  # Its state also includes a cached normal variate.
        generator.set_state(state)
    return generator


def _get_time_zone_state(zone: Any) -> str | datetime.timedelta:
    """Returns the name of a pytz or dateutil zone as pandas parses it, or else the fixed UTC offset."""
    if hasattr(zone, "_filename"):
        return f"dateutil/{zone._filename}"
    return getattr(zone, "zone", None) or zone.utcoffset(datetime.datetime.now())


def _build_time_zone(state: str | datetime.timedelta) -> datetime.tzinfo:
    return pd.DatetimeTZDtype(tz=state).tz if isinstance(state, str) else datetime.timezone(state)


def _build_timestamp(state: tuple[np.datetime64, datetime.tzinfo | None]) -> pd.Timestamp:
    utc_time, zone = state
    return pd.Timestamp(utc_time).tz_localize("UTC").tz_convert(zone)


def _build_arrow_dtype(serialized_schema: bytes) -> pd.ArrowDtype:
    import pyarrow  # an optional dependency

    return pd.ArrowDtype(pyarrow.ipc.read_schema(pyarrow.py_buffer(serialized_schema)).types[0])


def _get_arrow_dtype_state(dtype: pd.ArrowDtype) -> bytes:
    import pyarrow

    return pyarrow.schema([("values", dtype.pyarrow_dtype)]).serialize().to_pybytes()


def _get_values(values: pd.Series | pd.Index) -> np.ndarray | ExtensionArray:
    return values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array


def _build_frame(state: tuple[list[Any], pd.Index, pd.Index]) -> pd.DataFrame:
    arrays, index, columns = state
    series = {position: pd.Series(array, dtype=array.dtype) for position, array in enumerate(arrays)}
    return pd.DataFrame(series, index=range(len(index))).set_axis(index).set_axis(columns, axis=1)


def _make_converter(name: str, cls: Callable[..., object], *argument_names: str) -> Converter:
    """Returns the converter of a class whose attributes are named like its constructor's arguments."""
    return Converter(
        name, lambda value: {key: getattr(value, key) for key in argument_names}, lambda state: cls(**state)
    )


def _make_transformer_converter(name: str, cls: type) -> Converter:
    """Returns the converter of a scikit-learn transformer. A parameter that a later version adds has its default."""
    return Converter(name, vars, lambda state: build_instance(cls, vars(cls()) | state))


# These apply to the exact type only. An instance of a subclass is pickled, unless BASE_CLASS_CONVERTERS covers it.
EXACT_TYPE_CONVERTERS: dict[type, Converter] = {
    tuple: Converter("tuple", list, tuple),
    set: Converter("set", list, set),
    frozenset: Converter("frozenset", list, frozenset),
    dict: Converter("dict", lambda value: [list(item) for item in value.items()], dict),
    OrderedDict: Converter("ordered_dict", dict, OrderedDict),
    range: Converter("range", lambda value: [value.start, value.stop, value.step], lambda state: range(*state)),
    slice: Converter("slice", lambda value: [value.start, value.stop, value.step], lambda state: slice(*state)),
    bytes: Converter(
        "bytes", lambda value: torch.tensor(np.frombuffer(value, np.uint8)), lambda state: state.numpy().tobytes()
    ),
    complex: _make_converter("complex", complex, "real", "imag"),
    Decimal: Converter("decimal", str, Decimal),
    Fraction: Converter("fraction", str, Fraction),
    datetime.date: _make_converter("date", datetime.date, "year", "month", "day"),
    datetime.time: _make_converter("time", datetime.time, "hour", "minute", "second", "microsecond", "tzinfo"),
    datetime.timedelta: _make_converter("timedelta", datetime.timedelta, "days", "seconds", "microseconds"),
    datetime.datetime: Converter("datetime", pd.Timestamp, pd.Timestamp.to_pydatetime),
    ZoneInfo: _make_converter("zone_info", ZoneInfo, "key"),
    np.ndarray: Converter("array", _get_array_state, _build_array),
    np.memmap: Converter("array", _get_array_state, _build_array),
    np.random.Generator: Converter(
        "random_generator",
        lambda generator: generator.bit_generator.state,
        lambda state: _build_random_generator(np.random.Generator, state),
    ),
    np.random.RandomState: Converter(
        "random_state",
        lambda generator: generator.get_state(legacy=False),
        lambda state: _build_random_generator(np.random.RandomState, state),
    ),
    type(pd.NA): Converter("na", lambda _: None, lambda _: pd.NA),
    type(pd.NaT): Converter("nat", lambda _: None, lambda _: pd.NaT),
    pd.Timestamp: Converter("timestamp", lambda value: (value.asm8, value.tz), _build_timestamp),
    pd.Timedelta: Converter("pandas_timedelta", pd.Timedelta.to_timedelta64, pd.Timedelta),
    pd.Period: Converter(
        "period", lambda value: {"ordinal": value.ordinal, "freq": value.freqstr}, lambda state: pd.Period(**state)
    ),
    pd.Interval: _make_converter("interval", pd.Interval, "left", "right", "closed"),
    pd.CategoricalDtype: _make_converter("categorical_dtype", pd.CategoricalDtype, "categories", "ordered"),
    pd.DatetimeTZDtype: _make_converter("datetime_dtype", pd.DatetimeTZDtype, "unit", "tz"),
    pd.IntervalDtype: _make_converter("interval_dtype", pd.IntervalDtype, "subtype", "closed"),
    pd.SparseDtype: Converter(
        "sparse_dtype", lambda dtype: [dtype.subtype, dtype.fill_value], lambda state: pd.SparseDtype(*state)
    ),
    pd.StringDtype: Converter(
        "string_dtype",
        lambda dtype: f"string[{dtype.storage}]" if dtype.name == "string" else dtype.name,
        pd.api.types.pandas_dtype,
    ),
    pd.ArrowDtype: Converter("arrow_dtype", _get_arrow_dtype_state, _build_arrow_dtype),
    pd.Categorical: _make_converter("categorical", pd.Categorical.from_codes, "codes", "dtype"),
    pd.RangeIndex: _make_converter("range_index", pd.RangeIndex, "start", "stop", "step", "name"),
    pd.MultiIndex: Converter(
        "multi_index",
        lambda index: {"levels": list(index.levels), "codes": list(index.codes), "names": list(index.names)},
        lambda state: pd.MultiIndex(**state),
    ),
    pd.Series: Converter(
        "series",
        lambda series: {"data": _get_values(series), "dtype": series.dtype, "index": series.index, "name": series.name},
        lambda state: pd.Series(**state),
    ),
    pd.DataFrame: Converter(
        "frame",
        lambda frame: ([_get_values(column) for _, column in frame.items()], frame.index, frame.columns),
        _build_frame,
    ),
    DictConfig: Converter("omegaconf", to_builtin_types, OmegaConf.create),
    ListConfig: Converter("omegaconf", to_builtin_types, OmegaConf.create),
    PowerTransformer: _make_transformer_converter("power_transformer", PowerTransformer),
    QuantileTransformer: _make_transformer_converter("quantile_transformer", QuantileTransformer),
    lightgbm.Booster: Converter(
        "lightgbm_booster", lightgbm.Booster.model_to_string, lambda text: lightgbm.Booster(model_str=text)
    ),
}

# These apply to all subclasses. The estimators and TabularModel add their own entries.
BASE_CLASS_CONVERTERS: dict[type, Converter] = {
    Path: Converter("path", str, Path),
    datetime.tzinfo: Converter("time_zone", _get_time_zone_state, _build_time_zone),
    np.generic: Converter("numpy_scalar", np.asarray, lambda array: array[()]),
    np.dtype: Converter(
        "numpy_dtype",
        lambda dtype: "T" if dtype.kind == "T" else np.lib.format.dtype_to_descr(dtype),
        np.lib.format.descr_to_dtype,
    ),
    ExtensionDtype: Converter("extension_dtype", str, pd.api.types.pandas_dtype),
    ExtensionArray: Converter(
        "extension_array",
        lambda array: {"data": np.fromiter(array, object), "dtype": array.dtype},
        lambda state: pd.array(**state),
    ),
    pd.Index: Converter(
        "index",
        lambda index: {"data": _get_values(index), "dtype": index.dtype, "name": index.name},
        lambda state: pd.Index(**state, tupleize_cols=False),
    ),
}
