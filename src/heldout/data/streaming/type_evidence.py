"""Check that column types inferred per batch agree with those of the full column.

Every batch records sample cells as evidence: all spellings of labels and missing values, and a few numbers.
Typing the samples together must give the same values as typing them per batch.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.errors import InputError
from heldout.io.columns.arrays import is_text, normalize_array
from heldout.io.columns.cells import EncodedText, ParseContext, PreEncodedText
from heldout.io.columns.column import Column
from heldout.io.formats.frames import read_frame
from heldout.io.partitioned.base import NotStreamableError
from heldout.io.table import Table
from heldout.messages import format_count, format_list

_NUMBER_SAMPLE_SIZE = 8
_LEADING_ROW_COUNT = 4096  # these usually hold every spelling
_CELL_COUNT_PATTERN = re.compile(r"\(([\d,]+) cells?\)")


@dataclass(eq=False)
class TypeEvidence:
    """Sample cells with their parsed values, declared levels and notes, accumulated over batches."""

    samples: dict[tuple[str, bool], pa.Table] = field(default_factory=dict)  # by (name, as_factor)
    declared_levels: dict[str, dict[str, None]] = field(default_factory=dict)  # in declared order
    factor_keys: set[tuple[str, bool]] = field(default_factory=set)  # typed as a factor by some batch
    note_counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # cells by (name, note)

    def record_column(
        self, name: str, as_factor: bool, raw_values: object, column: Column, notes: Iterable[str]
    ) -> None:
        """Record the `notes` and sample cells of `raw_values`, which a batch typed as `column`."""
        for note in notes:
            count_match = _CELL_COUNT_PATTERN.search(note)
            self.note_counts[name, _CELL_COUNT_PATTERN.sub("(\0)", note)] += (
                int(count_match[1].replace(",", "")) if count_match else 0
            )
        array = normalize_array(raw_values, ParseContext(name))
        if isinstance(array, PreEncodedText) or (isinstance(array, pa.ChunkedArray) and is_text(array)):
            text, indices = _sample_cells(array, column)
            cells = pa.table({"cell": text.cast(pa.large_string()), "read": _format_values(column, indices)})
            factor_keys = {(name, as_factor)} if column.kind == "factor" else set()
            self.update(TypeEvidence({(name, as_factor): cells}, factor_keys=factor_keys))
        elif isinstance(array, EncodedText):
            self.update(
                TypeEvidence(declared_levels={name: dict.fromkeys(array.normalize().text.to_pylist())})
            )

    def update(self, other: "TypeEvidence") -> None:
        """Merge the evidence `other` into this one."""
        for key, cells in other.samples.items():
            combined = pa.concat_tables([self.samples.get(key, cells[:0]), cells])
            self.samples[key] = combined.group_by(["cell", "read"], use_threads=False).aggregate([])
        for name, levels in other.declared_levels.items():
            self.declared_levels.setdefault(name, {}).update(levels)
        self.factor_keys |= other.factor_keys
        self.note_counts.update(other.note_counts)

    def get_labels(self, name: str) -> list[str]:
        parsed_values = (
            cells["read"].to_pylist() for (column, _), cells in self.samples.items() if column == name
        )
        return sorted(set(self.declared_levels.get(name, ())).union(*parsed_values) - {""})

    def check_consistency(self, head: Table) -> list[str]:
        """Check that the batches agree, record their conventions in the table's `head`, and return the notes."""
        notes = [
            (name, note.replace("\0", format_count(count, "cell")))
            for (name, note), count in self.note_counts.items()
        ]
        for (name, as_factor), cells in self.samples.items():
            source = replace(
                read_frame({name: cells["cell"]}),
                default_decimal=head.source.default_decimal,
                is_untyped=True,
            )
            table = Table(source, head.options, defaults=head.defaults, detected=head.detected)
            as_factor |= (name, as_factor) in self.factor_keys
            try:
                columns, column_notes = table.read_columns([name], [name] * as_factor)
            except InputError as error:
                raise make_inconsistency_error(
                    name, "write their numbers or dates in different ways"
                ) from error
            joint_values = _format_values(columns[name], np.arange(len(cells)))
            if len(mismatches := cells["cell"].filter(pc.not_equal(joint_values, cells["read"]))):
                raise make_inconsistency_error(name, f"differ on what {mismatches[0].as_py()!r} means")
            notes += [
                (name, note) for note in column_notes if as_factor and not _CELL_COUNT_PATTERN.search(note)
            ]
        names_by_clause = defaultdict(list)
        for name, note in dict.fromkeys(notes):
            names_by_clause[note.removeprefix(f"In {name}, ")].append(name)
        return [f"In {format_list(names)}, {clause}" for clause, names in names_by_clause.items()]


