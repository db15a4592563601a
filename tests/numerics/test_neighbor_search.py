import numpy as np
import pytest
from scipy.spatial.distance import cdist

from heldout.numerics.neighbors.search import NeighborSearch


@pytest.mark.parametrize(("point_count", "column_count"), [(5, 2), (100, 3), (1501, 9), (3000, 2)], ids=str)
@pytest.mark.parametrize("neighbor_count", [1, 7])
def test_search_finds_all_points_within_radius(point_count, column_count, neighbor_count):
    rng = np.random.default_rng(0)
    x, queries = rng.normal(size=(point_count, column_count)), rng.normal(size=(45, column_count))
    indices, radii = NeighborSearch(x)(queries, neighbor_count)
    distances = cdist(queries, x, "sqeuclidean")
    np.testing.assert_array_equal(np.sort(indices), np.sort(distances.argsort()[:, :neighbor_count]))
    np.put_along_axis(distances, indices, np.inf, axis=1)
    assert (radii <= distances.min(axis=1)).all()
    np.testing.assert_allclose(radii, distances.min(axis=1), atol=1e-10)


@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1, 1e14, 1e30])
@pytest.mark.parametrize("separation", [0, 1e4])
def test_float32_search_finds_all_points_within_radius(scale, separation):
    rng = np.random.default_rng(1)
    x = (rng.normal(size=(901, 9)) + separation * rng.choice([-1, 1], (901, 1))) * scale
    indices, radii = NeighborSearch(x)(x[:200], 7, allow_float32=True)
    distances = cdist(x[:200], x, "sqeuclidean")
    np.put_along_axis(distances, indices, np.inf, axis=1)
    assert (radii <= distances.min(axis=1)).all()
    assert separation or scale < 1 or (radii > 0.99 * distances.min(axis=1)).all()


@pytest.mark.parametrize("point_count", [200, 2000], ids=["whole lines", "bunches"])
def test_search_keeps_nearer_points_with_ties_at_radius(point_count):
    x = np.random.default_rng(2).integers(-2, 3, (point_count, 6)).astype(float)
    indices, radii = NeighborSearch(x)(x[:150], 9)
    distances = cdist(x[:150], x, "sqeuclidean")
    sorted_distances = np.sort(distances)
    assert (sorted_distances[:, 8] == sorted_distances[:, 9]).any()
    assert all(len(set(row)) == 9 for row in indices.tolist())
    np.testing.assert_array_equal(
        np.sort(np.take_along_axis(distances, indices, axis=1)), sorted_distances[:, :9]
    )
    np.testing.assert_allclose(radii, sorted_distances[:, 9], atol=1e-10)


@pytest.mark.parametrize(("dimensions", "uses_tree"), [(2, True), (14, False)])
def test_search_selects_kdtree_by_intrinsic_dimension(dimensions, uses_tree):
    rng = np.random.default_rng(3)
    x = rng.normal(size=(9000, dimensions)) @ np.linalg.qr(rng.normal(size=(14, 14)))[0][:dimensions]
    search = NeighborSearch(x)
    assert search._is_tree_faster(7) == uses_tree
    np.testing.assert_array_equal(np.sort(search.get_query_order(7)), np.arange(9000))
    nearest = cdist(x[:50], x).argsort()[:, :7]
    np.testing.assert_array_equal(np.sort(search(x[:50], 7)[0]), np.sort(nearest))
