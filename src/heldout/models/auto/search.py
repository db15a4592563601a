"""Choose the terms of the automatic model on one training set, by alternately fitting and screening."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, islice, product
from math import log, prod

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.data.sources import InMemorySource
from heldout.design.tabulation import retain_blocks
from heldout.families import GAUSSIAN, Family
from heldout.formula.variables import Basis, Term, Variable, get_term_label
from heldout.models.additive.fit import AdditiveFit
from heldout.models.auto.bases import build_shape_basis
from heldout.models.auto.fit import AutoGAMFit, SearchFit, fit_additive_terms
from heldout.models.auto.objective import convert_dataclass
from heldout.models.auto.predictors import MAX_DENSE_LEVELS, Predictor, build_pair_term, is_plain_term
from heldout.models.auto.screening import CandidateTerm, WorkingResiduals
from heldout.models.base import Fit, FitWarning
from heldout.models.irls.fit import GLMFit, add_statistics
from heldout.models.irls.likelihood import Likelihood
from heldout.models.irls.solver import GLMSolver
from heldout.models.subsets.fits import attach_selection
from heldout.models.term_selection import TermSelection
from heldout.numerics import Array

_KNOT_COUNT, _FINE_KNOT_COUNT = 10, 30
_MARGIN_KNOT_COUNTS = (4, 9)
_ROUND_COUNT = 3
# With more predictors, or fewer rows for each, one must be screened in to get a smoothing parameter of its own.
_MAX_SMOOTH_COUNT, _MIN_ROWS_PER_SMOOTH = 25, 10
_MAX_POOLED_COUNT = 600  # with more predictors, those that are not screened in are left out
_MAX_SCREENED_COUNT = 40  # terms in one round
_PAIRED_COUNT_RANGE = (10, 20)  # of the predictors whose pairs are screened; it grows with the rows
_MAX_PAIR_LEVELS, _MAX_TENSOR_SIZE, _MAX_PAIR_CELL_COUNT = 32, 100, 400
_MAIN_THRESHOLD, _PAIR_THRESHOLD = 3.0, 5.0  # in 2·log marginal likelihood, above 2·log(candidates)
_CURVATURE_THRESHOLD = 3.0  # in the same unit, for a smooth to stay one
_MIN_UNEXPLAINED_SHARE = 1e-10
_MAX_TABLE_VALUE_COUNT, _MAX_BLOCK_ROWS = 2e7, 1_000_000
_MIN_SHAPE_EDF = 2
_MIN_EDF = 0.05  # a term with less has been shrunk away
_MAX_DISPERSION = 1.5  # above this, counts are smoothed as quasi-likelihood would


@dataclass(eq=False)
class TermSearch:
    """The state of the search. A key of `terms` is a predictor, or a tuple that starts with the term's kind."""

    dataset: Dataset
    family: Family
    predictors: Sequence[Predictor]
    max_interactions: int
    terms: dict[Hashable, Term] = field(default_factory=dict)
    pooled_terms: dict[Hashable, Term] = field(default_factory=dict)  # for predictors that are not in `terms`
    is_overdispersed: bool = False

    def run(self, warnings: Sequence[FitWarning]) -> Fit:
        """Return the fit on the selected terms, with `warnings` added."""
        count = len(self.predictors)
        if count <= min(_MAX_SMOOTH_COUNT, self.dataset.row_count / _MIN_ROWS_PER_SMOOTH):
            self.terms = {predictor: predictor.build_main_term(_KNOT_COUNT) for predictor in self.predictors}
        else:
            residuals = replace(self._compute_residuals(self._fit()), is_robust=False)
            self._add_terms(residuals, list(self._list_main_candidates()))
            if count <= _MAX_POOLED_COUNT:
                self.pooled_terms = {predictor: predictor.build_main_term(2) for predictor in self.predictors}
        current = self._fit()
        for round_index in range(_ROUND_COUNT):
            if current.fit.failure:
                break
            previous = dict(self.terms), self.is_overdispersed
            residuals = self._compute_residuals(current)
            self.is_overdispersed |= not self.family.has_dispersion and residuals.dispersion > _MAX_DISPERSION
            candidates = [*self._list_main_candidates(), *self._list_pair_candidates(current.fit)]
            if not round_index:
                self._straighten_smooths(current)
            self._add_terms(residuals, candidates)
            if (self.terms, self.is_overdispersed) == previous or (
                updated := self._fit(current.fit)
            ).fit.failure:
                break
            current = updated
        return self._finish(current, warnings)

    def _fit(self, start: GLMFit | None = None) -> SearchFit:
        written_terms = [term for term in self.dataset.formula.terms if not is_plain_term(term)]
        terms = (*written_terms, *(self.pooled_terms | self.terms).values())
        dataset = self.dataset.with_formula(replace(self.dataset.formula, terms=terms))
        if not dataset.formula.has_penalized_terms:
            return SearchFit(GLMSolver(family=self.family).fit(dataset), dataset)
        likelihood = (
            start.likelihood if start else Likelihood.from_family(self.family, len(dataset.schema.classes))
        )
        pooled_terms = [term for key, term in self.pooled_terms.items() if key not in self.terms]
        return fit_additive_terms(
            self._retain_blocks(dataset),
            likelihood,
            pooled_terms,
            start,
            is_overdispersed=self.is_overdispersed,
        )

    def _retain_blocks(self, dataset: Dataset) -> Dataset:
        """Keep all rows in one block, which every fit shares, if the bases at the distinct values fit in memory."""
        block, counts = dataset.gather(), {p.variable.key: p.distinct_count for p in self.predictors}
        value_count = sum(
            (span.stop - span.start) * min(len(block), prod(counts.get(v.key, len(block)) for v in span.term))
            for span in dataset.layout.spans.values()
            if span.numeric
        )
        if value_count > _MAX_TABLE_VALUE_COUNT or len(block) > _MAX_BLOCK_ROWS:
            return retain_blocks(dataset)
        return replace(dataset, source=InMemorySource(block, [block]))

    def _compute_residuals(self, current: SearchFit) -> WorkingResiduals:
        def differentiate(block: Block) -> Array:
            score, curvature, _ = current.fit.likelihood.compute_terms(
                block.y, block.weights, *current.compute_etas(block), fisher=True, exposure=block.exposure
            )
            return np.array([score[0], curvature[0, 0].clip(0)])

        score, curvature = np.hstack(list(current.dataset.map(differentiate)))
        inflation = len(score) / max(len(score) - current.fit.parameter_count, 1)
        min_dispersion = 1e-300 if self.family.has_dispersion else 1.0
        if self.family == GAUSSIAN:  # rounding error is no residual to explain
            min_dispersion += _MIN_UNEXPLAINED_SHARE * float(self.dataset.gather().y.var() * curvature.mean())
        return WorkingResiduals(score, curvature, inflation, min_dispersion)

    def _straighten_smooths(self, current: SearchFit) -> None:
        """Replace each smooth that has little evidence of curvature with its line, which costs less variance."""
        for predictor in self.predictors:
            term = self.terms.get(predictor)
            if (
                term
                and term[0].basis.size > 1
                and current.compute_curvature_gain(term) < _CURVATURE_THRESHOLD
            ):
                self.terms[predictor] = predictor.build_main_term(2)

    def _add_terms(self, residuals: WorkingResiduals, candidates: Sequence[CandidateTerm]) -> None:
        """Add the candidates that `residuals` support."""

        def is_allowed(candidate: CandidateTerm) -> bool:
            if len(candidate.bins) == 2:
                return self._count_interactions() < self.max_interactions
            if not candidate.forms[0][0].basis.is_binned:
                return True
            terms = self.pooled_terms | self.terms | {candidate.key: candidate.forms[0]}
            level_counts = [self._count_levels(term[0]) for term in terms.values()]
            return sum(level_counts) - max(level_counts) <= MAX_DENSE_LEVELS

        for candidate, term in islice(residuals.select_terms(candidates, is_allowed), _MAX_SCREENED_COUNT):
            self.terms[candidate.key] = term

    def _count_levels(self, variable: Variable) -> int:
        return (
            variable.basis.size
            if variable.basis.is_binned
            else len(self.dataset.schema.levels.get(variable.key, ()))
        )

    def _count_interactions(self) -> int:
        return sum(len(term) == 2 for term in self.terms.values())

    def _list_main_candidates(self) -> Iterator[CandidateTerm]:
        """Yield for each predictor its main effect if that is absent, and otherwise its next refinement."""
        threshold = _MAIN_THRESHOLD + 2 * log(max(len(self.predictors), 1))
        row_count = self.dataset.row_count
        for predictor in self.predictors:
            size = self.terms[predictor][0].basis.size if predictor in self.terms else 0
            knot_counts = [2]
            if size or len(self.predictors) < row_count:  # in a wide table, a column enters as a line
                knot_counts += [_KNOT_COUNT, _FINE_KNOT_COUNT][: 1 + (row_count >= 10 * _FINE_KNOT_COUNT)]
            forms = {term[0].basis.size: term for term in map(predictor.build_main_term, knot_counts)}
            if larger_forms := [term for form_size, term in forms.items() if form_size > size]:
                yield CandidateTerm(predictor, larger_forms, [predictor.bins], threshold)
            if size and len(predictor.common_values) > 2 and (key := ("values", predictor)) not in self.terms:
                yield CandidateTerm(key, [predictor.build_value_term()], [predictor.bins], threshold)

    def _list_pair_candidates(self, fit: GLMFit) -> Iterator[CandidateTerm]:
        """Yield the absent interactions among the predictors whose main effects have most degrees of freedom."""
        if self._count_interactions() >= self.max_interactions or not isinstance(fit, AdditiveFit):
            return
        edf = {
            predictor: fit.edf[get_term_label(term)]
            for predictor in self.predictors
            if (term := self.terms.get(predictor) or self.pooled_terms.get(predictor))
            and (not predictor.level_count or predictor.distinct_count <= _MAX_PAIR_LEVELS)
        }
        leaders = sorted(edf, key=lambda predictor: (predictor not in self.terms, -edf[predictor]))
        leaders = leaders[: int(np.clip(self.dataset.row_count**0.5 / 2, *_PAIRED_COUNT_RANGE))]
        margins = {
            predictor: self._build_margins(predictor, fit) for predictor in edf if predictor in leaders
        }
        pairs = list(combinations(sorted(margins, key=lambda predictor: predictor.level_count > 0), 2))
        for pair in (pair for pair in pairs if ("pair", *pair) not in self.terms):
            level_counts = [predictor.distinct_count for predictor in pair if predictor.level_count]
            max_size = (_MAX_PAIR_CELL_COUNT if len(level_counts) == 2 else _MAX_TENSOR_SIZE) / prod(
                level_counts
            )
            forms = [
                build_pair_term(pair, bases)
                for bases in product(*map(margins.__getitem__, pair))
                if bases[0].size * bases[1].size <= max_size
            ]
            if forms:
                threshold = _PAIR_THRESHOLD + 2 * log(len(pairs))
                yield CandidateTerm(("pair", *pair), forms, [p.pair_bins for p in pair], threshold)

    def _build_margins(self, predictor: Predictor, fit: AdditiveFit) -> list[Basis]:
        """Return the alternative sides of an interaction: splines, and the shape of a curved main effect."""
        margins = list(
            {basis.size: basis for basis in map(predictor.build_margin, _MARGIN_KNOT_COUNTS)}.values()
        )
        term = self.terms.get(predictor)
        if term and term[0].basis.size > 1 and fit.edf[get_term_label(term)] > _MIN_SHAPE_EDF:
            values = fit.coefficients.design.layout.spans[term].get_view(fit.coefficients.values[0])
            margins.append(build_shape_basis(predictor.quantiles, term[0].basis, values))
        return margins

    def _finish(self, current: SearchFit, warnings: Sequence[FitWarning]) -> Fit:
        fit = replace(current.fit, fit_warnings=[*warnings, *current.fit.fit_warnings])
        edf = fit.edf if isinstance(fit, AdditiveFit) else {}
        labels = [get_term_label(term) for term in current.dataset.formula.terms]
        selected = TermSelection(labels, np.array([[edf.get(label, 1) > _MIN_EDF for label in labels]], bool))
        if not isinstance(fit, AdditiveFit):
            return attach_selection(fit, selected)
        # The deviance enters AIC, as an unpenalized fit's does.
        fit = add_statistics(current.dataset, [replace(fit, penalized=False)], current.predict)[0]
        return convert_dataclass(fit, AutoGAMFit, penalized=True, selected=selected)
