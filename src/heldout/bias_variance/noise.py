"""Simulate responses around a known truth, and estimate the noise variance without a model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from heldout.bias_variance.divergences import SquaredDivergence, ZeroOneDivergence
from heldout.data.block import Block
from heldout.data.dataset import Schema
from heldout.errors import InputError
from heldout.numerics import Array

_NOISE_DRAW_COUNT = 4_000_000  # over all rows, where the noise has no closed form


@dataclass(frozen=True, eq=False)
class TrueDistribution:
    """The distribution of each row's response, with variance `scale` times the family's variance function."""

    schema: Schema
    mean: Array  # a rate if there is an exposure; a row of probabilities for more than two classes
    scale: Array  # the dispersion over the weight

    def sample(self, rng: np.random.Generator) -> Array:
        """Draw one response per row."""
        mean, scale, power = self.mean, self.scale, self.schema.family.power
        if mean.ndim == 2:
            return (rng.random((len(mean), 1)) > mean.cumsum(axis=1)[:, :-1]).sum(axis=1).astype(float)
        if power is None:
            return rng.binomial(np.rint(1 / scale).astype(np.int64), mean) / np.rint(1 / scale)
        if power == 0:
            return rng.normal(mean, np.sqrt(scale))
        if power == 1:
            return rng.poisson(mean / scale) * scale
        if power == 2:
            return np.maximum(rng.gamma(1 / scale, mean * scale), np.finfo(float).eps * mean)
        if power == 3:
            return rng.wald(mean, 1 / scale)
        # A Tweedie response is the sum of a Poisson number of Gamma amounts.
        event_counts = rng.poisson(mean ** (2 - power) / (scale * (2 - power)))
        return rng.gamma(event_counts * (2 - power) / (power - 1), scale * (power - 1) * mean ** (power - 1))

    def compute_noise(
        self, divergence: SquaredDivergence, weights: Array, seed: int
    ) -> tuple[Array, float | None]:
        """Return each row's expected loss under the optimal prediction, and any Monte Carlo error of their mean."""
        mean, loss = self.mean, self.schema.loss
        probabilities = mean if mean.ndim == 2 else np.column_stack([1 - mean, mean])
        if isinstance(divergence, ZeroOneDivergence):
            return 1 - probabilities.max(axis=1), None
        if self.schema.classes:
            losses = [
                loss(np.full(len(mean), float(k)), mean[None])[0] for k in range(probabilities.shape[1])
            ]
            return (probabilities * np.where(probabilities > 0, np.transpose(losses), 0)).sum(axis=1), None
        if loss.name == "mse" or self.schema.family.power == 0:
            return self.scale * self.schema.family.variance(mean), None
        rng, total, means = np.random.default_rng(seed), np.zeros(len(mean)), []
        for _ in range(int(np.clip(_NOISE_DRAW_COUNT // len(mean), 20, 5000))):
            total += (sampled_losses := loss(self.sample(rng), mean[None])[0])
            means.append(sampled_losses @ weights / weights.sum())
        return total / len(means), float(np.std(means, ddof=1) / np.sqrt(len(means)))


def estimate_noise_from_replicates(block: Block, keys: Sequence[str]) -> tuple[float, str]:
    """Return the unit-weight variance, pooled over rows with equal `keys`, and a description of its source."""
    cells = np.unique(block.stack_columns(keys), axis=0, return_inverse=True)[1]
    w, degrees_of_freedom = block.weights, len(block) - int(cells.max()) - 1
    if not degrees_of_freedom:
        raise InputError(
            "No two rows share their predictors, so there are no replicates to estimate the noise from. "
            "Give its SD as a number, or use differences."
        )
    residuals = block.y - (np.bincount(cells, w * block.y) / np.bincount(cells, w))[cells]
    source = f"estimated from replicates, on {degrees_of_freedom:,} degree{'s' * (degrees_of_freedom > 1)} of freedom"
    return float(w @ residuals**2 / degrees_of_freedom), source


def estimate_noise_from_differences(block: Block, x: Array, seed: int) -> float:
    """Return Rice's estimate of the unit-weight variance, from neighbors along `x`."""
    # Ties are shuffled, since a table sorted by its response would understate the noise.
    order = np.lexsort([np.random.default_rng(seed).permutation(len(x)), x])
    inverse_weights = 1 / block.weights[order]
    return float(np.mean(np.diff(block.y[order]) ** 2 / (inverse_weights[1:] + inverse_weights[:-1])))
