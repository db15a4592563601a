"""Choose the strengths of diagonal penalties by restricted maximum likelihood (REML)."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from heldout.numerics import Array
from heldout.numerics.linalg.bordered import BorderedFactor, BorderedMatrix

MAX_ITERATIONS = 100
_MAX_STEP = 5.0  # in a log strength
_MAX_HALVINGS = 12
_EDF_TOLERANCE = 1e-7  # the gradient is in effective degrees of freedom
# A strength stays within these factors, on the log scale, of the curvature of its columns.
_LOWER_MARGIN, _UPPER_MARGIN = 14.0, 20.0
_MIN_CURVATURE = 1e-4  # of the score; with less, a strength is at its bound
_FLAT_MARGIN = 13.0


class StrengthRange(NamedTuple):
    """The bounds of the log strengths, and the `neutral` ones, which shrink about half of a penalty's columns."""

    lower: Array
    neutral: Array
    upper: Array

    @staticmethod
    def from_curvature(diagonals: Array, curvature: Array) -> "StrengthRange":
        bounds = []
        for diagonal in diagonals:
            mask = (diagonal > 0) & (curvature > 0)
            ratios = np.log(curvature[mask] / diagonal[mask]) if mask.any() else np.zeros(1)
            bounds.append((ratios.min() - _LOWER_MARGIN, ratios.mean(), ratios.max() + _UPPER_MARGIN))
        return StrengthRange(*np.array(bounds).T)

    def clip(self, log_strengths: Array) -> Array:
        return log_strengths.clip(self.lower, self.upper)


class REMLPoint(NamedTuple):
    """The penalized minimum at some `log_strengths`. `score` is −2 × the restricted log-likelihood."""

    log_strengths: Array
    values: Array
    factor: BorderedFactor
    penalized_deviance: float
    log_determinant_ratio: float  # log|H + S| − log|S|₊
    score: float


