"""The plot of one term's effect."""

from statistics import NormalDist

import numpy as np
from matplotlib.axes import Axes

from heldout.diagnostics.effects import MAX_SERIES_COUNT, TermEffect, compute_term_effect, find_effect_sources
from heldout.diagnostics.run import ComparisonRun
from heldout.formula.variables import get_term_label
from heldout.report.plots.canvas import (
    REFERENCE_LINE_STYLE,
    SERIES_STYLES,
    LegendEntries,
    Plot,
    set_category_ticks,
)
from heldout.report.plots.scales import set_limits_above_margin

_MAX_LABELED_LEVELS = 30  # more are sorted by their effect, and drawn as a curve
_HISTOGRAM_HEIGHT, _BOTTOM_MARGIN = 0.17, 0.25  # as fractions of the axes
_MIN_SCALED_WEIGHT = 0.01  # where a bin has less of the largest bin's weight, the band may leave the axes


def plot_effect(run: ComparisonRun, name: str) -> Plot:
    """Plot the effect of the term `name` with its confidence band, above a histogram of the weights."""
    source = find_effect_sources(run)[name]
    effect, variable, level = compute_term_effect(source), source.span.term[0], run.ranking.level
    is_sorted = len(effect.level_names or ()) > _MAX_LABELED_LEVELS
    if is_sorted:
        order = np.argsort(effect.values.mean(axis=0), kind="stable")
        effect = effect._replace(
            level_names=None,
            values=effect.values[:, order],
            standard_errors=effect.standard_errors[:, order],
            bin_weights=effect.bin_weights[order],
        )
    link = "log" if source.dataset.formula.log_response else source.fit.likelihood.family.link

    # A term that is shrunk to nothing must look flat, and not fill the axes.
    min_height = 0.1 * (source.fit.scale**0.5 if link == "identity" else link in ("log", "logit", "probit"))

    def draw(ax: Axes) -> LegendEntries:
        legend = _draw_series(ax, effect, NormalDist().inv_cdf((1 + level) / 2), min_height)
        if len(legend) == 1:
            legend = [(legend[0][0], f"effect, {100 * level:g}% interval")]
        heights = _HISTOGRAM_HEIGHT * effect.bin_weights / effect.bin_weights.max()
        bars = ax.stairs(
            heights, effect.bin_edges, fill=True, color="#c9d0d7", transform=ax.get_xaxis_transform()
        )
        if effect.level_names:
            set_category_ticks(ax, effect.level_names)
        elif variable.key in source.dataset.schema.date_keys:
            ax.xaxis_date()
        ax.set(
            xlabel=variable.input.label + ", levels in order of effect" * is_sorted,
            ylabel=f"Effect on {run.response_name}" if link == "identity" else f"Effect on the {link} scale",
        )
        return [*legend, (bars, f"share of {run.weight_name}")]

    caption = f"From the fit of {source.candidate_label} on all rows."
    if (edf := source.fit.edf.get(get_term_label(source.span.term))) is not None:
        caption += f" Effective degrees of freedom: {edf:.1f}."
    if any(
        source.fit.coefficients.design.layout.factors.get(other, 0) > MAX_SERIES_COUNT
        for other in source.span.term[1:]
    ):
        caption += f" Only the {MAX_SERIES_COUNT} levels with the most {run.weight_name} are drawn."
    return Plot(f"Effect of {name}", caption, draw, 3.8)


def _draw_series(ax: Axes, effect: TermEffect, critical_value: float, min_height: float) -> LegendEntries:
    margins, legend = critical_value * effect.standard_errors, LegendEntries()
    ax.axhline(0, **REFERENCE_LINE_STYLE)
    for index, (name, values, margin) in enumerate(
        zip(effect.series_names, effect.values, margins, strict=True)
    ):
        style = SERIES_STYLES[index]
        if effect.level_names:
            x = effect.x + 0.6 * ((index + 0.5) / len(margins) - 0.5)
            legend.append((ax.errorbar(x, values, margin, fmt="o", ms=4.5, color=style["color"]), name))
        else:
            band = ax.fill_between(
                effect.x, values - margin, values + margin, color=style["color"], alpha=0.16, lw=0
            )
            legend.append(((band, *ax.plot(effect.x, values, **style)), name))
    weights = effect.bin_weights[effect.bin_edges[1:-1].searchsorted(effect.x)]
    margins = margins * (weights >= _MIN_SCALED_WEIGHT * weights.max())
    low, high = np.nanmin(effect.values - margins, initial=0), np.nanmax(effect.values + margins, initial=0)
    pad = max(0.06 * (high - low), (min_height - high + low) / 2)
    set_limits_above_margin(ax, low - pad, high + pad, _BOTTOM_MARGIN)
    return legend
