import numpy as np
import pandas as pd
import pytest
from contract import simulate_table
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import heldout as ho

TABLE = simulate_table(160).assign(fold=np.arange(160) % 3)
X, FOLDS = TABLE[["x", "z"]], PredefinedSplit(TABLE.fold)


@pytest.fixture(autouse=True)
def _limit_threads():
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1):
        yield


@pytest.mark.parametrize(
    ("response", "family", "loss"),
    [("y", None, "squared_error"), ("claims", "poisson", "poisson"), ("cost", "gamma", "gamma")],
)
def test_boosting_stages_match_sklearn(response, family, loss):
    model = ho.Boosting(f"{response} ~ x + z", trees=[6, 2], depth=2, learning_rate=0.3)
    actual = ho.compare(model, TABLE, cv="column:fold", family=family, weights="w").predictions()
    for column, tree_count in zip(actual, [6, 2], strict=True):
        reference = HistGradientBoostingRegressor(loss, max_iter=tree_count, max_depth=2, learning_rate=0.3)
        expected = cross_val_predict(
            reference, X, TABLE[response], cv=FOLDS, params={"sample_weight": TABLE.w}
        )
        np.testing.assert_allclose(actual[column], expected)


@pytest.mark.parametrize("response", ["sold", "kind"])
def test_boosting_classifier_matches_sklearn(response):
    reference = HistGradientBoostingClassifier(max_iter=4)
    expected = cross_val_predict(reference, X, TABLE[response], cv=FOLDS, method="predict_proba")
    actual = ho.compare(f"boosting(trees=4): {response} ~ x + z", TABLE, cv="column:fold").predictions(
        "probability"
    )
    np.testing.assert_allclose(actual, expected[:, -actual.shape[1] :])


def test_boosting_fits_proportions_as_two_classes():
    table = TABLE.assign(share=np.where(TABLE.region == "north", 0.8, 0.3))
    result = ho.compare(
        "boosting(trees=25, learning_rate=0.5): share ~ region", table, family="binomial", cv=2
    )
    np.testing.assert_allclose(result.predictions().iloc[:, 0], table.share, atol=1e-4)


def test_boosting_predicts_sole_training_class():
    table = pd.DataFrame({"x": range(6), "y": list("aaaaab")})
    assert ho.compare("boosting(trees=2): y ~ x", table, cv="loo").predictions("probability").iloc[5, 0] == 0


def test_boosting_converges_with_rare_large_outcomes():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(6000, 2))
    y = (rng.random(6000) < 0.003 * x[:, 0]) * rng.lognormal(8, 2, 6000)
    options = {"cv": 2, "family": "tweedie:1.5"}
    assert HistGradientBoostingRegressor("poisson", max_iter=2).fit(x, y).predict(x).sum() > 100 * y.sum()
    result = ho.compare(ho.Boosting(trees=[1, 2, 10, 40]), (x, y), **options)
    errors = [candidate.train_error for candidate in (result.baseline, *result.candidates)]
    assert errors == sorted(errors, reverse=True)
    assert all(0.3 < candidate.predict(x).sum() / y.sum() < 3 for candidate in result.candidates)
    assert any("overshot" in note for note in result.notes)


def test_boosting_repeats_last_stage_after_early_stop():
    table = TABLE.assign(same=1.0)
    result = ho.compare("boosting(trees=c(1, 50)): cost ~ same", table, family="gamma", cv=2)
    for candidate in result.candidates:
        np.testing.assert_allclose(candidate.predict(table), table.cost.mean(), rtol=1e-6)
    assert not any("overshot" in note for note in result.notes)


@pytest.mark.slow
def test_boosting_stage_is_unaffected_by_later_overshoot():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 2))
    data = x, rng.random(1500) < 1 / (1 + np.exp(5 - 2 * x[:, 0]))
    path_result = ho.compare(ho.Boosting(trees=[1, 3, 60], learning_rate=0.5), data, cv=3)
    assert any("overshot" in note for note in path_result.notes)
    for tree_count, actual in zip([1, 3, 60], path_result.candidates, strict=True):
        single_result = ho.compare(ho.Boosting(trees=tree_count, learning_rate=0.5), data, cv=3)
        assert actual.test_error == pytest.approx(single_result.best.test_error, rel=1e-12)


@pytest.mark.parametrize("value_count", [0, 1])
def test_boosting_ignores_a_column_without_training_values(value_count):
    table = TABLE.assign(sparse=TABLE.z.where(TABLE.index < value_count))
    result = ho.compare("boosting(trees=5): y ~ x + sparse", table, cv="column:fold", missing="keep")
    expected = ho.compare("boosting(trees=5): y ~ x", table, cv="column:fold")
    assert result.best.test_error == pytest.approx(expected.best.test_error)


@pytest.mark.parametrize("kind", [ho.Boosting, ho.Forest])
@pytest.mark.parametrize("trees", [100_001, [5, 10**9], 1e30, range(1, 10**9)])
def test_tree_count_past_the_limit_is_refused(kind, trees):
    with pytest.raises(ho.InputError, match="trees"):
        ho.compare(kind("y ~ x", trees=trees), TABLE)
