"""Benchmark GLMs on the French motor policies against warm-started glum on a prebuilt tabmat matrix."""

import numpy as np
import pandas as pd
import tabmat
from glum import GeneralizedLinearRegressor
from harness import BenchmarkCase, Workload, find_data_file, get_test_errors
from peers import build_natural_spline
from sklearn.metrics import log_loss, mean_tweedie_deviance

import heldout as ho

FACTORS = ["Area", "VehPower", "VehBrand", "VehGas", "Region"]
TERMS = "Area + C(VehPower) + VehBrand + VehGas + Region + VehAge + BonusMalus + log(Density)"


def compute_glum_error(family, build_design, y, w, folds):
    """Return glum's cross-validated error, at its default tolerance.

    `build_design` maps training row indices to the design matrix of all rows.
    """
    model = GeneralizedLinearRegressor(family=family, alpha=0, warm_start=True)
    predictions = np.empty(len(y))
    for fold in np.unique(folds):
        train, test = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
        x = build_design(train)
        model.fit(x[train, :], y[train], sample_weight=None if w is None else w[train])
        predictions[test] = model.predict(x[test, :])
    if family == "binomial":
        return log_loss(y, predictions)
    return mean_tweedie_deviance(y, predictions, sample_weight=w, power={"poisson": 1, "gamma": 2}[family])


def make_matrix_builder(numeric_columns, factors):
    categoricals = [
        tabmat.CategoricalMatrix(pd.Categorical(column), drop_first=True) for _, column in factors.items()
    ]
    return lambda extra_columns: tabmat.SplitMatrix(
        [tabmat.DenseMatrix(np.column_stack([numeric_columns, extra_columns])), *categoricals]
    )


def build_motor_glm(family="poisson", cv="column:fold", age_term="poly(DrivAge, 2)", level_count=0):
    if (path := find_data_file("freMTPL2freq.parquet")) is None:
        return None
    table, rng = pd.read_parquet(path), np.random.default_rng(0)
    table["Claimed"] = table.ClaimNb > 0
    table["Cost"] = rng.gamma(2, 500 + 5 * table.BonusMalus.to_numpy(float))  # simulated
    if "ns" in age_term:  # fractional ages, so that the knots differ between folds
        table["DrivAge"] = table.DrivAge + rng.random(len(table))
    if level_count:
        table["Region"] = pd.Categorical(rng.integers(0, level_count, len(table)))
    response, y, w = {
        "poisson": ("ClaimNb", (table.ClaimNb / table.Exposure).to_numpy(), table.Exposure.to_numpy()),
        "binomial": ("Claimed", table.Claimed.to_numpy(float), None),
        "gamma": ("Cost", table.Cost.to_numpy(), None),
    }[family]
    options = {"poisson": {"exposure": "Exposure"}, "binomial": {"loss": "log-loss"}}.get(family, {})
    driver_ages = table.DrivAge.to_numpy(float)
    build_matrix = make_matrix_builder(
        np.column_stack([table.VehAge, table.BonusMalus, np.log(table.Density)]), table[FACTORS]
    )
    fixed_matrix = build_matrix(np.column_stack([driver_ages - 45, (driver_ages - 45) ** 2]))

    def build_design(train):
        return (
            build_matrix(build_natural_spline(driver_ages, driver_ages[train], 5))
            if "ns" in age_term
            else fixed_matrix
        )

    def run_peer():
        return [compute_glum_error(family, build_design, y, w, table.fold.to_numpy())]

    def check_close_to_ten_fold(test_errors):
        np.testing.assert_allclose(test_errors, run_peer(), rtol=1e-3)

    return BenchmarkCase(
        lambda: get_test_errors(
            ho.compare(f"{response} ~ {TERMS} + {age_term}", table, cv=cv, family=family, **options)
        ),
        run_peer,
        1e-6,
        check=check_close_to_ten_fold if cv == "loo" else None,
    )


WORKLOADS = [
    Workload("poisson", "Poisson GLM, 10-fold, 678,013 policies, 54 columns", "glum", 5, build_motor_glm),
    Workload(
        "poisson-loo", "The same, leave-one-out", "glum's 10-fold", 2, lambda: build_motor_glm(cv="loo")
    ),
    Workload(
        "logistic", "Logistic GLM, 10-fold, the same policies", "glum", 2, lambda: build_motor_glm("binomial")
    ),
    Workload(
        "gamma", "Gamma GLM, 10-fold, with simulated costs", "glum", 2, lambda: build_motor_glm("gamma")
    ),
    Workload(
        "spline",
        "Poisson GLM, each fold with its own knots",
        "glum",
        2,
        lambda: build_motor_glm(age_term="ns(DrivAge, 5)"),
    ),
    Workload(
        "levels",
        "Poisson GLM, a simulated factor of 1,000 levels",
        "glum",
        2,
        lambda: build_motor_glm(level_count=1000),
    ),
]
