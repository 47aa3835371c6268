import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.neighbors import kneighbors_graph

from pt_core_plugin.ensemble.inverted_index import InvertedIndex
from pt_core_plugin.ensemble.neighbors import find_nearest_neighbors


@pytest.mark.parametrize(("point_count", "neighbor_count"), [(3, 5), (200, 4), (1001, 1), (4099, 8)])
def test_nearest_neighbors_match_a_full_sort(point_count, neighbor_count):
    random = np.random.default_rng(point_count)
    queries, points = (random.standard_normal((row_count, 6), np.float32) for row_count in (600, point_count))
    points[-1] = queries[0]
    distances, indices = find_nearest_neighbors(queries, points, neighbor_count)
    all_distances = cdist(queries, points)
    np.testing.assert_allclose(distances, np.sort(all_distances)[:, :neighbor_count], rtol=1e-5)
    np.testing.assert_allclose(distances, np.take_along_axis(all_distances, indices, 1), rtol=1e-5)


@pytest.mark.parametrize("point_count", [9, 400, 4000])
def test_inverted_index_finds_nearly_all_neighbors(point_count):
    queries, points = np.split(np.random.default_rng(0).standard_normal((500 + point_count, 5), np.float32), [500])
    graph = kneighbors_graph(points, 7)
    index = InvertedIndex.from_graph(points, graph + graph.T)
    distances, indices = index.find_neighbors(queries, points, 4)
    all_distances = cdist(queries, points)
    np.testing.assert_allclose(distances, np.take_along_axis(all_distances, indices, 1), rtol=1e-5)
    recall = (indices[:, :, None] == all_distances.argsort()[:, None, :4]).any(2).mean()
    assert recall > 0.99
    assert point_count < 1000 or max(map(len, index.candidates)) < 0.6 * point_count
