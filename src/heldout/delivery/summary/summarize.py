"""Compute a fitted model's summary from its training rows."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations, compress
from math import prod

import numpy as np
from msgspec import structs

from heldout.data.block import Block
from heldout.data.validation.prepare import PreparedData
from heldout.delivery.summary.axes import RatingLayout, build_rating_layout
from heldout.delivery.summary.covariance import Covariance, compute_covariance, compute_standard_errors
from heldout.delivery.summary.linear_parts import FitSource, LinearPart, find_linear_parts
from heldout.delivery.summary.records import (
    CoefficientRecord,
    ModelSummary,
    MultiplicativePart,
    RatingStructure,
    TermTotals,
)
from heldout.delivery.summary.tables import Tariff
from heldout.design.coefficients import get_column_names
from heldout.design.design import Design
from heldout.formula.variables import get_term_label
from heldout.models.forms.export import export_coefficients
from heldout.models.forms.linear import LinearForm
from heldout.models.irls.fit import GLMFit
from heldout.numerics import Array
from heldout.parallel.limits import one_blas_thread

MAX_RATED_TERM_COUNT = 200


def summarize_fit(source: FitSource, prepared: PreparedData, level: float) -> ModelSummary:
    """Summarize one candidate's fit on all rows of `prepared`, in a few passes over them."""
    with one_blas_thread(), np.errstate(all="ignore"):
        parts = find_linear_parts(source)
        covariances, notes = zip(*map(compute_covariance, parts), strict=True) if parts else ((), ())
        errors = {
            name: (se, covariance.degrees_of_freedom)
            for part, covariance in zip(parts, covariances, strict=True)
            if covariance
            for name, se in compute_standard_errors(part, covariance).items()
        }
        random_names = {part.prefix + name for part in parts for name in _list_random_effects(part)}
        coefficients = [
            CoefficientRecord(name, estimate, se, degrees_of_freedom, name in random_names)
            for name, estimate in (source.fit.get_estimates(source.setting_index).coefficients or {}).items()
            for se, degrees_of_freedom in [
                errors[name] if name in errors and estimate is not None else (None, None)
            ]
        ]
        se_note = " ".join(part.prefix.capitalize() + note for part, note in zip(parts, notes, strict=True))
        se_note = notes[0] if len(set(notes)) == 1 else se_note
        if reason := _explain_missing_rating(parts):
            return ModelSummary(coefficients, se_note, level, rating_note=reason)
        return ModelSummary(
            coefficients, se_note, level, _build_rating(source, parts, covariances, prepared), ""
        )


def _list_random_effects(part: LinearPart) -> Iterable[str]:
    design = part.predictor.coefficients.design
    return compress(get_column_names(design), design.layout.penalized_mask)


def _explain_missing_rating(parts: Sequence[LinearPart]) -> str | None:
    if not parts or not all(part.is_multiplicative for part in parts):
        return (
            "Relativities need a model whose terms multiply: a GLM with link='log', a linear model of log(y), "
            "or a frequency-severity model of those."
        )
    layouts = [part.predictor.coefficients.design.layout for part in parts]
    if (term_count := sum(len(layout.spans) for layout in layouts)) > MAX_RATED_TERM_COUNT:
        return f"Relativities are limited to {MAX_RATED_TERM_COUNT} terms, and this model has {term_count:,}."
    for part, layout in zip(parts, layouts, strict=True):
        direction = _sum_limit_directions(part)
        if (direction > 0).any() or direction[~layout.indicator_mask].any():
            return (
                "The model has infinite coefficients (separation), so it is not a product of relativities. Merge "
                "the levels or remove the terms that its notes name, or use ridge."
            )
    return None


def _sum_limit_directions(part: LinearPart) -> Array:
    fit = part.predictor.fit
    directions = [limit.values[0] for limit in fit.limit_directions] if isinstance(fit, GLMFit) else []
    return sum(directions, np.zeros(part.predictor.coefficients.values.shape[-1]))


