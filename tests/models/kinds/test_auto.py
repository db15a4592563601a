"""AutoGAM: the terms that it selects, its isolation from held-out rows, and awkward tables."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import heldout as ho
from heldout.models.auto import objective
from heldout.models.auto.bases import build_curve_basis
from heldout.numerics.linalg import tabulated


def make_table(row_count=600, seed=0):
    """Return simulated predictors, and a linear predictor with a curve, a line and a factor."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.uniform(-1, 1, (row_count, 3)), columns=["x", "z", "noise"])
    table["group"] = rng.choice(list("abcd"), row_count)
    return table, np.sin(3 * table.x) + table.z + 0.8 * (table.group == "a"), rng


def evaluate(table, formula="y ~ .", *, max_interactions=10, **options):
    result = ho.compare(ho.AutoGAM(formula, max_interactions), table, **{"cv": 2} | options)
    assert result.best.status == "ok"
    return result


def test_auto_selects_curve_line_factor_and_interaction():
    table, eta, rng = make_table()
    table["y"] = eta + table.z * (table.group == "b") + rng.normal(0, 0.2, len(table))
    best = evaluate(table).best
    assert set(best.terms) - {"noise"} == {"s(x)", "z", "re(group)", "ti(z, group)"}
    assert best.selection_frequency["ti(z, group)"] == 1
    assert best.edf["s(x)"] > 3 and best.edf["z"] <= 1
    assert best.test_error < 1.3 * 0.2**2
    assert not any(term.startswith("ti(") for term in evaluate(table, max_interactions=0).best.terms)


def test_auto_gives_short_column_an_effect_for_each_value():
    rng = np.random.default_rng(0)
    age = rng.integers(0, 40, 1500)
    best = evaluate({"age": age, "y": age / 20 + (age % 5 == 0) + rng.normal(0, 0.3, len(age))}).best
    assert "re(age)" in best.terms and best.test_error < 1.2 * 0.3**2


def test_auto_resolves_skewed_and_rapidly_varying_effects():
    rng = np.random.default_rng(0)
    size, time = rng.lognormal(0, 2, 2000), rng.random(2000)
    table = {"size": size, "time": time, "y": np.log(size) / 2 + np.sin(40 * time) + rng.normal(0, 0.5, 2000)}
    assert evaluate(table).best.test_error < 1.25 * 0.5**2


@pytest.mark.slow
@pytest.mark.parametrize("family", ["binomial", "poisson", "gamma", "inverse-gaussian", "tweedie:1.5"])
def test_auto_beats_plain_glm_on_a_curve(family):
    table, eta, rng = make_table(1000)
    mean = np.exp(eta)
    table["y"] = {
        "binomial": rng.random(len(eta)) < expit(2 * eta),
        "poisson": rng.poisson(mean),
        "gamma": rng.gamma(5, mean / 5),
        "inverse-gaussian": rng.wald(mean, 10),
        "tweedie:1.5": rng.gamma(2 * rng.poisson(2 * mean**0.5), mean**0.5 / 4),
    }[family]
    result = ho.compare({"auto": ho.AutoGAM("y ~ ."), "plain": "y ~ ."}, table, family=family, cv=2)
    assert "s(x)" in result["auto"].terms and result["auto"].test_error < result["plain"].test_error


def test_auto_exposure_equals_offset():
    table, eta, rng = make_table()
    table["years"] = rng.uniform(0.1, 3, len(table))
    table["y"] = rng.poisson(table.years * np.exp(eta))
    by_exposure = ho.fit_model(ho.AutoGAM("y ~ ."), table, family="poisson", exposure="years")
    by_offset = ho.fit_model(ho.AutoGAM("y ~ . + offset(log(years))"), table, family="poisson")
    np.testing.assert_allclose(by_exposure.predict(table), by_offset.predict(table), rtol=1e-6)


def test_auto_held_out_predictions_equal_a_fit_on_the_training_rows_alone():
    table, eta, rng = make_table(400)
    table["y"], table["fold"] = eta + table.x * table.z + rng.normal(0, 0.3, len(table)), table.index % 2
    model = ho.AutoGAM("y ~ x + z + noise + group")
    squares = [
        np.square(test.y - ho.fit_model(model, table.drop(test.index)).predict(test))
        for _, test in table.groupby("fold")
    ]
    assert ho.compare(model, table, cv="column:fold").best.test_error == pytest.approx(np.mean(squares))


@pytest.mark.slow
def test_auto_does_not_beat_baseline_on_pure_noise():
    ratios = []
    for seed in range(3):
        values = np.random.default_rng(seed).normal(size=(60, 101))
        result = evaluate(pd.DataFrame(values, columns=["y", *(f"x{index}" for index in range(100))]))
        ratios.append(result.best.test_error / result.baseline.test_error)
    assert 1 <= np.mean(ratios) < 1.3


@pytest.mark.slow
@pytest.mark.parametrize("column_count", [100, 610])
def test_auto_finds_sparse_signal_in_wide_table(column_count):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, column_count))).add_prefix("x")
    best = evaluate(table.assign(y=3 * table.x1 + 2 * table.x2 + rng.normal(size=200))).best
    assert {"x1", "x2"} <= set(best.terms) and best.test_error < 1.5


