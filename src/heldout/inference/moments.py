"""Power sums of the losses: additive across blocks, and sufficient for intervals and verdicts."""

from dataclasses import dataclass
from functools import reduce
from math import comb

import numpy as np

from heldout.caching import cached_property
from heldout.numerics import Array
from heldout.numerics.blocks import add_summaries, split_into_blocks
from heldout.parallel import map_tasks

_ORDERS = np.arange(5)[:, None]
_BINOMIAL = np.array([[[comb(order, b)] for b in range(5)] for order in range(5)])


def _dot_rows(a: Array, b: Array) -> Array:
    """Compute Σ a·b along each row. Unlike vecdot and @, einsum releases the GIL."""
    return np.einsum("ij,ij->i", a, b)


@dataclass(frozen=True, eq=False)
class Moments:
    """Power sums over units (rows or groups) with weight w and weighted loss u.

    A unit's deviation is (u − w·mean) / mean(w).
    """

    power_sums: Array  # [a, b] holds Σ uᵃwᵇ for each candidate, up to a + b = 4
    cross_products: Array  # Σ u·u' between candidates
    weighted_squares: Array  # Σ u²/w, which is Σ w·loss²

    @staticmethod
    def from_losses(u: Array, w: Array | None) -> "Moments":
        """Compute the sums from weighted losses `u`, of shape (candidates, units), and weights `w`."""
        powers, squares = np.zeros((5, 5, len(u))), np.square(u)
        cross = np.dot(u, u.T)
        powers[4, 0], powers[3] = _dot_rows(squares, squares), _dot_rows(squares, u)
        if w is None:
            powers[0], powers[1], powers[2] = u.shape[1], u.sum(axis=1), cross.diagonal()
            weighted_squares = powers[2, 0]
        else:
            w2 = w * w
            w_powers = np.array([1 / np.where(w > 0, w, 1), np.ones(len(w)), w, w2, w2 * w])  # w⁻¹ to w³
            powers[0] = np.append(w_powers[1:].sum(axis=1), w2 @ w2)[:, None]
            square_sums = np.dot(w_powers[:4], squares.T)
            weighted_squares = square_sums[0]
            powers[1, :4], powers[2, :3] = np.dot(w_powers[1:], u.T), square_sums[1:]
            powers[3, 1] = _dot_rows(squares, u * w)
        return Moments(powers, cross, weighted_squares)

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(
            self.power_sums + other.power_sums,
            self.cross_products + other.cross_products,
            self.weighted_squares + other.weighted_squares,
        )

    @property
    def unit_count(self) -> int:
        return int(self.power_sums[0, 0, 0])

    @property
    def weight(self) -> float:
        return float(self.power_sums[0, 1, 0])

    @cached_property
    def mean(self) -> Array:
        return self.power_sums[1, 0] / self.weight

    def get_central_moment(self, order: int) -> Array:
        return self._central_moments[order]

    @cached_property
    def _central_moments(self) -> Array:
        terms = _BINOMIAL * (-self.mean) ** _ORDERS * self.power_sums[_ORDERS - _ORDERS.T, _ORDERS.T]
        return (
            terms.sum(axis=1, where=_BINOMIAL > 0)
            / self.unit_count
            / (self.weight / self.unit_count) ** _ORDERS
        )

    @cached_property
    def covariance(self) -> Array:
        """The sample covariance matrix of the candidates' deviations."""
        correction = np.outer(self.mean, self.power_sums[1, 1] - self.mean * self.power_sums[0, 2] / 2)
        divisor = np.float64(self.unit_count - 1) * (self.weight / self.unit_count) ** 2
        return (self.cross_products - correction - correction.T) / divisor


@dataclass(eq=False)
class GroupSums:
    """Each candidate's Σ w·loss by group, with Σw as the last series.

    A pass over many groups is slow, so rows are buffered until they number a third of `group_count`.
    """

    group_count: int
    sums: Array | None  # (series, groups); None before the first flush
    pending: list[tuple[Array, list[Array]]]  # buffered (group indices, series) per block

    @staticmethod
    def from_losses(u: Array, w: Array, groups: Array, group_count: int) -> "GroupSums":
        return GroupSums(group_count, None, []) + GroupSums(group_count, None, [(groups, [*u, w])])

    def __add__(self, other: "GroupSums") -> "GroupSums":
        self.sums, self.pending = add_summaries(self.sums, other.sums), self.pending + other.pending
        if 3 * sum(len(groups) for groups, _ in self.pending) >= self.group_count:
            self._flush()
        return self

    def _flush(self) -> Array:
        """Add the pending blocks to `sums` and return it."""
        sums = np.zeros((len(self.pending[0][1]), self.group_count)) if self.sums is None else self.sums
        if self.pending:
            groups = np.concatenate([groups for groups, _ in self.pending])

            def accumulate_series(series_index: int) -> None:
                values = np.concatenate([series[series_index] for _, series in self.pending])
                sums[series_index] += np.bincount(groups, values, self.group_count)

            list((map_tasks if len(groups) > 20_000 else map)(accumulate_series, range(len(sums))))
        self.sums, self.pending = sums, []
        return sums

    def compute_moments(self) -> Moments:
        """Compute the moments over the groups that have scored rows."""
        sums = self._flush()

        def compute_slice_moments(group_slice: slice) -> Moments:
            scored = sums[:, group_slice].compress(sums[-1, group_slice] > 0, axis=1)
            return Moments.from_losses(scored[:-1], scored[-1])

        return reduce(
            add_summaries,
            map_tasks(compute_slice_moments, split_into_blocks(self.group_count, 4 * len(sums))),
        )
