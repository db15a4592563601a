"""Tasks on our own threads."""

import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from heldout.parallel.batches import Batch, Workload, raise_if_cancelled, run_batch
from heldout.parallel.limits import (
    get_core_count,
    get_openmp_limit,
    limit_openmp_threads,
    on_one_core,
    one_blas_thread,
)
from heldout.parallel.pickling import Pickled
from heldout.parallel.processes import PROCESS_POOL

Result = TypeVar("Result")

_MIN_TASK_SECONDS = 1e-3  # faster tasks only contend with each other
_MIN_TOTAL_SECONDS = 0.1  # a shorter run of estimators is mostly validation, which holds the interpreter lock
_MAX_POLL_SECONDS = 0.05


def map_on_threads(function: Callable[..., Result], tasks: Batch) -> Iterator[Result]:
    """Run `tasks` with at most two per thread ahead of the consumer."""

    def run_on_worker(task: tuple[Any, ...]) -> Result:
        with one_blas_thread(), on_one_core(), np.errstate(all="ignore"):
            return function(*task)

    thread_count = min(get_core_count(), len(tasks)) if len(tasks) > 1 else 1
    if thread_count == 1:
        for task in tasks:
            with np.errstate(all="ignore"):
                result = function(*task)
            yield result
            del result  # a block's result may be large
        return
    pool = ThreadPoolExecutor(thread_count)
    futures: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            futures.append(pool.submit(run_on_worker, task))
            if len(futures) > 2 * thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def map_batches_locally(
    function: Callable[..., Result],
    batches: Sequence[Batch],
    workload: Workload,
    report_progress: Callable[[int], None],
) -> Iterator[Result]:
    if get_core_count() > 1 and len(batches) > 1:
        yield from _FitScheduler(function, batches, workload).collect_results(report_progress)
        return
    for completed_count, task in enumerate(task for batch in batches for task in batch):
        raise_if_cancelled()
        report_progress(completed_count)
        yield function(*task)


class _FitScheduler(Generic[Result]):
    """Starts with one thread, and adds threads, then processes, as the measured task times justify them.

    The threads are daemons, so Ctrl-C never waits for a fit.
    """

    def __init__(self, function: Callable[..., Result], batches: Sequence[Batch], workload: Workload) -> None:
        self.function, self.batches, self.workload_key = function, batches, workload.key
        self.pickled_function = Pickled(partial(run_batch, function))
        self.max_threads = min(get_core_count(), len(batches))
        self.max_threads += workload.is_serial and len(batches) % self.max_threads == 1
        self.openmp_limit = get_openmp_limit()  # the caller's, which new threads do not inherit
        self.thread_count = self.completed_count = 0
        self.pending = deque(range(len(batches)))
        self.results: dict[int, list[Result]] = {}
        self.errors: list[BaseException] = []
        self.cancelled, self.thread_exited = threading.Event(), threading.Semaphore(0)
        self.uses_processes = False

    def collect_results(self, report_progress: Callable[[int], None]) -> Iterator[Result]:
        start, next_index, task_count = time.perf_counter(), 0, sum(map(len, self.batches))
        times, poll_seconds = (start, time.process_time()), 2 * _MIN_TASK_SECONDS
        try:
            with warnings.catch_warnings():  # libraries change the filters, which threads would leave changed
                self._start_threads(1)
                while next_index < len(self.batches):
                    self.thread_exited.acquire(timeout=poll_seconds)
                    raise_if_cancelled()
                    if self.errors:
                        raise self.errors[0]
                    previous, times = times, (time.perf_counter(), time.process_time())
                    task_seconds = (times[0] - start) / (self.completed_count + self.thread_count)
                    is_long_run = self.workload_key is None or task_seconds * task_count > _MIN_TOTAL_SECONDS
                    if self.pending and task_seconds > _MIN_TASK_SECONDS and is_long_run:
                        remaining_seconds = task_seconds * (task_count - self.completed_count)
                        self._scale_up(times[0] - previous[0], times[1] - previous[1], remaining_seconds)
                    report_progress(self.completed_count)
                    poll_seconds = min(2 * poll_seconds, _MAX_POLL_SECONDS)
                    while next_index in self.results:
                        yield from self.results.pop(next_index)
                        next_index += 1
        except KeyboardInterrupt:
            self.cancelled.set()
            PROCESS_POOL.kill_workers()
            raise
        finally:
            self.cancelled.set()

    def _scale_up(self, seconds: float, cpu_seconds: float, remaining_seconds: float) -> None:
        if self.workload_key is not None and not self.uses_processes:
            if self.thread_count == self.max_threads:
                PROCESS_POOL.record_usage(
                    self.workload_key, seconds, cpu_seconds / seconds, self.max_threads, remaining_seconds
                )
            self.uses_processes = PROCESS_POOL.request_workers(self.workload_key)
        self._start_threads(self.max_threads)

    def _start_threads(self, count: int) -> None:
        while self.thread_count < count:
            self.thread_count += 1
            threading.Thread(target=self._run_pending, daemon=True).start()

    def _run_pending(self) -> None:
        try:
            while (index := self._pop_index()) is not None:
                self.results[index] = self._run_batch(index)
        except BaseException as error:
            self.errors.append(error)
        self.thread_exited.release()

    def _pop_index(self) -> int | None:
        with suppress(IndexError):
            return self.pending.popleft()
        return None

    def _run_batch(self, index: int) -> list[Result]:
        batch = self.batches[index]
        if index == len(self.batches) - 1 and index % self.max_threads == 0:  # alone, so on every core
            with limit_openmp_threads(self.openmp_limit):
                return run_batch(self._run_task, batch, cancelled=self.cancelled)
        if self.uses_processes and (results := PROCESS_POOL.try_batch(self.pickled_function, batch)):
            self.completed_count += len(batch)
            return results
        with on_one_core():
            return run_batch(self._run_task, batch, cancelled=self.cancelled)

    def _run_task(self, *arguments: Any) -> Result:
        result = self.function(*arguments)
        self.completed_count += 1
        return result
