"""Read delimited text files: infer the separator, and split the fields."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec, module_from_spec
from io import TextIOWrapper
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from heldout.errors import InputError
from heldout.io.columns.numbers import infer_decimal_mark
from heldout.io.formats.encoding import to_utf8
from heldout.io.options import ReadOptions
from heldout.io.source import ColumnSource
from heldout.io.structure.body import read_grid
from heldout.io.structure.grid import CellGrid
from heldout.io.structure.header import HEAD_ROW_COUNT, find_header, locate_header
from heldout.io.structure.line_rule import BodyTypes, get_nonempty_cells, is_value

# Ordered from least to most common within cells; the first wins a tie.
_SEPARATOR_NAMES = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "blanks"}
_SINGLE_COLUMN_SEPARATOR = "\x1f"


def _load_csv_parser() -> Any:
    """Return a private instance of csv's C module, whose field limit is not that of the process."""
    spec = find_spec("_csv")
    assert spec and spec.loader
    spec.loader.exec_module(parser := module_from_spec(spec))
    parser.field_size_limit(2**31 - 1)  # A long cell in an unused column must not cause a refusal.
    return parser


_csv = _load_csv_parser()


def read_delimited(data: bytes, name: str, options: ReadOptions) -> ColumnSource:
    """Parse the delimited text `data`, inferring whatever `options` leaves unset."""
    data, notes = to_utf8(data, name, options.encoding)
    sep = options.sep
    if sep_directive := re.match(rb'"?sep=([ -~\t])"?[,;]*(?=[\r\n])', data, re.I):
        sep, data = sep or sep_directive[1].decode(), data[sep_directive.end() :]
    head_line_count = HEAD_ROW_COUNT + min(options.header or 0, len(data))
    if sep is None:
        sep = _guess_separator(
            list(islice(_iter_lines(data), max(head_line_count - HEAD_ROW_COUNT - 1, 0), head_line_count))
        )
        if sep in _SEPARATOR_NAMES and sep != ("\t" if ".tsv" in name.lower() else ","):
            notes.append(
                f"The fields are separated by {_SEPARATOR_NAMES[sep]}. The option sep overrides this."
            )
    if sep == " ":
        data = b"\n".join(map(_collapse_whitespace, data.splitlines()))

    head = list(islice(_iter_lines(data), head_line_count))
    records = list(_iter_records(head, sep))
    rows, line_numbers = [row for _, row in records], [line_number for line_number, _ in records]
    header, start, header_notes = locate_header(rows, line_numbers, name, "line", options)
    if header and re.match(r"#( |$)", header[0]) and (sep == " " or header[0] != "#"):  # As numpy writes it.
        header = header[1:] if sep == " " and header[0] == "#" else [header[0][2:], *header[1:]]
    start = next((index for index in range(start, len(rows)) if get_nonempty_cells(rows[index])), start)
    skip_count = line_numbers[start] - 1 if start < len(rows) else len(head)

    column_count = len(header or rows[start])
    has_padded_quotes = any(f'{sep} "' in line or line.startswith(' "') for line in head)
    grid = None
    if start < len(rows) and len(rows[start]) in (column_count, column_count + 1) and not has_padded_quotes:
        offset = sum(len(line.encode()) for line in head[:skip_count])
        grid = _parse_regular_grid(data, offset, skip_count, sep, len(rows[start]))
    grid = grid or _parse_irregular_grid(
        data, skip_count, sep, column_count, BodyTypes.infer(rows[start:], options.na)
    )
    is_r_style = sep in " \t" or "".join(head[skip_count : skip_count + 1]).startswith('"')
    default_decimal = _infer_default_decimal([cell for row in rows[start:] for cell in row], sep)
    source = read_grid(
        replace(grid, header=header, is_r_style=is_r_style, separator=sep), name, options, default_decimal
    )
    return replace(source, notes=[*notes, *header_notes, *source.notes])


def _collapse_whitespace(line: bytes) -> bytes:
    """Collapse runs of whitespace, and convert R's backslash-escaped quotes to CSV's doubled quotes."""
    return b" ".join(line.replace(b'\\"', b'""').split())


def _iter_lines(data: bytes) -> Iterator[str]:
    return TextIOWrapper(pa.BufferReader(data), encoding="utf-8", newline="")


