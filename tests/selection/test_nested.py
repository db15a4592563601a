from collections import Counter

import numpy as np
import pandas as pd
import pytest
from contract import SPLITS, simulate_table
from sklearn.model_selection import PredefinedSplit

import heldout as ho

TABLE = simulate_table(40)
MODELS = {"x": "y ~ x", "z": "y ~ z", "curve": "y ~ poly(x, 2..3)", "near": "knn(k=c(2, 5)): y ~ x + z"}


def compute_reference_nested_error(table, test_masks, inner_cv, **options):
    """Select on each outer fold's training rows with `compare`, and score its test rows."""
    losses, selection_counts = [], Counter()
    for test_mask in test_masks:
        best = ho.compare(MODELS, table[~test_mask], cv=inner_cv, **options).best
        losses.append((best.predict(table[test_mask]) - table.y[test_mask]) ** 2)
        selection_counts[best.label] += 1
    losses = pd.concat(losses)
    return np.average(
        losses, weights=table.w[losses.index] if "weights" in options else None
    ), selection_counts


@pytest.mark.parametrize(
    ("cv", "column", "options"),
    [("column:fold", "fold", {"weights": "w"}), ("loo", "row", {}), ("loo", "unit", {"groups": "unit"})],
)
def test_nested_error_matches_explicit_loop(cv, column, options):
    table = TABLE.assign(row=TABLE.index).iloc[:24]
    error, selection_counts = compute_reference_nested_error(
        table, [table[column] == fold_id for fold_id in table[column].unique()], cv, **options
    )
    nested = ho.compare(MODELS, table, cv=cv, nested=True, **options).nested
    assert (nested.test_error, nested.chosen) == (pytest.approx(error), selection_counts)
    assert nested.interval[0] < error < nested.interval[1]


@pytest.mark.parametrize("split", SPLITS)
def test_nested_error_equals_test_error_for_one_candidate(split):
    result = ho.compare("knn(k=2): kind ~ x", TABLE, nested=True, loss="brier", **SPLITS[split])
    assert result.nested.test_error == pytest.approx(result.best.test_error)
    assert result.nested.interval == pytest.approx(result.best.interval)


def test_nested_with_test_set_selects_on_training_rows():
    result = ho.compare(MODELS, TABLE, test=simulate_table(50, seed=1), cv=4, nested=True)
    label = ho.compare(MODELS, TABLE, cv=4).best.label
    assert (result.nested.chosen, result.nested.test_error) == (
        {label: 1},
        pytest.approx(result[label].test_error),
    )


@pytest.mark.slow
def test_nested_error_is_at_chance_level_on_pure_noise():
    rng, best_errors, nested_errors = np.random.default_rng(0), [], []
    for _ in range(8):
        x, y = rng.normal(size=(60, 20)), np.arange(60) % 2 == 0
        models = [f"knn(k=3): y ~ x{j}" for j in range(20)]
        result = ho.compare(models, (x, y), cv=3, nested=True)
        best_errors.append(result.best.test_error)
        nested_errors.append(result.nested.test_error)
    assert np.mean(best_errors) < 0.42
    assert np.mean(nested_errors) == pytest.approx(0.5, abs=0.06)  # the mean's standard error is about 0.025


@pytest.mark.parametrize("cv", ["time:fold", TABLE.index % 2, PredefinedSplit(TABLE.index % 2)])
def test_inner_split_falls_back_to_kfold(cv):
    result = ho.compare(["y ~ x", "y ~ z"], TABLE, cv=cv, nested=True)
    assert result.nested.test_error > 0
    assert any("inner split there is k-fold" in note for note in result.notes)


def test_nested_error_is_none_for_too_few_rows():
    result = ho.compare("knn(k=2): y ~ x", TABLE.iloc[:3], cv="loo", nested=True)
    assert result.nested.test_error is None
    assert any("no nested error" in note for note in result.notes)


def test_nested_rejects_out_of_bag():
    with pytest.raises(ho.InputError, match="outer folds"):
        ho.compare("forest: y ~ x", TABLE, cv="oob", nested=True)
