"""The first pass over a table, whose result is the same for in-memory and streamed tables."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from heldout.data.block import EXPOSURE, GROUP, RESPONSE, WEIGHT, Block
from heldout.data.column_layout import ColumnLayout
from heldout.data.dataset import Dataset, Schema
from heldout.data.loading import LoadedTable
from heldout.data.options import DataOptions
from heldout.data.snapshot import SharedArrays, snapshot_block
from heldout.data.sources import InMemorySource
from heldout.data.validation.column_spec import (
    ColumnSpec,
    ReadResult,
    RowCounts,
    get_observed_levels,
    to_block,
)
from heldout.data.validation.original_columns import copy_original_columns
from heldout.data.validation.response import check_response, convert_to_classes
from heldout.families import Family
from heldout.io.columns.column import Column
from heldout.io.table import Table


class TableScan(NamedTuple):
    """What the validator needs to know of a table's usable rows. The mappings are by input key."""

    row_counts: RowCounts
    notes: Sequence[str]
    kinds: Mapping[str, str]
    levels: Mapping[str, tuple[str, ...]]
    get_labels: Callable[[str], Sequence[str]]  # of a column, in all rows
    build_dataset: Callable[[Schema, ColumnLayout], tuple[Dataset, SharedArrays]]
    incomplete_keys: frozenset[str] = frozenset()
    groups: Column | None = None  # of an in-memory table; a streamed one has its labels in `levels`


def scan_in_memory(table: LoadedTable, column_spec: ColumnSpec, options: DataOptions) -> TableScan:
    """Read every input of `column_spec` into memory. A finite matrix X stays one array."""
    matrix = table.matrix
    matrix_keys = {} if matrix is None else {f"x{j}": j for j in range(matrix.shape[1])}
    inputs = {key: input_ for key, input_ in column_spec.inputs.items() if key not in matrix_keys}
    read_result = read_inputs(replace(column_spec, inputs=inputs), table.columns, options)
    columns = read_result.columns

    def build_dataset(schema: Schema, layout: ColumnLayout) -> tuple[Dataset, SharedArrays]:
        block = to_block(read_result, schema.levels)
        check_response(block, schema.family, column_spec.get_label(RESPONSE), column_spec.has_log_response)
        if matrix is not None:
            usable_rows = matrix if len(block) == len(matrix) else matrix[read_result.input_index]
            block = Block(block.columns, usable_rows, matrix_keys)
        if options.keeps_original_columns:
            block = replace(block, original=copy_original_columns(table.columns, column_spec.inputs))
        checksums = {**read_result.checksums, **table.checksums}
        block, shared_arrays = snapshot_block(block, checksums, table.raw_input)
        source = InMemorySource(block)
        dataset = Dataset(source, schema, layout, np.zeros(0), False, int(options.seed), options.executor)
        return dataset.with_block(block), shared_arrays

    kinds = {key: column.kind for key, column in columns.items()}
    return TableScan(
        read_result.row_counts,
        read_result.notes,
        kinds,
        {key: get_observed_levels(columns[key]) for key in kinds if kinds[key] == "factor" and key != GROUP},
        table.columns.get_labels,
        build_dataset,
        column_spec.find_incomplete_keys(read_result),
        columns.get(GROUP),
    )


def read_inputs(
    column_spec: ColumnSpec, table: Table, options: DataOptions | None, first_row: int = 0
) -> ReadResult:
    """Read `column_spec` from `table`, converting an integer response to classes if `options` imply classes."""
    read_result = column_spec.read(table, first_row)
    if not (options and read_result.row_counts.usable):
        return read_result
    y = read_result.columns[RESPONSE]
    if options.exposure is None:
        read_result.columns[RESPONSE] = convert_to_classes(y, options.family, options.loss, options.positive)
    if options.family and Family.from_name(options.family).power and y.kind != "factor":
        return read_result._replace(
            row_counts=read_result.row_counts._replace(response_sums=_sum_response(read_result.columns))
        )
    return read_result


def _sum_response(columns: Mapping[str, Column]) -> tuple[float, float]:
    """Return the weighted totals of the response and of the exposure, whose ratio is the mean rate."""
    y, weights = columns[RESPONSE].values, columns[WEIGHT].values if WEIGHT in columns else 1.0
    exposure = columns[EXPOSURE].values if EXPOSURE in columns else np.ones(len(y))
    return float((weights * y).sum()), float((weights * exposure).sum())
