"""Limits on threads: our own, BLAS's and OpenMP's. Each is restored when its context ends."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, lru_cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

_MIN_THREADED_CELLS = 100_000  # on less data a library's threads would spend their time waiting

_thread = threading.local()


def get_core_count() -> int:
    """Return how many threads the caller may start: one, if it is a worker thread."""
    if getattr(_thread, "is_worker", False):
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _BlasLimit:
    """BLAS's limit is process-wide, so the first caller in sets it and the last one out restores it."""

    lock = threading.Lock()
    holder_count = 0
    restore = ExitStack()


@cache
def _get_controller() -> ThreadpoolController:
    # glibc hands freed memory back to the system, and so faults every block's temporaries in afresh, until it has
    # seen one allocation this large freed.
    np.empty(32_000_000, np.uint8)
    import scipy.linalg  # noqa: F401  # it loads a second BLAS, which the controller must see

    return ThreadpoolController()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """BLAS's own threads spin while they wait, which is ruinous for small blocks on a busy machine."""
    with _BlasLimit.lock:
        if not _BlasLimit.holder_count:
            _BlasLimit.restore.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _BlasLimit.holder_count += 1
    try:
        yield
    finally:
        with _BlasLimit.lock:
            _BlasLimit.holder_count -= 1
            if not _BlasLimit.holder_count:
                _BlasLimit.restore.close()


@contextmanager
def on_one_core() -> Iterator[None]:
    """Within this, the calling thread starts no threads of its own."""
    was_worker, _thread.is_worker = getattr(_thread, "is_worker", False), True
    try:
        yield
    finally:
        _thread.is_worker = was_worker


def choose_thread_count(cell_count: int) -> int:
    """Return how many threads a library's fit on `cell_count` numbers may start."""
    return get_openmp_limit() if cell_count > _MIN_THREADED_CELLS else 1


def get_openmp_limit() -> int:
    """Return this thread's cores, capped by OMP_NUM_THREADS or by a limit that the caller has set."""
    return min(
        [
            get_core_count(),
            *(library.num_threads for library in _find_openmp(len(sys.modules)).lib_controllers),
        ]
    )


def limit_openmp_threads(thread_count: int) -> AbstractContextManager[Any]:
    """Limit the threads that compiled code starts from this thread."""
    return _find_openmp(len(sys.modules)).limit(limits=thread_count)


@lru_cache(1)
def _find_openmp(module_count: int) -> Any:
    """The search is slow, and only an import loads a new library, so it is cached by `module_count`."""
    return ThreadpoolController().select(user_api="openmp")
