import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import heldout as ho

ERRORS = {"A": [412, 398, 455, 430, 405], "B": [470, 380, 520, 445, 435]}


def test_compare_folds_ties_insignificant_difference():
    result = ho.compare_folds(ERRORS, train={"A": 380, "B": [300, 320, 310, 305, 315]})
    a, b = result.candidates
    assert (result.best, a.test_error, b.test_error, b.train_error, b.verdict) == (a, 420, 450, 310, "tied")
    assert b.difference_se == pytest.approx(np.sqrt(1134.5 * (1 / 5 + 1 / 4)))
    assert "40 for A and 140 for B" in result.notes[0]
    assert "overfitting" in result.notes[1]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 10_000), st.integers(2, 12), st.floats(0, 4))
def test_verdict_matches_corrected_paired_t_test(seed, fold_count, mean_difference):
    errors = np.random.default_rng(seed).normal([20, 20 + mean_difference], 1, (fold_count, 2))
    result = ho.compare_folds(pd.DataFrame(errors), level=0.9)
    t = abs(stats.ttest_rel(*errors.T).statistic) / np.sqrt(1 + fold_count / (fold_count - 1))
    expected = "worse" if 2 * stats.t.sf(t, fold_count - 1) < 0.1 else "tied"
    assert sorted(candidate.verdict for candidate in result.candidates) == ["best", expected]
    assert result.best.label == str(errors.mean(axis=0).argmin())


def test_compare_folds_ties_equal_errors():
    assert ho.compare_folds({"A": [0.1, 0.3], "B": [0.1, 0.3]})["B"].verdict == "tied"


@pytest.mark.parametrize(
    ("errors", "train", "message"),
    [
        ({"A": [1, 2, 3], "B": [1, 2]}, None, "A has 3 and B has 2"),
        ({"A": [1], "B": [2]}, None, "at least two folds"),
        ({}, None, "no fold errors"),
        ([1, 2], None, "dict from label"),
        ({"A": [1, np.nan]}, None, "none missing"),
        ({"A": [1, "x"]}, None, "must be numbers"),
        ({"A": [-1, -2]}, None, "change the sign"),
        (ERRORS, {"C": 1}, "no fold errors"),
        (ERRORS, {"A": [1, 2]}, "one for each fold"),
    ],
)
def test_compare_folds_rejects_invalid_input(errors, train, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare_folds(errors, train=train)


def test_compare_folds_rejects_fold_index_column_and_misaligned_series():
    with pytest.raises(ho.InputError, match="numbers the folds"):
        ho.compare_folds(pd.DataFrame({"Fold": [1, 2, 3], "A": [5, 6, 9]}))
    with pytest.raises(ho.InputError, match="another order"):
        ho.compare_folds({"A": pd.Series([1, 5, 9]), "B": pd.Series([9.5, 5.6, 1.4], [2, 1, 0])})
