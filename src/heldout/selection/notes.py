"""Diagnostic notes on a comparison."""

from collections.abc import Mapping, Sequence

import numpy as np

from heldout.data.block import RESPONSE, Block
from heldout.evaluation.evaluation import Evaluation
from heldout.evaluation.setup import EvaluationSetup
from heldout.messages import format_count, format_list
from heldout.models.approximate_loo import APPROXIMATE_LOO_WARNING
from heldout.models.refit import unwrap_model
from heldout.numerics import Array
from heldout.results.comparison import Candidate
from heldout.selection.criteria import INCOMPARABLE_NOTE, has_incomparable_likelihoods
from heldout.selection.dispersion import check_overdispersion
from heldout.selection.duplicates import estimate_duplicate_fraction
from heldout.selection.floor_notes import check_floored_predictions
from heldout.selection.metrics import is_baseline_biased
from heldout.splits import LeaveOneOut

_MAX_REASON_COUNT = 6
_MIN_RELATIVE_IMPROVEMENT = 0.005  # relative decrease in error at the last step of a path


def format_warning_notes(evaluation: Evaluation) -> list[str]:
    """Return one note per warning template, naming its subjects and, unless all, the affected models."""
    subjects: dict[str, dict[str, None]] = {}
    paths: dict[str, dict[str, None]] = {}
    for group_index, group in enumerate(evaluation.candidate_groups):
        for template, subject in (
            warning for source in evaluation.get_group_fits(group_index) for warning in source.warnings
        ):
            subjects.setdefault(template, {})[subject] = None
            paths.setdefault(template, {})[group.path] = None
    if approximation_errors := subjects.get(APPROXIMATE_LOO_WARNING):
        subjects[APPROXIMATE_LOO_WARNING] = {max(approximation_errors, key=float): None}
    model_count = len({group.path for group in evaluation.candidate_groups[:-1]})
    return [
        template.replace("{}", format_list(template_subjects, max_items=8))
        + (
            f" This concerns {format_list(paths[template], max_items=3)}."
            if len(paths[template]) < model_count
            else ""
        )
        for template, template_subjects in subjects.items()
    ]


def _check_duplicates(evaluation: Evaluation) -> list[str]:
    """Return a note if duplicated rows may leak into a flexible model's test folds."""
    groups = evaluation.candidate_groups
    flexible_paths = {group.path: None for group in groups if group.model.tags.expensive}
    if not flexible_paths or evaluation.split is None or evaluation.dataset.grouped:
        return []
    keys = list({key: None for group in groups for key in group.dataset.formula.inputs})
    if not (duplicate_fraction := estimate_duplicate_fraction(evaluation.dataset, keys)):
        return []
    return [
        f"About {duplicate_fraction:.0%} of the rows duplicate another row, so the test error of "
        f"{format_list(flexible_paths, max_items=3)} may be too low. If they are copies "
        "or repeated measurements, keep each set together with the option groups."
    ]


def _check_offset_scales(evaluation: Evaluation) -> list[str]:
    """Return a note if the models add an offset on different scales."""
    scales = {
        group.offset_scale: group.path for group in evaluation.candidate_groups[-2::-1] if group.offset_scale
    }
    if len(scales) < 2:
        return []
    scales_text = format_list(f"{scale} for {path}" for scale, path in sorted(scales.items()))
    return [
        f"An offset is added on each model's own scale, and these differ: {scales_text}. Check that it suits them all."
    ]


def check_extra_splits(
    extra_evaluations: Mapping[str, Evaluation], records: Sequence[Candidate]
) -> list[str]:
    """Return notes on candidates that have a test error under the main split but not under an extra one."""
    reasons: dict[tuple[str, str], list[str]] = {}
    for name, evaluation in extra_evaluations.items():
        for index, failure in evaluation.failures.items():
            if records[index].status == "ok":
                reasons.setdefault((name, failure.reason), []).append(records[index].label)
    return [
        f"Under {name}, there is no test error for {format_list(labels, max_items=3)}: {reason}"
        for (name, reason), labels in reasons.items()
    ][:_MAX_REASON_COUNT]


def _check_penalty_paths(evaluation: Evaluation, records: Sequence[Candidate]) -> list[str]:
    """Return a note for each path of penalties or of boosting rounds whose error is lowest at its flexible end."""
    boosted = {
        group.path
        for group in evaluation.candidate_groups
        if unwrap_model(group.model).get_name() == "boosting"
    }
    paths: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for record, error in zip(records, evaluation.errors, strict=False):
        if (
            record.model
            and record.test_error is not None
            and list(record.setting) in (["penalty"], ["trees"])
        ):
            ((parameter, value),) = record.setting.items()
            paths.setdefault((record.model, parameter), []).append((value, float(error)))
    notes = []
    for (model, parameter), path in paths.items():
        values, errors = zip(*sorted(path, reverse=parameter == "trees"), strict=True)
        if parameter == "trees":
            if model in boosted and len(path) > 1 and errors[0] < min(errors[1:]):
                notes.append(
                    f"The error of {model} is still falling at the end of its path, {values[0]:,} trees. "
                    "Try more trees, or a higher learning_rate."
                )
        elif (
            len(path) > 2
            and values[0]
            and min(errors[1:]) - errors[0] > _MIN_RELATIVE_IMPROVEMENT * abs(min(errors[1:]))
        ):
            notes.append(
                f"The error of {model} is still falling at its least penalty, {values[0]:g}. Try smaller ones."
            )
    return notes


