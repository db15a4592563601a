"""A column that holds the truth may have any name."""

import pytest

import heldout as ho


@pytest.mark.parametrize("name", ["response", "weight", "group"])
def test_truth_column_may_be_named_like_a_role(name):
    table = {"x": [0, 1, 2, 3], name: [1, 3, 5, 7], "y": [1, 1, 5, 9]}
    best = ho.decompose("y ~ x", table, truth=name, noise_sd=1).best
    assert (best.bias2, best.variance, best.noise) == pytest.approx((0, 0.5, 1))
