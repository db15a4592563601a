"""Benchmark frequency times severity on the Belgian motor policies against warm-started glum."""

import numpy as np
import pandas as pd
from glms import make_matrix_builder
from glum import GeneralizedLinearRegressor
from harness import BenchmarkCase, Workload, find_data_file, get_test_errors
from sklearn.metrics import mean_tweedie_deviance

import heldout as ho

NUMBERS = ["ageph", "bm", "power", "agec"]
FACTORS = ["coverage", "sex", "fuel", "use", "fleet"]


def compute_glum_error(table):
    """Return the cross-validated Tweedie deviance of glum's two fits, at its default tolerance."""
    x = make_matrix_builder(table[NUMBERS].to_numpy(float), table[FACTORS])(np.empty((len(table), 0)))
    counts, costs, years, folds = (
        table[name].to_numpy(float) for name in ("nclaims", "amount", "expo", "fold")
    )
    frequency, severity = (
        GeneralizedLinearRegressor(family=family, alpha=0, warm_start=True) for family in ("poisson", "gamma")
    )
    predictions = np.empty(len(table))
    for fold in np.unique(folds):
        train, test = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
        claims, x_test = train[counts[train] > 0], x[test, :]
        frequency.fit(x[train, :], counts[train] / years[train], sample_weight=years[train])
        severity.fit(x[claims, :], costs[claims] / counts[claims], sample_weight=counts[claims])
        predictions[test] = frequency.predict(x_test) * severity.predict(x_test)
    return mean_tweedie_deviance(costs / years, predictions, sample_weight=years, power=1.5)


def build_frequency_severity():
    if (path := find_data_file("beMTPL97.parquet")) is None:
        return None
    table = pd.read_parquet(path).astype(dict.fromkeys(FACTORS, "category"))
    terms = " + ".join(NUMBERS + FACTORS)
    model = ho.FrequencySeverity(f"nclaims ~ {terms}", f"amount ~ {terms}")
    options = {"family": "tweedie:1.5", "exposure": "expo", "cv": "column:fold"}
    return BenchmarkCase(
        lambda: get_test_errors(ho.compare(model, table, **options)),
        lambda: [compute_glum_error(table)],
        1e-5,
    )


WORKLOADS = [
    Workload(
        "frequency-severity",
        "Frequency × severity, 10-fold, 163,212 policies",
        "glum",
        5,
        build_frequency_severity,
    )
]
