from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special

from heldout.bias_variance.divergences import resolve_divergence
from heldout.bias_variance.noise import TrueDistribution
from heldout.families import Family
from heldout.losses import resolve_loss

FAMILIES = ["gaussian", "poisson", "gamma", "inverse-gaussian", "tweedie:1.3", "binomial"]


def make_schema(name):
    family = Family.from_name(name)
    return SimpleNamespace(
        family=family, loss=resolve_loss("deviance", family, has_classes=False), classes=(), metric=None
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_samples_have_family_mean_and_variance(name):
    schema, row_count = make_schema(name), 200_000
    y = TrueDistribution(schema, np.full(row_count, 0.6), np.full(row_count, 0.25)).sample(
        np.random.default_rng(0)
    )
    assert y.mean() == pytest.approx(0.6, rel=0.01)
    assert y.var() == pytest.approx(0.25 * schema.family.variance(0.6), rel=0.02)


@pytest.mark.parametrize("name", FAMILIES)
def test_deviance_variance_is_divergence_from_canonical_mean(name):
    schema, rng = make_schema(name), np.random.default_rng(0)
    divergence = resolve_divergence(schema)
    truth = rng.uniform(0.1, 0.9, 5)
    predictions = rng.uniform(0.1, 0.9, (30, 5))
    average = divergence.to_prediction(divergence.to_coordinates(predictions).mean(axis=0))
    expected = schema.family.deviance(truth, average) + schema.family.deviance(average, predictions).mean(
        axis=0
    )
    np.testing.assert_allclose(divergence.compute_excess_loss(truth, predictions).mean(axis=0), expected)


def test_simulated_noise_matches_gamma_closed_form():
    schema = make_schema("gamma")
    by_row, se = TrueDistribution(schema, np.linspace(1, 9, 5000), np.full(5000, 0.5)).compute_noise(
        resolve_divergence(schema), np.ones(5000), 0
    )
    assert by_row.mean() == pytest.approx(2 * (np.log(2) - special.digamma(2)), abs=4 * se)
    assert se < 1e-3
