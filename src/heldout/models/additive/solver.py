"""The solver to which `Linear` and `GLM` hand a formula with penalized terms."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.knots import find_knot_variants, fit_knots
from heldout.design.tabulation import count_dense_columns, retain_blocks
from heldout.errors import InputError
from heldout.families import GAUSSIAN, Family
from heldout.formula.smooths import MIN_KNOT_COUNT
from heldout.formula.variables import get_term_label
from heldout.models.additive.fit import AdditiveFit, build_additive_fit
from heldout.models.additive.objective import AdditiveObjective
from heldout.models.additive.problem import AdditiveProblem
from heldout.models.approximate_loo import is_approximate_loo
from heldout.models.base import CrossFit, Model
from heldout.models.irls.fit import GLMFit
from heldout.models.irls.likelihood import Likelihood
from heldout.models.irls.loo import OneStepLOO, cross_validate_rows
from heldout.models.irls.newton import NewtonResult
from heldout.models.irls.solver import check_glm_family
from heldout.models.knot_groups import KnotGroup
from heldout.models.refit import combine_fold_fits
from heldout.numerics import Array
from heldout.numerics.linalg.bordered import BorderedMatrix
from heldout.splits import FoldAssignment

MAX_DENSE_COLUMNS = 3_000  # every step of the REML search inverts a matrix of this size
_MAX_HESSIAN_CELL_COUNT = 2e7


@dataclass(frozen=True)
class AdditiveSolver(Model):
    """Minimizes the penalized deviance of `family`. Every fold learns its own knots and smoothing parameters."""

    family: Family = field(kw_only=True)

    def settle(self, dataset: Dataset) -> Self:
        layout = dataset.layout
        if self.family.name == "multinomial":
            raise InputError(
                f"{get_term_label(layout.penalized_spans[0].term)} is a penalized term, which needs one linear "
                "predictor, and a multinomial GLM has one for each class. Use ns(x, 4), or ridge."
            )
        if self.family != GAUSSIAN:
            check_glm_family(dataset, self.family)
        layout.check_size(dataset.row_count)
        dense_count = count_dense_columns(layout)
        max_count = min(MAX_DENSE_COLUMNS, int(_MAX_HESSIAN_CELL_COUNT // layout.column_count))
        if dense_count > max_count:
            spans = (span for span in layout.spans.values() if span.stop <= dense_count)
            widest = max(spans, key=lambda span: span.stop - span.start)
            raise InputError(
                f"The design has {dense_count:,} columns apart from any largest re() term, and the limit for this "
                f"model is {max_count:,}. Their widest term, {get_term_label(widest.term)}, has "
                f"{widest.stop - widest.start:,}. Use fewer terms, knots or levels."
            )
        _check_distinct_values(dataset)
        return self

    def fit(self, dataset: Dataset, start: GLMFit | None = None) -> AdditiveFit:
        """Fit on `dataset`. A `start` of any formula on the same predictors saves iterations."""
        return self._solve(retain_blocks(dataset), start)[0]

    def _solve(self, dataset: Dataset, start: GLMFit | None) -> tuple[AdditiveFit, NewtonResult]:
        classes = dataset.schema.classes
        likelihood = start.likelihood if start else Likelihood.from_family(self.family, len(classes))
        problem = AdditiveProblem.from_dataset(dataset, likelihood)
        solution = reported = problem.solve(
            dataset, start.coefficients if start and not start.failure else None
        )
        if isinstance(solution.objective, AdditiveObjective) and solution.factor:
            reported = solution._replace(
                objective=solution.objective.with_expected_hessian(dataset, solution.values)
            )
        return build_additive_fit(problem, reported, classes).with_statistics(dataset), solution

    def shortcut(self, dataset: Dataset, folds: FoldAssignment) -> CrossFit:
        if dataset.cache.get(AdditiveSolver, [None])[0] != self:  # repeated splits share the fit on all rows
            retained = retain_blocks(dataset)
            dataset.cache[AdditiveSolver] = self, retained, *self._solve(retained, None)
        _, dataset, fit, solution = dataset.cache[AdditiveSolver]
        if fit.failure:
            return CrossFit(fit.predict, failures=fit.failures, fit=fit)
        # If the slope is negligible on all rows, it is in a fold. But none shows at an infinite strength.
        slope_effect = max(solution.objective.slope_effect, 1 / dataset.row_count)
        variants = None if folds.by_row else find_knot_variants(dataset, folds)

        def fit_fold(fold: int) -> AdditiveFit:
            if variants is None or variants.index_by_fold is None:
                knots = fit_knots(dataset.select_training_rows(folds, fold))
            else:
                knots = variants.knots[variants.index_by_fold[fold]]
            problem = AdditiveProblem.from_dataset(
                dataset, fit.likelihood, knots, partial(_flag_training_rows, folds, fold)
            )
            fold_solution = problem.solve(dataset, fit.coefficients, slope_effect)
            return replace(build_additive_fit(problem, fold_solution, fit.classes), inverse_hessian=None)

        def fit_folds(test_folds: Sequence[int]) -> CrossFit:
            return combine_fold_fits(folds, {fold: fit_fold(fold) for fold in test_folds})

        if not is_approximate_loo(dataset, folds):
            return replace(fit_folds(folds.test_folds), fit=fit)
        one_step = _build_one_step(dataset, solution)
        all_rows = KnotGroup((), folds.test_folds, None)
        cross_fit = cross_validate_rows(
            dataset, folds, all_rows, fit_folds, [one_step], lambda block: np.zeros(len(block), bool)
        )
        return replace(cross_fit, fit=fit)


@dataclass(frozen=True, eq=False, kw_only=True)
class _AdditiveOneStep(OneStepLOO):
    """The one-step approximation, which keeps the knots of all rows."""

    inverse_hessian: BorderedMatrix

    @cached_property
    def _inverse_hessian_blocks(self) -> dict[tuple[int, int], Any]:
        return {(0, 0): self.inverse_hessian}


def _build_one_step(dataset: Dataset, solution: NewtonResult) -> OneStepLOO:
    """Return the step whose inverse Hessian also moves the smoothing parameters, and keeps active constraints."""
    objective, values = solution.objective, solution.values
    assert isinstance(objective, AdditiveObjective) and objective.state
    point = objective.state.point
    problem = objective.build_problem(values, objective.compute_derivatives(dataset, values))
    inverse = point.factor.inverse.add_outer_products(problem.compute_strength_directions(point), 1)
    inverse = inverse.add_outer_products(point.factor.project(point.values, objective.constraints)[1], -1)
    return _AdditiveOneStep(solution, len(objective.limit_directions), inverse_hessian=inverse)


def _flag_training_rows(folds: FoldAssignment, fold: int, block: Block) -> Array:
    return folds.is_training(folds.assign(block), fold)


def _check_distinct_values(dataset: Dataset) -> None:
    """Raise `InputError` if the input of a smooth has too few distinct values to bend."""
    smooths = [variable for span in dataset.layout.penalized_spans for variable in span.numeric]
    sample = dataset.source.sample()
    for variable in (variable for variable in smooths if variable.basis.is_penalized):
        if len(np.unique(sample[variable.key])) >= MIN_KNOT_COUNT:
            continue
        values = dataset.reduce(
            lambda block, key=variable.key: np.unique(block[key])[:MIN_KNOT_COUNT],  # type: ignore[misc]
            np.union1d,
        )
        if len(values) < MIN_KNOT_COUNT:
            raise InputError(
                f"{variable.term_label} needs at least {MIN_KNOT_COUNT} distinct values of {variable.input.label}, "
                f"which has {len(values)}. Use {variable.input.expression} itself as a term."
            )
