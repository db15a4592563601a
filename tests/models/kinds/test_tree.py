import numpy as np
import pandas as pd
import pytest
from contract import SPLITS, assert_refit_matches_oracle, simulate_table
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import heldout as ho

TABLE = simulate_table(200)
X, FOLDS = TABLE[["x", "z"]], PredefinedSplit(TABLE.fold)


@pytest.mark.slow
@pytest.mark.parametrize("split", SPLITS)
def test_tree_path_matches_sklearn_on_every_split(split):
    def predict_with_sklearn(train, test):  # one predictor, so that no two splits tie
        trees = [DecisionTreeRegressor(max_depth=depth) for depth in (1, 2, 3)]
        return [tree.fit(train[["x"]], train.y).predict(test[["x"]]) for tree in trees]

    model = "tree(depth=1..3): y ~ x"
    assert_refit_matches_oracle(model, simulate_table(30), predict_with_sklearn, **SPLITS[split])


def test_tree_depths_match_truncated_sklearn_tree():
    tree = DecisionTreeRegressor(max_depth=30, random_state=4).fit(X, TABLE.y)
    paths = tree.decision_path(X).tolil().rows
    result = ho.compare(ho.Tree("y ~ x + z", depth=[30, 1, 5, 8]), TABLE, seed=4)
    for candidate in result.candidates:
        nodes = [path[: candidate.setting["depth"] + 1][-1] for path in paths]
        np.testing.assert_allclose(candidate.predict(TABLE), tree.tree_.value[nodes, 0, 0])


@pytest.mark.parametrize("response", ["sold", "kind"])
def test_tree_classifier_matches_sklearn(response):
    tree = DecisionTreeClassifier(max_depth=4, min_samples_leaf=3, random_state=0)
    weights = {"sample_weight": TABLE.w}
    expected = cross_val_predict(tree, X, TABLE[response], cv=FOLDS, method="predict_proba", params=weights)
    model = f"tree(depth=4, min_samples_leaf=3): {response} ~ x + z"
    actual = ho.compare(model, TABLE, cv="column:fold", weights="w").predictions("probability").to_numpy()
    np.testing.assert_allclose(actual, expected[:, -actual.shape[1] :])


def test_tree_uses_poisson_criterion_with_exposure_weights():
    tree = DecisionTreeRegressor(criterion="poisson", max_depth=3, random_state=0)
    rates = cross_val_predict(
        tree, X, TABLE.claims / TABLE.years, cv=FOLDS, params={"sample_weight": TABLE.years}
    )
    options = {"cv": "column:fold", "family": "poisson"}
    by_exposure = ho.compare("tree(depth=3): claims ~ x + z", TABLE, exposure="years", **options)
    by_offset = ho.compare("tree(depth=3): claims ~ x + z + offset(log(years))", TABLE, **options)
    for result in (by_exposure, by_offset):
        np.testing.assert_allclose(result.predictions().iloc[:, 0], rates * TABLE.years)


def test_poisson_tree_never_predicts_zero():
    rng = np.random.default_rng(0)
    x, years = rng.normal(size=(3000, 3)), rng.uniform(0.05, 1, 3000)
    result = ho.compare(
        ho.Tree(depth=[3, 25]), (x, rng.poisson(years)), family="poisson", exposure=years, cv=3
    )
    assert (result.predictions() > 0).all(axis=None)


def test_tree_is_invariant_to_units():
    rescaled = TABLE.assign(x=TABLE.x * 1e-9, z=TABLE.z + 1e9, y=TABLE.y * 1e-10)
    original, extreme = (ho.compare("tree(depth=2): y ~ x + z", table).best for table in (TABLE, rescaled))
    assert extreme.test_error * 1e20 == pytest.approx(original.test_error)


def test_tree_isolates_any_level_in_one_split():
    table = TABLE.assign(y=(TABLE.region == "east") * 1.0)
    assert ho.compare("tree(depth=1): y ~ region", table).best.test_error == 0


def test_tree_gives_absent_class_zero_probability():
    table = pd.DataFrame({"x": range(7), "y": list("abbbccc")})
    probabilities = ho.compare("tree(depth=2): y ~ x", table, cv="loo").predictions("probability")
    assert probabilities.iloc[0].tolist() == [0, 1, 0]


def test_tree_splits_on_missing_values():
    is_missing = TABLE.index % 4 == 0
    table = TABLE.assign(x=TABLE.x.mask(is_missing), region=TABLE.region.mask(is_missing), y=is_missing * 1.0)
    result = ho.compare(["tree(depth=1): y ~ x", "tree(depth=1): y ~ region"], table, missing="keep")
    assert (result.rows, [candidate.test_error for candidate in result.candidates]) == (200, [0, 0])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("tree(depth=0): y ~ x", "at least 1"),
        ("tree(min_samples_leaf=0..3): y ~ x", "at least 1"),
        ("tree(ccp_alpha=-1): y ~ x", "ccp_alpha"),
        ("tree(ccp_alpha=best): y ~ x", "ccp_alpha"),
        (ho.Forest("y ~ x", depth=[]), "one or more"),
        (ho.Forest("y ~ x", depth=range(1, 10**9)), "depth"),
        (ho.Forest("y ~ x", depth=range(1, 500), min_samples_leaf=range(1, 500)), "grid"),
        ("tree: sold ~ x + offset(z)", "offset"),
        ("forest(max_features=many): y ~ x", "max_features"),
        ("boosting(learning_rate=0): y ~ x", "above 0"),
    ],
)
def test_tree_models_reject_invalid_options(model, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare(model, TABLE)
