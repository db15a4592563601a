"""Detect rows that summarize others. Labels such as "Total loss" may be data, so the values are verified."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.errors import InputError
from heldout.io.columns.cells import FloatArray, Mask, ParseContext, flag_matches
from heldout.io.columns.column import parse_column
from heldout.io.structure.grid import CellGrid
from heldout.io.structure.line_rule import is_value

_SUM_WORDS = r"(grand |sub-?|sous-)?totals?|sum|summe|gesamt(ergebnis|summe)?|(eind)?totaal|totale"
_MEAN_WORDS = r"all|overall|average|avg|mean|mittelwert|moyenne"
_STATISTICS: dict[str, Any] = {
    r"min(imum)?": np.min,
    r"max(imum)?": np.max,
    "median": np.median,
    "count": len,
}
_build_label_pattern = r"(?i:\s*({})\s*:?\s*)".format
TOTAL_PATTERN = _build_label_pattern(rf"{_SUM_WORDS}|total g[eé]n[eé]ral|totale complessivo|total geral")
OVERALL_PATTERN = _build_label_pattern("|".join([_MEAN_WORDS, *_STATISTICS]))
_SUBTOTAL_PATTERN = rf"(?i:(.*\s)?({_SUM_WORDS}|ergebnis)([\s:].*)?)"
_AVERAGE_PATTERN = _build_label_pattern(rf"{_MEAN_WORDS}|.*\s(average|mittelwert)|moyenne\s.*")
_LABEL = f"{_SUBTOTAL_PATTERN}|{_AVERAGE_PATTERN}|{OVERALL_PATTERN}|{TOTAL_PATTERN}"
_SUMMARY_RTOL = 0.005
_MIN_SUMMED_ROW_COUNT = 5
_NEIGHBOR_COUNT = 200
_MAX_PROBED_COLUMN_COUNT = 4
_SCREENED_ROW_COUNT = 40
_DIGITS_TO_ZERO = str.maketrans("123456789", "000000000")


def drop_summary_rows(grid: CellGrid, context: ParseContext, notes: list[str]) -> CellGrid:
    """Return `grid` without the rows that add up, and append a note to `notes`."""
    label_columns = list(dict.fromkeys(index for index, _ in find_summary_labels(grid)))
    large_rows = find_large_end_rows(grid, context, _NEIGHBOR_COUNT)
    if not label_columns and not large_rows:
        return grid
    values = _parse_numeric_columns(grid, context)
    columns = [grid.columns[index].combine_chunks() for index in label_columns]
    labels = [pc.if_else(flag_matches(column, _LABEL), column, None) for column in columns]
    label_masks = [_flag_summary_rows(pc.coalesce(*labels), values)] if labels else []
    sum_masks = (_match_exact_total(values, index) for index in large_rows)
    for is_summary in chain(label_masks, sum_masks):
        if is_summary.any():
            notes.append(
                f"Totals or averages of the other rows were left out: {grid.format_locations(is_summary)}, from "
                f"{grid.quote_first_cell(int(is_summary.argmax()))}. The option footer overrides this."
            )
            return grid.drop_rows(is_summary)
    for index in (0, -1):
        if any(re.fullmatch(TOTAL_PATTERN, grid.get_row(index)[column]) for column in label_columns):
            notes.append(
                f"{grid.unit.capitalize()} {grid.line_numbers[index]} is labelled as a total, but does not "
                "add up, so it was kept as data. Remove it if it is a total."
            )
    return grid


def find_summary_labels(grid: CellGrid) -> list[tuple[int, str]]:
    """Return each label such as Total near the ends, with its column. A table with subtotals has one there."""
    end_rows = map(grid.get_row, (0, -2, -1)) if len(grid.line_numbers) > 2 else ()
    return [(index, cell) for row in end_rows for index, cell in enumerate(row) if re.fullmatch(_LABEL, cell)]


def find_large_end_rows(grid: CellGrid, context: ParseContext, neighbor_count: int) -> list[int]:
    """Return the end rows that may be totals under any label, or none: a value exceeds its neighbors' sum."""
    row_count, indices = len(grid.line_numbers), []
    for index, start in ((0, 1), (row_count - 1, row_count - neighbor_count - 1)):
        row = grid.get_row(index) if row_count > _MIN_SUMMED_ROW_COUNT else []
        if all(map(is_value, row)):
            continue
        window = slice(max(start, 1), min(start + neighbor_count, row_count - 1))
        columns = (column for column, cell in zip(grid.columns, row, strict=True) if is_value(cell))
        for column in islice(columns, _MAX_PROBED_COLUMN_COUNT):
            cells = pa.chunked_array([*column[index : index + 1].chunks, *column[window].chunks])
            if not context.options.na and _has_larger_neighbor(*cells[:_SCREENED_ROW_COUNT].to_pylist()):
                continue
            values = _parse_numbers(cells, context)
            if values is None:
                continue
            largest = np.nanmax(abs(values[1:]), initial=0)
            if abs(values[0]) * (1 + _SUMMARY_RTOL) >= abs(np.nansum(values[1:])) > 1.5 * largest:
                indices.append(index)
                break
    return indices


def _has_larger_neighbor(cell: str, *neighbors: str | None) -> bool:
    """Rule out a total without parsing: numbers of one format and no exponent are ordered as text."""
    pattern = cell.translate(_DIGITS_TO_ZERO)
    return "e" not in cell.lower() and any(
        neighbor and neighbor >= cell and neighbor.translate(_DIGITS_TO_ZERO) == pattern
        for neighbor in neighbors
    )


