import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from contract import simulate_table
from sklearn import metrics

import heldout as ho
from heldout.parallel.limits import on_one_core

FOUR_POINTS = {"x": [1, 2, 3, 4], "y": [3, 7, 6, 10]}
TABLE = simulate_table(200)


def test_compare_matches_worked_four_point_example():
    result = ho.compare("y ~ x", FOUR_POINTS, cv="loo")
    residuals = np.array([-0.5, 1.5, -1.5, 0.5]) / [0.3, 0.7, 0.7, 0.3]
    assert result.best.test_error == pytest.approx(np.mean(residuals**2))
    assert result.best.coefficients == pytest.approx({"Intercept": 1.5, "x": 2})
    assert (result.best.rss, result.best.train_r2) == pytest.approx((5, 0.8))
    assert result.baseline.test_error == pytest.approx(100 / 9)
    assert result.predictions()["y ~ x"].tolist() == pytest.approx(FOUR_POINTS["y"] - residuals)
    assert "fold_errors" not in result.to_dict()["candidates"][0]


def test_compare_is_invariant_to_table_type(tmp_path):
    table = TABLE[["x", "z", "y"]]
    table.to_csv(tmp_path / "t.csv", index=False)
    table.to_parquet(tmp_path / "t.parquet")
    x = table[["x", "z"]]
    expected = ho.compare("y ~ .", table).best.test_error
    for data in (
        pl.from_pandas(table),
        pa.Table.from_pandas(table),
        tmp_path / "t.csv",
        tmp_path / "t.parquet",
    ):
        assert ho.compare("y ~ .", data).best.test_error == pytest.approx(expected, rel=1e-12)
    for features in (x, x.to_numpy(), np.ascontiguousarray(x), x.to_numpy().tolist(), pl.from_pandas(x)):
        best = ho.compare(ho.Linear(), (features, table.y.to_numpy())).best
        assert best.test_error == pytest.approx(expected, rel=1e-12)
        assert np.sum((best.predict(features) - table.y) ** 2) == pytest.approx(best.rss)


def test_compare_is_invariant_to_thread_count():
    table = simulate_table(150_000)
    threaded = ho.compare("y ~ poly(x, 1..3) + region", table, weights="w").to_dict()
    with on_one_core():
        assert ho.compare("y ~ poly(x, 1..3) + region", table, weights="w").to_dict() == threaded


def test_dropped_rows_are_shared_counted_and_aligned():
    table = TABLE.assign(z=TABLE.z.where(TABLE.index != 4), w=TABLE.w * (TABLE.index != 9)).set_axis(
        range(200, 0, -1)
    )
    result = ho.compare(["y ~ x", "y ~ z"], table, weights="w")
    assert (result.rows, result.rows_dropped) == (198, 2)
    assert "z is missing" in result.notes[0]
    assert "w is zero" in result.notes[1]
    predictions = result.predictions()["y ~ x"]
    assert predictions.index[predictions.isna()].tolist() == [196, 191]
    squares = (predictions - table.y) ** 2 * table.w
    assert result["y ~ x"].test_error == pytest.approx(squares.sum() / table.w[predictions.notna()].sum())


def test_predict_returns_totals_and_average_effect_for_new_levels():
    result = ho.compare("claims ~ region", TABLE, family="poisson", exposure="years")
    new_data = pd.DataFrame({"region": ["north", "west", None], "years": [2.0, 1.0, 1.0]})
    rates = TABLE.groupby("region").claims.sum() / TABLE.groupby("region").years.sum()
    average = np.exp(np.average(np.log(rates), weights=TABLE.groupby("region").years.sum()))
    with pytest.warns(UserWarning, match="west"):
        assert result.best.predict(new_data) == pytest.approx(
            [2 * rates["north"], average, np.nan], nan_ok=True
        )
    assert result.best.predict(new_data[:1][["region"]], "rate") == pytest.approx(rates["north"])
    totals, rate = (result.predictions(kind).iloc[:, 0] for kind in ("response", "rate"))
    assert totals.to_numpy() == pytest.approx(rate * TABLE.years)


def test_compare_with_test_set_and_extra_splits():
    train, test = TABLE[:150], TABLE[150:]
    result = ho.compare("y ~ x + region", train, test=test, also=["loo", 5], weights="w")
    assert result.best.test_error == pytest.approx(
        np.average((result.best.predict(test) - test.y) ** 2, weights=test.w)
    )
    assert (
        result.best.also["loo"] == ho.compare("y ~ x + region", train, cv="loo", weights="w").best.test_error
    )
    assert result.predictions().index.equals(test.index)


def test_repeats_average_losses_per_row():
    best = ho.compare("y ~ x", TABLE, cv="4x3").best
    assert len(best.fold_errors) == 12
    assert best.test_error == pytest.approx(np.mean(best.repeat_errors)) == best.fold_mean
    assert np.ptp(ho.compare("y ~ x", TABLE, cv=ho.Holdout(0.5, 5)).best.repeat_errors) > 0


def test_grouped_duplicates_do_not_narrow_interval():
    table = TABLE.assign(unit=TABLE.index)
    original, triplicated = (
        ho.compare("y ~ x", data, groups="unit").best for data in (table, pd.concat([table] * 3))
    )
    assert triplicated.interval == pytest.approx(original.interval)


