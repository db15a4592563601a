"""User-supplied splits."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any
from uuid import uuid4

import numpy as np
from numpy.typing import ArrayLike

from heldout.errors import InputError
from heldout.messages import format_count
from heldout.numerics import Array
from heldout.splits.base import FOLD_PREFIX, FoldAssignment, Split, Splittable


@dataclass(frozen=True, eq=False)
class PredefinedFolds(Split):
    """Folds from a column name, or from one label per row.

    Parameters
    ----------
    source : str or array-like
        The name of the column of fold labels, or the labels.

    Examples
    --------
    >>> str(PredefinedFolds("fold"))
    'column:fold'
    """

    source: str | ArrayLike
    # Identifies an array of labels among the columns. Unlike id(source), it survives pickling.
    _token: str = field(default_factory=lambda: uuid4().hex, init=False, repr=False)

    def __str__(self) -> str:
        return f"column:{self.source}" if isinstance(self.source, str) else "given folds"

    def describe(self, fold_assignments: list[FoldAssignment]) -> str:
        origin = f"from {self.source}" if isinstance(self.source, str) else "as given"
        return f"{fold_assignments[0].fold_count:,} folds {origin}"

    def get_required_columns(self) -> dict[str, Any]:
        return {FOLD_PREFIX + (self.source if isinstance(self.source, str) else self._token): self.source}

    def assign_folds(self, dataset: Splittable) -> list[FoldAssignment]:
        (key,) = self.get_required_columns()
        codes = dataset.count_distinct(key)[0].astype(np.intp)
        if len(codes) < 2:
            raise InputError(f"The folds ({self}) have only one label. Give at least two.")
        fold_id_by_code = np.zeros(codes[-1] + 1, np.intp)
        fold_id_by_code[codes] = np.arange(len(codes))
        return [FoldAssignment(lambda block: fold_id_by_code[block[key]], len(codes), range(len(codes)))]


@dataclass(frozen=True, eq=False)
class IndexSplit(Split):
    """Explicit (train, test) indices: one fold assignment if they form a partition, or else one per pair."""

    @abstractmethod
    def iter_pairs(self, dataset: Splittable) -> Iterable[tuple[Array, Array]]:
        """Yield (train, test) positions among the usable rows."""

    def describe(self, fold_assignments: list[FoldAssignment]) -> str:
        return (
            f"{format_count(sum(len(folds.test_folds) for folds in fold_assignments), 'split')} from {self}"
        )

    def assign_folds(self, dataset: Splittable) -> list[FoldAssignment]:
        test_sets: list[Array] = []
        used_masks, chronological = [], True
        try:
            for train, test in self.iter_pairs(dataset):
                use_counts = np.bincount(np.concatenate([train, test]), minlength=dataset.row_count)
                if len(use_counts) > dataset.row_count:
                    raise ValueError(f"it names rows beyond the {dataset.row_count:,} in use")
                if use_counts.max() > 1 or not len(train) or not len(test):
                    raise ValueError("each split must train and test on distinct rows, each used once")
                # As in TimeSeriesSplit: the test rows follow the training rows and the previous test rows.
                chronological &= bool(np.min(test) > max(map(np.max, [train, *test_sets[-1:]])))
                test_sets.append(test)
                used_masks.append(None if use_counts.all() else np.packbits(use_counts))
        except (ValueError, IndexError) as error:
            raise InputError(f"These rows cannot be split by {self}: {error}") from error
        if not test_sets:
            raise InputError(f"There are no splits in {self}. Use another.")
        is_partition = (np.bincount(np.concatenate(test_sets), minlength=dataset.row_count) == 1).all()
        if is_partition and all(mask is None for mask in used_masks):
            fold_ids = np.empty(dataset.row_count, np.intp)
            for fold_id, test in enumerate(test_sets):
                fold_ids[test] = fold_id
            return [
                FoldAssignment(partial(_look_up_by_position, fold_ids), len(test_sets), range(len(test_sets)))
            ]
        fold_assignments, chronological = [], chronological and len(test_sets) > 1
        for test, packed in zip(test_sets, used_masks, strict=True):
            roles = np.zeros(dataset.row_count, np.uint8) if packed is None else 2 - 2 * np.unpackbits(packed)
            roles[test] = 1  # 0 is training, 1 is test and 2 is unused
            fold_assignments.append(
                FoldAssignment(
                    partial(_look_up_by_position, roles),
                    3,
                    range(1, 2),
                    forward=True,
                    chronological=chronological,
                )
            )
        return fold_assignments


@dataclass(frozen=True, eq=False)
class SklearnSplit(IndexSplit):
    """A scikit-learn splitter."""

    splitter: Any

    def __str__(self) -> str:
        return type(self.splitter).__name__

    def iter_pairs(self, dataset: Splittable) -> Iterable[tuple[Array, Array]]:
        block, splitter = dataset.gather(), copy(self.splitter)
        if getattr(splitter, "random_state", 0) is None:
            splitter.random_state = dataset.seed
        return splitter.split(block.position[:, None], block.y, block.group)


@dataclass(frozen=True, eq=False)
class IndexPairs(IndexSplit):
    """(train, test) indices into the input table, some of whose rows may have been dropped."""

    pairs: Sequence[Sequence[Array]]
    name: str
    row_count: int | None = None  # of the input table, if known

    @staticmethod
    def from_iterable(
        pairs: Iterable[Any], name: str = "the given pairs", row_count: int | None = None
    ) -> "IndexPairs":
        message = "Give each split in cv as a pair of arrays, the numbers of its training and test rows."
        pairs = list(pairs)
        try:
            arrays = [(np.array(train), np.array(test)) for train, test in pairs]
        except (TypeError, ValueError) as error:
            raise InputError(message) from error
        if not arrays or any(array.ndim != 1 or array.dtype.kind not in "iu" for array in chain(*arrays)):
            raise InputError(message)
        return IndexPairs(arrays, name, row_count)

    def __str__(self) -> str:
        return self.name

    def check_row_count(self, row_count: int) -> None:
        if self.row_count not in (None, row_count):
            raise InputError(
                f"{self} has {self.row_count:,} rows, and the table {row_count:,}. Give each row a fold."
            )
        if any(((indices < 0) | (indices >= row_count)).any() for pair in self.pairs for indices in pair):
            raise InputError(
                f"Some rows in {self} are not in the table. Number them from 0 to {row_count - 1:,}."
            )

    def iter_pairs(self, dataset: Splittable) -> Iterable[tuple[Array, Array]]:
        input_indices = dataset.gather().input_index
        for pair in self.pairs:
            train, test = (
                input_indices.searchsorted(indices[np.isin(indices, input_indices)]) for indices in pair
            )
            if len(test):
                yield train, test


def _look_up_by_position(fold_ids: Array, block: Any) -> Array:
    return fold_ids[block.position]
