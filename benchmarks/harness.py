"""Time heldout against a peer library, and check that both give the same result."""

import gc
import os
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

ROUND_COUNT = 4
# BLAS threads busy-wait after a call, and would take a core from the next measurement.
COOLDOWN_SECONDS = 0.15


class BenchmarkCase(NamedTuple):
    """Two calls on the same data and folds that return test errors, or other results that must agree."""

    run_heldout: Callable[[], Any]
    run_peer: Callable[[], Any]
    tolerance: float = 1e-7
    input_bytes: int = 0
    check: Callable[[Any], None] | None = None  # replaces the comparison if the peer's result differs
    peer_scale: float = 1.0  # multiplies the time of a peer that runs only some of the folds
    allowed_bytes: float = 400e6  # of extra memory, unless half of `input_bytes` is more


@dataclass(frozen=True)
class Workload:
    """A named benchmark with its peer and the target speedup over it."""

    name: str
    title: str
    peer_name: str
    target_speedup: float
    build: Callable[[], BenchmarkCase | None]  # returns None if the data file is unavailable


class Timing(NamedTuple):
    """The best times of heldout and its peer, and heldout's peak and allowed extra memory."""

    heldout_seconds: float
    peer_seconds: float
    extra_bytes: int
    allowed_bytes: float


def measure_best_time(call: Callable[[], Any], budget_seconds: float) -> tuple[float, Any]:
    """Return the minimum time of repeated calls within `budget_seconds`, and the last result."""
    times: list[float] = []
    time.sleep(COOLDOWN_SECONDS)
    while len(times) < 200 and sum(times) < budget_seconds:
        gc.collect() if not times or times[-1] > 0.1 else None
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return min(times), result


def run_benchmark(
    benchmark: BenchmarkCase, *, budget_seconds: float = 3, trace_memory: bool = True
) -> Timing:
    """Time heldout and the peer alternately, so that load affects both. A call that takes over 6 s runs once."""
    heldout_seconds = peer_seconds = np.inf
    for _ in range(ROUND_COUNT):
        if not 6 < heldout_seconds < np.inf:
            seconds, result = measure_best_time(benchmark.run_heldout, budget_seconds / ROUND_COUNT)
            heldout_seconds = min(heldout_seconds, seconds)
        if not 6 < peer_seconds < np.inf:
            seconds, expected = measure_best_time(benchmark.run_peer, budget_seconds / ROUND_COUNT)
            peer_seconds = min(peer_seconds, seconds)
    if benchmark.check:
        benchmark.check(result)
    else:
        np.testing.assert_allclose(result, expected, rtol=benchmark.tolerance)
    peak_bytes = 0
    if trace_memory:
        tracemalloc.start()
        benchmark.run_heldout()
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    allowed_bytes = max(benchmark.allowed_bytes, benchmark.input_bytes / 2)
    return Timing(heldout_seconds, benchmark.peer_scale * peer_seconds, peak_bytes, allowed_bytes)


def get_test_errors(result: Any) -> list[float]:
    return [
        np.nan if candidate.test_error is None else candidate.test_error for candidate in result.candidates
    ]


def find_data_file(name: str) -> Path | None:
    """Return the path of the public data file `name` in the directory HELDOUT_DATA, or None if it is absent."""
    path = Path(os.environ.get("HELDOUT_DATA", ""), name)
    return path if path.exists() else None
