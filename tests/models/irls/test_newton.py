import numpy as np
import pytest
from contract import simulate_table

import heldout as ho
from heldout.data.options import DataOptions
from heldout.evaluation.setup import build_setup
from heldout.models.base import Model, ModelTags

COSTS = [1e-9, 2e-9, 1e3, 2e3]


@pytest.mark.parametrize("zones", ["aabb", "bbaa"])
@pytest.mark.parametrize("family", ["gamma", "tweedie:1.5"])
def test_glm_converges_when_level_means_differ_greatly(family, zones):
    result = ho.compare("cost ~ zone", {"cost": COSTS, "zone": list(zones)}, family=family, cv="loo")
    assert abs(result.best.coefficients["zone[T.b]"]) == pytest.approx(np.log(1e12))
    if family == "gamma":  # each row is predicted at half or twice its value
        assert result.best.test_error == pytest.approx(0.5)


@pytest.mark.parametrize(("family", "zones"), [("poisson", "aabb"), ("inverse-gaussian", "bbaa")])
def test_glm_fails_when_weights_hide_a_column(family, zones):
    result = ho.compare("cost ~ zone", {"cost": COSTS, "zone": list(zones)}, family=family, cv="loo")
    assert result.candidates[0].reason.startswith("The fit did not converge")


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize(
    "model",
    [ho.Linear("claims ~ x"), ho.GLM("claims ~ x"), ho.Ridge("claims ~ x", [0, 1]), ho.Lasso("claims ~ x")],
)
def test_settle_returns_same_class(model, family):
    (group,) = build_setup(model, simulate_table(), DataOptions(family=family)).candidate_groups
    assert type(group.model) is type(model)


@pytest.mark.parametrize(
    ("model_tags", "formula", "options", "message"),
    [
        (ModelTags(accepts_weights=False), "y ~ x", {"weights": "w"}, "does not accept weights"),
        (ModelTags(accepts_multiclass=False), "kind ~ x", {}, "more than two classes"),
        (ModelTags(), "y ~ z", {"missing": "keep"}, "cannot take missing values"),
    ],
)
def test_tags_are_checked_before_fitting(model_tags, formula, options, message):
    class TaggedModel(Model):
        tags = model_tags

        def fit(self, dataset):
            raise AssertionError("fit was called")

    table = simulate_table().assign(z=lambda table: table.z.where(table.z < 1))
    with pytest.raises(ho.InputError, match=message):
        ho.compare(TaggedModel(formula), table, **options)
