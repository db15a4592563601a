"""Score predictions by a `Metric`, in the form that intervals and verdicts take from per-row losses."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, get_args

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.errors import InputError
from heldout.evaluation.scoring import HeldOutPredictions, HeldOutScores, ScoreCovariance
from heldout.inference.moments import GroupSums, Moments
from heldout.metrics.base import InfluenceMetric, Metric, ScoredRows
from heldout.models.base import CrossFit, Fit, Output
from heldout.numerics import Array
from heldout.numerics.grouping import iter_groups, sum_by_group
from heldout.numerics.shuffle import derive_key, permute_indices
from heldout.splits import FoldAssignment

MAX_PREDICTION_COUNT = 1e8
JACKKNIFE_GROUP_COUNT = 20
SINGLE_TEST_FOLD = FoldAssignment(lambda block: np.zeros(len(block), np.int8), 1, range(1))


class _Predictions(NamedTuple):
    """The scored rows of one repeat, and all candidates' outputs for them."""

    positions: Array
    unit_indices: Array
    fold_ids: Array  # all zero if the folds are too small to have their own errors
    candidates: list[ScoredRows | None]  # None for one whose predictions are not finite
    w: Array


def check_prediction_count(dataset: Dataset, candidate_count: int) -> None:
    """Raise `InputError` if the schema has a metric, and its predictions would not fit in memory."""
    count = dataset.row_count * candidate_count * max(1, len(dataset.schema.classes) - 1)
    if dataset.schema.metric and count > MAX_PREDICTION_COUNT:
        raise InputError(
            f"loss={dataset.schema.metric.name!r} needs all {count:,} held-out predictions in memory, and the limit "
            f"is {MAX_PREDICTION_COUNT:,.0f}. Use fewer candidates, or a per-row loss such as deviance."
        )


def _collect_predictions(dataset: Dataset, repeat: HeldOutPredictions, is_constant: Array) -> _Predictions:
    """Predict the scored rows block by block, so that a streamed table's predictors are never all in memory."""

    def predict_block(block: Block) -> list[tuple[Array, ...]]:
        block = block if (mask := repeat.get_scored_mask(block)) is None else block.take(mask)
        if not len(block):
            return []
        fold_ids = repeat.folds.assign(block) if repeat.has_fold_errors else np.zeros(len(block), np.int8)
        outputs = [repeat.predict(block), *(repeat.predict_output(name, block) for name in output_names)]
        columns = (block.position, block.unit_index, fold_ids, block.y, block.weights)
        return [(*columns, *(values.swapaxes(0, 1) for values in outputs))]

    output_names = [name for name in get_args(Output) if repeat.has_output(name)]
    width = 3 * len(is_constant) + dataset.layout.choose_dense_column_count(dataset.row_count)
    blocks = [arrays for results in dataset.map(predict_block, width) for arrays in results]
    positions, units, fold_ids, y, w, predictions, *others = map(np.concatenate, zip(*blocks, strict=True))
    outputs = dict(zip(output_names, others, strict=True))
    classes, scores = outputs.get("classes", predictions), outputs.get("scores", predictions)
    # Without predictors, holding rows out shifts their score away from their response, below chance.
    candidates = [
        ScoredRows(y, w, predictions[:, index], classes[:, index], scores[:, index] * (not constant))
        if np.isfinite(predictions[:, index]).all()
        else None
        for index, constant in enumerate(is_constant)
    ]
    return _Predictions(positions, units, fold_ids, candidates, w)


def _compute_errors(metric: Metric, predictions: _Predictions, subsets: Sequence[Array | slice]) -> Array:
    """Return the errors on each of `subsets` of the rows: (candidates, subsets)."""
    return np.array(
        [
            [metric.compute_error(rows.take(subset)) if rows else np.nan for subset in subsets]  # type: ignore[arg-type]
            for rows in predictions.candidates
        ]
    )


def compute_fit_errors(dataset: Dataset, fits: Sequence[Fit], candidate_count: int) -> Array:
    """Return the error of each candidate of `fits` on all rows of `dataset`."""
    assert dataset.schema.metric
    repeat = HeldOutPredictions(SINGLE_TEST_FOLD, [CrossFit(f.predict, outputs=f.outputs) for f in fits])
    predictions = _collect_predictions(dataset, repeat, np.zeros(candidate_count, bool))
    return _compute_errors(dataset.schema.metric, predictions, [slice(None)])[:, 0]


def scores_within_folds(metric: Metric, repeat: HeldOutPredictions) -> bool:
    """Return whether ranks are compared only within folds, since decision functions have each fit's own scale."""
    return metric.uses_ranks and repeat.has_output("scores") and repeat.has_fold_errors


