import io
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import patch

import cloudpickle
import psutil
import pytest
from contract import simulate_table
from sklearn.ensemble import RandomForestRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import LinearSVR
from threadpoolctl import threadpool_info, threadpool_limits

import heldout as ho
from heldout.parallel import Workload, map_tasks, progress, threads
from heldout.parallel.limits import get_core_count, on_one_core
from heldout.parallel.processes import ProcessPool
from heldout.report.plots.canvas import serialize_figure

TABLE = simulate_table(60)
MODELS = [
    "forest(trees=3): log(cost) ~ x + region",
    ho.Estimator(make_pipeline(FunctionTransformer(lambda x: x**2), LinearRegression()), "cost ~ x"),
]
requires_two_cores = pytest.mark.skipif(get_core_count() < 2, reason="it needs two cores")


def map_fits(function, items, key=None):
    return map_tasks(function, items, workload=Workload(key))


def run_comparison(executor=None):
    return ho.compare(MODELS, TABLE, cv=3, nested=True, executor=executor).to_dict()


def start_process_executor():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def start_dask_client():
    from distributed import Client

    return Client(
        processes=False,
        n_workers=1,
        threads_per_worker=2,
        dashboard_address=None,
        host="127.0.0.1",
        protocol="tcp",
    )


@pytest.mark.parametrize(
    "start_executor",
    [
        ThreadPoolExecutor,
        *(
            pytest.param(start, marks=pytest.mark.integration)
            for start in (start_process_executor, start_dask_client)
        ),
    ],
    ids=["threads", "processes", "dask"],
)
def test_result_is_independent_of_executor(start_executor):
    with on_one_core():
        expected = run_comparison()
    with start_executor() as executor:
        assert run_comparison(executor) == run_comparison() == expected


@pytest.mark.integration
def test_rows_are_scattered_to_cluster_once(monkeypatch):
    with start_dask_client() as client:
        payloads, scatter = [], client.scatter
        monkeypatch.setattr(
            client,
            "scatter",
            lambda payload, **options: payloads.append(payload) or scatter(payload, **options),
        )
        ho.compare(MODELS, simulate_table(20_000), cv="2x2", executor=client)
    assert [len(pickle.dumps(payload)) > 200_000 for payload in payloads].count(True) == 1


def test_estimators_that_share_a_generator_give_reproducible_results():
    model = ho.Estimator(LinearSVR(max_iter=50), "y ~ x + z")
    with pytest.warns(ConvergenceWarning):
        assert len({ho.compare(model, simulate_table(5_000)).best.test_error for _ in range(3)}) == 1


def test_map_tasks_preserves_order_and_raises_errors():
    assert list(map_fits(lambda i: time.sleep(i % 3 / 500) or i, range(100))) == list(range(100))
    with pytest.raises(ZeroDivisionError):
        list(map_fits(lambda i: 1 / i, range(-5, 5)))


@requires_two_cores
def test_slow_tasks_run_concurrently():
    barrier = threading.Barrier(2, timeout=20)
    assert sorted(map_fits(lambda _: barrier.wait(), range(2))) == [0, 1]


@pytest.mark.integration
def test_each_fit_gets_one_core():
    thread_counts = []

    class RecordingForest(RandomForestRegressor):
        def fit(self, x, y):
            thread_counts.append({self.n_jobs, *(pool["num_threads"] for pool in threadpool_info())})
            return super().fit(x, y)

    ho.compare(ho.Estimator(RecordingForest(1, n_jobs=-1), "y ~ x"), TABLE, cv=3)
    assert thread_counts == [{1}] * 4


def test_pool_starts_only_when_gil_contention_exceeds_startup_cost():
    processes = ProcessPool()
    for kind, busy_cores, remaining_seconds in [
        ("free", 2, 60),
        ("brief", 1, 0.5),
        ("asleep", 0, 60),
        ("locked", 1, 60),
    ]:
        processes.record_usage(kind, 0.5, busy_cores, 2, remaining_seconds)
    assert [kind for kind, usage in processes.usage.items() if usage.needs_processes] == ["locked"]


@requires_two_cores
@pytest.mark.integration
def test_gil_bound_tasks_move_to_processes_unless_unpicklable(monkeypatch):
    monkeypatch.setattr(threads, "PROCESS_POOL", processes := ProcessPool())
    processes.record_usage("locked", 10, 1, 2, 60)
    processes.request_workers("locked")
    lock = threading.Lock()
    try:
        processes.started.result(60)
        assert set(map_fits(lambda _: time.sleep(0.02) or os.getpid(), range(8), "locked")) != {os.getpid()}
        assert not any(map_fits(lambda _: time.sleep(0.02) or lock.locked(), range(8), "locked"))
    finally:
        processes.kill_workers()


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_only(terminal, monkeypatch, capsys):
    class Stream(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stream := Stream())
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    ho.compare("tree: y ~ x", TABLE)
    assert ("Fitting" in stream.getvalue(), capsys.readouterr().out) == (terminal, "")


@requires_two_cores
@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
def test_sigint_does_not_wait_for_running_tasks():
    script = """
import signal, time
from heldout.parallel import Workload, map_tasks
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    list(map_tasks(lambda _: print(flush=True) or time.sleep(600), range(9), workload=Workload()))
except KeyboardInterrupt:
    raise SystemExit(130)
"""
    child = subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        assert (child.communicate(timeout=30)[1], child.returncode) == (b"", 130)
    finally:
        child.kill()


def test_non_executor_raises():
    with pytest.raises(ho.InputError, match="Executor"):
        ho.compare("tree: y ~ x", TABLE, executor=4)


