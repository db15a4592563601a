"""The intervals and metrics of an evaluation, as one list for each field of `Candidate`."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from heldout.data.block import Block
from heldout.evaluation.evaluation import Evaluation
from heldout.evaluation.metric_scores import compute_fit_errors
from heldout.evaluation.scoring import HeldOutPredictions
from heldout.evaluation.setup import CandidateGroup
from heldout.inference.classification import compute_mean_auc
from heldout.inference.intervals import (
    CV_SE_INFLATION,
    compute_block_interval,
    compute_least_squares_inflation,
    compute_mean_interval,
    compute_rate_interval,
    compute_t_quantile,
)
from heldout.models.base import Fit
from heldout.models.refit import fit_or_fail
from heldout.numerics import Array
from heldout.parallel import map_tasks
from heldout.splits import LeaveOneOut

FieldValues: TypeAlias = dict[str, Sequence[Any]]  # a field's name to its value for each candidate


def to_finite_list(values: Array) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]


def compute_intervals(
    evaluation: Evaluation, smooth_mask: Array, level: float, selection_biases: Array | float = 0.0
) -> Array:
    """Return the intervals of the test errors, (candidates, 2), with `selection_biases` added to the upper limits.

    A test set, a single validation set or a time split describes the fits that were scored, so its SE is not inflated.
    """
    loss, moments = evaluation.dataset.schema.loss, evaluation.moments
    metric, by_loss = evaluation.dataset.schema.metric, evaluation.by_loss or evaluation
    if covariance := evaluation.scores.covariance:
        margins = compute_t_quantile(level, covariance.degrees_of_freedom) * np.sqrt(
            covariance.matrix.diagonal()
        )
        return (evaluation.mean_errors + np.array([-margins, margins + selection_biases])).T
    se_inflation = np.full(len(smooth_mask), CV_SE_INFLATION)
    if evaluation.chronological or (
        len(evaluation.repeats) == 1 and evaluation.repeats[0].folds.is_validation_set
    ):
        se_inflation[:] = 1
    elif loss.built_in and smooth_mask.any():
        se_inflation[smooth_mask] = compute_least_squares_inflation(
            by_loss.moments.mean, by_loss.training.errors
        )[smooth_mask]
    is_rate = metric.is_rate if metric else loss.built_in and loss.name == "error-rate"
    bounds = (compute_rate_interval if is_rate else compute_mean_interval)(moments, se_inflation, level)
    if evaluation.block_errors is not None:
        signed = evaluation.scores.negative_count > 0
        lower, upper = compute_block_interval(moments.mean, evaluation.block_errors, level, signed=signed).T
        bounds = np.column_stack([np.minimum(bounds[:, 0], lower), np.maximum(bounds[:, 1], upper)])
    bounds[:, 1] += selection_biases
    return np.clip(bounds, 0, 1 if is_rate else None) if loss.built_in else bounds


def compute_train_metrics(evaluation: Evaluation) -> FieldValues:
    """Return the measures of the fit on all rows. For validation sets, `train_error` is that of the scored fits."""
    errors = evaluation.training.errors
    if evaluation.uses_validation_sets:
        errors = np.mean(
            [_compute_scored_fit_errors(evaluation, repeat) for repeat in evaluation.repeats], axis=0
        )
    metrics: FieldValues = {"train_error": to_finite_list(evaluation.dataset.schema.scale.to_value(errors))}
    if (rss := evaluation.training.get_loss_sums("mse")) is not None:
        metrics |= {"rss": to_finite_list(rss), "train_r2": to_finite_list(1 - rss / evaluation.training.tss)}
    return metrics


def _compute_scored_fit_errors(evaluation: Evaluation, repeat: HeldOutPredictions) -> Array:
    """Return the training errors of the fits that predict the validation set of `repeat`."""
    dataset, folds, groups = evaluation.dataset, repeat.folds, evaluation.candidate_groups
    fold, loss = folds.test_folds[0], dataset.schema.loss

    def select_training_rows(block: Block) -> Block:
        return block.take_lazily(np.flatnonzero(folds.is_training(folds.assign(block), fold)))

    def refit_group(group: CandidateGroup) -> Fit:
        source = group.dataset
        if not source.formula.inputs:  # selecting rows would copy the predictors' matrix
            source = source.transform_blocks(lambda block: Block(block.columns, original=block.original))
        return fit_or_fail(group.model, source.transform_blocks(select_training_rows))

    fits = [
        cross_fit.fold_fits.get(fold) or refit_group(group)
        for group, cross_fit in zip(groups, repeat.cross_fits, strict=True)
    ]
    if dataset.schema.metric:
        return compute_fit_errors(dataset.select_training_rows(folds, fold), fits, len(evaluation.errors))
    is_squared_error = dataset.schema.family.power == 0 and loss.built_in and loss.name in ("mse", "deviance")
    known_sums = [fit.compute_rss() if is_squared_error else None for fit in fits]
    predictors = [
        fit.outputs.get("classes", fit.predict) if loss.uses_classes else fit.predict
        for fit, sums in zip(fits, known_sums, strict=True)
        if sums is None
    ]
    is_cheap = all(group.model.tags.smooth for group in groups)  # predicting a row costs less than copying it

    def kernel(block: Block) -> tuple[tuple[Array | float, ...], float]:
        block = block if is_cheap else select_training_rows(block)
        if not (w := block.weights * folds.is_training(folds.assign(block), fold)).any():
            return (0.0,) * len(predictors), 0.0
        return tuple(np.where(w > 0, loss(block.y, predict(block)), 0) @ w for predict in predictors), w.sum()

    column_count = 2 * len(evaluation.errors)
    if len(predictors) > 1:  # more than the baseline
        column_count += dataset.layout.choose_dense_column_count(dataset.row_count)
    computed_sums, weight = dataset.reduce(kernel, column_count=column_count)
    remaining_sums = iter(computed_sums)
    return np.hstack([next(remaining_sums) if sums is None else sums for sums in known_sums]) / weight


def compute_selection_frequencies(evaluation: Evaluation) -> list[dict[str, float] | None]:
    """Return, for each candidate that selects terms, the fraction of the folds that selected each term."""
    frequencies: list[dict[str, float] | None] = []
    for group_index, group in enumerate(evaluation.candidate_groups):
        full_selection = evaluation.fits[group_index].selection
        fold_fits = [
            repeat.cross_fits[group_index].fold_fits.get(fold)
            for repeat in (evaluation.repeats if full_selection else ())
            for fold in repeat.folds.test_folds
        ]
        selections = [selection for fit in fold_fits if fit and (selection := fit.selection)]
        if not full_selection or len(selections) < len(
            fold_fits
        ):  # as for a test set or an approximate route
            frequencies += [None] * len(group.labels)
            continue
        names = list(
            dict.fromkeys(chain(full_selection.names, *(selection.names for selection in selections)))
        )
        positions = {name: index for index, name in enumerate(names)}
        counts = np.zeros((len(group.labels), len(names)))
        for selection in selections:
            counts[:, np.array([positions[name] for name in selection.names], np.intp)] += selection.mask
        frequencies += [dict(zip(names, row, strict=True)) for row in (counts / len(selections)).tolist()]
    return frequencies


def compute_test_metrics(evaluation: Evaluation) -> FieldValues:
    values = to_finite_list(evaluation.dataset.schema.scale.to_value(evaluation.errors))
    metrics = {"test_error": values, **_compute_fold_errors(evaluation)}
    metrics["selection_frequency"] = compute_selection_frequencies(evaluation)
    if (totals := evaluation.scores.totals) is not None:
        is_defined = (totals[:-1] > 0) & (totals[-1] >= 0)
        metrics["actual_to_expected"] = to_finite_list(np.where(is_defined, totals[-1] / totals[:-1], np.nan))
    if evaluation.dataset.schema.family.power is None:
        return metrics | _compute_classification_metrics(evaluation)
    response = evaluation.response
    r2 = 1 - _get_metric(evaluation, "mse") * response.weight / response.tss
    return metrics | {"test_r2": to_finite_list(r2)}


def _compute_fold_errors(evaluation: Evaluation) -> FieldValues:
    """Return `fold_errors`, `fold_mean` and `repeat_errors` for all candidates, where defined."""
    if (sums := evaluation.fold_sums) is None:
        is_unweighted_loo = (
            isinstance(evaluation.split, LeaveOneOut)
            and not (evaluation.dataset.grouped or evaluation.by_loss)
            and evaluation.moments.weight == evaluation.scores.row_count
        )
        return {"fold_mean": to_finite_list(evaluation.errors)} if is_unweighted_loo else {}
    to_value, fold_errors = evaluation.dataset.schema.scale.to_value, evaluation.scores.fold_errors
    errors = to_value(sums[:-1] / sums[-1] if fold_errors is None else fold_errors)
    metrics: FieldValues = {
        "fold_errors": [tuple(to_finite_list(values)) for values in errors],
        "fold_mean": to_finite_list(np.nansum(errors, axis=1) / (~np.isnan(errors)).sum(axis=1)),
    }
    if len(evaluation.repeats) > 1:
        totals = np.array(
            [values.sum(axis=1) for _, values in sorted((evaluation.scores.fold_sums or {}).items())]
        ).T
        metrics["repeat_errors"] = [tuple(values) for values in to_value(totals[:-1] / totals[-1]).tolist()]
    return metrics


def is_baseline_biased(evaluation: Evaluation) -> bool:
    """Return whether leave-one-out inflates the baseline's error rate.

    With balanced classes, the held-out row's class is the training minority, which the baseline never predicts.
    """
    loss, majority_error = evaluation.dataset.schema.loss, evaluation.majority_class_error
    is_loo_error_rate = (
        loss.built_in and loss.name == "error-rate" and isinstance(evaluation.split, LeaveOneOut)
    )
    return (
        is_loo_error_rate
        and majority_error is not None
        and bool((evaluation.by_loss or evaluation).errors[-1] > majority_error + 1e-12)
    )


def _get_metric(evaluation: Evaluation, name: str) -> Array:
    """Return each candidate's mean of the secondary loss `name`, or the test errors if it is the main loss."""
    sums = (evaluation.scores.secondary_losses or {}).get(name)
    return (evaluation.by_loss or evaluation).errors if sums is None else sums / evaluation.moments.weight


