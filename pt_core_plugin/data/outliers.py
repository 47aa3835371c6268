"""Entry errors in a regression target."""

import math
import warnings
from collections.abc import Hashable

import numpy as np
import pandas as pd

_MIN_TAIL_COUNT = 10
_TAIL_FRACTION = 0.1
_MAX_OUTLIER_FRACTION = 0.01
_MAX_SENTINEL_FRACTION = 0.05  # for outliers that all have one value, such as 999999
_MIN_GAP_RATIO = 4
_SIGNIFICANCE_LEVEL = 1e-3
_MAX_REPORTED_COUNT = 5


def clip_target_outliers(values: np.ndarray, name: Hashable, index: pd.Index) -> np.ndarray:
    """Clips isolated extreme values to the range of the other values, with a warning that names their rows.

    Args:
        values: The target, of shape (row_count,).
        name: The name of the target column.
        index: The index label of each row.
    """
    if np.isnan(values).any():
        raise ValueError(
            f"Target {name!r} has no number at index {index[np.isnan(values)][0]}. Use NaN if it is missing."
        )
    outlier_indices = _find_outliers(values)
    if len(outlier_indices) == 0:
        return values
    inliers = np.delete(values, outlier_indices)
    reported = outlier_indices[:_MAX_REPORTED_COUNT]
    rows = ", ".join(f"{values[position]:.15g} at index {index[position]}" for position in reported)
    warnings.warn(
        f"Target {name!r} has {len(outlier_indices)} outlier(s), probably entry errors: {rows}. Training clips them to "
        f"the range of the other values, {inliers.min():.6g} to {inliers.max():.6g}.",
        stacklevel=2,
    )
    return values.clip(inliers.min(), inliers.max())


def _find_outliers(values: np.ndarray) -> np.ndarray:
    """Returns the indices of the few values beyond a gap that the tail of the other values cannot explain.

    In a Pareto tail, rank * log(ratio of consecutive order statistics) is exponentially distributed, and its mean is
    Hill's estimator. A heavy tail therefore needs a much wider gap. Values at the median, such as the zeros of a
    zero-inflated target, are not counted.
    """
    deviations = np.abs(values - np.median(values))
    order = np.argsort(-deviations)[: np.count_nonzero(deviations)]
    log_ratios = -np.diff(np.log(deviations[order]))
    spacings = np.arange(1, len(order)) * log_ratios
    tail_count = max(_MIN_TAIL_COUNT, round(_TAIL_FRACTION * len(order)))
    for count in np.flatnonzero(log_ratios > math.log(_MIN_GAP_RATIO))[::-1] + 1:
        is_sentinel = np.ptp(values[order[:count]]) == 0
        max_fraction = _MAX_SENTINEL_FRACTION if is_sentinel else _MAX_OUTLIER_FRACTION
        tail = spacings[count : count + tail_count]
        if count > math.ceil(max_fraction * len(order)) or len(tail) < _MIN_TAIL_COUNT:
            continue
        if spacings[count - 1] > -math.log(_SIGNIFICANCE_LEVEL) * tail.mean():
            return order[:count]
    return order[:0]
