"""Group the folds that learn the same knots, so that they share one design."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.design import Design
from heldout.design.knots import Knots, find_knot_variants, get_knot_variables
from heldout.models.base import CrossFit
from heldout.models.refit import DispatchPredictor, combine_fold_fits
from heldout.numerics import Array
from heldout.splits import FoldAssignment

MAX_PER_FOLD_SYSTEMS = 60  # above this, downdating the full fit is faster than one system per fold


class KnotGroup(NamedTuple):
    """The folds that share one set of knots, and so one design."""

    knots: Knots
    test_folds: Sequence[int]  # all folds, under leave-one-out
    row_mask: Callable[[Block], Array] | None  # selects the rows that it scores; None for all


def cross_validate_by_knots(
    dataset: Dataset, folds: FoldAssignment, shortcut: Callable[[KnotGroup], CrossFit]
) -> CrossFit:
    """Run `shortcut` for each set of knots and merge the results. `fit` is set only if there are no knots."""
    if not get_knot_variables(dataset.formula):
        return shortcut(KnotGroup((), folds.test_folds, None))
    knots, group_of_fold, assign_group = find_knot_variants(dataset, folds)
    knot_groups = [
        KnotGroup(
            group_knots,
            folds.test_folds if group_of_fold is None else np.flatnonzero(group_of_fold == i).tolist(),
            lambda block, i=i: assign_group(block) == i,  # type: ignore[misc]
        )
        for i, group_knots in enumerate(knots)
    ]
    cross_fits = dataset.source.map_sharing_passes(shortcut, knot_groups, dataset.layout.column_count)
    return CrossFit(
        DispatchPredictor(assign_group, {i: cross_fit.predict for i, cross_fit in enumerate(cross_fits)})
        if cross_fits[1:]
        else cross_fits[0].predict,
        "approximate" if any(cross_fit.route == "approximate" for cross_fit in cross_fits) else "exact",
        {i: failure for cross_fit in cross_fits for i, failure in cross_fit.failures.items()},
        [warning for cross_fit in cross_fits for warning in cross_fit.warnings],
        fold_fits={fold: fit for cross_fit in cross_fits for fold, fit in cross_fit.fold_fits.items()},
    )


def combine_fold_coefficients(
    design: Design,
    folds: FoldAssignment,
    test_folds: Sequence[int],
    fits: Sequence[Any],
    candidate_count: int,
) -> CrossFit:
    """Build a `CrossFit` from `fits`, each with `coefficients` on `design`, or None for a declined fold."""
    zeros = np.zeros((candidate_count, design.layout.column_count))
    values = np.array([fit.coefficients.imputed_values if fit else zeros for fit in fits])
    fold_fits = {fold: fit for fold, fit in zip(test_folds, fits, strict=True) if fit}
    return combine_fold_fits(folds, fold_fits, FoldwisePredictor(design, folds, np.array(test_folds), values))


@dataclass(frozen=True, eq=False)
class FoldwisePredictor:
    """Computes each row's linear predictor from its fold's coefficients, with one design matrix."""

    design: Design
    folds: FoldAssignment
    test_folds: Array  # ascending
    values: Array  # (folds, candidates, columns)

    def __call__(self, block: Block) -> Array:
        eta, offset = self._predict_without_offset(block), self.design.compute_offset(block)
        return eta if offset is None else eta + offset

    def _predict_without_offset(self, block: Block) -> Array:
        x, fold_indices = self.design.get_matrix(block), self.folds.assign(block)
        if len(self.test_folds) == 1:
            return x.matvec(self.values[0])
        if len(self.test_folds) < self.folds.fold_count:
            index = np.zeros(self.folds.fold_count, fold_indices.dtype)
            index[self.test_folds] = np.arange(len(self.test_folds))
            fold_indices = index.take(fold_indices)
        return x.matmat_by_group(self.values, fold_indices)
