"""The predictor columns with their original dtypes, for estimators that take them unencoded."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from heldout.formula.parser import Name
from heldout.formula.variables import Input
from heldout.io.table import Table


def copy_original_columns(table: Table, inputs: Mapping[str, Input]) -> pd.DataFrame:
    """Return a copy of the predictors in `inputs` that are plain columns, by key, with every row of `table`.

    Text files and sheets declare no dtypes, so they contribute no columns. Neither do declared factors.
    """
    columns = {}
    for key, predictor in inputs.items():
        if table.source.is_untyped or key.startswith("#") or predictor != Input(Name(predictor.label)):
            continue
        name = table.resolve_name(predictor.label)
        series = _convert_to_series(table.source.fetch_column(table.names.index(name)))
        if series is not None and name not in table.options.factors:
            columns[key] = series.reset_index(drop=True)
    return pd.DataFrame(columns, copy=True)


def _convert_to_series(values: Any) -> "pd.Series | None":
    """Return None for a container that only the table's reader can interpret."""
    if isinstance(values, pd.Series):
        return values
    if hasattr(values, "to_pandas"):
        return values.to_pandas()
    if isinstance(values, np.ndarray):
        return pd.Series(values.reshape(-1))
    is_sequence = type(values) in (list, tuple, range)
    return (
        pd.Series(values)
        if is_sequence or isinstance(values, pd.Index | pd.api.extensions.ExtensionArray)
        else None
    )
