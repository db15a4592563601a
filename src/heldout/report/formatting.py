"""Format numbers and verdicts, for both text and HTML output."""

import math
from collections.abc import Callable, Iterable

from heldout.messages import format_count, format_list
from heldout.results.comparison import RULE_TITLES, Candidate, Ranking

_RELATIONS = {
    "better": "predicts better than",
    "tied": "is not distinguishable from",
    "worse": "predicts worse than",
}


def make_number_formatter(typical: float | None, digits: int = 6) -> Callable[[float | None], str]:
    """Return a formatter with fixed decimals, chosen so that `typical` shows `digits` significant digits."""
    exponent = math.floor(math.log10(abs(typical))) if typical else 0
    decimals = max(0, digits - 1 - exponent) if exponent >= 0 else digits - 3 - exponent

    def format_number(value: float | None) -> str:
        if value is None:
            return "-"
        if not -6 < exponent < 8 or abs(value) >= 10.0 ** min(max(exponent + 3, 1), 9):
            return f"{value:.3e}" if not -6 < exponent < 8 else f"{value:.3g}"
        return f"{value:.{decimals}f}"

    return format_number


def name_error(ranking: Ranking) -> str:
    """Return what the sentences call a candidate's `test_error`."""
    return "test score" if ranking.greater_is_better else "test error"


def _name_best_error(ranking: Ranking) -> str:
    return f"{'highest' if ranking.greater_is_better else 'lowest'} {name_error(ranking)}"


def get_typical_error(ranking: Ranking) -> float:
    errors = (
        candidate.test_error or candidate.train_error
        for candidate in (ranking.best, *ranking.candidates)
        if candidate
    )
    return abs(next(filter(None, errors), 0.0))


def make_error_formatter(
    ranking: Ranking, unit: float = 1, *, compact: bool = False
) -> Callable[[float | None], str]:
    """Return a formatter for errors in multiples of `unit`. `compact` suits intervals and differences."""
    typical = get_typical_error(ranking) / unit
    format_error = make_number_formatter(
        typical, 6 if not compact or 0.1 <= typical < 1 else 4 if typical >= 1 else 5
    )
    return lambda value: format_error(value and value / unit)


def format_recommendation(ranking: Ranking) -> list[str]:
    """Return sentences that state which candidate to use, and how certain that choice is."""
    best, baseline, format_error = ranking.best, ranking.baseline, make_error_formatter(ranking)
    if best is None:
        return ["No candidate has a test error, so there is none to recommend."]
    baseline_wins = bool(baseline and baseline.verdict == "better" and not ranking.reference)
    if ranking.reference:
        sentences = _compare_with_reference(ranking, best, ranking.reference)
    elif baseline_wins:
        sentences = [
            f"Use none of the candidates: even the best, {best.label}, predicts worse than the baseline, "
            "which uses no predictors."
        ]
    elif ranking.select_by != "cv":
        sentences = [f"{_format_advice('Use', best)} has the lowest {RULE_TITLES[ranking.select_by]}."]
    else:
        sentences = _compare_with_best(ranking, best)
    if baseline and baseline.verdict == "tied" and not ranking.reference:
        is_behind = baseline.sort_key < best.sort_key
        relation = "predicts no better than" if is_behind else _RELATIONS["tied"]
        sentences.append(f"It {relation} the baseline, which uses no predictors.")
    elif baseline and baseline.verdict == "worse" and len(ranking.candidates) == 1:
        sentences.append("It predicts better than the baseline, which uses no predictors.")
    if ranking.simplest and ranking.simplest is not best and not baseline_wins:
        sentences.append(f"The simplest within one standard error is {ranking.simplest.label}.")
    if nested := ranking.nested:
        interval_text = f" ({format_interval(nested.interval, format_error)})" if nested.interval else ""
        counts = sorted(nested.chosen.items(), key=lambda pair: -pair[1])
        selection_text = format_list((f"{label} ({count})" for label, count in counts if count), max_items=3)
        sentences.append(
            f"Choosing this way has a {name_error(ranking)} of {format_error(nested.test_error)}{interval_text}. "
            f"The outer folds chose {selection_text}."
        )
    elif not baseline_wins:
        sentences += _describe_selection_bias(ranking)
    return sentences


