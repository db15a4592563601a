"""`KNeighborsRegressor` and `KNeighborsClassifier` for every `n_neighbors`, from one search for the largest."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from copy import copy
from itertools import pairwise
from typing import Any

import numpy as np
from sklearn.base import clone

from heldout.caching import cached_property
from heldout.model_selection.solvers.predictions import (
    IdentityClassifier,
    IdentityRegressor,
    Prediction,
    SplitPredictor,
)
from heldout.model_selection.solvers.recognition import Arrays, Tail
from heldout.models.adapters.pipelines import group_by
from heldout.numerics import Array
from heldout.numerics.neighbors.search import NeighborSearch
from heldout.parallel import map_tasks

_TOLERANCE = 1e-9  # relative differences below this may be rounding error
_QUERY_BLOCK_CELL_COUNT = 400_000
_MIN_SINGLE_PRECISION_WIDTH = 7  # with fewer columns, neighbours are too close together for float32


def fit_neighbors(
    tails: Mapping[int, Tail], arrays: Arrays, train_indices: Sequence[Array]
) -> Iterator[tuple[int, SplitPredictor]]:
    """Yield the index of a split with a predictor for some of `tails`."""

    def get_search_key(index: int) -> Hashable:
        estimator = tails[index].estimator
        return estimator.__class__, estimator.algorithm, estimator.leaf_size, estimator.metric, estimator.p

    for split_index, train in enumerate(train_indices if arrays.weights is None else ()):
        X, y, classes = arrays.X[train], arrays.y[train], arrays.classes
        if classes is not None:
            present_codes, y = np.unique(y, return_inverse=True)
            classes = classes[present_codes]
        # From half the rows on, scikit-learn changes its algorithm.
        supported = (index for index, tail in tails.items() if tail.estimator.n_neighbors < len(y) // 2)
        for group in group_by(supported, get_search_key):
            estimators = {index: tails[index].estimator for index in group}
            if len(group) > 1 or _has_continuous_column(X):  # else ties would make scikit-learn search again
                yield split_index, _NeighborsFit(estimators, X, y, classes).predict


def _has_continuous_column(X: Array) -> bool:
    sample = np.sort(X[:: 1 + len(X) // 200], axis=0)
    return bool((sample[1:] != sample[:-1]).mean(axis=0).max() > 0.9)


class _NeighborsFit:
    """Estimators that differ only in `n_neighbors` and `weights`, on one training set."""

    def __init__(self, estimators: Mapping[int, Any], X: Array, y: Array, classes: Array | None) -> None:
        self.estimators, self.X, self.y, self.classes = estimators, X, y, classes
        self.template = max(estimators.values(), key=lambda estimator: estimator.n_neighbors)

    @cached_property
    def reference(self) -> Any:
        """scikit-learn's own fit, which decides every prediction that depends on how a tie is broken."""
        return clone(self.template).fit(self.X, self.y)

    def predict(self, queries: Array) -> Iterator[tuple[int, Prediction]]:
        indices, squares = self._find_neighbors(queries, self.template.n_neighbors + 1)
        # scikit-learn's brute-force distances have an error in proportion to the squared norms.
        tolerances = _TOLERANCE * squares + 1e-13 * np.vecdot(queries, queries)
        is_tied = squares[1:] - squares[:-1] <= tolerances[1:]
        proxy_estimator = IdentityRegressor() if self.classes is None else IdentityClassifier(self.classes)
        for group in group_by(self.estimators, lambda index: self.estimators[index].weights):
            weights, is_inexact = np.ones_like(squares), np.zeros(len(queries), bool)
            if is_weighted := self.estimators[group[0]].weights == "distance":
                is_inexact = squares[0] <= 1e-3 / _TOLERANCE * 1e-13 * np.vecdot(queries, queries)
                np.power(squares, -0.5, out=weights, where=squares > 0)
            sizes = sorted((self.estimators[index].n_neighbors, index) for index in group)
            means = self._average_neighbors(indices, weights, [size for size, _ in sizes])
            for (size, index), values in zip(sizes, means, strict=True):
                is_ambiguous = is_tied[size - 1] | is_inexact
                if is_weighted and self.classes is not None:
                    is_ambiguous |= (values > values.max(axis=1, keepdims=True) - _TOLERANCE).sum(axis=1) > 1
                if is_ambiguous.any():
                    self._correct_predictions(values, self.estimators[index], queries, is_ambiguous)
                yield index, Prediction(proxy_estimator, values)

    def _find_neighbors(self, queries: Array, count: int) -> tuple[Array, Array]:
        """Return the (count, queries) indices and squared distances of the nearest rows, in order.

        A distance is capped at the radius within which the search is complete, so that any doubt shows as a tie.
        """
        if self.template.metric == "manhattan" or (
            self.template.metric == "minkowski" and self.template.p == 1
        ):
            distances, indices = self.reference.kneighbors(queries, count)
            return indices.T.copy(), np.square(distances.T, order="C")
        center = self.X.mean(axis=0)
        search = NeighborSearch(self.X - center)
        allow_float32 = self.X.shape[1] >= _MIN_SINGLE_PRECISION_WIDTH

        def search_block(block: Array) -> tuple[Array, Array]:
            indices, max_squares = search(
                block - center, count + 2 * allow_float32, allow_float32=allow_float32
            )
            differences = self.X.take(indices, axis=0) - block[:, None]
            squares = np.minimum(
                np.einsum("ijk,ijk->ij", differences, differences), max_squares.clip(0)[:, None]
            )
            order = squares.argsort(axis=1)[:, :count]
            return np.take_along_axis(indices, order, 1).T, np.take_along_axis(squares, order, 1).T

        block_count = min(
            len(queries), 1 + queries.size * count // _QUERY_BLOCK_CELL_COUNT + len(queries) // 1000
        )
        first_block, *later_blocks = np.array_split(queries, block_count)
        # The first block builds the search index, so it runs alone.
        results = [search_block(first_block), *map_tasks(search_block, later_blocks)]
        indices, squares = (np.ascontiguousarray(np.hstack(parts)) for parts in zip(*results, strict=True))
        return indices, squares

    def _average_neighbors(self, indices: Array, weights: Array, sizes: Sequence[int]) -> Iterator[Array]:
        """Yield the weighted mean response, or the classes' shares, among the nearest rows for each rising size."""
        query_indices, labels = np.arange(indices.shape[1]), self.y.take(indices)
        sums = np.zeros((indices.shape[1], 2 if self.classes is None else len(self.classes)))
        for previous_size, size in pairwise([0, *sizes]):
            for rank in range(previous_size, size):
                if self.classes is None:
                    sums[:, 0] += weights[rank] * labels[rank]
                    sums[:, 1] += weights[rank]
                else:
                    sums[query_indices, labels[rank]] += weights[rank]
            yield sums[:, 0] / sums[:, 1] if self.classes is None else sums / sums.sum(axis=1, keepdims=True)

    def _correct_predictions(
        self, values: Array, estimator: Any, queries: Array, is_ambiguous: Array
    ) -> None:
        reference = copy(self.reference)
        reference.n_neighbors, reference.weights = estimator.n_neighbors, estimator.weights
        # A tree answers each query on its own. Brute force breaks ties by how it has divided all the queries.
        rows = slice(None) if reference._fit_method == "brute" else is_ambiguous
        values[rows] = (reference.predict if self.classes is None else reference.predict_proba)(queries[rows])
