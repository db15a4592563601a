import numpy as np
import pytest
from contract import simulate_table
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    PredefinedSplit,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_val_score,
)

import heldout as ho
from heldout.data.options import DataOptions
from heldout.evaluation.setup import build_setup
from heldout.numerics.shuffle import derive_key, permute_indices
from heldout.splits import resolve_split


def compute_fold_ids(cv, table, response="y", **options):
    split = resolve_split(cv)
    dataset = build_setup(f"{response} ~ 1", table, DataOptions(**options), [split]).dataset
    return [folds.assign(dataset.gather()) for folds in dataset.assign_folds(split)]


def test_seeded_folds_never_change():
    (fold_ids,) = compute_fold_ids(3, {"y": np.arange(12.0)}, seed=1)
    assert fold_ids.tolist() == [0, 0, 2, 1, 1, 2, 1, 2, 2, 1, 0, 0]


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(1, 20_000), st.integers(0, 2**32 - 1), st.floats(0, 1))
def test_partial_shuffle_matches_full_permutation(size, seed, fraction):
    permutation, start = permute_indices(np.arange(size), size, derive_key(seed)), int(fraction * size)
    assert np.array_equal(np.sort(permutation), np.arange(size))
    assert np.array_equal(
        permute_indices(np.arange(start, size), size, derive_key(seed)), permutation[start:]
    )


@pytest.mark.parametrize("row_count", [23, 9001])
def test_folds_are_even_stratified_and_differ_between_repeats(row_count):
    table = simulate_table(row_count)
    first, second = compute_fold_ids("7x2", table, "kind")
    assert np.ptp(np.bincount(first)) <= 1
    assert all(np.ptp(np.bincount(first[table.kind == kind], minlength=7)) <= 1 for kind in "abc")
    assert (first != second).mean() > 0.5
    assert compute_fold_ids("holdout:0.3", table)[0].sum() == round(0.3 * row_count)


def test_kfold_keeps_groups_whole():
    table = simulate_table(200)
    (folds,) = compute_fold_ids(5, table, groups="unit")
    assert table.assign(folds=folds).groupby("unit").folds.nunique().max() == 1
    assert np.array_equal(compute_fold_ids(5, table[::-1], groups="unit")[0], folds[::-1])
    with pytest.raises(ho.InputError, match="divides"):
        ho.compare("y ~ x", table, cv="column:fold", groups="unit")


def test_time_split_preserves_order_and_ties():
    assert (
        compute_fold_ids("time:t", {"y": np.arange(12.0), "t": np.arange(12)[::-1]})[0].tolist()
        == sorted([*range(6)] * 2)[::-1]
    )
    times = np.array([1] * 30 + [2, 3, 4, 5, 6, 7, 7])
    (fold_ids,) = compute_fold_ids("time:t", {"y": np.arange(37.0), "t": times})
    assert fold_ids.tolist() == [0] * 30 + [1, 2, 3, 4, 5, 5, 5]


@pytest.mark.parametrize("splitter", [KFold(4), TimeSeriesSplit(3, gap=5), GroupKFold(3)])
def test_sklearn_splitter_matches_cross_val_score(splitter):
    table = simulate_table()
    x, groups = table[["x", "z"]].to_numpy(), table.unit if isinstance(splitter, GroupKFold) else None
    actual = ho.compare(ho.Linear(), (x, table.y.to_numpy()), cv=splitter, groups=groups).best.fold_errors
    expected = cross_val_score(
        LinearRegression(), x, table.y, cv=splitter, groups=groups, scoring="neg_mean_squared_error"
    )
    assert actual == pytest.approx(-expected)


@pytest.mark.parametrize(
    ("cv", "message"),
    [
        (1, "at least 2, not 1"),
        (2.5, r"at least 2, not 2\.5"),
        ("0x3", "at least 2, not 0"),
        ("holdout:1.5", r"between 0 and 1, not 1\.5"),
        ("ten", "ten.* Use 10, 10x5, loo"),
        ("time:region", "region .*order in time"),
        (91, "91 folds .* 90 rows"),
        ([1, 2], "one value for each of the 90 rows"),
        (np.ones(90), "only one label"),
    ],
)
def test_invalid_split_raises(cv, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare("y ~ x", simulate_table(), cv=cv)


@pytest.mark.parametrize("form", ["predefined", "pairs", "generator"])
def test_index_pairs_handle_dropped_rows(form):
    table = simulate_table(60)
    table.loc[[0, 17, 59], "x"] = np.nan
    predefined = PredefinedSplit(table.fold)
    cv = {"predefined": predefined, "pairs": list(predefined.split()), "generator": predefined.split()}[form]
    actual, expected = (
        ho.compare(["y ~ x", "y ~ z"], table, cv=split, nested=True) for split in (cv, "column:fold")
    )
    assert actual.best.fold_errors == pytest.approx(expected.best.fold_errors)
    assert actual.nested.test_error == pytest.approx(expected.nested.test_error)


@pytest.mark.parametrize(
    ("cv", "message"),
    [
        ([(np.arange(30), np.arange(30, 61))], "from 0 to 59"),
        ([(np.arange(30), np.arange(20, 60))], "distinct rows"),
        ([(np.arange(60) < 30, np.arange(60) >= 30)], "pair of arrays"),
        ([np.arange(20), np.arange(20, 60)], "one value for each"),
    ],
)
def test_invalid_index_pairs_raise(cv, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare("y ~ x", simulate_table(60), cv=cv)


def test_unseeded_splitter_uses_seed():
    unseeded = ShuffleSplit(3)
    actual, expected = (
        ho.compare("y ~ x", simulate_table(60), cv=cv, seed=4).best.fold_errors
        for cv in (unseeded, ShuffleSplit(3, random_state=4))
    )
    assert actual == expected
    assert unseeded.random_state is None


@pytest.mark.parametrize(
    ("cv", "message"),
    [
        (PredefinedSplit(np.arange(20) % 2), "20 rows, and the table 30"),
        ([([0, [1, 2]], [3])], "pair of arrays"),
    ],
)
def test_mismatched_index_pairs_raise(cv, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare("y ~ x", simulate_table(30), cv=cv)


def test_also_numbers_duplicate_split_names():
    table, folds = simulate_table(30), [np.arange(30) % 2, np.arange(30) % 5]
    expected = [ho.compare("y ~ x", table, cv=fold_ids).best.test_error for fold_ids in folds]
    also = ho.compare("y ~ x", table, also=[*folds, 3, 3]).best.also
    assert list(also) == ["given folds", "given folds 2", "3"]
    assert list(also.values())[:2] == pytest.approx(expected)
