"""The command-line interface. Numerical modules are imported only when a command runs."""

import atexit
import gc
import re
import sys
import warnings
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from heldout import __version__
from heldout.cli.outputs import ARGUMENTS
from heldout.cli.terminal import print_error, write_stdout
from heldout.errors import InputError

# The descriptions are here so that --help need not import the commands.
_COMMANDS = {
    "compare": "Estimate each model's test error, and say which to use.",
    "fit": "Fit one model on all rows, to read or to save.",
    "predict": "Predict every row of a file with a saved model.",
    "terms": "Test whether each term of a model, and each missing one, lowers its test error.",
    "decompose": "Split each model's expected test error into bias², variance and noise.",
    "bootstrap": "Give a standard error and an interval for coefficients, predictions or a statistic.",
    "folds": "Choose among models from their fold errors alone.",
    "lesson": "Learn why test error matters, from yesterday's and tomorrow's data.",
}

app = App(
    name="heldout",
    help="How well will each model predict new data, which should you use, and how sure can you be?",
    version=__version__,
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
for _name, _description in _COMMANDS.items():
    app.command(f"heldout.cli.{_name}:{_name}", name=_name, help=_description)


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        arguments = sys.argv[1:]
        atexit.register(gc.freeze)  # the final collection of every module's objects would add about a tenth
    ARGUMENTS.set(arguments)
    for stream in (sys.stdout, sys.stderr):  # on Windows, a redirected stream's code page lacks Σ and ŷ
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_error(f"warning: {message}")
            try:
                app(_join_boolean_values(arguments), exit_on_error=False, print_error=False)
            finally:
                write_stdout()  # the help or the version
    except (InputError, CycloptsError) as error:
        print_error(error)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _join_boolean_values(arguments: Sequence[str]) -> list[str]:
    """Rewrite `--row-names false` as `--row-names=false`, so that the value is not parsed as a model."""
    joined: list[str] = []
    for argument in arguments:
        if (
            argument.lower() in ("true", "false", "yes", "no")
            and joined
            and re.fullmatch(r"--[\w-]+", joined[-1])
        ):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined
