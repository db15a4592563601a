"""`LogisticRegression` and the other GLMs on every split, by scikit-learn's own L-BFGS iterations.

Its default tolerance stops visibly short of the optimum, so an exact solver would give other scores. The same
start, objective and options give the same iterates; the gain is that all fits share each pass over the rows.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from sklearn._loss.loss import HalfBinomialLoss, HalfMultinomialLoss
from sklearn.utils.class_weight import compute_class_weight

from heldout.model_selection.solvers.blocks import Blocks, map_blocks
from heldout.model_selection.solvers.linear import LinearCandidate, unscale_coefficients
from heldout.model_selection.solvers.lockstep import minimize_in_lockstep
from heldout.model_selection.solvers.recognition import Arrays
from heldout.model_selection.solvers.scaling import ColumnStatistics
from heldout.models.adapters.pipelines import group_by
from heldout.numerics import Array
from heldout.numerics.linalg.matrix import take_rows

# Rounding differences grow with the iterations, so a longer run would no longer reproduce scikit-learn's.
_MAX_ITERATION_COUNT = 40
_MAX_COLUMN_MAGNITUDE = 30  # beside the intercept's 1, a larger column nearly always needs a longer run
_MAX_PROBLEM_COUNT = 128
_BLOCK_ROW_COUNT = 1024
_MAX_PILOT_CELL_COUNT = 500_000  # on more data, a failed attempt costs little beside the refits
_PRODUCT_LENGTH = 16

# From (problems, outputs, rows) linear predictors, y and weights to the losses' sums and derivatives.
_Kernel: TypeAlias = Callable[[Array, Array, Array | None], tuple[Array, Array]]


class _Block(NamedTuple):
    X: Array  # with a leading column of ones
    y: Array
    weights: Array | None


class _Problem(NamedTuple):
    """One candidate on one split."""

    position: int
    candidate_index: int
    block_weights: Array  # what multiplies each block's summed loss; zero outside the training set
    penalty: float
    start: Array  # (outputs, 1 + columns)


def solve_glm(
    candidates: Mapping[int, LinearCandidate], arrays: Arrays, blocks: Blocks, statistics: ColumnStatistics
) -> Iterator[tuple[int, int, Array]]:
    """The `BatchSolver` for GLMs."""

    def get_loss_key(index: int) -> Hashable:
        estimator, column_count, _, _ = candidates[index]
        return (
            estimator.__class__,
            getattr(estimator, "power", None),
            getattr(estimator, "link", None),
            column_count,
        )

    def is_well_scaled(candidate: LinearCandidate) -> bool:
        _, count, shift, scale = candidate
        magnitudes = np.hypot(statistics.mean[:, :count] - shift, statistics.sd[:, :count]) / scale
        return bool(magnitudes.max() < _MAX_COLUMN_MAGNITUDE)

    candidates = {index: candidate for index, candidate in candidates.items() if is_well_scaled(candidate)}
    has_class_weights = any(getattr(member.estimator, "class_weight", None) for member in candidates.values())
    blocks = blocks.subdivide(_BLOCK_ROW_COUNT, arrays.y if has_class_weights else None)
    for group in group_by(candidates, get_loss_key):
        estimator, column_count, _, _ = candidates[group[0]]
        loss = _get_loss(estimator, arrays.classes)
        if not loss.in_y_true_range(arrays.y):
            continue
        is_binomial = isinstance(loss, HalfBinomialLoss)
        build_block = partial(_build_block, arrays, column_count, is_binomial)
        data = map_blocks(build_block, blocks.row_indices, arrays.X.size)
        kernel = _evaluate_binomial if is_binomial else partial(_evaluate_loss, loss)
        problems = list(_build_problems({index: candidates[index] for index in group}, arrays, blocks, loss))
        pilot_count = len(group) if arrays.X.size < _MAX_PILOT_CELL_COUNT else 0
        while problems:
            count, pilot_count = min(pilot_count or _MAX_PROBLEM_COUNT, _MAX_PROBLEM_COUNT), 0
            failed = set()
            for problem, values in _solve_problems(problems[:count], candidates, data, kernel):
                if values is None:
                    failed.add(problem.candidate_index)
                else:
                    yield problem.position, problem.candidate_index, values
            problems = [problem for problem in problems[count:] if problem.candidate_index not in failed]


def _get_loss(estimator: Any, classes: Array | None) -> Any:
    if classes is None:
        return estimator._get_loss()
    return HalfBinomialLoss() if len(classes) <= 2 else HalfMultinomialLoss(n_classes=len(classes))


def _build_block(arrays: Arrays, column_count: int, is_binomial: bool, rows: Array) -> _Block:
    """For the binomial, the rows of the positive class are negated, so that every loss is log(1 + exp(eta))."""
    X, y = np.empty((len(rows), 1 + column_count), order="F"), arrays.y[rows].astype(float)
    X[:, 0] = 1 - 2 * y if is_binomial else 1
    np.multiply(take_rows(arrays.X, rows)[:, :column_count], X[:, :1], out=X[:, 1:])
    return _Block(X, y, None if arrays.weights is None else arrays.weights[rows])


def _build_problems(
    candidates: Mapping[int, LinearCandidate], arrays: Arrays, blocks: Blocks, loss: Any
) -> Iterator[_Problem]:
    _, y, weights, classes = arrays
    weights = np.ones(len(y)) if weights is None else weights
    totals = np.array([(weights[rows].sum(), weights[rows] @ y[rows]) for rows in blocks.row_indices])
    if classes is not None:
        class_counts = np.array([np.bincount(y[rows], minlength=len(classes)) for rows in blocks.row_indices])
    for position, is_member in enumerate(blocks.membership):
        if classes is not None and (len(classes) < 2 or not (is_member @ class_counts).all()):
            continue
        for index, (estimator, column_count, _, _) in candidates.items():
            block_weights = is_member.astype(float)
            if class_weight := getattr(estimator, "class_weight", None):
                if (
                    class_weight == "balanced" and arrays.weights is not None
                ):  # its definition depends on the version
                    continue
                labels = np.repeat(np.asarray(classes), is_member @ class_counts)
                by_class = compute_class_weight(class_weight, classes=classes, y=labels)
                block_weights *= by_class[class_counts.argmax(axis=1)]
            total_weight, total_y = block_weights @ totals
            start = np.zeros((loss.n_classes if loss.is_multiclass else 1, 1 + column_count))
            if classes is None and estimator.fit_intercept:
                start[0, 0] = loss.link.link(total_y / total_weight)
            penalty = estimator.alpha if classes is None else 1 / (estimator.C * total_weight)
            if total_weight > 0 and np.isfinite(start[0, 0]):
                yield _Problem(position, index, block_weights / total_weight, penalty, start)


def _solve_problems(
    problems: Sequence[_Problem],
    candidates: Mapping[int, LinearCandidate],
    data: Sequence[_Block],
    kernel: _Kernel,
) -> Iterator[tuple[_Problem, Array | None]]:
    """Yield each problem with its coefficients, or with None if it did not converge within the iteration limit."""
    shape, owners = problems[0].start.shape, [candidates[problem.candidate_index] for problem in problems]

    def evaluate(points: Mapping[int, Array]) -> dict[int, tuple[float, Array]]:
        # The first two points do not depend on the penalty, so the candidates of a split share them.
        keys, distinct = {}, {}
        for index, point in points.items():
            problem = problems[index]
            unscaled = unscale_coefficients(
                point.reshape(shape), owners[index], problem.position, shape[1] - 1
            )
            keys[index] = unscaled.tobytes(), problem.block_weights.tobytes()
            distinct[keys[index]] = unscaled, problem.block_weights
        coefficients, block_weights = map(np.array, zip(*distinct.values(), strict=True))
        sums = dict(
            zip(
                distinct,
                zip(*_sum_losses(data, kernel, coefficients, block_weights), strict=True),
                strict=True,
            )
        )
        return {
            index: _penalize(*sums[keys[index]], point.reshape(shape), problems[index], owners[index])
            for index, point in points.items()
        }

    options = [
        {
            "maxiter": min(owner.estimator.max_iter, _MAX_ITERATION_COUNT),
            "maxls": 50,
            "gtol": owner.estimator.tol,
            "ftol": 64 * np.finfo(float).eps,
        }
        for owner in owners
    ]
    results = minimize_in_lockstep(evaluate, [problem.start.ravel() for problem in problems], options)
    for problem, result in zip(problems, results, strict=True):
        yield problem, result.x.reshape(shape) if result.status == 0 and np.isfinite(result.fun) else None


def _penalize(
    loss: float, unscaled_gradient: Array, values: Array, problem: _Problem, candidate: LinearCandidate
) -> tuple[float, Array]:
    """Return the penalised objective at `values`, and its gradient on the scaled columns."""
    gradient, slopes = unscaled_gradient.copy(), values[:, 1:]
    gradient[:, 1:] -= gradient[:, :1] * candidate.shift[problem.position]
    gradient[:, 1:] /= candidate.scale[problem.position]
    gradient[:, 1:] += problem.penalty * slopes
    gradient[:, 0] *= candidate.estimator.fit_intercept
    return loss + problem.penalty / 2 * float(np.vdot(slopes, slopes)), gradient.ravel()


def _sum_losses(
    data: Sequence[_Block], kernel: _Kernel, coefficients: Array, block_weights: Array
) -> tuple[Array, Array]:
    """Return each problem's mean loss and its gradient, from one pass over `data`."""
    are_equal = (coefficients == coefficients[0]).all()  # as at the start, when one evaluation serves all

    def sum_blocks(block_indices: Array) -> tuple[Array, Array]:
        losses, gradients = np.zeros(len(coefficients)), np.zeros_like(coefficients)
        for index in block_indices.tolist():
            (X, y, weights), members = data[index], np.flatnonzero(block_weights[:, index])
            if len(members):
                values = coefficients[:1] if are_equal else coefficients[members]
                multipliers = block_weights[members, index]
                eta = values.reshape(-1, X.shape[1]).dot(X.T).reshape(len(values), -1, len(X))
                sums, derivatives = kernel(eta, y, weights)
                losses[members] += multipliers * sums
                products = derivatives.reshape(-1, len(X)).dot(X).reshape(values.shape)
                gradients[members] += multipliers[:, None, None] * products
        return losses, gradients

    chunks = np.array_split(np.arange(len(data)), min(len(data), 16))
    cell_count = sum(len(block.X) for block in data) * (len(coefficients) + coefficients.shape[2])
    losses, gradients = zip(*map_blocks(sum_blocks, chunks, cell_count), strict=True)
    return np.sum(losses, axis=0), np.sum(gradients, axis=0)


