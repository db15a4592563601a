"""Worker processes, for fits that hold Python's interpreter lock and so gain nothing from threads.

Starting them costs seconds, so it is done only once the lock is seen to cost as much. They then serve later calls.
"""

import os
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Hashable
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from heldout.parallel.batches import Batch
from heldout.parallel.executors import run_task
from heldout.parallel.limits import get_core_count
from heldout.parallel.pickling import Pickled

_START_SECONDS = 1.5
_IDLE_SECONDS = 300
_PARENT_POLL_SECONDS = 0.5
_MIN_OBSERVED_SECONDS, _MIN_LOST_SHARE = 0.2, 0.12


@dataclass
class _ThreadUsage:
    """How well threads have run one workload."""

    seconds: float = 0.0
    lost_seconds: float = 0.0
    needs_processes: bool = False


@dataclass
class ProcessPool:
    usage: dict[Hashable, _ThreadUsage] = field(default_factory=lambda: defaultdict(_ThreadUsage))
    executor: Any = None
    started: Future[int] = field(default_factory=Future)

    def record_usage(
        self, key: Hashable, seconds: float, busy_cores: float, thread_count: int, remaining_seconds: float
    ) -> None:
        """Record that `thread_count` threads kept `busy_cores` busy for `seconds` on the workload `key`."""
        usage = self.usage[key]
        if busy_cores < 0.5:  # they were waiting for something other than the lock
            return
        usage.seconds += seconds
        usage.lost_seconds += seconds * (1 - busy_cores / thread_count)
        lost_share = usage.lost_seconds / usage.seconds
        saves_startup_time = (
            self.executor is not None or usage.lost_seconds + lost_share * remaining_seconds > _START_SECONDS
        )
        usage.needs_processes |= (
            usage.seconds > _MIN_OBSERVED_SECONDS and lost_share > _MIN_LOST_SHARE and saves_startup_time
        )

    def request_workers(self, key: Hashable) -> bool:
        """Start the workers if the workload `key` needs them. Return whether it should use them now."""
        if not self.usage[key].needs_processes:
            return False
        if self.executor is None:
            from joblib.externals.loky import ProcessPoolExecutor

            self.executor = ProcessPoolExecutor(
                get_core_count(),
                timeout=_IDLE_SECONDS,
                initializer=_initialize_worker,
                initargs=(os.getpid(),),
            )
            self.started = self.executor.submit(int)
        return self.started.done()

    def try_batch(self, function: Pickled, batch: Batch) -> list[Any] | None:
        """Return the results of `batch`, or None after any error, so that the caller reruns it in this process."""
        with suppress(Exception):
            try:
                return self.executor.submit(run_task, function, None, batch).result().value[0]
            except BrokenExecutor:  # a worker died. The next request starts a new pool
                self.kill_workers()
        return None

    def kill_workers(self) -> None:
        executor, self.executor = self.executor, None
        if executor is not None:
            executor.shutdown(wait=False, kill_workers=True)


def _initialize_worker(parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()
    import_module("sklearn.ensemble")
    import_module("heldout").Estimator  # noqa: B018  # the access imports the models


def _exit_with_parent(parent_pid: int) -> None:
    """A parent that is killed cannot shut its workers down, so each worker polls it."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


PROCESS_POOL = ProcessPool()
