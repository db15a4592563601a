"""The cells of a text file or sheet in their original layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from heldout.io.columns.cells import Mask, quote_cell
from heldout.messages import format_list


@dataclass(frozen=True, eq=False)
class CellGrid:
    """Text `columns`, with the position of every row in the file in `line_numbers`.

    For a text file, `field_counts` has the number of fields per row, and `is_r_style` is true if R could have
    written it. For a sheet, `typed_cells` holds the cells with their types.
    """

    header: list[str] | None
    columns: list[pa.ChunkedArray]
    line_numbers: NDArray[Any]
    unit: str = "line"
    field_counts: NDArray[Any] | None = None
    is_r_style: bool = False
    separator: str = ""
    typed_cells: NDArray[Any] | None = None

    def get_row(self, index: int) -> list[str]:
        return [column[index].as_py() or "" for column in self.columns]

    def quote_first_cell(self, index: int) -> str:
        return quote_cell(next(filter(str.strip, self.get_row(index))))

    def count_fields(self, index: int) -> int:
        return len(self.columns) if self.field_counts is None else int(self.field_counts[index])

    def format_locations(self, row_mask: Mask) -> str:
        return format_line_ranges(self.line_numbers[row_mask].tolist(), self.unit)

    def drop_rows(self, row_mask: Mask) -> "CellGrid":
        if not row_mask.any():
            return self
        return replace(
            self,
            columns=[column.filter(~row_mask) for column in self.columns],
            line_numbers=self.line_numbers[~row_mask],
            field_counts=None if self.field_counts is None else self.field_counts[~row_mask],
            typed_cells=None if self.typed_cells is None else self.typed_cells[~row_mask],
        )


def format_line_ranges(numbers: Sequence[int], unit: str) -> str:
    """Return 'lines 2, 7 and 10 to 14'. Past 20 ranges, the rest are counted."""
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    ranges = [text for run in runs for text in ([f"{run[0]} to {run[-1]}"] if len(run) > 3 else run)]
    return f"{unit}{'s' * (len(numbers) > 1)} {format_list(ranges, max_items=20)}"
