import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import heldout as ho
from heldout.report.worked.steps import StepTable, format_number

FOUR_POINTS = {"x": [1, 2, 3, 4], "y": [3, 7, 6, 10]}


def make_table(row_count=50):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"x": rng.normal(9, 1, row_count), "w": rng.uniform(1, 3, row_count), "t": np.arange(row_count)}
    )
    table["g"], table["n"] = rng.choice(list("abc"), row_count), rng.poisson(3, row_count)
    return table.assign(y=rng.normal(table.x), c=np.where(rng.normal(table.x) > 9, "yes", "no"))


def get_steps_text(result):
    return " ".join(str(result.steps()).split())


def get_steps_column(result, heading):
    grids = (part for step in result.steps().steps for part in step.parts if isinstance(part, StepTable))
    header, *rows = next(grid.rows for grid in grids if heading in grid.rows[0])
    return [float(row[header.index(heading)]) for row in rows if row[1:]]


def test_steps_match_worked_four_point_example():
    result = ho.compare("y ~ x", FOUR_POINTS, cv="loo")
    assert get_steps_column(result, "leverage h") == [0.7, 0.3, 0.3, 0.7]
    assert get_steps_column(result, "Xᵀy") == [26, 75]
    for line in (
        "ŷ = 1.5 + 2x",
        "Sxy / Sxx = 10 / 5 = 2",
        "1 − 5 / 25 = 0.8",
        "5 / 4 = 1.25",
        "/ 4 = 3.68481",
    ):
        assert line in get_steps_text(result)


def test_weighted_steps_match_statsmodels_and_truncate_tables():
    table = make_table()
    x = np.vander(table.x, 3, increasing=True)
    fit = sm.WLS(table.y, x, table.w).fit()
    leverages = table.w * np.einsum("ij,jk,ik->i", x, fit.normalized_cov_params, x)
    result = ho.compare("y ~ poly(x, 2)", table, cv="loo", weights="w")
    np.testing.assert_allclose(get_steps_column(result, "leverage h"), leverages[:12], rtol=1e-5)
    np.testing.assert_allclose(
        get_steps_column(result, "e / (1 − h)"), (fit.resid / (1 - leverages))[:12], rtol=1e-5
    )
    np.testing.assert_allclose(get_steps_column(result, "XᵀWy"), x.T @ (table.w * table.y), rtol=1e-5)
    assert "and 38 more" in get_steps_text(result)
    assert format_number(fit.rsquared) in get_steps_text(result)


def test_steps_derive_error_rate_from_confusion_matrix():
    result = ho.compare("c ~ x", make_table(), cv=5)
    counts = result.best.confusion
    assert (
        f"({counts['no']['yes']} + {counts['yes']['no']}) / 50 = {format_number(result.best.test_error)}"
        in get_steps_text(result)
    )
    assert (
        f"k = 2 AIC = 2k − 2 log L = 2 × 2 − 2 × ({format_number(result.best.log_likelihood)})"
        in get_steps_text(result)
    )


def test_compare_folds_steps_show_means_and_differences():
    result = ho.compare_folds(
        {"A": [412, 398, 455, 430, 405], "B": [470, 380, 520, 445, 435]}, train={"A": 380}
    )
    assert get_steps_column(result, "difference") == [58, -18, 65, 15, 30]
    for line in ("(412 + 398 + 455 + 430 + 405) / 5 = 420", "420 − 380 = 40", "√(1/5 + 1/4) = 22.5948"):
        assert line in get_steps_text(result)


@pytest.mark.parametrize(
    "split", [{"cv": cv} for cv in (7, "loo", "3x2", "holdout:0.5", "time:t")] + [{"test": make_table(9)}]
)
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("y ~ poly(x, 1..6)", {}),
        ("y ~ 0 + g + ns(x, 2) + offset(w)", {"loss": "mae"}),
        ("log(y) ~ x", {}),
        ("n ~ x", {"family": "poisson", "exposure": "w"}),
        ("knn(k=3): g ~ x", {}),
        ("c ~ x", {"groups": "t"}),
    ],
)
def test_steps_derive_test_error_for_every_model_and_split(model, options, split):
    if "test" in split and "groups" in options:  # a test set may not share a group with the data
        split = {"test": {**split["test"], "t": split["test"]["t"] + 1000}}
    result = ho.compare(model, make_table(), **options, **split)
    before_conclusion = get_steps_text(result).split("The conclusion")[0]
    assert format_number(result.best.test_error) in before_conclusion
    assert max(map(len, str(result.steps()).splitlines())) <= 80


def test_steps_show_failure_reason():
    assert "distinct values of x" in get_steps_text(ho.compare("y ~ poly(x, 3)", FOUR_POINTS, cv="loo"))


@pytest.mark.parametrize("weights", [None, "w"])
def test_steps_retransform_log_response_with_smearing(weights):
    table = make_table()
    w = table.w if weights else np.ones(50)
    fit = sm.WLS(np.log(table.y), sm.add_constant(table.x), w).fit()
    smear, result = np.average(np.exp(fit.resid), weights=w), ho.compare("log(y) ~ x", table, weights=weights)
    np.testing.assert_allclose(get_steps_column(result, "fitted m"), fit.fittedvalues[:12], rtol=1e-5)
    values = smear, np.exp(fit.fittedvalues[0]), get_steps_column(result, "fitted ŷ")[0]
    first_row_text = "{} × {} = {}".format(*map(format_number, values))
    assert f"/ {format_number(w.sum())} = {format_number(smear)}" in get_steps_text(
        result
    ) and first_row_text in get_steps_text(result)


@pytest.mark.parametrize(
    "model", ["log(y) ~ poly(x, 1..5)", "ridge: log(y) ~ x", "tree(depth=2): log(y) ~ x"]
)
def test_steps_show_smearing_for_every_model_kind(model):
    result = ho.compare(model, make_table())
    assert (
        f"= {format_number(result.best.predict(make_table())[0])} "
        in get_steps_text(result).split("S × exp(m)")[1][:80]
    )
