"""Lower bounds on the change in deviance from adding or dropping a term, from score and Wald statistics.

For least squares the statistics are exact. Under a log or logit link, a row's curvature changes by at most a
factor exp(|Δη|), so adding a term gains at most twice its score statistic while |Δη| < 1, and dropping one
loses about 2W / (2 + |Δη|) or more of its Wald statistic W. The constants below leave a margin beyond both.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.design.design import Design
from heldout.formula.variables import Term
from heldout.models.least_squares.normal_equations import MAX_STABLE_VIF, NormalEquations
from heldout.models.subsets.quadratic import QuadraticModel
from heldout.numerics import Array
from heldout.numerics.linalg.factorization import factorize_gram

_MAX_GAIN_RATIO = 2.5
# In η, from numeric columns. Within one cell of a factor, the ratio holds for any step.
_MAX_TRUSTED_STEP = 0.8


@dataclass(frozen=True, eq=False)
class MoveScreen:
    """Bounds the effect of each move on the terms of `design`."""

    dataset: Dataset
    design: Design
    is_exact: bool  # the deviance is quadratic

    @cached_property
    def _column_ranges(self) -> Array:
        """The largest magnitude in each column."""
        design = self.design

        def kernel(block: Block) -> Array:
            x = design.get_matrix(block)
            coded = [
                np.full(term.size, 1 if term.values is None else np.abs(term.values).max())
                for term in x.coded
            ]
            return np.concatenate([[1], np.abs(x.dense).max(axis=0), *coded])

        return self.dataset.reduce(kernel, lambda a, b: np.maximum(a, b), design.dense_column_count)

    def bound_changes(
        self,
        system: NormalEquations,
        model: QuadraticModel | None,
        terms: Collection[Term],
        moves: Sequence[Term],
    ) -> tuple[Array, Array]:
        """Return lower bounds on each move's change in deviance and in parameter count. −∞ means no bound."""
        if model is None:
            return np.full(len(moves), -np.inf), np.zeros(len(moves))
        layout, hessian = self.design.layout, model.hessian
        is_coded, is_current = np.zeros(len(hessian), bool), np.arange(len(hessian)) == 0
        is_coded[system.columns] = True
        is_informative = is_coded & (hessian.diagonal() > 0)
        for term in terms:
            is_current[layout.spans[term].start : layout.spans[term].stop] = True
        factor = factorize_gram(hessian, np.flatnonzero(is_current & is_informative))
        is_aliased = len(factor.active_columns) < np.count_nonzero(is_current & is_informative)
        directions, values = factor.directions, factor.solve(hessian @ model.values)
        projections = directions @ hessian
        scores = model.gradient - (directions @ model.gradient) @ projections
        # Each column's information beyond the current model, and its Newton step and Wald statistic as a term alone.
        pivots = hessian.diagonal() - np.square(projections).sum(axis=0)
        steps, walds = scores / pivots, values**2 / np.square(directions).sum(axis=0)
        spans = [layout.spans[term] for term in moves]
        for span in (span for span in spans if span.stop - span.start > 1):
            columns = span.start + is_informative[span.start : span.stop].nonzero()[0]
            if not is_current[span.start]:
                information = (
                    hessian[columns[:, None], columns] - projections[:, columns].T @ projections[:, columns]
                )
                term_factor = factorize_gram(information, np.arange(len(columns)))
                pivots[columns], steps[columns] = 0, term_factor.solve(scores[columns])
                pivots[columns[term_factor.active_columns]] = (
                    term_factor.upper.diagonal() / term_factor.scale[:, 0]
                ) ** 2
            elif not is_aliased:
                covariance = directions[:, columns].T @ directions[:, columns]
                walds[columns] = values[columns] * np.linalg.solve(covariance, values[columns])

        starts = np.array([0, *(span.start for span in layout.spans.values())])
        positions = starts.searchsorted([span.start for span in spans])

        def reduce_by_move(column_values: Array, operation: np.ufunc = np.add) -> Array:
            return operation.reduceat(np.where(is_informative, column_values, 0), starts)[positions]

        is_drop = is_current[starts[positions]]
        gains = reduce_by_move(steps * scores)
        losses = reduce_by_move(walds)
        # Only a fit can tell whether a term is collinear with the others.
        is_bounded = np.where(
            is_drop, not is_aliased, reduce_by_move(~(pivots * MAX_STABLE_VIF > hessian.diagonal())) == 0
        )
        if not self.is_exact:
            is_indicator, ranges = layout.indicator_mask, self._column_ranges
            is_bounded &= is_drop | (
                reduce_by_move(np.abs(steps) * ranges * ~is_indicator) < _MAX_TRUSTED_STEP
            )
            changes = np.abs(values) * ranges
            changes = np.where(
                is_indicator[starts[positions]],
                2 * reduce_by_move(changes, np.maximum),
                reduce_by_move(changes),
            )
            gains, losses = _MAX_GAIN_RATIO * gains, losses / (2 + changes)
        drop_counts = np.add.reduceat(is_coded.astype(int), starts)[positions]
        return (
            np.where(is_bounded, np.where(is_drop, losses, -gains), -np.inf),
            np.where(is_drop, -drop_counts, reduce_by_move(np.ones(len(hessian)))),
        )
