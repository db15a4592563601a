import numpy as np
import pandas as pd
import pytest
from contract import SPLITS, assert_shortcut_is_refit, simulate_table
from scipy import optimize, stats

import heldout as ho


def simulate_counts(row_count, mean, theta, seed=0):
    rng = np.random.default_rng(seed)
    x, years = rng.normal(size=row_count), rng.uniform(0.05, 1, row_count)
    means = mean * years * np.exp(0.3 * x) * (rng.gamma(theta, 1 / theta, row_count) if theta else 1)
    return pd.DataFrame({"x": x, "years": years, "claims": rng.poisson(means)})


@pytest.mark.slow
@pytest.mark.parametrize("split", SPLITS)
def test_negative_binomial_shortcut_matches_refit(split):
    table = simulate_table(60).assign(claims=lambda table: table.claims * (1 + 2 * (table.w > 2)))
    model = ho.GLM("claims ~ x + z + region", "negative-binomial")
    assert_shortcut_is_refit(model, table, exposure="years", tolerance=1e-7, **SPLITS[split])


@pytest.mark.parametrize(("mean", "theta"), [(0.3, 1), (5, 0.05), (50, 200), (1e6, 3), (1e5, 1e4)])
def test_theta_maximizes_likelihood(mean, theta):
    table = simulate_counts(1500, mean, theta)
    best = ho.compare(ho.GLM("claims ~ x", "negative-binomial"), table, exposure="years", cv=3).best
    means = table.years * np.exp(best.coefficients["Intercept"] + best.coefficients["x"] * table.x)

    def compute_loss(log_theta):
        return -stats.nbinom.logpmf(
            table.claims, np.exp(log_theta), 1 / (1 + means / np.exp(log_theta))
        ).sum()

    optimum = optimize.minimize_scalar(compute_loss, bounds=(-6, 12), options={"xatol": 1e-9})
    assert best.theta == pytest.approx(np.exp(optimum.x), rel=1e-4)
    assert best.log_likelihood == pytest.approx(-optimum.fun, rel=1e-9)


def test_negative_binomial_equals_poisson_on_underdispersed_counts():
    table = simulate_table().assign(claims=np.resize([2, 3, 4], 90))
    poisson, actual = ho.compare(
        [ho.GLM("claims ~ x", "poisson"), ho.GLM("claims ~ x", "negative-binomial")], table
    ).candidates
    assert actual.theta is None
    assert actual.test_error == pytest.approx(poisson.test_error, rel=1e-8)
    assert actual.aic == pytest.approx(poisson.aic + 2)


def test_negative_binomial_handles_level_without_claims():
    table = simulate_table().assign(claims=lambda table: table.claims**2 * (table.region != "east"))
    model = ho.GLM("claims ~ x + region", "negative-binomial")
    assert_shortcut_is_refit(model, table, cv=4, tolerance=1e-7)
    best = ho.compare(model, table, cv=4).best
    assert best.theta == pytest.approx(ho.compare(model, table[table.region != "east"], cv=4).best.theta)


@pytest.mark.parametrize(("mean", "theta"), [(5, 2), (1, 0.5), (5, None), (0.05, None)])
def test_overdispersion_note_appears_only_for_overdispersed_counts(mean, theta):
    for seed in range(5):
        table = simulate_counts(1000, mean, theta, seed)
        notes = ho.compare("claims ~ x", table, family="poisson", exposure="years", cv=2).notes
        assert any("overdispersed" in note for note in notes) == (theta is not None)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("glm(family=negative-binomial): cost ~ x", {}, "needs counts, but cost is not an integer in 90"),
        ("lasso(family=negative-binomial): cost ~ x", {}, "needs counts"),
        ("glm(family=negative-binomial, link=sqrt): claims ~ x", {}, "has no link sqrt"),
        ("claims ~ x", {"family": "negative-binomial"}, r"glm\(family=negative-binomial\)"),
    ],
)
def test_negative_binomial_rejects_invalid_input(model, options, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare(model, simulate_table(), **options)
