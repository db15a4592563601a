"""Proximal Newton steps: the exact minimizer of a quadratic model plus a weighted L1 penalty."""

from dataclasses import dataclass

import numpy as np

from heldout.numerics import Array
from heldout.numerics.lasso import solve_lasso_path
from heldout.numerics.linalg.factorization import CholeskyFactor, factorize_gram
from heldout.numerics.linalg.quadratic import GramProblem

_KKT_TOLERANCE = 1e-8  # relative to a coefficient's L1 weight


@dataclass(frozen=True, eq=False)
class ActiveSetFactor(CholeskyFactor):
    """The factor of a Hessian on the nonzero and unpenalized coefficients, with the Hessian of all free ones."""

    free_indices: Array
    hessian: Array  # on `free_indices`
    l1_weights: Array  # on `free_indices`

    @staticmethod
    def from_hessian(
        hessian: Array, free_indices: Array, values: Array, l1_weights: Array
    ) -> "ActiveSetFactor":
        """Factorize `hessian`, which is on `free_indices`. `values` and `l1_weights` cover every coefficient."""
        weights = l1_weights[free_indices]
        factor = factorize_gram(hessian, np.flatnonzero((weights == 0) | (values[free_indices] != 0)))
        active = free_indices[factor.active_columns]
        return ActiveSetFactor(
            active, factor.upper, factor.scale, len(values), free_indices, hessian, weights
        )

    def compute_proximal_step(self, values: Array, gradient: Array) -> Array:
        """Return the step s that minimizes sᵀHs/2 − `gradient`ᵀs + Σ l1_weights·|`values` + s|."""
        free, weights = self.free_indices, self.l1_weights
        l1_gradient, subgradient = weights * np.sign(values[free]), gradient.copy()
        subgradient[free] -= l1_gradient
        step = self.solve(subgradient)
        # Most steps change no sign, so the existing factor solves them.
        excess = np.abs(subgradient[free] - self.hessian @ step[free]) - weights * (l1_gradient == 0)
        is_entering = (step[free] == 0) & (weights > 0) & (excess > _KKT_TOLERANCE * weights)
        if is_entering.any() or (l1_gradient * (values + step)[free] < 0).any():
            step[free] = self._solve_lasso(values[free], gradient[free])
        return step

    def _solve_lasso(self, values: Array, gradient: Array) -> Array:
        """Return the step on the free coefficients, eliminating the unpenalized ones by a Schur complement."""
        unpenalized = factorize_gram(self.hessian, np.flatnonzero(self.l1_weights == 0))
        projection = unpenalized.directions @ self.hessian
        schur_complement = self.hessian - projection.T @ projection
        target = gradient - (unpenalized.directions @ gradient) @ projection + schur_complement @ values
        # Multiplying the coefficients by their weights gives them all the same penalty.
        indices = np.flatnonzero((self.l1_weights > 0) & (schur_complement.diagonal() > 0))
        weights = self.l1_weights[indices]
        gram = schur_complement.take(indices, axis=0).take(indices, axis=1) / np.outer(weights, weights)
        problem, start = GramProblem(gram, target[indices] / weights), values[indices] * weights
        step = -values * (self.l1_weights > 0)
        step[indices] += solve_lasso_path(problem, np.ones(1), np.zeros(1), start)[0] / weights
        return step + unpenalized.solve(gradient - self.hessian @ step)
