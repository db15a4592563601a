"""The coefficients of a GLM that its training rows can estimate, and the objective on them."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.coefficients import Coefficients
from heldout.design.design import Design, LevelWeights
from heldout.models.base import Failure, FitWarning
from heldout.models.irls.fit import (
    GLMFit,
    list_changed_columns,
    make_convergence_failure,
    make_limit_warnings,
)
from heldout.models.irls.likelihood import Likelihood
from heldout.models.irls.newton import NewtonResult
from heldout.models.irls.objective import Derivatives, Objective
from heldout.models.least_squares.normal_equations import CrossProducts, NormalEquations, make_design_warnings
from heldout.numerics import Array
from heldout.numerics.linalg.matrix import GramBlocks
from heldout.splits import FoldAssignment

SEPARATION_WARNING = (
    "Separation: in some training rows the response is predicted perfectly through {}, so coefficients are "
    "infinite and predictions are their limits. Remove or coarsen those columns, or use ridge."
)


def compute_fold_sums(
    dataset: Dataset, design: Design, likelihood: Likelihood, folds: FoldAssignment | None = None
) -> tuple[CrossProducts, Array]:
    """Return each fold's cross-products and its Σ w·outcome per cell, of shape (folds, outcomes, columns).

    The latest result is cached, since the full fit, other knots and other penalties may request it again.
    """

    def kernel(block: Block) -> Array:
        fold_ids = folds.assign(block) if folds else np.zeros(len(block), np.int8)
        outcomes, fold_count = likelihood.encode_outcomes(block.y), folds.fold_count if folds else 1
        amounts = outcomes if block.w is None else outcomes * block.w
        return np.stack([design.sum_by_cell(block, amount, fold_ids, fold_count) for amount in amounts], 1)

    cache_key = design, likelihood.eta_count, likelihood.infinite_bounds, folds
    if dataset.cache.get(compute_fold_sums, [None])[0] != cache_key:
        factors = dataset.select_predictors(variable.key for variable in design.layout.factors)
        tasks: list[Callable[[], Any]] = [
            lambda: CrossProducts.from_dataset(dataset, design, folds),
            lambda: factors.reduce(kernel, column_count=likelihood.eta_count),
        ]
        sums, totals = dataset.source.map_sharing_passes(operator.call, tasks, 1)
        dataset.cache[compute_fold_sums] = cache_key, sums, totals
    return dataset.cache[compute_fold_sums][1:]


@dataclass(frozen=True, eq=False)
class GLMProblem:
    """The estimable columns and infinite coefficients of a training set. Its cross-products determine the rank."""

    likelihood: Likelihood
    system: NormalEquations
    totals: Array  # (outcomes, columns)

    @staticmethod
    def from_dataset(
        dataset: Dataset, design: Design, likelihood: Likelihood, folds: FoldAssignment | None = None
    ) -> "GLMProblem":
        """Build the problem on all rows. If `folds` is given, the same passes compute the per-fold sums."""
        sums, totals = compute_fold_sums(dataset, design, likelihood, folds)
        if not sums.full_system.is_stable:
            sums, totals = compute_fold_sums(dataset, design.whiten(dataset), likelihood, folds)
        return GLMProblem(likelihood, sums.full_system, totals.sum(axis=0))

    @property
    def active_columns(self) -> Array:
        return self.system.factor.active_columns

    @property
    def dropped_columns(self) -> Array:
        return self.system.dropped_columns

    @property
    def column_scales(self) -> Array:
        gram = self.system.gram
        return np.where(
            self.system.design.layout.indicator_mask, 1.0, 3 * np.sqrt(gram.diagonal() / gram[0, 0])
        )

    @property
    def limit_directions(self) -> tuple[Array, ...]:
        return (self.cell_limit_direction,) if self.cell_limit_direction.any() else ()

    def flag_influential_rows(self, block: Block) -> Array:
        """Return a mask of rows that hold all of a cell or of its outcome, so that removal changes the limits."""
        if not any(self.likelihood.infinite_bounds):
            return np.zeros(len(block), bool)
        amounts = np.vstack([self.likelihood.encode_outcomes(block.y), np.ones(len(block))]) * block.weights
        totals = np.vstack([self.totals, self.system.gram[0]])
        inverses = np.divide(1, totals, out=np.zeros(totals.shape), where=self.cell_mask & (totals > 0))
        return (amounts * self.system.design.get_matrix(block).matvec(inverses)).max(axis=0) > 0.999

    @property
    def is_knot_invariant(self) -> bool:
        """Whether a small change in the knots leaves the cells and the rank unchanged."""
        is_binned = any(variable.basis.is_binned for variable in self.system.design.layout.factors)
        return not (is_binned or len(self.dropped_columns) or self.cell_limit_direction.any())

    def with_design(self, design: Design) -> "GLMProblem":
        """Return the problem with `design` substituted, as an approximation for slightly different knots."""
        return replace(self, system=replace(self.system, design=design))

    @cached_property
    def cell_mask(self) -> Array:
        """A mask of the non-empty indicator columns, including the intercept."""
        mask = self.system.design.layout.indicator_mask & (self.system.gram[0] > 0)
        mask[0] = self.system.design.layout.formula.intercept
        return mask

    @cached_property
    def cell_limit_direction(self) -> Array:
        """The direction in which the coefficients of cells with a zero response or a missing class diverge."""
        return self.likelihood.get_limit_direction((self.totals == 0) & self.cell_mask)

    @cached_property
    def level_weights(self) -> LevelWeights:
        """The level weights, zeroed for infinite effects, which can be neither the reference nor averaged."""
        spans, weights = self.system.design.layout.spans, self.system.level_weights
        if self.likelihood.eta_count > 1 or not self.cell_limit_direction.any():
            return weights
        return {
            variable: w * (spans[variable,].get_view(self.cell_limit_direction[0]) == 0)
            if (variable,) in spans
            else w
            for variable, w in weights.items()
        }

    @cached_property
    def objective(self) -> Objective:
        columns = (
            self.list_canonical_columns() if self.limit_directions else self.system.factor.active_columns
        )
        return Objective(
            self.system.design, self.likelihood, columns, self.column_scales, self.limit_directions
        )

    def list_canonical_columns(self) -> Array:
        """Return the nonzero columns, aliased ones included, in an order that does not depend on the formula's."""
        layout = self.system.design.layout
        columns = layout.select_columns(self.level_weights)
        return layout.sort_canonically(columns[self.system.gram.diagonal()[columns] > 0])

    def compute_start(self, dataset: Dataset) -> Array:
        """Return the coefficients that best approximate predicting the mean for every row."""
        system, design = self.system, self.system.design
        intercepts = self.objective.compute_intercepts(dataset, self.totals[:, 0], system.gram[0, 0])
        constant = np.eye(1, design.layout.column_count)[0]
        if not design.layout.formula.intercept:
            constant = system.factor.solve(system.gram[0])
        return np.outer(intercepts, constant)

    def get_start_derivatives(self, start: Array) -> Derivatives | None:
        """Return the derivatives at `start` from the cross-products, or None unless `start` predicts the mean."""
        system, likelihood, formula = self.system, self.likelihood, self.system.design.layout.formula
        if (
            likelihood.eta_count > 1
            or not likelihood.convex
            or self.limit_directions
            or formula.offsets
            or not formula.intercept
        ):
            return None
        weight, eta = system.gram[0, :1], start[:, :1]
        mean = self.totals[0, :1] / weight
        # A convex deviance is linear in y.
        _, curvature, objective = likelihood.compute_terms(mean, weight, eta, [])
        per_residual = likelihood.compute_terms(0 * mean, np.ones(1), eta, []).score / -mean
        gradient = per_residual * (system.target - (mean - system.center) * system.gram[0])
        hessian = curvature[0, 0] / weight * system.gram
        return Derivatives({(0, 0): GramBlocks(hessian[None], np.zeros(0), {}, gradient)}, objective)

    def has_same_structure(self, other: "GLMProblem") -> bool:
        """Return whether `other` has the same active columns and limit direction."""
        return np.array_equal(self.active_columns, other.active_columns) and np.array_equal(
            self.cell_limit_direction, other.cell_limit_direction
        )

    def build_fit(self, solution: NewtonResult, classes: Sequence[str]) -> "GLMFit":
        """Convert `solution` to a `GLMFit`, with its warnings and any failure."""
        system, design = self.system, self.system.design
        zero_weights = {variable: 0 * weights for variable, weights in system.level_weights.items()}
        limits = [
            Coefficients(design, direction, zero_weights)
            if direction is self.cell_limit_direction
            else Coefficients(design, direction, self.level_weights, system.resolve_aliases(direction))
            for direction in solution.objective.limit_directions
        ]
        warnings = make_design_warnings(
            design,
            self.dropped_columns,
            Coefficients(design, self.totals, system.level_weights).list_absent_levels(),
        )
        for direction in solution.objective.limit_directions:
            if direction is self.cell_limit_direction:
                warnings += make_limit_warnings(design, self.likelihood, direction)
            else:
                names = list_changed_columns(solution.objective, direction)
                warnings += [FitWarning(SEPARATION_WARNING, name) for name in names]
        reason = design.describe_rank_deficiency()
        failure = Failure("undefined", reason) if reason else None
        if solution.factor is None and not failure:
            failure = make_convergence_failure(solution, "use ridge")
        is_at_limit = self.cell_limit_direction[0] != 0 if self.likelihood.eta_count == 1 else None
        dealiased_values = system.resolve_aliases(solution.values, is_at_limit)
        coefficients = Coefficients(design, solution.values, self.level_weights, dealiased_values)
        estimated_indices = (
            solution.factor.active_columns if solution.factor else solution.objective.free_indices
        )
        return GLMFit(
            solution.objective.likelihood,
            coefficients,
            limits,
            system.level_weights,
            system.columns,
            estimated_indices,
            len(self.active_columns) * self.likelihood.eta_count,
            classes,
            warnings,
            failure,
            penalized=False,
        )
