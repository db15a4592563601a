"""The least-squares fit, for one formula or for every degree of a polynomial path at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.design.coefficients import Coefficients, get_column_names
from heldout.families import GAUSSIAN
from heldout.models.base import Estimates, Failure, Fit, FitWarning
from heldout.models.forms.composite import Form
from heldout.models.forms.export import export_coefficients
from heldout.models.least_squares.normal_equations import NormalEquations, make_design_warnings
from heldout.numerics import Array
from heldout.numerics.linalg.factorization import CholeskyFactor


@dataclass(frozen=True, eq=False)
class LeastSquaresFit(Fit):
    """A least-squares fit whose candidates use nested sets of columns."""

    coefficients: Coefficients  # (candidates, columns)
    system: NormalEquations | None  # set only if its RSS is needed: on all rows, or for a validation set
    columns: Array  # of the largest candidate, in order
    dropped_columns: Array  # those without a coefficient
    column_counts: Array  # by candidate
    ranks: Array  # the number of estimated coefficients, by candidate

    @staticmethod
    def solve(system: NormalEquations) -> "LeastSquaresFit":
        """Solve `system` for every degree of its formula."""
        degrees = system.design.layout.formula.degrees or (0,)
        column_counts = ranks = np.array([len(system.columns) - degrees[-1] + degree for degree in degrees])
        if len(system.dropped_columns):
            ranks = np.concatenate([[0], np.cumsum(~np.isin(system.columns, system.dropped_columns))])[
                column_counts
            ]
        values = system.factor.solve_nested(system.target, ranks)
        values[:, 0] += system.center
        return LeastSquaresFit(
            system.make_coefficients(values),
            None if system.total_squares is None else system,
            system.columns,
            system.dropped_columns,
            column_counts,
            ranks,
        )

    def solve_stacked(self, factor: CholeskyFactor, targets: Array, center: float) -> list["LeastSquaresFit"]:
        """Return the fits of a stack of systems that have the same columns and levels as this one."""
        values, template = factor.solve_nested(targets, self.ranks), self.coefficients
        values[..., 0] += center
        shape = self.columns, self.dropped_columns, self.column_counts, self.ranks
        return [
            LeastSquaresFit(Coefficients(template.design, fold_values, template.level_weights), None, *shape)
            for fold_values in values
        ]

    def predict(self, block: Block) -> Array:
        return self.coefficients.predict(block)

    def export(self, candidate: int) -> Form:
        return export_coefficients(self.coefficients, [candidate])

    def compute_rss(self) -> Array | None:
        return self.system.compute_rss(self.coefficients.values) if self.system else None

    @cached_property
    def failures(self) -> Mapping[int, Failure]:
        design = self.coefficients.design
        if not design.describe_rank_deficiency():
            return {}
        reasons = map(design.describe_rank_deficiency, design.layout.formula.degrees or (None,))
        return {i: Failure("undefined", reason) for i, reason in enumerate(reasons) if reason}

    @property
    def warnings(self) -> Sequence[FitWarning]:
        # A failure already reports the dropped columns.
        dropped = self.dropped_columns[:0] if self.failures else self.dropped_columns
        return make_design_warnings(self.coefficients.design, dropped, self.coefficients.list_absent_levels())

    def get_estimates(self, candidate: int) -> Estimates:
        values = self.coefficients.original_scale_values[candidate].tolist()
        dropped = set(self.dropped_columns.tolist())
        coefficients = {
            self._names[j]: None if j in dropped and values[j] == 0 else values[j]
            for j in self.columns[: self.column_counts[candidate]].tolist()
        }
        return Estimates(int(self.ranks[candidate]), coefficients, GAUSSIAN)

    @cached_property
    def _names(self) -> list[str]:
        return get_column_names(self.coefficients.design)