def check_family_choice(setup: EvaluationSetup) -> list[str]:
    """Return a note if the default Gaussian family scores a rate or a 0/1 response by squared error."""
    options, dataset = setup.options, setup.dataset
    if options.family is not None or options.loss is not None or dataset.schema.family.power != 0:
        return []
    name = setup.prepared.encoder.column_spec.get_label(RESPONSE)
    if options.exposure is not None:
        return [
            f"An exposure was given without a family, so the rate of {name} is scored by squared error, as gaussian. "
            "Give the family poisson for counts, gamma for the cost of a claim, or tweedie:1.5 for total costs."
        ]
    if _count_binary(dataset.source.sample())[2] == 0:  # the sample spares most responses a pass
        zero_count, one_count, other_count = dataset.select_predictors().reduce(_count_binary)
        if zero_count and one_count and not other_count:
            return [
                f"{name} holds only 0 and 1, but is treated as a number and scored by mean squared error. "
                "For classes and probabilities, give the family binomial."
            ]
    return []


def _count_binary(block: Block) -> Array:
    """Return the numbers of responses that are 0, 1 and neither."""
    zero_count, one_count = np.count_nonzero(block.y == 0), np.count_nonzero(block.y == 1)
    return np.array([zero_count, one_count, len(block) - zero_count - one_count])


def collect_evaluation_notes(evaluation: Evaluation, records: Sequence[Candidate]) -> list[str]:
    """Return all diagnostic notes on `evaluation`. The last of `records` is the baseline."""
    candidates = records[:-1]
    schema = evaluation.dataset.schema
    notes = [*format_warning_notes(evaluation), *_check_duplicates(evaluation)]
    unscored_count = evaluation.dataset.row_count - evaluation.scores.row_count
    if unscored_count and evaluation.repeats[0].folds.out_of_bag:
        notes.append(
            f"{format_count(unscored_count, 'row')} never fell out of bag, and no model is scored there. "
            "Use more trees."
        )
    if evaluation.split is None and np.allclose(
        evaluation.mean_errors, evaluation.training.errors, rtol=1e-12, atol=0
    ):
        notes.append(
            "Every test error equals its training error, so the test set seems to be the training data. "
            "Give rows that the models have not seen."
        )
    notes += [*_check_offset_scales(evaluation), *_check_penalty_paths(evaluation, candidates)]
    notes += check_floored_predictions(evaluation, records)
    notes += check_overdispersion(evaluation, candidates)
    if evaluation.moments.unit_count < 2:
        notes.append("Only one row or group is held out, so there are no intervals. Hold out more.")
    if len(evaluation.fits) > 2 and has_incomparable_likelihoods(
        fit.get_estimates(0) for fit in evaluation.fits[:-1]
    ):
        notes.append(INCOMPARABLE_NOTE)
    if schema.family.power is not None:
        return notes
    error_rates = [candidate.error_rate for candidate in candidates if candidate.error_rate is not None]
    if (
        error_rates
        and not (schema.metric or schema.loss.name == "cost")
        and evaluation.majority_class_error is not None
        and min(error_rates) >= evaluation.majority_class_error - 1e-12
    ):
        remedy = " Compare probabilities instead, with the loss log-loss or brier."
        notes.append(
            "No classifier beats always giving the commonest class."
            + remedy * (schema.loss.name == "error-rate")
        )
    if is_baseline_biased(evaluation):
        notes.append(
            "The baseline has no verdict, because leaving a row out makes its own class the rarer. Always giving "
            f"the commonest class has an error rate of {evaluation.majority_class_error:.4g}."
        )
    if infinite_log_loss := [
        candidate for candidate in candidates if candidate.status == "ok" and candidate.log_loss is None
    ]:
        models = format_list(dict.fromkeys(candidate.model for candidate in infinite_log_loss), max_items=3)
        subject = (
            infinite_log_loss[0].label
            if len(infinite_log_loss) == 1
            else f"{len(infinite_log_loss):,} candidates, of {models}"
        )
        notes.append(f"Log loss is infinite where a prediction lies outside 0 to 1: for {subject}.")
    if schema.family.name == "binomial" and records[-1].auc is None and not evaluation.scores.auc_inputs:
        notes.append("The AUC is left out, because it needs every prediction in memory at once.")
    elif schema.family.name == "binomial" and isinstance(evaluation.split, LeaveOneOut):
        notes.append(
            "The AUC pools predictions from different fits, which biases it down. k-fold avoids that."
        )
    return notes
