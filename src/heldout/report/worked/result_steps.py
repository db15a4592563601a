"""Build the step-by-step calculation of a result from its own values."""

from collections.abc import Iterator
from math import sqrt

import numpy as np

from heldout.diagnostics.run import ComparisonRun, RankingRun
from heldout.inference.intervals import compute_t_quantile
from heldout.report.formatting import format_recommendation
from heldout.report.worked.fit_steps import FitStepBuilder
from heldout.report.worked.steps import (
    Equations,
    Step,
    StepElement,
    Steps,
    StepTable,
    build_truncated_table,
    format_number,
    format_operand,
    format_sum,
)
from heldout.results.comparison import Candidate, Ranking

_MAX_WORKED_CANDIDATE_COUNT = 3  # with more candidates than this, only the best is worked through


def build_steps(run: RankingRun) -> Steps:
    """Build the worked steps for each candidate, followed by the conclusion."""
    result, has_data = run.ranking, isinstance(run, ComparisonRun)
    candidates = result.candidates
    if has_data and len(candidates) > _MAX_WORKED_CANDIDATE_COUNT:
        candidates = (result.best or candidates[0],)
    steps = [
        Step(f"{step.title}: {candidate.label}", step.parts)
        for candidate in candidates
        for step in _generate_candidate_steps(run, candidate)
    ]
    if not has_data and result.best:
        steps += [
            _explain_paired_test(run, candidate, result.best)
            for candidate in candidates
            if candidate is not result.best
        ]
    return Steps([*steps, _explain_selection(result)])


def _generate_candidate_steps(run: RankingRun, candidate: Candidate) -> Iterator[Step]:
    """Yield the steps that concern `candidate` alone."""
    if candidate.status != "ok":
        yield Step("No test error", [f"It is {candidate.status}. {candidate.reason}"])
        return
    if isinstance(run, ComparisonRun):
        yield from FitStepBuilder(
            run.evaluation, run.ranking.candidates.index(candidate), candidate, run.ranking.measure
        ).build_steps()
    if candidate.fold_errors and len(candidate.fold_errors) > 1 and None not in candidate.fold_errors:
        yield _explain_fold_average(
            candidate, is_pooled=isinstance(run, ComparisonRun) and bool(run.evaluation.by_loss)
        )
    if candidate.aic is not None and run.ranking.rows:
        yield _explain_criteria(candidate, run.ranking.rows)
    if candidate.confusion:
        yield _explain_confusion(candidate)


def _explain_fold_average(candidate: Candidate, is_pooled: bool) -> Step:
    """Show the mean of the fold errors, and the gap between test and training error."""
    errors, mean, test = candidate.fold_errors or (), candidate.fold_mean or 0.0, candidate.test_error or 0.0
    lines = [f"mean of the fold errors = ({format_sum(errors)}) / {len(errors)} = {format_number(mean)}"]
    if candidate.train_error is not None:
        train = candidate.train_error
        lines.append(
            f"gap = test − training = {format_number(test)} − {format_operand(train)} = {format_number(test - train)}"
        )
    parts: list[StepElement] = [Equations(lines)]
    if format_number(mean) != format_number(test):
        parts.append(
            f"The test value, {format_number(test)}, is computed on the predictions of all folds together."
            if is_pooled
            else f"The folds differ in size or weight. The test error, {format_number(test)}, weighs them accordingly."
        )
    return Step("The average over folds", parts)


def _explain_criteria(candidate: Candidate, row_count: int) -> Step:
    """Show the log-likelihood, AIC and BIC."""
    log_likelihood, parameters = candidate.log_likelihood or 0.0, candidate.parameters or 0
    k = round(float((candidate.aic or 0.0) / 2 + log_likelihood), 6)
    likelihood_text = f"2 × {format_operand(log_likelihood)}"
    parameters_text = f"{format_number(parameters)} for the coefficients + 1 for the dispersion = " * (
        k > float(parameters) + 0.5
    )
    lines = [
        f"k = {parameters_text}{format_number(k)}",
        f"AIC = 2k − 2 log L = 2 × {format_number(k)} − {likelihood_text} = {format_number(candidate.aic)}",
        f"BIC = k log n − 2 log L = {format_number(k)} × log {row_count} − {likelihood_text} "
        f"= {format_number(candidate.bic)}",
    ]
    gaussian_likelihood = candidate.rss and -row_count / 2 * (
        np.log(2 * np.pi * candidate.rss / row_count) + 1
    )
    formula = ""
    if gaussian_likelihood and np.isclose(gaussian_likelihood, log_likelihood, rtol=1e-9):
        rss = format_number(candidate.rss)
        formula = f"−(n/2)(log(2π RSS/n) + 1) = −({row_count}/2)(log(2π × {rss}/{row_count}) + 1) = "
    return Step("AIC and BIC", [Equations([f"log L = {formula}{format_number(log_likelihood)}", *lines])])


