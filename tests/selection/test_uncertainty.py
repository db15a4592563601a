"""Intervals, verdicts and choices, through `compare`. All data are simulated."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.signal import lfilter
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import ShuffleSplit, TimeSeriesSplit

import heldout as ho
from heldout.inference.intervals import compute_mean_interval
from heldout.inference.moments import Moments

FORTY_FORMULAS = [f"y ~ x{index}" for index in range(40)]


@pytest.fixture(scope="module")
def series():
    a, b, noise = lfilter([0.3], [1, -0.95], np.random.default_rng(0).normal(size=(3, 600)))
    return pd.DataFrame({"t": np.arange(600), "a": a, "b": b, "y": a + b + noise})


@pytest.fixture(scope="module")
def noise():
    rng = np.random.default_rng(0)
    return rng.normal(size=(30, 40)), rng.normal(size=30)


def compute_block_interval(error, block_errors):
    half_width = stats.t.ppf(0.975, len(block_errors) - 1) * stats.sem(block_errors)
    return error * np.exp(np.array([-1, 1]) * half_width / error)


@pytest.mark.parametrize("cv", ["time:t", TimeSeriesSplit(5), list(TimeSeriesSplit(5).split(range(600)))])
def test_time_split_uses_blocks_as_units(series, cv):
    result = ho.compare(["y ~ a", "y ~ b"], series, cv=cv)
    best, rival = sorted(result.candidates, key=lambda candidate: candidate.test_error)
    expected = compute_block_interval(best.test_error, best.fold_errors)
    assert best.interval == pytest.approx(expected + np.array([0, result.selection_bias]))
    assert rival.interval == pytest.approx(compute_block_interval(rival.test_error, rival.fold_errors))
    block_se = stats.sem(np.subtract(rival.fold_errors, best.fold_errors))
    assert rival.difference_se == pytest.approx(
        np.hypot(block_se, 2 * (best.test_error + rival.test_error) / 500)
    )


def test_time_split_merges_many_short_periods(series):
    best = ho.compare("y ~ a", series, cv=TimeSeriesSplit(20)).best
    block_errors = np.reshape(best.fold_errors, (10, 2)).mean(axis=1)
    assert best.interval == pytest.approx(compute_block_interval(best.test_error, block_errors))


def test_time_split_interval_is_never_narrower_than_that_of_the_rows():
    table = {"t": np.arange(120) // 20, "y": np.tile(np.arange(20.0), 6)}
    best = ho.compare("y ~ 1", table, cv="time:t").best
    losses = np.tile((np.arange(20.0) - 9.5) ** 2, 5)
    assert best.interval == pytest.approx(
        compute_mean_interval(Moments.from_losses(losses[None], None), np.ones(1), 0.95)[0]
    )


def test_time_split_with_few_periods_has_a_note(series):
    assert "only 2 periods" in " ".join(
        ho.compare("y ~ a", series.assign(t=series.t // 200), cv="time:t").notes
    )
    assert "period" not in " ".join(ho.compare("y ~ a", series, cv="time:t").notes)


def test_nested_interval_of_one_candidate_uses_time_blocks(series):
    result = ho.compare("y ~ a", series, cv="time:t", nested=True)
    assert result.nested.interval == pytest.approx(result.best.interval)


def test_time_split_interval_of_a_signed_loss_is_symmetric(series):
    loss = ho.Loss("shifted", lambda y, prediction: (y - prediction) ** 2 - 100)
    best = ho.compare("y ~ a", series, cv="time:t", loss=loss).best
    expected = stats.t.interval(0.95, 4, best.test_error, stats.sem(best.fold_errors))
    assert best.interval == pytest.approx(expected)


def test_selection_bias_raises_only_the_upper_limit_of_the_best(noise):
    result = ho.compare(FORTY_FORMULAS, noise, cv="loo")
    single_result = ho.compare(result.best.label, noise, cv="loo")
    assert single_result.selection_bias == 0 < result.selection_bias == result.to_dict()["selection_bias"]
    assert result.best.test_error == pytest.approx(single_result.best.test_error)
    assert result.best.interval == pytest.approx(
        np.add(single_result.best.interval, [0, result.selection_bias])
    )
    reordered = ho.compare(FORTY_FORMULAS[::-1], noise, cv="loo")
    assert reordered.selection_bias == pytest.approx(result.selection_bias)


def test_text_states_the_corrected_error_only_where_it_matters(noise, series):
    result = ho.compare(FORTY_FORMULAS, noise, cv="loo")
    stated_error = re.search(r"is about ([\d.]+)\. ", " ".join(str(result).split()))[1]
    assert float(stated_error) == pytest.approx(result.best.test_error + result.selection_bias, abs=1e-3)
    assert "optimistic" not in str(ho.compare("y ~ b + poly(a, 1..3)", series))


def test_exact_fits_have_no_selection_bias_and_tie():
    x = np.arange(30.0)
    result = ho.compare("y ~ poly(x, 1..3)", {"x": x, "y": np.zeros(30)})
    assert result.selection_bias == 0 and result.best.interval == (0, 0)
    assert [candidate.verdict for candidate in result.candidates] == ["best", "tied", "tied"]


@pytest.mark.parametrize(
    ("model", "is_smooth"),
    [
        ("y ~ x", True),
        ("ridge(penalty=1): y ~ x", True),
        ("ridge(penalty=0): y ~ x", True),
        ("knn(k=20): y ~ x", False),
    ],
)
def test_se_inflation_follows_the_optimism_of_smooth_models(model, is_smooth):
    rng = np.random.default_rng(0)
    x = rng.normal(size=100)
    y = rng.poisson(np.exp(1 + x / 2)) + 1
    result = ho.compare(model, {"x": x, "y": y}, family="poisson")
    best, mu = result.best, result.predictions().iloc[:, 0].to_numpy()
    losses = 2 * (y * np.log(y / mu) - y + mu)
    inflation = np.sqrt(2 * np.sqrt(best.test_error / best.train_error) - 1) if is_smooth else 1.25
    assert best.interval == pytest.approx(
        compute_mean_interval(Moments.from_losses(losses[None], None), np.array([inflation]), 0.95)[0]
    )


def test_heavy_tailed_squared_errors_have_a_note():
    rng = np.random.default_rng(0)
    table = {"x": rng.normal(size=500), "y": rng.lognormal(0, 1.5, 500), "z": rng.normal(size=500)}
    assert any("dominate" in note for note in ho.compare("y ~ x", table).notes)
    assert not any("dominate" in note for note in ho.compare("y ~ x", table, loss="mae").notes)
    assert not any("dominate" in note for note in ho.compare("z ~ x", table).notes)


def test_simplest_skips_a_worse_candidate_within_one_se():
    rng = np.random.default_rng(0)
    x = rng.normal(size=20_000)
    result = ho.compare("y ~ poly(x, 1..3)", {"x": x, "y": x + 0.05 * x**2 + rng.normal(size=len(x))})
    line = result.candidates[0]
    assert line.verdict == "worse" and line.difference < stats.sem(result.best.fold_errors)
    assert result.simplest.setting["degree"] == 2


@pytest.mark.parametrize(("seed", "expected_penalty"), [(0, 0.2944375), (1, 0.3372825), (2, 0.257035)])
def test_simplest_under_weighted_leave_one_out_equals_glmnets(seed, expected_penalty):
    """The expected values are lambda.1se of R's cv.glmnet, with one fold for each row."""
    rng = np.random.default_rng(seed)
    x, w = rng.normal(size=(50, 5)), rng.lognormal(size=50)
    y = x[:, 0] + 0.5 * x[:, 1] + rng.normal(size=50)
    result = ho.compare(ho.Lasso(penalty=np.geomspace(1, 0.005, 40)), (x, y), cv="loo", weights=w)
    assert result.simplest.setting["penalty"] == pytest.approx(expected_penalty)


