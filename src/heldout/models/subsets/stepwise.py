"""Stepwise search over whole terms, for several training sets at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.design import Design
from heldout.design.knots import Knots, get_knot_variables
from heldout.families import GAUSSIAN, Family
from heldout.formula.variables import Term, get_term_label
from heldout.models.base import CrossFit, Fit, Model
from heldout.models.irls.dispersion import compute_fit_sums
from heldout.models.irls.fit import GLMFit
from heldout.models.irls.folds import cache_design
from heldout.models.knot_groups import KnotGroup, cross_validate_by_knots
from heldout.models.least_squares.normal_equations import subtract_offset
from heldout.models.refit import combine_fold_fits
from heldout.models.subsets.batches import ALL_ROWS, solve_training_sets
from heldout.models.subsets.fits import add_dispersion, attach_selection
from heldout.models.subsets.screening import MoveScreen
from heldout.models.subsets.submodels import Submodel, SubmodelSolver, find_marginal_terms
from heldout.models.term_selection import TermSelection
from heldout.numerics import Array
from heldout.parallel.progress import show_progress
from heldout.splits import FoldAssignment

Terms: TypeAlias = frozenset[Term]

_MIN_IMPROVEMENT = 1e-7  # in the criterion, as in R
_SCREENING_MARGIN = 1e-3  # exceeds the rounding error of an exact bound
_MIN_RELATIVE_RSS = 1e-11  # cross-products cannot resolve less


@dataclass(frozen=True)
class StepwiseSolver(Model):
    """Fits `family` on the terms that a stepwise search by `criterion` selects."""

    family: Family = field(kw_only=True)
    criterion: str = field(kw_only=True)

    def fit(self, dataset: Dataset) -> Fit:
        return add_dispersion(
            self._search(cache_design(dataset), None, ALL_ROWS, ALL_ROWS.test_folds)[1], dataset
        )

    def shortcut(self, dataset: Dataset, folds: FoldAssignment) -> CrossFit | None:
        if folds.by_row and get_knot_variables(dataset.formula):
            return None
        search = partial(self._search, cache_design(dataset, folds))

        def cross_validate_group(knot_group: KnotGroup) -> CrossFit:
            fits, full_fit = solve_training_sets(search, dataset, folds, knot_group)
            return replace(combine_fold_fits(folds, fits), fit=full_fit and add_dispersion(full_fit, dataset))

        return cross_validate_by_knots(dataset, folds, cross_validate_group)

    def _search(
        self, dataset: Dataset, knots: Knots | None, folds: FoldAssignment, test_folds: Sequence[int]
    ) -> dict[int, Fit]:
        solver = SubmodelSolver(dataset, Design.learn(dataset, knots), self.family, folds, test_folds)
        terms = dataset.formula.terms
        labels = [get_term_label(term) for term in terms]
        return {
            fold: attach_selection(
                state.submodel.fit, TermSelection(labels, np.array([[t in state.terms for t in terms]]))
            )
            for fold, state in _Search(solver, self.criterion).run().items()
        }


class _State(NamedTuple):
    """One model of a search."""

    terms: Terms
    submodel: Submodel
    deviance: float
    dispersion: float  # Pearson's for the Gamma and inverse Gaussian families, and otherwise 1
    parameter_count: float
    criterion: float  # up to a constant; infinite if the fit failed or is saturated


@dataclass(frozen=True, eq=False)
class _Search:
    """The searches of all training sets. Those that are at the same model take their next step together."""

    solver: SubmodelSolver
    criterion: str

    def run(self) -> dict[int, _State]:
        """Return the model at which each training set's search stops."""
        test_folds, term_count = self.solver.test_folds, len(self.solver.design.layout.spans)
        states = self._evaluate(frozenset(), self.solver.fit_from_first(()))
        active_folds = list(test_folds)
        with show_progress(len(test_folds) * term_count) as report_progress:
            while active_folds:
                terms = min((states[fold].terms for fold in active_folds), key=len)
                group = {fold: states[fold] for fold in active_folds if states[fold].terms == terms}
                for fold, choice in self._step(terms, group).items():
                    if choice is None or not _is_progress(group[fold], choice):
                        active_folds.remove(fold)
                    states[fold] = choice or group[fold]
                remaining_count = sum(term_count - len(states[fold].terms) for fold in active_folds)
                report_progress(len(test_folds) * term_count - remaining_count)
        return states

    def _step(self, terms: Terms, states: Mapping[int, _State]) -> dict[int, _State | None]:
        """Return each fold's best neighbour of `terms`, or None if none is better.

        Neighbours are fitted in order of a lower bound on their change in criterion, until no other can be best.
        """
        moves = self._list_moves(terms)
        origins = self.solver.approximate({fold: state.submodel for fold, state in states.items()})
        bounds = {}
        for fold, state in states.items():
            changes = self._screen.bound_changes(self.solver.systems[fold], origins[fold], terms, moves)
            bounds[fold] = np.fmax(self._compute_change(fold, state, *changes), -np.inf)
        neighbors: dict[int, dict[int, tuple[float, _State]]] = {fold: {} for fold in states}
        lowest = dict.fromkeys(states, 0.0)
        while pending := [fold for fold in states if bounds[fold].min() < lowest[fold] + _SCREENING_MARGIN]:
            index = int(bounds[pending[0]].argmin())
            test_folds = [fold for fold in pending if bounds[fold].argmin() == index]
            new_terms = terms ^ {moves[index]}
            submodels = self.solver.fit(new_terms, {fold: origins[fold] for fold in test_folds})
            for fold, new in self._evaluate(new_terms, submodels).items():
                bounds[fold][index], old = np.inf, states[fold]
                parameter_change = new.parameter_count - old.parameter_count
                if np.isfinite(new.criterion) and (parameter_change or new_terms < terms):
                    change = float(
                        self._compute_change(fold, old, new.deviance - old.deviance, parameter_change)
                    )
                    if self.solver.family.theta is not None:  # deviances at different θ do not compare
                        change = new.criterion - old.criterion
                    # A term that the others make redundant is dropped first.
                    neighbors[fold][index] = (change if parameter_change else -np.inf), new
                    lowest[fold] = min(lowest[fold], change)
        return {fold: _choose_neighbor(neighbors[fold]) for fold in states}

    def _list_moves(self, terms: Terms) -> list[Term]:
        """Return the terms that can be dropped and then those that can be added, respecting marginality."""
        required = {marginal for term in terms for marginal in self._marginal_terms[term]}
        drops = [term for term in self._marginal_terms if term in terms and term not in required]
        return drops + [
            term
            for term, marginals in self._marginal_terms.items()
            if term not in terms and marginals <= terms
        ]

    @cached_property
    def _marginal_terms(self) -> dict[Term, set[Term]]:
        return find_marginal_terms(self.solver.design.layout.formula)

    @cached_property
    def _screen(self) -> MoveScreen:
        return MoveScreen(self.solver.dataset, self.solver.design, is_exact=self.solver.family == GAUSSIAN)

    @cached_property
    def _training_sums(self) -> Array:
        """Each fold's training row count, and its Σ w·(y − offset − center)² for least squares."""
        design, folds = self.solver.design, self.solver.folds
        center = self.solver.systems[self.solver.test_folds[0]].center

        def kernel(block: Block) -> Array:
            squares = block.weights * (subtract_offset(design, block) - center) ** 2
            return np.array(
                [np.bincount(folds.assign(block), z, folds.fold_count) for z in (None, squares)]
            ).T

        return folds.sum_training_folds(self.solver.dataset.reduce(kernel))

    def _get_penalty(self, fold: int) -> float:
        return 2.0 if self.criterion == "aic" else float(np.log(self._training_sums[fold, 0]))

    def _compute_change(
        self, fold: int, state: _State, deviance_change: Array | float, parameter_change: Array | float
    ) -> Array:
        """Return the change in criterion by which R's add1 and drop1 rank a move: a dispersion is held fixed."""
        change = np.divide(deviance_change, state.dispersion)
        if self.solver.family.power == 0:
            change = self._training_sums[fold, 0] * np.log1p(np.maximum(change / state.deviance, -1))
        return change + self._get_penalty(fold) * parameter_change

    def _evaluate(self, terms: Terms, submodels: Mapping[int, Submodel]) -> dict[int, _State]:
        states, sums = {}, self._compute_fit_sums(submodels)
        for fold, submodel in submodels.items():
            fit, (row_count, total_squares), (deviance, pearson_sum) = (
                submodel.fit,
                self._training_sums[fold],
                sums[fold],
            )
            parameter_count = fit.parameter_count if isinstance(fit, GLMFit) else int(fit.ranks[0])
            family = _get_family(fit)
            if family.power == 0:
                deviance = max(deviance, _MIN_RELATIVE_RSS * total_squares, 1e-300)
            dispersion = pearson_sum / (row_count - parameter_count) if _holds_dispersion(family) else 1.0
            criterion = (
                self._compute_fit_term(fold, family, deviance) + self._get_penalty(fold) * parameter_count
            )
            if fit.failures or parameter_count >= row_count or not np.isfinite(criterion):
                criterion = np.inf
            states[fold] = _State(terms, submodel, deviance, dispersion, parameter_count, criterion)
        return states

    def _compute_fit_sums(self, submodels: Mapping[int, Submodel]) -> dict[int, tuple[float, float]]:
        """Return each training deviance and Pearson's χ²: from cross-products for least squares, else in one pass."""
        sums, solver = {}, self.solver
        for fold, submodel in submodels.items():
            if solver.family == GAUSSIAN and submodel.values is not None:
                system = solver.systems[fold]
                explained = submodel.values @ system.target - system.center * system.target[0]
                sums[fold] = self._training_sums[fold, 1] - explained, np.nan
        if fits := {fold: submodel.fit for fold, submodel in submodels.items() if fold not in sums}:
            kernel = partial(_sum_deviances, solver.folds, fits)
            sums |= zip(
                fits,
                solver.dataset.reduce(kernel, column_count=solver.design.dense_column_count),
                strict=True,
            )
        return sums

    def _compute_fit_term(self, fold: int, family: Family, deviance: float) -> float:
        """Return −2 log-likelihood up to a constant, with the dispersion at deviance / n as in R."""
        row_count, folds = self._training_sums[fold, 0], self.solver.folds
        if family.power != 2 and family.theta is None:
            return float(row_count * np.log(deviance)) if family.has_dispersion else deviance
        dispersion = deviance / row_count if family.has_dispersion else 1.0

        def kernel(block: Block) -> Array:
            block = block.take_lazily(np.flatnonzero(folds.is_training(folds.assign(block), fold)))
            return family.compute_saturated_loglik(block.y, block.w, block.exposure, np.array([dispersion]))

        return deviance / dispersion - 2 * float(self.solver.dataset.reduce(kernel)[0])


