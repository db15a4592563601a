"""Write held-out predictions block by block, so that the file may exceed memory."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from heldout.data.block import Block
from heldout.data.dataset import Schema
from heldout.data.loading import LoadedTable
from heldout.data.streaming.sequential import consume_batches, open_sequential, read_raw_columns
from heldout.data.validation.prepare import PreparedData
from heldout.delivery.predictions import convert_predictions
from heldout.errors import InputError
from heldout.evaluation.evaluation import Evaluation
from heldout.io.conventions import ReadConventions
from heldout.io.output import write_tables
from heldout.io.partitioned.base import NotStreamableError
from heldout.io.table import Table
from heldout.numerics import Array
from heldout.parallel.limits import one_blas_thread
from heldout.splits import PredefinedFolds
from heldout.typing import FilePath

_WRITE_BUFFER_CELL_COUNT = 2_000_000
_ROW_COUNT_MESSAGE = "The file has other rows than when it was scored, so keep_columns cannot be aligned."

NamedColumns = list[tuple[str, pa.Array]]


def write_predictions(
    evaluation: Evaluation,
    labels: list[str],
    prepared: PreparedData,
    path: FilePath,
    inputs: Iterable[FilePath],
    keep_columns: Sequence[str],
) -> None:
    """Write one row per input row of `prepared` to `path`. A dropped row holds only its number and `keep_columns`."""

    def build_columns(block: Block) -> tuple[Array, NamedColumns]:
        return block.input_index, [
            *_build_response_and_fold_columns(evaluation, block),
            *_build_prediction_columns(evaluation, labels, block),
        ]

    def write(batches: Iterator[Table] | None) -> None:
        blocks = evaluation.dataset.map(
            build_columns, len(labels) + evaluation.dataset.layout.numeric_column_count
        )
        tables = _buffer_tables(blocks, prepared.row_counts.total)
        if batches is not None:
            tables = _prepend_columns(
                (pa.table(read_raw_columns(batch, keep_columns)) for batch in batches), tables
            )
        write_tables(map(_deduplicate_names, tables), path, inputs=inputs)

    with one_blas_thread():
        if keep_columns:
            consume_batches(_reopen_input(prepared), keep_columns, ReadConventions(), write)
        else:
            write(None)


def _reopen_input(prepared: PreparedData) -> LoadedTable:
    """Open the scored table again, if its rows are certain to be the same."""
    source = prepared.raw_input
    if prepared.file_snapshots:
        for snapshot in prepared.file_snapshots:
            snapshot.get_verified_path()
    elif not isinstance(source, Table):
        raise InputError(
            "keep_columns needs the data as a file's path. For a table in memory, join its columns to "
            "predictions(), which has the same rows."
        )
    return open_sequential(source, prepared.encoder.options)


def _prepend_columns(source_tables: Iterator[pa.Table], tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Join two sequences of tables that hold the same rows, divided differently."""
    pending = next(source_tables)
    for table in tables:
        while len(pending) < len(table) and (source_table := next(source_tables, None)) is not None:
            pending = pa.concat_tables([pending, source_table])
        if len(pending) < len(table):
            raise NotStreamableError(_ROW_COUNT_MESSAGE)
        yield pa.table(
            [*pending[: len(table)].columns, *table.columns], pending.column_names + table.column_names
        )
        pending = pending[len(table) :]
    if len(pending) + sum(map(len, source_tables)):
        raise NotStreamableError(_ROW_COUNT_MESSAGE)


