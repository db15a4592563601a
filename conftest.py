"""Run the whole suite on every core, and a selection of tests in one process."""

import os

import pytest


def pytest_xdist_auto_num_workers(config):
    is_whole_suite = config.args_source != pytest.Config.ArgsSource.ARGS and not config.option.keyword
    return None if is_whole_suite else 0


def pytest_configure(config):
    # The workers inherit these limits. Integration tests need the defaults, as they check heldout's own limits.
    if config.option.numprocesses and config.option.markexpr != "integration":
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_itemcollected(item):
    if {"browser", "client"} & set(getattr(item, "fixturenames", ())):  # Chromium, or a Dask cluster
        item.add_marker("integration")
