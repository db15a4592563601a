"""Exact quantiles in bounded memory: build a histogram, then refine the bins near the requested ranks."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from heldout.data.block import Block
from heldout.data.sources import BlockSource, ValueCounts
from heldout.numerics import Array

MAX_EXACT_VALUE_COUNT = 300_000  # values that one pass may count individually
_INITIAL_SHIFT = 46  # the initial bins use the sign, the exponent and six mantissa bits
_REFINEMENT_BITS = 10  # a further pass splits a bin into 1,024


class Histogram(NamedTuple):
    """Row counts sorted by bin and then label, with the minimum and maximum value of every bin."""

    bins: Array
    labels: Array
    counts: Array
    lows: Array
    highs: Array

    def take(self, index: Array) -> "Histogram":
        return Histogram(*(array[index] for array in self))

    def merge(self, other: "Histogram") -> "Histogram":
        return Histogram(*map(np.concatenate, zip(self, other, strict=True))).sum_duplicates()

    def sum_duplicates(self) -> "Histogram":
        """Return the histogram with one entry per distinct pair of bin and label."""
        if not len(self.bins):
            return self
        bins, bin_indices = np.unique(self.bins, return_inverse=True)
        lows = np.full(len(bins), np.inf)
        highs = np.full(len(bins), -np.inf)
        label_count = self.labels.max() + 1
        np.minimum.at(lows, bin_indices, self.lows)
        np.maximum.at(highs, bin_indices, self.highs)
        keys, key_indices = np.unique(bin_indices * label_count + self.labels, return_inverse=True)
        index, labels = np.divmod(keys, label_count)
        return Histogram(
            bins[index],
            labels,
            np.bincount(key_indices, self.counts).astype(np.intp),
            lows[index],
            highs[index],
        )


class ValueRanges(NamedTuple):
    """The value ranges that a pass counts, and the number of low bits that their bins ignore."""

    lows: Array
    highs: Array
    shifts: Array


def compute_tally(
    source: BlockSource,
    key: str,
    assign: Callable[[Block], Array] | None,
    select_entries: Callable[[ValueCounts], Array] | None,
) -> ValueCounts:
    """Count the values of the column `key` by the labels from `assign`.

    The counts are exact near the entries that `select_entries` returns, or everywhere if it is None.
    """

    def build_histogram(ranges: ValueRanges) -> Histogram:
        return source.reduce(partial(_count_block, key, assign, ranges), Histogram.merge, 1)

    shift = np.array([_INITIAL_SHIFT if select_entries else 0], np.uint64)
    histogram = build_histogram(ValueRanges(np.array([-np.inf]), np.array([np.inf]), shift))
    while True:
        value_counts = ValueCounts(histogram.lows, histogram.labels, histogram.counts)
        # With many ties, a time split moves its cut points by up to five values.
        needs_refinement = select_entries and _flag_nearby_entries(
            histogram, select_entries(value_counts), 1 if assign else 5
        ) & (histogram.lows < histogram.highs)
        if needs_refinement is None or not needs_refinement.any():
            return value_counts
        lows = np.unique(histogram.lows[needs_refinement])
        highs = np.unique(histogram.highs[needs_refinement])
        bits = np.frexp((_to_sortable_bits(highs) - _to_sortable_bits(lows)).astype(float))[1]
        shifts = np.maximum(bits - _REFINEMENT_BITS, 0) * (
            histogram.counts[needs_refinement].sum() > MAX_EXACT_VALUE_COUNT
        )
        histogram = histogram.take(~needs_refinement)._replace(
            bins=_to_sortable_bits(histogram.lows[~needs_refinement])
        )
        histogram = histogram.merge(build_histogram(ValueRanges(lows, highs, shifts.astype(np.uint64))))


def _flag_nearby_entries(histogram: Histogram, entry_indices: Array, radius: int) -> Array:
    """Return a mask of the histogram entries within `radius` bins of `entry_indices`."""
    bin_indices = np.unique(histogram.bins, return_inverse=True)[1]
    selected_bins = bin_indices.take(np.ravel(entry_indices), mode="clip")
    return np.isin(bin_indices, selected_bins[:, None] + np.arange(-radius, radius + 1))


def _count_block(
    key: str, assign: Callable[[Block], Array] | None, ranges: ValueRanges, block: Block
) -> Histogram:
    """Return the histogram of the values of `block[key]` that lie within `ranges`."""
    x = block[key] + 0.0  # converts to float and normalizes −0
    range_indices = ranges.lows.searchsorted(x, "right") - 1
    row_indices = np.flatnonzero((range_indices >= 0) & (x <= ranges.highs[range_indices]))
    x, range_indices = x[row_indices], range_indices[row_indices]
    range_starts, shifts = _to_sortable_bits(ranges.lows)[range_indices], ranges.shifts[range_indices]
    labels = assign(block)[row_indices].astype(np.intp) if assign else np.zeros(len(x), np.intp)
    bins = range_starts + ((_to_sortable_bits(x) - range_starts) >> shifts << shifts)
    return Histogram(bins, labels, np.ones(len(x), np.intp), x, x).sum_duplicates()


def _to_sortable_bits(x: Array) -> Array:
    """Map the floats `x` to unsigned integers with the same sort order."""
    bits = x.view(np.uint64)
    return np.where(x < 0, ~bits, bits | np.uint64(2**63))
