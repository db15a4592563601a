"""Validate and evaluate row-wise expressions on columns. They depend on no training rows."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np

from heldout.errors import InputError
from heldout.formula.arguments import bind_arguments, parse_integer, parse_number
from heldout.formula.parser import COMPARISONS, Call, Constant, Expression, Name, walk
from heldout.io.columns.cells import format_label
from heldout.io.columns.column import Column
from heldout.messages import format_list, format_suggestion
from heldout.numerics import Array

_BOOLEAN_LEVELS = ("False", "True")
_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "abs": np.abs,
    "floor": np.floor,
    "ceiling": np.ceil,
}
_UNARY_OPERATORS: dict[str, Callable[[Any], Any]] = {"-": np.negative, "!": np.logical_not}
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": np.add,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "&": np.logical_and,
    "|": np.logical_or,
    "pmin": np.minimum,
    "pmax": np.maximum,
}
_FUNCTION_NAMES = ("I", *_FUNCTIONS, "round", "pmin", "pmax", "ifelse")
_MAX_BOUND = 10_000  # of a sequence
_UNSUPPORTED_FUNCTION_HINTS = {
    "scale": "Leave it out: ridge, the lasso and kNN standardise in each fold, and other models need none.",
    "cbind": "Give the successes as the response, with the trials as the exposure and the binomial family.",
    "cap": "It can only be the whole response, as in cap(cost, 50000) ~ age. For a predictor, use pmin.",
    "c": 'To group levels, write I(region %in% c("A", "B")).',
    "min": "For a cap in each row, use pmin.",
    "max": "For a floor in each row, use pmax.",
}


def find_column_names(expression: Expression) -> list[str]:
    """Return the distinct column names in `expression`."""
    if isinstance(expression, Name):
        return [expression.name]
    return list(dict.fromkeys(node.name for node in walk(expression) if isinstance(node, Name)))


def find_compared_labels(expression: Expression) -> Iterator[tuple[str, str]]:
    """Yield (column name, label) for each comparison of a column with a string."""
    for node in walk(expression):
        match node:
            case Call("==" | "!=", (Name(name), Constant(str(label))) | (Constant(str(label)), Name(name))):
                yield name, label
            case Call("%in%", (Name(name), members)):
                yield from (
                    (name, label) for label in _parse_members(node, members) if isinstance(label, str)
                )


def check_expression(expression: Expression, term_functions: Collection[str]) -> None:
    """Raise InputError if `expression` uses an unsupported function or operator."""
    pending = [expression]
    while pending:
        if not isinstance(node := pending.pop(), Call):
            continue
        if node.function in (*term_functions, ":", "~"):
            location = "here" if node is expression else f"inside {expression}"
            raise InputError(
                f"{node} cannot stand {location}. It can only be a term of its own in a formula."
            )
        if node.function not in (*_FUNCTION_NAMES, *_OPERATORS, *_UNARY_OPERATORS, "(", "%in%"):
            function_names = [*term_functions, *_FUNCTION_NAMES]
            hint = _UNSUPPORTED_FUNCTION_HINTS.get(node.function) or format_suggestion(
                node.function, function_names, max_items=len(function_names)
            )
            raise InputError(f"A formula has no function {node.function}. {hint}")
        pending += _get_operands(node)[::-1]


def _get_operands(call: Call) -> tuple[Expression, ...]:
    """Validate the arguments of `call`, and return those that are evaluated for each row."""
    match call.function:
        case "%in%":
            _parse_members(call, call.arguments[1])
            return call.arguments[:1]
        case "round":
            _parse_digits(call)
            return call.arguments[:1]
        case "ifelse":
            if len(arguments := bind_arguments(call, "test", "yes", "no")) < 3:
                raise InputError(f'{call} must have three arguments, as in ifelse(age < 25, "young", "old").')
            return arguments["test"], arguments["yes"], arguments["no"]
        case "pmin" | "pmax" if len(call.arguments) < 2 or call.keywords:
            raise InputError(f"{call} must have two or more arguments, as in {call.function}(age, 80).")
        case function if function not in _OPERATORS and (len(call.arguments) != 1 or call.keywords):
            raise InputError(f"{call} must have exactly one argument.")
    return call.arguments


def _parse_digits(call: Call) -> int:
    return parse_integer(bind_arguments(call, "x", "digits").get("digits"), call, -15, 15, default=0)


def _parse_members(call: Call, members: Expression) -> list[float | str]:
    """Return the values on the right of %in%: labels, numbers, R's sequences such as 1:3, or c() of those."""
    match members:
        case Constant(str(label)):
            return [label]
        case Call("c" | "(", arguments, ()) if arguments:
            return [member for argument in arguments for member in _parse_members(call, argument)]
        case Call(":", bounds):
            low, high = sorted(parse_integer(bound, call, -_MAX_BOUND, _MAX_BOUND) for bound in bounds)
            return list(range(low, high + 1))
        case Name():
            raise InputError(f'{call} needs fixed values, with labels in quotes: c("{members.name}", ...).')
    return [parse_number(members, call)]


def evaluate_expression(expression: Expression, columns: Mapping[str, Column], row_count: int) -> Column:
    """Evaluate `expression` for each row. A comparison gives a factor with levels False and True."""
    with np.errstate(all="ignore"):
        value = _evaluate_node(expression, columns)
    if isinstance(value, str):
        raise InputError(f"{expression} is text, not a column. Put a column's name in backticks, not quotes.")
    if len(value.values) == row_count:
        return value
    return Column(np.full(row_count, value.values[0]), value.kind, value.levels)


