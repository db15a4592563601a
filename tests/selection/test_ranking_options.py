"""`reference`, `select_by`, and actual against expected."""

import numpy as np
import pytest
from contract import simulate_table
from scipy import stats

import heldout as ho
from heldout.inference.verdicts import ErrorDistribution

TABLE = simulate_table(300)
MODELS = {"small": "y ~ year", "current": "y ~ z", "similar": "y ~ z + tiny", "large": "y ~ z + poly(x, 3)"}


def test_reference_gets_differences_and_verdicts():
    result, default_result = ho.compare(MODELS, TABLE, reference="current"), ho.compare(MODELS, TABLE)
    assert [candidate.verdict for candidate in result.candidates] == ["worse", "reference", "tied", "better"]
    assert (result.best.label, result.to_dict()["reference"]) == ("large", "current")
    assert result["large"].difference == pytest.approx(-default_result["current"].difference)
    assert result["large"].difference_se == pytest.approx(default_result["current"].difference_se)
    assert result.best.interval == default_result.best.interval


def test_reference_may_be_baseline():
    result = ho.compare(MODELS, TABLE, reference="baseline")
    assert (result.baseline.verdict, result["large"].verdict) == ("reference", "better")


def test_failed_reference_falls_back_to_best():
    result = ho.compare({"bad": "y ~ poly(flag, 2)", "good": "y ~ z"}, TABLE, reference="bad")
    assert (result.reference, result["good"].verdict) == (None, "best")
    assert any("reference, bad, has no test error" in note for note in result.notes)


@pytest.mark.parametrize(("rival_count", "expected"), [(1, stats.norm.ppf(0.975)), (5, 2.51), (10, 2.72)])
def test_reference_critical_value_matches_dunnett_table(rival_count, expected):
    distribution = ErrorDistribution(
        np.ones(rival_count + 1), 1e-4 * np.eye(rival_count + 1), 10**6, rival_count + 1
    )
    assert distribution.compute_reference_critical_value(0, 0.95) == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("criterion", ["aic", "aicc", "bic"])
def test_select_by_picks_lowest_criterion(criterion):
    result = ho.compare("y ~ poly(x, 1..9) + z", TABLE, select_by=criterion)
    assert result.best is min(result.candidates, key=lambda candidate: getattr(candidate, criterion))
    assert (result.best.verdict, result.best.difference, result.to_dict()["select_by"]) == (
        "best",
        0,
        criterion,
    )


def test_select_by_notes_disagreement_and_candidates_without_criterion():
    result = ho.compare({"line": "y ~ x", "knn": "knn(k=20): y ~ x"}, TABLE, select_by="bic")
    assert (result.best.label, result["knn"].verdict) == ("line", "better")
    assert any(
        'by BIC and AIC it is "line"; by cross-validation it is "knn"' in note for note in result.notes
    )
    assert any("no BIC for knn" in note for note in result.notes)


def test_nested_selects_by_the_same_criterion():
    model = "y ~ poly(x, 1..9) + z"
    result = ho.compare(model, TABLE, select_by="bic", nested=True, cv="column:fold")
    labels = [
        ho.compare(model, TABLE[TABLE.fold != fold], select_by="bic").best.label for fold in range(1, 5)
    ]
    assert result.nested.chosen == {label: labels.count(label) for label in labels}


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        (MODELS, {"reference": "curent"}, "Did you mean current"),
        ({"path": "y ~ poly(x, 1..2)"}, {"reference": "path"}, r"labels path \(degree=1\)"),
        (MODELS, {"select_by": "cp"}, "select_by must be"),
        ("knn(k=3): y ~ x", {"select_by": "aic"}, "needs a likelihood"),
        (
            ["claims ~ x", ho.Linear("claims ~ x")],
            {"select_by": "aic", "family": "poisson", "loss": "mse"},
            "counts",
        ),
    ],
)
def test_bad_ranking_options_are_refused(models, options, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare(models, TABLE, **options)


def test_actual_to_expected_is_ratio_of_held_out_totals():
    result = ho.compare("claims ~ x + z", TABLE, family="poisson", exposure="years", cv=3)
    assert result.best.actual_to_expected == pytest.approx(
        TABLE.claims.sum() / result.predictions().sum().iloc[0]
    )


@pytest.mark.parametrize(
    "model", ["y ~ poly(x, 1..2) + region", "ridge(penalty=5): y ~ x + z", "subset: y ~ x + z"]
)
@pytest.mark.parametrize("loss", ["mse", "mae"])
def test_validation_set_train_error_is_that_of_scored_fit(model, loss):
    result = ho.compare(model, TABLE, cv=[(np.arange(150), np.arange(200, 300))], weights="w", loss=loss)
    expected = ho.compare(model, TABLE[:150], weights="w", loss=loss)
    for candidate in (*result.candidates, result.baseline):
        assert candidate.train_error == pytest.approx(expected[candidate.label].train_error, rel=1e-9)
