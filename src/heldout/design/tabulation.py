"""A design whose bases are evaluated only on the distinct combinations of their inputs."""

import weakref
from dataclasses import dataclass, fields, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from heldout.data.block import Block
from heldout.data.column_layout import ColumnLayout, TermSpan
from heldout.data.dataset import Dataset
from heldout.data.sources import InMemorySource
from heldout.design.design import Design
from heldout.numerics import Array
from heldout.numerics.blocks import split_into_blocks
from heldout.numerics.linalg.tabulated import Cells, Part, TabulatedMatrix

_MAX_TABLE_LEVELS, _MAX_TABLE_COLUMNS = 32, 100  # a wider term with a factor is stored as codes alone
_MIN_TABULATED_ROWS = 10_000  # in a block; with fewer, one dense matrix is faster
_MIN_ROWS_PER_CELL = 3  # for a term to be tabulated at all
_MIN_ROWS_PER_SHARED_CELL = 40  # for terms to share a table, which must stay in cache
_MAX_SHARED_CELL_COUNT = 3_000
_MAX_LOOKUP_SIZE = 4_000_000
_MAX_CACHED_VALUE_COUNT = 3e7  # in the tables of all blocks


class _TermGroup(NamedTuple):
    """Terms that share a table, with one representative row of the block for each cell."""

    spans: list[TermSpan]
    cells: Cells
    representatives: Block


@dataclass(frozen=True, eq=False)
class TabulatedDesign(Design):
    """The same columns as a `Design` without whitening, as a `TabulatedMatrix`."""

    row_count: int = 1  # of the dataset, which limits what each block may cache

    @staticmethod
    def from_design(design: Design, row_count: int) -> "TabulatedDesign":
        return TabulatedDesign(**_get_design_fields(design), row_count=row_count)

    def to_design(self) -> Design:
        """Return the plain design, which is faster for rows that are read only once."""
        return Design(**_get_design_fields(self))

    def get_matrix(self, block: Block) -> TabulatedMatrix:  # type: ignore[override]
        """Return the matrix of `block`. The block keeps a large one only while the caller holds it."""
        design, get_matrix = block.cache.get(TabulatedDesign, (None, None))
        if design is not self or (matrix := get_matrix()) is None:
            matrix = self._tabulate(block)
            value_count = sum(part.table.size for part in matrix.parts if part.table is not None)
            is_small = value_count * self.row_count <= _MAX_CACHED_VALUE_COUNT * len(block)
            block.cache[TabulatedDesign] = self, (lambda: matrix) if is_small else weakref.ref(matrix)
        return matrix

    def _tabulate(self, block: Block) -> TabulatedMatrix:
        layout, groups = block.cache.get(_TermGroup, (None, None))
        if layout is not self.layout:
            layout, groups = block.cache[_TermGroup] = self.layout, _group_terms(self.layout, block)
        parts = []
        for spans, cells, representatives in groups:
            columns = [np.arange(span.start, span.stop) for span in spans]
            tables = [self._build_table(span, representatives) for span in spans]
            table = np.concatenate(tables).T
            is_shared = cells.count < len(block)  # then its rows are gathered, and should be contiguous
            parts.append(
                Part(np.concatenate(columns), cells, np.ascontiguousarray(table) if is_shared else table)
            )
        for span in filter(_is_wide, layout.spans.values()):
            cells = Cells(self.compute_cell_codes(span, block), span.cell_count)
            scales = list(self.multiply_columns(span, block)) if span.numeric else [None]
            columns = list(np.arange(span.start, span.stop).reshape(-1, span.cell_count))
            parts += [
                Part(indices, cells, None, scale) for indices, scale in zip(columns, scales, strict=True)
            ]
        return TabulatedMatrix(parts, layout.column_count, count_dense_columns(layout))

    def _build_table(self, span: TermSpan, block: Block) -> Array:
        """Return the columns of `span`: (columns, rows)."""
        table = self.multiply_columns(span, block) if span.numeric else np.ones((1, len(block)))
        if span.factors:
            indicators = self.compute_cell_codes(span, block) == np.arange(span.cell_count)[:, None]
            return (table[:, None] * indicators).reshape(-1, len(block))
        return (
            table - self.shift[span.start - 1 : span.stop - 1, None]
            if self.shift is not None and span.term
            else table
        )


def count_dense_columns(layout: ColumnLayout) -> int:
    """Return the number of columns before a final wide random effect, whose Hessian is diagonal."""
    span = list(layout.spans.values())[-1]
    is_diagonal = _is_wide(span) and not span.numeric and span.term[0].basis.is_penalized
    return span.start if is_diagonal else span.stop


