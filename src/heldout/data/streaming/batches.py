"""Convert the batches of a partition to blocks, with the same `ColumnSpec` as for an in-memory table."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import RESPONSE, Block
from heldout.data.dataset import Schema
from heldout.data.options import DataOptions
from heldout.data.streaming.column_cache import CachedTable, ColumnCache
from heldout.data.validation.column_spec import ColumnSpec, build_level_codes, to_block
from heldout.data.validation.response import check_response
from heldout.data.validation.scan import read_inputs
from heldout.errors import InputError
from heldout.formula.parser import Name
from heldout.formula.variables import Input
from heldout.io.formats.frames import read_frame
from heldout.io.partitioned.base import Partition
from heldout.io.source import ColumnSource
from heldout.io.table import Table
from heldout.numerics import Array

# Amortizes type inference per column. A power of two would cause cache conflicts between columns.
BATCH_ROW_COUNT = 200_000
_BATCH_CELL_COUNT = 4_000_000
_CHANGED = "The data changed between two passes over them. Save them to Parquet, or persist them, first."


@dataclass(frozen=True, eq=False)
class BatchReader:
    """The state that a worker needs to read a batch consistently with the full table."""

    column_spec: ColumnSpec
    options: DataOptions
    columns: Mapping[str, str]  # maps names in column_spec to the table's column names
    default_decimal: str | None
    is_untyped: bool
    trusted_keys: frozenset[str] = frozenset()  # predictors that the schema scan skips
    cache: ColumnCache | None = None  # filled by the schema scan of a local text file

    @staticmethod
    def from_head(column_spec: ColumnSpec, head: Table, options: DataOptions) -> "BatchReader":
        names = (name for input_ in column_spec.inputs.values() for name in input_.names)
        worker_options = replace(options, read=head.options, executor=None)
        return BatchReader(
            column_spec,
            worker_options,
            {name: head.resolve_name(name) for name in names},
            head.source.default_decimal,
            head.source.is_untyped,
        )

    def trust_columns(self, complete_columns: Collection[str]) -> "BatchReader":
        """Return a reader that assumes `complete_columns` are finite numbers, if they are untransformed predictors."""
        read_options = self.options.read
        plain_keys = {
            Input(Name(name)).key
            for name in complete_columns
            if name not in read_options.factors and not read_options.na
        }
        return replace(self, trusted_keys=frozenset(plain_keys & self.column_spec.inputs.keys()))

    def select(self, keys: set[str]) -> "BatchReader":
        return replace(self, column_spec=self.column_spec.select_keys(keys))

    @property
    def names(self) -> list[str]:
        used_names = (name for input_ in self.column_spec.inputs.values() for name in input_.names)
        return list(dict.fromkeys(self.columns[name] for name in used_names))

    def iter_tables(
        self, partition: Partition, first_row: int, row_count_factor: int = 1
    ) -> Iterator[tuple[Table, int]]:
        """Yield every batch of `partition` as a table, with the input index of its first row."""
        names = self.names
        if self.cache and partition in self.cache.batches:
            for cached_batch in self.cache.batches[partition]:
                source = ColumnSource(names, cached_batch.row_count, ().__getitem__)  # it has no raw columns
                read_column = partial(self.cache.read_column, cached_batch)
                yield CachedTable(source, self.options.read, read_column=read_column), first_row
                first_row += source.row_count
            return
        for batch in partition.iter_batches(
            names, min(row_count_factor * BATCH_ROW_COUNT, max(_BATCH_CELL_COUNT // len(names), 2048))
        ):
            source = replace(
                read_frame(batch),
                default_decimal=self.default_decimal,
                is_untyped=self.is_untyped,
                format_location=partial(_format_row_location, first_row),
            )
            yield Table(source, self.options.read), first_row
            first_row += source.row_count


def is_selected(key: str, predictor_keys: Collection[str] | None) -> bool:
    """Return whether the column `key` is a role or among `predictor_keys`, where None selects all."""
    return predictor_keys is None or key in predictor_keys or key[0] == "#"


def _format_row_location(first_row: int, row: int) -> str:
    return f"row {first_row + row + 1:,}"


@dataclass(frozen=True, eq=False)
class PartitionSpan:
    """The position of a partition in the table, which alone determines its fold assignment."""

    input_indices: range  # in the input table
    positions: range  # among the rows in use
    class_starts: Array | None  # unit index of the first row per class
    checksums: Mapping[str, int]  # by column, from the schema scan


@dataclass(frozen=True, eq=False)
class BlockLoader:
    """Loader of validated, encoded blocks from a partition."""

    reader: BatchReader
    schema: Schema
    incomplete_columns: Collection[str]  # columns with missing values in the schema scan
    keys: Collection[str] | None = None  # predictors to load; None for all

    @cached_property
    def _level_codes(self) -> dict[str, dict[str, int]]:
        return {key: build_level_codes(levels) for key, levels in self.schema.levels.items()}

    def iter_blocks(self, partition: Partition, span: PartitionSpan) -> Iterator[Block]:
        """Yield the blocks of `partition`; raise `InputError` if its rows differ from those of the schema scan."""
        reader, schema = self.reader, self.schema
        position, class_starts = span.positions.start, span.class_starts
        inputs = reader.column_spec.inputs
        required_keys = {key for key in inputs if is_selected(key, self.keys)}
        is_complete = len(span.input_indices) == len(span.positions)
        filter_keys = {
            key
            for key, input_ in inputs.items()
            if not is_complete and set(input_.names) & set(self.incomplete_columns)
        }
        reader = reader.select(required_keys | filter_keys)  # other columns cannot drop rows
        if not partition.compute_checksums(reader.names).items() <= span.checksums.items():
            raise InputError(_CHANGED)
        for table, first_row in reader.iter_tables(partition, span.input_indices.start):
            read_result = read_inputs(
                reader.column_spec, table, reader.options if schema.classes else None, first_row
            )
            if any(inputs[key].label in read_result.row_counts.missing for key in reader.trusted_keys):
                raise InputError("The file has missing values that its footer does not count.")
            if not read_result.row_counts.usable:
                continue
            read_result = read_result._replace(
                columns={key: column for key, column in read_result.columns.items() if key in required_keys}
            )
            block = to_block(read_result, schema.levels, self._level_codes).assign_indices(
                class_starts, position
            )
            check_response(block, schema.family, inputs[RESPONSE].label, reader.column_spec.has_log_response)
            position += len(block)
            if class_starts is not None:
                class_starts = class_starts + np.bincount(
                    block.y.astype(np.intp), minlength=len(class_starts)
                )
            yield block
        if position != span.positions.stop:
            raise InputError(_CHANGED)
