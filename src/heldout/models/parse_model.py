"""Parse model specifications of the form [label =] [kind[(option=value, ...)]:] formula."""

import re
from dataclasses import Field, fields
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from heldout.errors import InputError
from heldout.formula.parser import Call, Constant, Expression, parse_expression, split_formulas
from heldout.messages import format_list, format_suggestion
from heldout.models import kinds
from heldout.models.base import Model

_LABEL_PATTERN = re.compile(r"((?:[^~=(`]|\([^()=~]*\))+)=(?!=)(?=.*~)", re.DOTALL)
_KIND_PATTERN = re.compile(r"\s*(\w+(?:-\w+)*)\s*(\([^~]*\))?\s*:(?=.*~)", re.DOTALL)


@cache
def get_model_class(name: str) -> type[Model]:
    """Return the model of the module `kinds.<name>` whose class name starts with `name`, ignoring case."""
    kind_names = [module.name.replace("_", "-") for module in iter_modules(kinds.__path__)]
    if (kind := name.lower().replace("_", "-")) not in kind_names:
        raise InputError(f"There is no kind of model called {name}. {format_suggestion(kind, kind_names)}")
    module = import_module(f"{kinds.__name__}.{kind.replace('-', '_')}")
    return next(
        value
        for key, value in vars(module).items()
        if key.lower().startswith(kind.replace("-", ""))
        and isinstance(value, type)
        and issubclass(value, Model)
        and value.__module__ == module.__name__
    )


def is_formula_field(field: Field[Any]) -> bool:
    """Return whether `field` of a model holds a formula, or stands for one, and so is not an option."""
    return field.name == "formula" or "is_formula" in field.metadata


def parse_model(text: str) -> tuple[str | None, Model | str]:
    """Return the label (or None) and the model, or a bare formula whose kind the family determines."""
    label = None
    if (match := _LABEL_PATTERN.match(text[:1000])) and match[1].strip() and match[1][-1] not in "<>!":
        label, text = match[1].strip(), text[match.end() :]
    if not (match := _KIND_PATTERN.match(text)):
        return label, text.strip()
    model_class, call = get_model_class(match[1]), parse_expression(f"options{match[2] or '()'}")
    parameters = [field for field in fields(model_class) if field.init]
    option_names = [field.name for field in parameters if not is_formula_field(field)]
    if (
        not isinstance(call, Call)
        or call.arguments
        or call.function != "options"
        or "estimator" in option_names
    ):
        raise InputError(
            f"Cannot read {match[0]} Name each option, as in tree(depth=1..5): y ~ x. Estimator needs Python."
        )
    for option, _ in call.keywords:
        if option not in option_names:
            raise InputError(
                f"{match[1]} has no option {option}. Its options: {format_list(option_names, max_items=20) or 'none'}."
            )
    formula_names = [field.name for field in parameters if is_formula_field(field)]
    if len(formulas := split_formulas(text[match.end() :].strip())) != len(formula_names):
        raise InputError(f"{match[1]} needs the form {match[1]}: {'; '.join(formula_names).upper()}.")
    return label, model_class(*formulas, **{key: _evaluate_option(value) for key, value in call.keywords})


def _evaluate_option(expression: Expression) -> Any:
    """Convert an option's `expression` to a Python value."""
    if isinstance(expression, Constant):
        value = expression.value
        return (
            int(value)
            if isinstance(value, float) and value.is_integer() and "e" not in repr(value)
            else value
        )
    if isinstance(expression, Call) and expression.function in ("c", "("):
        return tuple(_evaluate_option(argument) for argument in expression.arguments)
    if (
        isinstance(expression, Call)
        and expression.function == "-"
        and isinstance(number := _evaluate_option(expression.arguments[0]), int | float)
    ):
        return -number
    word = str(expression).replace(" ", "")
    return {"true": True, "false": False, "none": None}.get(word.lower(), word)
