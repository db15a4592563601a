"""The steps of an evaluation: assign folds, cross-validate and score."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from heldout.data.dataset import Dataset
from heldout.data.sources import InMemorySource
from heldout.errors import InputError
from heldout.evaluation.evaluation import Evaluation
from heldout.evaluation.metric_scores import (
    SINGLE_TEST_FOLD,
    check_prediction_count,
    compute_fit_errors,
    score_by_metric,
)
from heldout.evaluation.scoring import (
    HeldOutPredictions,
    HeldOutScores,
    TrainingSums,
    reduce_losses,
)
from heldout.evaluation.setup import CandidateGroup
from heldout.models import refit
from heldout.models.base import CrossFit, Fit
from heldout.numerics import Array
from heldout.splits import FoldAssignment, LeaveOneOut, Split

_MAX_AUC_CELL_COUNT = 2e7  # the AUC needs all predictions in memory, so it is omitted above this
MAX_TUNED_FOLD_COUNT = 1_000


class RepeatedFolds(NamedTuple):
    """The fold assignment of each repeat of a split."""

    split: Split | None  # None for a test set
    training: Dataset
    scored: Dataset  # `training` itself, or the test set
    repeats: Sequence[FoldAssignment]


class CrossValidation(NamedTuple):
    """The held-out predictors of all candidates, before any row is scored."""

    candidate_groups: Sequence[CandidateGroup]
    folds: RepeatedFolds
    repeats: Sequence[HeldOutPredictions]
    fits: Sequence[Fit]  # on all training rows, by group


def assign_folds(dataset: Dataset, split: Split | Dataset) -> RepeatedFolds:
    """Assign the rows of `dataset` to folds by `split`. A test set is one fold that never trains."""
    if isinstance(split, Dataset):
        return RepeatedFolds(None, dataset, split, [SINGLE_TEST_FOLD])
    return RepeatedFolds(split, dataset, dataset, dataset.assign_folds(split))


def cross_validate(
    candidate_groups: Sequence[CandidateGroup], folds: RepeatedFolds, *, with_details: bool = True
) -> CrossValidation:
    """Fit every group without each fold, by its shortcut or by refitting, and if `with_details` on all rows."""

    def cross_fit_group(group: CandidateGroup, repeat: int) -> CrossFit:
        if folds.split is None:
            fit = refit.fit_or_fail(group.model, group.dataset)
            return CrossFit(fit.predict, fit=fit, outputs=fit.outputs)
        with_full_fit = with_details and not repeat
        return refit.cross_validate(
            group.model, group.dataset, folds.repeats[repeat], with_full_fit=with_full_fit
        )

    check_prediction_count(folds.scored, sum(len(group.labels) for group in candidate_groups))
    _check_procedure(folds)
    column_count = max(group.dataset.layout.column_count for group in candidate_groups)
    map_groups = partial(
        folds.training.source.map_sharing_passes, items=candidate_groups, column_count=column_count
    )
    repeats = [
        HeldOutPredictions(assignment, map_groups(partial(cross_fit_group, repeat=repeat)))
        for repeat, assignment in enumerate(folds.repeats)
    ]
    cross_fits = dict(zip(candidate_groups, repeats[0].cross_fits, strict=True))

    def fit_group(group: CandidateGroup) -> Fit:
        return cross_fits[group].fit or refit.fit_or_fail(group.model, group.dataset)

    fits = map_groups(fit_group) if with_details else []
    return CrossValidation(candidate_groups, folds, repeats, fits)


def _check_procedure(folds: RepeatedFolds) -> None:
    """Refuse the splits under which a threshold or imputed values cannot be learnt for each fold."""
    schema, assignment = folds.training.schema, folds.repeats[0]
    if assignment.out_of_bag and (schema.tunes_threshold or schema.imputed_keys & schema.incomplete_keys):
        option = "threshold='tune'" if schema.tunes_threshold else "missing='impute'"
        raise InputError(f"{option} is learnt within each training fold, and cv='oob' has none. Use cv=10.")
    if schema.tunes_threshold and assignment.fold_count > MAX_TUNED_FOLD_COUNT:
        raise InputError(
            f"threshold='tune' cross-validates within each of {assignment.fold_count:,} folds, and the limit is "
            f"{MAX_TUNED_FOLD_COUNT:,}. Use cv=10."
        )


def score_predictions(cross_validation: CrossValidation) -> Evaluation:
    """Reduce the held-out and training predictions to the moments of their losses."""
    groups, (split, training_dataset, dataset, _), repeats, fits = cross_validation
    training, scores = _score_groups(
        groups, dataset, repeats, [] if split is None else fits, with_auc=bool(fits)
    )
    response = scores.response or training.response
    if split is None:
        training = _score_groups(groups, training_dataset, [], fits)[0]
    if scores.moments is None:
        raise InputError(f"No row is held out under {split}. Use more trees or rows, or another split.")
    if split is None or isinstance(split, LeaveOneOut):
        scores = scores._replace(fold_sums=None)
    evaluation = Evaluation(groups, split, dataset, repeats, fits, training, scores, response)
    if not (metric := dataset.schema.metric):
        return evaluation
    is_constant = np.array([not group.dataset.formula.inputs for group in groups for _ in group.labels])
    evaluation = apply_metric(evaluation, is_constant)
    if not fits:
        return evaluation
    if np.isnan(evaluation.mean_errors).all() and len(scores.non_finite or ()) < len(is_constant):
        raise InputError(
            f"loss={metric.name!r} is undefined on the held-out rows, as when a fold has one class only or Gini "
            "has a negative response. Use larger folds, or another loss."
        )
    sums = compute_fit_errors(training_dataset, fits, len(is_constant)) * training.weight
    return replace(evaluation, training=training._replace(by_fit=training.by_fit | {"main": (sums,)}))


def apply_metric(evaluation: Evaluation, is_constant: Array) -> Evaluation:
    """Return `evaluation` scored by its schema's metric, if any. `is_constant` marks candidates that rank no row."""
    if not evaluation.dataset.schema.metric:
        return evaluation
    scores = score_by_metric(evaluation.dataset, evaluation.repeats, evaluation.scores, is_constant)
    if evaluation.scores.fold_sums is None:
        scores = scores._replace(fold_sums=None)
    return replace(evaluation, scores=scores, by_loss=evaluation)


