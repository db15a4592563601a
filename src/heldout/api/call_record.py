"""Record the call that produced a result, so that its report can show how to reproduce it."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import wraps
from inspect import signature
from os import PathLike, fspath
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MAX_ITEM_COUNT = 200
_TABLE_PARAMETERS = ("data", "test", "at")  # the arguments that may name a file


class RecordedCall(NamedTuple):
    """The Python source of a call, and the files that it read."""

    text: str = ""
    inputs: tuple[str | Path, ...] = ()  # no output may overwrite these files


def record_call(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate `function` so that its result stores the call in `_call`."""
    function_signature = signature(function)

    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result, arguments = function(*args, **kwargs), function_signature.bind(*args, **kwargs).arguments
        lines = [
            _wrap_dict(value, text) if position < len(args) else f"{name}={text}"
            for position, (name, value) in enumerate(arguments.items())
            if (text := format_argument(value))
            != format_argument(function_signature.parameters[name].default)
            or name == "seed"
        ]
        paths = (
            fspath(source)
            for source in map(arguments.get, _TABLE_PARAMETERS)
            if isinstance(source, str | PathLike)
        )
        inputs = (source if source == "-" else Path(source).expanduser().absolute() for source in paths)
        text = "\n    ".join([f"ho.{function.__name__}(", *(f"{line}," for line in lines)]) + "\n)"
        object.__setattr__(result, "_call", RecordedCall(text, tuple(inputs)))
        return result

    return wrapper


def format_argument(value: Any) -> str:
    """Format `value` as Python source. Tables, long arrays and functions become placeholders in angle brackets."""
    value_type, ndim = type(value), getattr(value, "ndim", 0)
    if value_type in (int, float, str, bool, type(None)):
        return repr(value)
    if isinstance(value, PathLike):
        return repr(fspath(value))
    if is_dataclass(value) and value_type.__module__.startswith("heldout."):
        field_values = (
            (field, getattr(value, field.name)) for field in fields(value) if field.init and field.repr
        )
        non_default = (
            f"{field.name}={format_argument(field_value)}"
            for field, field_value in field_values
            if field.default is MISSING or format_argument(field_value) != format_argument(field.default)
        )
        return f"ho.{value_type.__name__}({', '.join(non_default)})"
    if hasattr(value_type, "columns") or ndim > 1:
        sizes = [f"{size:,}" for size in getattr(value, "shape", ()) if isinstance(size, int)]
        return f"<{value_type.__name__}{' of ' + ' × '.join(sizes) if sizes[1:] else ''}>"
    if isinstance(value, list | tuple | Mapping) or ndim:
        return f"<{len(value):,} values>" if len(value) > _MAX_ITEM_COUNT else _format_collection(value)
    if callable(value) and hasattr(value, "__name__"):
        return f"<function {value.__name__}>"
    return repr(value.item() if value_type.__module__ == "numpy" else value)


def _wrap_dict(value: Any, text: str) -> str:
    """Return `text`, or one line per item if `value` is a long dict."""
    if not isinstance(value, dict) or len(text) < 70:
        return text
    return "".join(
        [
            "{",
            *(f"\n        {format_argument(key)}: {format_argument(item)}," for key, item in value.items()),
            "\n    }",
        ]
    )


def _format_collection(value: Any) -> str:
    if isinstance(value, Mapping):
        return (
            "{"
            + ", ".join(f"{format_argument(key)}: {format_argument(item)}" for key, item in value.items())
            + "}"
        )
    items = ", ".join(map(format_argument, value.tolist() if isinstance(value, np.ndarray) else value))
    return f"({items}{',' * (len(value) == 1)})" if isinstance(value, tuple) else f"[{items}]"
