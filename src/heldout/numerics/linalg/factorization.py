"""Cholesky and QR factorizations that process columns in order and skip collinear ones."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from heldout.caching import cached_property
from heldout.numerics import Array
from heldout.numerics.linalg.matrix import DesignMatrix

# A column is collinear if at most this fraction of its sum of squares is unexplained. A Gram matrix cannot
# resolve less; dense columns near this limit are rechecked with QR by `compute_whitening`.
_COLLINEARITY_TOL = 1e-9
_QR_COLLINEARITY_TOL = 1e-20
ROUNDING_TOL = 1e-14  # smaller variation, relative to a column's magnitude, is rounding error


@dataclass(frozen=True, eq=False)
class CholeskyFactor:
    """Cholesky factor of a Gram matrix: G = upperᵀ·upper on `active_columns`, after scaling them by `scale`."""

    active_columns: Array
    upper: Array
    scale: Array  # shape (active columns, 1)
    column_count: int

    def _invert_upper(self) -> Array:
        """Return the inverse of `upper`, uncached: every fold has a factor, and solving does not need it."""
        return lapack.dtrtri(self.upper)[0] if self._is_single_matrix else np.linalg.inv(self.upper)

    @property
    def _is_single_matrix(self) -> bool:
        """Whether `upper` is one non-empty matrix, as LAPACK requires."""
        return self.upper.ndim == 2 and len(self.active_columns) > 0

    @property
    def inverse_root(self) -> Array:
        """The matrix R with G⁻¹ = R·Rᵀ. It is upper triangular, so its leading blocks give nested fits."""
        return self._invert_upper() * self.scale

    @cached_property
    def variance_inflation(self) -> Array:
        """The variance inflation factors of the active columns."""
        inverse = self._invert_upper()
        return np.vecdot(inverse, inverse)

    def _solve_triangular(self, rhs: Array, *, transposed: bool = False) -> Array:
        if self._is_single_matrix:
            return lapack.dtrtrs(self.upper, rhs, trans=transposed)[0]
        return np.linalg.solve(self.upper.mT if transposed else self.upper, rhs)

    @cached_property
    def condition(self) -> float:
        """The largest variance inflation factor, at least 1, as an estimate of the condition number."""
        return max([1.0, *self.variance_inflation.ravel().tolist()])

    def solve(self, target: Array) -> Array:
        """Return G⁻¹·`target`, with zeros for inactive columns."""
        solution, scale = np.zeros(self.column_count), self.scale[:, 0]
        if self._is_single_matrix:
            solution[self.active_columns] = (
                lapack.dpotrs(self.upper, target[self.active_columns] * scale)[0] * scale
            )
        return solution

    def solve_nested(self, target: Array, ranks: Array) -> Array:
        """Return one solution per entry of `ranks`, using that many leading active columns."""
        projections = self._solve_triangular(
            target[..., self.active_columns, None] * self.scale, transposed=True
        )
        slopes = (
            self._solve_triangular(projections * (np.arange(len(self.active_columns))[:, None] < ranks))
            * self.scale
        )
        solutions = np.zeros((*target.shape[:-1], len(ranks), self.column_count))
        solutions[..., self.active_columns] = slopes.mT
        return solutions

    @cached_property
    def directions(self) -> Array:
        """`inverse_root`ᵀ, zero-padded to all columns: X·directionsᵀ has orthonormal columns."""
        directions = np.zeros((len(self.active_columns), self.column_count))
        directions[:, self.active_columns] = self.inverse_root.T
        return directions

    def compute_leverages(self, x: DesignMatrix, ranks: Array | None = None) -> Array:
        """Return xᵀG⁻¹x for every row of `x` and nested fit in `ranks`, with shape (ranks, rows)."""
        ranks = np.array([len(self.active_columns)]) if ranks is None else ranks
        if x.coded:
            start = int(ranks.min())
            base_leverages = x.evaluate_quadratic_form(self._get_inverse_gram(start))
        else:
            start, base_leverages = 0, np.zeros(1)
        directions = self.directions[start : ranks.max()]
        if len(ranks) == 1:
            return (base_leverages + x.compute_projection_norms(directions))[None]
        z = x.matvec(directions)
        sums = np.dot((np.arange(start, ranks.max()) < ranks[:, None]).astype(float), np.square(z, out=z))
        return sums + base_leverages if x.coded else sums

    @cached_property
    def _inverse_gram_cache(self) -> dict[int, Array]:
        return {}

    def _get_inverse_gram(self, rank: int) -> Array:
        if rank not in self._inverse_gram_cache:
            self._inverse_gram_cache[rank] = self.directions[:rank].T @ self.directions[:rank]
        return self._inverse_gram_cache[rank]


def factorize_gram(gram: Array, columns: Array) -> CholeskyFactor:
    """Return the Cholesky factor of `gram` on `columns`, in order, scaled to be independent of units."""
    active_columns, diagonal = columns, gram.diagonal()[columns]
    if np.count_nonzero(is_nonzero := diagonal > 0) < len(active_columns):
        active_columns, diagonal = active_columns[is_nonzero], diagonal[is_nonzero]
    if not len(active_columns):
        return CholeskyFactor(active_columns, np.zeros((0, 0)), np.zeros((0, 1)), len(gram))
    scale, uses_all_columns = diagonal**-0.5, active_columns.tolist() == list(range(len(gram)))
    scaled = (
        gram if uses_all_columns else gram.take(active_columns, axis=0).take(active_columns, axis=1)
    ) * scale
    scaled *= scale[:, None]
    upper, lapack_info = lapack.dpotrf(scaled.T)
    if lapack_info or np.count_nonzero(upper.diagonal() > _COLLINEARITY_TOL**0.5) < len(active_columns):
        independent, upper = _factorize_skipping_collinear(scaled)
        active_columns, scale = active_columns[independent], scale[independent]
    return CholeskyFactor(active_columns, np.asfortranarray(upper), scale[:, None], len(gram))


def factorize_gram_batch(grams: Array, columns: Array) -> CholeskyFactor | None:
    """Factorize a stack of small Gram matrices for `solve_nested`; return None if any is rank deficient."""
    submatrices = grams.take(columns, axis=1).take(columns, axis=2)
    scale = submatrices.diagonal(axis1=1, axis2=2)[..., None] ** -0.5
    try:
        factor = CholeskyFactor(
            columns, np.linalg.cholesky(submatrices * scale * scale.mT).mT, scale, grams.shape[1]
        )
        return factor if (factor.variance_inflation < 1 / _COLLINEARITY_TOL).all() else None
    except np.linalg.LinAlgError:
        return None


def _factorize_skipping_collinear(gram: Array) -> tuple[Array, Array]:
    """Return the indices of the linearly independent columns of `gram` and their Cholesky factor."""
    upper, active_columns = np.zeros(gram.shape), list[int]()
    for j in range(len(gram)):
        rank = len(active_columns)
        row = gram[j, j:] - upper[:rank, j] @ upper[:rank, j:]
        if row[0] > _COLLINEARITY_TOL:
            upper[rank, j:] = row / np.sqrt(row[0])
            active_columns.append(j)
    return np.array(active_columns, dtype=np.intp), upper[: len(active_columns), active_columns]


def compute_r_factor(*blocks: Array) -> Array:
    """Return the R factor of the QR factorization of the stacked `blocks`, which may be R factors."""
    return np.asarray(np.linalg.qr(np.vstack(blocks), mode="r"))


def compute_whitening(upper: Array, min_norms: Array) -> Array:
    """Return the upper triangular T that makes XT orthonormal, where `upper` is the R factor of X.

    A column that is collinear, or whose residual norm is below its entry in `min_norms`, becomes zero.
    """
    column_count = upper.shape[1]
    thresholds = np.maximum(min_norms, np.sqrt(_QR_COLLINEARITY_TOL) * np.linalg.norm(upper, axis=0))
    active_columns = list(range(column_count))
    if len(upper) < column_count or (np.abs(upper.diagonal()) <= thresholds).any():
        basis, active_columns = np.zeros((len(upper), len(upper))), []
        for j in range(column_count):
            residual, previous_basis = upper[:, j], basis[: len(active_columns)]
            for _ in range(2):  # one Gram-Schmidt pass loses orthogonality
                residual = residual - (previous_basis @ residual) @ previous_basis
            if len(active_columns) < len(upper) and (norm := np.linalg.norm(residual)) > thresholds[j]:
                basis[len(active_columns)] = residual / norm
                active_columns.append(j)
        upper = compute_r_factor(upper[:, active_columns])
    transform = np.zeros((column_count, column_count))
    if active_columns:
        transform[np.ix_(active_columns, active_columns)] = lapack.dtrtri(upper)[0]
    return transform
