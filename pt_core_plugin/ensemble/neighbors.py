"""Distances, nearest neighbors and local means."""

import numpy as np
import torch

from pt_core_plugin.ops.matmul import matmul

LOCAL_MEAN_ROW_COUNT = 4
_MAX_SIMILARITY_COUNT = 1_000_000  # in one batch
_EXTRA_CANDIDATE_COUNT = 2  # Float32 rounding may have put the nearest candidates in the wrong order.
_DUPLICATE_TOLERANCE = 1e-3
_LOCAL_MEAN_WEIGHT_RANGE = (0.7, 1.3)
_SEED_ROW_COUNT = 16


def compute_distances(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Returns Euclidean distances of shape (query_count, point_count).

    They are float64, because a short distance is a small difference of large squares.
    """
    return torch.cdist(torch.tensor(queries, dtype=torch.float64), torch.tensor(points, dtype=torch.float64)).numpy()


def find_nearest_neighbors(queries: np.ndarray, points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ascending distances to each query's `count` nearest points, and the indices of those points.

    scikit-learn's search works in float64, and would take two thirds of an estimator's `predict`.
    """
    queries, points = np.asarray(queries, np.float32), np.asarray(points, np.float32)
    half_norms = np.einsum("pf,pf->p", points, points) / 2
    distances, indices = [], []
    batch_size = _MAX_SIMILARITY_COUNT // len(points) + 1
    for batch in np.split(queries, range(batch_size, len(queries), batch_size)):
        similarities = matmul(batch, points.T)
        similarities -= half_norms
        candidates = np.sort(_pop_largest(similarities, min(count + _EXTRA_CANDIDATE_COUNT, len(points))))
        differences = points[candidates] - batch[:, None]
        exact_distances = np.sqrt(np.einsum("qcf,qcf->qc", differences, differences))
        order = exact_distances.argsort(kind="stable")[:, :count]
        distances.append(np.take_along_axis(exact_distances, order, 1))
        indices.append(np.take_along_axis(candidates, order, 1))
    return np.concatenate(distances), np.concatenate(indices)


def _pop_largest(scores: np.ndarray, count: int) -> np.ndarray:
    """Returns the indices of each row's largest scores, and overwrites those. `topk` is not vectorized."""
    indices, rows = np.empty((len(scores), count), int), np.arange(len(scores))
    for rank in range(count):
        indices[:, rank] = scores.argmax(1)
        scores[rows, indices[:, rank]] = -np.inf
    return indices


def find_distinct_rows(values: np.ndarray) -> np.ndarray:
    """Returns the ascending indices of the first occurrences of the rows. Nearly equal values count as equal."""
    quantized = np.nan_to_num(np.round(values / _DUPLICATE_TOLERANCE), nan=np.inf) + 0.0  # Adding 0 turns -0 into 0.
    first_indices = {row.tobytes(): index for index, row in reversed(list(enumerate(quantized)))}
    return np.sort(list(first_indices.values()))


def compute_local_means(points: np.ndarray, neighbor_indices: np.ndarray) -> np.ndarray:
    """Returns a randomly weighted mean of each query's nearest distinct points. Models store these in place of rows.

    With equal weights, a mean could coincide with a row, and overlapping means would be a linear system that could be
    solved for the rows. The weights are seeded with row indices, which no model stores.

    Args:
        points: Distinct rows, of shape (point_count, feature_count).
        neighbor_indices: The result of `find_nearest_neighbors`, of shape (query_count, neighbor_count).
    """
    indices = neighbor_indices[:, :LOCAL_MEAN_ROW_COUNT]
    random = np.random.default_rng(indices[:_SEED_ROW_COUNT].ravel())
    weights = random.uniform(*_LOCAL_MEAN_WEIGHT_RANGE, indices.shape).astype(points.dtype)
    return np.einsum("qk,qkf->qf", weights / weights.sum(1, keepdims=True), points[indices])


def summarize_rows(queries: np.ndarray, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns a local mean of `points` around each query. `rows` has the encoded row from which each point derives."""
    distinct_points = points[find_distinct_rows(rows)]
    _, indices = find_nearest_neighbors(queries, distinct_points, LOCAL_MEAN_ROW_COUNT)
    return compute_local_means(distinct_points, indices)
