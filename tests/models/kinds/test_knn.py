import numpy as np
import pandas as pd
import pytest
from contract import SPLITS, assert_refit_matches_oracle, assert_shortcut_is_refit, simulate_table
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import heldout as ho
from heldout.models.base import Model

TABLE = simulate_table(60)
EXACT_SPLITS = ["k-fold", "loo", "grouped loo"]  # with fewer than five folds, refitting is as fast


@pytest.mark.parametrize("split", EXACT_SPLITS)
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("knn(k=1..6): y ~ x + z + huge + tiny + flag + rare", {"weights": "w", "max_refit_count": 2}),
        ("knn(k=c(7, 2), standardize=false): kind ~ year + region + rare", {"max_refit_count": 1}),
        ("knn(k=c(3, 9)): claims ~ year + region", {"family": "poisson", "exposure": "years"}),
        ("knn(k=c(2, 59, 60)): y ~ poly(x, 2) + region:z + offset(z)", {}),
    ],
)
def test_knn_shortcut_matches_refit(model, options, split):
    assert_shortcut_is_refit(model, TABLE, **options, **SPLITS[split])


@pytest.mark.parametrize("split", [split for split in SPLITS if split not in EXACT_SPLITS])
def test_knn_refit_matches_sklearn(split):
    def predict_with_sklearn(train, test):
        pipelines = [make_pipeline(StandardScaler(), KNeighborsRegressor(k)) for k in (1, 4)]
        return [pipeline.fit(train[["x", "z"]], train.y).predict(test[["x", "z"]]) for pipeline in pipelines]

    assert_refit_matches_oracle("knn(k=c(1, 4)): y ~ x + z", TABLE, predict_with_sklearn, **SPLITS[split])


def test_knn_loo_uses_exact_route():
    for groups in (None, "unit"):
        assert ho.compare("knn(k=3): y ~ x + z", TABLE, cv="loo", groups=groups).best.route == "exact"


def test_knn_scaling_excludes_held_out_outlier():
    table = TABLE.assign(
        x=np.where(TABLE.index == 5, 300, TABLE.x), z=np.where(TABLE.index == 9, 1e9, TABLE.z)
    )
    assert_shortcut_is_refit("knn(k=1..4): y ~ x + z + day", table, cv="loo", max_refit_count=1)


@pytest.mark.parametrize(
    ("response", "reference"), [("y", KNeighborsRegressor), ("kind", KNeighborsClassifier)]
)
@pytest.mark.parametrize("cv", ["column:fold", "loo"])
def test_knn_matches_sklearn(response, reference, cv):
    folds = PredefinedSplit(TABLE.index if cv == "loo" else TABLE.fold)
    kind, method = ("rate", "predict") if response == "y" else ("probability", "predict_proba")
    pipeline = make_pipeline(StandardScaler(), reference(5))
    expected = cross_val_predict(
        pipeline, TABLE[["x", "z"]].to_numpy(), TABLE[response], cv=folds, method=method
    )
    actual = ho.compare(f"knn(k=5): {response} ~ x + z", TABLE, cv=cv).predictions(kind)
    np.testing.assert_allclose(actual.to_numpy().squeeze(), expected, atol=1e-12)


def compute_neighbor_weights(x, w, train, query, k):
    """Return each training row's weight in the prediction for `query`, by brute force."""
    mean = np.average(x[train], axis=0, weights=w[train])
    variance = np.average((x[train] - mean) ** 2, axis=0, weights=w[train])
    varied = np.ptp(x[train], axis=0) > 0
    distances = ((x[train] - x[query])[:, varied] ** 2 / variance[varied]).sum(axis=1)
    kth = np.sort(distances)[k - 1]
    tied = np.isclose(distances, kth, rtol=1e-10, atol=0)
    closer = (distances < kth) & ~tied
    weights = (closer + tied * (k - closer.sum()) / tied.sum()) * w[train]
    return weights / weights.sum()


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 10**6), st.integers(4, 50), st.integers(1, 3), st.integers(1, 6), st.booleans())
def test_knn_ties_share_remaining_weight(seed, row_count, column_count, value_count, weighted):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(0, value_count, (row_count, column_count)) / 10, rng.normal(size=row_count)
    w, k_values = rng.uniform(0.2, 3, row_count) if weighted else np.ones(row_count), [1, 3, row_count - 1]
    actual = ho.compare(ho.KNN(k=k_values), (x, y), cv="loo", weights=w).predictions().to_numpy()
    for row in range(row_count):
        others = np.arange(row_count) != row
        expected = [
            compute_neighbor_weights(x, w, others, row, k) @ y[others] for k in dict.fromkeys(k_values)
        ]
        np.testing.assert_allclose(actual[row], expected, atol=1e-9)


