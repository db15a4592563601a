"""Convert a column to pandas values that give the same column when they are typed again."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from heldout.errors import InputError
from heldout.io.columns.arrays import is_text
from heldout.io.columns.cells import ParseContext
from heldout.io.columns.column import LEADING_ZEROS_NOTE, Column, parse_column

_SAMPLE_SIZE = 1000


def to_series(raw_values: Any, context: ParseContext, verbatim: bool) -> tuple[Any, bool]:
    """Return the values and whether they are typed. They stay raw if typing would fail or lose digits."""
    if not verbatim and not context.options.na and (fast_result := _try_fast_conversion(raw_values, context)):
        return fast_result
    try:
        column = parse_column(raw_values, context, verbatim=verbatim)
    except InputError:
        return _convert_raw(raw_values), False
    if column.kind == "factor":
        return _convert_factor(column), True
    dtype_kind = getattr(getattr(raw_values, "dtype", None), "kind", "O")  # a list has no dtype
    is_from_text = is_text(raw_values) if isinstance(raw_values, pa.ChunkedArray) else dtype_kind == "O"
    if not is_from_text and not context.options.na:
        return _convert_raw(raw_values), True
    values = column.values
    if column.kind == "date":
        return np.round(values * 86_400_000).astype("datetime64[ms]"), True
    if not _is_integral(values[:100]) or not _is_integral(values):
        return values, True
    if LEADING_ZEROS_NOTE in context.notes or (np.abs(values) >= 2**53).any():
        return _convert_raw(raw_values), False
    return (values if np.isnan(values).any() else values.astype(np.int64)), True


def _try_fast_conversion(raw_values: Any, context: ParseContext) -> tuple[Any, bool] | None:
    """Cast a long text column directly to integers, or leave mostly distinct text raw; otherwise return None."""
    if (
        not isinstance(raw_values, pa.ChunkedArray)
        or not is_text(raw_values)
        or len(raw_values) < _SAMPLE_SIZE
    ):
        return None
    trial_context = replace(context, notes=[])
    with suppress(InputError, pa.ArrowInvalid):
        head = parse_column(raw_values[:_SAMPLE_SIZE], trial_context)
        if len(head.levels) > 0.9 * _SAMPLE_SIZE:
            return _convert_raw(raw_values), False
        if (
            head.kind == "number"
            and _is_integral(head.values)
            and not trial_context.notes
            and not raw_values.null_count
        ):
            raw_values[:_SAMPLE_SIZE].cast(pa.int64())  # fail fast on a sample
            return raw_values.cast(pa.int64()).to_pandas(), True
    return None


def _is_integral(values: Any) -> bool:
    return not (values > np.floor(values)).any() and not np.isinf(values).any()


def _convert_factor(column: Column) -> Any:
    if column.levels == ("False", "True"):
        booleans = column.values == 1
        return pd.arrays.BooleanArray(booleans, column.values < 0) if column.values.min() < 0 else booleans
    return pd.Categorical.from_codes(column.values, column.levels, validate=False)


def _convert_raw(raw_values: Any) -> Any:
    if not isinstance(raw_values, pa.ChunkedArray):
        return raw_values
    # By default, pandas converts integers with missing values to floats.
    is_nullable_integer = pa.types.is_integer(raw_values.type) and raw_values.null_count
    return raw_values.to_pandas(
        date_as_object=False, types_mapper=pd.ArrowDtype if is_nullable_integer else None
    )
