"""Two representations of the least-squares objective βᵀGβ − 2tᵀβ, for penalized paths."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from heldout.caching import cached_property
from heldout.numerics import Array

MAX_CONDITION_NUMBER = 1e7  # above this, eigenvalues of a Gram matrix are too inaccurate


class Spectrum(NamedTuple):
    """The eigendecomposition G = vectorsᵀ·diag(values)·vectors, without the null space of G."""

    values: Array
    vectors: Array  # one eigenvector per row
    target: Array  # t in the eigenvector basis

    def solve(self, penalties: Array) -> Array:
        """Return (G + λI)⁻¹t for each λ in `penalties`, of shape (penalties, columns)."""
        return self.target / (self.values + penalties[:, None]) @ self.vectors


def _is_well_conditioned(eigenvalues: Array, penalty: float) -> bool:
    return bool(
        eigenvalues.max(initial=0) <= MAX_CONDITION_NUMBER * (eigenvalues.min(initial=np.inf) + penalty)
    )


@dataclass(frozen=True, eq=False)
class GramProblem:
    """The problem as cross-products: fast to accumulate, but with the squared condition number of X."""

    gram: Array
    target: Array

    def get_submatrix(self, row_indices: Array, column_indices: Array) -> Array:
        return self.gram.take(row_indices, axis=0).take(column_indices, axis=1)

    def multiply_gram(self, slopes: Array) -> Array:
        return np.dot(slopes, self.gram)

    def get_diagonal(self) -> Array:
        return self.gram.diagonal()

    def compute_spectrum(self, penalty: float) -> Spectrum | None:
        """Return the eigendecomposition of G, or None if it is too inaccurate for a penalty of `penalty`."""
        values, vectors = np.linalg.eigh(self.gram)
        if not _is_well_conditioned(values, penalty):
            return None
        return Spectrum(values.clip(0), vectors.T, self.target @ vectors)

    def solve_by_tridiagonal(self, penalties: Array) -> Array | None:
        """Return what `Spectrum.solve` does, or None if it is too inaccurate.

        With G = QTQᵀ and T tridiagonal, each penalty needs only a tridiagonal solve. Finding the eigenvectors
        too would take three times as long.
        """
        from scipy.linalg import lapack

        size = len(self.target)
        reflectors, diagonal, subdiagonal, scales, _ = lapack.dsytrd(self.gram.T, lower=1, lwork=32 * size)
        values, info = lapack.dsterf(diagonal, subdiagonal)
        if info or not _is_well_conditioned(values, penalties.min()):
            return None
        reflectors = np.asfortranarray(reflectors[1:, :-1])  # Q leaves the first coordinate unchanged

        def rotate(vectors: Array, transposition: str) -> Array:
            rotated = lapack.dormqr(
                "L", transposition, reflectors, scales, vectors[1:], 64 * max(size, len(penalties))
            )[0]
            return np.vstack([vectors[:1], rotated])

        target = rotate(self.target[:, None], "T")
        solutions = [lapack.dptsv(diagonal + penalty, subdiagonal, target)[2:] for penalty in penalties]
        if any(info for _, info in solutions):
            return None
        return rotate(np.hstack([solution for solution, _ in solutions]), "N").T


@dataclass(frozen=True, eq=False)
class FactoredProblem:
    """The problem as G = xxᵀ and t = xy, from the rows or their QR factor. G is never formed, which suits p > n."""

    x: Array  # columns × rows
    y: Array

    @cached_property
    def target(self) -> Array:
        return self.x @ self.y

    def get_submatrix(self, row_indices: Array, column_indices: Array) -> Array:
        return np.dot(self.x[row_indices], self.x[column_indices].T)

    def multiply_gram(self, slopes: Array) -> Array:
        return np.dot(np.dot(slopes, self.x), self.x.T)

    def get_diagonal(self) -> Array:
        return np.einsum("ij,ij->i", self.x, self.x)

    def compute_spectrum(self, penalty: float) -> Spectrum:
        """Return the eigendecomposition of G, from the dual problem if p > n and it is well conditioned, else
        by SVD.
        """
        if len(self.x) > len(self.y):
            values, dual = np.linalg.eigh(self.x.T @ self.x)
            if _is_well_conditioned(values, 0):
                singular_values = np.sqrt(values)
                return Spectrum(
                    values, (dual / singular_values).T @ self.x.T, singular_values * (self.y @ dual)
                )
        # Ordering the columns by decreasing norm preserves the accuracy of small singular values.
        column_norms = np.sqrt(self.get_diagonal())
        order = np.argsort(-column_norms, kind="stable")
        left, singular_values, vectors = np.linalg.svd(self.x[order].T, full_matrices=False)
        is_nonzero = singular_values > 1e-13 * (np.abs(vectors) @ column_norms[order])
        return Spectrum(
            singular_values[is_nonzero] ** 2,
            vectors[is_nonzero][:, order.argsort()],
            (singular_values * (self.y @ left))[is_nonzero],
        )
