"""Penalties on the coefficients of a design."""

from dataclasses import dataclass

import numpy as np

from heldout.caching import cached_property
from heldout.numerics import Array


@dataclass(frozen=True, eq=False)
class Penalty:
    """The penalty Σⱼ strengthsⱼ·βᵀSⱼβ + 2·Σ l1_weights·|β|, which is added to a deviance.

    Every block Sⱼ is diagonal: a basis with a dense penalty matrix rotates its columns to diagonalize it.
    """

    blocks: Array  # (blocks, columns): the diagonal of each Sⱼ
    strengths: Array  # one for each block
    l1_weights: Array | None = None  # one for each column

    @cached_property
    def l2_weights(self) -> Array:
        """The diagonal of Σⱼ strengthsⱼ·Sⱼ."""
        return self.strengths @ self.blocks

    def compute_l1_term(self, values: Array) -> float:
        """Return Σ l1_weights·|β| for the coefficients `values`, whose last axis runs over the columns."""
        return 0.0 if self.l1_weights is None else float((np.abs(values) @ self.l1_weights).sum())


@dataclass(frozen=True)
class PenaltyPath:
    """A sequence of ridge or elastic-net penalties, before any training rows fix the column scales."""

    penalties: tuple[float, ...]
    standardize: bool
    l1_ratio: float = 0.0
    is_per_weight: bool = False  # the penalty is added to the mean deviance, as in glmnet, not to its sum

    def compute_strengths(self, total_weight: float) -> tuple[Array, Array]:
        """Return the L1 and L2 strengths of each penalty, on scaled columns and as `Penalty` defines them."""
        strengths = np.array(self.penalties) * (total_weight if self.is_per_weight else 1.0)
        return strengths * self.l1_ratio, strengths * (1 - self.l1_ratio)

    def build_penalty(self, index: int, column_scales: Array, total_weight: float) -> Penalty:
        """Return the penalty at `index`. Columns whose scale is zero are not penalized."""
        l1_strengths, l2_strengths = self.compute_strengths(total_weight)
        l1_weights = l1_strengths[index] * column_scales if self.l1_ratio else None
        return Penalty(np.square(column_scales)[None], l2_strengths[index : index + 1], l1_weights)