def test_auto_leaves_out_identifiers_and_constants_with_notes():
    table, eta, rng = make_table(200)
    table = table.assign(y=eta + rng.normal(0, 0.3, 200)).sort_values("y", ignore_index=True)
    unusable = {"row": table.index + 1, "policy_id": 7 * table.index, "name": table.index.map("p{}".format)}
    result = evaluate(table.assign(country="FR", one=1.0, **unusable))
    assert result.best.test_error == pytest.approx(evaluate(table).best.test_error)
    notes = " ".join(result.notes)
    assert all(name in notes for name in [*unusable, "country", "one"])
    assert any("row" in term for term in evaluate(table.assign(**unusable), "y ~ row + x").best.terms)


def test_auto_accepts_dates_booleans_and_weights():
    rng = np.random.default_rng(0)
    days, flag = np.arange(300), rng.random(300) < 0.5
    table = pd.DataFrame({"date": pd.date_range("2020-01-01", periods=300), "flag": flag, "w": 1 + days % 3})
    table["y"] = np.sin(days / 40) + flag + rng.normal(0, 0.1, 300)
    assert evaluate(table, weights="w").best.test_error < 0.015


def test_auto_keeps_probabilities_finite_under_separation():
    table, _, _ = make_table(120)
    model = ho.fit_model(ho.AutoGAM("y ~ ."), table.assign(y=table.x > 0))
    assert evaluate(table.assign(y=table.x > 0), loss="log_loss").best.test_error < 0.15
    assert np.array_equal(np.asarray(model.predict(table, kind="probability")) > 0.5, table.x > 0)


@pytest.mark.parametrize("row_count", [4, 6, 12])
def test_auto_fits_tiny_table(row_count):
    table, eta, _ = make_table(row_count)
    assert np.isfinite(evaluate(table.assign(y=eta)).best.test_error)


def test_auto_without_usable_predictors_is_the_baseline():
    result = evaluate({"one": np.ones(20), "y": np.arange(20.0) % 7})
    assert result.best.terms == () and result.best.test_error == pytest.approx(result.baseline.test_error)


def test_auto_fits_fold_without_any_event():
    table, _, _ = make_table(60)
    result = evaluate(table.assign(y=1 * (table.index == 3)), "y ~ . + I(1)", family="poisson")
    assert np.isfinite(result.best.test_error)


def test_auto_plots_value_effects_along_their_number():
    age = np.random.default_rng(0).integers(20, 60, 800)
    result = evaluate({"age": age, "y": (age % 5 == 0) + np.sin(np.arange(800)) / 5})
    assert result.plot("effect:re(age)").axes[0].get_xlabel() == "age"


def test_auto_fits_written_terms_as_written():
    table, eta, rng = make_table()
    table["y"] = eta + rng.normal(0, 0.3, len(table))
    terms = evaluate(table, 'y ~ . + s(z, monotone="increasing")').best.terms
    assert [term for term in terms if "z" in term] == ['s(z, monotone="increasing")']


@pytest.mark.slow
def test_auto_saved_model_predicts_the_same(tmp_path):
    table, eta, rng = make_table(1500)
    table["age"] = rng.integers(0, 30, len(table))
    table["y"] = rng.poisson(np.exp(1 + eta + table.x * table.z + (table.age % 4 == 0)))
    model = ho.fit_model(ho.AutoGAM("y ~ ."), table, family="poisson")
    ho.save_model(model, tmp_path / "model.json")
    predictions = ho.load_model(tmp_path / "model.json").predict(table)
    np.testing.assert_allclose(predictions, model.predict(table))
    assert np.sum(predictions) == pytest.approx(table.y.sum(), rel=1e-3)
    assert {"s(age) + re(age)", "ti(x, z)"} <= set(model.get_relativities()["term"])


def test_sampled_hessian_gives_the_fit_of_the_exact_one(monkeypatch):
    table, eta, rng = make_table(20_000)
    table = table.round({"x": 1, "z": 1, "noise": 1})
    table["y"] = rng.poisson(0.05 * np.exp(eta))
    exact = ho.fit_model(ho.AutoGAM("y ~ ."), table, family="poisson").predict(table)
    monkeypatch.setattr(objective, "_MIN_SAMPLED_ROWS", 0)
    monkeypatch.setattr(tabulated, "_MAX_GATHERED_ROWS", 0)  # compact codes, as in a large block
    sampled = ho.fit_model(ho.AutoGAM("y ~ ."), table, family="poisson").predict(table)
    assert 0 < np.abs(np.log(sampled / exact)).max() < 0.02


@pytest.mark.parametrize("is_skewed", [False, True])
def test_curve_basis_is_a_line_and_bounded_curves(is_skewed):
    quantiles = np.geomspace(1, 1000, 37)
    basis = build_curve_basis(quantiles, quantiles[::4], is_skewed=is_skewed)
    x = np.array([-5, 1, 30, 1000, 1e6])
    columns = basis.transform(x)
    np.testing.assert_allclose(columns[0], (x - quantiles.mean()) / quantiles.std())
    np.testing.assert_allclose(columns[1:, [0, -1]], columns[1:, [1, -2]], atol=1e-12)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ho.AutoGAM("x ~ .", max_interactions=-1), "max_interactions"),
        (ho.AutoGAM("x ~ 0 + z"), "intercept"),
        (ho.AutoGAM("group ~ ."), "more than two classes"),
    ],
)
def test_auto_refuses_invalid_input(model, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare(model, make_table(50)[0])
