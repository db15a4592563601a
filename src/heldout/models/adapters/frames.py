"""Build the input array or DataFrame of an estimator."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset, Schema, parse_integer_labels
from heldout.errors import InputError
from heldout.formula.variables import get_term_label
from heldout.models.adapters.features import FeatureEncoder
from heldout.models.base import FitWarning

# LightGBM and XGBoost reject these characters in a column name.
_NAME_TRANSLATION = str.maketrans('[]{}<":,\n\r\t', "()()_______")


@lru_cache(8)
def _sanitize_names(names: tuple[str, ...]) -> Any:
    """Return `names` as a unique pandas Index that LightGBM and XGBoost accept."""
    name_counts: Counter[str] = Counter()

    def make_unique(name: str) -> str:
        name_counts[key := name.replace(" ", "_")] += 1
        return name if name_counts[key] == 1 else make_unique(f"{name}.{name_counts[key]}")

    return pd.Index([make_unique(name.translate(_NAME_TRANSLATION)) for name in names], dtype=object)


@dataclass(frozen=True, eq=False)
class EncodedInput:
    """Builds a numeric estimator input, with factors one-hot encoded."""

    features: FeatureEncoder
    as_array: bool  # an array, not a DataFrame

    def __call__(self, block: Block, for_booster: bool = False) -> Any:
        x = np.array(self.features(block))
        if self.as_array:
            return x
        return pd.DataFrame(x, columns=_sanitize_names(tuple(self.features.names)).copy(), copy=False)

    @property
    def warnings(self) -> list[FitWarning]:
        return self.features.warnings


@dataclass(frozen=True, eq=False)
class RawInput:
    """The formula's columns with their missing values and, where the table declares them, their original dtypes.

    Other columns are decoded as numbers, booleans, dates and categoricals.
    """

    labels: dict[str, str]  # by key
    schema: Schema
    dtypes: dict[str, Any]  # of the original training columns, by key
    level_values: dict[str, pd.Series]  # of the original factors: the value for each level code
    as_array: bool  # an array, not a DataFrame
    warnings = ()

    @staticmethod
    def from_dataset(dataset: Dataset, as_array: bool = False) -> "RawInput":
        for term in dataset.formula.terms:
            if term[1:] or not term[0].is_plain:
                raise InputError(
                    f"With encode=False the formula only names columns, so it cannot contain {get_term_label(term)}. "
                    "Compute that term in the pipeline, or set encode=True."
                )
        labels = {variable.key: variable.input.label for variable in dataset.formula.variables}
        block, dtypes, level_values = dataset.gather(), {}, {}
        for key in labels:
            if block.original is None or key not in block.original:
                continue
            dtypes[key] = block.original[key].dtype
            if key in dataset.schema.levels:
                codes, first_indices = np.unique(block[key], return_index=True)
                level_values[key] = block.original[key].take(block.input_index[first_indices]).set_axis(codes)
        return RawInput(labels, dataset.schema, dtypes, level_values, as_array)

    @cached_property
    def _dtypes(self) -> dict[str, Any]:

        levels_by_key = self.schema.levels
        return {
            key: pd.CategoricalDtype(list(parse_integer_labels(levels_by_key[key])))
            for key in self.labels
            if key in levels_by_key
        }

    def __call__(self, block: Block, for_booster: bool = False) -> Any:
        """Boosting libraries reject text and some names, so `for_booster` gives categoricals and valid names."""
        frame = pd.DataFrame(
            {label: self._get_column(key, block, for_booster) for key, label in self.labels.items()},
            copy=True,
        )
        if self.as_array:
            return frame.to_numpy(copy=True)
        return frame.set_axis(_sanitize_names(tuple(frame.columns)).copy(), axis=1) if for_booster else frame

    def _get_column(self, key: str, block: Block, for_booster: bool) -> pd.Series:
        """Return the original column. Where new rows store it differently, convert it to the training dtype."""
        dtype = self.dtypes.get(key)
        if dtype is None or (for_booster and pd.api.types.is_string_dtype(dtype)):
            return self._decode_column(key, block)
        if block.original is not None and key in block.original:
            column = block.original[key].take(block.input_index).reset_index(drop=True)
            if column.dtype.kind == dtype.kind:
                return _cast_column(column, dtype)
        if key in self.level_values:
            return _cast_column(self.level_values[key].reindex(block[key]).reset_index(drop=True), dtype)
        column = self._decode_column(key, block)
        return _cast_column(column, dtype) if dtype.kind in "iufM" else column

    def _decode_column(self, key: str, block: Block) -> pd.Series:
        levels = self.schema.levels.get(key)
        if key in self.schema.date_keys:  # a float of days is exact to within half a microsecond
            return pd.Series(pd.to_datetime(block[key], unit="D").round("us"))
        if levels is None:
            return pd.Series(block[key])
        if set(levels) <= {"False", "True"} and key not in self.schema.incomplete_keys:
            truth_values = np.array([level == "True" for level in levels] + [levels != ("True",)])
            return pd.Series(truth_values[block[key]])
        return pd.Series(pd.Categorical.from_codes(block[key], dtype=self._dtypes[key]))


def _cast_column(column: pd.Series, dtype: Any) -> pd.Series:
    """Return `column` as `dtype`, or unchanged if the cast would alter a value."""
    if isinstance(dtype, pd.CategoricalDtype):  # known categories keep their codes, and new ones follow
        column = column.astype("category")
        new_categories = column.cat.categories.difference(dtype.categories, sort=False)
        categories = dtype.categories.append(new_categories) if len(new_categories) else dtype.categories
        return column.cat.set_categories(categories, ordered=dtype.ordered)
    if column.dtype == dtype:
        return column
    with suppress(TypeError, ValueError, OverflowError):
        if dtype.kind == "M":  # the reader counts naive timestamps as UTC
            timezone = pd.Series([], dtype=dtype).dt.tz
            column = pd.to_datetime(column, utc=True).dt.tz_convert(timezone)
        converted = column.astype(dtype)
        if converted.isna().equals(column.isna()) and (converted.dropna() == column.dropna()).all():
            return converted
    return column
