"""Compute the training quantiles from which bases learn their knots, for every fold at once."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.data.sources import ValueCounts
from heldout.formula.terms import Formula
from heldout.formula.variables import Basis, Variable
from heldout.numerics import Array
from heldout.parallel import map_tasks
from heldout.splits import FoldAssignment

Knots: TypeAlias = tuple[tuple[float, ...], ...]  # per variable, the quantiles that its basis asks for


class KnotVariants(NamedTuple):
    """The distinct knots fitted across the folds of a fold assignment."""

    knots: list[Knots]
    index_by_fold: Array | None  # variant index per fold; None for row-wise leave-one-out
    get_row_variants: Callable[[Block], Array]


def get_knot_variables(formula: Formula) -> list[Variable]:
    """Return the variables whose basis is learned from quantiles."""
    return [variable for variable in formula.variables if variable.basis.quantile_probabilities is not None]


def fit_knots(dataset: Dataset) -> Knots:
    """Compute the knots of every variable from all rows."""
    return _fit_knots_by_fold(dataset, None)[0] if get_knot_variables(dataset.formula) else ()


def _fit_knots_by_fold(dataset: Dataset, folds: FoldAssignment | None) -> list[Knots]:
    by_variable = dataset.source.map_sharing_passes(
        lambda variable: _fit_fold_knots(dataset, variable, folds), get_knot_variables(dataset.formula), 1
    )
    return list(zip(*by_variable, strict=True))


def find_knot_variants(dataset: Dataset, folds: FoldAssignment) -> KnotVariants:
    """Compute the knots of each fold's training rows, and group the folds with equal knots."""
    if not get_knot_variables(dataset.formula):
        index_by_fold = None if folds.by_row else np.zeros(folds.fold_count, np.intp)
        return KnotVariants([()], index_by_fold, lambda block: np.zeros(len(block), np.intp))
    if folds.by_row:
        return _find_loo_variants(dataset)
    fold_knots = _fit_knots_by_fold(dataset, folds)
    variant_indices: dict[Knots, int] = {}
    index_by_fold = np.full(folds.fold_count, -1)
    index_by_fold[folds.test_folds] = [
        variant_indices.setdefault(knots, len(variant_indices)) for knots in fold_knots
    ]
    return KnotVariants(
        list(variant_indices), index_by_fold, lambda block: index_by_fold[folds.assign(block)]
    )


def _locate_quantiles(row_count: int, basis: Basis) -> tuple[Array, Array]:
    """Return the ranks that bracket each quantile (R's type 7), and the weight of the upper one."""
    probabilities = basis.quantile_probabilities
    assert probabilities is not None
    exact = (row_count - 1) * probabilities
    lower = np.floor(exact + 1e-9)
    fraction = np.where((exact - lower > 1e-9) & basis.interpolates_quantiles, exact - lower, 0.0)
    return np.stack([lower, lower + (fraction > 0)]), fraction


def _interpolate(brackets: Array, fraction: Array) -> tuple[float, ...]:
    return tuple((brackets[0] + fraction * (brackets[1] - brackets[0])).tolist())


def _fit_fold_knots(
    dataset: Dataset, variable: Variable, folds: FoldAssignment | None
) -> list[tuple[float, ...]]:
    """Return the knots of `variable` for each test fold, or for all rows if `folds` is None."""
    test_folds = folds.test_folds if folds else range(1)

    if not np.size(variable.basis.quantile_probabilities):  # type: ignore[arg-type]
        return [()] * len(test_folds)

    def locate(value_counts: ValueCounts, fold: int) -> tuple[Array, Array]:
        counts = (
            value_counts.counts * folds.is_training(value_counts.fold_ids, fold)
            if folds
            else value_counts.counts
        )
        cumulative_counts = np.cumsum(counts)
        ranks, fraction = _locate_quantiles(int(cumulative_counts[-1]), variable.basis)
        return cumulative_counts.searchsorted(ranks.astype(np.intp), "right"), fraction

    def select_entries(value_counts: ValueCounts) -> Array:
        return np.concatenate([locate(value_counts, fold)[0].ravel() for fold in test_folds])

    value_counts = dataset.source.count_values(variable.key, folds.assign if folds else None, select_entries)
    located = (map_tasks if dataset.row_count > 50_000 else map)(
        lambda fold: locate(value_counts, fold), test_folds
    )
    return [_interpolate(value_counts.values[brackets], fraction) for brackets, fraction in located]


def _find_loo_variants(dataset: Dataset) -> KnotVariants:
    """Find the knot variants under leave-one-out.

    Removing a row whose value is at most that of rank r replaces that value with the one of rank r + 1.
    """
    keys, thresholds, knot_options = [], [], []
    for variable in get_knot_variables(dataset.formula):
        ranks, fraction = _locate_quantiles(dataset.row_count - 1, variable.basis)

        def select_entries(value_counts: ValueCounts, ranks: Array = ranks) -> Array:
            return np.cumsum(value_counts.counts).searchsorted(
                np.stack([ranks, ranks + 1]).astype(np.intp), "right"
            )

        value_counts = dataset.source.count_values(variable.key, None, select_entries)
        current, following = value_counts.values[select_entries(value_counts)]
        keys.append(variable.key)
        thresholds.append(np.unique(current[current != following]))
        knot_options.append(
            [
                _interpolate(np.where(x > current, current, following), fraction)
                for x in [*thresholds[-1], np.inf]
            ]
        )
    shape = tuple(map(len, knot_options))

    def compute_cells(block: Block) -> Array:
        return np.ravel_multi_index(
            [cuts.searchsorted(block[key]) for key, cuts in zip(keys, thresholds, strict=True)], shape
        )

    cells = dataset.reduce(lambda block: np.unique(compute_cells(block)), np.union1d)
    combinations = zip(*np.unravel_index(cells, shape), strict=True)
    knots = [
        tuple(variable_knots[i] for variable_knots, i in zip(knot_options, combination, strict=True))
        for combination in combinations
    ]
    return KnotVariants(knots, None, lambda block: cells.searchsorted(compute_cells(block)))
