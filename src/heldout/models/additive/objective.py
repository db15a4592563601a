"""The IRLS objective of an additive model, which re-estimates its smoothing parameters at every iteration."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.penalty import Penalty
from heldout.design.tabulation import TabulatedDesign, get_working_width
from heldout.families import GAUSSIAN
from heldout.models.additive.dispersion import ShapeHistogram
from heldout.models.irls.likelihood import LikelihoodTerms
from heldout.models.irls.objective import Objective
from heldout.numerics import Array
from heldout.numerics.linalg.bordered import BorderedFactor, BorderedMatrix
from heldout.numerics.reml import REMLPoint, REMLProblem, StrengthRange

_SMALL_STEP = 0.05  # after a smaller step, the search continues from the last smoothing parameters
_SLOPE_STEP = 0.005  # the determinant's slope is first computed before a smaller step
_SLOPE_SENSITIVITY = 10  # the relative change in that slope, per unit of step
_MAX_STALLS, _MIN_CONTRACTION = 6, 0.7  # the iteration is abandoned after so many steps that shrink less
_DIFFERENCE_STEP = 1e-4  # in η, for the derivative of the curvature
# By variance power.
_CANONICAL_LINKS: dict[float | None, str] = {
    None: "logit",
    0: "identity",
    1: "log",
    2: "inverse",
    3: "inverse-square",
}
_ROUNDING_LEVEL = 1e-20  # a deviance this small beside the sum of squares is an exact fit


class AdditiveDerivatives(NamedTuple):
    """The derivatives of −deviance / 2, and the sums that estimate the dispersion. They add over blocks."""

    objective: float  # the deviance, less a constant if the dispersion is known
    gradient: Array
    hessian: BorderedMatrix
    pearson_sum: float = 0.0


class SmoothingState(NamedTuple):
    """The latest search for the smoothing parameters."""

    point: REMLPoint
    converged: bool
    hessian: BorderedMatrix
    dispersion: float
    step_size: float  # from the coefficients at which the search was made to its minimum
    stall_count: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class AdditiveObjective(Objective):
    """The penalized deviance, whose strengths maximize Laplace's approximation to the restricted likelihood."""

    design: TabulatedDesign
    penalty: Penalty  # its last block is a fixed ridge
    strength_range: StrengthRange
    constraints: Array  # Aβ ≥ 0
    row_count: int
    unpenalized_count: int
    shapes: ShapeHistogram | None = None  # for a gamma or Tweedie response
    is_quasi: bool = False  # a Poisson or binomial response is not made of counts, so φ is not 1
    fixed_log_strengths: Array | None = None  # set to fit without re-estimating them
    state: SmoothingState | None = None
    # The derivative of log|H + S| in β costs a pass, so it is refreshed only while it affects the fit.
    determinant_slope: Array | None = None
    slope_effect: float = np.inf  # how far it moves the fit; at first, a prior estimate
    slope_error: float = 0.0  # about how far its staleness moves the fit

    @property
    def working_column_count(self) -> int:
        return get_working_width(self.design.layout)

    def compute_terms(self, block: Block, eta: Array, limit_etas: list[Array]) -> LikelihoodTerms:
        """Return the derivatives of each row at `eta`, which are zero outside the training rows."""
        w = block.weights if self.training_mask is None else block.weights * self.training_mask(block)
        terms = self.likelihood.compute_terms(
            block.y, w, eta, limit_etas, fisher=self.fisher, exposure=block.exposure
        )
        if not self.likelihood.convex:  # REML needs a positive definite Hessian
            np.maximum(terms.curvature[0, 0], 0, out=terms.curvature[0, 0])
        return terms

    def differentiate_block(
        self, block: Block, eta: Array, limit_etas: list[Array]
    ) -> tuple[AdditiveDerivatives, LikelihoodTerms]:
        """Return the derivatives of `block` at `eta`, summed and by row."""
        terms, x = self.compute_terms(block, eta, limit_etas), self.design.get_matrix(block)
        family, deviance, pearson_sum = self.likelihood.family, terms.objective, 0.0
        if self.is_quasi or (family.has_dispersion and family.power and np.isfinite(deviance)):
            mean = self.likelihood.compute_mean(eta, limit_etas)
            is_training = self.training_mask is None or self.training_mask(block)
            if self.is_quasi:
                squares = np.square(block.y - mean) / np.maximum(family.variance(mean), 1e-300)
                pearson_sum = float(np.sum(squares * block.weights, where=is_training))
            else:
                deviance = float(np.sum(family.deviance(block.y, mean) * block.weights, where=is_training))
        hessian = self.compute_hessian(block, terms)
        return AdditiveDerivatives(deviance, x.rmatvec(terms.score[0]), hessian, pearson_sum), terms

    def compute_hessian(self, block: Block, terms: LikelihoodTerms) -> BorderedMatrix:
        return self.design.get_matrix(block).compute_gram(terms.curvature[0, 0])

    def compute_derivatives(self, dataset: Dataset, values: Array, *_: Any) -> Any:
        def kernel(block: Block) -> AdditiveDerivatives:
            _matrix = self.design.get_matrix(block)  # held, so that the calls below share it
            return self.differentiate_block(block, *self.compute_etas(block, values))[0]

        return self.reduce(dataset, kernel)

    def reduce(self, dataset: Dataset, kernel: Callable[[Block], Any]) -> Any:
        return dataset.reduce(kernel, column_count=self.working_column_count)

    def build_problem(self, values: Array, derivatives: AdditiveDerivatives) -> REMLProblem:
        """Return the REML problem of the quadratic model at `values`."""
        deviance, gradient, hessian, _ = derivatives
        slope = 0 * gradient if self.determinant_slope is None else self.determinant_slope
        penalties = self.penalty.blocks[:-1], self.penalty.blocks[-1], self.strength_range
        problem = REMLProblem(*penalties, self.columns, values[0], deviance, gradient, hessian, slope, 1.0)
        family, residual_count = self.likelihood.family, max(self.row_count - self.unpenalized_count, 1)
        if self.is_quasi:
            return replace(problem, dispersion=max(derivatives.pearson_sum / residual_count, 1e-100))
        if not family.has_dispersion:
            return problem
        floor = _ROUNDING_LEVEL * (abs(deviance) + values[0] @ hessian.multiply(values[0])) + 1e-100
        if family == GAUSSIAN:
            return replace(problem, dispersion=floor / residual_count, residual_count=residual_count)
        deviance = max(deviance + self.compute_penalty(values), floor)
        if self.shapes is None or family.power is None:
            return replace(problem, dispersion=deviance / residual_count)
        dispersion = self.shapes.estimate_dispersion(family.power, deviance, self.unpenalized_count)
        return replace(problem, dispersion=dispersion)

    def with_strengths(self, log_strengths: Array) -> Self:
        return replace(self, penalty=replace(self.penalty, strengths=np.append(np.exp(log_strengths), 1)))

    def update_hyperparameters(self, dataset: Dataset, values: Array, derivatives: Any) -> Self:
        """Minimize the REML score of the quadratic model at `values`, unless the strengths are fixed."""
        state, problem, hessian = self.state, self.build_problem(values, derivatives), derivatives.hessian
        if self.fixed_log_strengths is not None:
            point = problem.evaluate(self.fixed_log_strengths)
            return replace(
                self, state=SmoothingState(point, True, hessian, problem.get_dispersion(point), 0.0)
            )
        # The score can have several minima. Starting afresh makes the choice independent of a warm start.
        is_gaussian = self.likelihood.family == GAUSSIAN
        is_settled = state is not None and (state.step_size < _SMALL_STEP or is_gaussian)
        point, converged = problem.minimize(state.point.log_strengths if state and is_settled else None)
        step_size = self._measure_step(hessian, self.constrain(point) - values[0], point.values)
        slope, slope_effect, slope_error = self.determinant_slope, self.slope_effect, self.slope_effect
        if state and slope is not None:
            slope_error = self.slope_error + slope_effect * min(1, _SLOPE_SENSITIVITY * state.step_size)
        if (
            (slope is not None or step_size < _SLOPE_STEP)
            and slope_error > self.tolerance
            and not is_gaussian
        ):
            previous_effect, previous_values = 0.0 if slope is None else slope_effect, point.values
            slope, slope_error = self.compute_determinant_slope(dataset, values, point.factor), 0.0
            point, converged = replace(problem, determinant_slope=slope).minimize(point.log_strengths)
            effect = self._measure_step(hessian, point.values - previous_values, point.values)
            slope_effect = max(effect, previous_effect)
            step_size = self._measure_step(hessian, self.constrain(point) - values[0], point.values)
        stall_count = state.stall_count + (step_size > _MIN_CONTRACTION * state.step_size) if state else 0
        return replace(
            self.with_strengths(point.log_strengths),
            state=SmoothingState(
                point, converged, hessian, problem.get_dispersion(point), step_size, stall_count
            ),
            determinant_slope=slope,
            slope_effect=slope_effect,
            slope_error=slope_error,
        )

    def with_expected_hessian(self, dataset: Dataset, values: Array) -> Self:
        """Return the objective whose `state` has the expected Hessian, on which edf and standard errors rest."""
        family, state = self.likelihood.family, self.state
        is_canonical = family.link == _CANONICAL_LINKS.get(family.power) and family.theta is None
        if is_canonical or state is None:
            return self
        objective = replace(self, state=None, fisher=True)

        def kernel(block: Block) -> BorderedMatrix:
            x, (eta, limit_etas) = objective.design.get_matrix(block), objective.compute_etas(block, values)
            # The curvature is linear in y, so its expectation is its value at y = μ.
            at_mean = block.with_response(objective.likelihood.compute_mean(eta))
            return x.compute_gram(objective.compute_terms(at_mean, eta, limit_etas).curvature[0, 0])

        hessian = self.reduce(dataset, kernel)
        factor = hessian.factorize(self.penalty.l2_weights, self.columns)
        return replace(self, state=state._replace(hessian=hessian, point=state.point._replace(factor=factor)))

    def compute_determinant_slope(self, dataset: Dataset, values: Array, factor: BorderedFactor) -> Array:
        """Return Σ xᵢ·(xᵢᵀ(H + S)⁻¹xᵢ)·dcᵢ/dη, where cᵢ is the curvature of row i."""
        inverse = factor.inverse
        objective = replace(self, state=None)

        def kernel(block: Block) -> Array:
            x, (eta, limit_etas) = objective.design.get_matrix(block), objective.compute_etas(block, values)
            difference_step = _DIFFERENCE_STEP * (1 if objective.is_scale_free else np.abs(eta[0]) + 1e-300)
            above, below = (
                objective.compute_terms(block, eta + shift, limit_etas)
                for shift in (difference_step, -difference_step)
            )
            slopes = (above.curvature[0, 0] - below.curvature[0, 0]) / (2 * difference_step)
            return x.rmatvec(np.nan_to_num(slopes) * x.evaluate_quadratic_form(inverse))

        return self.reduce(dataset, kernel)

    @property
    def is_scale_free(self) -> bool:
        """Whether a change in η is a relative change in the mean."""
        return self.likelihood.family.link in ("log", "logit", "probit", "cloglog")

    def _measure_step(self, hessian: BorderedMatrix, step: Array, values: Array) -> float:
        """Return the root mean square relative change in the mean that `step` causes."""
        scale = hessian.panel[0, 0] if self.is_scale_free else values @ hessian.multiply(values)
        return float(np.sqrt(abs(step @ hessian.multiply(step)) / max(scale, 1e-300)))

    def constrain(self, point: REMLPoint) -> Array:
        """Return the minimum of the penalized quadratic model of `point` under the constraints."""
        return point.factor.project(point.values, self.constraints)[0]

    def build_newton_system(self, values: Array, derivatives: Any, *_: Any) -> tuple[Array, Any]:
        assert self.state
        return derivatives.gradient - self.compute_penalty_gradient(values), self.state.point.factor

    def compute_step(self, values: Array, gradient: Array, factor: object) -> Array:
        assert self.state
        if self.state.stall_count > _MAX_STALLS:
            return np.full_like(values, np.nan)  # which ends the iteration
        return self.constrain(self.state.point) - values

    def compute_step_size(self, step: Array, values: Array) -> Array:
        assert self.state
        return np.array(self._measure_step(self.state.hessian, step[0], values[0]) + 1e-300)

    def is_saddle(self, factor: object) -> bool:
        return False

    def is_underpenalized(self, factor: object) -> bool:
        return False

    def has_lost_rank(self, factor: object) -> bool:
        return False
