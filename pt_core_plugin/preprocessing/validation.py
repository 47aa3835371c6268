"""Validation of `y`, `sample_weight` and `groups`, which have one value per row of `X`."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
from sklearn.utils import column_or_1d

from pt_core_plugin.data.frames import to_pandas
from pt_core_plugin.preprocessing.categories import (
    count_categories,
    encode_categories,
    factorize_column,
    find_equivalents,
)
from pt_core_plugin.preprocessing.column_types import make_presence_mask

_SKLEARN_SENTINELS = (-1, "-1")


def validate_row_values(values: object, name: str, row_count: int, index: pd.Index | None) -> pd.Series:
    """Convert an argument with one value per row to a series.

    Args:
        values: An array-like of shape (row_count,) or (row_count, 1).
        name: The argument's name, for error messages.
        row_count: The number of rows of `X`.
        index: The index of `X`, if it had one. A permutation of it in `values` raises `ValueError`.

    Returns:
        The values in their given order, with a default index.
    """
    values_index = values.index if isinstance(values, pd.Series | pd.DataFrame) else None
    values = values.tolist() if isinstance(values, np.ma.MaskedArray) else to_pandas(values)
    if isinstance(values, np.ndarray) and values.dtype.kind == "U" and (values == "nan").any():
        raise ValueError(f"{name} holds the text 'nan', as NumPy writes NaN among strings. Pass a list or a Series.")
    if not isinstance(values, pd.Series):
        array = np.array(values, object) if isinstance(values, list) else np.asarray(values)
        if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
            raise ValueError(f"{name} should be a 1d array, with a value for each row, but has shape {array.shape}.")
        values = pd.Series(column_or_1d(array, warn=True))
    column = pd.Series(values, name=name).reset_index(drop=True)
    if len(column) != row_count:
        raise ValueError(
            f"Found inconsistent numbers of samples: {name} has {len(column)} values for {row_count} rows."
        )
    if (
        index is not None
        and values_index is not None
        and not values_index.equals(index)
        and values_index.isin(index).all()
    ):
        raise ValueError(
            f"{name} has the index of X in another order, and rows are matched by position. Pass "
            f"`{name}.loc[X.index]` to match them by index, or `{name}.to_numpy()` to keep the order."
        )
    return column


def make_label_mask(y: pd.Series, missing_label: Hashable, *, is_regression: bool = False) -> np.ndarray:
    """Find the rows that have a label.

    Args:
        y: The labels.
        missing_label: The sentinel of unlabeled rows. With `"auto"`, an ambiguous -1 raises `ValueError`.
        is_regression: Whether a placeholder such as "?" is always a missing label, and never a class.

    Returns:
        A boolean mask of shape (row_count,).
    """
    label_indices, labels = factorize_column(y)
    if missing_label != "auto":
        sentinels = {missing_label, *find_equivalents(labels, [missing_label])}
        return np.array([label not in sentinels for label in labels] + [False])[label_indices] & make_presence_mask(
            y, is_regression=is_regression
        )
    sentinel_labels = [label for label in labels if label in _SKLEARN_SENTINELS]
    if sentinel_labels and len(labels) > 2 and (label_indices >= 0).all():
        raise ValueError(
            f"y holds {sentinel_labels[0]!r}, which may be a class or scikit-learn's sentinel for unlabeled rows. Pass "
            f"missing_label={sentinel_labels[0]!r} if it is the sentinel, or missing_label=None if it is a class."
        )
    return make_presence_mask(y, is_regression=is_regression)


def parse_weights(column: pd.Series) -> np.ndarray:
    """Return the labeled rows' weights as floats. They must be finite, non-negative and not all zero."""
    weights = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    if invalid := column[~np.isfinite(weights) | (weights < 0)].tolist():
        raise ValueError(
            f"{column.name} must be a number of at least 0 for each labeled row, but holds {invalid[0]!r}."
        )
    if not weights.any():
        raise ValueError(f"{column.name} is zero for every labeled row. Some weight must be above zero.")
    return weights


def parse_groups(column: pd.Series, min_group_count: int) -> np.ndarray:
    """Return the labeled rows' group indices, in order of appearance. Variants are merged as categories are."""
    groups = list(count_categories([column])[0])
    if None in groups:
        raise ValueError("groups is missing for some labeled rows. Give each such row a group of its own.")
    if len(groups) < min_group_count:
        raise ValueError(f"groups has {len(groups)} among the labeled rows, and at least {min_group_count} are needed.")
    return pd.factorize(encode_categories(column, groups)[0])[0]
