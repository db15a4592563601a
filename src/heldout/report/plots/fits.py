"""Plots of individual rows: fitted curves and residuals."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from heldout.diagnostics.fits import compute_fitted_curves, compute_held_out_residuals
from heldout.diagnostics.run import ComparisonRun
from heldout.messages import format_setting
from heldout.numerics import Array
from heldout.report.plots.canvas import (
    BLUE,
    GRAY,
    REFERENCE_LINE_STYLE,
    SERIES_STYLES,
    LegendEntries,
    Plot,
    override_style,
)
from heldout.report.plots.diagnostics import describe_response


def draw_points(ax: Axes, x: Array, y: Array, color: str = GRAY) -> Any:
    """Draw a scatter plot whose markers get smaller and fainter as the count grows."""
    size, alpha = (4.5, 0.85) if len(x) <= 100 else (3.5, 0.5) if len(x) <= 500 else (2.8, 0.35)
    return ax.plot(x, y, "o", color=color, ms=size, alpha=alpha, mew=0)[0]


def fit_y_limits(ax: Axes, values: Array, margin: float = 0.12) -> None:
    """Fit the y-axis to `values` only, so that outlying curves are clipped."""
    pad = margin * np.ptp(values) or 1
    ax.set_ylim(values.min() - pad, values.max() + pad)


def plot_fitted_curves(run: ComparisonRun) -> Plot:
    """Plot the fitted curves over the data."""
    curves = compute_fitted_curves(run)
    y_name = describe_response(run)
    row_count = run.setup.dataset.row_count

    def draw(ax: Axes) -> LegendEntries:
        legend: LegendEntries = [
            (draw_points(ax, curves.x, curves.y), "data, in bands" if curves.is_binned else "data")
        ]
        one_path = len({candidate.model for candidate in curves.candidates}) == 1 < len(curves.candidates)
        for index, (candidate, fit, style) in enumerate(
            zip(curves.candidates, curves.predictions, SERIES_STYLES, strict=False)
        ):
            (line,) = ax.plot(
                curves.grid, fit, **(style if index else override_style(style, linewidth=2.2, zorder=3))
            )
            name = format_setting(candidate.setting.items()) if one_path else candidate.label
            legend += [(line, name + " (best)" * (candidate is run.ranking.best))]
        fit_y_limits(
            ax,
            np.append(curves.y, curves.predictions[0][np.isfinite(curves.predictions[0])])
            if curves.is_binned
            else curves.y,
        )
        if curves.x.dtype.kind == "M":
            ax.xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))  # type: ignore[no-untyped-call]
        ax.set(xlabel=curves.x_name, ylabel=y_name)
        return legend

    sample_note = f" The dots are a sample of {len(curves.x):,} rows." * (len(curves.x) < row_count)
    if curves.is_binned:
        sample_note = f" Each dot is the mean in one of {len(curves.x)} equal bands."
    return Plot("Fitted curves", f"Each curve is fitted on all rows.{sample_note}", draw)


def plot_residuals(run: ComparisonRun) -> Plot:
    """Plot held-out residuals against predictions."""
    residuals, y_name = compute_held_out_residuals(run), describe_response(run)
    row_count = run.evaluation.scores.row_count

    def draw(ax: Axes) -> LegendEntries:
        ax.axhline(0, **REFERENCE_LINE_STYLE)
        ax.locator_params(axis="x", nbins=6)
        ax.set(
            xlabel=f"Predicted {y_name}",
            ylabel="Actual − predicted" if residuals.is_raw else "Deviance residual",
        )
        return [(draw_points(ax, residuals.predicted, residuals.values, BLUE), residuals.label)]

    sample_note = f" It shows a sample of {len(residuals.values):,} rows." * (
        len(residuals.values) < row_count
    )
    return Plot(
        "Held-out residuals",
        "A bend means that the model misses a shape, and a funnel that the spread changes with the "
        f"prediction. Small counts make stripes.{sample_note}",
        draw,
    )
