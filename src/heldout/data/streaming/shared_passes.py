"""Let independent computations on a streamed table share their passes over it."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from heldout.data.block import Block
from heldout.errors import InputError
from heldout.parallel.lockstep import run_in_lockstep

Item = TypeVar("Item")
Result = TypeVar("Result")

_thread = threading.local()  # in a task of `map_sharing_passes`, `submit` defers reductions to its caller


class Reduction(NamedTuple):
    """The arguments of one call of `reduce`."""

    source: Any  # a StreamedSource
    kernel: Callable[[Block], Any]
    merge: Callable[[Any, Any], Any]
    column_count: int


class _Raised(NamedTuple):
    error: Exception


def map_sharing_passes(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `function(item)` for each of `items`. One pass serves the next reduction of every call."""

    def run_task(item: Item, submit: Callable[[Sequence[Reduction]], list[Any]]) -> Result:
        _thread.submit = submit
        return function(item)

    def serve(requests: Mapping[int, Sequence[Reduction]]) -> dict[int, list[Any]]:
        outcomes = iter(_resolve([reduction for request in requests.values() for reduction in request]))
        return {index: list(islice(outcomes, len(request))) for index, request in requests.items()}

    return run_in_lockstep([partial(run_task, item) for item in items], serve)


def run_reduction(reduction: Reduction) -> Any:
    """Return the summary of `reduction`, from a shared pass if called within `map_sharing_passes`."""
    (outcome,) = _resolve([reduction])
    if isinstance(outcome, _Raised):
        raise outcome.error
    return outcome


def _resolve(reductions: Sequence[Reduction]) -> list[Any]:
    """Return each reduction's summary or error. Nested calls defer to the outermost one."""
    submit: Callable[[Sequence[Reduction]], list[Any]] = getattr(_thread, "submit", _run_pass)
    return submit(reductions)


def _run_pass(reductions: Sequence[Reduction]) -> list[Any]:
    source = reductions[0].source
    if all(reduction.source.jobs is source.jobs for reduction in reductions):
        try:
            with np.errstate(all="ignore"):
                return list(source.compute_reductions(reductions))
        except Exception as error:
            if isinstance(error, InputError) or len(reductions) == 1:
                return [_Raised(error)] * len(reductions)
    # Separate passes, so that one model's error does not fail the others.
    return [_run_pass([reduction])[0] for reduction in reductions]
