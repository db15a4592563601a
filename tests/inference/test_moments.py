import tracemalloc
from functools import reduce
from operator import add

import numpy as np
import pytest

from heldout.inference.moments import GroupSums, Moments
from heldout.parallel.limits import on_one_core


@pytest.mark.parametrize("group_count", [3, 40, 150, 1000])
def test_group_sums_are_invariant_to_blocking(group_count):
    rng = np.random.default_rng(group_count)
    u, w, groups = rng.random((2, 300)), rng.random(300), rng.integers(0, group_count, 300)
    members = groups == np.unique(groups)[:, None]
    expected = Moments.from_losses(u @ members.T, members @ w)
    blocks = [
        GroupSums.from_losses(u[:, row_indices], w[row_indices], groups[row_indices], group_count)
        for row_indices in np.split(np.arange(300), [7, 60, 90, 280])
    ]
    actual = (reduce(add, blocks[:2]) + reduce(add, blocks[2:])).compute_moments()
    np.testing.assert_allclose(actual.power_sums, expected.power_sums)
    np.testing.assert_allclose(actual.cross_products, expected.cross_products)


@pytest.mark.parametrize("order", [2, 3, 4])
def test_central_moments_match_weighted_deviations(order):
    u, w = np.random.default_rng(0).random((3, 50)), np.linspace(0.5, 2, 50)
    deviations = (u - w * u.sum(axis=1, keepdims=True) / w.sum()) / w.mean()
    np.testing.assert_allclose(
        Moments.from_losses(u, w).get_central_moment(order), (deviations**order).mean(axis=1)
    )


def test_group_sums_bound_peak_memory():
    rng, group_count = np.random.default_rng(0), 60_000
    blocks = (
        GroupSums.from_losses(
            rng.random((39, 500)), np.ones(500), rng.integers(0, group_count, 500), group_count
        )
        for _ in range(240)
    )
    tracemalloc.start()
    with on_one_core():  # extra threads would add temporaries nondeterministically
        reduce(add, blocks).compute_moments()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.8 * 8 * 40 * group_count
