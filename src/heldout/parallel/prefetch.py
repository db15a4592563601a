"""Overlap the stages of a pipeline of iterators."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from heldout.parallel.limits import get_core_count

Item = TypeVar("Item")


def prefetch(items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, none of which is None, while another thread computes the next one."""
    if get_core_count() == 1:
        yield from items
        return
    pool = ThreadPoolExecutor(1)
    try:
        future = pool.submit(next, items, None)
        while (item := future.result()) is not None:
            future = pool.submit(next, items, None)
            yield item
    finally:
        # The garbage collector may close an abandoned generator on any thread, where a join can deadlock.
        pool.shutdown(wait=False, cancel_futures=True)