class CrashingRegressor(LinearRegression):
    """Ends its process in the first fit that finds no file at `marker_path`, unless it runs in `parent_pid`."""

    def __init__(self, marker_path=None, parent_pid=None):
        super().__init__()
        self.marker_path, self.parent_pid = marker_path, parent_pid

    def fit(self, x, y):
        time.sleep(0.03)
        if os.getpid() != self.parent_pid and not self.marker_path.exists():
            self.marker_path.touch()
            os._exit(1)
        return super().fit(x, y)


@pytest.fixture
def crashing_model(tmp_path):
    cloudpickle.register_pickle_by_value(module := sys.modules[__name__])
    yield ho.Estimator(CrashingRegressor(tmp_path / "crashed", os.getpid()), "y ~ x")
    cloudpickle.unregister_pickle_by_value(module)


def test_executor_that_was_shut_down_raises():
    executor = ThreadPoolExecutor(1)
    executor.shutdown()
    with pytest.raises(ho.InputError, match="executor could not run"):
        ho.compare(["y ~ x", "tree: y ~ x"], TABLE, executor=executor)


@pytest.mark.integration
def test_closed_dask_client_raises():
    with start_dask_client() as client:
        pass
    with pytest.raises(ho.InputError, match="scheduler has stopped"):
        ho.compare(["y ~ x", "tree: y ~ x"], TABLE, executor=client)


@pytest.mark.integration
def test_process_executor_runs_nested_folds_and_raises_its_faults(crashing_model):
    options = {"cv": TABLE.index.to_numpy() % 3, "nested": True}
    lock = threading.Lock()
    unpicklable = make_pipeline(FunctionTransformer(lambda x: x + lock.locked()), LinearRegression())
    with start_process_executor() as executor:
        result = ho.compare(["y ~ x", "y ~ z"], TABLE, executor=executor, **options)
        assert result.nested == ho.compare(["y ~ x", "y ~ z"], TABLE, **options).nested
        with pytest.raises(ho.InputError, match="cannot be pickled"):
            ho.compare(["y ~ x", ho.Estimator(unpicklable, "y ~ x")], TABLE, executor=executor)
        with pytest.raises(ho.InputError, match="BrokenProcessPool"):
            ho.compare(["y ~ x", crashing_model], TABLE, executor=executor)


@pytest.mark.integration
def test_killed_dask_worker_is_retried(crashing_model):
    from distributed import Client

    settings = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1", "silence_logs": 100}
    with patch.dict(os.environ), Client(n_workers=1, set_as_default=False, **settings) as client:
        result = ho.compare(crashing_model, TABLE, cv=3, executor=client)
    assert crashing_model.estimator.marker_path.exists()
    assert result.best.test_error == pytest.approx(ho.compare("y ~ x", TABLE, cv=3).best.test_error)


@requires_two_cores
@pytest.mark.integration
def test_batch_of_a_killed_pool_worker_is_rerun(crashing_model, monkeypatch):
    monkeypatch.setattr(threads, "PROCESS_POOL", pool := ProcessPool())
    monkeypatch.setattr("heldout.models.refit.get_workload_key", lambda *_: "locked")
    pool.record_usage("locked", 10, 1, 2, 60)
    pool.request_workers("locked")
    try:
        pool.started.result(60)
        result = ho.compare(crashing_model, TABLE)
    finally:
        pool.kill_workers()
    assert crashing_model.estimator.marker_path.exists()
    assert result.best.test_error == pytest.approx(ho.compare("y ~ x", TABLE).best.test_error)


@pytest.mark.parametrize("error_type", [BrokenExecutor, pickle.PicklingError])
def test_fault_of_an_estimators_own_workers_raises(error_type):
    def raise_error(x):
        raise error_type

    model = ho.Estimator(make_pipeline(FunctionTransformer(raise_error), LinearRegression()), "y ~ x")
    with pytest.raises(ho.InputError, match="worker processes failed"):
        ho.compare(["y ~ x", model], TABLE)


@pytest.mark.integration
def test_workers_exit_when_the_parent_is_killed():
    script = """
import time
from heldout.parallel.processes import PROCESS_POOL
PROCESS_POOL.record_usage("locked", 10, 1, 2, 60)
PROCESS_POOL.request_workers("locked")
PROCESS_POOL.executor.submit(time.sleep, 60)
print(flush=True)
time.sleep(60)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as parent:
        parent.stdout.readline()
        workers = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()

    def is_alive(worker):
        with suppress(psutil.NoSuchProcess):
            return worker.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + 30
    while (live_workers := list(filter(is_alive, workers))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for worker in live_workers:
        worker.kill()
    assert workers and not live_workers


@requires_two_cores
@pytest.mark.integration
def test_fits_stay_within_the_callers_openmp_limit():
    thread_counts = set()

    def record_limit(x):
        thread_counts.update(
            pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "openmp"
        )
        return x

    model = ho.Estimator(make_pipeline(FunctionTransformer(record_limit), LinearRegression()), "y ~ x + z")
    with threadpool_limits(1, user_api="openmp"):
        ho.compare(model, simulate_table(60_000), cv=2)
    assert thread_counts == {1}


@pytest.mark.integration
def test_process_wide_settings_are_restored():
    import matplotlib

    def get_settings():
        return dict(os.environ), threadpool_info(), dict(dict.items(matplotlib.rcParams))

    result = ho.compare(MODELS, TABLE, cv=2)
    expected = get_settings()
    ho.compare(MODELS, TABLE, cv=2)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda figure: serialize_figure(figure, "svg"), [result.plot() for _ in range(3)]))
    unfinished = map_tasks(abs, range(100))
    next(unfinished)
    time.sleep(0.1)  # the tasks that run ahead end
    assert get_settings() == expected