def score_by_metric(
    dataset: Dataset, repeats: Sequence[HeldOutPredictions], scores: HeldOutScores, is_constant: Array
) -> HeldOutScores:
    """Return `scores` with the errors of the schema's metric. `is_constant` marks candidates without predictors."""
    metric = dataset.schema.metric
    assert metric
    collect = partial(_collect_predictions, dataset, is_constant=is_constant)
    if isinstance(metric, InfluenceMetric):
        scores = _score_by_influence(metric, dataset, repeats, collect, scores)
    else:
        scores = _score_by_replicates(metric, dataset, map(collect, repeats), scores)
    return scores if repeats[0].has_fold_errors else scores._replace(fold_sums=None)


def _score_by_influence(
    metric: InfluenceMetric,
    dataset: Dataset,
    repeats: Sequence[HeldOutPredictions],
    collect: Callable[[HeldOutPredictions], _Predictions],
    scores: HeldOutScores,
) -> HeldOutScores:
    """Use error + influence as each row's loss, averaged over the repeats that score the row."""
    totals, fold_sums, fold_errors = None, {}, []
    counts, w, units = np.zeros((3, dataset.row_count))
    for index, repeat in enumerate(repeats):
        predictions = collect(repeat)
        folds = [row_indices for _, row_indices in iter_groups(predictions.fold_ids)]
        parts = folds if scores_within_folds(metric, repeat) else [np.arange(len(predictions.w))]
        u = np.full((len(predictions.candidates), len(predictions.w)), np.nan)
        for losses, rows in zip(u, predictions.candidates, strict=True):
            if rows:
                losses[:] = _compute_pseudo_losses(metric, rows, parts) * rows.w
        fold_errors.append(_compute_errors(metric, predictions, folds))
        fold_sums[index] = sum_by_group(
            u, predictions.w, predictions.fold_ids, predictions.fold_ids.max() + 1
        )
        totals = np.zeros((len(u), dataset.row_count)) if totals is None else totals
        totals[:, predictions.positions] += u
        counts[predictions.positions] += 1
        w[predictions.positions], units[predictions.positions] = predictions.w, predictions.unit_indices
    assert totals is not None
    is_scored = counts > 0
    u, w = totals[:, is_scored] / counts[is_scored], w[is_scored]
    # Repeated validation sets score rows unequally often, and the error is still the mean over the repeats.
    errors = np.mean([sums[:-1].sum(axis=1) / sums[-1].sum() for sums in fold_sums.values()], axis=0)
    u += np.outer(errors - u.sum(axis=1) / w.sum(), w)
    if dataset.grouped:
        group_indices, group_count = units[is_scored].astype(np.intp), int(dataset.strata.sum())
        moments = GroupSums.from_losses(u, w, group_indices, group_count).compute_moments()
    else:
        moments = Moments.from_losses(u, w)
    return scores._replace(moments=moments, fold_sums=fold_sums, fold_errors=np.hstack(fold_errors))


def _compute_pseudo_losses(metric: InfluenceMetric, rows: ScoredRows, parts: Sequence[Array]) -> Array:
    """Return error + influence for each row, where the error is the mean over the `parts` that have one."""
    errors, influences = [], np.zeros(len(rows.y))
    for part in parts:
        error, part_influences = metric.compute_influence(rows.take(part))
        if not np.isnan(error):
            errors.append(error)
            influences[part] = part_influences * rows.w.sum() / rows.w[part].sum()
    return (sum(errors) + influences) / (len(errors) or np.nan)


def _score_by_replicates(
    metric: Metric, dataset: Dataset, repeats: Iterator[_Predictions], scores: HeldOutScores
) -> HeldOutScores:
    """Average the fold errors, with Nadeau and Bengio's covariance. A single set of rows is jackknifed instead."""
    assert scores.moments
    fold_sums, test_sizes = {}, list[int]()
    for index, predictions in enumerate(repeats):
        folds = [row_indices for _, row_indices in iter_groups(predictions.fold_ids)]
        fold_sums[index] = np.vstack([_compute_errors(metric, predictions, folds), np.ones(len(folds))])
        test_sizes += map(len, folds)
    replicates = np.hstack(list(fold_sums.values()))[:-1]
    errors, test_size = replicates.mean(axis=1), np.mean(test_sizes)
    if len(test_sizes) > 1 and test_size < dataset.row_count:
        factor = 1 / len(test_sizes) + test_size / (dataset.row_count - test_size)
    else:
        units = np.unique(predictions.unit_indices, return_inverse=True)[1]
        count = min(JACKKNIFE_GROUP_COUNT, unit_count := int(units.max()) + 1)
        groups = permute_indices(units, unit_count, derive_key(dataset.seed)) % count
        subsets = [groups != group for group in range(count)] if count > 1 else [slice(None)]
        replicates, factor = _compute_errors(metric, predictions, subsets), (count - 1) ** 2 / count
    degrees_of_freedom, deviations = replicates.shape[1] - 1, replicates - replicates.mean(axis=1)[:, None]
    covariance = factor * (deviations @ deviations.T) / np.float64(degrees_of_freedom)
    return scores._replace(
        errors=errors, fold_sums=fold_sums, covariance=ScoreCovariance(covariance, degrees_of_freedom)
    )
