"""Symmetric matrices whose trailing block is diagonal, as the indicators of one factor make it."""

from dataclasses import dataclass

import numpy as np

from heldout.caching import cached_property
from heldout.numerics import Array
from heldout.numerics.linalg.factorization import CholeskyFactor, factorize_gram


@dataclass(frozen=True, eq=False)
class BorderedMatrix:
    """[[A, Bᵀ], [B, D]], stored as `panel` = [[A], [B]] and the `diagonal` of D. The rest of D is not stored."""

    panel: Array
    diagonal: Array

    @property
    def dense_count(self) -> int:
        return self.panel.shape[1]

    def __add__(self, other: "BorderedMatrix") -> "BorderedMatrix":
        return BorderedMatrix(self.panel + other.panel, self.diagonal + other.diagonal)

    def add_outer_products(self, rows: Array, sign: int) -> "BorderedMatrix":
        """Return this matrix plus `sign` × RᵀR, for the `rows` R."""
        head, tail = np.split(rows, [self.dense_count], axis=1)
        return self + BorderedMatrix(sign * rows.T @ head, sign * np.square(tail).sum(axis=0))

    def get_full_diagonal(self) -> Array:
        return np.concatenate([self.panel.diagonal(), self.diagonal])

    def multiply(self, vector: Array) -> Array:
        """Return the product with `vector`, taking D to be diagonal."""
        head, tail = np.split(vector, [self.dense_count])
        return np.concatenate([vector @ self.panel, self.panel[len(head) :] @ head + self.diagonal * tail])

    def factorize(self, added_diagonal: Array, columns: Array) -> "BorderedFactor":
        """Factorize this matrix plus `added_diagonal`, on the dense `columns` and all of D, which must be positive."""
        dense, border = np.split(self.panel, [self.dense_count])
        pivots = self.diagonal + added_diagonal[self.dense_count :]
        multipliers = border / pivots[:, None]
        complement = dense - border.T @ multipliers
        np.einsum("ii->i", complement)[:] += added_diagonal[: self.dense_count]
        return BorderedFactor(factorize_gram(complement, columns), multipliers, pivots)


@dataclass(frozen=True, eq=False)
class BorderedFactor:
    """The factorization of a bordered matrix by eliminating D, at a cost linear in the size of D."""

    complement: CholeskyFactor  # of the Schur complement A − BᵀD⁻¹B
    multipliers: Array  # D⁻¹B
    pivots: Array  # the diagonal of D

    @property
    def log_determinant(self) -> float:
        roots = self.complement.upper.diagonal() / self.complement.scale[:, 0]
        return float(2 * np.log(roots).sum() + np.log(self.pivots).sum())

    def solve(self, target: Array) -> Array:
        head, tail = np.split(target, [self.multipliers.shape[1]])
        solution = self.complement.solve(head - tail @ self.multipliers)
        return np.concatenate([solution, tail / self.pivots - self.multipliers @ solution])

    def multiply_inverse(self, targets: Array) -> Array:
        """Return `solve` of every row of `targets`, by the explicit inverse."""
        head, tail = np.split(targets, [self.multipliers.shape[1]], axis=1)
        solutions = (head - tail @ self.multipliers) @ self.inverse.panel[: head.shape[1]]
        return np.hstack([solutions, tail / self.pivots - solutions @ self.multipliers.T])

    def project(self, values: Array, constraints: Array) -> tuple[Array, Array]:
        """Return the β with `constraints`·β ≥ 0 that is nearest to `values` in the norm of the factorized matrix.

        The constraints must not involve the trailing block. Also return the directions R that the active
        constraints remove: the inverse restricted to them is V − RᵀR.
        """
        if (constraints @ values >= 0).all():
            return values, np.zeros((0, len(values)))
        from scipy.optimize import nnls

        # In coordinates that make the complement the identity, this is a projection on a cone.
        complement, count = self.complement, self.multipliers.shape[1]
        normals = constraints[:, :count] @ complement.directions.T
        norms = np.linalg.norm(normals, axis=1)
        normals = normals[norms > 0] / norms[norms > 0, None]
        target = complement.upper @ (values[complement.active_columns] / complement.scale[:, 0])
        multipliers = nnls(normals.T, -target, maxiter=30 * len(normals))[0]
        basis = np.linalg.qr(normals[multipliers > 0].T)[0].T
        head = basis @ complement.directions
        removed = np.hstack([head, -head @ self.multipliers.T])
        return values - basis @ target @ removed, removed

    @cached_property
    def inverse(self) -> BorderedMatrix:
        """The inverse, without the off-diagonal entries of its trailing block."""
        dense = self.complement.directions.T @ self.complement.directions
        border = -self.multipliers @ dense
        return BorderedMatrix(
            np.vstack([dense, border]), 1 / self.pivots - np.vecdot(border, self.multipliers)
        )

    def trace_products(self, diagonals: Array) -> Array:
        """Return tr(V·Pⱼ·V·Pₖ) for the inverse V and each pair of rows of `diagonals`.

        Each row must be constant over the trailing block.
        """
        count = self.multipliers.shape[1]
        head, tail = np.split(diagonals, [count], axis=1)
        dense, border = np.split(self.inverse.panel, [count])
        traces = head @ np.square(dense) @ head.T
        if len(self.pivots):
            product = self.multipliers.T @ border
            tail_norm = ((2 * self.inverse.diagonal - 1 / self.pivots) / self.pivots).sum()
            mixed = np.outer(head @ np.square(border).sum(axis=0), tail[:, 0])
            traces += (
                mixed + mixed.T + np.outer(tail[:, 0], tail[:, 0]) * (tail_norm + np.vdot(product, product.T))
            )
        return traces
