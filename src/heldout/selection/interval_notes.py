"""Notes on the conditions under which an interval covers less often than its level."""

from heldout.evaluation.evaluation import Evaluation
from heldout.evaluation.metric_scores import scores_within_folds
from heldout.messages import format_count

# Squared normal errors have a kurtosis of 15. benchmarks/intervals.py measures how often these limits are met.
HEAVY_TAIL_KURTOSIS = 50
HEAVY_TAIL_MAX_DEGREES_OF_FREEDOM = 25


def build_interval_notes(evaluation: Evaluation, best_index: int | None) -> list[str]:
    if best_index is None or evaluation.moments.unit_count < 2:
        return []
    notes = []
    if (
        evaluation.chronological
        and evaluation.block_errors is None
        and evaluation.fold_sums is not None
        and not evaluation.scores.covariance
    ):
        notes.append(
            f"The time split scores only {format_count(evaluation.fold_sums.shape[1], 'period')}, so the intervals and "
            "verdicts treat rows as independent. They describe those periods only, not later ones."
        )
    metric = evaluation.dataset.schema.metric
    if metric and evaluation.fold_sums is not None and scores_within_folds(metric, evaluation.repeats[0]):
        notes.append(
            f"{metric.title} is a mean over the folds for every model, because a decision function's scores are not "
            "comparable between fits."
        )
    if not (metric and metric.uses_ranks) and has_heavy_tailed_squared_errors(
        evaluation.by_loss or evaluation, best_index
    ):
        notes.append(
            "A few rows dominate the squared error, so the intervals may be too low and the ranking unstable. "
            "Compare with the loss mae or, for a positive response, the family gamma."
        )
    return notes


def has_heavy_tailed_squared_errors(evaluation: Evaluation, index: int) -> bool:
    """Whether the candidate's losses have a high kurtosis, and too few units to estimate their variance."""
    schema, moments = evaluation.dataset.schema, evaluation.moments
    if not schema.loss.built_in or schema.loss.name not in ("mse", "deviance") or schema.family.power != 0:
        return False
    if moments.mean[index] * evaluation.response.weight <= 1e-20 * evaluation.response.tss:
        return False  # the losses of an exact fit are rounding error
    kurtosis = moments.get_central_moment(4)[index] / moments.get_central_moment(2)[index] ** 2
    degrees_of_freedom = 2 * moments.unit_count / (kurtosis - 1)
    return bool(kurtosis > HEAVY_TAIL_KURTOSIS and degrees_of_freedom < HEAVY_TAIL_MAX_DEGREES_OF_FREEDOM)
