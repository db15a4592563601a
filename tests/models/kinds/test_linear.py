import mpmath
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from contract import SPLITS, assert_refit_matches_oracle, assert_shortcut_is_refit, simulate_table

import heldout as ho

FORMULAS = [
    "y ~ x + z + twice + huge + tiny + flag",
    "y ~ region * x + rare + offset(z)",
    "y ~ year + I(year^2) + I(year^3) + region * huge",
    "y ~ poly(x, 0..9) + rare",
    "y ~ ns(x, 4) + bs(z, 4) + cut(year, 3)",
    "y ~ 0 + region + poly(x, 2):z + region:rare",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "weights"), [*((split, "w") for split in SPLITS), ("k-fold", None), ("loo", None)]
)
@pytest.mark.parametrize("formula", FORMULAS)
def test_linear_shortcut_matches_refit(formula, split, weights):
    # Cubing a calendar year rounds away five of the digits that tell it from the lower powers.
    tolerance = 1e-6 if "year^3" in formula else 1e-9
    # A fold is refitted if its training rows make `flag` constant, or leave a cell of region:rare empty.
    max_refit_count = (3 if split == "time" else 1) * ("flag" in formula) + (
        "region:rare" in formula and split == "loo"
    )
    options = {"weights": weights, "tolerance": tolerance, "max_refit_count": max_refit_count}
    assert_shortcut_is_refit(formula, simulate_table(), **options, **SPLITS[split])


@pytest.mark.parametrize("split", [split for split in SPLITS if split != "loo"])
def test_log_response_shortcut_is_refit(split):
    formula = "log(cost) ~ poly(x, 1..2) + rare"
    assert_shortcut_is_refit(formula, simulate_table(), weights="w", **SPLITS[split])


def test_log_response_loo_matches_smeared_least_squares():
    def predict_with_smearing(train, test):
        fit = smf.ols("np.log(cost) ~ x", train).fit()
        return [np.exp(fit.predict(test)) * np.exp(fit.resid).mean()]

    assert_refit_matches_oracle("log(cost) ~ x", simulate_table(15), predict_with_smearing, cv="loo")


@pytest.mark.parametrize(
    ("formula", "max_refit_count"), [("y ~ poly(x, 1..3) + rare + flag", 2), ("y ~ ns(year, 2) + region", 0)]
)
@pytest.mark.parametrize("split", [{"cv": "loo", "groups": "unit"}, {"cv": 70}])
def test_linear_downdating_matches_refit_with_many_folds(formula, max_refit_count, split):
    assert_shortcut_is_refit(
        formula, simulate_table(400), weights="w", max_refit_count=max_refit_count, **split
    )


def test_coded_factors_match_refit_across_blocks():
    table = simulate_table(40_000)
    table["many"] = np.random.default_rng(1).zipf(1.9, len(table)).clip(0, 150).astype(str)
    assert_shortcut_is_refit("y ~ many + factor(day) * x + region + poly(z, 1..2)", table, cv=3, weights="w")


def test_coded_factor_loo_matches_refit():
    table = simulate_table(250).assign(many=lambda t: (t.unit % 70).astype(str))
    assert_shortcut_is_refit("y ~ many + region * x + poly(z, 1..2)", table, cv="loo", weights="w")


@pytest.mark.parametrize(
    ("formula", "reference_formula"),
    [
        ("y ~ region * x + z", "y ~ region * x + z"),
        ("y ~ region * poly(x, 2)", "y ~ region * (x + I(x**2))"),
        ("y ~ x * z * region", "y ~ x * z * region"),
        ("y ~ 0 + region + x", "y ~ 0 + region + x"),
        ("y ~ region / poly(x, 2)", "y ~ region / (x + I(x**2))"),
    ],
)
def test_linear_matches_statsmodels(formula, reference_formula):
    table = simulate_table()
    best = ho.compare(formula, table, weights="w").best
    reference = smf.wls(reference_formula, table, weights=table.w).fit()
    assert sorted(best.coefficients.values()) == pytest.approx(sorted(reference.params), rel=1e-9)
    assert best.log_likelihood == pytest.approx(reference.llf)
    assert best.aic == pytest.approx(reference.aic + 2)  # statsmodels does not count the dispersion
    assert best.rss == pytest.approx(reference.ssr)
    assert best.predict(table) == pytest.approx(reference.fittedvalues.to_numpy())


def test_leave_one_out_up_to_interpolation_matches_exact_arithmetic():
    x = np.linspace(0.5, 3, 30)
    y = np.sin(x) + np.random.default_rng(0).normal(0, 0.05, 30)
    candidates = ho.compare("y ~ poly(x, 0..29)", pd.DataFrame({"x": x, "y": y}), cv="loo").candidates
    with mpmath.workdps(120):
        q, _ = mpmath.qr(mpmath.matrix([[mpmath.mpf(v) ** j for j in range(30)] for v in x]))
        weights = q.T * mpmath.matrix(y.tolist())
        for degree in range(29):
            higher_degrees = range(degree + 1, 30)
            errors = [
                sum(q[i, j] * weights[j] for j in higher_degrees) / sum(q[i, j] ** 2 for j in higher_degrees)
                for i in range(30)
            ]
            assert candidates[degree].test_error == pytest.approx(
                float(sum(e**2 for e in errors) / 30), rel=1e-6
            )
    assert (candidates[29].status, candidates[29].aic) == ("undefined", None)
    assert candidates[29].train_error < 1e-20


@pytest.mark.parametrize("terms", ["poly(year, 5)", "huge", "rare * huge", "year + I(year^2)"])
@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("cost", "gamma")])
def test_linear_factor_without_intercept_is_equivalent(response, family, terms):
    table = simulate_table(120).replace("alone", "usual")
    models = [f"{response} ~ region + {terms}", f"{response} ~ 0 + region + {terms}"]
    with_intercept, without_intercept = ho.compare(models, table, cv="loo", family=family).candidates
    assert without_intercept.test_error == pytest.approx(with_intercept.test_error, rel=1e-8)
    expected = dict(with_intercept.coefficients)
    expected["region[east]"] = base = expected.pop("Intercept")
    expected |= {f"region[{name}]": base + expected.pop(f"region[T.{name}]") for name in ("north", "south")}
    assert without_intercept.coefficients == pytest.approx(expected, rel=1e-6)


def test_column_named_like_power_has_distinct_coefficient():
    table = simulate_table().rename(columns={"z": "x^2"})
    best = ho.compare("y ~ poly(x, 2) + `x^2`", table).best
    assert list(best.coefficients) == ["Intercept", "x", "x^2", "`x^2`"]