def test_simplest_follows_one_standard_error_rule():
    result = ho.compare("y ~ z + region + poly(x, 1..8)", TABLE)
    limit = result.best.test_error + np.std(result.best.fold_errors, ddof=1) / np.sqrt(10)
    assert result.simplest is next(
        candidate for candidate in result.candidates if candidate.test_error <= limit
    )
    assert result.candidates[0].verdict == result.baseline.verdict == "worse"


def test_classification_metrics_match_sklearn():
    result = ho.compare("sold ~ x + z", TABLE, cv="column:fold", positive="no", threshold=0.4, weights="w")
    best, p, y, w = result.best, result.predictions("probability").iloc[:, 0], TABLE.sold == "no", TABLE.w
    assert best.test_error == pytest.approx(1 - metrics.accuracy_score(y, p > 0.4, sample_weight=w))
    assert best.log_loss == pytest.approx(metrics.log_loss(y, p, sample_weight=w))
    assert best.brier == pytest.approx(metrics.brier_score_loss(y, p, sample_weight=w))
    folds = TABLE.groupby("fold").groups.values()
    assert best.auc == pytest.approx(
        np.mean([metrics.roc_auc_score(y[i], p[i], sample_weight=w[i]) for i in folds])
    )
    assert best.confusion["no"]["yes"] == pytest.approx(w[y & (p <= 0.4)].sum())
    assert best.sensitivity == pytest.approx(metrics.recall_score(y, p > 0.4, sample_weight=w))
    assert (result.predictions().iloc[:, 0] == "no").equals(p > 0.4)


def test_log_response_smearing_uses_training_rows():
    result = ho.compare("log(cost) ~ x", TABLE, cv="column:fold")
    train, test = TABLE[TABLE.fold != 1], TABLE[TABLE.fold == 1]
    line = np.polynomial.Polynomial.fit(train.x, np.log(train.cost), 1)
    expected = np.exp(line(test.x)) * np.mean(train.cost / np.exp(line(train.x)))
    assert result.predictions().iloc[test.index, 0].to_numpy() == pytest.approx(expected)


def test_custom_loss_matches_builtin_and_must_be_per_row():
    result = ho.compare("y ~ x", TABLE, loss=ho.Loss("distance", lambda y, p: abs(y - p)))
    assert result.best.test_error == pytest.approx(ho.compare("y ~ x", TABLE, loss="mae").best.test_error)
    with pytest.raises(ho.InputError, match="for each row"):
        ho.compare("y ~ x", TABLE, loss=ho.Loss("mean", lambda y, p: abs(y - p).mean()))


def test_compare_returns_result_when_all_candidates_fail():
    result = ho.compare("y ~ poly(x, 3)", FOUR_POINTS, cv="loo")
    assert result.best is None
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["candidates"][0]["status"] == "undefined"
    assert "none to recommend" in str(result)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("y ~ x", {"weights": "z"}, "z is negative in rows"),
        ("y ~ x", {"weights": TABLE.w[::-1]}, "another order"),
        ("y ~ x", {"family": "poisson"}, "y is negative"),
        ("claims ~ x", {"family": "gamma"}, "tweedie"),
        ("claims ~ offset(log(years))", {"exposure": "years"}, "count twice"),
        (["y ~ x", "cost ~ x"], {}, "different responses"),
        ("sold ~ x", {"positive": "maybe"}, "no class maybe"),
        ("y ~ x", {"level": 95}, "between 0 and 1"),
        ("y ~ x", {"loss": "msee"}, "Did you mean mse"),
    ],
)
def test_compare_rejects_invalid_input(model, options, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare(model, TABLE, **options)


def test_compare_rejects_infinite_values():
    x = np.array([[1.0], [np.inf], [3], [4]])
    with pytest.raises(ho.InputError, match=r"x0 is infinite.* row 2"):
        ho.compare(ho.Linear(), (x, FOUR_POINTS["y"]), cv=2)


def test_numeric_text_column_adds_note():
    result = ho.compare("y ~ z", {"z": ["1", "2", "3", "2"], "y": [3, 7, 6, 10]}, cv="loo")
    assert "In z, text was read as numbers" in result.notes[0]


@pytest.mark.parametrize(
    ("formula", "options"),
    [("y ~ k + C(k):x", {}), ("y ~ k + cut(k, breaks=c(-1, 2, 9))", {}), ("y ~ k", {"groups": "k", "cv": 3})],
)
def test_column_used_as_numeric_and_factor_is_encoded_consistently(formula, options):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"k": rng.integers(0, 6, 90), "x": rng.random(90), "y": rng.random(90)})
    result = ho.compare(formula, table, **options)
    assert np.mean((result.best.predict(table) - table.y) ** 2) == pytest.approx(result.best.train_error)
    test = table.assign(k=table.k + 0.5) if "groups" in options else table
    expected = np.mean((result.best.predict(test) - test.y) ** 2)
    assert ho.compare(formula, table, test=test, **options).best.test_error == pytest.approx(expected)
