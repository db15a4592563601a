"""Search for nearest-neighbor candidates, with a radius within which no point is missed."""

from dataclasses import dataclass

import numpy as np

from heldout.caching import cached_property
from heldout.numerics import Array
from heldout.numerics.neighbors.kdtree import KDTreeIndex

_BUCKET_SIZE = 16
_CACHE_BYTES = 1_600_000


@dataclass(frozen=True, eq=False)
class NeighborSearch:
    """Nearest-neighbor search by k-d tree or brute force, whichever is estimated to be faster."""

    points: Array  # centered, to limit rounding error in dot products

    def __call__(
        self, queries: Array, neighbor_count: int, *, allow_float32: bool = False
    ) -> tuple[Array, Array]:
        """Return `neighbor_count` unordered points per query, and a lower bound on the others' squared
        distance.

        If `allow_float32` is true, the search may use single precision, which is faster but loosens the bound.
        """
        (point_count, column_count), squared_norms = (
            self.points.shape,
            np.einsum("ij,ij->i", queries, queries),
        )
        use_float32 = allow_float32 and max(squared_norms.max(initial=0), self._max_squared_norm) < 1e30
        if neighbor_count >= point_count:
            return np.broadcast_to(np.arange(point_count), (len(queries), point_count)), np.full(
                len(queries), np.inf
            )
        if self._is_tree_faster(neighbor_count):
            indices, radii = self._tree(queries, neighbor_count)
        else:
            indices, radii = _search_brute_force(
                self._distance_matrix_float32 if use_float32 else self._distance_matrix,
                queries,
                neighbor_count,
            )
            radii += squared_norms
        precision = np.finfo(np.float32 if use_float32 else float)
        rounding_error = float(precision.eps) * (squared_norms + np.abs(radii)) + float(precision.tiny)
        return indices, radii - 9 * (column_count + 4) * rounding_error

    def get_query_order(self, neighbor_count: int) -> Array:
        """Return the order in which `points` are fastest to query."""
        return self._tree.order if self._is_tree_faster(neighbor_count) else np.arange(len(self.points))

    def _is_tree_faster(self, neighbor_count: int) -> bool:
        """Compare estimated nanoseconds per query. Timing would be more accurate, but not deterministic."""
        point_count, column_count = self.points.shape
        if neighbor_count >= point_count or point_count < (
            1000 if column_count <= 4 else 8000
        ):  # too few points to amortize the import
            return False
        return 200 * neighbor_count + self._tree.estimate_visit_count(
            neighbor_count
        ) * column_count < 6000 + point_count * (0.7 + 0.07 * column_count)

    @cached_property
    def _max_squared_norm(self) -> float:
        return float(np.einsum("ij,ij->i", self.points, self.points).max())

    @cached_property
    def _tree(self) -> KDTreeIndex:
        return KDTreeIndex.from_points(self.points)

    @cached_property
    def _distance_matrix(self) -> Array:
        """The matrix M with [q, 1]·M = |x − q|² − |q|². The last bucket is padded with distant points."""
        point_count, column_count = self.points.shape
        distance_matrix = np.zeros((column_count + 1, -(-point_count // _BUCKET_SIZE) * _BUCKET_SIZE))
        distance_matrix[:-1, :point_count], distance_matrix[-1, point_count:] = (
            -2 * self.points.T,
            np.finfo(float).max,
        )
        distance_matrix[-1, :point_count] = np.einsum("ij,ij->i", self.points, self.points)
        return distance_matrix

    @cached_property
    def _distance_matrix_float32(self) -> Array:
        return self._distance_matrix.clip(max=1e37).astype(np.float32)


def _search_brute_force(distance_matrix: Array, queries: Array, neighbor_count: int) -> tuple[Array, Array]:
    """Return the nearest points and the next distance per query, by brute force.

    The k nearest points lie in the k buckets with the smallest minima, which are cheap to compute.
    """
    padded = np.column_stack([queries, np.ones(len(queries))]).astype(distance_matrix.dtype)
    bucket_count = distance_matrix.shape[1] // _BUCKET_SIZE
    cached_row_count = _CACHE_BYTES // distance_matrix[0].nbytes
    # Every matmul copies the distance matrix, so amortize it over enough queries.
    step = max(cached_row_count, min(32, 8 * cached_row_count), len(distance_matrix))
    indices, radii = np.empty((len(queries), neighbor_count), np.intp), np.empty(len(queries))
    buffer = np.empty((step, distance_matrix.shape[1]), distance_matrix.dtype)
    all_row_indices = np.arange(step)[:, None]
    member_offsets = bucket_count * np.arange(_BUCKET_SIZE)[:, None]
    for chunk in (slice(start, start + step) for start in range(0, len(queries), step)):
        row_indices = all_row_indices[: len(padded[chunk])]
        distances = np.matmul(padded[chunk], distance_matrix, out=buffer[: len(row_indices)])
        if bucket_count > 2 * neighbor_count:
            best_buckets, outer_bound = _select_smallest(
                distances.reshape(len(row_indices), _BUCKET_SIZE, bucket_count).min(axis=1), neighbor_count
            )
            # Convert flat indices of the minima to flat indices of the distances.
            bucket_starts = best_buckets + (distance_matrix.shape[1] - bucket_count) * row_indices
            flat_indices = (bucket_starts[:, None] + member_offsets).reshape(len(row_indices), -1)
            selected, inner_bound = _select_smallest(distances.take(flat_indices), neighbor_count)
            nearest, radii[chunk] = flat_indices.take(selected), np.minimum(inner_bound, outer_bound)
        else:
            nearest, radii[chunk] = _select_smallest(distances, neighbor_count)
        indices[chunk] = nearest - distance_matrix.shape[1] * row_indices
    return indices, radii


def _select_smallest(values: Array, k: int) -> tuple[Array, Array]:
    """Return the flat indices of the `k` smallest entries per row of `values`, and the next smallest entry."""
    next_smallest = np.partition(values, k, axis=1)[:, k]
    flat_indices = np.flatnonzero(values < next_smallest[:, None])  # much faster than argpartition
    if len(flat_indices) < k * len(values):
        flat_indices = (
            values.argpartition(k, axis=1)[:, :k] + values.shape[1] * np.arange(len(values))[:, None]
        )
    return flat_indices.reshape(-1, k), next_smallest
