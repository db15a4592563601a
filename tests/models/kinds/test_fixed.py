import numpy as np
import pytest
from claims_data import OPTIONS, PRICING_SPLITS, compute_tweedie_error, simulate_claims
from contract import assert_shortcut_is_refit

import heldout as ho

TABLE = simulate_claims(200).eval("annual = current / years")


@pytest.mark.parametrize("exposure", ["years", TABLE.years.to_numpy().copy()], ids=["column", "array"])
@pytest.mark.parametrize("model", [ho.FixedPredictions("current"), "fixed(kind=rate): cost ~ annual"])
def test_error_is_that_of_the_column(model, exposure):
    result = ho.compare([model, "cap(cost, 3000) ~ age"], TABLE, family="tweedie:1.5", exposure=exposure)
    expected, candidate = compute_tweedie_error(TABLE, TABLE.annual), result.candidates[0]
    assert (candidate.test_error, candidate.train_error) == pytest.approx((expected, expected), 1e-12)
    assert not any("kind=" in note for note in result.notes)


@pytest.mark.parametrize("options", PRICING_SPLITS.values(), ids=PRICING_SPLITS)
def test_shortcut_matches_refit(options):
    assert_shortcut_is_refit("fixed: cost ~ current", TABLE[:30], **options)


def test_predict_returns_the_column_of_the_new_rows():
    best = ho.compare("fixed: cost ~ current", TABLE, **OPTIONS).best
    new_rows = {"current": [8, 9], "years": [2, 3]}
    np.testing.assert_allclose([best.predict(new_rows), best.predict(new_rows, "rate")], [[8, 9], [4, 3]])


def test_column_has_a_role_and_its_missing_rows_are_dropped():
    table = TABLE[["age", "cost"]].assign(**{"In force": TABLE.current.where(TABLE.index > 4)})
    result = ho.compare([ho.FixedPredictions("in force"), "cost ~ ."], table)
    assert (list(result.candidates[1].coefficients), result.rows_dropped) == (["Intercept", "age"], 5)


def test_probabilities_are_scored_for_two_classes():
    table = {"sold": ["no", "yes", "yes", "no"], "score": [0.2, 0.6, 0.9, 0.5]}
    best = ho.compare("fixed: sold ~ score", table, cv=2, loss="brier").best
    assert best.test_error == pytest.approx((0.04 + 0.16 + 0.01 + 0.25) / 4)


@pytest.mark.parametrize(
    ("model", "hint"),
    [("fixed: cost ~ annual", "kind=rate"), ("fixed(kind=rate): cost ~ current", "kind=response")],
)
def test_wrong_kind_gets_a_note(model, hint):
    assert any(f"set {hint}" in note for note in ho.compare(model, TABLE, **OPTIONS).notes)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ho.FixedPredictions("current"), "No model names the response"),
        ("fixed: cost ~ current + age", "one column"),
        ("fixed: cost ~ cost", "also a predictor"),
        ("fixed: cost ~ region", "holds labels"),
        ("fixed: cost ~ power", "is negative"),
        ("fixed: cap(cost, 5) ~ current", "no log or cap"),
        ("fixed(kind=total): cost ~ current", "response or rate"),
    ],
)
def test_invalid_model_is_refused(model, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare(model, TABLE, **OPTIONS)
