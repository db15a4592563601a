"""Leave-one-out for GLMs: exact on few rows, else one checked Newton step from the fit on all rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.models.approximate_loo import refine_approximate_loo
from heldout.models.base import CrossFit
from heldout.models.irls.likelihood import LIMIT_TOLERANCE
from heldout.models.irls.newton import NewtonResult
from heldout.models.knot_groups import KnotGroup
from heldout.numerics import Array
from heldout.splits import FoldAssignment

_MAX_EXACT_GROUP_ROWS = 32


@dataclass(frozen=True, eq=False)
class OneStepLOO:
    """Leave-one-out by one Newton step from the fit on all rows: η − Q(I − CQ)⁻¹s.

    For a row with score s and curvature C, Q holds xᵀH⁻¹x for each pair of its linear predictors.
    """

    solution: NewtonResult
    cell_limit_count: int  # the leading limit directions, which come from cells and not from separation
    compute_penalty_shift: Callable[[Block], Array] | None = None

    @cached_property
    def _inverse_hessian_blocks(self) -> dict[tuple[int, int], Array]:
        assert self.solution.factor
        eta_count = len(self.solution.values)
        root = self.solution.factor.directions.reshape(-1, *self.solution.values.shape)
        blocks = {(a, b): root[:, a].T @ root[:, b] for a in range(eta_count) for b in range(a, eta_count)}
        return {key: (block + block.T) / 2 for key, block in blocks.items()}

    def predict_with_risk(self, block: Block, threshold: float) -> tuple[Array, Array]:
        """Return the predictions and each row's expected deviance error: about its score times its squared step.

        Rows near a class boundary, given the class `threshold`, get infinite risk, so that error rates are exact.
        """
        objective, likelihood = self.solution.objective, self.solution.objective.likelihood
        eta, limit_etas = objective.compute_etas(block, self.solution.values)
        if self.solution.factor is None:  # this candidate has failed, so no row needs a refit
            return likelihood.compute_mean(eta, limit_etas), np.zeros(len(block))
        score, curvature, _ = likelihood.compute_terms(
            block.y, block.weights, eta, limit_etas, exposure=block.exposure
        )
        change, leverage = self._compute_step(block, score, curvature)
        predictions, step_size = likelihood.compute_mean(eta + change, limit_etas), np.abs(change).max(axis=0)
        needs_refit = leverage > 0.5
        for limit_eta in limit_etas[self.cell_limit_count :]:  # the rows nearest a separating plane define it
            distance = np.abs(limit_eta).max(axis=0)
            needs_refit |= (distance > LIMIT_TOLERANCE) & (distance < 5)
        if likelihood.family.power is None:
            differences = np.abs(predictions - likelihood.compute_mean(eta, limit_etas))
            if likelihood.eta_count > 1:
                needs_refit |= np.diff(np.sort(predictions)[:, -2:])[:, 0] < 0.1 * differences.max(axis=1)
            else:
                needs_refit |= np.abs(predictions - threshold) < 0.1 * differences
        risk = np.abs(score).sum(axis=0) * step_size * (step_size + leverage)
        return predictions, np.where(needs_refit, np.inf, risk)

    def _compute_step(
        self, block: Block, score: Array, curvature: dict[tuple[int, int], Array]
    ) -> tuple[Array, Array]:
        """Return each row's change in η, and its leverage."""
        x, eta_count = self.solution.objective.design.get_matrix(block), len(score)
        q, c = np.empty((2, len(block), eta_count, eta_count))
        for (a, b), form in self._inverse_hessian_blocks.items():
            q[:, a, b] = q[:, b, a] = x.evaluate_quadratic_form(form)
            c[:, a, b] = c[:, b, a] = curvature[a, b] * (1 if a == b else -1)
        leverage = np.einsum("nab,nab->n", c, q)
        penalty_shift = self.compute_penalty_shift(block) if self.compute_penalty_shift else 0.0
        if eta_count == 1:
            return (penalty_shift - q[:, 0, 0] * score) / (1 - leverage), leverage
        c[leverage > 0.9] = 0  # such a row is refitted, and its system may be singular
        change = q @ np.linalg.solve(np.eye(eta_count) - c @ q, score.T[:, :, None])
        return penalty_shift - change[:, :, 0].T, leverage


def cross_validate_rows(
    dataset: Dataset,
    folds: FoldAssignment,
    knot_group: KnotGroup,
    solve_exactly: Callable[[Sequence[int]], CrossFit],
    one_steps: Sequence[OneStepLOO],
    flag_influential_rows: Callable[[Block], Array],
) -> CrossFit:
    """Leave out each row of `knot_group`: by `one_steps`, one for each candidate, or exactly if there are none."""
    row_mask, threshold = knot_group.row_mask, dataset.schema.threshold
    if row_mask is not None:
        dataset = dataset.transform_blocks(lambda block: block.take(row_mask(block)))
    if not one_steps or dataset.row_count <= _MAX_EXACT_GROUP_ROWS:
        return solve_exactly(dataset.gather().position.tolist())

    def predict_with_risk(block: Block) -> tuple[Array, Array]:
        owner, result = block.cache.get(OneStepLOO, (None, None))
        if owner is not one_steps:
            predictions, risks = zip(
                *(step.predict_with_risk(block, threshold) for step in one_steps), strict=True
            )
            result = (
                np.array(predictions),
                np.where(flag_influential_rows(block), np.inf, np.max(risks, axis=0)),
            )
            block.cache[OneStepLOO] = one_steps, result
        return result

    approximate = CrossFit(lambda block: predict_with_risk(block)[0].copy())
    column_count = 2 * one_steps[0].solution.objective.working_column_count + 3 * len(one_steps)
    return refine_approximate_loo(dataset, folds, approximate, predict_with_risk, solve_exactly, column_count)
