"""Plots that compare candidates, one per row."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from heldout.diagnostics.run import RankingRun
from heldout.messages import format_setting
from heldout.numerics import Array
from heldout.report.formatting import name_error
from heldout.report.plots.canvas import (
    BLUE,
    FONT_SIZE,
    GRAY,
    GREEN,
    GRID_COLOR,
    RED,
    REFERENCE_LINE_STYLE,
    TEXT_COLOR,
    LegendEntries,
    Plot,
)
from heldout.report.plots.fonts import fit_labels
from heldout.report.plots.scales import compute_error_cutoff, format_compact, to_float_array
from heldout.report.tables import get_error_key
from heldout.results.comparison import Candidate, Ranking

_MAX_CANDIDATES = 12
_MAX_PER_PATH = 4  # applies with several models and over _MAX_CANDIDATES candidates
_VERDICT_STYLES = {
    "best": ("best", "D", TEXT_COLOR),
    "reference": ("reference", "D", TEXT_COLOR),
    "tied": ("not distinguishable", "o", BLUE),
    "worse": ("worse", "s", RED),
    "better": ("better", "^", GREEN),
}


def plot_differences(run: RankingRun) -> Plot:
    """Plot each candidate's paired difference from the reference or the best, with its interval."""
    ranking, candidates = run.ranking, _select_candidates(run.ranking)
    sign = -1 if ranking.greater_is_better else 1  # worse is always to the right
    deltas = sign * to_float_array(candidate.difference for candidate in candidates)
    margins = to_float_array(candidate.difference_se for candidate in candidates)
    margins = np.nan_to_num(margins * run.compute_critical_values(candidates))
    origin, origin_name = ranking.reference or ranking.best, "reference" if ranking.reference else "best"
    origin_error = origin.sort_key if origin else 0.0
    is_competitor = [
        candidate is not ranking.baseline and candidate is not origin for candidate in candidates
    ]
    in_scale = (deltas <= compute_error_cutoff(origin_error) - origin_error) & is_competitor
    if not in_scale.any():
        in_scale = deltas == deltas[deltas > 0].min(initial=np.inf)
    # Exclude an outlying SE from the limits.
    clipped_margins = np.minimum(margins, 3 * np.median(margins[in_scale]) if in_scale.any() else 0)
    extent = np.concatenate(
        [[0, deltas.min()], (deltas - clipped_margins)[in_scale], (deltas + clipped_margins)[in_scale]]
    )
    extent = np.append(extent, (deltas + clipped_margins)[deltas < 3 * np.abs(extent).max()])

    def draw(ax: Axes) -> LegendEntries:
        ax.axvline(0, **REFERENCE_LINE_STYLE)
        legend: LegendEntries = []
        for verdict, (text, marker, color) in _VERDICT_STYLES.items():
            if positions := [i for i, candidate in enumerate(candidates) if candidate.verdict == verdict]:
                ax.hlines(
                    positions,
                    (deltas - margins)[positions],
                    (deltas + margins)[positions],
                    color=color,
                    linewidth=1.5,
                )
                legend += [(ax.plot(deltas[positions], positions, marker, color=color, ms=5.5), text)]
        _format_axes(ax, candidates, deltas, extent, "+")
        ax.set_xlabel(
            f"Test {'score below' if ranking.greater_is_better else 'error above'} the {origin_name}'s"
        )
        return legend

    return Plot(
        "Differences from the reference" if ranking.reference else "How far each is behind the best",
        f"{ranking.measure}, compared on the same rows, with {100 * ranking.level:g}% intervals. "
        f"A candidate whose interval lies above zero is worse{', and below zero better' * bool(ranking.reference)}."
        f"{_describe_omitted(ranking, candidates)}",
        draw,
        _compute_height(candidates),
    )


