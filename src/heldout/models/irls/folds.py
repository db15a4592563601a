"""Cross-validate a GLM by warm-starting every fold from the full fit and iterating on them in batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.design import Design
from heldout.design.knots import get_knot_variables
from heldout.models.base import CrossFit, Fit
from heldout.models.irls.batch import FoldBatch
from heldout.models.irls.fit import GLMFit
from heldout.models.irls.newton import NewtonResult, minimize_bfgs_batch, minimize_newton
from heldout.models.irls.objective import Objective
from heldout.models.irls.problem import GLMProblem, compute_fold_sums
from heldout.models.knot_groups import FoldwisePredictor
from heldout.models.refit import DispatchPredictor, combine_fold_fits
from heldout.numerics import Array
from heldout.parallel import map_tasks
from heldout.splits import FoldAssignment

Solved = TypeVar("Solved")

_MAX_BATCH_FOLDS = 48
_MAX_HESSIAN_CELLS = 6e6  # summed over a batch


@dataclass(frozen=True, eq=False)
class GLMFoldSolver:
    """Fits the folds that share one design. `start` is at or near the fit on all rows."""

    dataset: Dataset
    full_problem: GLMProblem
    start: Array
    rank_design: Design  # determines each fold's estimable columns; this design or a close one

    def fit(self, folds: FoldAssignment, test_folds: Sequence[int]) -> dict[int, GLMFit]:
        """Return the fits by fold. Folds that differ too much from the full problem are omitted, to be refitted."""
        return fit_in_batches(self.fit_batch, folds, test_folds, self.start.size)

    def fit_batch(self, folds: FoldAssignment, test_folds: Sequence[int]) -> dict[int, GLMFit]:
        """Fit one batch of folds, jointly where they have the structure of the full problem."""
        dataset, full_problem, design = self.dataset, self.full_problem, self.full_problem.system.design
        sums, totals = compute_fold_sums(dataset, self.rank_design, full_problem.likelihood, folds)
        totals = folds.sum_training_folds(totals)
        problems = {
            fold: replace(full_problem, system=system, totals=totals[fold])
            for fold, system in zip(
                test_folds, replace(sums, design=design).iter_training_systems(folds, test_folds), strict=True
            )
            if system.is_as_accurate_as(full_problem.system)
        }
        if self.rank_design is not design and not all(
            problem.has_same_structure(full_problem) for problem in problems.values()
        ):
            return replace(self, rank_design=design).fit_batch(folds, test_folds)
        # With separated classes, unidentified coefficients would leak their full-data values.
        if full_problem.likelihood.eta_count > 1:
            problems = {
                fold: problem
                for fold, problem in problems.items()
                if problem.has_same_structure(full_problem) or not problem.cell_limit_direction.any()
            }
        joint_folds = [fold for fold, problem in problems.items() if problem.has_same_structure(full_problem)]
        solutions = self._solve_jointly(folds, joint_folds) if len(joint_folds) > 1 else {}

        def solve_fold(fold: int) -> NewtonResult:
            start = solutions[fold].values if fold in solutions else self.start
            return self._solve_fold(problems[fold], folds, fold, start)

        unconverged = [fold for fold in problems if fold not in solutions or not solutions[fold].factor]
        map_folds = map_tasks if self.start.size > 100 else map  # small systems are GIL-bound
        solutions |= dict(zip(unconverged, list(map_folds(solve_fold, unconverged)), strict=True))
        fits = {}
        for fold, problem in problems.items():
            solution = solutions[fold]
            if not solution.factor or len(solution.objective.limit_directions) > len(
                problem.objective.limit_directions
            ):
                continue
            if self.rank_design is design or len(solution.factor.active_columns) == len(
                problem.objective.free_indices
            ):
                objective = problem.objective.with_theta(solution.objective.likelihood.family.theta)
                fits[fold] = problem.build_fit(solution._replace(objective=objective), dataset.schema.classes)
        return fits

    def _solve_jointly(self, folds: FoldAssignment, test_folds: list[int]) -> dict[int, NewtonResult]:
        """Take one Newton step for each of `test_folds`, then iterate on all of them in each pass."""
        objective, start = self.full_problem.objective, self.start
        if objective.likelihood.family.theta is not None:  # BFGS needs a fixed objective
            batch = FoldBatch(self.dataset, folds, test_folds, objective, start, None)
            solutions = batch.minimize([objective] * len(test_folds), np.array([start] * len(test_folds)))
            return dict(zip(test_folds, solutions, strict=True))
        by_fold = objective.compute_derivatives(self.dataset, start, folds.assign, folds.fold_count)
        reference = by_fold.apply(folds.sum_training_folds)
        if not np.isfinite(reference.objective):
            return {}
        factors, steps = [], np.empty((len(test_folds), *start.shape))
        for step, fold in zip(steps, test_folds, strict=True):
            gradient, hessian = reference.assemble(fold)
            factors.append(objective.factorize(start, hessian))
            step[:] = objective.compute_step(start, gradient, factors[-1])
        values = start + steps

        def get_training_mask(block: Block, fit_indices: Array) -> Array:
            fold_ids = folds.assign(block)
            return folds.is_training(fold_ids, np.array(test_folds, fold_ids.dtype)[fit_indices, None])

        step_sizes = objective.compute_step_size(steps, start)
        converged = minimize_bfgs_batch(
            self.dataset, objective, get_training_mask, values, factors, step_sizes
        )
        converged &= [
            not (objective.is_saddle(factor) or objective.has_lost_rank(factor)) for factor in factors
        ]
        is_near_start = objective.compute_step_size(values - start, start) < 1
        return {
            fold: NewtonResult(
                objective,
                values[i] if converged[i] or is_near_start[i] else start,
                factors[i] if converged[i] else None,
                steps[i],
            )
            for i, fold in enumerate(test_folds)
        }

    def _solve_fold(
        self, problem: GLMProblem, folds: FoldAssignment, fold: int, start: Array
    ) -> NewtonResult:
        """Solve `fold` by full Newton steps, zeroing inestimable columns so that full-data values cannot leak."""
        objective = restrict_to_fold(problem.objective, folds, fold)
        start = start * np.isin(np.arange(start.shape[1]), objective.columns)
        solution = minimize_newton(self.dataset, objective, start, reuse_hessian=True)
        if solution.factor and np.delete(solution.values, solution.factor.active_columns).any():
            active_mask = np.isin(np.arange(start.size), solution.factor.active_columns).reshape(start.shape)
            return minimize_newton(self.dataset, objective, solution.values * active_mask)
        return solution


def restrict_to_fold(objective: Objective, folds: FoldAssignment, fold: int) -> Objective:
    """Return `objective` on the training rows of `fold`."""
    return replace(objective, training_mask=lambda block: folds.is_training(folds.assign(block), fold))


def fit_in_batches(
    fit_batch: Callable[[FoldAssignment, Sequence[int]], dict[int, Solved]],
    folds: FoldAssignment,
    test_folds: Sequence[int],
    coefficient_count: int,
) -> dict[int, Solved]:
    """Apply `fit_batch` to batches of `test_folds` whose Hessians fit in memory, and merge the fits."""
    if is_single_batch(folds, coefficient_count):
        return fit_batch(folds, test_folds)
    fits: dict[int, Solved] = {}
    batch_size = _get_batch_size(coefficient_count)
    for first in range(0, len(test_folds), batch_size):
        batch = np.array(test_folds[first : first + batch_size])
        batch_fits = fit_batch(_restrict_folds(folds, batch), range(len(batch)))
        fits |= {int(batch[i]): fit for i, fit in batch_fits.items()}
    return fits


def _get_batch_size(coefficient_count: int) -> int:
    return min(max(int(_MAX_HESSIAN_CELLS // coefficient_count**2), 2), _MAX_BATCH_FOLDS)


def is_single_batch(folds: FoldAssignment, coefficient_count: int) -> bool:
    """Return whether all of `folds` are solved in a single batch."""
    return folds.forward or folds.fold_count <= _get_batch_size(coefficient_count)


def _restrict_folds(folds: FoldAssignment, test_folds: Array) -> FoldAssignment:
    """Renumber `test_folds` (ascending) as 0, 1, ..., and merge all other folds into one more."""

    def assign(block: Block) -> Array:
        fold_ids = folds.assign(block)
        index = test_folds.searchsorted(fold_ids)
        return np.where(test_folds.take(index, mode="clip") == fold_ids, index, len(test_folds)).astype(
            np.int8
        )

    return FoldAssignment(assign, len(test_folds) + 1, range(len(test_folds)))


def combine_glm_fits(folds: FoldAssignment, fits: dict[int, GLMFit], fallback: Fit) -> CrossFit:
    """Build a `CrossFit` that predicts with one matrix product. `fallback` serves folds without a fit."""
    finite_fits = {fold: fit for fold, fit in fits.items() if not fit.limit_directions}
    limit_predictors = {fold: fit.predict for fold, fit in fits.items() if fit.limit_directions}
    predict: Callable[[Block], Array] = fallback.predict
    if finite_fits:
        first = next(iter(finite_fits.values()))
        design, likelihood = first.coefficients.design, first.likelihood
        values = np.array([fit.coefficients.imputed_values for fit in finite_fits.values()])
        stacked_values = values.reshape(len(values), -1, values.shape[-1])
        predict_eta = FoldwisePredictor(design, folds, np.array(list(finite_fits)), stacked_values)

        def predict(block: Block) -> Array:
            return likelihood.compute_mean(predict_eta(block).reshape(-1, likelihood.eta_count, len(block)))

    return combine_fold_fits(
        folds,
        fits,
        DispatchPredictor(folds.assign, limit_predictors, predict) if limit_predictors else predict,
    )


def cache_design(dataset: Dataset, folds: FoldAssignment | None = None) -> Dataset:
    """Return `dataset` with design matrices cached if small enough, since Newton's method makes many passes."""
    # Sorting by fold helps only if the folds share one design.
    assign = folds.assign if folds and not folds.by_row and not get_knot_variables(dataset.formula) else None
    return dataset.cache_blocks(dataset.layout.estimate_row_size(dataset.row_count), assign)
