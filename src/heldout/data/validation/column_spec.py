"""Specify the columns to read from a table, and select its usable rows."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import EXPOSURE, GROUP, INPUT_INDEX, RESPONSE, WEIGHT, Block
from heldout.data.snapshot import are_bounded, compute_checksums
from heldout.errors import InputError
from heldout.formula.expressions import bin_column, evaluate_expression, find_compared_labels
from heldout.formula.parser import Name
from heldout.formula.variables import Input
from heldout.io.columns.cells import flag_used_codes
from heldout.io.columns.column import Column, to_column
from heldout.io.columns.periods import parse_periods
from heldout.io.table import Table
from heldout.messages import format_count, format_list, format_suggestion
from heldout.numerics import Array
from heldout.parallel import map_tasks
from heldout.splits import FOLD_PREFIX, TIME_PREFIX

_ROLE_NAMES = {WEIGHT: "weights", EXPOSURE: "exposure", GROUP: "groups"}
_MAX_MAGNITUDE = 1e150  # beyond it, squares overflow


class RowCounts(NamedTuple):
    """Counts of total, usable and dropped rows. They are additive across partitions."""

    total: int
    usable: int
    incomplete: int
    missing: dict[str, int]  # by column
    zero_weight: dict[str, tuple[int, float]]  # by column: the row count and response total
    date_counts: dict[str, int] | None = None  # rows by column, for the columns that hold dates
    response_sums: tuple[float, float] | None = None  # sum(w * y) and sum(w), if the family needs a floor


class ReadResult(NamedTuple):
    """The evaluated inputs of a table's usable rows."""

    columns: dict[str, Column]  # by key, for the usable rows
    input_index: Array
    row_counts: RowCounts
    notes: list[str]
    checksums: dict[int, Array]  # by `id`, of the arrays that may share memory with the table


