from functools import reduce
from operator import add

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_curve

from heldout.diagnostics.cumulative import MAX_CELL_COUNT, SortedTotals


def make_sorted_totals(scores, y, w=None):
    w = np.ones(len(y)) if w is None else np.array(w, float)
    return SortedTotals.from_scores(np.array(scores, float), np.array([w, w * y]))


def compute_pairwise_gini(scores, y, w):
    return (w * y) @ np.sign(np.subtract.outer(scores, scores)) @ w / w.sum() / (w @ y)


def test_gini_matches_worked_example():
    # The curve passes (0.5, 0.25), (0.75, 0.25) and (1, 1): an area of 1/16 + 1/16 + 5/32.
    totals = make_sorted_totals([1, 1, 2, 3], [0, 1, 0, 3])
    assert_allclose(totals.compute_lorenz(), [[0, 0.5, 0.75, 1], [0, 0.25, 0.25, 1]])
    assert totals.compute_gini() == pytest.approx(1 - 2 * 9 / 32)


def test_gini_is_zero_for_scores_equal_within_rounding():
    assert make_sorted_totals([0.3, 0.1 + 0.2, 0.3, 0.3], [0, 9, 0, 1]).compute_gini() == 0


def test_bin_by_weight_splits_row_across_bins():
    # Each bin has weight 2. The row with weight 2 and rate 3 contributes weight 1 to each.
    assert_allclose(
        make_sorted_totals([5, -1, 0], [10, 1, 3], [1, 1, 2]).bin_by_weight(2), [[2, 2], [1 + 3, 3 + 10]]
    )


def test_roc_matches_sklearn():
    rng = np.random.default_rng(0)
    scores, y, w = rng.integers(-9, 9, 200) / 7, rng.integers(0, 2, 200), rng.uniform(1, 2, 200)
    expected = roc_curve(y, scores, sample_weight=w, drop_intermediate=False)[:2]
    assert_allclose(make_sorted_totals(scores, y, w).compute_roc(), expected, atol=1e-12)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.tuples(st.integers(-3, 3), st.integers(0, 4), st.integers(1, 5)), min_size=2), st.randoms()
)
def test_gini_matches_pairwise_sum_for_any_order_and_blocking(rows, random):
    rows = [*rows, (0, 1, 1)]
    expected = compute_pairwise_gini(*np.array(rows, float).T)
    random.shuffle(rows)
    split_index = random.randrange(1, len(rows))
    totals = make_sorted_totals(*np.array(rows[:split_index]).T) + make_sorted_totals(
        *np.array(rows[split_index:]).T
    )
    assert totals.compute_gini() == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("offset", [0, 1e6])
def test_sorted_totals_bound_cell_count_and_preserve_gini(offset):
    rng = np.random.default_rng(1)
    rates = np.sort(rng.lognormal(size=100_000))
    y = rng.poisson(rates)
    expected = (2 * np.arange(len(y)) + 1 - len(y)) @ y / len(y) / y.sum()
    single_block = make_sorted_totals(rates + offset, y)
    merged = reduce(
        add,
        (
            make_sorted_totals(rates[row_indices] + offset, y[row_indices])
            for row_indices in np.split(rng.permutation(len(y)), 5)
        ),
    )
    assert len(single_block.keys) <= MAX_CELL_COUNT
    assert_array_equal(merged.totals, single_block.totals)
    assert single_block.compute_gini() == pytest.approx(expected, abs=1e-5)
