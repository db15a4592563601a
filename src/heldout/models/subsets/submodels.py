"""Fit subsets of a formula's terms to several training sets, sharing the full formula's cross-products.

A GLM starts from a neighbouring fit, its origin. The origin's quadratic approximation on the full design gives
the first step and the Hessian, so that only gradients need passes over the rows, each for all training sets.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.design import Design
from heldout.families import GAUSSIAN, Family
from heldout.formula.terms import Formula
from heldout.formula.variables import Term
from heldout.models.base import CrossFit
from heldout.models.irls.fit import GLMFit
from heldout.models.irls.folds import restrict_to_fold
from heldout.models.irls.likelihood import Likelihood
from heldout.models.irls.newton import NewtonResult, minimize_bfgs_batch, minimize_newton
from heldout.models.irls.objective import Objective
from heldout.models.irls.problem import GLMProblem, compute_fold_sums
from heldout.models.irls.solver import GLMSolver
from heldout.models.knot_groups import FoldwisePredictor
from heldout.models.least_squares.fit import LeastSquaresFit
from heldout.models.least_squares.normal_equations import CrossProducts, NormalEquations
from heldout.models.least_squares.solver import LeastSquaresSolver
from heldout.models.refit import combine_fold_fits
from heldout.models.subsets.quadratic import QuadraticModel
from heldout.numerics import Array
from heldout.parallel import map_tasks
from heldout.splits import FoldAssignment

_LIMIT_SCALE = 200.0  # this far along a limit direction, a row's score and curvature are negligible
_UNDERFLOW_SCALE = 2000.0  # this far, the mean is exactly at its limit
_MAX_SHARED_HESSIAN_DISTANCE = 0.1  # in η
_MAX_FIRST_STEP = 2.0  # in η


class Submodel(NamedTuple):
    """The fit of some terms to one training set."""

    fit: LeastSquaresFit | GLMFit
    values: Array | None = None  # on the full design; None if the fit has a design of its own
    limit_direction: Array | float = 0.0  # on the full design
    free_columns: Array | None = None  # those of the full design that have a finite GLM coefficient


class _FullRankSystem(NormalEquations):
    """Part of a system that has full rank, so that no factorization is needed to tell its own."""

    @cached_property
    def dropped_columns(self) -> Array:
        return self.columns[:0]


class _FullRankProblem(GLMProblem):
    @property
    def active_columns(self) -> Array:
        return self.system.columns


@dataclass(frozen=True, eq=False)
class SubmodelSolver:
    """Fits subsets of the terms of `design` to the training sets of `test_folds`.

    A subset must contain every term of the formula that is marginal to one of its own.
    """

    dataset: Dataset
    design: Design
    family: Family
    folds: FoldAssignment
    test_folds: Sequence[int]

    @cached_property
    def _likelihood(self) -> Likelihood:
        return Likelihood.from_family(self.family, len(self.dataset.schema.classes))

    @cached_property
    def _sums(self) -> tuple[CrossProducts, Array]:
        if self.family == GAUSSIAN:
            return CrossProducts.from_dataset(self.dataset, self.design, self.folds), np.empty(0)
        sums, totals = compute_fold_sums(self.dataset, self.design, self._likelihood, self.folds)
        return sums, self.folds.sum_training_folds(totals)

    @cached_property
    def systems(self) -> dict[int, NormalEquations]:
        """The normal equations of the full formula, by fold."""
        systems = self._sums[0].iter_training_systems(self.folds, self.test_folds)
        return dict(zip(self.test_folds, systems, strict=True))

    @cached_property
    def _stable_folds(self) -> set[int]:
        """The folds whose full system is accurate, so that every subsystem is."""
        is_stable = map_tasks(lambda system: system.is_stable, list(self.systems.values()))
        return {fold for fold, flag in zip(self.systems, is_stable, strict=True) if flag}

    def fit(
        self, terms: Collection[Term], origins: Mapping[int, QuadraticModel | None]
    ) -> dict[int, Submodel]:
        """Fit `terms` to the training set of each fold in `origins`."""
        design, columns = self._restrict_design(terms)
        submodels: dict[int, Submodel] = {}
        if can_share_work(self.family):
            systems = {fold: _restrict_system(self.systems[fold], design, columns) for fold in origins}
            systems = {fold: s for fold, s in systems.items() if fold in self._stable_folds or s.is_stable}
            if self.family != GAUSSIAN:
                submodels = self._fit_glms(systems, columns, origins)
            for fold, system in systems.items() if self.family == GAUSSIAN else ():
                fit = LeastSquaresFit.solve(system)
                submodels[fold] = Submodel(fit, self._expand(fit.coefficients.values, columns))
        solver = LeastSquaresSolver() if self.family == GAUSSIAN else GLMSolver(family=self.family)
        for fold in origins.keys() - submodels.keys():
            dataset = self.dataset.select_training_rows(self.folds, fold).with_formula(design.layout.formula)
            submodels[fold] = Submodel(solver.fit(dataset))
        return {fold: submodels[fold] for fold in origins}

    def fit_from_first(self, terms: Collection[Term]) -> dict[int, Submodel]:
        """Fit `terms` to the first training set, and from there to the others."""
        first_fold, *other_folds = self.test_folds
        first = self.fit(terms, {first_fold: None})[first_fold]
        origins = dict.fromkeys(other_folds, first)
        if isinstance(first.fit, GLMFit) and first.values is not None:
            design, columns = self._restrict_design(terms)
            for fold in other_folds:  # each has its own cells at a limit
                system = _restrict_system(self.systems[fold], design, columns)
                problem = GLMProblem(self._likelihood, system, self._sums[1][fold][:, columns])
                origins[fold] = Submodel(
                    first.fit, first.values, self._expand(problem.cell_limit_direction, columns)
                )
        return {first_fold: first} | self.fit(terms, self.approximate(origins))

    def approximate(self, submodels: Mapping[int, Submodel]) -> dict[int, QuadraticModel | None]:
        """Return the quadratic model at each of `submodels`, or None where it has no values on the full design."""
        models: dict[int, QuadraticModel | None] = dict.fromkeys(submodels)
        values = {
            fold: submodel.values for fold, submodel in submodels.items() if submodel.values is not None
        }
        if self.family == GAUSSIAN:
            for fold, fold_values in values.items():
                system = self.systems[fold]
                centered = fold_values - system.center * np.eye(1, len(fold_values))[0]
                gradient = system.target - system.gram @ centered
                models[fold] = QuadraticModel(centered, 0.0, gradient, system.gram)
        elif values:
            points = np.array(
                [values[fold] + _LIMIT_SCALE * submodels[fold].limit_direction for fold in values]
            )
            derivatives = self._compute_derivatives(list(values), points[:, None])
            for fold, (gradient, hessian) in zip(values, derivatives, strict=True):
                limit_direction = submodels[fold].limit_direction
                limit_columns = np.flatnonzero(limit_direction)
                hessian[limit_columns] = hessian[:, limit_columns] = 0
                models[fold] = QuadraticModel(
                    values[fold], limit_direction, gradient[0], hessian, submodels[fold].free_columns
                )
        return models

    def _compute_derivatives(self, test_folds: Sequence[int], points: Array) -> list[tuple[Array, Array]]:
        """Return each fold's exact gradient at its point, and a Hessian from there or nearby."""
        dataset, folds = self.dataset, self.folds
        scales = GLMProblem(self._likelihood, self.systems[test_folds[0]], np.empty(0)).column_scales
        objective = Objective(self.design, self._likelihood, np.empty(0, np.intp), scales)
        if objective.compute_step_size(points - points[0], points).max() > _MAX_SHARED_HESSIAN_DISTANCE:
            return [
                restrict_to_fold(objective, folds, fold).compute_derivatives(dataset, point).assemble()
                for fold, point in zip(test_folds, points, strict=True)
            ]

        def compute_gradients(block: Block) -> Array:
            scores = objective.compute_score(block, points)
            np.copyto(scores, 0.0, where=~_get_training_masks(folds, test_folds, block, slice(None))[:, None])
            return objective.design.get_matrix(block).rmatvec(scores)

        gradients = dataset.reduce(
            compute_gradients, column_count=objective.working_column_count + 2 * len(points)
        )
        by_fold = objective.compute_derivatives(dataset, points[0], folds.assign, folds.fold_count)
        training = by_fold.apply(folds.sum_training_folds)
        return [
            (gradient, training.assemble(fold)[1])
            for fold, gradient in zip(test_folds, gradients, strict=True)
        ]

    def _restrict_design(self, terms: Collection[Term]) -> tuple[Design, Array]:
        """Return the design of `terms`, and the indices of its columns in the full design."""
        full_layout, full_formula = self.design.layout, self.design.layout.formula
        formula = replace(full_formula, terms=tuple(term for term in full_formula.terms if term in terms))
        layout = replace(full_layout, formula=formula)
        spans = [full_layout.spans[term] for term in layout.spans]
        columns = np.concatenate([[0], *(np.arange(span.start, span.stop) for span in spans)])
        shift, variables = self.design.shift, set(formula.variables)
        design = replace(
            self.design,
            layout=layout,
            transforms={key: value for key, value in self.design.transforms.items() if key in variables},
            distinct_counts={
                key: value for key, value in self.design.distinct_counts.items() if key in variables
            },
            dense_column_count=layout.choose_dense_column_count(self.dataset.row_count),
            shift=None if shift is None else shift[columns[1 : 1 + layout.numeric_column_count] - 1],
        )
        return design, columns

    def _expand(self, values: Array, columns: Array) -> Array:
        expanded = np.zeros(self.design.layout.column_count)
        expanded[columns] = values[0]
        return expanded

    def _fit_glms(
        self,
        systems: Mapping[int, NormalEquations],
        columns: Array,
        origins: Mapping[int, QuadraticModel | None],
    ) -> dict[int, Submodel]:
        """Return the fits by fold. Those that fail or are separated beyond whole cells are omitted."""
        totals = self._sums[1][..., columns]
        problems = {
            fold: (_FullRankProblem if isinstance(system, _FullRankSystem) else GLMProblem)(
                self._likelihood, system, totals[fold]
            )
            for fold, system in systems.items()
        }
        map_folds = map_tasks if len(columns) > 100 else map  # small systems are GIL-bound
        take_step = partial(_take_first_step, self.dataset, columns)
        steps = map_folds(take_step, list(problems.values()), [origins[fold] for fold in problems])
        solutions = self._iterate_jointly(problems, dict(zip(problems, steps, strict=True)))

        def finish(fold: int) -> Submodel | None:
            problem, solution = problems[fold], solutions[fold]
            if solution.factor is None:
                objective = restrict_to_fold(problem.objective, self.folds, fold)
                solution = minimize_newton(self.dataset, objective, solution.values, reuse_hessian=True)
            if (
                solution.factor is None
                or len(solution.objective.limit_directions) > len(problem.limit_directions)
                or np.delete(solution.values, solution.factor.active_columns).any()
            ):
                return None
            fit = problem.build_fit(
                solution._replace(objective=problem.objective), self.dataset.schema.classes
            )
            limit_direction = self._expand(problem.cell_limit_direction, columns)
            return Submodel(
                fit,
                self._expand(solution.values, columns),
                limit_direction,
                columns[solution.factor.active_columns],
            )

        submodels = zip(problems, map_folds(finish, list(problems)), strict=True)
        return {fold: submodel for fold, submodel in submodels if submodel}

    def _iterate_jointly(
        self, problems: Mapping[int, GLMProblem], starts: Mapping[int, NewtonResult]
    ) -> dict[int, NewtonResult]:
        """Run BFGS from each of `starts` that has a factor. In the result, only those that converged have one."""
        factors = {fold: start.factor for fold, start in starts.items() if start.factor}
        if not factors:
            return dict(starts)
        test_folds = list(factors)
        objective = replace(problems[test_folds[0]].objective, limit_directions=())
        limits = _LIMIT_SCALE * np.array([problems[fold].cell_limit_direction for fold in factors])
        values = np.array([starts[fold].values for fold in factors]) + limits
        converged = minimize_bfgs_batch(
            self.dataset,
            objective,
            partial(_get_training_masks, self.folds, test_folds),
            values,
            list(factors.values()),
            np.full(len(values), _MAX_FIRST_STEP),
        )
        return dict(starts) | {
            fold: starts[fold]._replace(values=fold_values)
            if is_converged
            else starts[fold]._replace(factor=None)
            for fold, fold_values, is_converged in zip(factors, values - limits, converged, strict=True)
        }


