"""Penalized least squares: the cross-validation routes shared by ridge and the lasso."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.coefficients import Coefficients, get_column_names
from heldout.design.design import Design
from heldout.design.penalty import PenaltyPath
from heldout.models.approximate_loo import MAX_EXACT_LOO_ROWS, refine_approximate_loo
from heldout.models.base import CrossFit, Estimates, Failure, Fit, FitWarning, Model, ModelTags, Setting
from heldout.models.forms.composite import Form
from heldout.models.forms.export import export_coefficients
from heldout.models.knot_groups import (
    MAX_PER_FOLD_SYSTEMS,
    KnotGroup,
    combine_fold_coefficients,
    cross_validate_by_knots,
)
from heldout.models.least_squares.normal_equations import CrossProducts, NormalEquations, make_design_warnings
from heldout.models.least_squares.standardization import StandardizedProblem
from heldout.models.refit import PrecomputedFit, combine_fold_fits, declining, refit
from heldout.numerics import Array
from heldout.numerics.grouping import iter_groups
from heldout.splits import FoldAssignment

MIN_LEVERAGE_COMPLEMENT = 1e-4  # below this, 1 − leverage is inaccurate and the row is refitted


@dataclass(frozen=True, eq=False)
class PenalizedPath(Fit, ABC):
    """A fit for every penalty. Locally, the slopes solve a linear system with matrix A."""

    problem: StandardizedProblem
    slopes: Array  # (penalties, columns), on the centered, scaled columns

    @abstractmethod
    def compute_degrees_of_freedom(self, candidate: int) -> float:
        """Return the effective number of slopes of `candidate`."""

    @abstractmethod
    def compute_influence(self, block: Block) -> tuple[Array, Array | float]:
        """Return, by penalty and row, xᵀA⁻¹x and xᵀA⁻¹ times the change in the penalty gradient without the row."""

    def estimate_active_set_error(self, block: Block, residuals: Array) -> Array | float:
        """Return the error in `predict_loo` that a change of active set without each row may cause."""
        return 0.0

    def screen_high_leverage(self, block: Block) -> Array:
        """Return a cheap mask that includes every row whose leverage is near 1."""
        return np.ones(len(block), bool)

    @cached_property
    def coefficients(self) -> Coefficients:
        return self.problem.make_coefficients(self.slopes)

    def predict(self, block: Block) -> Array:
        return self.coefficients.predict(block)

    def export(self, candidate: int) -> Form:
        return export_coefficients(self.coefficients, [candidate])

    def compute_rss(self) -> Array | None:
        system = self.problem.system
        return system.compute_rss(self.coefficients.values) if system else None

    def predict_loo(self, block: Block) -> tuple[Array, Array]:
        """Return the predictions y − (residual + penalty_shift) / (1 − leverage), and 1 − leverage."""
        (complement, penalty_shift), scaling = self.compute_influence(block), self.problem.scaling
        if block.w is not None:
            complement *= block.w
        intercept_leverage = block.weights / scaling.total_weight * scaling.design.layout.formula.intercept
        np.subtract(1 - intercept_leverage, complement, out=complement)
        predictions = self.predict(block)
        predictions -= block.y + penalty_shift
        predictions /= complement
        return np.add(predictions, block.y, out=predictions), complement

    @cached_property
    def failures(self) -> Mapping[int, Failure]:
        reason = "the fit did not converge at this penalty. Remove nearly collinear columns, or use a larger penalty."
        return dict.fromkeys(
            np.flatnonzero(np.isnan(self.slopes).any(axis=1)).tolist(), Failure("failed", reason)
        )

    @cached_property
    def warnings(self) -> Sequence[FitWarning]:
        scaling = self.problem.scaling
        return make_design_warnings(
            scaling.design, scaling.constant_columns, self.coefficients.list_absent_levels()
        )

    def get_estimates(self, candidate: int) -> Estimates:
        names, values = self._names_and_values
        intercept = self.problem.scaling.design.layout.formula.intercept
        return Estimates(
            self.compute_degrees_of_freedom(candidate) + intercept,
            dict(zip(names, values[candidate], strict=True)),
        )

    @cached_property
    def _names_and_values(self) -> tuple[list[str], list[list[float | None]]]:
        scaling = self.problem.scaling
        columns = scaling.design.layout.select_columns(scaling.level_weights)
        names = get_column_names(scaling.design)
        values = self.coefficients.original_scale_values.astype(object)
        values[:, scaling.constant_columns] = None
        return [names[j] for j in columns.tolist()], values[:, columns].tolist()


@dataclass(frozen=True)
class PenalizedLeastSquaresSolver(Model):
    """Minimizes Σ w·(y − ŷ)² plus each penalty of `path`, by `solve_path`."""

    path: PenaltyPath = field(kw_only=True)
    solve_path: Callable[[StandardizedProblem], PenalizedPath | None] = field(kw_only=True)

    tags = ModelTags(thread_safe=True)

    @property
    def has_exact_loo(self) -> bool:
        """Whether the penalty is the same without any one row, so that `predict_loo` equals the refit."""
        return not (self.path.standardize or self.path.is_per_weight)

    def settings(self, dataset: Dataset) -> list[Setting]:
        return [Setting()] * len(self.path.penalties)

    def fit(self, dataset: Dataset) -> Fit:
        return self._fit_on_design(dataset, Design.learn(dataset, raw=True))

    def _fit_on_design(self, dataset: Dataset, design: Design) -> PenalizedPath:
        path = (
            None
            if dataset.is_wide
            else self._solve_from_products(CrossProducts.from_dataset(dataset, design).full_system)
        )
        path = path or self.solve_path(StandardizedProblem.from_rows(dataset, design, self.path.standardize))
        assert path
        return path

    def _solve_from_products(self, system: NormalEquations) -> PenalizedPath | None:
        problem = StandardizedProblem.from_products(system, self.path.standardize)
        return problem and self.solve_path(problem)

    def shortcut(self, dataset: Dataset, folds: FoldAssignment) -> CrossFit | None:
        return cross_validate_by_knots(
            dataset, folds, partial(self._cross_validate_knot_group, dataset, folds)
        )

    def _cross_validate_knot_group(
        self, dataset: Dataset, folds: FoldAssignment, knot_group: KnotGroup
    ) -> CrossFit:
        """Cross-validate the folds of `knot_group` by the fastest route that applies."""
        design, row_mask = Design.learn(dataset, knot_group.knots, raw=True), knot_group.row_mask
        if (
            not folds.by_row
            and (folds.fold_count <= MAX_PER_FOLD_SYSTEMS or folds.forward)
            and not dataset.is_wide
        ):
            return self._cross_validate_by_fold(
                dataset, folds, CrossProducts.from_dataset(dataset, design, folds), knot_group.test_folds
            )
        full_fit = self._fit_on_design(dataset, design)
        scored_dataset = (
            dataset
            if row_mask is None
            else dataset.transform_blocks(lambda block: block.take(row_mask(block)))
        )
        solve_exactly = partial(self._cross_validate_by_downdating, dataset, folds, full_fit)
        if not folds.by_row:
            return solve_exactly(knot_group.test_folds)
        if not self.has_exact_loo and (
            dataset.row_count <= MAX_EXACT_LOO_ROWS or scored_dataset.row_count <= 32
        ):
            return solve_exactly(scored_dataset.gather().position.tolist())
        loo_shortcut = CrossFit(
            lambda block: full_fit.predict_loo(block)[0],
            "exact",
            full_fit.failures,
            full_fit.warnings,
            full_fit,
        )
        column_count = design.layout.column_count + 2 * len(full_fit.slopes)
        if self.has_exact_loo:
            return declining(
                loo_shortcut,
                self,
                dataset,
                folds,
                scored_dataset.reduce(partial(_find_rows_to_refit, full_fit), column_count=column_count),
            )
        return refine_approximate_loo(
            scored_dataset,
            folds,
            loo_shortcut,
            partial(_predict_with_risk, full_fit),
            solve_exactly,
            3 * column_count,
        )

    def _cross_validate_by_fold(
        self, dataset: Dataset, folds: FoldAssignment, sums: CrossProducts, test_folds: Sequence[int]
    ) -> CrossFit:
        full_fit = self._solve_from_products(sums.full_system)
        paths = sums.solve_folds(self._solve_from_products, folds, test_folds)
        shortcut = replace(
            combine_fold_coefficients(sums.design, folds, test_folds, paths, len(self.path.penalties)),
            fit=full_fit,
        )
        return declining(
            shortcut, self, dataset, folds, [fold for fold in test_folds if fold not in shortcut.fold_fits]
        )

    def _cross_validate_by_downdating(
        self, dataset: Dataset, folds: FoldAssignment, full_fit: PenalizedPath, test_folds: Sequence[int]
    ) -> CrossFit:
        """Solve each of `test_folds` from the full cross-products minus those of its rows."""
        fits: dict[int, Fit] = {}
        if full_fit.problem.system is not None:
            fold_ids = np.array(test_folds)
            test_block = dataset.transform_blocks(
                lambda block: block.take(np.isin(folds.assign(block), fold_ids))
            ).gather()
            matrix = full_fit.problem.scaling.design.get_matrix(test_block)
            for fold, index in iter_groups(folds.assign(test_block)):
                block = test_block.take(index)
                problem = full_fit.problem.remove_rows(matrix.take(index).to_array(), block)
                if path := problem and self.solve_path(problem):
                    fits[fold] = PrecomputedFit(
                        block.position,
                        path.predict(block),
                        path.failures,
                        full_fit.warnings,
                        {},
                        path.selection,
                    )
        fits |= refit(self, dataset, folds, [fold for fold in test_folds if fold not in fits]).fold_fits
        return replace(combine_fold_fits(folds, fits), fit=full_fit)


def _find_rows_to_refit(full_fit: PenalizedPath, block: Block) -> list[int]:
    needs_refit = full_fit.problem.scaling.flag_singleton_rows(block)
    if len(screened_indices := np.flatnonzero(full_fit.screen_high_leverage(block))):
        needs_refit[screened_indices] |= ~(
            full_fit.predict_loo(block.take(screened_indices))[1].min(axis=0) > MIN_LEVERAGE_COMPLEMENT
        )
    return block.position[needs_refit].tolist()


def _predict_with_risk(full_fit: PenalizedPath, block: Block) -> tuple[Array, Array]:
    """Return the leave-one-out predictions and each row's risk.

    Where the path is smooth, the error is about the row's weight fraction times the change in its prediction.
    """
    (predictions, complement), scaling = full_fit.predict_loo(block), full_fit.problem.scaling
    residuals = block.y - predictions
    errors = np.abs(predictions - full_fit.predict(block)) * (
        block.weights / scaling.total_weight
    ) + full_fit.estimate_active_set_error(block, residuals)
    risk = (errors * (errors + 2 * np.abs(residuals))).max(axis=0) * block.weights
    return predictions, np.where(
        scaling.flag_influential_rows(block) | ~(complement.min(axis=0) > MIN_LEVERAGE_COMPLEMENT),
        np.inf,
        risk,
    )
