"""Encode new tables with the column types and levels of a training table."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from heldout.data.block import GROUP, Block
from heldout.data.loading import load_table
from heldout.data.validation.column_spec import (
    ColumnSpec,
    ReadResult,
    get_observed_levels,
    to_block,
)
from heldout.data.validation.original_columns import copy_original_columns
from heldout.errors import InputError
from heldout.io.columns.column import Column, to_column
from heldout.io.conventions import ReadConventions
from heldout.io.options import ReadOptions
from heldout.io.table import Table
from heldout.messages import format_list

_BITS = {"False": "0", "True": "1"}
_BOOLEANS = {bit: name for name, bit in _BITS.items()}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")


@dataclass(frozen=True, eq=False)
class Encoder:
    """Converts new tables to blocks that are coded as the training table's were."""

    column_spec: ColumnSpec
    levels: Mapping[str, tuple[str, ...]]  # of each factor, by key
    options: ReadOptions
    conventions: ReadConventions = field(default_factory=ReadConventions)
    array_column_count: int | None = None  # of the X in (X, y)
    keeps_original_columns: bool = False

    def select_keys(self, keys: Collection[str], accepts_missing: bool) -> "Encoder":
        """Return an encoder of the inputs `keys` alone, which holds no levels of other columns."""
        column_spec = self.column_spec.select_keys(keys)
        return replace(
            self,
            column_spec=column_spec if accepts_missing else replace(column_spec, optional=frozenset()),
            levels={key: levels for key, levels in self.levels.items() if key in keys},
        )

    def drop_layout_options(self) -> "Encoder":
        """Return an encoder with only the read options that say what cells mean.

        Another file has its own layout: the training file's `footer`, for one, would drop its last rows.
        """
        options = self.options
        names = {name.casefold() for input_ in self.column_spec.inputs.values() for name in input_.names}
        factors = tuple(name for name in options.factors if name.casefold() in names)
        return replace(
            self,
            options=ReadOptions(
                decimal=options.decimal,
                na=options.na,
                dates=options.dates,
                factors=factors,
                years_from=options.years_from,
            ),
        )

    def open_table(self, data: Any) -> Table:
        """Open `data` with the training table's options and conventions."""
        return load_table(data, self.options).columns.apply_conventions(self.conventions)

    def find_unseen_levels(self, read_result: ReadResult) -> dict[str, list[str]]:
        """Return the levels in `read_result` that the training table lacks, by key."""
        unseen = {
            key: [level for level in get_observed_levels(column) if level not in training_levels]
            for key, column in read_result.columns.items()
            if key != GROUP and (training_levels := set(self.levels.get(key, ())))
        }
        return {key: levels for key, levels in unseen.items() if levels}

    def describe_unseen_levels(self, read_result: ReadResult) -> list[str]:
        """Return one sentence for each column of `read_result` that has levels that the training table lacks."""
        return [
            f"{self.column_spec.get_label(key)} has levels that the model never saw: {format_list(levels)}."
            for key, levels in self.find_unseen_levels(read_result).items()
        ]

    def read(self, data: Any, keys: Collection[str], first_row: int = 0) -> tuple[ReadResult, Block]:
        """Read the inputs `keys` from `data`, whose first row has the input index `first_row`, as a block."""
        column_spec, table = self.column_spec.select_keys(keys), self.open_table(data)
        read_result = column_spec.read(table, first_row)
        columns = read_result.columns
        for key in (key for key in columns if key != GROUP):
            name = column_spec.get_label(key)
            columns[key] = _convert_to_training_type(columns[key], self.levels.get(key), name)
        block = to_block(read_result, self.levels)
        if self.keeps_original_columns:
            block = replace(block, original=copy_original_columns(table, column_spec.inputs))
        return read_result, block


def _convert_to_training_type(column: Column, training_levels: tuple[str, ...] | None, name: str) -> Column:
    """Return `column` with booleans and 0/1 interchanged as the training column needs; refuse other mismatches.

    `training_levels` is None if the training column held numbers or dates.
    """
    if column.kind != "factor" and training_levels is not None:  # an expression's type follows its columns'
        column = to_column(column.values, name, as_factor=True)
    if column.kind != "factor" or column.levels == training_levels:
        return column
    levels = get_observed_levels(column)
    is_boolean = _BITS.keys() >= set(levels)
    if training_levels is None:
        if not is_boolean:
            raise _build_mismatch_error(name, "labels", levels, "numbers")
        return Column(
            np.array([*(level == "True" for level in column.levels), np.nan])[column.values], "number"
        )
    if _BITS.keys() >= set(training_levels):
        if not {*_BITS, *_BOOLEANS} >= set(levels):
            raise _build_mismatch_error(name, "other values", levels, "booleans")
        return replace(column, labels=tuple(_BOOLEANS.get(level, level) for level in column.levels))
    if is_boolean and _BOOLEANS.keys() >= set(training_levels):
        return replace(column, labels=tuple(_BITS.get(level, level) for level in column.levels))
    if levels and set(levels).isdisjoint(training_levels):
        is_numeric = all(map(_NUMBER.fullmatch, levels))
        if is_boolean or (is_numeric and not any(map(_NUMBER.fullmatch, training_levels))):
            expected = f"labels ({format_list(training_levels, max_items=3)})"
            raise _build_mismatch_error(name, "booleans" if is_boolean else "numbers", levels, expected)
    return column


def _build_mismatch_error(name: str, actual: str, examples: Sequence[str], expected: str) -> InputError:
    return InputError(
        f"{name} holds {actual} here ({format_list(examples, max_items=3)}), but {expected} in the data that "
        "the models were fitted on. Correct the column."
    )
