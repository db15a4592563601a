"""Errors against flexibility, training size or trees."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from heldout.diagnostics.learning_curve import LearningCurve, compute_learning_curve
from heldout.diagnostics.out_of_bag import compute_out_of_bag_curves
from heldout.diagnostics.run import ComparisonRun
from heldout.report.formatting import name_error
from heldout.report.plots.canvas import (
    BLUE,
    GRAY,
    HIGHLIGHT_STYLE,
    REFERENCE_LINE_STYLE,
    SERIES_STYLES,
    TEXT_COLOR,
    LegendEntries,
    Plot,
    override_style,
)
from heldout.report.plots.scales import (
    compute_error_cutoff,
    format_compact,
    mark_off_scale,
    set_error_limits,
    set_log_scale,
    set_path_axis,
    to_float_array,
)
from heldout.results.comparison import Candidate, Ranking


def plot_path(ranking: Ranking, candidates: Sequence[Candidate]) -> Plot:
    """Plot the errors of one model's `candidates`, ordered by flexibility. At least one must have a test error."""
    test = to_float_array(candidate.test_error for candidate in candidates)
    train = to_float_array(candidate.train_error for candidate in candidates)
    lower, upper = np.array([candidate.interval or (np.nan, np.nan) for candidate in candidates]).T
    best_index, baseline = int(np.argmin([c.sort_key for c in candidates])), _get_baseline_error(ranking)

    def draw(ax: Axes) -> LegendEntries:
        x, marker_size = set_path_axis(ax, candidates), 4 if len(candidates) <= 30 else 0
        band = ax.fill_between(x, lower, upper, color=BLUE, alpha=0.14, linewidth=0)
        (test_line,) = ax.plot(x, test, "o-", color=BLUE, ms=marker_size, linewidth=1.8, zorder=3)
        (train_line,) = ax.plot(x, train, "s--", color=GRAY, ms=marker_size * 0.8, linewidth=1.3)
        legend: LegendEntries = [
            ((band, test_line), f"test, {100 * ranking.level:g}% interval"),
            (train_line, "training"),
        ]
        legend += [
            (
                ax.plot(x[best_index], test[best_index], **HIGHLIGHT_STYLE),
                "best" if ranking.best in candidates else "best on this path",
            )
        ]
        if ranking.simplest in candidates and ranking.simplest is not ranking.best:
            index = candidates.index(ranking.simplest)
            legend += [
                (
                    ax.plot(x[index], test[index], **override_style(HIGHLIGHT_STYLE, marker="D", ms=9)),
                    "simplest within 1 SE",
                )
            ]
        # Exclude outlying intervals from the limits.
        in_scale = upper - lower <= 2.5 * (upper - lower)[best_index]
        values = np.concatenate([test, train, lower[in_scale], upper[in_scale]])
        set_error_limits(
            ax,
            values,
            test[best_index],
            compute_error_cutoff(test[best_index], baseline, is_score=ranking.greater_is_better),
        )
        if baseline is not None and ax.get_ylim()[0] < baseline < ax.get_ylim()[1]:
            legend += [
                (ax.axhline(baseline, **override_style(REFERENCE_LINE_STYLE, color=TEXT_COLOR)), "baseline")
            ]
        ax.set_ylabel(ranking.measure)
        return legend + mark_off_scale(ax, x, test)

    return Plot(
        f"Training and {name_error(ranking)} of {candidates[0].model}",
        "Training error flatters a flexible model. Test error is measured on rows that the fit did not see.",
        draw,
    )


def _get_baseline_error(ranking: Ranking) -> float | None:
    return ranking.baseline.test_error if ranking.baseline else None


