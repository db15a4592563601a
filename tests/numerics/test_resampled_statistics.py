import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout.numerics import resampled_statistics


@given(st.integers(0, 999), st.integers(2, 40), st.sampled_from([0, 1e6]), st.floats(0.01, 0.99))
def test_statistics_match_numpy_on_resampled_rows(seed, row_count, location, probability):
    rng = np.random.default_rng(seed)
    x = rng.normal(location, 1, row_count).round(1)
    y = rng.normal(size=row_count)
    counts = rng.poisson(1, (5, row_count))
    counts[:, -1] += 2
    for statistic, reference in [
        (resampled_statistics.make_sum(x), lambda a, _: a.sum()),
        (resampled_statistics.make_mean(x), lambda a, _: a.mean()),
        (resampled_statistics.make_variance(x), lambda a, _: a.var(ddof=1)),
        (resampled_statistics.make_covariance(x, y), lambda a, b: np.cov(a, b)[0, 1]),
        (resampled_statistics.make_quantile(x), lambda a, _: np.median(a)),
        (resampled_statistics.make_quantile(x, probability), lambda a, _: np.quantile(a, probability)),
    ]:
        expected = [reference(x.repeat(row_counts), y.repeat(row_counts)) for row_counts in counts]
        np.testing.assert_allclose(statistic(counts), expected, rtol=1e-12, atol=1e-12)


def test_unsampled_outlier_does_not_reduce_precision():
    x, counts = np.array([1e140, 0.1, 0.2, 0.6]), np.array([[0, 1, 1, 1]])
    assert resampled_statistics.make_mean(x)(counts) == pytest.approx(0.3, rel=1e-14)
    assert resampled_statistics.make_variance(x)(counts) == pytest.approx(0.07, rel=1e-14)


def test_constant_resample_has_zero_std_and_nan_correlation():
    x, counts = np.array([5, 0.1, 0.1, 0.1]), np.array([[0, 1, 2, 4]])
    assert resampled_statistics.make_std(x)(counts) == 0
    with np.errstate(invalid="ignore"):
        assert np.isnan(resampled_statistics.make_correlation(x, np.arange(4.0))(counts))
