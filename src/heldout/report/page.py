"""A page as plain values. `text.py` and `html.py` render it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class TableRow(NamedTuple):
    """A row of a table. With one cell, it is a heading for the rows below."""

    cells: Sequence[str]
    style: str = ""  # CSS classes, any of: best, baseline, indented


class PageTable(NamedTuple):
    """Formatted cells. The first column holds labels, and a column without a heading holds words."""

    header: Sequence[str]
    rows: Sequence[TableRow]
    caption: str = ""
    footer: str = ""


@dataclass(frozen=True, eq=False)
class Section:
    heading: str
    text: Sequence[str] = ()
    tables: Sequence[PageTable] = ()
    notes: Sequence[str] = ()
    plots: Sequence[str] = ()  # by kind
    facts: Sequence[tuple[str, str]] = ()
    code: str = ""
    headline: str = ""  # a finding that the report repeats under its verdict


@dataclass(frozen=True)
class Page:
    """A result's summary, followed by any sections."""

    title: str
    subtitle: str
    verdict: Sequence[str]
    tables: Sequence[PageTable] = ()
    notes: Sequence[str] = ()
    sections: Sequence[Section] = ()
