"""The summary page of a comparison."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from heldout.diagnostics.run import ComparisonRun, RankingRun
from heldout.messages import format_list
from heldout.report.formatting import (
    format_interval,
    format_recommendation,
    get_typical_error,
    make_error_formatter,
    make_number_formatter,
)
from heldout.report.page import Page, PageTable, TableRow
from heldout.report.tables import (
    EMPTY_CELLS,
    build_candidate_table,
    format_failures,
    get_error_key,
    group_by_model,
    subsample_paths,
)
from heldout.results.comparison import RULE_TITLES, Candidate, Ranking

MAX_MODEL_COUNT = 24  # beyond this, only the leading models get rows
LEADING_MODEL_COUNT = 12
_MAX_CLASS_COUNT = 8

_Columns = dict[str, Callable[[Candidate], str]]


def build_ranking_page(run: RankingRun) -> Page:
    """Build the tables, recommendation and notes of a ranking."""
    ranking, title = run.ranking, "Models compared on their fold errors"
    tables = list(_generate_candidate_tables(ranking))
    if additive := [candidate for candidate in ranking.candidates if candidate.edf]:
        tables.append(_build_edf_table(min(additive, key=get_error_key)))
    if isinstance(run, ComparisonRun):
        title = f"Model review: {run.response_name}"
        if ranking.best and 0 < len(ranking.best.confusion or ()) <= _MAX_CLASS_COUNT:
            tables.append(_build_confusion_table(run, ranking.best))
    notes = [*format_failures([*ranking.candidates, ranking.baseline]), *ranking.notes]
    return Page(
        title,
        ranking.method,
        [*format_recommendation(ranking), *_describe_selected_terms(ranking)],
        tables,
        notes,
    )


def _generate_candidate_tables(ranking: Ranking) -> Iterator[PageTable]:
    """Yield the table of errors and, if there are any, that of the other metrics."""
    typical = get_typical_error(ranking)
    needs_unit = 1e-100 < typical < 0.001 or typical >= 1e8  # leading zeros or exponents would widen the rows
    unit = 1000.0 ** math.floor(math.log(typical, 1000)) if needs_unit else 1
    paths, hidden_paths = group_by_model(ranking.candidates), []
    required = {ranking.best, ranking.simplest, ranking.reference, ranking.baseline}
    if len(paths) > MAX_MODEL_COUNT:
        paths.sort(key=lambda path: (required.isdisjoint(path), min(map(get_error_key, path))))
        paths, hidden_paths = paths[:LEADING_MODEL_COUNT], paths[LEADING_MODEL_COUNT:]
    visible = [*subsample_paths(paths, required), *filter(None, [ranking.baseline])]
    direction = "higher" if ranking.greater_is_better else "lower"
    yield build_candidate_table(
        ranking.candidates, visible, ranking.best, _build_error_columns(ranking, unit)
    )._replace(
        caption=f"{ranking.measure}{f' in units of {unit:.0e}' * needs_unit}, {direction} is better",
        footer=_describe_hidden_paths(hidden_paths),
    )
    # A whole path is listed only if it has other selection criteria.
    columns = _build_metric_columns(ranking, unit)
    required |= {min(path, key=get_error_key) for path in paths}
    visible = [
        candidate
        for candidate in visible
        if (candidate in required or candidate.also or candidate.repeat_errors or candidate.aic is not None)
        and {column(candidate) for column in columns.values()} - EMPTY_CELLS
    ]
    if visible:
        yield build_candidate_table(ranking.candidates, visible, ranking.best, columns, show_counts=False)


def _describe_hidden_paths(paths: Sequence[list[Candidate]]) -> str:
    """Count `paths` by the verdict of their lowest error."""
    leaders = (min(path, key=get_error_key) for path in paths)
    counts = Counter(candidate.verdict or candidate.status for candidate in leaders)
    breakdown = format_list(f"{count:,} {outcome}" for outcome, count in sorted(counts.items()))
    return f"{len(paths):,} more models are in the JSON and in table(): {breakdown}." * bool(paths)


def _build_error_columns(ranking: Ranking, unit: float) -> _Columns:
    format_error = make_error_formatter(ranking, unit)
    format_compact = make_error_formatter(ranking, unit, compact=True)
    tolerance = 1e-12 * get_typical_error(ranking)

    def format_difference(candidate: Candidate) -> str:
        if candidate.difference is None or candidate is (ranking.reference or ranking.best):
            return ""
        difference = 0.0 if abs(candidate.difference) < tolerance else candidate.difference
        return f"{'+' * (difference >= 0)}{format_compact(difference)} ({format_compact(candidate.difference_se)})"

    return {
        "train": lambda candidate: format_error(candidate.train_error),
        "test": lambda candidate: format_error(candidate.test_error),
        f"{100 * ranking.level:g}% interval": lambda candidate: format_interval(
            candidate.interval, format_compact
        ),
        "vs reference (SE)" if ranking.reference else "behind best (SE)": format_difference,
        "": lambda candidate: candidate.verdict or ("" if candidate.status == "ok" else candidate.status),
    }


def _build_metric_columns(ranking: Ranking, unit: float) -> _Columns:
    format_error, candidates = make_error_formatter(ranking, unit), ranking.candidates

    def format_also_error(name: str, candidate: Candidate) -> str:
        return format_error(candidate.also[name])

    def format_repeat_range(candidate: Candidate) -> str:
        errors = [error for error in candidate.repeat_errors or () if error is not None]
        return format_interval((min(errors), max(errors)) if errors else None, format_error)

    columns: _Columns = {f"cv {name}": partial(format_also_error, name) for name in candidates[0].also}
    if any(candidate.repeat_errors for candidate in candidates):
        columns["range over repeats"] = format_repeat_range
    headings = {"error_rate": "error rate", "log_loss": "log loss", "brier": "Brier", "auc": "AUC"}
    headings |= {"test_r2": "test R²"} if ranking.loss == "mse" else {}
    if ranking.family not in ("gaussian", "multinomial") and ranking.positive is None:
        headings |= {"actual_to_expected": "A/E", "dispersion": "dispersion", "theta": "theta"}
    headings |= {"threshold": "threshold"}
    criteria = {
        name: RULE_TITLES[name]
        for name in ("aic", "aicc", "bic")
        if name in ("aic", "bic", ranking.select_by)
    }
    for name, heading in (headings | criteria).items():
        if name.replace("_", "-") == ranking.loss or all(
            getattr(other, name) is None for other in candidates
        ):
            continue
        if name not in criteria:
            columns[heading] = partial(_format_metric, name, 0.0, ".4f", 1e6 if name == "dispersion" else 1e3)
        elif (origin := getattr(ranking.reference, name, None)) is None:
            columns[heading] = partial(_format_metric, name, 0.0, ".1f", 1e12)
        else:
            columns[f"{heading} change"] = partial(_format_metric, name, origin, "+z.1f", 1e12)
    return columns


def _format_metric(name: str, origin: float, format_spec: str, limit: float, candidate: Candidate) -> str:
    value = getattr(candidate, name)
    return "-" if value is None else format(value - origin, format_spec if abs(value) < limit else ".3g")


def _describe_selected_terms(ranking: Ranking) -> Iterator[str]:
    """Yield the terms that each model's best candidate selected, with the share of folds that did so too."""
    for path in group_by_model(ranking.candidates)[:MAX_MODEL_COUNT]:
        leader = ranking.best if ranking.best in path else min(path, key=get_error_key)
        if leader.terms is not None:
            shares = leader.selection_frequency
            terms = [f"{term} ({shares.get(term, 0):.0%})" if shares else term for term in leader.terms]
            yield (
                f"On all rows, {leader.label} selects {format_list(terms, max_items=12) or 'no term'}."
                + " In parentheses is the share of folds that select each." * bool(shares and terms)
            )


