"""Held-out residuals and fitted curves, on a sample of the rows."""

from functools import partial
from typing import NamedTuple

import numpy as np

from heldout.data.block import Block
from heldout.diagnostics.cumulative import SortedTotals
from heldout.diagnostics.exhibits import select_scored_rows
from heldout.diagnostics.run import ComparisonRun, cache_diagnostic, sample_rows
from heldout.formula.variables import Input
from heldout.numerics import Array
from heldout.results.comparison import Candidate

PLOT_SAMPLE_SIZE = 1_500
_GRID_SIZE, _BIN_COUNT = 600, 20


class Residuals(NamedTuple):
    """One candidate's held-out predictions and residuals."""

    label: str
    predicted: Array
    values: Array
    is_raw: bool  # y − ŷ if true, otherwise deviance residuals


class FittedCurves(NamedTuple):
    """Fitted curves on a grid, with the observations to plot."""

    x_name: str
    x: Array
    y: Array
    is_binned: bool  # x and y are bin means
    grid: Array
    candidates: list[Candidate]
    predictions: Array  # (candidates, grid)


@cache_diagnostic
def compute_held_out_residuals(run: ComparisonRun) -> Residuals:
    """Compute the best candidate's held-out deviance residuals, which are y − μ for unweighted least squares."""
    evaluation, dataset, best = run.evaluation, run.evaluation.dataset, run.leaders[0]
    block = sample_rows(dataset, PLOT_SAMPLE_SIZE * dataset.row_count / evaluation.scores.row_count)
    block, (mu,) = select_scored_rows(block, evaluation.predict_held_out(block, run.get_indices([best])))
    family = dataset.schema.family
    residuals = np.sign(block.y - mu) * np.sqrt(block.weights * np.maximum(family.deviance(block.y, mu), 0))
    return Residuals(best.label, mu, residuals, family.power == 0 and block.w is None)


def find_sole_numeric_predictor(run: ComparisonRun) -> Input | None:
    """Return the predictor if all models use the same single numeric one and no offset, otherwise None."""
    inputs, schema = list(run.predictors.values()), run.evaluation.dataset.schema
    has_offsets = any(group.dataset.formula.offsets for group in run.setup.candidate_groups)
    is_plottable = len(inputs) == 1 and inputs[0].key not in schema.levels and len(schema.classes) <= 2
    return inputs[0] if is_plottable and not has_offsets else None


@cache_diagnostic
def compute_fitted_curves(run: ComparisonRun) -> FittedCurves:
    """Evaluate the full-data fits of a few candidates on a grid over the sole predictor."""
    predictor, dataset, candidates = find_sole_numeric_predictor(run), run.setup.dataset, _select_curves(run)
    assert predictor
    key, block = predictor.key, sample_rows(dataset, PLOT_SAMPLE_SIZE)
    x, y, power = block[key], block.y, dataset.schema.family.power
    grid = np.linspace(np.nanmin(x), np.nanmax(x), _GRID_SIZE)
    grid_block = Block({**block.take(np.zeros(_GRID_SIZE, np.intp)).columns, key: grid})
    input_keys = {name for group in run.setup.candidate_groups for name in group.dataset.formula.inputs}
    if derived_keys := input_keys - {key}:
        derived_block = run.setup.prepared.encoder.read({predictor.label: grid}, derived_keys)[1]
        grid_block = Block({**grid_block.take(derived_block.input_index).columns, **derived_block.columns})
    grid = grid_block[key]
    predictions = [
        run.evaluation.fits[group_index].predict(grid_block)[setting_index]
        for group_index, setting_index in run.get_fit_indices(candidates)
    ]
    # Counts and binary responses are mostly zero, so plot binned means instead of points.
    if is_binned := (power is None or 1 <= power < 2) and dataset.row_count >= _BIN_COUNT * 25:
        weight, y_total, x_total = dataset.reduce(partial(_sum_by_predictor, key)).bin_by_weight(_BIN_COUNT)
        x, y = x_total / weight, y_total / weight
    if key in dataset.schema.date_keys:
        x, grid = ((days * 86_400).astype("datetime64[s]") for days in (x, grid))
    return FittedCurves(predictor.label, x, y, is_binned, grid, candidates, np.array(predictions))


def _select_curves(run: ComparisonRun) -> list[Candidate]:
    """Select the best candidate, and the best of up to three other models or else the ends of its path."""
    best, candidates = run.leaders[0], run.ranking.candidates
    scored = [candidate for candidate in candidates if candidate.test_error is not None]
    model_bests = {best.model: best}
    for candidate in sorted(scored, key=lambda candidate: candidate.sort_key):
        model_bests.setdefault(candidate.model, candidate)
    if len(model_bests) > 1:
        return list(model_bests.values())[:4]
    path = [candidate for candidate in candidates if candidate.model == best.model and candidate.predictor]
    path.sort(key=lambda candidate: candidate.flexibility)
    return list(dict.fromkeys([best, *path[:1], *path[-1:]]))


def _sum_by_predictor(key: str, block: Block) -> SortedTotals:
    x = np.nan_to_num(block[key])
    w = block.weights * ~np.isnan(block[key])
    return SortedTotals.from_scores(x, np.array([w, w * block.y, w * x]))
