"""Partition a Parquet file or directory into ranges of row groups."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from heldout.io.columns.arrays import is_text
from heldout.io.columns.cells import PreEncodedText
from heldout.io.files import translate_read_errors
from heldout.io.formats.binary import INT96_UNIT, open_parquet_dataset, open_parquet_files
from heldout.io.partitioned.base import FileSnapshot, NotStreamableError, Partition, PartitionedTable
from heldout.io.table import Table

MIN_PARTITION_ROW_COUNT = 250_000  # amortizes the overhead of a task
_MIN_DICTIONARY_ROW_COUNT = 50_000  # dictionary batches end with their row group: slow if short


@dataclass(frozen=True, eq=False)
class ParquetPartition(Partition):
    """Consecutive row groups of one Parquet file."""

    file: FileSnapshot
    row_groups: range
    schema: pa.Schema  # of the full table, whose types may be wider than this file's
    constants: Mapping[str, Any]  # from Hive directories such as year=2024

    def find_complete_columns(self) -> set[str]:
        """Return the names of the numeric columns whose null count in the footer is zero."""
        groups, complete_names = list(map(_read_footer(self.file).row_group, self.row_groups)), set()
        for index in range(groups[0].num_columns):
            statistics = (group.column(index).statistics for group in groups)
            if all(
                stats is not None and stats.has_null_count and not stats.null_count for stats in statistics
            ):
                complete_names.add(groups[0].column(index).path_in_schema)
        numeric_fields = (
            field
            for field in self.schema
            if pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
        )
        return {field.name for field in numeric_fields if field.name in complete_names}

    def _find_dictionary_columns(self, names: Sequence[str]) -> list[str]:
        """Return the text columns stored as short dictionary codes, which need not be decoded and encoded again."""
        metadata = _read_footer(self.file)
        groups = list(map(metadata.row_group, self.row_groups))
        if (row_count := sum(group.num_rows for group in groups)) < _MIN_DICTIONARY_ROW_COUNT * len(groups):
            return []
        text_names = {name for name in names if is_text(self.schema.field(name))}
        return [
            column.path
            for index, column in enumerate(metadata.schema)
            if column.path in text_names
            and column.logical_type.type == "STRING"
            and sum(group.column(index).total_uncompressed_size for group in groups) < 2 * row_count
        ]

    def iter_batches(
        self, names: Sequence[str], batch_size: int
    ) -> Iterator[dict[str, pa.Array | PreEncodedText]]:
        path = self.file.get_verified_path()
        with (
            translate_read_errors(str(path)),
            pq.ParquetFile(
                path,
                metadata=_read_footer(self.file),
                read_dictionary=(dictionary_names := self._find_dictionary_columns(names)),
                coerce_int96_timestamp_unit=INT96_UNIT,
                buffer_size=2**12,
                pre_buffer=False,
                page_checksum_verification=True,
            ) as parquet_file,
        ):
            file_names = set(parquet_file.schema_arrow.names)
            present_names = [name for name in names if name in file_names]
            for batch in parquet_file.iter_batches(
                batch_size, self.row_groups, present_names, use_threads=False
            ):
                plain_columns = {
                    name: self._get_column(batch, name, name in file_names)
                    for name in names
                    if name not in dictionary_names
                }
                yield plain_columns | {
                    name: PreEncodedText.from_arrow(pa.chunked_array([batch[name]]))
                    for name in dictionary_names
                }
        self.file.get_verified_path()

    def _get_column(self, batch: pa.RecordBatch, name: str, is_present: bool) -> pa.Array:
        arrow_type = self.schema.field(name).type
        column = batch[name] if is_present else pa.repeat(self.constants.get(name), len(batch))
        return column if column.type == arrow_type else column.cast(arrow_type)


@lru_cache(maxsize=8)
def _read_footer(file: FileSnapshot) -> pq.FileMetaData:
    """Read the footer of `file`, cached: it lists all row groups, so parsing it per group is quadratic."""
    return pq.read_metadata(file.path)


def partition_parquet(path: Path, table: Table) -> PartitionedTable:
    """Partition the Parquet file or directory `path`. `table` is the same path, opened lazily by the reader."""

    def list_partitions(names: Sequence[str]) -> list[ParquetPartition]:
        with translate_read_errors(str(path)):
            dataset = (
                open_parquet_dataset(path)[0]
                if path.is_dir()
                else open_parquet_files([str(path)], path.parent)
            )
            if any(dataset.schema.names.count(name) != 1 for name in names):
                raise NotStreamableError(f"Column names repeat in {path}. Give each column its own.")
            schema = pa.schema([dataset.schema.field(name) for name in names])
            return [
                partition
                for fragment in dataset.get_fragments()
                for partition in _partition_fragment(fragment, schema)
            ]

    return PartitionedTable(
        table,
        list_partitions,
        lambda names: 8.0 * table.row_count * len(names),
        lambda: table,
        find_complete_columns=ParquetPartition.find_complete_columns,
    )


def _partition_fragment(fragment: ds.ParquetFileFragment, schema: pa.Schema) -> Iterator[ParquetPartition]:
    """Yield ranges of row groups with at least `MIN_PARTITION_ROW_COUNT` rows, except possibly the last."""
    file = FileSnapshot.from_path(fragment.path)
    constants = ds.get_partition_keys(fragment.partition_expression)
    metadata, start, row_count = pq.read_metadata(file.path), 0, 0
    for group in range(metadata.num_row_groups):
        row_count += metadata.row_group(group).num_rows
        if row_count >= MIN_PARTITION_ROW_COUNT or (row_count and group + 1 == metadata.num_row_groups):
            yield ParquetPartition(file, range(start, group + 1), schema, constants)
            start, row_count = group + 1, 0
