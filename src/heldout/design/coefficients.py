"""Predict from the coefficients of a design, and convert them to the data's units."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.column_layout import ColumnLayout
from heldout.design.design import Design, LevelWeights
from heldout.formula.bases import BinTransform
from heldout.formula.expressions import format_intervals
from heldout.formula.variables import Term, Variable, get_term_label
from heldout.numerics import Array
from heldout.numerics.polynomials import PolynomialTransform


@dataclass(frozen=True, eq=False)
class Coefficients:
    """Coefficients on a design. `values` has any leading axes and a last axis over the design's columns."""

    design: Design
    values: Array
    level_weights: LevelWeights  # in the training rows
    dealiased_values: Array | None = None  # same fit as `values`, with aliasing resolved

    @property
    def _prediction_values(self) -> Array:
        return self.values if self.dealiased_values is None else self.dealiased_values

    @cached_property
    def imputed_values(self) -> Array:
        """The values, with each level absent from the training rows set to its factor's average effect."""
        return _impute_absent_levels(self.design.layout, self._prediction_values, self.level_weights)

    def predict(self, block: Block, *, offset: bool = True) -> Array:
        """Compute the linear predictor, of shape (..., rows)."""
        factors = (variable for variable in self.design.layout.factors if not variable.basis.is_binned)
        has_unseen_level = any(block[variable.key].min(initial=0) < 0 for variable in factors)
        fit = self.with_unseen_level if has_unseen_level else self
        eta = fit.design.compute_eta(block, fit.imputed_values)
        if offset and (offset_values := self.design.compute_offset(block)) is not None:
            eta += offset_values
        return eta

    @cached_property
    def with_unseen_level(self) -> "Coefficients":
        """A copy with one extra zero-weight level per factor, for levels that occur only in new data."""
        layout = self.design.layout
        padded_layout = replace(layout, extra_level_count=1)
        values = np.zeros((*self.values.shape[:-1], padded_layout.column_count))
        values[..., 0] = self._prediction_values[..., 0]
        for term, span in layout.spans.items():
            padding = [(0, 0)] * (self.values.ndim - 1 + len(span.numeric)) + [(0, 1)] * len(span.factors)
            padded_layout.spans[term].get_view(values)[...] = np.pad(
                span.get_view(self._prediction_values), padding
            )
        weights = {variable: np.append(weight, 0.0) for variable, weight in self.level_weights.items()}
        return Coefficients(replace(self.design, layout=padded_layout), values, weights)

    @cached_property
    def original_scale_values(self) -> Array:
        """The values for the columns as the formula writes them: uncentered, and with poly as plain powers."""
        design, layout, values = self.design, self.design.layout, self.values.copy()
        numeric = values[..., : 1 + layout.numeric_column_count]
        if design.whitening is not None:
            numeric[:] = numeric @ design.whitening.T
        if design.shift is not None:
            numeric[..., 0] -= numeric[..., 1:] @ design.shift

        def add_to_term(term: Term | None, increment: Array) -> None:
            if term is not None:
                (layout.spans[term].get_view(values) if term else values[..., 0])[...] += increment

        for variable, transform in design.transforms.items():
            for term, span in layout.spans.items():
                if isinstance(transform, PolynomialTransform) and variable in term:
                    table = span.get_view(values, last=variable)
                    powers = table @ transform.to_monomial_coefficients()
                    table[...] = powers[..., 1:]
                    add_to_term(layout.get_marginal_term(term, variable), powers[..., 0])
        # Undoing the centering can put a value on a base level; move it to the marginal term.
        for variable, weights in self.level_weights.items():
            for term in (term for term, factors in layout.contrasted_factors.items() if variable in factors):
                table = layout.spans[term].get_view(values, last=variable)
                base = table[..., int((weights > 0).argmax())].copy()
                table -= base[..., None]
                add_to_term(layout.get_marginal_term(term, variable), base)
        if layout.constant_term:  # a factor replaces the intercept
            add_to_term(layout.constant_term, values[..., :1].copy())
            values[..., 0] = 0
        return values

    def list_absent_levels(self) -> list[str]:
        """Return 'factor = level' for each level with zero training weight."""
        return [
            f"{variable.input.label} = {get_level_names(self.design, variable)[level]}"
            for variable, weights in self.level_weights.items()
            if not variable.basis.is_penalized
            for level in np.flatnonzero(weights == 0).tolist()
        ]


def _impute_absent_levels(layout: ColumnLayout, values: Array, level_weights: LevelWeights) -> Array:
    """Set the coefficients of zero-weight levels to their factor's weighted average. A random effect stays zero."""
    incomplete_factors = {
        variable: weights
        for variable, weights in level_weights.items()
        if weights.any() and not weights.all() and not variable.basis.is_penalized
    }
    values = values.copy() if incomplete_factors else values
    for variable, weights in incomplete_factors.items():
        for span in (span for span in layout.spans.values() if variable in span.factors):
            table = span.get_view(values, last=variable)
            table[..., weights == 0] = (table @ (weights / weights.sum()))[..., None]
    return values


def get_level_names(design: Design, factor: Variable) -> tuple[str, ...]:
    if isinstance(transform := design.transforms.get(factor), BinTransform):
        return format_intervals(tuple(transform.breaks))
    return design.layout.levels[factor.key]


def get_column_names(design: Design) -> list[str]:
    """Return the design's column names: `Intercept`, `x`, `x^2`, `region[T.North]`, and those joined by colons."""
    layout, names = design.layout, ["Intercept"]
    for term, span in layout.spans.items():
        if len(term) == 1 and term[0].is_plain and not span.factors:
            names.append(term[0].label)
            continue
        if term[0].basis.is_penalized and not span.factors:
            names += [f"{get_term_label(term)}[{index + 1}]" for index in range(span.stop - span.start)]
            continue
        axes = (*span.numeric, *span.factors)
        axis_names = [
            _get_variable_column_names(design, variable, variable in layout.contrasted_factors.get(term, ()))
            for variable in axes
        ]
        names += [":".join(cell[axes.index(variable)] for variable in term) for cell in product(*axis_names)]
    if len(set(names)) < len(names):  # for example a column named x^2 beside poly(x, 2)
        counts = Counter(names)
        plain_columns = {
            span.start for term, span in layout.spans.items() if len(term) == 1 and term[0].is_plain
        }
        return [
            f"`{name}`" if counts[name] > 1 and j in plain_columns else name for j, name in enumerate(names)
        ]
    return names


def _get_variable_column_names(design: Design, variable: Variable, contrasted: bool) -> list[str]:
    if variable not in design.layout.factors:
        return variable.basis.name_columns(variable)
    prefix = "T." if contrasted else ""
    return [f"{variable.label}[{prefix}{level}]" for level in get_level_names(design, variable)]
