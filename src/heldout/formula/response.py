"""The left-hand side of a formula: the response, and its transform by `log` or `cap`."""

from dataclasses import replace
from math import inf
from typing import NamedTuple

from heldout.errors import InputError
from heldout.formula.arguments import bind_arguments, parse_number_list
from heldout.formula.bases import parse_input
from heldout.formula.parser import Call, Constant, Expression
from heldout.formula.variables import Input


class Response(NamedTuple):
    """The input that is scored, and the transform that the model is fitted to."""

    input: Input
    is_log: bool = False
    limit: float | None = None


def parse_response(left: Expression) -> Response:
    match left:
        case Call("log", (argument,), ()):
            return Response(parse_input(argument), is_log=True)
        case Call("C" | "factor", (argument,), ()):
            return Response(parse_input(argument, as_labels=True))
        case Call("I" | "(", (argument,), ()):
            return parse_response(argument)
        case Call("cap"):
            limit, *others = _parse_limits(left)
            if others:
                raise InputError(f"{left} has several limits, so it must be the whole left-hand side.")
            return Response(parse_input(left.arguments[0]), limit=limit)
    return Response(parse_input(left))


def expand_limits(formula: Call) -> dict[float, Call]:
    """Return one formula for each limit of `cap(y, c(...)) ~`, or nothing if it has no such list."""
    left, right = formula.arguments
    if not (isinstance(left, Call) and left.function == "cap"):
        return {}
    limit = bind_arguments(left, "y", "limit").get("limit")
    if not (isinstance(limit, Call) and limit.function == "c"):
        return {}
    return {
        limit: replace(formula, arguments=(Call("cap", (left.arguments[0], Constant(limit))), right))
        for limit in _parse_limits(left)
    }


def _parse_limits(call: Call) -> tuple[float, ...]:
    limit = bind_arguments(call, "y", "limit").get("limit")
    limits = () if limit is None else parse_number_list(limit, call)
    if not limits or not all(0 < limit < inf for limit in limits):
        raise InputError(
            f"{call} needs one or more finite limits above 0, as in cap(cost, 50000) or cap(cost, c(2e4, 5e4))."
        )
    return limits
