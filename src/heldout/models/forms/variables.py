"""The variables of a stored term: an input, with the basis that was learned on it."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import msgspec
import numpy as np

from heldout.data.block import Block
from heldout.numerics import Array
from heldout.numerics.linalg.matrix import multiply_columnwise
from heldout.numerics.polynomials import PolynomialTransform
from heldout.numerics.splines import SplineTransform

LevelCounts: TypeAlias = Mapping[str, int]  # by input key; 0 for numbers


class Record(msgspec.Struct, eq=False, omit_defaults=True, forbid_unknown_fields=True):
    """An object of a saved model. Renaming a field or a tag changes the file format."""


def require(condition: object, message: str) -> None:
    """Raise ValueError with `message` unless `condition` holds for a record that was read from a file."""
    if not condition:
        raise ValueError(message)


def check_numeric(key: str, level_counts: LevelCounts) -> None:
    require(level_counts.get(key) == 0, f"{key} is not a numeric input")


def _check_breaks(key: str, breaks: Array, level_counts: LevelCounts) -> None:
    check_numeric(key, level_counts)
    require(breaks.ndim == 1 and len(breaks) and (np.diff(breaks) >= 0).all(), f"{key} has invalid breaks")


class Factor(Record, tag="factor"):
    """The code of a level. It is −1 for an unseen level, which so indexes the last entry of a table."""

    input: str

    def encode(self, block: Block) -> Array:
        return block[self.input]

    def check(self, level_counts: LevelCounts) -> int:
        """Validate the record, and return the number of codes."""
        require(level_counts.get(self.input), f"{self.input} is not an input with levels")
        return level_counts[self.input] + 1


class Bins(Record, tag="bins"):
    """The index of a right-closed interval. The first and last extend to infinity."""

    input: str
    breaks: Array

    def encode(self, block: Block) -> Array:
        return self.breaks[1:-1].searchsorted(block[self.input])

    def check(self, level_counts: LevelCounts) -> int:
        _check_breaks(self.input, self.breaks, level_counts)
        return max(len(self.breaks) - 1, 1)


class Numeric(Record, tag="numeric"):
    """One column: the input itself."""

    input: str

    def evaluate(self, block: Block) -> Array:
        return block[self.input][None]

    def check(self, level_counts: LevelCounts) -> int:
        """Validate the record, and return the number of columns."""
        check_numeric(self.input, level_counts)
        return 1


class Polynomial(Record, tag="polynomial"):
    """The columns of a three-term recurrence."""

    input: str
    centers: Array
    lag_weights: Array
    scales: Array

    def evaluate(self, block: Block) -> Array:
        return PolynomialTransform(self.centers, self.lag_weights, self.scales)(block[self.input])

    def check(self, level_counts: LevelCounts) -> int:
        check_numeric(self.input, level_counts)
        shapes = {self.centers.shape, self.lag_weights.shape, self.scales.shape}
        require(shapes == {(self.centers.size,)}, f"the polynomial of {self.input} has unequal lengths")
        return self.centers.size


class Spline(Record, tag="spline"):
    """Piecewise polynomials that are linear outside `breaks`."""

    input: str
    breaks: Array
    coefficients: Array

    def evaluate(self, block: Block) -> Array:
        return SplineTransform(self.breaks, self.coefficients)(block[self.input])

    def check(self, level_counts: LevelCounts) -> int:
        _check_breaks(self.input, self.breaks, level_counts)
        widths = [(degree * (len(self.breaks) - 1) + 3,) for degree in range(1, 6)]
        require(
            self.coefficients.shape[1:] in widths, f"the spline of {self.input} does not match its breaks"
        )
        return len(self.coefficients)


class Indicators(Record, tag="indicators"):
    """A column for each code in `levels`. A level without training weight gets their `proportions`."""

    factor: Factor | Bins
    levels: list[int]
    proportions: Array  # by code
    keeps_missing: bool = False  # a code of −1 gives NaN

    def evaluate(self, block: Block) -> Array:
        codes = self.factor.encode(block)
        columns = (codes == np.array(self.levels, np.intp)[:, None]).astype(float)
        columns[:, (codes < 0) | (self.proportions[codes] == 0)] = self.proportions[self.levels, None]
        if self.keeps_missing:
            columns[:, codes < 0] = np.nan
        return columns

    def check(self, level_counts: LevelCounts) -> int:
        level_count = self.factor.check(level_counts) - isinstance(self.factor, Factor)
        is_valid = self.proportions.shape == (level_count,) and set(self.levels) <= set(range(level_count))
        require(is_valid, f"the indicators of {self.factor.input} do not match its levels")
        return len(self.levels)


class LevelScores(Record, tag="scores"):
    """A column for each row of `scores`, which is indexed by the code. A new level gets zero."""

    factor: Factor | Bins
    scores: Array  # (columns, codes)
    keeps_missing: bool = False  # a code of −1 gives NaN

    def evaluate(self, block: Block) -> Array:
        codes = self.factor.encode(block)
        return np.where(codes < 0, np.nan if self.keeps_missing else 0.0, self.scores.take(codes, axis=1))

    def check(self, level_counts: LevelCounts) -> int:
        level_count = self.factor.check(level_counts) - isinstance(self.factor, Factor)
        is_valid = self.scores.shape[1:] == (level_count,)
        require(is_valid, f"the scores of {self.factor.input} do not match its levels")
        return len(self.scores)


Columns: TypeAlias = Numeric | Polynomial | Spline | Indicators | LevelScores


def multiply_columns(variables: Sequence[Columns], block: Block) -> Array:
    """Return every product of one column from each of `variables`, the last varying fastest: (columns, rows)."""
    return multiply_columnwise(variable.evaluate(block) for variable in variables)
