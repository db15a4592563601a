import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from claims_data import OPTIONS, PRICING_SPLITS, compute_tweedie_error, predict_by_fold, simulate_claims
from contract import ALL_FOLDS, assert_shortcut_is_refit
from policy_data import assert_results_equal, force_streaming, is_streamed, write_table

import heldout as ho

TABLE = simulate_claims(300)
MODEL = ho.FrequencySeverity("claims ~ age + region", "cost ~ power")


def fit_statsmodels(train, weights=None, limit=np.inf):
    """Return the two fits and the excess factor."""
    train = train.assign(w=train[weights] if weights else 1.0)
    frequency = smf.glm(
        "claims ~ age + region",
        train,
        family=sm.families.Poisson(),
        exposure=train.years,
        var_weights=train.w,
    )
    claims = train[train.claims > 0].eval("average = cost / claims").eval("w = w * claims")
    claims["capped"] = claims.average.clip(upper=limit)
    gamma = sm.families.Gamma(sm.families.links.Log())
    severity = smf.glm("capped ~ power", claims, family=gamma, var_weights=claims.w)
    fits = [model.fit(tol=1e-12, tol_criterion="params") for model in (frequency, severity)]
    return *fits, (claims.w @ claims.average) / (claims.w @ claims.capped)


@pytest.mark.parametrize(("weights", "limit"), [(None, np.inf), ("w", np.inf), ("w", 1200)])
def test_errors_match_statsmodels(weights, limit):
    def fit_and_predict(train, test):
        frequency, severity, factor = fit_statsmodels(train, weights, limit)
        return frequency.predict(test) * severity.predict(test) * factor

    response = "cost" if np.isinf(limit) else f"cap(cost, {limit})"
    text = f"frequency-severity: claims ~ age + region; {response} ~ power"
    best = ho.compare(text, TABLE, cv="column:fold", weights=weights, **OPTIONS).best
    w, fitted = TABLE[weights] if weights else 1.0, fit_and_predict(TABLE, TABLE)
    assert (best.label, best.route, best.aic) == (text, "exact", None)
    assert best.test_error == pytest.approx(
        compute_tweedie_error(TABLE, predict_by_fold(TABLE, fit_and_predict), w), 1e-7
    )
    assert best.train_error == pytest.approx(compute_tweedie_error(TABLE, fitted, w), 1e-7)
    np.testing.assert_allclose(
        best.predict(TABLE.drop(columns=["claims", "cost"])), fitted * TABLE.years, 1e-6
    )
    assert best.coefficients["severity: power"] == pytest.approx(
        fit_statsmodels(TABLE, weights, limit)[1].params["power"], 1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", PRICING_SPLITS.values(), ids=PRICING_SPLITS)
@pytest.mark.parametrize(
    "parts",
    [
        ("claims ~ age + region", "cost ~ power + region"),
        ("cap(claims, 2) ~ age", "ridge(penalty=c(0.1, 5)): cap(cost, 1500) ~ power"),
    ],
    ids=["glm", "capped ridge"],
)
def test_shortcut_matches_refit(parts, options):
    model = ho.FrequencySeverity(*parts)
    assert_shortcut_is_refit(model, simulate_claims(60), tolerance=1e-6, weights="w", **options)


def test_shortcut_matches_refit_with_knots_and_penalized_terms():
    model = ho.FrequencySeverity("claims ~ s(age, k=5) + re(region)", "cost ~ ns(power, 2)")
    assert_shortcut_is_refit(model, TABLE, cv=3, tolerance=1e-4, **OPTIONS)


@pytest.mark.parametrize("cv", [3, "loo", "holdout:0.3"])
def test_severity_without_fold_fits_predicts_rows_without_claims(cv):
    model = ho.FrequencySeverity("claims ~ age", "tree(depth=1..2): cost ~ power")
    options = {"route": "refit", "max_refit_count": ALL_FOLDS, "tolerance": 1e-6}
    assert_shortcut_is_refit(model, simulate_claims(30), cv=cv, **options, **OPTIONS)


def test_lognormal_severity_shortcut_matches_refit():
    model = ho.FrequencySeverity("claims ~ age", "log(cost) ~ power")
    assert_shortcut_is_refit(model, TABLE, cv=3, tolerance=1e-6, **OPTIONS)


def test_saturated_parts_without_exposure_predict_the_mean_cost_by_level():
    best = ho.compare(ho.FrequencySeverity("claims ~ region", "cost ~ region"), TABLE, cv=3).best
    np.testing.assert_allclose(best.predict(TABLE), TABLE.groupby("region").cost.transform("mean"), 1e-7)


def test_paths_of_both_parts_are_crossed():
    model = ho.FrequencySeverity(
        ho.Ridge("claims ~ age", penalty=[1, 1e5]), "cap(cost, c(900, 2000)) ~ power"
    )
    candidates = ho.compare({"two-part": model}, TABLE, cv=3, **OPTIONS).candidates
    assert candidates[1].label == "two-part (severity limit=900, frequency penalty=100000)"
    single = ho.FrequencySeverity(ho.Ridge("claims ~ age", penalty=1e5), "cap(cost, 900) ~ power")
    assert len(candidates) == 4
    assert candidates[1].test_error == pytest.approx(
        ho.compare(single, TABLE, cv=3, **OPTIONS).best.test_error
    )


def test_dot_excludes_the_count_from_every_model():
    table = TABLE[["age", "years", "claims", "cost"]]
    tweedie, two_part = ho.compare(
        ["cost ~ .", "frequency-severity: claims ~ .; cost ~ ."], table, **OPTIONS
    ).candidates
    assert list(tweedie.coefficients) == ["Intercept", "age"]
    assert list(two_part.coefficients) == [
        f"{part}: {name}" for part in ("frequency", "severity") for name in ("Intercept", "age")
    ]


def test_test_set_needs_no_counts():
    train, test = TABLE[:200], TABLE[200:]
    frequency, severity, _ = fit_statsmodels(train)
    expected = compute_tweedie_error(test, frequency.predict(test) * severity.predict(test))
    best = ho.compare(MODEL, train, test=test.drop(columns="claims"), **OPTIONS).best
    assert best.test_error == pytest.approx(expected, 1e-7)


def test_nested_error_of_one_candidate_is_its_test_error():
    result = ho.compare([MODEL, "fixed(kind=rate): cost ~ w"], TABLE, cv=3, nested=True, **OPTIONS)
    assert result.nested.test_error == pytest.approx(result.candidates[0].test_error, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"cv": 3}, {"cv": "time:day"}, {"cv": 3, "groups": "unit"}, {"cv": "loo"}], ids=str
)
def test_streamed_results_match_in_memory(options, tmp_path, monkeypatch):
    table = simulate_claims(40 if options["cv"] == "loo" else 200)
    models = [
        "frequency-severity: claims ~ age; cap(cost, 1500) ~ power",
        "cap(cost, 3000) ~ age",
        ho.FixedPredictions("current"),
    ]
    expected = ho.compare(models, table, **options, **OPTIONS)
    force_streaming(monkeypatch)
    actual = ho.compare(models, write_table(table, tmp_path, "file", [120]), **options, **OPTIONS)
    assert is_streamed(actual)
    assert_results_equal(actual, expected, 1e-6)


