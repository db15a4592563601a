"""The five drop-ins against scikit-learn's own, with the route that each case must take."""

import warnings

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.stats import loguniform
from sklearn import model_selection as reference
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    AdaBoostClassifier,
    ExtraTreesClassifier,
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
)
from sklearn.linear_model import (
    ElasticNet,
    GammaRegressor,
    Lasso,
    LinearRegression,
    LogisticRegression,
    PoissonRegressor,
    Ridge,
    TweedieRegressor,
)
from sklearn.metrics import make_scorer, max_error
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import (
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    PolynomialFeatures,
    RobustScaler,
    StandardScaler,
)
from sklearn.tree import DecisionTreeRegressor

from heldout import model_selection as drop_in

ROW_COUNT = 120
ALPHAS = {"model__alpha": [0.01, 0.3, 10.0]}
STRENGTHS = {"model__C": [0.01, 0.3, 10.0]}
SIZES = {"model__n_estimators": [1, 3]}
NEIGHBORS = {"model__n_neighbors": [2, 6], "model__weights": ["uniform", "distance"]}


class ShiftedRidge(Ridge):
    def predict(self, X):
        return super().predict(X) + 1


def build_pipeline(*steps):
    return Pipeline(
        [*((f"step{index}", step) for index, step in enumerate(steps[:-1])), ("model", steps[-1])]
    )


# name: (steps, grid, kind of response, the search's route, whether a single estimator avoids the refit)
CASES = {
    "linear": ([LinearRegression()], {"model__fit_intercept": [True, False]}, "real", "solver", True),
    "polynomial": (
        [PolynomialFeatures(), StandardScaler(), LinearRegression()],
        {"step0__degree": [1, 2], "step0__interaction_only": [False, True]},
        "real",
        "solver",
        True,
    ),
    "ridge": ([StandardScaler(), Ridge()], {"model__alpha": np.logspace(-2, 3, 8)}, "real", "solver", True),
    "ridge_no_intercept": ([MinMaxScaler(), Ridge(fit_intercept=False)], ALPHAS, "real", "solver", True),
    "lasso": ([StandardScaler(with_mean=False), Lasso(0.1)], ALPHAS, "real", "solver", True),
    "elastic_net": ([MaxAbsScaler(), ElasticNet(0.01, positive=True)], ALPHAS, "real", "solver", True),
    "logistic": ([StandardScaler(), LogisticRegression()], STRENGTHS, "binary", "solver", True),
    "logistic_class_weight": (
        [StandardScaler(), LogisticRegression(class_weight={0: 1, 1: 3}, fit_intercept=False)],
        STRENGTHS,
        "binary",
        "solver",
        True,
    ),
    "multinomial": ([StandardScaler(), LogisticRegression()], STRENGTHS, "multiclass", "solver", True),
    "poisson": ([StandardScaler(), PoissonRegressor()], ALPHAS, "positive", "solver", True),
    "gamma": ([StandardScaler(), GammaRegressor()], ALPHAS, "positive", "solver", True),
    "tweedie": (
        [StandardScaler(), TweedieRegressor()],
        {"model__power": [0, 1.5]},
        "positive",
        "solver",
        True,
    ),
    "knn_regressor": ([StandardScaler(), KNeighborsRegressor()], NEIGHBORS, "real", "solver", True),
    "knn_classifier": ([KNeighborsClassifier(p=1)], NEIGHBORS, "multiclass", "solver", True),
    "knn_brute": ([KNeighborsClassifier(algorithm="brute")], NEIGHBORS, "binary", "solver", True),
    "pca_ridge": ([PCA(2), Ridge()], ALPHAS, "real", "solver", False),
    "robust_logistic": ([RobustScaler(), LogisticRegression()], STRENGTHS, "binary", "solver", False),
    "in_place_steps": (
        [PCA(2), StandardScaler(copy=False), Ridge(solver="lsqr", copy_X=False)],
        {"step1__with_std": [True, False], "model__alpha": [0.1, 30]},
        "real",
        "shared",
        False,
    ),
    "forest": ([RandomForestRegressor(2, random_state=0)], SIZES, "real", "shared", False),
    "extra_trees": ([ExtraTreesClassifier(2, random_state=0)], SIZES, "multiclass", "shared", False),
    "boosting": (
        [GradientBoostingRegressor(n_estimators=2, subsample=0.7, random_state=0)],
        SIZES,
        "real",
        "shared",
        False,
    ),
    "adaboost": ([AdaBoostClassifier(n_estimators=2, random_state=0)], SIZES, "binary", "shared", False),
    "histogram": (
        [HistGradientBoostingRegressor(max_iter=2)],
        {"model__max_iter": [3, 1]},
        "real",
        "shared",
        False,
    ),
    "subclass": ([ShiftedRidge()], ALPHAS, "real", "refit", False),
    "unmodelled_parameter": ([Ridge(positive=True)], ALPHAS, "real", "refit", False),
    "unmodelled_solver": ([LogisticRegression(solver="newton-cg")], STRENGTHS, "binary", "refit", False),
    "tree": ([DecisionTreeRegressor(random_state=0)], {"model__max_depth": [1, 3]}, "real", "refit", False),
}
SPLITTERS = [
    2,
    reference.KFold(3, shuffle=True, random_state=0),
    reference.GroupKFold(2),
    reference.RepeatedKFold(n_splits=2, n_repeats=2, random_state=0),
    reference.ShuffleSplit(2, test_size=0.2, train_size=0.7, random_state=0),
    reference.TimeSeriesSplit(2, test_size=20, gap=3),
]
REGRESSION_SCORERS = [
    None,
    "neg_mean_squared_error",
    "neg_median_absolute_error",
    make_scorer(max_error, greater_is_better=False),
    ["r2", "neg_root_mean_squared_error", "neg_mean_absolute_error"],
]
CLASSIFICATION_SCORERS = [None, "neg_log_loss", "roc_auc_ovr", ["accuracy", "f1_macro"]]


