"""Poisson additive models of motor claims against mgcv's bam, which gets the same knots in each fold."""

import atexit
import json
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import BenchmarkCase, Workload, find_data_file

import heldout as ho
from heldout.formula.smooths import DEFAULT_KNOT_COUNT, SmoothBasis
from heldout.numerics.splines import select_knots

PEER_FOLD_COUNT = 2  # the peer is timed on these folds, and its time is scaled to all


def start_bam(table, numbers, random_effects, factors):
    """Start R on `table`, and return a function that gives bam's test errors in the first folds."""
    knots, probabilities = {}, SmoothBasis().quantile_probabilities
    for fold in np.unique(table.fold)[:PEER_FOLD_COUNT]:
        quantiles = table.loc[table.fold != fold, numbers].quantile(probabilities, interpolation="lower")
        knots[str(fold)] = {name: select_knots(quantiles[name], DEFAULT_KNOT_COUNT) for name in numbers}
    terms = [f"s({name}, bs='cr', k={DEFAULT_KNOT_COUNT})" for name in numbers]
    terms += [*(f"s({name}, bs='re')" for name in random_effects), *factors, "offset(log(exposure))"]
    with tempfile.TemporaryDirectory() as directory:
        table_path, knots_path = Path(directory, "table.csv"), Path(directory, "knots.json")
        labels = {name: "level " + table[name].astype(str) for name in [*random_effects, *factors]}
        table[["count", "exposure", "fold", *numbers]].assign(**labels).to_csv(table_path, index=False)
        knots_path.write_text(json.dumps(knots))
        script, formula = Path(__file__).with_name("bam.R"), f"count ~ {' + '.join(terms)}"
        command = ["Rscript", script, table_path, formula, knots_path]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        atexit.register(process.communicate)  # R exits when its input closes
        assert process.stdout.readline() == "ready\n"

    def run_bam():
        print("fit", file=process.stdin, flush=True)
        return np.array(process.stdout.readline().split(), float)

    return run_bam


def build_gam(file_name, count, exposure, numbers, random_effects, factors=(), log_columns=()):
    if (path := find_data_file(file_name)) is None or not shutil.which("Rscript"):
        return None
    table = pd.read_parquet(path).rename(columns={count: "count", exposure: "exposure"})
    table = table.assign(**{name: np.log(table[name]) for name in log_columns})
    terms = [
        *map("s({})".format, numbers),
        *map("re({})".format, random_effects),
        *map("factor({})".format, factors),
    ]

    def run_heldout():
        options = {"family": "poisson", "exposure": "exposure", "cv": "column:fold"}
        return ho.compare(f"count ~ {' + '.join(terms)}", table, **options).best.fold_errors[:PEER_FOLD_COUNT]

    return BenchmarkCase(
        run_heldout,
        start_bam(table, numbers, random_effects, factors),
        1e-4,  # bam rounds numbers to 1,000 values, and approximates the restricted likelihood
        peer_scale=table.fold.nunique() / PEER_FOLD_COUNT,
        allowed_bytes=1e9,
    )


PEER_NAME = f"mgcv's `bam(discrete=TRUE, nthreads=2)`, scaled from {PEER_FOLD_COUNT} folds"
WORKLOADS = [
    Workload(
        "french-gam",
        "French GAM, 10-fold, 678,000 policies: five `s()` and four `re()`",
        PEER_NAME,
        10,
        partial(
            build_gam,
            "freMTPL2freq.parquet",
            "ClaimNb",
            "Exposure",
            ["VehPower", "VehAge", "DrivAge", "BonusMalus", "Density"],
            ["Area", "VehBrand", "VehGas", "Region"],
            log_columns=["Density"],
        ),
    ),
    Workload(
        "belgian-gam",
        "Belgian GAM, 10-fold, 163,000 policies: four `s()`, `re()` of 583 postcodes, five factors",
        PEER_NAME,
        10,
        partial(
            build_gam,
            "beMTPL97.parquet",
            "nclaims",
            "expo",
            ["ageph", "bm", "power", "agec"],
            ["postcode"],
            ["coverage", "sex", "fuel", "use", "fleet"],
        ),
    ),
]
