"""The passes over the data that a `FoldBatch` makes."""

from math import prod
from typing import NamedTuple

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.design import Design
from heldout.models.irls.likelihood import NegativeBinomialLikelihood
from heldout.models.irls.negative_binomial import compute_theta_sums
from heldout.models.irls.objective import Derivatives, Objective
from heldout.models.least_squares.normal_equations import NormalEquations
from heldout.numerics import Array
from heldout.numerics.linalg.cell_matrix import CellMatrix
from heldout.numerics.linalg.matrix import DesignMatrix
from heldout.splits import FoldAssignment

_MAX_EXACT_ROWS = 4096
_EXACT_ROW_BUDGET = 25_000  # summed over the folds
_VISITS_BEFORE_COMPRESSION = 3


def select_exact_rows(dataset: Dataset, system: NormalEquations, fold_count: int) -> Block | None:
    """Return all rows if they are few, else the highest of those with twice the mean leverage under `system`."""
    if dataset.row_count * fold_count * (1 + dataset.layout.numeric_column_count / 20) <= _EXACT_ROW_BUDGET:
        return dataset.gather()
    row_count = min(max(_EXACT_ROW_BUDGET // fold_count, 10 * len(system.gram)), _MAX_EXACT_ROWS)
    design, factor = system.design, system.factor

    def select_highest(*pairs: Array) -> Array:
        merged = np.hstack(pairs)
        return merged[:, np.argpartition(-merged[0], min(row_count, merged.shape[1] - 1))[:row_count]]

    def kernel(block: Block) -> Array:
        return select_highest(
            np.array([factor.compute_leverages(design.get_matrix(block))[0], block.position])
        )

    leverages, positions = dataset.reduce(kernel, select_highest, design.layout.column_count)
    positions = positions[leverages > 2 * len(factor.active_columns) / system.gram[0, 0]].astype(np.intp)
    if not len(positions):
        return None
    return dataset.transform_blocks(lambda block: block.take(np.isin(block.position, positions))).gather()


class FoldPoints(NamedTuple):
    """The coefficients and θ of each of `test_folds`. It holds no data, so it can be sent to workers."""

    objective: Objective
    folds: FoldAssignment
    test_folds: Array
    values: Array
    thetas: Array  # NaN unless the family is the negative binomial

    def get_training_mask(self, block: Block) -> Array:
        fold_ids = self.folds.assign(block)
        return self.folds.is_training(fold_ids, self.test_folds[:, None].astype(fold_ids.dtype))

    def compute_gradients(self, block: Block, with_theta_sums: bool = False) -> tuple[Array, Array | None]:
        """Return each fold's gradient on its training rows in `block`, and optionally the sums for its θ."""
        x, is_training = _get_repeated_matrix(self.objective.design, block), self.get_training_mask(block)
        eta, limit_etas = self.objective.compute_etas(block, self.values, x)
        likelihood, theta_sums = self.objective.likelihood, None
        if isinstance(likelihood, NegativeBinomialLikelihood):
            rates = likelihood.compute_mean(eta, limit_etas)
            theta_sums = (
                compute_theta_sums(block, rates, self.thetas, is_training) if with_theta_sums else None
            )
            likelihood = likelihood.with_theta(self.thetas[:, None])
            score = likelihood.compute_score_at_mean(block.y, block.w, rates, block.exposure)[:, None]
        else:
            score = likelihood.compute_score(block.y, block.w, eta, limit_etas)
        np.copyto(score, 0.0, where=~is_training[:, None])
        return x.rmatvec(score), theta_sums

    def compute_derivatives(self, block: Block) -> tuple[Array, Array]:
        """Return each fold's gradient and Hessian on its training rows in `block`, which must be small."""
        fit_indices, row_indices = self.get_training_mask(
            block
        ).nonzero()  # stacked, so one call serves every fold
        eta, limit_etas = self.objective.compute_etas(block, self.values)
        likelihood = self.objective.likelihood
        if likelihood.family.theta is not None:
            likelihood = likelihood.with_theta(self.thetas[fit_indices])
        terms = likelihood.compute_terms(
            block.y[row_indices],
            block.weights[row_indices],
            eta[fit_indices, :, row_indices].T,
            [limit_eta[:, row_indices] for limit_eta in limit_etas],
            exposure=None if block.exposure is None else block.exposure[row_indices],
        )
        x, fit_count = self.objective.design.get_matrix(block).take(row_indices), len(self.values)
        derivatives = Derivatives.from_terms(x, terms, fit_indices, fit_count)
        gradients, hessians = zip(*map(derivatives.assemble, range(fit_count)), strict=True)
        return np.array(gradients), np.array(hessians)

    def compute_shared_theta_sums(self, block: Block) -> Array:
        """Return each fold's sums for θ at the first fold's coefficients and θ."""
        objective = self.objective
        rates = objective.likelihood.compute_mean(*objective.compute_etas(block, self.values[:1]))
        return compute_theta_sums(block, rates, self.thetas[:1], self.get_training_mask(block))


def _get_repeated_matrix(design: Design, block: Block) -> DesignMatrix | CellMatrix:
    """Return the design of `block`. If the block recurs, as cached ones do, it is compressed by cell if possible."""
    x = design.get_matrix(block)
    owner, visit_count, matrix = block.cache.get(CellMatrix, (None, 0, x))
    if owner is not x:
        visit_count, matrix = 0, x
    if visit_count == _VISITS_BEFORE_COMPRESSION and len(x) > _MAX_EXACT_ROWS:
        matrix = _compress_by_cell(design, block) or x
    block.cache[CellMatrix] = x, visit_count + 1, matrix
    return matrix


def _compress_by_cell(design: Design, block: Block) -> CellMatrix | None:
    layout, level_counts = design.layout, tuple(design.layout.factors.values())
    has_only_indicators = layout.indicator_mask[1 + layout.numeric_column_count :].all()
    if not (level_counts and has_only_indicators and prod(level_counts) < 2**62):
        return None
    codes = [design.encode_factor(factor, block) for factor in layout.factors]
    cell_keys = np.ravel_multi_index(codes, level_counts)
    return CellMatrix.from_matrix(design.get_matrix(block), layout.numeric_column_count, cell_keys)
