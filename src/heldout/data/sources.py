"""Sources of row blocks. Models use only this interface, so one kernel works with every source."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import reduce
from typing import NamedTuple, TypeVar

import numpy as np

from heldout.data.block import Block
from heldout.data.fold_ids import sort_by_fold
from heldout.numerics import Array
from heldout.numerics.blocks import split_into_blocks
from heldout.parallel import map_tasks

Item = TypeVar("Item")
Summary = TypeVar("Summary")

SAMPLE_ROWS = 512
_MAX_CACHE_BYTES = 150e6


class ValueCounts(NamedTuple):
    """A column's sorted values, each with a fold ID and a row count."""

    values: Array
    fold_ids: Array
    counts: Array


class BlockSource(ABC):
    """The interface for iterating over blocks of rows."""

    @property
    @abstractmethod
    def row_count(self) -> int: ...

    @property
    @abstractmethod
    def position_count(self) -> int:
        """The upper bound on row positions, or 0 if kernels run remotely and cannot cache by position."""

    @abstractmethod
    def map(self, kernel: Callable[[Block], Summary], column_count: int) -> Iterator[Summary]:
        """Yield the result of `kernel` for each non-empty block in order. `column_count` sets the block size."""

    def reduce(
        self,
        kernel: Callable[[Block], Summary],
        merge: Callable[[Summary, Summary], Summary],
        column_count: int,
    ) -> Summary:
        with np.errstate(all="ignore"):
            return reduce(merge, self.map(kernel, column_count))

    @abstractmethod
    def transform_blocks(self, function: Callable[[Block], Block]) -> "BlockSource":
        """Return a source that applies `function` to each block. It may drop rows."""

    @abstractmethod
    def gather(self) -> Block:
        """Return all rows as one block. Raise InputError in advance if they would not fit in memory."""

    @abstractmethod
    def sample(self) -> Block:
        """Return a few hundred rows, for choices that affect only rounding error."""

    @abstractmethod
    def count_values(
        self,
        key: str,
        assign: Callable[[Block], Array] | None,
        select_entries: Callable[[ValueCounts], Array] | None,
    ) -> ValueCounts:
        """Count the values of the column `key` by the fold IDs from `assign`.

        Values may be merged into bins, except at and beside the entries that `select_entries` returns.
        """

    def map_sharing_passes(
        self, function: Callable[[Item], Summary], items: Sequence[Item], column_count: int
    ) -> list[Summary]:
        """Return `function(item)` for each of `items`, whose designs have at most `column_count` columns.

        A source may interleave the calls at each `reduce` to share its passes, so they must be independent.
        """
        return list(map(function, items))

    def precompute(self, function: Callable[[Block], Array], column_count: int) -> Callable[[Block], Array]:
        """Return an equivalent of `function`, which gives one number per row. A source may cache its values."""
        return function

    def select_predictors(self, keys: Collection[str]) -> "BlockSource":
        """Return a source of the same rows, which may omit the predictors not in `keys`."""
        return self

    def cache_blocks(self, column_count: int, assign: Callable[[Block], Array] | None) -> "BlockSource":
        """Return a source that may retain its blocks, sorted by `assign`, with `column_count` cached numbers
        per row.
        """
        return self


class InMemorySource(BlockSource):
    """A source whose rows are all in memory."""

    def __init__(self, block: Block, blocks: list[Block] | None = None) -> None:
        self.block, self.cached_blocks = block, blocks

    @property
    def row_count(self) -> int:
        return len(self.block)

    @property
    def position_count(self) -> int:
        return int(self.block.position[-1]) + 1

    def map(self, kernel: Callable[[Block], Summary], column_count: int) -> Iterator[Summary]:
        if self.cached_blocks is not None:
            return map_tasks(kernel, self.cached_blocks)
        slices = split_into_blocks(self.row_count, column_count)
        if len(slices) == 1 and self.row_count * column_count < 100_000:
            return map_tasks(kernel, [self.block])  # small enough to retain its cache
        return map_tasks(lambda row_slice: kernel(self.block.take(row_slice)), slices)

    def transform_blocks(self, function: Callable[[Block], Block]) -> BlockSource:
        return InMemorySource(function(self.block))

    def gather(self) -> Block:
        return self.block

    def sample(self) -> Block:
        return (
            self.block
            if self.row_count <= 8 * SAMPLE_ROWS
            else self.block.take(slice(0, None, self.row_count // SAMPLE_ROWS))
        )

    def count_values(
        self,
        key: str,
        assign: Callable[[Block], Array] | None,
        select_entries: Callable[[ValueCounts], Array] | None,
    ) -> ValueCounts:
        x, ones = self.block[key], np.ones(self.row_count, np.int8)
        if assign is None:
            return ValueCounts(np.sort(x), 0 * ones, ones)
        order = x.argsort()
        return ValueCounts(x[order], assign(self.block)[order], ones)

    def precompute(self, function: Callable[[Block], Array], column_count: int) -> Callable[[Block], Array]:
        values = np.zeros(self.position_count)

        def record(block: Block) -> None:
            values[block.position] = function(block)

        list(self.map(record, column_count))
        return lambda block: values.take(block.position)

    def cache_blocks(self, column_count: int, assign: Callable[[Block], Array] | None) -> BlockSource:
        if self.cached_blocks is not None or 8 * column_count * self.row_count > _MAX_CACHE_BYTES:
            return self
        blocks = [
            self.block.take(row_slice)
            for row_slice in split_into_blocks(self.row_count, max(column_count, 24))
        ]
        if assign:
            blocks = list(map_tasks(lambda block: sort_by_fold(block, assign)[0], blocks))
        return InMemorySource(self.block, blocks)
