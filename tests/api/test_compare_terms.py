"""compare_terms against `compare` on the same formulas, written out."""

import json
from unittest.mock import patch

import numpy as np
import pytest
from contract import simulate_table

import heldout as ho
from heldout.cli import main
from heldout.models import refit
from heldout.models.subsets.quadratic import ConstrainedFactor

TABLE = simulate_table(200)
VARIANTS = {
    "- year": "{} + z * region",
    "- {}": "year + z * region",
    "- z:region": "{} + year + z + region",
    "+ rare": "{} + year + z * region + rare",
    "+ year:z": "{} + year + z * region + year:z",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "term", "options", "is_shared"),
    [
        ("y", "poly(x, 2)", {"weights": "w"}, True),
        ("y", "ns(x, 3)", {"cv": "time:day"}, True),
        ("claims", "C(unit)", {"family": "poisson", "exposure": "years", "loss": "mse"}, True),
        ("cost", "x", {"family": "gamma", "cv": "3x2"}, True),
        ("sold", "x", {"loss": "brier", "cv": "holdout:0.3"}, True),
        ("y", "x", {"cv": "loo"}, False),
        ("log(cost)", "x", {}, False),
        ("y", "s(x)", {}, False),
        ("ridge(penalty=1): y", "x", {}, False),
    ],
)
def test_compare_terms_equals_separate_models(model, term, options, is_shared):
    options, formula = {"cv": 3} | options, f"{model} ~ {term} + year + z * region"
    with patch.object(refit, "cross_validate", wraps=refit.cross_validate) as cross_validate:
        result = ho.compare_terms(formula, TABLE, add=["rare", "year:z"], **options)
    models = {label.format(term): f"{model} ~ {terms.format(term)}" for label, terms in VARIANTS.items()}
    expected = ho.compare(
        {result.reference.label: formula} | models, TABLE, reference=result.reference.label, **options
    )
    assert all(not call.args[1].formula.terms for call in cross_validate.call_args_list) == is_shared
    assert {candidate.label for candidate in result.candidates} == {result.reference.label, *models}
    for candidate in result.candidates:
        other = expected[candidate.label]
        names = ("test_error", "train_error", "aic", "parameters", "dispersion")
        assert (candidate.verdict, candidate.route) == (other.verdict, other.route)
        values = np.array([[getattr(c, name) for name in names] for c in (candidate, other)], float)
        np.testing.assert_allclose(*values, rtol=1e-6)


def test_compare_terms_equals_separate_model_with_many_levels():
    rng = np.random.default_rng(0)
    table = {"x": rng.normal(size=2400), "z": rng.normal(size=2400), "area": np.arange(2400) % 150}
    table["claims"] = rng.poisson(0.25 * np.exp(0.2 * table["x"]))  # some areas have no claim
    options = {"family": "poisson", "cv": 3}
    with patch.object(ConstrainedFactor, "from_factor", wraps=ConstrainedFactor.from_factor) as constrain:
        result = ho.compare_terms("claims ~ x + z + C(area)", table, **options)
    expected = ho.compare("claims ~ z + C(area)", table, **options)
    assert constrain.call_count == 2 * 4
    np.testing.assert_allclose(result.predictions()["- x"], expected.predictions().iloc[:, 0], rtol=1e-7)


def test_dot_adds_each_unused_column():
    result = ho.compare_terms("y ~ x", TABLE[["y", "x", "z", "tiny", "fold"]], add=".", cv="column:fold")
    assert [candidate.label for candidate in result.candidates] == ["y ~ x", "- x", "+ z", "+ tiny"]
    assert "Add z: the test error is lower with it." in result.notes


def test_only_term_of_flexible_model_drops_to_mean():
    result = ho.compare_terms("knn(k=5): y ~ x", TABLE)
    assert result["- x"].test_error == pytest.approx(result.baseline.test_error)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("y ~ poly(x, 1..3)", {}, "one candidate"),
        ("lasso: y ~ x + z", {}, "one candidate"),
        (["y ~ x", "y ~ z"], {}, "one model"),
        ("y ~ x", {"add": "x"}, "no term that the model lacks"),
        ("y ~ x", {"add": "offset(z)"}, "changes an offset"),
        ("y ~ x", {"add": [1]}, "add must be a term"),
        ("y ~ x", {"cv": "oob"}, "Use cv=10"),
        ("y ~ 1", {}, "no term to drop"),
    ],
)
def test_compare_terms_refuses_bad_input(model, options, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare_terms(model, TABLE, **options)


def test_terms_command_prints_json(tmp_path, capsys):
    TABLE.to_csv(tmp_path / "table.csv", index=False)
    assert main(["terms", str(tmp_path / "table.csv"), "y ~ x + z", "--add", "region", "--json"]) == 0
    output = json.loads(capsys.readouterr().out)
    expected = ho.compare_terms("y ~ x + z", TABLE, add="region")
    assert output["reference"] == "y ~ x + z"
    np.testing.assert_allclose([c["test_error"] for c in output["candidates"]], expected.table().test_error)
