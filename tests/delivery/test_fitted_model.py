import gc
import pickle
import weakref

import numpy as np
import pytest
from saved_models import KINDS, predict_numbers, simulate_new_rows, simulate_table
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import heldout as ho
from heldout.models.base import Model
from heldout.models.baseline import ConstantFit

pytestmark = pytest.mark.filterwarnings("ignore:.*never saw")
TABLE, NEW_ROWS = simulate_table(), simulate_new_rows(200)


def assert_form_matches_fit(candidate, table):
    """Compare the stored form with the predictions of the solver's or scikit-learn's own fit."""
    model, source = candidate.fitted_model, candidate.predictor
    block = model.encoder.read(table, source.dataset.formula.inputs)[1]
    with np.errstate(all="ignore"):
        expected, actual = source.fit.predict(block)[source.setting_index], model.form.evaluate(block)
    np.testing.assert_allclose(actual.T.reshape(expected.shape), expected, rtol=1e-10, atol=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_stored_form_predicts_as_the_fit_does(name):
    model, options = KINDS[name]
    result = ho.compare(model, TABLE, cv=2, **options)
    assert_form_matches_fit(result.candidates[0], NEW_ROWS)
    assert_form_matches_fit(result.baseline, NEW_ROWS)
    np.testing.assert_allclose(
        predict_numbers(ho.fit_model(model, TABLE, **options), NEW_ROWS),
        predict_numbers(result.candidates[0].fitted_model, NEW_ROWS),
        rtol=1e-4,  # iterative solvers start from different points
    )


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("y ~ zone + poly(x, 0..4)", {}),
        ("y ~ 0 + zone:x + zone:lapsed + I(1e4 + age) + I((1e4 + age) * x)", {}),
        ("y ~ x + I(2 * x) + age", {}),
        (ho.Lasso("grade ~ x + zone", penalty=[0.1, 0.001]), {}),
        (ho.Ridge("log(size) ~ ns(x, 3) * zone", penalty=[0, 1]), {}),
        (ho.Tree("y ~ I(1e9 + x) + zone:age + cut(age, 4) + offset(years)", depth=[1, 4, 20]), {}),
        (ho.Forest("lapsed ~ gaps + zone", trees=[2, 7]), {"missing": "keep"}),
        (ho.Boosting("lapsed ~ gaps + zone", trees=[1, 9]), {"missing": "keep"}),
        (ho.Boosting("size ~ x + offset(log(years))", trees=[9, 2]), {"family": "gamma"}),
    ],
    ids=str,
)
def test_every_candidate_of_a_path_has_its_own_form(model, options):
    for candidate in ho.compare(model, TABLE, cv=2, **options).candidates:
        assert_form_matches_fit(candidate, NEW_ROWS)


@pytest.mark.parametrize("model", ["y ~ x + zone", ho.Tree("y ~ x + zone", depth=2)], ids=str)
def test_fitted_model_holds_no_training_rows(model):
    table = simulate_table(20_000).assign(customer=lambda table: [f"id{index}" for index in table.index])
    result = ho.compare(model, table, groups="customer", cv=2, loss=ho.Loss("own", lambda y, p: abs(y - p)))
    fitted_model, dataset = result.best.fitted_model, weakref.ref(result.best.predictor.dataset)
    del result
    gc.collect()
    assert dataset() is None
    assert len(pickle.dumps(fitted_model)) < 40_000  # one column takes 160,000 bytes


@pytest.mark.parametrize(
    "model", ["y ~ x + zone", ho.KNN("y ~ x + zone", k=3), ho.Estimator(Ridge(), "y ~ x + zone")], ids=str
)
def test_pickled_model_predicts_the_same(model):
    fitted_model = ho.fit_model(model, TABLE)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(fitted_model)).predict(NEW_ROWS), fitted_model.predict(NEW_ROWS)
    )


def test_fitted_model_is_detached_from_a_large_shared_array(monkeypatch):
    monkeypatch.setattr("heldout.data.snapshot.MAX_COPIED_BYTES", 0)
    x = TABLE[["x", "years"]].to_numpy().copy()
    model, new_x = ho.fit_model(ho.KNN(k=2), (x, TABLE.y.to_numpy())), x[:20].copy()
    expected = model.predict(new_x)
    x[:] = 0
    np.testing.assert_array_equal(model.predict(new_x), expected)


def test_subclass_that_predicts_otherwise_does_not_inherit_a_stored_form(tmp_path):
    class DoubledFit(ConstantFit):
        def predict(self, block):
            return 2 * super().predict(block)

    class Doubled(Model):
        def fit(self, dataset):
            return DoubledFit(np.array(3.0), dataset.schema.family)

    model = ho.fit_model(Doubled("y ~ x"), TABLE)
    assert model.predict({"x": [0.5]}).tolist() == [6.0]
    with pytest.raises(ho.InputError, match="cannot be saved"):
        ho.save_model(model, tmp_path / "model.json")


def test_fit_model_refuses_several_candidates_and_reports_a_failed_fit():
    with pytest.raises(ho.InputError, match=r"makes 3 candidates.*let compare select"):
        ho.fit_model("y ~ poly(x, 1..3)", TABLE)
    with pytest.raises(ho.InputError, match="cannot be fitted: it needs 3 distinct values of rare"):
        ho.fit_model("y ~ poly(rare, 2)", TABLE)


def test_summary_names_the_response_family_and_columns():
    text = str(ho.fit_model("claims ~ log(age) + zone", TABLE, family="poisson", exposure="years"))
    assert all(word in text for word in ("claims ~ log(age) + zone", "poisson", "300 rows", "years"))
    assert max(map(len, text.splitlines())) <= 80


def test_bare_pipeline_is_returned_fitted_on_all_rows():
    x, y = TABLE[["x", "zone"]], TABLE.lapsed
    encoder = make_column_transformer((OneHotEncoder(), ["zone"]), remainder="passthrough")
    pipeline = make_pipeline(encoder, LogisticRegression())
    result = ho.compare([pipeline, ho.GLM()], (x, y), cv=3)
    estimator = result.candidates[0].estimator
    assert estimator is not pipeline and not hasattr(pipeline, "classes_")
    np.testing.assert_allclose(estimator.predict_proba(x), pipeline.fit(x, y).predict_proba(x), rtol=1e-9)
    assert estimator.predict(x).tolist() == result.candidates[0].predict(x).tolist()
    assert result.candidates[1].estimator is None


def test_bare_estimator_without_a_pair_is_told_to_give_a_formula():
    with pytest.raises(ho.InputError, match=r'Estimator\(estimator, "y ~ x"\)'):
        ho.compare(Ridge(), TABLE)


def test_reader_notes_on_the_columns_of_other_models_are_left_out():
    table = {"zone": ["01", "02", "03"] * 4, "x": range(12), "y": [1, 5, 2, 2, 6, 3, 1, 7, 2, 3, 5, 4]}
    result = ho.compare({"number": "y ~ zone", "labels": "y ~ C(zone)", "unused": "y ~ x"}, table, cv=2)
    assert "leading zeros were read as numbers" in " ".join(result["number"].fitted_model.notes)
    assert result["labels"].fitted_model.notes == result["unused"].fitted_model.notes == ()


def test_a_model_without_relativities_is_named(tmp_path):
    table = {"cost": [1, 2, 3, 4], "premium": [1, 2, 3, 5]}
    model = ho.compare({"current": "fixed: cost ~ premium"}, table, cv=2).best.fitted_model
    with pytest.raises(ho.InputError, match="'current' has no relativities"):
        model.write_rating_table(tmp_path / "tariff.csv")
