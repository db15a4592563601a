"""Benchmark `heldout predict` from Parquet to Parquet against pandas and glum, on simulated policies."""

import io
import subprocess
import sys
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from glum import GeneralizedLinearRegressor
from harness import BenchmarkCase, Workload

import heldout as ho
from heldout.cli import main

ROW_COUNT, ROW_GROUP_SIZE, TRAINING_ROW_COUNT = 10_000_000, 1_000_000, 50_000
MAX_RESIDENT_BYTES = 1e9
NUMBERS = ["age", "power", "bonus", "vehicle_age", "density"]
LEVEL_COUNTS = {"fuel": 2, "area": 6, "brand": 11, "region": 22}
LEVELS = {name: [f"level {index:02}" for index in range(count)] for name, count in LEVEL_COUNTS.items()}


def simulate_policies(first_row, row_count):
    rng = np.random.default_rng(first_row)
    columns = {name: rng.integers(18, 90, row_count) for name in NUMBERS}
    columns |= {
        name: pa.array(levels).take(rng.integers(len(levels), size=row_count))
        for name, levels in LEVELS.items()
    }
    years = rng.uniform(0.1, 1, row_count).round(2)
    claims = rng.poisson(years * np.exp(-1 - columns["age"] / 100))
    return pa.table(
        {"policy": np.arange(first_row, first_row + row_count), **columns, "years": years, "claims": claims}
    )


def convert_to_predictors(table):
    return table[NUMBERS].assign(
        **{name: table[name].cat.set_categories(levels) for name, levels in LEVELS.items()}
    )


def predict_with_glum(model, path, output):
    """Read only the columns in use, with the labels as categoricals, which is the fastest way found."""
    table = pd.read_parquet(
        path, columns=["policy", "years", *NUMBERS, *LEVELS], read_dictionary=list(LEVELS)
    )
    predictions = model.predict(convert_to_predictors(table)) * table["years"]
    pd.DataFrame({"policy": table["policy"], "prediction": predictions}).to_parquet(
        output, index=False, use_dictionary=False
    )


def measure_resident_bytes(arguments):
    """Return the peak resident size of the command in a process of its own, sampled every 10 ms."""
    peak_bytes = 0
    with psutil.Popen([sys.executable, "-m", "heldout", *arguments], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.01)
    assert process.returncode == 0
    return peak_bytes


def build_predict():
    directory = TemporaryDirectory()  # it is deleted with the case, whose functions refer to it

    def get_path(name):
        return str(Path(directory.name, name))

    training = simulate_policies(ROW_COUNT, TRAINING_ROW_COUNT)
    with pq.ParquetWriter(get_path("policies.parquet"), training.schema) as writer:
        for first_row in range(0, ROW_COUNT, ROW_GROUP_SIZE):
            writer.write_table(simulate_policies(first_row, ROW_GROUP_SIZE))
    table = training.to_pandas(strings_to_categorical=True)
    formula = f"claims ~ {' + '.join([*NUMBERS, *LEVELS])}"
    ho.save_model(ho.fit_model(formula, table, family="poisson", exposure="years"), get_path("model.json"))
    peer = GeneralizedLinearRegressor(family="poisson", alpha=0, drop_first=True, gradient_tol=1e-10)
    peer.fit(convert_to_predictors(table), table["claims"] / table["years"], sample_weight=table["years"])
    arguments = ["predict", get_path("model.json"), get_path("policies.parquet"), "--keep-columns", "policy"]
    arguments += ["--output", get_path("heldout.parquet")]

    def check_outputs(status):
        assert status == 0
        actual, expected = (pd.read_parquet(get_path(name)) for name in ("heldout.parquet", "glum.parquet"))
        np.testing.assert_array_equal(actual["policy"], expected["policy"])
        np.testing.assert_allclose(actual["prediction"], expected["prediction"], rtol=1e-6)
        peak_bytes = measure_resident_bytes(arguments)
        print(f"heldout predict: peak resident size {peak_bytes / 1e6:.0f} MB", file=sys.stderr)
        assert peak_bytes < MAX_RESIDENT_BYTES

    def run_command():
        with redirect_stdout(io.TextIOWrapper(io.BytesIO())):
            return main(arguments)

    return BenchmarkCase(
        run_command,
        lambda: predict_with_glum(peer, get_path("policies.parquet"), get_path("glum.parquet")),
        check=check_outputs,
    )


WORKLOADS = [
    Workload(
        "predict",
        "`heldout predict`, a GLM, 10,000,000 simulated rows, Parquet to Parquet",
        "pandas and glum",
        2,
        build_predict,
    )
]
