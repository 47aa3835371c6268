"""Parsing of target columns."""

import warnings
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from pt_core_plugin.data.frames import validate_frame
from pt_core_plugin.data.table import UNKNOWN
from pt_core_plugin.preprocessing.categories import MAX_CATEGORY_COUNT, count_categories, encode_categories
from pt_core_plugin.preprocessing.column_types import make_presence_mask

_MAX_UNIQUE_CLASS_COUNT = 1_000


def find_labeled_rows(
    frame: pd.DataFrame, targets: Sequence[str], name: str, *, is_regression: bool = False
) -> np.ndarray:
    """Find the rows that have every target.

    Args:
        frame: The table.
        targets: The names of the target columns.
        name: The table's name in error messages.
        is_regression: Whether a placeholder such as "?" is always a missing label, and never a class.

    Returns:
        A boolean mask of shape (row_count,).
    """
    validate_frame(frame, targets, name)
    is_present = np.array(
        [make_presence_mask(frame[target], is_regression=is_regression) for target in targets], bool
    ).reshape(-1, len(frame))
    is_complete = np.logical_and.reduce(is_present)
    if not is_complete.any():
        raise ValueError(f"{name} has no labeled rows: {list(targets)} is missing in all of them.")
    if partial_count := int((is_present.any(0) & ~is_complete).sum()):
        warnings.warn(
            f"{partial_count} rows of {name} lack some of {list(targets)}, so they count as unlabeled.", stacklevel=2
        )
    return is_complete


def find_classes(*columns: pd.Series) -> list[Hashable]:
    """Return the sorted classes of a target that is split into `columns`. Variants are merged as categories are."""
    counts, _ = count_categories(columns)
    name, classes = columns[0].name, list(counts)
    if len(classes) < 2:
        raise ValueError(f"Target {name!r} has only one class, {classes}. Classification needs two or more.")
    if len({isinstance(label, str) for label in classes}) > 1:
        if -1 in classes or not all(isinstance(label, str | int | float) for label in classes):
            raise ValueError(f"Target {name!r} mixes text and other labels: {classes[:10]}. Give it one type.")
        classes = list(map(str, classes))
    if len(classes) > min(MAX_CATEGORY_COUNT, max(_MAX_UNIQUE_CLASS_COUNT, counts.total() / 2)):
        raise ValueError(
            f"Target {name!r} has {len(classes)} distinct values in {counts.total()} rows. "
            f"The limit is {MAX_CATEGORY_COUNT} classes, or {_MAX_UNIQUE_CLASS_COUNT} if most labels are unique. "
            "Is this a regression task?"
        )
    return sorted(classes)  # type: ignore[type-var]


def encode_classes(column: pd.Series, classes: Sequence[Hashable]) -> np.ndarray:
    """Return each label's index into `classes`, of shape (row_count,). An unknown label raises `ValueError`."""
    indices, _ = encode_categories(column, classes)
    if (indices == UNKNOWN).any():
        label = column[indices == UNKNOWN].tolist()[0]
        raise ValueError(f"Target {column.name!r} holds {label!r}, which is not among the classes {classes}.")
    return indices
