"""Totals sorted by a score: additive across blocks, and independent of row order."""

from dataclasses import dataclass

import numpy as np

from heldout.numerics import Array

MAX_CELL_COUNT = 16_384
_TIE_BIT_COUNT = 12  # scores that differ only in their last bits are tied


@dataclass(frozen=True, eq=False)
class SortedTotals:
    """Totals in one cell per distinct score. Above MAX_CELL_COUNT cells, low-order score bits are dropped."""

    keys: Array  # ascending
    totals: Array  # (amounts, cells). The first amount is the weight, and the second the weighted response
    dropped_bits: int  # low-order bits removed from `keys`

    @staticmethod
    def from_scores(scores: Array, amounts: Array) -> "SortedTotals":
        """Sum `amounts`, of shape (amounts, rows), by `scores`."""
        magnitudes = (
            np.abs(scores).astype(float).view(np.uint64) + 2 ** (_TIE_BIT_COUNT - 1) >> _TIE_BIT_COUNT
        )
        zero_key = np.uint64(2 ** (63 - _TIE_BIT_COUNT))
        keys = np.where(scores < 0, zero_key - magnitudes, zero_key + magnitudes)
        return _merge_cells(keys, keys.argsort(), amounts, 0)

    def __add__(self, other: "SortedTotals") -> "SortedTotals":
        dropped_bits = max(self.dropped_bits, other.dropped_bits)
        keys = np.concatenate(
            [operand.keys >> dropped_bits - operand.dropped_bits for operand in (self, other)]
        )
        return _merge_cells(
            keys, keys.argsort(kind="stable"), np.hstack([self.totals, other.totals]), dropped_bits
        )

    def compute_cumulative(self) -> Array:
        """Compute the cumulative totals, starting at zero."""
        return np.pad(self.totals.cumsum(axis=1), ((0, 0), (1, 0)))

    def bin_by_weight(self, bin_count: int) -> Array:
        """Return the totals in bins of equal weight. A cell that straddles an edge is split proportionally."""
        cumulative = self.compute_cumulative()
        edges = np.linspace(0, cumulative[0, -1], bin_count + 1)
        return np.diff([np.interp(edges, cumulative[0], amount) for amount in cumulative])

    def bin_by_width(self, bin_count: int, scores: Array) -> Array:
        """Return the totals in the non-empty bins of equal width, given each cell's score."""
        bin_indices = np.linspace(scores.min(), scores.max(), bin_count + 1)[1:-1].searchsorted(scores)
        totals = np.array([np.bincount(bin_indices, amount) for amount in self.totals])
        return totals[:, totals[0] > 0]

    def compute_lorenz(self) -> Array:
        """Compute the cumulative fractions of weight and response by ascending score, of shape (2, points)."""
        cumulative = self.compute_cumulative()[:2]
        return cumulative / cumulative[:, -1:]

    def compute_gini(self) -> float:
        """Compute twice the area between the Lorenz curve and the diagonal. Tied rows form one linear segment."""
        weight, response = self.compute_lorenz()
        return float(1 - 2 * np.trapezoid(response, weight))

    def compute_roc(self) -> Array:
        """Compute the false and true positive rates by descending threshold, of shape (2, points)."""
        weight, positive = self.compute_cumulative()[:2]
        below = np.array([weight - positive, positive])
        return 1 - (below / below[:, -1:])[:, ::-1]

    def compute_precision_recall(self) -> Array:
        """Compute the recall and the precision by descending threshold, of shape (2, points)."""
        weight, positive = self.totals[:2, ::-1].cumsum(axis=1)
        return np.array([positive / positive[-1], positive / weight])


def _merge_cells(keys: Array, order: Array, amounts: Array, dropped_bits: int) -> SortedTotals:
    """Sum `amounts` by key, dropping low-order bits until at most MAX_CELL_COUNT cells remain."""
    keys = keys[order]
    changes = keys[1:] ^ keys[:-1]
    shift = int(np.sort(changes)[-MAX_CELL_COUNT]).bit_length() if len(changes) >= MAX_CELL_COUNT else 0
    starts = np.flatnonzero(np.concatenate([[1], changes >> shift]))
    totals = np.add.reduceat(amounts.take(order, axis=1), starts, axis=1)
    return SortedTotals(keys[starts] >> shift, totals, dropped_bits + shift)
