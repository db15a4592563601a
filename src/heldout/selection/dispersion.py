"""The dispersion of each candidate, and the note on overdispersed Poisson fits."""

from collections.abc import Sequence

from heldout.evaluation.evaluation import Evaluation
from heldout.families import GAUSSIAN
from heldout.messages import format_list
from heldout.models.base import Estimates
from heldout.results.comparison import Candidate, to_finite_or_none


def get_dispersion(estimates: Estimates, rss: float | None, row_count: int) -> float | None:
    """Return Pearson's dispersion. For least squares it follows from `rss`, or from the deviance of a log response."""
    if estimates.dispersion is not None or estimates.family != GAUSSIAN:
        return to_finite_or_none(estimates.dispersion)
    deviance = rss if estimates.deviance is None else estimates.deviance
    degrees_of_freedom = row_count - (estimates.parameter_count or 0)
    return (
        None
        if deviance is None or degrees_of_freedom <= 0
        else to_finite_or_none(deviance / degrees_of_freedom)
    )


def check_overdispersion(evaluation: Evaluation, candidates: Sequence[Candidate]) -> list[str]:
    """Return a note on the Poisson models whose candidate with the lowest test error is clearly overdispersed."""
    best_by_model: dict[str | None, int] = {}
    scored_indices = [index for index, candidate in enumerate(candidates) if candidate.test_error is not None]
    for index in sorted(scored_indices, key=lambda index: evaluation.errors[index]):
        best_by_model.setdefault(candidates[index].model, index)
    dispersions = {}
    for model, index in best_by_model.items():
        group_index, setting_index = evaluation.candidate_indices[index]
        estimates = evaluation.fits[group_index].get_estimates(setting_index)
        if estimates.is_overdispersed and estimates.dispersion:
            dispersions[str(model)] = estimates.dispersion
    if not dispersions:
        return []
    return [
        f"The response is overdispersed under {format_list(dispersions, max_items=3)}: its variance is at least "
        f"{min(dispersions.values()):.3g} times Poisson's. Test errors and intervals remain valid, but AIC and BIC "
        "favour too many terms. For counts, compare with glm(family=negative-binomial)."
    ]
