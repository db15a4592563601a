"""Bin rows by a predictor: by a factor's levels, or by ranges of a numeric column."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from heldout.data.block import Block
from heldout.numerics import Array

MAX_LEVEL_BIN_COUNT = 24
_MIN_CENTRAL_BIN_COUNT, _MAX_CENTRAL_BIN_COUNT = 10, 16
_MAX_TAIL_SPLIT_COUNT = 4  # how often the outermost bins are halved
_MIN_FINE_BIN_SIZE = 150  # rows, in any bin that is finer than a decile


@dataclass(frozen=True, eq=False)
class LevelBinning:
    """One bin per level of a factor."""

    key: str
    label: str
    levels: Sequence[str]

    def sum_by_bin(self, block: Block, amounts: Array) -> Array:
        """Sum `amounts` by level. The first bin holds the rows with an unknown level."""
        return sum_by_code(block[self.key].astype(np.intp) + 1, amounts, len(self.levels) + 1)

    def label_bins(self, totals: Array) -> tuple[list[str], Array]:
        """Return the names and totals of the non-empty bins, pooling the lowest-weight levels if there are too many."""
        names, nonempty = ["(unknown)", *self.levels], np.flatnonzero(totals[0])
        if len(nonempty) <= MAX_LEVEL_BIN_COUNT:
            return [names[i] for i in nonempty], totals[:, nonempty]
        largest, pooled_indices = np.split(
            nonempty[np.argsort(-totals[0, nonempty], kind="stable")], [MAX_LEVEL_BIN_COUNT - 1]
        )
        largest.sort()
        pooled = np.column_stack([totals[:, largest], totals[:, pooled_indices].sum(axis=1)])
        return [*(names[i] for i in largest), f"({len(pooled_indices):,} others)"], pooled


@dataclass(frozen=True, eq=False)
class RangeBinning:
    """Bins over ranges of a numeric predictor."""

    key: str
    label: str
    edges: Array  # inclusive upper edges; a further bin lies above the last
    is_date: bool = False
    is_integer: bool = False

    @staticmethod
    def from_sample(
        key: str, label: str, sample: Array, row_count: int, *, is_date: bool = False
    ) -> "RangeBinning":
        """Use the distinct values of `sample` as edges if there are few, and otherwise round quantiles.

        The more of the `row_count` rows there are, the finer the bins, most of all in the tails.
        """
        sample, probabilities = sample[np.isfinite(sample)], _choose_probabilities(row_count)
        edges = np.unique(sample)
        is_integer = not is_date and not (edges % 1).any() and np.abs(edges).max(initial=0) < 1e12
        if len(edges) > len(probabilities) + 1:
            spacings, interior = np.diff(probabilities), probabilities[1:-1]
            windows = [interior - 0.4 * spacings[:-1], interior, interior + 0.4 * spacings[1:]]
            lows, quantiles, highs = np.quantile(sample, windows, method="inverted_cdf").tolist()
            edges = np.unique(quantiles if is_date else list(map(_round_within, quantiles, lows, highs)))
        return RangeBinning(key, label, edges, is_date, bool(is_integer))

    def sum_by_bin(self, block: Block, amounts: Array) -> Array:
        """Sum `amounts` in two cells per range, its interior and its edge. The last cell holds missing values."""
        x = block[self.key]
        codes = np.zeros(len(x), np.int8)
        for edge in self.edges:  # several times faster than a binary search over so few edges
            codes += x >= edge
            codes += x > edge
        codes[np.isnan(x)] = 2 * len(self.edges) + 1
        return sum_by_code(codes.astype(np.intp), amounts, 2 * len(self.edges) + 2)

    def label_bins(self, totals: Array) -> tuple[list[str], Array]:
        """Return the names and totals of the non-empty bins."""
        edges, interior = self._format_edges(), totals[:, :-2:2]
        names = [
            self._name_range(edges, index) if weight else edges[index]
            for index, weight in enumerate(interior[0])
        ]
        names += [f">{edges[-1]}" if edges else "known", "(missing)"]
        totals = np.hstack([interior + totals[:, 1:-2:2], totals[:, -2:]])
        nonempty = np.flatnonzero(totals[0])
        return [names[i] for i in nonempty], totals[:, nonempty]

    def _name_range(self, edges: Sequence[str], index: int) -> str:
        if not index or self.is_date:
            return f"≤{edges[index]}"
        if self.is_integer and self.edges[index - 1] >= -1:
            return f"{self.edges[index - 1] + 1:.0f}–{edges[index]}"
        return f"({edges[index - 1]}, {edges[index]}]"

    def _format_edges(self) -> list[str]:
        if self.is_date:
            return [str(np.datetime64(int(edge // 1), "D")) for edge in self.edges]
        return [f"{edge:.12g}" for edge in self.edges]


Binning = LevelBinning | RangeBinning


def _choose_probabilities(row_count: int) -> Array:
    """Return the cumulative shares of the bins, from 0 to 1."""
    bin_count = np.clip(row_count // _MIN_FINE_BIN_SIZE, _MIN_CENTRAL_BIN_COUNT, _MAX_CENTRAL_BIN_COUNT)
    tails = 0.5 ** np.arange(1, _MAX_TAIL_SPLIT_COUNT + 1) / bin_count
    tails = tails[tails * row_count >= _MIN_FINE_BIN_SIZE]
    return np.sort(np.concatenate([np.linspace(0, 1, bin_count + 1), tails, 1 - tails]))


def _round_within(value: float, low: float, high: float) -> float:
    """Return the roundest number from `low` to `high`, and of several the nearest to `value`."""
    if low == high:
        return value
    for exponent in count(int(np.ceil(np.log10(max(abs(low), abs(high))))), -1):
        for step in (10.0**exponent, 5 * 10.0 ** (exponent - 1)):
            multiples = (
                round(float(rounding(value / step)) * step, 1 - exponent) for rounding in (np.floor, np.ceil)
            )
            if edges := [edge + 0.0 for edge in multiples if low <= edge <= high]:
                return min(edges, key=lambda edge: abs(edge - value))
    raise AssertionError("value is itself between low and high")


def sum_by_code(codes: Array, amounts: Array, code_count: int) -> Array:
    return np.array([np.bincount(codes, amount, code_count) for amount in amounts])
