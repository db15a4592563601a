"""Tasks on the user's executor or Dask client.

A task returns its own exception as a value. Whatever a future raises is therefore a fault of the executor, and
becomes an InputError, which stops the comparison instead of marking one model as failed.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from heldout.errors import InputError
from heldout.parallel.batches import Batch
from heldout.parallel.limits import get_core_count, on_one_core, one_blas_thread
from heldout.parallel.pickling import Pickled

_MAX_INLINE_BYTES = 100_000  # a larger function is scattered, instead of being sent with every task
_MAX_RESUBMISSIONS = 3

# The client and future of each shared value.
_scattered: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()


def run_task(function: Pickled, shared: Pickled | None, *arguments: Any) -> Pickled:
    """Call `function` on one core of a worker. Return its result, or the exception that it raised."""
    call, leading_arguments = function.value, () if shared is None else (shared.value,)
    try:
        with one_blas_thread(), on_one_core(), np.errstate(all="ignore"):
            return Pickled((call(*leading_arguments, *arguments), None))
    except Exception as error:
        return Pickled((None, error))


def map_on_executor(function: Callable[..., Any], tasks: Batch, executor: Any, shared: Any) -> Iterator[Any]:
    backend = (_DaskBackend if hasattr(executor, "scatter") else _Backend)(
        executor, Pickled(function), shared
    )
    for result, error in _collect_outcomes(backend, tasks):
        if error is not None:
            raise error
        yield result


def _collect_outcomes(backend: "_Backend", tasks: Batch) -> Iterator[tuple[Any, Exception | None]]:
    """Submit `tasks` in windows, each before the previous one is consumed, so that no worker idles."""
    futures: deque[Any] = deque()
    completed_count = resubmission_count = 0
    try:
        while completed_count < len(tasks):
            try:
                window_size = backend.prepare_workers()
                while completed_count < len(tasks):
                    while len(futures) <= window_size and completed_count + len(futures) < len(tasks):
                        start = completed_count + len(futures)
                        futures.extend(backend.submit_tasks(tasks[start : start + window_size]))
                    outcome = backend.get_result(futures[0]).value
                    futures.popleft()
                    completed_count += 1
                    yield outcome
            except InputError:
                raise
            except Exception as error:
                resubmission_count += 1
                if resubmission_count > _MAX_RESUBMISSIONS or not backend.can_retry(error):
                    raise InputError(backend.describe_fault(error)) from error
                futures.clear()
    finally:
        backend.cancel_futures(futures)


class _Backend:
    """A `concurrent.futures.Executor`."""

    def __init__(self, executor: Any, function: Pickled, shared: Any) -> None:
        self.executor, self.function, self.shared = executor, function, shared
        self.common_arguments: tuple[Any, Any] = function, None if shared is None else Pickled(shared)

    def prepare_workers(self) -> int:
        """Send what every task needs. Return the number of tasks to submit at a time."""
        return 4 * max(get_core_count(), getattr(self.executor, "_max_workers", 0))

    def submit_tasks(self, tasks: Batch) -> list[Any]:
        return [self.executor.submit(run_task, *self.common_arguments, *task) for task in tasks]

    def get_result(self, future: Any) -> Pickled:
        return future.result()

    def cancel_futures(self, futures: deque[Any]) -> None:
        for future in futures:
            future.cancel()

    def can_retry(self, error: Exception) -> bool:
        return False

    def describe_fault(self, error: Exception) -> str:
        return f"The executor could not run a task ({error!r}). Check its workers, or leave out executor."


class _DaskBackend(_Backend):
    """Dask reruns the tasks of a worker that dies, but cancels those whose scattered arguments died with it."""

    def prepare_workers(self) -> int:
        self._check_running()
        function, shared = self.function, None
        if len(function.payload) > _MAX_INLINE_BYTES:
            function = self.executor.scatter(function, hash=False)
        if self.shared is not None:
            client, shared = _scattered.get(self.shared, (None, None))
            if client is not self.executor or shared.status != "finished":
                # Only the bytes: a worker in this process would keep the value, and so its future, alive for ever.
                pickled = Pickled(None, payload=Pickled(self.shared).payload)
                shared = self.executor.scatter(pickled, hash=False, broadcast=True)
                _scattered[self.shared] = self.executor, shared
        self.common_arguments = function, shared
        return 4 * max(sum(self.executor.nthreads().values()), 2)

    def submit_tasks(self, tasks: Batch) -> list[Any]:
        # Arguments that are Dask collections become futures, so each task runs where its data are.
        arguments = iter(
            self.executor.compute([argument for task in tasks for argument in task], traverse=False)
        )
        return [
            self.executor.submit(run_task, *self.common_arguments, *islice(arguments, len(task)), pure=False)
            for task in tasks
        ]

    def get_result(self, future: Any) -> Pickled:
        while True:
            self._check_running()
            with suppress(TimeoutError):
                future.exception(timeout=0.5)
                break
        return future.result()

    def cancel_futures(self, futures: deque[Any]) -> None:
        futures.clear()  # Dask releases a task when its future is deleted

    def can_retry(self, error: Exception) -> bool:
        return isinstance(error, CancelledError) and self.executor.status == "running"

    def describe_fault(self, error: Exception) -> str:
        from distributed import KilledWorker
        from distributed.comm.core import CommClosedError

        if isinstance(error, KilledWorker):
            return "Several workers died on the same task. Give each more memory, and see their logs."
        if isinstance(error, CommClosedError) or self.executor.status != "running":
            return "The Dask scheduler has stopped, or the connection to it was lost. Start it, and run this again."
        return super().describe_fault(error)

    def _check_running(self) -> None:
        if self.executor.status != "running":
            raise ConnectionError(f"the client is {self.executor.status}")
