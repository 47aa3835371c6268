"""Parsing of formatted dates and durations. pandas infers each format and converts the strings."""

import datetime
import re
import warnings
from collections.abc import Hashable

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

_ZONED_TIME = (
    r"^(?P<local_time>.*?(?:\d:\d\d|\dT\d{2,6})(?:[.,]\d+)?(?: ?[AaPp][Mm])?) ?"
    r"(?:(?:UTC|GMT)? ?(?P<sign>[-+\N{MINUS SIGN}])(?P<hours>[01]?\d)(?::?(?P<minutes>[0-5]\d))?"
    r"(?: [A-Z]{3,5}| ?[(\[].*[)\]])?|(?P<name>[Zz]|[A-Z]{3,5}|\w+/\w+))$"
)
_FULL_DATE = r"^(?:(\d{4})[-/.]\d\d?[-/.]\d\d?|(?:\d\d?[-/. ]\w{1,9}[-/. ]|[A-Za-z]{3,9} \d\d?,? )(\d{4}))(?:[T ].*)?$"
_PERIOD = r"(?i)^(?P<year>(?:19|20)\d\d)[-/ ]?(?P<frequency>[QHMW])(?P<number>\d\d?)$"
_YEAR_LAST_PERIOD = r"(?i)^(?:([QHW])(\d\d?)[-/ ]|(\d)([QH])[-/ ]?)(\d{4})$"
_MONTHS_PER_PERIOD = {"Q": 3, "H": 6, "M": 1}
_FIRST_NANOSECOND_YEAR, _LAST_NANOSECOND_YEAR = 1678, 2261
_CALENDAR_CYCLE_YEARS, _CALENDAR_CYCLE = 400, np.timedelta64(146_097, "D")
TWO_FIELD_TIME, THREE_FIELD_TIME = r"^(\d+):\d\d$", r"^(\d+):\d\d:\d\d(?:\.\d+)?$"
_ISO = r"\d{4}-\d\d?(?:-|$)"
_SHORT_YEAR = re.compile(r"^(\w{1,3}[-./ ]\w{1,3}[-./ ]|[A-Za-z]{3}[- ])(\d\d)(?= |$)")
_MAX_FORMAT_ATTEMPTS = 12
_MAX_SHORT_YEAR_SPAN = pd.Timedelta(days=90 * 365)


def split_time_zones(strings: pd.Series) -> pd.DataFrame:
    """Split each string into its `local_time` and its `zone`, which is missing if the string has none."""
    parts = strings.str.extract(_ZONED_TIME).astype("string")
    signs = parts["sign"].str.replace("\N{MINUS SIGN}", "-")
    offsets = signs + parts["hours"].str.zfill(2) + ":" + parts["minutes"].fillna("00")
    zones = offsets.fillna(parts["name"].str.replace(r"^[Zz]$", "UTC", regex=True))
    return pd.DataFrame({"local_time": parts["local_time"].astype(object).where(zones.notna(), strings), "zone": zones})


def extract_years(strings: pd.Series) -> pd.Series:
    """Return the four-digit year of each string that is a full date, and NaN for the others."""
    years = strings.str.extract(_FULL_DATE).astype(float)
    return years[0].fillna(years[1])


def is_sentinel_year(years: pd.Series) -> pd.Series:
    """Return the mask of years that denote a missing date, as in 0000-00-00, 0001-01-01 and 9999-12-31."""
    return (years <= 1) | (years > _LAST_NANOSECOND_YEAR)


def convert_dates(local_strings: pd.Series, day_first: bool) -> pd.Series:
    """Return the timestamps, or NaT where no format with the order `day_first` matches. Formats may be mixed."""
    years = extract_years(local_strings)
    is_early = years < _FIRST_NANOSECOND_YEAR
    if not is_early.any():
        return _convert_modern_dates(local_strings, day_first)
    # pandas parses no earlier year, so those are parsed a whole number of calendar cycles later.
    cycles = np.ceil((_FIRST_NANOSECOND_YEAR - years) / _CALENDAR_CYCLE_YEARS).where(is_early, 0).astype(int)
    shifted, shifted_years = local_strings.copy(), years + cycles * _CALENDAR_CYCLE_YEARS
    for index in local_strings.index[is_early]:
        shifted[index] = re.sub(r"\d{4}", f"{shifted_years[index]:.0f}", local_strings[index], count=1)
    return _convert_modern_dates(shifted, day_first).dt.as_unit("us") - cycles.to_numpy() * _CALENDAR_CYCLE


def _convert_periods(local_strings: pd.Series) -> pd.Series:
    """Return the first day of each quarter, half year, month or ISO week, such as "2015Q1", and NaT otherwise."""
    parts = (
        local_strings.str.replace(_YEAR_LAST_PERIOD, r"\5\1\4\2\3", regex=True)
        .str.extract(_PERIOD)
        .dropna()
        .astype(str)
    )
    months = (parts["number"].astype(int) - 1) * parts["frequency"].str.upper().map(_MONTHS_PER_PERIOD) + 1
    month_starts = _convert_to_naive(parts["year"] + "-" + months.astype("Int64").astype(str), "%Y-%m")
    week_starts = _convert_to_naive(parts["year"] + "-" + parts["number"] + "-1", "%G-%V-%u")
    return month_starts.where(months.notna(), week_starts).reindex(local_strings.index)


