"""SciPy's k-d tree with a cache-friendly layout and an estimate of the query cost."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from heldout.numerics import Array

_LEAF_SIZE = 64
_PROBE_COUNT = 16


@dataclass(frozen=True, eq=False)
class KDTreeIndex:
    """A k-d tree whose points are stored contiguously by leaf."""

    order: Array  # point indices, sorted by leaf
    tree: Any
    _visit_count_cache: dict[int, float] = field(default_factory=dict)

    @staticmethod
    def from_points(points: Array) -> "KDTreeIndex":
        """Build the tree twice: queries are two to three times as fast when leaves are contiguous."""
        from scipy.spatial import KDTree

        order = KDTree(points, _LEAF_SIZE, balanced_tree=False).indices
        return KDTreeIndex(order, KDTree(points.take(order, axis=0), _LEAF_SIZE, balanced_tree=False))

    def __call__(self, queries: Array, neighbor_count: int) -> tuple[Array, Array]:
        """Return the `neighbor_count` nearest points per query, and the squared distance to the next point."""
        distances, indices = self.tree.query(queries, neighbor_count + 1)
        # SciPy returns an out-of-range index where distances overflow.
        return self.order.take(indices[:, :-1], mode="clip"), distances[:, -1] ** 2

    def estimate_visit_count(self, neighbor_count: int) -> float:
        """Estimate the points visited per query, which depends more on their distribution than on dimension."""
        if neighbor_count not in self._visit_count_cache:
            points, step = self.tree.data, _LEAF_SIZE // 2
            probes, starts = points[:: len(points) // _PROBE_COUNT], np.arange(0, len(points), step)
            low, high = np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)
            box_distances = np.array(
                [np.square(probe.clip(low, high) - probe).sum(axis=1) for probe in probes]
            )
            self._visit_count_cache[neighbor_count] = (
                step
                * np.count_nonzero(box_distances <= self(probes, neighbor_count)[1][:, None])
                / len(probes)
            )
        return self._visit_count_cache[neighbor_count]
