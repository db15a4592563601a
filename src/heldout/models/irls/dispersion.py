"""Pearson's dispersion, and the test for an overdispersed Poisson fit."""

import numpy as np

from heldout.data.block import Block
from heldout.families import Family
from heldout.models.irls.negative_binomial import compute_deviance
from heldout.numerics import Array

_MIN_OVERDISPERSION = 1.25
_MIN_Z_SCORE = 4


def compute_fit_sums(block: Block, family: Family, mean: Array, with_deviance: bool) -> Array:
    """Return Pearson's χ², its variance under a Poisson model (else infinity), and optionally the deviance."""
    y, w, theta = block.y, block.weights, family.theta or np.inf
    if family.name == "multinomial":  # Σₖ (yₖ − pₖ)² / pₖ, where one yₖ is 1
        squares = 1 / mean[np.arange(len(y)), y.astype(np.intp)] - 1
    else:
        variance = mean if family.power == 1 else family.variance(mean)
        if theta < np.inf:
            variance = mean * (1 + mean * (1 if block.exposure is None else block.exposure) / theta)
        squares = np.square(y - mean) / variance
    if not np.isfinite(pearson_sum := w @ squares):  # rows at a limit give 0 / 0
        pearson_sum = w @ np.where(y == mean, 0.0, squares)
    null_variance = np.inf
    if family.name == "poisson":  # a squared Pearson residual of a count with mean m has variance 2 + 1/m
        null_variance = (2 + 1 / (w * mean)).sum(where=mean > 0)
    deviance: Array | float = 0.0
    if with_deviance:
        deviance = compute_deviance(block, mean, theta) if theta < np.inf else w @ family.deviance(y, mean)
    return np.array([pearson_sum, null_variance, deviance])


def is_overdispersed(pearson_sum: float, degrees_of_freedom: float, null_variance: float) -> bool:
    """Return whether Pearson's χ² exceeds its expectation both materially and significantly."""
    is_significant = pearson_sum - degrees_of_freedom > _MIN_Z_SCORE * null_variance**0.5
    return is_significant and pearson_sum > _MIN_OVERDISPERSION * degrees_of_freedom > 0
