"""The input table's columns that no block holds as they are, for diagnostics that read them later."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.data.encoder import Encoder
from heldout.data.loading import STREAMING_THRESHOLD_BYTES, is_dask, load_table
from heldout.data.snapshot import HAS_COPY_ON_WRITE, MAX_COPIED_BYTES
from heldout.data.sources import InMemorySource
from heldout.errors import InputError
from heldout.formula.parser import Name
from heldout.formula.variables import Input
from heldout.io.columns.column import Column
from heldout.io.partitioned.base import FileSnapshot
from heldout.io.table import Table

MAX_SOURCE_COLUMN_COUNT = 200


class AttachedColumns(NamedTuple):
    dataset: Dataset  # its blocks and schema also hold the columns
    keys: dict[str, str]  # by column name, for those that could be read


@dataclass(frozen=True, eq=False)
class SourceColumns:
    """A snapshot of the input table. It parses nothing until `attach`."""

    names: Sequence[str] = ()  # the columns that are not plain inputs of a formula or a role
    snapshot: FileSnapshot | pd.DataFrame | Mapping[str, Any] | None = None  # None if too large to keep

    @staticmethod
    def from_table(data: object, table: Table, inputs: Iterable[Input]) -> "SourceColumns":
        """Record `table`, which was opened from `data`, so that later changes to `data` cannot alter it."""
        plain_names = {
            table.resolve_name(input_.label)
            for input_ in inputs
            if isinstance(input_.expression, Name) and not input_.breaks
        }
        names = [name for name in table.names if name not in plain_names][:MAX_SOURCE_COLUMN_COUNT]
        if not names or is_dask(data):
            return SourceColumns(names)
        if isinstance(data, str | PathLike) and data != "-":
            path = Path(data).expanduser()
            return SourceColumns(names, FileSnapshot.from_path(path) if path.is_file() else None)
        if HAS_COPY_ON_WRITE and isinstance(data, pd.DataFrame):
            return SourceColumns(names, data.copy(deep=False))
        if 8 * len(names) * table.row_count > MAX_COPIED_BYTES:
            return SourceColumns(names)
        indices = {name: index for index, name in enumerate(table.names)}
        return SourceColumns(names, {name: copy(table.source.fetch_column(indices[name])) for name in names})

    def attach(self, dataset: Dataset, encoder: Encoder, names: Sequence[str]) -> AttachedColumns:
        """Add the columns `names` to `dataset`, except those that cannot be typed or are no longer available."""
        columns: dict[str, Column] = {}
        if names and isinstance(dataset.source, InMemorySource) and (table := self._open(encoder, names)):
            for name in names:
                with suppress(InputError):
                    columns |= table.read_columns([name])[0]
        keys = {name: f"#source {name}" for name in columns}

        def add_columns(block: Block) -> Block:
            added = {keys[name]: column.values[block.input_index] for name, column in columns.items()}
            return replace(block, columns={**block.columns, **added})

        levels = {keys[name]: column.levels for name, column in columns.items() if column.kind == "factor"}
        date_keys = {keys[name] for name, column in columns.items() if column.kind == "date"}
        schema = dataset.schema
        schema = replace(schema, levels={**schema.levels, **levels}, date_keys=schema.date_keys | date_keys)
        return AttachedColumns(
            replace(dataset.transform_blocks(add_columns), schema=schema) if keys else dataset, keys
        )

    def _open(self, encoder: Encoder, names: Sequence[str]) -> Table | None:
        with suppress(InputError):  # as when the file was changed or deleted
            if isinstance(self.snapshot, FileSnapshot):
                table = load_table(self.snapshot.get_verified_path(), encoder.options, lazy=True)
                partitioned = table.partitioned_table
                if partitioned and partitioned.estimate_bytes(names) > 3 * STREAMING_THRESHOLD_BYTES:
                    return None
                return encoder.open_table(partitioned.load() if partitioned else table.columns)
            if self.snapshot is not None:
                return encoder.open_table(self.snapshot)
        return None