def _evaluate_node(expression: Expression, columns: Mapping[str, Column]) -> Column | str:
    if isinstance(expression, Name):
        return columns[expression.name]
    if isinstance(expression, Constant):
        value = expression.value
        return value if isinstance(value, str) else Column(np.array([value], dtype=float), "number")
    function, operands = expression.function, _get_operands(expression)
    values = [_evaluate_node(operand, columns) for operand in operands]
    if function in ("I", "("):
        return values[0]
    if function in COMPARISONS and any(isinstance(value, str) for value in values):
        return _compare_with_text(expression, values)
    if function == "%in%":
        return _match_members(expression, values[0])
    if function == "ifelse":
        return _select_by_condition(expression, _to_numeric(values[0], operands[0]), values[1:])
    numbers = [_to_numeric(*pair) for pair in zip(values, operands, strict=True)]
    if function == "round":
        result = _round_to_digits(numbers[0], _parse_digits(expression))
    elif function in _OPERATORS:
        result = reduce(_OPERATORS[function], numbers)
    else:
        result = (_UNARY_OPERATORS | _FUNCTIONS)[function](numbers[0])
    if result.dtype != bool:
        return Column(result, "number")
    return _make_boolean_column(result, reduce(np.logical_or, map(np.isnan, numbers)))


def _make_boolean_column(true: Array, missing: Array) -> Column:
    return Column(np.where(missing, -1, true).astype(np.int32), "factor", _BOOLEAN_LEVELS)


def _is_numeric(column: Column) -> bool:
    return column.kind != "factor" or set(column.levels) <= set(_BOOLEAN_LEVELS)


def _to_numeric(value: Column | str, expression: Expression) -> Array:
    if isinstance(value, Column) and value.kind != "factor":
        return value.values
    if isinstance(value, Column) and _is_numeric(value):
        return np.array([*(level == "True" for level in value.levels), np.nan])[value.values]
    example = value if isinstance(value, str) else format_list(value.levels, max_items=3)
    raise InputError(
        f"{expression} holds labels ({example}), not numbers. Use it as a factor, or compare it with a label."
    )


def _compare_with_text(call: Call, values: list[Column | str]) -> Column:
    column, text = values if isinstance(values[1], str) else values[::-1]
    if call.function not in ("==", "!=") or isinstance(column, str) or column.kind != "factor":
        raise InputError(f"In {call}, text can only be compared with a column of labels, by == or !=.")
    matches = np.array([*(level == text for level in column.levels), False])[column.values]
    return _make_boolean_column(matches == (call.function == "=="), column.values < 0)


def _match_members(call: Call, column: Column | str) -> Column:
    members = _parse_members(call, call.arguments[1])
    if isinstance(column, Column) and column.kind == "factor" and not _is_numeric(column):
        labels = set(map(format_label, members))
        matches = np.array([*(level in labels for level in column.levels), False])[column.values]
        return _make_boolean_column(matches, column.values < 0)
    if any(isinstance(member, str) for member in members):
        raise InputError(f"In {call}, text can only be compared with a column of labels.")
    x = _to_numeric(column, call.arguments[0])
    return _make_boolean_column(np.isin(x, members), np.isnan(x))


def _select_by_condition(call: Call, condition: Array, branches: list[Column | str]) -> Column:
    """Evaluate `ifelse`. Labels give a factor with sorted levels."""
    yes, no = (
        Column(np.zeros(1, np.int32), "factor", (branch,)) if isinstance(branch, str) else branch
        for branch in branches
    )
    if yes.kind == no.kind == "factor":
        levels = tuple(sorted({*yes.levels, *no.levels}))
        code_by_level = {level: code for code, level in enumerate(levels)}
        yes_codes, no_codes = (
            np.array([*map(code_by_level.get, branch.levels), -1], np.int32)[branch.values]
            for branch in (yes, no)
        )
        return Column(
            np.where(np.isnan(condition), -1, np.where(condition, yes_codes, no_codes)), "factor", levels
        )
    if not (_is_numeric(yes) and _is_numeric(no)):
        raise InputError(f"{call} mixes labels and numbers. Give two of one type, or use cut for bands.")
    values = np.where(condition, _to_numeric(yes, call), _to_numeric(no, call))
    return Column(np.where(np.isnan(condition), np.nan, values), "number")


def _round_to_digits(x: Array, digits: int) -> Array:
    """Round as R 4 does: to the nearer of the two neighbors as doubles, and to the even one on a tie."""
    scale = 10.0**digits
    floor = np.floor(np.abs(x) * scale)
    lower, upper = floor / scale, np.ceil(np.abs(x) * scale) / scale
    below, above = np.abs(x) - lower, upper - np.abs(x)
    rounded = np.where((below < above) | ((below == above) & (floor % 2 == 0)), lower, upper)
    return np.copysign(rounded, x) + 0.0  # so that -0.0 is not a level of its own


def bin_column(column: Column, breaks: tuple[float, ...], expression: Expression) -> Column:
    """Bin `column` at fixed `breaks`, like R's `cut`. A value outside them gets the code −1."""
    x = _to_numeric(column, expression)
    codes = np.where((x >= breaks[0]) & (x <= breaks[-1]), np.searchsorted(breaks[1:-1], x), -1)
    return Column(codes.astype(np.int32), "factor", format_intervals(breaks))


def format_intervals(breaks: tuple[float, ...]) -> tuple[str, ...]:
    bounds = [f"{bound:.6g}" for bound in breaks]
    bounds = bounds if len(set(bounds)) == len(bounds) else [repr(float(bound)) for bound in breaks]
    return tuple(f"{'(' if i else '['}{bounds[i]}, {bounds[i + 1]}]" for i in range(len(bounds) - 1))
