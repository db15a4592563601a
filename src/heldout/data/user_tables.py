"""Pass tables to user functions in the type that the user supplied."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from heldout.data.loading import is_dask
from heldout.io.options import ReadOptions
from heldout.io.partitioned.base import check_available_memory
from heldout.io.table import read_table
from heldout.numerics import Array


def load_user_table(data: Any, options: ReadOptions) -> Any:
    """Convert a path, Dask DataFrame or dict of columns to a pandas DataFrame; return other `data` unchanged."""
    if isinstance(data, str | PathLike):
        return read_table(data, **asdict(options))
    if is_dask(data):
        check_available_memory(
            8.0 * len(data) * len(data.columns), "A function needs every row. Give it a sample."
        )
        return data.compute()
    return pd.DataFrame(data) if isinstance(data, Mapping) else data


def take_rows(table: Any, row_indices: Array) -> Any:
    """Copy the rows at `row_indices`, resetting the index: duplicate labels would multiply rows on alignment."""
    if isinstance(table, tuple):
        return tuple(take_rows(component, row_indices) for component in table)
    if isinstance(table, pd.DataFrame | pd.Series):
        return table.take(row_indices).reset_index(drop=True)
    if isinstance(table, np.ndarray | list):
        return np.asanyarray(table)[row_indices]
    import narwhals as nw

    return nw.from_native(table, eager_only=True, allow_series=True)[row_indices].to_native()


def call_with_table(function: Callable[..., Any], table: Any) -> Any:
    return function(*table) if isinstance(table, tuple) else function(table)
