"""Held-out predictions of zero. The data are simulated."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_tweedie_deviance
from sklearn.tree import DecisionTreeRegressor

import heldout as ho


@pytest.fixture
def policies():
    return pd.DataFrame(
        {"zone": list("aaaabbbbb"), "claims": [2, 1, 3, 1, 0, 0, 0, 0, 2], "years": np.linspace(0.5, 2, 9)}
    )


@pytest.mark.parametrize("power", [1, 1.5])
@pytest.mark.parametrize(
    "model",
    ["claims ~ zone", ho.Linear("claims ~ zone"), ho.Estimator(DecisionTreeRegressor(), "claims ~ zone")],
)
def test_zero_rate_is_scored_at_the_floor_for_every_model(policies, model, power):
    other_rows = (
        policies.groupby("zone")[["claims", "years"]].transform("sum") - policies[["claims", "years"]]
    )
    mu = np.maximum(other_rows.claims / other_rows.years, 1e-7 * policies.claims.sum() / policies.years.sum())
    y, weights = policies.claims / policies.years, policies.years
    expected = mean_tweedie_deviance(y, mu, sample_weight=weights, power=power)
    share = mean_tweedie_deviance(y[8:], mu[8:], power=power) * weights[8] / weights.sum() / expected
    result = ho.compare(model, policies, family=f"tweedie:{power}", exposure="years", cv="loo")
    assert result.best.test_error == pytest.approx(expected, rel=1e-6)
    (note,) = (note for note in result.notes if "scored as" in note)
    assert "1 held-out row (row 9; zone = b)" in note
    assert f"{100 * share:.3g}%" in note


def test_zero_probability_of_one_of_three_classes_is_scored_at_the_floor():
    table = pd.DataFrame({"zone": list("aaaaaabbbbb"), "y": list("ppqqrrppqqr")})
    result = ho.compare("y ~ zone", table, loss="log-loss", cv="loo")
    assert result.best.test_error == pytest.approx(-np.log([0.2] * 6 + [0.25] * 4 + [1e-7]).mean())
    assert any("row 11; zone = b" in note for note in result.notes)


def test_test_set_uses_the_training_mean(policies):
    result = ho.compare("claims ~ zone", policies[:8], test=policies[8:], family="poisson")
    assert result.best.test_error == pytest.approx(mean_tweedie_deviance([2], [1e-7 * 7 / 8], power=1))


def test_streamed_table_has_the_same_floor(policies):
    import dask.dataframe as dd

    options = {"family": "poisson", "exposure": "years", "cv": "3x2"}
    expected = ho.compare("claims ~ zone", policies, **options)
    result = ho.compare("claims ~ zone", dd.from_pandas(policies, npartitions=2), **options)
    assert result.best.test_error == pytest.approx(expected.best.test_error)
    assert result.notes == expected.notes
    assert any("1 held-out row" in note for note in result.notes)


def test_note_lists_the_rarest_level_first(policies):
    table = pd.concat([policies[:4]] * 5 + [policies[4:]]).assign(band=["low", "high"] * 12 + ["low"])
    notes = ho.compare("claims ~ band + zone", table, family="poisson", cv="loo").notes
    assert any("zone = b and band = low" in note for note in notes)


def test_negative_rate_is_not_floored():
    table = {"x": [0, 1, 2, 3, 9], "claims": [6, 4, 2, 1, 1]}
    result = ho.compare(ho.Linear("claims ~ x"), table, family="poisson", cv="loo")
    assert result.candidates[0].status == "infinite"


def test_tiny_responses_are_not_floored():
    table = {"zone": list("aabb"), "cost": [1e-5, 2e-5, 1e3, 2e3]}
    result = ho.compare(ho.Linear("cost ~ zone"), table, family="gamma", cv="loo")
    assert result.best.test_error == pytest.approx(mean_tweedie_deviance([1, 2], [2, 1], power=2))
