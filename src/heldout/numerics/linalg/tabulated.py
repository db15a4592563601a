"""A design matrix stored as integer codes into small tables, so that its products cost little per row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import combinations
from typing import Any

import numpy as np

from heldout.caching import cached_property
from heldout.numerics import Array
from heldout.numerics.linalg.bordered import BorderedMatrix

_GATHER_CELL_COUNT = 40_000  # gathered rows of a table stay in cache
_MAX_GATHERED_ROWS = 140_000  # more weights leave the cache, and their sort order takes much memory


@dataclass(frozen=True, eq=False)
class Cells:
    """A partition of rows into `count` cells. It caches its sort order, so that many matrices can share it."""

    codes: Array
    count: int
    _sorted_codes: dict["Cells", Array] = field(default_factory=dict, init=False)

    @staticmethod
    def from_codes(codes: Array, count: int) -> "Cells":
        """Store many `codes` in the smallest type, and otherwise in the one that indexes fastest."""
        dtype = np.min_scalar_type(count) if len(codes) > _MAX_GATHERED_ROWS else np.intp
        return Cells(codes.astype(dtype, copy=False), count)

    @cached_property
    def order(self) -> Array:
        """The row indices, sorted by cell."""
        return self.codes.astype(np.min_scalar_type(self.count)).argsort(kind="stable")

    @cached_property
    def _indicators(self) -> Any:
        """The (cells, rows) sparse matrix, whose product is faster than `bincount`."""
        boundaries = np.append(0, np.bincount(self.codes, minlength=self.count).cumsum()).astype(np.int32)
        return _make_sparse(
            np.ones(len(self.codes)), self.order.astype(np.int32), boundaries, len(self.codes)
        )

    def sum(self, weights: Array) -> Array:
        if len(weights) > _MAX_GATHERED_ROWS:
            return np.bincount(self.codes, weights, self.count)
        return self._indicators @ weights

    def find_representatives(self) -> Array:
        """Return the index of one row in each cell."""
        row_indices = np.zeros(self.count, np.intp)
        row_indices[self.codes] = np.arange(len(self.codes))
        return row_indices

    def cross_tabulate(self, other: "Cells", sorted_weights: Array) -> Any:
        """Return the sparse sums by cell of `self` and of `other`, with duplicates, of weights in `order`."""
        if other not in self._sorted_codes:
            self._sorted_codes[other] = other.codes[self.order].astype(np.int32)
        return _make_sparse(sorted_weights, self._sorted_codes[other], self._indicators.indptr, other.count)


def _make_sparse(values: Array, columns: Array, boundaries: Array, column_count: int) -> Any:
    from scipy.sparse import csr_array

    return csr_array((values, columns, boundaries), (len(boundaries) - 1, column_count))


@dataclass(frozen=True, eq=False)
class Part:
    """Some `columns` of a matrix: each row is its cell's row of `table`, times its entry of `scales`."""

    columns: Array
    cells: Cells
    table: Array | None = None  # (cells, columns); None is the identity
    scales: Array | None = None

    def scale(self, values: Array) -> Array:
        return values if self.scales is None else values * self.scales

    def expand(self, coefficients: Array) -> Array:
        """Map values by column, on the first axis, to values by cell."""
        return coefficients if self.table is None else self.table @ coefficients

    def contract(self, sums: Array) -> Array:
        """Map values by cell, on the first axis, to values by column."""
        return sums if self.table is None else self.table.T @ sums


@dataclass(frozen=True, eq=False)
class TabulatedMatrix:
    """The columns from `dense_count` on, if any, are the indicators of the last part."""

    parts: Sequence[Part]
    column_count: int
    dense_count: int

    def matvec(self, coefficients: Array) -> Array:
        """Return Xβ for one β, keeping any leading axes of length 1."""
        result = np.zeros(len(self.parts[0].cells.codes))
        for part in self.parts:
            result += part.scale(
                part.expand(coefficients.ravel()[part.columns]).take(part.cells.codes, mode="clip")
            )
        return result.reshape(*coefficients.shape[:-1], -1)

    def rmatvec(self, vector: Array) -> Array:
        """Return Xᵀv."""
        result = np.zeros(self.column_count)
        for part in self.parts:
            result[part.columns] = part.contract(part.cells.sum(part.scale(vector)))
        return result

    def compute_gram(self, weights: Array) -> BorderedMatrix:
        """Return XᵀWX for nonnegative `weights`."""
        panel, diagonal = np.zeros((self.column_count, self.dense_count)), np.zeros(self.column_count)
        for part in self.parts:
            sums = part.cells.sum(part.scale(part.scale(weights)))
            if part.table is None:
                diagonal[part.columns] = sums
            else:
                scaled = part.table * np.sqrt(sums)[:, None]
                panel[np.ix_(part.columns, part.columns)] = scaled.T @ scaled
        np.einsum("ii->i", panel[: self.dense_count])[:] += diagonal[: self.dense_count]
        sort_weights = lru_cache(1)(lambda part: part.scale(weights).take(part.cells.order, mode="clip"))
        for wide, narrow in self._list_pairs():
            sorted_weights = sort_weights(wide)
            if narrow.scales is not None:
                sorted_weights = sorted_weights * narrow.scales[wide.cells.order]
            sums = wide.cells.cross_tabulate(narrow.cells, sorted_weights)
            products = wide.contract(sums.toarray() if narrow.table is None else sums @ narrow.table)
            for first, second, block in ((wide, narrow, products), (narrow, wide, products.T)):
                if second.columns[0] < self.dense_count:
                    panel[np.ix_(first.columns, second.columns)] = block
        return BorderedMatrix(panel, diagonal[self.dense_count :])

    def evaluate_quadratic_form(self, form: BorderedMatrix) -> Array:
        """Return xᵀAx for each row x."""
        result, diagonal = np.zeros(len(self.parts[0].cells.codes)), form.get_full_diagonal()
        for wide, narrow in self._list_pairs():
            block = (
                form.panel[np.ix_(wide.columns, narrow.columns)]
                if narrow.columns[0] < self.dense_count
                else form.panel[np.ix_(narrow.columns, wide.columns)].T
            )
            result += wide.scale(narrow.scale(_multiply_rows(wide.expand(block), wide.cells.codes, narrow)))
        result *= 2
        for part in self.parts:
            by_cell = diagonal[part.columns]
            if part.table is not None:
                by_cell = np.vecdot(part.expand(form.panel[np.ix_(part.columns, part.columns)]), part.table)
            result += part.scale(part.scale(by_cell.take(part.cells.codes, mode="clip")))
        return result

    def _list_pairs(self) -> list[tuple[Part, Part]]:
        """Return each pair of parts. The work per row is proportional to the second's number of columns."""
        return list(
            combinations(sorted(self.parts, key=lambda part: (part.table is not None, -len(part.columns))), 2)
        )


def _multiply_rows(table: Array, codes: Array, part: Part) -> Array:
    """Return the dot product of `table[codes]` with `part`, row by row and before its scales."""
    if part.table is None:
        return table[codes, part.cells.codes]
    result, step = np.empty(len(codes)), 1 + _GATHER_CELL_COUNT // table.shape[1]
    for rows in (slice(start, start + step) for start in range(0, len(codes), step)):
        left = table.take(codes[rows], 0, mode="clip")
        right = part.table.take(part.cells.codes[rows], 0, mode="clip")
        np.einsum("ij,ij->i", left, right, out=result[rows])
    return result