def _compute_classification_metrics(evaluation: Evaluation) -> FieldValues:
    """Return the losses and confusion matrices and, for two classes, specificity, sensitivity and AUC."""
    counts, classes = evaluation.scores.confusion, evaluation.dataset.schema.classes or ("0", "1")
    assert counts is not None
    is_integral = np.allclose(counts, counts.round(), rtol=1e-12, atol=1e-9)
    metrics: FieldValues = {
        **{
            name.replace("-", "_"): to_finite_list(_get_metric(evaluation, name))
            for name in ("error-rate", "log-loss", "brier")
        },
        "confusion": [
            {
                actual: dict(zip(classes, row, strict=True))
                for actual, row in zip(classes, matrix, strict=True)
            }
            for matrix in (counts.round().astype(int) if is_integral else counts).tolist()
        ],
    }
    if len(classes) == 2:
        rates = counts.diagonal(axis1=1, axis2=2) / counts.sum(axis=2)
        metrics |= {"specificity": to_finite_list(rates[:, 0]), "sensitivity": to_finite_list(rates[:, 1])}
    if (metric := evaluation.dataset.schema.metric) and metric.name == "auc":
        metrics["auc"] = to_finite_list(metric.scale.to_value(evaluation.errors))
    elif evaluation.scores.auc_inputs:
        metrics["auc"] = to_finite_list(_compute_aucs(evaluation))
    return metrics


def _compute_aucs(evaluation: Evaluation) -> Array:
    """Compute each candidate's AUC, averaged over repeats. Leave-one-out pools its folds."""
    pooled, by_repeat = isinstance(evaluation.split, LeaveOneOut), []
    for blocks in (evaluation.scores.auc_inputs or {}).values():
        y, w, predictions, fold_ids = (
            np.concatenate(arrays, axis=-1) for arrays in zip(*blocks, strict=True)
        )
        auc_folds = 0 * fold_ids if pooled else fold_ids
        chunks = np.array_split(predictions, len(predictions) if len(y) > 20_000 else 1)
        compute_auc = partial(compute_mean_auc, y, w, fold_ids=auc_folds)
        by_repeat.append(np.concatenate(list(map_tasks(compute_auc, chunks))))
    # Without predictors, leaving a row out shifts its score away from its class, giving an AUC of 0.
    is_intercept_only = [
        not evaluation.candidate_groups[group_index].dataset.formula.inputs
        for group_index, _ in evaluation.candidate_indices
    ]
    return np.where(is_intercept_only, 0.5, np.mean(by_repeat, axis=0))
