"""IRLS: Newton's method with step control, for every family, with an optional penalty."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.models.irls.negative_binomial import estimate_theta
from heldout.models.irls.objective import Derivatives, Objective
from heldout.numerics import Array
from heldout.numerics.bfgs import BFGSState
from heldout.numerics.linalg.factorization import CholeskyFactor

MAX_NEWTON_ITER = 200
_SMALL_STEP = 0.2  # after a step this small, the Hessian hardly changes
_MAX_BFGS_ITER = 30  # costs about as much as separate Newton steps for each fit


class NewtonResult(NamedTuple):
    """The result of Newton's method."""

    objective: Objective  # with any limits and hyperparameters that were estimated
    values: Array
    factor: CholeskyFactor | None  # of the last Hessian; None if the fit did not converge
    last_step: Array


def minimize_newton(
    dataset: Dataset,
    objective: Objective,
    start: Array,
    *,
    reuse_hessian: bool = False,
    start_derivatives: Derivatives | None = None,
) -> NewtonResult:
    """Minimize `objective` from `start`, whose means must be valid. `start_derivatives` saves one pass.

    With `reuse_hessian`, the final small steps do not update the Hessian, which is faster but leaves the
    returned factor slightly stale. The negative binomial's θ is re-estimated after every small step.
    """
    derivatives = start_derivatives
    values, step, best_value, step_size, gain = start, np.zeros_like(start), np.inf, np.inf, np.inf
    for iteration in range(MAX_NEWTON_ITER):
        # Fisher scoring is safe far from the minimum, but near it may converge slowly or oscillate.
        use_fisher = step_size >= _SMALL_STEP and not objective.likelihood.convex
        if iteration or derivatives is None:
            derivatives = replace(objective, fisher=use_fisher).compute_derivatives(dataset, values)
        value = derivatives.objective + objective.compute_penalty(values)
        # Once the expected gain is below rounding error, only an invalid mean counts as an increase.
        if not (np.isfinite(value) and (value <= best_value or gain < 1e-11 * abs(best_value))):
            if not iteration:
                break
            step_fraction = min(0.5, 4 / float(objective.compute_step_size(step, values)))
            values, step, step_size = values - (1 - step_fraction) * step, step_fraction * step, np.inf
            gain *= step_fraction
            continue
        objective = objective.update_hyperparameters(dataset, values, derivatives)
        best_value = derivatives.objective + objective.compute_penalty(values)
        gradient, factor = objective.build_newton_system(values, derivatives)
        if not use_fisher and objective.is_saddle(factor):
            derivatives = replace(objective, fisher=True).compute_derivatives(dataset, values)
            gradient, factor = objective.build_newton_system(values, derivatives)
        step = objective.compute_step(values, gradient, factor)
        if objective.is_underpenalized(factor) or not np.isfinite(step).all():
            break
        previous_step_size, step_size = step_size, float(objective.compute_step_size(step, values + step))
        if (theta := objective.likelihood.family.theta) is not None and step_size < _SMALL_STEP:
            predict_rate = partial(_predict_mean, objective, values + step)
            theta, theta_change = estimate_theta(dataset, theta, predict_rate, objective.training_mask)
            objective, step_size = objective.with_theta(theta), max(step_size, theta_change)
            best_value, reuse_hessian = np.inf, False  # values at different θ are not comparable
        is_converging = (
            step_size < min(previous_step_size / 2, 100 * objective.tolerance**0.5)
            and step_size**2 < objective.tolerance * previous_step_size < np.inf
            and not objective.changes_active_set(values, step)
        )
        values, gain = values + step, objective.compute_gain(values, gradient, step)
        if step_size < objective.tolerance or is_converging:
            return NewtonResult(objective, values, None if objective.has_lost_rank(factor) else factor, step)
        is_large = dataset.row_count * values.size > 1e6
        if reuse_hessian and is_large and step_size < _SMALL_STEP and objective.l1_weights is None:
            bfgs_values = values[None].copy()
            if (
                not objective.has_lost_rank(factor)
                and minimize_bfgs_batch(
                    dataset, objective, None, bfgs_values, [factor], np.array([step_size])
                )[0]
            ):
                return NewtonResult(objective, bfgs_values[0], factor, step)
            reuse_hessian = False
        may_be_separated = (
            iteration >= 4
            and step_size > previous_step_size / 2
            and objective.penalty is None
            and any(objective.likelihood.infinite_bounds)
        )
        if may_be_separated and objective.is_separating(dataset, step):
            # The remaining rows may leave columns undetermined, and the order of the terms must not choose them.
            columns = objective.design.layout.sort_canonically(objective.columns)
            objective = replace(
                objective, columns=columns, limit_directions=(*objective.limit_directions, step)
            )
            return minimize_newton(dataset, objective, start)
    return NewtonResult(objective, values, None, step)


