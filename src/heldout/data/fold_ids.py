"""Cache fold IDs, and sort the rows of a block by fold."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from heldout.data.block import Block
from heldout.numerics import Array
from heldout.numerics.grouping import argsort_if_unsorted


@dataclass(frozen=True, eq=False)
class FoldIdCache:
    """A caching wrapper of `assign`. It uses the smallest integer type, which sorts fastest."""

    assign: Callable[[Block], Array]
    fold_ids: Array  # by position; −1 until computed; empty if caching is disabled

    @staticmethod
    def from_assigner(
        assign: Callable[[Block], Array], fold_count: int, position_count: int
    ) -> "FoldIdCache":
        return FoldIdCache(assign, np.full(position_count, -1, np.min_scalar_type(-fold_count - 1)))

    def __call__(self, block: Block) -> Array:
        owner, fold_ids = block.cache.get(FoldIdCache, (None, None))  # several models share one pass
        if owner is not self:
            fold_ids = self._look_up(block)
            block.cache[FoldIdCache] = self, fold_ids
        return fold_ids

    def _look_up(self, block: Block) -> Array:
        if len(self.fold_ids) and (fold_ids := self.fold_ids.take(block.position)).min(initial=0) >= 0:
            return fold_ids
        fold_ids = self.assign(block).astype(self.fold_ids.dtype)
        if len(self.fold_ids):
            self.fold_ids[block.position] = fold_ids
        return fold_ids


def sort_by_fold(
    block: Block, assign: Callable[[Block], Array], mask: Array | None = None
) -> tuple[Block, Array | None]:
    """Return the rows selected by `mask`, sorted by fold, and their indices (None if nothing changed).

    Each fold's rows are then contiguous, so a model can slice them without a copy.
    """
    fold_ids = assign(block)
    index = None if mask is None else mask.nonzero()[0]
    if (order := argsort_if_unsorted(fold_ids if index is None else fold_ids.take(index))) is not None:
        index = order if index is None else index.take(order)
    if index is None:
        return block, None
    sorted_block = block.take_lazily(index)
    sorted_block.cache[FoldIdCache] = assign, fold_ids.take(index, mode="clip")
    return sorted_block, index
