"""Least squares under many weightings of the same rows, computed with one matrix product."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from heldout.numerics import Array

MAX_COLUMN_COUNT = 100  # the number of pairwise products is quadratic in this
_BLOCK_ROW_COUNT = 1024
_MAX_CACHED_CELL_COUNT = 25_000_000
_MIN_EIGENVALUE = 1e-5  # smallest fraction of a direction's sum of squares that a weighting may retain


@dataclass(frozen=True, eq=False)
class ReweightedLeastSquares:
    """A least-squares problem with cached pairwise column products, to solve under many weightings."""

    columns: Array  # (p + 1, rows): the predictors, then the response
    cached_products: Sequence[Array]  # for the leading blocks that fit in the cache

    @staticmethod
    def from_columns(columns: Array) -> "ReweightedLeastSquares":
        cached_row_count = min(columns.shape[1], 2 * _MAX_CACHED_CELL_COUNT // len(columns) ** 2)
        return ReweightedLeastSquares(
            columns,
            [
                _multiply_column_pairs(columns, start)
                for start in range(0, cached_row_count, _BLOCK_ROW_COUNT)
            ],
        )

    def compute_cross_products(self, weights: Array) -> Array:
        """Return the cross-products of `columns` under every row of `weights`."""
        column_count = len(self.columns)
        row_indices, column_indices = np.triu_indices(column_count)
        sums = np.zeros((len(weights), len(row_indices)))
        for block_index, start in enumerate(range(0, weights.shape[1], _BLOCK_ROW_COUNT)):
            products = (
                self.cached_products[block_index]
                if block_index < len(self.cached_products)
                else _multiply_column_pairs(self.columns, start)
            )
            sums += np.dot(weights[:, start : start + _BLOCK_ROW_COUNT].astype(float), products.T)
        systems = np.empty((len(weights), column_count, column_count))
        systems[:, row_indices, column_indices] = systems[:, column_indices, row_indices] = sums
        return systems

    def solve(self, weights: Array) -> tuple[Array, Array, Array]:
        """Return the coefficients, Gram matrices and a mask of well-conditioned fits, for orthonormal predictors."""
        systems = self.compute_cross_products(weights)
        grams, targets = systems[:, :-1, :-1], systems[:, :-1, -1:]
        is_well_conditioned = np.linalg.eigvalsh(grams)[:, 0] > _MIN_EIGENVALUE
        grams[~is_well_conditioned] = np.eye(grams.shape[1])
        return np.linalg.solve(grams, targets)[..., 0], grams, is_well_conditioned


def _multiply_column_pairs(columns: Array, start: int) -> Array:
    """Return the elementwise products of all pairs of `columns` for the block of rows from `start`."""
    block = columns[:, start : start + _BLOCK_ROW_COUNT]
    column_count = len(block)
    products = np.empty((column_count * (column_count + 1) // 2, block.shape[1]))
    for i, output in enumerate(np.split(products, np.arange(column_count, 1, -1).cumsum())):
        np.multiply(block[i], block[i:], out=output)
    return products