def simulate_data(rng, kind):
    X = rng.normal(size=(ROW_COUNT, 3))
    signal = X @ [1, -0.5, 0.2] + rng.normal(size=ROW_COUNT)
    y = {
        "real": signal + 5,
        "positive": np.exp(signal / 2),
        "binary": (signal > 0).astype(int),
        "multiclass": np.array(["low", "mid", "high"])[np.digitize(signal, [-0.6, 0.6])],
    }[kind]
    return X * [1, 3, 0.5] + [0, 2, -1], y


def assert_results_equal(actual, expected):
    assert list(actual) == list(expected)
    for key in expected:
        if key == "params":
            assert actual[key] == expected[key]
        elif "test_" in key or "train_" in key:
            np.testing.assert_allclose(actual[key], expected[key], rtol=1e-7, atol=1e-9, err_msg=key)


def compare_searches(estimator, grid, X, y, *, fit_params=None, class_name="GridSearchCV", **options):
    """Assert that both libraries give the same search, and return the set of our routes."""
    actual, expected = (
        getattr(module, class_name)(estimator, grid, **options).fit(X, y, **(fit_params or {}))
        for module in (drop_in, reference)
    )
    assert_results_equal(actual.cv_results_, expected.cv_results_)
    assert actual.best_params_ == expected.best_params_
    np.testing.assert_array_equal(actual.predict(X), expected.predict(X))
    return set(actual.routes_.ravel())


@pytest.fixture
def refit_calls(monkeypatch):
    """The calls that the drop-in functions pass on to scikit-learn."""
    calls = []

    def wrap(function):
        return lambda *args, **kwargs: calls.append(function.__name__) or function(*args, **kwargs)

    for name in ("cross_validate", "cross_val_predict"):
        monkeypatch.setattr(reference, name, wrap(getattr(reference, name)))
    return calls