@dataclass(frozen=True, eq=False)
class RecordingTable(Table):
    """A batch that records in `evidence` how it typed its columns."""

    evidence: TypeEvidence = field(default_factory=TypeEvidence)
    typed_columns: dict[tuple[str, bool], Column] = field(default_factory=dict)  # by (name, as_factor)

    def read_columns(
        self, names: Iterable[str], factor_names: Iterable[str] = ()
    ) -> tuple[dict[str, Column], list[str]]:
        columns: dict[str, Column] = {}
        factor_set = set(factor_names)
        for name in names:
            try:
                typed_columns, notes = super().read_columns([name], factor_set & {name})
            except InputError as error:  # other batches may resolve it, such as an ambiguous date order
                raise NotStreamableError(str(error)) from error
            raw_values = self.source.fetch_column(self.names.index(name))
            self.evidence.record_column(name, name in factor_set, raw_values, typed_columns[name], notes)
            columns[name] = self.typed_columns[name, name in factor_set] = typed_columns[name]
        return columns, []


def make_inconsistency_error(name: str, description: str) -> NotStreamableError:
    return NotStreamableError(
        f"In {name}, the parts of the table {description}. Settle it with the option factors, na, decimal or dates."
    )


def _sample_cells(
    text: PreEncodedText | pa.ChunkedArray, column: Column
) -> tuple[pa.ChunkedArray, np.ndarray]:
    """Return the cells to record as evidence, and their row indices."""
    if isinstance(text, PreEncodedText):
        cells, row_indices = _sample_distinct_cells(text)
    elif column.kind == "factor":
        cells, row_indices = _sample_distinct_cells(EncodedText.from_arrow(text))
    else:
        cells, row_indices = text, np.arange(len(text))
    if column.kind == "factor":
        return cells, row_indices
    indices = _select_informative_cells(cells, column.values[row_indices])
    return cells.take(indices), row_indices[indices]


def _sample_distinct_cells(cells: EncodedText) -> tuple[pa.ChunkedArray, np.ndarray]:
    """Return the distinct spellings in use, including null, and one row index per spelling."""
    row_indices = np.full(len(cells.text) + 1, -1)
    leading_codes = cells.codes[:_LEADING_ROW_COUNT]
    row_indices[leading_codes] = np.arange(len(leading_codes))
    if row_indices[:-1].min(initial=0) < 0 or cells.codes.min(initial=0) < 0:
        row_indices[cells.codes] = np.arange(len(cells))
    is_used = row_indices >= 0
    return pa.chunked_array([cells.text, pa.nulls(1, cells.text.type)]).filter(is_used), row_indices[is_used]


def _select_informative_cells(text: pa.ChunkedArray, values: np.ndarray) -> np.ndarray:
    """Return the indices of the missing numbers or dates, of a few others, and of one per decimal mark."""
    is_missing = np.isnan(values)
    valid_indices = np.flatnonzero(~is_missing)
    mark_indices = [pc.index(pc.match_substring(text, mark), True).as_py() for mark in ".,"]
    sample_indices = valid_indices[:: 1 + len(valid_indices) // _NUMBER_SAMPLE_SIZE]
    return np.concatenate([np.flatnonzero(is_missing), sample_indices, np.maximum(mark_indices, 0)])


def _format_values(column: Column, indices: np.ndarray) -> pa.Array:
    """Return the values of `column` at `indices` as strings, with "" for a missing value."""
    if column.kind == "factor":
        return pa.array(["", *column.levels], pa.large_string()).take(column.values[indices] + 1)
    return pa.array(column.values[indices], from_pandas=True).cast(pa.large_string()).fill_null("")
