"""Render a page as HTML."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from heldout.io.output import clean_prose
from heldout.report.page import Page, PageTable


class RenderedPlot(NamedTuple):
    title: str
    caption: str
    image: str  # inline SVG for a document, and a base64 PNG for a fragment


def render_document(page: Page, plots: Mapping[str, RenderedPlot]) -> str:
    """Render `page` as self-contained HTML that fetches no script, font or image."""
    return _get_environment().get_template("page.html").render(page=page, plots=plots)


def render_fragment(page: Page, plots: Mapping[str, RenderedPlot]) -> str:
    """Render `page` as an HTML fragment that inherits a notebook's style.

    Plots are images, because a notebook strips inline SVG from output that it does not trust.
    """
    return _get_environment().get_template("notebook.html").render(page=page, plots=plots)


def _measure_longest_words(table: PageTable) -> list[int]:
    """Return the length of the longest word in each column."""
    rows = (table.header, *(row.cells for row in table.rows if row.cells[1:]))
    return [max(map(len, " ".join(column).split()), default=0) for column in zip(*rows, strict=True)]


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("heldout.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: clean_prose(value) if type(value) is str else value,
    )
    environment.globals["measure_longest_words"] = _measure_longest_words
    return environment
