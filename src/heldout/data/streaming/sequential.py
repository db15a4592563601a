"""Read a table once and in order, for outputs that have a row for each of its rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from heldout.data.loading import LoadedTable, load_table
from heldout.data.options import DataOptions
from heldout.data.streaming.batches import BatchReader
from heldout.data.streaming.type_evidence import RecordingTable, TypeEvidence
from heldout.data.validation.column_spec import ColumnSpec
from heldout.errors import InputError
from heldout.formula.parser import Name
from heldout.formula.variables import Input
from heldout.io.columns.arrays import normalize_array
from heldout.io.columns.cells import EncodedText, ParseContext
from heldout.io.conventions import ReadConventions
from heldout.io.options import ReadOptions
from heldout.io.partitioned.base import NotStreamableError, check_available_memory
from heldout.io.table import Table

Result = TypeVar("Result")

MAX_LOADED_TEXT_BYTES = 30e6  # one pass gains nothing from holding the table
_BATCH_ROW_COUNT_FACTOR = 2  # few batches are in memory at once, and typing a text column has a fixed cost


def open_sequential(data: Any, options: ReadOptions) -> LoadedTable:
    return load_table(data, options, lazy=True, max_text_bytes=MAX_LOADED_TEXT_BYTES)


def consume_batches(
    table: LoadedTable,
    names: Sequence[str],
    conventions: ReadConventions,
    consume: Callable[[Iterator[Table]], Result],
) -> tuple[Result, list[str]]:
    """Call `consume` on batches of the columns `names`, and return its result with the notes of a streamed table.

    If the table proves not to be streamable, `consume` is called again, on the full table.
    """
    partitioned, notes = table.partitioned_table, list[str]()
    if partitioned and not partitioned.force_streaming:  # Dask's partitions would have to be computed
        try:
            return consume(_iter_batches(table, names or table.columns.names[:1], conventions, notes)), notes
        except NotStreamableError as error:
            check_available_memory(partitioned.estimate_bytes(names), str(error))
    columns = partitioned.load() if partitioned else table.columns
    return consume(iter([columns.apply_conventions(conventions)])), []


def _iter_batches(
    table: LoadedTable, names: Sequence[str], conventions: ReadConventions, notes: list[str]
) -> Iterator[Table]:
    """Yield the batches, then check that they typed their cells alike and extend `notes`."""
    assert table.partitioned_table
    head, evidence, first_row = table.columns.apply_conventions(conventions), TypeEvidence(), 0
    reader = BatchReader.from_head(
        ColumnSpec({name: Input(Name(name)) for name in names}), head, DataOptions()
    )
    for partition in table.partitioned_table.list_partitions(reader.names):
        for batch, _ in reader.iter_tables(partition, first_row, _BATCH_ROW_COUNT_FACTOR):
            first_row += batch.row_count
            yield RecordingTable(batch.source, batch.options, defaults=head.defaults, evidence=evidence)
    notes += [*head.source.notes, *evidence.check_consistency(head)]


def read_raw_columns(table: Table, names: Sequence[str]) -> dict[str, pa.Array]:
    """Return the columns `names` as they are stored, so that an identifier such as 007 stays as it is."""
    columns = {}
    for name in map(table.resolve_name, names):
        values = table.source.fetch_column(table.names.index(name))
        if not isinstance(values, pa.Array | pa.ChunkedArray):
            values = normalize_array(values, ParseContext(name))
        if isinstance(values, EncodedText):
            values = values.text.take(pa.array(values.codes, mask=values.codes < 0))
        elif isinstance(values, np.ndarray):
            values = pa.array(values, from_pandas=True)
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        if pa.types.is_nested(values.type):
            raise InputError(f"The column {name} holds lists or records, so keep_columns cannot take it.")
        columns[name] = values.cast(pa.large_string()) if pa.types.is_string(values.type) else values
    return columns
