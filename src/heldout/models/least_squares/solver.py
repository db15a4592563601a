"""The solver of unpenalized least squares."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from heldout.data.column_layout import MAX_GRAM_COLUMNS
from heldout.data.dataset import Dataset
from heldout.design.design import Design
from heldout.errors import InputError
from heldout.models.base import CrossFit, DelegatingModel, Model
from heldout.models.knot_groups import (
    MAX_PER_FOLD_SYSTEMS,
    KnotGroup,
    combine_fold_coefficients,
    cross_validate_by_knots,
)
from heldout.models.least_squares.fit import LeastSquaresFit
from heldout.models.least_squares.leverage import leave_groups_out, leave_rows_out
from heldout.models.least_squares.normal_equations import CrossProducts, NormalEquations
from heldout.models.refit import declining
from heldout.splits import FoldAssignment


def check_numeric_response(dataset: Dataset) -> None:
    """Raise `InputError` if a model of the Gaussian family is given more than two classes."""
    if len(dataset.schema.classes) > 2:
        raise InputError("Least squares cannot predict more than two classes. Use the multinomial family.")


@dataclass(frozen=True)
class LeastSquaresSolver(Model):
    """Minimizes Σ w·(y − ŷ)² from cross-products, for every degree of the formula at once."""

    def settle(self, dataset: Dataset) -> Self:
        check_numeric_response(dataset)
        dataset.layout.check_size(dataset.row_count, MAX_GRAM_COLUMNS)
        return self

    def fit(self, dataset: Dataset) -> LeastSquaresFit:
        return LeastSquaresFit.solve(CrossProducts.compute_stable(dataset, Design.learn(dataset)).full_system)

    def shortcut(self, dataset: Dataset, folds: FoldAssignment) -> CrossFit:
        return cross_validate_by_knots(
            dataset, folds, partial(self._cross_validate_knot_group, dataset, folds)
        )

    def _cross_validate_knot_group(
        self, dataset: Dataset, folds: FoldAssignment, knot_group: KnotGroup
    ) -> CrossFit:
        """Cross-validate the folds of `knot_group`, refitting those that the shortcut declines."""
        design = Design.learn(dataset, knot_group.knots)
        if folds.by_row or folds.fold_count > MAX_PER_FOLD_SYSTEMS:
            update = leave_rows_out if folds.by_row else leave_groups_out
            shortcut, declined = update(
                dataset, folds, CrossProducts.compute_stable(dataset, design).full_system, knot_group
            )
        else:
            shortcut, declined = _cross_validate_by_fold(
                CrossProducts.compute_stable(dataset, design, folds), folds, knot_group
            )
        return declining(shortcut, self, dataset, folds, declined)


def _cross_validate_by_fold(
    sums: CrossProducts, folds: FoldAssignment, knot_group: KnotGroup
) -> tuple[CrossFit, list[int]]:
    """Solve each fold's normal equations, and return the result and the declined folds."""

    def solve(system: NormalEquations) -> LeastSquaresFit | None:
        return LeastSquaresFit.solve(system) if system.is_as_accurate_as(sums.full_system) else None

    full_fit = LeastSquaresFit.solve(sums.full_system)
    stacks = sums.factorize_stacked(folds, knot_group.test_folds) if len(knot_group.test_folds) > 1 else None
    fits = (
        full_fit.solve_stacked(*stacks, sums.center)
        if stacks
        else sums.solve_folds(solve, folds, knot_group.test_folds)
    )
    shortcut = combine_fold_coefficients(sums.design, folds, knot_group.test_folds, fits, len(full_fit.ranks))
    return replace(shortcut, fit=full_fit), [
        fold for fold in knot_group.test_folds if fold not in shortcut.fold_fits
    ]


def is_least_squares(model: Model, dataset: Dataset) -> bool:
    """Return whether `model` is solved by unpenalized least squares on `dataset`."""
    return isinstance(model, DelegatingModel) and isinstance(model.get_solver(dataset), LeastSquaresSolver)
