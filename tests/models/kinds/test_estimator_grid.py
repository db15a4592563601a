"""`Estimator`'s shared fits, sampled candidates and early stopping."""

from inspect import signature

import numpy as np
import pytest
from scipy.stats import loguniform
from sklearn.decomposition import PCA
from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, ParameterSampler, PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import heldout as ho

RNG = np.random.default_rng(0)
X = np.column_stack([np.arange(240) // 6, RNG.normal(size=(240, 3))])  # the first column is the group
Y = X[:, 1] * X[:, 2] + X[:, 3] + RNG.normal(size=240)
GROUPS = X[:, 0].astype(int)
FOLDS = GROUPS % 2


def spy_on_fit(monkeypatch, estimator_class, method="fit"):
    """Return the list that collects the (estimator, args, kwargs) of each call."""
    calls, original = [], getattr(estimator_class, method)

    def fit(self, *args, **kwargs):
        calls.append((self, args, kwargs))
        return original(self, *args, **kwargs)

    fit.__signature__ = signature(original)
    monkeypatch.setattr(estimator_class, method, fit)
    return calls


def compute_search_errors(estimator, grid):
    search = GridSearchCV(estimator, grid, cv=PredefinedSplit(FOLDS), scoring="neg_mean_squared_error")
    return -search.fit(X, Y).cv_results_["mean_test_score"]


def compute_test_errors(estimator, grid):
    result = ho.compare(ho.Estimator(estimator, grid=grid), (X, Y), cv=FOLDS)
    return [candidate.test_error for candidate in result.candidates]


@pytest.mark.parametrize(
    "build_estimator",
    [
        lambda: RandomForestRegressor(random_state=0),
        lambda: GradientBoostingRegressor(subsample=0.8, random_state=0),
        lambda: pytest.importorskip("lightgbm").LGBMRegressor(verbose=-1, random_state=0),
        lambda: pytest.importorskip("xgboost").XGBRegressor(random_state=0),
    ],
)
def test_grid_over_tree_count_is_one_fit_for_each_other_setting(build_estimator, monkeypatch):
    estimator, grid = build_estimator(), {"n_estimators": [2, 5, 3], "max_depth": [1, 3]}
    expected, calls = compute_search_errors(estimator, grid), spy_on_fit(monkeypatch, type(estimator))
    np.testing.assert_allclose(compute_test_errors(estimator, grid), expected, rtol=1e-6)
    assert [fitted.n_estimators for fitted, _, _ in calls] == [5] * 6  # two depths, on two folds and all rows


def test_unchanged_transformers_are_fitted_once_for_each_fold(monkeypatch):
    pipeline = make_pipeline(StandardScaler(), PCA(), Ridge(copy_X=False))
    grid = {"pca__n_components": [2, 3], "ridge__alpha": [1, 10, 100]}
    expected = compute_search_errors(pipeline, grid)
    scaler_calls = spy_on_fit(monkeypatch, StandardScaler)
    pca_calls = spy_on_fit(monkeypatch, PCA, "fit_transform")
    np.testing.assert_allclose(compute_test_errors(pipeline, grid), expected)
    assert (len(scaler_calls), len(pca_calls)) == (3, 6)


def test_failed_step_fails_only_its_candidates():
    grid = {"pca__n_components": [2, 9], "ridge__alpha": [1, -1]}
    test_errors = compute_test_errors(make_pipeline(PCA(), Ridge()), grid)
    assert [error is not None for error in test_errors] == [True, False, False, False]


def test_n_iter_samples_as_randomized_search_does():
    space = {"alpha": loguniform(0.1, 1000), "fit_intercept": [True, False]}
    result = ho.compare(ho.Estimator(Ridge(), grid=space, n_iter=3), (X, Y), cv=FOLDS, seed=4)
    grid = [
        {name: [value] for name, value in point.items()}
        for point in ParameterSampler(space, 3, random_state=4)
    ]
    test_errors = [candidate.test_error for candidate in result.candidates]
    np.testing.assert_allclose(test_errors, compute_search_errors(Ridge(), grid))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"alpha": loguniform(1, 10)}}, "requires n_iter"),
        ({"grid": {"alpha": [1]}, "n_iter": 0}, "at least 1"),
        ({"grid": {"alpha": loguniform(1, 10)}, "n_iter": 10**9}, "candidates"),
        ({"n_iter": 3}, "grid, which is empty"),
    ],
)
def test_invalid_sampling_is_rejected(options, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare(ho.Estimator(Ridge(), **options), (X, Y))


def build_histogram_boosting():
    if "X_val" not in signature(HistGradientBoostingRegressor.fit).parameters:
        pytest.skip("scikit-learn takes validation rows from 1.7")
    return HistGradientBoostingRegressor(early_stopping=True, n_iter_no_change=2, max_iter=8)


@pytest.mark.parametrize(
    "build_estimator",
    [
        build_histogram_boosting,
        lambda: pytest.importorskip("lightgbm").LGBMRegressor(verbose=-1, early_stopping_rounds=2),
        lambda: pytest.importorskip("xgboost").XGBRegressor(early_stopping_rounds=2),
    ],
)
def test_early_stopping_validates_on_whole_groups_of_the_training_fold(build_estimator, monkeypatch):
    estimator = build_estimator()
    calls = spy_on_fit(monkeypatch, type(estimator))
    model = ho.Estimator(make_pipeline(FunctionTransformer(np.negative), estimator))
    assert ho.compare(model, (X, Y), cv=FOLDS, groups=GROUPS).candidates[0].test_error > 0
    training_sets = []
    for _, args, kwargs in calls:
        X_val = (
            kwargs["eval_set"][0][0] if kwargs.get("eval_set") else kwargs.get("eval_X", kwargs.get("X_val"))
        )
        fit_groups, validation_groups = set(-args[0][:, 0]), set(-X_val[:, 0])
        assert not fit_groups & validation_groups
        assert len(X_val) == 6 * len(validation_groups) == (len(X_val) + len(args[0])) / 10
        training_sets.append(sorted(fit_groups | validation_groups))
    assert sorted(training_sets) == [list(range(40)), list(range(0, 40, 2)), list(range(1, 40, 2))]


def test_early_stopping_that_cannot_take_groups_has_a_note():
    model = ho.Estimator(GradientBoostingRegressor(n_estimators=3, n_iter_no_change=1))
    assert "without regard to groups" in " ".join(ho.compare(model, (X, Y), cv=FOLDS, groups=GROUPS).notes)
