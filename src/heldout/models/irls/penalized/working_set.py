"""Newton steps for a lasso with more columns than rows, which form the Hessian on a working set of columns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from heldout.data.dataset import Dataset
from heldout.models.irls.objective import Derivatives, Objective
from heldout.numerics import Array
from heldout.numerics.linalg.active_set import ActiveSetFactor
from heldout.numerics.linalg.matrix import DesignMatrix

_MIN_GRADIENT_RATIO = 0.9  # to the L1 weight, above which a column may enter within one step
_MIN_ENTERING_COLUMNS = 30


class _WorkingSetDerivatives(NamedTuple):
    objective: float
    gradient: Array  # of all columns
    columns: Array  # the working set, which starts with column 0
    hessian: Array  # on the working set


@dataclass(frozen=True, eq=False)
class WorkingSetObjective(Objective):
    """An objective with L1 weights. Its working set holds the nonzero columns and those most likely to enter."""

    def compute_derivatives(self, dataset: Dataset, values: Array, *_: Any) -> Any:
        assert self.l1_weights is not None
        block = dataset.gather()
        x, (eta, limit_etas) = self.design.get_matrix(block), self.compute_etas(block, values)
        terms = self.likelihood.compute_terms(
            block.y, block.weights, eta, limit_etas, fisher=self.fisher, exposure=block.exposure
        )
        gradient, is_nonzero = x.rmatvec(terms.score), values.any(axis=0)
        candidates = np.flatnonzero((self.l1_weights > 0) & ~is_nonzero)
        ratios = np.abs(gradient[:, candidates]).max(axis=0) / self.l1_weights[candidates]
        entering_count = min((ratios > _MIN_GRADIENT_RATIO).sum(), _MIN_ENTERING_COLUMNS + is_nonzero.sum())
        columns = np.union1d(
            candidates[np.argsort(-ratios)[:entering_count]], [0, *np.flatnonzero(is_nonzero)]
        )
        if x.coded:
            x = block.cache.get(self.design) or DesignMatrix(x.to_array()[:, 1:])
            block.cache[self.design] = x
        hessian = Derivatives.from_terms(DesignMatrix(x.dense[:, columns[1:] - 1]), terms).assemble()[1]
        return _WorkingSetDerivatives(terms.objective, gradient, columns, hessian)

    def build_newton_system(self, values: Array, derivatives: Any) -> tuple[Array, ActiveSetFactor]:
        assert self.penalty and self.l1_weights is not None
        eta_count, column_count = values.shape
        indices = (np.arange(eta_count)[:, None] * column_count + derivatives.columns).ravel()
        is_free = np.isin(indices, self.free_indices)
        hessian = derivatives.hessian[np.ix_(is_free, is_free)]
        hessian += np.diag(self.penalty.l2_weights[indices[is_free] % column_count])
        l1_weights = np.tile(self.l1_weights, eta_count)
        factor = ActiveSetFactor.from_hessian(hessian, indices[is_free], values.ravel(), l1_weights)
        return derivatives.gradient - self.compute_penalty_gradient(values), factor
