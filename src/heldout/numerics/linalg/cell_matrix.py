"""Faster products with a design whose factors have few distinct combinations of levels, called cells."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from heldout.numerics import Array
from heldout.numerics.linalg.matrix import DesignMatrix

_MIN_ROWS_PER_CELL = 4


@dataclass(frozen=True, eq=False)
class CellMatrix:
    """A design as its leading numeric columns, plus its other columns evaluated once for each cell."""

    numeric: Array  # (columns, rows); they follow the intercept
    cells: DesignMatrix  # one row for each cell, with zeros in the numeric columns
    cell_ids: Array
    membership: Any  # the sparse (cells, rows) matrix that sums over each cell

    @staticmethod
    def from_matrix(x: DesignMatrix, numeric_count: int, cell_keys: Array) -> "CellMatrix | None":
        """Compress `x`, in which equal `cell_keys` mean equal non-numeric columns. Return None if cells are many."""
        from scipy.sparse import csc_array

        _, first_rows, cell_ids = np.unique(cell_keys, return_index=True, return_inverse=True)
        if len(first_rows) * _MIN_ROWS_PER_CELL > len(x):
            return None
        cells = x.take(first_rows)
        cells.dense[:, :numeric_count] = 0
        membership = csc_array((np.ones(len(x)), cell_ids, np.arange(len(x) + 1)), (len(cells), len(x)))
        return CellMatrix(np.ascontiguousarray(x.dense[:, :numeric_count].T), cells, cell_ids, membership)

    def matvec(self, coefficients: Array) -> Array:
        """Return Xβ for every β along the last axis: shape (..., columns) gives (..., rows)."""
        flat = coefficients.reshape(-1, coefficients.shape[-1])
        result = flat[:, 1 : 1 + len(self.numeric)] @ self.numeric
        for row, cell_values in zip(result, self.cells.matvec(flat), strict=True):
            row += cell_values.take(self.cell_ids, mode="clip")
        return result.reshape(*coefficients.shape[:-1], -1)

    def rmatvec(self, vectors: Array) -> Array:
        """Return Xᵀv for every v along the last axis: shape (..., rows) gives (..., columns)."""
        flat = vectors.reshape(-1, vectors.shape[-1])
        result = self.cells.rmatvec(np.array([self.membership @ vector for vector in flat]))
        result[:, 1 : 1 + len(self.numeric)] = np.dot(flat, self.numeric.T)
        return result.reshape(*vectors.shape[:-1], -1)
