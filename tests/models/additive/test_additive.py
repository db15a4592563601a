"""Additive models: against mgcv (see additive.R), against the refit, and on bad input."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from contract import SPLITS, assert_shortcut_is_refit, iter_cross_validations, simulate_table
from policy_data import force_streaming
from scipy.optimize import nnls

import heldout as ho
from heldout.design import tabulation
from heldout.design.smoothing import build_constraints, build_penalty_blocks
from heldout.diagnostics.effects import EffectSource, compute_term_effect
from heldout.models import approximate_loo
from heldout.models.additive import objective, outer_search, problem
from heldout.parallel.limits import one_blas_thread

TABLE = pd.read_csv(Path(__file__).with_name("additive.csv"))
MGCV_FITS = json.loads(Path(__file__).with_name("additive.json").read_text())
POISSON = {"family": "poisson", "exposure": "w"}


def fit_all_rows(model, table=TABLE, **options):
    group = next(iter_cross_validations(model, table, 2, options))[0]
    with one_blas_thread():
        return group.model.fit(group.dataset), group.dataset


def assert_matches_mgcv(case, tolerance):
    fit, dataset = fit_all_rows(case["formula"], **(case["options"] or {}))
    block = dataset.gather()
    fitted = fit.predict(block)[0] * (1 if block.exposure is None else block.exposure)
    np.testing.assert_allclose(fitted[:20], case["fitted"], rtol=tolerance)
    # mgcv lists each level's smooth, and counts a numeric `by` variable's main effect in its smooth.
    edf = sum(fit.edf.values()) + ("by=z" in case["formula"])
    assert edf == pytest.approx(sum(case["edf"]), rel=2 * tolerance)


@pytest.mark.parametrize("name", MGCV_FITS)
def test_fit_matches_mgcv(name):
    assert_matches_mgcv(MGCV_FITS[name], 1e-4)


@pytest.mark.parametrize("name", ["poisson", "gamma"])
def test_descent_search_matches_mgcv(name, monkeypatch):
    monkeypatch.setattr(problem, "_has_converged", lambda solution: False)
    assert_matches_mgcv(MGCV_FITS[name], 2e-3)


@pytest.mark.parametrize("name", ["weighted", "poisson", "binomial"])
def test_effect_and_standard_error_match_mgcv(name):
    case = MGCV_FITS[name]
    fit, dataset = fit_all_rows(case["formula"], **case["options"])
    effect = compute_term_effect(EffectSource(dataset.layout.penalized_spans[0], fit, dataset, ""))
    for curve, expected in [(effect.values, case["effect"]), (effect.standard_errors, case["effect_se"])]:
        np.testing.assert_allclose(np.interp(TABLE.x[:5], effect.x, curve[0]), expected, atol=5e-4)
    assert effect.bin_weights.sum() == pytest.approx(dataset.total_weight)


@pytest.mark.slow
@pytest.mark.parametrize("split", SPLITS)
def test_least_squares_shortcut_is_refit(split):
    table = simulate_table(30 if "loo" in split else 90)
    assert_shortcut_is_refit(
        "y ~ s(x) + re(region) + rare", table, tolerance=1e-6, weights="w", **SPLITS[split]
    )


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("count ~ s(x) + s(round(z)) + re(g) + f", POISSON),
        ("glm(family=negative-binomial): count ~ s(x, k=6) + offset(z / 9)", POISSON),
        ('binary ~ s(x) + s(z, monotone="increasing")', {}),
        ("positive ~ te(round(x), round(z), k=4) + cut(w, 3)", {"family": "gamma"}),
    ],
)
def test_warm_tabulated_shortcut_is_refit(model, options, monkeypatch):
    monkeypatch.setattr(problem, "MIN_WARM_START_ROWS", 0)
    monkeypatch.setattr(tabulation, "_MIN_TABULATED_ROWS", len(TABLE))  # so the refits are dense
    monkeypatch.setattr(tabulation, "_MIN_ROWS_PER_SHARED_CELL", 10)
    assert_shortcut_is_refit(model, TABLE, cv=3, tolerance=1e-5, **options)


def test_wide_terms_match_dense_columns(monkeypatch):
    model = "count ~ s(x, by=f, k=5) + re(g) + re(round(z))"
    expected, dataset = fit_all_rows(model, **POISSON)
    for level_count in (1, 1000):
        monkeypatch.setattr(tabulation, "_MAX_TABLE_LEVELS", level_count)
        monkeypatch.setattr(tabulation, "_MAX_TABLE_COLUMNS", 1000)
        actual = fit_all_rows(model, **POISSON)[0]
        np.testing.assert_allclose(
            actual.predict(dataset.gather()), expected.predict(dataset.gather()), rtol=1e-5
        )


def test_held_out_rows_do_not_affect_their_fold_fit():
    table = TABLE.assign(fold=np.arange(len(TABLE)) % 2)
    changed = table.assign(
        x=np.where(table.fold, table.x, 5 * table.x), normal=table.normal + 9 * (1 - table.fold)
    )
    predictions = []
    for frame in (table, changed):
        group, folds, block = next(iter_cross_validations("normal ~ s(x) + re(g)", frame, "column:fold", {}))
        fit = group.model.shortcut(group.dataset, folds).fold_fits[0]
        predictions.append(fit.predict(block.take(folds.assign(block) == 1)))
    np.testing.assert_allclose(*predictions, atol=1e-9)


def test_large_leave_one_out_is_approximate_and_close_to_refit(monkeypatch):
    table, model = TABLE[:70], "normal ~ s(x, knots=c(0, 3, 5, 7, 10))"
    expected = ho.compare(model, table, cv="loo").best
    monkeypatch.setattr(approximate_loo, "MAX_EXACT_LOO_ROWS", 50)
    monkeypatch.setattr(approximate_loo, "TOLERANCE", 0.01)
    actual = ho.compare(model, table, cv="loo").best
    assert (expected.route, actual.route) == ("exact", "approximate")
    assert actual.test_error == pytest.approx(expected.test_error, rel=0.005)


def test_streamed_data_match_memory(monkeypatch, tmp_path):
    model, path = "count ~ s(x) + re(g)", tmp_path / "table.parquet"
    expected = ho.compare(model, TABLE, cv=2, **POISSON).best
    TABLE.to_parquet(path, row_group_size=300)
    force_streaming(monkeypatch, 300)
    monkeypatch.setattr("heldout.data.sources.InMemorySource.count_values", None)
    actual = ho.compare(model, path, cv=2, **POISSON).best
    assert actual.test_error == pytest.approx(expected.test_error, rel=1e-7)
    assert actual.edf == pytest.approx(expected.edf, rel=1e-5)


@pytest.mark.parametrize(("direction", "sign"), [("increasing", 1), ("decreasing", -1)])
def test_monotone_fit_is_the_constrained_minimum(direction, sign):
    fit, dataset = fit_all_rows(
        f'y ~ s(x, monotone="{direction}")', TABLE.assign(y=sign * (TABLE.normal + TABLE.x / 3))
    )
    free = fit_all_rows("y ~ s(x)", TABLE.assign(y=sign * (TABLE.normal + TABLE.x / 3)))[0]
    block, design, beta = dataset.gather(), fit.coefficients.design, fit.coefficients.values[0]
    order, x = block["x"].argsort(), design.get_matrix(block).to_array()
    assert (sign * np.diff(fit.predict(block)[0, order])).min() > -1e-10
    assert (sign * np.diff(free.predict(block)[0, order])).min() < -1e-3
    assert fit.edf[f's(x, monotone="{direction}")'] < free.edf["s(x)"] - 0.5
    # The Karush-Kuhn-Tucker conditions: the gradient is a nonnegative combination of the active constraints.
    penalty, constraints = build_penalty_blocks(design)[0], build_constraints(design)
    strength = (x.T @ (block.y - x @ free.coefficients.values[0]))[2] / (
        penalty * free.coefficients.values[0]
    )[2]
    gradient = x.T @ (x @ beta - block.y) + strength * penalty * beta
    assert nnls(constraints[np.abs(constraints @ beta) < 1e-9].T, gradient)[1] < 1e-4 * np.linalg.norm(
        gradient
    )


def test_random_effect_is_credibility_and_new_level_gets_zero():
    rng = np.random.default_rng(0)
    level_count, size = 3000, 4
    y = rng.normal(size=(level_count, 1)) + rng.normal(size=(level_count, size))
    table = {"g": np.repeat(np.arange(level_count), size), "y": y.ravel()}
    best = ho.compare("y ~ re(g)", table, cv=2).best
    # In a balanced design, REML equals the analysis-of-variance estimate.
    credibility = 1 - y.var(axis=1, ddof=1).mean() / (size * y.mean(axis=1).var(ddof=1))
    expected = [y.mean() + credibility * (y[0].mean() - y.mean()), y.mean()]
    np.testing.assert_allclose(best.predict({"g": [0, -1]}), expected, atol=1e-7)
    assert best.edf["re(g)"] == pytest.approx(credibility * (level_count - 1))


def test_information_criteria_count_effective_degrees_of_freedom():
    best = ho.compare("count ~ s(x) + f", TABLE, cv=2, **POISSON).best
    assert best.parameters == pytest.approx(3 + best.edf["s(x)"])
    assert best.aic == pytest.approx(2 * best.parameters - 2 * best.log_likelihood)
    assert set(best.coefficients) == {"Intercept", "f[T.b]", "f[T.c]"}


def test_default_knots_follow_the_rows_past_ties():
    x = np.repeat([0, 1, 2, 3, 4, 5, 100], [500, 40, 30, 20, 5, 4, 1])
    fit, dataset = fit_all_rows("normal ~ s(x, k=5)", TABLE.assign(x=x))
    assert fit.coefficients.design.transforms[dataset.formula.variables[0]].breaks.tolist() == [
        0,
        1,
        2,
        3,
        100,
    ]


@pytest.mark.parametrize(
    ("response", "family"), [("normal", "gaussian"), ("cost", "poisson"), ("cost", "tweedie:1.5")]
)
def test_smoothness_does_not_depend_on_units(response, family):
    scaled = TABLE.assign(x=1e12 + 1e6 * TABLE.x, **{response: TABLE[response] * 1e6 * np.pi})
    expected, actual = (
        fit_all_rows(f"{response} ~ s(x)", table, family=family)[0] for table in (TABLE, scaled)
    )
    assert actual.edf == pytest.approx(expected.edf, rel=1e-3)


def test_level_without_claims_is_predicted_zero_with_a_note():
    result = ho.compare(
        "count ~ s(x) + f", TABLE.assign(count=TABLE["count"] * (TABLE.f != "a")), cv=2, **POISSON
    )
    assert result.best.predict(TABLE[TABLE.f == "a"]).max() == 0
    assert any("always zero in f[a]" in note for note in result.notes)


def test_separation_by_a_smooth_gives_a_fit_and_a_note():
    result = ho.compare("y ~ s(x, k=4)", TABLE.assign(y=TABLE.x > 5)[:100], cv=2, loss="error-rate")
    assert result.best.test_error < 0.05
    assert any("Separation" in note and "s(x, k=4)" in note for note in result.notes)


def test_search_that_does_not_converge_fails_the_candidate(monkeypatch):
    monkeypatch.setattr(objective, "_MAX_STALLS", -1)
    monkeypatch.setattr(outer_search, "MAX_OUTER_ITERATIONS", 1)
    result = ho.compare("count ~ s(x)", TABLE, cv=2, **POISSON)
    assert (result.candidates[0].status, result.candidates[0].test_error) == ("failed", None)
    assert "smoothing parameters did not converge" in " ".join(str(result).split())


@pytest.mark.slow
def test_ranges_nesting_bootstrap_and_decomposition_refit_the_smooth():
    table = TABLE[:80]
    result = ho.compare("normal ~ s(x, k=3..4) + poly(z, 1..2)", table, cv=2, nested=True)
    assert len({candidate.test_error for candidate in result.candidates}) == 4
    assert 0.02 < ho.bootstrap("normal ~ z + s(x) + re(f)", table, resamples=20)["z"].se < 0.2
    smooth, line = ho.decompose(
        ["normal ~ s(x)", "normal ~ x"], table, truth=np.sin(table.x), noise_sd=0.3, refits=50
    ).candidates
    assert smooth.test_error < 0.12 < line.test_error


def test_every_term_has_an_effect_plot(tmp_path):
    result = ho.compare("normal ~ s(x, by=f) + te(z, w) + re(g)", TABLE, cv=2)
    for term, curve_count in [("s(x, by=f)", 3), ("te(z, w)", 3), ("re(g)", 1)]:
        (ax,) = result.plot(f"effect:{term}").axes
        assert (len(ax.lines) - 1, len(ax.collections), len(ax.patches)) == (curve_count, curve_count, 1)
    assert [label.get_text() for label in result.plot("effect:f").axes[0].get_xticklabels()] == [
        "a",
        "b",
        "c",
    ]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("normal ~ s(f)", "needs numbers, but f holds labels"),
        ("normal ~ te(x, binary)", "at least 3 distinct values of binary, which has 2"),
        ("normal ~ s(x, knots=c(0, 5, 3))", "increasing order, but 3 follows 5"),
        ("normal ~ s(x, knots=c(0, 5))", "at least 3 finite knots"),
        ("normal ~ s(x, k=4, knots=c(0, 5, 9))", "k=4 but 3 knots"),
        ("normal ~ s(x, k=2)", "integer from 3 to 200"),
        ('normal ~ s(x, monotone="up")', '"increasing" or "decreasing"'),
        ("normal ~ s(x, z)", r"Use te\(\)"),
        ("normal ~ te(x, x)", r"write it as te\(x, z\)"),
        ("normal ~ s(x) * f", r"Use s\(x, by=f\)"),
        ("normal ~ s(x, k=100, by=g)", "the limit for this model is"),
        ("normal ~ re(x)", "as an identifier would"),
        ("f ~ s(x)", "multinomial GLM"),
        *[
            (f"{kind}: normal ~ s(x)", "only Linear and GLM can fit")
            for kind in ("ridge", "lasso", "tree", "knn")
        ],
    ],
)
def test_invalid_additive_model_raises(model, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare(model, TABLE, cv=2)


@pytest.mark.integration
def test_dask_frame_matches_memory():
    import dask.dataframe as dd
    from distributed import Client

    expected = ho.compare("count ~ s(x) + re(g)", TABLE, cv=2, **POISSON).best
    with Client(n_workers=1, processes=False, dashboard_address=None, set_as_default=False) as client:
        frame = dd.from_pandas(TABLE, npartitions=2)
        actual = ho.compare("count ~ s(x) + re(g)", frame, cv=2, executor=client, **POISSON).best
    assert actual.test_error == pytest.approx(expected.test_error, rel=1e-7)
