"""Locate the header among the first rows of a file or sheet."""

import re
from collections.abc import Sequence
from itertools import pairwise

from heldout.errors import InputError
from heldout.io.columns.cells import normalize_text, quote_cell
from heldout.io.options import ReadOptions
from heldout.io.structure.grid import format_line_ranges
from heldout.io.structure.line_rule import BodyTypes, Row, classify_cell, get_nonempty_cells, is_value

HEAD_ROW_COUNT = 200  # The number of rows from which the layout is inferred.

_YEAR = re.compile(r"\s*(19|20)\d\d\s*")
_METADATA = re.compile(r"\s*#.*|.*:\s*", re.S)


def find_header(rows: Sequence[Row], body_types: BodyTypes) -> tuple[int | None, int]:
    """Return the index of the header, or None if there is none, and the index at which the body starts."""
    indices = [index for index, row in enumerate(rows) if get_nonempty_cells(row)]
    typical_count = min((len(get_nonempty_cells(row)) for row in body_types.sample), default=1)
    wide_indices = [
        index for index in indices if 2 * len(get_nonempty_cells(rows[index])) > typical_count
    ] or indices
    if not body_types.value_columns:  # Names are text too, so only recurring labels show that there are none.
        regular_indices = (index for index in wide_indices if len(rows[index]) >= len(body_types.types) - 1)
        first = next((index for index in regular_indices if not _is_metadata(rows[index])), wide_indices[0])
        is_data = rows[first] in rows[first + 1 : first + 2] or _has_recurring_labels(rows[first], body_types)
        return (None, first) if is_data else (first, first + 1)

    body_indices = (index for index in wide_indices if _is_body_start(rows[index], body_types))
    start = next(body_indices, len(rows))
    if start == wide_indices[0] and wide_indices[2:]:
        second_row = rows[wide_indices[1]]
        if _is_names(second_row, body_types) and not body_types.is_data(second_row):  # below column numbers
            start = next(body_indices, len(rows))

    def rank_names(index: int) -> tuple[bool, int, bool]:
        row = rows[index]
        is_last_comment = all(later_row[0].startswith("#") for later_row in rows[index:start] if later_row)
        name_count = len(
            {*get_nonempty_cells(row[-len(body_types.types) :][len(row) >= len(body_types.types) :])}
        )
        surplus_count = max(len(get_nonempty_cells(row)) - len(body_types.types) - (row[0] == "#"), 0)
        return (
            is_last_comment or not _is_metadata(row),
            name_count - surplus_count,
            len(row) == len(body_types.types),
        )

    # A title fills only the first column. Names may be few, since a row index has none.
    candidates = [
        index
        for index in indices
        if index < start and (index in wide_indices or get_nonempty_cells(rows[index][1:]))
    ]
    names = [
        index
        for index in candidates
        if _is_names(rows[index], body_types) or not body_types.is_data(rows[index])
    ]
    names += [index for index in candidates if _is_numeric_header(rows[index], body_types)]
    conflict_indices = [index for index in candidates if not _is_body_start(rows[index], body_types)]
    ranks = {index: rank_names(index) for index in names or conflict_indices[:1]}
    best_rank = max(ranks.values(), default=None)
    # Of lines that tie, the last is nearest the body, unless it holds the units of the line above it.
    header = max(
        (index for index in ranks if ranks[index] == best_rank != ranks.get(index - 1)), default=None
    )
    if header is not None and (start < len(rows) or header in names):
        return header, header + 1
    if start == len(rows):
        return wide_indices[0], wide_indices[0] + 1
    while (
        start
        and len(rows[start - 1]) == len(body_types.types)
        and body_types.is_data(rows[start - 1], irregular=True)
    ):
        start -= 1
    return None, start


def _is_body_start(row: Row, body_types: BodyTypes) -> bool:
    values, conflicts = body_types.compare_cells(row)
    if _is_metadata(row) and not any(map(_is_metadata, body_types.sample[-1:])):
        return False
    return (
        bool(values)
        and not conflicts
        and len(row) == len(body_types.types)
        and not _is_numeric_header(row, body_types)
    )


def _is_metadata(row: Row) -> bool:
    """Return whether `row` is a comment, or a key and its value."""
    first_cell = get_nonempty_cells(row)[0]
    return (
        _METADATA.fullmatch(first_cell) is not None and classify_cell(first_cell) == "text" and row[0] != "#"
    )


