"""Comparisons by a metric, against scikit-learn's metrics on scikit-learn's own predictions."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
from policy_data import force_streaming
from scipy import stats
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GroupKFold, KFold, cross_val_predict, cross_val_score
from sklearn.svm import LinearSVC

import heldout as ho
from heldout.metrics import influence
from heldout.metrics.base import ScoredRows
from heldout.model_selection import GridSearchCV

SPLIT = KFold(5, shuffle=True, random_state=0)


def make_table(row_count=200, seed=0):
    rng = np.random.default_rng(seed)
    x, z, noise = rng.normal(size=(3, row_count))
    table = pd.DataFrame({"x": x, "z": z, "noise": noise, "w": rng.uniform(0.5, 3, row_count)})
    return table.assign(
        y=(1.5 * x + z + rng.logistic(size=row_count) > 1) * 1,
        amount=rng.gamma(4, np.exp(x / 2)),
        grade=np.digitize(x + rng.normal(size=row_count), [-0.5, 0.7]),
        g=np.arange(row_count) // 4,
    )


TABLE = make_table()
X = TABLE[["x", "z"]]


def compute_gini(y, scores, sample_weight):
    return 2 * metrics.roc_auc_score(y, scores, sample_weight=sample_weight) - 1


def compute_cost(y, predicted, sample_weight):
    counts = metrics.confusion_matrix(y, predicted, sample_weight=sample_weight)
    return (counts * [[0, 1], [5, -1]]).sum() / counts.sum()


@pytest.mark.slow
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("loss", "response", "method", "oracle", "greater_is_better"),
    [
        ("auc", "y", "predict_proba", metrics.roc_auc_score, True),
        ("gini", "y", "predict_proba", compute_gini, True),
        ("average-precision", "y", "predict_proba", metrics.average_precision_score, True),
        ("f1", "y", "predict", metrics.f1_score, True),
        ("f1", "grade", "predict", partial(metrics.f1_score, average="macro"), True),
        ("balanced-accuracy", "y", "predict", metrics.balanced_accuracy_score, True),
        ("balanced-accuracy", "grade", "predict", metrics.balanced_accuracy_score, True),
        ([[0, 1], [5, -1]], "y", "predict", compute_cost, False),
        ("cost:0,1;5,-1", "y", "predict", compute_cost, False),
        ({1: {1: -1, 0: 5}, 0: {0: 0, 1: 1}}, "y", "predict", compute_cost, False),
        ("rmse", "amount", "predict", metrics.root_mean_squared_error, False),
        ("mape", "amount", "predict", metrics.mean_absolute_percentage_error, False),
        ("pinball:0.9", "amount", "predict", partial(metrics.mean_pinball_loss, alpha=0.9), False),
    ],
)
def test_metric_equals_sklearn(loss, response, method, oracle, greater_is_better, is_weighted):
    estimator, y = LinearRegression() if response == "amount" else LogisticRegression(), TABLE[response]
    w, groups = (TABLE.w.to_numpy(), TABLE.g) if is_weighted else (np.ones(len(y)), None)
    splits = list(GroupKFold(5).split(X, y, groups) if is_weighted else SPLIT.split(X))
    held_out = cross_val_predict(estimator, X, y, cv=splits, method=method, params={"sample_weight": w})
    fitted = getattr(estimator.fit(X, y, sample_weight=w), method)(X)
    held_out, fitted = (values[:, 1] if values.ndim == 2 else values for values in (held_out, fitted))

    result = ho.compare(
        estimator, (X, y), cv=splits, loss=loss, weights=w if is_weighted else None, groups=groups
    )

    best = result.best
    assert result.greater_is_better is greater_is_better
    assert best.test_error == pytest.approx(oracle(y, held_out, sample_weight=w))
    assert best.train_error == pytest.approx(oracle(y, fitted, sample_weight=w))
    assert best.fold_errors == pytest.approx(
        [oracle(y[i], held_out[i], sample_weight=w[i]) for _, i in splits]
    )
    assert best.interval[0] < best.test_error < best.interval[1]


@pytest.mark.parametrize(
    "function",
    [
        influence.compute_auc_error,
        influence.compute_lorenz_area,
        influence.compute_average_precision_error,
        influence.compute_rmse,
        partial(influence.compute_f1_error, threshold=0.5),
        partial(influence.compute_balanced_error, threshold=0.5),
    ],
)
def test_gradient_equals_finite_differences(function):
    rng = np.random.default_rng(0)
    y, w, scores = rng.integers(2, size=30) * 1.0, rng.uniform(1, 2, 30), rng.random(30).round(1)
    error, gradient = function(ScoredRows(y, w, scores, scores, scores))
    shifted = [function(ScoredRows(y, w + step, scores, scores, scores))[0] for step in 1e-6 * np.eye(30)]
    np.testing.assert_allclose(gradient, (np.array(shifted) - error) / 1e-6, atol=1e-7)


def test_auc_difference_se_is_delong():
    result = ho.compare({"both": "y ~ x + z", "one": "y ~ z"}, TABLE, loss="auc")
    scores, is_positive = result.predictions("probability").to_numpy(), TABLE.y.to_numpy() == 1
    wins = (scores[is_positive, None] > scores[None, ~is_positive]) @ [1, -1]
    variance = sum(stats.sem(wins.mean(axis=axis)) ** 2 for axis in (0, 1))
    assert result["one"].difference == pytest.approx(-wins.mean())
    assert result["one"].difference_se == pytest.approx(np.sqrt(variance), rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["auc", "gini", "f1", "roc_auc", "neg_log_loss"])
def test_greater_is_better_selects_highest(loss):
    models = {"useless": "y ~ noise", "path": ho.Ridge("y ~ x + z", penalty=[0.1, 1, 1000])}
    result = ho.compare(models, TABLE, loss=loss, nested=True, cv=4, also=3)
    best, nested = result.best, result.nested
    assert best.test_error == pytest.approx(max(candidate.test_error for candidate in result.candidates))
    assert result["useless"].verdict == result.baseline.verdict == "worse"
    assert result["useless"].difference == pytest.approx(result["useless"].test_error - best.test_error)
    assert result.simplest.model == "path" and "useless" not in nested.chosen
    assert nested.interval[0] < nested.test_error < nested.interval[1]
    assert best.interval[0] < nested.test_error < best.interval[1]
    assert best.interval[0] < best.also["3"] < best.interval[1]
    assert "higher is better" in str(result) and "lowest" not in str(result) + str(result.steps())
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["greater_is_better"]


def test_selection_bias_lowers_interval_of_score():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, 30))).add_prefix("x").assign(y=rng.integers(2, size=200))
    result = ho.compare([f"y ~ x{index}" for index in range(30)], table, loss="auc", cv=3)
    alone = ho.compare(result.best.label, table, loss="auc", cv=3).best.interval
    assert result.selection_bias > 0.01
    assert result.best.interval == pytest.approx((alone[0] - result.selection_bias, alone[1]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "scorer",
    [
        "matthews_corrcoef",
        "neg_brier_score",
        metrics.make_scorer(metrics.fbeta_score, beta=2, pos_label=0),
        lambda estimator, X, y: estimator.score(X, y),
    ],
)
def test_scorer_equals_cross_val_score(scorer):
    scores = cross_val_score(LogisticRegression(), X, TABLE.y, cv=SPLIT, scoring=scorer)
    best = ho.compare(LogisticRegression(), (X, TABLE.y), cv=SPLIT, loss=scorer).best
    se = scores.std(ddof=1) * np.sqrt(1 / 5 + 1 / 4)
    assert best.fold_errors == pytest.approx(scores)
    assert best.interval == pytest.approx(stats.t.interval(0.95, 4, scores.mean(), se))


def test_scorer_on_test_set_has_jackknife_interval():
    test = make_table(400, seed=1)
    best = ho.compare("amount ~ x", TABLE, test=test, loss="neg_mean_absolute_error").best
    errors = np.abs(best.predict(test) - test.amount)
    assert best.test_error == pytest.approx(-errors.mean())
    assert np.ptp(best.interval) == pytest.approx(4 * stats.sem(errors), rel=0.35)


def test_decision_function_is_ranked_within_folds():
    best = ho.compare(LinearSVC(), (X, TABLE.y), cv=SPLIT, loss="auc").best
    expected = cross_val_score(LinearSVC(), X, TABLE.y, cv=SPLIT, scoring="roc_auc").mean()
    assert best.test_error == pytest.approx(expected)


def test_gini_of_amounts_equals_exhibit():
    result = ho.compare("amount ~ x", TABLE, family="gamma", exposure="w", loss="gini")
    assert result.best.test_error == pytest.approx(result.exhibits().gini[0])


@pytest.mark.parametrize("cv", ["loo", "3x2", "holdout:0.5", "time:g"])
@pytest.mark.parametrize("loss", ["auc", "roc_auc"])
def test_metric_supports_split(cv, loss):
    result = ho.compare("y ~ x + z", TABLE, cv=cv, loss=loss)
    assert result.baseline.test_error == pytest.approx(0.5)
    assert 0.6 < result.best.interval[0] < result.best.test_error < result.best.interval[1]
    assert 0.8 < result.best.train_error < 0.95


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("grade ~ x", {"loss": "auc"}, "not defined for the multinomial"),
        ("y ~ x", {"loss": "mape"}, "zero in some rows"),
        ("y ~ x", {"loss": "pinball:2"}, "between 0 and 1"),
        ("y ~ x", {"loss": [[0, 1, 2]]}, "each actual class"),
        ("z ~ x", {"loss": "gini"}, "undefined"),
        ("y ~ x", {"loss": "auc", "test": TABLE[TABLE.y == 0]}, "undefined"),
        ("z ~ x", {"loss": lambda estimator, X, y: X[:, 0].sum()}, "X is unavailable"),
        ("y ~ x", {"loss": "aucc"}, "auc"),
    ],
)
def test_invalid_metric_is_refused(formula, options, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare(formula, TABLE, **options)


def test_streamed_metric_equals_in_memory(tmp_path, monkeypatch):
    TABLE.to_parquet(path := tmp_path / "table.parquet", row_group_size=50)
    expected = ho.compare("y ~ x", TABLE, loss="auc", groups="g", cv=3).best
    force_streaming(monkeypatch, 50)
    best = ho.compare("y ~ x", path, loss="auc", groups="g", cv=3).best
    assert (best.test_error, *best.interval) == pytest.approx((expected.test_error, *expected.interval))


def test_out_of_bag_auc_equals_sklearn_on_predictions():
    result = ho.compare("forest(trees=30): y ~ x + z", TABLE, cv="oob", loss="auc")
    expected = metrics.roc_auc_score(TABLE.y, result.predictions("probability").iloc[:, 0].round(9))
    assert result.best.test_error == pytest.approx(expected)


def test_search_comparison_ranks_by_scorer():
    search = GridSearchCV(LogisticRegression(), {"C": [1e-3, 1]}, scoring="f1", cv=3)
    candidates = search.fit(X, TABLE.y).comparison_.candidates
    assert [c.test_error for c in candidates] == pytest.approx(search.cv_results_["mean_test_score"])
