"""Cut rows into blocks, and merge the blocks' results."""

from typing import Any

BLOCK_CELL_COUNT = 2_000_000  # fits in the CPU cache, yet amortizes Python's call overhead


def split_into_blocks(row_count: int, column_count: int, *, parallel: bool = True) -> list[slice]:
    """Return slices that split `row_count` rows into equal blocks, independent of the thread count.

    If `parallel` is true, rows that fit in one block may still be split so that threads can share them.
    """
    block_count = -(-row_count // min(max(BLOCK_CELL_COUNT // max(column_count, 1), 2048), 131_072))
    if parallel:
        block_count = max(block_count, min(4, row_count * column_count // 250_000, row_count // 2048))
        block_count += block_count % 2 if block_count > 1 else 0
    block_count = max(block_count, 1)
    return [
        slice(row_count * i // block_count, row_count * (i + 1) // block_count) for i in range(block_count)
    ]


def add_summaries(left: Any, right: Any) -> Any:
    """Add two summaries: tuples and dicts elementwise, None as the identity, and other values with `+`."""
    if left is None or right is None:
        return right if left is None else left
    if isinstance(left, tuple):
        sums = map(add_summaries, left, right)
        return left._make(sums) if hasattr(left, "_make") else tuple(sums)
    if isinstance(left, dict):
        return {key: add_summaries(left.get(key), right.get(key)) for key in left | right}
    return left + right
