"""Write to standard output and standard error."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from heldout.errors import InputError
from heldout.messages import escape_controls


def print_result(
    result: Any, as_json: bool, steps: bool = False, tables: Mapping[str, Any] | None = None
) -> None:
    """Print `result`, with any `tables`, which are DataFrames by JSON key."""
    if as_json:
        import json  # deferred to keep --help fast

        from heldout.results.comparison import to_strict_json

        extra = {"steps": str(result.steps())} if steps else {}
        extra |= {key: to_strict_json(table.to_dict("records")) for key, table in (tables or {}).items()}
        text = json.dumps(result.to_dict() | extra, indent=2, allow_nan=False)
    else:
        text = f"{result}\n\n{result.steps()}" if steps else str(result)
        text = "\n\n".join([text, *map(_format_table, (tables or {}).values())])
    write_stdout(f"{text}\n")


def _format_table(table: Any) -> str:
    from heldout.io.plain_text import format_grid

    rows = ([label, *map("{:.4g}".format, numbers)] for label, *numbers in table.itertuples(index=False))
    return format_grid([list(table.columns), *rows])


def write_stdout(text: str = "") -> None:
    """Print `text` and flush, so that a write error is raised immediately."""
    try:
        print(text, end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # prevent a second flush at exit
        if not isinstance(error, BrokenPipeError):  # a closed pipe, as with head, is not an error
            raise InputError(
                f"Cannot write to standard output: {error.strerror}. Send it elsewhere."
            ) from error


def print_error(message: object) -> None:
    print(f"heldout: {escape_controls(' '.join(str(message).splitlines()))}", file=sys.stderr)
