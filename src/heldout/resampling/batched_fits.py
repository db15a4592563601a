"""Fit a model to a batch of resamples at once, each represented as weights on the same rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.coefficients import Coefficients
from heldout.design.knots import get_knot_variables
from heldout.models.base import Fit, Model
from heldout.models.irls.fit import GLMFit
from heldout.models.irls.newton import minimize_bfgs_batch
from heldout.models.irls.objective import Objective
from heldout.models.irls.problem import GLMProblem, compute_fold_sums
from heldout.models.least_squares.fit import LeastSquaresFit
from heldout.models.least_squares.normal_equations import subtract_offset
from heldout.models.least_squares.penalized import PenalizedPath
from heldout.models.least_squares.standardization import StandardizedProblem
from heldout.models.refit import unwrap_model
from heldout.models.wrappers.log_response import SmearedFit, to_log_scale
from heldout.numerics import Array
from heldout.numerics.blocks import split_into_blocks
from heldout.numerics.linalg.batched_least_squares import MAX_COLUMN_COUNT, ReweightedLeastSquares
from heldout.numerics.linalg.factorization import CholeskyFactor

_MAX_CELL_COUNT = 1e8  # the design is held in memory, with factors expanded to indicators


class ResampleSolver(ABC):
    """Fits a batch of resamples, given each row's count in each."""

    @staticmethod
    def from_model(model: Model, dataset: Dataset, fit: Fit) -> "ResampleSolver | None":
        """Return a solver, or None unless `fit` has few coefficients and a fixed basis. `dataset` is in memory."""
        if get_knot_variables(dataset.formula):
            return None
        max_columns = min(MAX_COLUMN_COUNT, _MAX_CELL_COUNT / dataset.row_count)
        if isinstance(fit, SmearedFit):
            log_dataset = to_log_scale(dataset)
            inner = ResampleSolver.from_model(unwrap_model(model), log_dataset, fit.inner)
            return inner and LogResampleSolver(inner, log_dataset.gather())
        if isinstance(fit, PenalizedPath) and (solve_path := getattr(model, "solve_path", None)):
            is_small = fit.problem.system is not None and dataset.layout.column_count <= max_columns
            return PenalizedResampleSolver(solve_path, dataset.gather(), fit) if is_small else None
        if not model.tags.smooth:  # each resample must repeat any selection of terms
            return None
        if isinstance(fit, LeastSquaresFit | GLMFit) and 0 < len(fit.columns) <= max_columns:
            return NewtonResampleSolver.from_fit(dataset, fit)
        return None

    @abstractmethod
    def solve(self, counts: Array) -> tuple[Coefficients, Array]:
        """Return the (resamples, 1, columns) coefficients, and a mask of those that equal the refit.

        The others are nearly rank-deficient, or too far from the fit on all rows.
        """

    def predict(self, fits: Coefficients, counts: Array, block: Block) -> Array:
        """Return the predictions for `block`, of shape (resamples, rows)."""
        return fits.predict(block)[:, 0]


