"""Batches of model fits, which can be cancelled between one fit and the next."""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from heldout.parallel.limits import get_core_count, one_blas_thread

Result = TypeVar("Result")
Batch: TypeAlias = Sequence[tuple[Any, ...]]  # the arguments of each call

_current_batch = threading.local()


class Workload(NamedTuple):
    """How to schedule a list of model fits."""

    key: Hashable = None  # fits with a key move to worker processes if they hold the interpreter lock
    is_serial: bool = False  # one fit cannot use several cores, so a last one gets an extra thread


def split_batches(tasks: Batch) -> list[Batch]:
    count = min(len(tasks), max(64, 8 * get_core_count()))
    return [tasks[len(tasks) * index // count : len(tasks) * (index + 1) // count] for index in range(count)]


def is_in_batch() -> bool:
    return hasattr(_current_batch, "cancelled")


def raise_if_cancelled() -> None:
    if is_in_batch() and _current_batch.cancelled.is_set():
        raise CancelledError


def run_batch(
    function: Callable[..., Result], *arguments: Any, cancelled: threading.Event | None = None
) -> list[Result]:
    """Call `function` for each task of the batch, which is the last of `arguments`. The others precede each task's."""
    *shared, batch = arguments
    _current_batch.cancelled, results = cancelled or threading.Event(), []
    try:
        with one_blas_thread(), np.errstate(all="ignore"):
            for task in batch:
                raise_if_cancelled()
                results.append(function(*shared, *task))
    finally:
        del _current_batch.cancelled
    return results
