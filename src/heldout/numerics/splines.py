"""R's `bs` and `ns` bases and a penalized cubic spline, all extended linearly beyond the boundary knots."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from heldout.numerics import Array


@dataclass(frozen=True, eq=False)
class SplineTransform:
    """A basis of continuous piecewise polynomials, stored as sums of increments over the intervals.

    With t the relative position of x in an interval, clipped to [0, 1], the increment is linear in t, t², t³,
    so evaluation is one matrix product without a search.
    """

    breaks: Array
    coefficients: Array  # columns × (powers of t per interval, two linear tails, constant)

    @property
    def column_count(self) -> int:
        return len(self.coefficients)

    def __call__(self, x: Array) -> Array:
        """Evaluate the basis at `x`, with shape (columns, rows)."""
        interval_count = len(self.breaks) - 1
        features = np.empty((self.coefficients.shape[1], len(x)))
        if interval_count:
            t = np.subtract(x, self.breaks[:-1, None], out=features[:interval_count])
            t /= (self.breaks[1:] - self.breaks[:-1])[:, None]
            t.clip(0, 1, out=t)
            for start in range(interval_count, len(features) - 3, interval_count):
                np.multiply(
                    features[start - interval_count : start], t, out=features[start : start + interval_count]
                )
        np.minimum(x - self.breaks[0], 0, out=features[-3])
        np.maximum(x - self.breaks[-1], 0, out=features[-2])
        features[-1] = 1
        return np.dot(self.coefficients, features)

    def evaluate_combination(self, weights: Array, x: Array) -> Array:
        """Return `weights` @ self(`x`), without evaluating the columns."""
        *_, left_slope, right_slope, constant = combined = weights @ self.coefficients
        clipped = x.clip(self.breaks[0], self.breaks[-1])
        result = (x - clipped) * np.where(x < clipped, left_slope, right_slope) + constant
        if len(self.breaks) > 1:
            powers = combined[:-3].reshape(-1, len(self.breaks) - 1)
            # Comparing with every break is faster than a search, which mispredicts branches.
            index = (x > self.breaks[1:-1, None]).sum(axis=0, dtype=np.uint16).astype(np.intp)
            t, increments = (clipped - self.breaks[index]) / np.diff(self.breaks)[index], np.zeros(len(x))
            for coefficients in powers[::-1]:
                increments += coefficients[index]
                increments *= t
            result += increments + np.append(0, powers.sum(axis=0).cumsum())[index]
        return result


@dataclass(frozen=True, eq=False)
class PenalizedSplineTransform(SplineTransform):
    """A basis of natural cubic splines f in which ∫f″² = Σ penalty·β²."""

    penalty: Array

    def compute_control_slopes(self) -> Array:
        """Return the B-spline coefficients of each column's derivative, up to scale: (intervals, columns).

        A combination of the columns is increasing if its coefficients are all positive.
        """
        count = len(self.breaks) - 1
        slopes = (self.coefficients[:, :count] + self.coefficients[:, count : 2 * count]).T
        return slopes / np.linalg.norm(slopes, axis=1, keepdims=True)


def select_knots(quantiles: Sequence[float], count: int) -> list[float]:
    """Return up to `count` distinct knots among evenly spaced `quantiles`, refining the spacing to pass ties."""
    values = np.array(quantiles)
    count = min(count, len(np.unique(values)))
    for size in range(count, len(values) + 1):
        knots = np.unique(values[np.linspace(0, len(values) - 1, size).round().astype(np.intp)])
        if len(knots) >= count:
            break
    return knots[np.linspace(0, len(knots) - 1, count).round().astype(np.intp)].tolist()


def build_penalized_spline(
    knots: Array, column_count: int, *, has_constant: bool
) -> PenalizedSplineTransform:
    """Build the constant if `has_constant`, the line, and the eigenvectors of the penalty from smooth to rough.

    The columns' values at the `knots` are orthogonal and of equal norm, as a tensor product's penalty needs.
    Too few knots for `column_count` give zero columns.
    """
    count, widths = len(knots), np.diff(knots)
    coefficients, penalty = np.zeros((column_count + 1, 3 * count)), np.zeros(column_count + 1)
    coefficients[0, -1] = 1
    if count > 1:
        # On a unit range, the second derivatives m at the inner knots solve Bm = Dv, and ∫f″² = mᵀBm.
        h = widths / widths.sum()
        differences = np.diff(np.diff(np.eye(count), axis=0) / h[:, None], axis=0)
        band = np.diag((h[1:] + h[:-1]) / 3)
        inner = np.arange(count - 3)
        band[inner, inner + 1] = band[inner + 1, inner] = h[1:-1] / 6
        lower = np.linalg.cholesky(band)
        left, singular_values, right = np.linalg.svd(np.linalg.solve(lower, differences), full_matrices=False)
        line = knots - knots.mean()
        values = np.vstack([line / np.linalg.norm(line), right[::-1]]) * np.sqrt(count)
        m = np.zeros(values.shape)
        m[1:, 1:-1] = np.linalg.solve(lower.T, left * singular_values).T[::-1] * np.sqrt(count)
        quadratic, cubic = h**2 * m[:, :-1] / 2, h**2 * np.diff(m) / 6
        linear = np.diff(values) - quadratic - cubic
        end_slopes = linear[:, 0] / widths[0], (linear + 2 * quadratic + 3 * cubic)[:, -1] / widths[-1]
        coefficients[1:count] = np.column_stack([linear, quadratic, cubic, *end_slopes, values[:, 0]])
        penalty[2:count] = count * singular_values[::-1] ** 2
    columns = slice(0, -1) if has_constant else slice(1, None)
    return PenalizedSplineTransform(knots, coefficients[columns], penalty[columns])


def build_spline_basis(
    low: float, interior: list[float], high: float, *, degree: int, natural: bool
) -> SplineTransform:
    """Build the basis without an intercept. `interior` knots outside (`low`, `high`) give zero columns."""
    column_count = len(interior) + (1 if natural else degree)
    if low == high:
        return SplineTransform(np.array([low]), np.zeros((column_count, 3)))
    valid_knots = [
        knot for i, knot in enumerate(interior) if low < knot < high and interior[:i].count(knot) < degree
    ]
    knots = np.array([low] * (degree + 1) + valid_knots + [high] * (degree + 1), dtype=float)
    breaks = np.array(sorted({low, *valid_knots, high}))
    widths = breaks[1:] - breaks[:-1]
    pieces = _compute_bspline_pieces(knots, breaks, degree)[1:]
    if natural:
        end_curvatures = np.stack([pieces[:, 0, 2], pieces[:, -1, 2] + 3 * pieces[:, -1, 3]], axis=1)
        pieces = np.tensordot(np.linalg.qr(end_curvatures, mode="complete")[0][:, 2:].T, pieces, axes=1)
    coefficients = np.zeros((column_count, degree * len(widths) + 3))
    coefficients[: len(pieces), :-3] = pieces[:, :, 1:].transpose(0, 2, 1).reshape(len(pieces), -1)
    coefficients[: len(pieces), -3] = pieces[:, 0, 1] / widths[0]
    coefficients[: len(pieces), -2] = pieces[:, -1] @ np.arange(degree + 1) / widths[-1]
    coefficients[: len(pieces), -1] = pieces[:, 0, 0]
    return SplineTransform(breaks, coefficients)


def _compute_bspline_pieces(knots: Array, breaks: Array, degree: int) -> Array:
    """Apply the Cox-de Boor recursion to polynomials in t, giving shape (B-splines, intervals, powers)."""
    left, widths = breaks[:-1], breaks[1:] - breaks[:-1]
    pieces = np.zeros((len(knots) - 1, len(left), degree + 1))
    pieces[:, :, 0] = (knots[:-1, None] <= left) & (left < knots[1:, None])
    for order in range(1, degree + 1):
        span = knots[order:] - knots[:-order]
        span[span == 0] = np.inf
        rising = pieces * ((left - knots[:-order, None]) / span[:, None])[:, :, None]
        rising[:, :, 1:] += pieces[:, :, :-1] * (widths / span[:, None])[:, :, None]
        pieces = rising[:-1] + pieces[1:] - rising[1:]
    return pieces


def shift_boundary_knots(low: float, interior: list[float], high: float) -> list[float]:
    """Move quantile knots that equal a boundary one eighth of the way to the next knot, as R does."""
    above = min((knot for knot in interior if knot > low), default=high)
    interior = [low + (above - low) / 8 if knot == low else knot for knot in interior]
    below = max((knot for knot in interior if knot < high), default=low)
    return [high - (high - below) / 8 if knot == high else knot for knot in interior]
