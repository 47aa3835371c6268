"""The strings that denote each category in an ONNX file, whose categorical inputs are strings."""

import datetime
import decimal
import re
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate, product

import numpy as np
import pandas as pd

from pt_core_plugin.data.table import UNKNOWN
from pt_core_plugin.preprocessing.categories import parse_literal

_MISSING_STRINGS = ("", "nan", "None", "<NA>", "NaT")
_TIME_PRECISIONS = {"seconds": 10**9, "milliseconds": 10**6, "microseconds": 10**3, "nanoseconds": 1}
_WHITESPACE = r"[\t-\r\x1c-\x1f\x85\pZ]*"  # what `str.strip` removes, in RE2 syntax
_MAX_DECIMAL_COUNT = 18
_MAX_EXPANSION = 4  # the characters that a ligature or symbol may stand for on each side of a split
_MAX_NESTING = 3  # of overlapping ligatures, as in a run of periods. Each level multiplies the pattern's length.
# A pattern for every Unicode variant takes about 100 bytes per character, so these limits bound the file size.
_MAX_CATEGORY_LENGTH = 1000
_MAX_TOTAL_LENGTH = 3000  # of a column's most frequent categories


def build_string_table(categories: Sequence[Hashable]) -> dict[str, int]:
    """Map the strings that `str` and `Series.astype(str)` make of each category and of missing values to indices."""
    indexed = [(index, category) for index, category in enumerate(categories) if category is not None]
    table = dict.fromkeys(_MISSING_STRINGS, 0 if categories[0] is None else UNKNOWN)
    keys = {_normalize(category) for _, category in indexed if isinstance(category, str)}
    table = {string: index for string, index in table.items() if _normalize(string) not in keys}
    table |= {string: index for index, category in indexed for string in _format_category(category)}
    return table | {str(category): index for index, category in indexed}


def _format_category(category: Hashable) -> Iterator[str]:
    """Yield the alternatives to `str(category)`, which depend on the column's dtype and on its other values."""
    if isinstance(category, str):
        yield from _format_literal(parse_literal(category))
    elif isinstance(category, bytes):
        yield category.decode(errors="replace")
    elif isinstance(category, int | float | decimal.Decimal):
        yield from _format_number(category)
    elif isinstance(category, datetime.datetime):
        yield from _format_timestamp(pd.Timestamp(category))
    elif isinstance(category, datetime.timedelta):
        duration = pd.Timedelta(category)
        yield from (str(duration), str(duration.to_pytimedelta()), pd.Series([duration]).astype(str)[0])
    elif isinstance(category, pd.Interval) and isinstance(category.left, int | np.integer):
        yield str(pd.Interval(float(category.left), float(category.right), category.closed))


def _format_literal(value: Hashable) -> Iterator[str]:
    """Yield the strings of a number or date that equals a string category, as 3.0 equals "03"."""
    if isinstance(value, pd.Timestamp):
        yield from _format_timestamp(value)
    elif isinstance(value, float):
        yield str(np.float32(value))
    elif isinstance(value, int) and not isinstance(value, bool):
        yield from (str(value), f"{value}.0")


def _format_number(number: int | float | decimal.Decimal) -> Iterator[str]:
    with np.errstate(over="ignore"):
        floats = [dtype(float(number)) for dtype in (np.float16, np.float32, np.float64)]
    yield from (str(value) for value in floats if float(value) == number)
    fixed_point = (f"{decimal.Decimal(number):.{decimal_count}f}" for decimal_count in range(_MAX_DECIMAL_COUNT + 1))
    yield from (string for string in fixed_point if decimal.Decimal(string) == number)
    if number in (0, 1):
        yield from (str(bool(number)), str(bool(number)).lower(), str(bool(number)).upper())
    if number == 0:
        yield "-0.0"


