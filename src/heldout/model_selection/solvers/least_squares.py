"""`LinearRegression`, `Ridge`, `Lasso` and `ElasticNet` on every split, from the blocks' cross-products."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cache, partial, reduce
from itertools import compress
from typing import Any

import numpy as np
from scipy.linalg import lapack
from sklearn.linear_model import LinearRegression, Ridge

from heldout.model_selection.solvers.blocks import Blocks, map_blocks
from heldout.model_selection.solvers.linear import LinearCandidate
from heldout.model_selection.solvers.recognition import Arrays
from heldout.model_selection.solvers.scaling import ColumnStatistics
from heldout.models.adapters.pipelines import group_by
from heldout.numerics import Array
from heldout.numerics.linalg.factorization import compute_r_factor, factorize_gram
from heldout.numerics.linalg.matrix import take_rows
from heldout.numerics.linalg.quadratic import GramProblem

_BLOCK_CELL_COUNT = 200_000
_MIN_CENTERED_SHARE = 1e-5  # of a column's sum of squares; below it, centring the cross-products loses digits
_MAX_GRAM_CONDITION = 1e6
_MIN_SPECTRUM_PENALTY_COUNT = 8  # for fewer, a Cholesky factor each is faster than one eigendecomposition
_MIN_SINGULAR_RATIO = 1e-9  # a direction this weak that `LinearRegression` keeps is fitted to rounding error


class _Moments:
    """The weighted moments of [X, y] in each training set of a batch."""

    def __init__(self, arrays: Arrays, blocks: Blocks, statistics: ColumnStatistics) -> None:
        self.arrays, self.blocks = arrays, blocks
        self.origin = np.append(statistics.mean[0], arrays.y.mean())
        self.is_constant = np.pad(statistics.is_constant, ((0, 0), (0, 1)))
        self._grams = self._reduce_blocks(lambda table: table.T.dot(table), np.add)
        self._get_triangles = cache(partial(self._reduce_blocks, compute_r_factor, compute_r_factor))

    def _reduce_blocks(
        self, summarize: Callable[[Array], Array], merge: Callable[[Array, Array], Array]
    ) -> list[Array]:
        """Return a summary of each block's weighted rows of [1, X, y], taken about `origin`."""
        X, y, weights, _ = self.arrays
        step = max(_BLOCK_CELL_COUNT // X.shape[1], 8 * X.shape[1])

        def summarize_block(block_rows: Array) -> Array:
            total = None
            for rows in np.split(block_rows, range(step, len(block_rows), step)):
                table = np.empty((len(rows), X.shape[1] + 2), order="F" if X.flags.f_contiguous else "C")
                table[:, 0], table[:, -1] = 1, y[rows] - self.origin[-1]
                np.subtract(take_rows(X, rows), self.origin[:-1], out=table[:, 1:-1])
                summary = summarize(table if weights is None else table * np.sqrt(weights[rows, None]))
                total = summary if total is None else merge(total, summary)
            assert total is not None
            return total

        return map_blocks(summarize_block, self.blocks.row_indices, X.size)

    def center_gram(self, position: int) -> tuple[float, Array, Array, Array]:
        """Return a split's total weight, means, centred cross-products, and a mask of their accurate columns."""
        gram = reduce(np.add, compress(self._grams, self.blocks.membership[position]))
        means, is_constant = gram[0, 1:] / gram[0, 0], self.is_constant[position]
        centered = gram[1:, 1:] - np.outer(gram[0, 1:], means)
        is_accurate = is_constant | (centered.diagonal() > _MIN_CENTERED_SHARE * gram.diagonal()[1:])
        centered[is_constant] = centered[:, is_constant] = 0
        return gram[0, 0], means + self.origin, centered, is_accurate

    def compute_root(self, position: int) -> Array:
        """Return a root of a split's centred cross-products by QR, which does not square the condition number."""
        root = compute_r_factor(*compress(self._get_triangles(), self.blocks.membership[position]))
        return np.where(self.is_constant[position], 0, root[1:, 1:])


def solve_least_squares(
    candidates: Mapping[int, LinearCandidate], arrays: Arrays, blocks: Blocks, statistics: ColumnStatistics
) -> Iterator[tuple[int, int, Array]]:
    """The `BatchSolver` for least squares."""

    def get_problem_key(index: int) -> Hashable:
        estimator, _, shift, scale = candidates[index]
        return estimator.__class__, estimator.fit_intercept, shift.tobytes(), scale.tobytes()

    moments, groups = _Moments(arrays, blocks, statistics), group_by(candidates, get_problem_key)
    for position in range(len(blocks.split_indices)):
        total_weight, all_means, all_centered, is_accurate = moments.center_gram(position)
        compute_root = cache(partial(moments.compute_root, position))
        for group in groups:
            estimator, column_count, shift, scale = candidates[group[0]]
            columns, scale = np.append(np.arange(column_count), -1), np.append(scale[position], 1)
            if not (total_weight > 0 and is_accurate[columns].all()):
                continue
            means = (all_means[columns] - np.append(shift[position], 0)) / scale
            # Without an intercept, the means act as one more row.
            mean_row = means * np.sqrt(total_weight) * (not estimator.fit_intercept)
            gram = all_centered[np.ix_(columns, columns)] / np.outer(scale, scale) + np.outer(
                mean_row, mean_row
            )
            estimators = [candidates[index].estimator for index in group]
            if type(estimator) is Ridge:
                solutions = _solve_ridge(gram, estimators)
            elif type(estimator) is LinearRegression:
                root, condition = _compute_gram_root(gram)
                if not condition < _MAX_GRAM_CONDITION:
                    root = np.vstack([compute_root()[:, columns] / scale, mean_row])
                solutions = [_solve_unpenalized(root, member, len(arrays.y)) for member in estimators]
            else:
                root = _compute_gram_root(gram)[0]
                root *= np.sqrt(len(root) / total_weight)  # its objective divides by the row count
                solutions = [_fit_on_root(root, member).coef_ for member in estimators]
            for index, slopes in zip(group, solutions, strict=True):
                if slopes is not None:
                    intercept = (means[-1] - means[:-1] @ slopes) * estimator.fit_intercept
                    yield position, index, np.append(intercept, slopes)[None]


def _solve_ridge(gram: Array, estimators: Sequence[Any]) -> Sequence[Array | None]:
    penalties = np.array([ridge.alpha for ridge in estimators])
    problem = GramProblem(gram[:-1, :-1], gram[:-1, -1])
    if len(penalties) >= _MIN_SPECTRUM_PENALTY_COUNT and (
        spectrum := problem.compute_spectrum(penalties.min())
    ):
        return [spectrum.target / (spectrum.values + penalty) @ spectrum.vectors for penalty in penalties]
    columns, identity = np.arange(len(gram) - 1), np.eye(len(gram) - 1)
    factors = (factorize_gram(problem.gram + penalty * identity, columns) for penalty in penalties)
    return [
        factor.solve(problem.target) if len(factor.active_columns) == len(columns) else None
        for factor in factors
    ]


def _compute_gram_root(gram: Array) -> tuple[Array, float]:
    """Return a square R for which RᵀR = `gram`, and about the condition number of its nonzero columns, scaled."""
    columns, root = np.flatnonzero(gram.diagonal() > 0), np.zeros_like(gram)
    norms = np.sqrt(gram.diagonal()[columns])
    upper, pivots, rank, _ = lapack.dpstrf(gram[np.ix_(columns, columns)] / np.outer(norms, norms))
    root[:rank, columns[pivots - 1]] = np.triu(upper)[:rank] * norms[pivots - 1]
    return root, float(upper[-1, -1] ** -2) if rank == len(columns) else np.inf


def _fit_on_root(root: Array, estimator: Any) -> Any:
    """Fit scikit-learn's own solver on a few rows that have the training rows' cross-products.

    Its iterates, stopping rule and rank cutoff depend on the rows only through those, so it gives the same slopes.
    """
    estimator = deepcopy(estimator)  # its `random_state` may be a generator
    estimator.fit_intercept = False
    return estimator.fit(np.array(root[:, :-1], order="F"), root[:, -1].copy())


def _solve_unpenalized(root: Array, estimator: Any, row_count: int) -> Array | None:
    # The rank cutoff is `tol` or a multiple of the row count, depending on scikit-learn's version.
    min_ratio = max(_MIN_SINGULAR_RATIO, 10 * row_count * float(np.finfo(float).eps))
    is_nonzero = root[:, :-1].any(axis=0)
    if not is_nonzero.any():
        return None
    slopes, cutoff = np.zeros(root.shape[1] - 1), max(min_ratio, 2 * getattr(estimator, "tol", 0))
    slopes[is_nonzero], _, rank, _ = np.linalg.lstsq(root[:, :-1][:, is_nonzero], root[:, -1], rcond=cutoff)
    if rank == is_nonzero.sum():
        return slopes
    fitted = _fit_on_root(root, estimator)
    return fitted.coef_ if fitted.singular_[fitted.rank_ - 1] > min_ratio * fitted.singular_[0] else None
