"""Wrap in-memory tables as column sources."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from heldout.errors import InputError
from heldout.io.source import ColumnSource
from heldout.messages import format_list


def read_frame(data: Any) -> ColumnSource:
    """Wrap a data frame, Arrow table, mapping or structured array as a column source."""
    if isinstance(data, pd.DataFrame):
        keys = data.columns.tolist()
        fetch_column = (
            (lambda index: data[keys[index]])
            if data.columns.is_unique
            else (lambda index: data.iloc[:, index])
        )
        return ColumnSource(
            [_format_column_name(key) for key in keys], len(data), fetch_column, index=data.index
        )
    if isinstance(data, pa.Table | pa.RecordBatch):
        return ColumnSource(data.schema.names, data.num_rows, data.column)
    if isinstance(data, Mapping):
        return _from_mapping(data)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return _from_mapping({name: data[name] for name in data.dtype.names})
    return _from_other_frame(data)


def _format_column_name(key: object) -> str:
    """Format `key` as a column name, joining the levels of a pandas MultiIndex."""
    return " ".join(map(str, key)).strip() if isinstance(key, tuple) else str(key)


def _from_mapping(data: Mapping[Any, Any]) -> ColumnSource:
    for key, values in data.items():
        if not isinstance(values, Sized) or isinstance(values, str) or getattr(values, "ndim", 1) == 0:
            raise InputError(f"The column {key} is a single value. Give a list or array, with one per row.")
    lengths = {len(values): key for key, values in data.items()}
    if len(lengths) > 1:
        counts = format_list(f"{key} has {length:,}" for length, key in lengths.items())
        raise InputError(f"The columns must have the same number of rows, but {counts}.")
    return ColumnSource(
        [_format_column_name(key) for key in data], max(lengths, default=0), list(data.values()).__getitem__
    )


def _from_other_frame(data: Any) -> ColumnSource:
    import narwhals as nw

    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if isinstance(frame, nw.DataFrame):
        names = frame.columns
        return ColumnSource(names, len(frame), lambda index: frame.get_column(names[index]).to_native())
    raise InputError(
        f"The data is of type {type(data).__name__}, which is not a table. Give the path of a file, a "
        "pandas, polars or Arrow table, or a dict of columns."
    )
