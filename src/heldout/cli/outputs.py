"""The --plot, --picture and --report options, and the writing of all outputs."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cyclopts import Parameter

from heldout.cli.terminal import print_result
from heldout.errors import InputError
from heldout.io.output import check_writable
from heldout.messages import format_suggestion
from heldout.report.formats import PAGE_SUFFIXES, PLOT_SUFFIXES

ARGUMENTS: ContextVar[Sequence[str]] = ContextVar("arguments", default=())  # as they were typed


@Parameter(name="*", group="Plots and reports")
@dataclass(frozen=True)
class OutputOptions:
    """Where plots and reports go.

    Parameters
    ----------
    plot
        Write a plot to this .png, .svg or .pdf file.
    picture
        Which plot, such as path, differences, curve, lift, roc, factor:COL, importance or learning.
    report
        Write a self-contained page to this .html file.
    """

    plot: Path | None = None
    picture: str | None = None
    report: Path | None = None

    def check_paths(self, *inputs: str | None) -> None:
        """Validate the output options before any computation."""
        if self.picture and not (self.plot or self.report):
            raise InputError("--picture selects a plot, and needs an output path. Add --plot FILE.")
        if self.picture:
            from heldout.report.plots.catalog import PLOT_REQUIREMENTS
            from heldout.tutorial.plots import LESSON_PLOTS

            kinds = list(dict.fromkeys([*PLOT_REQUIREMENTS, *(spec.kind for spec in LESSON_PLOTS)]))
            if (kind := self.picture.partition(":")[0]) not in kinds:
                raise InputError(f"There is no plot {kind}. {format_suggestion(kind, kinds)}")
        for path, suffixes in ((self.plot, PLOT_SUFFIXES), (self.report, PAGE_SUFFIXES)):
            if path:
                check_writable(path, filter(None, inputs), suffixes)

    def write_all(
        self,
        result: Any,
        as_json: bool,
        steps: bool = False,
        extra_writers: Sequence[Callable[[], None]] = (),
        tables: Mapping[str, Any] | None = None,
    ) -> None:
        """Print `result` and any `tables`, and write every output."""
        writers: list[Callable[[], None]] = [
            partial(print_result, result, as_json, steps, tables),
            *extra_writers,
        ]
        if self.plot:
            writers.append(partial(result.write_plot, self.plot, self.picture))
        if self.report:
            writers.append(partial(self._write_report, result))
        attempt_all(writers)

    def _write_report(self, result: Any) -> None:
        write = partial(result.report, self.report, command=shlex.join(["heldout", *ARGUMENTS.get()]))
        try:
            write(also=self.picture or ())
        except InputError:
            write()  # still write the report, without that plot
            raise


def attempt_all(writers: Sequence[Callable[[], None]]) -> None:
    """Attempt every output, then raise one InputError for those that failed."""
    failures = []
    for write in writers:
        try:
            write()
        except InputError as error:
            failures.append(str(error))
    if failures:
        raise InputError(" ".join(dict.fromkeys(failures)))
