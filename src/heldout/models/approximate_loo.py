"""Refine approximate leave-one-out by refitting the highest-risk rows until the test error converges."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.models.base import CrossFit, FitWarning
from heldout.models.refit import override_folds
from heldout.numerics import Array
from heldout.numerics.shuffle import derive_key, hash_indices
from heldout.splits import FoldAssignment

MAX_EXACT_LOO_ROWS = 2_000  # leave-one-out is approximated only above this row count
TOLERANCE = 1e-4
_SAMPLE_SIZE, _INITIAL_REFIT_COUNT = 8, 16

APPROXIMATE_LOO_WARNING = (
    "Leave-one-out is approximate for the rows that were not refitted. The refits put the relative gap in "
    "test error at about {}."
)


class _RiskSummary(NamedTuple):
    """The rows with the largest expected approximation error, and totals over all rows."""

    positions: Array
    risks: Array  # descending
    total_risk: float  # among all rows of finite risk
    total_loss: Array  # of those rows

    def merge(self, other: "_RiskSummary", count: int) -> "_RiskSummary":
        """Combine two summaries, retaining the `count` largest finite risks and all infinite ones."""
        positions, risks = np.append(self.positions, other.positions), np.append(self.risks, other.risks)
        top = np.argsort(-risks, kind="stable")[: count + np.isinf(risks).sum()]
        return _RiskSummary(
            positions[top], risks[top], self.total_risk + other.total_risk, self.total_loss + other.total_loss
        )


def is_approximate_loo(dataset: Dataset, folds: FoldAssignment) -> bool:
    """Return whether `folds` is a leave-one-out split with too many rows to refit them all."""
    return folds.by_row and dataset.row_count > MAX_EXACT_LOO_ROWS


def refine_approximate_loo(
    dataset: Dataset,
    folds: FoldAssignment,
    approximate: CrossFit,
    predict_with_risk: Callable[[Block], tuple[Array, Array]],
    refit_rows: Callable[[Sequence[int]], CrossFit],
    column_count: int,
) -> CrossFit:
    """Refit rows of `approximate` until the estimated relative error of the test error is within `TOLERANCE`.

    `predict_with_risk` returns the approximate predictions and each row's risk, which is proportional to the
    expected error in its weighted loss, and infinite if the row must be refitted. It uses `column_count`
    values per row. `refit_rows` refits rows by position.
    """
    schema = dataset.schema
    # A loss of classes is discontinuous, so the deviance measures the approximation instead.
    loss = schema.family.deviance if schema.loss.uses_classes else schema.loss

    def compute_weighted_loss(block: Block, predictions: Array) -> Array:
        losses = loss(block.y, predictions) * block.weights
        return np.where(np.isfinite(losses), losses, 0.0)

    def summarize_risks(block: Block, count: int) -> _RiskSummary:
        approximations, risks = predict_with_risk(block)
        risks = np.nan_to_num(risks, nan=np.inf, posinf=np.inf)
        top_count = count + int(np.isinf(risks).sum())
        top = (
            np.argpartition(-risks, top_count)[:top_count]
            if top_count < len(block)
            else np.arange(len(block))
        )
        top = top[np.lexsort([top, -risks[top]])]
        is_finite = np.isfinite(risks)
        total_loss = compute_weighted_loss(block, approximations).sum(axis=1, where=is_finite)
        return _RiskSummary(block.position[top], risks[top], float(risks[is_finite].sum()), total_loss)

    result = approximate
    refitted_positions = set[int]()
    count = _INITIAL_REFIT_COUNT
    attempt = 0
    loss_correction = 0.0
    while True:
        summary = dataset.reduce(
            partial(summarize_risks, count=count), partial(_RiskSummary.merge, count=count), column_count
        )
        riskiest = [position for position in summary.positions.tolist() if position not in refitted_positions]
        sampled_positions = (
            set(_sample_positions(dataset, attempt).tolist()) - refitted_positions - set(riskiest)
        )
        new_positions = sorted({*riskiest, *sampled_positions})
        result = override_folds(result, folds, refit_rows(new_positions))
        refitted_positions = refitted_positions | set(new_positions)
        if len(refitted_positions) == dataset.row_count:
            return result
        block = dataset.transform_blocks(partial(_select_positions, new_positions)).gather()
        approximations, risks = predict_with_risk(block)
        exact_predictions = result.predict(block)
        if np.isinf(schema.loss(block.y, exact_predictions)).any(axis=1).all():
            return replace(result, route="approximate")  # every test error is already infinite
        exact_losses = compute_weighted_loss(block, exact_predictions)
        approximate_losses = compute_weighted_loss(block, approximations)
        errors = np.abs(exact_losses - approximate_losses)
        is_sampled = np.isin(block.position, list(sampled_positions))
        is_finite = np.isfinite(risks)
        remaining_risk = summary.total_risk - summary.risks[np.isfinite(summary.risks)].sum()
        # Use exact losses for refitted rows, so a bad approximation cannot inflate the denominator.
        loss_correction = (
            loss_correction + exact_losses.sum(axis=1) - approximate_losses.sum(axis=1, where=is_finite)
        )
        # Estimate the error in the remaining rows twice: from their risk, and from the random sample.
        risk_estimate = (
            errors[:, is_finite].sum(axis=1) * max(remaining_risk, 0) / max(risks[is_finite].sum(), 1e-300)
        )
        sample_estimate = (
            errors[:, is_sampled].sum(axis=1)
            / max(1, len(sampled_positions))
            * (dataset.row_count - len(refitted_positions))
        )
        relative_error = float(
            np.max(
                np.maximum(risk_estimate, sample_estimate)
                / np.maximum(np.abs(summary.total_loss + loss_correction), 1e-300)
            )
        )
        if relative_error < TOLERANCE / 2:
            warnings = [*result.warnings, FitWarning(APPROXIMATE_LOO_WARNING, f"{relative_error:.0e}")]
            return replace(result, route="approximate", warnings=warnings)
        count, attempt = 3 * count, attempt + 1


def _sample_positions(dataset: Dataset, attempt: int) -> Array:
    """Return the positions of the `_SAMPLE_SIZE` rows with the lowest random keys."""
    key = derive_key(dataset.seed, attempt)

    def select_lowest(*arrays: Array) -> Array:
        positions = np.concatenate(arrays)
        return positions[
            hash_indices(positions, key).argpartition(min(_SAMPLE_SIZE, len(positions) - 1))[:_SAMPLE_SIZE]
        ]

    return dataset.reduce(lambda block: select_lowest(block.position), select_lowest)


def _select_positions(positions: Sequence[int], block: Block) -> Block:
    return block.take(np.isin(block.position, positions))
