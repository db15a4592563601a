"""Plots of the bias-variance decomposition and the bootstrap distribution."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from heldout.report.plots.canvas import (
    BLUE,
    GRAY,
    GREEN,
    HIGHLIGHT_STYLE,
    RED,
    SKY,
    TEXT_COLOR,
    LegendEntries,
    Plot,
    set_category_ticks,
)
from heldout.report.plots.fits import draw_points, fit_y_limits
from heldout.report.plots.scales import (
    compute_error_cutoff,
    format_compact,
    mark_off_scale,
    set_error_limits,
    set_path_axis,
    to_float_array,
)
from heldout.report.tables import get_error_key, group_by_model
from heldout.results.variability import BootstrapEstimate, CandidateDecomposition, DecompositionRecord

_MAX_BAR_COUNT = 12
_COMPONENT_STYLES = {
    "bias2": ("bias²", RED, "--", "s"),
    "bias2_plus_noise": ("bias² + noise", RED, "--", "s"),
    "variance": ("variance", GREEN, "-.", "^"),
    "noise": ("noise", GRAY, ":", ""),
}
_MAX_POINTS = 1_500


def _get_component_names(components: CandidateDecomposition) -> list[str]:
    return ["bias2_plus_noise", "variance"] if components.bias2 is None else ["bias2", "variance", "noise"]


def plot_trade_off(result: DecompositionRecord, candidates: Sequence[CandidateDecomposition]) -> Plot:
    """Plot the error components along one model's path. At least one candidate must have a test error."""
    total = to_float_array(candidate.test_error for candidate in candidates)
    best_index = int(np.nanargmin(total))

    def draw(ax: Axes) -> LegendEntries:
        x, size = set_path_axis(ax, candidates), 4 if len(candidates) <= 20 else 0
        legend: LegendEntries = [
            (ax.plot(x, total, "o-", color=BLUE, ms=size, linewidth=2, zorder=3), "test error")
        ]
        series = [total]
        for name in _get_component_names(candidates[best_index]):
            label, color, dashes, marker = _COMPONENT_STYLES[name]
            series.append(to_float_array(getattr(candidate, name) for candidate in candidates))
            legend += [(ax.plot(x, series[-1], color=color, ls=dashes, marker=marker, ms=size * 0.8), label)]
        legend += [(ax.plot(x[best_index], total[best_index], **HIGHLIGHT_STYLE), "lowest")]
        set_error_limits(
            ax,
            np.concatenate(series),
            total[best_index],
            compute_error_cutoff(total[best_index]),
            include_zero=True,
        )
        ax.set_ylabel(result.measure)
        return legend + mark_off_scale(ax, x, total)

    return Plot(f"Bias and variance of {candidates[0].model}", _format_caption(result), draw)


def plot_components(result: DecompositionRecord) -> Plot:
    """Plot a stacked bar of error components for each candidate. All must have a test error."""
    model_bests = (min(path, key=get_error_key) for path in group_by_model(result.candidates))
    leaders = sorted(model_bests, key=get_error_key)[:_MAX_BAR_COUNT]
    candidates = [
        candidate
        for candidate in result.candidates
        if candidate in leaders and candidate.test_error is not None
    ]
    total = to_float_array(candidate.test_error for candidate in candidates)
    positions = np.arange(len(candidates))

    def draw(ax: Axes) -> LegendEntries:
        legend: LegendEntries = []
        above = np.zeros(len(candidates))
        for name, hatch in zip(reversed(_get_component_names(candidates[0])), ("", "//", ".."), strict=False):
            values, (label, color, *_) = (
                to_float_array(getattr(candidate, name) for candidate in candidates),
                _COMPONENT_STYLES[name],
            )
            base = np.where(values < 0, 0, above)
            legend += [
                (ax.bar(positions, values, 0.6, base, color=color, hatch=hatch, edgecolor="white"), label)
            ]
            above += np.maximum(values, 0)
        legend += [(ax.plot(positions, total, "D", color=TEXT_COLOR, ms=5), "test error")]
        values = np.concatenate([above, to_float_array(candidate.variance for candidate in candidates)])
        set_error_limits(ax, values, total.min(), 2 * compute_error_cutoff(total.min()), include_zero=True)
        set_category_ticks(ax, [candidate.label for candidate in candidates])
        ax.set(xlabel="Model", ylabel=result.measure)
        return legend[::-1] + mark_off_scale(ax, positions, total)

    return Plot("Bias, variance and noise", _format_caption(result), draw, 3.9)


