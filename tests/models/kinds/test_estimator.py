import numpy as np
import pandas as pd
import pytest
from contract import SPLITS, assert_refit_matches_oracle, simulate_table
from lightgbm import LGBMRegressor
from sklearn import config_context
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.ensemble import BaggingClassifier, BaggingRegressor, ExtraTreesRegressor, RandomForestClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, Ridge
from sklearn.model_selection import GridSearchCV, PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC

import heldout as ho

TABLE = simulate_table(120)
X, FOLDS = TABLE[["x", "z"]], PredefinedSplit(TABLE.fold)


def predict_held_out(model, table=TABLE, kind="response", **options):
    return ho.compare(model, table, **{"cv": "column:fold"} | options).predictions(kind).to_numpy().squeeze()


class FailingRegressor(RegressorMixin, BaseEstimator):
    """A regressor that overwrites its input, and raises at the stage named by `breaks`."""

    def __init__(self, breaks=None):
        self.breaks = breaks

    def fit(self, x, y):
        if self.breaks == "fit":
            raise ArithmeticError("no fit")
        x.iloc[:], y[:], self.rows_ = 0.0, 0, len(x)
        return self

    def predict(self, x):
        if self.breaks == "predict" or (self.breaks == "whole" and self.rows_ == len(TABLE)):
            raise ArithmeticError("no prediction")
        return np.zeros(len(x))


@pytest.mark.parametrize("split", SPLITS)
def test_estimator_matches_sklearn_on_every_split(split):
    def predict_with_sklearn(train, test):
        return [Ridge().fit(train[["x", "z"]], train.y).predict(test[["x", "z"]])]

    model = ho.Estimator(Ridge(), "y ~ x + z")
    assert_refit_matches_oracle(model, simulate_table(24), predict_with_sklearn, **SPLITS[split])


@pytest.mark.parametrize("terms", ["ns(x, 3) + rare + offset(z)", "poly(x, 2) + region * z + cut(year, 3)"])
def test_estimator_encoding_spans_formula(terms):
    model, options = ho.Estimator(LinearRegression(), f"y ~ {terms}"), {"weights": "w"}
    np.testing.assert_allclose(
        predict_held_out(model, **options), predict_held_out(f"y ~ {terms}", **options), atol=1e-8
    )


@pytest.mark.parametrize("cell_value", [0.0, np.nan])
def test_estimator_receives_array_for_array_input(cell_value):
    x = np.random.default_rng(0).normal(size=(len(TABLE), 12))
    x[0, 2] = cell_value
    pipeline = make_pipeline(FunctionTransformer(lambda x: x[:, [2, 10]]), SimpleImputer(), Ridge())
    actual = predict_held_out(ho.Estimator(pipeline), (x, TABLE.y), cv=FOLDS, missing="keep")
    np.testing.assert_allclose(actual, cross_val_predict(pipeline, x, TABLE.y, cv=FOLDS))


def test_estimator_receives_dataframe_column_names():
    pipeline = make_pipeline(FunctionTransformer(lambda x: x[["z"]]), Ridge())
    actual = predict_held_out(ho.Estimator(pipeline), (X, TABLE.y), cv=FOLDS)
    np.testing.assert_allclose(actual, cross_val_predict(pipeline, X, TABLE.y, cv=FOLDS))


def test_estimator_grid_matches_grid_search():
    pipeline, grid = make_pipeline(StandardScaler(), Ridge()), {"ridge__alpha": np.array([0.1, 30, 900])}
    table = TABLE.assign(fold=TABLE.index % 4)
    search = GridSearchCV(pipeline, grid, cv=PredefinedSplit(table.fold), scoring="neg_mean_squared_error")
    result = ho.compare({"r": ho.Estimator(pipeline, "y ~ x + z", grid=grid)}, table, cv="column:fold")
    expected = -search.fit(X, table.y).cv_results_["mean_test_score"]
    assert [candidate.test_error for candidate in result.candidates] == pytest.approx(expected)
    assert result.candidates[1].label == "r (ridge__alpha=30)"
    assert not hasattr(pipeline[-1], "coef_")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda e: e,
        lambda e: make_pipeline(make_pipeline(e)),
        lambda e: GridSearchCV(make_pipeline(e), {}, cv=2),
    ],
)
def test_estimator_receives_exposure_as_rates_and_weights(wrap):
    glm = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-10)
    options = {"family": "poisson", "exposure": "years"}
    actual = predict_held_out(ho.Estimator(wrap(glm), "claims ~ x + z"), **options)
    np.testing.assert_allclose(actual, predict_held_out("claims ~ x + z", **options), rtol=1e-6)


