"""The selection of the rows whose labels would be most informative."""

import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from pt_core_plugin.config_utils import check_number

_MIN_CANDIDATE_COUNT = 10_000
_CANDIDATES_PER_SELECTED_ROW = 4


def sample_candidates(positions: np.ndarray, count: int) -> np.ndarray:
    """Returns a sorted sample of `positions` that is large enough to select `count` rows from."""
    check_number("n", count, 1, len(positions), integer=True)
    sample_size = max(_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_SELECTED_ROW * count)
    return np.sort(np.random.default_rng(0).permutation(positions)[:sample_size])


def select_informative_rows(points: np.ndarray, scores: np.ndarray, count: int) -> np.ndarray:
    """Clusters the points, weighted by their acquisition scores, and returns the index of each cluster's best point.

    The best point has the lowest ratio of squared distance from the center to score. Heavier clusters come first.
    """
    scores = scores + 1e-9 * (scores.mean() or 1)
    # The warning is about duplicate rows. scikit-learn has its own OpenMP workers, which always busy-wait.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning), threadpool_limits(1, "openmp"):
        clusters = KMeans(count, n_init=1, max_iter=10, random_state=0).fit(points, sample_weight=scores)
    squared_distances = np.square(points - clusters.cluster_centers_[clusters.labels_]).sum(1)
    order = np.argsort(squared_distances / scores, kind="stable")
    cluster_indices, first_ranks = np.unique(clusters.labels_[order], return_index=True)
    cluster_weights = np.bincount(clusters.labels_, scores)[cluster_indices]
    selected = order[first_ranks][np.argsort(-cluster_weights, kind="stable")]
    return np.append(selected, order[~np.isin(order, selected)])[:count]
