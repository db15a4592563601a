"""Batched BFGS: every problem starts from a fixed Hessian, which its steps then update."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from heldout.numerics import Array
from heldout.numerics.linalg.factorization import CholeskyFactor


class BFGSState:
    """BFGS history with one array row per problem. Gradients are negated, so that a step is H⁻¹·gradient."""

    def __init__(self, factors: Sequence[CholeskyFactor]) -> None:
        self.factors = factors
        self.previous: list[Array] = []  # the last steps and their starting gradients
        self.history: list[list[Array]] = []  # step s, gradient decrease y, and 1 / sᵀy

    def compute_steps(self, gradients: Array) -> Array:
        """Return the next steps by the two-loop recursion, from the `gradients` after the previous steps."""
        if self.previous:
            step, decrease = self.previous[0], self.previous[1] - gradients
            curvature = np.vecdot(step, decrease)[:, None]  # non-positive curvature skips the update
            self.history.append([step, decrease, 1 / np.where(curvature > 0, curvature, np.inf)])
        q, alphas = gradients, []
        for step, decrease, rho in reversed(self.history):
            alphas.append(rho * np.vecdot(step, q)[:, None])
            q = q - alphas[-1] * decrease
        new_steps = np.array([factor.solve(rhs) for factor, rhs in zip(self.factors, q, strict=True)])
        for step, decrease, rho in self.history:
            new_steps += (alphas.pop() - rho * np.vecdot(decrease, new_steps)[:, None]) * step
        self.previous = [new_steps, gradients]
        return new_steps

    def select_problems(self, is_active: Array) -> None:
        """Discard the problems for which `is_active` is false."""
        if not is_active.all():
            self.factors = list(compress(self.factors, is_active))
            self.previous, *self.history = (
                [array[is_active] for array in arrays] for arrays in [self.previous, *self.history]
            )
