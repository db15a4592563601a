"""The terms that a fit selected."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from heldout.design.coefficients import Coefficients, get_column_names
from heldout.numerics import Array


class TermSelection(NamedTuple):
    """The terms or design columns that a model may select, and a (candidates, names) mask of those that it did."""

    names: Sequence[str]
    mask: Array

    @staticmethod
    def from_coefficients(coefficients: Coefficients) -> "TermSelection":
        """Select the columns with a nonzero value. Values have the shape (candidates, ..., columns)."""
        columns = coefficients.design.layout.select_columns(coefficients.level_weights)
        columns = columns[columns > 0]
        names = get_column_names(coefficients.design)
        values = coefficients.values
        mask = (values != 0).reshape(len(values), -1, values.shape[-1]).any(axis=1)
        return TermSelection([names[column] for column in columns.tolist()], mask[:, columns])

    def get_terms(self, candidate: int) -> tuple[str, ...]:
        return tuple(compress(self.names, self.mask[candidate].tolist()))
