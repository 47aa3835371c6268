"""Validation of the arguments of a predictor's `fit` and `score`."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.estimators.base import ColumnLike, TableLike
from pt_core_plugin.preprocessing.validation import make_label_mask, parse_groups, parse_weights, validate_row_values

_MIN_LABEL_COUNT = 2


@dataclass
class Labels:
    """The rows of `X` that have a label.

    Attributes:
        positions: Their positions in `X`.
        values: Their labels, with the index of `X`.
        weights: Their sample weights, which may be 0.
        groups: Their groups, or `None`.
    """

    positions: np.ndarray
    values: pd.Series
    weights: np.ndarray
    groups: pd.Series | None

    @classmethod
    def from_arguments(
        cls,
        X: TableLike,
        frame: pd.DataFrame,
        y: ColumnLike,
        missing_label: Hashable,
        sample_weight: ColumnLike = None,
        groups: ColumnLike = None,
        *,
        is_regression: bool = False,
    ) -> "Labels":
        """Validates the arguments against `X`, of which `frame` is the validated form."""
        if y is None:
            raise ValueError("This estimator requires y to be passed, but the target y is None.")
        index = X.index if isinstance(X, pd.DataFrame) else None
        values = validate_row_values(y, "y", len(frame), index).set_axis(frame.index)
        positions = np.flatnonzero(make_label_mask(values, missing_label, is_regression=is_regression))
        weights = np.ones(len(positions))
        if sample_weight is not None:
            weights = parse_weights(validate_row_values(sample_weight, "sample_weight", len(frame), index)[positions])
        if groups is not None:
            groups = validate_row_values(groups, "groups", len(frame), index)[positions]
        return cls(positions, values.iloc[positions], weights, groups)

    def drop_zero_weights(self) -> "Labels":
        """Returns the labels that training uses."""
        mask = self.weights > 0
        if self.values.nunique() > self.values[mask].nunique() == 1:
            raise ValueError("sample_weight is zero for all but one class or value of y.")
        if mask.sum() < _MIN_LABEL_COUNT:
            raise ValueError(f"y has {mask.sum()} sample with a label, and at least {_MIN_LABEL_COUNT} are needed.")
        groups = None if self.groups is None else self.groups[mask]
        return Labels(self.positions[mask], self.values[mask], self.weights[mask], groups)

    def get_group_indices(self) -> np.ndarray | None:
        return None if self.groups is None else parse_groups(self.groups, _MIN_LABEL_COUNT)


def collect_unlabeled_rows(frame: pd.DataFrame, labels: Labels, extra_rows: pd.DataFrame | None) -> FrameSubset:
    """Returns the rows of `frame` without a label and those of `extra_rows`, as a subset of their concatenation."""
    if extra_rows is not None:
        # pandas drops the `category` dtype if the two frames have different categories.
        frame = pd.concat([frame, extra_rows]).astype(dict.fromkeys(frame.select_dtypes("category"), "category"))
    return FrameSubset(frame, np.delete(np.arange(len(frame)), labels.positions))
