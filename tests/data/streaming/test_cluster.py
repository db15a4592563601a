"""Tests on a local Dask cluster of worker processes."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import Mock

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from policy_data import assert_results_equal, force_streaming, is_streamed, simulate_policies, write_table

import heldout as ho
from heldout.cli import main
from heldout.parallel import connection as module

POLICIES = simulate_policies()
LINEAR = ["cost ~ x + region", "cost ~ poly(age, 1..2)"]
POISSON = {"family": "poisson", "exposure": "years", "groups": "policy", "cv": 3}


@contextmanager
def start_cluster(worker_count):
    settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 100, "threads_per_worker": 1}
    no_dashboard = {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(n_workers=worker_count, **settings, **no_dashboard) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client():
    with start_cluster(2) as client:
        yield client


@pytest.mark.parametrize("partitions", [1, 5])
def test_dask_frame_matches_in_memory(client, partitions):
    frame = dd.from_pandas(POLICIES, npartitions=partitions)
    assert_results_equal(ho.compare(LINEAR, frame, executor=client), ho.compare(LINEAR, POLICIES), 1e-9)
    actual = ho.compare("claims ~ x + region", frame, executor=client, **POISSON)
    assert is_streamed(actual)
    assert_results_equal(actual, ho.compare("claims ~ x + region", POLICIES, **POISSON), 1e-7)


@pytest.mark.parametrize(
    ("form", "models", "options", "tolerance"),
    [
        ("file", "log(cost) ~ ns(age, 3)", {"cv": 2}, 1e-9),
        ("directory", LINEAR, {"cv": "loo"}, 1e-9),
        ("csv", LINEAR, {"cv": "time:day"}, 1e-9),
        ("file", "cover ~ x", {"cv": 3}, 1e-7),
        ("file", "claims ~ x", {"cv": "loo", "family": "poisson"}, 1e-7),
        ("file", ["ridge: cost ~ x + region", "lasso: cost ~ x + region"], {"cv": 3}, 1e-7),
        ("file", "ridge: cost ~ x + region", {"cv": "loo"}, 1e-7),
        ("file", "ridge(penalty=30): claims ~ x + region", POISSON, 1e-7),
    ],
    ids=str,
)
def test_workers_read_files(client, monkeypatch, tmp_path, form, models, options, tolerance):
    path = write_table(POLICIES, tmp_path, form, [800])
    expected = ho.compare(models, path, **options)
    force_streaming(monkeypatch)
    actual = ho.compare(models, path, executor=client, **options)
    assert is_streamed(actual)
    assert_results_equal(actual, expected, tolerance)


def test_persisted_frame_uses_current_client(client, monkeypatch):
    monkeypatch.setattr("heldout.parallel.executors._MAX_INLINE_BYTES", 0)
    with client.as_current():
        actual = ho.compare(LINEAR, client.persist(dd.from_pandas(POLICIES, npartitions=3)))
    assert_results_equal(actual, ho.compare(LINEAR, POLICIES))


def test_thread_pool_matches_in_memory():
    with ThreadPoolExecutor(2) as pool:
        actual = ho.compare(LINEAR, dd.from_pandas(POLICIES, npartitions=20), executor=pool)
        assert_results_equal(actual, ho.compare(LINEAR, POLICIES))


def test_cli_runs_on_cluster(client, monkeypatch, tmp_path, capsys):
    path, output_path = write_table(POLICIES, tmp_path, "directory"), tmp_path / "out.parquet"
    expected = ho.compare(LINEAR[0], path)
    force_streaming(monkeypatch)
    address = client.scheduler.address
    main(["compare", str(path), LINEAR[0], "--cluster", address, "--json", "--predictions", str(output_path)])
    actual = json.loads(capsys.readouterr().out)["candidates"][0]["test_error"]
    assert actual == pytest.approx(expected.best.test_error, rel=1e-9)
    np.testing.assert_allclose(pd.read_parquet(output_path)[[LINEAR[0]]], expected.predictions(), rtol=1e-9)


@pytest.mark.parametrize("damaged", [slice(4, 3000), slice(-200, None)], ids=["pages", "footer"])
def test_error_names_corrupt_partition(client, monkeypatch, tmp_path, damaged):
    partition = (
        path := write_table(POLICIES[["cost", "x", "region", "age"]], tmp_path, "directory")
    ) / "part.10.parquet"
    data = bytearray(partition.read_bytes())
    data[damaged] = b"\xff" * len(data[damaged])
    partition.write_bytes(data)
    force_streaming(monkeypatch)
    with pytest.raises(ho.InputError, match=r"Cannot read .*part\.10\.parquet.*export it again"):
        ho.compare(LINEAR, path, executor=client)


@pytest.mark.parametrize(
    ("model", "options", "tolerance"), [(LINEAR, {}, 1e-9), ("claims ~ x", POISSON, 1e-7)]
)
def test_result_survives_worker_crash(client, tmp_path, model, options, tolerance):
    read_log_path = tmp_path / "reads"

    def read_partition(start):
        """Read a partition, and kill the worker on the third pass over the second one."""
        if start == 500:
            with read_log_path.open("a") as log:
                log.write(".")
            if read_log_path.read_text() == "...":
                os._exit(1)
        return POLICIES[start : start + 500]

    client.wait_for_workers(2)
    initial_workers = set(client.nthreads())
    frame = dd.from_map(read_partition, [0, 500, 1000], meta=POLICIES[:0])
    actual = ho.compare(model, frame, executor=client, **options)
    assert len(initial_workers - set(client.nthreads())) == 1
    assert_results_equal(actual, ho.compare(model, POLICIES, **options), tolerance)


@pytest.mark.integration
def test_stopped_scheduler_raises(monkeypatch):
    frame = dd.from_pandas(POLICIES, npartitions=2)
    short_timeout = dask.config.set({"distributed.comm.timeouts.connect": "1s"})  # for the cluster's teardown
    with short_timeout, start_cluster(0) as client, ThreadPoolExecutor(1) as pool:
        address = client.scheduler.address
        with pytest.raises(ho.InputError, match="no workers"):
            module.connect(address)
        future = pool.submit(ho.compare, LINEAR, frame, executor=client)
        while not client.cluster.scheduler.tasks and not future.done():
            client.nthreads()
        client.cluster.sync(client.cluster.scheduler.close)
        with pytest.raises(ho.InputError, match="scheduler has stopped"):
            future.result(timeout=15)
        with pytest.raises(ho.InputError, match="scheduler has stopped"):
            ho.compare(LINEAR, frame, executor=client)
        monkeypatch.setattr(module, "CONNECT_SECONDS", 0.2)
        with pytest.raises(ho.InputError, match=f"No Dask scheduler answers at {address}"):
            module.connect(address)


def test_missing_dask_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ho.InputError, match=r"heldout\[dask\]"):
        module.connect("unused")


@pytest.fixture
def mock_client(monkeypatch):
    monkeypatch.setattr("distributed.Client", mock := Mock())
    return mock


@pytest.mark.parametrize(
    "address",
    ["", " ", "host", "tcp://host", "a host:1", "host: 1", ":1", "host:x", "host:65536", "a..b:1", "x://a:1"],
)
def test_malformed_address_raises_before_connecting(address, mock_client, capsys):
    assert main(["compare", "examples/curve.csv", "y ~ x", "--cluster", address]) == 2
    assert "Write tcp://HOST:PORT" in capsys.readouterr().err
    mock_client.assert_not_called()


@pytest.mark.parametrize("address", ["host:8786", "tcp://a-b.example:1", "tcp://[::1]:8786", "ws://host:80"])
def test_valid_address_is_passed_to_dask(address, mock_client):
    assert module.connect(address) is mock_client.return_value


def test_tls_without_certificates_raises(mock_client):
    with pytest.raises(ho.InputError, match="needs certificates"):
        module.connect("tls://host:8786")


@pytest.mark.integration
def test_connection_failure_prints_one_line():
    code = "import heldout.cli, heldout.parallel.connection as c; c.CONNECT_SECONDS = 0.2; exit(heldout.cli.main())"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        arguments = [
            "compare",
            "examples/curve.csv",
            "y ~ x",
            f"--cluster=127.0.0.1:{closed.getsockname()[1]}",
        ]
        process = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    (line,) = process.stderr.splitlines()
    assert process.returncode == 2 and "No Dask scheduler answers" in line


def test_glm_paths_and_negative_binomial_run_on_cluster(client):
    models = [ho.Lasso("claims ~ x + region", [0.05, 0.005]), ho.GLM("claims ~ x", "negative-binomial")]
    actual = ho.compare(models, dd.from_pandas(POLICIES, npartitions=2), executor=client, **POISSON)
    assert is_streamed(actual)
    assert_results_equal(actual, ho.compare(models, POLICIES, **POISSON), 1e-6)
