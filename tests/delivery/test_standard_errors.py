"""Standard errors against R, statsmodels and closed forms."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from policy_data import force_streaming, write_table

import heldout as ho
from heldout.delivery.summary import covariance

MOTOR = pd.read_csv("examples/motor.csv", nrows=3000).assign(household=lambda table: table.policy // 4)
CLAIMANTS = MOTOR.query("claims > 0")
POISSON_OPTIONS = {"family": "poisson", "exposure": "years"}

# The columns 2 and 4 of summary(fit)$coefficients in R, for the call in each comment, at epsilon = 1e-14.
R_CASES = {
    # glm(claims ~ age + log(power), poisson, offset = log(years))
    "poisson": (
        ("claims ~ age + log(power)", MOTOR, POISSON_OPTIONS),
        [[0.7670608, 0.003932507, 0.1725081], [1.817649e-08, 7.075065e-08, 6.834358e-06]],
    ),
    # glm(cost ~ age + log(power), Gamma("log"), weights = claims)
    "gamma": (
        ("cost ~ age + log(power)", CLAIMANTS, {"family": "gamma", "weights": "claims"}),
        [[0.6792043, 0.003089149, 0.1512312], [6.556315e-11, 0.9073446, 8.605252e-06]],
    ),
    # glm(factor(claimed) ~ age + log(power), binomial("probit"))
    "probit": (
        (ho.GLM("claimed ~ age + log(power)", "binomial", "probit"), MOTOR, {}),
        [[0.4568561, 0.00222561, 0.103804], [1.311661e-08, 7.541361e-06, 5.568481e-05]],
    ),
    # lm(cost ~ age + I(age^2))
    "polynomial": (
        ("cost ~ poly(age, 2)", MOTOR, {}),
        [[133.2963, 6.016651, 0.0637832], [1.217362e-06, 0.002827023, 0.01218138]],
    ),
    # MASS::glm.nb(bonus ~ age + log(power) + offset(log(years)))
    "negative binomial": (
        (ho.GLM("bonus ~ age + log(power)", "negative-binomial"), MOTOR, POISSON_OPTIONS),
        [[0.1723946, 0.0008052978, 0.03934773], [3.47879e-08, 2.198434e-272, 0.8661938]],
    ),
}


@pytest.mark.parametrize("name", R_CASES)
def test_standard_errors_and_p_values_match_r(name):
    (model, table, options), (se, p_value) = R_CASES[name]
    coefficients = ho.fit_model(model, table, **options).get_coefficients()
    assert_allclose(coefficients.se, se, rtol=2e-6)
    assert_allclose(np.log(coefficients.p_value), np.log(p_value), rtol=1e-4)


def test_intervals_match_statsmodels_on_a_path_and_at_any_level():
    result = ho.compare("cost ~ region + poly(age, 1..4)", MOTOR, weights="years", cv=2)
    expected = smf.wls("cost ~ region + age + I(age**2)", MOTOR, weights=MOTOR.years).fit()
    coefficients = result.candidates[1].fitted_model.get_coefficients()
    assert_allclose(coefficients[["lower", "upper"]], expected.conf_int(), rtol=1e-7)
    narrow = ho.fit_model(
        "cost ~ region + poly(age, 2)", MOTOR, weights="years", level=0.5
    ).get_coefficients()
    assert_allclose(narrow[["lower", "upper"]], expected.conf_int(0.5), rtol=1e-7)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_groups_give_cluster_robust_errors(monkeypatch, tmp_path, is_streamed):
    formula, table = "claims ~ region + age", MOTOR
    glm = smf.glm(formula, MOTOR, family=sm.families.Poisson(), exposure=MOTOR.years)
    expected = glm.fit(cov_type="cluster", cov_kwds={"groups": MOTOR.household}, tol=1e-13)
    monkeypatch.setattr(covariance, "_MAX_SCORE_CELL_COUNT", 2000)  # several passes
    if is_streamed:
        table = write_table(MOTOR, tmp_path, "file")
        force_streaming(monkeypatch, 700)
    coefficients = ho.fit_model(formula, table, groups="household", **POISSON_OPTIONS).get_coefficients()
    assert_allclose(coefficients.se, expected.bse, rtol=1e-6)
    assert "751 groups" in coefficients.attrs["note"]


def test_duplicated_rows_in_groups_leave_an_additive_models_errors_unchanged():
    formula, tripled = "claims ~ log(power) + s(age)", pd.concat([MOTOR] * 3)
    single, naive, robust = (
        ho.fit_model(formula, table, groups=groups, **POISSON_OPTIONS).get_coefficients().se["log(power)"]
        for table, groups in ((MOTOR, None), (tripled, None), (tripled, "policy"))
    )
    assert (naive * 3**0.5, robust) == pytest.approx((single, single), rel=0.08)


def test_multinomial_errors_match_statsmodels():
    expected = sm.MNLogit(MOTOR.region, sm.add_constant(MOTOR.age)).fit(disp=False)
    assert_allclose(
        ho.fit_model("region ~ age", MOTOR).get_coefficients().se, expected.bse.T.to_numpy().ravel(), 1e-6
    )


def test_ridge_errors_are_bayesian():
    x = sm.add_constant(MOTOR[["age", "power"]]).to_numpy()
    fitted = ho.fit_model(ho.Ridge("cost ~ age + power", 900), MOTOR)
    inverse = np.linalg.inv(x.T @ x + 900 * np.diag(x.var(axis=0)))
    dispersion = np.sum((MOTOR.cost - fitted.predict(MOTOR)) ** 2) / (len(x) - np.trace(inverse @ x.T @ x))
    assert_allclose(fitted.get_coefficients().se, np.sqrt(dispersion * inverse.diagonal()), rtol=1e-8)


def test_frequency_severity_has_the_errors_of_its_parts():
    model = ho.FrequencySeverity("claims ~ age", "cost ~ power")
    parts = (
        ho.fit_model("claims ~ age", MOTOR, **POISSON_OPTIONS),
        ho.fit_model("cost ~ power", CLAIMANTS, family="gamma", exposure="claims"),
    )
    actual = ho.fit_model(model, MOTOR, family="tweedie:1.5", exposure="years").get_coefficients()
    assert_allclose(actual, pd.concat(part.get_coefficients() for part in parts), rtol=1e-6)


def test_aliased_coefficient_has_no_error():
    table = MOTOR.assign(twice=2 * MOTOR.age)
    actual, expected = (
        ho.fit_model(f"cost ~ {terms}", table).get_coefficients() for terms in ("age + twice", "age")
    )
    assert_allclose(actual[:2], expected, rtol=1e-7)
    assert actual.loc["twice"].isna().all()


@pytest.mark.parametrize("model", ["lasso(penalty=1): cost ~ age + power", "stepwise: cost ~ age + power"])
def test_selected_terms_have_no_errors(model):
    fitted = ho.fit_model(model, MOTOR)
    coefficients = fitted.get_coefficients()
    assert coefficients.estimate.notna().all() and coefficients.drop(columns="estimate").isna().all(axis=None)
    assert "bootstrap" in coefficients.attrs["note"] and "bootstrap" in str(fitted)


def test_model_without_coefficients_is_refused():
    with pytest.raises(ho.InputError, match="no coefficients"):
        ho.fit_model("tree(depth=2): cost ~ age", MOTOR).get_coefficients()
