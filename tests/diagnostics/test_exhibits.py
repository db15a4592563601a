"""Test the plot data against worked examples and the public predictions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from policy_data import force_streaming, is_streamed, simulate_policies, write_table
from sklearn.metrics import roc_auc_score

import heldout as ho
from heldout.diagnostics.fits import (
    PLOT_SAMPLE_SIZE,
    compute_fitted_curves,
    compute_held_out_residuals,
)

Z_95 = 1.959963984540054
POLICIES = simulate_policies()
POISSON_OPTIONS = {"family": "poisson", "exposure": "years"}


@pytest.fixture(scope="module")
def worked_example():
    """`by g` predicts rates of 1 for a and 3 for b, and `by h` predicts 1.5 for u and 2.5 for v."""
    train = {"g": list("aabb"), "h": list("uvuv"), "claims": [1, 1, 2, 4], "years": [1, 1, 1, 1]}
    test = {"g": list("aabb"), "h": list("uvuv"), "claims": [0, 2, 4, 4], "years": [1, 2, 2, 1]}
    return ho.compare({"by g": "claims ~ g", "by h": "claims ~ h"}, train, test=test, **POISSON_OPTIONS)


def test_actual_versus_expected_matches_worked_example(worked_example):
    exhibits = worked_example.exhibits()
    bins = exhibits.factors["h"]
    assert (exhibits.labels, bins.names) == (("by g", "by h"), ["u", "v"])
    assert_allclose(bins.weight, [3, 3])
    assert_allclose(bins.actual, [4 / 3, 6 / 3])
    assert_allclose(bins.expected, [[7 / 3, 5 / 3], [1.5, 2.5]], rtol=1e-7)
    dispersion = (1 + 0 + 4 + 1) / 12  # sum of squared residuals over the expected claim count
    assert_allclose(bins.margin, Z_95 * np.sqrt(dispersion * np.array([7, 5])) / 3, rtol=1e-7)


def test_lift_and_gini_match_worked_example(worked_example):
    exhibits = worked_example.exhibits()
    assert_allclose([exhibits.lift.weight, exhibits.lift.actual], [[3, 3], [2 / 3, 8 / 3]])
    assert_allclose(exhibits.calibration.expected[0], [1, 3], rtol=1e-7)
    # With two cells, the Gini is the curve's distance from the diagonal at its vertex.
    assert_allclose(exhibits.gini, [0.5 - 2 / 10, 0.5 - 4 / 10])


def test_double_lift_matches_worked_example(worked_example):
    # In order of g's rate over h's, the rows are av (0.4), au (0.67), bv (1.2) and bu (2).
    bins = worked_example.exhibits().double_lift
    assert_allclose(bins.actual, [2 / 3, 8 / 3])
    assert_allclose(bins.expected, [[1, 3], [6.5 / 3, 5.5 / 3]], rtol=1e-7)


def test_deviance_residuals_match_worked_example(worked_example):
    expected = [-np.sqrt(2), 0, -np.sqrt(2 * (4 * np.log(4 / 6) + 2)), np.sqrt(2 * (4 * np.log(4 / 3) - 1))]
    assert_allclose(compute_held_out_residuals(worked_example._get_subject()).values, expected, atol=1e-6)


def test_loo_residuals_and_fitted_curve_match_worked_example():
    result = ho.compare("y ~ x", {"x": [1, 2, 3, 4], "y": [3, 7, 6, 10]}, cv="loo")
    assert_allclose(
        compute_held_out_residuals(result._get_subject()).values,
        [-0.5 / 0.3, 1.5 / 0.7, -1.5 / 0.7, 0.5 / 0.3],
    )
    curves = compute_fitted_curves(result._get_subject())
    assert_allclose(curves.predictions[0], 1.5 + 2 * curves.grid)


def test_fitted_curves_match_predict_for_derived_columns():
    result = ho.compare(["cost ~ age + I(age^2)", "cost ~ log(age)"], POLICIES)
    curves = compute_fitted_curves(result._get_subject())
    assert_allclose(
        curves.predictions, [candidate.predict({"age": curves.grid}) for candidate in result.candidates]
    )
    assert list(result.exhibits().factors) == ["age"]


@pytest.mark.parametrize("cv", [5, "3x2", "holdout:0.3", "time:day"])
def test_factor_bins_sum_predictions_of_scored_rows(cv):
    result = ho.compare("claims ~ x + region", POLICIES, cv=cv, **POISSON_OPTIONS)
    table = POLICIES.assign(expected=result.predictions().iloc[:, 0]).dropna(subset="expected")
    sums = table.groupby("region", observed=True)[["years", "claims", "expected"]].sum()
    bins = result.exhibits().factors["region"]
    actual = np.array([bins.weight, bins.weight * bins.actual, bins.weight * bins.expected[0]]).T
    assert_allclose(actual, sums.loc[bins.names])


def test_roc_and_calibration_match_sklearn_and_pandas():
    result = ho.compare("lapsed ~ x + age", POLICIES, family="binomial")
    table = pd.DataFrame({"p": result.predictions("probability").iloc[:, 0], "y": POLICIES.lapsed}).dropna()
    exhibits = result.exhibits()
    assert np.trapezoid(*exhibits.roc[0][::-1]) == pytest.approx(roc_auc_score(table.y, table.p))
    means = table.groupby(pd.cut(table.p, 10), observed=True).mean()
    assert_allclose([exhibits.calibration.expected[0], exhibits.calibration.actual], [means.p, means.y])


def test_multiclass_calibration_uses_most_probable_class():
    result = ho.compare("cover ~ x", POLICIES)
    bins = result.exhibits().calibration
    assert np.average(bins.actual, weights=bins.weight) == pytest.approx(1 - result.best.error_rate)


def test_bin_margins_have_nominal_coverage():
    rng, covered = np.random.default_rng(0), []
    for _ in range(30):
        x, level, years = rng.normal(size=3000), rng.integers(0, 20, 3000), rng.uniform(0.1, 1, 3000)
        data = {"x": x, "level": level, "years": years, "claims": rng.poisson(years * np.exp(x / 2 - 1))}
        result = ho.compare(["claims ~ x", "claims ~ C(level)"], data, cv=3, **POISSON_OPTIONS)
        bins = result.exhibits().factors["level"]
        covered += list(np.abs(bins.actual - bins.expected[0]) <= bins.margin)
    assert 0.93 < np.mean(covered) < 0.98


def test_runner_up_comes_from_another_model():
    result = ho.compare({"path": "y ~ poly(x, 3..6)", "line": "y ~ x"}, "examples/curve.csv")
    assert [candidate.model for candidate in result._get_subject().leaders] == ["path", "line"]


def test_residuals_use_bounded_sample():
    result = ho.compare("cost ~ age", "examples/motor.csv")
    assert len(compute_held_out_residuals(result._get_subject()).values) == pytest.approx(
        PLOT_SAMPLE_SIZE, abs=5
    )


def test_streamed_exhibits_match_in_memory(monkeypatch, tmp_path):
    path, models = write_table(POLICIES, tmp_path, "file"), ["claims ~ x + region", "claims ~ age"]
    in_memory = ho.compare(models, path, cv=3, **POISSON_OPTIONS)
    force_streaming(monkeypatch, 300)
    streamed = ho.compare(models, path, cv=3, **POISSON_OPTIONS)
    assert is_streamed(streamed)
    actual, expected = streamed.exhibits(), in_memory.exhibits()
    assert_allclose(actual.gini, expected.gini, rtol=1e-6)
    assert_allclose(actual.factors["x"].expected, expected.factors["x"].expected, rtol=1e-6)
    assert_allclose(
        compute_held_out_residuals(streamed._get_subject()).values,
        compute_held_out_residuals(in_memory._get_subject()).values,
        rtol=1e-6,
    )
