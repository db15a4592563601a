"""Benchmark least squares on simulated data."""

import numpy as np
from cvmatrix.cvmatrix import CVMatrix
from harness import BenchmarkCase, Workload, get_test_errors
from sklearn.linear_model import RidgeCV

import heldout as ho


def simulate_data(row_count, column_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, column_count))
    return x, x @ rng.normal(size=column_count) + rng.normal(size=row_count)


def compute_cvmatrix_error(x, y, folds):
    cv_matrix = CVMatrix(center_X=True, center_Y=True, scale_X=False, scale_Y=False, copy=False)
    cv_matrix.fit(x, y[:, None])
    total = 0.0
    for fold in range(folds.max() + 1):
        test_indices = np.flatnonzero(folds == fold)
        (xx, xy), (x_mean, _, y_mean, _) = cv_matrix.training_XTX_XTY(test_indices)
        slopes = np.linalg.solve(xx, xy)
        total += np.square(
            y[test_indices, None] - x[test_indices] @ slopes - (y_mean - x_mean @ slopes)
        ).sum()
    return total / len(y)


def compute_ridge_cv_error(x, y):
    return -RidgeCV(alphas=[1e-9]).fit(x, y).best_score_


def build_k_fold(row_count=1_000_000, column_count=50):
    x, y = simulate_data(row_count, column_count)
    folds = np.random.default_rng(1).permutation(len(y)) % 10
    return BenchmarkCase(
        lambda: get_test_errors(ho.compare(ho.Linear(), (x, y), cv=folds)),
        lambda: [compute_cvmatrix_error(x, y, folds)],
        1e-9,
        x.nbytes,
    )


def build_leave_one_out(row_count=1_000_000, column_count=50):
    x, y = simulate_data(row_count, column_count)
    return BenchmarkCase(
        lambda: get_test_errors(ho.compare(ho.Linear(), (x, y), cv="loo")),
        lambda: [compute_ridge_cv_error(x, y)],
        1e-9,
        x.nbytes,
    )


def build_polynomial_path(row_count, max_degree):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, row_count)
    y = np.sin(4 * x) + rng.normal(0, 0.3, row_count)

    def run_peer():
        basis = np.polynomial.chebyshev.chebvander(x, max_degree)
        return [compute_ridge_cv_error(basis[:, 1 : degree + 1], y) for degree in range(1, max_degree + 1)]

    return BenchmarkCase(
        lambda: get_test_errors(ho.compare(f"y ~ poly(x, 1..{max_degree})", {"x": x, "y": y}, cv="loo")),
        run_peer,
    )


WORKLOADS = [
    Workload("k-fold", "Least squares, 10-fold, 1,000,000 × 50", "cvmatrix", 3, build_k_fold),
    Workload("loo", "Least squares, leave-one-out, 1,000,000 × 50", "`RidgeCV`", 2, build_leave_one_out),
    Workload(
        "k-fold-64",
        "Least squares, 10-fold, 700,000 × 64",
        "cvmatrix",
        3.5,
        lambda: build_k_fold(700_000, 64),
    ),
    Workload(
        "loo-40",
        "Least squares, leave-one-out, 1,300,000 × 40",
        "`RidgeCV`",
        3,
        lambda: build_leave_one_out(1_300_000, 40),
    ),
    Workload(
        "degrees",
        "Degrees 1 to 20, leave-one-out, 1,000,000 rows",
        "`RidgeCV` per degree",
        10,
        lambda: build_polynomial_path(1_000_000, 20),
    ),
    Workload(
        "small-degrees",
        "Degrees 1 to 10, leave-one-out, 3,000 rows",
        "`RidgeCV` per degree",
        2,
        lambda: build_polynomial_path(3_000, 10),
    ),
]
