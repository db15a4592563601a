"""A GLM under a ridge or elastic-net penalty: its objective on one training set, and its fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.coefficients import Coefficients
from heldout.design.design import Design
from heldout.design.penalty import PenaltyPath
from heldout.models.base import FitWarning
from heldout.models.irls.fit import GLMFit, make_convergence_failure, make_limit_warnings
from heldout.models.irls.likelihood import Likelihood
from heldout.models.irls.newton import NewtonResult
from heldout.models.irls.objective import Objective
from heldout.models.irls.penalized.working_set import WorkingSetObjective
from heldout.models.least_squares.normal_equations import CrossProducts, NormalEquations, make_design_warnings
from heldout.models.least_squares.standardization import ColumnScaling, StandardizedProblem
from heldout.numerics import Array


@dataclass(frozen=True, eq=False)
class PenalizedGLMProblem:
    """A training set under a path of penalties, which give every non-constant column a finite estimate."""

    likelihood: Likelihood
    path: PenaltyPath
    scaling: ColumnScaling
    outcome_totals: Array  # Σ w·outcome
    system: NormalEquations | None  # of all rows; None if the data is wide

    @staticmethod
    def from_dataset(
        dataset: Dataset, design: Design, likelihood: Likelihood, path: PenaltyPath
    ) -> "PenalizedGLMProblem":
        scaling = system = None
        if not dataset.is_wide:
            system = CrossProducts.from_dataset(dataset, design).full_system
            scaling = ColumnScaling.from_system(system, path.standardize)
        if scaling is None or not scaling.is_accurate:
            scaling = StandardizedProblem.from_rows(dataset, design, path.standardize).scaling
        totals = dataset.select_predictors().reduce(
            lambda block: likelihood.encode_outcomes(block.y) @ block.weights
        )
        return PenalizedGLMProblem(likelihood, path, scaling, totals, system)

    @property
    def design(self) -> Design:
        return self.scaling.design

    @cached_property
    def unpenalized_objective(self) -> Objective:
        scaling, layout = self.scaling, self.design.layout
        is_intercept = np.eye(1, layout.column_count, dtype=bool)[0] & layout.formula.intercept
        magnitudes = np.where(layout.indicator_mask, 1.0, 3 * np.sqrt(scaling.variances + scaling.means**2))
        # Only the intercept can be infinite, if some outcome never occurs.
        direction = self.likelihood.get_limit_direction((self.outcome_totals == 0)[:, None] & is_intercept)
        return (WorkingSetObjective if self.system is None and self.path.l1_ratio else Objective)(
            self.design,
            self.likelihood,
            np.append(np.flatnonzero(is_intercept), scaling.columns),
            magnitudes,
            (direction,) if direction.any() else (),
        )

    @cached_property
    def penalty_scales(self) -> Array:
        """The scale on which each column is penalized, or zero."""
        scales = np.zeros(self.design.layout.column_count)
        scales[self.scaling.columns] = self.scaling.scales
        return scales

    def build_objective(self, index: int) -> Objective:
        """Return the objective under the penalty at `index` of the path."""
        penalty = self.path.build_penalty(index, self.penalty_scales, self.scaling.total_weight)
        return replace(self.unpenalized_objective, penalty=penalty)

    def compute_start(self, dataset: Dataset) -> Array:
        """Return coefficients with valid means, which predict the mean response if there is an intercept."""
        objective, constant = self.unpenalized_objective, np.zeros(self.design.layout.column_count)
        if self.design.layout.formula.intercept:
            constant[0] = 1
        elif not self.likelihood.accepts_zero_eta:
            system = self.system or CrossProducts.from_dataset(dataset, self.design).full_system
            constant = system.factor.solve(system.gram[0])
        intercepts = objective.compute_intercepts(dataset, self.outcome_totals, self.scaling.total_weight)
        return np.outer(intercepts, constant)

    def zero_fixed_coefficients(self, values: Array) -> Array:
        """Return `values` with zeros for the coefficients that this training set does not fit."""
        is_free = np.isin(np.arange(values.size), self.unpenalized_objective.free_indices)
        return values * is_free.reshape(values.shape)

    def compute_penalty_shift(self, solution: NewtonResult, block: Block) -> Array:
        """Return the change in each row's linear predictors caused by the penalty changing without that row."""
        scaling, objective, values = self.scaling, solution.objective, solution.values
        assert solution.factor and objective.penalty
        variance_ratios = scaling.compute_variance_ratios(scaling.transform(block), block.weights)
        weight_ratios = 1 - self.path.is_per_weight * block.weights / scaling.total_weight
        root = solution.factor.directions.reshape(-1, *values.shape)

        def project(gradient: Array) -> Array:
            return (root * gradient).sum(axis=1)[:, scaling.columns]

        changes = project(objective.compute_penalty_gradient(values)) @ (weight_ratios * variance_ratios - 1)
        if objective.l1_weights is not None:
            l1_changes = weight_ratios * np.sqrt(variance_ratios) - 1
            changes += project(objective.l1_weights * np.sign(values)) @ l1_changes
        return -np.einsum("kan,kn->an", self.design.get_matrix(block).matvec(root), changes)

    def flag_influential_rows(self, block: Block) -> Array:
        """Return a mask of rows whose removal makes the intercept infinite, or greatly changes the penalty."""
        amounts = self.likelihood.encode_outcomes(block.y) * block.weights
        holds_outcome = (amounts > 0.999 * self.outcome_totals[:, None]).any(axis=0)
        return holds_outcome | self.scaling.flag_influential_rows(block)

    @cached_property
    def _warnings(self) -> list[FitWarning]:
        absent_levels = self._make_coefficients(self.scaling.means).list_absent_levels()
        warnings = make_design_warnings(self.design, self.scaling.constant_columns, absent_levels)
        for direction in self.unpenalized_objective.limit_directions:
            warnings += make_limit_warnings(self.design, self.likelihood, direction)
        return warnings

    def _make_coefficients(self, values: Array) -> Coefficients:
        return Coefficients(self.design, values, self.scaling.level_weights)

    def build_predictor(self, values: Array, classes: Sequence[str]) -> GLMFit:
        """Return a fit that predicts from `values`, which may have a leading axis over the penalties."""
        objective, level_weights = self.unpenalized_objective, self.scaling.level_weights
        likelihood, convert = self.likelihood.reported_likelihood, self.likelihood.convert_to_reported
        return GLMFit(
            likelihood,
            self._make_coefficients(convert(values)),
            [self._make_coefficients(convert(direction)) for direction in objective.limit_directions],
            level_weights,
            self.design.layout.select_columns(level_weights),
            Objective(self.design, likelihood, objective.columns, objective.column_scales).free_indices,
            0,
            classes,
            self._warnings,
            None,
            True,
            has_l1_penalty=self.path.l1_ratio > 0,
        )

    def build_fit(self, solution: NewtonResult, classes: Sequence[str]) -> GLMFit:
        """Convert `solution` to a `GLMFit`, with its effective parameter count or its failure."""
        objective, fit = solution.objective, self.build_predictor(solution.values, classes)
        if solution.factor is None:
            return replace(
                fit, failure=make_convergence_failure(solution, "standardize with a larger penalty")
            )
        # The trace of H⁻¹(H − the penalty's Hessian), on the nonzero coefficients.
        parameter_count: float = len(solution.factor.active_columns)
        if self.path.l1_ratio < 1:
            root = solution.factor.directions.reshape(-1, *solution.values.shape)
            parameter_count -= float(np.vdot(root, objective.compute_penalty_gradient(root)))
        return replace(
            fit, likelihood=objective.likelihood.reported_likelihood, parameter_count=parameter_count
        )
