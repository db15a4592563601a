import glum
import numpy as np
import pandas as pd
import pytest
from contract import ALL_FOLDS, SPLITS, assert_shortcut_is_refit, simulate_table
from sklearn import linear_model
from sklearn.preprocessing import StandardScaler

import heldout as ho
from heldout.numerics.lasso import solve_lasso_path
from heldout.numerics.linalg.quadratic import FactoredProblem, GramProblem

MODELS = {
    "ridge": lambda formula: ho.Ridge(formula, [30, 0.01, 1]),
    "raw ridge": lambda formula: ho.Ridge(formula, [30, 0.01, 1], standardize=False),
    "lasso": lambda formula: ho.Lasso(formula, [0.002, 0.2, 0.03]),
    "raw lasso": lambda formula: ho.Lasso(formula, [0.002, 0.2, 0.03], standardize=False),
    "elastic net": lambda formula: ho.Lasso(formula, [0.002, 0.2], l1_ratio=0.4),
}
FORMULAS = [
    "y ~ x + z + twice + flag + rare",
    "y ~ huge + tiny + year * region + offset(z)",
    "y ~ ns(x, 3) + poly(year, 3)",
    "y ~ 0 + x + z + region",
]
# Ill-conditioned problems, which the shortcut must decline.
DECLINED_CASES = [("raw ridge", formula) for formula in FORMULAS if "huge" in formula or "year" in formula]
DECLINED_CASES += [(model, "y ~ 0 + x + huge + region") for model in MODELS]


def simulate_wide(row_count=25, column_count=60):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(row_count, column_count)) * rng.uniform(0.5, 3, column_count) + 2
    return x, x[:, :3].sum(axis=1) + rng.normal(size=row_count)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "formula", "split"),
    [
        (model, formula, split)
        for model in MODELS
        for formula in FORMULAS
        for split in (SPLITS if model in ("ridge", "lasso") else ["k-fold", "loo", "time"])
        if (model, formula) not in DECLINED_CASES or split == "loo"
    ],
)
def test_penalized_shortcut_matches_refit(model, formula, split):
    options = {"tolerance": 1e-9 if "ridge" in model else 1e-7, **SPLITS[split]}
    max_refit_count = 2 * ("flag" in formula and split == "loo")  # the single rows of `flag` and `rare`
    model = MODELS[model](formula)
    assert_shortcut_is_refit(
        model, simulate_table(60), weights="w", max_refit_count=max_refit_count, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("cv", [5, "loo"])
@pytest.mark.parametrize(("model", "formula"), DECLINED_CASES)
def test_penalized_shortcut_stays_accurate_when_ill_conditioned(model, formula, cv):
    options = {"tolerance": 1e-9 if "ridge" in model else 1e-7, "max_refit_count": ALL_FOLDS}
    assert_shortcut_is_refit(MODELS[model](formula), simulate_table(60), weights="w", cv=cv, **options)


@pytest.mark.slow
@pytest.mark.parametrize("cv", [5, "loo"])
@pytest.mark.parametrize("model", MODELS)
def test_penalized_shortcut_matches_refit_on_wide_data(model, cv):
    assert_shortcut_is_refit(MODELS[model](None), simulate_wide(), cv=cv, max_refit_count=ALL_FOLDS)


@pytest.mark.parametrize("model", MODELS)
def test_penalized_shortcut_matches_refit_with_many_groups(model):
    model = MODELS[model](FORMULAS[0])
    assert_shortcut_is_refit(
        model, simulate_table(240), cv="loo", groups="unit", weights="w", tolerance=1e-8, max_refit_count=2
    )


@pytest.mark.slow
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("claims ~ x + z + twice + rare + flag", {"family": "poisson", "exposure": "years"}),
        ("sold ~ ns(x, 2) + huge + region", {}),
        ("kind ~ z + region", {"weights": "w"}),
    ],
)
def test_ridge_glm_shortcut_matches_refit(formula, options, split):
    model = ho.Ridge(formula, [0.3, 10])
    max_refit_count = 2 * ("kind" in formula and split == "time")  # the first periods lack a class
    assert_shortcut_is_refit(
        model, simulate_table(45), tolerance=1e-7, max_refit_count=max_refit_count, **options, **SPLITS[split]
    )


