"""A fitted additive model, with its effective degrees of freedom and Bayesian covariance."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from heldout.data.column_layout import ColumnLayout
from heldout.data.dataset import Dataset
from heldout.design.aliasing import resolve_aliasing
from heldout.design.coefficients import Coefficients
from heldout.formula.variables import get_term_label
from heldout.messages import format_list
from heldout.models.additive.objective import AdditiveObjective
from heldout.models.additive.problem import AdditiveProblem
from heldout.models.base import Estimates, Failure, FitWarning
from heldout.models.irls.fit import GLMFit, make_limit_warnings
from heldout.models.irls.newton import NewtonResult
from heldout.models.least_squares.normal_equations import make_design_warnings
from heldout.numerics import Array
from heldout.numerics.linalg.bordered import BorderedMatrix
from heldout.numerics.linalg.factorization import factorize_gram

SEPARATION_WARNING = (
    "Separation: in some training rows the response is predicted almost perfectly through {}, so the effects "
    "there are extreme. Use fewer knots or levels, or re() in place of a factor."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class AdditiveFit(GLMFit):
    """A GLM fit whose penalized terms have REML smoothing parameters."""

    edf: dict[str, float]  # by penalized term
    inverse_hessian: BorderedMatrix | None  # of the penalized deviance / 2; None where it is not retained
    scale: float  # the dispersion that REML used: 1 for counts

    @property
    def covariance(self) -> BorderedMatrix | None:
        """The Bayesian covariance of `coefficients.values`, without those between a wide `re` term's levels."""
        if self.inverse_hessian is None:
            return None
        dispersion = self.dispersion if self.dispersion and self.scale != 1 else self.scale
        return BorderedMatrix(
            dispersion * self.inverse_hessian.panel, dispersion * self.inverse_hessian.diagonal
        )

    def with_statistics(self, dataset: Dataset) -> Self:
        # The deviance enters AIC, as an unpenalized fit's does.
        return replace(GLMFit.with_statistics(replace(self, penalized=False), dataset), penalized=True)

    def get_estimates(self, candidate: int) -> Estimates:
        estimates = super().get_estimates(candidate)
        return estimates if self.failure else estimates._replace(family=self.likelihood.family, edf=self.edf)


def build_additive_fit(
    problem: AdditiveProblem, solution: NewtonResult, classes: tuple[str, ...]
) -> AdditiveFit:
    """Convert `solution` to a fit, with its warnings and any failure."""
    objective, level_weights = solution.objective, problem.sums.level_weights
    assert isinstance(objective, AdditiveObjective)
    design, layout, state = objective.design.to_design(), objective.design.layout, objective.state
    limit = sum(objective.limit_directions, 0 * solution.values)
    dropped = np.setdiff1d(problem.parametric_columns, np.append(objective.columns, np.flatnonzero(limit)))
    coefficients = Coefficients(design, solution.values, problem.finite_level_weights)
    if len(dropped) and state:
        coefficients = replace(
            coefficients, dealiased_values=_resolve_aliases(coefficients, state.hessian, objective)
        )
    absent_levels = replace(coefficients, level_weights=level_weights).list_absent_levels()
    warnings = make_design_warnings(design, dropped, absent_levels)
    if objective.limit_directions:
        warnings += make_limit_warnings(design, objective.likelihood, limit)
    warnings += [FitWarning(SEPARATION_WARNING, label) for label in _list_separating_terms(objective)]
    column_edf = _compute_column_edf(objective)
    # A smooth's coefficients belong to a rotated basis, and mean nothing alone.
    is_reported = ~layout.penalized_mask | layout.indicator_mask
    columns = layout.select_columns({variable: weights > 0 for variable, weights in level_weights.items()})
    zero_weights = {variable: 0 * weights for variable, weights in level_weights.items()}
    return AdditiveFit(
        likelihood=objective.likelihood,
        coefficients=coefficients,
        limit_directions=[
            Coefficients(design, direction, zero_weights) for direction in objective.limit_directions
        ],
        level_weights=level_weights,
        columns=columns[is_reported[columns]],
        estimated_indices=np.union1d(objective.columns, np.flatnonzero(layout.penalized_mask)),
        parameter_count=float(column_edf.sum() + np.count_nonzero(limit)),
        classes=classes,
        fit_warnings=warnings,
        failure=_find_failure(objective, solution),
        penalized=True,
        edf={
            get_term_label(span.term): float(column_edf[span.start : span.stop].sum())
            for span in layout.penalized_spans
        },
        inverse_hessian=state.point.factor.inverse if state else None,
        scale=state.dispersion if state else 1.0,
    )


