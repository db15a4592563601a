"""A block source that rereads its partitions on every pass."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.sources import SAMPLE_ROWS, BlockSource, Item, Summary, ValueCounts
from heldout.data.streaming.batches import BlockLoader, PartitionSpan, is_selected
from heldout.data.streaming.map_partitions import map_partitions
from heldout.data.streaming.quantiles import compute_tally
from heldout.data.streaming.shared_passes import Reduction, map_sharing_passes, run_reduction
from heldout.io.partitioned.base import Partition, check_available_memory
from heldout.numerics import Array
from heldout.numerics.blocks import split_into_blocks

_SAMPLED_PARTITION_COUNT = 4
_MAX_SHARING_CALL_COUNT = 32
_MAX_SHARED_GRAM_CELL_COUNT = 200_000  # the calls of a shared pass hold their cross-products at the same time
_IN_MEMORY_REQUIRED_MESSAGE = (
    "This model, split or question needs every row in memory. Use a sample of the rows, or compare "
    "least squares, ridge, lasso or GLMs by k-fold."
)

BlockTransform = Callable[[Block], Block]


@dataclass(frozen=True, eq=False)
class StreamedSource(BlockSource):
    """A block source that loads partitions on demand and applies `transforms` to their blocks."""

    loader: BlockLoader
    jobs: Sequence[tuple[Any, PartitionSpan]]  # the partitions that have rows in use
    executor: Any
    raw_sample: Block  # before the transforms
    transforms: tuple[BlockTransform, ...] = ()

    @staticmethod
    def from_partitions(
        loader: BlockLoader, jobs: Sequence[tuple[Any, PartitionSpan]], executor: Any
    ) -> "StreamedSource":
        """Create the source, with a sample from evenly spaced partitions."""

        def sample_first_block(partition: Partition, span: PartitionSpan) -> Block:
            block = next(loader.iter_blocks(partition, span))
            return block.take(np.arange(0, len(block), 1 + len(block) // SAMPLE_ROWS))

        sampled_jobs = jobs[:: -(-len(jobs) // _SAMPLED_PARTITION_COUNT)]
        return StreamedSource(
            loader,
            jobs,
            executor,
            _concatenate_blocks(list(map_partitions(sample_first_block, sampled_jobs, executor))),
        )

    @property
    def row_count(self) -> int:
        return self._transformed_row_count if self.transforms else self.jobs[-1][1].positions.stop

    @property
    def position_count(self) -> int:
        return self.jobs[-1][1].positions.stop if self.executor is None else 0

    @cached_property
    def _transformed_row_count(self) -> int:
        return self.reduce(len, int.__add__, 1)

    def map(self, kernel: Callable[[Block], Summary], column_count: int) -> Iterator[Summary]:
        step = _BlockStep(self.loader.keys, self.transforms, kernel, None, column_count)
        return chain.from_iterable(summaries for (summaries,) in self._map_partitions([step]))

    def reduce(
        self,
        kernel: Callable[[Block], Summary],
        merge: Callable[[Summary, Summary], Summary],
        column_count: int,
    ) -> Summary:
        summaries: list[Summary] = run_reduction(Reduction(self, kernel, merge, column_count))
        with np.errstate(all="ignore"):
            return summaries[0] if summaries else kernel(self._transformed_sample.take(slice(0)))

    def map_sharing_passes(
        self, function: Callable[[Item], Summary], items: Sequence[Item], column_count: int
    ) -> list[Summary]:
        batch_size = min(_MAX_SHARED_GRAM_CELL_COUNT // max(column_count, 1) ** 2, _MAX_SHARING_CALL_COUNT)
        if min(batch_size, len(items)) < 2:
            return list(map(function, items))
        batches = (items[start : start + batch_size] for start in range(0, len(items), batch_size))
        return [result for batch in batches for result in map_sharing_passes(function, batch)]

    def compute_reductions(self, reductions: Sequence[Reduction]) -> list[list[Any]]:
        """Return, from one pass, a list for each of `reductions`: its summary, or nothing if it has no rows."""
        steps = [
            _BlockStep(source.loader.keys, source.transforms, kernel, merge, column_count)
            for source, kernel, merge, column_count in reductions
        ]
        totals: list[list[Any]] = [[] for _ in steps]
        for partition_totals in self._map_partitions(steps):
            for step, total, summaries in zip(steps, totals, partition_totals, strict=True):
                step.accumulate(total, summaries)
        return totals

    def _map_partitions(self, steps: Sequence["_BlockStep"]) -> Iterator[list[list[Any]]]:
        key_sets = [step.keys for step in steps if step.keys is not None]
        keys = frozenset[str]().union(*key_sets) if len(key_sets) == len(steps) else None
        task = partial(_summarize_partition, replace(self.loader, keys=keys), steps)
        return map_partitions(task, self.jobs, self.executor)

    def transform_blocks(self, function: BlockTransform) -> "StreamedSource":
        return replace(self, transforms=(*self.transforms, function))

    def select_predictors(self, keys: Collection[str]) -> "StreamedSource":
        return self if self.transforms else replace(self, loader=replace(self.loader, keys=frozenset(keys)))

    def gather(self) -> Block:
        row_bytes = sum(column.itemsize for column in self.raw_sample.columns.values())
        # Counting the rows after the transforms costs a pass, so skip it for a small table.
        max_row_count = self.jobs[-1][1].positions.stop
        check_available_memory(
            row_bytes * (max_row_count if row_bytes * max_row_count < 1e8 else self.row_count),
            _IN_MEMORY_REQUIRED_MESSAGE,
        )
        return _concatenate_blocks(
            list(self.map(lambda block: block, 1)) or [self._transformed_sample.take(slice(0))]
        )

    def sample(self) -> Block:
        return self._sample

    @cached_property
    def _transformed_sample(self) -> Block:
        return _apply_transforms(self.raw_sample, self.transforms)

    @cached_property
    def _sample(self) -> Block:
        if not self.transforms or len(self._transformed_sample) >= SAMPLE_ROWS // 8:
            return self._transformed_sample

        def take_leading_rows(*blocks: Block) -> Block:
            return _concatenate_blocks(blocks).take(np.arange(min(sum(map(len, blocks)), SAMPLE_ROWS)))

        return self.reduce(take_leading_rows, take_leading_rows, 1)

    def count_values(
        self,
        key: str,
        assign: Callable[[Block], Array] | None,
        select_entries: Callable[[ValueCounts], Array] | None,
    ) -> ValueCounts:
        return compute_tally(self.select_predictors([key]), key, assign, select_entries)


class _BlockStep(NamedTuple):
    """What a pass does with each block for one caller. Unlike a source, it is small enough to send to a worker."""

    keys: Collection[str] | None  # the predictors that it needs; None for all
    transforms: Sequence[BlockTransform]
    kernel: Callable[[Block], Any]
    merge: Callable[[Any, Any], Any] | None
    column_count: int

    def iter_summaries(self, block: Block) -> Iterator[Any]:
        columns = {key: column for key, column in block.columns.items() if is_selected(key, self.keys)}
        if len(block := _apply_transforms(Block(columns), self.transforms)):
            for row_slice in split_into_blocks(len(block), self.column_count, parallel=False):
                yield self.kernel(block.take(row_slice))

    def accumulate(self, total: list[Any], summaries: Iterable[Any]) -> None:
        """Merge `summaries` into the one element of `total`, or append them if `merge` is None."""
        for summary in summaries:
            total.append(self.merge(total.pop(), summary) if total and self.merge else summary)


def _summarize_partition(
    loader: BlockLoader, steps: Sequence[_BlockStep], partition: Partition, span: PartitionSpan
) -> list[list[Any]]:
    """Return the summaries of `partition` for each of `steps`, merged so that a task sends few."""
    totals: list[list[Any]] = [[] for _ in steps]
    for block in loader.iter_blocks(partition, span):
        for step, total in zip(steps, totals, strict=True):
            step.accumulate(total, step.iter_summaries(block))
    return totals


def _apply_transforms(block: Block, transforms: Sequence[BlockTransform]) -> Block:
    return reduce(lambda block, transform: transform(block) if len(block) else block, transforms, block)


def _concatenate_blocks(blocks: Sequence[Block]) -> Block:
    return Block({key: np.concatenate([block[key] for block in blocks]) for key in blocks[0].columns})
