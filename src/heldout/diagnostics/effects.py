"""The effect of each term of an additive model on its linear predictor, with standard errors."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from heldout.data.block import INPUT_INDEX, Block
from heldout.data.column_layout import TermSpan
from heldout.data.dataset import Dataset
from heldout.design.coefficients import get_level_names
from heldout.design.design import Design
from heldout.diagnostics.run import ComparisonRun, cache_diagnostic
from heldout.formula.variables import Variable, get_term_label
from heldout.models.additive.fit import AdditiveFit
from heldout.models.base import Fit
from heldout.models.wrappers.imputation import impute_dataset
from heldout.numerics import Array

MAX_SERIES_COUNT = 6
_GRID_SIZE, _BIN_COUNT = 200, 50
_SERIES_PROBABILITIES = np.array([0.1, 0.5, 0.9])  # the quantiles of a second numeric input that get a curve


class EffectSource(NamedTuple):
    """A term, with the fit and candidate that it belongs to."""

    span: TermSpan
    fit: AdditiveFit
    dataset: Dataset
    candidate_label: str


class TermEffect(NamedTuple):
    """A term's effect along its first input, with one series for each value of any second input."""

    x: Array  # numbers, or level codes
    level_names: tuple[str, ...] | None
    series_names: list[str]
    values: Array  # (series, points); NaN where the effect is infinite
    standard_errors: Array
    bin_edges: Array  # on the scale of `x`
    bin_weights: Array


@cache_diagnostic
def find_effect_sources(run: ComparisonRun) -> dict[str, EffectSource]:
    """Return the terms that have an effect plot, each from the best additive candidate that has the term."""
    sources: dict[str, EffectSource] = {}
    scored = [candidate for candidate in run.ranking.candidates if candidate.test_error is not None]
    candidates = sorted(scored, key=lambda candidate: (candidate is not run.ranking.best, candidate.sort_key))
    for candidate, (group_index, _) in zip(candidates, run.get_fit_indices(candidates), strict=True):
        fits = list(_find_additive_fits(run.evaluation.fits[group_index]))
        dataset = run.evaluation.candidate_groups[group_index].dataset
        dataset = impute_dataset(dataset) if fits else dataset
        for part, fit in fits:
            layout = fit.coefficients.design.layout
            for term in layout.formula.terms:
                if len(term) <= 1 + term[0].basis.is_penalized:
                    name = f"{part}: " * (len(fits) > 1) + get_term_label(term)
                    sources.setdefault(name, EffectSource(layout.spans[term], fit, dataset, candidate.label))
    return sources


def _find_additive_fits(fit: Fit, part: str = "") -> Iterator[tuple[str, AdditiveFit]]:
    """Yield the additive fits in `fit`, such as a log response's or a two-part model's, with their field names."""
    if isinstance(fit, AdditiveFit):
        yield part, fit
    elif is_dataclass(fit):
        for field in fields(fit):
            if isinstance(inner := getattr(fit, field.name), Fit):
                yield from _find_additive_fits(inner, part or field.name.removesuffix("_fit"))


def compute_term_effect(source: EffectSource) -> TermEffect:
    """Evaluate a term over the range of its inputs. An unpenalized number's effect is zero at its median."""
    span, fit, dataset, _ = source
    design, variable, level_names = fit.coefficients.design, span.term[0], None
    if variable in span.factors and not _has_value_effects(variable):
        level_names, bin_weights = get_level_names(design, variable), fit.level_weights[variable]
        x, bin_edges = np.arange(len(bin_weights)), np.arange(len(bin_weights) + 1) - 0.5
    else:
        quantiles = _compute_quantiles(dataset, variable, np.linspace(0, 1, _GRID_SIZE))
        x = np.union1d(quantiles, np.linspace(quantiles[0], quantiles[-1], _GRID_SIZE))
        bin_edges, bin_weights = _compute_histogram(dataset, variable.key, quantiles)
    series_names, series_values = (
        _select_series(source) if span.term[1:] else ([get_term_label(span.term)], np.zeros(1))
    )
    grid = np.array(list(product(series_values, x))).T[::-1]
    columns, indices = _evaluate_columns(design, span, dict(zip(span.term, grid, strict=False)))
    if span.numeric and not variable.basis.is_penalized:
        columns -= _evaluate_columns(design, span, {variable: np.median(quantiles, keepdims=True)})[0]
    values = np.vecdot(columns, fit.coefficients.values[0, indices])
    errors = _compute_errors(fit, columns, indices)
    for limit in fit.limit_directions:
        values[limit.values[0, indices].any(axis=1)] = np.nan
    shape = len(series_names), len(x)
    return TermEffect(
        x, level_names, series_names, values.reshape(shape), errors.reshape(shape), bin_edges, bin_weights
    )