def _format_timestamp(timestamp: pd.Timestamp) -> Iterator[str]:
    times = [timestamp, timestamp.tz_convert("UTC")] if timestamp.tz else [timestamp]
    nanoseconds = 1000 * timestamp.microsecond + timestamp.nanosecond
    precisions = [name for name, unit in _TIME_PRECISIONS.items() if nanoseconds % unit == 0]
    yield from (time.isoformat(*options) for time in times for options in product(" T", precisions))
    if timestamp.tz is None and timestamp == timestamp.normalize():
        yield str(timestamp.date())


def build_patterns(categories: Sequence[Hashable]) -> dict[int, str]:
    """Return, by index, an RE2 pattern that matches the category in any case and Unicode normalization form.

    As in `encode_categories`, categories that are equal after normalization match only exactly, so they get no pattern.
    Beyond the length limits, a pattern omits compatibility variants such as ligatures and full-width letters.
    """
    keys = {index: _normalize(str(category)) for index, category in enumerate(categories) if category is not None}
    counts = Counter(keys.values())
    patterns = {0: ""} if categories[0] is None else {}  # A blank string is missing.
    for (index, key), total_length in zip(keys.items(), accumulate(map(len, keys.values())), strict=True):
        if counts[key] == 1:
            is_within_limits = len(key) <= _MAX_CATEGORY_LENGTH and total_length <= _MAX_TOTAL_LENGTH
            patterns[index] = _build_pattern(key) if is_within_limits else _build_compact_pattern(categories[index])
    return patterns


def _build_compact_pattern(category: Hashable) -> str:
    """Return a case-insensitive pattern for the category as stored, and in composed and decomposed form."""
    text = str(category).strip()
    variants = {unicodedata.normalize(form, string) for form in ("NFC", "NFD") for string in (text, _normalize(text))}
    alternatives = {variant.lower() if variant.isascii() else variant for variant in variants | {text}}
    return f"(?i:{'|'.join(map(re.escape, sorted(alternatives)))})"


def join_patterns(patterns: Sequence[str]) -> str:
    """Return a pattern that matches any of the patterns, with any surrounding whitespace."""
    return f"{_WHITESPACE}(?:{'|'.join(patterns)}){_WHITESPACE}"


def _fold(text: str) -> str:
    """Case folding and compatibility decomposition, which can be applied character by character."""
    return unicodedata.normalize("NFKD", unicodedata.normalize("NFKC", text).casefold())


def _normalize(text: str) -> str:
    return _fold(text).strip()


@cache
def _find_equivalent_characters() -> dict[str, str]:
    """Return the inverse of `_fold`: for example, "ss" maps to the lowercase and uppercase sharp s."""
    characters: dict[str, str] = defaultdict(str)
    for character in map(chr, range(sys.maxunicode + 1)):
        if unicodedata.category(character) not in ("Cn", "Co", "Cs") and (folded := _fold(character)) != character:
            characters[folded] += character
    return dict(characters)


def _build_pattern(key: str, nesting: int = 0) -> str:
    """Return a pattern for the strings that fold to `key`. One input character may fold to several."""
    equivalents = _find_equivalent_characters()
    if len(key) <= 1:
        return key and f"[{re.escape(key + equivalents.get(key, ''))}]"

    def find_spans(split: int) -> list[tuple[int, int]]:
        """Return the substrings across `split` that a single character folds to."""
        starts, ends = range(max(split - _MAX_EXPANSION + 1, 0), split), range(split + 1, len(key) + 1)
        return [(start, end) for start, end in product(starts, ends[:_MAX_EXPANSION]) if key[start:end] in equivalents]

    # Each span repeats the rest of the pattern, so prefer a split without one.
    splits = sorted(range(1, len(key)), key=lambda split: abs(2 * split - len(key)))
    split = next((split for split in splits if not find_spans(split)), splits[0])
    spans = find_spans(split) if nesting < _MAX_NESTING else []
    build = partial(_build_pattern, nesting=nesting + bool(spans))
    alternatives = [build(key[:split]) + build(key[split:])]
    for start, end in spans:
        alternatives.append(f"{build(key[:start])}[{re.escape(equivalents[key[start:end]])}]{build(key[end:])}")
    return f"(?:{'|'.join(alternatives)})" if len(alternatives) > 1 else alternatives[0]
