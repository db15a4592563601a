"""Read a Dask DataFrame by partition."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any
from zlib import crc32

import numpy as np
import pandas as pd
from dask.base import get_scheduler
from dask.delayed import delayed

from heldout.io.options import ReadOptions
from heldout.io.partitioned.base import PartitionedTable
from heldout.io.table import open_table

_CHECKSUM_WIDTH = 1024
_SAMPLE_ROW_COUNT = 1000


@dataclass(frozen=True, eq=False)
class FramePartition:
    """One partition of a Dask DataFrame."""

    frame: pd.DataFrame
    names: Sequence[str]  # column names as used in formulas

    def iter_batches(self, names: Sequence[str], batch_size: int) -> Iterator[pd.DataFrame]:
        frame = self.frame.set_axis(self.names, axis="columns")[list(names)]
        return (frame.iloc[start : start + batch_size] for start in range(0, len(frame), batch_size))

    def compute_checksums(self, names: Sequence[str]) -> dict[str, int]:
        """Return checksums of evenly spaced rows or, for the first and last columns, of every row.

        A row that moves takes all its columns along, and hashing them all would slow each pass by a fifth.
        """
        step = 1 + len(self.frame) // _SAMPLE_ROW_COUNT
        columns = dict(zip(self.names, (column.array for _, column in self.frame.items()), strict=True))
        end_names = (self.names[0], self.names[-1])
        return {name: _compute_checksum(columns[name], 1 if name in end_names else step) for name in names}


def _compute_checksum(column: Any, step: int) -> int:
    """Return an order-dependent checksum of every `step`th value. Text is costlier, so it is always sampled."""
    if isinstance(column, pd.arrays.NumpyExtensionArray) and column.dtype.kind in "biuf":
        values = np.asarray(column)[::step]
    elif column.dtype.kind in "biuf":
        values = column[::step].to_numpy(np.float64, na_value=np.nan)
    else:
        sample = column[:: 1 + len(column) // _SAMPLE_ROW_COUNT]
        return crc32(repr(np.asarray(sample, object).tolist()).encode(), len(column))
    # The row and column sums of the values as a matrix are several times as fast to hash as the values.
    words = values.view(f"u{values.itemsize}")
    matrix_size = len(words) - len(words) % _CHECKSUM_WIDTH
    matrix = words[:matrix_size].reshape(-1, _CHECKSUM_WIDTH)
    sums = (matrix.sum(axis, np.uint64) for axis in (0, 1))
    return crc32(np.concatenate([*sums, words[matrix_size:]]).tobytes(), len(column))


def partition_frame(frame: Any, options: ReadOptions) -> PartitionedTable:
    """Wrap the Dask DataFrame `frame` as a table that is always streamed."""
    head = open_table(pd.DataFrame(0.0, index=[0], columns=frame.columns), options)
    keys, count_rows = dict(zip(head.names, frame.columns, strict=True)), cache(frame.__len__)

    def list_partitions(names: Sequence[str]) -> list[Any]:
        partitions = frame[[keys[name] for name in names]].to_delayed()
        return [delayed(FramePartition)(partition, tuple(names)) for partition in partitions]

    return PartitionedTable(
        replace(head, source=replace(head.source, index=None)),
        list_partitions,
        lambda names: 8.0 * count_rows() * len(keys),
        lambda: open_table(frame.compute(), options),
        getattr(get_scheduler(), "__self__", None),  # the default client, if there is one
        force_streaming=True,
    )
