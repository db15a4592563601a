"""Build a table from the cells below a header, dropping empty rows and columns, footers and row names."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.errors import InputError
from heldout.io.columns.cells import Mask, ParseContext, get_first_bytes, normalize_text, quote_cell, to_mask
from heldout.io.options import ReadOptions
from heldout.io.source import ColumnSource
from heldout.io.structure.grid import CellGrid
from heldout.io.structure.line_rule import is_value
from heldout.io.structure.summary_rows import drop_summary_rows
from heldout.io.structure.trimming import trim_to_body
from heldout.messages import format_count, format_list

_INDEX_NAME_PATTERN = re.compile(r"|Unnamed: 0(\.\d+)?|\.\.\.1")  # pandas' and readr's for an unnamed column


def read_grid(grid: CellGrid, name: str, options: ReadOptions, default_decimal: str | None) -> ColumnSource:
    """Return the data columns of `grid`, with notes on the rows and columns that were dropped."""
    notes: list[str] = []
    grid = trim_to_body(grid.drop_rows(_flag_empty_rows(grid)), options, notes)
    if options.footer is None:
        grid = drop_summary_rows(grid, ParseContext("", options, default_decimal), notes)
    if not len(grid.line_numbers):
        raise InputError(f"{name} has no rows of data below the column names.")

    header = _align_header(grid, options.row_names, notes)
    indices = [index for index in range(len(header)) if not _is_empty(grid.columns[index])]
    if empty_names := [
        header[index] for index in sorted({*range(len(header))} - {*indices}) if header[index]
    ]:
        notes.append(f"Columns that hold nothing were left out: {format_list(empty_names)}.")
    indices = indices[_count_row_name_columns(grid, header, indices[:-1], options.row_names, notes) :]
    names = [header[index] or f"V{index + 1}" for index in indices]
    if grid.header and (unnamed := [f"V{index + 1}" for index in indices if not header[index]]):
        notes.append(f"Columns without a name are called by their position: {format_list(unnamed)}.")

    def fetch_column(position: int) -> Any:
        return (
            grid.columns[indices[position]]
            if grid.typed_cells is None
            else grid.typed_cells[:, indices[position]]
        )

    return ColumnSource(
        names,
        len(grid.line_numbers),
        fetch_column,
        notes,
        default_decimal=default_decimal,
        format_location=lambda row: f"{grid.unit} {grid.line_numbers[row]}",
        empty_names=empty_names,
        is_untyped=True,
        grid=grid,
        field_indices=indices,
    )


def _flag_blank_cells(column: pa.ChunkedArray) -> Mask:
    first_bytes = get_first_bytes(column)
    is_blank = first_bytes == 0
    if (may_be_space := ~is_blank & ((first_bytes <= ord(" ")) | (first_bytes > 127))).any():
        is_blank[may_be_space] = to_mask(pc.utf8_is_space(column.filter(may_be_space)))
    return is_blank


def _is_empty(column: pa.ChunkedArray) -> bool:
    return not (column[0].as_py() or "").strip() and bool(_flag_blank_cells(column).all())


def _flag_empty_rows(grid: CellGrid) -> Mask:
    is_empty = np.ones(len(grid.line_numbers), bool)
    for column in grid.columns:
        if not is_empty.any():
            break
        is_empty &= _flag_blank_cells(column)
    return is_empty


def _align_header(grid: CellGrid, row_names: bool | None, notes: list[str]) -> list[str]:
    """Return one name per column, after checking that the field counts of the rows match the header."""
    if grid.field_counts is None:
        return grid.header or [""] * len(grid.columns)
    header = grid.header or [""] * int(grid.field_counts[0])
    column_count = len(header)
    if len(grid.columns) > column_count:
        is_too_long = ~_flag_blank_cells(grid.columns[column_count]) | (grid.field_counts > column_count + 1)
        is_shifted = 2 * np.count_nonzero(grid.field_counts == column_count + 1) > len(grid.field_counts)
        may_have_row_names = is_shifted and is_too_long.any()
        if may_have_row_names and (
            row_names is not None or (grid.is_r_style and _are_row_names(grid.columns[0]))
        ):
            header, column_count = ["", *header], column_count + 1
            is_too_long = grid.field_counts > column_count
        if is_too_long.any():
            index = int(is_too_long.argmax())
            raise InputError(
                f"Line {grid.line_numbers[index]} has {grid.field_counts[index]} fields, but the header has "
                f"{column_count}. It starts with {quote_cell(normalize_text(' '.join(grid.get_row(index))))}. "
                "Put quotes around cells that hold the separator, or set the option sep, header or row_names."
            )
    name_count = max((index + 1 for index, label in enumerate(header) if label), default=column_count)
    if (is_too_short := grid.field_counts < name_count).any():
        if grid.separator == " ":  # whitespace does not show which cell is empty
            fields = format_count(grid.field_counts[is_too_short][0], "field")
            raise InputError(
                f"Line {grid.line_numbers[is_too_short][0]} has {fields}, but the header has {name_count}. "
                "Write NA in empty cells and quotes around names that hold spaces, or set the option sep."
            )
        lines = grid.format_locations(is_too_short)
        notes.append(f"There are fewer fields than names in {lines}. The last cells count as missing.")
    return header


def _count_row_name_columns(
    grid: CellGrid, header: list[str], column_indices: list[int], row_names: bool | None, notes: list[str]
) -> int:
    """Count the leading columns of row names. Every round trip that saves an index adds one."""
    if row_names is not None or grid.header is None:
        return int(bool(row_names and column_indices))
    count = 0
    for index in column_indices:
        if not (
            _INDEX_NAME_PATTERN.fullmatch(header[index])
            and (header[index] or not count)
            and _are_row_names(grid.columns[index])
        ):
            break
        count += 1
    if count:
        description = (
            "column holds row names, and was" if count == 1 else f"{count} columns hold row names, and were"
        )
        notes.append(f"The first {description} left out. The option row_names overrides this.")
    return count


def _are_row_names(column: pa.ChunkedArray) -> bool:
    """Return whether `column` holds distinct integers or names. Measurements and dates count as data."""
    head = [cell or "" for cell in column[:100].to_pylist()]
    plausible = all(cell.strip().isdecimal() or (cell.strip() and not is_value(cell)) for cell in head)
    return plausible and len(column.unique()) == len(column)
