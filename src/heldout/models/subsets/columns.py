"""Select design columns for least squares, from each training set's cross-products."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from heldout.data.dataset import Dataset
from heldout.design.coefficients import Coefficients, get_column_names
from heldout.design.design import Design
from heldout.design.knots import Knots, get_knot_variables
from heldout.errors import InputError
from heldout.models.base import CrossFit, Model, Setting
from heldout.models.knot_groups import KnotGroup, combine_fold_coefficients, cross_validate_by_knots
from heldout.models.least_squares.normal_equations import MAX_STABLE_VIF, CrossProducts, NormalEquations
from heldout.models.refit import declining
from heldout.models.subsets.batches import solve_training_sets
from heldout.models.subsets.fits import SubsetFit
from heldout.models.term_selection import TermSelection
from heldout.numerics import Array
from heldout.numerics.linalg.factorization import factorize_gram
from heldout.numerics.subset_search import (
    COLLINEARITY_TOL,
    NodeLimitError,
    search_backward,
    search_best,
    search_forward,
)
from heldout.parallel import Workload, map_tasks
from heldout.splits import FoldAssignment

MAX_NODE_COUNT = 10_000_000  # of one best-subset search, which is about a minute
# Beyond these limits, searches are slow enough to run separately, in parallel and under a progress bar.
_MAX_STACKED_NODE_COUNT = 300_000
_MAX_STACKED_COLUMNS = 200


@dataclass(frozen=True)
class SubsetSolver(Model):
    """Fits, for each of `sizes`, least squares on the columns that the search `method` selects."""

    sizes: tuple[int, ...] = field(kw_only=True)
    method: str = field(kw_only=True)

    def settings(self, dataset: Dataset) -> list[Setting]:
        return [Setting((("size", size),), size) for size in self.sizes]

    def fit(self, dataset: Dataset) -> SubsetFit:
        return self._solve(
            [CrossProducts.from_dataset(dataset, Design.learn(dataset, raw=True)).full_system]
        )[0]

    def shortcut(self, dataset: Dataset, folds: FoldAssignment) -> CrossFit | None:
        if folds.by_row and get_knot_variables(dataset.formula):
            return None
        return cross_validate_by_knots(
            dataset, folds, partial(self._cross_validate_knot_group, dataset, folds)
        )

    def _cross_validate_knot_group(
        self, dataset: Dataset, folds: FoldAssignment, group: KnotGroup
    ) -> CrossFit:
        design = Design.learn(dataset, group.knots, raw=True)

        def solve(knots: Knots, folds: FoldAssignment, test_folds: Sequence[int]) -> dict[int, SubsetFit]:
            sums = CrossProducts.from_dataset(dataset, design, folds)
            is_constant = _flag_nearly_constant(sums.full_system)
            # Where the held-out rows decided a column's centering, the fold's cross-products may be inaccurate.
            systems = {
                fold: sums.full_system if fold not in folds.test_folds else system
                for fold, system in zip(
                    test_folds, sums.iter_training_systems(folds, test_folds), strict=True
                )
                if not (_flag_nearly_constant(system) & ~is_constant).any()
            }
            return dict(zip(systems, self._solve(list(systems.values())), strict=True)) if systems else {}

        fits, full_fit = solve_training_sets(solve, dataset, folds, group)
        fold_fits = [fits.get(fold) for fold in group.test_folds]
        shortcut = combine_fold_coefficients(design, folds, group.test_folds, fold_fits, len(self.sizes))
        declined = [fold for fold in group.test_folds if fold not in fits]
        return declining(replace(shortcut, fit=full_fit), self, dataset, folds, declined)

    def _solve(self, systems: Sequence[NormalEquations]) -> list[SubsetFit]:
        """Search all `systems`, which share a design, as one stack. Useless columns pad them to one shape."""
        eligible, grams, targets = zip(*map(self._build_problem, systems), strict=True)
        width = max(1, *map(len, eligible))
        gram_stack = np.tile(np.eye(width), (len(systems), 1, 1))
        target_stack = np.zeros((len(systems), width))
        for index, count in enumerate(map(len, eligible)):
            gram_stack[index, :count, :count], target_stack[index, :count] = grams[index], targets[index]
        masks = self._search(gram_stack, target_stack)
        names = get_column_names(systems[0].design)
        return [
            _build_fit(system, names, [columns[mask[: len(columns)]] for mask in size_masks])
            for system, columns, size_masks in zip(systems, eligible, masks, strict=True)
        ]

    def _search(self, grams: Array, targets: Array) -> Array:
        """Return a (problems, sizes, columns) mask of the selected columns."""

        def search(max_node_count: int, grams: Array, targets: Array) -> Array:
            if self.method == "best":
                return search_best(grams, targets, np.array(self.sizes), max_node_count)
            return (search_forward if self.method == "forward" else search_backward)(
                grams, targets, np.array(self.sizes)
            )

        if len(grams) > 1 and targets.shape[1] <= _MAX_STACKED_COLUMNS:
            with suppress(NodeLimitError):
                return search(_MAX_STACKED_NODE_COUNT, grams, targets)
        problems = list(grams[:, None]), list(targets[:, None])
        try:
            return np.concatenate(
                list(map_tasks(partial(search, MAX_NODE_COUNT), *problems, workload=Workload(None)))
            )
        except NodeLimitError:
            raise InputError(
                f"subset with method=best needs more than {MAX_NODE_COUNT:,} steps on these {targets.shape[1]} "
                "columns, because many subsets fit about equally well. Use method=forward, or smaller sizes."
            ) from None

    def _build_problem(self, system: NormalEquations) -> tuple[Array, Array, Array]:
        """Return the columns that can be selected, with their scaled cross-products net of the intercept."""
        # Backward elimination would first drop the collinear columns, at no cost.
        columns = system.factor.active_columns if self.method == "backward" else system.columns
        gram, target = system.gram, system.target
        if system.design.layout.formula.intercept:
            gram, target = (
                gram - np.outer(gram[0] / gram[0, 0], gram[0]),
                target - gram[0] * target[0] / gram[0, 0],
            )
        squares = system.gram.diagonal()
        columns = columns[gram.diagonal()[columns] > COLLINEARITY_TOL * squares[columns]]
        scales = squares[columns] ** -0.5
        return columns, gram[columns[:, None], columns] * scales * scales[:, None], target[columns] * scales


def _flag_nearly_constant(system: NormalEquations) -> Array:
    """Return a mask of the nonzero numeric columns whose variance is small beside their mean."""
    gram = system.gram[:, : 1 + system.design.layout.numeric_column_count]
    return gram[0] ** 2 > (1 - 1 / MAX_STABLE_VIF) * gram[0, 0] * gram.diagonal()


def _build_fit(system: NormalEquations, names: Sequence[str], subsets: Sequence[Array]) -> SubsetFit:
    """Fit the intercept, if there is one, and each of `subsets`."""
    intercept, slopes = system.columns[system.columns == 0], system.columns[system.columns > 0]
    values, is_selected = np.zeros((len(subsets), len(names))), np.zeros((len(subsets), len(names)), bool)
    for index, columns in enumerate(subsets):
        factor = factorize_gram(system.gram, np.concatenate([intercept, columns]))
        values[index], is_selected[index, factor.active_columns] = factor.solve(system.target), True
    values[:, 0] += system.center
    return SubsetFit(
        Coefficients(system.design, values, system.level_weights),
        None if system.total_squares is None else system,
        system.columns,
        system.columns[:0],
        np.full(len(subsets), len(system.columns)),
        is_selected.sum(axis=1),
        selected=TermSelection([names[column] for column in slopes.tolist()], is_selected[:, slopes]),
    )