def _format_caption(result: DecompositionRecord) -> str:
    return (
        "Bias is what the average fit gets wrong, variance is how much fits differ between training sets, "
        "and noise is what no model can predict. They add up to the test error."
        + " The truth is not known here, so the figures are approximate."
        * result.approximate
    )


def plot_pointwise(result: DecompositionRecord) -> Plot:
    """Plot the best candidate's average fit along the only predictor, under squared error."""
    best = result.best
    assert best
    points, components = result.points, best.pointwise
    assert components and points.x is not None
    indices = points.x.argsort()[:: -(-len(points.x) // _MAX_POINTS)]
    x = points.x[indices]
    mean = components.mean_prediction[indices]
    half_width = 2 * np.sqrt(np.maximum(components.variance[indices], 0))

    def draw(ax: Axes) -> LegendEntries:
        legend: LegendEntries = [(draw_points(ax, x, points.y[indices]), "data")]
        band = ax.fill_between(x, mean - half_width, mean + half_width, color=BLUE, alpha=0.16, linewidth=0)
        legend += [((band, *ax.plot(x, mean, color=BLUE, linewidth=1.8)), "average fit ± 2 SD")]
        if points.truth is not None:
            legend += [(ax.plot(x, points.truth[indices], "--", color=RED), "truth")]
        fit_y_limits(ax, points.y[indices])
        ax.set(xlabel=points.x_name, ylabel=points.y_name)
        return legend

    return Plot(
        f"Where {best.label} errs",
        "The band's width shows the variance. The gap from the average fit to the truth is the bias.",
        draw,
    )


def plot_distribution(estimate: BootstrapEstimate, level: float) -> Plot:
    """Plot a histogram of the bootstrap replicates of `estimate`."""
    values = estimate.replicates[np.isfinite(estimate.replicates)]
    low, high = np.quantile(values, [0.01, 0.99])
    visible = values[(values >= 2 * low - high) & (values <= 2 * high - low)]  # exclude outliers

    def draw(ax: Axes) -> LegendEntries:
        span = (visible.min(), visible.max())
        if np.ptp(visible) <= 1e-9 * abs(high):
            span = (high - (abs(high) or 1) / 100, high + (abs(high) or 1) / 100)
        counts, edges = np.histogram(visible, int(np.clip(np.sqrt(len(visible)), 5, 41)), span)
        legend: LegendEntries = [(ax.stairs(counts, edges, fill=True, color=SKY, alpha=0.7), "resamples")]
        if estimate.estimate is not None:
            legend += [
                (
                    ax.axvline(estimate.estimate, color=TEXT_COLOR),
                    f"estimate {format_compact(estimate.estimate)}",
                )
            ]
        if estimate.interval:
            ends = [ax.axvline(end, color=RED, linestyle="--", linewidth=1.3) for end in estimate.interval]
            legend += [(ends[0], f"{100 * level:g}% interval")]
        ax.locator_params(axis="x", nbins=5)
        ax.set(xlabel=estimate.name, ylabel="Resamples")
        return legend

    off_scale_count = len(values) - len(visible)
    return Plot(
        f"Bootstrap distribution of {estimate.name}",
        f"Its value in {len(values):,} resamples"
        + f", {off_scale_count:,} of which lie off the scale" * bool(off_scale_count)
        + ".",
        draw,
        3.1,
    )