def combine_submodels(folds: FoldAssignment, submodels: Mapping[int, Submodel]) -> CrossFit:
    """Build a `CrossFit` from each fold's submodel of the same terms. Those on one design predict jointly."""
    fits = {fold: submodel.fit for fold, submodel in submodels.items()}
    if any(submodel.values is None for submodel in submodels.values()):
        return combine_fold_fits(folds, fits)
    first = next(iter(fits.values()))
    values = np.array([fit.coefficients.imputed_values for fit in fits.values()])
    for fold_values, fit in zip(values, fits.values(), strict=True):
        for limit in fit.limit_directions if isinstance(fit, GLMFit) else ():
            fold_values += _UNDERFLOW_SCALE * limit.imputed_values
    predict_eta = FoldwisePredictor(first.coefficients.design, folds, np.array(list(fits)), values)
    if not isinstance(first, GLMFit):
        return combine_fold_fits(folds, fits, predict_eta)
    likelihood = first.likelihood
    return combine_fold_fits(folds, fits, lambda block: likelihood.compute_mean(predict_eta(block)[None]))


def can_share_work(family: Family) -> bool:
    """Return whether the deviance is convex in a single η. In other families, every submodel is fitted alone."""
    return family == GAUSSIAN or (
        family.name != "multinomial" and family.theta is None and Likelihood(family).convex
    )


