import numpy as np
import pandas as pd
import pytest
from contract import SPLITS, assert_refit_matches_oracle, simulate_table
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

import heldout as ho
from heldout.diagnostics.out_of_bag import compute_out_of_bag_curves

TABLE = simulate_table(80)
X = TABLE[["x", "z", "year"]]


@pytest.mark.slow
@pytest.mark.parametrize("split", [split for split in SPLITS if "groups" not in SPLITS[split]])
def test_forest_matches_sklearn_on_ungrouped_splits(split):  # scikit-learn cannot resample groups
    def predict_with_sklearn(train, test):
        forests = [RandomForestRegressor(tree_count, random_state=0) for tree_count in (1, 3)]
        return [forest.fit(train[["x", "z"]], train.y).predict(test[["x", "z"]]) for forest in forests]

    model = "forest(trees=c(1, 3)): y ~ x + z"
    assert_refit_matches_oracle(model, simulate_table(24), predict_with_sklearn, **SPLITS[split])


def test_forest_matches_sklearn_at_each_tree_count():
    result = ho.compare(ho.Forest("y ~ x + z + year", trees=[40, 25]), TABLE, cv="oob", seed=3)
    for candidate in result.candidates:
        reference = RandomForestRegressor(candidate.setting["trees"], oob_score=True, random_state=3).fit(
            X, TABLE.y
        )
        np.testing.assert_allclose(result.predictions()[candidate.label], reference.oob_prediction_)
        np.testing.assert_allclose(candidate.predict(TABLE), reference.predict(X))


def test_forest_classifier_matches_sklearn():
    reference = RandomForestClassifier(30, oob_score=True, random_state=0).fit(X, TABLE.kind)
    result = ho.compare("forest(trees=30): kind ~ x + z + year", TABLE, cv="oob")
    np.testing.assert_allclose(result.predictions("probability"), reference.oob_decision_function_)


def test_oob_excludes_rows_in_every_bag():
    result = ho.compare(["forest(trees=2): y ~ x", "y ~ x"], TABLE, cv="oob")
    scored = result.predictions().notna().all(axis=1)
    loo_predictions = ho.compare("y ~ x", TABLE, cv="loo").predictions().iloc[:, 0]
    assert 0 < result.best.rows_scored == scored.sum() < 80
    assert result.candidates[1].test_error == pytest.approx(((loo_predictions - TABLE.y)[scored] ** 2).mean())
    assert any("never fell out of bag" in note for note in result.notes)


@pytest.mark.parametrize("response", ["cost", "log(cost)"])
def test_forest_bootstrap_keeps_groups_whole(response):
    copies = pd.concat([TABLE.assign(unit=TABLE.index)] * 5)
    model = f"forest(trees=30): {response} ~ tiny + huge"
    ungrouped, grouped = (ho.compare(model, copies, cv="oob", groups=groups) for groups in (None, "unit"))
    assert ungrouped.best.test_error < 0.3 * grouped.baseline.test_error < 0.3 * grouped.best.test_error
    assert grouped.best.route == "exact"


def test_oob_curve_matches_smaller_forests():
    def compare_forest(trees, cv="oob"):
        return ho.compare(
            {"f": ho.Forest("claims ~ x", trees)}, TABLE, cv=cv, family="poisson", exposure="years"
        )

    trees, errors = compute_out_of_bag_curves(compare_forest(20, cv=3)._get_subject())["f"]
    assert trees.tolist() == list(range(1, 21))
    assert errors[[1, 19]] == pytest.approx(
        [compare_forest(2).best.test_error, compare_forest(20).best.test_error]
    )


def test_oob_curve_retransforms_log_response():
    result = ho.compare({"f": "forest(trees=30): log(cost) ~ x", "line": "cost ~ x"}, TABLE, cv="oob")
    assert {
        label: errors[-1] for label, (_, errors) in compute_out_of_bag_curves(result._get_subject()).items()
    } == {"f": pytest.approx(result["f"].test_error, rel=0.01)}


def test_oob_requires_forest():
    with pytest.raises(ho.InputError, match="needs a forest"):
        ho.compare("tree: y ~ x", TABLE, cv="oob")
