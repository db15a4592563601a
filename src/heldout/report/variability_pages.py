"""The summary pages of a decomposition and of a bootstrap."""

from collections.abc import Callable
from functools import partial
from math import floor, log10

from heldout.messages import format_list
from heldout.report.formatting import format_interval, make_number_formatter
from heldout.report.page import Page, PageTable, TableRow
from heldout.report.tables import (
    build_candidate_table,
    format_failures,
    get_error_key,
    group_by_model,
    subsample_paths,
)
from heldout.results.variability import BootstrapRecord, CandidateDecomposition, DecompositionRecord

_MAX_ESTIMATE_COUNT = 40
_HEADINGS = {"bias2": "bias²", "bias2_plus_noise": "bias² + noise", "variance": "variance", "noise": "noise"}


def build_decomposition_page(result: DecompositionRecord) -> Page:
    best, sentences = result.best, summarize_trade_off(result)
    format_value = make_number_formatter(best.test_error if best else None)
    headings = {name: _HEADINGS[name] for name in _get_component_names(result)}
    headings |= {"test_error": "test", "train_error": "train"}

    def format_cell(name: str, candidate: CandidateDecomposition) -> str:
        if name == "status":
            return "best" if candidate is best else candidate.status.replace("ok", "")
        return format_value(getattr(candidate, name))

    columns = {heading: partial(format_cell, name) for name, heading in (headings | {"status": ""}).items()}
    visible = subsample_paths(group_by_model(result.candidates), ())
    if simulated := [candidate for candidate in visible if candidate.monte_carlo_se]:
        leader = min(simulated, key=get_error_key)
        errors = format_list(
            f"{se:.2g} in {headings[name]}" for name in headings if (se := leader.monte_carlo_se.get(name))
        )
        sentences.append(f"The Monte Carlo standard errors of {leader.label} are {errors or 'zero'}.")
    components = "bias² + variance + noise" if result.noise_source else "(bias² + noise) + variance"
    table = build_candidate_table(result.candidates, visible, best, columns)
    return Page(
        f"Bias, variance and noise in predicting {result.points.y_name}",
        result.method,
        sentences,
        [table._replace(caption=f"{result.measure}: test = {components}")],
        [*format_failures(result.candidates), *result.notes],
    )


def summarize_trade_off(result: DecompositionRecord) -> list[str]:
    best = result.best
    if best is None:
        return ["No candidate has an expected test error."]
    total, names = best.test_error or 0.0, _get_component_names(result)
    shares = ""
    if total and all(getattr(best, name) >= -1e-9 * total for name in names):
        shares = format_list(f"{abs(getattr(best, name)) / total:.1%} {_HEADINGS[name]}" for name in names)
    error = "the lowest expected test error," if result.candidates[1:] else "an expected test error of"
    sentences = [
        f"{best.label} has {error} {make_number_formatter(total)(total)}{': ' * bool(shares)}{shares}."
    ]
    if result.noise_source not in (None, "given"):
        sentences.append(f"The noise is {result.noise_source}.")
    if result.loss == "error-rate":
        sentences.append(
            "Variance is its net effect: it helps where the usual prediction is the wrong class."
        )
    if result.approximate:
        sentences.append(
            "The figures are approximate: each refit sees about 63% of the distinct rows, so the variance "
            "and the test error lean high."
        )
    if "noise" not in names:
        hint = ", or a figure for the noise's SD" * (result.loss == "mse")
        sentences.append(f"Data alone cannot tell bias² from noise. That takes the truth{hint}.")
    return sentences


def build_bootstrap_page(result: BootstrapRecord) -> Page:
    estimates, rows = list(result.estimates.values()), []
    has_invalid = any(estimate.valid < result.resamples for estimate in estimates)
    header = [
        "",
        "estimate",
        "SE",
        "bias",
        f"{100 * result.level:g}% interval (BCa)",
        *["valid"] * has_invalid,
    ]
    for estimate in estimates[:_MAX_ESTIMATE_COUNT]:
        format_value = make_estimate_formatter(estimate.estimate, estimate.se)
        values = map(format_value, (estimate.estimate, estimate.se, estimate.bias))
        cells = [
            estimate.name,
            *values,
            format_interval(estimate.interval, format_value),
            f"{estimate.valid:,}",
        ]
        rows.append(TableRow(cells[: len(header)]))
    if omitted_count := len(estimates) - len(rows):
        rows.append(TableRow([f"... and {omitted_count:,} more, in the JSON and the table"]))
    verdict = (
        "These figures say how much each estimate would vary from sample to sample. They are not test error: "
        "for that, use compare."
    )
    return Page(
        f"Bootstrap of {result.subject}", result.method, [verdict], [PageTable(header, rows)], result.notes
    )


def make_estimate_formatter(estimate: float | None, se: float | None) -> Callable[[float | None], str]:
    """Return a formatter that shows three significant digits of `se`, limited by the rounding of `estimate`."""
    typical = max(se, 1e-6 * abs(estimate or 0.0)) if se else estimate
    decimals = max(0, 2 - floor(log10(abs(typical)))) if typical else 0
    style = f"z.{decimals}f" if decimals < 10 and abs(typical or 0) < 1e9 else ".3e"
    return lambda value: "-" if value is None else format(value, style)


def _get_component_names(result: DecompositionRecord) -> list[str]:
    return ["bias2", "variance", "noise"] if result.noise_source else ["bias2_plus_noise", "variance"]