def test_sklearn_config_applies_to_every_fit():
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(LinearRegression().set_fit_request(sample_weight=True))
        actual = predict_held_out(ho.Estimator(pipeline, "y ~ x"), weights="w")
    np.testing.assert_allclose(actual, predict_held_out("y ~ x", weights="w"))


def test_lightgbm_takes_native_categoricals_and_missing_values():
    table = TABLE.assign(x=TABLE.x.mask(TABLE.index % 7 == 0), region=TABLE.region.mask(TABLE.index % 9 == 0))
    booster = LGBMRegressor(n_estimators=8, min_child_samples=5, min_data_per_group=5, verbose=-1, n_jobs=1)
    expected = cross_val_predict(
        booster, table[["x", "region"]].astype({"region": "category"}), table.y, cv=FOLDS
    )
    actual = predict_held_out(ho.Estimator(booster, "y ~ x + region", encode=False), table, missing="keep")
    np.testing.assert_allclose(actual, expected)


def test_lightgbm_accepts_the_encoded_names():
    table = TABLE.assign(region=TABLE.region.map({"east": "[a, b]", "north": "(a: b)", "south": '"c"'}))
    model = ho.Estimator(LGBMRegressor(n_estimators=2, verbose=-1), "y ~ ns(x, 2) + region * z")
    assert ho.compare(model, table, cv=2).best.status == "ok"


def test_unencoded_columns_keep_dtypes():
    inputs = []

    class RecordingRegressor(LinearRegression):
        def fit(self, x, y):
            inputs.append(x)
            return super().fit(x[["x"]], y)

        def predict(self, x):
            return super().predict(x[["x"]])

    table = TABLE.assign(big=TABLE.x > 1, when=pd.Timestamp("2020-01-01") + pd.to_timedelta(TABLE.day, "D"))
    ho.compare(
        ho.Estimator(RecordingRegressor(), "y ~ x + big + when + region + C(year)", encode=False),
        table,
        test=table,
    )
    assert inputs[0].to_dict("list") == table[["x", "big", "when", "region", "year"]].to_dict("list")
    assert [str(dtype)[:8] for dtype in inputs[0].dtypes] == [
        "float64",
        "bool",
        "datetime",
        str(table.region.dtype),
        "category",
    ]


def test_pipeline_imputes_within_each_fold():
    table = TABLE.assign(x=TABLE.x.mask(TABLE.index % 5 == 0))
    pipeline = make_pipeline(SimpleImputer(), Ridge())
    expected = cross_val_predict(pipeline, table[["x", "z"]], table.y, cv=FOLDS)
    np.testing.assert_allclose(
        predict_held_out(ho.Estimator(pipeline, "y ~ x + z"), table, missing="keep"), expected
    )


def test_classifier_receives_labels_and_reports_positive_class():
    classifier = LogisticRegression(class_weight={"yes": 3, "no": 1})
    coded = LogisticRegression(class_weight={1: 3, 0: 1})
    expected = cross_val_predict(coded, X, TABLE.sold, cv=FOLDS, method="predict_proba")
    actual = predict_held_out(ho.Estimator(classifier, "sold ~ x + z"), kind="probability", positive="no")
    np.testing.assert_allclose(actual, expected[:, 0])


def test_classifier_without_probabilities_is_scored_on_classes():
    result = ho.compare(ho.Estimator(SVC(), "kind ~ x + z"), TABLE, cv="column:fold")
    assert (
        result.predictions().iloc[:, 0].tolist() == cross_val_predict(SVC(), X, TABLE.kind, cv=FOLDS).tolist()
    )
    assert any("without probabilities" in note for note in result.notes)


