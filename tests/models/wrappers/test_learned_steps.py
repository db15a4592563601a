"""Imputation and tuned thresholds, which are learnt within each training fold."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import heldout as ho

FOLD_IDS = np.arange(160) % 4
SPLITS = [(np.flatnonzero(fold != FOLD_IDS), np.flatnonzero(fold == FOLD_IDS)) for fold in range(4)]


def make_table():
    rng = np.random.default_rng(0)
    x, z, zone = rng.lognormal(size=160), rng.normal(size=160), rng.choice(["a", "b", "c"], 160)
    table = pd.DataFrame({"x": x, "z": z, "zone": zone, "y": np.exp(np.log(x) / 2 + rng.normal(0, 0.2, 160))})
    table["event"] = (2 * z + rng.logistic(size=160) > 2.5) * 1
    return table.assign(x=table.x.mask(rng.random(160) < 0.3), zone=table.zone.mask(rng.random(160) < 0.2))


TABLE = make_table()


def fill_from(training, table):
    return table.fillna({"x": training.x.median(), "z": training.z.median(), "zone": training.zone.mode()[0]})


@pytest.mark.parametrize(
    "model",
    [
        "y ~ x + z + zone",
        "log(y) ~ ns(x, 3) + zone",
        "y ~ s(x, k=5) + re(zone)",
        "lasso(penalty=0.01): y ~ x + zone",
        "tree(depth=3): y ~ x + zone",
        "knn(k=3): y ~ x + z",
        ho.Estimator(LinearRegression(), "y ~ x + z", encode=False),
    ],
)
def test_imputation_equals_filling_from_training_rows(model):
    result = ho.compare(model, TABLE, cv=FOLD_IDS, missing="impute")
    for training_indices, test_indices in SPLITS:
        training, test = TABLE.iloc[training_indices], TABLE.iloc[test_indices]
        expected = ho.fit_model(model, fill_from(training, training)).predict(fill_from(training, test))
        np.testing.assert_allclose(result.predictions().iloc[test_indices, 0], expected, rtol=1e-5)


def test_imputation_of_array_equals_sklearn_pipeline():
    X, y = TABLE[["x", "z"]].to_numpy(), TABLE.y.to_numpy()
    pipeline = make_pipeline(SimpleImputer(strategy="median"), LinearRegression())
    result = ho.compare(ho.Linear(), (X, y), cv=FOLD_IDS, missing="impute")
    np.testing.assert_allclose(result.predictions().iloc[:, 0], cross_val_predict(pipeline, X, y, cv=SPLITS))
    assert np.isnan(X).any()


@pytest.mark.parametrize("model", ["y ~ x + z + zone", "y ~ z", "tree(depth=3): y ~ x + z + zone"])
def test_saved_model_imputes(model, tmp_path):
    new_rows = TABLE.assign(z=TABLE.z.mask(FOLD_IDS == 0))
    expected = ho.fit_model(model, fill_from(TABLE, TABLE)).predict(fill_from(TABLE, new_rows))
    fitted = ho.compare(model, TABLE, missing="impute").best.fitted_model
    ho.save_model(fitted, tmp_path / "model.json")
    for copy in (fitted, pickle.loads(pickle.dumps(fitted)), ho.load_model(tmp_path / "model.json")):
        np.testing.assert_allclose(copy.predict(new_rows), expected)


def test_tuned_threshold_ignores_held_out_responses():
    table = TABLE.assign(g=np.arange(160))
    flipped = table.assign(event=np.where(FOLD_IDS == 0, 1 - table.event, table.event))
    options = {"loss": "f1", "threshold": "tune", "missing": "impute"}
    classes, flipped_classes = (
        ho.compare("event ~ z + x", rows, cv=FOLD_IDS, **options).predictions().iloc[:, 0]
        for rows in (table, flipped)
    )
    training, test = table[FOLD_IDS != 0], table[FOLD_IDS == 0]
    expected = ho.fit_model("event ~ z + x", training, **options).predict(test).tolist()
    assert classes[FOLD_IDS == 0].tolist() == flipped_classes[FOLD_IDS == 0].tolist() == expected
    assert classes.tolist() != flipped_classes.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["f1", "f1_weighted"])
def test_tuned_threshold_maximizes_inner_score(loss):
    average = "binary" if loss == "f1" else "weighted"
    table = TABLE[:60]
    scores = ho.compare("event ~ z", table, cv=5, loss=loss).predictions("probability").iloc[:, 0]
    threshold = ho.fit_model("event ~ z", table, loss=loss, threshold="tune").schema.threshold
    expected = max(f1_score(table.event, scores >= score, average=average) for score in scores)
    assert f1_score(table.event, scores > threshold, average=average) == pytest.approx(expected)


def test_tuned_threshold_follows_costs_and_is_saved(tmp_path):
    options = {"loss": [[0, 1], [10, 0]], "cv": 4}
    result, untuned = (ho.compare("event ~ z", TABLE, threshold=t, **options) for t in ("tune", None))
    assert result.threshold == result.best.threshold < 0.3
    assert result.best.test_error < untuned.best.test_error
    ho.save_model(result.best.fitted_model, tmp_path / "model.json")
    expected = result.best.predict(TABLE, "probability") > result.threshold
    np.testing.assert_array_equal(ho.load_model(tmp_path / "model.json").predict(TABLE), expected)


def test_tuned_threshold_applies_to_decision_function():
    X, y = TABLE[["z"]], TABLE.event
    best = ho.compare(LinearSVC(), (X, y), cv=3, loss="balanced-accuracy", threshold="tune").best
    assert best.threshold < 0
    np.testing.assert_array_equal(
        best.predict(X), LinearSVC().fit(X, y).decision_function(X) > best.threshold
    )


@pytest.mark.parametrize(
    ("function", "model", "options", "message"),
    [
        (ho.compare, "forest(trees=5): y ~ x", {"missing": "impute", "cv": "oob"}, "cv='oob' has none"),
        (ho.compare, "y ~ z", {"threshold": "tune"}, "needs two classes"),
        (ho.decompose, "y ~ x", {"missing": "impute"}, "does not support"),
        (ho.decompose, "y ~ z", {"loss": "rmse"}, "rmse has no bias"),
        (ho.bootstrap, "y ~ x", {"missing": "impute"}, "does not support"),
    ],
)
def test_unsupported_combination_is_refused(function, model, options, message):
    with pytest.raises(ho.InputError, match=message):
        function(model, TABLE, **options)


def test_imputed_smooth_has_effect_plot():
    result = ho.compare("y ~ s(x, k=5)", TABLE, cv=2, missing="impute")
    assert np.isfinite(result.plot("effect").axes[0].get_xlim()).all()