def _compute_column_edf(objective: AdditiveObjective) -> Array:
    """Return the diagonal of (H + S)⁻¹H, less what the active monotonicity constraints remove."""
    if (state := objective.state) is None:
        return np.zeros(objective.design.layout.column_count)
    variances = state.point.factor.inverse.get_full_diagonal()
    edf = (variances > 0) - variances * objective.penalty.l2_weights
    for direction in state.point.factor.project(state.point.values, objective.constraints)[1]:
        edf -= direction * state.hessian.multiply(direction)
    return edf.clip(0)


def _list_separating_terms(objective: AdditiveObjective) -> list[str]:
    """Return the terms that only the ridge, or the lower bound of a strength, keeps finite."""
    ridge, state = objective.penalty.blocks[-1], objective.state
    if state is None or not any(objective.likelihood.infinite_bounds):
        return []
    is_separating = ridge * state.point.factor.inverse.get_full_diagonal() > 1e-3
    # A column whose curvature has not vanished is collinear, not separating.
    is_separating &= state.hessian.get_full_diagonal() < 0.5 * objective.column_scales**2
    is_unbounded = state.point.log_strengths <= objective.strength_range.lower
    is_separating |= objective.penalty.blocks[:-1][is_unbounded].sum(axis=0) > 0
    spans = objective.design.layout.spans
    return [
        get_term_label(term) for term, span in spans.items() if is_separating[span.start : span.stop].any()
    ]


def _find_failure(objective: AdditiveObjective, solution: NewtonResult) -> Failure | None:
    if reason := objective.design.describe_rank_deficiency():
        return Failure("undefined", reason)
    if objective.likelihood.family.has_dispersion and objective.row_count <= objective.unpenalized_count:
        return Failure(
            "undefined",
            f"REML needs more training rows than the {objective.unpenalized_count} unpenalized coefficients, and "
            f"there are {objective.row_count}. Use fewer terms.",
        )
    if solution.factor is not None:
        return None
    layout = objective.design.layout
    changes = np.nan_to_num(np.abs(solution.last_step[0] * objective.column_scales))
    term_changes = {
        get_term_label(term): changes[span.start : span.stop].max() for term, span in layout.spans.items()
    }
    labels = [label for label, change in term_changes.items() if change >= 0.1 * max(term_changes.values())]
    return Failure(
        "failed",
        f"the fit and its smoothing parameters did not converge, moving most in {format_list(labels)}. "
        "Simplify those terms, or try another link.",
    )


def _resolve_aliases(
    coefficients: Coefficients, hessian: BorderedMatrix, objective: AdditiveObjective
) -> Array:
    """Return the values with the aliasing among the unpenalized terms resolved, as a GLM's is."""
    layout, values = coefficients.design.layout, coefficients.values.copy()
    terms = tuple(term for term in layout.formula.terms if not term[0].basis.is_penalized)
    parametric_layout = ColumnLayout(replace(layout.formula, terms=terms), layout.levels)
    columns = np.flatnonzero(~layout.penalized_mask)  # in the order of `parametric_layout`
    gram = hessian.panel[np.ix_(columns, columns)]
    factor = factorize_gram(gram, np.flatnonzero(np.isin(columns, objective.columns)))
    values[:, columns] = resolve_aliasing(
        values[:, columns], parametric_layout, gram, factor, coefficients.level_weights, columns[:0], None
    )
    return values
