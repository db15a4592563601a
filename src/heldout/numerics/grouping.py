"""Group rows by an integer ID."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from heldout.numerics import Array


def _is_sorted(group_ids: Array) -> bool:
    return not np.count_nonzero(group_ids[1:] < group_ids[:-1])


def argsort_if_unsorted(group_ids: Array) -> Array | None:
    """Return the stable sort order of `group_ids`, or None if they are already sorted."""
    return None if _is_sorted(group_ids) else group_ids.argsort(kind="stable")


def invert_permutation(order: Array) -> Array:
    """Return the inverse of the permutation `order`."""
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return inverse


class GroupRuns(NamedTuple):
    """The distinct `group_ids`, and the `bounds` of their contiguous runs after the rows are sorted by `order`."""

    order: Array | None
    group_ids: list[int]
    bounds: list[int]

    @staticmethod
    def from_ids(group_ids: Array) -> "GroupRuns":
        order = argsort_if_unsorted(group_ids)
        sorted_ids = group_ids if order is None else group_ids.take(order)
        starts = (
            [0, *((sorted_ids[1:] != sorted_ids[:-1]).nonzero()[0] + 1).tolist()] if len(group_ids) else []
        )
        return GroupRuns(order, sorted_ids[starts].astype(int).tolist(), [*starts, len(group_ids)])

    def iter_slices(self) -> Iterator[tuple[int, slice]]:
        return zip(self.group_ids, (slice(*ends) for ends in pairwise(self.bounds)), strict=True)

    def sort_values(self, values: Array) -> Array:
        """Return `values` sorted by group along the last axis."""
        return values if self.order is None else values.take(self.order, axis=-1, mode="clip")

    def unsort_values(self, values: Array) -> Array:
        """Return sorted `values` in the original row order along the last axis."""
        return (
            values
            if self.order is None
            else values.take(invert_permutation(self.order), axis=-1, mode="clip")
        )


def iter_groups(group_ids: Array) -> Iterator[tuple[int, Array]]:
    """Yield every distinct group ID with the ascending indices of its rows."""
    runs = GroupRuns.from_ids(group_ids)
    order = runs.sort_values(np.arange(len(group_ids)))
    return ((group_id, order[segment]) for group_id, segment in runs.iter_slices())


def sum_by_group(values: Array, w: Array | None, group_ids: Array, group_count: int) -> Array:
    """Sum every row of `values`, and then the weights `w`, by group: shape (len(values) + 1, group_count)."""
    if not len(group_ids) or not _is_sorted(group_ids):
        group_ids = group_ids.astype(np.intp, copy=False)
        return np.array(
            [np.bincount(group_ids, row_values, group_count) for row_values in [*values, w]], dtype=float
        )
    (_, present_ids, bounds), sums = GroupRuns.from_ids(group_ids), np.zeros((len(values) + 1, group_count))
    sums[:-1, present_ids] = np.add.reduceat(values, bounds[:-1], axis=1, dtype=float)
    sums[-1, present_ids] = np.diff(bounds) if w is None else np.add.reduceat(w, bounds[:-1])
    return sums


def factorize_integers(numbers: Array) -> tuple[Array, Array]:
    """Return the sorted distinct integers and the index of every element in them. Only sparse input is sorted."""
    low, high = (int(numbers.min()), int(numbers.max())) if len(numbers) else (0, 0)
    if high - low >= 8 * len(numbers) or high >= 2**63:
        return np.unique(numbers, return_inverse=True)
    offsets, is_present = numbers.astype(np.intp, copy=False), np.zeros(high - low + 1, bool)
    is_present[offsets := offsets - low if low else offsets] = True
    codes = offsets if is_present.all() else (is_present.cumsum(dtype=np.int32) - 1).take(offsets)
    return np.flatnonzero(is_present) + low, codes