def plot_errors(run: RankingRun) -> Plot:
    """Plot each candidate's training and test error."""
    ranking, candidates = run.ranking, _select_candidates(run.ranking)
    test = to_float_array(candidate.test_error for candidate in candidates)
    train = to_float_array(candidate.train_error for candidate in candidates)
    bounds = np.array([candidate.interval or (np.nan, np.nan) for candidate in candidates]).T
    is_score = ranking.greater_is_better
    in_scale = test <= compute_error_cutoff(test.min(), is_score=is_score)
    positions = np.arange(len(candidates))
    extent = np.concatenate([test[in_scale], train[in_scale], *bounds[:, in_scale]])
    extent = extent[extent <= compute_error_cutoff(test[in_scale].max(), is_score=is_score)]

    def draw(ax: Axes) -> LegendEntries:
        ax.hlines(positions, *bounds, color=BLUE, linewidth=1.5)
        legend: LegendEntries = [
            (
                ax.plot(test, positions, "o", color=BLUE, ms=5.5, zorder=3),
                f"test, {100 * ranking.level:g}% interval",
            )
        ]
        if not np.isnan(train).all():
            legend += [(ax.plot(train, positions, "s", color=GRAY, mfc="white", ms=5), "training")]
        _format_axes(ax, candidates, test, extent)
        ax.set_xlabel(ranking.measure)
        return legend

    return Plot(
        f"Training and {name_error(ranking)}",
        "These intervals may overlap where one candidate is clearly better, since all share the luck of the "
        f"same rows.{_describe_omitted(ranking, candidates)}",
        draw,
        _compute_height(candidates),
    )


def _select_candidates(ranking: Ranking) -> list[Candidate]:
    """Select the candidates to plot, in input order: the best of each model first, then the lowest errors."""
    by_error = sorted(
        (candidate for candidate in ranking.candidates if candidate.test_error is not None), key=get_error_key
    )
    scored = set(by_error)
    model_bests = {candidate.model or candidate.label: candidate for candidate in reversed(by_error)}.values()
    if len(model_bests) > 1 and len(by_error) > _MAX_CANDIDATES:
        paths = (
            [candidate for candidate in by_error if candidate.model == model_best.model]
            for model_best in model_bests
        )
        shortlist = {*model_bests, *(candidate for path in paths for candidate in path[:_MAX_PER_PATH])}
        by_error = [candidate for candidate in by_error if candidate in shortlist]
    selected = {
        ranking.best,
        ranking.reference,
        *sorted(by_error, key=lambda candidate: candidate not in model_bests)[:_MAX_CANDIDATES],
    }
    baseline = [ranking.baseline] if ranking.baseline and ranking.baseline.test_error is not None else []
    return [
        candidate for candidate in ranking.candidates if candidate in selected and candidate in scored
    ] + baseline


def _describe_omitted(ranking: Ranking, candidates: Sequence[Candidate]) -> str:
    count = sum(candidate is not ranking.baseline for candidate in candidates)
    return f" It shows {count} of the {len(ranking.candidates):,} candidates." * (
        count < len(ranking.candidates)
    )


def _format_tick_labels(candidates: Sequence[Candidate]) -> list[str]:
    """Return the tick labels: only the settings if all candidates are on one path."""
    one_path = (
        len({candidate.model for candidate in candidates if candidate.model != "baseline"}) == 1
        and len(candidates) > 2
    )
    labels = [
        format_setting(candidate.setting.items()) * one_path or candidate.label for candidate in candidates
    ]
    return fit_labels(labels, 25, 3 if len(candidates) <= 5 else 2)


def _compute_height(candidates: Sequence[Candidate]) -> float:
    lines = max(name.count("\n") for name in _format_tick_labels(candidates)) + 1
    return max(3.0 if len(candidates) > 5 else 2.4, 1.0 + len(candidates) * (0.08 + 0.15 * lines))


def _format_axes(
    ax: Axes, candidates: Sequence[Candidate], values: Array, extent: Array, sign: str = ""
) -> None:
    """Label each row, fit the x-axis to `extent`, and annotate the values beyond it."""
    pad = 0.06 * np.ptp(extent) or 0.05 * abs(extent[0]) or 1
    ax.set(xlim=(extent.min() - pad, extent.max() + pad), ylim=(len(candidates) - 0.5, -0.5))
    ax.set_yticks(range(len(candidates)), _format_tick_labels(candidates))
    ax.tick_params(axis="y", length=0)
    ax.locator_params(axis="x", nbins=5)
    ax.ticklabel_format(axis="x", useOffset=False)
    ax.grid(axis="x", color=GRID_COLOR, linewidth=0.7)
    for index in np.flatnonzero(values > extent.max() + pad).tolist():
        box_style = {"facecolor": "white", "linewidth": 0, "pad": 1.5}
        text = f"{sign}{format_compact(values[index])} →"
        ax.text(
            1,
            index,
            text,
            transform=ax.get_yaxis_transform(),
            ha="right",
            va="center",
            color=RED,
            size=FONT_SIZE - 1,
            bbox=box_style,
        )
