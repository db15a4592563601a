"""The sections of a report that show what the best candidate misses, and its dislocation from a reference."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from heldout.diagnostics.columns import bin_columns
from heldout.diagnostics.exhibits import BinnedMeans, Dislocation, classify_changes, compute_exhibits
from heldout.diagnostics.run import ComparisonRun
from heldout.messages import format_list
from heldout.report.page import PageTable, Section, TableRow

MAX_LISTED_COLUMN_COUNT = 20
MIN_REBASED_CHANGE = 0.02  # totals that differ by less need no second table
_FAMILYWISE_ERROR_RATE = 0.01  # over all columns
_MIN_DISPLAYED_SHARE = 0.01  # of the weight; the extremes of smaller bins are noise
_MIN_SEGMENT_SHARE, _MAX_SEGMENT_COUNT = 0.002, 12
_LARGE_CHANGE = 0.1
_VERDICT_TEXTS = {
    "supported": "supports it",
    "contradicted": "contradicts it",
    "inconclusive": "inconclusive",
}


def find_missed_columns(run: ComparisonRun) -> list[str]:
    """Return the omitted columns whose lack of fit is significant, worst first."""
    omitted = compute_exhibits(run).omitted
    critical_value = -special.ndtri(_FAMILYWISE_ERROR_RATE / max(len(omitted), 1))
    return [
        name for name, bins in omitted.items() if bins.lack_of_fit > critical_value and not bins.is_outcome
    ]


def build_omitted_section(run: ComparisonRun) -> Section:
    """Tabulate actual against expected by the columns that the best candidate does not use."""
    exhibits, missed, label = compute_exhibits(run), find_missed_columns(run), run.leaders[0].label
    outcomes = [name for name, bins in exhibits.omitted.items() if bins.is_outcome]
    is_ratio, text, notes = exhibits.gini is not None, [], []
    rows = [
        TableRow(
            [
                name,
                *_format_extremes(bins, is_ratio),
                f"{max(bins.lack_of_fit, 0):.1f}",
                "pattern" * (name in missed),
            ]
        )
        for name, bins in exhibits.omitted.items()
        if name not in outcomes
    ]
    if missed:
        text.append(
            f"The held-out errors of {label} have a pattern in {format_list(missed)}, which it does not use. "
            "Try each as a term, provided that it is known before the outcome."
        )
    elif rows:
        text.append(
            f"The held-out errors of {label} have no clear pattern in the columns that it does not use."
        )
    if outcomes:
        notes.append(
            f"Left out as outcomes, since they reveal where the response is zero: {format_list(outcomes)}."
        )
    if unread_names := bin_columns(run).unread_names:
        notes.append(
            f"Not reviewed: {format_list(unread_names)}. Their cells are of mixed types, the table is too large "
            "to hold in memory, or its file has changed."
        )
    measure = "A/E" if is_ratio else "actual − expected"
    table = PageTable(
        ["column", f"lowest {measure}", f"highest {measure}", "lack of fit (z)", ""],
        rows[:MAX_LISTED_COLUMN_COUNT],
        "Worst first" + ". A/E is actual over expected" * is_ratio,
        f"The extremes are among bands with at least {_MIN_DISPLAYED_SHARE:.0%} of the {run.weight_name}. "
        "A z above 3 is unlikely by chance."
        + f" {len(rows) - MAX_LISTED_COLUMN_COUNT:,} more columns fit better."
        * (len(rows) > MAX_LISTED_COLUMN_COUNT),
    )
    headline = f"{label} may miss an effect of {format_list(missed)}." * bool(missed)
    return Section("Columns that are not in the model", text, [table] * bool(rows), notes, headline=headline)


def _format_extremes(bins: BinnedMeans, is_ratio: bool) -> Iterator[str]:
    indices = np.flatnonzero(
        (bins.weight >= _MIN_DISPLAYED_SHARE * bins.weight.sum()) | (bins.weight == bins.weight.max())
    )
    with np.errstate(all="ignore"):
        values = (
            np.nan_to_num(bins.actual / bins.expected[0], nan=1.0)
            if is_ratio
            else bins.actual - bins.expected[0]
        )
    for index in indices[[values[indices].argmin(), values[indices].argmax()]]:
        yield f"{values[index]:{'.2f' if is_ratio else '+.3g'}} at {bins.names[index][:24]}"


def list_dislocations(run: ComparisonRun) -> dict[str, Dislocation]:
    """Return the dislocation as it is and, if the two totals differ materially, rebased."""
    exhibits = compute_exhibits(run)
    if not exhibits.dislocation or not (rebased := exhibits.rebased_dislocation):
        return {}
    is_material = abs(rebased.reference_scale - 1) > MIN_REBASED_CHANGE and np.isfinite(
        rebased.reference_scale
    )
    return {"raw": exhibits.dislocation} | ({"rebased": rebased} if is_material else {})


def build_dislocation_section(run: ComparisonRun) -> Section:
    """State how much of the weight moves by how much, who moves, and whether their experience supports it."""
    if not run.ranking.reference or not (dislocations := list_dislocations(run)):
        return Section("Dislocation")
    text, tables, rebased = [], [], compute_exhibits(run).rebased_dislocation
    assert rebased
    for name, dislocation in dislocations.items():
        label, reference, bins, scale = dislocation
        if name == "raw":
            caption = f"From {reference} to {label}, on held-out predictions"
            opening = f"Moving from {reference} to {label} changes the total by {rebased.reference_scale - 1:+z.1%}."
        else:
            caption = f"With {reference} multiplied by {scale:.3f}, so that the totals are equal"
            opening = f"{caption}, only the changes in structure remain."
        text.append(f"{opening} {_describe_large_changes(bins, run.weight_name)}")
        tables.append(
            PageTable(
                ["change", *_get_change_header(run)], list(map(TableRow, _format_changes(bins))), caption
            )
        )
    if rows := _list_largest_changes(run, rebased):
        caption = "Who moves most: each predictor's largest rise and fall, with equal totals"
        tables.append(PageTable(["segment", *_get_change_header(run)], rows, caption))
    return Section("Dislocation", text, tables, headline=text[0])


def _describe_large_changes(bins: BinnedMeans, weight_name: str) -> str:
    shares, (expected, reference) = bins.weight / bins.weight.sum(), bins.expected
    is_increase = expected > (1 + _LARGE_CHANGE) * reference
    is_decrease = expected < (1 - _LARGE_CHANGE) * reference
    if not (moved_share := shares[is_increase | is_decrease].sum()):
        return f"No prediction moves by more than {_LARGE_CHANGE:.0%}."
    increased_share, decreased_share = shares[is_increase].sum(), shares[is_decrease].sum()
    verdicts = np.where(is_increase | is_decrease, classify_changes(bins), "")
    supported, contradicted = (
        shares[verdicts == verdict].sum() / moved_share for verdict in ("supported", "contradicted")
    )
    return (
        f"The prediction rises by more than {_LARGE_CHANGE:.0%} for {increased_share:.1%} of the {weight_name}, "
        f"and falls by more than that for {decreased_share:.1%}. Actual experience supports {supported:.1%} of "
        f"those moves, and contradicts {contradicted:.1%}."
    )


def _get_change_header(run: ComparisonRun) -> list[str]:
    margin_heading = f"{100 * run.ranking.level:g}% margin"
    return [f"share of {run.weight_name}", "mean change", "actual vs reference", margin_heading, "experience"]


@np.errstate(all="ignore")
def _format_changes(bins: BinnedMeans) -> Iterator[list[str]]:
    """Yield each bin's cells. `bins.expected` holds the challenger's means and then the reference's."""
    expected, reference = bins.expected
    columns = (
        bins.weight / bins.weight.sum(),
        expected / reference - 1,
        bins.actual / reference - 1,
        bins.robust_margin / reference,
    )
    for name, verdict, *values in zip(bins.names, classify_changes(bins), *columns, strict=True):
        templates = ("{:.1%}", "{:+z.1%}", "{:+z.1%}", "±{:.1%}")
        cells = (
            template.format(value) if np.isfinite(value) else "-"
            for template, value in zip(templates, values, strict=True)
        )
        yield [name, *cells, _VERDICT_TEXTS[verdict]]


@np.errstate(all="ignore")
def _list_largest_changes(run: ComparisonRun, dislocation: Dislocation) -> list[TableRow]:
    """Return the rows of the predictors' bins whose mean prediction changes most, largest first."""
    exhibits, segments = compute_exhibits(run), []
    order = [exhibits.labels.index(dislocation.label), exhibits.labels.index(dislocation.reference)]
    for column, bins in exhibits.factors.items():
        bins = bins._replace(expected=bins.expected[order] * [[1], [dislocation.reference_scale]])
        is_listed = bins.weight >= _MIN_SEGMENT_SHARE * bins.weight.sum()
        changes = np.nan_to_num(np.log(bins.expected[0] / bins.expected[1]), posinf=0, neginf=0) * is_listed
        rows = list(_format_changes(bins))
        segments += [
            (abs(changes[index]), TableRow([f"{column} {rows[index][0]}", *rows[index][1:]]))
            for index in sorted({changes.argmax(), changes.argmin()})
            if abs(changes[index]) > _LARGE_CHANGE / 2
        ]
    return [row for _, row in sorted(segments, key=lambda segment: -segment[0])[:_MAX_SEGMENT_COUNT]]
