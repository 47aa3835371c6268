"""Inference of groups, such as the rows of one customer, from the distances between labeled rows."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pt_core_plugin.data.folds import can_validate_classes
from pt_core_plugin.data.targets import Targets
from pt_core_plugin.ensemble.neighbors import find_nearest_neighbors

_NEIGHBOR_COUNT = 10
_MIN_UNLABELED_ROW_COUNT, _MAX_QUERY_COUNT = 30, 2000
_MIN_Z_SCORE = 4
_MIN_RELATIVE_EXCESS = 0.97
_MAX_GROUP_FRACTION = 0.3
_RADIUS_FACTORS = np.linspace(1, 0, 10)


def infer_groups(points: np.ndarray, targets: Targets) -> np.ndarray | None:
    """Returns a group index for each labeled row, or `None` if the rows appear to be independent.

    Args:
        points: The labeled rows, followed by the unlabeled rows.
        targets: The labels. A class that is one tight cluster is not a group, because it must still be learned.
    """
    labeled, unlabeled = np.split(points, [len(targets)])
    radius = _find_group_radius(labeled, unlabeled)
    groups = None if radius is None else _link_neighbors(labeled, radius)
    if groups is not None and targets.is_classification and not can_validate_classes(targets.values, groups):
        return None
    return groups


def _find_group_radius(labeled: np.ndarray, unlabeled: np.ndarray) -> float | None:
    """Returns the radius within which labeled rows have a labeled neighbor significantly more often than others do.

    If the labeled rows are a random sample, both kinds of row are equally near their nearest labeled row.
    """
    if len(unlabeled) < _MIN_UNLABELED_ROW_COUNT:
        return None
    unlabeled_distances = np.sort(find_nearest_neighbors(unlabeled[:_MAX_QUERY_COUNT], labeled, 1)[0][:, 0])
    queries = labeled[:: len(labeled) // _MAX_QUERY_COUNT + 1]
    labeled_distances = np.sort(find_nearest_neighbors(queries, labeled, 2)[0][:, 1])
    radii = np.union1d(labeled_distances, unlabeled_distances)
    labeled_cdf = labeled_distances.searchsorted(radii, "right") / len(labeled_distances)
    unlabeled_cdf = unlabeled_distances.searchsorted(radii, "right") / len(unlabeled_distances)
    excess = np.where(labeled_cdf >= 2 * unlabeled_cdf, labeled_cdf - unlabeled_cdf, 0)
    # Nearest neighbors come in pairs, so each labeled row counts as half an observation.
    pooled_cdf = (labeled_cdf + unlabeled_cdf) / 2
    inverse_count = 2 / len(labeled_distances) + 1 / len(unlabeled_distances)
    standard_error = np.sqrt(pooled_cdf * (1 - pooled_cdf) * inverse_count)
    if not (excess > _MIN_Z_SCORE * standard_error).any():
        return None
    return radii[excess >= _MIN_RELATIVE_EXCESS * excess.max()][-1]


def _link_neighbors(points: np.ndarray, radius: float) -> np.ndarray | None:
    """Returns the connected components within `radius`, or within less if one component would be too large."""
    distances, indices = find_nearest_neighbors(points, points, _NEIGHBOR_COUNT)
    for factor in _RADIUS_FACTORS:
        sources, ranks = np.nonzero(distances <= factor * radius)
        edges = (np.ones(len(sources)), (sources, indices[sources, ranks]))
        _, groups = connected_components(sparse.coo_matrix(edges, (len(points), len(points))), directed=False)
        if np.bincount(groups).max() <= _MAX_GROUP_FRACTION * len(groups):
            return groups
    return None
