"""An inverted file index, with which a nearest-neighbor search reads only a fraction of the points."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from pt_core_plugin.ensemble.neighbors import find_nearest_neighbors
from pt_core_plugin.state import stored

_POINTS_PER_CELL = 300
_CELLS_PER_POINT = 2  # With one, a twentieth of the neighbors would be missed. Two miss about a hundredth.
_ITERATION_COUNT = 4


@stored("inverted_index", "centroids", "candidates")
@dataclass
class InvertedIndex:
    """The cells of a k-means clustering. A query is compared only with the candidates of its nearest centroid.

    Attributes:
        centroids: An array of shape (cell_count, feature_count).
        candidates: For each cell, the indices of the points near its centroid, and of their neighbors.
    """

    centroids: np.ndarray
    candidates: list[np.ndarray]

    @classmethod
    def from_graph(cls, points: np.ndarray, adjacency: sparse.csr_matrix) -> "InvertedIndex":
        """Clusters `points`. `adjacency` has an entry for each pair of neighbors among them."""
        centroids = points[::_POINTS_PER_CELL]
        for _ in range(_ITERATION_COUNT):  # scikit-learn's `KMeans` would start OpenMP workers of its own.
            cells = _group_by_centroid(points, centroids).values()
            centroids = np.stack([points[members].mean(0) for members in cells])
        _, nearest_cells = find_nearest_neighbors(points, centroids, min(_CELLS_PER_POINT, len(centroids)))
        members = [np.flatnonzero((nearest_cells == cell).any(1)) for cell in range(len(centroids))]
        candidates = {cell: np.union1d(each, adjacency[each].indices) for cell, each in enumerate(members) if len(each)}
        return cls(centroids[list(candidates)], list(candidates.values()))

    def find_neighbors(self, queries: np.ndarray, points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Approximates `find_nearest_neighbors`. `points` are those from which the index was built."""
        distances, indices = np.empty((len(queries), count), np.float32), np.empty((len(queries), count), int)
        for cell, members in _group_by_centroid(queries, self.centroids).items():
            candidates = self.candidates[cell]
            distances[members], ranks = find_nearest_neighbors(queries[members], points[candidates], count)
            indices[members] = candidates[ranks]
        return distances, indices


def _group_by_centroid(points: np.ndarray, centroids: np.ndarray) -> dict[int, np.ndarray]:
    """Returns the indices of the points in each cell that has any."""
    cells = find_nearest_neighbors(points, centroids, 1)[1][:, 0]
    return {cell: np.flatnonzero(cells == cell) for cell in np.unique(cells)}
