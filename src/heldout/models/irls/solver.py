"""The solver of an unpenalized GLM, and the checks that every GLM shares."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from heldout.data.block import Block
from heldout.data.column_layout import MAX_GRAM_COLUMNS
from heldout.data.dataset import Dataset
from heldout.data.validation.response import check_response
from heldout.design.design import Design
from heldout.errors import InputError
from heldout.families import Family
from heldout.models.approximate_loo import is_approximate_loo
from heldout.models.base import CrossFit, Model
from heldout.models.irls.fit import GLMFit
from heldout.models.irls.folds import GLMFoldSolver, cache_design, combine_glm_fits, is_single_batch
from heldout.models.irls.likelihood import Likelihood
from heldout.models.irls.loo import OneStepLOO, cross_validate_rows
from heldout.models.irls.negative_binomial import get_counts
from heldout.models.irls.newton import NewtonResult, minimize_newton
from heldout.models.irls.problem import GLMProblem
from heldout.models.knot_groups import KnotGroup, cross_validate_by_knots
from heldout.models.refit import combine_fold_fits, declining
from heldout.splits import FoldAssignment


def resolve_model_family(dataset: Dataset, family_name: str | None, link: str | None) -> Family:
    """Return the family that a model's `family` and `link` options name. It defaults to the comparison's."""
    family = Family.from_name(family_name or dataset.schema.family.name)
    if family.name == "multinomial" and len(dataset.schema.classes) == 2:
        family = dataset.schema.family
    return family.with_link(link or family.link)


def check_glm_family(dataset: Dataset, family: Family) -> None:
    """Raise `InputError` if a GLM of `family` cannot fit the response or formula of `dataset`."""
    scored_family, name = dataset.schema.family, dataset.formula.response.label
    if dataset.formula.log_response:
        raise InputError(f"A {family.name} GLM models the response itself, through its link. Remove log().")
    if (family.name == "multinomial") != (scored_family.name == "multinomial"):
        raise InputError(
            f"A {family.name} GLM cannot predict a {scored_family.name} response. Change its family."
        )
    if family.name == "multinomial" and dataset.formula.offsets:
        raise InputError("A multinomial GLM cannot apply an offset to one class. Make it a predictor.")
    if family.name != scored_family.name:
        dataset.reduce(lambda block: check_response(block, family, name, log_response=False))
    if family.theta is not None and (row_count := dataset.select_predictors().reduce(_count_non_integers)):
        raise InputError(
            f"The negative binomial needs counts, but {name} is not an integer in {row_count:,} of the rows. "
            "For a rate, give the counts as the response and its denominator as the exposure."
        )


def _count_non_integers(block: Block) -> int:
    counts = get_counts(block)[0]
    return int(np.count_nonzero(np.abs(counts - counts.round()) > 1e-9 * counts))


@dataclass(frozen=True)
class GLMSolver(Model):
    """Minimizes the deviance of `family` by IRLS. Every fold starts from the fit on all rows."""

    family: Family = field(kw_only=True)

    def _get_likelihood(self, dataset: Dataset) -> Likelihood:
        return Likelihood.from_family(self.family, len(dataset.schema.classes))

    def settle(self, dataset: Dataset) -> Self:
        check_glm_family(dataset, self.family)
        max_columns = MAX_GRAM_COLUMNS // self._get_likelihood(dataset).eta_count
        dataset.layout.check_size(dataset.row_count, max_columns)
        return self

    def fit(self, dataset: Dataset) -> GLMFit:
        return self._solve(cache_design(dataset))[2]

    def _solve(
        self, dataset: Dataset, folds: FoldAssignment | None = None
    ) -> tuple[GLMProblem, NewtonResult, GLMFit]:
        likelihood = self._get_likelihood(dataset)
        is_one_batch = folds and is_single_batch(folds, likelihood.eta_count * dataset.layout.column_count)
        problem = GLMProblem.from_dataset(
            dataset, Design.learn(dataset), likelihood, folds if is_one_batch else None
        )
        start = problem.compute_start(dataset)
        solution = minimize_newton(
            dataset, problem.objective, start, start_derivatives=problem.get_start_derivatives(start)
        )
        is_separated = solution.objective.limit_directions and not problem.limit_directions
        if is_separated and len(problem.dropped_columns):
            # Under separation, it matters which of the aliased columns are left out.
            objective = replace(problem.objective, columns=problem.list_canonical_columns())
            solution = minimize_newton(dataset, objective, start)
        fit = problem.build_fit(solution, dataset.schema.classes).with_statistics(dataset)
        if likelihood.family.theta is not None:  # the folds start from this estimate of θ
            problem = replace(problem, likelihood=solution.objective.likelihood)
        return problem, solution, fit

    def shortcut(self, dataset: Dataset, folds: FoldAssignment) -> CrossFit:
        cached_dataset = cache_design(dataset, folds)
        if dataset.cache.get(GLMSolver, [None])[0] != self:  # a GLM of another family may share the dataset
            dataset.cache[GLMSolver] = self, *self._solve(cached_dataset, folds)
        _, problem, solution, fit = dataset.cache[GLMSolver]
        if fit.failure:
            return CrossFit(fit.predict, failures=fit.failures, fit=fit)
        cross_validate_group = partial(
            self._cross_validate_knot_group, dataset, cached_dataset, folds, fit, problem, solution
        )
        return replace(cross_validate_by_knots(dataset, folds, cross_validate_group), fit=fit)

    def _cross_validate_knot_group(
        self,
        dataset: Dataset,
        cached_dataset: Dataset,
        folds: FoldAssignment,
        fit: GLMFit,
        problem: GLMProblem,
        solution: NewtonResult,
        knot_group: KnotGroup,
    ) -> CrossFit:
        """Cross-validate the folds of `knot_group`: exactly, or by one step per row for a large leave-one-out."""
        is_separated = len(solution.objective.limit_directions) > len(problem.limit_directions)
        is_approximate = is_approximate_loo(dataset, folds)
        rank_design = problem.system.design
        if (design := rank_design.with_knots(knot_group.knots)) is not rank_design:
            rank_design = rank_design if problem.is_knot_invariant and not is_approximate else design
            if is_approximate:
                problem = GLMProblem.from_dataset(cached_dataset, design, problem.likelihood)
                start = problem.compute_start(cached_dataset) if is_separated else solution.values
                solution = minimize_newton(cached_dataset, problem.objective, start)
            else:
                problem = problem.with_design(design)
        solver = GLMFoldSolver(cached_dataset, problem, solution.values, rank_design)

        def solve_exactly(test_folds: Sequence[int]) -> CrossFit:
            fits = {} if is_separated else solver.fit(folds, test_folds)
            shortcut = (
                combine_fold_fits(folds, fits) if is_approximate else combine_glm_fits(folds, fits, fit)
            )
            return declining(
                shortcut, self, dataset, folds, [fold for fold in test_folds if fold not in fits]
            )

        if not folds.by_row:
            return solve_exactly(knot_group.test_folds)
        has_one_step = is_approximate and solution.factor
        one_steps = [OneStepLOO(solution, len(problem.limit_directions))] if has_one_step else []
        return cross_validate_rows(
            cached_dataset, folds, knot_group, solve_exactly, one_steps, problem.flag_influential_rows
        )
