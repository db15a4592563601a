"""What a shortcut gives for one candidate on one split."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeAlias

from heldout.model_selection.solvers.predictions import Prediction
from heldout.numerics import Array

SearchRoute: TypeAlias = Literal["solver", "shared", "refit"]
Reader: TypeAlias = Callable[[Prediction], Any]  # returns a score, or the output of a prediction method
ReaderFactory: TypeAlias = Callable[[Array], Reader]  # from the indices of the predicted rows


class Outcome(NamedTuple):
    route: SearchRoute
    values: Sequence[Any]  # the reader's result for the test rows, then for the training rows if requested
    fit_seconds: float  # an equal share of the work that it was part of
    read_seconds: float


Outcomes: TypeAlias = dict[tuple[int, int], Outcome]  # by candidate and split


class Recorder:
    """Collects outcomes, and divides the time since its creation among them."""

    def __init__(self) -> None:
        self.outcomes: Outcomes = {}
        self._start = time.perf_counter()

    def record(
        self,
        route: SearchRoute,
        split_index: int,
        predictions: Sequence[Iterable[tuple[int, Prediction]]],
        readers: Sequence[Reader],
    ) -> None:
        """Apply each of `readers` to its candidates' `predictions`. A candidate that raises gets no outcome."""
        for pairs in zip(*predictions, strict=True):
            start = time.perf_counter()
            with suppress(Exception):
                values = [read(prediction) for read, (_, prediction) in zip(readers, pairs, strict=True)]
                self.outcomes[pairs[0][0], split_index] = Outcome(
                    route, values, 0, time.perf_counter() - start
                )

    def finish(self) -> Outcomes:
        read_seconds = sum(outcome.read_seconds for outcome in self.outcomes.values())
        share = (time.perf_counter() - self._start - read_seconds) / max(len(self.outcomes), 1)
        return {key: outcome._replace(fit_seconds=share) for key, outcome in self.outcomes.items()}
