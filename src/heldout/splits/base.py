"""The split interface: assign each row a fold ID, and define the training and test folds."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from heldout.numerics import Array

FOLD_PREFIX, TIME_PREFIX = "#fold ", "#time "  # cannot collide with formula keys


class Splittable(Protocol):
    """The part of a dataset that a split uses. A unit is a group or, without groups, a row."""

    @property
    def row_count(self) -> int: ...
    @property
    def seed(self) -> int: ...
    @property
    def grouped(self) -> bool: ...
    @property
    def strata(self) -> Array: ...  # the number of units in each class, or of all units
    def count_distinct(self, key: str, probabilities: Array | None = None) -> tuple[Array, Array]: ...
    def gather(self) -> Any: ...


@dataclass(frozen=True, eq=False)
class FoldAssignment:
    """An assignment of rows to folds.

    Each of `test_folds` is predicted from all other folds or, if `forward`, from those with lower IDs.
    """

    assign: Callable[[Any], Array]  # maps a block to its fold IDs
    fold_count: int
    test_folds: range
    forward: bool = False
    by_row: bool = False  # the fold ID is the row's position
    out_of_bag: bool = False  # bagged models use out-of-bag rows; others use these folds
    chronological: bool = False  # it is part of a split that scores consecutive periods from earlier ones

    @property
    def is_validation_set(self) -> bool:
        """Whether a single fit is scored, outside a sequence of periods."""
        return len(self.test_folds) == 1 and not self.chronological

    def is_training(self, fold_ids: Array, fold: int | Array) -> Array:
        """Return a mask of the `fold_ids` that are training data for `fold`."""
        return fold_ids < fold if self.forward else fold_ids != fold

    def is_scored(self, fold_ids: Array) -> Array:
        """Return a mask of the `fold_ids` that are test folds."""
        return (fold_ids >= self.test_folds.start) & (fold_ids < self.test_folds.stop)

    def sum_training_folds(self, fold_sums: Array) -> Array:
        """Sum `fold_sums` over each fold's training folds, without subtraction, so an absent level stays
        exactly zero.
        """
        sums = np.zeros(fold_sums.shape)
        _accumulate(fold_sums[:-1], sums[1:])
        if not self.forward:
            _accumulate(fold_sums[:0:-1], sums[-2::-1])
        return sums


def _accumulate(parts: Array, sums: Array) -> None:
    """Add the running totals of `parts` to `sums`."""
    if parts[:1].size < 1000:
        sums += parts.cumsum(axis=0)
        return
    total = np.zeros(parts.shape[1:])  # np.cumsum along axis 0 has strided memory access
    for part, output in zip(parts, sums, strict=True):
        total += part
        output += total


class Split(ABC):
    """The base class of cross-validation splits."""

    @abstractmethod
    def assign_folds(self, dataset: Splittable) -> list[FoldAssignment]:
        """Return one fold assignment per repeat."""
        ...

    @abstractmethod
    def describe(self, fold_assignments: list[FoldAssignment]) -> str:
        """Return a description of the split for reports."""

    def get_required_columns(self) -> dict[str, Any]:
        """Return the column names or arrays that the split needs, keyed with FOLD_PREFIX or TIME_PREFIX."""
        return {}

    def check_row_count(self, row_count: int) -> None:  # noqa: B027
        """Raise InputError if the split was made for a table with a different `row_count`."""