def _has_value_effects(variable: Variable) -> bool:
    """Return whether `variable` gives each value of a number a random effect, which is drawn along that number."""
    return variable.basis.is_binned and variable.basis.is_penalized


def _evaluate_columns(design: Design, span: TermSpan, inputs: dict[Variable, Array]) -> tuple[Array, Array]:
    """Return the nonzero columns of `span` at each point of `inputs`, and their indices: (points, columns)."""
    point_count = len(inputs[span.term[0]])
    block = Block(
        {variable.key: inputs[variable] for variable in span.numeric} | {INPUT_INDEX: np.arange(point_count)}
    )
    columns = design.multiply_columns(span, block).T.copy() if span.numeric else np.ones((point_count, 1))
    codes = {variable: inputs[variable].astype(np.intp) for variable in span.factors}
    codes |= {
        variable: design.transforms[variable](inputs[variable])
        for variable in filter(_has_value_effects, span.factors)
    }
    cells = design.compute_cell_codes(span, block, codes) if codes else np.zeros(point_count, np.intp)
    return columns, np.arange(span.start, span.stop, span.cell_count) + cells[:, None]


def _compute_errors(fit: AdditiveFit, columns: Array, indices: Array) -> Array:
    covariance = fit.covariance
    assert covariance is not None
    if indices.shape[1] == 1:
        return np.abs(columns[:, 0]) * np.sqrt(covariance.get_full_diagonal()[indices[:, 0]])
    variances = [
        row @ covariance.panel[np.ix_(index, index)] @ row
        for row, index in zip(columns, indices, strict=True)
    ]
    return np.sqrt(np.maximum(variances, 0))


def _select_series(source: EffectSource) -> tuple[list[str], Array]:
    """Return the names and values of the second input: its heaviest levels, or a few quantiles."""
    variable, fit = source.span.term[1], source.fit
    if variable in source.span.factors:
        names = get_level_names(fit.coefficients.design, variable)
        codes = np.sort(np.argsort(-fit.level_weights[variable], kind="stable")[:MAX_SERIES_COUNT])
        return [f"{variable.input.label} = {names[code]}" for code in codes], codes
    values = np.unique(_compute_quantiles(source.dataset, variable, _SERIES_PROBABILITIES))
    return [f"{variable.input.label} = {value:.4g}" for value in values], values


def _compute_quantiles(dataset: Dataset, variable: Variable, probabilities: Array) -> Array:
    values, counts = dataset.count_distinct(variable.key, probabilities)
    return values[np.cumsum(counts).searchsorted(dataset.row_count * probabilities)]


def _compute_histogram(dataset: Dataset, key: str, quantiles: Array) -> tuple[Array, Array]:
    """Return equal bins and their weights. Integers get bins of an integer width, which do not alias."""
    low, high = quantiles[0], quantiles[-1]
    if (quantiles == quantiles.round()).all():
        width = np.ceil((high - low + 1) / (2 * _BIN_COUNT))
        edges = np.arange(low - 0.5, high + width, width)
    else:
        edges = np.linspace(low, high, _BIN_COUNT + 1)
    return edges, dataset.select_predictors([key]).reduce(
        lambda block: np.histogram(block[key], edges, weights=block.w)[0]
    )
