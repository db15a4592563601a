"""Solve a GLM along a path of ridge or elastic-net penalties, from the largest penalty down."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from heldout.data.block import Block
from heldout.data.column_layout import MAX_GRAM_COLUMNS
from heldout.data.dataset import Dataset
from heldout.design.design import Design
from heldout.design.penalty import PenaltyPath
from heldout.families import Family
from heldout.models.approximate_loo import is_approximate_loo
from heldout.models.base import CrossFit, Fit, Model, ModelTags, Setting
from heldout.models.composite import JoinedFit
from heldout.models.irls.batch import FoldBatch
from heldout.models.irls.batch_passes import select_exact_rows
from heldout.models.irls.fit import GLMFit, add_statistics
from heldout.models.irls.folds import cache_design, combine_glm_fits, fit_in_batches, restrict_to_fold
from heldout.models.irls.likelihood import Likelihood
from heldout.models.irls.loo import OneStepLOO, cross_validate_rows
from heldout.models.irls.newton import NewtonResult, minimize_newton, refactorize
from heldout.models.irls.penalized.problem import PenalizedGLMProblem
from heldout.models.irls.penalized.row_space import RowSpace
from heldout.models.irls.problem import compute_fold_sums
from heldout.models.knot_groups import MAX_PER_FOLD_SYSTEMS, KnotGroup, cross_validate_by_knots
from heldout.models.least_squares.normal_equations import CrossProducts
from heldout.models.least_squares.standardization import ColumnScaling
from heldout.models.refit import declining
from heldout.models.term_selection import TermSelection
from heldout.numerics import Array
from heldout.splits import FoldAssignment

_MIN_BATCH_ROWS = 20_000  # on fewer, full Newton steps solve a single path faster
_NO_FOLDS = FoldAssignment(lambda block: np.zeros(len(block), np.int8), 1, range(0))


@dataclass(frozen=True, eq=False)
class GLMPathFit(JoinedFit):
    """One `GLMFit` for each penalty, which all predict by one matrix product."""

    stacked_fit: GLMFit

    @staticmethod
    def from_fits(dataset: Dataset, fits: Sequence[GLMFit]) -> "GLMPathFit":
        values = np.array([fit.coefficients.values for fit in fits])
        stacked_fit = replace(fits[0], coefficients=replace(fits[0].coefficients, values=values))
        parts = add_statistics(dataset, fits, stacked_fit.predict)
        return GLMPathFit(parts, [(index, 0) for index in range(len(fits))], stacked_fit)

    def predict(self, block: Block) -> Array:
        return self.stacked_fit.predict(block)

    @property
    def selection(self) -> TermSelection | None:
        return self.stacked_fit.selection


class _PathPoint(NamedTuple):
    """The result on all rows for one penalty."""

    fit: GLMFit
    solution: NewtonResult  # without its factor, since a whole path of them may not fit in memory


@dataclass(frozen=True)
class GLMPathSolver(Model):
    """Minimizes the deviance of `family` plus each penalty of `path`."""

    family: Family = field(kw_only=True)
    path: PenaltyPath = field(kw_only=True)

    tags = ModelTags(thread_safe=True)

    def settings(self, dataset: Dataset) -> list[Setting]:
        return [Setting()] * len(self.path.penalties)

    def _get_likelihood(self, dataset: Dataset) -> Likelihood:
        return Likelihood.from_family(self.family, len(dataset.schema.classes), self.path.l1_ratio > 0)

    def build_problem(self, dataset: Dataset, design: Design | None = None) -> PenalizedGLMProblem:
        design = design or Design.learn(dataset, raw=True)
        return PenalizedGLMProblem.from_dataset(dataset, design, self._get_likelihood(dataset), self.path)

    def compute_max_gradient(self, dataset: Dataset) -> float:
        """Return the largest gradient of the mean half deviance, on scaled columns, when every slope is zero."""
        problem = self.build_problem(dataset)
        objective, values = problem.unpenalized_objective, problem.compute_start(dataset)
        if dataset.formula.intercept and (dataset.formula.offsets or self.family.theta is not None):
            null_dataset = dataset.with_formula(replace(dataset.formula, terms=(), degrees=()))
            null_solver = replace(self, path=PenaltyPath((0.0,), standardize=False))
            null_solution = _solve_all_rows(null_dataset, null_solver.build_problem(null_dataset))[0].solution
            objective = objective.with_theta(null_solution.objective.likelihood.family.theta)
            values[:, :1] = null_solution.values
        gradient = dataset.reduce(
            lambda block: objective.design.get_matrix(block).rmatvec(objective.compute_score(block, values)),
            column_count=objective.working_column_count,
        )
        scaling = problem.scaling
        return float(
            np.abs(gradient[:, scaling.columns] / scaling.scales).max(initial=0) / scaling.total_weight
        )

    def fit(self, dataset: Dataset) -> Fit:
        if not dataset.is_wide or self.path.l1_ratio:
            dataset = cache_design(dataset)
            return GLMPathFit.from_fits(dataset, self.fit_path(dataset))
        space = RowSpace.from_dataset(dataset, self.path.standardize)
        solver = replace(self, path=replace(self.path, standardize=False))
        fits = solver.fit_path(cache_design(space.dataset))
        return GLMPathFit.from_fits(dataset, [space.restore_fit(fit) for fit in fits])

    def fit_path(self, dataset: Dataset) -> list[GLMFit]:
        return [point.fit for point in _solve_all_rows(dataset, self.build_problem(dataset))]

    def _should_warm_start(self, dataset: Dataset, folds: FoldAssignment) -> bool:
        """Return whether, on wide data, warm-starting folds from the full fit is faster than a row space for each."""
        max_columns = min(2.5 * dataset.row_count, MAX_GRAM_COLUMNS / self._get_likelihood(dataset).eta_count)
        return (
            folds.fold_count > MAX_PER_FOLD_SYSTEMS
            and dataset.layout.column_count < max_columns
            and all(self.path.penalties)
            and not self.path.l1_ratio
        )

    def shortcut(self, dataset: Dataset, folds: FoldAssignment) -> CrossFit | None:
        if dataset.is_wide and not self._should_warm_start(dataset, folds):
            return None
        cached_dataset = cache_design(dataset, folds)
        problem = self.build_problem(cached_dataset)
        full_path = _FoldPathSolver(self, dataset, cached_dataset, folds, problem)

        def cross_validate_group(knot_group: KnotGroup) -> CrossFit:
            if (design := problem.design.with_knots(knot_group.knots)) is problem.design:
                return full_path.cross_validate(knot_group)
            group_problem = self.build_problem(cached_dataset, design)
            return _FoldPathSolver(self, dataset, cached_dataset, folds, group_problem).cross_validate(
                knot_group
            )

        cross_fit = cross_validate_by_knots(dataset, folds, cross_validate_group)
        if dataset.cache.get(GLMPathSolver, [None])[0] != self:  # repeats share the fit on all rows
            fits = [point.fit for point in full_path.get_full_points()]
            dataset.cache[GLMPathSolver] = self, GLMPathFit.from_fits(cached_dataset, fits)
        fit = dataset.cache[GLMPathSolver][1]
        return replace(cross_fit, failures={**cross_fit.failures, **fit.failures}, fit=fit)


@dataclass(eq=False)
class _FoldPathSolver:
    """Cross-validates the folds that share the design of `problem`."""

    model: Model
    dataset: Dataset
    cached_dataset: Dataset
    folds: FoldAssignment
    problem: PenalizedGLMProblem
    full_points: list[_PathPoint] | None = None  # a by-product of any batch of folds

    def get_full_points(self) -> list[_PathPoint]:
        self.full_points = self.full_points or _solve_all_rows(self.cached_dataset, self.problem)
        return self.full_points

    def cross_validate(self, knot_group: KnotGroup) -> CrossFit:
        dataset, problem = self.cached_dataset, self.problem
        if not self.folds.by_row:
            return self._solve_exactly(knot_group.test_folds)
        one_steps = []
        for fit, solution in self.get_full_points() if is_approximate_loo(dataset, self.folds) else []:
            solution = solution if fit.failure else refactorize(dataset, solution)
            one_steps.append(OneStepLOO(solution, 0, partial(problem.compute_penalty_shift, solution)))
        return cross_validate_rows(
            dataset, self.folds, knot_group, self._solve_exactly, one_steps, problem.flag_influential_rows
        )

    def _solve_exactly(self, test_folds: Sequence[int]) -> CrossFit:
        problem, folds = self.problem, self.folds
        shape = len(problem.path.penalties), problem.likelihood.eta_count, problem.design.layout.column_count
        fits = fit_in_batches(self._fit_batch, folds, test_folds, shape[1] * shape[2])
        fallback = problem.build_predictor(np.zeros(shape), self.dataset.schema.classes)
        declined = [fold for fold in test_folds if fold not in fits]
        return declining(combine_glm_fits(folds, fits, fallback), self.model, self.dataset, folds, declined)

    def _fit_batch(self, folds: FoldAssignment, test_folds: Sequence[int]) -> dict[int, GLMFit]:
        problems = _build_fold_problems(self.cached_dataset, self.problem, folds, test_folds)
        self.full_points, paths = _solve_paths(self.cached_dataset, self.problem, folds, problems)
        # A penalty that fails on all rows has no test error, so it causes no refit.
        paths[:, [point.fit.failure is not None for point in self.full_points]] = 0
        return {
            fold: problems[fold].build_predictor(values, self.dataset.schema.classes)
            for fold, values in zip(problems, paths, strict=True)
            if not np.isnan(values).any()
        }


def _build_fold_problems(
    dataset: Dataset, problem: PenalizedGLMProblem, folds: FoldAssignment, test_folds: Sequence[int]
) -> dict[int, PenalizedGLMProblem]:
    """Return the problems of the folds that can start from the fit on all rows."""
    sums, totals = compute_fold_sums(dataset, problem.design, problem.likelihood, folds)
    outcome_totals, problems = folds.sum_training_folds(totals[:, :, 0]), {}
    for fold, system in zip(test_folds, sums.iter_training_systems(folds, test_folds), strict=True):
        scaling = ColumnScaling.from_system(system, problem.path.standardize)
        fold_problem = replace(problem, scaling=scaling, outcome_totals=outcome_totals[fold])
        # Where only the training rows are collinear, the start would choose among the lasso's solutions.
        is_ambiguous = problem.path.l1_ratio == 1 and len(
            np.setdiff1d(
                system.dropped_columns, [*sums.full_system.dropped_columns, *scaling.constant_columns]
            )
        )
        if (
            scaling.is_accurate
            and not is_ambiguous
            and not fold_problem.unpenalized_objective.limit_directions
        ):
            problems[fold] = fold_problem
    return problems


def _solve_all_rows(dataset: Dataset, problem: PenalizedGLMProblem) -> list[_PathPoint]:
    return _solve_paths(dataset, problem, _NO_FOLDS, {})[0]


def _solve_paths(
    dataset: Dataset,
    full_problem: PenalizedGLMProblem,
    folds: FoldAssignment,
    fold_problems: dict[int, PenalizedGLMProblem],
) -> tuple[list[_PathPoint], Array]:
    """Return the solutions on all rows, and the folds' coefficients: (folds, penalties, ...), NaN if unconverged."""
    path, problems = full_problem.path, [full_problem, *fold_problems.values()]
    # All rows are the training set of one more fold, which is empty.
    test_folds, folds = [folds.fold_count, *fold_problems], replace(folds, fold_count=folds.fold_count + 1)
    order = np.argsort(-np.array(path.penalties), kind="stable").tolist()
    first = minimize_newton(
        dataset, full_problem.build_objective(order[0]), full_problem.compute_start(dataset)
    )
    start = first.values if first.factor else full_problem.compute_start(dataset)
    thetas, batch = [first.objective.likelihood.family.theta] * len(problems), None
    is_long_and_large = len(order) > 2 and dataset.row_count > _MIN_BATCH_ROWS and not dataset.is_wide
    if full_problem.likelihood.convex and (fold_problems or is_long_and_large):
        system = full_problem.system or CrossProducts.from_dataset(dataset, full_problem.design).full_system
        objective = full_problem.unpenalized_objective.with_theta(thetas[0])
        batch = FoldBatch(
            dataset, folds, test_folds, objective, start, select_exact_rows(dataset, system, len(problems))
        )
    values = np.array([problem.zero_fixed_coefficients(start) for problem in problems])
    paths, full_points = np.full((len(problems), len(order), *start.shape), np.nan), {}
    for index in order:
        objectives = [
            problem.build_objective(index).with_theta(theta)
            for problem, theta in zip(problems, thetas, strict=True)
        ]
        for i, solution in enumerate(batch.minimize(objectives, values) if batch else [None] * len(problems)):
            if i == 0 and index == order[0]:
                solution = first
            elif not (solution and solution.factor):
                objective = restrict_to_fold(objectives[i], folds, test_folds[i]) if i else objectives[i]
                solution = minimize_newton(dataset, objective, values[i].copy())
            elif i == 0 and path.l1_ratio < 1:  # the effective parameter count needs the exact Hessian
                solution = refactorize(dataset, solution)
            if i == 0:
                fit = full_problem.build_fit(solution, dataset.schema.classes)
                full_points[index] = _PathPoint(fit, solution._replace(factor=None))
            if solution.factor:
                values[i] = paths[i, index] = solution.values
                thetas[i] = solution.objective.likelihood.family.theta
    return [full_points[index] for index in sorted(order)], paths[1:]