def _build_response_and_fold_columns(evaluation: Evaluation, block: Block) -> NamedColumns:
    """Return the response in its input form, and each row's test fold in each repeat."""
    schema, split = evaluation.dataset.schema, evaluation.split
    actual = (
        pa.array(schema.class_values).take(block.y.astype(np.intp))
        if schema.classes
        else _recover_totals(block)
    )
    columns = [("actual", actual)]
    for repeat_number, repeat in enumerate(evaluation.repeats, 1):
        folds = repeat.folds
        if split is not None and not folds.by_row and not folds.out_of_bag:
            fold_ids = folds.assign(block).astype(np.int64)
            fold_column = pa.array(fold_ids - folds.test_folds.start + 1, mask=~folds.is_scored(fold_ids))
            if isinstance(split, PredefinedFolds):
                (key,) = split.get_required_columns()
                fold_column = pa.array(schema.levels[key]).take(block[key])
            columns.append((f"fold {repeat_number}" if evaluation.repeats[1:] else "fold", fold_column))
    return columns


def _recover_totals(block: Block) -> pa.Array:
    """Return rate × exposure, rounded to 15 digits where that reproduces the rate, to undo last-bit error."""
    if block.exposure is None:
        return pa.array(block.y)
    totals = block.y * block.exposure
    scale = 10.0 ** (14 - np.floor(np.log10(np.abs(totals))))
    rounded = np.rint(totals * scale) / scale
    return pa.array(np.where(rounded / block.exposure == block.y, rounded, totals))


def _build_prediction_columns(evaluation: Evaluation, labels: list[str], block: Block) -> NamedColumns:
    """Return each candidate's predictions, followed by any class probabilities."""
    schema, columns = evaluation.dataset.schema, []
    predictions = responses = evaluation.predict_held_out(block, range(len(labels)))
    if any(repeat.has_output("classes") for repeat in evaluation.repeats):
        responses = evaluation.predict_held_out(block, range(len(labels)), as_classes=True)
    for label, values, response in zip(labels, predictions, responses, strict=True):
        column = convert_predictions(response, "response", schema, block.exposure)
        arrow_type = pa.array(schema.class_values).type if schema.classes else pa.float64()
        columns.append((label, pa.array(column, arrow_type, from_pandas=True)))
        columns += [
            (f"{label} [{name}]", pa.array(probabilities, from_pandas=True))
            for name, probabilities in _get_class_probabilities(schema, values)
        ]
    return columns


def _get_class_probabilities(schema: Schema, values: Array) -> Iterable[tuple[str, Array]]:
    """Return (class, probabilities) pairs; for two classes, only the positive one."""
    if values.ndim == 2:
        return zip(schema.classes, values.T, strict=True)
    return [(name, values) for name in schema.classes[1:]]


def _buffer_tables(blocks: Iterator[tuple[Array, NamedColumns]], row_count: int) -> Iterator[pa.Table]:
    """Combine `blocks` into tables large enough to write, with null rows in place of dropped ones."""
    written_count, pending = 0, []
    for input_indices, columns in blocks:
        pending.append(
            (input_indices, pa.table([values for _, values in columns], [name for name, _ in columns]))
        )
        if sum(len(indices) for indices, _ in pending) * len(columns) > _WRITE_BUFFER_CELL_COUNT:
            yield _fill_row_range(pending, written_count, input_indices[-1] + 1)
            written_count, pending = input_indices[-1] + 1, [(input_indices[:0], pending[-1][1][:0])]
    yield _fill_row_range(pending, written_count, row_count)


def _fill_row_range(blocks: list[tuple[Array, pa.Table]], start: int, stop: int) -> pa.Table:
    """Return input rows `start` to `stop`, with row numbers and nulls for absent rows."""
    table, row_indices = pa.concat_tables(block_table for _, block_table in blocks), np.full(stop - start, -1)
    row_indices[np.concatenate([input_indices for input_indices, _ in blocks]) - start] = np.arange(
        len(table)
    )
    return table.take(pa.array(row_indices, mask=row_indices < 0)).add_column(
        0, "row", pa.array(np.arange(start, stop) + 1)
    )


def _deduplicate_names(table: pa.Table) -> pa.Table:
    names: list[str] = []
    for name in table.column_names:
        while name in names:
            name += "_"
        names.append(name)
    return table.rename_columns(names)
