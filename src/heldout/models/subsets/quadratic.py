"""The quadratic approximation of a log-likelihood, and its maximum on a subset of the columns."""

from dataclasses import dataclass

import numpy as np

from heldout.caching import cached_property
from heldout.numerics import Array
from heldout.numerics.linalg.factorization import CholeskyFactor, factorize_gram

_MIN_CONSTRAINED_COLUMNS = 100  # below this, a new factorization is cheap


@dataclass(frozen=True, eq=False)
class QuadraticModel:
    """The gradient and negated Hessian of the log-likelihood on the full design, at a submodel."""

    values: Array
    limit_direction: Array | float
    gradient: Array
    hessian: Array
    free_columns: Array | None = None

    @cached_property
    def factor(self) -> CholeskyFactor | None:
        return None if self.free_columns is None else factorize_gram(self.hessian, self.free_columns)

    @cached_property
    def target(self) -> Array:
        """The right-hand side of the equations for the maximum."""
        return self.gradient + self.hessian @ self.values

    def factorize(self, columns: Array, free_columns: Array) -> CholeskyFactor:
        """Return the Hessian's factor on `columns[free_columns]`, for vectors over `columns`."""
        if len(free_columns) > _MIN_CONSTRAINED_COLUMNS and self.factor is not None:
            fixed = np.setdiff1d(self.factor.active_columns, columns[free_columns], assume_unique=True)
            is_subset = len(fixed) + len(free_columns) == len(self.factor.active_columns)
            if is_subset and 0 < 30 * len(fixed) < len(free_columns):
                return ConstrainedFactor.from_factor(self.factor, fixed, columns, free_columns)
        return factorize_gram(self.hessian.take(columns, axis=0).take(columns, axis=1), free_columns)


@dataclass(frozen=True, eq=False)
class ConstrainedFactor(CholeskyFactor):
    """Solves a system without a few of its columns by the factor of the whole system. It only supports `solve`."""

    full_factor: CholeskyFactor
    columns: Array  # the positions of its vectors' entries in those of `full_factor`
    fixed: Array
    corrections: Array  # (fixed, columns)

    @staticmethod
    def from_factor(
        factor: CholeskyFactor, fixed: Array, columns: Array, free_columns: Array
    ) -> "ConstrainedFactor":
        inverse_rows = np.array([factor.solve(np.eye(1, factor.column_count, index)[0]) for index in fixed])
        corrections = np.linalg.solve(inverse_rows[:, fixed], inverse_rows)
        return ConstrainedFactor(
            free_columns, np.empty(0), np.empty(0), len(columns), factor, columns, fixed, corrections
        )

    def solve(self, target: Array) -> Array:
        full_target = np.zeros(self.full_factor.column_count)
        full_target[self.columns] = target
        solution = self.full_factor.solve(full_target)
        solution -= solution[self.fixed] @ self.corrections
        solution[self.fixed] = 0
        return solution[self.columns]
