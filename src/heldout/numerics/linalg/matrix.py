"""A block of the design matrix: an intercept, dense columns, then factors stored as integer codes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np

from heldout.caching import cached_property
from heldout.numerics import Array
from heldout.numerics.grouping import GroupRuns

_CHUNK_CELL_COUNT = 150_000  # a chunk of rows stays in the CPU's cache between the products that read it


class CodedColumns(NamedTuple):
    """`size` columns from index `start`. Row i is nonzero only in column `codes[i]`: `values[i]`, or 1."""

    codes: Array
    values: Array | None
    start: int
    size: int


class GramBlocks(NamedTuple):
    """The blocks of XᵀWX, and Xᵀz, with a leading axis over row groups. They are additive over rows."""

    dense: Array  # intercept and dense columns × themselves
    mixed: Array  # coded columns × intercept and dense columns
    pairs: dict[tuple[int, int], Array]  # coded × coded, keyed by starts; a vector is a diagonal
    target: Array

    def apply(self, function: Callable[[Array], Array]) -> "GramBlocks":
        pairs = {starts: function(table) for starts, table in self.pairs.items()}
        return GramBlocks(function(self.dense), function(self.mixed), pairs, function(self.target))

    def assemble_gram(self, group_id: int = 0) -> Array:
        """Return XᵀWX of the row group `group_id` as a dense matrix."""
        if not self.pairs:
            return self.dense[group_id]
        dense_count, column_count = self.dense.shape[1], self.target.shape[1]
        gram = np.empty((column_count, column_count))
        gram[:dense_count, :dense_count] = self.dense[group_id]
        gram[dense_count:, :dense_count] = self.mixed[group_id]
        gram[:dense_count, dense_count:] = self.mixed[group_id].T
        for (a, b), tables in self.pairs.items():
            table = tables[group_id] if tables.ndim == 3 else np.diag(tables[group_id])
            row_slice, column_slice = slice(a, a + table.shape[0]), slice(b, b + table.shape[1])
            gram[row_slice, column_slice], gram[column_slice, row_slice] = table, table.T
        return gram


def _multiply_optional(*vectors: Array | None) -> Array | None:
    """Return the elementwise product of the `vectors` that are not None, or None if all are."""
    result = None
    for vector in vectors:
        if vector is not None:
            result = vector if result is None else result * vector
    return result


def multiply_columnwise(factors: Iterable[Array]) -> Array:
    """Return the Khatri-Rao product: every product of one row from each of `factors`, the last varying fastest."""
    return reduce(lambda a, b: (a[:, None] * b).reshape(len(a) * len(b), b.shape[-1]), factors)


def take_rows(dense: Array, index: Array) -> Array:
    """Return the rows `index` of `dense`, without a bounds check, which would cost a copy."""
    if dense.flags.c_contiguous:
        return dense.take(index, 0, mode="clip")
    return dense.T.take(index, 1, mode="clip").T


def _make_contiguous(dense: Array) -> Array:
    return dense if dense.flags.c_contiguous else np.asfortranarray(dense)


@dataclass(frozen=True, eq=False)
class DesignMatrix:
    """A design matrix with an implicit intercept, `dense` columns and `coded` indicator columns."""

    dense: Array  # rows × columns, in C or Fortran order
    coded: tuple[CodedColumns, ...] = ()

    def __len__(self) -> int:
        return len(self.dense)

    @property
    def dense_count(self) -> int:
        """The number of dense columns, including the intercept."""
        return 1 + self.dense.shape[1]

    @property
    def column_count(self) -> int:
        return self.dense_count + sum(term.size for term in self.coded)

    def take(self, index: Array) -> "DesignMatrix":
        terms = (
            term._replace(codes=term.codes[index], values=None if term.values is None else term.values[index])
            for term in self.coded
        )
        return DesignMatrix(take_rows(self.dense, index), tuple(terms))

    @cached_property
    def _sparse(self) -> Any:
        from scipy.sparse import csr_array

        shape = (len(self), len(self.coded))
        columns, values = np.empty(shape, np.int32), np.ones(shape)
        for i, term in enumerate(self.coded):
            columns[:, i] = term.codes + (term.start - self.dense_count)
            if term.values is not None:
                values[:, i] = term.values
        starts = np.arange(0, columns.size + 1, shape[1], dtype=np.int32)
        return csr_array(
            (values.ravel(), columns.ravel(), starts), (len(self), self.column_count - self.dense_count)
        )

    def to_array(self, *extra_columns: Array) -> Array:
        """Return all columns and `extra_columns` as a dense array, for methods that need more than XᵀWX."""
        coded = [self._sparse.toarray()] if self.coded else []
        return np.column_stack([np.ones(len(self)), self.dense, *coded, *extra_columns])

    def square_entries(self) -> "DesignMatrix":
        """Return the elementwise square."""
        terms = (term._replace(values=_multiply_optional(term.values, term.values)) for term in self.coded)
        return DesignMatrix(np.square(self.dense), tuple(terms))

    def compute_squared_norms(self) -> Array:
        """Return the squared norm of every row, excluding the intercept."""
        squared_norms = np.einsum("ij,ij->i", self.dense, self.dense)
        for term in self.coded:
            squared_norms += 1 if term.values is None else np.square(term.values)
        return squared_norms

    def _split_rows(self, rows: slice) -> list[slice]:
        """Split `rows` into chunks that fit the cache, yet amortize adding up their cross-products."""
        row_count, column_count = rows.stop - rows.start, self.dense.shape[1] + 1
        if row_count * column_count < 2 * _CHUNK_CELL_COUNT:
            return [rows]
        step = 1 + row_count // max(row_count // max(_CHUNK_CELL_COUNT // column_count, 32 * column_count), 1)
        return [slice(start, min(start + step, rows.stop)) for start in range(rows.start, rows.stop, step)]

    def compute_projection_norms(self, directions: Array) -> Array:
        """Return ‖Dx‖² for every row x, where D has the rows `directions`."""
        if self.coded or not self.dense.flags.c_contiguous:
            z = self.matvec(directions)
            return np.einsum("ji,ji->i", z, z)
        norms = np.empty(len(self))
        is_constant = ~directions[:, 1:].any(axis=1)  # the intercept's direction needs no product
        slopes, intercepts = directions[~is_constant, 1:].T.copy(), directions[~is_constant, 0]
        for chunk in self._split_rows(slice(0, len(self))):
            z = np.dot(self.dense[chunk], slopes)
            z += intercepts
            np.einsum("ij,ij->i", z, z, out=norms[chunk])
        return norms + np.square(directions[is_constant, 0]).sum()

    def matvec(self, coefficients: Array) -> Array:
        """Return Xβ for every β along the last axis: shape (..., columns) gives (..., rows)."""
        flat = coefficients.reshape(-1, coefficients.shape[-1])
        result = np.dot(flat[:, 1 : self.dense_count], self.dense.T)
        result += flat[:, :1]
        if self.coded:
            result += (self._sparse @ flat[:, self.dense_count :].T).T
        return result.reshape(*coefficients.shape[:-1], len(self))

    def matvec_by_group(self, coefficients: Array, group_ids: Array) -> Array:
        """Return xᵢᵀβ for every row i, with β = `coefficients[group_ids[i]]`."""
        group_ids = group_ids.astype(np.intp)
        slopes = np.ascontiguousarray(coefficients[:, 1 : self.dense_count])
        result = coefficients[:, 0].take(group_ids)
        step = 1 + 250_000 // self.dense_count  # chunks fit the cache
        for segment in (slice(start, start + step) for start in range(0, len(self), step)):
            if self.dense.flags.c_contiguous:
                result[segment] += np.einsum(
                    "ij,ij->i", self.dense[segment], slopes.take(group_ids[segment], 0, mode="clip")
                )
            else:
                result[segment] += np.einsum(
                    "ji,ji->i", self.dense[segment].T, slopes.T.take(group_ids[segment], 1, mode="clip")
                )
        for term in self.coded:
            selected = coefficients.ravel().take(group_ids * self.column_count + term.start + term.codes)
            result += selected if term.values is None else selected * term.values
        return result

    def matmat_by_group(self, coefficients: Array, group_ids: Array) -> Array:
        """Apply `matvec_by_group` to several βs per group: shape (groups, βs, columns) gives (βs, rows)."""
        if coefficients.shape[1] <= 2:  # too few βs to amortize sorting the rows
            return np.array([self.matvec_by_group(beta, group_ids) for beta in coefficients.swapaxes(0, 1)])
        runs, result = GroupRuns.from_ids(group_ids), np.empty((coefficients.shape[1], len(self)))
        sorted_matrix = self if runs.order is None else self.take(runs.order)
        for i, segment in runs.iter_slices():
            np.matmul(
                coefficients[i, :, 1 : self.dense_count],
                sorted_matrix.dense[segment].T,
                out=result[:, segment],
            )
            result[:, segment] += coefficients[i, :, :1]
            for term in sorted_matrix.coded:
                selected = coefficients[i].take(term.start + term.codes[segment], axis=1)
                result[:, segment] += selected if term.values is None else selected * term.values[segment]
        return runs.unsort_values(result)

    def rmatvec(self, vectors: Array) -> Array:
        """Return Xᵀv for every v along the last axis: shape (..., rows) gives (..., columns)."""
        flat = vectors.reshape(-1, len(self))
        products = [flat.sum(axis=1, keepdims=True), np.dot(flat, self.dense)]
        if self.coded:
            products.append((self._sparse.T @ flat.T).T)
        return np.hstack(products).reshape(*vectors.shape[:-1], self.column_count)

    def compute_cross_products(
        self, w: Array | None, z: Array, group_ids: Array | None = None, group_count: int = 1
    ) -> GramBlocks:
        """Return XᵀWX and Xᵀz over the rows of every group in `range(group_count)`."""
        dense_count = self.dense_count
        runs = GroupRuns(None, [0], [0, len(self)]) if group_ids is None else GroupRuns.from_ids(group_ids)
        weights_and_z = np.array([np.ones(len(self)) if w is None else w, z])
        dense = np.zeros((group_count, dense_count, dense_count))
        target = np.zeros((group_count, self.column_count))
        sorted_wz = runs.sort_values(weights_and_z)
        has_negative_weights = w is not None and w.min(initial=0) < 0
        sqrt_weights = None if w is None or has_negative_weights else np.sqrt(sorted_wz[0])[:, None]
        if len(self):
            sums = np.add.reduceat(sorted_wz, runs.bounds[:-1], axis=1)
            dense[runs.group_ids, 0, 0], target[runs.group_ids, 0] = sums
        # Unlike @, dot releases the GIL for small results, but it needs contiguous rows.
        chunks = ((i, chunk) for i, run in runs.iter_slices() for chunk in self._split_rows(run))
        for group_id, segment in chunks:
            x = (
                _make_contiguous(self.dense[segment])
                if runs.order is None
                else take_rows(self.dense, runs.order[segment])
            )
            dense[group_id, 0, 1:] += sorted_wz[0, segment].dot(x)
            target[group_id, 1:dense_count] += sorted_wz[1, segment].dot(x)
            if sqrt_weights is not None:
                x = x * sqrt_weights[segment]
            dense[group_id, 1:, 1:] += x.T.dot(x * sorted_wz[0, segment, None] if has_negative_weights else x)
        dense[:, 1:, 0] = dense[:, 0, 1:]
        if not self.coded:
            return GramBlocks(dense, np.zeros((group_count, 0, dense_count)), {}, target)
        mixed = self._compute_mixed_products(weights_and_z, group_ids, group_count)
        target[:, dense_count:] = mixed[:, :, -1]
        return GramBlocks(
            dense, mixed[:, :, :-1], self._compute_pair_products(w, group_ids, group_count), target
        )

    def _compute_mixed_products(
        self, weights_and_z: Array, group_ids: Array | None, group_count: int
    ) -> Array:
        """Return the products of the coded columns with the weighted dense columns and with z, per group."""
        columns = np.empty((self.dense_count + 1, len(self)))
        columns[0], columns[-1] = weights_and_z
        np.multiply(self.dense.T, weights_and_z[0], out=columns[1:-1])
        sparse, coded_count = self._sparse, self.column_count - self.dense_count
        if group_ids is not None:
            group_indices = sparse.indices + np.repeat(
                group_ids.astype(np.int32) * coded_count, len(self.coded)
            )
            sparse = type(sparse)(
                (sparse.data, group_indices, sparse.indptr), (len(self), group_count * coded_count)
            )
        return (sparse.T @ columns.T).reshape(group_count, coded_count, self.dense_count + 1)

    def _compute_pair_products(
        self, w: Array | None, group_ids: Array | None, group_count: int
    ) -> dict[tuple[int, int], Array]:
        """Return the weighted cross-tabulation of every pair of coded terms, per group."""
        pairs = {}
        for i, a in enumerate(self.coded):
            row_codes = a.codes if group_ids is None else group_ids.astype(np.intp) * a.size + a.codes
            for b in self.coded[i:]:
                is_diagonal = a.codes is b.codes
                shape = (group_count, a.size) if is_diagonal else (group_count, a.size, b.size)
                flat_indices = row_codes if is_diagonal else row_codes * b.size + b.codes
                sums = np.bincount(
                    flat_indices, _multiply_optional(w, a.values, b.values), int(np.prod(shape))
                )
                pairs[a.start, b.start] = sums.reshape(shape).astype(float, copy=False)
        return pairs

    def evaluate_quadratic_form(self, form: Array) -> Array:
        """Return xᵀAx for every row x, where A is the symmetric matrix `form`."""
        dense_count = self.dense_count
        partial_product = np.dot(form[:dense_count, 1:dense_count], self.dense.T) + form[:dense_count, :1]
        if self.coded:
            partial_product += (self._sparse @ (2 * form[dense_count:, :dense_count])).T
        result = partial_product[0] + np.einsum("ji,ji->i", partial_product[1:], self.dense.T)
        for a, b in combinations_with_replacement(self.coded, 2):
            table = form[a.start : a.start + a.size, b.start : b.start + b.size]
            form_values = table.diagonal()[a.codes] if a.codes is b.codes else table[a.codes, b.codes]
            result += (1 if a is b else 2) * _multiply_optional(form_values, a.values, b.values)  # type: ignore[operator]
        return result
