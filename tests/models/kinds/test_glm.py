import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from contract import ALL_FOLDS, SPLITS, assert_shortcut_is_refit, simulate_table
from scipy import stats

import heldout as ho
from heldout.data.options import DataOptions
from heldout.design.design import Design
from heldout.evaluation.setup import build_setup
from heldout.models import approximate_loo
from heldout.models.irls import newton
from heldout.models.irls.folds import GLMFoldSolver
from heldout.models.irls.likelihood import Likelihood
from heldout.models.irls.problem import GLMProblem

FAMILIES = {
    "poisson": ("claims", {"family": "poisson", "exposure": "years"}),
    "gamma": ("cost", {"family": "gamma", "weights": "w"}),
    "inverse-gaussian": ("cost", {"family": "inverse-gaussian"}),
    "tweedie": ("I(cost * claims)", {"family": "tweedie:1.5", "exposure": "years"}),
    "binomial": ("sold", {"weights": "w"}),
    "multinomial": ("kind", {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("family", FAMILIES)
def test_glm_shortcut_matches_refit(family, split):
    response, options = FAMILIES[family]
    extra_term = "z" if family == "multinomial" else "offset(z / 4)"
    models = [f"{response} ~ x + z + twice + huge + region + rare", f"{response} ~ ns(x, 3) + {extra_term}"]
    table = simulate_table(60 if split == "loo" else 150)
    assert_shortcut_is_refit(models, table, tolerance=1e-7, **options, **SPLITS[split])


@pytest.mark.slow
@pytest.mark.parametrize("cv", [4, "loo"])
@pytest.mark.parametrize(
    "model",
    [
        "glm(link=probit): sold ~ x + region",
        "glm(link=cloglog): sold ~ x",
        "glm(link=cloglog): sold ~ x + flag",
        "glm(family=gaussian, link=log): cost ~ x + region",
        "glm(family=gamma, link=identity): cost ~ 0 + region",
        "glm(family=poisson, link=sqrt): claims ~ z",
        "glm(family=poisson): I(claims * (z > 0.8)) ~ x + factor(year) + region:rare",
    ],
)
def test_glm_matches_refit_with_other_links_and_empty_levels(model, cv):
    # `flag` separates its one row, so no fold may start from the fit on all rows.
    max_refit_count = ALL_FOLDS if "flag" in model else int("rare" in model)
    assert_shortcut_is_refit(
        model,
        simulate_table(45 if "flag" in model else 90),
        cv=cv,
        tolerance=1e-7,
        max_refit_count=max_refit_count,
    )


def test_glm_matches_refit_with_many_levels_across_blocks():
    table = simulate_table(24_000)
    table["many"] = np.random.default_rng(1).zipf(1.9, len(table)).clip(0, 150).astype(str)
    formula = "claims ~ many + factor(day) + ns(year, 3) + region"
    assert_shortcut_is_refit(formula, table, cv=3, family="poisson", exposure="years", tolerance=1e-7)


@pytest.mark.filterwarnings("ignore:The .* link function")
@pytest.mark.parametrize(
    ("response", "name", "link", "reference_family"),
    [
        ("claims", "poisson", None, sm.families.Poisson()),
        ("cost", "gamma", None, sm.families.Gamma(sm.families.links.Log())),
        ("cost", "gamma", "inverse", sm.families.Gamma()),
        ("cost", "inverse-gaussian", None, sm.families.InverseGaussian(sm.families.links.Log())),
        ("cost", "gaussian", "log", sm.families.Gaussian(sm.families.links.Log())),
        ("claims", "tweedie:1.3", None, sm.families.Tweedie(var_power=1.3)),
        ("share", "binomial", None, sm.families.Binomial()),
        ("share", "binomial", "probit", sm.families.Binomial(sm.families.links.Probit())),
        ("share", "binomial", "cloglog", sm.families.Binomial(sm.families.links.CLogLog())),
    ],
)
def test_glm_matches_statsmodels(response, name, link, reference_family):
    table = simulate_table(300).assign(share=lambda t: t.claims.clip(0, 5) / 5)
    formula = f"{response} ~ x + region"
    best = ho.compare(ho.GLM(formula, name, link), table, weights="w", loss="deviance").best
    expected = smf.glm(formula, table, family=reference_family, var_weights=table.w).fit(
        tol=1e-14, maxiter=500
    )
    assert best.coefficients == pytest.approx(expected.params.to_dict(), rel=1e-6)
    assert best.train_error * table.w.sum() == pytest.approx(expected.deviance, rel=1e-9)


def test_multinomial_matches_statsmodels():
    table = simulate_table(300)
    best = ho.compare("kind ~ x + region", table).best
    expected = smf.mnlogit(
        "code ~ x + region", table.assign(code=pd.factorize(table.kind, sort=True)[0])
    ).fit(disp=0)
    assert best.predict(table, "probability") == pytest.approx(expected.predict(table).to_numpy(), rel=1e-7)
    assert best.aic == pytest.approx(expected.aic)
    assert best.coefficients["c: x"] == pytest.approx(expected.params.loc["x", 1])


def test_glm_log_likelihood_matches_scipy():
    table = simulate_table(200).assign(trials=lambda t: t.claims + t.fold)
    counts = ho.compare("claims ~ x", table, family="poisson", exposure="years").best
    assert counts.log_likelihood == pytest.approx(
        stats.poisson.logpmf(table.claims, counts.predict(table)).sum()
    )
    proportions = ho.compare("I(claims / trials) ~ x", table, family="binomial", weights="trials").best
    expected = stats.binom.logpmf(table.claims, table.trials, proportions.predict(table))
    assert proportions.log_likelihood == pytest.approx(expected.sum())
    costs, rescaled = (
        ho.compare("cost ~ x", table, family="gamma", weights=table.w * k).best for k in (1, 50)
    )
    shape = table.w / (costs.train_error * table.w.mean())
    expected = stats.gamma.logpdf(table.cost, shape, scale=costs.predict(table) / shape)
    assert costs.aic == pytest.approx(6 - 2 * expected.sum()) == rescaled.aic


def test_glm_log_offset_equals_exposure():
    table = simulate_table()
    exposed = ho.compare("claims ~ x", table, family="poisson", exposure="years")
    offset = ho.compare("claims ~ x + offset(log(years))", table, family="poisson")
    assert offset.best.predict(table) == pytest.approx(exposed.best.predict(table))
    assert offset.baseline.test_error == pytest.approx(exposed.baseline.test_error * table.years.mean())
    assert offset.best.aic == pytest.approx(exposed.best.aic)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("terms", ["x + z + region + flag", "ns(year, 3) + z"])
def test_glm_approximate_loo_is_within_tolerance(family, terms, monkeypatch):
    response, options = FAMILIES[family]
    # `flag` separates its row from the other classes, which makes each exact fold slow.
    row_count = 120 if "flag" in terms and family in ("binomial", "multinomial") else 400

    def run_loo():
        return ho.compare(
            f"{response} ~ {terms}", simulate_table(row_count), cv="loo", loss="deviance", **options
        ).candidates[0]

    exact = run_loo()
    monkeypatch.setattr(approximate_loo, "MAX_EXACT_LOO_ROWS", 100)
    approximate = run_loo()
    assert (exact.route, approximate.status) == ("exact", exact.status)
    assert approximate.test_error == pytest.approx(exact.test_error, rel=1e-4)


@pytest.mark.parametrize("family", ["poisson", "gamma", "binomial", "multinomial"])
def test_glm_one_step_loo_matches_refit_and_solves_few_rows(family, monkeypatch):
    (response, options), table = FAMILIES[family], simulate_table(3000)
    solved_rows, fit = [], GLMFoldSolver.fit
    monkeypatch.setattr(GLMFoldSolver, "fit", lambda *args: solved_rows.extend(args[2]) or fit(*args))
    result = ho.compare(f"{response} ~ x + z", table, cv="loo", loss="deviance", **options)
    assert result.best.route == "approximate"
    assert 0 < len(solved_rows) < len(table) / 10
    row = min(set(range(len(table))) - set(solved_rows))
    splits = [(np.delete(np.arange(len(table)), row), [row])]
    refitted = ho.compare(f"{response} ~ x + z", table, cv=splits, loss="deviance", **options)
    kind = "probability" if family in ("binomial", "multinomial") else "response"
    np.testing.assert_allclose(
        result.predictions(kind).loc[row], refitted.predictions(kind).loc[row], rtol=1e-5
    )


def test_separation_is_named_and_floored_only_when_contradicted():
    clean = pd.DataFrame({"dose": [1, 2, 3, 7, 8, 9], "y": list("nnnyyy")})
    result = ho.compare("y ~ dose", clean, cv="loo", loss="log-loss")
    assert result.best.test_error == 0
    assert result.best.coefficients == {"Intercept": None, "dose": None}
    assert any("Separation" in note and "dose" in note for note in result.notes)
    crossed = ho.compare("y ~ dose", clean.assign(y=list("nnynyy")), cv="loo", loss="log-loss")
    probabilities = crossed.predictions("probability").iloc[:, 0].to_numpy()
    observed = np.where([0, 0, 1, 0, 1, 1], probabilities, 1 - probabilities)
    assert observed.min() == 0
    assert crossed.best.test_error == pytest.approx(-np.log(np.maximum(observed, 1e-7)).mean())


def test_glm_predicts_zero_for_all_zero_level():
    table = pd.DataFrame({"region": list("aaabbbccc"), "claims": [0, 0, 0, 1, 2, 3, 4, 4, 4]})
    result = ho.compare("claims ~ region", table, family="poisson", cv="loo")
    assert result.best.predict(table)[::3] == pytest.approx([0, 2, 4], abs=1e-12)
    assert set(result.best.coefficients.values()) == {None}  # the reference level is infinite
    assert "region[a]" in " ".join(result.notes)


def test_glm_reports_non_convergence(monkeypatch):
    monkeypatch.setattr(newton, "MAX_NEWTON_ITER", 2)
    table = pd.DataFrame({"x": np.arange(12.0), "y": [0, 0, 0, 0, 0, 0, 0, 1, 3, 9, 20, 50]})
    failed = ho.compare("glm(family=poisson): y ~ x", table, cv=3).candidates[0]
    assert (failed.status, failed.test_error) == ("failed", None)
    assert "did not converge" in failed.reason


@pytest.mark.parametrize(("row_count", "seed", "split"), [(8, 317, "grouped loo"), (25, 1308, "time")])
def test_multinomial_warm_start_does_not_leak_held_out_rows(row_count, seed, split):
    assert_shortcut_is_refit(
        "kind ~ C(year)",
        simulate_table(row_count, seed),
        tolerance=1e-7,
        max_refit_count=ALL_FOLDS,
        **SPLITS[split],
    )


def test_glm_matches_refit_with_per_fold_knots():
    formula, table = "claims ~ ns(x, 8) + z + C(year) * region", simulate_table(20_000)
    assert_shortcut_is_refit(formula, table, cv=3, family="poisson", exposure="years", tolerance=1e-7)


def test_glm_converges_where_fisher_scoring_oscillates():
    table = {"x": np.arange(1, 8), "y": [28, 1, 12, 5, 17, 7, 28]}
    best = ho.compare("y ~ x", table, cv="loo", family="inverse-gaussian").best
    assert best.test_error == pytest.approx(356.423644385, rel=1e-7)


def test_approximate_loo_is_accurate_despite_outlying_approximation():
    rng = np.random.default_rng(3)
    table = {"g": np.append(rng.integers(0, 40, 2098), [40, 40]), "y": rng.lognormal(0, 1.2, 2100)}
    table["y"][-2:] = 1, 1e-3
    g, y = table.values()
    mu = (np.bincount(g, y)[g] - y) / (np.bincount(g)[g] - 1)  # the mean of the level's other rows
    best = ho.compare("y ~ C(g)", table, cv="loo", family="gamma").best
    assert best.test_error == pytest.approx(2 * np.mean(y / mu - 1 - np.log(y / mu)), rel=1e-4)


@pytest.mark.parametrize("family", ["poisson", "gamma", "tweedie", "binomial"])
def test_start_derivatives_match_computed_derivatives(family):
    response, options = FAMILIES[family]
    (candidate_group,) = build_setup(
        f"{response} ~ x + year + region", simulate_table(), DataOptions(**options)
    ).candidate_groups
    dataset = candidate_group.dataset
    problem = GLMProblem.from_dataset(dataset, Design.learn(dataset), Likelihood(dataset.schema.family))
    start = problem.compute_start(candidate_group.dataset)
    actual = problem.get_start_derivatives(start)
    expected = problem.objective.compute_derivatives(candidate_group.dataset, start)
    assert actual.objective == pytest.approx(expected.objective, rel=1e-12)
    np.testing.assert_allclose(actual.assemble()[0], expected.assemble()[0], atol=1e-10)
    if family in ("poisson", "binomial"):  # for the others it is the expected Hessian
        np.testing.assert_allclose(actual.assemble()[1], expected.assemble()[1], atol=1e-10)


@pytest.mark.slow
def test_leave_one_out_refits_the_rows_that_are_predicted_at_zero(monkeypatch):
    rng, refitted, fit = np.random.default_rng(0), [], GLMFoldSolver.fit
    table = pd.DataFrame({"zone": np.arange(3000) % 60, "claims": rng.poisson(0.08, 3000)})
    assert (table.groupby("zone").claims.sum() == 1).any()
    monkeypatch.setattr(
        GLMFoldSolver, "fit", lambda *arguments: refitted.extend(arguments[2]) or fit(*arguments)
    )
    best = ho.compare("claims ~ C(zone)", table, family="poisson", cv="loo").best
    y = table.claims.to_numpy()
    mu = np.maximum((table.groupby("zone").claims.transform("sum").to_numpy() - y) / 49, 1e-7 * y.mean())
    expected = 2 * np.mean(y * np.log(np.maximum(y, 1) / mu) - y + mu)
    assert (best.route, best.test_error) == ("approximate", pytest.approx(expected, rel=1e-4))
    assert 0 < len(refitted) < len(table) / 2
