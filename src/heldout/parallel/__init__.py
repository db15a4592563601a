"""The one parallel map: over threads, worker processes, an executor or a Dask cluster."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from heldout.parallel.batches import Workload, is_in_batch, run_batch, split_batches
from heldout.parallel.executors import map_on_executor
from heldout.parallel.progress import show_progress
from heldout.parallel.threads import map_batches_locally, map_on_threads

__all__ = ["Workload", "map_tasks"]

Result = TypeVar("Result")


def map_tasks(
    function: Callable[..., Result],
    *argument_lists: Sequence[Any],
    executor: Any = None,
    shared: Any = None,
    workload: Workload | None = None,
) -> Iterator[Result]:
    """Like `map`, in parallel and in order. Floating-point errors are silent, so check for non-finite results.

    `executor` is a `concurrent.futures.Executor` or a Dask client; None means our own threads. Its faults raise
    InputError. `shared`, if given, is the first argument of every call, and is sent to a cluster only once.

    Without a `workload`, tasks are blocks of rows: only a few run ahead of the consumer, which bounds memory.
    With one, they are model fits: they run in batches, under a progress bar.
    """
    tasks = list(zip(*argument_lists, strict=True))
    if shared is not None and executor is None:
        function, shared = partial(function, shared), None
    if workload is not None:
        return _map_fits(function, tasks, executor, shared, workload)
    if executor is None:
        return map_on_threads(function, tasks)
    return map_on_executor(function, tasks, executor, shared)


def _map_fits(
    function: Callable[..., Result],
    tasks: Sequence[tuple[Any, ...]],
    executor: Any,
    shared: Any,
    workload: Workload,
) -> Iterator[Result]:
    batches = split_batches(tasks)
    with show_progress(len(tasks), enabled=not is_in_batch()) as report_progress:
        if executor is None:
            yield from map_batches_locally(function, batches, workload, report_progress)
            return
        completed_count = 0
        batch_tasks = [(batch,) for batch in batches]
        for results in map_on_executor(partial(run_batch, function), batch_tasks, executor, shared):
            report_progress(completed_count := completed_count + len(results))
            yield from results
