"""The searches as scikit-learn estimators, and their `comparison_`."""

import pickle

import numpy as np
import pytest
from sklearn import model_selection as reference
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils.estimator_checks import check_estimator

import heldout as ho
from heldout.model_selection import GridSearchCV, RandomizedSearchCV, comparison, cross_val_score

GRID = {"alpha": [0.1, 10.0, 1000.0]}


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(90, 3))
    return X, X @ [1, 2, 3] + rng.normal(size=90)


def list_failed_checks(search):
    results = check_estimator(search, on_fail=None, on_skip=None)
    assert len(results) > 40
    return {result["check_name"] for result in results if result["status"] == "failed"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("search_class", "estimator", "grid"),
    [(GridSearchCV, Ridge(), {"alpha": [0.1]}), (RandomizedSearchCV, LogisticRegression(), {"C": [1]})],
)
def test_search_passes_the_estimator_checks_that_scikit_learns_passes(search_class, estimator, grid):
    options = {"cv": 2, "error_score": "raise"}
    if failed_checks := list_failed_checks(search_class(estimator, grid, **options)):
        reference_search = getattr(reference, search_class.__name__)(estimator, grid, **options)
        assert failed_checks <= list_failed_checks(reference_search)


def test_search_has_scikit_learns_parameters_and_attributes(data):
    actual, expected = (search(Ridge(), GRID).fit(*data) for search in (GridSearchCV, reference.GridSearchCV))
    assert list(actual.get_params()) == list(expected.get_params())
    assert {name for name in vars(expected) if not name.startswith("_")} <= vars(actual).keys()
    assert type(clone(actual)) is GridSearchCV


def test_nested_search_equals_scikit_learn(data):
    expected = reference.cross_val_score(reference.GridSearchCV(Ridge(), GRID, cv=2), *data, cv=3)
    np.testing.assert_allclose(cross_val_score(GridSearchCV(Ridge(), GRID, cv=2), *data, cv=3), expected)


def test_pickled_search_predicts_without_its_training_data(data):
    search = GridSearchCV(Ridge(), GRID).fit(*data)
    pickled = pickle.dumps(search)
    assert data[0][0].tobytes() not in pickled
    np.testing.assert_array_equal(pickle.loads(pickled).predict(data[0]), search.predict(data[0]))
    with pytest.raises(NotFittedError, match="pickled"):
        _ = pickle.loads(pickled).comparison_


def test_comparison_is_computed_on_first_access_with_the_searchs_splits(data, monkeypatch):
    cv = reference.KFold(3, shuffle=True)  # unseeded, so splitting again would give other folds
    with monkeypatch.context() as patch:
        patch.setattr(
            comparison.DeferredComparison, "result", property(lambda _: pytest.fail("computed eagerly"))
        )
        search = GridSearchCV(Ridge(), GRID, cv=cv, scoring="neg_mean_squared_error").fit(*data)
        assert "GridSearchCV" in search._repr_html_()
    data[0][:] = 0
    result = search.comparison_
    assert result is search.comparison_
    test_errors = [candidate.test_error for candidate in result.candidates]
    np.testing.assert_allclose(test_errors, -search.cv_results_["mean_test_score"])
    assert [candidate.verdict for candidate in result.candidates][::2] == ["best", "worse"]


def test_comparison_of_a_classifier_uses_its_error_rate(data):
    search = GridSearchCV(LogisticRegression(), {"C": [0.001, 1]}, cv=3).fit(data[0], data[1] > 0)
    test_errors = [candidate.test_error for candidate in search.comparison_.candidates]
    np.testing.assert_allclose(test_errors, 1 - search.cv_results_["mean_test_score"])


def test_comparison_rejects_large_data_that_changed(data, monkeypatch):
    monkeypatch.setattr(comparison, "MAX_COPIED_BYTES", 0)
    search = GridSearchCV(Ridge(), GRID).fit(*data)
    data[0][5, 1] += 1
    with pytest.raises(ho.InputError, match="in place"):
        _ = search.comparison_