@dataclass(frozen=True, eq=False)
class ColumnSpec:
    """The inputs to evaluate on a table, and how missing values are treated."""

    inputs: Mapping[str, Input]  # by key: predictors, offsets, the response, and roles given as columns
    arrays: Mapping[str, Any] = field(default_factory=dict)  # roles given as arrays
    optional: frozenset[str] = frozenset()  # the keys whose missing values are kept
    factor_names: frozenset[str] = frozenset()  # columns always read as factors
    date_columns: frozenset[str] | None = None  # those of the training table; None while that is being read
    has_log_response: bool = False  # some formula takes its logarithm, so it must be positive

    def get_label(self, key: str) -> str:
        return self.inputs[key].label if key in self.inputs else _ROLE_NAMES.get(key, "cv")

    def select_keys(self, keys: Collection[str]) -> "ColumnSpec":
        return replace(
            self, inputs={key: input_ for key, input_ in self.inputs.items() if key in keys}, arrays={}
        )

    def read(self, table: Table, first_row: int = 0) -> ReadResult:
        """Evaluate every input, drop rows with missing values or zero weight, and reject invalid values."""
        sources, notes = self._read_sources(table)
        self._check_dates(sources)
        columns = {key: self.evaluate_input(key, sources, table.row_count) for key in self.inputs}
        columns |= {key: self._convert_array(key, table) for key in self.arrays}
        required = {self.get_label(key): columns[key] for key in self.arrays}
        required |= {source[0]: sources[source] for source in self._required_columns}
        distinct = {id(column): column for column in [*required.values(), *columns.values()]}
        numeric = [column for column in distinct.values() if column.kind != "factor"]
        map_columns = map if table.row_count < 100_000 else map_tasks
        with np.errstate(all="ignore"):
            arrays = [column.values for column in numeric]
            checksums = dict(zip(map(id, arrays), map_columns(compute_checksums, arrays), strict=True))
        suspect_ids = {id(column) for column in distinct.values() if not _is_complete(column, checksums)}

        missing_masks = {
            name: flag_missing(column) for name, column in required.items() if id(column) in suspect_ids
        }
        keep = (
            ~np.logical_or.reduce(list(missing_masks.values()))
            if missing_masks
            else np.ones(table.row_count, bool)
        )
        incomplete, zero_weight = table.row_count - int(np.count_nonzero(keep)), {}
        for key in (EXPOSURE, WEIGHT) if RESPONSE in columns else ():
            if (
                key in columns
                and (zero := keep & (self._validate_weights(key, columns, keep, first_row) == 0)).any()
            ):
                has_total = key == EXPOSURE and columns[RESPONSE].kind == "number"
                response_total = float(columns[RESPONSE].values[zero].sum()) if has_total else 0.0
                zero_weight[self.get_label(key)], keep = (int(zero.sum()), response_total), keep & ~zero
        for key, column in columns.items():
            if id(column) in suspect_ids:
                self._check_finite(key, column, keep, sources, first_row)
        input_index = np.arange(first_row, first_row + table.row_count)
        if incomplete or zero_weight:
            input_index, row_indices, checksums = input_index[keep], np.flatnonzero(keep), {}
            columns = {
                key: replace(column, values=column.values[row_indices]) for key, column in columns.items()
            }
        missing = {name: count for name, mask in missing_masks.items() if (count := int(mask.sum()))}
        date_counts = {
            name: table.row_count for (name, _), column in sources.items() if column.kind == "date"
        }
        row_counts = RowCounts(
            table.row_count, len(input_index), incomplete, missing, zero_weight, date_counts
        )
        return ReadResult(columns, input_index, row_counts, notes, checksums)

    def find_incomplete_keys(self, read_result: ReadResult) -> frozenset[str]:
        """Return the optional keys that have missing values in `read_result`."""
        columns = read_result.columns
        return frozenset(key for key in self.optional & columns.keys() if flag_missing(columns[key]).any())

    def check_labels(self, get_labels: Callable[[str], Sequence[str]]) -> None:
        """Raise InputError for a comparison with a label absent from the table, which would always be false."""
        for name, label in (
            pair for input_ in self.inputs.values() for pair in find_compared_labels(input_.expression)
        ):
            if label not in (labels := get_labels(name)):
                hint = format_suggestion(label, labels) if labels else "It holds no text: remove the quotes."
                raise InputError(f"{name} has no label {label!r}. {hint}")

    @cached_property
    def _required_columns(self) -> list[tuple[str, bool]]:
        """The (name, as_labels) pairs of the columns that may not be missing."""
        required = (input_ for key, input_ in self.inputs.items() if key not in self.optional)
        return [pair for input_ in required for pair in input_.read_modes.items()]

    @cached_property
    def _names_by_mode(self) -> dict[bool, dict[str, None]]:
        """The column names to read, keyed by whether they are read as labels."""
        names: dict[bool, dict[str, None]] = {False: {}, True: {}}
        for input_ in self.inputs.values():
            for name, as_labels in input_.read_modes.items():
                names[as_labels][name] = None
        return names

    def _read_sources(self, table: Table) -> tuple[dict[tuple[str, bool], Column], list[str]]:
        """Read the table's columns, keyed by (name, as_labels), and return them with the reader's notes."""
        sources: dict[tuple[str, bool], Column] = {}
        notes = []
        for as_labels, names in self._names_by_mode.items():
            if names or not as_labels:
                table_names = {name: table.resolve_name(name) for name in names}
                labels = [table_names[name] for name in names if as_labels or name in self.factor_names]
                columns, read_notes = table.read_columns(list(table_names.values()), labels)
                sources |= {(name, as_labels): columns[table_names[name]] for name in names}
                notes += read_notes
        return sources, list(dict.fromkeys(notes))

    def _check_dates(self, sources: Mapping[tuple[str, bool], Column]) -> None:
        """Refuse numbers in a column that held dates in training, and the reverse: their origin is unknown."""
        if self.date_columns is None:
            return
        for (name, _), column in sources.items():
            expected, actual = "date" if name in self.date_columns else "number", column.kind
            if actual not in (expected, "factor") and not flag_missing(column).all():
                raise InputError(
                    f"{name} holds {actual}s here, but {expected}s in the data that the models were fitted on. "
                    f"Convert the column to {expected}s."
                )

    def evaluate_input(self, key: str, sources: Mapping[tuple[str, bool], Column], row_count: int) -> Column:
        input_ = self.inputs[key]
        operands = {name: sources[name, as_labels] for name, as_labels in input_.read_modes.items()}
        if isinstance(input_.expression, Name):
            column = operands[input_.expression.name]
        else:
            column = evaluate_expression(input_.expression, operands, row_count)
        if input_.breaks:
            return bin_column(column, input_.breaks, input_.expression)
        if input_.as_labels and column.kind != "factor":
            return to_column(column.values, input_.label, as_factor=True)
        if key.startswith(TIME_PREFIX) and column.kind == "factor":
            if periods := parse_periods(column):
                return periods
            raise InputError(
                f"{input_.label} holds labels ({format_list(column.levels, max_items=3)}), whose order in time is "
                "unknown. Give a column of dates, numbers, or periods such as 2024-03 or 2024Q1."
            )
        return column

    def _convert_array(self, key: str, table: Table) -> Column:
        values, name = self.arrays[key], self.get_label(key)
        if not is_one_dimensional(values) or len(values) != table.row_count:
            raise InputError(
                f"{name} must be a column's name, or one value for each of the {table.row_count:,} rows."
            )
        check_aligned(values, table.index, name)
        return to_column(values, name, as_factor=key == GROUP or key.startswith(FOLD_PREFIX))

    def _validate_weights(
        self, key: str, columns: Mapping[str, Column], keep: Array, first_row: int
    ) -> Array:
        column, role = columns[key], _ROLE_NAMES[key]
        if column.kind != "number":
            raise InputError(f"{self.get_label(key)} does not hold numbers, so it cannot be the {role}.")
        if (negative := keep & (column.values < 0)).any():
            row_text = format_row_numbers(np.flatnonzero(negative) + first_row)
            raise InputError(
                f"{self.get_label(key)} is negative in {row_text}. Correct or remove them: {role} cannot be."
            )
        return column.values

    def _check_finite(
        self,
        key: str,
        column: Column,
        keep: Array,
        sources: Mapping[tuple[str, bool], Column],
        first_row: int,
    ) -> None:
        invalid = keep & (
            column.values < 0 if column.kind == "factor" else ~(np.abs(column.values) < _MAX_MAGNITUDE)
        )
        input_ = self.inputs.get(key)
        for pair in input_.read_modes.items() if input_ and key in self.optional else ():
            invalid &= ~flag_missing(sources[pair])
        if not invalid.any():
            return
        row_text = format_row_numbers(np.flatnonzero(invalid) + first_row)
        if input_ and input_.breaks:
            raise InputError(
                f"{input_.label} lies outside the breaks of cut in {row_text}. Widen them, or use Inf."
            )
        if input_ and not isinstance(input_.expression, Name):
            names = format_list(input_.names)
            raise InputError(
                f"{input_.label} is not finite in {row_text}. Check {names} there, or change the term."
            )
        raise InputError(
            f"{self.get_label(key)} is infinite or beyond 1e150 in {row_text}. Correct or remove them."
        )


