"""Exact lasso and elastic net paths by a warm-started active-set method.

Coordinate descent is only approximate, and converges slowly on collinear columns.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from heldout.numerics import Array
from heldout.numerics.linalg.quadratic import FactoredProblem, GramProblem

_ENTRY_TOL = 1e-11  # relative margin by which a gradient must exceed the penalty to enter
_JITTER = 1e-12


class _ActiveSetSolver:
    """Solver for G + ridge·I on the active columns that reuses the unchanged part of its Cholesky factor."""

    def __init__(self, problem: GramProblem | FactoredProblem) -> None:
        self.problem, self.active, self.ridge = problem, np.zeros(0, np.intp), 0.0
        self.upper, self.is_singular = np.zeros((0, 0)), False

    def solve(self, active: Array, ridge: float, rhs: Array) -> Array:
        """Solve (G + `ridge`·I)·β = `rhs` on the `active` columns."""
        prefix_size = min(len(active), len(self.active)) if ridge == self.ridge and len(active) > 40 else 0
        if prefix_size:
            prefix_size = int(np.append(active[:prefix_size] != self.active[:prefix_size], True).argmax())
        upper = np.empty((len(active), len(active)), order="F")
        prefix_factor = self.upper[:prefix_size, :prefix_size]
        upper[:prefix_size, :prefix_size] = prefix_factor
        if prefix_size < len(active):
            block = self.problem.get_submatrix(active[prefix_size:], active)
            schur_complement = block[:, prefix_size:]
            diagonal = schur_complement.diagonal() + ridge
            if ridge:
                np.fill_diagonal(schur_complement, diagonal)
            if prefix_size:
                upper[:prefix_size, prefix_size:] = cross_block = lapack.dtrtrs(
                    prefix_factor, block[:, :prefix_size].T, trans=1
                )[0]
                schur_complement = schur_complement - cross_block.T @ cross_block
            factor, lapack_info = lapack.dpotrf(schur_complement)
            # With jitter, collinear columns move along their null direction until a sign changes.
            jitter = _JITTER
            while lapack_info or not (factor.diagonal() ** 2 > _JITTER / 2 * diagonal).all():
                factor, lapack_info = lapack.dpotrf(schur_complement + np.diag(jitter * diagonal))
                if (jitter := 10 * jitter) > 1:
                    raise FloatingPointError("the cross-products are not finite")
            upper[prefix_size:, prefix_size:], self.is_singular = factor, jitter > _JITTER
        self.active, self.ridge, self.upper = active, ridge, upper
        return lapack.dpotrs(upper, rhs)[0]


class _ActiveSet(NamedTuple):
    """Active columns and their signs. The minimizer on them is path_terms[0] − l1_penalty·path_terms[1]."""

    active: Array
    signs: Array
    path_terms: Array

    def compute_slopes(self, l1_penalty: float) -> Array:
        return self.path_terms[0] - l1_penalty * self.path_terms[1]

    def compute_gain(self, target: Array, l1_penalty: float) -> float:
        """Return twice the decrease in the objective from zero slopes to this minimizer."""
        return float(np.dot(target[self.active] - l1_penalty * self.signs, self.compute_slopes(l1_penalty)))


def solve_lasso_path(
    problem: GramProblem | FactoredProblem,
    l1_penalties: Array,
    l2_penalties: Array,
    start: Array | None = None,
) -> Array:
    """Minimize βᵀGβ/2 − tᵀβ + λ₁·‖β‖₁ + λ₂·‖β‖²/2 for every pair from `l1_penalties` and `l2_penalties`.

    The result has shape (penalties, columns). It is NaN where rounding error prevents convergence. The
    search begins at the slopes `start`, or at zero.
    """
    order, target = np.argsort(-l1_penalties, kind="stable"), problem.target
    l1_penalties = l1_penalties[order]
    l2_penalties = l2_penalties[order]
    path = np.zeros((len(order), len(target)))
    column_norms, solver = np.sqrt(problem.get_diagonal()), _ActiveSetSolver(problem)
    tolerance = _ENTRY_TOL * column_norms * np.abs(target / column_norms).max(initial=0)
    lookahead = 1 + 4000 // (1 + len(target))
    active_set, index, gain = _ActiveSet(np.zeros(0, np.intp), np.zeros(0), np.zeros((2, 0))), 0, -np.inf
    if start is not None:
        active = np.flatnonzero(start)
        active_set = _minimize_on_active_set(
            solver, active, start[active], np.sign(start[active]), l1_penalties[0], l2_penalties[0], False
        )
    for _ in range(100 * (len(order) + len(target))):
        # For fixed signs, slopes and gradients are linear in the L1 penalty, so solve many at once.
        next_penalties = l1_penalties[index : index + (1 if l2_penalties[index] else lookahead), None]
        path_terms = np.zeros((2, len(target)))
        path_terms[:, active_set.active] = active_set.path_terms
        at_zero, gradient_rates = problem.multiply_gram(path_terms)
        slopes = path_terms[0] - next_penalties * path_terms[1]
        gradients = (target - at_zero) + next_penalties * gradient_rates
        excess = np.abs(gradients) - tolerance - next_penalties
        excess[:, active_set.active] = -slopes[:, active_set.active] * active_set.signs
        violates_kkt = (excess > 0).any(axis=1)
        solved_count = int(violates_kkt.argmax()) if violates_kkt.any() else len(violates_kkt)
        path[order[index : index + solved_count]], index = slopes[:solved_count], index + solved_count
        if index == len(order):
            return path
        values, gain = slopes[max(solved_count - 1, 0), active_set.active], -np.inf if solved_count else gain
        gradient = gradients[min(solved_count, len(next_penalties) - 1)]
        excess = np.abs(gradient) - tolerance - l1_penalties[index]
        excess[active_set.active] = 0
        entering = (excess > 0).nonzero()[0]
        entering = entering[(-excess[entering]).argsort(kind="stable")[: 8 + len(values) // 4]]
        active = np.concatenate([active_set.active, entering])
        signs = np.concatenate([active_set.signs, np.sign(gradient[entering])])
        values = np.concatenate([values, np.zeros(len(entering))])
        descend = partial(
            _minimize_on_active_set, solver, active, values, signs, l1_penalties[index], l2_penalties[index]
        )
        active_set = descend(drop_all=True)
        if not (new_gain := active_set.compute_gain(target, l1_penalties[index])) > gain:
            active_set = descend(drop_all=False)
            new_gain = active_set.compute_gain(target, l1_penalties[index])
        gain = new_gain
    path[order[index:]] = np.nan
    return path


def _minimize_on_active_set(
    solver: _ActiveSetSolver,
    active: Array,
    values: Array,
    signs: Array,
    l1_penalty: float,
    l2_penalty: float,
    drop_all: bool,
) -> _ActiveSet:
    """Descend from `values` to a minimizer that is consistent with `signs`.

    A column is dropped when its slope reaches zero, which never increases the objective. If `drop_all` is
    true, all columns that would change sign are dropped at once, which saves factorizations and is rarely
    worse.
    """
    while len(active):
        path_terms = solver.solve(active, l2_penalty, np.array([solver.problem.target[active], signs]).T).T
        minimizer = path_terms[0] - l1_penalty * path_terms[1]
        crossing = (minimizer * signs < 0).nonzero()[0]
        if not len(crossing):
            return _ActiveSet(active, signs, path_terms)
        if not drop_all or solver.is_singular:
            step_sizes = values[crossing] / (values[crossing] - minimizer[crossing])
            crossing = crossing[step_sizes == step_sizes.min()]
            values = values + step_sizes.min() * (minimizer - values)
        remaining = np.ones(len(active), bool)
        remaining[crossing] = False
        remaining = remaining.nonzero()[0]
        # Columns after the first drop are refactorized, so put those most likely to drop next last.
        trailing = remaining[crossing[0] :]
        trailing[:] = trailing[(-np.abs(values[trailing])).argsort(kind="stable")]
        active, values, signs = active[remaining], values[remaining], signs[remaining]
    return _ActiveSet(active, signs, np.zeros((2, 0)))