def _match_exact_total(values: FloatArray, index: int) -> Mask:
    """Without a label to go by, at least two numbers, and most of them, must be their columns' exact sums."""
    pairs = _pair_with_columns(values[index], np.delete(values, index, axis=0))
    is_sum = [
        np.count_nonzero(group_values) > 2 and np.isclose(reported, group_values.sum(), 1e-9, 0)
        for reported, group_values in pairs
    ]
    return (np.arange(len(values)) == index) & (sum(is_sum) >= max(2, len(pairs) / 2))


def _flag_summary_rows(labels: pa.Array, values: FloatArray) -> Mask:
    """Return a mask of the rows whose label and `values` are a sum, mean or other statistic of other rows."""

    def flag_unique_matches(pattern: str) -> Mask:
        is_match = flag_matches(labels, pattern)
        return is_match & (len(labels.filter(is_match).unique()) == is_match.sum())

    is_candidate = flag_matches(labels, _SUBTOTAL_PATTERN) | flag_unique_matches(_AVERAGE_PATTERN)
    is_excluded = flag_matches(labels, TOTAL_PATTERN) | flag_unique_matches(OVERALL_PATTERN)
    is_summary = _flag_group_summaries(values, is_candidate, is_excluded)
    is_summary |= _flag_group_summaries(
        values[::-1], (is_candidate & ~is_summary)[::-1], (is_excluded | is_summary)[::-1]
    )[::-1]
    data_values, is_statistic = values[~(is_summary | is_excluded)], np.zeros_like(is_summary)
    for word, statistic in _STATISTICS.items():
        for index in np.flatnonzero(is_excluded & flag_matches(labels, _build_label_pattern(word))):
            pairs = _pair_with_columns(values[index], data_values)
            is_statistic[index] = bool(pairs) and all(
                _is_close(reported, statistic(group_values), group_values) for reported, group_values in pairs
            )
    is_summary |= is_statistic & (is_summary.any() or is_statistic.sum() > 1)  # a single Max row may be data
    return is_summary & (is_summary[0] or is_summary[-1])


def _flag_group_summaries(values: FloatArray, is_candidate: Mask, is_excluded: Mask) -> Mask:
    """Flag the candidate rows that summarize a run of rows above them, if at least half do.

    Rows in `is_excluded` belong to no run.
    """
    is_summary, starts, is_verified, mismatch_count = np.zeros_like(is_candidate), [0], False, 0
    for index in np.flatnonzero(is_candidate).tolist():
        for start in dict.fromkeys([starts[-1], 0, *reversed(starts)]):  # groups may be nested
            pairs = _pair_with_columns(
                values[index], values[start:index][~(is_excluded[start:index] | is_summary[start:index])]
            )
            is_match = _is_sum_or_mean(pairs)
            # A group of one row is not evidence, since data rows can repeat too.
            if is_match or (
                pairs
                and all(np.isclose(reported, group_values.sum(), 1e-9, 0) for reported, group_values in pairs)
            ):
                is_summary[index], is_verified = True, is_verified or is_match
                starts = [*starts[: starts.index(start) + 1], index + 1]
                break
        else:
            mismatch_count += not is_excluded[index]
            if mismatch_count > is_summary.sum() + 2:
                break
    return is_summary & (is_verified and is_summary.sum() >= mismatch_count)


def _pair_with_columns(row: FloatArray, rows: FloatArray) -> list[tuple[float, FloatArray]]:
    """Pair every finite number in `row` with the finite values of its column in `rows`."""
    pairs = zip(row, (column[np.isfinite(column)] for column in rows.T), strict=True)
    return [
        (reported, group_values)
        for reported, group_values in pairs
        if np.isfinite(reported) and len(group_values)
    ]


def _is_sum_or_mean(pairs: list[tuple[float, FloatArray]]) -> bool:
    """Return whether any reported value is its column's sum, or all are their columns' means.

    One sum suffices, since other cells may hold a year or a rate. A single mean matches too easily by chance.
    """
    sums = (
        np.count_nonzero(group_values) > 1 and np.isclose(reported, group_values.sum(), _SUMMARY_RTOL, 0)
        for reported, group_values in pairs
    )
    means = [
        _is_close(reported, group_values.mean(), group_values)
        for reported, group_values in pairs
        if np.ptp(group_values)
    ]
    return any(sums) or (bool(means) and all(means))


def _is_close(reported: float, computed: float, group_values: FloatArray) -> bool:
    """Compare relative to both `computed` and the range of `group_values`; otherwise all years would be close."""
    return bool(
        abs(reported - computed)
        <= min(_SUMMARY_RTOL * abs(computed), 4 * _SUMMARY_RTOL * np.ptp(group_values))
    )


def _parse_numeric_columns(grid: CellGrid, context: ParseContext) -> FloatArray:
    """Return the numeric columns of `grid`, as rows × columns."""
    columns = (
        _parse_numbers(cells, context)
        for cells in (grid.columns if grid.typed_cells is None else grid.typed_cells.T)
    )
    return np.reshape([values for values in columns if values is not None], (-1, len(grid.line_numbers))).T


def _parse_numbers(cells: Any, context: ParseContext) -> FloatArray | None:
    with suppress(InputError):
        if (column := parse_column(cells, replace(context, notes=[]))).kind == "number":
            return np.where(np.isinf(column.values), np.nan, column.values)
    return None
