"""Cross-validate a least-squares model or a GLM together with variants that have other terms."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from heldout.data.column_layout import MAX_GRAM_COLUMNS
from heldout.data.dataset import Dataset
from heldout.design.design import Design
from heldout.design.knots import Knots
from heldout.families import GAUSSIAN, Family
from heldout.formula.terms import Formula
from heldout.models.base import CrossFit, DelegatingModel, Model
from heldout.models.irls.folds import cache_design, is_single_batch
from heldout.models.irls.solver import GLMSolver
from heldout.models.knot_groups import KnotGroup, cross_validate_by_knots
from heldout.models.least_squares.solver import is_least_squares
from heldout.models.subsets.batches import solve_training_sets
from heldout.models.subsets.fits import add_dispersion
from heldout.models.subsets.submodels import (
    Submodel,
    SubmodelSolver,
    can_share_work,
    combine_submodels,
    find_marginal_terms,
)
from heldout.parallel.progress import show_progress
from heldout.splits import FoldAssignment


def cross_validate_variants(
    model: Model, dataset: Dataset, formulas: Sequence[Formula], folds: FoldAssignment
) -> dict[int, CrossFit]:
    """Return the cross-fit of `model` with each of `formulas`, by index, all starting from the first.

    `dataset` holds the predictors of all. Those that cannot share the work are omitted.
    """
    terms = dict.fromkeys(
        term for formula in formulas if not formula.has_penalized_terms for term in formula.terms
    )
    dataset = dataset.with_formula(replace(formulas[0], terms=tuple(terms)))
    marginal_terms, column_count = find_marginal_terms(dataset.formula), dataset.layout.column_count
    shared = {
        index: set(formula.terms)
        for index, formula in enumerate(formulas)
        if not formula.has_penalized_terms
        and all(marginal_terms[term] <= {*formula.terms} for term in formula.terms)
    }
    family = get_unpenalized_family(model, dataset)
    if not (
        family
        and can_share_work(family)
        and 0 in shared
        and dataset.formula.intercept
        and column_count <= min(MAX_GRAM_COLUMNS, dataset.row_count)
        and is_single_batch(folds, column_count)
        and not folds.by_row
    ):
        return {}
    cached_dataset = cache_design(dataset, folds)

    def solve(
        knots: Knots, folds: FoldAssignment, test_folds: Sequence[int]
    ) -> dict[int, dict[int, Submodel]]:
        solver = SubmodelSolver(cached_dataset, Design.learn(dataset, knots), family, folds, test_folds)
        submodels = {0: solver.fit_from_first(shared[0])}
        origins = solver.approximate(submodels[0])
        with show_progress(len(shared)) as report_progress:
            for index in list(shared)[1:]:
                report_progress(len(submodels))
                submodels[index] = solver.fit(shared[index], origins)
        return {fold: {index: by_fold[fold] for index, by_fold in submodels.items()} for fold in test_folds}

    results = {}

    def combine(index: int, knot_group: KnotGroup) -> CrossFit:
        if knot_group.knots not in results:
            results[knot_group.knots] = solve_training_sets(solve, dataset, folds, knot_group)
        by_fold, on_all_rows = results[knot_group.knots]
        cross_fit = combine_submodels(folds, {fold: submodels[index] for fold, submodels in by_fold.items()})
        return replace(
            cross_fit, fit=add_dispersion(on_all_rows[index].fit, cached_dataset) if on_all_rows else None
        )

    return {index: cross_validate_by_knots(dataset, folds, partial(combine, index)) for index in shared}


def get_unpenalized_family(model: Model, dataset: Dataset) -> Family | None:
    """Return the family of `model` if it is plain least squares or a plain GLM."""
    if is_least_squares(model, dataset):
        return GAUSSIAN
    solver = model.get_solver(dataset) if isinstance(model, DelegatingModel) else None
    return solver.family if type(solver) is GLMSolver else None
