"""Compute every fold's cross-products in one pass, and form each fold's normal equations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.data.fold_ids import sort_by_fold
from heldout.design.aliasing import resolve_aliasing
from heldout.design.coefficients import Coefficients, get_column_names
from heldout.design.design import Design, LevelWeights
from heldout.models.base import FitWarning
from heldout.numerics import Array
from heldout.numerics.linalg.factorization import (
    ROUNDING_TOL,
    CholeskyFactor,
    factorize_gram,
    factorize_gram_batch,
)
from heldout.numerics.linalg.matrix import GramBlocks
from heldout.parallel import map_tasks
from heldout.splits import FoldAssignment

Solved = TypeVar("Solved")

MAX_STABLE_VIF = 1e5  # cross-products lose about this factor of accuracy at this variance inflation
_MAX_STACKED_COLUMNS = 30  # up to this, call overhead exceeds the arithmetic

COLLINEAR_WARNING = "Constant or collinear in some training rows, and so without a coefficient there: {}."
UNSEEN_LEVEL_WARNING = "Levels that some training rows lack get their factor's average effect there: {}."


@dataclass(frozen=True, eq=False)
class NormalEquations:
    """XᵀWX and XᵀW(y − offset − center) over a training set."""

    design: Design
    gram: Array
    target: Array
    center: float
    level_weights: LevelWeights
    total_squares: float | None = None  # Σ w·(y − offset − center)²; None for a fold of k-fold

    def compute_rss(self, values: Array) -> Array | None:
        """Return Σ w·r² for each row of coefficients in `values`, or None if cancellation would be too large."""
        if self.total_squares is None:
            return None
        values = values - self.center * np.eye(1, len(self.gram))
        rss = self.total_squares + np.vecdot(values, values @ self.gram - 2 * self.target)
        magnitudes = self.total_squares + np.square(np.abs(values) @ np.sqrt(self.gram.diagonal()))
        return rss if (magnitudes < 1e4 * rss).all() else None

    @cached_property
    def columns(self) -> Array:
        return self.design.layout.select_columns(self.level_weights)

    @cached_property
    def factor(self) -> CholeskyFactor:
        return factorize_gram(self.gram, self.columns)

    @cached_property
    def dropped_columns(self) -> Array:
        active_columns = self.factor.active_columns
        return (
            active_columns[:0]
            if len(active_columns) == len(self.columns)
            else self.columns[~np.isin(self.columns, active_columns)]
        )

    def make_coefficients(self, values: Array) -> Coefficients:
        """Return the coefficients of an unpenalised fit to these rows."""
        return Coefficients(self.design, values, self.level_weights, self.resolve_aliases(values))

    def resolve_aliases(self, values: Array, ignored: Array | None = None) -> Array | None:
        """Return coefficients with the same fit as `values` that predict by the coarser terms; None if they do.

        `ignored` is a mask of the indicator columns whose coefficients mean nothing, being infinite.
        """
        layout, degrees = self.design.layout, self.design.layout.formula.degrees
        if not (len(self.dropped_columns) and layout.factors):
            return None
        resolve = partial(
            resolve_aliasing,
            layout=layout,
            gram=self.gram,
            factor=self.factor,
            level_weights=self.level_weights,
            ignored=ignored,
        )
        path_columns = self.columns[len(self.columns) - degrees[-1] :] if degrees else self.columns[:0]
        if not np.isin(path_columns, self.dropped_columns).any():
            return resolve(values, unused=path_columns[:0])
        return np.array(
            [resolve(row, unused=path_columns[degree:]) for row, degree in zip(values, degrees, strict=True)]
        )

    @property
    def ambiguous_columns(self) -> list[int]:
        """The dropped columns whose collinearity cannot be confirmed from cross-products alone."""
        if not len(self.dropped_columns):
            return []
        layout, empty = self.design.layout, self.gram.diagonal()[self.dropped_columns] == 0
        is_empty_non_numeric = empty & (self.dropped_columns > layout.numeric_column_count)
        return self.dropped_columns[
            ~is_empty_non_numeric & ~layout.indicator_mask[self.dropped_columns]
        ].tolist()

    @property
    def max_vif(self) -> float:
        """The largest variance inflation factor, ignoring indicator columns."""
        factor = self.factor
        if factor.condition <= MAX_STABLE_VIF:
            return factor.condition
        return float(
            factor.variance_inflation[
                (factor.active_columns > 0) & ~self.design.layout.indicator_mask[factor.active_columns]
            ].max(initial=1)
        )

    @property
    def is_stable(self) -> bool:
        """Whether the system is accurate without whitening the numeric columns."""
        design, numeric_count = self.design, self.design.layout.numeric_column_count
        if design.whitening is not None or not numeric_count:
            return True
        squares = self.gram.diagonal()[: 1 + numeric_count]
        noise = 0 if design.shift is None else squares[0] * (ROUNDING_TOL * design.shift) ** 2
        if ((squares[1:] > 0) & (squares[1:] < noise)).any():
            return False
        return self.max_vif <= MAX_STABLE_VIF and not any(
            j <= numeric_count and squares[j] > 0 for j in self.ambiguous_columns
        )

    def is_as_accurate_as(self, full_system: "NormalEquations") -> bool:
        """Return whether this fold, solved on the design of `full_system`, is as accurate as its refit."""
        return self.ambiguous_columns == full_system.ambiguous_columns and self.max_vif <= max(
            MAX_STABLE_VIF, 100 * full_system.max_vif
        )


@dataclass(frozen=True, eq=False)
class CrossProducts:
    """The sums that form the normal equations, for each fold."""

    design: Design
    products: GramBlocks
    center: float
    level_weights: LevelWeights
    total_squares: float
    fold_squares: Array | None = None  # only for a validation set, which reports its own fit's training error

    @staticmethod
    def from_dataset(
        dataset: Dataset, design: Design, folds: FoldAssignment | None = None
    ) -> "CrossProducts":
        """Compute the cross-products on `design` in one pass, by fold if `folds` is given."""
        fold_count = folds.fold_count if folds else 1
        sample = dataset.source.sample().take(slice(0, 64))
        center = (
            float(np.sort(subtract_offset(design, sample))[len(sample) // 2])
            if dataset.formula.intercept
            else 0.0
        )

        def kernel(block: Block) -> tuple[GramBlocks, LevelWeights, float, Array | None]:
            if folds and (block.matrix is None or design.transforms):  # array rows are cheap to select later
                block = sort_by_fold(block, folds.assign)[0]
            fold_ids = folds.assign(block) if folds else None
            z = subtract_offset(design, block) - center
            weighted = z if block.w is None else z * block.w
            products = design.get_matrix(block).compute_cross_products(
                block.w, weighted, fold_ids, fold_count
            )
            level_weights = design.sum_level_weights(block, fold_ids, fold_count)
            total = float(np.dot(z, weighted))
            if fold_ids is None or not (folds and folds.is_validation_set):
                return products, level_weights, total, None
            return products, level_weights, total, np.bincount(fold_ids, z * weighted, fold_count)

        products, level_weights, total, fold_squares = dataset.reduce(
            kernel, column_count=design.dense_column_count
        )
        return CrossProducts(design, products, center, level_weights, total, fold_squares)

    @staticmethod
    def compute_stable(
        dataset: Dataset, design: Design, folds: FoldAssignment | None = None
    ) -> "CrossProducts":
        """Compute the cross-products as `from_dataset` does, whitening the design if it is ill-conditioned."""
        sums = CrossProducts.from_dataset(dataset, design, folds)
        return (
            sums
            if sums.full_system.is_stable
            else CrossProducts.from_dataset(dataset, design.whiten(dataset), folds)
        )

    @cached_property
    def full_system(self) -> NormalEquations:
        summed = self._apply(
            lambda fold_sums: fold_sums if len(fold_sums) == 1 else fold_sums.sum(axis=0, keepdims=True)
        )
        return replace(summed.get_system(0), total_squares=self.total_squares)

    def iter_training_systems(
        self, folds: FoldAssignment, test_folds: Sequence[int]
    ) -> Iterator[NormalEquations]:
        return map(self._apply(folds.sum_training_folds).get_system, test_folds)

    def solve_folds(
        self, solve: Callable[[NormalEquations], Solved], folds: FoldAssignment, test_folds: Sequence[int]
    ) -> list[Solved]:
        """Apply `solve` to each fold's training system. Small systems are GIL-bound, so they are not threaded."""
        training = self._apply(folds.sum_training_folds)
        map_folds = map_tasks if self.design.layout.column_count > 100 else map
        return list(map_folds(lambda fold: solve(training.get_system(fold)), test_folds))

    def factorize_stacked(
        self, folds: FoldAssignment, test_folds: Sequence[int]
    ) -> tuple[CholeskyFactor, Array] | None:
        """Return the folds' stacked factors and targets, or None unless all are small, stable and of full rank."""
        full_system = self.full_system
        if (
            self.design.layout.column_count > _MAX_STACKED_COLUMNS
            or self.products.pairs
            or len(full_system.dropped_columns)
            or not len(full_system.columns)
        ):
            return None
        training, fold_indices = self._apply(folds.sum_training_folds), list(test_folds)
        if not all(weights[fold_indices].all() for weights in training.level_weights.values()):
            return None
        factor = factorize_gram_batch(training.products.dense[fold_indices], full_system.columns)
        return (
            (factor, training.products.target[fold_indices])
            if factor and factor.condition <= MAX_STABLE_VIF
            else None
        )

    def _apply(self, function: Callable[[Array], Array]) -> "CrossProducts":
        weights = {variable: function(fold_weights) for variable, fold_weights in self.level_weights.items()}
        squares = None if self.fold_squares is None else function(self.fold_squares)
        return replace(
            self, products=self.products.apply(function), level_weights=weights, fold_squares=squares
        )

    def get_system(self, fold_id: int) -> NormalEquations:
        weights = {variable: fold_weights[fold_id] for variable, fold_weights in self.level_weights.items()}
        return NormalEquations(
            self.design,
            self.products.assemble_gram(fold_id),
            self.products.target[fold_id],
            self.center,
            weights,
            None if self.fold_squares is None else float(self.fold_squares[fold_id]),
        )


def subtract_offset(design: Design, block: Block) -> Array:
    """Return the response of `block` minus any offset."""
    offset = design.compute_offset(block)
    return block.y if offset is None else block.y - offset


def make_design_warnings(
    design: Design, dropped_columns: Array, absent_levels: Sequence[str]
) -> list[FitWarning]:
    """Return the warnings for `dropped_columns` and `absent_levels`."""
    names = get_column_names(design) if len(dropped_columns) else []
    return [
        *(FitWarning(COLLINEAR_WARNING, names[j]) for j in dropped_columns),
        *(FitWarning(UNSEEN_LEVEL_WARNING, level) for level in absent_levels),
    ]
