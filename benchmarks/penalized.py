"""Benchmark ridge and the lasso on simulated data, and count models on the Belgian motor policies."""

import atexit
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import tabmat
from glum import GeneralizedLinearRegressor, NegativeBinomialDistribution
from harness import BenchmarkCase, Workload, find_data_file, get_test_errors
from scipy.special import digamma, polygamma
from sklearn.linear_model import LassoCV, RidgeCV
from sklearn.metrics import mean_poisson_deviance
from sklearn.model_selection import PredefinedSplit

import heldout as ho


def simulate_data(row_count=100_000, column_count=200):
    """Return X and y. Adjacent columns have a correlation of 0.5, and a fifth of the slopes are nonzero."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, column_count + 1))
    x = x[:, 1:] + x[:, :-1]
    slopes = rng.normal(size=column_count) * (rng.random(column_count) < 0.2)
    return x, x @ slopes + rng.normal(0, 5, row_count)


def build_ridge():
    (x, y), penalties = simulate_data(), np.geomspace(1e-2, 1e6, 100)
    model = ho.Ridge(penalty=penalties, standardize=False)
    return BenchmarkCase(
        lambda: get_test_errors(ho.compare(model, (x, y), cv="loo")),
        lambda: RidgeCV(penalties, gcv_mode="svd", store_cv_results=True).fit(x, y).cv_results_.mean(axis=0),
        1e-9,
        x.nbytes,
    )


def build_lasso():
    (x, y), penalties = simulate_data(), np.geomspace(5, 5e-3, 100)
    folds = np.random.default_rng(1).permutation(len(y)) % 10
    model = ho.Lasso(penalty=penalties, standardize=False)
    return BenchmarkCase(
        lambda: get_test_errors(ho.compare(model, (x, y), cv=folds)),
        lambda: (
            LassoCV(alphas=penalties, cv=PredefinedSplit(folds), n_jobs=2).fit(x, y).mse_path_.mean(axis=1)
        ),
        1e-3,  # LassoCV uses its default tolerance, at which it is fastest
        x.nbytes,
    )


BELGIAN_NUMBERS = ["ageph", "power"]
BELGIAN_FACTORS = ["bm", "agec", "coverage", "sex", "fuel", "use", "fleet"]
BELGIAN_TERMS = " + ".join([*BELGIAN_NUMBERS, *(f"factor({name})" for name in BELGIAN_FACTORS)])
BELGIAN_OPTIONS = {"family": "poisson", "exposure": "expo", "cv": "column:fold"}


def start_cv_glmnet(table, l1_ratio):
    """Start R on `table`, and return a function from penalties to cv.glmnet's test errors."""
    with tempfile.TemporaryDirectory() as directory:
        table.to_csv(path := Path(directory, "table.csv"), index=False)
        script = Path(__file__).with_name("cv_glmnet.R")
        command = ["Rscript", script, path, f"~ {BELGIAN_TERMS}", str(l1_ratio)]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        atexit.register(process.communicate)  # R exits when its input closes
        assert process.stdout.readline() == "ready\n"

    def run_cv_glmnet(penalties):
        print(*penalties, file=process.stdin, flush=True)
        return np.array(process.stdout.readline().split(), float)

    return run_cv_glmnet


def build_poisson_path(l1_ratio):
    if (path := find_data_file("beMTPL97.parquet")) is None or not shutil.which("Rscript"):
        return None
    table, formula = pd.read_parquet(path), f"nclaims ~ {BELGIAN_TERMS}"
    penalties = np.geomspace(0.025, 2.5e-6, 50) / max(l1_ratio, 1e-3)  # about glmnet's default range
    # Ridge's penalty is on the total deviance, and glmnet's on the mean in a training set of nine folds.
    model = (
        ho.Lasso(formula, penalties) if l1_ratio else ho.Ridge(formula, 0.9 * table.expo.sum() * penalties)
    )
    run_cv_glmnet = start_cv_glmnet(table, l1_ratio)
    return BenchmarkCase(
        lambda: get_test_errors(ho.compare(model, table, **BELGIAN_OPTIONS)),
        lambda: run_cv_glmnet(penalties),
        1e-4,  # cv.glmnet keeps its default tolerance
    )


def estimate_theta(counts, means, theta):
    """Return the maximum-likelihood θ by Newton's method from `theta`, as MASS's theta.ml does."""
    distinct_counts, frequencies = np.unique(counts, return_counts=True)
    for _ in range(25):
        ratios = (counts + theta) / (means + theta)
        score = frequencies @ (digamma(distinct_counts + theta) - digamma(theta))
        score += np.sum(1 - np.log1p(means / theta) - ratios)
        information = frequencies @ (polygamma(1, theta) - polygamma(1, distinct_counts + theta))
        information += np.sum((2 - ratios) / (means + theta) - 1 / theta)
        theta += (step := score / information)
        if abs(step) < 1e-6 * theta:
            break
    return theta


def compute_glum_negative_binomial_error(x, counts, exposure, folds):
    """Alternate warm-started glum fits with θ's in each fold, and return the held-out Poisson deviance."""
    model, theta = GeneralizedLinearRegressor(alpha=0, warm_start=True), 1.0
    rates = np.empty(len(counts))
    for fold in np.unique(folds):
        train, test = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
        x_train, offset, previous_theta = x[train, :], np.log(exposure[train]), np.inf
        while abs(theta - previous_theta) > 1e-4 * theta:
            model.set_params(family=NegativeBinomialDistribution(1 / theta))
            means = model.fit(x_train, counts[train], offset=offset).predict(x_train, offset=offset)
            previous_theta, theta = theta, estimate_theta(counts[train], means, theta)
        rates[test] = model.predict(x[test, :])
    return mean_poisson_deviance(counts / exposure, rates, sample_weight=exposure)


def build_negative_binomial():
    if (path := find_data_file("beMTPL97.parquet")) is None:
        return None
    table = pd.read_parquet(path)
    numbers = [*BELGIAN_NUMBERS, *BELGIAN_FACTORS[:2]]
    factors = BELGIAN_FACTORS[2:]
    terms = [*numbers, *(f"factor({name})" for name in factors)]
    model = ho.GLM(f"nclaims ~ {' + '.join(terms)}", family="negative-binomial")
    x = tabmat.from_df(table[numbers].astype(float).join(table[factors].astype("category")), drop_first=True)
    columns = table.nclaims.to_numpy(float), table.expo.to_numpy(), table.fold.to_numpy()
    return BenchmarkCase(
        lambda: get_test_errors(ho.compare(model, table, **BELGIAN_OPTIONS)),
        lambda: [compute_glum_negative_binomial_error(x, *columns)],
        1e-6,
    )


WORKLOADS = [
    Workload("ridge", "Ridge, 100 penalties, leave-one-out, 100,000 × 200", "`RidgeCV`", 15, build_ridge),
    Workload("lasso", "Lasso, 100 penalties, 10-fold, 100,000 × 200", "`LassoCV`", 5, build_lasso),
    Workload(
        "poisson-lasso",
        "Poisson lasso, 50 penalties, 10-fold, 163,212 Belgian policies",
        "`cv.glmnet`",
        3,
        lambda: build_poisson_path(1),
    ),
    Workload("poisson-ridge", "Poisson ridge, the same", "`cv.glmnet`", 3, lambda: build_poisson_path(0)),
    Workload(
        "negative-binomial",
        "Negative binomial GLM, 10-fold, the same policies",
        "glum",
        5,
        build_negative_binomial,
    ),
]
