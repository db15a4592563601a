"""Truncate and wrap plot labels, and select fonts that have their glyphs."""

from collections.abc import Sequence
from functools import cache

from matplotlib.font_manager import findfont, fontManager, get_font
from rich.cells import cell_len, chop_cells

from heldout.messages import escape_controls

_DEFAULT_FONT = "DejaVu Sans"  # it comes with matplotlib


def truncate_middle(text: str, max_width: int) -> str:
    """Fit `text` on one line of `max_width` by eliding its middle, since formulas mostly differ at their ends."""
    text = escape_controls(text).replace("\n", " ")
    if cell_len(text) <= max_width:
        return text
    half = max(2, (max_width - 1) // 2)
    return f"{chop_cells(text, half)[0]}…{chop_cells(text[::-1], half)[0][::-1]}"


def wrap_label(text: str, max_width: int, max_lines: int) -> str:
    lines = [""]
    for word in truncate_middle(text, max_width * max_lines * 7 // 8 if max_lines > 1 else max_width).split(
        " "
    ):
        if lines[-1] and cell_len(f"{lines[-1]} {word}") <= max_width:
            lines[-1] += f" {word}"
        else:
            lines += chop_cells(word, max_width)
    return "\n".join(filter(None, lines))


def fit_labels(labels: Sequence[str], max_width: int, max_lines: int = 1) -> list[str]:
    """Wrap and truncate `labels`, numbering them if truncation creates duplicates."""
    truncated = [wrap_label(label, max_width, max_lines) for label in labels]
    if len(set(truncated)) == len(set(labels)):
        return truncated
    return [wrap_label(f"{number}. {label}", max_width, max_lines) for number, label in enumerate(labels, 1)]


def select_font_families(text: str) -> list[str]:
    """Return the default font, then installed fallbacks for the glyphs that it lacks."""
    fallbacks = (_find_font_family(character) for character in dict.fromkeys(text) if not character.isascii())
    return [*dict.fromkeys([_DEFAULT_FONT, *filter(None, fallbacks)]), "sans-serif"]


def find_missing_glyphs(text: str) -> list[str]:
    return [
        character
        for character in dict.fromkeys(text)
        if not character.isascii() and not _find_font_family(character)
    ]


@cache
def _find_font_family(character: str) -> str | None:
    if get_font(findfont(_DEFAULT_FONT)).get_char_index(ord(character)):
        return _DEFAULT_FONT
    regular_fonts = (
        font_entry
        for font_entry in fontManager.ttflist
        if font_entry.style == "normal" and font_entry.weight == 400
    )
    for font in sorted(
        regular_fonts,
        key=lambda font_entry: ("Sans" not in font_entry.name, len(font_entry.name), font_entry.name),
    ):
        # matplotlib's Last Resort font has a placeholder for every letter.
        if not font.name.startswith("Last Resort") and get_font(font.fname).get_char_index(ord(character)):
            return font.name
    return None
