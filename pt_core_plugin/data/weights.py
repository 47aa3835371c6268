"""Statistics of sample weights."""

import warnings

import numpy as np

_MIN_REPORTED_SAMPLE_SIZE_RATIO = 1.5


def compute_effective_sample_size(weights: np.ndarray) -> float:
    """Returns Kish's effective sample size: the count of equally weighted rows that is as informative."""
    return float(weights.sum() ** 2 / np.square(weights).sum())


def truncate_weights(weights: np.ndarray, class_indices: np.ndarray | None = None) -> np.ndarray:
    """Caps the weights so that none of n rows has more than 1 / sqrt(n) of their total.

    This is truncated importance sampling: it prevents a few rows from determining a fit. Each class is truncated
    separately, so weights that balance the classes are unchanged.
    """
    strata = np.zeros(len(weights)) if class_indices is None else class_indices
    truncated = weights.copy()
    for stratum in np.unique(strata):
        is_member = strata == stratum
        truncated[is_member] = weights[is_member].clip(max=_find_weight_cap(weights[is_member]))
    return truncated


def warn_of_truncated_weights(weights: np.ndarray, truncated_weights: np.ndarray) -> None:
    sample_size = compute_effective_sample_size(weights)
    if compute_effective_sample_size(truncated_weights) > _MIN_REPORTED_SAMPLE_SIZE_RATIO * sample_size:
        warnings.warn(
            f"sample_weight gives {len(weights)} labels an effective sample size of {sample_size:.1f}, so training "
            "caps the largest weights. summary_ and the intervals use the weights as given.",
            stacklevel=4,
        )


def _find_weight_cap(weights: np.ndarray) -> float:
    """Solves cap = sum(min(weights, cap)) / sqrt(n)."""
    descending = np.sort(weights)[::-1]
    root = np.sqrt(len(weights))
    capped_counts = np.arange(np.ceil(root)).astype(int)
    uncapped_totals = descending[::-1].cumsum()[::-1][capped_counts]
    caps = uncapped_totals / (root - capped_counts)
    return float(caps.min())
