"""Matrix products of NumPy arrays in torch's thread pool."""

import numpy as np
import torch


def matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Returns `left @ right`.

    The idle threads of NumPy's and torch's pools busy-wait, so a prediction that alternates between them takes twice
    as long.
    """
    dtype = np.result_type(left, right)
    left_tensor, right_tensor = (torch.from_numpy(np.require(array, dtype, "W")) for array in (left, right))
    return (left_tensor @ right_tensor).numpy()
