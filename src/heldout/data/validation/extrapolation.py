"""Detection of new rows that lie outside the range of the training data."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from heldout.data.block import GROUP, Block
from heldout.data.dataset import Dataset, Schema
from heldout.data.validation.column_spec import ColumnSpec, format_row_numbers
from heldout.numerics import Array

Ranges: TypeAlias = Mapping[str, tuple[float, float]]  # the minimum and maximum, by input key

_MAX_DISTANCE = 1.0  # beyond the training range, in widths of that range


def check_extrapolation(column_spec: ColumnSpec, training: Dataset, block: Block) -> list[str]:
    """Return a note for each numeric input in which `block` lies far outside the range of `training`."""
    sample, levels = training.source.sample(), training.schema.levels
    # The sample's range lies within the full one, so most columns need no pass over the training rows.
    keys = [
        key
        for key in column_spec.inputs
        if key in block.columns and key != GROUP and key not in levels
        if flag_distant(np.array(_compute_range(block[key])), _compute_range(sample[key])).any()
    ]
    return describe_distant_rows(column_spec, training.schema, compute_ranges(training, keys), block)


def describe_distant_rows(column_spec: ColumnSpec, schema: Schema, ranges: Ranges, block: Block) -> list[str]:
    """Return a note for each input in which rows of `block` lie far outside `ranges`."""
    notes = []
    for key, (low, high) in ranges.items():
        is_distant = flag_distant(block[key], (low, high))
        # A few outliers in the response or the weights are not extrapolation.
        if low < high and is_distant.sum() > (len(block) / 2 if key.startswith("#") else 0):
            median_text, low_text, high_text = format_values(
                [np.median(block[key][is_distant]), low, high], key in schema.date_keys
            )
            row_text = format_row_numbers(block.input_index[is_distant])
            notes.append(
                f"{column_spec.get_label(key)} is about {median_text} in {row_text}, far from the training data's "
                f"{low_text} to {high_text}. Check that its units are the same: a model is unreliable so far outside "
                "its training range."
            )
    return notes


def format_values(values: Sequence[float], is_date: bool) -> list[str]:
    if is_date and np.abs(values).max() < 1e6:
        return list(map(str, np.array(values).astype("datetime64[D]")))
    return [f"{value:.4g}" for value in values]


def compute_ranges(training: Dataset, keys: Sequence[str]) -> Ranges:
    """Return the range of each of `keys` over all the training rows, unless it is always missing."""
    if not keys:
        return {}
    bounds = training.select_predictors(keys).reduce(
        lambda block: np.array([_compute_range(block[key]) for key in keys]),
        lambda left, right: np.column_stack([np.fmin(left, right)[:, 0], np.fmax(left, right)[:, 1]]),
    )
    return {key: (low, high) for key, (low, high) in zip(keys, bounds.tolist(), strict=True) if low <= high}


def _compute_range(values: Array) -> tuple[float, float]:
    return np.fmin.reduce(values), np.fmax.reduce(values)


def flag_distant(values: Array, bounds: tuple[float, float], distance: float = _MAX_DISTANCE) -> Array:
    """Return a mask of the `values` that are outside `bounds` by more than `distance` times their width."""
    low, high = bounds
    margin = distance * (high - low)
    return (values < low - margin) | (values > high + margin)
