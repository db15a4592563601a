"""Classify lines: a line is data, and not a title, header or comment, if it matches the body's column types."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

from heldout.caching import cached_property
from heldout.io.columns.cells import DASH_PATTERN, EXCEL_ERROR_PATTERN, MISSING_SYMBOLS, MISSING_WORDS

Row = Sequence[str]
CellType = Literal["missing", "number", "date", "text"]

_SAMPLE_ROW_COUNT = 30
_VALUE = re.compile(r"[-+−($€£¥\s]*[.,]?\d[-\d.,:/'’\s]*([eE][-+]?\d+)?(?:[%)€][%)€\s]*)?")
_FLAGGED_VALUE = re.compile(r"[-+<>~≤≥ ]*\d[\d.,]* ?\S{0,3}|[-+]?(?i:inf|infinity)")  # such as <0.5 or 12.5p
_DATE = re.compile(r"\d[-/:]\d|\d\.\d\d?\.\d")
_MISSING = re.compile(rf"|{DASH_PATTERN}|{EXCEL_ERROR_PATTERN}")
_RULER = re.compile(r"[-−–—=_+|\s]+")
_MARKERS = MISSING_SYMBOLS | MISSING_WORDS
_COMMENT_SYMBOL = re.compile(r"[#*:=©`†(\[\x1a]")


def is_value(cell: str) -> bool:
    """Return whether `cell` has the form of a number, a date or a time."""
    return cell.isdecimal() or _VALUE.fullmatch(cell.strip()) is not None


def get_nonempty_cells(row: Row) -> list[str]:
    return list(filter(str.strip, row))


def classify_cell(cell: str) -> CellType:
    if cell.replace(".", "", 1).isdecimal():  # the common case, without a regular expression
        return "number"
    if _VALUE.fullmatch(cell := cell.strip()):
        return "date" if _DATE.search(cell) else "number"
    return "missing" if cell.lower() in _MARKERS or _MISSING.fullmatch(cell) else "text"


@dataclass(frozen=True)
class BodyTypes:
    """The type of each column, and the rows of the body from which they were inferred."""

    types: Sequence[CellType]
    sample: Sequence[Row]
    markers: Sequence[str] = ()  # the option `na`

    @staticmethod
    def infer(rows: Sequence[Row], markers: Sequence[str] = ()) -> "BodyTypes":
        """Infer the types from the rows of the commonest width, preferring those that hold values."""
        profiles = [(row, len(get_nonempty_cells(row)), any(map(is_value, row))) for row in rows]
        widths = Counter[int]()
        for row, cell_count, has_value in profiles:
            widths[len(row)] += len(row) * has_value + min(cell_count, 2)
        width = max(widths, key=widths.__getitem__, default=0)
        profiles = [profile for profile in profiles if len(profile[0]) == width and profile[1]]
        wide_rows = [row for row, cell_count, _ in profiles if cell_count > 1] or [
            row for row, *_ in profiles
        ]
        value_rows = [row for row, _, has_value in profiles if has_value]
        candidates = value_rows if 4 * len(value_rows) >= len(wide_rows) else wide_rows
        # The ends are the likeliest not to be data.
        candidates = candidates[len(candidates) // 3 : len(candidates) - (len(candidates) > 3)]
        sample = candidates[:: 1 + len(candidates) // _SAMPLE_ROW_COUNT]
        types: list[CellType] = []
        for column in zip(*sample, strict=True):
            counts = Counter(classify_cell(cell) for cell in reversed(column) if cell.strip() not in markers)
            del counts["missing"]
            types.append(max(counts, key=counts.__getitem__, default="missing"))
        return BodyTypes(types, sample, markers)

    @property
    def value_columns(self) -> list[int]:
        return [index for index, cell_type in enumerate(self.types) if cell_type in ("number", "date")]

    @cached_property
    def _cell_counts(self) -> list[Counter[str]]:
        return [Counter(map(str.strip, column)) for column in zip(*self.sample, strict=True)]

    def count_occurrences(self, index: int, cell: str) -> int:
        return self._cell_counts[index][cell.strip()] if index < len(self.types) else 0

    def compare_cells(self, row: Row) -> tuple[list[int], list[int]]:
        """Return the indices of the values in `row`, and of the text that stands where values belong."""
        values, flagged, conflicts = [], [], []
        for index, (cell, column_type) in enumerate(zip_longest(row, self.types[: len(row)])):
            cell_type = classify_cell(cell)
            if column_type in ("text", "missing") or cell_type == "missing" or cell.strip() in self.markers:
                continue
            if cell_type != "text" and (cell_type, column_type) != ("date", "number"):
                values.append(index)
            elif _FLAGGED_VALUE.fullmatch(cell.strip()):
                flagged.append(index)
            elif self.count_occurrences(index, cell) < 2:  # else it is the publisher's marker
                conflicts.append(index)
        if not values and len(flagged) > 2:  # formats or units, such as 15s
            return [], conflicts + flagged
        return values + flagged, conflicts

    def is_data(self, row: Row, *, irregular: bool = False) -> bool:
        """Return whether `row` fits the body. An `irregular` row has another width, or follows a blank line.

        A row with one bad cell still fits, so that the cell is refused by name and the row is not lost.
        """
        cells = get_nonempty_cells(row)
        if not cells or ((irregular or cells[1:]) and _RULER.fullmatch("".join(cells))):
            return False
        values, conflicts = self.compare_cells(row)
        first_index = row.index(cells[0])
        is_comment = self._is_comment(first_index, cells[0])
        if values:
            starts_with_conflict = first_index in conflicts
            has_names = len({row[index] for index in conflicts}) > len(values)
            if has_names and (
                starts_with_conflict or first_index > 0
            ):  # units, some of which look like numbers
                return False
            is_suspect = (starts_with_conflict or is_comment) and (
                irregular or (starts_with_conflict and is_comment)
            )
            return not is_suspect or len({first_index, *conflicts}) < len(values)
        if conflicts:
            is_complete = len(cells) == len(self.types) and not irregular and not is_comment
            has_label = len(cells) == 1 or any(
                classify_cell(cell) == "text" for index, cell in enumerate(row) if index not in conflicts
            )
            is_unit = row[conflicts[0]].strip().startswith(("(", "["))
            return is_complete and has_label and len(conflicts) == 1 and not is_unit
        if len(cells) > 1 or len(self.types) == 1:
            return not (irregular and is_comment)
        return not is_comment and (not irregular or self.count_occurrences(first_index, cells[0]) > 0)

    def _is_comment(self, index: int, cell: str) -> bool:
        """Return whether `cell` is text much longer than its column's, or with symbols that those lack."""
        if classify_cell(cell) != "text":
            return False
        column = [row[index] for row in self.sample if index < len(row)]
        symbols = set(_COMMENT_SYMBOL.findall(cell)) - set("".join(column))
        return bool(symbols) or len(cell) > 10 + 2 * max(map(len, column), default=0)