def get_working_width(layout: ColumnLayout) -> int:
    """Return the values per row by which to size blocks. Tables are usually far smaller than their block."""
    return max(12, count_dense_columns(layout) // 8)


def retain_blocks(dataset: Dataset) -> Dataset:
    """Return `dataset` with fixed blocks if it is in memory, so that they keep their cells between passes."""
    source = dataset.source
    if not isinstance(source, InMemorySource) or source.cached_blocks is not None:
        return dataset
    sample, layout = source.sample(), dataset.layout
    continuous_keys = {
        key for key in layout.formula.inputs if len(np.unique(sample[key])) > 0.95 * len(sample)
    }
    continuous_count = sum(  # their tables have a row for each row of the block
        span.stop - span.start
        for span in layout.spans.values()
        if not _is_wide(span) and any(variable.key in continuous_keys for variable in span.term)
    )
    slices = split_into_blocks(dataset.row_count, max(get_working_width(layout), 2 * continuous_count))
    return replace(dataset, source=InMemorySource(source.block, [source.block.take(rows) for rows in slices]))


def _get_design_fields(design: Design) -> dict[str, Any]:
    return {field.name: getattr(design, field.name) for field in fields(Design)}


def _is_wide(span: TermSpan) -> bool:
    is_wide = span.cell_count > _MAX_TABLE_LEVELS or span.stop - span.start > _MAX_TABLE_COLUMNS
    return is_wide and bool(span.factors)


def _group_terms(layout: ColumnLayout, block: Block) -> list[_TermGroup]:
    """Greedily join terms whose inputs have few distinct combinations. The work per row grows with the groups."""
    spans = [span for span in layout.spans.values() if not _is_wide(span)]
    intercept, row_count = TermSpan((), (), (), (), 0, 1), len(block)
    if row_count < _MIN_TABULATED_ROWS:
        return [_TermGroup([intercept, *spans], Cells(np.arange(row_count), row_count), replace(block))]
    keys = {variable.key for span in spans for variable in span.term}
    key_cells = block.cache.setdefault(Cells, {})  # other formulas on this block need them too
    key_cells |= {key: _find_cells(block[key]) for key in keys - key_cells.keys()}
    shared_count = min(row_count / _MIN_ROWS_PER_SHARED_CELL, _MAX_SHARED_CELL_COUNT)
    span_cells = [reduce(_intersect, (key_cells[variable.key] for variable in span.term)) for span in spans]
    groups, dense_spans = [([intercept], Cells(np.zeros(row_count, np.intp), 1))], []
    for span, cells in sorted(zip(spans, span_cells, strict=True), key=lambda pair: -pair[1].count):
        if cells.count * _MIN_ROWS_PER_CELL > row_count:
            dense_spans.append(span)
            continue
        counts = [
            _intersect(_take_leading_rows(group_cells), _take_leading_rows(cells)).count
            for _, group_cells in groups
        ]
        index = int(np.argmin(counts / np.maximum(shared_count, [group[1].count for group in groups])))
        max_count = max(shared_count, cells.count, groups[index][1].count)
        if counts[index] <= max_count and (joint := _intersect(groups[index][1], cells)).count <= max_count:
            groups[index] = [*groups[index][0], span], joint
        else:
            groups.append(([span], cells))
    term_groups = [
        _TermGroup(spans, cells, block.take(cells.find_representatives())) for spans, cells in groups
    ]
    if dense_spans:
        term_groups.append(_TermGroup(dense_spans, Cells(np.arange(row_count), row_count), replace(block)))
    return term_groups


def _find_cells(values: Array) -> Cells:
    """Return a cell for each distinct value, or for each row if most values are distinct."""
    distinct_values = np.unique(values)
    if len(distinct_values) * _MIN_ROWS_PER_CELL > len(values):
        return Cells(np.arange(len(values)), len(values))
    return Cells.from_codes(distinct_values.searchsorted(values), len(distinct_values))


def _take_leading_rows(cells: Cells) -> Cells:
    """Return the cells of the leading rows, whose intersections bound those of all rows from below."""
    return Cells(cells.codes[:_MIN_TABULATED_ROWS], cells.count)


def _intersect(first: Cells, second: Cells) -> Cells:
    """Return the cells of the pairs that occur, or a cell for each row if there could be too many."""
    if first.count * second.count > _MAX_LOOKUP_SIZE:
        return Cells(np.arange(len(first.codes)), len(first.codes))
    pair_codes = first.codes.astype(np.intp, copy=False) * second.count + second.codes
    is_present = np.zeros(first.count * second.count, bool)
    is_present[pair_codes] = True
    present_codes, lookup = np.flatnonzero(is_present), np.empty(len(is_present), np.int32)
    lookup[present_codes] = np.arange(len(present_codes))
    return Cells.from_codes(lookup[pair_codes], len(present_codes))
