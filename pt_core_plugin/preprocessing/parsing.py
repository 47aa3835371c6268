"""Parsing of columns of any dtype as numbers, with errors that name the column and the value."""

import datetime
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import pandas as pd
from pandas.api import types

from pt_core_plugin.preprocessing.base import ColumnType
from pt_core_plugin.preprocessing.categories import compact_indices, factorize_column
from pt_core_plugin.preprocessing.datetime_parsing import (
    THREE_FIELD_TIME,
    TWO_FIELD_TIME,
    convert_dates,
    convert_durations,
    convert_time_zone,
    convert_with_format,
    extract_years,
    has_ambiguous_short_years,
    infer_duration_format,
    is_sentinel_year,
    split_time_zones,
)
from pt_core_plugin.preprocessing.number_parsing import (
    AMBIGUOUS_MAGNITUDES,
    MAGNITUDES,
    convert_number_tokens,
    has_english_currency,
    is_currency,
    is_measurement_unit,
    is_same_unit,
    tokenize_numbers,
)
from pt_core_plugin.state import stored

DTYPE_KIND_TO_COLUMN_TYPE = {"M": ColumnType.DATE, "m": ColumnType.DURATION} | dict.fromkeys("biuf", ColumnType.NUMBER)
_NUMERIC_INFERRED_DTYPES = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")
_MAX_ABSOLUTE_VALUE = 1e37
_INFERENCE_SAMPLE_SIZE = 300
_MAX_UNIT_COUNT = 3
_THOUSAND = 1000
_PLACEHOLDER = (
    r"(?i)[-\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}?._*/ $€£]+|\\N|#(div/0|value|ref|num|null|name)[!?]"
    r"|[#<(\[]?(n[./ ]{0,2}[ad]\.?|nan|nat|null|none|nil|missing|unknown|unk|undefined|blank|empty|tb[ad]|no data"
    r"|not[ _](available|applicable|known|recorded|reported|provided|specified))[>)\]]?"
)
_COMPACT_DATE_FORMATS = {4: "%Y", 6: "%Y%m", 8: "%Y%m%d", 14: "%Y%m%d%H%M%S"}
_AMBIGUOUS_TIME_PATTERNS = {"two fields": THREE_FIELD_TIME, "three fields": TWO_FIELD_TIME}


class ParseError(ValueError):
    """A column cannot be parsed as its type. The arguments are the column's name and the cause."""

    def __str__(self) -> str:
        return "Column {!r} {}".format(*self.args)


@stored(
    "column_format",
    "column_type",
    "decimal",
    "unit",
    "day_first",
    "zone",
    "has_magnitudes",
    "negative_marker",
    "time_format",
    "masks_sentinels",
    "guessed_separator",
    "rejects_offsets",
)
@dataclass
class ColumnFormat:
    """The type and text format of a continuous column. `None` means that the values have not determined it yet.

    Attributes:
        decimal: The decimal separator.
        unit: The unit or currency, or an empty string for plain numbers.
        zone: The time zone in which dates are measured.
        has_magnitudes: Whether training had suffixes such as K, so that an m means millions.
        negative_marker: The initial of the marker that negates an amount: "c" for credit or "d" for debit.
        time_format: For durations, the result of `infer_duration_format`. For dates written as integers, their format.
        masks_sentinels: Whether dates such as 9999-12-31 are missing in a datetime dtype, as they are in text.
        guessed_separator: The separator of all training values, as in "1,234", if nothing shows what it denotes. The
            values are then read in English notation, which is right up to a factor of 1,000.
        rejects_offsets: Whether training had no time zone, so that a date with a UTC offset is ambiguous.
    """

    column_type: ColumnType | None = None
    decimal: str | None = None
    unit: str | None = None
    day_first: bool | None = None
    zone: str | datetime.tzinfo | None = None
    has_magnitudes: bool = False
    negative_marker: str | None = None
    time_format: str | None = None
    masks_sentinels: bool = False
    guessed_separator: str | None = None
    rejects_offsets: bool = False


def coerce_dtype(column: pd.Series) -> pd.Series:
    """Convert a column without strings to a numeric, datetime or timedelta dtype where possible."""
    if column.dtype.kind not in DTYPE_KIND_TO_COLUMN_TYPE:
        value_indices, values = factorize_column(column)
        if types.infer_dtype(values) in _NUMERIC_INFERRED_DTYPES:
            return pd.Series(np.array([*values, np.nan], float)[value_indices], column.index, name=column.name)
        if types.infer_dtype(values) != "string":
            column = column.astype(object).infer_objects()
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.start_time
    if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind == "M":
        return pd.to_datetime(column.astype(object))
    return column