def plot_learning_curve(run: ComparisonRun) -> Plot:
    """Plot test error against training size."""
    curve, ranking = compute_learning_curve(run), run.ranking
    best = float(
        np.nan_to_num((np.fmax if ranking.greater_is_better else np.fmin).reduce(curve.errors, axis=None))
    )
    baseline = _get_baseline_error(ranking)
    in_scale = curve.margins[0] < abs(best) / 2  # an outlying interval would cover the plot
    in_scale[-1] = False  # the reference point has no interval
    lower, upper = curve.errors[0] + np.outer([-1, 1], np.where(in_scale, curve.margins[0], np.nan))

    def draw(ax: Axes) -> LegendEntries:
        legend: LegendEntries = [
            (ax.plot(curve.train_sizes, errors, marker="o", ms=4, **style), label)
            for label, errors, style in zip(curve.labels, curve.errors, SERIES_STYLES, strict=False)
        ]
        ax.axhline(curve.errors[0, -1], **REFERENCE_LINE_STYLE)
        bars = ax.vlines(curve.train_sizes, lower, upper, color=BLUE, alpha=0.25, linewidth=6)
        legend += [(bars, f"{100 * ranking.level:g}% interval of the gap to the dotted line")] * bool(
            in_scale.any()
        )
        set_log_scale(ax.xaxis, 1, 2)
        ticks = curve.train_sizes[~np.isclose(curve.train_sizes / curve.train_sizes[-1], 0.75, atol=0.12)]
        ax.set_xticks(ticks, [f"{tick:,.0f}" for tick in ticks])
        cutoff = compute_error_cutoff(best, baseline, is_score=ranking.greater_is_better)
        set_error_limits(ax, np.concatenate([*curve.errors, lower, upper]), best, cutoff)
        ax.set(xlabel="Training rows (log scale)", ylabel=ranking.measure)
        return legend + mark_off_scale(
            ax, np.tile(curve.train_sizes, len(curve.errors)), curve.errors.ravel()
        )

    return Plot(
        "Would more data help?",
        f"Test error under {curve.split}, with each fit given only a share of its training rows. The dotted line is "
        f"the best's error at the largest size, and a bar that clears it shows a real gap. "
        f"{_describe_learning_trend(curve, ranking.greater_is_better)}",
        draw,
    )


def _describe_learning_trend(curve: LearningCurve, is_score: bool) -> str:
    half_index = int(np.abs(curve.train_sizes / curve.train_sizes[-1] - 0.5).argmin())
    gain = (curve.errors[0, half_index] - curve.errors[0, -1]) * (-1 if is_score else 1)
    past, verb, noun = ("raised", "raise", "score") if is_score else ("lowered", "lower", "error")
    if half_index == len(curve.train_sizes) - 1 or np.isnan(gain):
        return "There are too few rows to tell whether more would help."
    step = f"Going from {curve.train_sizes[half_index]:,.0f} to {curve.train_sizes[-1]:,.0f} rows"
    if gain > curve.margins[0, half_index]:
        return f"{step} {past} the best's {noun} by {format_compact(gain)}, so more rows would probably help, by less."
    return f"{step} did not {verb} the best's {noun} by more than chance could."


def plot_out_of_bag(run: ComparisonRun, label: str) -> Plot:
    """Plot out-of-bag error against the number of trees."""
    tree_counts, errors = compute_out_of_bag_curves(run)[label]

    def draw(ax: Axes) -> LegendEntries:
        (line,) = ax.plot(tree_counts, errors, **SERIES_STYLES[0])
        is_score = run.ranking.greater_is_better
        best = float(np.nan_to_num((np.fmax if is_score else np.fmin).reduce(errors)))
        set_error_limits(ax, errors, best, compute_error_cutoff(best, is_score=is_score))
        ax.xaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10], integer=True))
        ax.set(xlabel="Trees", ylabel=run.ranking.measure)
        return [(line, label), *mark_off_scale(ax, tree_counts, errors)]

    return Plot(
        "Out-of-bag error as the forest grows",
        "Each row is predicted by the trees that did not see it. Once this is flat, more gain nothing.",
        draw,
    )