@pytest.mark.parametrize("shape", [(80, 6), (25, 60)])
@pytest.mark.parametrize("standardize", [True, False])
def test_penalized_fit_matches_sklearn(shape, standardize):
    x, y = simulate_wide(*shape)
    w = np.random.default_rng(0).uniform(0.5, 2, len(y))
    scaler = StandardScaler(with_std=standardize).fit(x, sample_weight=w)
    solver_options = {"tol": 1e-14, "max_iter": 10**6}
    for model, reference in [
        (ho.Ridge(penalty=7, standardize=standardize), linear_model.Ridge(7, solver="svd")),
        (ho.Lasso(penalty=0.1, standardize=standardize), linear_model.Lasso(0.1, **solver_options)),
        (
            ho.Lasso(None, 0.1, 0.3, standardize=standardize),
            linear_model.ElasticNet(0.1, l1_ratio=0.3, **solver_options),
        ),
    ]:
        best = ho.compare(model, (x, y), weights=w).best
        reference.fit(scaler.transform(x), y, sample_weight=w)
        slopes = reference.coef_ / (scaler.scale_ if standardize else 1)
        np.testing.assert_allclose(list(best.coefficients.values())[1:], slopes, atol=1e-8)
        np.testing.assert_allclose(best.predict(x + 1), reference.predict(scaler.transform(x + 1)), atol=1e-7)


def test_ridge_glm_matches_glum_and_sklearn():
    table = simulate_table(200)
    x = pd.get_dummies(table[["x", "z", "region"]], drop_first=True).to_numpy(float)
    actual = ho.compare(
        ho.Ridge("claims ~ x + z + region", 9), table, family="poisson", exposure="years"
    ).best
    scaled = StandardScaler().fit_transform(x, sample_weight=table.years)
    reference = glum.GeneralizedLinearRegressor(
        family="poisson", alpha=9 / table.years.sum(), l1_ratio=0, gradient_tol=1e-10
    ).fit(scaled, table.claims / table.years, sample_weight=table.years)
    np.testing.assert_allclose(actual.predict(table, "rate"), reference.predict(scaled), rtol=1e-7)
    actual = ho.compare(ho.Ridge("kind ~ x + z + region", 9), table).best
    scaled = StandardScaler().fit_transform(x)
    reference = linear_model.LogisticRegression(C=1 / 9, tol=1e-12, solver="newton-cg").fit(
        scaled, table.kind
    )
    np.testing.assert_allclose(
        actual.predict(table, "probability"), reference.predict_proba(scaled), rtol=1e-6
    )


@pytest.mark.parametrize(("kind", "response"), [("ridge", "y"), ("lasso", "y"), ("ridge", "sold")])
def test_zero_penalty_matches_unpenalized_model_on_raw_powers(kind, response):
    formula = f"{response} ~ poly(year, 5) + z"
    models = [formula, f"{kind}(penalty=c(0.1, 0, 1)): {formula}", f"{kind}(penalty=c(0.1, 1)): {formula}"]
    unpenalized, low, zero, high, *separate = (
        candidate.train_error for candidate in ho.compare(models, simulate_table(), loss="mse").candidates
    )
    assert [zero, low, high] == pytest.approx([unpenalized, *separate], rel=1e-9)


def test_ridge_accepts_negative_zero_penalty():
    unpenalized, ridge = ho.compare(["y ~ x", "ridge(penalty=-0): y ~ x"], simulate_table()).candidates
    assert ridge.test_error == pytest.approx(unpenalized.test_error, rel=1e-9)


def test_tiny_ridge_penalty_approaches_least_squares():
    formula = "y ~ poly(x, 7) + z + twice"
    unpenalized, ridge = ho.compare([formula, ho.Ridge(formula, 1e-16)], simulate_table()).candidates
    assert ridge.test_error == pytest.approx(unpenalized.test_error, rel=1e-6)


@pytest.mark.parametrize("seed", range(40))
def test_lasso_path_satisfies_kkt_conditions(seed):
    rng = np.random.default_rng(seed)
    row_count, column_count = rng.integers(3, 90, 2)
    x = rng.normal(size=(column_count, row_count)) + rng.choice([0, 1, 30]) * rng.normal(size=row_count)
    x = np.vstack([x, x[0], x[1] - x[2]]) if seed % 2 else x.round() + (x == x.max(axis=1, keepdims=True))
    y = x[:3].sum(axis=0) + rng.normal(size=row_count)
    l1_penalties = np.abs(x @ y).max() * rng.permutation(np.geomspace(1.1, 1e-5, rng.choice([2, 30])))
    l2_penalties = l1_penalties * (seed % 3 == 0)
    for squares in (GramProblem(x @ x.T, x @ y), FactoredProblem(x, y)):
        path = solve_lasso_path(squares, l1_penalties, l2_penalties)
        gradient = ((y - path @ x) @ x.T - l2_penalties[:, None] * path) / l1_penalties[:, None]
        assert np.abs(gradient).max() < 1 + 1e-5
        np.testing.assert_allclose(gradient[path != 0], np.sign(path[path != 0]), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (ho.Ridge("y ~ x + z + region + rare + flag", [1, 300, 5000]), {"weights": "w"}),
        (ho.Lasso("y ~ x + z + region + rare + flag", [0.1, 0.01]), {"weights": "w"}),
        (ho.Lasso("y ~ x + z + year", [0.1, 0.01], l1_ratio=0.5), {}),
        (ho.Ridge("claims ~ x + z + region", 2000), {"family": "poisson"}),
    ],
)
def test_penalized_approximate_loo_is_within_tolerance(model, options, monkeypatch):
    for module in ("approximate_loo", "least_squares.penalized"):
        monkeypatch.setattr(f"heldout.models.{module}.MAX_EXACT_LOO_ROWS", 100)
    table = simulate_table(600)
    result = ho.compare(model, table, cv="loo", **options)
    exact = ho.compare(model, table, cv=np.arange(len(table)), **options)
    assert [best.route for best in (result.best, exact.best)] == ["approximate", "exact"]
    np.testing.assert_allclose(
        *([candidate.test_error for candidate in comparison.candidates] for comparison in (result, exact)),
        rtol=1e-4,
    )