def _convert_modern_dates(local_strings: pd.Series, day_first: bool) -> pd.Series:
    times = _convert_to_naive(local_strings.where(local_strings.str.match(_ISO)), "ISO8601")
    times = times.fillna(_convert_periods(local_strings[times.isna()]))
    is_pending = times.isna() & local_strings.str.contains(r"\d[^\d]|[^\d]\d")
    for _ in range(_MAX_FORMAT_ATTEMPTS):
        if not is_pending.any():
            break
        first = is_pending.idxmax()
        is_pending[first] = False
        if date_format := _infer_date_format(local_strings[first], day_first):
            times = times.fillna(_convert_to_naive(local_strings[times.isna()], date_format))
            is_pending &= times.isna()
    return times


def _convert_to_naive(local_strings: pd.Series, date_format: str) -> pd.Series:
    return convert_with_format(local_strings, date_format, utc=True).dt.tz_localize(None)


def convert_with_format(local_strings: pd.Series, date_format: str, *, utc: bool = False) -> pd.Series:
    """Return the timestamps, or NaT where `date_format` does not match. "today" and "now" never match."""
    return pd.to_datetime(
        local_strings.mask(local_strings.isin(["today", "now"])), format=date_format, errors="coerce", utc=utc
    )


def _infer_date_format(string: str, day_first: bool) -> str | None:
    """Extend pandas' format inference to two-digit years and times of day, and enforce `day_first`."""
    date, time, meridiem = re.match(r"(.*?)(?: (\d\d?:[\d:.]+)( ?[AaPp][Mm])?)?$", string, re.DOTALL).groups()  # type: ignore[union-attr]
    if month_and_year := re.fullmatch(r"\d\d?([-/])\d{4}", string):
        return f"%m{month_and_year[1]}%Y"
    long_date, short_year = _SHORT_YEAR.subn(r"\g<1>20\2", date)
    with warnings.catch_warnings(action="ignore"):
        date_format = guess_datetime_format(long_date)
    if not date_format or "%Y" not in date_format or not re.search("%[mbB]", date_format):
        return None
    if not date_format.startswith("%Y"):
        date_format = re.sub(r"%[dm](\W+)%[dm]", r"%d\1%m" if day_first else r"%m\1%d", date_format)
    if time:
        date_format += (" %I:%M" if meridiem else " %H:%M") + ":%S" * (time.count(":") - 1) + ".%f" * time.count(".")
        date_format += (meridiem[:-2] + "%p") if meridiem else ""
    return date_format.replace("%Y", "%y") if short_year else date_format


def convert_durations(strings: pd.Series, *, minutes_first: bool = False) -> pd.Series:
    """Convert durations and times of day, such as "2 days 01:30:00" and "9:30". Any other string gives NaT.

    Args:
        minutes_first: Whether two fields are minutes and seconds, rather than hours and minutes.
    """
    matches = strings.where(strings.str.fullmatch(r"(-?\d+ days?,? \+?)?\d+:\d\d(:\d\d(\.\d+)?)?|-?\d+ days?"))
    durations = pd.to_timedelta(matches.str.replace(r"^(\d+:\d\d)$", r"\1:00", regex=True), errors="coerce")
    if minutes_first:
        durations = durations.mask(strings.str.match(TWO_FIELD_TIME), durations / 60)
    twelve_hour_times = _convert_to_naive(
        strings.where(strings.str.fullmatch(r"\d\d?:\d\d(:\d\d)? ?[AaPp][Mm]")), "mixed"
    )
    return durations.fillna(twelve_hour_times - twelve_hour_times.dt.normalize())


def infer_duration_format(strings: pd.Series) -> str:
    """Return the meaning of a two-field duration: "h:mm" or "m:ss".

    If it is ambiguous, return the only notation that is accepted: "two fields" or "three fields".
    """
    short_max, long_max = (
        strings.str.extract(form)[0].astype(float).max() for form in (TWO_FIELD_TIME, THREE_FIELD_TIME)
    )
    if np.isnan(long_max):
        return "two fields" if short_max >= 24 else "h:mm"
    if 12 <= long_max < 24 and not short_max >= 24:  # times of day
        return "h:mm"
    return "m:ss" if long_max < 24 <= short_max < 60 else "three fields"


def has_ambiguous_short_years(local_strings: pd.Series, times: pd.Series) -> bool:
    """Return whether two-digit years cross pandas' pivot of 1969, or span far less if read as the first field."""
    if local_strings.empty or local_strings.str.contains(r"\d{4}").any():
        return False
    year_first = _convert_to_naive(
        local_strings.str.extract(r"^(\d\d\W\d\d\W\d\d)")[0].str.replace(r"\W", "", regex=True), "%y%m%d"
    )
    span = times.max() - times.min()
    return span > _MAX_SHORT_YEAR_SPAN or (year_first.notna().all() and year_first.max() - year_first.min() < span / 2)


def convert_time_zone(
    name: Hashable, local_times: pd.Series, zones: pd.Series, zone: str | datetime.tzinfo | None
) -> pd.Series:
    """Convert naive times from their `zones` to `zone`. A time is unchanged where either zone is unknown."""
    if not zone:
        return local_times
    converted = local_times.copy()
    for source_zone, times in local_times.groupby(zones):
        try:
            instants = times.dt.tz_localize(source_zone, ambiguous=False, nonexistent="shift_forward")
            converted[times.index] = instants.dt.tz_convert(zone).dt.tz_localize(None)
        except KeyError:
            raise ValueError(
                f"Column {name!r} holds the time zone {source_zone!r}, which is ambiguous. Write it as an offset."
            ) from None
    return converted
