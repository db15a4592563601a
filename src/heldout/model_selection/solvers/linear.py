"""What the least-squares and GLM solvers share: polynomial features, scaling and the linear predictor."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from sklearn.base import clone

from heldout.model_selection.solvers.blocks import Blocks, batch_splits
from heldout.model_selection.solvers.predictions import (
    IdentityRegressor,
    Prediction,
    SplitPredictor,
    build_link_estimator,
)
from heldout.model_selection.solvers.recognition import Arrays, Tail
from heldout.model_selection.solvers.scaling import ColumnStatistics, compute_column_statistics
from heldout.models.adapters.pipelines import group_by
from heldout.numerics import Array

_MAX_COLUMN_COUNT = 2000  # a batch holds a square matrix for each block
_MAX_PREDICTION_CELL_COUNT = 4_000_000


class LinearCandidate(NamedTuple):
    """A final estimator on the first `column_count` columns, each transformed to (x - shift) / scale."""

    estimator: Any
    column_count: int
    shift: Array  # (splits, column_count)
    scale: Array


# Yields a split's position in the batch, a candidate, and its (outputs, 1 + columns) intercepts and slopes on the
# scaled columns. It leaves out the fits for which it cannot match scikit-learn.
BatchSolver: TypeAlias = Callable[
    [Mapping[int, LinearCandidate], Arrays, Blocks, ColumnStatistics], Iterator[tuple[int, int, Array]]
]


def fit_linear(
    solve_batch: BatchSolver, tails: Mapping[int, Tail], arrays: Arrays, train_indices: Sequence[Array]
) -> Iterator[tuple[int, SplitPredictor]]:
    """Yield the index of a split with a predictor for some of `tails`."""

    def get_expansion_key(index: int) -> Hashable:
        polynomial = tails[index].polynomial
        return polynomial and (polynomial.interaction_only, polynomial.include_bias)

    for group in group_by(tails, get_expansion_key):
        column_counts = {index: _count_columns(tails[index], arrays.X) for index in group}
        sharing_counts, row_count = Counter(column_counts.values()), min(map(len, train_indices))
        # Cross-products that are nearly as large as the data repay only several candidates.
        column_counts = {
            index: count
            for index, count in column_counts.items()
            if count <= min(_MAX_COLUMN_COUNT, row_count - 2 if sharing_counts[count] > 2 else row_count // 3)
        }
        if not column_counts:
            continue
        # The columns of a lower degree are the first columns of a higher one.
        polynomial = tails[max(column_counts, key=column_counts.__getitem__)].polynomial
        expand = np.asarray if polynomial is None else _fit_expansion(polynomial, arrays.X)
        expanded = arrays._replace(X=expand(arrays.X))
        for blocks in batch_splits(train_indices, len(arrays.y)):
            fits = _fit_batch(solve_batch, tails, column_counts, expanded, blocks)
            for position, coefficients in fits.items():
                proxy_estimators = {
                    index: _build_proxy_estimator(tails[index], arrays.classes, len(values))
                    for index, values in coefficients.items()
                }
                yield (
                    blocks.split_indices[position],
                    partial(_predict, expand, coefficients, proxy_estimators),
                )


def _count_columns(tail: Tail, X: Array) -> int:
    return X.shape[1] if tail.polynomial is None else clone(tail.polynomial).fit(X[:1]).n_output_features_


def _fit_expansion(polynomial: Any, X: Array) -> Callable[[Array], Array]:
    return clone(polynomial).set_params(order="F").set_output(transform="default").fit(X[:1]).transform


def _fit_batch(
    solve_batch: BatchSolver,
    tails: Mapping[int, Tail],
    column_counts: Mapping[int, int],
    arrays: Arrays,
    blocks: Blocks,
) -> dict[int, dict[int, Array]]:
    """Return, by split and candidate, the intercepts and slopes on all the unscaled columns."""
    fits: dict[int, dict[int, Array]] = {}
    with np.errstate(all="ignore"):
        statistics, candidates = compute_column_statistics(arrays.X, blocks), {}
        for index, count in column_counts.items():
            if statistics.is_resolved[:, :count].all():
                shift, scale = statistics.get_transform(tails[index].scaler)
                candidates[index] = LinearCandidate(
                    tails[index].estimator, count, shift[:, :count], scale[:, :count]
                )
        for position, index, values in (
            solve_batch(candidates, arrays, blocks, statistics) if candidates else ()
        ):
            unscaled = unscale_coefficients(values, candidates[index], position, arrays.X.shape[1])
            if np.isfinite(unscaled).all():
                fits.setdefault(position, {})[index] = unscaled
    return fits


def unscale_coefficients(
    values: Array, candidate: LinearCandidate, position: int, column_count: int
) -> Array:
    """Return the intercepts and slopes on `column_count` unscaled columns that are equivalent to `values`."""
    unscaled = np.zeros((len(values), 1 + column_count))
    unscaled[:, 1 : values.shape[1]] = slopes = values[:, 1:] / candidate.scale[position]
    unscaled[:, 0] = values[:, 0] - slopes @ candidate.shift[position]
    return unscaled


def _build_proxy_estimator(tail: Tail, classes: Array | None, output_count: int) -> Any:
    if tail.solver == "least_squares":
        return IdentityRegressor()
    return build_link_estimator(tail.estimator, classes, output_count)


def _predict(
    expand: Callable[[Array], Array],
    coefficients: Mapping[int, Array],
    proxy_estimators: Mapping[int, Any],
    X: Array,
) -> Iterator[tuple[int, Prediction]]:
    X, indices = expand(X), list(coefficients)
    step = max(1, _MAX_PREDICTION_CELL_COUNT // (len(X) * len(coefficients[indices[0]])))
    for start in range(0, len(indices), step):
        stacked = np.array([coefficients[index] for index in indices[start : start + step]])
        # Equal coefficients must give equal predictions, for ties in rank, and BLAS's rounding depends on the row.
        distinct, inverse = np.unique(stacked.reshape(-1, stacked.shape[2]), axis=0, return_inverse=True)
        eta = distinct[:, 1:] @ X.T
        eta += distinct[:, :1]
        for index, lines in zip(indices[start:], inverse.reshape(len(stacked), -1), strict=False):
            is_identity = isinstance(proxy_estimators[index], IdentityRegressor)
            yield index, Prediction(proxy_estimators[index], eta[lines[0]] if is_identity else eta[lines].T)
