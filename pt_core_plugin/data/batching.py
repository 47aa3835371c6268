"""The concatenation of batch results in bounded memory."""

from collections.abc import Iterable

import numpy as np


def concatenate_batches(batches: Iterable[np.ndarray], row_count: int) -> np.ndarray:
    """Writes the batches into one array as they arrive. `np.concatenate` would hold every row twice."""
    result, start = np.empty(0), 0
    for batch in batches:
        if start == 0:
            result = np.empty((row_count, *batch.shape[1:]), batch.dtype)
        result[start : start + len(batch)] = batch
        start += len(batch)
    return result
