"""Cross-validation splits, and the parser of the `cv` argument."""

import re
from collections.abc import Iterator
from numbers import Real
from typing import Any

from heldout.errors import InputError
from heldout.splits.base import FOLD_PREFIX, TIME_PREFIX, FoldAssignment, Split
from heldout.splits.builtin import Holdout, KFold, LeaveOneOut, OutOfBag, TimeSplit
from heldout.splits.custom import IndexPairs, IndexSplit, PredefinedFolds, SklearnSplit

__all__ = [
    "FOLD_PREFIX",
    "TIME_PREFIX",
    "FoldAssignment",
    "Holdout",
    "IndexSplit",
    "KFold",
    "LeaveOneOut",
    "OutOfBag",
    "PredefinedFolds",
    "Split",
    "TimeSplit",
    "resolve_split",
]


def resolve_split(cv: Any) -> Split:
    """Convert `cv` to a `Split`.

    It may be a split, a command-line string, a fold count, fold labels, or any scikit-learn `cv`.
    """
    if isinstance(cv, Split):
        return cv
    if isinstance(cv, Real):
        return KFold(cv)  # type: ignore[arg-type]
    if not isinstance(cv, str):
        if hasattr(cv, "test_fold"):  # scikit-learn's PredefinedSplit ignores the rows that it is given
            return IndexPairs.from_iterable(cv.split(), type(cv).__name__, len(cv.test_fold))
        if hasattr(cv, "get_n_splits"):
            return SklearnSplit(cv)
        if isinstance(cv, Iterator) or (
            isinstance(cv, list | tuple) and cv and isinstance(cv[0], list | tuple)
        ):
            return IndexPairs.from_iterable(cv)
        if hasattr(cv, "__len__"):
            return PredefinedFolds(cv)
    kind, _, argument = (part.strip() for part in str(cv).partition(":"))
    kind = kind.lower()
    if not argument and (match := re.fullmatch(r"(\d{1,12})(?:x(\d{1,12}))?", kind)):
        return KFold(int(match[1]), int(match[2] or 1))
    if kind == "holdout" and (match := re.fullmatch(r"(\d*\.?\d+)?(?:x(\d{1,12}))?", argument)):
        return Holdout(float(match[1] or 0.5), int(match[2] or 1))
    if kind in ("loo", "oob") and not argument:
        return LeaveOneOut() if kind == "loo" else OutOfBag()
    if kind in ("time", "column") and argument:
        return TimeSplit(argument) if kind == "time" else PredefinedFolds(argument)
    raise InputError(f"There is no split {cv}. Use 10, 10x5, loo, holdout:0.5, oob, time:COL or column:COL.")