@dataclass(frozen=True, eq=False)
class NewtonResampleSolver(ResampleSolver):
    """Takes a Newton step from the full fit for each resample: exact for least squares; a GLM then iterates."""

    dataset: Dataset
    full_coefficients: Coefficients  # (1, columns)
    factor: CholeskyFactor  # of the Hessian on all rows
    objective: Objective | None = None  # set for a GLM

    @staticmethod
    def from_fit(dataset: Dataset, fit: LeastSquaresFit | GLMFit) -> "NewtonResampleSolver | None":
        """Return a solver, or None unless every coefficient of `fit` is finite and unpenalized."""
        full_coefficients = fit.coefficients
        if isinstance(fit, LeastSquaresFit):
            return (
                NewtonResampleSolver(dataset, full_coefficients, fit.system.factor)
                if fit.system and not len(fit.dropped_columns)
                else None
            )
        if fit.penalized or fit.limit_directions or not fit.likelihood.convex or fit.likelihood.eta_count > 1:
            return None
        if fit.likelihood.family.theta is not None:  # every resample estimates its own θ
            return None
        sums, totals = compute_fold_sums(dataset, full_coefficients.design, fit.likelihood)
        objective = GLMProblem(fit.likelihood, sums.full_system, totals[0]).objective
        factor = objective.build_newton_system(
            full_coefficients.values,
            objective.compute_derivatives(dataset, full_coefficients.values),
        )[1]
        return (
            NewtonResampleSolver(dataset, full_coefficients, factor, objective)
            if len(factor.active_columns) == len(fit.columns)
            else None
        )

    @cached_property
    def _first_step(self) -> ReweightedLeastSquares:
        block = self.dataset.gather()
        eta = self.full_coefficients.predict(block)
        if self.objective is None:
            curvature, residuals = block.weights, block.y - eta
        else:
            terms = self.objective.likelihood.compute_terms(block.y, block.weights, eta, [])
            curvature = terms.curvature[0, 0].clip(1e-100)
            residuals = terms.score / curvature
        columns = np.vstack(
            [self.full_coefficients.design.get_matrix(block).matvec(self.factor.directions), residuals]
        )
        return ReweightedLeastSquares.from_columns(np.multiply(columns, np.sqrt(curvature), out=columns))

    def solve(self, counts: Array) -> tuple[Coefficients, Array]:
        steps, grams, is_valid = self._first_step.solve(counts)
        values = self.full_coefficients.values + (steps @ self.factor.directions)[:, None]
        if self.objective is not None and len(valid_indices := np.flatnonzero(is_valid)):
            values[valid_indices], is_valid[valid_indices] = self._iterate_bfgs(
                self.objective, counts[valid_indices], values[valid_indices], grams[valid_indices]
            )
        return replace(self.full_coefficients, values=values, dealiased_values=None), is_valid

    def _iterate_bfgs(
        self, objective: Objective, counts: Array, values: Array, grams: Array
    ) -> tuple[Array, Array]:
        """Iterate from `values`, and return the coefficients and a mask of the converged resamples."""

        def get_row_counts(block: Block, fit_indices: Array) -> Array:
            return counts[fit_indices, block.position[0] : block.position[-1] + 1]

        uppers = np.linalg.cholesky(grams).mT @ self.factor.upper
        factors = [replace(self.factor, upper=upper) for upper in uppers]
        step_sizes = objective.compute_step_size(values - self.full_coefficients.values, values)
        return values, minimize_bfgs_batch(
            self.dataset, objective, get_row_counts, values, factors, step_sizes
        )

    def predict(self, fits: Coefficients, counts: Array, block: Block) -> Array:
        eta = fits.predict(block)
        return eta[:, 0] if self.objective is None else self.objective.likelihood.compute_mean(eta)


@dataclass(frozen=True, eq=False)
class PenalizedResampleSolver(ResampleSolver):
    """Computes a batch's cross-products jointly, then scales and solves each ridge or lasso problem."""

    solve_path: Callable[[StandardizedProblem], PenalizedPath | None]
    block: Block
    full_fit: PenalizedPath

    @cached_property
    def _products(self) -> ReweightedLeastSquares:
        system = self.full_fit.problem.system
        assert system
        table = system.design.get_matrix(self.block).to_array(
            subtract_offset(system.design, self.block) - system.center
        )
        return ReweightedLeastSquares.from_columns(
            np.multiply(table.T, np.sqrt(self.block.weights), order="C")
        )

    def solve(self, counts: Array) -> tuple[Coefficients, Array]:
        full_coefficients = self.full_fit.coefficients
        values = np.zeros((len(counts), *full_coefficients.values.shape))
        is_valid = np.zeros(len(counts), bool)
        for i, sums in enumerate(self._products.compute_cross_products(counts)):
            problem = self.full_fit.problem.with_cross_products(sums[:-1, :-1], sums[:-1, -1])
            if (path := problem and self.solve_path(problem)) and not path.failures:
                values[i], is_valid[i] = path.coefficients.values, True
        return replace(full_coefficients, values=values), is_valid


@dataclass(frozen=True, eq=False)
class LogResampleSolver(ResampleSolver):
    """Wraps a solver for log(y), with a smearing factor for each resample."""

    inner: ResampleSolver
    log_block: Block

    def solve(self, counts: Array) -> tuple[Coefficients, Array]:
        return self.inner.solve(counts)

    def predict(self, fits: Coefficients, counts: Array, block: Block) -> Array:
        exp_residual_sums = np.zeros(len(counts))
        for row_slice in split_into_blocks(len(self.log_block), len(counts)):
            chunk, chunk_counts = self.log_block.take(row_slice), counts[:, row_slice]
            residuals = np.where(chunk_counts, chunk.y - self.inner.predict(fits, chunk_counts, chunk), 0)
            exp_residual_sums += np.dot(np.exp(residuals) * chunk_counts, chunk.weights)
        factors = exp_residual_sums / np.dot(counts, self.log_block.weights)
        return np.exp(self.inner.predict(fits, counts, block)) * factors[:, None]
