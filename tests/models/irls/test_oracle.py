"""Lasso GLMs, the negative binomial and the dispersion against glmnet and MASS. oracle.R made the values."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from contract import iter_cross_validations

import heldout as ho
from heldout.models.refit import cross_validate, refit

ORACLE = json.loads(Path(__file__).with_name("oracle.json").read_text())
TABLE, TERMS = pd.DataFrame(ORACLE["table"]), "x + z + noise + region"
COUNT_OPTIONS = {"family": "poisson", "exposure": "years", "weights": "w"}
LASSO_CASES = {
    "poisson": (f"claims ~ {TERMS}", {}, COUNT_OPTIONS),
    "offset": (f"claims ~ {TERMS} + offset(shift)", {"l1_ratio": 0.5}, {"family": "poisson"}),
    "binomial": (f"sold ~ {TERMS}", {"l1_ratio": 0.5}, {"family": "binomial", "weights": "w"}),
    "probit": (f"sold ~ {TERMS}", {"link": "probit"}, {"family": "binomial"}),
    "gamma": (f"cost ~ {TERMS}", {"family": "gamma"}, {"weights": "w"}),
    "multinomial": (f"kind ~ {TERMS}", {}, {}),
    "multinomial_elastic_net": (f"kind ~ {TERMS}", {"l1_ratio": 0.3}, {"weights": "w"}),
}


def assert_both_routes_match(model, options, expected, tolerance):
    """Assert that the shortcut and the refit give the held-out `expected` means, or first-class probabilities."""
    ((group, folds, block),) = iter_cross_validations(model, TABLE, "column:fold", options)
    for route, name in ((cross_validate, "exact"), (refit, "refit")):
        with np.errstate(all="ignore"):
            cross_fit = route(group.model, group.dataset, folds)
        predictions = cross_fit.predict(block)
        assert cross_fit.route == name
        np.testing.assert_allclose(
            predictions[..., 0] if predictions.ndim == 3 else predictions, expected, rtol=tolerance
        )


@pytest.mark.parametrize("case", LASSO_CASES)
def test_lasso_glm_matches_glmnet(case):
    (formula, arguments, options), expected = LASSO_CASES[case], ORACLE["lasso"][case]
    model = ho.Lasso(formula, ORACLE["penalties"], **arguments)
    assert_both_routes_match(model, options, np.transpose(expected["predictions"]), 1e-6)
    if expected["coefficients"]:
        candidates = ho.compare(model, TABLE, cv=2, **options).candidates
        actual = np.array([list(candidate.coefficients.values()) for candidate in candidates])
        np.testing.assert_allclose(actual, expected["coefficients"], atol=1e-6)
        np.testing.assert_array_equal(actual == 0, np.equal(expected["coefficients"], 0))
        if "l1_ratio" not in arguments:
            assert [candidate.parameters for candidate in candidates] == (actual != 0).sum(axis=1).tolist()


@pytest.mark.parametrize("case", LASSO_CASES)
def test_default_lasso_path_starts_at_glmnets_largest_penalty(case):
    formula, arguments, options = LASSO_CASES[case]
    ((group, _, _),) = iter_cross_validations(ho.Lasso(formula, **arguments), TABLE, 2, options)
    penalties = group.model.penalty
    assert len(penalties) == 50
    assert 1 <= penalties[0] / ORACLE["lasso"][case]["max_penalty"] < 1.011  # rounded up to three digits
    assert penalties[-1] == pytest.approx(1e-4 * penalties[0], rel=0.01)


def test_negative_binomial_matches_mass():
    model, expected = ho.GLM("claims ~ x + z + region", "negative-binomial"), ORACLE["negative_binomial"]
    assert_both_routes_match(model, COUNT_OPTIONS, [expected["predictions"]], 1e-7)
    best = ho.compare(model, TABLE, exposure="years", weights="w").best
    np.testing.assert_allclose(list(best.coefficients.values()), expected["coefficients"], rtol=1e-7)
    for name in ("theta", "aic", "dispersion"):
        assert best.to_dict()[name] == pytest.approx(expected[name], rel=1e-7)


def test_negative_binomial_lasso_matches_glmnet_alternated_with_mass():
    best = ho.compare(ho.Lasso(f"claims ~ {TERMS}", 0.05, family="negative-binomial"), TABLE).best
    expected = ORACLE["negative_binomial_lasso"]
    np.testing.assert_allclose(list(best.coefficients.values()), expected["coefficients"], atol=1e-6)
    assert best.theta == pytest.approx(expected["theta"], rel=1e-6)


@pytest.mark.parametrize(
    ("family", "response"),
    [("poisson", "claims"), ("gamma", "cost"), ("binomial", "sold"), ("gaussian", "cost")],
)
def test_dispersion_matches_pearson_residuals(family, response):
    exposure = "years" if family == "poisson" else None
    best = ho.compare(ho.GLM(f"{response} ~ x + region", family), TABLE, weights="w", exposure=exposure).best
    assert best.dispersion == pytest.approx(ORACLE["dispersion"][family], rel=1e-7)
