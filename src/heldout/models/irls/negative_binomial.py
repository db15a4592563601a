"""Maximum-likelihood estimation of the negative binomial's θ, given the means.

A row's count k has mean m and variance m + m²/θ. θ = ∞ is the Poisson model.
"""

from collections.abc import Callable

import numpy as np
from scipy import special

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.numerics import Array

_MAX_THETA = 1e6  # above this, derivatives lose their digits, and θ is taken as infinite
_MAX_THETA_ITER = 100
_THETA_TOLERANCE = 1e-4  # on the relative change in a typical row's variance


def get_counts(block: Block) -> tuple[Array, Array, Array | float]:
    """Return the counts, the prior weights and the exposure of `block`, whose response is a rate."""
    if block.exposure is None:
        return block.y, block.weights, 1.0
    return block.y * block.exposure, block.weights / block.exposure, block.exposure


def compute_theta_sums(block: Block, rates: Array, thetas: Array, training_mask: Array | None) -> Array:
    """Return each fit's weighted sums of 1, m and the first two derivatives of the log-likelihood in θ.

    `training_mask` has shape (fits, rows), and the result (4, fits). The fits may share `rates` and `thetas`.
    """
    counts, weights, exposure = get_counts(block)
    theta, means = np.minimum(thetas, _MAX_THETA)[:, None], rates * exposure
    weights = weights[None] if training_mask is None else weights * training_mask
    if training_mask is not None and not np.isfinite(means.max()):  # a held-out row may overflow
        means = np.where(training_mask, means, 0.0)
    residuals = (counts - means) / (theta + means)
    # Far above the count, the residual rounds to −1, which only a held-out row of zero weight can reach.
    first = np.vecdot(np.log1p(np.maximum(residuals, 1e-16 - 1)) - residuals, weights)
    second = np.vecdot(np.square(residuals, out=residuals) / (theta + counts), weights)
    # The gamma functions depend on the count alone, and cancel where it is zero.
    nonzero = np.flatnonzero(counts)
    distinct_counts, count_indices = np.unique(counts[nonzero].round(), return_inverse=True)
    frequencies = np.array([np.bincount(count_indices, row[nonzero]) for row in weights])
    shifted, unshifted = _compute_digamma_excess(theta + distinct_counts), _compute_digamma_excess(theta)
    first_gamma, second_gamma = np.vecdot((shifted - unshifted), frequencies)
    return np.array(
        [weights.sum(axis=1), np.vecdot(means, weights), first + first_gamma, second + second_gamma]
    )


def _compute_digamma_excess(x: Array) -> Array:
    """Return ψ(x) − log x and its derivative, by their asymptotic series where subtraction would cancel."""
    u = 1 / x
    series = [-u / 2 - u**2 / 12 + u**4 / 120 - u**6 / 252, u**2 / 2 + u**3 / 6 - u**5 / 30 + u**7 / 42]
    return np.where(x > 100, series, [special.digamma(x) - np.log(x), special.zeta(2, x) - u])


def step_theta(thetas: Array, theta_sums: Array) -> tuple[Array, Array]:
    """Take a Newton step from `thetas`, and return the new values and the step sizes.

    The step is in φ = log(1 + m̄/θ), the log variance ratio at the mean count m̄, in which the log-likelihood is
    nearly quadratic both at the Poisson boundary and far from it.
    """
    total_weight, total_mean, first, second = theta_sums
    mean, theta = total_mean / total_weight, np.minimum(thetas, _MAX_THETA)
    slope = -theta * (theta + mean) / mean  # dθ/dφ
    gradient = first * slope
    curvature = -(second * slope**2 - gradient * (2 * theta + mean) / mean)
    step = np.where(curvature > 0, gradient / curvature, np.sign(gradient)).clip(-1, 1)
    phi = np.log1p(mean / theta)
    # A long step to the boundary may pass the maximum, so only a short one reaches it.
    new_thetas = mean / np.expm1(np.maximum(phi + step, np.where(phi > 0.01, phi / 4, 0)))
    new_thetas = np.where(new_thetas < _MAX_THETA, new_thetas, np.inf)
    return new_thetas, np.abs(np.log1p(mean / new_thetas) - np.log1p(mean / thetas))


def estimate_theta(
    dataset: Dataset,
    theta: float,
    predict_rate: Callable[[Block], Array],
    training_mask: Callable[[Block], Array] | None,
) -> tuple[float, float]:
    """Return a θ near the maximum likelihood of `predict_rate`, and the sum of the step sizes from `theta`."""
    thetas, step_sizes = np.array([theta]), []
    for _ in range(_MAX_THETA_ITER):

        def kernel(block: Block, thetas: Array = thetas) -> Array:
            mask = None if training_mask is None else training_mask(block)[None]
            return compute_theta_sums(block, predict_rate(block)[None], thetas, mask)

        thetas, step_size = step_theta(thetas, dataset.reduce(kernel, column_count=16))
        step_sizes.append(float(step_size[0]))
        if step_sizes[-1] ** 2 < _THETA_TOLERANCE:  # the remaining error is about the square of the step
            break
    return float(thetas[0]), sum(step_sizes)


def compute_deviance(block: Block, rates: Array, theta: float) -> float:
    """Return the deviance of `rates` at a finite `theta`. The saturated model is Poisson's, since θ is free."""
    counts, weights, exposure = get_counts(block)
    means = rates * exposure
    gamma_terms = special.gammaln(counts + theta) - special.gammaln(theta) - counts * np.log(theta)
    terms = special.rel_entr(counts, means) - counts + (counts + theta) * np.log1p(means / theta)
    return 2 * float(weights @ (terms - gamma_terms))
