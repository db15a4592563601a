"""Results after the caller modifies the input in place. The data are simulated."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import heldout as ho
from heldout.data import snapshot

INPUT_BUILDERS = {
    "dict": lambda X, y: {"x0": X[:, 0], "x1": X[:, 1], "y": y},
    "pandas": lambda X, y: pd.DataFrame({"x0": X[:, 0], "x1": X[:, 1], "y": y}, copy=False),
    "arrow": lambda X, y: pa.table({"x0": X[:, 0], "x1": X[:, 1], "y": y}),
    "polars": lambda X, y: pytest.importorskip("polars").DataFrame({"x0": X[:, 0], "x1": X[:, 1], "y": y}),
    "arrays": lambda X, y: (X, y),
}


@pytest.fixture
def arrays():
    rng = np.random.default_rng(0)
    X = np.asfortranarray(rng.normal(size=(60, 2)))
    return {"X": X, "y": X.sum(axis=1) + rng.normal(size=60), "weights": rng.uniform(1, 2, 60)}


@pytest.mark.parametrize("kind", INPUT_BUILDERS)
def test_small_input_is_copied(kind, arrays):
    data, folds = INPUT_BUILDERS[kind](arrays["X"], arrays["y"]), np.arange(60) % 3
    models = ["y ~ x0 + I(x1)", ho.KNN("y ~ .", k=3)]
    result = ho.compare(models, data, weights=arrays["weights"], cv=folds)

    def compute_outputs():
        new_predictions = result.candidates[1].predict({"x0": [0.0], "x1": [0.0]})
        return result.predictions().to_numpy().tolist(), str(result.steps()), new_predictions.tolist()

    expected = compute_outputs()
    for array in [*arrays.values(), folds]:
        array[:] = 1
    assert compute_outputs() == expected


@pytest.mark.parametrize("kind", INPUT_BUILDERS)
@pytest.mark.parametrize("modified", ["X", "y", "weights"])
def test_large_input_that_changed_is_refused(kind, modified, arrays, monkeypatch, tmp_path):
    monkeypatch.setattr(snapshot, "MAX_COPIED_BYTES", 0)
    data = INPUT_BUILDERS[kind](arrays["X"], arrays["y"])
    result = ho.compare(["y ~ .", ho.KNN("y ~ .", k=3)], data, weights=arrays["weights"])
    linear, neighbors = result.candidates
    new_rows = {"x0": [0.0], "x1": [0.0]}
    expected = linear.predict(new_rows)
    assert result.predictions().notna().all(axis=None)
    arrays[modified][[0, 1]] = arrays[modified][[1, 0]]
    for compute in (
        result.predictions,
        result.exhibits,
        result.steps,
        result.plot,
        lambda: result.report(tmp_path / "report.html"),
        lambda: result.write_predictions(tmp_path / "predictions.csv"),
        lambda: neighbors.predict(new_rows),
    ):
        with pytest.raises(ho.InputError, match="changed"):
            compute()
    assert linear.predict(new_rows) == expected
    assert not list(tmp_path.iterdir())


def test_test_set_is_copied(arrays):
    X, y = arrays["X"], arrays["y"]
    result = ho.compare("y ~ .", (X[:40], y[:40]), test=(X[40:], y[40:]))
    expected = result.predictions()
    X[40:] = 0
    pd.testing.assert_frame_equal(result.predictions(), expected)


def test_decomposition_and_bootstrap_do_not_alias_the_input(arrays, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_COPIED_BYTES", 0)
    data = {"x": arrays["X"][:, 0], "y": arrays["y"]}
    parts = ho.decompose("y ~ x", data, truth=arrays["X"][:, 1], noise_sd=arrays["weights"])
    resampled = ho.bootstrap("y ~ x", data, resamples=20)
    expected = parts.pointwise().copy(deep=True), resampled.to_dict()
    for array in arrays.values():
        array[:] = 1
    pd.testing.assert_frame_equal(parts.pointwise(), expected[0])
    assert resampled.to_dict() == expected[1]


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
def test_checksums_detect_one_cell_beside_a_huge_column(order, dtype):
    matrix = (
        np.random.default_rng(0).uniform([0, 0, 0], [100, 1e18, 100], (20_001, 3)).astype(dtype, order=order)
    )
    for row_index in (0, 9_000, 20_000):
        original_checksums = snapshot.compute_checksums(matrix), snapshot.compute_checksums(matrix[:, 2])
        matrix[row_index, 2] += 1
        assert not np.array_equal(snapshot.compute_checksums(matrix), original_checksums[0])
        assert not np.array_equal(snapshot.compute_checksums(matrix[:, 2]), original_checksums[1])


def test_missing_value_does_not_mask_a_change(arrays, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_COPIED_BYTES", 0)
    from sklearn.tree import DecisionTreeRegressor

    x = arrays["X"][:, 0]
    x[0] = np.nan
    result = ho.compare(
        ho.Estimator(DecisionTreeRegressor(), "y ~ x"), {"x": x, "y": arrays["y"]}, missing="keep", cv=2
    )
    assert len(result.predictions()) == 60
    x[1] = 0
    with pytest.raises(ho.InputError, match="changed"):
        result.predictions()
