"""Convert predictions to totals or classes, and align them with the input rows."""

from typing import Any

import numpy as np

from heldout.data.dataset import Schema
from heldout.data.validation.column_spec import check_aligned, is_one_dimensional
from heldout.errors import InputError
from heldout.io.columns.column import to_column
from heldout.io.table import Table
from heldout.losses import predict_class
from heldout.numerics import Array


def convert_predictions(values: Array, kind: str, schema: Schema, exposure: Array | None) -> Array:
    """Convert one candidate's rates or probabilities to the prediction `kind`."""
    valid_kinds = ("response", "probability" if schema.family.power is None else "rate")
    if kind not in valid_kinds:
        raise InputError(
            f"The kind of prediction here is {' or '.join(map(repr, valid_kinds))}, not {kind!r}."
        )
    if kind != "response":
        return values
    if not schema.classes:
        return values if exposure is None else values * exposure
    class_indices = predict_class(values, schema.threshold if values.ndim == 1 else None).astype(np.intp)
    missing_mask = np.isnan(values if values.ndim == 1 else values[:, 0])
    return np.array([*schema.class_values, None], dtype=object)[np.where(missing_mask, -1, class_indices)]


def align_to_input(values: Array, input_indices: Array, row_count: int) -> Array:
    """Scatter `values` to `input_indices` among `row_count` rows, with NaN for dropped rows."""
    aligned = np.full((row_count, *values.shape[1:]), np.nan)
    aligned[input_indices] = values
    return aligned


def read_exposure(table: Table, exposure: Any) -> Array:
    """Return `exposure`, which is a column's name, one number or one for each row of `table`, as an array."""
    if isinstance(exposure, str):
        (column,) = table.read_columns([exposure])[0].values()
    else:
        check_aligned(exposure, table.index, "exposure")
        column = to_column(exposure if is_one_dimensional(exposure) else [exposure], "exposure")
    is_valid = column.kind == "number" and len(column.values) in (1, table.row_count)
    if not is_valid or (column.values < 0).any() or np.isinf(column.values).any():
        name = f" in {exposure}" * isinstance(exposure, str)
        raise InputError(
            f"The exposure{name} must be one finite number that is not negative, or one for each new row."
        )
    return column.values
