"""The linear predictor as a stored form: an intercept, a table of coefficients for each term, and offsets."""

from collections.abc import Sequence
from math import prod

import numpy as np

from heldout.data.block import Block
from heldout.models.forms.variables import (
    Bins,
    Columns,
    Factor,
    LevelCounts,
    Record,
    check_numeric,
    multiply_columns,
    require,
)
from heldout.numerics import Array


class LinearTerm(Record):
    """The products of `columns`, minus `center`, times the coefficients in the row's cell of `factors`."""

    coefficients: Array  # (outputs, columns, the codes of each factor)
    columns: Sequence[Columns] = ()
    factors: Sequence[Factor | Bins] = ()
    center: Array | None = None

    def evaluate(self, block: Block) -> Array:
        table = self.coefficients[..., None]
        if self.factors:
            codes = [factor.encode(block) for factor in self.factors]
            table = self.coefficients[:, :, *codes] if codes[1:] else self.coefficients.take(codes[0], -1)  # type: ignore[arg-type]
        if not self.columns:
            return table[:, 0]
        x = multiply_columns(self.columns, block)
        if self.center is not None:
            x = x - self.center[:, None]
        # Unlike a matrix product, this order of summation does not depend on the block's size.
        total = table[:, 0] * x[0]
        for index in range(1, len(x)):
            total += table[:, index] * x[index]
        return total

    def check(self, level_counts: LevelCounts, output_count: int) -> None:
        column_count = prod(variable.check(level_counts) for variable in self.columns)
        shape = (output_count, column_count, *(factor.check(level_counts) for factor in self.factors))
        actual = self.coefficients.shape
        require(column_count and actual == shape, f"a term has coefficients of shape {actual}, not {shape}")
        require(self.center is None or self.center.shape == (column_count,), "a term has an invalid center")


class LinearForm(Record, tag="linear"):
    """The sum of `intercept`, `terms` and the inputs `offsets`. Without those, it is a constant."""

    intercept: Array  # (outputs,)
    terms: Sequence[LinearTerm] = ()
    offsets: Sequence[str] = ()

    def evaluate(self, block: Block) -> Array:
        """Return the values for `block`, of shape (outputs, rows)."""
        total = np.repeat(self.intercept[:, None], len(block), axis=1)
        for term in self.terms:
            total += term.evaluate(block)
        for key in self.offsets:
            total += block[key]
        return total

    def check(self, level_counts: LevelCounts) -> int:
        """Raise ValueError if the record is inconsistent, and otherwise return the number of outputs."""
        require(self.intercept.ndim == 1, "an intercept is not a list of numbers")
        for term in self.terms:
            term.check(level_counts, len(self.intercept))
        for key in self.offsets:
            check_numeric(key, level_counts)
        return len(self.intercept)
