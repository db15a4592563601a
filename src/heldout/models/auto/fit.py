"""Fit one set of the automatic model's terms with the additive solver."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.coefficients import Coefficients
from heldout.design.penalty import Penalty
from heldout.formula.variables import Term
from heldout.models.additive.fit import AdditiveFit, build_additive_fit
from heldout.models.additive.objective import AdditiveObjective
from heldout.models.additive.problem import AdditiveProblem
from heldout.models.auto.bases import CurveBasis
from heldout.models.auto.objective import CoarseObjective, convert_dataclass
from heldout.models.irls.fit import GLMFit
from heldout.models.irls.likelihood import Likelihood
from heldout.models.irls.newton import NewtonResult, minimize_newton
from heldout.models.subsets.fits import SelectedFit
from heldout.numerics import Array

_TOLERANCE = 1e-2  # in the linear predictor, relative to its size unless the link is a log or a logit
_IDENTITY_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class AutoGAMFit(SelectedFit, AdditiveFit):
    """An additive fit on the terms that the search selected."""


@dataclass(frozen=True, eq=False)
class SearchFit:
    """A fit during the search. Its `objective`, which a fit without penalized terms lacks, holds tabulated bases."""

    fit: GLMFit
    dataset: Dataset
    objective: AdditiveObjective | None = None

    def compute_etas(self, block: Block) -> tuple[Array, list[Array]]:
        """Return the linear predictor of a block of `dataset`, and that of each limit direction."""
        coefficients = self.fit.coefficients
        if self.objective:
            return self.objective.compute_etas(block, coefficients.values)
        return coefficients.predict(block), [
            limit.predict(block, offset=False) for limit in self.fit.limit_directions
        ]

    def predict(self, block: Block) -> Array:
        return self.fit.likelihood.compute_mean(*self.compute_etas(block))[None]

    def compute_curvature_gain(self, term: Term) -> float:
        """Return 2·log of the Bayes factor of the smooth `term` over its line, by the Savage-Dickey ratio."""
        assert self.objective and self.objective.state
        state, span = self.objective.state, self.objective.design.layout.spans[term]
        columns = slice(span.start + 1, span.stop)
        roots = np.sqrt(self.objective.penalty.l2_weights[columns])
        covariance = state.point.factor.inverse.panel[columns, columns] * np.outer(roots, roots)
        values = state.point.values[columns] * roots
        wald = values @ np.linalg.lstsq(covariance, values)[0] / state.dispersion
        return float(wald + np.linalg.slogdet(covariance)[1])


class _SearchProblem(AdditiveProblem):
    def solve_from(self, dataset: Dataset, start: Coefficients) -> NewtonResult:
        """Minimize from the coefficients of the terms that `start` shares with this problem."""
        layout, start_spans = self.objective.design.layout, start.design.layout.spans
        values = np.zeros((1, layout.column_count))
        values[:, 0] = start.values[:, 0]
        for term in layout.spans.keys() & start_spans.keys():
            layout.spans[term].get_view(values)[...] = start_spans[term].get_view(start.values)
        derivatives = self.objective.compute_derivatives(dataset, values)
        if np.isfinite(derivatives.objective):
            solution = minimize_newton(
                dataset, self._select_columns(derivatives), values, start_derivatives=derivatives
            )
            if solution.factor is not None:
                return solution
        return AdditiveProblem(replace(self.objective, samples_rows=False), self.sums).solve(dataset)  # type: ignore[call-arg]


def fit_additive_terms(
    dataset: Dataset,
    likelihood: Likelihood,
    pooled_terms: Collection[Term],
    start: GLMFit | None,
    *,
    is_overdispersed: bool,
) -> SearchFit:
    """Fit the formula of `dataset`. The `pooled_terms` share one smoothing parameter, as in ridge regression."""
    problem = AdditiveProblem.from_dataset(dataset, likelihood)
    objective = convert_dataclass(
        problem.objective,
        CoarseObjective,
        penalty=_regroup_penalty(problem.objective, pooled_terms),
        tolerance=_TOLERANCE if problem.objective.is_scale_free else _IDENTITY_TOLERANCE,
        is_quasi=problem.objective.is_quasi or is_overdispersed,
        samples_rows=bool(
            dataset.layout.penalized_mask[1:].all()
        ),  # a sample may miss a rare unpenalized level
    )
    problem = _SearchProblem(objective, problem.sums)
    solution = problem.solve_from(dataset, start.coefficients) if start else problem.solve(dataset)
    solved = solution.objective
    assert isinstance(solved, AdditiveObjective)
    if solution.factor:
        solution = solution._replace(objective=solved.with_expected_hessian(dataset, solution.values))
    return SearchFit(build_additive_fit(problem, solution, dataset.schema.classes), dataset, solved)


def _regroup_penalty(objective: AdditiveObjective, pooled_terms: Collection[Term]) -> Penalty:
    """Return the penalty with one block for each slope, one for each interaction and one for the pooled terms."""
    layout, blocks = objective.design.layout, objective.penalty.blocks
    is_pooled, columns = np.zeros(layout.column_count, bool), np.arange(layout.column_count)
    for span in map(layout.spans.__getitem__, pooled_terms):
        is_pooled[span.start : span.stop] = True
    masks = [is_pooled] + [
        (columns == span.start) & ~is_pooled
        for span in layout.penalized_spans
        if isinstance(span.term[0].basis, CurveBasis)
    ]
    blocks = np.vstack([masks, blocks * ~np.any(masks, axis=0)])
    blocks = np.array(list({block.tobytes(): block for block in blocks if block.any()}.values()))
    return Penalty(blocks, np.zeros(len(blocks)))
