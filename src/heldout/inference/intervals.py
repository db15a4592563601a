"""Intervals for test error. The constants come from simulation: see docs/methods.md."""

import numpy as np
from scipy import special

from heldout.inference.moments import Moments
from heldout.numerics import Array

CV_SE_INFLATION = 1.25  # folds share training rows, so their losses are not independent


def compute_t_quantile(level: float | Array, degrees_of_freedom: float | Array) -> Array:
    """Compute the critical value of a two-sided t interval at `level`."""
    return special.stdtrit(degrees_of_freedom, (1 + level) / 2)


def _clip(values: Array, low: float, high: float) -> Array:
    """Clip `values` to [`low`, `high`], mapping NaN to `low`."""
    return np.minimum(np.fmax(values, low), high)


def compute_least_squares_inflation(test_error: Array, train_error: Array) -> Array:
    """Compute the SE inflation for least squares, whose folds are more dependent the more it overfits."""
    return np.sqrt(2 * np.sqrt(_clip(test_error / train_error, 1, 4)) - 1)


def compute_mean_interval(moments: Moments, se_inflation: Array, level: float) -> Array:
    """Return t intervals corrected for the skewness a of the mean loss: (candidates, 2).

    Hall's cube root has an infinite slope where its argument crosses zero, which a large a > 0 reaches at the
    upper limit. That limit is therefore m + se·expm1(a·(q + a/6)) / a, which is smooth in a.
    """
    n, m2 = moments.unit_count, np.maximum(moments.get_central_moment(2), 0)
    se = se_inflation * np.sqrt(m2 / np.float64(n - 1))
    # Every sample satisfies these bounds; only rounding error in constant losses exceeds them.
    skew = moments.get_central_moment(3) / m2**1.5 / n**0.5
    skew = np.copysign(_clip(abs(skew), 0, 1), skew)
    kurtosis = _clip(moments.get_central_moment(4) / m2**2, 1, n)
    x = (
        compute_t_quantile(level, np.minimum(n - 1, 2 * n / (kurtosis - 1))) * np.array([[1], [-1]])
        - skew / 6
    )
    root = np.cbrt(1 + skew * x)
    offsets = -3 * x / (root * root + root + 1)  # 3(1 − root)/skew, also at skew = 0
    offsets[1] = np.where(skew > 0, -x[1] * special.exprel(-skew * x[1]), offsets[1])
    return (moments.mean + se * offsets).T


def compute_block_interval(errors: Array, block_errors: Array, level: float, *, signed: bool) -> Array:
    """Return t intervals whose units are the columns of `block_errors`: (candidates, 2).

    They are symmetric on the log scale, m·exp(±t·s / (m·√B)), unless the loss is `signed`.
    """
    block_count = block_errors.shape[1]
    se = block_errors.std(axis=1, ddof=1) / np.sqrt(block_count)
    offsets = compute_t_quantile(level, block_count - 1) * se * np.array([[-1], [1]])
    return (errors + offsets if signed else errors * np.exp(offsets / np.where(errors > 0, errors, 1))).T


def compute_rate_interval(moments: Moments, se_inflation: Array, level: float) -> Array:
    """Compute Wilson intervals, with an effective sample size that accounts for weights and groups."""
    rate, n = np.clip(moments.mean, 0, 1), moments.unit_count
    variance, kish_size = moments.get_central_moment(2), moments.weight**2 / moments.power_sums[0, 2]
    effective_size = np.where(variance > 1e-12, n * rate * (1 - rate) / variance, kish_size) / se_inflation**2
    z = special.ndtri((1 + level) / 2)
    half_width = z * np.sqrt(rate * (1 - rate) / effective_size + (z / effective_size) ** 2 / 4)
    return np.clip(
        (rate + z * z / effective_size / 2 + np.array([[-1], [1]]) * half_width)
        / (1 + z * z / effective_size),
        0,
        1,
    ).T
