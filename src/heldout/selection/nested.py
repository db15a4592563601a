"""Nested cross-validation: each outer fold selects a candidate from its training rows alone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, get_args

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.errors import InputError
from heldout.evaluation.evaluate import apply_metric, evaluate_split, rebind_groups
from heldout.evaluation.evaluation import Evaluation
from heldout.evaluation.scoring import HeldOutPredictions, reduce_losses
from heldout.evaluation.setup import CandidateGroup
from heldout.inference.verdicts import find_best_index
from heldout.messages import format_count
from heldout.models.base import CrossFit, Estimates, Output, Predictor
from heldout.models.refit import fit_or_fail, get_workload_key, map_over_dataset, strip_rows
from heldout.numerics import Array
from heldout.results.comparison import NestedResult, to_finite_or_none
from heldout.selection.criteria import compute_criteria
from heldout.selection.metrics import compute_intervals
from heldout.splits import FoldAssignment, KFold, OutOfBag, Split


class InnerSelection(NamedTuple):
    """The candidate selected within one outer fold."""

    candidate_index: int | None  # None if no candidate has an inner test error
    used_fallback: bool  # the outer split could not divide these rows, so k-fold was used


def check_nestable(dataset: Dataset, split: Split, has_test_set: bool) -> None:
    """Raise InputError unless `split` has outer folds and `dataset` fits in memory."""
    if isinstance(split, OutOfBag) and not has_test_set:
        raise InputError("nested needs outer folds to choose within, and out-of-bag has none. Use cv 10.")
    dataset.gather()


def compute_nested_error(
    evaluation: Evaluation, dataset: Dataset, split: Split, level: float, select_by: str = "cv"
) -> tuple[NestedResult, list[str]]:
    """Estimate the test error of model selection, reusing the held-out predictions in `evaluation`.

    `dataset` holds the training rows. With a test set they form the only outer fold, and `split` is the inner
    split.
    """
    groups = evaluation.candidate_groups[:-1]
    labels = [label for group in evaluation.candidate_groups for label in group.labels]
    excluded = [index for index, failure in evaluation.failures.items() if failure.status != "infinite"]
    select = partial(
        _select_candidate,
        rebind_groups(groups, strip_rows(dataset)),
        split,
        select_by,
        [index for index in excluded if index < len(labels) - 1],
    )
    if evaluation.split is None:
        selections = [[select(dataset)]]
    else:
        workload = get_workload_key((group.model for group in groups), dataset)
        selections = [
            map_over_dataset(partial(_select_in_fold, select, folds), dataset, folds.test_folds, workload)
            for folds in (repeat.folds for repeat in evaluation.repeats)
        ]
    all_selections = [selection for repeat_selections in selections for selection in repeat_selections]
    counts = Counter(selection.candidate_index for selection in all_selections)
    counts_by_label = {label: counts[index] for index, label in enumerate(labels) if index in counts}
    notes = []
    if fallback_count := sum(selection.used_fallback for selection in all_selections):
        notes.append(
            f"In {format_count(fallback_count, 'outer fold')} the split could not divide the training rows again, "
            "so the inner split there is k-fold."
        )
    if None in counts:
        notes.append(
            f"There is no nested error, because in {format_count(counts[None], 'outer fold')} no candidate has an "
            "inner test error. Give more rows, or a simpler candidate."
        )
        return NestedResult(None, None, counts_by_label), notes
    repeats = [
        _apply_selections(repeat, repeat_selections)
        for repeat, repeat_selections in zip(evaluation.repeats, selections, strict=True)
    ]
    selected = replace(
        evaluation, repeats=repeats, scores=reduce_losses(evaluation.dataset, repeats, [], len(labels))[1]
    )
    selected, scale = apply_metric(selected, np.zeros(1, bool)), dataset.schema.scale
    lower, upper = scale.to_bounds(compute_intervals(selected, np.zeros(1, bool), level))[0].tolist()
    interval = (lower, upper) if np.isfinite(upper - lower) else None
    return NestedResult(
        to_finite_or_none(scale.to_value(selected.mean_errors)[0]), interval, counts_by_label
    ), notes


def _select_in_fold(
    select: partial[InnerSelection], folds: FoldAssignment, dataset: Dataset, fold: int
) -> InnerSelection:
    return select(dataset.with_block(dataset.select_training_rows(folds, fold).gather()))


def _select_candidate(
    candidate_groups: Sequence[CandidateGroup],
    split: Split,
    select_by: str,
    excluded: Sequence[int],
    dataset: Dataset,
) -> InnerSelection:
    """Select, on `dataset` alone, the best candidate that is not in `excluded`."""
    groups = rebind_groups(candidate_groups, dataset)
    if select_by != "cv":
        values = _compute_criterion(groups, dataset, select_by)
        values[excluded] = np.nan
        return InnerSelection(find_best_index(values), False)
    unit_count, used_fallback = int(dataset.strata.sum()), False
    if unit_count < 2:
        return InnerSelection(None, False)
    if isinstance(split, KFold):
        split = replace(split, k=min(split.k, unit_count))
    else:
        try:
            split.assign_folds(dataset)
        except InputError:  # only one time or fold remains, or the splitter uses fixed row indices
            split, used_fallback = KFold(min(10, unit_count)), True
    errors = evaluate_split(groups, dataset, split, with_details=False).errors.copy()
    errors[excluded] = np.nan
    return InnerSelection(find_best_index(errors), used_fallback)


def _compute_criterion(groups: Sequence[CandidateGroup], dataset: Dataset, name: str) -> Array:
    """Fit `groups` on `dataset`, and return each candidate's information criterion `name`, or NaN."""
    fits = [fit_or_fail(group.model, group.dataset) for group in groups]
    estimates = [
        Estimates() if index in fit.failures else fit.get_estimates(index)
        for group, fit in zip(groups, fits, strict=True)
        for index in range(len(group.labels))
    ]
    training = reduce_losses(dataset, [], fits, len(estimates))[0]
    return np.array(
        [getattr(criteria, name) for criteria in compute_criteria(dataset, estimates, training)], float
    )


def _apply_selections(repeat: HeldOutPredictions, selections: Sequence[InnerSelection]) -> HeldOutPredictions:
    """Return held-out predictions that use, for each row, the candidate selected in its fold."""
    folds, selected_indices = repeat.folds, np.array([selection.candidate_index for selection in selections])

    def select_winners(predict: Predictor, block: Block) -> Array:
        candidate_indices = selected_indices[folds.assign(block).astype(np.intp) - folds.test_folds.start]
        return predict(block)[candidate_indices, np.arange(len(block))][None]

    outputs = {
        output: partial(select_winners, partial(repeat.predict_output, output))
        for output in get_args(Output)
        if repeat.has_output(output)
    }
    return HeldOutPredictions(folds, [CrossFit(partial(select_winners, repeat.predict), outputs=outputs)])
