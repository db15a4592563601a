"""The axes of a rating table: a factor's levels, a number's bands, or a number's training values."""

from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from heldout.data.dataset import Dataset
from heldout.data.validation.prepare import PreparedData
from heldout.delivery.summary.records import MAX_CELL_COUNT, NEW_LEVEL, RatingAxis
from heldout.design.design import Design
from heldout.formula.bases import BinTransform
from heldout.formula.expressions import evaluate_expression, format_intervals
from heldout.formula.parser import Name
from heldout.formula.variables import Input, Term, Variable
from heldout.io.columns.cells import format_label
from heldout.io.columns.column import Column
from heldout.numerics import Array

MAX_VALUE_COUNT = 500  # of a numeric axis; more are replaced by a grid
_MAX_TRACKED_VALUE_COUNT = 20 * MAX_VALUE_COUNT


class AxisEncoder(NamedTuple):
    """Finds the level of each training row."""

    key: str
    edges: Array | None = None  # between the levels of a number
    side: Literal["left", "right"] = "right"
    code_order: Array | None = None  # the level of each factor code

    def __call__(self, values: Array) -> Array:
        if self.edges is not None:
            return self.edges.searchsorted(values, self.side)
        return values.astype(np.intp) if self.code_order is None else self.code_order[values]


class RatingLayout(NamedTuple):
    axes: list[RatingAxis]
    encoders: list[AxisEncoder]
    axis_indices: dict[str, int]  # by input key
    dataset: Dataset  # it holds the encoders' keys


def build_rating_layout(designs: Sequence[Design], prepared: PreparedData) -> RatingLayout:
    """Give each input of `designs` an axis. Numeric inputs of one column, such as x and log(x), share one."""
    pairs = [(variable, design) for design in designs for variable in design.layout.formula.variables]
    inputs = {variable.key: variable.input for variable, _ in pairs}
    dataset, source_keys = _find_source_keys(inputs, prepared)
    terms = [term for design in designs for term in design.layout.formula.terms]
    axes, encoders, levels = [], [], dataset.schema.levels
    for key in dict.fromkeys(source_keys.values()):
        members = [(variable, design) for variable, design in pairs if source_keys[variable.key] == key]
        variable, transform = members[0][0], members[0][1].transforms.get(members[0][0])
        if key in levels:
            axis, encoder = _build_factor_axis(variable.input, levels[key])
        elif isinstance(transform, BinTransform) and len(members) == 1 and key == variable.key:
            breaks, label = transform.breaks, variable.input.label
            midpoints = {key: (breaks[:-1] + breaks[1:]) / 2}
            axis = RatingAxis(label, label, "band", format_intervals(tuple(breaks)), breaks[1:], midpoints)
            encoder = AxisEncoder(key, breaks[1:-1], "left")
        else:
            max_count = _limit_value_count(key, terms, source_keys, dataset)
            axis = _build_numeric_axis(key, [variable for variable, _ in members], dataset, max_count)
            encoder = AxisEncoder(key, axis.values[1:])
        axes.append((axis, variable.label))
        encoders.append(encoder)
    name_counts, keys = Counter(axis.name for axis, _ in axes), [encoder.key for encoder in encoders]
    return RatingLayout(
        [replace(axis, name=label) if name_counts[axis.name] > 1 else axis for axis, label in axes],
        encoders,
        {key: keys.index(source_key) for key, source_key in source_keys.items()},
        dataset,
    )