def refactorize(dataset: Dataset, solution: NewtonResult) -> NewtonResult:
    """Return `solution` with the factor of the exact Hessian at its coefficients."""
    objective, values = solution.objective, solution.values
    derivatives = objective.compute_derivatives(dataset, values)
    return solution._replace(factor=objective.build_newton_system(values, derivatives)[1])


def _predict_mean(objective: Objective, values: Array, block: Block) -> Array:
    return objective.likelihood.compute_mean(*objective.compute_etas(block, values))


def minimize_bfgs_batch(
    dataset: Dataset,
    objective: Objective,
    get_row_counts: Callable[[Block, Array], Array] | None,
    values: Array,
    factors: list[CholeskyFactor],
    step_sizes: Array,
) -> Array:
    """Run BFGS on many fits per pass, each from its own Hessian, and return a mask of those that converged.

    `values` has shape (fits, eta_count, columns) and is updated in place. `get_row_counts(block,
    fit_indices)` gives each row's multiplicity in each fit, and `step_sizes` holds the sizes of the previous
    steps.
    """
    converged, active, bfgs = np.zeros(len(values), bool), np.arange(len(values)), BFGSState(factors)
    rate, min_rate = np.zeros(len(values)), min(1.0, 10 / dataset.row_count**0.5)  # erratic on few rows
    for iteration in range(_MAX_BFGS_ITER):

        def kernel(block: Block, fit_indices: Array = active, coefficients: Array = values[active]) -> Array:
            score = objective.compute_score(block, coefficients)
            if get_row_counts is not None:
                score *= get_row_counts(block, fit_indices)[:, None]
            elif objective.training_mask is not None:
                np.copyto(score, 0.0, where=~objective.training_mask(block))
            return objective.design.get_matrix(block).rmatvec(score)

        gradients = dataset.reduce(
            kernel, column_count=objective.working_column_count + 2 * values[active, :, 0].size
        )
        gradients -= objective.compute_penalty_gradient(values[active])
        steps = bfgs.compute_steps(gradients.reshape(len(active), -1)).reshape(gradients.shape)
        new_sizes = objective.compute_step_size(steps, values[active])
        # The first step was Newton's, so the fixed Hessian's rate is twice what that step suggests.
        # The slowest direction may appear late, so use the worst rate so far.
        rate = np.maximum(rate, new_sizes / np.maximum(step_sizes, 1e-300) * (1 if iteration else 2))
        has_converged = (new_sizes < objective.tolerance) | (
            (rate < 0.5) & (new_sizes * np.maximum(rate, min_rate) < 20 * objective.tolerance)
        )
        improved = has_converged | (new_sizes < step_sizes)
        values[active[improved]] += steps[improved]
        converged[active[has_converged]] = True
        bfgs.select_problems(continuing := ~has_converged & improved)
        active, step_sizes, rate = active[continuing], new_sizes[continuing], rate[continuing]
        if not len(active):
            break
    return converged
