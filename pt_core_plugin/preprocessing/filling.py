"""Writes predicted values into the missing cells of a column, in the column's own dtype and text format."""

import datetime
import warnings
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from pandas.api import types
from pandas.tseries.api import guess_datetime_format

from pt_core_plugin.preprocessing.base import ColumnType
from pt_core_plugin.preprocessing.categories import encode_categories
from pt_core_plugin.preprocessing.datetime_parsing import split_time_zones
from pt_core_plugin.preprocessing.number_parsing import is_currency
from pt_core_plugin.preprocessing.parsing import ColumnFormat

SECONDS_PER_DAY = 86_400
_DECIMAL_COUNT = 4  # With three, the decimal separator could be read as a thousands separator.


def find_missing_numbers(column: pd.Series, is_nan: np.ndarray, column_type: str) -> np.ndarray:
    """Return `is_nan`, the mask of the values that are parsed as missing, without dates such as 9999-12-31."""
    is_missing = is_nan.copy()
    if column_type == ColumnType.DATE:
        is_missing[is_nan] = ~column[is_nan].astype(str).str.contains("[1-9]").to_numpy(bool)
    return is_missing


def fill_categories(
    column: pd.Series, is_missing: np.ndarray, indices: np.ndarray, categories: Sequence[Hashable]
) -> pd.Series:
    """Return a copy of `column` with `categories[indices]` at `is_missing`, spelled as in `column` if it has them."""
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    spellings = (column.cat.categories if is_categorical else column.value_counts().index).tolist()
    used_indices, value_indices = np.unique(indices, return_inverse=True)
    values = [categories[index] for index in used_indices]
    if not set(values) <= set(spellings):
        spelling_indices = encode_categories(pd.Series(spellings, dtype=object, name=column.name), categories)[0]
        by_index = dict(zip(spelling_indices[::-1], spellings[::-1], strict=True))
        values = [by_index.get(index, categories[index]) for index in used_indices]
    return _assign_values(column, is_missing, pd.Series(values, dtype=object), value_indices)


def fill_numbers(
    column: pd.Series,
    is_missing: np.ndarray,
    numbers: np.ndarray,
    column_format: ColumnFormat | None,
    *,
    is_daily: bool,
) -> pd.Series:
    """Return a copy of `column` with `numbers` at `is_missing`.

    Args:
        column: A column of numbers, dates or durations, of any dtype.
        is_missing: The mask of the cells to fill, of shape (row_count,).
        numbers: One value for each of those cells. Dates and durations are in seconds.
        column_format: The column's format in training, or `None` for plain numbers.
        is_daily: Whether dates and durations are rounded to days.
    """
    column_format = column_format or ColumnFormat()
    example = next(iter(column[~is_missing].head(1)), None)
    is_text = isinstance(example, str) or (column.dtype != object and types.is_string_dtype(column.dtype))
    if column_format.column_type == ColumnType.DATE:
        resolution = SECONDS_PER_DAY if is_daily else 1
        dates = pd.Series((np.round(numbers / resolution) * resolution).astype("datetime64[s]"))
        values = _convert_dates(dates, column, example, column_format)
    elif column_format.column_type == ColumnType.DURATION:
        values = pd.Series(pd.to_timedelta(numbers, "s")).dt.round("D" if is_daily else "us")
        values = values.map(lambda value: _format_duration(value, column_format)) if is_text else values
    elif (
        is_text
        or (column.dtype == object and column_format.unit)
        or (example is None and column_format.guessed_separator)
    ):
        values = pd.Series([_format_number(number, column_format) for number in numbers.tolist()])
    else:
        values = pd.Series(numbers.round() if column.dtype.kind in "biu" else numbers)
    return _assign_values(column, is_missing, values)


def _format_number(number: float, column_format: ColumnFormat) -> str:
    digits = np.format_float_positional(number, _DECIMAL_COUNT, unique=False, fractional=abs(number) >= 1)
    digits, unit = digits.replace(".", column_format.decimal or "."), column_format.unit or ""
    if column_format.guessed_separator:  # The form of the training values is right in either notation.
        digits = f"{number:,.0f}" if column_format.guessed_separator == "," else f"{number:.3f}"
    if is_currency(unit) and column_format.decimal != ",":
        return f"{unit}{digits}"
    return f"{digits}{unit}" if unit in ("", "%") else f"{digits} {unit}"


def _format_duration(duration: pd.Timedelta, column_format: ColumnFormat) -> str:
    minutes, seconds = divmod(round(duration.total_seconds()), 60)
    if duration < pd.Timedelta(0):
        return str(duration.round("s"))
    if column_format.time_format == "two fields":  # Such a column is parsed as h:mm, and has no seconds.
        return f"{minutes // 60}:{minutes % 60:02}"
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _convert_dates(dates: pd.Series, column: pd.Series, example: object, column_format: ColumnFormat) -> pd.Series:
    """Convert naive local `dates` to the representation of `example`, which is an observed value of `column`."""
    if column_format.time_format and column.dtype.kind != "M" and not isinstance(example, datetime.date):
        strings = dates.dt.strftime(column_format.time_format)  # such as 20220321
        return strings if isinstance(example, str) else strings.astype(int)
    if isinstance(example, str):
        local_string = split_time_zones(pd.Series([example.strip()])).iloc[0, 0]
        is_day_first = bool(column_format.day_first) and not local_string[:4].isdigit()
        with warnings.catch_warnings(action="ignore"):
            date_format = guess_datetime_format(local_string, dayfirst=is_day_first)
        return dates.dt.strftime(date_format) if date_format else dates.map(str)
    if zone := getattr(column.dtype, "tz", None) or getattr(example, "tzinfo", None):
        is_daylight_time = np.zeros(len(dates), bool)
        dates = dates.dt.tz_localize(column_format.zone, ambiguous=is_daylight_time, nonexistent="shift_forward")
        return dates.dt.tz_convert(zone)
    return dates.dt.date if type(example) is datetime.date else dates


def _assign_values(
    column: pd.Series, is_missing: np.ndarray, values: pd.Series, indices: np.ndarray | slice = slice(None)
) -> pd.Series:
    """Write `values[indices]`. If the dtype cannot hold them, it gains categories, or else it becomes `object`."""
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    if is_categorical and (added := [value for value in values.unique() if value not in column.cat.categories]):
        column = column.cat.add_categories(added)
    try:
        values = values.astype(column.dtype)
    except (TypeError, ValueError):  # An empty column is loaded as floats, whatever it stands for.
        column, values = column.astype(object), values.astype(object)
    filled = column.array.copy()
    filled[is_missing] = values.array[indices]
    return pd.Series(filled, column.index, dtype=column.dtype, name=column.name, copy=False)