def _find_source_keys(inputs: dict[str, Input], prepared: PreparedData) -> tuple[Dataset, dict[str, str]]:
    """Map each key to that of the numeric column which determines it, or else to itself."""
    names = {
        key: input_.names[0]
        for key, input_ in inputs.items()
        if len(set(input_.names)) == 1 and not isinstance(input_.expression, Name)
        if key not in prepared.dataset.schema.levels
    }
    keys = {name: Input(Name(name)).key for name in names.values()}
    absent_names = [name for name, key in keys.items() if key not in prepared.encoder.column_spec.inputs]
    dataset, attached_keys = prepared.source_columns.attach(prepared.dataset, prepared.encoder, absent_names)
    keys = {name: key for name, key in keys.items() if name not in absent_names} | attached_keys
    keys = {
        name: key
        for name, key in keys.items()
        if key not in {*dataset.schema.levels, *dataset.schema.date_keys}
    }
    return dataset, {key: keys.get(names.get(key, ""), key) for key in inputs}


def _build_factor_axis(input_: Input, levels: tuple[str, ...]) -> tuple[RatingAxis, AxisEncoder]:
    key, label = input_.key, input_.label
    if not input_.breaks:
        codes = np.append(np.arange(len(levels)), -1)
        return RatingAxis(
            label, label, "factor", (*levels, NEW_LEVEL), codes, {key: codes}, True
        ), AxisEncoder(key)
    names = format_intervals(input_.breaks)  # `relevel` may have reordered `levels`
    indices = sorted(map(names.index, levels))
    codes = np.array([levels.index(names[index]) for index in indices])
    upper_limits = np.nan_to_num(input_.breaks[1:])[indices]  # JSON has no infinity
    axis = RatingAxis(
        label, label, "band", tuple(levels[code] for code in codes), upper_limits, {key: codes}, True
    )
    return axis, AxisEncoder(key, code_order=codes.argsort())


def _limit_value_count(key: str, terms: Sequence[Term], source_keys: dict[str, str], dataset: Dataset) -> int:
    """Return the most values of `key` for which every table that has it stays within `MAX_CELL_COUNT`."""
    max_count, levels = MAX_VALUE_COUNT, dataset.schema.levels
    for term in terms:
        if key in (keys := {source_keys[variable.key] for variable in term}):
            cell_count = prod(len(levels[factor]) + 1 for factor in keys & levels.keys())
            max_count = min(max_count, int((MAX_CELL_COUNT / cell_count) ** (1 / len(keys - levels.keys()))))
    return max(max_count, 4)


def _build_numeric_axis(
    key: str, variables: Sequence[Variable], dataset: Dataset, max_count: int
) -> RatingAxis:
    def merge_values(*arrays: Array) -> Array:
        values = np.unique(np.concatenate(arrays))
        return _downsample_values(values[np.isfinite(values)], _MAX_TRACKED_VALUE_COUNT)

    distinct_values = dataset.reduce(lambda block: merge_values(block[key]), merge_values)
    values, first = _downsample_values(distinct_values, max_count), variables[0]
    column = first.input.label if first.key == key else first.input.names[0]
    sources = {column: Column(values, "number")}
    inputs = {
        variable.key: values
        if variable.key == key
        else evaluate_expression(variable.input.expression, sources, len(values)).values.astype(float)
        for variable in variables
    }
    is_grid = len(values) < len(distinct_values)
    if key in dataset.schema.date_keys:
        times = np.round(values * 86_400).astype("datetime64[s]")
        levels = np.datetime_as_string(times, "s" if (values % 1).any() else "D").tolist()
        return RatingAxis(column, column, "date", tuple(levels), values, inputs, is_grid=is_grid)
    return RatingAxis(
        column, column, "number", tuple(map(format_label, values.tolist())), values, inputs, is_grid=is_grid
    )


def _downsample_values(values: Array, max_count: int) -> Array:
    """Keep at most `max_count` of the sorted `values`, evenly spaced in a blend of their rank, size and logarithm."""
    if len(values) <= max_count:
        return values
    scales = [np.arange(len(values)), values, *([np.log(values)] if values[0] > 0 else [])]
    positions = np.sum([(scale - scale[0]) / (scale[-1] - scale[0] or 1) for scale in scales], axis=0)
    return values[np.unique(positions.searchsorted(np.linspace(0, positions[-1], max_count)))]
