"""Statistics of columns in many resamples at once.

Every factory takes columns and returns a function of `counts`, the multiplicities with shape (resamples, rows).
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from heldout.numerics import Array

ResampleStatistic: TypeAlias = Callable[[Array], Array]


def make_sum(x: Array) -> ResampleStatistic:
    anchor = x[np.abs(x).argmin()]  # makes a constant's sum independent of summation order
    deviations = x - anchor
    return lambda counts: counts.astype(float).dot(deviations) + anchor * counts.sum(axis=1)


def make_mean(x: Array) -> ResampleStatistic:
    compute_sum = make_sum(x)
    return lambda counts: compute_sum(counts) / counts.sum(axis=1)


def make_covariance(x: Array, y: Array) -> ResampleStatistic:
    def compute_covariance(counts: Array) -> Array:
        # Shift by a row in the resample, so that the deviations of a constant are exactly zero.
        anchors, sample_sizes = counts.argmax(axis=1)[:, None], counts.sum(axis=1)
        weights, x_deviations, y_deviations = counts.astype(float), x - x[anchors], y - y[anchors]
        x_deviations -= (np.vecdot(weights, x_deviations) / sample_sizes)[:, None]
        return np.einsum("ij,ij,ij->i", weights, x_deviations, y_deviations) / (sample_sizes - 1)

    return compute_covariance


def make_variance(x: Array) -> ResampleStatistic:
    return make_covariance(x, x)


def make_std(x: Array) -> ResampleStatistic:
    compute_variance = make_variance(x)
    return lambda counts: np.sqrt(compute_variance(counts))


def make_correlation(x: Array, y: Array) -> ResampleStatistic:
    covariance, x_std, y_std = make_covariance(x, y), make_std(x), make_std(y)
    return lambda counts: covariance(counts) / x_std(counts) / y_std(counts)


def make_quantile(x: Array, probability: float = 0.5) -> ResampleStatistic:
    """Return a function that computes the `probability` quantile of `x` (R's type 7, NumPy's default)."""
    order = x.argsort()
    sorted_x = x[order]

    def compute_quantile(counts: Array) -> Array:
        cumulative = counts.take(order, axis=1).cumsum()  # across resamples, for one binary search
        ends = np.append(0, cumulative[len(x) - 1 :: len(x)])
        rank, fraction = np.divmod((np.diff(ends) - 1) * probability, 1)
        bracket_ranks = ends[:-1] + np.array([rank, rank + (fraction > 0)], np.intp)
        low, high = sorted_x[cumulative.searchsorted(bracket_ranks, "right") % len(x)]
        return low + fraction * (high - low)

    return compute_quantile
