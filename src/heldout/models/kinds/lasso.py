"""The lasso and the elastic net."""

from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.design import Design
from heldout.design.penalty import PenaltyPath
from heldout.errors import InputError
from heldout.families import GAUSSIAN, Family
from heldout.models.base import ModelTags
from heldout.models.irls.penalized.path import GLMPathSolver
from heldout.models.irls.solver import resolve_model_family
from heldout.models.least_squares.penalized import PenalizedPath
from heldout.models.least_squares.standardization import StandardizedProblem, scan_columns
from heldout.models.penalized import PenalizedModel
from heldout.models.term_selection import TermSelection
from heldout.numerics import Array
from heldout.numerics.lasso import solve_lasso_path
from heldout.numerics.linalg.factorization import factorize_gram


@dataclass(frozen=True, eq=False)
class LassoPath(PenalizedPath):
    """The lasso or elastic-net solution for every penalty."""

    l1_penalties: Array  # multiply ‖β‖₁ and ‖β‖²/2, which are added to RSS/2
    l2_penalties: Array

    @cached_property
    def selection(self) -> TermSelection | None:
        return TermSelection.from_coefficients(self.coefficients) if self.l1_penalties.any() else None

    def _compute_inverse_root(self, candidate: int) -> tuple[Array, Array]:
        """Return the active columns of `candidate`, and R such that A⁻¹ = RRᵀ on them."""
        active = np.flatnonzero(self.slopes[candidate])
        gram = self.problem.squares.get_submatrix(active, active) + self.l2_penalties[candidate] * np.eye(
            len(active)
        )
        factor = factorize_gram(gram, np.arange(len(active)))
        return active[factor.active_columns], factor.inverse_root

    def compute_degrees_of_freedom(self, candidate: int) -> float:
        count = int(np.count_nonzero(self.slopes[candidate]))
        if not self.l2_penalties[candidate]:
            return count
        return float(
            count - self.l2_penalties[candidate] * np.square(self._compute_inverse_root(candidate)[1]).sum()
        )

    @cached_property
    def _inverses(self) -> list[tuple[list[int], Array, Array]]:
        """For each distinct A: the candidates that share it, its active columns and its inverse."""
        groups: dict[tuple[bytes, float], list[int]] = {}
        for i, slopes in enumerate(self.slopes):
            groups.setdefault(((slopes != 0).tobytes(), self.l2_penalties[i]), []).append(i)
        roots = ((candidates, *self._compute_inverse_root(candidates[0])) for candidates in groups.values())
        return [(candidates, active, root @ root.T) for candidates, active, root in roots]

    def _compute_penalty_changes(self, block: Block) -> tuple[Array, Array, Array]:
        """Return the scaled columns, and the relative change in their L1 and L2 penalties without each row."""
        scaling, w = self.problem.scaling, block.weights
        x, remaining_fraction = scaling.transform(block), 1 - w / scaling.total_weight
        variance_ratios = scaling.compute_variance_ratios(x, w)
        return x, remaining_fraction * np.sqrt(variance_ratios) - 1, remaining_fraction * variance_ratios - 1

    def compute_influence(self, block: Block) -> tuple[Array, Array | float]:
        x, l1_change, l2_change = self._compute_penalty_changes(block)
        leverages, penalty_shift = np.zeros((2, len(self.slopes), len(block)))
        for candidates, active, inverse in self._inverses:
            solved, slopes = inverse @ x[active], self.slopes[candidates][:, active]
            leverages[candidates] = np.einsum("ji,ji->i", solved, x[active])
            penalty_shift[candidates] = (
                self.l1_penalties[candidates, None] * np.sign(slopes) @ (solved * l1_change[active])
            )
            if self.l2_penalties[candidates[0]]:
                penalty_shift[candidates] += (
                    self.l2_penalties[candidates, None] * slopes @ (solved * l2_change[active])
                )
        return leverages, penalty_shift

    def estimate_active_set_error(self, block: Block, residuals: Array) -> Array:
        """Sum the separate effects of each slope that would change sign and each column that would become active."""
        (x, l1_change, l2_change), squares = self._compute_penalty_changes(block), self.problem.squares
        errors, gradients = np.zeros(residuals.shape), squares.target - squares.multiply_gram(self.slopes)
        for candidates, active, inverse in self._inverses:
            inactive = np.setdiff1d(np.arange(len(x)), active)
            cross_gram = squares.get_submatrix(inactive, active)
            explained, solved = cross_gram @ inverse, inverse @ x[active]
            unexplained = x[inactive] - explained @ x[active]
            residual_variances = squares.get_diagonal()[inactive] - np.vecdot(explained, cross_gram)
            residual_variances = (
                np.maximum(residual_variances, 1e-6 * squares.get_diagonal()[inactive])
                + self.l2_penalties[candidates[0]]
            )
            for i in candidates:
                slopes, weighted_residuals = self.slopes[i, active, None], block.weights * residuals[i]
                change = self.l1_penalties[i] * np.sign(slopes) * l1_change[active]
                change += self.l2_penalties[i] * slopes * l2_change[active]
                sign_violation = (solved * weighted_residuals + inverse @ change - slopes) * np.sign(slopes)
                excess = np.abs(
                    gradients[i, inactive, None] - unexplained * weighted_residuals + explained @ change
                )
                excess -= self.l1_penalties[i] * (1 + l1_change[inactive])
                errors[i] = 1 / inverse.diagonal() @ (sign_violation.clip(0) * np.abs(solved))
                errors[i] += 1 / residual_variances @ (excess.clip(0) * np.abs(unexplained))
        return errors


