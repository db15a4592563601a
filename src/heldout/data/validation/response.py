"""Determine the response's classes and family, and validate its values."""

from typing import Any

import numpy as np

from heldout.data.block import Block
from heldout.data.validation.column_spec import format_row_numbers
from heldout.errors import InputError
from heldout.families import Family
from heldout.io.columns.column import Column, to_column
from heldout.losses import get_loss_name
from heldout.messages import format_list, format_suggestion
from heldout.metrics.resolve import implies_classes

MAX_CLASSES = 100


def convert_to_classes(response: Column, family: str | None, loss: Any, positive: Any) -> Column:
    """Convert an integer response to a factor if the options imply classes. Binomial proportions stay numeric."""
    name = Family.from_name(family).name if family else None
    has_classes = (
        name in ("binomial", "multinomial") if name else positive is not None or implies_classes(loss)
    )
    may_have_classes = not name and isinstance(loss, str) and get_loss_name(loss) == "gini"  # if it is 0 or 1
    if response.kind != "number" or not (has_classes or may_have_classes):
        return response
    y = response.values
    ones = y == 1
    if (ones | (y == 0)).all():
        return Column(ones.astype(np.int32), "factor", ("0", "1"))
    if not has_classes or (y != np.rint(y)).any() or (name == "binomial" and len(np.unique(y)) > 2):
        return response
    return to_column(y, "the response", as_factor=True)


def order_classes(levels: tuple[str, ...], positive: Any, name: str) -> tuple[str, ...]:
    """Return the classes in sorted order, except that the positive class of two comes last."""
    if len(levels) == 1:
        raise InputError(
            f"{name} has only one class ({levels[0]}) in the rows used. Give rows of another too."
        )
    if len(levels) > MAX_CLASSES:
        examples = format_list(levels, max_items=3)
        raise InputError(
            f"{name} has {len(levels):,} classes ({examples}), and the limit is {MAX_CLASSES}. "
            "Choose another response, or merge classes."
        )
    numeric = all(level.lstrip("-").replace(".", "", 1).isdecimal() for level in levels)
    classes = tuple(sorted(levels, key=float) if numeric else sorted(levels))
    if positive is None:
        return classes
    if len(classes) != 2:
        raise InputError(
            f"A positive class needs a response with two classes, which {name} is not. Leave it out."
        )
    spellings = {level.casefold(): level for level in classes} | {level: level for level in classes}
    requested = str(positive).strip()
    match = next(
        (
            spellings[s]
            for s in (requested, requested.removesuffix(".0"), requested.casefold())
            if s in spellings
        ),
        None,
    )
    if match is None:
        raise InputError(f"{name} has no class {requested}. {format_suggestion(requested, classes)}")
    return classes if match == classes[1] else classes[::-1]


def resolve_family(family_name: str | None, classes: tuple[str, ...], name: str) -> Family:
    """Return the family named `family_name`, or the default, validated against `classes`."""
    family = Family.from_name(family_name or ("multinomial" if classes else "gaussian"))
    if family.name != family.scored_name:
        raise InputError(
            f"{family.name} is a model's family, and does not score a comparison. Use the family "
            f"{family.scored_name}, with a model such as glm(family={family.name}): {name} ~ ."
        )
    if classes and family.power is not None:
        raise InputError(
            f"{name} holds labels ({format_list(classes, max_items=3)}), but the {family.name} family needs numbers. "
            "Leave the family out to treat them as classes."
        )
    if family.name == "binomial" and len(classes) > 2:
        raise InputError(f"{name} has {len(classes)} classes, and binomial is for two. Use multinomial.")
    if family.name == "multinomial" and not classes:
        raise InputError(
            f"{name} holds fractions or rates, but multinomial needs classes. Use another family."
        )
    return Family.from_name("binomial") if len(classes) == 2 and family.name != "binomial" else family


def check_response(block: Block, family: Family, name: str, log_response: bool) -> None:
    """Raise InputError if a response is outside the support of `family`, or has no logarithm but needs one."""
    invalid, description = family.flag_out_of_support(block.y)
    if invalid.any():
        hint = {
            "binomial": "Give proportions with the trials as weights, or successes with the trials as exposure.",
            "gamma": "Correct or remove them, or use tweedie:1.5, which allows zeros.",
        }.get(family.name, "Correct or remove them, or use another family.")
        rate = "" if block.exposure is None else " per unit of exposure"
        row_text = format_row_numbers(block.input_index[invalid])
        raise InputError(
            f"{name}{rate} is {description} in {row_text}, which the {family.name} family cannot give. {hint}"
        )
    if log_response and (invalid := block.y <= 0).any():
        row_text = format_row_numbers(block.input_index[invalid])
        raise InputError(
            f"log({name}) is not finite in {row_text}, where {name} is zero or negative. "
            "Remove them, or use a GLM with a log link."
        )