def _explain_confusion(candidate: Candidate) -> Step:
    """Derive the error rate, specificity and sensitivity from the confusion matrix."""
    table = candidate.confusion or {}
    error_counts = [count for actual, row in table.items() for name, count in row.items() if name != actual]
    totals = [sum(row.values()) for row in table.values()]
    error_ratio = f"({format_sum(error_counts)}) / {format_number(sum(totals))}"
    lines = [f"error rate = wrong / all = {error_ratio} = {format_number(candidate.error_rate)}"]
    if len(table) == 2:
        rates = (("specificity", candidate.specificity), ("sensitivity", candidate.sensitivity))
        for (title, rate), name, total in zip(rates, table, totals, strict=True):
            correct_ratio = f"{format_number(table[name][name])} / {format_number(total)}"
            lines.append(f"{title} = share of class {name} found = {correct_ratio} = {format_number(rate)}")
    rows = [
        ["actual \\ predicted", *table],
        *([name, *map(format_number, row.values())] for name, row in table.items()),
    ]
    return Step(
        "The error rate of the held-out predictions",
        [*[StepTable(rows)] * (len(table) <= 8), Equations(lines)],
    )


def _explain_paired_test(run: RankingRun, candidate: Candidate, best: Candidate) -> Step:
    """Show the corrected paired t-test of `candidate` against `best`."""
    result = run.ranking
    pairs = np.array([candidate.fold_errors, best.fold_errors], dtype=float).T
    differences, fold_count, se = pairs[:, 0] - pairs[:, 1], len(pairs), candidate.difference_se or 0.0
    t = float(run.compute_critical_values([candidate])[0])
    sd = se / sqrt(1 / fold_count + 1 / (fold_count - 1))
    unadjusted_t, adjustment = float(compute_t_quantile(result.level, fold_count - 1)), ""
    if format_number(t) != format_number(unadjusted_t):
        adjustment = (
            f", raised from {format_number(unadjusted_t)} because the best is one of {len(result.candidates)}"
        )
    rows = [[str(i + 1), *map(format_number, (*pairs[i], differences[i]))] for i in range(fold_count)]
    lines = [
        f"mean difference = ({format_sum(differences.tolist())}) / {fold_count} "
        f"= {format_number(candidate.difference)}",
        f"SE = SD × √(1/K + 1/(K − 1)) = {format_number(sd)} × √(1/{fold_count} + 1/{fold_count - 1}) "
        f"= {format_number(se)}",
        f"margin = t × SE = {format_number(t)} × {format_number(se)} = {format_number(t * se)}",
    ]
    outcome = (
        "exceeds the margin, so the folds establish"
        if candidate.verdict == "worse"
        else ("is within the margin, so the folds do not establish")
    )
    return Step(
        f"{candidate.label} against {best.label}",
        [
            build_truncated_table(["fold", candidate.label, best.label, "difference"], rows),
            Equations(lines),
            f"The second term of the SE allows for folds sharing training rows, and t is for "
            f"{100 * result.level:g}% on K − 1 = {fold_count - 1} degrees of freedom{adjustment}.",
            f"The difference {outcome} that {best.label} is better.",
        ],
    )


def _explain_selection(result: Ranking) -> Step:
    """Show the ranking and the recommendation."""
    ranked = sorted(
        (candidate for candidate in result.candidates if candidate.test_error is not None),
        key=lambda candidate: candidate.sort_key,
    )
    rows = [
        [
            candidate.label,
            format_number(candidate.train_error),
            format_number(candidate.test_error),
            format_number(candidate.difference),
        ]
        for candidate in ranked
    ]
    table = [
        build_truncated_table(
            ["model", "training", "test", "vs reference" if result.reference else "behind best"], rows
        )
    ] * (len(rows) > 1)
    return Step("The conclusion", [*table, " ".join(format_recommendation(result))])
