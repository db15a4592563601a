"""Score candidate terms by the marginal likelihood that they would gain, from sums of a fit's derivatives by bin."""

import heapq
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from heldout.formula.variables import Term
from heldout.models.auto.predictors import BinnedValues
from heldout.numerics import Array

_RELATIVE_STRENGTHS = np.geomspace(1e-5, 1e2, 22)[:, None]  # to the largest eigenvalue


class CandidateTerm(NamedTuple):
    """Alternative forms of a term, of which the model may take one if its gain exceeds `threshold`."""

    key: Hashable  # it replaces any term of the model that has this key
    forms: Sequence[Term]  # from the smallest
    bins: Sequence[BinnedValues]  # for each variable of a form
    threshold: float


class Proposal(NamedTuple):
    """The best form of a candidate, with its penalized Newton step by cell."""

    gain: float
    term: Term
    step: Array


@dataclass(eq=False)
class WorkingResiduals:
    """The score and the expected curvature of each row at a fit, on the quadratic model of its deviance."""

    score: Array
    curvature: Array
    inflation: float  # rows / residual degrees of freedom
    min_dispersion: float
    # Robust to outliers and unequal variances, at a cost in power while large effects are unfitted.
    is_robust: bool = True

    def __post_init__(self) -> None:
        self.squares = np.square(self.score)

    @property
    def dispersion(self) -> float:
        """The variance of the scores over the curvature. Unlike Pearson's, it is stable under tiny exposures."""
        return self.inflation * float(self.squares.sum() / max(self.curvature.sum(), 1e-300))

    def select_terms(
        self, candidates: Sequence[CandidateTerm], is_allowed: Callable[[CandidateTerm], bool]
    ) -> Iterator[tuple[CandidateTerm, Term]]:
        """Yield the supported candidates greedily. Each is scored again after the steps of those before it."""
        queue: list[tuple[float, int, int, Proposal | None]] = [
            (-np.inf, index, -1, None) for index in range(len(candidates))
        ]
        near_misses, step_count = [], 0
        while queue:
            _, index, scored_at, proposal = heapq.heappop(queue)
            if not is_allowed(candidate := candidates[index]):
                continue
            if proposal is not None and scored_at == step_count:
                yield candidate, proposal.term
                self.score = self.score - self.curvature * proposal.step[_compute_cells(candidate.bins)]
                self.squares, step_count = np.square(self.score), step_count + 1
            elif (proposal := self.propose(candidate)).gain > candidate.threshold:
                heapq.heappush(queue, (candidate.threshold - proposal.gain, index, step_count, proposal))
            elif proposal.gain > candidate.threshold / 4:
                near_misses.append((index, step_count))
            if not queue:  # the steps since may have uncovered them
                queue = [(-np.inf, index, -1, None) for index, count in near_misses if count < step_count]
                near_misses = [(index, count) for index, count in near_misses if count == step_count]

    def propose(self, candidate: CandidateTerm) -> Proposal:
        """Return the form of `candidate` that gains most. An interaction's first form must have some support."""
        cells, shape = _compute_cells(candidate.bins), [bins.size for bins in candidate.bins]
        score, curvature, squares = (
            np.bincount(cells, values, np.prod(shape))
            for values in (self.score, self.curvature, self.squares)
        )
        proposals = []
        for term in candidate.forms:
            tables = [
                bins.tabulate(variable.basis) for bins, variable in zip(candidate.bins, term, strict=True)
            ]
            proposals.append(Proposal(*self._fit_cells(term, tables, shape, score, curvature, squares)))
            if len(term) > 1 and proposals[0].gain < candidate.threshold / 8:
                break
        return max(proposals, key=lambda proposal: proposal.gain)

    def _fit_cells(
        self,
        term: Term,
        tables: list[Array | None],
        shape: list[int],
        score: Array,
        curvature: Array,
        squares: Array,
    ) -> tuple[float, Term, Array]:
        """Maximize Σ g²/(φ·(h + k)) − log(1 + h/k) over the strength k, in the eigenvectors of the term's Hessian."""
        if all(table is None for table in tables):
            x, gradient, eigenvalues, leverages = None, score, curvature, np.ones(len(score))
        else:
            margins = [
                np.eye(size) if table is None else table for table, size in zip(tables, shape, strict=True)
            ]
            x = margins[0] if len(margins) == 1 else np.kron(*margins)
            x = x - curvature @ x / curvature.sum()
            eigenvalues, eigenvectors = np.linalg.eigh(x.T * curvature @ x)
            x, eigenvalues = x @ eigenvectors, eigenvalues.clip(0)
            gradient, leverages = score @ x, np.square(x).sum(axis=1)
        if not eigenvalues.max() > 0:
            return 0.0, term, 0 * score
        # The scores' own variance where the term acts keeps outliers and unequal variances from passing as effects.
        variance = max(
            self.is_robust * leverages @ squares / (leverages @ curvature), squares.sum() / curvature.sum()
        )
        dispersion = max(self.inflation * variance, self.min_dispersion)
        strengths = _RELATIVE_STRENGTHS * eigenvalues.max()
        steps = gradient / (eigenvalues + strengths)
        gains = steps @ gradient / dispersion - np.log1p(eigenvalues / strengths).sum(axis=1)
        step = steps[gains.argmax()]
        return float(gains.max()), term, step if x is None else x @ step


def _compute_cells(bins: Sequence[BinnedValues]) -> Array:
    cells = bins[0].codes.astype(np.intp)
    return cells if len(bins) == 1 else cells * bins[1].size + bins[1].codes
