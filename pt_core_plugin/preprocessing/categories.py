"""Finding a column's categories, and matching the different representations of a category."""

import contextlib
import datetime
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence

import numpy as np
import pandas as pd

from pt_core_plugin.data.table import UNKNOWN

MAX_CATEGORY_COUNT = 10_000
_MIN_FRACTION_AMONG_IDS = 0.01
_MIN_COUNT_AMONG_IDS = 4
_BOOLEANS = {"true": True, "false": False}
_INTEGER = re.compile(r"[-+]?\d{1,40}")
_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def factorize_column(column: pd.Series) -> tuple[np.ndarray, list[Hashable]]:
    """Factorize a column, independently of its dtype.

    Returns:
        Each row's index into the distinct values, of shape (row_count,), with -1 for a missing or blank value.
        The distinct values, as builtin Python objects in order of appearance.
    """
    try:
        value_indices, uniques = pd.factorize(column)
    except TypeError as error:
        raise TypeError(
            f"Column {column.name!r} holds an {error}. Each argument must be a string or a number."
        ) from None
    values = [_to_builtin(value) for value in uniques.tolist()]
    is_present = np.array([value is not None for value in values], bool)
    return compact_indices(value_indices, is_present), [value for value in values if value is not None]


def compact_indices(indices: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    """Renumber `indices` into an array that is filtered by the mask `is_kept`. Removed entries and -1 give -1."""
    return np.append(np.where(is_kept, is_kept.cumsum() - 1, -1), -1)[indices]


def _to_builtin(value: Hashable) -> Hashable:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    is_blank = isinstance(value, str) and not value.strip()
    return None if is_blank or value != value else value


def _normalize_value(value: Hashable) -> Hashable:
    """Return the key that is common to all case, whitespace and Unicode variants of a category."""
    return unicodedata.normalize("NFKC", value).strip().casefold() if isinstance(value, str) else value


def parse_literal(value: Hashable) -> Hashable:
    """Return the number, boolean or timestamp that a CSV reader would parse from `value`, in a canonical form."""
    if isinstance(value, str):
        text = str(_normalize_value(value))
        if _INTEGER.fullmatch(text):
            return int(text)
        value = _to_builtin(float(text)) if _FLOAT.fullmatch(text) else _BOOLEANS.get(text, value)
        if _ISO_DATE.match(text):
            with contextlib.suppress(ValueError):
                value = datetime.datetime.fromisoformat(text.upper())
    if isinstance(value, datetime.date):
        return pd.Timestamp(value)
    return float(np.float32(value)) if isinstance(value, float) else value


def find_equivalents(values: Iterable[Hashable], candidates: Iterable[Hashable]) -> dict[Hashable, list[Hashable]]:
    """Map each value to the candidates that are its string form or its parsed form, such as 3 and "03", if any.

    Two strings are never equivalent, since "1.1" and "1.10" are different codes. `str(value)` is listed first.
    """
    by_literal: dict[bool, dict[Hashable, list[Hashable]]] = {True: defaultdict(list), False: defaultdict(list)}
    for candidate in candidates:
        by_literal[isinstance(candidate, str)][parse_literal(candidate)].append(candidate)
    equivalents = {}
    for value in values:
        opposite_type = by_literal[not isinstance(value, str)]
        if opposite_type and (matches := opposite_type.get(parse_literal(value))):
            equivalents[value] = sorted(
                matches, key=lambda match: _normalize_value(str(match)) != _normalize_value(str(value))
            )
    return equivalents


def _get_kind(value: Hashable) -> str:
    if isinstance(value, str):
        return "text"
    if isinstance(value, bool):
        return "booleans"
    return "dates" if isinstance(value, datetime.date) else "numbers"


def _has_digits(values: Iterable[Hashable]) -> bool:
    return any(re.search(r"\d", str(value)) for value in values if _get_kind(value) != "dates")


def _count_values(column: pd.Series) -> Counter[Hashable]:
    """Return the row count of each distinct value, with the key `None` for missing values."""
    value_indices, values = factorize_column(column)
    counts = np.bincount(value_indices + 1, minlength=len(values) + 1)
    return +Counter(dict(zip([None, *values], counts.tolist(), strict=True)))


def count_categories(columns: Sequence[pd.Series]) -> tuple[Counter[Hashable], Counter[Hashable]]:
    """Count the categories of a column that is split into several series.

    A category is named by its most frequent variant. With the `category` dtype, each variant is a separate category.
    A number, boolean or date is merged with its string form.

    Returns:
        Each category's total row count, and its maximum row count in one series. `None` stands for missing values.
    """
    series_counts = [_count_values(column) for column in columns]
    value_counts: Counter[Hashable] = Counter()
    for column, counts in zip(columns, series_counts, strict=True):
        _check_value_kinds(column.name, counts, value_counts)
        value_counts.update(counts)
    is_exact = any(isinstance(column.dtype, pd.CategoricalDtype) for column in columns)
    canonical_values: dict[Hashable, Hashable] = {}
    category_by_value = {
        value: value if is_exact else canonical_values.setdefault(_normalize_value(value), value)
        for value, _ in value_counts.most_common()
    }
    if non_strings := [value for value in value_counts if not isinstance(value, str | None)]:
        strings = [value for value in category_by_value if isinstance(value, str)]
        category_by_value |= {
            value: category_by_value[matches[0]] for value, matches in find_equivalents(non_strings, strings).items()
        }
    total_counts: Counter[Hashable] = Counter()
    max_counts: Counter[Hashable] = Counter()
    for counts in series_counts:
        merged: Counter[Hashable] = Counter()
        for value, count in counts.items():
            merged[category_by_value[value]] += count
        total_counts.update(merged)
        max_counts |= merged
    return total_counts, max_counts


def fit_categories(columns: Sequence[pd.Series]) -> tuple[list[Hashable], float]:
    """Select the categories of a column that is split into several series.

    A category of a single row is dropped, because it cannot generalize and would leak that row. It must repeat within
    one series, since the unlabeled rows often include the labeled ones. In a column of mostly unique ids, a few
    repetitions are coincidental. At most `MAX_CATEGORY_COUNT` categories are selected.

    Returns:
        The categories by descending frequency, preceded by `None` if values are missing.
        The fraction of the non-missing values that belong to no selected category.
    """
    total_counts, max_counts = count_categories(columns)
    missing = [None] if total_counts.pop(None, 0) else []
    value_count = total_counts.total()
    singleton_count = sum(count for category, count in total_counts.items() if max_counts[category] == 1)
    min_count = (
        min(_MIN_FRACTION_AMONG_IDS * value_count, _MIN_COUNT_AMONG_IDS) if singleton_count > value_count / 2 else 0
    )
    selected = [category for category, count in total_counts.items() if max_counts[category] > 1 and count >= min_count]
    # Breaking ties by row order would reveal which categories of different columns occur together.
    selected.sort(key=lambda category: (-total_counts[category], str(_normalize_value(category))))
    del selected[MAX_CATEGORY_COUNT:]
    return [*missing, *selected], 1 - sum(
        total_counts[category] for category in selected
    ) / value_count if value_count else 0.0


def _check_value_kinds(name: Hashable, values: Collection[Hashable], categories: Collection[Hashable]) -> None:
    """Raise `ValueError` if the values are another encoding of the categories, as True is of "yes"."""
    values, categories = ([value for value in group if value is not None] for group in (values, categories))
    kinds = set(map(_get_kind, categories))
    if not kinds or kinds.issuperset(map(_get_kind, values)):
        return
    accepted = kinds | {_get_kind(parse_literal(category)) for category in categories}
    if accepted & {"numbers", "booleans"}:
        accepted |= {"numbers", "booleans"}
    # Codes mix numbers and text, as in 1, 2, "3+" and "X". Words without any digit are another encoding.
    if _has_digits(categories) and (len(values) == 1 or _has_digits(values)):
        accepted |= {"numbers", "text"}
    invalid = [value for value in values if not accepted & {_get_kind(value), _get_kind(parse_literal(value))}]
    if invalid and (len(invalid) == len(values) or {True, False} & set(invalid)):
        expected = " and ".join(sorted(kinds))
        raise ValueError(f"Column {name!r} holds {invalid[0]!r}, but held {expected} in training. Give it one type.")


def encode_categories(column: pd.Series, categories: Sequence[Hashable]) -> tuple[np.ndarray, np.ndarray]:
    """Encode a column as category indices.

    Returns:
        Each row's index into `categories` or `UNKNOWN`, and the mask of missing values, both of shape (row_count,).
    """
    value_indices, values = factorize_column(column)
    category_indices = {category: index for index, category in reversed(list(enumerate(categories)))}
    if unmatched := [value for value in values if value not in category_indices]:
        _check_value_kinds(column.name, values, categories)
        key_counts = Counter(map(_normalize_value, category_indices))
        by_key = {
            _normalize_value(category): index
            for category, index in category_indices.items()
            if key_counts[_normalize_value(category)] == 1
        }
        equivalents = find_equivalents(unmatched, category_indices)
        category_indices |= {value: by_key.get(_normalize_value(value), UNKNOWN) for value in unmatched}
        for value, matches in equivalents.items():
            if len(matches) > 1 and column.dtype.kind in "iuf":
                raise ValueError(
                    f"Column {column.name!r} holds the number {value!r}, which may be any of the categories {matches}. "
                    "Load the column as strings, as `dtype=str` of `pandas.read_csv` does."
                )
            if category_indices[value] == UNKNOWN:
                category_indices[value] = category_indices[matches[0]]
    lookup_table = np.array([category_indices.get(value, UNKNOWN) for value in [*values, None]], np.int64)
    return lookup_table[value_indices], value_indices < 0