def test_pipeline_feature_selection_scores_chance_on_noise():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(100, 1500)), np.arange(100) % 2
    in_pipeline = ho.compare(
        ho.Estimator(make_pipeline(SelectKBest(k=25), LogisticRegression())), (x, y), cv=5
    ).best
    preselected = ho.compare(
        ho.Estimator(LogisticRegression()), (SelectKBest(k=25).fit_transform(x, y), y), cv=5
    ).best
    assert in_pipeline.interval[0] < 0.5 < in_pipeline.interval[1]
    assert preselected.interval[1] < 0.35


def test_estimator_failure_leaves_other_candidates_and_data_intact():
    table, grid = TABLE.copy(), {"breaks": [None, "fit", "predict", "whole"]}
    result = ho.compare([ho.Estimator(FailingRegressor(), "y ~ x", grid=grid), "y ~ x"], table, cv=3)
    assert [candidate.status for candidate in result.candidates] == ["ok", "failed", "failed", "failed", "ok"]
    assert result.candidates[1].reason == "ArithmeticError: no fit"
    assert result.candidates[-1].test_error == ho.compare("y ~ x", TABLE, cv=3).best.test_error
    pd.testing.assert_frame_equal(table, TABLE)


def test_seed_applies_only_to_unseeded_estimator():
    def predict_with_seed(random_state, seed):
        return predict_held_out(
            ho.Estimator(make_pipeline(ExtraTreesRegressor(2, random_state=random_state)), "y ~ x"), seed=seed
        )

    np.testing.assert_array_equal(predict_with_seed(None, 7), predict_with_seed(7, 1))
    assert (predict_with_seed(None, 7) != predict_with_seed(None, 8)).any()


@pytest.mark.parametrize(
    ("ensemble", "response"),
    [
        (RandomForestClassifier(25), "sold"),
        (ExtraTreesRegressor(25, bootstrap=True), "y"),
        (BaggingRegressor(Ridge(), 25, max_features=1), "y"),
        (BaggingClassifier(KNeighborsClassifier(), 25, max_samples=0.5), "kind"),
    ],
)
def test_bagging_estimators_are_scored_out_of_bag(ensemble, response):
    ensemble.set_params(random_state=0)
    kind = "rate" if response == "y" else "probability"
    actual = predict_held_out(ho.Estimator(ensemble, f"{response} ~ x + z"), kind=kind, cv="oob")
    reference = ensemble.set_params(oob_score=True).fit(X, TABLE[response])
    expected = reference.oob_prediction_ if response == "y" else reference.oob_decision_function_
    np.testing.assert_allclose(actual, expected[:, 1] if response == "sold" else expected)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (ho.Estimator(KNeighborsRegressor(), "y ~ x"), {"weights": "w"}, "no sample_weight"),
        (
            ho.Estimator(make_pipeline(KNeighborsRegressor()), "claims ~ x"),
            {"exposure": "years"},
            "no sample_weight",
        ),
        (ho.Estimator(Ridge(), "y ~ incomplete"), {"missing": "keep"}, "imputer"),
        (ho.Estimator(Ridge(), "y ~ x", grid={"alfa": [1]}), {}, "Did you mean alpha"),
        (ho.Estimator(Ridge(), "y ~ x", grid={"alpha": 1}), {}, "dict of lists"),
        (ho.Estimator(Ridge(), "y ~ x * z", encode=False), {}, "only names columns"),
        (ho.Estimator(Ridge(), "kind ~ x"), {}, "Use a classifier"),
        (ho.Estimator(SVC(), "claims ~ x"), {"family": "poisson"}, "is a classifier"),
        (ho.Estimator(BaggingRegressor(), "y ~ x"), {"cv": "oob", "groups": "unit"}, "row by row"),
        (ho.Estimator(make_pipeline(BaggingRegressor()), "y ~ x"), {"cv": "oob"}, "pipeline"),
    ],
)
def test_estimator_rejects_unsupported_options(model, options, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare(model, TABLE.assign(incomplete=TABLE.x.mask(TABLE.x > 2)), **options)


@pytest.mark.parametrize("non_estimator", [Ridge, "y ~ x", StandardScaler()])
def test_estimator_rejects_non_estimator(non_estimator):
    with pytest.raises(ho.InputError, match="fit, predict and get_params"):
        ho.Estimator(non_estimator)
