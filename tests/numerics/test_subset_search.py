"""Subset searches against enumeration."""

from itertools import combinations

import numpy as np
import pytest

from heldout.numerics.subset_search import search_best


def compute_rss(x, y, columns):
    return np.sum((y - x[:, columns] @ np.linalg.lstsq(x[:, columns], y)[0]) ** 2)


@pytest.mark.parametrize("kind", ["independent", "correlated", "collinear", "wide"])
def test_search_best_finds_minimum_rss(kind):
    rng, sizes = np.random.default_rng(0), np.array([1, 2, 4, 5, 7])
    xs = rng.normal(size=(8, 7 if kind == "wide" else 30, 8))
    if kind == "correlated":
        xs = xs @ rng.normal(size=(8, 8, 8))
    if kind == "collinear":
        xs[..., 7] = xs[..., 0] - xs[..., 1]
    xs /= np.linalg.norm(xs, axis=1, keepdims=True)
    ys = xs.sum(axis=2) + 0.3 * rng.normal(size=xs.shape[:2])
    masks = search_best(xs.mT @ xs, (xs.mT @ ys[..., None])[..., 0], sizes, 10_000)
    assert (masks.sum(axis=2) == sizes).all()
    for x, y, problem_masks in zip(xs, ys, masks, strict=True):
        expected = [min(compute_rss(x, y, list(c)) for c in combinations(range(8), size)) for size in sizes]
        np.testing.assert_allclose([compute_rss(x, y, mask) for mask in problem_masks], expected, 1e-7, 1e-9)