def _iter_records(lines: Iterable[str], sep: str, skip_count: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the fields of every row."""
    reader = _csv.reader(lines, delimiter=sep, skipinitialspace=sep != " ")
    line_number = skip_count + 1
    for row in reader:
        yield line_number, row
        line_number = skip_count + reader.line_num + 1


def _guess_separator(lines: list[str]) -> str:
    """Return the separator that gives most rows the same field count, below a header that matches it."""
    content = [line.strip() for line in lines if line.strip()]
    header_separators = [sep for sep in _SEPARATOR_NAMES if content and sep in content[0]]
    if len(header_separators) == 1 and (sep := header_separators[0]) != " ":
        field_counts = {len(row) for _, row in _iter_records(content, sep)}
        if len(field_counts) == 1 and field_counts != {1}:  # a regular file needs no scoring
            return sep
    scores = {}
    for sep in (sep for sep in _SEPARATOR_NAMES if sep == " " or any(sep in line for line in content)):
        if len(content) > 1 and sep not in content[0] and all(map(_is_single_number, content[1:])):
            continue  # One column of numbers with decimal commas.
        normalized_lines = (
            [_collapse_whitespace(line.encode()).decode() for line in lines] if sep == " " else lines
        )
        rows = [row for _, row in _iter_records(normalized_lines, sep)]
        if not any(map(get_nonempty_cells, rows)):
            return sep
        header, start = find_header(rows, BodyTypes.infer(rows))
        first_index = start if header is None else header
        counts = Counter(len(row) for row in rows[first_index + 1 :] if get_nonempty_cells(row)) or Counter(
            [len(rows[first_index])]
        )
        ((column_count, modal_count),) = counts.most_common(1)
        if max(column_count, len(rows[first_index])) > 1 and (sep != " " or column_count > 1):
            is_consistent = (
                min(column_count, len(rows[first_index])) > 1
                and abs(column_count - len(rows[first_index])) <= 1
                and 2 * modal_count >= counts.total()
            )
            is_plausible = any(
                is_value(cell) for row in rows[first_index + 1 : first_index + 20] for cell in row
            )
            is_plausible |= first_index == 0 and sep != " "  # A table may hold labels alone.
            has_names = not any(is_value(cell.split()[0]) for cell in get_nonempty_cells(rows[first_index]))
            has_names |= header is None and start == 0 and is_consistent  # None are expected.
            is_aligned = sep == "\t" and all(re.search(r"\S  +\S", line) for line in content)
            # Criteria in order of priority. Tabs among runs of spaces are only alignment.
            scores[sep] = (
                is_consistent and is_plausible,
                has_names and is_plausible,
                is_consistent,
                column_count > 1,
                not is_aligned,
            )
            if all(scores[sep]) and first_index == 0:
                break
    return max(scores, key=scores.__getitem__, default=_SINGLE_COLUMN_SEPARATOR)


def _is_single_number(line: str) -> bool:
    return re.fullmatch(r"-?[\d.]+(,\d+)?([eE][-+]?\d+)?|NA", line) is not None


def _infer_default_decimal(cells: list[str], sep: str) -> str | None:
    """Return the decimal mark for columns with only ambiguous cells such as 1,234, or None if it is unknown."""
    marked_cells = [cell for cell in cells if "." in cell or "," in cell]
    if sep == ",":
        has_quoted_comma = any("," in cell for cell in marked_cells)
        return None if has_quoted_comma and infer_decimal_mark(pa.array(marked_cells)) == "," else "."
    if mark := infer_decimal_mark(pa.array(marked_cells, pa.string())):
        return mark
    return (
        "."
        if sep in (" ", _SINGLE_COLUMN_SEPARATOR) or any("$" in cell or "£" in cell for cell in marked_cells)
        else None
    )


def _parse_regular_grid(
    data: bytes, offset: int, skip_count: int, sep: str, column_count: int
) -> CellGrid | None:
    """Parse with Arrow's multithreaded reader; return None unless every row is one line of `column_count` fields."""
    names = [str(index) for index in range(column_count)]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data)[offset:],
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(delimiter=sep, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    row_count = table.num_rows
    # An unmatched quote silently consumes the following lines.
    if data.find(b'"', offset) >= 0 and row_count != _count_lines(data, offset):
        return None
    return CellGrid(
        None,
        table.columns,
        np.arange(skip_count + 1, skip_count + 1 + row_count),
        field_counts=np.broadcast_to(column_count, row_count),
    )


def _count_lines(data: bytes, offset: int) -> int:
    """Count the lines from `offset` in cache-sized chunks, which is several times as fast as `bytes.count`."""
    chunks = np.array_split(np.frombuffer(data, np.uint8)[offset:], 1 + len(data) // 2**18)
    return sum(int(np.count_nonzero(chunk == ord("\n"))) for chunk in chunks) + (data[-1:] != b"\n")


def _parse_irregular_grid(
    data: bytes, skip_count: int, sep: str, column_count: int, body: BodyTypes
) -> CellGrid:
    """Parse with Python's `csv`, which accepts ragged rows and tracks line numbers. One extra column is retained."""
    lines = list(islice(_iter_lines(data), skip_count, None))
    line_numbers, field_counts = [], []
    columns: list[list[str | None]] = [[] for _ in range(column_count + 1)]
    for line_number, row in _iter_records(lines, sep, skip_count):
        if any("\n" in cell or "\r" in cell for cell in row):
            _check_quotes(lines, line_number - skip_count - 1, sep, line_number)
        if len(row) == 1 < column_count and row[0]:
            row = _split_by_other_separator(row[0], body)
        while len(row) > column_count + 1 and not row[-1].strip():
            row.pop()
        line_numbers.append(line_number)
        field_counts.append(len(row))
        for column, cell in zip(columns, row + [""] * (column_count + 1 - len(row)), strict=False):
            column.append(cell or None)
    text = [pa.chunked_array([column], pa.large_string()) for column in columns]
    return CellGrid(None, text, np.array(line_numbers, int), field_counts=np.array(field_counts, int))


def _split_by_other_separator(line: str, body: BodyTypes) -> list[str]:
    """Return the fields of `line` under any separator with which it is_consistent the body, or else `line` alone."""
    for sep in _SEPARATOR_NAMES:
        _, row = next(_iter_records([" ".join(line.split()) if sep == " " else line], sep))
        values, conflicts = body.compare_cells(row)
        if len(row) == len(body.types) and values and not conflicts and body.is_data(row, irregular=True):
            return row
    return [line]


def _check_quotes(lines: list[str], index: int, sep: str, line_number: int) -> None:
    """Raise `InputError` unless the multiline record at `index` is quoted strictly correctly."""
    following = (lines[line_index] for line_index in range(index, len(lines)))
    try:
        next(_csv.reader(following, delimiter=sep, skipinitialspace=sep != " ", strict=True))
    except _csv.Error as error:
        message = (
            f"Line {line_number} opens a quote that is not closed where its cell ends. Close or remove it."
        )
        raise InputError(message) from error