def _build_rating(
    source: FitSource,
    parts: Sequence[LinearPart],
    covariances: Sequence[Covariance | None],
    prepared: PreparedData,
) -> RatingStructure:
    designs = [part.predictor.coefficients.design for part in parts]
    layout, fit, setting_index = build_rating_layout(designs, prepared), source.fit, source.setting_index
    labels, encoders = _label_tables(designs, layout), layout.encoders
    shapes = {indices: tuple(len(layout.axes[i].levels) for i in indices) for indices in labels}

    def find_cells(block: Block) -> list[Array]:
        codes = [encoder(block[encoder.key]) for encoder in encoders]
        return [
            np.ravel_multi_index([codes[i] for i in indices], shape, mode="wrap")
            for indices, shape in shapes.items()
        ]

    def sum_by_cell(block: Block) -> tuple[Array, ...]:
        amounts = block.weights * np.array([np.ones(len(block)), block.y, fit.predict(block)[setting_index]])
        return tuple(
            np.array([np.bincount(cells, amount, prod(shape)) for amount in amounts]).reshape(3, *shape)
            for cells, shape in zip(find_cells(block), shapes.values(), strict=True)
        )

    column_count = len(shapes) + sum(design.dense_column_count for design in designs)
    totals = layout.dataset.reduce(sum_by_cell, column_count=column_count)
    rating = RatingStructure(
        list(map(_export_part, parts, covariances)),
        prod(part.scale for part in parts),
        layout.axes,
        list(map(TermTotals, labels.values(), labels, totals)),
        [offset.label for design in designs for offset in design.layout.formula.offsets],
    )
    if not any(axis.is_grid for axis in layout.axes):
        return rating
    tariff = Tariff.from_summary(ModelSummary(rating=rating))
    base_rate = tariff.compute_base_rate()
    relativities = [table.columns["relativity"] for table in tariff.compute_tables(None)]

    def find_max_error(block: Block) -> float:
        offsets = (offset for design in designs if (offset := design.compute_offset(block)) is not None)
        rates = base_rate * np.exp(sum(offsets))
        for table, cells in zip(relativities, find_cells(block), strict=True):
            rates = rates * table.take(cells)
        return float(np.fmax.reduce(np.abs(rates / fit.predict(block)[setting_index] - 1), initial=0))

    return structs.replace(rating, max_error=layout.dataset.reduce(find_max_error, max, column_count))


def _export_part(part: LinearPart, covariance: Covariance | None) -> MultiplicativePart:
    coefficients, zero_cells = part.predictor.coefficients, _sum_limit_directions(part) < 0
    zero_weights = {variable: 0 * weights for variable, weights in coefficients.level_weights.items()}

    def export(values: Array, *, imputes: bool = True) -> LinearForm | None:
        level_weights = coefficients.level_weights if imputes else zero_weights
        stack = replace(coefficients, values=values, level_weights=level_weights, dealiased_values=None)
        return (
            export_coefficients(stack, range(len(values)), offset=False) if imputes or values.any() else None
        )

    dealiased_values = (
        coefficients.values if coefficients.dealiased_values is None else coefficients.dealiased_values
    )
    eta = export(np.vstack([dealiased_values, coefficients.values]))
    assert eta
    return MultiplicativePart(
        eta,
        export(covariance.root[:, 0]) if covariance else None,
        export(covariance.diagonal[None], imputes=False) if covariance else None,
        export(1.0 * zero_cells[None], imputes=False),
        covariance.degrees_of_freedom if covariance else None,
    )


def _label_tables(designs: Sequence[Design], layout: RatingLayout) -> dict[tuple[int, ...], str]:
    """Name one table for each set of axes that a term has, and for each overlap of those sets."""
    axis_orders = dict[frozenset[int], tuple[int, ...]]()
    term_labels = dict[frozenset[int], dict[str, None]]()
    for term in (term for design in designs for term in design.layout.formula.terms):
        indices = tuple(dict.fromkeys(layout.axis_indices[variable.key] for variable in term))
        axis_orders.setdefault(frozenset(indices), indices)
        term_labels.setdefault(frozenset(indices), {})[get_term_label(term)] = None
    while overlaps := {a & b for a, b in combinations(axis_orders, 2) if a & b} - axis_orders.keys():
        axis_orders |= {overlap: tuple(sorted(overlap)) for overlap in sorted(overlaps, key=sorted)}
    return {
        indices: " + ".join(term_labels.get(axis_set, ())) or ":".join(layout.axes[i].name for i in indices)
        for axis_set, indices in sorted(axis_orders.items(), key=lambda item: len(item[0]))
    }
