import threading

import numpy as np
import pandas as pd
import pytest
from policy_data import assert_results_equal
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import heldout as ho
from heldout.data.dataset import Dataset
from heldout.models.base import ModelTags
from heldout.models.irls.penalized.path import GLMPathSolver


def simulate_wide_table(row_count=30, column_count=40):
    """Simulate a wide table with a constant column and a singleton level."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        rng.normal(5, rng.uniform(0.1, 10, column_count), (row_count, column_count))
    ).add_prefix("x")
    return table.assign(
        g=["z", *rng.choice(list("abc"), row_count - 1)], same=3.0, w=rng.uniform(0.5, 2, row_count)
    )


@pytest.mark.slow
@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("formula", ["y ~ .", "y ~ 0 + . + ns(x3, 3)"])
@pytest.mark.parametrize(
    ("family", "y", "offset"),
    [
        ("binomial", [0, 1, 1], ""),
        ("poisson", [0, 2, 1, 5], " + offset(x1 / 20)"),
        ("poisson", [1, *[0] * 29], ""),
        ("multinomial", list("uvwv"), ""),
    ],
    ids=["binomial", "offset", "one claim", "multinomial"],
)
def test_row_space_fit_matches_full_design_fit(monkeypatch, family, y, offset, formula, standardize):
    model = ho.Ridge(formula + offset, penalty=[30, 0.5], standardize=standardize)
    table = simulate_wide_table().assign(y=np.resize(y, 30))
    options = {"family": family, "weights": "w", "cv": 3}
    actual = ho.compare(model, table, **options)
    monkeypatch.setattr(Dataset, "is_wide", False)
    expected = ho.compare(model, table, **options)
    assert [(a.route, b.route) for a, b in zip(actual.candidates, expected.candidates, strict=True)] == [
        ("refit", "exact")
    ] * 2
    for candidate in actual.candidates:
        object.__setattr__(candidate, "route", "exact")
    assert_results_equal(actual, expected, 1e-6)


def test_very_wide_ridge_glm_matches_sklearn():
    rng = np.random.default_rng(1)
    x, y, folds = rng.normal(size=(24, 7000)), np.resize([0, 1], 24), np.resize([0, 1, 2], 24)
    actual = ho.compare(ho.Ridge(penalty=50), (x, y), family="binomial", loss="brier", cv=folds)
    reference = make_pipeline(StandardScaler(), LogisticRegression(C=1 / 50, tol=1e-12, solver="newton-cg"))
    probabilities = cross_val_predict(reference, x, y, cv=PredefinedSplit(folds), method="predict_proba")[
        :, 1
    ]
    assert actual.best.test_error == pytest.approx(np.mean((probabilities - y) ** 2), rel=1e-6)
    slopes = reference.fit(x, y)[1].coef_[0] / reference[0].scale_
    np.testing.assert_allclose(list(actual.best.coefficients.values())[1:], slopes, atol=1e-8)


@pytest.mark.parametrize("std", [0, 1e-3])
def test_ridge_glm_scales_near_constant_column_without_intercept(std):
    rng = np.random.default_rng(2)
    x, y = np.column_stack([0.7 + std * rng.normal(size=50), rng.normal(size=50)]), rng.integers(0, 2, 50)
    table = pd.DataFrame(x, columns=["a", "b"]).assign(y=y, w=rng.uniform(0.5, 2, 50))
    variances = np.cov(x.T, aweights=table.w, bias=True).diagonal()
    scales = np.sqrt(np.where([std, 1], variances, 1))
    reference = LogisticRegression(C=1 / 20, fit_intercept=False, tol=1e-12, solver="newton-cholesky")
    expected = reference.fit(x / scales, y, table.w).coef_[0] / scales
    actual = ho.compare(ho.Ridge("y ~ 0 + a + b", penalty=20), table, weights="w", family="binomial").best
    np.testing.assert_allclose(list(actual.coefficients.values()), expected, rtol=1e-7)


def test_ridge_glm_on_constant_columns_matches_baseline():
    actual = ho.compare(ho.Ridge(penalty=1), (np.ones((4, 6)), np.arange(1, 5)), family="poisson", cv=2)
    assert actual.best.test_error == pytest.approx(actual.baseline.test_error)


@pytest.mark.parametrize("cv", [3, "loo"])
def test_zero_penalty_does_not_leak_held_out_rows(cv):
    rng = np.random.default_rng(3)
    data = rng.normal(size=(64, 70)), rng.gamma(2, 1, 64)
    zero_penalty, small_penalty = (
        ho.compare(ho.Ridge(penalty=penalty), data, family="gamma", cv=cv).best for penalty in (0, 1e-4)
    )
    assert zero_penalty.test_error == pytest.approx(small_penalty.test_error, rel=0.01)
    assert zero_penalty.test_error > 1


def test_loo_on_slightly_wide_data_warm_starts_from_full_fit(monkeypatch):
    table = simulate_wide_table(64, 70).assign(y=np.resize([0, 1, 1], 64))
    model = ho.Ridge("y ~ .", penalty=3)
    actual = ho.compare(model, table, cv="loo", loss="log-loss").best
    monkeypatch.setattr(GLMPathSolver, "shortcut", lambda *_: None)
    assert actual.route == "exact"
    assert actual.test_error == pytest.approx(
        ho.compare(model, table, cv="loo", loss="log-loss").best.test_error
    )


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_zero_penalty_fails_under_separation(family):
    table = simulate_wide_table().assign(y=np.resize([0, 1, 1], 30))
    reason = ho.compare(ho.Ridge("y ~ .", penalty=[0, 1]), table, family=family, cv=3).candidates[0].reason
    assert reason == "The fit did not converge. With more columns than rows, use a larger penalty."


@pytest.mark.parametrize("safe", [False, True])
def test_refit_uses_threads_only_if_thread_safe(monkeypatch, safe):
    threads = set()

    class RecordingRidge(ho.Ridge):
        tags = ModelTags(thread_safe=safe)

        def shortcut(self, dataset, folds):
            return None

        def fit(self, data):
            threads.add(threading.current_thread())
            return super().fit(data)

    monkeypatch.setattr("heldout.parallel.threads.get_core_count", lambda: 2)
    rng = np.random.default_rng(4)
    ho.compare(RecordingRidge(penalty=1), (rng.normal(size=(40, 600)), rng.normal(size=40)), cv=4)
    assert (threads != {threading.current_thread()}) == safe
