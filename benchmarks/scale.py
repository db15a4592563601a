"""Stream simulated Parquet files, and print the time and memory used as a Markdown table.

    python benchmarks/scale.py [--fraction 0.1] [least-squares] [policies] [poisson] [workers]

At full size, it writes 12 GB to a temporary directory, which it deletes. Every measurement runs in a separate
process, after its imports. Memory is the peak resident size of that process, including Python and libraries.
"""

import argparse
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from heldout import compare
from heldout.data.streaming import source

PREDICTOR_COUNT = 19  # 20 columns with the response
ROW_GROUP_SIZE = 1_000_000  # about pyarrow's default
SLOPES = np.linspace(-0.1, 0.1, PREDICTOR_COUNT)
# As docs/large-data.md advises. Dask's default causes page faults for the temporaries of every block.
ALLOCATOR_ENV = {"MALLOC_TRIM_THRESHOLD_": "268435456", "MALLOC_MMAP_THRESHOLD_": "33554432"}

MarkdownRow = tuple[str, str, str]


class ResourceUsage(NamedTuple):
    seconds: float
    megabytes: float
    result: float


def write_numeric_data(path: Path, row_count: int, poisson_response: bool) -> None:
    """Write normal, incompressible predictors, and a response with unit noise or Poisson counts."""
    rng, names = np.random.default_rng(0), ["y", *(f"x{j}" for j in range(PREDICTOR_COUNT))]
    with pq.ParquetWriter(
        path, pa.schema(dict.fromkeys(names, pa.float64())), use_dictionary=False
    ) as writer:
        for start in range(0, row_count, ROW_GROUP_SIZE):
            x = rng.standard_normal((PREDICTOR_COUNT, min(ROW_GROUP_SIZE, row_count - start)))
            y = rng.poisson(np.exp(SLOPES @ x)).astype(float) if poisson_response else rng.normal(SLOPES @ x)
            writer.write_table(pa.table([y, *x], names))


def write_policy_data(path: Path, row_count: int) -> None:
    """Write policy-like data: four text columns, and four integer columns with a few missing values."""
    rng = np.random.default_rng(0)

    def make_row_group(size: int) -> pa.Table:
        names = {
            level_count: pa.array([f"level {i}" for i in range(level_count)])
            for level_count in (2, 6, 11, 22)
        }
        labels = {
            f"f{level_count}": levels.take(rng.integers(level_count, size=size))
            for level_count, levels in names.items()
        }
        integers = {
            f"x{j}": pa.array(rng.integers(18, 90, size), mask=rng.random(size) < 1e-3) for j in range(4)
        }
        return pa.table({"y": rng.normal(size=size), **labels, **integers})

    with pq.ParquetWriter(path, make_row_group(1).schema) as writer:
        for start in range(0, row_count, ROW_GROUP_SIZE):
            writer.write_table(make_row_group(min(ROW_GROUP_SIZE, row_count - start)))


def scan_dataset(path: Path) -> float:
    return sum(len(batch) for batch in ds.dataset(path).to_batches())


def scan_file(path: Path) -> float:
    return sum(len(batch) for batch in pq.ParquetFile(path, pre_buffer=False).iter_batches())


def run_comparison(path: Path, family: str = "gaussian", executor: object = None) -> float:
    return compare("y ~ .", path, cv=10, family=family, executor=executor).best.test_error


