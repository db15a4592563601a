"""The log-likelihood, AIC, AICc and BIC, following R's logLik but with weights as precisions."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from heldout.data.dataset import Dataset
from heldout.errors import InputError
from heldout.evaluation.scoring import TrainingSums
from heldout.families import Family
from heldout.inference.verdicts import find_best_index
from heldout.messages import format_list
from heldout.models.base import Estimates
from heldout.numerics import Array
from heldout.results.comparison import RULE_TITLES, Candidate

INCOMPARABLE_NOTE = "AIC and BIC do not compare between models of counts and models of a continuous response."


class InformationCriteria(NamedTuple):
    log_likelihood: float | None = None
    aic: float | None = None
    aicc: float | None = None
    bic: float | None = None


def compute_criteria(
    dataset: Dataset, estimates: Sequence[Estimates], training: TrainingSums
) -> list[InformationCriteria]:
    """Compute each candidate's information criteria. Fields are None where no likelihood exists."""
    results, n = [InformationCriteria()] * len(estimates), dataset.row_count
    rss, other_deviances = training.get_loss_sums("mse"), training.get_loss_sums("deviance")
    if rss is not None:  # an exact fit has no finite likelihood; what remains of its RSS is rounding error
        rss = np.where(rss > 1e-26 * training.tss, rss, 0)
    deviances_by_family: dict[Family, dict[int, float]] = {}
    for index, estimate in enumerate(estimates):
        family, deviance = estimate.family, estimate.deviance
        if family is None or not family.has_likelihood or (estimate.parameter_count or 0) >= n:
            continue
        if deviance is None and (sums := rss if family.power == 0 else other_deviances) is not None:
            deviance = sums[index]
        if deviance is not None and (deviance > 0 or not family.has_dispersion):
            deviances_by_family.setdefault(family, {})[index] = deviance
    for family, deviances in deviances_by_family.items():
        values = np.array(list(deviances.values()))
        dispersions = values / n if family.has_dispersion else np.ones(len(values))
        log_likelihoods = _compute_saturated_log_likelihood(dataset, family, dispersions)
        log_likelihoods = log_likelihoods - values / dispersions / 2
        for index, log_likelihood in zip(deviances, log_likelihoods.tolist(), strict=True):
            log_likelihood += estimates[index].log_jacobian
            k = (estimates[index].parameter_count or 0) + (family.has_dispersion or family.theta is not None)
            if math.isfinite(log_likelihood):
                aic, bic = 2 * k - 2 * log_likelihood, k * math.log(n) - 2 * log_likelihood
                aicc = aic + 2 * k * (k + 1) / (n - k - 1) if n > k + 1 else None
                results[index] = InformationCriteria(log_likelihood, aic, aicc, bic)
    return results


def get_criterion_values(
    name: str, criteria: Sequence[InformationCriteria], estimates: Sequence[Estimates]
) -> Array:
    """Return the criterion `name` of each candidate, or NaN. Raise `InputError` if it cannot rank them."""
    values = np.array([getattr(candidate_criteria, name) for candidate_criteria in criteria], dtype=float)
    if np.isnan(values).all():
        raise InputError(
            f"select_by={name!r} needs a likelihood, and no candidate has one: penalized, flexible, Tweedie and "
            "exact fits have none. Use select_by='cv'."
        )
    if has_incomparable_likelihoods(estimates):
        raise InputError(f"{INCOMPARABLE_NOTE} Use select_by='cv', not {name!r}.")
    return values


def has_incomparable_likelihoods(estimates: Iterable[Estimates]) -> bool:
    """Return whether some likelihoods are probabilities and others are densities."""
    families = (estimate.family for estimate in estimates)
    return len({family.has_dispersion for family in families if family and family.has_likelihood}) > 1


def describe_disagreement(select_by: str, candidates: Sequence[Candidate]) -> list[str]:
    """Return notes on which candidate each rule selects, and on those that the rule `select_by` cannot judge."""
    scored = [candidate for candidate in candidates if candidate.test_error is not None]
    rules_by_label: dict[str, list[str]] = {}
    for rule in dict.fromkeys([select_by, "aic", "bic", "cv"]):
        values = np.array([getattr(c, "sort_key" if rule == "cv" else rule) for c in scored], dtype=float)
        if (index := find_best_index(values)) is not None:
            rules_by_label.setdefault(scored[index].label, []).append(RULE_TITLES[rule])
    notes = []
    if len(rules_by_label) > 1:
        choices = [f'by {format_list(rules)} it is "{label}"' for label, rules in rules_by_label.items()]
        notes.append(f"The criteria and cross-validation disagree on the best: {'; '.join(choices)}.")
    elif len(scored) > 1:
        notes += [f"{format_list(rules)} agree on the best." for rules in rules_by_label.values()]
    if labels := [candidate.label for candidate in scored if getattr(candidate, select_by) is None]:
        notes.append(
            f"There is no {RULE_TITLES[select_by]} for {format_list(labels, max_items=3)}, "
            f"so select_by={select_by!r} cannot select {'it' if len(labels) == 1 else 'them'}."
        )
    return notes


def _compute_saturated_log_likelihood(dataset: Dataset, family: Family, dispersions: Array) -> Array:
    """Compute the saturated model's log-likelihood at each of `dispersions`."""
    if family.power == 0 and (first_row := dataset.source.sample().take(slice(1))).w is None:
        # All unweighted Gaussian rows contribute equally.
        return dataset.row_count * family.compute_saturated_loglik(first_row.y, None, None, dispersions)
    return dataset.select_predictors().reduce(
        lambda block: family.compute_saturated_loglik(block.y, block.w, block.exposure, dispersions)
    )
