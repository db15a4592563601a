"""The penalized deviance of a GLM on one design, with its derivatives and Newton steps."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.design import Design
from heldout.design.penalty import Penalty
from heldout.models.irls.likelihood import (
    LIMIT_TOLERANCE,
    Likelihood,
    LikelihoodTerms,
    SymmetricMultinomialLikelihood,
)
from heldout.numerics import Array
from heldout.numerics.linalg.active_set import ActiveSetFactor
from heldout.numerics.linalg.cell_matrix import CellMatrix
from heldout.numerics.linalg.factorization import CholeskyFactor, factorize_gram
from heldout.numerics.linalg.matrix import DesignMatrix, GramBlocks

CONVERGENCE_TOLERANCE = 1e-9  # on the remaining error in any coefficient's effect on η


class Derivatives(NamedTuple):
    """The blocks of the gradient and Hessian for each fold. They are additive over row blocks."""

    products: dict[tuple[int, int], GramBlocks]
    objective: float

    @staticmethod
    def from_terms(
        x: DesignMatrix,
        terms: LikelihoodTerms,
        fold_ids: Array | None = None,
        fold_count: int = 1,
    ) -> "Derivatives":
        """Sum the `terms` of the rows of `x`, by fold if `fold_ids` is given."""
        products = {
            (a, b): x.compute_cross_products(curvature, terms.score[a], fold_ids, fold_count)
            for (a, b), curvature in terms.curvature.items()
        }
        return Derivatives(products, terms.objective)

    def apply(self, function: Callable[[Array], Array]) -> "Derivatives":
        return Derivatives(
            {key: products.apply(function) for key, products in self.products.items()}, self.objective
        )

    def assemble(self, fold_id: int = 0) -> tuple[Array, Array]:
        """Return the (eta_count, columns) gradient and the Hessian of its flattened entries for `fold_id`."""
        eta_count = max(self.products)[0] + 1
        grams = {key: products.assemble_gram(fold_id) for key, products in self.products.items()}
        gradient = np.array([self.products[a, a].target[fold_id] for a in range(eta_count)])
        if eta_count == 1:
            return gradient, grams[0, 0]
        hessian = np.empty(2 * gradient.shape)
        for (a, b), gram in grams.items():
            hessian[a, :, b] = hessian[b, :, a] = gram if a == b else -gram
        return gradient, hessian.reshape(gradient.size, gradient.size)


@dataclass(frozen=True, eq=False)
class Objective:
    """The deviance plus `penalty`, for coefficients of shape (eta_count, columns).

    It holds no data, so it can be sent to workers.
    """

    design: Design
    likelihood: Likelihood
    columns: Array  # the columns to fit
    column_scales: Array  # typical magnitudes, which convert a coefficient change to a change in η
    limit_directions: tuple[Array, ...] = ()  # along which the maximum lies at infinity
    penalty: Penalty | None = None
    training_mask: Callable[[Block], Array] | None = None  # None for all rows
    fisher: bool = False  # use the expected curvature
    tolerance: float = CONVERGENCE_TOLERANCE

    @cached_property
    def free_indices(self) -> Array:
        """The indices of the flattened coefficients that are fitted."""
        starts = np.arange(self.likelihood.eta_count) * self.design.layout.column_count
        indices = (starts[:, None] + self.columns).ravel()
        # No penalty identifies the intercepts of all classes, so the first is fixed.
        return (
            indices[indices > 0] if isinstance(self.likelihood, SymmetricMultinomialLikelihood) else indices
        )

    @property
    def l1_weights(self) -> Array | None:
        return None if self.penalty is None else self.penalty.l1_weights

    def with_theta(self, theta: float | None) -> Self:
        """Return the objective at the negative binomial's `theta`. Other families ignore it."""
        if self.likelihood.family.theta is None or theta is None:
            return self
        return replace(self, likelihood=self.likelihood.with_theta(float(theta)))

    @property
    def working_column_count(self) -> int:
        return self.design.dense_column_count + 4 * self.likelihood.eta_count

    def compute_etas(
        self, block: Block, values: Array, x: DesignMatrix | CellMatrix | None = None
    ) -> tuple[Array, list[Array]]:
        """Return η at the coefficients `values`, and the linear predictor of each limit direction."""
        x, offset = self.design.get_matrix(block) if x is None else x, self.design.compute_offset(block)
        eta = x.matvec(values)
        if offset is not None:
            eta += offset
        return eta, [x.matvec(direction) for direction in self.limit_directions]

    def compute_intercepts(self, dataset: Dataset, outcome_totals: Array, total_weight: float) -> Array:
        """Return the intercepts that approximately predict the mean outcomes, given any offset."""
        design, intercepts = self.design, self.likelihood.compute_intercepts(outcome_totals / total_weight)
        if not design.layout.formula.offsets:
            return intercepts
        transform, inverse = (np.exp, np.log) if self.likelihood.family.link == "log" else (np.positive,) * 2
        total = dataset.reduce(lambda block: block.weights @ transform(design.compute_offset(block)))  # type: ignore[arg-type]
        return intercepts - inverse(total / total_weight)

    def compute_score(self, block: Block, values: Array) -> Array:
        """Return the weighted score of every row of `block` at `values`, which may have leading axes."""
        eta, limit_etas = self.compute_etas(block, values)
        return self.likelihood.compute_score(block.y, block.w, eta, limit_etas, exposure=block.exposure)

    def compute_derivatives(
        self,
        dataset: Dataset,
        values: Array,
        assign: Callable[[Block], Array] | None = None,
        fold_count: int = 1,
    ) -> Derivatives:
        """Compute the derivatives at `values` in one pass, by fold if `assign` is given."""

        def kernel(block: Block) -> Derivatives:
            w = block.weights if self.training_mask is None else block.weights * self.training_mask(block)
            eta, limit_etas = self.compute_etas(block, values)
            terms = self.likelihood.compute_terms(
                block.y, w, eta, limit_etas, fisher=self.fisher, exposure=block.exposure
            )
            fold_ids = assign(block) if assign else None
            return Derivatives.from_terms(self.design.get_matrix(block), terms, fold_ids, fold_count)

        return dataset.reduce(kernel, column_count=self.working_column_count)

    def compute_penalty_gradient(self, values: Array) -> Array:
        """Return half the gradient of the quadratic penalty at `values`."""
        if self.penalty is None:
            return 0 * values
        return self.likelihood.penalty_coupling @ values * self.penalty.l2_weights

    def compute_penalty(self, values: Array) -> float:
        if self.penalty is None:
            return 0.0
        quadratic_term = float(np.vdot(values, self.compute_penalty_gradient(values)))
        return quadratic_term + 2 * self.penalty.compute_l1_term(values)

    def update_hyperparameters(self, dataset: Dataset, values: Array, derivatives: Derivatives) -> Self:
        """Return the objective for the next step. A subclass may re-estimate its penalty here."""
        return self

    def build_newton_system(self, values: Array, derivatives: Derivatives) -> tuple[Array, CholeskyFactor]:
        """Return the gradient and the factor of the Hessian at `values`, both with the quadratic penalty."""
        gradient, hessian = derivatives.assemble()
        return gradient - self.compute_penalty_gradient(values), self.factorize(values, hessian)

    def factorize(self, values: Array, hessian: Array) -> CholeskyFactor:
        """Return the factor of `hessian` plus the quadratic penalty's, on the coefficients that can change."""
        free = self.free_indices
        if self.penalty is not None:
            hessian = hessian.copy()
            diagonals = np.einsum("ajbj->abj", hessian.reshape(2 * values.shape))  # a view
            diagonals += self.likelihood.penalty_coupling[..., None] * self.penalty.l2_weights
        if self.l1_weights is None:
            return factorize_gram(hessian, free)
        hessian = hessian.take(free, axis=0).take(free, axis=1)
        l1_weights = np.tile(self.l1_weights, len(values))
        return ActiveSetFactor.from_hessian(hessian, free, values.ravel(), l1_weights)

    def compute_step(self, values: Array, gradient: Array, factor: CholeskyFactor) -> Array:
        """Return the step from `values` to the minimum of the quadratic model plus any L1 penalty."""
        if isinstance(factor, ActiveSetFactor):
            return factor.compute_proximal_step(values.ravel(), gradient.ravel()).reshape(values.shape)
        return factor.solve(gradient.ravel()).reshape(values.shape)

    def compute_gain(self, values: Array, gradient: Array, step: Array) -> float:
        """Return the approximate decrease in the objective from `step`."""
        gain = float(np.vdot(gradient, step))
        if self.l1_weights is None:
            return gain
        return gain - float(((np.abs(values + step) - np.abs(values)) @ self.l1_weights).sum())

    def changes_active_set(self, values: Array, step: Array) -> bool:
        """Return whether `step` makes a coefficient under an L1 penalty zero or nonzero."""
        return self.l1_weights is not None and bool(((values == 0) != (values + step == 0)).any())

    def is_saddle(self, factor: CholeskyFactor) -> bool:
        """Return whether the observed Hessian may be indefinite or singular where the expected one is not."""
        # Above a power of 1, the observed curvature vanishes where the mean is far above the response.
        can_vanish = (self.likelihood.family.power or 0) > 1 and not self.limit_directions
        if self.likelihood.convex and not (can_vanish and self.l1_weights is None):
            return False
        if isinstance(factor, ActiveSetFactor):  # columns that enter the active set matter too
            size = len(factor.hessian)
            return len(factorize_gram(factor.hessian, np.arange(size)).active_columns) < size
        return len(factor.active_columns) < len(self.free_indices)

    def has_lost_rank(self, factor: CholeskyFactor) -> bool:
        """Return whether the weights span so many magnitudes that an unpenalized `factor` skips an estimable column."""
        is_plain = self.penalty is None and not self.limit_directions
        return is_plain and len(factor.active_columns) < len(self.free_indices)

    def is_underpenalized(self, factor: CholeskyFactor) -> bool:
        """Return whether a quadratic penalty is too small to give the Hessian full numerical rank."""
        is_quadratic = self.penalty is not None and self.l1_weights is None
        return (
            is_quadratic and not self.limit_directions and len(factor.active_columns) < len(self.free_indices)
        )

    def compute_step_size(self, step: Array, values: Array) -> Array:
        """Return the approximate relative change in the mean that each `step` causes."""
        step_size = np.abs(step * self.column_scales).max(axis=(-2, -1))
        if self.likelihood.family.link in ("log", "logit", "probit", "cloglog"):
            return step_size
        return step_size / np.maximum(np.abs(values * self.column_scales).max(axis=(-2, -1)), 1e-300)

    def is_separating(self, dataset: Dataset, step: Array) -> bool:
        """Return whether following `step` indefinitely raises some rows' likelihood and lowers none."""

        def kernel(block: Block) -> Array:
            step_eta = self.design.get_matrix(block).matvec(step)
            is_active = np.ones(len(block), bool) if self.training_mask is None else self.training_mask(block)
            if self.likelihood.eta_count == 1:
                for limit_eta in self.compute_etas(block, step)[1]:
                    is_active = is_active & (np.abs(limit_eta[0]) <= LIMIT_TOLERANCE)
            else:  # ignore the classes that an earlier limit excluded
                eta, limit_etas = self.compute_etas(block, 0 * step)
                is_excluded = self.likelihood.compute_mean(0 * eta, limit_etas).T == 0
                step_eta = np.vstack([np.zeros(len(block)), step_eta])
                step_eta = np.where(
                    is_excluded, step_eta[block.y.astype(np.intp), np.arange(len(block))], step_eta
                )
                step_eta = step_eta[1:] - step_eta[0]
            violation = self.likelihood.compute_violation(block.y, step_eta)
            return np.array(
                [violation.max(where=is_active, initial=0), np.abs(step_eta).max(where=is_active, initial=0)]
            )

        max_violation, max_change = dataset.reduce(
            kernel, lambda a, b: np.maximum(a, b), self.working_column_count
        )
        return bool(max_violation < 1e-6 and max_change > 0.05)
