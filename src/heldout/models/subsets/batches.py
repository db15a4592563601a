"""Cross-validate by batches of training sets that share one design and one pass for their cross-products."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.knots import Knots, get_knot_variables
from heldout.models.irls.folds import fit_in_batches, is_single_batch
from heldout.models.knot_groups import KnotGroup
from heldout.numerics import Array
from heldout.parallel.progress import show_progress
from heldout.splits import FoldAssignment

Solved = TypeVar("Solved")


def _assign_first_fold(block: Block) -> Array:
    return np.zeros(len(block), np.int8)


# Fold 1 is empty, so its training set is all rows.
ALL_ROWS = FoldAssignment(_assign_first_fold, 2, range(1, 2))


def solve_training_sets(
    solve: Callable[[Knots, FoldAssignment, Sequence[int]], dict[int, Solved]],
    dataset: Dataset,
    folds: FoldAssignment,
    knot_group: KnotGroup,
) -> tuple[dict[int, Solved], Solved | None]:
    """Return the results of `solve` by fold and, if it can join their batch, the result on all rows."""
    knots, test_folds, column_count = knot_group.knots, knot_group.test_folds, dataset.layout.column_count
    if is_single_batch(folds, column_count) and not get_knot_variables(dataset.formula):
        results = solve(
            knots, replace(folds, fold_count=folds.fold_count + 1), [folds.fold_count, *test_folds]
        )
        return results, results.pop(folds.fold_count, None)
    completed_count = 0
    with show_progress(len(test_folds), enabled=not is_single_batch(folds, column_count)) as report_progress:

        def solve_batch(batch_folds: FoldAssignment, batch: Sequence[int]) -> dict[int, Solved]:
            nonlocal completed_count
            report_progress(completed_count)
            completed_count += len(batch)
            return solve(knots, batch_folds, batch)

        return fit_in_batches(solve_batch, folds, test_folds, column_count), None
