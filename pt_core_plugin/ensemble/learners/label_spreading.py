"""Label spreading on a nearest-neighbor graph, for classes that form clusters."""

import numpy as np
from scipy import sparse

from pt_core_plugin.data.targets import Targets
from pt_core_plugin.ensemble.base import CrossValidationData, RefitLearner
from pt_core_plugin.ensemble.inverted_index import InvertedIndex
from pt_core_plugin.ensemble.neighbors import (
    LOCAL_MEAN_ROW_COUNT,
    compute_local_means,
    find_distinct_rows,
    find_nearest_neighbors,
)
from pt_core_plugin.ensemble.representations import FeatureSetName, FeatureSets
from pt_core_plugin.state import stored

_MAX_NODE_COUNT = 8000
_MAX_CLASS_COUNT = 100
_NEIGHBOR_COUNT = 7
_ITERATION_COUNT = 30
_SPREADING_FACTOR = 0.95
_KERNEL_PRECISION = 3
_MIN_PROBABILITY = 0.01
_EPSILON = 1e-9


@stored("label_spreading_learner", "feature_set", "nodes", "index", "node_probabilities")
class LabelSpreadingLearner(RefitLearner):
    """The nodes are local means of the distinct rows. A row is linked to its nearest nodes, in `fit` and `predict`.

    Args:
        feature_set: The feature set in which distances are measured.
    """

    uses_unlabeled = True

    def __init__(self, feature_set: FeatureSetName) -> None:
        self.feature_set = feature_set

    def is_applicable(self, data: CrossValidationData) -> bool:
        targets = data.targets
        has_classes = targets.is_classification and targets.output_dim <= _MAX_CLASS_COUNT
        is_mostly_unlabeled = 2 * len(targets) < min(len(data.features), _count_nodes(data))
        is_supported = has_classes and is_mostly_unlabeled and self.feature_set in data.features
        return is_supported and len(_find_node_rows(data)) > _NEIGHBOR_COUNT

    def prepare(self, data: CrossValidationData) -> None:
        points = data.features[self.feature_set][_find_node_rows(data)]
        distances, indices = find_nearest_neighbors(points, points, _NEIGHBOR_COUNT + 1)
        self.nodes = compute_local_means(points, indices)
        adjacency = self._compute_edge_weights(distances[:, 1:], indices[:, 1:])
        adjacency = adjacency + adjacency.T
        normalization = sparse.diags(np.asarray(adjacency.sum(1)).ravel() ** -0.5)
        self.adjacency = normalization @ adjacency @ normalization
        self.index = InvertedIndex.from_graph(self.nodes, adjacency)

    def _compute_edge_weights(self, distances: np.ndarray, indices: np.ndarray) -> sparse.csr_matrix:
        """Returns a row-stochastic matrix of shape (row_count, node_count)."""
        weights = np.exp(-_KERNEL_PRECISION * np.square(distances / (distances[:, -1:] + _EPSILON)))
        weights /= weights.sum(1, keepdims=True)
        row_starts = np.arange(len(distances) + 1) * distances.shape[1]
        return sparse.csr_matrix((weights.ravel(), indices.ravel(), row_starts), (len(distances), len(self.nodes)))

    def _link_to_nodes(self, features: FeatureSets) -> sparse.csr_matrix:
        distances, indices = self.index.find_neighbors(features[self.feature_set], self.nodes, LOCAL_MEAN_ROW_COUNT)
        return self._compute_edge_weights(distances, indices)

    def fit(self, features: FeatureSets, targets: Targets) -> None:
        initial_mass = self._link_to_nodes(features).T @ (targets.matrix * targets.weights[:, None])
        mass = initial_mass
        for _ in range(_ITERATION_COUNT):
            mass = initial_mass + _SPREADING_FACTOR * (self.adjacency @ mass)
        mass = mass + _EPSILON * targets.mean
        self.node_probabilities = mass / mass.sum(1, keepdims=True)
        del self.adjacency

    def predict(self, features: FeatureSets) -> np.ndarray:
        return np.log(self._link_to_nodes(features) @ self.node_probabilities + _MIN_PROBABILITY)


def _count_nodes(data: CrossValidationData) -> int:
    return round(_MAX_NODE_COUNT * min(data.size_factor, 1))


def _find_node_rows(data: CrossValidationData) -> np.ndarray:
    return find_distinct_rows(data.features["ordinal"][: _count_nodes(data)])
