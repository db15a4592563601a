from itertools import product

import numpy as np
import pytest
from contract import simulate_table
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import heldout as ho

TABLE = simulate_table(150).assign(fold=np.arange(150) % 3)
FOLDS = PredefinedSplit(TABLE.fold)


@pytest.mark.parametrize(
    ("kind", "grid", "cv"),
    [
        (ho.Tree, {"min_samples_leaf": [1, 9], "depth": [2, 4]}, 3),
        (ho.Forest, {"depth": [2, None], "max_features": [1, 1.0], "trees": [3, 2]}, 2),
        (ho.Forest, {"min_samples_leaf": [1, 9], "trees": [30, 33]}, "oob"),
        (
            ho.Boosting,
            {"depth": [1, 3], "learning_rate": [0.1, 0.5], "min_samples_leaf": [5], "trees": [3, 1]},
            2,
        ),
    ],
)
def test_grid_candidate_equals_its_own_model(kind, grid, cv):
    formula = "y ~ x" if kind is ho.Tree else "y ~ x + z"  # one predictor, so that no two splits tie
    result = ho.compare(kind(formula, **grid), TABLE, cv=cv)
    settings = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    assert [candidate.setting for candidate in result.candidates] == settings
    for candidate in result.candidates:
        expected = ho.compare(kind(formula, **candidate.setting), TABLE, cv=cv).best
        assert candidate.test_error == pytest.approx(expected.test_error, rel=1e-12)
        np.testing.assert_allclose(candidate.predict(TABLE), expected.predict(TABLE))


def test_grid_is_parsed_from_text():
    result = ho.compare(
        "forest(trees=2, depth=c(2, none), max_features=c(sqrt, 0.5)): y ~ x + z", TABLE, cv=2
    )
    assert result.candidates[2].label == "forest(depth=None, max_features=sqrt, trees=2): y ~ x + z"


def test_simplest_candidate_has_the_most_pruning():
    result = ho.compare(ho.Tree("y ~ x", ccp_alpha=[1e3, 1e5, 1e4]), TABLE, cv=2)
    assert result.simplest.setting == {"ccp_alpha": 1e5}


@pytest.mark.slow
@pytest.mark.parametrize("depth", [None, 3])
@pytest.mark.parametrize(
    ("response", "family", "reference"),
    [
        ("y", None, DecisionTreeRegressor()),
        ("claims", "poisson", DecisionTreeRegressor(criterion="poisson")),
        ("kind", None, DecisionTreeClassifier()),
    ],
)
def test_pruning_path_matches_sklearn(response, family, reference, depth):
    X, y, params = TABLE[["x"]], TABLE[response], {"sample_weight": TABLE.w}
    reference.set_params(max_depth=depth, min_samples_leaf=2, ccp_alpha=0)
    breakpoints = np.unique(reference.cost_complexity_pruning_path(X, y, TABLE.w).ccp_alphas.clip(0))
    alphas = [0, *(breakpoints[-6:] * 1.001)]
    model = ho.Tree(f"{response} ~ x", depth=depth, min_samples_leaf=2, ccp_alpha=alphas)
    result = ho.compare(model, TABLE, cv="column:fold", family=family, weights="w")
    actual = result.predictions()
    for candidate, alpha in zip(result.candidates, alphas, strict=True):
        reference.set_params(ccp_alpha=alpha)
        expected = cross_val_predict(reference, X, y, cv=FOLDS, params=params)
        assert_equal = np.testing.assert_array_equal if response == "kind" else np.testing.assert_allclose
        assert_equal(actual[candidate.label], expected)
        assert_equal(candidate.fitted_model.predict(X), reference.fit(X, y, TABLE.w).predict(X))


def test_automatic_pruning_path_does_not_depend_on_the_response_scale():
    results = [
        ho.compare("tree(ccp_alpha=auto): y ~ x", TABLE.assign(y=TABLE.y * scale), cv=3)
        for scale in (1, 2.0**-20)
    ]
    errors = np.array([[candidate.test_error for candidate in result.candidates] for result in results])
    assert len(np.unique(errors[0])) > 10
    np.testing.assert_allclose(errors[1] * 2.0**40, errors[0])