def _format_advice(verb: str, candidate: Candidate) -> str:
    return f"{verb} {candidate.label}{'. It' if ':' in candidate.label else ': it'}"


def _compare_with_best(ranking: Ranking, best: Candidate) -> list[str]:
    candidates, advice = ranking.candidates, _format_advice("Use", best)
    if tied := [candidate.label for candidate in candidates if candidate.verdict == "tied"]:
        tied_text = format_list(tied) if len(tied) <= 2 else format_count(len(tied), "other candidate")
        tied_models = {candidate.model for candidate in candidates if candidate.verdict in ("best", "tied")}
        worse_models = {
            candidate.model: None
            for candidate in candidates
            if candidate.verdict and candidate.model not in tied_models
        }
        sentences = [
            f"{advice} has the {_name_best_error(ranking)}, though the data do not establish that: "
            f"it is not distinguishable from {tied_text}."
        ]
        if worse_models and None not in worse_models:
            sentences.append(f"It does predict better than {format_list(worse_models, max_items=3)}.")
        return sentences
    if any(candidate.verdict == "worse" for candidate in candidates):
        return [f"{advice} predicts better than every other candidate."]
    if candidates[1:]:
        return [f"{advice} is the only candidate that has a test error."]
    return [f"{best.label} has a {name_error(ranking)} of {make_error_formatter(ranking)(best.test_error)}."]


def _compare_with_reference(ranking: Ranking, best: Candidate, reference: Candidate) -> list[str]:
    lowest = "has the " + (
        _name_best_error(ranking) if ranking.select_by == "cv" else f"lowest {RULE_TITLES[ranking.select_by]}"
    )
    relation = f"{_RELATIONS.get(best.verdict or '')} the reference, {reference.label}"
    if best is reference:
        sentences = [f"{_format_advice('Keep', best)} is the reference, and {lowest}."]
    elif best.verdict == "better":
        sentences = [f"{_format_advice('Use', best)} {lowest}, and {relation}."]
    else:
        sentences = [f"{best.label} {lowest}" + f", but {relation}" * (best.verdict in _RELATIONS) + "."]
    clauses = [
        f"{format_list(labels, max_items=3)} {'are' if labels[1:] else 'is'} {verdict}"
        for verdict in _RELATIONS
        if (labels := [candidate.label for candidate in ranking.candidates if candidate.verdict == verdict])
    ]
    if clauses and (best is reference or len(ranking.candidates) > 2):
        sentences.append(f"Against the reference, {'; '.join(clauses)}.")
    if ranking.baseline and ranking.baseline.sort_key < best.sort_key:
        comparative = "higher" if ranking.greater_is_better else "lower"
        sentences.append(
            f"The baseline, which uses no predictors, has a {comparative} {name_error(ranking)} still."
        )
    return sentences


def _describe_selection_bias(ranking: Ranking) -> list[str]:
    """Return a sentence if the bias exceeds a quarter of the interval's optimistic half-width, about half an SE."""
    best, bias = ranking.best, ranking.selection_bias
    if not bias or not best or not best.interval or best.test_error is None:
        return []
    extreme, sign = ("highest", -1) if ranking.greater_is_better else ("lowest", 1)
    if bias < abs(best.test_error - best.interval[ranking.greater_is_better]) / 4:
        return []
    count = sum(candidate.test_error is not None for candidate in ranking.candidates)
    corrected_text = make_error_formatter(ranking, compact=True)(best.test_error + sign * bias)
    return [
        f"The {extreme} of {count:,} {name_error(ranking)}s is optimistic: corrected for selection bias, that of "
        f"{best.label} is about {corrected_text}. Its interval allows for this."
    ]


def format_interval(interval: Iterable[float] | None, format_value: Callable[[float | None], str]) -> str:
    return " to ".join(map(format_value, interval)) if interval else ""
