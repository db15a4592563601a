"""Fit ridge in the row space of the design, which contains its slopes when columns outnumber rows."""

from dataclasses import dataclass, replace

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.data.sources import InMemorySource
from heldout.design.coefficients import Coefficients
from heldout.design.design import Design
from heldout.formula.parser import Call, Constant
from heldout.formula.variables import Input, Variable
from heldout.models.base import Failure
from heldout.models.irls.fit import GLMFit
from heldout.models.least_squares.normal_equations import make_design_warnings
from heldout.models.least_squares.standardization import ColumnScaling, StandardizedProblem
from heldout.numerics import Array

_CONVERGENCE_FAILURE = Failure(
    "failed", "the fit did not converge. With more columns than rows, use a larger penalty."
)


@dataclass(frozen=True, eq=False)
class RowSpace:
    """The scaled columns, rotated so that at most one per row is nonzero. Rotation preserves ‖β‖."""

    dataset: Dataset  # holds the rotated columns, which need no further scaling
    scaling: ColumnScaling
    directions: Array  # each rotated column as coefficients on the design

    @staticmethod
    def from_dataset(dataset: Dataset, standardize: bool) -> "RowSpace":
        design, block = Design.learn(dataset, raw=True), dataset.gather()
        scaling, squares = StandardizedProblem.from_rows(dataset, design, standardize)[:2]
        spectrum = squares.compute_spectrum(0)
        assert spectrum
        directions = scaling.unscale_slopes(spectrum.vectors)
        variables = [_make_component(j + 1) for j in range(len(directions))]
        keys = {variable.key: j for j, variable in enumerate(variables)}
        offsets = {offset.key: block[offset.key] for offset in dataset.formula.offsets}
        rotated = Block({**block.columns, **offsets}, design.get_matrix(block).matvec(directions).T, keys)
        formula = replace(dataset.formula, terms=tuple((variable,) for variable in variables))
        return RowSpace(
            replace(dataset.with_formula(formula), source=InMemorySource(rotated)), scaling, directions
        )

    def restore_fit(self, fit: GLMFit) -> GLMFit:
        """Convert `fit` from the rotated columns to the original design."""
        design, level_weights = self.scaling.design, self.scaling.level_weights

        def unrotate(rotated: Coefficients) -> Coefficients:
            values = rotated.original_scale_values[:, 1:] @ self.directions
            values[:, 0] += rotated.original_scale_values[:, 0]
            return Coefficients(design, values, level_weights)

        coefficients, columns = unrotate(fit.coefficients), design.layout.select_columns(level_weights)
        estimated_columns = columns[~np.isin(columns, self.scaling.constant_columns)]
        return replace(
            fit,
            coefficients=coefficients,
            limit_directions=[unrotate(limit) for limit in fit.limit_directions],
            level_weights=level_weights,
            columns=columns,
            estimated_indices=(
                np.arange(fit.likelihood.eta_count)[:, None] * design.layout.column_count + estimated_columns
            ).ravel(),
            fit_warnings=[
                *make_design_warnings(
                    design, self.scaling.constant_columns, coefficients.list_absent_levels()
                ),
                *fit.fit_warnings,
            ],
            failure=fit.failure and _CONVERGENCE_FAILURE,
        )


def _make_component(number: int) -> Variable:
    """Return the variable for rotated column `number`, with a key that no formula can produce."""
    return Variable(f"component {number}", Input(Call("#component", (Constant(float(number)),))))
