"""Turn an evaluation into a `Ranking`: the candidates' records, the choice among them, and the notes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import get_args

import numpy as np

from heldout.delivery.candidate_fit import CandidateFit
from heldout.errors import InputError
from heldout.evaluation.evaluation import Evaluation
from heldout.evaluation.setup import BASELINE_LABEL, EvaluationSetup
from heldout.inference.verdicts import find_best_index
from heldout.messages import format_count, format_list, format_suggestion
from heldout.models.base import ROUTES, Estimates
from heldout.results.comparison import Candidate, Ranking, SelectionRule, to_finite_or_none
from heldout.selection.criteria import (
    InformationCriteria,
    compute_criteria,
    describe_disagreement,
    get_criterion_values,
)
from heldout.selection.dispersion import get_dispersion
from heldout.selection.interval_notes import build_interval_notes
from heldout.selection.metrics import (
    FieldValues,
    compute_intervals,
    compute_test_metrics,
    compute_train_metrics,
)
from heldout.selection.nested import compute_nested_error
from heldout.selection.notes import check_extra_splits, check_family_choice, collect_evaluation_notes
from heldout.selection.verdicts import compute_verdicts
from heldout.splits import LeaveOneOut, Split

_LOSS_TITLES = {"mse": "Mean squared error", "mae": "Mean absolute error", "error-rate": "Error rate"}
_LOSS_TITLES |= {"log-loss": "Log loss", "brier": "Brier score", "mape": "Mean absolute percentage error"}


@dataclass(frozen=True)
class RankingOptions:
    """How the best candidate is selected, and what the verdicts are against."""

    select_by: SelectionRule = "cv"
    reference: str | None = None  # a candidate's label
    nested_split: Split | None = None  # the inner split of nested cross-validation, if that is requested

    def __post_init__(self) -> None:
        if self.select_by not in get_args(SelectionRule):
            raise InputError(f"select_by must be cv, aic, aicc or bic, not {self.select_by!r}.")

    def check_labels(self, setup: EvaluationSetup) -> None:
        """Raise `InputError` unless `reference` is None or the label of one candidate."""
        if self.reference in (None, BASELINE_LABEL, *setup.labels):
            return
        groups = [group for group in setup.candidate_groups if group.path == self.reference]
        labels = [label for group in groups for label in group.labels]
        advice = f"That model has the labels {format_list(labels, max_items=3)}." if labels else ""
        raise InputError(
            f"reference={self.reference!r} is not the label of a candidate. "
            + (advice or format_suggestion(str(self.reference), setup.labels))
        )


def rank_candidates(
    setup: EvaluationSetup,
    evaluation: Evaluation,
    options: RankingOptions,
    extra_evaluations: Mapping[str, Evaluation],
    notes: Sequence[str] = (),
) -> Ranking:
    """Rank the candidates of `evaluation`, whose last is the baseline, which cannot be selected.

    `extra_evaluations` are those of the further splits, by name. `notes` follow those on the data.
    """
    dataset, level, errors = setup.dataset, setup.options.level, evaluation.errors
    schema, scale = dataset.schema, dataset.schema.scale
    estimates = [
        evaluation.fits[group].get_estimates(setting) for group, setting in evaluation.candidate_indices
    ]
    criteria = compute_criteria(dataset, estimates, evaluation.training)
    best_index = lowest_index = find_best_index(errors[:-1])
    selection_biases, selection_notes = np.zeros(len(errors)), []
    if lowest_index is not None and options.select_by != "cv":
        values = get_criterion_values(options.select_by, criteria[:-1], estimates[:-1])
        best_index = find_best_index(values + 0 * errors[:-1])  # a candidate needs both
    if best_index is not None:
        # A criterion selects on nearly the same noise, so its choice is no better than the corrected minimum.
        excess = errors[best_index] - errors[lowest_index]
        selection_biases[best_index] = max(evaluation.distribution.selection_bias - excess, 0)
    is_smooth = np.array([group.model.tags.smooth for group in evaluation.candidate_groups])
    is_smooth = is_smooth[[group for group, _ in evaluation.candidate_indices]]
    bounds = compute_intervals(evaluation, is_smooth, level, selection_biases)

    reference_index, critical_value, verdicts = None, None, {}
    if options.reference is not None:
        reference_index = [*setup.labels, BASELINE_LABEL].index(options.reference)
        if reference_index in evaluation.failures:
            selection_notes.append(
                f"The reference, {options.reference}, has no test error, so the verdicts are against the best."
            )
            reference_index = None
    if (anchor_index := best_index if reference_index is None else reference_index) is not None:
        if reference_index is not None or best_index != lowest_index:
            critical_value = evaluation.distribution.compute_reference_critical_value(anchor_index, level)
        role = "best" if reference_index is None else "reference"
        verdicts = compute_verdicts(evaluation, anchor_index, role, bounds, level, critical_value)

    intervals = [
        tuple(pair) if math.isfinite(pair[1] - pair[0]) else None for pair in scale.to_bounds(bounds).tolist()
    ]
    test_fields = {"interval": intervals, **verdicts, **compute_test_metrics(evaluation)}
    records = _build_records(evaluation, setup, estimates, criteria, test_fields, extra_evaluations)
    if options.select_by != "cv":
        selection_notes += describe_disagreement(options.select_by, records[:-1])
    nested = None
    if options.nested_split:
        nested, nested_notes = compute_nested_error(
            evaluation, dataset, options.nested_split, level, options.select_by
        )
        selection_notes += nested_notes
    tuned_threshold = None if best_index is None else records[best_index].threshold
    threshold = schema.threshold if tuned_threshold is None else tuned_threshold
    return Ranking(
        candidates=tuple(records[:-1]),
        baseline=records[-1],
        best=None if best_index is None else records[best_index],
        simplest=None if best_index is None else select_simplest(evaluation, records, best_index, level),
        reference=None if reference_index is None else records[reference_index],
        select_by=options.select_by,
        critical_value=critical_value,
        nested=nested,
        selection_bias=None if best_index is None else abs(scale.slope) * float(selection_biases[best_index]),
        notes=(
            *setup.prepared.notes,
            *notes,
            *collect_evaluation_notes(evaluation, records),
            *check_extra_splits(extra_evaluations, records),
            *check_family_choice(setup),
            *selection_notes,
            *build_interval_notes(evaluation, best_index),
        ),
        loss=(schema.metric or schema.loss).name,
        greater_is_better=scale.greater_is_better,
        cv="test" if evaluation.split is None else str(evaluation.split),
        measure=describe_loss(setup),
        method=_describe_method(setup, evaluation),
        level=level,
        rows=dataset.row_count,
        rows_dropped=setup.prepared.row_counts.total - dataset.row_count,
        seed=dataset.seed,
        family=schema.family.name,
        positive=schema.classes[1] if len(schema.classes) == 2 else None,
        threshold=threshold if schema.family.name == "binomial" else None,
    )


def _build_records(
    evaluation: Evaluation,
    setup: EvaluationSetup,
    estimates: Sequence[Estimates],
    criteria: Sequence[InformationCriteria],
    test_fields: FieldValues,
    extra_evaluations: Mapping[str, Evaluation],
) -> list[Candidate]:
    """Build every `Candidate`. One that failed gets none of `test_fields`."""
    train_fields = compute_train_metrics(evaluation)
    routes = [
        max((repeat.cross_fits[group_index].route for repeat in evaluation.repeats), key=ROUTES.index)
        for group_index in range(len(evaluation.fits))
    ]
    records, scale = [], setup.dataset.schema.scale
    for index, (group_index, setting_index) in enumerate(evaluation.candidate_indices):
        group, failure = evaluation.candidate_groups[group_index], evaluation.failures.get(index)
        estimate, setting = estimates[index], group.settings[setting_index]
        selection = evaluation.fits[group_index].selection
        label, fit = group.labels[setting_index], evaluation.fits[group_index]
        predictor = CandidateFit(
            label, group.model, group.dataset, fit, setting_index, setup.prepared, setup.options.level
        )
        fields = {
            name: values[index] for name, values in (train_fields | ({} if failure else test_fields)).items()
        }
        records.append(
            Candidate(
                label=label,
                status=failure.status if failure else "ok",
                reason=failure and failure.reason[:1].upper() + failure.reason[1:],
                route=routes[group_index],
                rows_scored=evaluation.scores.row_count,
                also={
                    name: to_finite_or_none(scale.to_value(extra.errors[index]))
                    for name, extra in extra_evaluations.items()
                },
                parameters=estimate.parameter_count,
                coefficients=estimate.coefficients,
                smearing_factor=estimate.smearing_factor,
                excess_factor=estimate.excess_factor,
                dispersion=get_dispersion(estimate, fields.get("rss"), setup.dataset.row_count),
                theta=to_finite_or_none(estimate.theta),
                edf=estimate.edf,
                threshold=estimate.threshold,
                greater_is_better=scale.greater_is_better,
                terms=selection.get_terms(setting_index) if selection else estimate.terms,
                model=group.path,
                setting=dict(setting.values),
                flexibility=setting.flexibility,
                predictor=predictor if setting_index not in fit.failures else None,
                **criteria[index]._asdict(),
                **fields,
            )
        )
    return records


def select_simplest(
    evaluation: Evaluation, records: Sequence[Candidate], best_index: int, level: float
) -> Candidate:
    """Return the least flexible candidate on the best's path that is within one SE of it and not `worse`.

    The SE is cv.glmnet's: the weighted SD of the fold errors over √(K − 1).
    """
    sums, moments, best = evaluation.fold_sums, evaluation.moments, records[best_index]
    best_error = evaluation.errors[best_index]
    if sums is not None and sums.shape[1] > len(evaluation.repeats):
        variance = np.average((sums[best_index] / sums[-1] - best_error) ** 2, weights=sums[-1])
        fold_count = sums.shape[1] / len(evaluation.repeats)
    elif evaluation.scores.covariance:
        variance, fold_count = evaluation.scores.covariance.matrix[best_index, best_index], 1
    elif isinstance(evaluation.split, LeaveOneOut):
        variance = moments.weighted_squares[best_index] / moments.weight - best_error**2
        fold_count = moments.unit_count
    else:
        variance, fold_count = moments.get_central_moment(2)[best_index], moments.unit_count
    se = np.sqrt(max(variance, 0) / max(fold_count - 1, 1))
    is_eligible = evaluation.errors <= best_error + se
    if best.verdict != "best":  # the verdicts are against a reference
        is_eligible &= ~evaluation.distribution.flag_worse(best_index, level)
    eligible = (
        record
        for record in compress(records, is_eligible.tolist())
        if record.model == best.model and record.verdict != "worse"
    )
    return min([best, *eligible], key=lambda record: record.flexibility)


def describe_loss(setup: EvaluationSetup) -> str:
    """Return the display name of the loss, including any exposure and weights."""
    schema, options = setup.dataset.schema, setup.options
    name = schema.loss.name
    if schema.metric:
        name = schema.metric.title
    elif schema.loss.uses_classes and name == "cost":
        name = "Mean cost"
    elif schema.loss.built_in and name.startswith("pinball:"):
        name = f"Pinball loss at quantile {name.partition(':')[2]}"
    elif schema.loss.built_in:
        name = _LOSS_TITLES.get(name, f"{schema.family.name.capitalize()} deviance")
    name += " per unit exposure" * (options.exposure is not None and not schema.scale.greater_is_better)
    return name + ", weighted" * (options.weights is not None)


def _describe_method(setup: EvaluationSetup, evaluation: Evaluation) -> str:
    """Describe the row count, split and seed."""
    rows_text, groups = format_count(setup.dataset.row_count, "row"), setup.options.groups
    if evaluation.split is None:
        return f"{rows_text}, scored on a test set of {evaluation.dataset.row_count:,}"
    split_text = evaluation.split.describe([repeat.folds for repeat in evaluation.repeats])
    groups_text = "" if groups is None else f" by {groups if isinstance(groups, str) else 'group'}"
    return f"{rows_text}, {split_text}{groups_text}, seed {setup.dataset.seed}"
