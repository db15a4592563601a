"""The first pass: validate the untrusted columns, and find the levels, classes and partition offsets."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from heldout.data.block import GROUP, RESPONSE
from heldout.data.column_layout import ColumnLayout
from heldout.data.dataset import Dataset, Schema
from heldout.data.loading import LoadedTable
from heldout.data.options import DataOptions
from heldout.data.snapshot import SharedArrays
from heldout.data.streaming.batches import BatchReader, BlockLoader, PartitionSpan
from heldout.data.streaming.column_cache import ColumnCache
from heldout.data.streaming.map_partitions import map_partitions
from heldout.data.streaming.source import StreamedSource
from heldout.data.streaming.type_evidence import RecordingTable, TypeEvidence, make_inconsistency_error
from heldout.data.validation.column_spec import ColumnSpec, ReadResult, RowCounts, get_observed_levels
from heldout.data.validation.scan import TableScan, read_inputs
from heldout.errors import InputError
from heldout.io.columns.column import to_column
from heldout.io.partitioned.base import NotStreamableError, Partition, check_available_memory
from heldout.io.table import Table
from heldout.numerics.blocks import add_summaries


@dataclass(eq=False)
class SchemaScan:
    """Row counts, column kinds, levels and class counts of some batches. The dicts are keyed by input key."""

    row_counts: RowCounts = field(default_factory=lambda: RowCounts(0, 0, 0, {}, {}))
    kinds: dict[str, set[str]] = field(default_factory=dict)
    levels: dict[str, dict[str, None]] = field(default_factory=dict)  # includes those of dropped rows
    used_levels: dict[str, set[str]] = field(default_factory=dict)
    class_counts: Counter[str] = field(default_factory=Counter)
    evidence: TypeEvidence = field(default_factory=TypeEvidence)
    checksums: dict[str, int] = field(default_factory=dict)  # of one partition, by column

    @staticmethod
    def from_batch(read_result: ReadResult, evidence: TypeEvidence) -> "SchemaScan":
        factors = {key: column for key, column in read_result.columns.items() if column.kind == "factor"}
        y = factors.get(RESPONSE)
        return SchemaScan(
            read_result.row_counts,
            {
                key: {column.kind}
                for key, column in read_result.columns.items()
                if read_result.row_counts.usable
            },
            {key: dict.fromkeys(column.levels) for key, column in factors.items()},
            {key: set(get_observed_levels(column)) for key, column in factors.items()},
            Counter(dict(zip(y.levels, np.bincount(y.values).tolist(), strict=False)) if y else ()),
            evidence,
        )

    def update(self, other: "SchemaScan") -> None:
        """Merge the scan `other` into this one."""
        self.row_counts = add_summaries(self.row_counts, other.row_counts)
        for key, kinds in other.kinds.items():
            self.kinds.setdefault(key, set()).update(kinds)
        for key, levels in other.levels.items():
            self.levels.setdefault(key, {}).update(levels)
            self.used_levels.setdefault(key, set()).update(other.used_levels[key])
        self.class_counts.update(other.class_counts)
        self.evidence.update(other.evidence)

    def resolve_kind(self, key: str, reader: BatchReader) -> str:
        """Return the kind of the input `key`; raise `NotStreamableError` if the batches disagree."""
        kinds = self.kinds[key]
        if key == RESPONSE and kinds == {"factor", "number"} and not self._has_labels(key, reader):
            return "number"  # batches with only integers were typed as classes
        if len(kinds) > 1:
            raise make_inconsistency_error(
                reader.column_spec.get_label(key), "do not all hold numbers, or dates, or labels"
            )
        return next(iter(kinds))

    def _has_labels(self, key: str, reader: BatchReader) -> bool:
        return to_column(list(self.levels[key]), reader.column_spec.get_label(key)).kind == "factor"

    def order_levels(self, key: str, reader: BatchReader) -> tuple[str, ...]:
        """Return the used levels of `key`, in the order that reading the full column would give."""
        input_, levels = reader.column_spec.inputs[key], list(self.levels[key])
        declared = [self.evidence.declared_levels.get(reader.columns[name], {}) for name in input_.names]
        if len(declared) == 1 and declared[0].keys() >= set(levels):
            levels = list(declared[0])
        elif not input_.breaks:
            levels.sort()
            ranks = to_column(levels, input_.label, as_factor=True).values
            levels = [levels[index] for index in np.argsort(ranks, kind="stable").tolist()]
        return tuple(filter(self.used_levels[key].__contains__, levels))


def scan_partitioned(
    table: LoadedTable, column_spec: ColumnSpec, options: DataOptions, in_memory_model: str | None
) -> TableScan | None:
    """Scan `table` by partition. Return None if it is small, or cannot be streamed but fits in memory."""
    partitioned = table.partitioned_table
    reader = BatchReader.from_head(column_spec, table.columns, options)
    if not partitioned or not table.needs_streaming(reader.names):
        return None
    try:
        _check_streamable(column_spec, in_memory_model)
        partitions = partitioned.list_partitions(reader.names)
        if table.trusts_null_counts and partitions:
            reader = reader.trust_columns(
                set.intersection(*map(partitioned.find_complete_columns, partitions))
            )
        executor = options.executor or partitioned.executor
        if reader.is_untyped and executor is None:
            reader = replace(reader, cache=ColumnCache())
        return _scan_table(reader, partitions, executor, table.columns)
    except NotStreamableError as error:
        check_available_memory(partitioned.estimate_bytes(reader.names), str(error))
        return None


def _check_streamable(column_spec: ColumnSpec, in_memory_model: str | None) -> None:
    """Raise `NotStreamableError` if the model or the options need all rows in memory."""
    if in_memory_model:
        raise NotStreamableError(
            f"{in_memory_model} needs every row in memory. Give it a sample of the rows, or use least squares, "
            "ridge, lasso or a GLM."
        )
    if column_spec.arrays:
        raise NotStreamableError(
            "Weights, exposure, groups and folds can be streamed only as columns. Name them."
        )
    if column_spec.optional:
        raise NotStreamableError("Missing values cannot be kept in streamed data. Leave out missing='keep'.")


def _scan_table(reader: BatchReader, partitions: Sequence[Any], executor: Any, head: Table) -> TableScan:
    """Scan `partitions`, with the result that reading the full table would give."""
    scan, partition_counts = SchemaScan(), []
    scan_reader = reader.select(reader.column_spec.inputs.keys() - reader.trusted_keys)
    for partition_scan in _scan_partitions(scan_reader, partitions, executor):
        scan.update(partition_scan)
        partition_counts.append(
            (partition_scan.row_counts, partition_scan.class_counts, partition_scan.checksums)
        )
    notes = scan.evidence.check_consistency(head)
    kinds = {key: scan.resolve_kind(key, reader) for key in scan.kinds}

    def build_dataset(schema: Schema, layout: ColumnLayout) -> tuple[Dataset, SharedArrays]:
        grouped = GROUP in schema.levels
        classes = () if grouped else schema.classes
        unit_count = len(schema.levels[GROUP]) if grouped else scan.row_counts.usable
        strata = np.array([scan.class_counts[name] for name in classes] or [unit_count])
        jobs, input_indices, positions = [], range(0), range(0)
        class_starts = np.cumsum(strata) - strata if classes else None
        for partition, (row_counts, class_counts, checksums) in zip(
            partitions, partition_counts, strict=True
        ):
            input_indices = range(input_indices.stop, input_indices.stop + row_counts.total)
            positions = range(positions.stop, positions.stop + row_counts.usable)
            if positions:
                jobs.append((partition, PartitionSpan(input_indices, positions, class_starts, checksums)))
            if class_starts is not None:
                class_starts = class_starts + np.array([class_counts[name] for name in classes])
        source = StreamedSource.from_partitions(
            BlockLoader(reader, schema, list(scan.row_counts.missing)), jobs, executor
        )
        return Dataset(
            source, schema, layout, strata, grouped, int(reader.options.seed), executor
        ), SharedArrays()

    return TableScan(
        scan.row_counts,
        [*head.source.notes, *notes],
        kinds,
        {key: scan.order_levels(key, reader) for key, kind in kinds.items() if kind == "factor"},
        lambda name: scan.evidence.get_labels(reader.columns[name]),
        build_dataset,
    )


def _scan_partitions(reader: BatchReader, partitions: Sequence[Any], executor: Any) -> Iterator[SchemaScan]:
    """Yield the scan of every partition.

    Row offsets are unknown during the parallel pass, so a failing partition is rescanned to report the
    correct rows.
    """
    task, first_row = partial(_scan_partition, reader), 0
    for partition, first_scan in zip(
        partitions,
        map_partitions(task, [(partition, None) for partition in partitions], executor),
        strict=True,
    ):
        scan = first_scan or next(map_partitions(task, [(partition, first_row)], executor))
        assert scan
        yield scan
        first_row += scan.row_counts.total


def _scan_partition(reader: BatchReader, partition: Partition, first_row: int | None) -> SchemaScan | None:
    """Scan `partition`. On `InputError`, return None if `first_row` is None, and otherwise raise."""
    scan, cached_batches = SchemaScan(checksums=partition.compute_checksums(reader.names)), []
    try:
        for table, row_offset in reader.iter_tables(partition, first_row or 0):
            batch = RecordingTable(table.source, table.options)
            read_result = read_inputs(reader.column_spec, batch, reader.options, row_offset)
            scan.update(SchemaScan.from_batch(read_result, batch.evidence))
            if reader.cache and (cached := reader.cache.write_batch(batch.row_count, batch.typed_columns)):
                cached_batches.append(cached)
    except InputError:
        if first_row is not None:
            raise
        return None
    if reader.cache and sum(batch.row_count for batch in cached_batches) == scan.row_counts.total:
        reader.cache.batches[partition] = cached_batches
    return scan
