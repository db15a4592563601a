"""The bases of the automatic model. Their columns are scaled so that every penalty is the identity."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from heldout.formula.bases import BinTransform
from heldout.formula.variables import Basis, TrainingSummary, Transform
from heldout.numerics import Array
from heldout.numerics.splines import SplineTransform, build_penalized_spline


@dataclass(frozen=True, eq=False)
class LearnedBasis(Basis):
    """A basis whose transform the search has already learned from the training rows."""

    transform: Transform | None = None

    transform_type: ClassVar[type] = SplineTransform
    is_penalized = True

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def quantile_probabilities(self) -> Array:
        return np.empty(0)

    def learn(self, summary: TrainingSummary) -> Transform:
        assert self.transform is not None
        return self.transform

    def get_penalty(self, transform: Transform | None) -> Array:
        return np.ones(1)


class CurveBasis(LearnedBasis):
    """The standardized input, whose slope has a penalty of its own, and then any nonlinear columns."""


class ValueBasis(LearnedBasis):
    """An indicator for each common value of a number. A rare value shares the indicator of the nearest."""

    transform_type = BinTransform
    is_binned = True


def build_curve_basis(quantiles: Array, knots: Array, *, is_skewed: bool) -> CurveBasis:
    """Return the line, and a cubic spline with the prior of the penalty ∫f″², on the rank scale if `is_skewed`."""
    line = np.zeros(3 * len(knots))
    line[: len(knots) - 1], line[-3:] = np.diff(knots), (1, 1, knots[0] - quantiles.mean())
    columns = [line / quantiles.std()]
    if len(knots) > 2:
        spline, penalty = _build_spline(knots, is_skewed)
        # On the rank scale the spline's line is a curve, with a larger prior than that of the first bend.
        columns += [*(3 * spline[: int(is_skewed)]), *(spline[1:] * np.sqrt(penalty[1] / penalty[1:, None]))]
    return CurveBasis(len(columns), SplineTransform(knots, np.array(columns)))


def build_margin_basis(quantiles: Array, knots: Array, *, is_skewed: bool) -> LearnedBasis:
    """Return one side of an interaction: centered splines whose prior falls with their frequency."""
    spline = _build_spline(knots, is_skewed)[0] / np.arange(1, len(knots))[:, None]
    spline[:, -1] -= SplineTransform(knots, spline)(quantiles).mean(axis=1)
    return LearnedBasis(len(spline), SplineTransform(knots, spline))


def build_shape_basis(quantiles: Array, curve: Basis, values: Array) -> LearnedBasis:
    """Return one side of an interaction that rescales a main effect: the `curve` with coefficients `values`."""
    assert isinstance(curve, CurveBasis) and isinstance(curve.transform, SplineTransform)
    shape = SplineTransform(curve.transform.breaks, values[None] @ curve.transform.coefficients)
    shape.coefficients[:, -3:-1] = 0
    shape.coefficients[:, -1] -= shape(quantiles).mean()
    shape.coefficients[:] /= shape(quantiles).std()
    return LearnedBasis(1, shape)


def build_value_basis(values: Array) -> ValueBasis:
    """Return the indicators of `values`, which are sorted."""
    breaks = np.concatenate([values[:1], values[:-1] + np.diff(values) / 2, values[-1:]])
    return ValueBasis(len(values), BinTransform(breaks))


def _build_spline(knots: Array, is_skewed: bool) -> tuple[Array, Array]:
    """Return the coefficients and penalty of a spline basis that is constant outside `knots`.

    The rank scale spaces the knots evenly and is linear between them, so the spline is piecewise cubic in x too.
    """
    positions = np.arange(len(knots), dtype=float) if is_skewed else knots
    spline = build_penalized_spline(positions, len(knots) - 1, has_constant=False)
    coefficients = spline.coefficients.copy()
    coefficients[:, -3:-1] = 0
    return coefficients, spline.penalty
