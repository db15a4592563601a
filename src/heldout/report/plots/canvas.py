"""The shared plot style, and rendering of a plot to a figure or file."""

import re
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import pairwise
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator
from rich.cells import cell_len

from heldout.messages import format_list
from heldout.report.plots.fonts import find_missing_glyphs, fit_labels, select_font_families, wrap_label

# The colorblind-safe Okabe-Ito palette. Series also differ in markers and dashes.
BLUE, RED, GREEN, AMBER, PINK, SKY = "#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9"
TEXT_COLOR, GRAY, GRID_COLOR = "#1d2733", "#6b7683", "#e3e7eb"
SERIES_STYLES: tuple[dict[str, Any], ...] = tuple(
    {"color": color, "linestyle": dashes, "linewidth": 1.6}
    for color, dashes in zip(
        (BLUE, RED, GREEN, PINK, AMBER, SKY), ("-", "--", "-.", ":", "-", "--"), strict=True
    )
)
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": GRAY, "linewidth": 0.9, "linestyle": (0, (2, 2))}
HIGHLIGHT_STYLE: dict[str, Any] = {
    "marker": "o",
    "ms": 12,
    "mfc": "none",
    "mec": TEXT_COLOR,
    "mew": 1.3,
    "ls": "",
    "zorder": 5,
}
FONT_SIZE = 9.5  # of text, in points

_STANDALONE_WIDTH, _PAGE_WIDTH = 6.4, 4.7  # inches; a page's plot must stay legible on a phone
_CHARS_PER_INCH = 15

# rcParams are process-wide: overlapping contexts would restore each other's values
_rc_lock = threading.Lock()

LegendEntries = list[tuple[Any, str]]  # (artist or artists, label) pairs


@dataclass(frozen=True)
class Plot:
    """A title, a caption and a function that draws on an Axes and returns the legend entries."""

    title: str
    caption: str  # shown on HTML pages
    draw: Callable[[Axes], LegendEntries]
    height: float = 3.5


def override_style(style: Mapping[str, Any], **changes: Any) -> dict[str, Any]:
    return {**style, **changes}


class NotebookFigure(Figure):
    """A figure that notebooks display even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        return serialize_figure(self, "png", dpi=110)


def render_figure(plot: Plot, ax: Axes | None = None, *, on_page: bool = False) -> Figure:
    """Draw `plot` on `ax` or a new figure. With `on_page`, omit the title, which the page supplies."""
    if ax is None:
        size = (_PAGE_WIDTH, plot.height) if on_page else (_STANDALONE_WIDTH, plot.height + 0.7)
        ax = NotebookFigure(size, layout="constrained").add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(GRAY)
    ax.tick_params(which="both", color=GRAY, labelcolor=TEXT_COLOR, labelsize=FONT_SIZE - 0.5, length=3)
    ax.grid(axis="y", color=GRID_COLOR, linewidth=0.7)
    ax.set_axisbelow(True)
    ax.yaxis.get_offset_text().set(ha="right")  # a multiplier such as 1e6, clear of the legend
    legend = plot.draw(ax)
    figure = ax.get_figure(root=True)
    assert figure
    max_width = max(20, int(ax.get_position().width * figure.get_figwidth() * _CHARS_PER_INCH))
    # Long y tick labels narrow the axes, so the legend then extends over them.
    tick_labels = ax.get_yticklabels() if isinstance(ax.yaxis.get_major_locator(), FixedLocator) else []
    label_width = max(
        [0, *(cell_len(line) - 7 for tick_label in tick_labels for line in tick_label.get_text().split("\n"))]
    )
    legend_rows = _add_legend(ax, legend, max_width, right=label_width > 0)
    max_width = max(max_width - label_width, 12)
    if not on_page:
        title = wrap_label(plot.title, int(max_width * 0.72), 2)
        ax.set_title(
            title,
            loc="left",
            size=FONT_SIZE + 1.5,
            weight="bold",
            color=TEXT_COLOR,
            pad=8 + 14.5 * legend_rows,
        )
    for label, limit in ((ax.xaxis.label, max_width), (ax.yaxis.label, 34)):
        label.set(text=wrap_label(label.get_text(), limit, 2), size=FONT_SIZE, color=TEXT_COLOR)
    for text in ax.findobj(Text):
        text.set(parse_math=False, usetex=False, fontfamily=select_font_families(text.get_text()))
    return figure


def _add_legend(ax: Axes, legend: LegendEntries, max_width: int, *, right: bool) -> int:
    """Add the legend above the axes and return its row count."""
    if not legend:
        return 0
    labels = fit_labels([label for _, label in legend], max_width - 6)

    def measure_width(columns: int) -> int:
        size, longer = divmod(len(labels), columns)
        starts = [column * size + min(column, longer) for column in range(columns + 1)]
        return sum(6 + max(map(cell_len, labels[a:b])) for a, b in pairwise(starts))

    columns = max(
        count for count in range(1, len(labels) + 1) if count == 1 or measure_width(count) <= max_width
    )
    ax.legend(
        [tuple(artist) if isinstance(artist, list) else artist for artist, _ in legend],
        labels,
        loc="lower right" if right else "lower left",
        bbox_to_anchor=(float(right), 1.015),
        ncols=columns,
        frameon=False,
        fontsize=FONT_SIZE - 0.5,
        labelcolor=TEXT_COLOR,
        borderpad=0.2,
        borderaxespad=0,
        columnspacing=1.2,
        handletextpad=0.5,
    )
    return -(-len(labels) // columns)


def set_category_ticks(ax: Axes, labels: Sequence[str]) -> int:
    """Label the x positions 0, 1, 2, ..., rotated if crowded. Return the step between labeled ticks."""
    step = -(-len(labels) // 24)
    needs_rotation = max(map(cell_len, labels)) * len(labels) > 42
    style: dict[str, Any] = {"rotation": 45 if len(labels) <= 14 else 90, "ha": "right", "va": "center"}
    style = style | {"rotation_mode": "anchor"} if needs_rotation else {}
    ax.set_xticks(
        range(0, len(labels), step), fit_labels(labels[::step], 18 if needs_rotation else 42), **style
    )
    ax.set_xlim(-0.6, len(labels) - 0.4)
    return step


def serialize_figure(figure: Figure, format_: str, dpi: int = 160) -> bytes:
    """Return `figure` as deterministic bytes. SVG keeps text as text, for the viewer's fonts to draw."""
    file, metadata = BytesIO(), {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
    with (
        _rc_lock,
        rc_context({"svg.fonttype": "none", "svg.hashsalt": "heldout", "pdf.fonttype": 3}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(file, format=format_, dpi=dpi, metadata=metadata.get(format_))
    if format_ != "svg" and (
        missing_glyphs := find_missing_glyphs("".join(text.get_text() for text in figure.findobj(Text)))
    ):
        message = (
            f"No installed font has {format_list(missing_glyphs)}. "
            "Install one, such as Noto, or write the plot as SVG."
        )
        warnings.warn(message, stacklevel=3)
    return file.getvalue()


def render_inline_svg(plot: Plot) -> str:
    """Render `plot` as SVG without the prologue, or the IDs that would repeat across plots."""
    text = serialize_figure(render_figure(plot, on_page=True), "svg").decode()
    return re.sub(
        r'(?s)<metadata>.*?</metadata>|(?<=<g) id="[^"]*"|(?<=>)\n *(?=<)', "", text[text.index("<svg") :]
    )
