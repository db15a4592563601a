import numpy as np
import pytest
from scipy import stats

from heldout.inference.moments import Moments
from heldout.inference.verdicts import MAX_SIMULATED_CANDIDATES, ErrorDistribution


def build_independent(errors, se=0.01, degrees_of_freedom=10**6, **options):
    errors = np.asarray(errors, float)
    return ErrorDistribution(errors, se**2 * np.eye(len(errors)), degrees_of_freedom, len(errors), **options)


def test_difference_se_is_the_paired_se_with_a_floor():
    losses = np.random.default_rng(0).gamma(1, size=(2, 60))
    moments = Moments.from_losses(losses, None)
    se = ErrorDistribution.from_moments(moments, moments.mean, 2).compute_difference_se(1, 0)
    assert se == pytest.approx(np.hypot(stats.sem(losses[1] - losses[0]), 4 * losses.mean() / 60))


@pytest.mark.parametrize(("count", "expected_maximum"), [(2, 0.5642), (10, 1.5388), (50, 2.2491)])
def test_selection_bias_of_equal_candidates_is_the_expected_normal_maximum(count, expected_maximum):
    assert build_independent(np.ones(count)).selection_bias == pytest.approx(
        0.01 * expected_maximum, rel=0.07
    )


def test_selection_bias_is_zero_for_a_clear_winner_or_duplicates_or_a_zero_error():
    assert build_independent([1, 2, 3]).selection_bias == 0
    assert ErrorDistribution(np.ones(40), np.full((40, 40), 0.01), 99, 40).selection_bias == 0
    assert ErrorDistribution(np.array([0, 0.1]), np.diag([0, 0.01]), 99, 2).selection_bias == 0


def test_selection_bias_ignores_a_candidate_with_an_extreme_error():
    assert ErrorDistribution(np.array([1, 1e12]), np.diag([0.01, 1e24]), 29, 2).selection_bias == 0


def test_selection_bias_of_a_signed_loss_does_not_depend_on_its_location():
    biases = [build_independent(np.full(10, error), signed=True).selection_bias for error in (-5, 0, 1e-3)]
    assert biases == pytest.approx([0.015388] * 3, rel=0.07)


def test_critical_value_is_t_for_two_candidates_and_dunnetts_for_ten():
    pair = build_independent([1, 1], degrees_of_freedom=4).compute_critical_values(np.arange(2), 0.95)
    assert pair == pytest.approx([stats.t.ppf(0.975, 4)] * 2)
    # Dunnett's one-sided 97.5% point for nine comparisons with a control.
    values = build_independent(np.ones(10)).compute_critical_values(np.arange(10), 0.95)
    assert values.mean() == pytest.approx(2.69, abs=0.06)


@pytest.mark.parametrize("count", [3, 30, MAX_SIMULATED_CANDIDATES + 20])
def test_flag_worse_agrees_with_the_critical_values(count):
    errors = 1 + np.linspace(0, 0.08, count)
    errors[1] = np.nan
    distribution, indices = build_independent(errors), np.arange(count)
    margins = distribution.compute_critical_values(indices, 0.95) * distribution.compute_difference_se(
        indices, 0
    )
    worse_mask = distribution.flag_worse(0, 0.95)
    assert worse_mask.tolist() == (errors - 1 > margins).tolist() and worse_mask[-1]


def test_equal_candidates_are_rarely_called_worse():
    rates = []
    for errors in 1 + 0.01 * np.random.default_rng(0).normal(size=(100, 50)):
        rates.append(build_independent(errors).flag_worse(errors.argmin(), 0.95).mean())
    assert 0.01 < np.mean(rates) < 0.045


@pytest.mark.parametrize("seed", range(20))
def test_draws_exist_for_singular_covariances_at_any_scale(seed):
    rng = np.random.default_rng(seed)
    losses = 10.0 ** rng.integers(-100, 100) * (1 + 10.0 ** rng.integers(-16, 1) * rng.random((3, 30)))
    losses, w = np.tile(losses, (90, 1)), rng.lognormal(0, seed, 30)
    with np.errstate(all="ignore"):
        moments = Moments.from_losses(losses * w, w)
        bias = ErrorDistribution.from_moments(moments, moments.mean, len(losses)).selection_bias
    assert 0 <= bias < moments.mean.min()