def is_one_dimensional(values: Any) -> bool:
    """Return whether `values` is a one-dimensional sequence of scalars."""
    try:
        return np.ndim(values) == 1
    except ValueError:  # lists of uneven length
        return False


def check_aligned(values: Any, index: Any, name: str) -> None:
    """Raise InputError if `values` has `index` in another order, since rows are matched by position."""
    values_index = getattr(values, "index", None)
    if (
        index is not None
        and hasattr(values_index, "isin")
        and not index.equals(values_index)
        and index.isin(values_index).all()
    ):
        raise InputError(f"{name} has the data's index in another order. Align it, or pass a plain array.")


def format_row_numbers(input_indices: Array, total: int | None = None) -> str:
    """Format as 'rows 3, 8 and 9', counted from 1 below the header."""
    total = len(input_indices) if total is None else total
    return f"row{'s' if total > 1 else ''} {format_list((input_indices[:5] + 1).tolist(), total)}"


def describe_dropped_rows(row_counts: RowCounts, response: str) -> list[str]:
    """Return a note for each cause of dropped rows."""

    def format_prefix(count: int) -> str:
        return (
            f"{format_count(count, 'row')} {'was' if count == 1 else 'were'} left out of every model because"
        )

    notes = []
    if row_counts.incomplete:
        several = len(row_counts.missing) > 1
        causes = (f"{name} ({count:,})" if several else name for name, count in row_counts.missing.items())
        notes.append(
            f"{format_prefix(row_counts.incomplete)} {format_list(causes)} {'are' if several else 'is'} missing."
        )
    for name, (count, response_total) in row_counts.zero_weight.items():
        total_text = f"; they hold a total {response} of {response_total:,.6g}" if response_total else ""
        notes.append(f"{format_prefix(count)} {name} is zero{total_text}.")
    return notes


def check_row_count(row_counts: RowCounts, column_spec: ColumnSpec, min_rows: int = 2) -> None:
    if row_counts.usable < min_rows:
        reason = " ".join(describe_dropped_rows(row_counts, column_spec.get_label(RESPONSE)))
        raise InputError(
            f"Too few rows: {row_counts.usable} of {row_counts.total:,} can be used. {reason or 'Give more data.'}"
        )


def get_observed_levels(column: Column) -> tuple[str, ...]:
    used = flag_used_codes(column.values, len(column.levels))
    return column.levels if used.all() else tuple(compress(column.levels, used.tolist()))


def build_level_codes(levels: tuple[str, ...]) -> dict[str, int]:
    return {level: code for code, level in enumerate(levels)}


def to_block(
    read_result: ReadResult,
    levels: Mapping[str, tuple[str, ...]],
    codes_by_key: Mapping[str, dict[str, int]] | None = None,
) -> Block:
    """Build a block with factors coded by `levels` and totals converted to rates.

    `codes_by_key` optionally supplies precomputed level codes.
    """
    columns = {INPUT_INDEX: read_result.input_index}
    for key, column in read_result.columns.items():
        columns[key] = column.values
        if key in levels and column.levels is not levels[key] and column.levels != levels[key]:
            codes = codes_by_key[key] if codes_by_key else build_level_codes(levels[key])
            columns[key] = column.recode(codes)
    if RESPONSE in columns:
        columns[RESPONSE] = columns[RESPONSE].astype(float, copy=False)
        if EXPOSURE in columns:
            columns[RESPONSE] = columns[RESPONSE] / columns[EXPOSURE]
            columns[WEIGHT] = columns[EXPOSURE] * columns.get(WEIGHT, 1.0)
    return Block(columns)


def _is_complete(column: Column, checksums: Mapping[int, Array]) -> bool:
    """Return True only if no value of `column` is missing or infinite. `checksums` are by the array's `id`."""
    if column.kind == "factor":
        return bool(column.values.min(initial=0) >= 0)
    return are_bounded(checksums[id(column.values)])


def flag_missing(column: Column) -> Array:
    return column.values < 0 if column.kind == "factor" else np.isnan(column.values)
