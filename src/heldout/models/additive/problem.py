"""Set up and solve an additive model on one training set."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.coefficients import Coefficients
from heldout.design.design import Design, LevelWeights
from heldout.design.knots import Knots
from heldout.design.penalty import Penalty
from heldout.design.smoothing import build_constraints, build_penalty_blocks
from heldout.design.tabulation import TabulatedDesign, get_working_width
from heldout.families import GAUSSIAN
from heldout.models.additive.dispersion import ShapeHistogram
from heldout.models.additive.objective import AdditiveDerivatives, AdditiveObjective
from heldout.models.additive.outer_search import search_by_descent
from heldout.models.irls.likelihood import Likelihood
from heldout.models.irls.newton import NewtonResult, minimize_newton
from heldout.numerics import Array
from heldout.numerics.linalg.factorization import factorize_gram
from heldout.numerics.reml import StrengthRange

# With fewer rows, a warm start saves little, and the score is likelier to have several minima.
MIN_WARM_START_ROWS = 10_000
_RIDGE = 1e-8  # relative to a column's curvature; it keeps the fit finite under separation
_PROJECTION_STRENGTH = 1e-4  # relative to the neutral strengths, when a warm start is projected on the design


class _TrainingSums(NamedTuple):
    """What one pass tells about the training rows. They add over blocks."""

    column_sums: Array  # unweighted, so the first is the number of rows
    outcome_totals: Array  # (outcomes, columns)
    total_weight: float
    level_weights: LevelWeights
    shapes: ShapeHistogram | None
    fraction_counts: Array  # of rows whose response is no count: per exposure, and per weight


@dataclass(frozen=True, eq=False)
class AdditiveProblem:
    """The centered design and the objective of one training set, before its rank is known."""

    objective: AdditiveObjective
    sums: _TrainingSums

    @staticmethod
    def from_dataset(
        dataset: Dataset,
        likelihood: Likelihood,
        knots: Knots | None = None,
        training_mask: Callable[[Block], Array] | None = None,
    ) -> "AdditiveProblem":
        """Build the problem on the rows of `training_mask`, whose `knots` the caller must then supply."""
        layout = dataset.layout
        design = TabulatedDesign.from_design(Design.learn(dataset, knots, penalized=True), dataset.row_count)
        sums = dataset.reduce(
            lambda block: _sum_block(block, design, likelihood, training_mask),
            column_count=get_working_width(layout),
        )
        row_count = round(sums.column_sums[0])
        # A fold only predicts, and beside a constant term centering does not change predictions.
        if training_mask is None or layout.constant_term is None:
            means = {
                span.term: span.get_view(sums.column_sums / row_count)
                for span in layout.penalized_spans
                if span.numeric
            }
            centers = {
                term: mean.reshape(-1, layout.spans[term].cell_count).sum(axis=1)
                for term, mean in means.items()
            }
            design = replace(design, centers=centers)
        is_cell = layout.indicator_mask & ~layout.penalized_mask & (sums.column_sums > 0)
        is_cell[0] = layout.formula.intercept
        direction = likelihood.get_limit_direction((sums.outcome_totals == 0) & is_cell)
        blocks = build_penalty_blocks(design)
        objective = AdditiveObjective(
            design=design,
            likelihood=likelihood,
            columns=np.zeros(0, np.intp),
            column_scales=np.ones(layout.column_count),
            limit_directions=(direction,) if direction.any() else (),
            training_mask=training_mask,
            # An error in the coefficients changes the test error by about its size over √rows, so many rows allow more.
            tolerance=float(np.clip(5e-11 * row_count, 1e-8, 5e-5)),
            penalty=Penalty(blocks, np.zeros(len(blocks))),
            strength_range=StrengthRange(*np.zeros((3, len(blocks)))),
            constraints=build_constraints(design),
            row_count=row_count,
            unpenalized_count=0,
            shapes=sums.shapes,
            is_quasi=bool(sums.fraction_counts.all()),
        )
        return AdditiveProblem(objective, sums)

    @property
    def finite_level_weights(self) -> LevelWeights:
        """The level weights, zeroed for infinite effects, which can be neither the reference nor averaged."""
        spans, limits = self.objective.design.layout.spans, self.objective.limit_directions
        return {
            variable: weights * (spans[variable,].get_view(limits[0][0]) == 0)
            if limits and (variable,) in spans
            else weights
            for variable, weights in self.sums.level_weights.items()
        }

    @property
    def parametric_columns(self) -> Array:
        """The columns of the unpenalized terms, without base levels, from the coarsest term to the finest."""
        layout = self.objective.design.layout
        columns = layout.select_columns(
            {variable: w > 0 for variable, w in self.finite_level_weights.items()}
        )
        return layout.sort_canonically(columns[~layout.penalized_mask[columns]])

    def solve(
        self, dataset: Dataset, start: Coefficients | None = None, slope_effect: float = np.inf
    ) -> NewtonResult:
        """Minimize from the linear predictor of `start`, which may have another formula, or else from the mean.

        `slope_effect` is how far the determinant's slope moved a fit of the same formula to similar rows.
        """
        objective, layout = self.objective, self.objective.design.layout
        values = np.zeros((1, layout.column_count))
        if start and objective.likelihood.family != GAUSSIAN and objective.row_count >= MIN_WARM_START_ROWS:
            derivatives, moments = objective.reduce(
                dataset, lambda block: _differentiate_at(start, objective, block)
            )
            if np.isfinite(derivatives.objective):
                objective = replace(self._select_columns(derivatives), slope_effect=slope_effect)
                values, derivatives = _project_start(objective, derivatives, *moments)
                solution = minimize_newton(dataset, objective, values, start_derivatives=derivatives)
                if _has_converged(solution):
                    return solution
            return self.solve(dataset)
        if (term := layout.constant_term) is not None:
            intercept = objective.compute_intercepts(
                dataset, self.sums.outcome_totals[:, 0], self.sums.total_weight
            )
            (layout.spans[term].get_view(values) if term else values[:, 0])[...] = intercept
        derivatives = replace(objective, fisher=True).compute_derivatives(dataset, values)
        objective = self._select_columns(derivatives)
        solution = minimize_newton(dataset, objective, values, start_derivatives=derivatives)
        if _has_converged(solution) or not np.isfinite(derivatives.objective):
            return solution
        return search_by_descent(dataset, objective, values)._replace(last_step=solution.values - values)

    def _select_columns(self, derivatives: AdditiveDerivatives) -> AdditiveObjective:
        """Return the objective on the penalized columns, and on the others that are linearly independent."""
        objective, hessian = self.objective, derivatives.hessian
        has_penalty = objective.penalty.blocks.sum(axis=0) > 0
        null_columns = np.flatnonzero(objective.design.layout.penalized_mask & ~has_penalty)
        gram = hessian.panel[: hessian.dense_count]
        unpenalized = factorize_gram(gram, np.append(self.parametric_columns, null_columns)).active_columns
        columns = np.append(unpenalized, np.flatnonzero(has_penalty[: hessian.dense_count]))
        curvature, ridge = hessian.get_full_diagonal(), np.zeros(len(has_penalty))
        if any(objective.likelihood.infinite_bounds):
            ridge[unpenalized] = _RIDGE * curvature[unpenalized] * (unpenalized > 0)
        blocks = objective.penalty.blocks
        return replace(
            objective,
            penalty=Penalty(np.vstack([blocks, ridge]), np.zeros(len(blocks) + 1)),
            strength_range=StrengthRange.from_curvature(blocks, curvature),
            columns=columns,
            unpenalized_count=len(unpenalized),
            column_scales=np.sqrt(curvature),
        )


def _has_converged(solution: NewtonResult) -> bool:
    state = solution.objective.state if isinstance(solution.objective, AdditiveObjective) else None
    return solution.factor is not None and state is not None and state.converged


def _sum_block(
    block: Block,
    design: TabulatedDesign,
    likelihood: Likelihood,
    training_mask: Callable[[Block], Array] | None,
) -> _TrainingSums:
    x, family = design.get_matrix(block), likelihood.family
    mask = np.ones(len(block)) if training_mask is None else training_mask(block).astype(float)
    w = block.weights * mask
    level_weights = {
        variable: np.bincount(design.encode_factor(variable, block), w, level_count)
        for variable, level_count in design.layout.factors.items()
    }
    fraction_counts = np.zeros(2, np.intp)
    if not family.has_dispersion and family.theta is None:
        rows = np.flatnonzero(block.y * mask != 0)
        counts = block.y[rows] * [
            np.ones(len(rows)) if block.exposure is None else block.exposure[rows],
            w[rows],
        ]
        fraction_counts = np.count_nonzero(np.abs(counts - counts.round()) > 1e-3, axis=1)
    return _TrainingSums(
        x.rmatvec(mask),
        np.array([x.rmatvec(outcome * w) for outcome in likelihood.encode_outcomes(block.y)]),
        float(w.sum()),
        level_weights,
        ShapeHistogram.from_rows(block.y, w, family.power)
        if family.power and 1 < family.power <= 2
        else None,
        fraction_counts,
    )


def _differentiate_at(
    start: Coefficients, objective: AdditiveObjective, block: Block
) -> tuple[AdditiveDerivatives, tuple[Array, float]]:
    """Return the derivatives at the η of `start`, and the moments XᵀWη and ηᵀWη + 2·ηᵀscore, without the offset."""
    owner, start_eta = block.cache.get(AdditiveProblem, (None, None))
    if owner is not start:
        start_eta = start.predict(block, offset=False)[0]
        block.cache[AdditiveProblem] = start, start_eta
    x, offset = objective.design.get_matrix(block), objective.design.compute_offset(block)
    eta = start_eta[None] + (0 if offset is None else offset)
    limit_etas = [x.matvec(direction) for direction in objective.limit_directions]
    derivatives, terms = objective.differentiate_block(block, eta, limit_etas)
    weighted_eta = terms.curvature[0, 0] * start_eta
    return derivatives, (x.rmatvec(weighted_eta), float(start_eta @ (weighted_eta + 2 * terms.score[0])))


def _project_start(
    objective: AdditiveObjective, derivatives: AdditiveDerivatives, target: Array, square_sum: float
) -> tuple[Array, Any]:
    """Return the coefficients nearest to a start's η, and the derivatives there by the quadratic model at η."""
    hessian = derivatives.hessian
    log_strengths = objective.strength_range.neutral + np.log(_PROJECTION_STRENGTH)
    factor = hessian.factorize(objective.with_strengths(log_strengths).penalty.l2_weights, objective.columns)
    values = factor.project(factor.solve(target), objective.constraints)[0]
    gradient, curvature = derivatives.gradient + target, hessian.multiply(values)
    deviance = derivatives.objective + square_sum + values @ (curvature - 2 * gradient)
    return values[None], derivatives._replace(objective=deviance, gradient=gradient - curvature)
