"""Racing: stop refitting the candidates that are clearly worse than the leader after a few folds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from heldout.data.block import Block
from heldout.errors import InputError
from heldout.evaluation.evaluate import CrossValidation, RepeatedFolds, cross_validate, score_predictions
from heldout.evaluation.scoring import HeldOutPredictions
from heldout.evaluation.setup import CandidateGroup
from heldout.inference.verdicts import find_best_index
from heldout.models.base import CrossFit, Failure, Fit, Model
from heldout.models.refit import combine_fold_fits, fit_or_fail, make_nan_fit, refit, unwrap_model
from heldout.models.skipping import SkippingModel
from heldout.models.wrappers.base import ModelWrapper
from heldout.numerics import Array
from heldout.splits import FoldAssignment

MIN_RACE_FOLD_COUNT = 3


def _is_refitted(model: Model) -> bool:
    inner = unwrap_model(model)
    return isinstance(inner, SkippingModel) or type(inner).shortcut is Model.shortcut


def _skip_candidates(model: Model, failures: Mapping[int, Failure]) -> Model:
    """Return `model` without the work for `failures`, if it can leave that out."""
    if isinstance(model, ModelWrapper):
        return replace(model, inner=_skip_candidates(model.inner, failures))
    return model.skip_candidates(failures) if isinstance(model, SkippingModel) else model


@dataclass(eq=False)
class _RacedGroup:
    """The fits that a group has so far, and its candidates that are out of the race."""

    group: CandidateGroup
    failures: dict[int, Failure] = field(default_factory=dict)
    fold_fits: dict[int, dict[int, Fit]] = field(default_factory=dict)  # by repeat and fold
    full_fit: Fit | None = None

    def fit_folds(
        self, repeat: int, folds: FoldAssignment, fold_count: int, with_full_fit: bool = False
    ) -> CrossFit:
        """Extend the fits of `repeat` to the first `fold_count` of its test folds, and return them."""
        dataset, fits = self.group.dataset, self.fold_fits.setdefault(repeat, {})
        pending_folds = folds.test_folds[len(fits) : fold_count]
        if len(self.failures) == len(self.group.labels):
            nan_fit = make_nan_fit(dataset, [self.failures[index] for index in range(len(self.failures))])
            fits |= dict.fromkeys(pending_folds, nan_fit)
            self.full_fit = nan_fit
        else:
            model = _skip_candidates(self.group.model, self.failures)
            cross_fit = refit(model, dataset, folds, pending_folds, with_full_fit=with_full_fit)
            fits |= cross_fit.fold_fits
            if with_full_fit:
                self.full_fit = cross_fit.fit or fit_or_fail(model, dataset)
        cross_fit = combine_fold_fits(folds, dict(fits))
        self.failures = {**cross_fit.failures, **self.failures}
        return replace(cross_fit, route="refit", failures=dict(self.failures))


def _check_folds(folds: RepeatedFolds) -> None:
    first = folds.repeats[0]
    if first.out_of_bag or first.chronological or len(first.test_folds) <= MIN_RACE_FOLD_COUNT:
        raise InputError(
            f"race=True needs more than {MIN_RACE_FOLD_COUNT} folds that are not ordered in time, and cannot use "
            f"{'a test set' if folds.split is None else f'cv={folds.split}'}. Use cv=10, or remove race."
        )


def _mask_folds(folds: FoldAssignment, fold_count: int, block: Block) -> Array:
    return folds.assign(block) < folds.test_folds.start + fold_count


def race_candidates(
    candidate_groups: Sequence[CandidateGroup], folds: RepeatedFolds, level: float, reference: str | None
) -> CrossValidation:
    """Like `cross_validate`, but drop each refitted candidate once its verdict on the folds so far is `worse`.

    The last group is the baseline, which never leads. The candidate labelled `reference` is never dropped.
    """
    _check_folds(folds)
    raced = {
        index: _RacedGroup(group)
        for index, group in enumerate(candidate_groups[:-1])
        if _is_refitted(group.model)
    }
    other_indices = [index for index in range(len(candidate_groups)) if index not in raced]
    others = cross_validate([candidate_groups[index] for index in other_indices], folds)

    def fit_folds(repeat: int, fold_count: int, with_full_fit: bool = False) -> list[CrossFit]:
        cross_fits = dict(zip(other_indices, others.repeats[repeat].cross_fits, strict=True))
        for index, group in raced.items():
            cross_fits[index] = group.fit_folds(repeat, folds.repeats[repeat], fold_count, with_full_fit)
        return [cross_fits[index] for index in range(len(candidate_groups))]

    labels = [label for group in candidate_groups for label in group.labels]
    first, fold_count = folds.repeats[0], MIN_RACE_FOLD_COUNT
    while raced and len(labels) > 2 and fold_count < len(first.test_folds):
        mask = partial(_mask_folds, first, fold_count)
        cross_fits = [replace(cross_fit, scored_mask=mask) for cross_fit in fit_folds(0, fold_count)]
        evaluation = score_predictions(
            CrossValidation(candidate_groups, folds, [HeldOutPredictions(first, cross_fits)], [])
        )
        if (leader := find_best_index(evaluation.errors[:-1])) is not None:
            failure = Failure(
                "dropped",
                f"after {fold_count:,} of {len(first.test_folds):,} folds, it was worse than {labels[leader]}.",
            )
            for index in np.flatnonzero(evaluation.distribution.flag_worse(leader, level)):
                group_index, setting_index = evaluation.candidate_indices[index]
                if group_index in raced and labels[index] != reference:
                    raced[group_index].failures.setdefault(setting_index, failure)
        fold_count += (fold_count + 1) // 2  # every test is a chance of a false drop, so they become rarer
    repeats = [
        HeldOutPredictions(
            assignment, fit_folds(repeat, len(assignment.test_folds), with_full_fit=not repeat)
        )
        for repeat, assignment in enumerate(folds.repeats)
    ]
    fits = dict(zip(other_indices, others.fits, strict=True))
    fits |= {index: group.full_fit for index, group in raced.items() if group.full_fit}
    return CrossValidation(candidate_groups, folds, repeats, [fits[index] for index in range(len(fits))])
