"""The held-out predictions and scores of all candidates under one split."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.data.validation.column_spec import format_row_numbers
from heldout.evaluation.scoring import (
    HeldOutPredictions,
    HeldOutScores,
    ResponseMoments,
    TrainingSums,
)
from heldout.evaluation.setup import CandidateGroup
from heldout.inference.moments import Moments
from heldout.inference.verdicts import ErrorDistribution
from heldout.models.base import CrossFit, Failure, Fit
from heldout.numerics import Array
from heldout.splits import Split

MIN_TIME_BLOCKS = 4  # fewer give too few degrees of freedom to replace the rows as units

MAX_TIME_BLOCKS = 10  # more are merged, because short periods are correlated with their neighbours


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The held-out predictions and scores of all candidates under one split."""

    candidate_groups: Sequence[CandidateGroup]
    split: Split | None  # None for a test set
    dataset: Dataset  # the rows that are scored
    repeats: Sequence[HeldOutPredictions]
    fits: Sequence[Fit]  # one full-data fit per group; empty unless `with_details`
    training: TrainingSums
    scores: HeldOutScores
    response: ResponseMoments  # over the scored rows
    # If `scores` are a metric's, the same evaluation under the schema's per-row loss.
    by_loss: "Evaluation | None" = None

    @property
    def mean_errors(self) -> Array:
        """Each candidate's test error, for which lower is better, whether or not it failed."""
        return self.moments.mean if self.scores.errors is None else self.scores.errors

    @property
    def moments(self) -> Moments:
        assert self.scores.moments
        return self.scores.moments

    @cached_property
    def candidate_indices(self) -> list[tuple[int, int]]:
        """The (group index, setting index) of each candidate."""
        return [
            (group_index, setting_index)
            for group_index, group in enumerate(self.candidate_groups)
            for setting_index in range(len(group.labels))
        ]

    @cached_property
    def failures(self) -> dict[int, Failure]:
        """The failure of each candidate that could not be fitted or has a non-finite loss, by index."""
        failures, non_finite = {}, self.scores.non_finite or {}
        by_group = [
            {
                setting_index: failure
                for source in self.get_group_fits(group_index)[::-1]
                for setting_index, failure in source.failures.items()
            }
            for group_index in range(len(self.candidate_groups))
        ]
        for index, (group_index, setting_index) in enumerate(self.candidate_indices):
            if setting_index in by_group[group_index]:
                failures[index] = by_group[group_index][setting_index]
            elif self.by_loss and index not in non_finite and not math.isfinite(self.mean_errors[index]):
                failures[index] = Failure("infinite", "its metric is not finite. Use another loss.")
            elif not math.isfinite(self.mean_errors[index]):
                row_count, input_indices = non_finite.get(index, (0, []))
                location = (
                    f" in {format_row_numbers(np.array(input_indices), row_count)}" if row_count else ""
                )
                cause = "overflows or is not a number"
                if self.dataset.schema.family.power != 0:
                    cause = "rules out what happened there, or lies outside the family's range"
                reason = (
                    f"its loss is infinite{location}: the held-out prediction {cause}. Simplify the model."
                )
                failures[index] = Failure("infinite", reason)
        return failures

    def get_group_fits(self, group_index: int) -> list[Fit | CrossFit]:
        """Return the group's full-data fit and cross-fits, which hold its failures and warnings."""
        return [
            *self.fits[group_index : group_index + 1],
            *(repeat.cross_fits[group_index] for repeat in self.repeats),
        ]

    @cached_property
    def majority_class_error(self) -> float | None:
        """The error rate of always predicting the majority class; None for regression or a threshold other than 0.5."""
        if self.scores.confusion is None or self.dataset.schema.threshold != 0.5:
            return None
        class_weights = self.scores.confusion[0].sum(axis=1)
        return float(1 - class_weights.max() / class_weights.sum())

    @cached_property
    def errors(self) -> Array:
        """Each candidate's test error, or NaN."""
        errors = self.mean_errors.copy()
        errors[list(self.failures)] = np.nan
        return errors

    @cached_property
    def fold_sums(self) -> Array | None:
        """Each candidate's Σ w·loss, and last Σw, in every scored fold of every repeat."""
        if not self.scores.fold_sums:
            return None
        sums = np.hstack([repeat_sums for _, repeat_sums in sorted(self.scores.fold_sums.items())])
        return sums[:, sums[-1] > 0]

    @property
    def chronological(self) -> bool:
        return self.repeats[0].folds.chronological

    @property
    def uses_validation_sets(self) -> bool:
        return self.split is not None and all(repeat.folds.is_validation_set for repeat in self.repeats)

    @cached_property
    def block_errors(self) -> Array | None:
        """The errors of a time split's periods, (candidates, blocks), if they are the units of inference."""
        sums = self.fold_sums
        if (
            not self.chronological
            or self.scores.covariance
            or sums is None
            or sums.shape[1] < MIN_TIME_BLOCKS
        ):
            return None
        block_count = min(sums.shape[1], MAX_TIME_BLOCKS)
        sums = np.add.reduceat(sums, np.arange(block_count) * sums.shape[1] // block_count, axis=1)
        return sums[:-1] / sums[-1]

    @cached_property
    def distribution(self) -> ErrorDistribution:
        """The joint distribution of the test errors. The last entry is the baseline."""
        if covariance_of_scores := self.scores.covariance:
            return ErrorDistribution(self.errors, *covariance_of_scores, len(self.errors) - 1, signed=True)
        signed = self.scores.negative_count > 0
        by_unit = ErrorDistribution.from_moments(
            self.moments, self.errors, len(self.errors) - 1, signed=signed
        )
        if self.block_errors is None:
            return by_unit
        block_count = self.block_errors.shape[1]
        covariance = np.atleast_2d(np.cov(self.block_errors)) / block_count
        return replace(by_unit, covariance=covariance, degrees_of_freedom=block_count - 1, by_row=by_unit)

    def predict_held_out(self, block: Block, candidates: Sequence[int], *, as_classes: bool = False) -> Array:
        """These candidates' predictions, averaged over repeats. Rows that were never scored get NaN.

        With `as_classes`, a model that chooses its own classes gives their indicators instead of probabilities.
        """
        class_count, indices = len(self.dataset.schema.classes), self.candidate_indices
        total = np.zeros((len(candidates), len(block), *([class_count] if class_count > 2 else [])))
        score_counts = np.zeros(total.shape[1:])
        for repeat in self.repeats:
            selection = (
                slice(None) if (mask := repeat.get_scored_mask(block)) is None else np.flatnonzero(mask)
            )
            if len(scored_block := block.take(selection)):
                models = {
                    group_index: repeat.cross_fits[group_index]
                    for group_index in {indices[index][0] for index in candidates}
                }
                predictions = {
                    group_index: (
                        model.outputs.get("classes", model.predict) if as_classes else model.predict
                    )(scored_block)
                    for group_index, model in models.items()
                }
                total[:, selection] += [
                    predictions[indices[index][0]][indices[index][1]] for index in candidates
                ]
                score_counts[selection] += 1
        total[
            [index in self.failures and self.failures[index].status != "infinite" for index in candidates]
        ] = np.nan
        return total / score_counts