def _evaluate_loss(loss: Any, eta: Array, y: Array, weights: Array | None) -> tuple[Array, Array]:
    """The kernel for any of scikit-learn's loss objects."""
    problem_count, output_count, row_count = eta.shape
    losses, derivatives = loss.loss_gradient(
        y_true=np.tile(y, problem_count),
        raw_prediction=np.ascontiguousarray(eta.swapaxes(1, 2)).reshape(-1, output_count),
        sample_weight=None if weights is None else np.tile(weights, problem_count),
    )
    derivatives = derivatives.reshape(problem_count, row_count, output_count).swapaxes(1, 2)
    return losses.reshape(problem_count, row_count).sum(axis=1), derivatives


def _evaluate_binomial(eta: Array, y: Array, weights: Array | None) -> tuple[Array, Array]:
    """The kernel for signed rows. Without weights, one logarithm serves a product of `_PRODUCT_LENGTH` terms."""
    odds = np.exp(eta[:, 0])
    terms = odds + 1
    if weights is None:
        length = terms.shape[1] - terms.shape[1] % _PRODUCT_LENGTH
        products = terms[:, :length].reshape(len(terms), _PRODUCT_LENGTH, -1).prod(axis=1)
        losses = np.log(products).sum(axis=1) + np.log(terms[:, length:]).sum(axis=1)
    else:
        losses = np.log(terms) @ weights
    if not np.isfinite(losses).all():  # an overflow, which scikit-learn's slower formula avoids
        return _evaluate_loss(HalfBinomialLoss(), eta, np.zeros(len(y)), weights)
    odds /= terms
    return losses, odds if weights is None else np.multiply(odds, weights, out=odds)