def _build_edf_table(candidate: Candidate) -> PageTable:
    rows = [TableRow([term, f"{edf:.1f}"]) for term, edf in (candidate.edf or {}).items()]
    return PageTable(["term", "edf"], rows, f"Effective degrees of freedom in {candidate.label}, on all rows")


def _build_confusion_table(run: ComparisonRun, best: Candidate) -> PageTable:
    ranking, confusion, footer = run.ranking, best.confusion or {}, ""
    if ranking.threshold is not None:
        ((group_index, _),), format_rate = run.get_fit_indices([best]), make_number_formatter(0.5)
        has_own_rule = run.evaluation.repeats[0].cross_fits[group_index].outputs
        rule = "by the estimator's own rule" if has_own_rule else f"above {ranking.threshold:g}"
        if best.threshold is not None:
            rule = f"above a threshold tuned in each fold ({best.threshold:.3g} on all rows)"
        footer = (
            f"Positive class {ranking.positive or 1}, predicted {rule}: "
            f"sensitivity {format_rate(best.sensitivity)}, specificity {format_rate(best.specificity)}."
        )
    rows = [TableRow([name, *map("{:,.10g}".format, counts.values())]) for name, counts in confusion.items()]
    return PageTable(
        ["actual \\ predicted", *confusion], rows, f"Held-out confusion matrix of {best.label}", footer
    )
