"""The built-in splits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from heldout.errors import InputError
from heldout.messages import format_count
from heldout.numerics import Array
from heldout.numerics.shuffle import derive_key, permute_indices
from heldout.splits.base import TIME_PREFIX, FoldAssignment, Split, Splittable

TIME_FOLD_COUNT = 6
MAX_REPEATS = 1000


def _check_count(value: object, name: str, minimum: int, maximum: float = np.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        span = f"of at least {minimum}" if maximum == np.inf else f"from {minimum} to {maximum:,}"
        raise InputError(f"The number of {name} must be an integer {span}, not {value!r}.")


def _format_unit_count(dataset: Splittable) -> str:
    return format_count(int(dataset.strata.sum()), "group" if dataset.grouped else "row")


def _format_repeats(repeats: int) -> str:
    return f", repeated {repeats} times" if repeats > 1 else ""


def _shuffle_within_strata(unit_indices: Array, strata: Array, seed: int, repeat: int) -> Array:
    """Return shuffled ranks. Units are ordered by class, and each class is permuted within its index range."""
    if len(strata) == 1:
        return permute_indices(unit_indices, int(strata[0]), derive_key(seed, repeat, 0))
    ranks, start = np.empty_like(unit_indices), 0
    for stratum, size in enumerate(strata.tolist()):
        members = np.flatnonzero((unit_indices >= start) & (unit_indices < start + size))
        ranks[members] = start + permute_indices(
            unit_indices[members] - start, size, derive_key(seed, repeat, stratum)
        )
        start += size
    return ranks


def _make_assigners(
    dataset: Splittable, repeats: int, rank_to_fold: Callable[[Array], Array]
) -> list[Callable[[Any], Array]]:
    """Return, for each repeat, a function that maps a block to fold IDs."""
    strata, seed = dataset.strata, dataset.seed

    def assign(block: Any, repeat: int) -> Array:
        return rank_to_fold(_shuffle_within_strata(block.unit_index, strata, seed, repeat))

    if dataset.grouped:  # a block may hold any group, so assign all groups once
        repeat_fold_ids = (
            rank_to_fold(_shuffle_within_strata(np.arange(strata[0]), strata, seed, repeat))
            for repeat in range(repeats)
        )
        return [partial(_look_up_by_unit, fold_ids.astype(np.int32)) for fold_ids in repeat_fold_ids]
    return [partial(assign, repeat=repeat) for repeat in range(repeats)]


def _look_up_by_unit(fold_ids: Array, block: Any) -> Array:
    return fold_ids[block.unit_index]


@dataclass(frozen=True)
class KFold(Split):
    """Shuffled folds whose sizes differ by at most one, stratified by class. Groups are not split.

    Parameters
    ----------
    k : int, default 10
        The number of folds.
    repeats : int, default 1
        The number of independent shuffles, whose errors are averaged.

    Examples
    --------
    >>> str(KFold(5, repeats=3))
    '5x3'
    """

    k: int = 10
    repeats: int = 1

    def __post_init__(self) -> None:
        _check_count(self.k, "folds", 2)
        _check_count(self.repeats, "repeats", 1, MAX_REPEATS)

    def __str__(self) -> str:
        return f"{self.k}x{self.repeats}" if self.repeats > 1 else str(self.k)

    def describe(self, fold_assignments: list[FoldAssignment]) -> str:
        return f"{self.k} folds{_format_repeats(self.repeats)}"

    def assign_folds(self, dataset: Splittable) -> list[FoldAssignment]:
        k = int(self.k)
        if k > dataset.strata.sum():
            raise InputError(
                f"{k} folds need more than the {_format_unit_count(dataset)} here. Use fewer folds, or cv loo."
            )
        return [
            FoldAssignment(assign, k, range(k))
            for assign in _make_assigners(dataset, self.repeats, lambda ranks: ranks - ranks // k * k)
        ]


@dataclass(frozen=True)
class Holdout(Split):
    """One random validation set, stratified by class. Groups are not split.

    Parameters
    ----------
    fraction : float, default 0.5
        The fraction of the rows, or of the groups, to hold out.
    repeats : int, default 1
        The number of independent validation sets, whose errors are averaged.

    Examples
    --------
    >>> str(Holdout(0.25, repeats=10))
    'holdout:0.25x10'
    """

    fraction: float = 0.5
    repeats: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.fraction, Real) or not 0 < self.fraction < 1:
            raise InputError(f"The fraction held out must lie between 0 and 1, not {self.fraction!r}.")
        _check_count(self.repeats, "repeats", 1, MAX_REPEATS)

    def __str__(self) -> str:
        return f"holdout:{self.fraction:g}" + (f"x{self.repeats}" if self.repeats > 1 else "")

    def describe(self, fold_assignments: list[FoldAssignment]) -> str:
        return f"a validation set of {100 * self.fraction:g}%{_format_repeats(self.repeats)}"

    def assign_folds(self, dataset: Splittable) -> list[FoldAssignment]:
        unit_count = int(dataset.strata.sum())
        test_count = round(self.fraction * unit_count)
        if not 0 < test_count < unit_count:
            raise InputError(
                f"Holding out {self.fraction:g} of {_format_unit_count(dataset)} leaves one side empty. "
                "Choose a fraction nearer 0.5, or cv loo."
            )

        def flag_test_ranks(ranks: Array) -> Array:
            return (ranks + 1) * test_count // unit_count - ranks * test_count // unit_count

        assigners = _make_assigners(dataset, self.repeats, flag_test_ranks)
        return [FoldAssignment(assign, 2, range(1, 2), forward=True) for assign in assigners]


@dataclass(frozen=True)
class LeaveOneOut(Split):
    """Hold out each row in turn or, with groups, each group.

    Examples
    --------
    >>> import heldout as ho
    >>> round(ho.compare("y ~ 1", {"y": [0, 3, 6]}, cv=LeaveOneOut()).best.test_error, 6)
    13.5
    """

    def __str__(self) -> str:
        return "loo"

    def describe(self, fold_assignments: list[FoldAssignment]) -> str:
        return "leave-one-out"

    def assign_folds(self, dataset: Splittable) -> list[FoldAssignment]:
        unit_count, grouped = int(dataset.strata.sum()), dataset.grouped
        if unit_count < 2:
            raise InputError(
                f"Leaving one out of {_format_unit_count(dataset)} leaves nothing to fit. Give more data."
            )
        return [
            FoldAssignment(
                lambda block: block.unit_index if grouped else block.position,
                unit_count,
                range(unit_count),
                by_row=not grouped,
                out_of_bag=isinstance(self, OutOfBag),
            )
        ]


@dataclass(frozen=True)
class OutOfBag(LeaveOneOut):
    """Predict each row from the trees not trained on it. Models without bagging use leave-one-out.

    Examples
    --------
    >>> str(OutOfBag())
    'oob'
    """

    def __str__(self) -> str:
        return "oob"

    def describe(self, fold_assignments: list[FoldAssignment]) -> str:
        return "out-of-bag"


@dataclass(frozen=True)
class TimeSplit(Split):
    """Six blocks in time order, each after the first predicted from all earlier ones.

    Parameters
    ----------
    column : str
        The column of dates, numbers or period labels that orders the rows. Equal times share a block.

    Examples
    --------
    >>> str(TimeSplit("start_date"))
    'time:start_date'
    """

    column: str

    def __str__(self) -> str:
        return f"time:{self.column}"

    def describe(self, fold_assignments: list[FoldAssignment]) -> str:
        return f"{fold_assignments[0].fold_count} blocks in order of {self.column}"

    def get_required_columns(self) -> dict[str, Any]:
        return {TIME_PREFIX + self.column: self.column}

    def assign_folds(self, dataset: Splittable) -> list[FoldAssignment]:
        key = TIME_PREFIX + self.column
        times, counts = dataset.count_distinct(key, np.arange(1, TIME_FOLD_COUNT) / TIME_FOLD_COUNT)
        fold_count = min(TIME_FOLD_COUNT, len(times))
        if fold_count < 2:
            raise InputError(f"{self.column} holds only one time, so nothing comes later. Use another split.")
        preceding_counts, starts = np.cumsum(counts) - counts, [0]
        for fold in range(1, fold_count):
            below = int(preceding_counts.searchsorted(fold * dataset.row_count // fold_count, "right")) - 1
            nearest = below + int(
                np.abs(preceding_counts[below : below + 2] - fold * dataset.row_count / fold_count).argmin()
            )
            starts.append(min(max(nearest, starts[-1] + 1), len(times) - fold_count + fold))
        cuts = times[starts[1:]]

        def assign(block: Any) -> Array:
            return (block[key] >= cuts[:, None]).sum(axis=0, dtype=np.int8)

        return [FoldAssignment(assign, fold_count, range(1, fold_count), forward=True, chronological=True)]
