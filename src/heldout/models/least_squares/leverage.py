"""Leave-one-out and leave-group-out least squares, computed from the fit on all rows."""

from dataclasses import dataclass, replace

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.models.base import CrossFit, Fit
from heldout.models.knot_groups import KnotGroup
from heldout.models.least_squares.fit import LeastSquaresFit
from heldout.models.least_squares.normal_equations import NormalEquations
from heldout.models.refit import PrecomputedFit, combine_fold_fits, override_folds
from heldout.numerics import Array
from heldout.numerics.blocks import BLOCK_CELL_COUNT
from heldout.numerics.grouping import iter_groups
from heldout.numerics.linalg.factorization import CholeskyFactor
from heldout.parallel import map_tasks
from heldout.splits import FoldAssignment


def get_min_complement(system: NormalEquations) -> float:
    """Return the value of 1 − leverage below which rounding error requires a row to be refitted."""
    return min(0.1, 1e-5 * system.factor.condition**0.5)


@dataclass(frozen=True, eq=False)
class LeverageComplement:
    """Computes 1 − leverage for each candidate and row."""

    fit: LeastSquaresFit
    factor: CholeskyFactor

    def __call__(self, block: Block, ranks: Array | None = None) -> Array:
        x = self.fit.coefficients.design.get_matrix(block)
        leverages = self.factor.compute_leverages(x, self.fit.ranks if ranks is None else ranks)
        if block.w is not None:
            leverages *= block.w
        return np.subtract(1, leverages, out=leverages)


def leave_rows_out(
    dataset: Dataset, folds: FoldAssignment, system: NormalEquations, knot_group: KnotGroup
) -> tuple[CrossFit, list[int]]:
    """Return the predictions y − residual / (1 − leverage), and the positions of the rows to refit."""
    fit = LeastSquaresFit.solve(system)
    min_complement = get_min_complement(system)
    row_mask = knot_group.row_mask
    complement, column_count = LeverageComplement(fit, system.factor), 2 * system.design.dense_column_count
    scored_dataset = (
        dataset if row_mask is None else dataset.transform_blocks(lambda block: block.take(row_mask(block)))
    )
    is_single_candidate = len(fit.ranks) == 1

    def compute_min_complement(block: Block) -> Array:
        return complement(block, fit.ranks[-1:])[0]

    get_complement = (
        scored_dataset.source.precompute(compute_min_complement, column_count)
        if is_single_candidate
        else compute_min_complement
    )

    def predict(block: Block) -> Array:
        residuals = fit.predict(block)
        residuals -= block.y
        residuals /= get_complement(block) if is_single_candidate else complement(block)
        return np.add(residuals, block.y, out=residuals)

    def find_high_leverage_rows(block: Block) -> list[Block]:
        return [
            block.take(slice(i, i + 1)) for i in np.flatnonzero(~(get_complement(block) > min_complement))
        ]

    declined, singleton_fits = [], {}
    for row in scored_dataset.reduce(find_high_leverage_rows, column_count=column_count):
        if singleton_fit := _drop_singleton_level(fit, row):
            singleton_fits[int(row.position[0])] = singleton_fit
        else:
            declined.append(int(row.position[0]))
    shortcut = CrossFit(predict, failures=fit.failures, fit=fit)
    return override_folds(shortcut, folds, combine_fold_fits(folds, singleton_fits)), declined


def _drop_singleton_level(fit: LeastSquaresFit, row: Block) -> Fit | None:
    """Return the fit without `row` if it is the only row of a level, else None.

    That level fits the row exactly, so the other coefficients are unchanged.
    """
    coefficients, design = fit.coefficients, fit.coefficients.design
    for variable, weights in coefficients.level_weights.items() if not len(fit.dropped_columns) else ():
        level = design.encode_factor(variable, row)[0]
        if (
            weights[level] == row.weights[0]
            and (variable,) in design.layout.spans
            and design.layout.formula.intercept
        ):
            level_weights = {
                **coefficients.level_weights,
                variable: np.where(np.arange(len(weights)) == level, 0, weights),
            }
            reduced_fit = replace(fit, coefficients=replace(coefficients, level_weights=level_weights))
            return PrecomputedFit(row.position, reduced_fit.predict(row), fit_warnings=reduced_fit.warnings)
    return None


def leave_groups_out(
    dataset: Dataset, folds: FoldAssignment, system: NormalEquations, knot_group: KnotGroup
) -> tuple[CrossFit, list[int]]:
    """Return the held-out predictions and the groups to refit.

    A group's held-out residuals are (I − H)⁻¹r, where H is its block of the hat matrix.
    """
    fit, min_complement, block = LeastSquaresFit.solve(system), get_min_complement(system), dataset.gather()
    if knot_group.row_mask is not None:
        block = block.take(knot_group.row_mask(block))
    fold_ids, directions = folds.assign(block), system.factor.directions
    order, counts = np.argsort(fold_ids, kind="stable"), np.bincount(fold_ids)
    starts, batches = np.cumsum(counts) - counts, []
    for group_size, groups in iter_groups(counts):
        batch_size = max(1, BLOCK_CELL_COUNT // max(1, group_size * len(directions)))
        batches += [
            (group_size, groups[i : i + batch_size])
            for i in range(0, len(groups) * (group_size > 0), batch_size)
        ]
    values = np.empty((len(fit.ranks), len(block)))

    def solve(batch: tuple[int, Array]) -> list[int]:
        group_size, groups = batch
        members = order[(starts[groups, None] + np.arange(group_size)).ravel()]
        batch_block = block.take(members)
        sqrt_weights = np.sqrt(batch_block.weights)
        z = (system.design.get_matrix(batch_block).matvec(directions) * sqrt_weights).T.reshape(
            len(groups), group_size, -1
        )
        is_stable = np.einsum("gij,gij->g", z, z) < 0.9
        is_stable[~is_stable] = (
            1 - np.linalg.svd(z[~is_stable], compute_uv=False).max(axis=1, initial=0) ** 2 > min_complement
        )
        z[~is_stable] = 0
        residuals = ((batch_block.y - fit.predict(batch_block)) * sqrt_weights).reshape(
            -1, len(groups), group_size, 1
        )
        for candidate, rank in enumerate(fit.ranks):
            held_out = _compute_held_out_residuals(z[:, :, :rank], residuals[candidate])
            values[candidate, members] = batch_block.y - held_out.ravel() / sqrt_weights
        return groups[~is_stable].tolist()

    declined = [group for batch_declined in map_tasks(solve, batches) for group in batch_declined]
    return CrossFit(PrecomputedFit(block.position, values).predict, failures=fit.failures, fit=fit), declined


def _compute_held_out_residuals(z: Array, residuals: Array) -> Array:
    """Return (I − ZZᵀ)⁻¹r for a stack of groups, solving in the smaller dimension of Z."""
    row_count, column_count = z.shape[1:]
    if row_count <= column_count:
        return np.linalg.solve(np.eye(row_count) - z @ z.mT, residuals)
    return residuals + z @ np.linalg.solve(np.eye(column_count) - z.mT @ z, z.mT @ residuals)