@dataclass(frozen=True, eq=False)
class REMLProblem:
    """The score Dₚ/φ + log|H + S| − log|S|₊ + uᵀβ, where S = diag(Σ λⱼ·`diagonals`[j] + `ridge`).

    Dₚ is the minimum over β of D − 2gᵀδ + δᵀHδ + βᵀSβ, with δ = β − `origin`: the deviance is expanded around
    `origin`. The `determinant_slope` u is the derivative of log|H + S| in β, which is zero for least squares.
    """

    diagonals: Array  # (penalties, columns)
    ridge: Array  # a fixed penalty on other columns
    strength_range: StrengthRange
    columns: Array  # the dense columns to fit
    origin: Array
    deviance: float
    gradient: Array
    hessian: BorderedMatrix
    determinant_slope: Array
    dispersion: float  # φ, or its lower bound if `residual_count` is set
    residual_count: float | None = None  # φ is then Dₚ / residual_count, at each point

    def evaluate(self, log_strengths: Array) -> REMLPoint:
        penalty = np.exp(log_strengths) @ self.diagonals + self.ridge
        factor = self.hessian.factorize(penalty, self.columns)
        # Solving for the values, and not for their change, keeps a heavily penalized one accurate.
        values = factor.solve(self.gradient + self.hessian.multiply(self.origin))
        step = values - self.origin
        deviance = (
            self.deviance + step @ (self.hessian.multiply(step) - 2 * self.gradient) + penalty @ values**2
        )
        deviance_term = deviance / self.dispersion
        if self.residual_count is not None:
            deviance = max(deviance, 0.0) + self.dispersion * self.residual_count
            deviance_term = self.residual_count * np.log(deviance)
        determinants = factor.log_determinant - np.log(penalty[penalty > 0]).sum()
        return REMLPoint(
            log_strengths,
            values,
            factor,
            deviance,
            determinants,
            deviance_term + determinants + self.determinant_slope @ step,
        )

    def get_dispersion(self, point: REMLPoint) -> float:
        return (
            self.dispersion if self.residual_count is None else point.penalized_deviance / self.residual_count
        )

    def differentiate(self, point: REMLPoint) -> tuple[Array, Array]:
        """Return the gradient and the Hessian of the score in the log strengths."""
        factor, count = point.factor, self.residual_count
        dispersion = self.get_dispersion(point)
        penalties = np.exp(point.log_strengths)[:, None] * self.diagonals
        shares = penalties / np.maximum(penalties.sum(axis=0), 1e-300)
        penalty_gradients = penalties * point.values
        shifts = factor.multiply_inverse(penalty_gradients)  # −dβ/d(log strength)
        slope_gradients = penalties * factor.solve(self.determinant_slope)
        roughness = penalty_gradients @ point.values / dispersion
        gradient = roughness + penalties @ factor.inverse.get_full_diagonal() - shares.sum(axis=1)
        gradient -= slope_gradients @ point.values
        mixed = (slope_gradients - penalty_gradients / dispersion) @ shifts.T
        hessian = np.diag(gradient) + mixed + mixed.T + shares @ shares.T - factor.trace_products(penalties)
        return gradient, hessian if count is None else hessian - np.outer(roughness, roughness) / count

    def compute_strength_directions(self, point: REMLPoint) -> Array:
        """Return the rows R for which RᵀR·Δg is the change in β that Δg causes by moving the strengths."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.differentiate(point)[1])
        is_free = eigenvalues > _MIN_CURVATURE
        penalty_gradients = np.exp(point.log_strengths)[:, None] * self.diagonals * point.values
        shifts = point.factor.multiply_inverse(penalty_gradients)
        scales = np.sqrt(2 / self.get_dispersion(point) / eigenvalues[is_free])
        return (eigenvectors[:, is_free] * scales).T @ shifts

    def compute_step(self, point: REMLPoint) -> tuple[Array, Array]:
        """Return the gradient and a projected Newton step in the log strengths, which is zero at a minimum."""
        (gradient, hessian), (lower, _, upper) = self.differentiate(point), self.strength_range
        is_blocked = np.where(gradient > 0, point.log_strengths <= lower, point.log_strengths >= upper)
        free = np.flatnonzero(~is_blocked & (np.abs(gradient) > _EDF_TOLERANCE))
        step = np.zeros(len(gradient))
        if len(free) and np.isfinite(hessian).all():
            step[free] = _compute_newton_step(gradient[free], hessian[np.ix_(free, free)])
        return np.where(is_blocked, 0, gradient), step

    def minimize(self, start: Array | None = None) -> tuple[REMLPoint, bool]:
        """Search from `start` or the neutral strengths. Return the last point, and whether it is a minimum."""
        lower, neutral, upper = self.strength_range
        # The score is flat near the upper bound, so a search could never leave it.
        point = self.evaluate(neutral if start is None else start.clip(lower, upper - _FLAT_MARGIN))
        for _ in range(MAX_ITERATIONS):
            gradient, step = self.compute_step(point)
            if not step.any():
                break
            for _ in range(_MAX_HALVINGS):
                trial = self.evaluate(self.strength_range.clip(point.log_strengths + step))
                if trial.score < point.score + 1e-9 + 1e-13 * abs(point.score):
                    break
                step /= 2
            else:  # rounding error hides any descent
                break
            point = trial
        return point, bool(np.abs(gradient).max() < 1e-3)


def _compute_newton_step(gradient: Array, hessian: Array) -> Array:
    """Return a descent step from Newton's method with the absolute eigenvalues of `hessian`."""
    eigenvalues, eigenvectors = np.linalg.eigh(hessian)
    components = gradient @ eigenvectors
    step = -eigenvectors @ (
        components / np.maximum(np.abs(eigenvalues), np.abs(components) / _MAX_STEP + 1e-300)
    )
    # Towards an infinite strength the score decays exponentially, and each Newton step would be only 1.
    is_decaying = (gradient < 0) & (gradient > -0.02) & (np.abs(hessian.diagonal() / gradient + 1) < 0.05)
    return np.where(is_decaying, _MAX_STEP, step)