def check_random_case(name, seed, refit_calls):
    steps, grid, kind, route, avoids_refit = CASES[name]
    rng = np.random.default_rng([seed, list(CASES).index(name)])
    estimator, (X, y) = build_pipeline(*steps), simulate_data(rng, kind)
    is_classifier = kind in ("binary", "multiclass")
    scorers = CLASSIFICATION_SCORERS if is_classifier else REGRESSION_SCORERS
    scoring, cv = scorers[rng.integers(len(scorers))], SPLITTERS[rng.integers(len(SPLITTERS))]
    groups = rng.integers(12, size=ROW_COUNT) if isinstance(cv, reference.GroupKFold) else None
    params = (
        {"model__sample_weight": rng.uniform(0.2, 3, ROW_COUNT)}
        if rng.random() < 0.5 and "knn" not in name
        else {}
    )
    if rng.random() < 0.3:
        X, y = pd.DataFrame(X, columns=list("abc"), index=rng.permutation(ROW_COUNT)), pd.Series(y)
    options = {"scoring": scoring, "cv": cv, "return_train_score": rng.random() < 0.3, "error_score": "raise"}
    refit = scoring[0] if isinstance(scoring, list) else True
    assert compare_searches(
        estimator, grid, X, y, fit_params={"groups": groups, **params}, refit=refit, **options
    ) == {route}

    method = rng.choice(["predict", "predict_proba"]) if is_classifier else "predict"
    predictions = drop_in.cross_val_predict(estimator, X, y, cv=2, params=params, method=method)
    results = drop_in.cross_validate(estimator, X, y, groups=groups, params=params, **options)
    assert refit_calls == ([] if avoids_refit else ["cross_val_predict", "cross_validate"])
    assert_results_equal(
        results, reference.cross_validate(estimator, X, y, groups=groups, params=params, **options)
    )
    expected = reference.cross_val_predict(estimator, X, y, cv=2, params=params, method=method)
    assert (predictions.dtype, predictions.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(predictions, expected, rtol=1e-7, atol=1e-9)
    else:
        np.testing.assert_array_equal(predictions, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_drop_ins_equal_scikit_learn(name, refit_calls):
    check_random_case(name, 0, refit_calls)


@pytest.fixture
def regression():
    return simulate_data(np.random.default_rng(0), "real")


@pytest.fixture
def classification():
    return simulate_data(np.random.default_rng(0), "binary")


def test_cross_val_score_equals_scikit_learn(regression, refit_calls):
    options = {"cv": reference.LeaveOneOut(), "scoring": "neg_mean_squared_error"}
    X, y = (values[:40] for values in regression)
    scores = drop_in.cross_val_score(Ridge(), X, y, **options)
    assert not refit_calls
    np.testing.assert_allclose(scores, reference.cross_val_score(Ridge(), X, y, **options), rtol=1e-9)


@pytest.mark.parametrize("build_state", [lambda: 3, lambda: np.random.RandomState(3)])
def test_randomized_search_samples_the_same_candidates(regression, build_state):
    actual, expected = (
        module.RandomizedSearchCV(
            Lasso(), {"alpha": loguniform(1e-3, 1)}, n_iter=4, random_state=build_state()
        )
        for module in (drop_in, reference)
    )
    assert_results_equal(actual.fit(*regression).cv_results_, expected.fit(*regression).cv_results_)
    assert (actual.routes_ == "solver").all()


@pytest.mark.parametrize("scoring", [None, "neg_mean_absolute_error", "explained_variance"])
def test_search_weights_a_bare_estimator_and_its_scores(regression, scoring):
    fit_params = {"sample_weight": np.random.default_rng(0).integers(0, 4, ROW_COUNT)}
    assert compare_searches(
        Ridge(), {"alpha": [1, 50]}, *regression, fit_params=fit_params, scoring=scoring
    ) == {"solver"}


@pytest.mark.parametrize("convert", [sparse.csr_array, sparse.coo_matrix, np.float32])
def test_sparse_and_float32_input_avoid_the_solvers(regression, convert):
    X, y = convert(regression[0]), regression[1]
    assert compare_searches(build_pipeline(Ridge()), ALPHAS, X, y, cv=2) == {"refit"}
    assert compare_searches(build_pipeline(MaxAbsScaler(), Ridge()), ALPHAS, X, y, cv=2) == {"shared"}


@pytest.mark.parametrize(
    ("estimator", "grid", "route"),
    [
        (Ridge(), {"alpha": [1, -1]}, "solver"),
        (KNeighborsRegressor(), {"n_neighbors": [3, 500]}, "solver"),
        (RandomForestRegressor(random_state=0), {"n_estimators": [2, 0, 1]}, "shared"),
        (
            build_pipeline(PCA(), ShiftedRidge()),
            {"step0__n_components": [2, 9], "model__alpha": [1, 9]},
            "shared",
        ),
    ],
)
def test_failed_candidates_get_error_score(regression, estimator, grid, route):
    error_score = np.nan if route == "solver" else -7
    with pytest.warns(Warning, match="failed|non-finite"):
        assert compare_searches(estimator, grid, *regression, cv=2, error_score=error_score) == {
            route,
            "refit",
        }
    with pytest.raises(ValueError, match=r"alpha|n_neighbors|n_estimators|n_components"):
        drop_in.GridSearchCV(estimator, grid, error_score="raise").fit(*regression)


def test_invalid_input_raises_scikit_learns_error(regression):
    X, y = regression
    with pytest.raises(ValueError, match="All the 5 fits failed"):
        drop_in.cross_val_score(Ridge(), np.full_like(X, np.nan), y)
    with pytest.raises(ValueError, match="'scoring' parameter"):
        drop_in.cross_val_score(Ridge(), X, y, scoring="r3")
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        drop_in.cross_validate(Ridge(), X, y[1:])
    with pytest.raises(ValueError, match="only works for partitions"):
        drop_in.cross_val_predict(Ridge(), X, y, cv=reference.TimeSeriesSplit())


def test_unconverged_glm_is_refitted_with_its_warning(classification):
    with pytest.warns(UserWarning, match="converge"):
        assert compare_searches(LogisticRegression(max_iter=2), {"C": [1]}, *classification) == {"refit"}


@pytest.mark.parametrize("scaler", ["passthrough", StandardScaler(), MinMaxScaler()])
@pytest.mark.parametrize("model", [LinearRegression(), Ridge(), Lasso(0.01)])
def test_least_squares_handles_collinear_and_constant_columns(regression, scaler, model):
    X, y = regression
    levels = np.eye(3)[np.arange(ROW_COUNT) % 3]
    X = np.column_stack([X + 1e3, levels, np.full(ROW_COUNT, 0.1), np.arange(ROW_COUNT) == 7])
    assert compare_searches(build_pipeline(scaler, model), {}, X, y, cv=2) == {"solver"}


def test_polynomial_degrees_follow_the_rank_cutoff(regression):
    X, y = regression[0][:, 1:2], regression[1]
    estimator = build_pipeline(PolynomialFeatures(), LinearRegression())
    grid = {"step0__degree": [1, 4, 8, 12]}
    assert "solver" in compare_searches(estimator, grid, X, y, cv=3)


@pytest.mark.parametrize("algorithm", ["kd_tree", "brute"])
@pytest.mark.parametrize("model", [KNeighborsRegressor, KNeighborsClassifier])
def test_neighbors_break_ties_as_scikit_learn_does(classification, model, algorithm):
    estimator = build_pipeline(StandardScaler(), model(algorithm=algorithm))
    assert compare_searches(estimator, NEIGHBORS, classification[0].round(), classification[1], cv=2) == {
        "solver"
    }


def test_fold_without_a_class_equals_scikit_learn(classification):
    X, y = classification[0], np.where(np.arange(ROW_COUNT) == 0, 2, classification[1])
    options = {"cv": reference.KFold(3), "method": "predict_proba"}
    for estimator, routes in [
        (LogisticRegression(class_weight="balanced"), {"solver", "refit"}),
        (KNeighborsClassifier(), {"solver"}),
    ]:
        assert compare_searches(estimator, {}, X, y, cv=options["cv"]) == routes
        with pytest.warns(RuntimeWarning, match="Number of classes"):
            actual, expected = (
                module.cross_val_predict(estimator, X, y, **options) for module in (drop_in, reference)
            )
        np.testing.assert_array_equal(actual, expected)


def test_repeated_training_rows_are_refitted(regression):
    cv = [(np.arange(100) // 2, np.arange(100, 120)), (np.arange(100), np.arange(90, 120))]
    assert compare_searches(Ridge(), {"alpha": [1, 50]}, *regression, cv=cv) == {"solver", "refit"}


def test_callable_scorer_sees_the_real_estimator(regression):
    def score_sparsity(estimator, X, y):
        return -np.abs(estimator.coef_).sum() + X.shape[1]

    assert compare_searches(Ridge(), {"alpha": [1, 50]}, *regression, scoring=score_sparsity) == {"refit"}


def test_column_transformer_is_shared_across_workers(regression):
    X = pd.DataFrame(regression[0], columns=list("abc")).assign(level=list("xyz") * (ROW_COUNT // 3))
    encoder = make_column_transformer((OneHotEncoder(), ["level"]), remainder=StandardScaler())
    with joblib.parallel_config("threading"):
        assert compare_searches(
            build_pipeline(encoder, Ridge()), ALPHAS, X, regression[1], cv=3, n_jobs=2
        ) == {"solver"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "class_name", "params", "route"),
    [
        ("lightgbm", "LGBMClassifier", {"verbose": -1, "subsample": 0.7, "subsample_freq": 1}, "shared"),
        ("lightgbm", "LGBMRegressor", {"verbose": -1, "objective": "poisson"}, "shared"),
        ("lightgbm", "LGBMRegressor", {"verbose": -1, "min_split_gain": 1.0}, "shared"),
        (
            "lightgbm",
            "LGBMClassifier",
            {"verbose": -1, "objective": "multiclass", "min_child_samples": 5},
            "shared",
        ),
        ("lightgbm", "LGBMRegressor", {"verbose": -1, "boosting_type": "dart"}, "refit"),
        ("lightgbm", "LGBMRegressor", {"verbose": -1, "num_iterations": 4}, "refit"),
        ("xgboost", "XGBClassifier", {"subsample": 0.7}, "shared"),
        ("xgboost", "XGBRegressor", {"booster": "dart"}, "refit"),
    ],
)
def test_boosting_libraries_are_read_at_each_stage(classification, package, class_name, params, route):
    estimator = getattr(pytest.importorskip(package), class_name)(n_jobs=1, random_state=0, **params)
    X, y = classification
    y = y + (X[:, 2] > -0.7) if params.get("objective") == "multiclass" else y
    scoring = ["neg_log_loss", "accuracy", "roc_auc_ovr"] if "Classifier" in class_name else ["r2"]
    options = {"cv": 2, "scoring": scoring, "refit": scoring[0], "return_train_score": "objective" in params}
    with warnings.catch_warnings(action="ignore"):
        assert compare_searches(estimator, {"n_estimators": [2, 6]}, X, y, **options) == {route}
