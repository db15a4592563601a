"""The interface of all file formats and frames: column names and access to the raw columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from heldout.io.structure.grid import CellGrid


@dataclass(frozen=True, eq=False)
class ColumnSource:
    """Named raw columns. `fetch_column` takes a column index, and `format_location` locates a row for messages.

    `default_decimal` is the decimal mark inferred from the full table, `empty_names` lists the columns
    dropped as empty, and `factors` lists those that the file declares categorical.
    """

    names: Sequence[str]
    row_count: int
    fetch_column: Callable[[int], Any]
    notes: Sequence[str] = ()
    index: Any = None
    default_decimal: str | None = "."
    format_location: Callable[[int], str] = lambda row: f"row {row + 1:,}"
    empty_names: Sequence[str] = ()
    factors: Sequence[str] = ()
    is_untyped: bool = False  # a text file or sheet, which declares no column types
    grid: CellGrid | None = None  # the body of such a table
    field_indices: Sequence[int] = ()  # of each named column in `grid`