def _is_names(row: Row, body_types: BodyTypes) -> bool:
    values, conflicts = body_types.compare_cells(row)
    return len(conflicts) >= max(len(values), 1) and len({*get_nonempty_cells(row)}) > min(
        len(body_types.types) - 1, 1
    )


def _has_recurring_labels(row: Row, body_types: BodyTypes) -> bool:
    header_count = body_types.sample.count(row)
    if header_count > 2 + len(body_types.sample) / 5:  # too many for a repeated header
        return True
    return 2 * sum(body_types.count_occurrences(*cell) > header_count for cell in enumerate(row)) > max(
        len(row), 2
    )


def _is_numeric_header(row: Row, body_types: BodyTypes) -> bool:
    """Return whether the values in `row` name their columns: years, dates or a progression, above other numbers."""
    indices = [index for index in body_types.value_columns if index < len(row) and is_value(row[index])]
    cells = [row[index] for index in indices]
    if not cells or row in body_types.sample[1:] or body_types.count_occurrences(0, row[0]) > 1:
        return False
    if all(classify_cell(row[index]) != body_types.types[index] for index in indices):
        return True
    if len(cells) == len(row):  # Without a name or a gap above the row labels, it is data.
        return False
    if all(map(_YEAR.fullmatch, cells)):
        return not all(
            any(_YEAR.fullmatch(body_row[index]) for body_row in body_types.sample[1:]) for index in indices
        )
    return _is_progression(cells) and not any(
        _is_progression([body_row[index] for index in indices]) for body_row in body_types.sample[1:]
    )


def _is_progression(cells: Row) -> bool:
    if len(cells) < 3 or not all(cell.strip().isdecimal() and len(cell) < 9 for cell in cells):
        return False
    steps = {int(right) - int(left) for left, right in pairwise(cells)}
    return len(steps) == 1 and min(steps) > 0


def locate_header(
    rows: Sequence[Row], line_numbers: Sequence[int], name: str, unit: str, options: ReadOptions
) -> tuple[list[str] | None, int, list[str]]:
    """Return the names if there are any, the index of the first row of data, and notes on the inference."""
    if not any(map(get_nonempty_cells, rows)):
        raise InputError(f"{name} is empty. It should hold a row of column names, and rows of data below.")
    if options.header == 0:
        return None, 0, []
    if options.header is not None:
        if options.header not in line_numbers[: len(rows)] or not get_nonempty_cells(
            rows[line_numbers.index(options.header)]
        ):
            raise InputError(f"{name} has no names in {unit} {options.header}. Correct the option header.")
        index = line_numbers.index(options.header)
        return _normalize_names(rows[index]), index + 1, []

    header, start = find_header(rows, BodyTypes.infer(rows, options.na))
    first = start if header is None else header
    notes, override_hint = [], "The option header overrides this."
    if titles := [index for index in range(first) if get_nonempty_cells(rows[index])]:
        _check_no_table_above(rows[:first], line_numbers, unit)
        lines = format_line_ranges([line_numbers[index] for index in titles], unit)
        title = quote_cell(get_nonempty_cells(rows[titles[0]])[0])
        notes.append(f"The table starts below a title: {lines}, from {title}. {override_hint}")
    if header is None:
        notes.append(
            f"{unit.title()} {line_numbers[first]} holds no names, so the columns are V1, V2 and so on. {override_hint}"
        )
        return None, start, notes
    if values := [cell for cell in rows[header] if is_value(cell)]:
        line = f"{unit.title()} {line_numbers[header]}"
        notes.append(f"{line} was read as names, though it holds {quote_cell(values[0])}. {override_hint}")
    return _normalize_names(rows[header]), start, notes


def _check_no_table_above(rows: Sequence[Row], numbers: Sequence[int], unit: str) -> None:
    """Refuse three consecutive rows of one width with several values each, which are a body of their own."""
    shapes = [len(row) * (sum(map(is_value, row)) > 1 and not _is_metadata(row)) for row in rows]
    for index in range(len(rows) - 2):
        if shapes[index] and shapes[index] == shapes[index + 1] == shapes[index + 2]:
            raise InputError(
                f"There are two tables: one has rows from {unit} {numbers[index]}, and another starts in {unit} "
                f"{numbers[len(rows)]}. Save each in its own file, or select one with the options header and footer."
            )


def _normalize_names(row: Row) -> list[str]:
    return [normalize_text(cell) for cell in row]
