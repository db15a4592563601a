"""The penalties and monotonicity constraints of a design's penalized terms."""

from collections.abc import Iterator

import numpy as np

from heldout.data.column_layout import TermSpan
from heldout.design.design import Design
from heldout.numerics import Array


def build_penalty_blocks(design: Design) -> Array:
    """Return the diagonal of each penalty, (blocks, columns): one for each penalized variable and `by` level."""
    blocks = []
    for span in design.layout.penalized_spans:
        for variable in (variable for variable in span.term if variable.basis.is_penalized):
            diagonal = np.zeros(design.layout.column_count)
            span.get_view(diagonal, last=variable)[...] = variable.basis.get_penalty(
                design.transforms.get(variable)
            )
            for columns in iterate_level_columns(span):
                blocks.append(np.zeros(len(diagonal)))
                blocks[-1][columns] = diagonal[columns]
    return np.array(blocks)


def build_constraints(design: Design) -> Array:
    """Return the matrix A, (constraints, columns), such that Aβ ≥ 0 makes every monotone term monotone."""
    matrices = [np.zeros((0, design.layout.column_count))]
    for span in design.layout.penalized_spans:
        variable = span.term[0]
        if (rows := variable.basis.get_constraints(design.transforms.get(variable))) is not None:
            for columns in iterate_level_columns(span):
                matrices.append(np.zeros((len(rows), design.layout.column_count)))
                matrices[-1][:, columns] = rows
    return np.concatenate(matrices)


def iterate_level_columns(span: TermSpan) -> Iterator[Array]:
    """Yield the columns of `span` for each level of its `by` factor, or all of them if it has none."""
    has_levels = any(not factor.basis.is_penalized for factor in span.factors)
    yield from np.arange(span.start, span.stop).reshape(-1, span.cell_count if has_levels else 1).T
