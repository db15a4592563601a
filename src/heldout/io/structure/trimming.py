"""Apply the line rule to a grid: remove what is not data around the body, and refuse a second body."""

from collections.abc import Iterable
from itertools import islice, takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from heldout.errors import InputError
from heldout.io.columns.cells import Mask, flag_matches, get_first_bytes, normalize_text, to_mask
from heldout.io.options import ReadOptions
from heldout.io.structure.grid import CellGrid
from heldout.io.structure.header import HEAD_ROW_COUNT
from heldout.io.structure.line_rule import BodyTypes, classify_cell, get_nonempty_cells

Indices = NDArray[np.intp]

_MAX_INSPECTED_ROWS = 1000
_MAX_FULL_FOOTER_ROWS = 30
_PADDING = r"[\s\x{feff}\x{a0}]*"


def trim_to_body(grid: CellGrid, options: ReadOptions, notes: list[str]) -> CellGrid:
    """Return the rows of `grid` that are data, and append a note on the others to `notes`."""
    row_count = len(grid.line_numbers)
    head = zip(*(column[:HEAD_ROW_COUNT].fill_null("").to_pylist() for column in grid.columns), strict=True)
    body = BodyTypes.infer([row[: grid.count_fields(index)] for index, row in enumerate(head)], options.na)
    is_spaced = row_count > 2 and np.median(np.diff(grid.line_numbers[:HEAD_ROW_COUNT])) > 1

    def is_data(index: int) -> bool:
        row = grid.get_row(index)[: grid.count_fields(index)]
        is_detached = (
            index > 0 and grid.line_numbers[index] > grid.line_numbers[index - 1] + 1 and not is_spaced
        )
        return body.is_data(row, irregular=is_detached or len(row) != len(body.types))

    def count_leading_nondata_rows(indices: Iterable[int]) -> int:
        return sum(1 for _ in takewhile(lambda index: is_header[index] or not is_data(index), indices))

    candidates = _find_rows_without_values(grid, body)
    is_header = np.zeros(row_count, bool)
    if len(candidates) and len(get_nonempty_cells(grid.header or [])) > 1:
        # R writes no name above the row names.
        columns = grid.columns[max(len(body.types) - len(grid.header or []), 0) * grid.is_r_style :]
        is_header[find_header_rows(zip(grid.header or [], columns, strict=False), candidates)] = True
    start = 0 if options.footer == 0 else count_leading_nondata_rows(range(row_count))
    if options.footer is None:
        stop = row_count - count_leading_nondata_rows(range(row_count - 1, start, -1))
        # Many full rows are data whose types differ from the first rows', and must not be lost as a footer.
        full_rows = (
            index
            for index in range(stop, row_count)
            if len(get_nonempty_cells(grid.get_row(index))) >= len(body.types) > 1
        )
        stop = row_count if any(islice(full_rows, _MAX_FULL_FOOTER_ROWS, None)) else stop
    else:
        stop = max(row_count - options.footer, 0)
    is_excluded = is_header.copy()
    is_excluded[:start] = True

    leading_rows = [grid.get_row(index) for index in range(start)]
    interior = candidates[(candidates > start) & (candidates < stop) & ~is_header[candidates]]
    is_at_boundary = is_header[interior - 1] | np.append(is_header, False)[interior + 1]
    is_at_boundary |= (grid.line_numbers[interior] > grid.line_numbers[interior - 1] + 1) & (not is_spaced)
    # Elsewhere, only names can start a table, and those are text in at least two columns of values.
    is_inspected = is_at_boundary | (
        np.arange(len(interior)) < _MAX_INSPECTED_ROWS * (len(body.value_columns) > 1)
    )
    for index in interior[is_inspected].tolist() if options.footer is None else ():
        if is_excluded[index - 1] and grid.get_row(index) in leading_rows:  # the units of a repeated header
            is_excluded[index] = True
        elif not is_data(index) and _is_table_start(grid, body, index, is_header):
            raise InputError(
                f"{grid.unit.capitalize()} {grid.line_numbers[index]} is not data "
                f"({grid.quote_first_cell(index)}), but more rows follow it, as if there were two tables. "
                "Remove it, save each table in its own file, or set the option footer."
            )
    if options.footer is None:
        is_excluded[stop:] = True
    if is_excluded[: stop if options.footer else None].any():
        notes.append(
            f"What is not data was left out: {grid.format_locations(is_excluded)}, from "
            f"{grid.quote_first_cell(int(is_excluded.argmax()))}. The option footer overrides this."
        )
    is_excluded[stop:] = True
    return grid.drop_rows(is_excluded)


def find_header_rows(columns: Iterable[tuple[str, pa.ChunkedArray]], indices: Indices) -> Indices:
    """Return those of `indices` at which each column holds its name, apart from spaces and case."""
    for name, column in columns:
        if name and len(indices):
            cells = column if len(indices) == len(column) else column.take(indices)
            letters = (f"\\x{{{ord(letter):x}}}" for letter in normalize_text(name).replace(" ", ""))
            indices = indices[flag_matches(cells, _PADDING.join(["(?i)", *letters, ""]))]
    return indices


def find_text_rows(columns: Iterable[pa.ChunkedArray], row_count: int) -> Indices:
    """Return the indices of the rows in which no cell of `columns` starts with a digit, a point or a minus."""
    is_text = np.ones(row_count, bool)
    for first_bytes in map(get_first_bytes, columns):
        is_text &= (first_bytes < ord("-")) | (first_bytes > ord("9"))
        if not is_text.any():
            break
    return np.flatnonzero(is_text)


def _find_rows_without_values(grid: CellGrid, body: BodyTypes) -> Indices:
    """Return the indices of the rows that may not be data, which spares the others the line rule."""
    header = [*(grid.header or []), *[""] * len(body.types)]
    columns = [
        grid.columns[index] for index in body.value_columns if classify_cell(header[index]) != "number"
    ]
    indices = find_text_rows(columns, len(grid.line_numbers))
    for column in columns:  # Amounts and padded numbers start with other characters.
        if not len(indices):
            break
        indices = indices[~to_mask(pc.match_substring_regex(column.take(indices), r"^\W*\d[^\pL]*$"))]
    return indices


def _is_table_start(grid: CellGrid, body: BodyTypes, index: int, is_header: Mask) -> bool:
    """Return whether an interior row that is not data is a title or a header, and not a row of bad cells."""
    row = grid.get_row(index)
    is_detached = grid.line_numbers[index] > grid.line_numbers[index - 1] + 1
    has_names = len({row[conflict] for conflict in body.compare_cells(row)[1]}) > 1
    return bool(is_detached or has_names or is_header[index + 1])
