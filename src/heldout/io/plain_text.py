"""Lay out paragraphs and tables in 80 columns."""

import textwrap
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from heldout.io.output import clean_prose
from heldout.messages import escape_controls

LINE_WIDTH = 80
_MIN_LABEL_WIDTH = 8


def wrap_paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(clean_prose(text), LINE_WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def format_grid(rows: Sequence[Sequence[str]], left_aligned: Sequence[int] = ()) -> str:
    """Format `rows` as a label column and right-aligned columns, except for those in `left_aligned`.

    A single-cell row or an overlong label gets a separate line. Columns that exceed the line width are split
    across tables.
    """
    cells = [[escape_controls(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*(row for row in cells if row[1:]), strict=True)]

    def pad_cell(row: list[str], i: int) -> str:
        pad = " " * (widths[i] - cell_len(row[i]))
        return f"  {row[i]}{pad}" if i in left_aligned else f"  {pad}{row[i]}"

    def format_columns(columns: list[int]) -> str:
        available_width = LINE_WIDTH - 2 - sum(2 + widths[i] for i in columns)
        if available_width < min(widths[0], _MIN_LABEL_WIDTH) and columns[1:]:
            half = -(-len(columns) // 2)
            return f"{format_columns(columns[:half])}\n\n{format_columns(columns[half:])}"
        width = max(
            (size for row in cells if row[1:] and (size := cell_len(row[0])) <= available_width), default=0
        )
        lines = []
        for row in cells:
            label = row[0]
            if not row[1:] or cell_len(label) > width:
                lines += textwrap.wrap(label, LINE_WIDTH, initial_indent="  ", subsequent_indent="      ")
                label = ""
            if row[1:]:
                lines.append(
                    f"  {set_cell_size(label, width)}{''.join(pad_cell(row, i) for i in columns)}".rstrip()
                )
        return "\n".join(lines)

    return format_columns([i for i in range(1, len(widths)) if widths[i]])
