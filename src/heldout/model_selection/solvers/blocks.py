"""Training sets as unions of shared blocks of rows, so that one pass over the data serves many splits."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np

from heldout.numerics import Array
from heldout.numerics.grouping import iter_groups
from heldout.parallel import map_tasks

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_SPLIT_COUNT = 32  # in one batch; each split at most doubles the labels, which must fit in a uint8
_MIN_THREADED_CELL_COUNT = 500_000
_MAX_TASK_COUNT = 16


class Blocks(NamedTuple):
    """A batch of splits, each of which trains on all of a block's rows or on none."""

    split_indices: list[int]
    row_indices: list[Array]  # for each block
    membership: Array  # boolean, (splits, blocks)

    def subdivide(self, max_row_count: int, strata: Array | None = None) -> "Blocks":
        """Return the same batch in blocks of at most `max_row_count` rows, each within one of `strata`."""
        parents, row_indices = [], []
        for parent, rows in enumerate(self.row_indices):
            for stratum in (
                [rows] if strata is None else [rows[index] for _, index in iter_groups(strata[rows])]
            ):
                parts = np.array_split(stratum, -(-len(stratum) // max_row_count))
                row_indices += parts
                parents += [parent] * len(parts)
        return Blocks(self.split_indices, row_indices, self.membership[:, parents])


def batch_splits(train_indices: Sequence[Array], row_count: int) -> Iterator[Blocks]:
    """Group consecutive splits for as long as they need few blocks: k folds need k, and are one batch.

    A split that has no training rows, or repeats one, is left out.
    """
    split_indices: list[int] = []
    labels, membership = np.zeros(row_count, np.uint8), np.ones((0, 1), bool)
    for split_index, train in enumerate(train_indices):
        is_training = np.zeros(row_count, np.uint8)
        is_training[train] = 1
        if not 0 < len(train) == np.count_nonzero(is_training):
            continue
        codes = 2 * labels + is_training
        present = np.flatnonzero(np.bincount(codes))
        if len(present) > len(split_indices) + 3 or len(split_indices) == _MAX_SPLIT_COUNT:
            yield _build_blocks(split_indices, labels, membership)
            split_indices, membership, codes = [], np.ones((0, 1), bool), is_training
            present = np.flatnonzero(np.bincount(codes))
        split_indices.append(split_index)
        membership = np.vstack([membership[:, present // 2], present % 2 == 1])
        labels = present.searchsorted(np.arange(present[-1] + 1)).astype(np.uint8).take(codes)
    if split_indices:
        yield _build_blocks(split_indices, labels, membership)


def _build_blocks(split_indices: list[int], labels: Array, membership: Array) -> Blocks:
    used_labels = np.flatnonzero(membership.any(axis=0))
    row_indices = [np.flatnonzero(labels == label) for label in used_labels.tolist()]
    return Blocks(split_indices, row_indices, membership[:, used_labels])


def map_blocks(function: Callable[[Item], Result], items: Sequence[Item], cell_count: int) -> list[Result]:
    """Return `function` of each item, on threads if together they process `cell_count` numbers and that is many."""
    if cell_count < _MIN_THREADED_CELL_COUNT:
        return [function(item) for item in items]
    step = -(-len(items) // _MAX_TASK_COUNT)
    chunks = [items[start : start + step] for start in range(0, len(items), step)]
    return list(chain.from_iterable(map_tasks(lambda chunk: [function(item) for item in chunk], chunks)))
