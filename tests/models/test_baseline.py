"""Test the baseline, and the metrics and verdicts that depend on it."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from contract import simulate_table
from sklearn.metrics import r2_score

import heldout as ho

TABLE = simulate_table(200)


@pytest.mark.parametrize("cv", [5, "holdout:0.2", "time:day", "oob"])
def test_test_r2_uses_scored_rows_only(cv):
    model = "forest(trees=3): cost ~ x" if cv == "oob" else "cost ~ x"
    result = ho.compare(model, TABLE, cv=cv, weights="w")
    predictions = result.predictions().iloc[:, 0].dropna()
    expected = r2_score(TABLE.cost[predictions.index], predictions, sample_weight=TABLE.w[predictions.index])
    assert result.best.test_r2 == pytest.approx(expected)


def test_repeated_holdout_r2_counts_each_row_once():
    result = ho.compare("cost ~ x", TABLE, cv="holdout:0.1x3")
    scored = TABLE.cost[result.predictions().iloc[:, 0].notna()]
    assert result.best.test_r2 == pytest.approx(1 - result.best.test_error / scored.var(ddof=0))


def test_baseline_verdict_is_better_when_significant():
    result = ho.compare(["year ~ 0 + x", "year ~ 0 + z"], TABLE)
    assert result.baseline.verdict == "better"
    assert "Use none of the candidates" in str(result)
    assert ho.compare("year ~ x", TABLE).baseline.verdict == "tied"


def test_baseline_has_no_verdict_under_loo_with_balanced_classes():
    table = TABLE[:60].assign(kind=["a", "b", "c"] * 20)
    result = ho.compare("kind ~ z", table, cv="loo")
    assert (result.baseline.test_error, result.baseline.verdict) == (1, None)
    assert "better than the baseline" not in str(result)
    assert any("an error rate of 0.6667" in note for note in result.notes)


@pytest.mark.parametrize(
    ("model", "y", "family", "reference_family"),
    [
        ("glm(link=log): cost", TABLE.cost, None, sm.families.Gaussian(sm.families.links.Log())),
        ("ridge(link=log, penalty=1): cost", TABLE.cost, None, sm.families.Gaussian(sm.families.links.Log())),
        (
            "glm(link=cloglog): sold",
            TABLE.sold == "yes",
            None,
            sm.families.Binomial(sm.families.links.CLogLog()),
        ),
        ("linear: cost", TABLE.cost, "gamma", sm.families.Gaussian()),
    ],
)
def test_baseline_adds_offset_on_candidate_scale(model, y, family, reference_family):
    baseline = ho.compare(f"{model} ~ x + offset(years / 4)", TABLE, family=family).baseline
    null_fit = sm.GLM(y * 1.0, np.ones(len(y)), reference_family, offset=TABLE.years / 4).fit(tol=1e-12)
    assert baseline.coefficients["Intercept"] == pytest.approx(null_fit.params.iloc[0], rel=1e-6)


def test_baseline_omits_and_reports_offsets_on_different_scales():
    models = {
        "glm": "glm(link=log): cost ~ x + offset(years)",
        "tree": "tree(depth=1): cost ~ x + offset(years)",
    }
    result = ho.compare(models, TABLE)
    assert result.baseline.coefficients["Intercept"] == pytest.approx(TABLE.cost.mean())
    assert any("identity for tree and log for glm" in note for note in result.notes)


@pytest.mark.parametrize("model", ["kind", "ridge: kind"])
def test_multiclass_rejects_offset(model):
    with pytest.raises(ho.InputError, match="cannot apply an offset to one class"):
        ho.compare(f"{model} ~ x + offset(z)", TABLE)


def test_log_response_and_glm_share_baseline():
    models = ["log(cost) ~ x + offset(z)", "cost ~ x + offset(z)"]
    errors = pd.Series(
        ho.compare(model_list, TABLE, family="gamma").baseline.test_error
        for model_list in (models, models[::-1], models[1])
    )
    assert errors.nunique() == 1


@pytest.mark.parametrize("value", [0.1, 0.7, 3.3, 1e6 / 3])
def test_test_r2_is_none_for_constant_response(value):
    x = np.arange(60.0)
    for train_size in range(10, 40, 3):
        data = {"x": x, "y": np.where(x < train_size, np.sin(x), value)}
        cv = [(np.arange(train_size), np.arange(train_size, 60))]
        assert ho.compare("y ~ x", data, cv=cv).best.test_r2 is None


@pytest.mark.parametrize("cv", ["loo", "column:fold"])
def test_baseline_predicts_weighted_mean_of_training_rows(cv):
    fold_ids = TABLE.index if cv == "loo" else TABLE.fold
    totals = pd.DataFrame({"w": TABLE.w, "wy": TABLE.w * TABLE.y})
    training_totals = totals.sum() - totals.groupby(fold_ids).transform("sum")
    expected = np.average((TABLE.y - training_totals.wy / training_totals.w) ** 2, weights=TABLE.w)
    baseline = ho.compare("y ~ x", TABLE, cv=cv, weights="w").baseline
    assert (baseline.route, baseline.test_error) == ("exact", pytest.approx(expected, rel=1e-12))