def measure_call(function: Callable[..., float], *arguments: object) -> ResourceUsage:
    start = time.perf_counter()
    result = function(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return ResourceUsage(
        time.perf_counter() - start, peak / 1e6 * (1 if sys.platform == "darwin" else 1024), result
    )


def measure_uncached(function: Callable[..., float], path: Path) -> ResourceUsage:
    """Measure `function` with the file evicted from the page cache before every pass."""
    descriptor, map_partitions = os.open(path, os.O_RDONLY), source.map_partitions

    def evict_page_cache() -> None:
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def map_uncached(*arguments: object) -> Iterator[object]:
        nonlocal eviction_seconds
        start = time.perf_counter()
        evict_page_cache()
        eviction_seconds += time.perf_counter() - start
        return map_partitions(*arguments)

    evict_page_cache()
    eviction_seconds, source.map_partitions = 0.0, map_uncached
    measurement = measure_call(function, path)
    return measurement._replace(seconds=measurement.seconds - eviction_seconds)


def run_in_subprocess(function: Callable[..., object], *arguments: object) -> ResourceUsage:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def measure_on_cluster(path: Path, worker_count: int) -> ResourceUsage:
    from distributed import Client, LocalCluster

    os.environ.update(ALLOCATOR_ENV)
    cluster_options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    scheduler_options = {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(
            n_workers=worker_count, threads_per_worker=1, **cluster_options, **scheduler_options
        ) as cluster,
        Client(cluster) as client,
    ):
        run_comparison(path, "gaussian", client)  # warms up the workers' imports
        return measure_call(run_comparison, path, "gaussian", client)


def benchmark_least_squares(path: Path, row_count: int) -> Iterator[MarkdownRow]:
    run_in_subprocess(write_numeric_data, path, row_count // 10, False)
    small_run = min(run_in_subprocess(measure_call, run_comparison, path) for _ in range(2))
    run_in_subprocess(write_numeric_data, path, row_count, False)
    title = f"10-fold least squares, {row_count:,} rows × 20 columns ({path.stat().st_size / 1e9:.1f} GB)"
    timers = {"from disk": measure_uncached} if hasattr(os, "posix_fadvise") else {}
    for storage, timer in (timers | {"from the system's cache": measure_call}).items():
        repeats = [
            [
                run_in_subprocess(timer, function, path)
                for function in (scan_dataset, scan_file, run_comparison)
            ]
            for _ in range(3)
        ]
        dataset_scan, file_scan, measurement = map(min, zip(*repeats, strict=True))
        assert abs(measurement.result - 1) < 8 / row_count**0.5, "the test error must be the noise's variance"
        yield f"{title}, {storage}", f"{measurement.seconds:.1f} s", ""
        for name, scan in (
            ("dataset().to_batches()", dataset_scan),
            ("ParquetFile().iter_batches()", file_scan),
        ):
            scan_title = f"Against one pyarrow scan by `{name}` ({scan.seconds:.1f} s)"
            yield scan_title, f"{measurement.seconds / scan.seconds:.1f}×", ""
        title = "The same"
    yield "Its peak memory", f"{measurement.megabytes:,.0f} MB", "under 1,000 MB"
    title = f"Against a tenth of the rows ({small_run.seconds:.2f} s)"
    yield title, f"{measurement.seconds / small_run.seconds:.1f}×", "at most 12×"


def benchmark_policies(path: Path, row_count: int) -> Iterator[MarkdownRow]:
    run_in_subprocess(write_policy_data, path, row_count)
    dataset_scan, measurement = (
        min(run_in_subprocess(measure_call, function, path) for _ in range(2))
        for function in (scan_dataset, run_comparison)
    )
    yield (
        f"10-fold least squares with text labels and missing values, {row_count:,} rows × 9 columns, cached",
        f"{measurement.seconds:.1f} s",
        "",
    )
    yield (
        f"Against one scan by `dataset().to_batches()` ({dataset_scan.seconds:.1f} s)",
        f"{measurement.seconds / dataset_scan.seconds:.1f}×",
        "",
    )


def benchmark_poisson(path: Path, row_count: int) -> Iterator[MarkdownRow]:
    run_in_subprocess(write_numeric_data, path, row_count, True)
    measurement = run_in_subprocess(measure_call, run_comparison, path, "poisson")
    yield f"10-fold Poisson GLM, {row_count:,} rows × 20 columns", f"{measurement.seconds:.1f} s", ""
    yield "Its peak memory", f"{measurement.megabytes:,.0f} MB", "under 1,000 MB"


def benchmark_workers(path: Path, row_count: int) -> Iterator[MarkdownRow]:
    run_in_subprocess(write_numeric_data, path, row_count, False)
    one_worker, two_workers = measure_on_cluster(path, 1), measure_on_cluster(path, 2)
    np.testing.assert_allclose(two_workers.result, one_worker.result, rtol=1e-12)
    yield (
        f"Least squares on one single-threaded Dask worker, {row_count:,} rows",
        f"{one_worker.seconds:.1f} s",
        "",
    )
    yield (
        f"On two ({two_workers.seconds:.1f} s)",
        f"{one_worker.seconds / two_workers.seconds:.2f}× as fast",
        "",
    )


SECTIONS = {
    "least-squares": (benchmark_least_squares, 50e6),
    "policies": (benchmark_policies, 20e6),
    "poisson": (benchmark_poisson, 20e6),
    "workers": (benchmark_workers, 20e6),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", default=list(SECTIONS))
    parser.add_argument("--fraction", type=float, default=1.0, help="of the full number of rows")
    args = parser.parse_args()
    print("| Simulated data, streamed from Parquet | Measured | Target |\n|---|---|---|")
    for section, full_row_count in map(SECTIONS.__getitem__, args.sections):
        with TemporaryDirectory() as directory:
            for line in section(Path(directory, "simulated.parquet"), round(full_row_count * args.fraction)):
                print("|", " | ".join(line), "|", flush=True)
