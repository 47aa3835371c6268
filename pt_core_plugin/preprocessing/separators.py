"""Columns whose values are all valid with either decimal separator, as "1,234" and "1.234" are."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
from pandas.api import types

from pt_core_plugin.preprocessing.number_parsing import convert_number_tokens, tokenize_numbers
from pt_core_plugin.preprocessing.parsing import (
    ColumnFormat,
    factorize_strings,
    parse_column,
    parse_numbers,
    raise_ambiguous_separator,
)

_SAMPLE_ROW_COUNT = 1000
_MIN_DISTINCT_VALUE_COUNT = 10  # Fewer values, such as "1,2" and "2,3", may be lists of codes.


def infer_separator_from_table(frame: pd.DataFrame, column_format: ColumnFormat) -> None:
    """Replace a guess in `column_format` with the decimal separator of the other columns, if they agree on one."""
    if not column_format.guessed_separator:
        return
    sample = frame.iloc[:: len(frame) // _SAMPLE_ROW_COUNT + 1]
    separators = {_find_decimal_separator(column) for _, column in sample.items()} - {None}
    # A reader that had parsed decimal commas in the other columns would not have left "1,234" as text.
    is_plain_comma = column_format.guessed_separator == "," and not column_format.unit
    if is_plain_comma and (sample.select_dtypes("floating").astype(float) % 1 > 0).any(axis=None):
        separators.add(".")
    if len(separators) == 1:
        column_format.decimal, column_format.guessed_separator = separators.pop(), None


def _find_decimal_separator(column: pd.Series) -> str | None:
    """Return the only decimal separator with which all values of a text column are numbers, if there is one."""
    if types.infer_dtype(column) != "string" or column.nunique() < _MIN_DISTINCT_VALUE_COUNT:
        return None
    numbers = convert_number_tokens(tokenize_numbers(factorize_strings(column)[1]))
    separators = numbers.columns[numbers.notna().all()]
    return separators[0] if len(separators) == 1 else None


def check_separator_is_known(name: Hashable, column_format: ColumnFormat | None) -> None:
    """Raise `ParseError` if the column's scale is a guess. Call it where unscaled numbers reach the user."""
    if column_format and column_format.guessed_separator:
        example = f"1{column_format.guessed_separator}234"
        raise_ambiguous_separator(name, f"all values have the form {example!r}, in which the separator may denote")


def parse_target(target: pd.Series, frame: pd.DataFrame, decimal: str | None = None) -> tuple[np.ndarray, str | None]:
    """Parse the labels of a regression target.

    Args:
        target: The labels, without missing values.
        frame: The features, whose notation applies if the labels do not determine theirs.
        decimal: The decimal separator, if training has determined it.

    Returns:
        The values, of shape (row_count,), and their decimal separator if they have one.
    """
    column_format = ColumnFormat(decimal=decimal)
    parse_column(target, column_format, is_fitting=True)
    infer_separator_from_table(frame, column_format)
    check_separator_is_known(target.name, column_format)
    return parse_numbers(target.to_frame(), {target.name: column_format})[:, 0], column_format.decimal