def find_marginal_terms(formula: Formula) -> dict[Term, set[Term]]:
    """Return, for each term, the terms whose variables are a proper subset of its own."""
    return {
        term: {other for other in formula.terms if set(other) < set(term)} if len(term) > 1 else set()
        for term in formula.terms
    }


def _get_training_masks(
    folds: FoldAssignment, test_folds: Sequence[int], block: Block, indices: Array | slice
) -> Array:
    return folds.is_training(folds.assign(block), np.array(test_folds, np.int16)[indices, None])


def _restrict_system(system: NormalEquations, design: Design, columns: Array) -> NormalEquations:
    level_weights = {variable: system.level_weights[variable] for variable in design.layout.factors}
    gram = system.gram.take(columns, axis=0).take(columns, axis=1)
    system_class = NormalEquations if len(system.dropped_columns) else _FullRankSystem
    return system_class(design, gram, system.target[columns], system.center, level_weights)


def _take_first_step(
    dataset: Dataset, columns: Array, problem: GLMProblem, origin: QuadraticModel | None
) -> NewtonResult:
    """Return the minimum of `origin` on `columns`, with its Hessian's factor if that is close to the problem's."""
    objective = problem.objective
    if origin is not None:
        is_finite = problem.cell_limit_direction[0] == 0
        factor = origin.factorize(columns, objective.columns[is_finite[objective.columns]])
        values = factor.solve(origin.target[columns])[None]
        step = values - origin.values[columns]
        # Rows at a limit have no curvature, so other limits than the origin's may give the Hessian another rank.
        has_same_rank = (
            len(factor.active_columns) == len(objective.columns)
            if is_finite.all()
            else np.array_equal(np.flatnonzero(origin.limit_direction), np.sort(columns[~is_finite]))
        )
        if objective.compute_step_size(step, values) < _MAX_FIRST_STEP:
            return NewtonResult(objective, values, factor if has_same_rank else None, step)
    start = problem.compute_start(dataset)
    return NewtonResult(objective, start, None, start)
