"""Sums over the k nearest rows, for all k at once. Rows tied with the k-th share the remaining weight."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from heldout.caching import cached_property
from heldout.numerics import Array
from heldout.numerics.neighbors.search import NeighborSearch
from heldout.parallel import map_tasks

TIE_RTOL = 1e-9  # squared distances within this relative tolerance are tied
_BLOCK_CELL_COUNT = 400_000
_MAX_PRECOMPUTED_CELL_COUNT = 10_000_000


class NeighborSums(NamedTuple):
    """Sums over the rows closer than the k-th and over those tied with it, with shape (sums, queries, k)."""

    closer: Array
    tied: Array
    tie_weight: Array  # weight of one tied row, with shape (queries, k)

    @property
    def total(self) -> Array:
        return self.closer + self.tie_weight * self.tied


class NeighborExclusion(NamedTuple):
    """The rows that a query must exclude, and the column scaling estimated from the remaining rows."""

    # Maps query indices and point indices to the sums over the excluded rows.
    sums: Callable[[Array, Array], Array]
    scale_factors: Array  # (queries, columns): multiplies the squared, scaled differences


@dataclass(frozen=True, eq=False)
class NeighborIndex:
    """A nearest-neighbor index that merges duplicate rows into one point, so that ties add no cost."""

    points: Array
    row_to_point: Array  # point index of every row
    center: Array
    scale: Array  # multiplier per column
    precomputed: tuple[Array, Array] | None = None  # candidates and squared radius per point

    @staticmethod
    def from_rows(x: Array, scale: Array) -> "NeighborIndex":
        """Build the index from the distinct rows of `x`, with columns multiplied by `scale`."""
        x = np.ascontiguousarray(x) + 0.0  # normalizes −0 to 0 for the byte comparison
        row_bytes = x.view(np.dtype((np.void, x.strides[0])))[:, 0]
        if len(np.unique(x[:, 0])) == len(x):
            return NeighborIndex(x, np.arange(len(x)), x.mean(axis=0), scale)
        _, first_indices, row_to_point = np.unique(row_bytes, return_index=True, return_inverse=True)
        return NeighborIndex(x[first_indices], row_to_point, x.mean(axis=0), scale)

    def sum_by_point(self, values: Array) -> Array:
        """Sum `values` of shape (values, rows) by point, giving (1 + values, points) with the row counts first."""
        return np.array(
            [np.bincount(self.row_to_point, row_values) for row_values in [None, *values]], dtype=float
        )

    @cached_property
    def _search(self) -> NeighborSearch:
        return NeighborSearch((self.points - self.center) * self.scale)

    def precompute_candidates(self, k: int) -> "NeighborIndex":
        """Return a copy that stores the neighbor candidates of every point, for repeated queries of its rows."""
        search, candidate_count = self._search, _add_spare_candidates(k)
        if len(self.points) * candidate_count > _MAX_PRECOMPUTED_CELL_COUNT:
            return self

        point_count = len(self.points)
        point_indices = np.empty((point_count, min(candidate_count, point_count)), np.int32)
        radii = np.empty(point_count)

        def search_chunk(chunk: Array) -> None:
            point_indices[chunk], radii[chunk] = search(
                search.points[chunk], candidate_count, allow_float32=True
            )

        list(
            map_tasks(
                search_chunk, np.array_split(search.get_query_order(candidate_count), 1 + point_count // 1000)
            )
        )
        return replace(self, precomputed=(point_indices, radii))

    def query(
        self,
        x: Array,
        sums: Array,
        ks: Array,
        aggregate: Callable[[NeighborSums, Array], Array],
        exclusion: NeighborExclusion | None = None,
        row_indices: Array | None = None,
    ) -> Array:
        """Return `aggregate(neighbor_sums, query_indices)` for the queries `x`, concatenated along the first
        axis.

        `row_indices` is a hint of which indexed rows equal the queries; it is verified before use.
        """
        point_count, precomputed = len(self.points), None
        if self.precomputed and row_indices is not None:
            query_points = self.row_to_point.take(row_indices, mode="clip")
            precomputed = (
                self.precomputed if np.array_equal(self.points.take(query_points, axis=0), x) else None
            )

        def query_block(query_indices: Array, candidate_count: int) -> tuple[Array, Array]:
            if precomputed:
                point_indices = precomputed[0][query_points[query_indices]].astype(np.intp)
                radii = precomputed[1][query_points[query_indices]]
            else:
                point_indices, radii = self._search(
                    (x[query_indices] - self.center) * self.scale,
                    candidate_count,
                    allow_float32=results is None,
                )
            differences = self.points.take(point_indices, axis=0)
            differences -= x[query_indices, None]
            weights = np.square(self.scale) * (
                1 if exclusion is None else exclusion.scale_factors[query_indices]
            )
            distances = np.matmul(np.square(differences, out=differences), weights[..., None])[..., 0]
            candidate_sums = sums.take(point_indices, axis=1)
            if exclusion is not None:
                candidate_sums -= exclusion.sums(query_indices, point_indices)
                distances[candidate_sums[0] == 0] = np.inf
                radii = radii * exclusion.scale_factors[query_indices].min(axis=1)
            neighbor_sums, kth_distances = _sum_nearest(distances, candidate_sums, ks)
            return aggregate(neighbor_sums, query_indices), (kth_distances * (1 + 100 * TIE_RTOL) < radii) | (
                candidate_count >= point_count
            )

        # A few spare candidates resolve almost all queries; the rest are retried with more.
        results, unresolved = None, np.arange(len(x))
        candidate_count = int(ks.max()) + 1 if exclusion is None else _add_spare_candidates(int(ks.max()))
        candidate_count = precomputed[0].shape[1] if precomputed else candidate_count
        while results is None or len(unresolved):
            cell_count = len(unresolved) * min(candidate_count, point_count) * (x.shape[1] + 3 * len(sums))
            blocks = np.array_split(
                unresolved, min(len(unresolved), 1 + cell_count // _BLOCK_CELL_COUNT) or 1
            )
            block_results = list(map_tasks(lambda block: query_block(block, candidate_count), blocks))  # noqa: B023
            values, is_resolved = (np.concatenate(arrays) for arrays in zip(*block_results, strict=True))
            results = values if results is None else results
            results[unresolved], unresolved, candidate_count = (
                values,
                unresolved[~is_resolved],
                3 * candidate_count,
            )
            precomputed = None
        return results


def _add_spare_candidates(k: int) -> int:
    """Return a candidate count that almost always contains the `k` nearest after excluding a fold."""
    return k + 4 + k // 8


def _sum_nearest(distances: Array, sums: Array, ks: Array) -> tuple[NeighborSums, Array]:
    """Return the neighbor sums for all `ks`, and the distance at the largest k (infinite if too few rows)."""
    query_count, candidate_count = distances.shape
    query_indices, ranks = np.arange(query_count)[:, None], np.arange(candidate_count)
    order = distances.argsort(axis=1) + candidate_count * query_indices
    distances, cumulative = distances.take(order), np.zeros((len(sums), query_count, candidate_count + 1))
    np.cumsum(sums.reshape(len(sums), -1).take(order, axis=1), axis=2, out=cumulative[:, :, 1:])

    # Offset the cumulative counts per query, so that one binary search finds every k-th row.
    offsets = (cumulative[0, :, -1].max(initial=0) + ks.max()) * query_indices
    kth_indices = (cumulative[0, :, 1:] + offsets).ravel().searchsorted(
        ks + offsets
    ) - candidate_count * query_indices
    has_too_few = cumulative[0, :, -1] < ks.max()
    kth_indices = kth_indices.clip(max=candidate_count - 1) + candidate_count * query_indices
    kth_distances = np.where(has_too_few, np.inf, distances.take(kth_indices[:, ks.argmax()]))

    is_run_start = np.ones((query_count, candidate_count + 1), bool)  # a run is a set of tied distances
    is_run_start[:, 1:-1] = distances[:, 1:] > distances[:, :-1] * (1 + TIE_RTOL)
    first, last = kth_indices + query_indices, kth_indices + query_indices + 1
    if not is_run_start.all():
        begin = np.maximum.accumulate(np.where(is_run_start[:, :-1], ranks, 0), axis=1)
        end = np.minimum.accumulate(
            np.where(is_run_start[:, 1:], ranks + 1, candidate_count)[:, ::-1], axis=1
        )[:, ::-1]
        first, last = (
            bounds.take(kth_indices) + (candidate_count + 1) * query_indices for bounds in (begin, end)
        )
    cumulative = cumulative.reshape(len(sums), -1)
    closer = cumulative.take(first, axis=1)
    tied = cumulative.take(last, axis=1) - closer
    return NeighborSums(closer, tied, (ks - closer[0]) / tied[0]), kth_distances