@dataclass(frozen=True)
class Lasso(PenalizedModel):
    """The lasso and the elastic net, in any GLM family.

    It minimizes deviance / (2 Σ w) + penalty·(l1_ratio·‖β‖₁ + (1 − l1_ratio)·‖β‖²/2), as glmnet does. The Gaussian
    deviance is Σ w·(y − ŷ)².

    Parameters
    ----------
    formula : str, optional
        The response and terms. With ``(X, y)`` data, it defaults to every column.
    penalty : float or iterable of float, optional
        One candidate for each value. It defaults to 50 values, down from the smallest that zeroes every slope.
    l1_ratio : float, default 1
        The fraction of the penalty on ‖β‖₁, from 0 to 1.
    family : str, optional
        Any family of `GLM`. It defaults to the comparison's.
    link : str, optional
        Any link of `GLM`. It defaults to the family's.
    standardize : bool, default True
        Whether to divide each column by its weighted SD in the training rows of each fold. Coefficients are
        reported in the data's units either way, and the intercept is never penalized.

    Examples
    --------
    >>> import heldout as ho
    >>> table = {"x": [-2, -1, 0, 1, 2], "y": [-4, -2, 0, 2, 4]}
    >>> best = ho.compare(ho.Lasso("y ~ x", penalty=1, standardize=False), table, cv="loo").best
    >>> round(best.coefficients["x"], 6)  # (mean(xy) − 1) / mean(x²)
    1.5
    """

    l1_ratio: float = 1
    family: str | None = None
    link: str | None = None

    tags = ModelTags(thread_safe=True)

    def fitted_family(self, dataset: Dataset) -> Family:
        return resolve_model_family(dataset, self.family, self.link)

    def make_path(self, penalties: tuple[float, ...]) -> PenaltyPath:
        return PenaltyPath(penalties, self.standardize, self.l1_ratio, is_per_weight=True)

    def settle(self, dataset: Dataset) -> Self:
        ratio = self.l1_ratio
        if isinstance(ratio, bool) or not isinstance(ratio, Real) or not 0 <= ratio <= 1:
            raise InputError(f"l1_ratio takes one number from 0 to 1, not {ratio!r}.")
        return super().settle(dataset)

    def compute_default_penalties(self, dataset: Dataset, family: Family) -> Array:
        """Return a path that descends from the smallest penalty that zeroes every slope, as in glmnet."""
        scaling, target = scan_columns(dataset, Design.learn(dataset, raw=True), self.standardize)
        if family == GAUSSIAN:
            max_gradient = np.abs(target).max(initial=0) / scaling.total_weight
        else:
            solver = GLMPathSolver(self.formula, family=family, path=self.make_path(()))
            max_gradient = solver.compute_max_gradient(dataset)
        max_penalty = 1.005 * max_gradient / max(self.l1_ratio, 1e-3)
        return (max_penalty or 1) * np.geomspace(1, 1e-2 if len(target) >= dataset.row_count else 1e-4, 50)

    def solve_path(self, problem: StandardizedProblem) -> PenalizedPath:
        strengths = self.path.compute_strengths(problem.scaling.total_weight)
        return LassoPath(problem, solve_lasso_path(problem.squares, *strengths), *strengths)
