"""Excel and OpenDocument workbooks."""

import re
from dataclasses import replace
from io import BytesIO
from typing import Any

import numpy as np
import pyarrow as pa

from heldout.errors import InputError
from heldout.io.columns.cells import format_label, normalize_text
from heldout.io.columns.numbers import infer_decimal_mark
from heldout.io.compression import ZIP_SIGNATURE
from heldout.io.options import ReadOptions
from heldout.io.source import ColumnSource
from heldout.io.structure.body import read_grid
from heldout.io.structure.grid import CellGrid
from heldout.io.structure.header import HEAD_ROW_COUNT, locate_header
from heldout.messages import format_list, format_suggestion

MAX_CELL_COUNT = 50_000_000
MAX_EMPTY_CELL_COUNT = 10_000_000
# The column letters and row number of a cell that is not an empty element.
_XLSX_CELL = re.compile(rb' r="([A-Z]+)(\d+)"[^>]*(?<!/)>')


def read_workbook(data: bytes, name: str, options: ReadOptions) -> ColumnSource:
    """Read `options.sheet`, or else the first visible sheet with at least a quarter of the largest one's data."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    workbook = CalamineWorkbook.from_filelike(BytesIO(data))
    sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if options.sheet is not None:
        names = [_resolve_sheet_name(options.sheet, [sheet.name for sheet in sheets], name)]
    else:
        names = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    _check_xlsx_extents(data, names)
    contents = {}
    for sheet_name in names:
        worksheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)
        if worksheet.end is not None:
            _check_extent(sheet_name, worksheet.end[0] + 1, worksheet.end[1] + 1)
            contents[sheet_name] = worksheet.to_python(skip_empty_area=False)
    if not contents:
        raise InputError(f"{name if options.sheet is None else f'The sheet {names[0]}'} is empty.")

    # Cover sheets, notes and summaries hold few data cells. Among similar sheets, use the first.
    sizes = {sheet: _count_data_cells(rows) for sheet, rows in contents.items()}
    selected_sheet = next(sheet for sheet, size in sizes.items() if 4 * size >= max(sizes.values()))
    source = _read_sheet(contents[selected_sheet], name, options)
    if other_sheets := [sheet for sheet in contents if sheet != selected_sheet]:
        note = f"The sheet {selected_sheet} was read, not {format_list(other_sheets)}. The option sheet overrides this."
        return replace(source, notes=[note, *source.notes])
    return source


def _check_xlsx_extents(data: bytes, sheet_names: list[str]) -> None:
    """Check the sheets in the XML, because calamine allocates a sheet's whole rectangle as it loads it."""
    from xml.etree.ElementTree import fromstring
    from zipfile import ZipFile

    if not data.startswith(ZIP_SIGNATURE):
        return
    with ZipFile(BytesIO(data)) as archive:
        members = {member.lower(): member for member in archive.namelist()}
        if "xl/workbook.xml" not in members:
            return
        relations = fromstring(archive.read(members["xl/_rels/workbook.xml.rels"]))
        targets = {relation.get("Id"): relation.get("Target", "").lower() for relation in relations}
        for sheet in fromstring(archive.read(members["xl/workbook.xml"])).iterfind(".//{*}sheet"):
            if sheet.get("name") not in sheet_names:
                continue
            target = next(targets[value] for key, value in sheet.items() if key.endswith("}id"))
            xml = archive.read(members["xl/" + target.lstrip("/").removeprefix("xl/")])
            last_column, last_row, cell_count = b"", b"0", 0
            for cell in _XLSX_CELL.finditer(xml):
                column, last_row = cell.groups()
                cell_count += 1
                if (len(column), column) > (len(last_column), last_column):
                    last_column = column
            column_count = sum(26**power * (letter - 64) for power, letter in enumerate(last_column[::-1]))
            _check_extent(sheet.attrib["name"], int(last_row), column_count, cell_count)


def _check_extent(
    sheet_name: str, row_count: int, column_count: int, nonempty_count: int = MAX_CELL_COUNT
) -> None:
    cell_count = row_count * column_count
    if cell_count > MAX_CELL_COUNT or cell_count - nonempty_count > MAX_EMPTY_CELL_COUNT:
        raise InputError(
            f"The sheet {sheet_name} extends to row {row_count:,} and column {column_count:,}, past the limit of "
            f"{MAX_CELL_COUNT:,} cells, or {MAX_EMPTY_CELL_COUNT:,} empty ones. Delete any stray cell far from the "
            "table, choose another sheet with the option sheet, or save the table as CSV."
        )


def _resolve_sheet_name(requested: str, sheets: list[str], name: str) -> str:
    for sheet in sheets:
        if normalize_text(sheet).casefold() == normalize_text(requested).casefold():
            return sheet
    if requested.isdecimal() and 1 <= int(requested) <= len(sheets):
        return sheets[int(requested) - 1]
    raise InputError(f"{name} has no sheet {requested}. {format_suggestion(requested, sheets)}")


def _count_data_cells(rows: list[list[Any]]) -> int:
    """Count the cells that are not strings or are short strings, which excludes prose."""
    return sum(not isinstance(cell, str) or 0 < len(cell) <= 20 for row in rows for cell in row)


def _read_sheet(rows: list[list[Any]], name: str, options: ReadOptions) -> ColumnSource:
    text = [[format_label(cell) for cell in row] for row in rows]
    row_numbers = range(1, len(rows) + 1)
    head_row_count = HEAD_ROW_COUNT + (options.header or 0)
    header, start, notes = locate_header(text[:head_row_count], row_numbers, name, "row", options)
    cells = np.array(rows, dtype=object)[start:]
    cells[cells == ""] = None
    grid = CellGrid(
        header,
        [
            pa.chunked_array([[row[index] for row in text[start:]]], pa.string())
            for index in range(len(rows[0]))
        ],
        np.array(row_numbers[start:]),
        unit="sheet row",
        typed_cells=cells,
    )
    text_cells = pa.array(
        [cell for cell in cells[:HEAD_ROW_COUNT].flat if isinstance(cell, str)], pa.string()
    )
    source = read_grid(grid, name, options, infer_decimal_mark(text_cells) or ".")
    return replace(source, notes=[*notes, *source.notes])
