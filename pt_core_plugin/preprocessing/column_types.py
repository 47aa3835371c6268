"""Validation of declared column types, and inference of the others, for tables without a `DataConfig`."""

from collections.abc import Hashable, Iterable, Mapping

import numpy as np
import pandas as pd
from pandas.api import types

from pt_core_plugin.config_utils import check_choice
from pt_core_plugin.preprocessing.base import CONTINUOUS_TYPES, ColumnType
from pt_core_plugin.preprocessing.categories import factorize_column
from pt_core_plugin.preprocessing.number_parsing import convert_number_tokens, is_currency, tokenize_numbers
from pt_core_plugin.preprocessing.parsing import (
    DTYPE_KIND_TO_COLUMN_TYPE,
    coerce_dtype,
    factorize_strings,
    infer_column_type,
)
from pt_core_plugin.preprocessing.text_detection import is_text

_LOW_CARDINALITY_LIMIT = 20
_MIN_PARSED_FRACTION = 0.9
_MAX_CODE_COUNT = 1000
_MIN_ROWS_PER_CODE = 10
_DECIMAL_CODE = r"[A-Za-z]+[-_]?\d|\d+(?:\.\d+){2}|\d+[-_/]\w"  # such as V27.0, 1.2.3 and 12-3
_INTEGER_CODE = r"[^\W\d].*\d|#\d|\d[-_/.]?[^\W\d]|\d[-_/]\d"  # such as INV 12, 12A and 12-3


def validate_column_types(column_types: object, columns: Iterable[Hashable]) -> dict[Hashable, str]:
    """Return the `column_types` parameter keyed by the names in `columns`. The keys 0 and "0" are equivalent."""
    if column_types is None:
        return {}
    if not isinstance(column_types, Mapping):
        raise TypeError(f"column_types must be a dict from column names to types, got {column_types!r}.")
    names = {str(name): name for name in columns}
    if unknown := [name for name in column_types if str(name) not in names]:
        raise ValueError(f"column_types names {unknown}, which are not among the columns {list(names.values())}.")
    for name, column_type in column_types.items():
        check_choice(f"column_types[{name!r}]", column_type, [member.value for member in ColumnType])
    declared = {names[str(name)]: column_type for name, column_type in column_types.items()}
    if list(declared.values()) == [ColumnType.IGNORE] * len(names):
        raise ValueError("column_types ignores every column.")
    return declared


def split_columns_by_type(
    frame: pd.DataFrame, column_types: Mapping[Hashable, str] | None = None
) -> tuple[list[Hashable], list[Hashable]]:
    """Return the names of the continuous and of the categorical columns. Declared columns are not inspected."""
    continuous = {name: column_type in CONTINUOUS_TYPES for name, column_type in (column_types or {}).items()}
    continuous |= {name: _is_continuous(column) for name, column in frame.items() if name not in continuous}
    return [name for name in frame if continuous[name]], [name for name in frame if not continuous[name]]


def find_text_columns(
    frame: pd.DataFrame, categorical: Iterable[Hashable], column_types: Mapping[Hashable, str]
) -> list[Hashable]:
    """Return the `categorical` columns that are declared or inferred to be text."""
    return [
        name
        for name in categorical
        if (column_types[name] == ColumnType.TEXT if name in column_types else is_text(frame[name]))
    ]


def make_presence_mask(target: pd.Series, *, is_regression: bool = False) -> np.ndarray:
    """Return the mask of the target's non-missing values, of shape (row_count,).

    A placeholder such as "?" is missing if `is_regression` is true, or if the other values cannot be classes.
    """
    is_present = factorize_column(target)[0] >= 0
    if target.dtype.kind in DTYPE_KIND_TO_COLUMN_TYPE:
        return is_present
    value_indices, strings = factorize_strings(target)
    if is_regression:
        return value_indices >= 0
    has_placeholders = (value_indices[is_present] < 0).any()
    may_be_classes = len(strings) <= _LOW_CARDINALITY_LIMIT and strings.str.fullmatch(r"-?\d+").all()
    return value_indices >= 0 if has_placeholders and not may_be_classes and _is_continuous(target) else is_present


def _is_continuous(column: pd.Series) -> bool:
    """Return whether the column holds numbers or times. A few malformed values are left for parsing to report."""
    if isinstance(column.dtype, pd.CategoricalDtype) or types.infer_dtype(column) == "boolean":
        return False
    column = coerce_dtype(column)
    if column.dtype.kind in DTYPE_KIND_TO_COLUMN_TYPE:
        return True
    value_indices, strings = factorize_strings(column)
    column_type, fraction = infer_column_type(strings)
    if fraction < 1 / 2:
        return False
    if column_type == ColumnType.NUMBER:
        has_placeholders = bool(factorize_column(column[value_indices < 0])[1])
        return _are_quantities(strings, int((value_indices >= 0).sum()), has_placeholders=has_placeholders)
    if fraction == 1 or len(strings) <= _LOW_CARDINALITY_LIMIT:
        return fraction == 1
    if strings.str.fullmatch(r"\d+[-/]\d+").all():  # such as seasons, of which 2010-11 resembles a month
        return False
    return fraction / strings.str.contains(r"\d").mean() > _MIN_PARSED_FRACTION


def _are_quantities(strings: pd.Series, row_count: int, *, has_placeholders: bool) -> bool:
    """Return whether distinct, mostly numeric strings are quantities rather than identifiers."""
    tokens, is_high_cardinality = tokenize_numbers(strings), len(strings) > _LOW_CARDINALITY_LIMIT
    is_parsed = convert_number_tokens(tokens).notna().any(axis=1)
    tokens, malformed = tokens[is_parsed], strings[~is_parsed]
    units, suffixes = set(tokens["unit"]), set(tokens["unit"] + tokens["magnitude"] + tokens["marker"])
    is_uniform = malformed.empty and len(suffixes) == 1
    if not tokens["digits"].str.fullmatch(r"\d+(?:[eE]\d+)?").all() or any(map(is_currency, units)):
        return is_uniform or (is_high_cardinality and malformed.str.match(_DECIMAL_CODE).sum() <= 1)

    is_padded = strings.str.match(r"0\d").any()
    is_repeated = len(strings) <= min(row_count / _MIN_ROWS_PER_CODE, _MAX_CODE_COUNT)
    if is_uniform and suffixes == {""}:  # A placeholder explains why a column of numbers was loaded as text.
        return not is_padded and (has_placeholders or (is_high_cardinality and not is_repeated))
    if is_uniform:
        return (
            is_high_cardinality or suffixes <= {"K", "M", "B"} or not strings.str.fullmatch(r"\d+[A-Z]").all()
        )  # 3G and 4G
    if not is_high_cardinality or is_padded:
        return False
    if malformed.empty and units == {""}:  # 950 and 12K are amounts, but 221 and 221B are house numbers.
        return suffixes != {"", "B"}
    is_fixed_width = tokens["digits"].str.len().nunique() == 1
    return not (is_repeated or is_fixed_width or strings.str.contains(_INTEGER_CODE).any())
