import numpy as np
import pytest
from scipy import stats

from heldout.inference.intervals import compute_mean_interval, compute_rate_interval
from heldout.inference.moments import Moments

SE_INFLATION = np.array([1.25])


def test_mean_interval_has_halls_lower_limit_and_an_exponential_upper_limit():
    losses = np.arange(1.0, 21) ** 2
    a, se, q = stats.skew(losses) / 20**0.5, 1.25 * stats.sem(losses), stats.t.ppf(0.975, 19)
    upper = losses.mean() + se * np.expm1(a * (q + a / 6)) / a
    assert compute_mean_interval(Moments.from_losses(losses[None], None), SE_INFLATION, 0.95)[
        0
    ] == pytest.approx([75.5098, upper], abs=1e-4)


def test_upper_limit_grows_smoothly_with_an_outlier():
    losses = np.tile(np.random.default_rng(0).chisquare(1, 200), (300, 1))
    losses[:, 0] = np.linspace(5, 100, 300)
    upper = compute_mean_interval(Moments.from_losses(losses, None), SE_INFLATION, 0.95)[:, 1]
    increments = np.diff(upper)
    assert (increments > 0).all() and (np.abs(np.diff(increments)) < 0.1 * increments[1:]).all()


def test_intervals_use_weighted_deviations_across_blocks():
    rng = np.random.default_rng(0)
    losses, w = rng.gamma(1, size=(2, 60)), rng.lognormal(size=60)
    mean = np.average(losses, axis=1, weights=w)[:, None]
    deviations = mean + w * (losses - mean) / w.mean()
    weighted = Moments.from_losses((losses * w)[:, :25], w[:25]) + Moments.from_losses(
        (losses * w)[:, 25:], w[25:]
    )
    unweighted = Moments.from_losses(deviations, None)
    assert compute_mean_interval(weighted, SE_INFLATION, 0.9) == pytest.approx(
        compute_mean_interval(unweighted, SE_INFLATION, 0.9)
    )
    assert weighted.covariance == pytest.approx(np.cov(deviations))
    assert weighted.weighted_squares == pytest.approx(losses**2 @ w)


@pytest.mark.parametrize("error_count", [0, 7])
def test_rate_interval_matches_wilson(error_count):
    moments = Moments.from_losses((np.arange(50) < error_count)[None] * 1.0, None)
    with np.errstate(invalid="ignore"):
        actual = compute_rate_interval(moments, np.ones(1), 0.95)[0]
    assert actual == pytest.approx(stats.binomtest(error_count, 50).proportion_ci(method="wilson"), abs=1e-12)
