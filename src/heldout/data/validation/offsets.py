"""The check that an offset does not contain the exposure, which every model already applies."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from heldout.data.block import EXPOSURE, Block
from heldout.data.dataset import Dataset
from heldout.errors import InputError
from heldout.formula.parser import Call, Expression, Name, parse_expression, walk
from heldout.messages import format_list
from heldout.numerics import Array

_SLOPE_TOLERANCE = 0.5  # a slope within this of 1 is nearer to a total's than to a rate's
_CONFIDENCE = 0.999


def check_offsets(
    data: Dataset, text: str, exposure_name: str, link: str, find_column: Callable[[str], str]
) -> None:
    """Refuse the offsets of the formula `text` if their sum grows with log(exposure) at a slope near 1.

    Under the identity `link` an offset is a rate or a total, so its logarithm is tested. If the exposure varies
    too little to tell 0 from 1, only an offset with an explicit log(exposure) factor is refused.
    """
    offsets, exposure = data.formula.offsets, Name(exposure_name)
    keys = [offset.key for offset in offsets]
    slope, margin = regress_on_log_exposure(data, keys, take_log=link == "identity")
    is_explicit = sum(_count_log_factors(offset.expression, exposure) for offset in offsets) == 1
    is_significant = abs(slope - 1) < _SLOPE_TOLERANCE and slope > margin
    if not (
        is_significant
        or (is_explicit and (link == "identity" or not abs(slope - 1) > margin + _SLOPE_TOLERANCE))
    ):
        return
    corrected = _correct_formula(parse_expression(text), exposure, link, find_column)
    raise InputError(
        f"{format_list(f'offset({offset.expression})' for offset in offsets)} grows in proportion to the exposure "
        f"{exposure_name}, which every model already applies, so it would count twice. Give the offset as a "
        f"rate, or none: {corrected}"
    )


def regress_on_log_exposure(data: Dataset, keys: Sequence[str], *, take_log: bool) -> tuple[float, float]:
    """Return the slope of the summed columns `keys` on log(exposure), and its one-sided margin, or NaN."""

    def compute_gram(rows: Block) -> Array:
        total = np.sum([rows[key] for key in keys], axis=0)
        columns = np.array([np.ones(len(rows)), np.log(rows[EXPOSURE]), np.log(total) if take_log else total])
        columns = columns[:, np.isfinite(columns[2])]
        return columns @ columns.T

    gram = data.select_predictors(keys).reduce(compute_gram, column_count=3)
    row_count = gram[0, 0]
    with np.errstate(all="ignore"):
        (sxx, sxy), (_, syy) = gram[1:, 1:] - np.outer(gram[0, 1:], gram[0, 1:]) / row_count
    if row_count < max(3, data.row_count / 2) or not sxx > 1e-10 * gram[1, 1]:
        return np.nan, np.nan
    slope_se = np.sqrt(max(syy - sxy**2 / sxx, 0) / (row_count - 2) / sxx)
    return sxy / sxx, special.stdtrit(row_count - 2, _CONFIDENCE) * slope_se


def _count_log_factors(expression: Expression, exposure: Name, *, in_log: bool = False) -> int:
    """Return the net number of times that `expression` adds log(`exposure`), by sums, products and quotients."""
    match expression:
        case Name():
            return int(in_log and expression == exposure)
        case Call("log", (argument,)) if not in_log:
            return _count_log_factors(argument, exposure, in_log=True)
        case Call(function, arguments) if function in ("(", "I", *(("*", "/") if in_log else ("+", "-"))):
            counts = [_count_log_factors(argument, exposure, in_log=in_log) for argument in arguments]
            return sum(counts) - (2 * counts[-1] if function in ("/", "-") else 0)
    return 0


def _correct_formula(tree: Expression, exposure: Name, link: str, find_column: Callable[[str], str]) -> str:
    """Return the text of the formula `tree` with the exposure taken out of one offset."""
    calls = [part for part in walk(tree) if isinstance(part, Call) and part.function == "offset"]
    for call in calls:
        match call.arguments[0]:
            case Call("log", (Name(name),)) if find_column(name) == exposure.name:
                text = str(tree)
                if f" + {call}" in text:
                    return text.replace(f" + {call}", "", 1)
                return (
                    text.replace(f"{call} + ", "", 1)
                    if f"{call} + " in text
                    else text.replace(str(call), "1", 1)
                )
    match argument := calls[0].arguments[0]:
        case _ if link == "identity":
            rate = f"{_parenthesize(argument)} / {exposure}"
        case Call("log", (total,)):
            rate = f"log({_parenthesize(total)} / {exposure})"
        case _:
            rate = f"{argument} - log({exposure})"
    return str(tree).replace(str(calls[0]), f"offset({rate})", 1)


def _parenthesize(expression: Expression) -> str:
    return (
        f"({expression})" if isinstance(expression, Call) and expression.function == "+" else str(expression)
    )
