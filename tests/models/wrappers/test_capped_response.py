import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from claims_data import OPTIONS, PRICING_SPLITS, compute_tweedie_error, predict_by_fold, simulate_claims
from contract import assert_shortcut_is_refit

import heldout as ho

TABLE = simulate_claims(200)


def test_path_of_limits_matches_statsmodels():
    result = ho.compare(
        "cap(cost, c(1500, 4e3)) ~ age + power", TABLE, cv="column:fold", weights="w", **OPTIONS
    )
    for candidate, limit in zip(result.candidates, (1500, 4000), strict=True):

        def compute_factor(train, limit=limit):
            return (train.w @ train.cost) / (train.w @ train.cost.clip(upper=limit))

        def fit_and_predict(train, test, limit=limit):
            train = train.assign(rate=train.cost.clip(upper=limit) / train.years)
            family = sm.families.Tweedie(var_power=1.5)
            model = smf.glm("rate ~ age + power", train, family=family, var_weights=train.w * train.years)
            return model.fit(tol=1e-12, tol_criterion="params").predict(test) * compute_factor(train)

        expected = compute_tweedie_error(TABLE, predict_by_fold(TABLE, fit_and_predict), TABLE.w)
        assert (candidate.label, candidate.route) == (f"cap(cost, {limit}) ~ age + power", "exact")
        assert candidate.test_error == pytest.approx(expected, 1e-7)
        assert candidate.excess_factor == pytest.approx(compute_factor(TABLE), 1e-12)
        assert candidate.aic is None


def test_severity_model_caps_each_claim():
    best = ho.compare("cap(cost, 1200) ~ region", TABLE, family="gamma", exposure="claims").best
    sums = TABLE.assign(capped=np.minimum(TABLE.cost, 1200 * TABLE.claims)).groupby("region").sum()
    expected = sums.capped / sums.claims * sums.cost.sum() / sums.capped.sum()
    np.testing.assert_allclose(best.predict(sums.reset_index(), "rate"), expected, 1e-7)


@pytest.mark.parametrize("options", PRICING_SPLITS.values(), ids=PRICING_SPLITS)
@pytest.mark.parametrize("family", ["tweedie:1.5", "gaussian"])
def test_shortcut_matches_refit(family, options):
    options = options | {"family": family, "weights": "w"}
    assert_shortcut_is_refit(
        "cap(cost, 2500) ~ poly(age, 1..2) + region", simulate_claims(50), tolerance=1e-6, **options
    )


def test_out_of_bag_factor_excludes_the_row():
    capped = TABLE.assign(cost=TABLE.cost.clip(upper=2500))
    actual, inner = (
        ho.compare({"forest": ho.Forest(f"{response} ~ age", trees=30)}, table, cv="oob").predictions()[
            "forest"
        ]
        for response, table in (("cap(cost, 2500)", TABLE), ("cost", capped))
    )
    np.testing.assert_allclose(
        actual, inner * (TABLE.cost.sum() - TABLE.cost) / (capped.cost.sum() - capped.cost)
    )


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("cap(cost) ~ age", {}, "limits above 0"),
        ("cap(cost, c(5, -1)) ~ age", {}, "limits above 0"),
        ("cap(cost, Inf) ~ age", {}, "finite limits"),
        ("cap(cost, power) ~ age", {}, "needs a number"),
        ("log(cap(cost, 5)) ~ age", {}, "whole response"),
        ("cost ~ cap(age, 50)", {}, "use pmin"),
        ("cap(region, 5) ~ age", {}, "needs amounts"),
        ("cap(power, 5) ~ age", {}, "is negative"),
        ("cap(current, 5) ~ age", {"family": "gamma", "exposure": "years"}, "not an integer"),
    ],
)
def test_invalid_cap_is_refused(formula, options, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare(formula, TABLE, **options)
