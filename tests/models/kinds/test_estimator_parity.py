"""An estimator scores what scikit-learn gives on the same frame and folds. All data are simulated."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from contract import simulate_table
from lightgbm import LGBMRegressor
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import ExtraTreesRegressor, RandomForestClassifier, StackingClassifier
from sklearn.linear_model import LassoCV, LogisticRegression, RidgeClassifier
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    KFold,
    PredefinedSplit,
    ShuffleSplit,
    cross_val_predict,
    cross_val_score,
)
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline

import heldout as ho

TABLE = simulate_table(120).astype({"sold": object, "kind": object}).assign(fold=np.arange(120) % 3)
X, FOLDS = TABLE[["x", "z"]], PredefinedSplit(TABLE.fold)
LOW_THRESHOLD = FixedThresholdClassifier(LogisticRegression(), threshold=0.2)


class LeastLikelyClassifier(LogisticRegression):
    def predict(self, x):
        return self.classes_[self.predict_proba(x).argmin(axis=1)]


class FrameRecorder(RegressorMixin, BaseEstimator):
    frames = None

    def fit(self, x, y):
        self.predict(x)
        return self

    def predict(self, x):
        self.frames.append(x)
        return np.zeros(len(x))


@pytest.fixture
def frames(monkeypatch):
    monkeypatch.setattr(FrameRecorder, "frames", [])
    return FrameRecorder.frames


@pytest.fixture
def typed_table():
    times = pd.date_range("2024-03-30 01:02:03.000004", periods=12, freq="7h", tz="Europe/Paris")
    return pd.DataFrame(
        {
            "text": pd.Series(["a", "b", "007"] * 4, dtype=object),
            "string": pd.array(["u", "v"] * 6, dtype="string"),
            "grade": pd.Categorical(["low", "high"] * 6, ["low", "unused", "high"], ordered=True),
            "nullable": pd.array([1, None, 3] * 4, dtype="Int16"),
            "flag": [True, False] * 6,
            "optional_flag": pd.array([True, None, False] * 4, dtype="boolean"),
            "identifier": 2**60 + np.arange(12),
            "single": np.arange(12, dtype=np.float32) / 3,
            "time": times,
            "y": np.arange(12.0),
        }
    ).set_axis(np.arange(12)[::-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "response", "options"),
    [
        (LOW_THRESHOLD, "sold", {}),
        (LOW_THRESHOLD, "sold", {"positive": "no"}),
        (KNeighborsClassifier(2), "sold", {}),
        (KNeighborsClassifier(2), "sold", {"positive": "no"}),
        (RandomForestClassifier(4, random_state=0), "kind", {}),
        (LeastLikelyClassifier(), "kind", {}),
        (StackingClassifier([("line", LogisticRegression())], LogisticRegression(), cv=2), "kind", {}),
    ],
)
def test_classes_come_from_predict(estimator, response, options, tmp_path):
    y, model = TABLE[response], {"model": ho.Estimator(estimator, f"{response} ~ x + z")}
    expected = cross_val_predict(estimator, X, y, cv=FOLDS)
    fitted_classes = clone(estimator).fit(X, y).predict(X)
    result = ho.compare(model, TABLE, cv="column:fold", nested=True, **options)
    assert result.best.test_error == result.best.error_rate == pytest.approx(np.mean(expected != y))
    assert result.nested.test_error == pytest.approx(result.best.test_error)
    assert result.best.train_error == pytest.approx(np.mean(fitted_classes != y))
    counts = [list(row.values()) for row in result.best.confusion.values()]
    assert counts == confusion_matrix(y, expected, labels=list(result.best.confusion)).tolist()
    assert result.predictions()["model"].tolist() == expected.tolist()
    assert result.best.predict(X).tolist() == fitted_classes.tolist()
    result.write_predictions(tmp_path / "predictions.csv")
    assert pd.read_csv(tmp_path / "predictions.csv")["model"].tolist() == expected.tolist()
    tested = ho.compare(model, TABLE, test=TABLE, loss="log-loss", **options)
    assert tested.best.error_rate == pytest.approx(np.mean(fitted_classes != y))


@pytest.mark.parametrize("threshold", [0.5, 0.7])
def test_explicit_threshold_overrides_predict(threshold):
    probabilities = cross_val_predict(LOW_THRESHOLD, X, TABLE.sold, cv=FOLDS, method="predict_proba")[:, 1]
    result = ho.compare(ho.Estimator(LOW_THRESHOLD, "sold ~ x + z"), TABLE, cv=FOLDS, threshold=threshold)
    assert result.best.test_error == pytest.approx(
        np.mean((probabilities > threshold) != (TABLE.sold == "yes"))
    )


@pytest.mark.parametrize("positive", ["yes", "no"])
def test_auc_uses_the_decision_function(positive):
    expected = cross_val_score(RidgeClassifier(), X, TABLE.sold, cv=FOLDS, scoring="roc_auc").mean()
    models = ["sold ~ z", ho.Estimator(RidgeClassifier(), "sold ~ x + z")]
    assert ho.compare(models, TABLE, cv=FOLDS, positive=positive).candidates[1].auc == pytest.approx(expected)


@pytest.mark.parametrize("labels", [["a", "b", "c"], [1, 2, 5]])
def test_xgboost_takes_any_labels_when_a_fold_lacks_a_class(labels):
    estimator = pytest.importorskip("xgboost").XGBClassifier(n_estimators=3, n_jobs=1)
    codes = np.where(TABLE.index == 0, 0, 1 + (TABLE.x + TABLE.z > 1))
    table = TABLE.assign(label=np.array(labels)[codes])
    result = ho.compare(ho.Estimator(make_pipeline(estimator), "label ~ x + z"), table, cv=FOLDS)
    predictions = result.predictions().iloc[:, 0].to_numpy()
    for train, test in FOLDS.split():
        classes, y = np.unique(table.label[train], return_inverse=True)
        assert (
            predictions[test].tolist()
            == classes[estimator.fit(X.iloc[train], y).predict(X.iloc[test])].tolist()
        )


@pytest.mark.parametrize("encode", [True, False])
def test_lightgbm_takes_any_column_names(encode):
    estimator = LGBMRegressor(n_estimators=3, min_child_samples=5, verbose=-1, n_jobs=1)
    x = TABLE[["x", "z", "w"]].set_axis(['size [m], "net"', "a b:c", "a_b_c"], axis=1)
    result = ho.compare(ho.Estimator(estimator, encode=encode), (x, TABLE.y), cv=FOLDS)
    expected = cross_val_predict(estimator, TABLE[["x", "z", "w"]], TABLE.y, cv=FOLDS)
    np.testing.assert_allclose(result.predictions().iloc[:, 0], expected)


def test_stacking_without_a_final_estimator_is_accepted():
    estimator = StackingClassifier([("line", LogisticRegression())], cv=2)
    expected = 1 - cross_val_score(estimator, X, TABLE.sold, cv=FOLDS).mean()
    result = ho.compare(ho.Estimator(make_pipeline(estimator), "sold ~ x + z"), TABLE, cv=FOLDS)
    assert result.best.test_error == pytest.approx(expected)


def test_column_selector_before_a_booster_receives_the_original_names():
    selector = make_column_transformer(("passthrough", ["a:b"]))
    pipeline = make_pipeline(selector, LGBMRegressor(n_estimators=3, verbose=-1, n_jobs=1))
    x = X.set_axis(["a:b", "z"], axis=1)
    result = ho.compare(ho.Estimator(pipeline, encode=False), (x, TABLE.y), cv=FOLDS)
    np.testing.assert_allclose(
        result.predictions().iloc[:, 0], cross_val_predict(pipeline, x, TABLE.y, cv=FOLDS)
    )


def test_unencoded_columns_keep_their_dtypes(typed_table, frames):
    typed_table.loc[3, "y"] = np.nan
    expected = typed_table.dropna(subset="y").drop(columns="y").reset_index(drop=True)
    model = ho.Estimator(FrameRecorder(), "y ~ .", encode=False)
    result = ho.compare(model, typed_table, test=typed_table, missing="keep")
    result.best.predict(expected)
    assert len(frames) >= 4
    for frame in frames:
        pd.testing.assert_frame_equal(frame, expected, check_column_type=False)


@pytest.mark.parametrize("container", ["dict", "polars", "csv"])
def test_new_rows_are_converted_to_the_training_dtypes(typed_table, frames, container, tmp_path):
    table = typed_table.drop(columns=["identifier", "single"]).reset_index(drop=True)
    best = ho.compare(ho.Estimator(FrameRecorder(), "y ~ .", encode=False), table, cv=2, missing="keep").best
    new_rows = table.astype(object).where(table.notna(), None).to_dict("list")
    if container == "csv":
        table.to_csv(new_rows := tmp_path / "new.csv", index=False)
    best.predict(pl.from_pandas(table) if container == "polars" else new_rows)
    pd.testing.assert_frame_equal(frames[-1], table.drop(columns="y"), check_column_type=False)


def test_fractions_are_not_truncated_to_an_integer_training_dtype(frames):
    table = {"count": list(range(10)), "y": list(range(10))}
    ho.compare(ho.Estimator(FrameRecorder(), "y ~ count", encode=False), table, cv=2).best.predict(
        {"count": [1.5]}
    )
    assert frames[-1]["count"].tolist() == [1.5]


def test_unencoded_columns_do_not_alias_the_table(typed_table, frames):
    model = ho.Estimator(FrameRecorder(), "y ~ identifier", encode=False)
    result = ho.compare(model, typed_table, test=typed_table)
    typed_table.loc[:, "identifier"] = 0
    result.predictions()
    assert frames[-1].identifier.min() == 2**60


@pytest.mark.slow
@pytest.mark.parametrize(
    "create_estimator",
    [
        lambda seed: LassoCV(cv=KFold(3, shuffle=True, random_state=seed)),
        lambda seed: make_pipeline(LassoCV(cv=ShuffleSplit(2, random_state=seed))),
        lambda seed: GridSearchCV(
            Pipeline([("model", LassoCV())]), {"model": [ExtraTreesRegressor(2, random_state=seed)]}, cv=2
        ),
    ],
)
def test_nested_estimators_and_splitters_take_the_seed(create_estimator):
    estimator = create_estimator(None)
    result = ho.compare(ho.Estimator(estimator, "y ~ x + z"), TABLE, cv=FOLDS, seed=7)
    expected = cross_val_predict(create_estimator(7), X, TABLE.y, cv=FOLDS)
    np.testing.assert_allclose(result.predictions().iloc[:, 0], expected)
    assert repr(estimator) == repr(create_estimator(None))


@pytest.mark.parametrize("options", [{}, {"weights": "w"}])
def test_out_of_bag_refuses_to_skip_rows_of_weighted_bags(options):
    forest = RandomForestClassifier(3, class_weight=None if options else "balanced")
    with pytest.raises(ho.InputError, match="in every bag"):
        ho.compare([ho.Estimator(forest, "sold ~ x"), "sold ~ x"], TABLE, cv="oob", **options)


def test_validation_set_reports_the_training_error_of_its_own_classes():
    train, test = np.arange(50), np.arange(50, 90)
    fitted = clone(LOW_THRESHOLD).fit(X.iloc[train], TABLE.sold[train])
    best = ho.compare(ho.Estimator(LOW_THRESHOLD, "sold ~ x + z"), TABLE, cv=[(train, test)]).best
    errors = (fitted.predict(X) != TABLE.sold).to_numpy()
    assert (best.train_error, best.test_error) == pytest.approx((errors[train].mean(), errors[test].mean()))


@pytest.mark.parametrize(("threshold", "expected"), [(None, "own rule"), (0.5, "above 0.5")])
def test_text_names_the_rule_that_chose_the_classes(threshold, expected):
    assert expected in str(
        ho.compare(ho.Estimator(LOW_THRESHOLD, "sold ~ x"), TABLE, cv=2, threshold=threshold)
    )
