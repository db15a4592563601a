"""Convert any supported `data` argument, including (X, y) pairs, to a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from os.path import expanduser, getsize, isdir, isfile
from pathlib import Path
from typing import Any

import numpy as np

from heldout.data.snapshot import are_bounded, compute_checksums
from heldout.data.validation.column_spec import check_aligned
from heldout.errors import InputError
from heldout.io.files import translate_read_errors
from heldout.io.options import ReadOptions
from heldout.io.partitioned.base import PartitionedTable, check_available_memory
from heldout.io.table import Table, open_table
from heldout.numerics import Array

MIN_STREAMING_BYTES = 2e6  # a smaller file is not worth streaming at any compression ratio
STREAMING_THRESHOLD_BYTES = 300e6  # tables that need more memory are streamed


@dataclass(frozen=True, eq=False)
class LoadedTable:
    """A table's typed columns, in memory or partitioned, and the user's input that they came from."""

    raw_input: Any
    columns: Table  # of a partitioned table, perhaps only the first rows
    response: str | None = None  # the column name assigned to the y of (X, y)
    matrix: Array | None = None  # X, when it is an array of finite numbers: its columns are x0, x1, ...
    checksums: Mapping[int, Array] = field(default_factory=dict)  # of `matrix`, by its `id`
    partitioned_table: PartitionedTable | None = None
    trusts_null_counts: bool = False  # the schema scan skips predictors whose Parquet footer counts no null

    @property
    def has_generated_names(self) -> bool:
        return isinstance(self.raw_input, tuple) and isinstance(self.raw_input[0], np.ndarray | list)

    @property
    def has_null_counts(self) -> bool:
        """Whether the table may be streamed, and its files say which columns have no null."""
        partitioned = self.partitioned_table
        has_footers = (
            partitioned is not None
            and partitioned.find_complete_columns is not PartitionedTable.find_complete_columns
        )
        return has_footers and self.needs_streaming(self.columns.names)

    def needs_streaming(self, names: Sequence[str]) -> bool:
        """Return whether the columns `names` should be streamed instead of loaded."""
        partitioned = self.partitioned_table
        return partitioned is not None and (
            partitioned.force_streaming or partitioned.estimate_bytes(names) > STREAMING_THRESHOLD_BYTES
        )


def resolve_column_name(role: Any, frame: Any) -> Any:
    """Return the column name if `role` is a series of `frame`, and otherwise `role` unchanged."""
    name = getattr(role, "name", None)
    is_column = isinstance(name, str) and hasattr(frame, "equals") and name in getattr(frame, "columns", ())
    return name if is_column and type(role) is type(frame[name]) and role.equals(frame[name]) else role


def is_dask(data: Any) -> bool:
    return hasattr(type(data), "npartitions")


def load_table(
    data: Any, options: ReadOptions, *, lazy: bool = False, max_text_bytes: float | None = None
) -> LoadedTable:
    """Load a table, a path, an (X, y) pair or an X alone.

    If `lazy`, a large file, a directory or a Dask DataFrame is only opened by partition. A text file is large
    above `max_text_bytes`, which defaults to the streaming threshold.
    """
    if lazy and (
        partitioned_table := _open_partitioned(data, options, max_text_bytes or STREAMING_THRESHOLD_BYTES)
    ):
        return LoadedTable(data, partitioned_table.head, partitioned_table=partitioned_table)
    is_row_list = isinstance(data, list) and len(data) > 0 and not isinstance(data[0], dict)
    if is_row_list or (isinstance(data, np.ndarray) and data.dtype.names is None):
        return LoadedTable(data, open_table(_split_columns(data), options))
    if not isinstance(data, tuple):
        return LoadedTable(data, open_table(data, options))
    if len(data) != 2:
        raise InputError("Give arrays as a pair, (X, y).")
    x, y = data
    columns = _split_columns(x)
    row_count = len(next(iter(columns.values()), y))
    if np.ndim(y) == 2 and np.shape(y)[1] == 1:
        y = y.iloc[:, 0] if hasattr(y, "iloc") else np.asarray(y)[:, 0]
    if np.ndim(y) != 1 or len(y) != row_count:
        raise InputError(
            f"y must hold one value for each of X's {row_count:,} rows, but its shape is {np.shape(y)}."
        )
    check_aligned(y, getattr(x, "index", None) if hasattr(x, "iloc") else None, "y")
    response = "y"
    while response in {name.strip().lower() for name in columns}:
        response += "_"
    if hasattr(x, "iloc"):
        frame = x.to_frame() if x.ndim == 1 else x
        return LoadedTable(
            data, open_table(frame.assign(**{response: getattr(y, "array", y)}), options), response
        )
    table = open_table({**columns, response: y}, options)
    is_matrix = (
        isinstance(x, np.ndarray) and x.ndim == 2 and x.dtype.kind in "fiu" and not np.ma.isMaskedArray(x)
    )
    if (
        is_matrix
        and options == ReadOptions()
        and are_bounded(checksums := compute_checksums(x := np.asarray(x)))
    ):
        return LoadedTable(data, table, response, x, {id(x): checksums})
    return LoadedTable(data, table, response)


def _open_partitioned(data: Any, options: ReadOptions, max_text_bytes: float) -> PartitionedTable | None:
    """Open a path or Dask DataFrame by partition; return None if it must or should be loaded in full."""
    if is_dask(data):
        from heldout.io.partitioned.dask_frame import partition_frame

        return partition_frame(data, options)
    path = expanduser(data) if isinstance(data, str | PathLike) else ""  # noqa: PTH111
    # Unlike Path's methods, these functions never raise for an invalid name.
    if not (isdir(path) or (isfile(path) and getsize(path) > MIN_STREAMING_BYTES)):  # noqa: PTH112, PTH113, PTH202
        return None
    from heldout.io.formats.binary import is_parquet
    from heldout.io.partitioned import parquet, text

    file = Path(path)
    with translate_read_errors(path):
        is_columnar = file.is_dir() or is_parquet(file)
    if is_columnar:
        return parquet.partition_parquet(file, open_table(data, options))
    if (byte_count := file.stat().st_size) <= max_text_bytes:
        return None
    partitioned_table = text.partition_text(file, options)
    if partitioned_table is None:
        check_available_memory(
            byte_count,
            f"{data} is not uncompressed UTF-8 text with one separator. Save it so, or as Parquet.",
        )
    return partitioned_table


def _split_columns(x: Any) -> dict[str, Any]:
    """Return the columns of the array or frame `x` by name."""
    if hasattr(x, "iloc"):
        return {str(name): column for name, column in (x.to_frame() if x.ndim == 1 else x).items()}
    if hasattr(x, "columns"):
        return {str(name): x[name] for name in getattr(x, "column_names", x.columns)}
    if hasattr(x, "toarray"):
        raise InputError("X is a sparse matrix. Pass X.toarray(), or a table with its factors as labels.")
    try:
        x = np.ma.filled(x.astype(float), np.nan) if np.ma.isMaskedArray(x) else np.asarray(x)
    except ValueError as error:
        raise InputError("The rows of X differ in length. Give a rectangular array.") from error
    if x.ndim not in (1, 2):
        raise InputError(f"X must be a table of rows and columns, but its shape is {x.shape}.")
    return {f"x{j}": column for j, column in enumerate(x.T if x.ndim == 2 else [x])}