def evaluate_split(
    candidate_groups: Sequence[CandidateGroup],
    dataset: Dataset,
    split: Split | Dataset,
    *,
    with_details: bool = True,
) -> Evaluation:
    """Assign folds, cross-validate and score. Without details, only the test errors' moments are computed."""
    return score_predictions(
        cross_validate(candidate_groups, assign_folds(dataset, split), with_details=with_details)
    )


def rebind_groups(candidate_groups: Sequence[CandidateGroup], dataset: Dataset) -> list[CandidateGroup]:
    """Return `candidate_groups` bound to `dataset`, which holds other rows of the same table."""
    return [
        replace(group, dataset=replace(dataset, layout=group.dataset.layout)) for group in candidate_groups
    ]


def _score_groups(
    candidate_groups: Sequence[CandidateGroup],
    dataset: Dataset,
    repeats: Sequence[HeldOutPredictions],
    fits: Sequence[Fit],
    with_auc: bool = False,
) -> tuple[TrainingSums, HeldOutScores]:
    """Score the predictions, retaining them for the AUC if `with_auc` is true and memory allows."""
    candidate_count = sum(len(group.labels) for group in candidate_groups)
    with_auc &= dataset.schema.family.name == "binomial" and isinstance(dataset.source, InMemorySource)
    with_auc &= (candidate_count + 3) * dataset.row_count * len(repeats) <= _MAX_AUC_CELL_COUNT
    return reduce_losses(dataset, repeats, fits, candidate_count, with_auc=with_auc)
