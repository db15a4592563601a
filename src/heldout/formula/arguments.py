"""Parse the arguments of a formula function."""

from heldout.errors import InputError
from heldout.formula.parser import Call, Constant, Expression

MAX_BASIS_SIZE = 200


def bind_arguments(call: Call, *names: str) -> dict[str, Expression]:
    """Return the positional and keyword arguments of `call` by the parameter `names`."""
    arguments = dict(zip(names, call.arguments, strict=False)) | dict(call.keywords)
    argument_count = len(call.arguments) + len(call.keywords)
    if not call.arguments or len(arguments) < argument_count or set(arguments) - set(names):
        raise InputError(f"Cannot parse {call}: write it as {call.function}({', '.join(names)}).")
    return arguments


def parse_number_list(expression: Expression, call: Call) -> tuple[float, ...]:
    """Parse one number or `c(...)`."""
    is_vector = isinstance(expression, Call) and expression.function == "c"
    return tuple(parse_number(node, call) for node in (expression.arguments if is_vector else [expression]))  # type: ignore[union-attr]


def parse_number(expression: Expression | None, call: Call) -> float:
    match expression:
        case Constant(float(value)):
            return value
        case Call("-", (operand,)):
            return -parse_number(operand, call)
        case Call(":", bounds):
            raise InputError(f"In {call}, write the range {expression} as {'..'.join(map(str, bounds))}.")
    raise InputError(f"{call} needs a number{'' if expression is None else f' in place of {expression}'}.")


def parse_integer(
    expression: Expression | None,
    call: Call,
    minimum: int,
    maximum: int = MAX_BASIS_SIZE,
    default: int | None = None,
) -> int:
    value = default if expression is None and default is not None else parse_number(expression, call)
    if not (minimum <= value <= maximum and value == int(value)):
        raise InputError(f"{call} needs an integer from {minimum} to {maximum}, not {value:g}.")
    return int(value)