def test_propagate_noise_matches_smoother_matrix():
    x, w, variances = TABLE[["year", "fold"]].to_numpy(float), TABLE.w.to_numpy(), TABLE.years.to_numpy()
    evaluation = ho.compare(ho.KNN("y ~ year + fold", k=[1, 6]), TABLE, weights="w")._evaluation
    propagated, self_weights = evaluation.fits[0].propagate_noise(evaluation.dataset.gather(), variances)
    for candidate, k in enumerate([1, 6]):
        smoother = np.array([compute_neighbor_weights(x, w, slice(None), row, k) for row in range(len(x))])
        np.testing.assert_allclose(propagated[candidate], smoother**2 @ variances)
        np.testing.assert_allclose(self_weights[candidate], smoother.diagonal())


def test_knn_is_invariant_to_row_order_and_level_names():
    renamed = TABLE.iloc[::-1].assign(region=TABLE.region.map({"east": "z", "north": "a", "south": "m"}))
    first, second = (ho.compare("knn(k=4): y ~ year + region", table, cv="loo") for table in (TABLE, renamed))
    assert first.best.test_error == pytest.approx(second.best.test_error, rel=1e-12)


def test_knn_marks_only_oversized_k_undefined():
    result = ho.compare("knn(k=c(3, 58)): y ~ x", TABLE, cv=5)
    assert [candidate.status for candidate in result.candidates] == ["ok", "undefined"]
    assert result.candidates[1].train_error is not None


def test_knn_predicts_unseen_level():
    best = ho.compare("knn(k=60): y ~ x + region", TABLE.iloc[:60], test=TABLE).best
    with pytest.warns(UserWarning, match="west"):
        assert best.predict(pd.DataFrame({"x": [1.0], "region": ["west"]})) == pytest.approx([TABLE.y.mean()])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("knn(k=0): y ~ x", "at least 1"),
        ("knn(standardize=2): y ~ x", "true or false"),
        ("knn: y ~ 1", "predictor"),
    ],
)
def test_knn_rejects_invalid_options(model, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare(model, TABLE)


def test_knn_predicts_when_distances_overflow():
    rng = np.random.default_rng(0)
    table = {"x": rng.normal(size=3000) * 1e-8, "y": np.full(3000, 2.0)}
    assert ho.compare(ho.KNN("y ~ x", k=3), table, cv=2).best.predict({"x": [1e149]}) == pytest.approx([2])


def test_knn_handles_duplicates_with_over_64_folds():
    rng = np.random.default_rng(1)
    x, y, folds = rng.integers(0, 4, (400, 2)).astype(float), rng.normal(size=400), np.arange(400) % 130
    is_duplicate = (x[:, None] == x).all(axis=2) & (folds[:, None] != folds)
    actual = ho.compare(ho.KNN(k=1), (x, y), cv=folds).best
    assert actual.test_error == pytest.approx(np.mean((y - is_duplicate @ y / is_duplicate.sum(axis=1)) ** 2))


@pytest.mark.parametrize("options", [{"k": 7}, {"k": 2, "standardize": False}])
def test_knn_models_on_one_dataset_do_not_share_a_search(options):
    class SecondKNN(Model):
        def fit(self, dataset):
            return ho.KNN(**options).settle(dataset).fit(dataset)

        def shortcut(self, dataset, folds):
            ho.KNN(k=2).settle(dataset).shortcut(dataset, folds)
            return ho.KNN(**options).settle(dataset).shortcut(dataset, folds)

    expected = ho.compare(ho.KNN("y ~ x + year", **options), TABLE, cv="loo").best
    result = ho.compare(SecondKNN("y ~ x + year"), TABLE, cv="loo").best
    assert (result.test_error, result.train_error) == pytest.approx(
        (expected.test_error, expected.train_error)
    )
