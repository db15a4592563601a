"""Predictions where the training rows leave coefficients undetermined.

An empty cell of an interaction, a factor nested in another, or a slope within a level of one row leaves many sets of
coefficients with the same fit. They disagree on new rows, so the order of the terms and levels would decide. Instead,
each term from the finest down passes all that it can to the coarser ones: a new postcode gets its region's effect.
"""

from collections.abc import Iterator, Mapping
from functools import reduce

import numpy as np

from heldout.data.column_layout import ColumnLayout, TermSpan
from heldout.formula.variables import Variable
from heldout.numerics import Array
from heldout.numerics.linalg.factorization import CholeskyFactor

_NULL_TOLERANCE = 1e-12  # a null vector's mean square over a term's cells, below which it is rounding error
_MAX_NULL_RESIDUAL = 1e-13  # relative sum of squares, above which a column is only nearly collinear


def resolve_aliasing(
    values: Array,
    layout: ColumnLayout,
    gram: Array,
    factor: CholeskyFactor,
    level_weights: Mapping[Variable, Array],
    unused: Array,
    ignored: Array | None,
) -> Array:
    """Return the coefficients with the same fit as `values` that put least on the finest terms.

    `factor` is that of `gram`. The columns in `unused` are not part of the model, and the cells in the mask
    `ignored` have no weight.
    """
    effect_sets = list(_iterate_effect_sets(layout, gram, level_weights, ignored))
    scales = np.ones(layout.column_count)  # each column's root mean square, so that units do not matter
    for columns, _, scale in effect_sets:
        scales[columns] = scale
    null_vectors = _find_null_vectors(layout, gram, factor, unused, scales)
    values = values * scales
    for columns, proportions, _ in effect_sets:
        centered = null_vectors[:, columns]
        if len(proportions) > 1:
            centered = centered - (centered @ proportions)[:, None]
        if not (np.square(centered) @ proportions).sum() > _NULL_TOLERANCE:
            continue
        eigenvalues, eigenvectors = np.linalg.eigh(centered * proportions @ centered.T)
        is_used, null_vectors = eigenvalues > _NULL_TOLERANCE, eigenvectors.T @ null_vectors
        steps = (
            values[..., columns]
            @ (centered * proportions).T
            @ eigenvectors[:, is_used]
            / eigenvalues[is_used]
        )
        values -= steps @ null_vectors[is_used]
        null_vectors = null_vectors[~is_used]
    for columns, proportions, _ in effect_sets:
        values[..., columns][..., proportions == 0] = (values[..., columns] @ proportions)[..., None]
    return values / scales


def _find_null_vectors(
    layout: ColumnLayout, gram: Array, factor: CholeskyFactor, unused: Array, scales: Array
) -> Array:
    """Return the directions that change no training row's fit, one for each aliased column, in units of `scales`."""
    is_aliased = gram.diagonal() > 0
    is_aliased[[0, *factor.active_columns, *unused]] = False
    aliased = np.flatnonzero(is_aliased)
    vectors = -gram[aliased] @ factor.directions.T @ factor.directions
    vectors[np.arange(len(aliased)), aliased] += 1
    residuals = np.vecdot(vectors @ gram, vectors) / np.square(np.abs(vectors) @ np.sqrt(gram.diagonal()))
    vectors = vectors[layout.indicator_mask[aliased] | (residuals < _MAX_NULL_RESIDUAL)] * scales
    return vectors / np.abs(vectors).max(axis=1, keepdims=True, initial=0)


def _iterate_effect_sets(
    layout: ColumnLayout, gram: Array, level_weights: Mapping[Variable, Array], ignored: Array | None
) -> Iterator[tuple[slice, Array, float]]:
    """Yield each set of effects or slopes over a term's cells, finest first: its columns, proportions and scale."""
    squares = gram.diagonal() if ignored is None else np.where(ignored, 0, gram.diagonal())
    for span in reversed(layout.canonical_spans):
        cell_weights = _get_cell_weights(span, layout, squares, level_weights)
        for start in reversed(range(span.start, span.stop, span.cell_count)):
            columns = slice(start, start + span.cell_count)
            if (weights := cell_weights * (squares[columns] > 0)).any():
                yield columns, weights / weights.sum(), float(np.sqrt(squares[columns].sum() / gram[0, 0]))


def _get_cell_weights(
    span: TermSpan, layout: ColumnLayout, squares: Array, level_weights: Mapping[Variable, Array]
) -> Array:
    """Return weights for the cells of `span` that do not depend on how its numeric variables are centered."""
    if (indicators := layout.spans.get(span.factors)) is not None:
        return squares[indicators.start : indicators.stop]
    return np.ravel(reduce(np.multiply.outer, [level_weights[factor] for factor in span.factors], np.ones(1)))
