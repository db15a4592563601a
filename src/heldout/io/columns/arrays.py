"""Convert the columns of all supported libraries to the few representations that type inference accepts."""

from contextlib import suppress
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from heldout.errors import InputError
from heldout.io.columns.cells import EncodedText, ParseContext, PreEncodedText, format_label
from heldout.io.columns.numbers import infer_decimal_mark

# NumPy numbers; dictionary-encoded text or categoricals; or Arrow text, numbers or times.
NormalizedArray: TypeAlias = NDArray[Any] | EncodedText | pa.ChunkedArray


def is_text(array: pa.ChunkedArray | pa.Field) -> bool:
    return pa.types.is_string(array.type) or pa.types.is_large_string(array.type)


def normalize_array(values: Any, context: ParseContext) -> NormalizedArray:
    """Convert `values` to a `NormalizedArray`; raise `InputError` unless it holds one scalar per row."""
    if isinstance(values, PreEncodedText):
        return values
    try:
        if isinstance(values, pa.Array | pa.ChunkedArray):
            return _from_arrow(values, context)
        if isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
            return _from_pandas(values, context)
        if hasattr(values, "to_arrow"):
            return _from_other_series(values, context)
        return _from_numpy(values, context)
    except (pa.ArrowException, TypeError, UnicodeError) as error:
        raise InputError(
            f"The column {context.name} must hold one number, date or label in each row ({error})."
        ) from error


def _from_numpy(values: Any, context: ParseContext) -> NormalizedArray:
    # NumPy would convert the list [1.5, "?", None] to strings, making None a label.
    array = np.asanyarray(values) if hasattr(values, "__array__") else np.array(values, dtype=object)
    if array.shape[1:] == (1,):
        array = array.reshape(-1)
    if array.ndim != 1:
        raise TypeError(f"its shape is {array.shape}")
    if isinstance(array, np.ma.MaskedArray):
        return _from_arrow(pa.array(array), context)
    if array.dtype.kind in "iuf":
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype.kind in "bmM":
        return _from_arrow(pa.array(pd.Series(array)), context)
    return _from_objects(array.astype(object, copy=False), context)


def _from_pandas(values: Any, context: ParseContext) -> NormalizedArray:
    dtype = values.dtype
    if isinstance(dtype, np.dtype | pd.SparseDtype):
        return _from_numpy(values.to_numpy(), context)
    if isinstance(dtype, pd.CategoricalDtype):
        return EncodedText(pd.Categorical(values).codes.astype(np.intp), _format_levels(dtype.categories))
    if isinstance(dtype, pd.IntervalDtype):
        return _from_pandas(values.astype("category"), context)
    if isinstance(dtype, pd.PeriodDtype):
        return _from_pandas(pd.PeriodIndex(values).to_timestamp(), context)
    return _from_arrow(pa.array(values), context)


def _from_other_series(values: Any, context: ParseContext) -> NormalizedArray:
    import narwhals as nw

    series = nw.from_native(values, series_only=True)
    if series.dtype != nw.Categorical:
        return _from_arrow(series.to_arrow(), context)
    # Unlike an Enum, a Categorical declares no order: its codes follow first appearance in the session.
    codes, levels = pd.factorize(series.cast(nw.String).to_arrow().to_pandas(), sort=True)
    return EncodedText(codes, _format_levels(levels))


def _from_arrow(values: pa.Array | pa.ChunkedArray, context: ParseContext) -> NormalizedArray:
    if isinstance(values, pa.DoubleArray):
        return values.to_numpy(zero_copy_only=False)
    array = values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])
    arrow_type, types = array.type, pa.types
    if is_text(array) or types.is_integer(arrow_type) or types.is_floating(arrow_type):
        return array
    if types.is_timestamp(arrow_type) or types.is_date(arrow_type) or types.is_duration(arrow_type):
        return array
    if types.is_dictionary(arrow_type):
        combined = array.combine_chunks()
        return EncodedText(
            combined.indices.cast(pa.int64()).fill_null(-1).to_numpy(),
            _format_levels(combined.dictionary.to_pylist()),
        )
    if types.is_boolean(arrow_type):
        return EncodedText(array.cast(pa.int8()).fill_null(-1).to_numpy(), pa.array(["False", "True"]))
    if types.is_decimal(arrow_type) and arrow_type.scale:
        return array.cast(pa.string()).cast(pa.float64())  # The direct cast does not round correctly.
    if types.is_decimal(arrow_type) or types.is_string_view(arrow_type) or types.is_null(arrow_type):
        return array.cast(pa.large_string())
    if types.is_nested(arrow_type):
        raise TypeError(f"it holds {arrow_type}")
    return _from_pandas(array.to_pandas(), context)


def _from_objects(values: NDArray[Any], context: ParseContext) -> NormalizedArray:
    """Convert mixed-type cells to text, formatting numbers with the decimal mark of the text cells."""
    inferred_type = pd.api.types.infer_dtype(values)
    if inferred_type in ("string", "floating", "boolean", "integer", "timedelta"):
        with suppress(OverflowError):  # larger integers are converted to text below
            return _from_arrow(pa.array(values, from_pandas=True), context)
    codes, distinct = pd.factorize(values)
    text = pa.array([cell for cell in distinct if isinstance(cell, str)], pa.string())
    if (
        not len(text)
        and inferred_type in ("mixed-integer-float", "decimal")
        and all(abs(value) < 2**53 for value in distinct)
    ):
        return EncodedText(codes, text).expand_to_rows(distinct.astype(np.float64), np.nan)
    mark = context.options.decimal or infer_decimal_mark(text) or context.default_decimal or "."
    strings = [
        format_label(cell).replace(".", mark)
        if isinstance(cell, float | np.floating | Decimal)
        else format_label(cell)
        for cell in distinct
    ]
    return pa.chunked_array([pa.array(strings, pa.large_string()).take(pa.array(codes, mask=codes < 0))])


def _format_levels(levels: Any) -> pa.Array:
    return pa.array([None if level is None else format_label(level) for level in levels], pa.string())
