"""The safe search for the smoothing parameters: a full fit at each trial, accepted only if its score is lower.

Re-estimating them at every IRLS step is several times faster, but can cycle where the rows hold little information.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.models.additive.objective import AdditiveObjective
from heldout.models.irls.negative_binomial import compute_deviance
from heldout.models.irls.newton import NewtonResult, minimize_newton
from heldout.numerics import Array
from heldout.numerics.reml import REMLPoint, REMLProblem

MAX_OUTER_ITERATIONS = 100
_MAX_HALVINGS = 8
_MAX_STEP = 3.0  # in a log strength
_SCORE_TOLERANCE = 1e-5  # in −2 × the restricted log-likelihood


class _Trial(NamedTuple):
    objective: AdditiveObjective
    problem: REMLProblem
    point: REMLPoint
    penalized_deviance: float

    def compute_score(self, dispersion: float) -> float:
        return self.penalized_deviance / dispersion + self.point.log_determinant_ratio


def search_by_descent(dataset: Dataset, objective: AdditiveObjective, start: Array) -> NewtonResult:
    """Minimize the REML score from the neutral strengths and the coefficients `start`."""
    constraints, step_scale = objective.constraints, 1.0
    objective = replace(objective, constraints=constraints[:0])
    log_strengths = objective.strength_range.neutral
    current, converged = _fit_trial(dataset, objective, log_strengths, start), False
    for _ in range(MAX_OUTER_ITERATIONS):
        if current is None:
            break
        objective, problem, point, _ = current
        log_strengths, score = point.log_strengths, current.compute_score(problem.dispersion)
        slope = objective.compute_determinant_slope(dataset, point.values[None], point.factor)
        gradient, step = replace(problem, determinant_slope=slope).compute_step(point)
        step *= min(step_scale, _MAX_STEP / np.abs(step).max(initial=1e-300))
        decrease = 0.0
        for _ in range(_MAX_HALVINGS if step.any() else 0):
            trial_strengths = objective.strength_range.clip(log_strengths + step)
            trial = _fit_trial(dataset, objective, trial_strengths, point.values[None])
            if trial and (decrease := score - trial.compute_score(problem.dispersion)) > 0:
                current = trial
                break
            step, step_scale = step / 2, max(step_scale / 2, 1)
        if converged := decrease < _SCORE_TOLERANCE:
            break
        step_scale *= 2 if decrease > -0.75 * gradient @ step else 1  # the score is flatter than its model
    if current is None or not converged:
        return NewtonResult(objective, start, None, np.zeros_like(start))
    objective, _, point, _ = current
    values = point.factor.project(point.values, constraints)[0]
    return minimize_newton(dataset, replace(objective, constraints=constraints), values[None])


def _fit_trial(
    dataset: Dataset, objective: AdditiveObjective, log_strengths: Array, start: Array
) -> _Trial | None:
    """Fit at fixed `log_strengths`, or return None if that does not converge."""
    objective = replace(objective.with_strengths(log_strengths), fixed_log_strengths=log_strengths)
    fitted, values, factor, _ = minimize_newton(dataset, objective, start)
    if factor is None or not isinstance(fitted, AdditiveObjective):
        return None
    derivatives = fitted.compute_derivatives(dataset, values)
    problem, deviance = fitted.build_problem(values, derivatives), derivatives.objective
    if (theta := fitted.likelihood.family.theta) is not None:  # `derivatives` omit the terms in θ alone

        def kernel(block: Block) -> float:
            rates = fitted.likelihood.compute_mean(*fitted.compute_etas(block, values))
            mask = fitted.training_mask
            rows = np.flatnonzero((rates > 0) & (mask is None or mask(block)))
            return compute_deviance(block.take(rows), rates[rows], min(theta, 1e6))

        deviance = fitted.reduce(dataset, kernel)
    return _Trial(fitted, problem, problem.evaluate(log_strengths), deviance + fitted.compute_penalty(values))
