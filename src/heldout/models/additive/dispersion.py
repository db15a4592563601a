"""The REML estimate of the dispersion φ, which solves φ·(m(φ) − unpenalized columns) = penalized deviance.

Here m(φ) = −2φ·∂ℓₛ/∂φ, for the saturated log-likelihood ℓₛ. It is the number of rows for a Gaussian response.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from heldout.numerics import Array

_BINS_PER_UNIT, _MAX_LOG_SHAPE = 16, 128
_SERIES_INDICES = np.arange(1.0, 101)
_MAX_SERIES_MODE = 40  # above this, the saddlepoint approximation m = 1 replaces Tweedie's series


class ShapeHistogram(NamedTuple):
    """The counts and sums of log(w·y^(2 − power)) in fixed bins, over the rows with a positive response."""

    counts: Array
    sums: Array

    @staticmethod
    def from_rows(y: Array, w: Array, power: float) -> "ShapeHistogram":
        is_positive = (y > 0) & (w > 0)
        logs = np.log(w[is_positive]) + (2 - power) * np.log(y[is_positive])
        bins = ((logs.clip(-_MAX_LOG_SHAPE, _MAX_LOG_SHAPE) + _MAX_LOG_SHAPE) * _BINS_PER_UNIT).astype(
            np.intp
        )
        size = 2 * _MAX_LOG_SHAPE * _BINS_PER_UNIT + 1
        return ShapeHistogram(np.bincount(bins, None, size), np.bincount(bins, logs, size))

    def estimate_dispersion(self, power: float, penalized_deviance: float, unpenalized_count: int) -> float:
        """Return φ for the gamma family, or for a Tweedie family whose `power` is between 1 and 2."""
        from scipy.optimize import brentq

        counts = self.counts[self.counts > 0]
        log_shapes = self.sums[self.counts > 0] / counts

        def compute_residual(log_dispersion: float) -> float:
            effective_count = counts @ _compute_effective_counts(log_shapes - log_dispersion, power)
            return log_dispersion + np.log(max(effective_count - unpenalized_count, 1) / penalized_deviance)

        upper = np.log(penalized_deviance) + 1
        return float(np.exp(brentq(compute_residual, upper - 40, upper, xtol=1e-10)))


def _compute_effective_counts(log_shapes: Array, power: float) -> Array:
    """Return each row's contribution to m(φ), from log(w·y^(2 − power) / φ)."""
    if power == 2:
        shapes = np.exp(np.minimum(log_shapes, 14))
        return 2 * shapes * (np.log(shapes) - special.digamma(shapes))
    # The density is a sum over the number of claims j, whose terms peak near `modes`.
    alpha, j, modes = (2 - power) / (power - 1), _SERIES_INDICES, np.exp(log_shapes) / (2 - power)
    log_terms = np.outer((1 + alpha) * np.log(modes) + alpha * np.log(alpha), j)
    mean_j = special.softmax(log_terms - special.gammaln(1 + j) - special.gammaln(alpha * j), axis=1) @ j
    return np.where(modes < _MAX_SERIES_MODE, 2 * (1 + alpha) * (mean_j - modes), 1.0)