@pytest.mark.parametrize(
    "model",
    [
        "y ~ poly(a, 1..3)",
        "y ~ ns(a, 3)",
        "log(cost) ~ a",
        "glm(family=gamma): cost ~ a",
        ho.Ridge("y ~ a + b", penalty=[0, 5]),
        "lasso(penalty=0.1): y ~ a + b",
        "tree(depth=3): y ~ a",
        "knn(k=3): y ~ a",
        ho.Estimator(LinearRegression(), "y ~ a"),
    ],
    ids=str,
)
def test_validation_set_train_error_is_that_of_the_scored_fit(series, model):
    table = series.head(80).assign(cost=lambda rows: np.exp(rows.y))
    result = ho.compare(model, table, cv="holdout:0.5")
    is_training = result.predictions().iloc[:, 0].isna()
    expected = ho.compare(model, table[is_training], test=table[~is_training])
    for candidate in (*expected.candidates, expected.baseline):
        assert result[candidate.label].train_error == pytest.approx(candidate.train_error)


def test_repeated_validation_sets_average_their_train_errors(series):
    splitter = ShuffleSplit(3, train_size=0.2, test_size=0.2, random_state=0)
    errors = [series.y.iloc[train].var(ddof=0) for train, _ in splitter.split(series)]
    assert ho.compare("y ~ 1", series, cv=splitter).best.train_error == pytest.approx(np.mean(errors))


def test_steps_of_a_validation_set_distinguish_both_training_errors(series):
    result = ho.compare("y ~ a", series, cv="holdout:0.5")
    text = " ".join(str(result.steps()).split())
    assert (
        f"/ 600 = {result.best.rss / 600:.6g}" in text and f"{result.best.train_error:.6g}, is from" in text
    )


@pytest.mark.slow
def test_many_models_show_the_leaders_and_count_the_rest(noise, tmp_path):
    result = ho.compare(FORTY_FORMULAS, noise)
    leaders = sorted(result.candidates, key=lambda candidate: candidate.test_error)[:12]
    labels = [" ".join(line.split()[:3]) for line in str(result).splitlines() if line.startswith("  y ~")]
    assert labels[:12] == labels[12:24] == [candidate.label for candidate in leaders]
    result.report(tmp_path / "report.html")
    assert "28 more models" in str(result) and "28 more models" in (tmp_path / "report.html").read_text(
        "utf-8"
    )


def test_compare_folds_allows_for_the_number_of_candidates():
    errors = dict(
        enumerate(10 + np.random.default_rng(0).normal(size=(30, 10)) + np.linspace(0, 2, 30)[:, None])
    )
    result = ho.compare_folds(errors)
    t = stats.t.ppf(0.975, 9)
    tied = [c for c in result.candidates if c.verdict == "tied" and c.difference > t * c.difference_se]
    assert (
        tied
        and ho.compare_folds({0: result.best.fold_errors, 1: tied[0].fold_errors})["1"].verdict == "worse"
    )
    assert result.selection_bias > 0 and "raised from 2.26216" in " ".join(str(result.steps()).split())
