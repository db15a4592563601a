"""Many runs of scipy's L-BFGS-B in lockstep, so that one pass over the data evaluates all their objectives."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from scipy.optimize import minimize

from heldout.numerics import Array
from heldout.parallel.lockstep import run_in_lockstep

_Evaluation: TypeAlias = tuple[float, Array]  # an objective's value and gradient


def minimize_in_lockstep(
    evaluate: Callable[[Mapping[int, Array]], Mapping[int, _Evaluation]],
    starts: Sequence[Array],
    options: Sequence[Mapping[str, Any]],
) -> list[Any]:
    """Return scipy's result for each problem. `evaluate` maps the unfinished problems' points to their evaluations."""
    tasks = [
        partial(minimize, x0=start, method="L-BFGS-B", jac=True, options=problem_options)
        for start, problem_options in zip(starts, options, strict=True)
    ]
    return run_in_lockstep(tasks, evaluate)