def _get_family(fit: Fit) -> Family:
    return fit.likelihood.family if isinstance(fit, GLMFit) else GAUSSIAN


def _holds_dispersion(family: Family) -> bool:
    return family.has_dispersion and family.power != 0


def _sum_deviances(folds: FoldAssignment, fits: Mapping[int, Fit], block: Block) -> Array:
    """Return each fit's deviance on its training rows in `block` and, where a search needs it, Pearson's χ²."""
    sums, fold_ids = np.zeros((len(fits), 2)), folds.assign(block)
    for fit_sums, (fold, fit) in zip(sums, fits.items(), strict=True):
        family, is_training, mean = _get_family(fit), folds.is_training(fold_ids, fold), fit.predict(block)[0]
        if family.theta is not None or _holds_dispersion(family):
            row_indices = np.flatnonzero(is_training)
            fit_sums[:] = compute_fit_sums(block.take_lazily(row_indices), family, mean[row_indices], True)[
                [2, 0]
            ]
        else:
            fit_sums[0] = np.where(is_training, family.deviance(block.y, mean), 0) @ block.weights
    return sums


def _choose_neighbor(neighbors: Mapping[int, tuple[float, _State]]) -> _State | None:
    """Return the first of `neighbors` with the lowest change in criterion, or None if none lowers it."""
    lowest = min((change for change, _ in neighbors.values()), default=0.0)
    if lowest > -_MIN_IMPROVEMENT:
        return None
    return neighbors[min(i for i, (change, _) in neighbors.items() if change <= lowest + _MIN_IMPROVEMENT)][1]


def _is_progress(old: _State, new: _State) -> bool:
    """Return whether to search on. A move that is ranked at a fixed dispersion may fail to lower the criterion."""
    return new.criterion < old.criterion or new.parameter_count == old.parameter_count