def factorize_strings(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Like `factorize_column`, with normalized strings as values. Placeholders such as "?" and "n/a" are missing."""
    value_indices, values = factorize_column(column)
    strings = pd.Series(list(map(str, values)), dtype=object).str.normalize("NFKC").str.strip()
    return _drop_strings(value_indices, strings, strings.str.fullmatch(_PLACEHOLDER))


def _drop_strings(value_indices: np.ndarray, strings: pd.Series, is_dropped: pd.Series) -> tuple[np.ndarray, pd.Series]:
    is_kept = ~is_dropped.to_numpy(bool)
    return compact_indices(value_indices, is_kept), strings[is_kept].reset_index(drop=True)


def infer_column_type(strings: pd.Series) -> tuple[ColumnType, float]:
    """Return the continuous type that matches most of a sample of the strings, and the fraction that it matches."""
    strings = strings.iloc[:: len(strings) // _INFERENCE_SAMPLE_SIZE + 1]
    strings = strings[~is_sentinel_year(extract_years(strings))]
    if strings.empty:
        return ColumnType.DATE, 0.0
    tokens, local_strings = tokenize_numbers(strings), split_time_zones(strings)["local_time"]
    numbers = convert_number_tokens(tokens).notna().any(axis=1)
    dates = pd.concat([convert_dates(local_strings, order) for order in (False, True)], axis=1).notna().any(axis=1)
    fractions: dict[ColumnType, float] = {
        ColumnType.DURATION: convert_durations(strings).notna().mean(),
        ColumnType.NUMBER: numbers.mean() * (tokens["unit"].nunique() <= _MAX_UNIT_COUNT),
        ColumnType.DATE: dates.mean(),
    }
    # If nothing matches, a continuous column is expected to hold numbers.
    return max(fractions.items(), key=lambda item: item[1]) if any(fractions.values()) else (ColumnType.NUMBER, 0.0)


def parse_numbers(frame: pd.DataFrame, column_formats: Mapping[Hashable, ColumnFormat] | None = None) -> np.ndarray:
    """Parse every column of a frame as numbers. Dates and durations are measured in seconds.

    Args:
        frame: The columns to parse.
        column_formats: The formats from training. An absent column held plain numbers. If it is `None`, the
            formats are inferred.

    Returns:
        A new float64 array of shape (row_count, column_count), with NaN for missing values.
    """
    is_plain = all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in set(frame.dtypes))
    if is_plain and not (column_formats and frame.columns.isin(column_formats).any()):
        values = frame.to_numpy(np.float64, copy=True)
    else:
        default_format = ColumnFormat() if column_formats is None else ColumnFormat(ColumnType.NUMBER, unit="")
        columns = [
            parse_column(
                column, replace((column_formats or {}).get(name, default_format)), is_fitting=column_formats is None
            )
            for name, column in frame.items()
        ]
        values = np.stack(columns).T
    too_large = np.abs(values) > _MAX_ABSOLUTE_VALUE
    if too_large.any():
        row, column = np.argwhere(too_large)[0]
        raise ValueError(
            f"Column {frame.columns[column]!r} holds {values[row, column]} at index {frame.index[row]}, which is "
            "infinite or too large for float32. Replace it with a number, or with NaN if it is unknown."
        )
    return values


def parse_column(column: pd.Series, column_format: ColumnFormat, *, is_fitting: bool = False) -> np.ndarray:
    """Parse one column as `parse_numbers` does, and infer the unset attributes of `column_format` in place."""
    column = coerce_dtype(column)
    native_type = DTYPE_KIND_TO_COLUMN_TYPE.get(column.dtype.kind)
    if native_type is None:
        value_indices, strings = factorize_strings(column)
    if column.isna().all() or (native_type is None and strings.empty):
        return np.full(len(column), np.nan)
    column_format.column_type = column_format.column_type or native_type or infer_column_type(strings)[0]
    if column_format.column_type == ColumnType.DATE and is_fitting and column_format.zone is None:
        column_format.masks_sentinels, column_format.time_format = True, _infer_compact_date_format(column)
    is_compact_date = (
        column_format.column_type == ColumnType.DATE and native_type == ColumnType.NUMBER and column_format.time_format
    )
    if native_type not in (None, column_format.column_type) and not is_compact_date:
        _raise_invalid_value(column.name, column.dropna().tolist()[0], f"{column_format.column_type}s")
    if column_format.column_type == ColumnType.DATE:
        if column_format.zone is None:
            fit_time_zone(column, column_format)
        date_format = column_format.time_format and _infer_compact_date_format(column)
        times = parse_dates(column, column_format, date_format)
        return (times - pd.Timestamp(0).as_unit("s")).dt.total_seconds().to_numpy()
    if native_type == ColumnType.NUMBER:
        _check_unit(column.name, column.dropna().iloc[0], "", column_format)
        if column_format.guessed_separator:
            _check_guessed_scale(
                column.name, column[_is_rescaled(column, column_format.guessed_separator)], column_format
            )
        return column.to_numpy(np.float64, na_value=np.nan)
    if native_type == ColumnType.DURATION:
        return column.dt.total_seconds().to_numpy(np.float64, na_value=np.nan)
    parse = _parse_formatted_numbers if column_format.column_type == ColumnType.NUMBER else _parse_durations
    return np.append(parse(column.name, strings, column_format, is_fitting=is_fitting), np.nan)[value_indices]


def _infer_compact_date_format(column: pd.Series) -> str | None:
    """Return the format of dates that are written as integers, such as 20220321."""
    if column.dtype.kind == "M":
        return None
    strings = factorize_strings(column)[1]
    return _COMPACT_DATE_FORMATS.get(strings.str.len().max()) if strings.str.isdigit().all() else None


def _parse_durations(name: Hashable, strings: pd.Series, column_format: ColumnFormat, *, is_fitting: bool) -> pd.Series:
    if is_fitting and column_format.time_format is None:
        column_format.time_format = infer_duration_format(strings)
    if (pattern := _AMBIGUOUS_TIME_PATTERNS.get(column_format.time_format or "")) and strings.str.match(pattern).any():
        raise ParseError(
            name,
            f"is ambiguous: {strings[strings.str.match(pattern)].iloc[0]!r} is mixed with durations of "
            f"{column_format.time_format}, and two fields may be h:mm or m:ss. Write every duration as h:mm:ss.",
        )
    durations = convert_durations(strings, minutes_first=column_format.time_format == "m:ss")
    return _require_converted(name, strings, durations, "durations").dt.total_seconds()


def _parse_formatted_numbers(
    name: Hashable, strings: pd.Series, column_format: ColumnFormat, *, is_fitting: bool
) -> pd.Series:
    tokens = tokenize_numbers(strings)
    by_separator = convert_number_tokens(tokens)
    separator = column_format.decimal or by_separator.count().idxmax()
    numbers = _require_converted(name, strings, by_separator[separator], "numbers")
    is_ambiguous = by_separator["."].ne(by_separator[","])
    if column_format.guessed_separator:
        is_undecided = by_separator[","].notna() & (numbers != 0)  # Any other value confirms English notation.
        is_other_form = is_ambiguous if column_format.guessed_separator == "," else True
        has_separator = tokens["digits"].str.contains(column_format.guessed_separator, regex=False)
        _check_guessed_scale(name, strings[is_undecided & is_other_form & ~has_separator], column_format)
    if column_format.decimal is None and is_ambiguous.any():
        if by_separator["."].count() == by_separator[","].count():
            _guess_separator(name, strings, tokens, is_ambiguous, column_format)
        column_format.decimal = separator
    is_first = is_fitting and column_format.unit is None
    if is_first:
        _fit_suffixes(name, strings[numbers != 0], tokens[numbers != 0], column_format)
    factors, units = _apply_suffixes(tokens, column_format)
    is_unsuffixed = (units == "") & (numbers != 0)
    if is_first and is_unsuffixed.any():
        for unit in units.unique():
            if not _is_optional_unit(unit, numbers[units == unit], numbers[is_unsuffixed]):
                _raise_mixed_suffixes(name, strings[units == unit].iloc[0], strings[is_unsuffixed].iloc[0])
    for unit in sorted(units.value_counts().index, key=lambda unit: unit == ""):
        _check_unit(name, strings[units == unit].iloc[0], unit, column_format)
    return numbers * factors


def _is_optional_unit(unit: str, suffixed: pd.Series, unsuffixed: pd.Series) -> bool:
    """Return whether `unit` may be omitted. 68 among 70 kg is in kilograms, but 950 among 1.2 kg may be in grams."""
    if not unit or is_currency(unit):
        return True
    minority, majority = sorted((suffixed, unsuffixed), key=len)
    return is_measurement_unit(unit) and majority.min() <= minority.median() <= majority.max()


def _fit_suffixes(name: Hashable, strings: pd.Series, tokens: pd.DataFrame, column_format: ColumnFormat) -> None:
    """Infer the magnitude and sign conventions. Credit is negative, unless only debits are marked."""
    column_format.has_magnitudes = not tokens["magnitude"].isin(["", *AMBIGUOUS_MAGNITUDES]).all()
    markers = tokens["marker"].str[:1].str.lower()
    if set(markers) == {"", "c", "d"}:
        _raise_mixed_suffixes(name, strings[markers != ""].iloc[0], strings[markers == ""].iloc[0])
    column_format.negative_marker = min(set(markers) - {""}, default=None)


def _apply_suffixes(tokens: pd.DataFrame, column_format: ColumnFormat) -> tuple[pd.Series, pd.Series]:
    """Return each number's factor and unit. A suffix that is neither a magnitude nor a sign is part of the unit."""
    units, magnitudes, markers = tokens["unit"], tokens["magnitude"], tokens["marker"]
    is_money = units.isin([unit for unit in units.unique() if is_currency(unit)])
    is_scaled = column_format.has_magnitudes | is_money | ~magnitudes.isin(AMBIGUOUS_MAGNITUDES)
    is_scaled &= (units + magnitudes).str.casefold() != (column_format.unit or "").casefold()
    factors = magnitudes.str.lower().map(MAGNITUDES).where(is_scaled).fillna(1.0)
    units = units + magnitudes.mask(is_scaled, "")
    if column_format.negative_marker is None:
        return factors, units + markers
    return factors.mask(markers.str.lower().str.startswith(column_format.negative_marker), -factors), units


def _raise_mixed_suffixes(name: Hashable, suffixed: str, unsuffixed: str) -> NoReturn:
    raise ParseError(name, f"is ambiguous: {suffixed!r} has a suffix that {unsuffixed!r} lacks. Convert it to numbers.")


def _guess_separator(
    name: Hashable, strings: pd.Series, tokens: pd.DataFrame, is_ambiguous: pd.Series, column_format: ColumnFormat
) -> None:
    """Accept English notation for values that are valid with either decimal separator, or raise `ParseError`."""
    separators = set(tokens["digits"][is_ambiguous].str.extract("([.,])")[0])
    is_first, is_english = column_format.unit is None, has_english_currency(tokens)
    if separators == {","}:  # Among integers such as 987, the comma of 1,234 separates thousands.
        is_accepted = is_first or is_english
    else:
        is_decimal = is_first or is_english or (tokens["unit"] == "").all()
        is_accepted = separators == {"."} and is_ambiguous.all() and is_decimal
    if not is_accepted:
        raise_ambiguous_separator(name, f"the separator in {strings[is_ambiguous].iloc[0]!r} may denote")
    if is_first and is_ambiguous.all() and not is_english:
        (column_format.guessed_separator,) = separators


def _is_rescaled(column: pd.Series, guessed_separator: str) -> pd.Series:
    """Return the mask of the numbers that are typical of the training values in the notation that was not guessed."""
    magnitudes = column.astype(float).abs()
    is_integer = magnitudes % 1 == 0
    if guessed_separator == ",":
        return ~is_integer & (magnitudes < _THOUSAND)
    return is_integer & (magnitudes >= (_THOUSAND if column.dtype.kind == "f" else 1))


def _check_guessed_scale(name: Hashable, values: pd.Series, column_format: ColumnFormat) -> None:
    """Raise `ParseError` for the first of `values`, whose scale relative to training depends on the guess."""
    if len(values):
        example = f"1{column_format.guessed_separator}234"
        cause = f"it holds {values.tolist()[0]!r}, but in training values such as {example!r} the separator may denote"
        raise_ambiguous_separator(name, cause)


def raise_ambiguous_separator(name: Hashable, cause: str) -> NoReturn:
    raise ParseError(
        name,
        f"is ambiguous: {cause} thousands or decimals. "
        "Convert it to numbers, as `thousands=` and `decimal=` of `pandas.read_csv` do.",
    )


def _check_unit(name: Hashable, value: object, unit: str, column_format: ColumnFormat) -> None:
    """Check `unit` against training. A currency may be added, and any unit except % may be omitted."""
    expected_unit = column_format.unit = unit if column_format.unit is None else column_format.unit
    if (
        is_same_unit(unit, expected_unit)
        or (not unit and expected_unit != "%")
        or (not expected_unit and is_currency(unit))
    ):
        return
    _raise_invalid_value(name, value, f"numbers in {expected_unit!r}" if expected_unit else "numbers without a unit")


def fit_time_zone(column: pd.Series, column_format: ColumnFormat) -> None:
    """Set `column_format.zone` to the time zone of a column of dates, or to UTC if it has none or several."""
    column = coerce_dtype(column)
    if column.dtype.kind in DTYPE_KIND_TO_COLUMN_TYPE:
        zones = [column.dtype.tz] if getattr(column.dtype, "tz", None) else []
    else:
        zones = list(split_time_zones(factorize_strings(column)[1])["zone"].dropna().unique())
    column_format.zone = zones[0] if len(zones) == 1 else "UTC"
    column_format.rejects_offsets = not zones


def parse_dates(column: pd.Series, column_format: ColumnFormat, date_format: str | None = None) -> pd.Series:
    """Return naive local times in `column_format.zone`. Set `column_format.day_first` if the column determines it."""
    column = coerce_dtype(column)
    if column.dtype.kind == "M":
        if column_format.masks_sentinels:
            column = column.mask(is_sentinel_year(column.dt.year))
        is_zoned = column.dt.tz is not None and column_format.zone is not None
        times = (column.dt.tz_convert(column_format.zone) if is_zoned else column).dt.tz_localize(None)
        if is_zoned:
            _check_offsets(column.name, column, column.dt.tz_localize(None), times, column_format)
        return times
    value_indices, strings = factorize_strings(column)
    years = strings.str[:4].astype(float) if column_format.time_format and date_format else extract_years(strings)
    value_indices, strings = _drop_strings(value_indices, strings, is_sentinel_year(years))
    local_strings, zones = (part for _, part in split_time_zones(strings).items())
    if date_format in (None, "ISO8601", "mixed"):
        times = _parse_unknown_date_format(column.name, local_strings, column_format)
    else:
        times = convert_with_format(local_strings, re.sub(" ?(%z|%Z|Z)$", "", date_format))
    expected = "dates" if date_format is None else f"dates in the format {date_format!r}"
    local_times = _require_converted(column.name, strings, times, expected)
    times = convert_time_zone(column.name, local_times, zones, column_format.zone)
    _check_offsets(column.name, strings, local_times, times, column_format)
    return times.reindex(value_indices).set_axis(column.index)


def _check_offsets(
    name: Hashable, values: pd.Series, local_times: pd.Series, times: pd.Series, column_format: ColumnFormat
) -> None:
    """After training without a time zone, reject a date whose local time differs from its time in UTC."""
    if column_format.rejects_offsets and not times.equals(local_times):
        value = values[(times != local_times) & times.notna()].iloc[0]
        raise ParseError(
            name,
            f"is ambiguous: {str(value)!r} has a time zone, but the training dates had none. Convert it to their "
            "zone and remove the zone, as `.dt.tz_convert(zone).dt.tz_localize(None)` does.",
        )


def _parse_unknown_date_format(name: Hashable, local_strings: pd.Series, column_format: ColumnFormat) -> pd.Series:
    if column_format.day_first is not None:
        return convert_dates(local_strings, column_format.day_first)
    month_first, day_first = convert_dates(local_strings, False), convert_dates(local_strings, True)
    times = day_first if day_first.count() > month_first.count() else month_first
    if has_ambiguous_short_years(local_strings, times):
        raise ParseError(
            name,
            f"is ambiguous: the year of {local_strings.iloc[0]!r} has two digits. Convert it with "
            "`pandas.to_datetime(..., format=...)`, and check the centuries.",
        )
    if month_first.equals(day_first):
        return times
    if month_first.notna().all() and day_first.notna().all():
        raise ParseError(
            name,
            f"is ambiguous: {local_strings[month_first != day_first].iloc[0]!r} may start with the day or "
            "the month. Convert it with `pandas.to_datetime(..., dayfirst=...)`.",
        )
    column_format.day_first = times is day_first
    return times


def _require_converted(name: Hashable, strings: pd.Series, converted: pd.Series, expected: str) -> pd.Series:
    if converted.isna().any():
        _raise_invalid_value(name, strings[converted.isna()].iloc[0], expected)
    return converted


def _raise_invalid_value(name: Hashable, value: object, expected: str) -> NoReturn:
    raise ParseError(name, f"should hold {expected}, but holds {value!r}. Correct the value.")
