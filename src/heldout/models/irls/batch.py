"""Newton's method for many folds at once, with few passes over the data.

Each fold iterates on a cheap model of its objective. The rows of highest leverage, such as those of rare levels,
enter it exactly. The other rows, called the bulk, enter as a quadratic, since their η changes little. One pass
gives every fold the bulk's exact gradient, so the model affects only the rate of convergence.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.models.irls.batch_passes import FoldPoints
from heldout.models.irls.negative_binomial import step_theta
from heldout.models.irls.newton import NewtonResult
from heldout.models.irls.objective import Objective
from heldout.numerics import Array
from heldout.numerics.linalg.factorization import CholeskyFactor
from heldout.splits import FoldAssignment

_MAX_PREDICTOR_STEP = 0.5  # after a shorter step, the bulk is near enough to its solution for the first pass
_MAX_PASSES = 15
_MAX_MODEL_ITER = 30
_MAX_STEP_SIZE = 1.5  # there is no line search, so longer steps are shortened
_MAX_HESSIAN_DRIFT = 0.02  # the change in η after which a Hessian is recomputed
_MIN_RATE = 0.02  # the lowest convergence rate that is trusted


class FoldBatch:
    """Solves a sequence of objectives on each of `test_folds`, keeping the model of the bulk between them.

    The likelihood must be convex, and every fold must have the design and the limit directions of `objective`.
    Arrays have a first axis over the folds.
    """

    def __init__(
        self,
        dataset: Dataset,
        folds: FoldAssignment,
        test_folds: Sequence[int],
        objective: Objective,
        start: Array,
        exact_rows: Block | None,
    ) -> None:
        self.dataset, self.folds, self.test_folds = dataset, folds, np.array(test_folds)
        self.objective, self.exact_rows = objective, exact_rows
        self.has_bulk = exact_rows is None or len(exact_rows) < dataset.row_count
        # On the RMS change in η. Many rows average the errors of a looser tolerance, and make passes costly.
        self.tolerance = float(np.clip(1e-11 * dataset.row_count, objective.tolerance, 1e-6))
        self.thetas = np.full(len(test_folds), objective.likelihood.family.theta or np.nan)
        self.bulk_points = np.array([start] * len(test_folds))  # where the bulk's gradients are exact
        self.bulk_gradients = np.zeros_like(self.bulk_points)
        self.bulk_hessians = np.zeros((len(test_folds), start.size, start.size))
        self.bulk_hessian_point = start
        self.exact_hessians = np.zeros_like(self.bulk_hessians)
        self.exact_hessian_points = np.full_like(self.bulk_points, np.inf)
        self.factors: dict[int, CholeskyFactor] = {}  # of the penalized Hessians, while these do not change
        if self.has_bulk:
            self.bulk_gradients = self._update_bulk_hessians(start)
        if (
            objective.likelihood.family.theta is not None
        ):  # the first step in θ can share one linear predictor
            kernel = self._get_points(np.arange(len(test_folds)), self.bulk_points).compute_shared_theta_sums
            self.thetas = step_theta(self.thetas, dataset.reduce(kernel, column_count=len(test_folds) + 16))[
                0
            ]

    def minimize(self, objectives: Sequence[Objective], starts: Array) -> list[NewtonResult]:
        """Minimize each fold's objective. A fold that does not converge has no factor, and keeps its start."""
        values, active = starts.copy(), np.arange(len(starts))
        self.factors.clear()
        factors: dict[int, CholeskyFactor] = {}
        previous_changes = np.full(len(starts), np.inf)
        theta_changes, has_theta = np.zeros(len(starts)), not np.isnan(self.thetas[0])
        for iteration in range(_MAX_PASSES):
            needs_pass = self.has_bulk or has_theta
            is_predictor = needs_pass and not iteration
            active = self._minimize_models(objectives, values, active, is_predictor=is_predictor)
            changes = np.maximum(self._measure_change(values - self.bulk_points), theta_changes)[active]
            rates = np.maximum(changes / np.maximum(previous_changes[active], 1e-300), _MIN_RATE)
            is_done = (changes * np.minimum(rates, 1) < self.tolerance) & (not is_predictor)
            previous_changes[active] = changes
            factors |= {i: self.factors[i] for i in active[is_done].tolist()}
            if not len(active := active[~is_done & ((rates < 0.7) | (iteration < 3))]):
                break
            if (
                not active[0]
                and self._measure_change(values[:1] - self.bulk_hessian_point)[0] > _MAX_HESSIAN_DRIFT
            ):
                self._update_bulk_hessians(values[0].copy())
            theta_changes[active] = self._update_bulk_gradients(active, values[active])
        for i in set(range(len(starts))) - factors.keys():  # discard the θ of a fold that diverged
            self.thetas[i] = objectives[i].likelihood.family.theta or np.nan
        return [
            NewtonResult(objective.with_theta(self.thetas[i]), values[i], factors[i], 0 * values[i])
            if i in factors
            else NewtonResult(objective, starts[i], None, values[i] - starts[i])
            for i, objective in enumerate(objectives)
        ]

    def _minimize_models(
        self, objectives: Sequence[Objective], values: Array, active: Array, *, is_predictor: bool
    ) -> Array:
        """Minimize the models of the `active` folds by Newton's method, in place, and return those that converged."""
        compute_step_size, converged = self.objective.compute_step_size, []
        for _ in range(_MAX_MODEL_ITER):
            points = values[active]
            drifts = np.nan_to_num(
                compute_step_size(points - self.exact_hessian_points[active], points), nan=np.inf
            )
            gradients = self._compute_model_gradients(active, points, drifts > _MAX_HESSIAN_DRIFT)
            steps = np.array(
                [
                    self._compute_step(i, objectives[i], values[i], gradient)
                    for i, gradient in zip(active.tolist(), gradients, strict=True)
                ]
            )
            sizes = compute_step_size(steps, points)
            steps *= np.minimum(1, _MAX_STEP_SIZE / sizes)[:, None, None]
            rates = sizes + np.where(drifts > _MAX_HESSIAN_DRIFT, 0, drifts)
            is_done = sizes * rates * (self.exact_rows is not None) < self.tolerance
            for position, i in enumerate(active.tolist()):
                if objectives[i].changes_active_set(values[i], steps[position]):
                    self.factors.pop(i, None)
                    is_done[position] = False
            is_done = (is_done & (sizes < _MAX_STEP_SIZE)) | (is_predictor & (sizes < _MAX_PREDICTOR_STEP))
            values[active] += np.nan_to_num(steps)
            converged += active[is_done].tolist()
            if not len(active := active[~is_done & np.isfinite(sizes)]):
                break
        return np.array(sorted(converged), np.intp)

    def _compute_model_gradients(self, active: Array, points: Array, is_stale: Array) -> Array:
        """Return the `active` models' gradients at `points`, updating the exact rows' Hessians where `is_stale`."""
        gradients = self.bulk_gradients[active]
        for gradient, point, i in zip(gradients, points, active.tolist(), strict=True):
            gradient -= (self.bulk_hessians[i] @ (point - self.bulk_points[i]).ravel()).reshape(point.shape)
        if self.exact_rows is None:
            return gradients
        if not is_stale.all():
            fresh_points = self._get_points(active[~is_stale], points[~is_stale])
            gradients[~is_stale] += fresh_points.compute_gradients(self.exact_rows)[0]
        if len(stale := active[is_stale]):
            stale_points = self._get_points(stale, points[is_stale])
            exact_gradients, self.exact_hessians[stale] = stale_points.compute_derivatives(self.exact_rows)
            gradients[is_stale] += exact_gradients
            self.exact_hessian_points[stale] = points[is_stale]
            self.factors = {i: factor for i, factor in self.factors.items() if i not in stale}
        return gradients

    def _compute_step(self, index: int, objective: Objective, values: Array, gradient: Array) -> Array:
        """Return the Newton step of the fold at `index`, or NaN if it has none."""
        if index not in self.factors:
            self.factors[index] = objective.factorize(
                values, self.exact_hessians[index] + self.bulk_hessians[index]
            )
        factor = self.factors[index]
        if (
            not np.isfinite(gradient).all()
            or objective.is_underpenalized(factor)
            or objective.is_saddle(factor)
        ):
            return np.full(values.shape, np.nan)
        return objective.compute_step(values, gradient - objective.compute_penalty_gradient(values), factor)

    def _measure_change(self, changes: Array) -> Array:
        """Return the curvature-weighted RMS of the change in the bulk's η, for the first folds."""
        flat, hessians = changes.reshape(len(changes), -1), self.bulk_hessians[: len(changes)]
        squares = np.vecdot(flat, (hessians @ flat[..., None])[..., 0])
        return np.sqrt(np.abs(squares) / np.maximum(hessians[:, 0, 0], 1e-300))

    def _update_bulk_hessians(self, point: Array) -> Array:
        """Set every fold's bulk Hessian to that at `point`, in one pass, and return the bulk gradients there."""
        folds, objective = self.folds, self.objective.with_theta(self.thetas[0])
        by_fold = objective.compute_derivatives(self.dataset, point, folds.assign, folds.fold_count)
        training = by_fold.apply(folds.sum_training_folds)
        gradients, hessians = map(np.array, zip(*map(training.assemble, self.test_folds), strict=True))
        if self.exact_rows is not None:
            points = self._get_points(np.arange(len(hessians)), np.array([point] * len(hessians)))
            exact_gradients, exact_hessians = points.compute_derivatives(self.exact_rows)
            gradients, hessians = gradients - exact_gradients, hessians - exact_hessians
        self.bulk_hessians, self.bulk_hessian_point = hessians, point
        self.factors.clear()
        return gradients

    def _update_bulk_gradients(self, active: Array, values: Array) -> Array | float:
        """Compute the bulk gradients of the `active` folds at `values` in one pass, and return θ's step sizes."""
        points = self._get_points(active, values)
        kernel = partial(points.compute_gradients, with_theta_sums=True)
        column_count = self.objective.working_column_count + 3 * values[:, :, 0].size
        gradients, theta_sums = self.dataset.reduce(kernel, column_count=column_count)
        if self.has_bulk:
            if self.exact_rows is not None:
                gradients -= points.compute_gradients(self.exact_rows)[0]
            if theta_sums is None:  # otherwise θ changes the gradients too
                self._apply_secant_update(active, values, gradients)
            self.bulk_points[active], self.bulk_gradients[active] = values, gradients
        if theta_sums is None:
            return 0.0
        self.thetas[active], step_sizes = step_theta(self.thetas[active], theta_sums)
        return step_sizes

    def _apply_secant_update(self, active: Array, values: Array, gradients: Array) -> None:
        """Apply the BFGS update to each bulk Hessian that predicted the change in its gradient poorly."""
        steps = (values - self.bulk_points[active]).reshape(len(active), -1)
        decreases = (self.bulk_gradients[active] - gradients).reshape(steps.shape)
        for i, step, decrease in zip(active.tolist(), steps, decreases, strict=True):
            hessian = self.bulk_hessians[i]
            predicted, curvature = hessian @ step, step @ decrease
            if (
                curvature > 1e-14 * hessian[0, 0]
                and _MIN_RATE < abs(np.log(step @ predicted / curvature)) < 2
            ):
                hessian += np.outer(decrease, decrease / curvature)
                hessian -= np.outer(predicted, predicted / (step @ predicted))
                self.factors.pop(i, None)

    def _get_points(self, active: Array, values: Array) -> FoldPoints:
        return FoldPoints(self.objective, self.folds, self.test_folds[active], values, self.thetas[active])