def test_dask_results_match_in_memory():
    frame = pytest.importorskip("dask.dataframe").from_pandas(TABLE, npartitions=2)
    actual, expected = (ho.compare(MODEL, table, cv=3, **OPTIONS).best for table in (frame, TABLE))
    assert actual.test_error == pytest.approx(expected.test_error, 1e-7)


@pytest.mark.slow
def test_bootstrap_standard_errors_match_the_asymptotic_ones():
    estimates = ho.bootstrap(MODEL, TABLE, resamples=100, **OPTIONS).estimates
    frequency, severity, _ = fit_statsmodels(TABLE)
    assert estimates["frequency: age"].se == pytest.approx(frequency.bse["age"], 0.3)
    assert estimates["severity: power"].se == pytest.approx(severity.bse["power"], 0.3)


def test_decompose_resamples_rows_and_refuses_a_truth():
    best = ho.decompose(MODEL, TABLE, refits=50, **OPTIONS).best
    assert 0 < best.variance < 0.1 * best.bias2_plus_noise
    with pytest.raises(ho.InputError, match="Omit truth"):
        ho.decompose(MODEL, TABLE, truth="current", dispersion=30, **OPTIONS)


@pytest.mark.parametrize(
    ("claims", "cost", "message"),
    [
        (0, 50, "cost is not zero in row 4, where claims is zero"),
        (2, 0, r"zero or negative in row 4.*I\(claims \* \(cost > 0\)\)"),
        (-1, 0, "claims is negative or not finite in row 4"),
    ],
)
def test_inconsistent_row_is_refused(claims, cost, message):
    table = TABLE.copy()
    table.loc[3, ["claims", "cost"]] = claims, cost
    with pytest.raises(ho.InputError, match=message):
        ho.compare(MODEL, table, **OPTIONS)


def test_count_expression_excludes_claims_without_cost():
    table = TABLE.assign(claims=TABLE.claims.clip(lower=1))
    model = ho.FrequencySeverity("I(claims * (cost > 0)) ~ age + region", "cost ~ power")
    expected = ho.compare(MODEL, TABLE, cv=3, **OPTIONS).best.test_error
    assert ho.compare(model, table, cv=3, **OPTIONS).best.test_error == pytest.approx(expected, 1e-12)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ("claims ~ age", "FREQUENCY; SEVERITY"),
        ("claims ~ age; cost ~ claims", "Neither part can use claims"),
        ("claims ~ age + I(cost > 0); cost ~ age", "Neither part can use cost"),
        ("cost ~ age; cost ~ age", "takes the claim count"),
        ("region ~ age; cost ~ age", "needs claim counts"),
        ("claims ~ age; power", "not a formula"),
        ("claims ~ age + offset(log(years)); cost ~ power", "count twice.*claims ~ age; cost ~ power"),
        ("claims ~ age; fixed: cost ~ current", "severity must be a formula"),
    ],
)
def test_invalid_parts_are_refused(parts, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare(f"frequency-severity: {parts}", TABLE, **OPTIONS)


def test_training_rows_without_claims_make_the_candidate_undefined():
    table = TABLE.assign(claims=TABLE.claims * (TABLE.fold == 1), cost=TABLE.cost * (TABLE.fold == 1))
    (candidate,) = ho.compare(MODEL, table, cv="column:fold", **OPTIONS).candidates
    assert candidate.status == "undefined"
    assert "no claims" in candidate.reason


def test_two_default_paths_keep_every_fourth_penalty():
    table = {
        "x": [0, 1, 2, 3] * 3,
        "claims": [1, 1, 2, 4] * 3,
        "cost": [9, 20, 50, 130, 11, 18, 70, 90, 8, 25, 60, 150],
    }
    options = {"family": "tweedie:1.5", "cv": 2}
    both = ho.compare("frequency-severity: lasso: claims ~ x; lasso: cap(cost, 30) ~ x", table, **options)
    single = ho.compare("frequency-severity: lasso: claims ~ x; cost ~ x", table, **options)
    penalties = [candidate.setting["frequency penalty"] for candidate in single.candidates]
    assert len(both.candidates) == 13 * 13
    assert [candidate.setting["frequency penalty"] for candidate in both.candidates[::13]] == penalties[::4]
