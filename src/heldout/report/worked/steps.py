"""Worked steps: sentences, equations and small tables under headings."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from heldout.io.output import clean_prose
from heldout.io.plain_text import LINE_WIDTH, format_grid, wrap_paragraph

MAX_DISPLAYED_TERMS = 12


@dataclass(frozen=True)
class Equations:
    """Equations, one on each line."""

    lines: Sequence[str]


@dataclass(frozen=True)
class StepTable:
    """A table whose first row is its header."""

    rows: Sequence[Sequence[str]]


StepElement: TypeAlias = str | Equations | StepTable


@dataclass(frozen=True)
class Step:
    """One titled section of a worked solution."""

    title: str
    parts: Sequence[StepElement]


@dataclass(frozen=True, repr=False)
class Steps:
    """A worked solution, whose repr is its numbered steps as text."""

    steps: Sequence[Step]

    def __repr__(self) -> str:
        blocks = []
        for number, step in enumerate(self.steps, 1):
            blocks += [wrap_paragraph(f"{number}. {step.title}", "   "), *map(_format_element, step.parts)]
        return "\n\n".join(blocks)


def _format_element(element: StepElement) -> str:
    if isinstance(element, StepTable):
        return format_grid(element.rows)
    lines, hanging = ([element], "  ") if isinstance(element, str) else (element.lines, "      ")
    wrapper = textwrap.TextWrapper(LINE_WIDTH, "  ", hanging, break_on_hyphens=False)
    return "\n".join(wrapper.fill(clean_prose(line)) for line in lines)


def format_number(value: float | None, digits: int = 6) -> str:
    """Format `value` without trailing zeros, and without an exponent at moderate magnitudes."""
    if value is None or value != value:
        return "-"
    return f"{value:.0f}" if 10**digits <= abs(value) + 0.5 < 1e12 else f"{value + 0.0:.{digits}g}"


def format_operand(value: float | None) -> str:
    """Format `value` to follow an operator, in parentheses if it is negative."""
    return f"({format_number(value)})" if value is not None and value < 0 else format_number(value)


def format_sum(values: Sequence[float | None], total: int | None = None) -> str:
    """Format as a + b + c, truncated if long. `total` is the full term count, if `values` holds only some."""
    show_all = (total or len(values)) <= min(len(values), MAX_DISPLAYED_TERMS)
    return " + ".join(
        [*map(format_operand, values)] if show_all else [*map(format_operand, values[:3]), "..."]
    )


def build_truncated_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], total: int | None = None
) -> StepTable:
    """Build a table of the first `rows`. `total` is the full row count, if `rows` holds only some."""
    visible_rows = rows[:MAX_DISPLAYED_TERMS]
    omitted_count = (total or len(rows)) - len(visible_rows)
    return StepTable([header, *visible_rows, *[[f"... and {omitted_count:,} more"]] * (omitted_count > 0)])