@pytest.mark.parametrize("kind", ["ridge", "lasso"])
@pytest.mark.parametrize("data", [simulate_wide(80, 20), simulate_wide()])
def test_default_path_spans_null_model_to_overfitting(kind, data):
    result = ho.compare(f"{kind}: y ~ .", data)
    first, last = result.candidates[0], result.candidates[-1]
    assert first.train_error == pytest.approx(result.baseline.train_error, rel=0.03)
    assert last.parameters > 0.8 * min(data[0].shape)
    refitted = ho.compare(result.best.label, data).best
    assert refitted.test_error == pytest.approx(result.best.test_error, rel=1e-9)


def test_ridge_predicts_positive_rate_for_all_zero_level():
    table = simulate_table().assign(claims=lambda t: t.claims * (t.region != "east"))
    result = ho.compare("ridge: claims ~ x + region", table, family="poisson", exposure="years")
    assert {candidate.status for candidate in result.candidates} == {"ok"}
    assert result.best.predict(table).min() > 0


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("lasso(family=binomial): kind ~ x", "binomial is for two"),
        ("lasso(l1_ratio=2): y ~ x", "from 0 to 1"),
        ("ridge(penalty=-1): y ~ x", "at least 0"),
        ("ridge(standardize=3): y ~ x", "true or false"),
        ("ridge: y ~ 1", "at least one predictor"),
    ],
)
def test_penalized_models_reject_invalid_options(model, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare(model, simulate_table())


def test_ridge_glm_reports_failure_when_underpenalized():
    model = ho.Ridge("claims ~ poly(year, 4)", 2, standardize=False)
    candidate = ho.compare(model, simulate_table(), family="poisson").candidates[0]
    assert candidate.status == "failed"
    assert "standardize" in candidate.reason


@pytest.mark.slow
@pytest.mark.parametrize(("penalty", "l1_ratio"), [(0.06, 1), (0.06, 0.7), (0.02, 1)])
def test_lasso_loo_accounts_for_active_set_changes(penalty, l1_ratio, monkeypatch):
    for module in ("approximate_loo", "least_squares.penalized"):
        monkeypatch.setattr(f"heldout.models.{module}.MAX_EXACT_LOO_ROWS", 100)
    rng = np.random.default_rng(5)
    table = {"g": rng.integers(0, 12, 600), "y": rng.lognormal(0, 1.1, 600)}
    model = ho.Lasso("y ~ C(g)", penalty, l1_ratio)
    approximate, exact = (ho.compare(model, table, cv=cv).best for cv in ("loo", np.arange(600)))
    assert (approximate.route, exact.route) == ("approximate", "exact")
    assert approximate.test_error == pytest.approx(exact.test_error, rel=1e-4)


def test_default_ridge_path_reaches_least_squares_when_collinear():
    x = np.linspace(2, 6, 80)
    table = {"x": x, "y": np.sin(3 * x) + np.random.default_rng(0).normal(0, 0.1, 80)}
    result = ho.compare(["ridge: y ~ poly(x, 6)", "y ~ poly(x, 6)"], table)
    assert result.candidates[-2].train_error == pytest.approx(result.candidates[-1].train_error, rel=0.01)
    assert not any("still falling" in note for note in result.notes)
    short = ho.compare("ridge(penalty=c(1e-3, 1e-2, 1)): y ~ poly(x, 6)", table)
    assert any("still falling at its least penalty, 0.001" in note for note in short.notes)


@pytest.mark.parametrize(("noise", "max_refit_count"), [(1, 0), (1e-6, ALL_FOLDS)])
@pytest.mark.parametrize("standardize", [True, False])
def test_ridge_folds_with_many_columns_match_refit(standardize, noise, max_refit_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 70))
    x[:, 1] = x[:, 0] + noise * x[:, 1]
    model = ho.Ridge(penalty=[1e-6, 1, 1e4], standardize=standardize)
    table = x, x[:, 0] + rng.normal(size=200)
    assert_shortcut_is_refit(model, table, cv=4, max_refit_count=max_refit_count)
