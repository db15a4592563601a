"""Diagnostic plots of held-out predictions against observed responses."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import PercentFormatter

from heldout.diagnostics.exhibits import BinnedMeans, compute_exhibits
from heldout.diagnostics.run import ComparisonRun
from heldout.numerics import Array
from heldout.report.plots.canvas import (
    BLUE,
    FONT_SIZE,
    GRID_COLOR,
    HIGHLIGHT_STYLE,
    RED,
    REFERENCE_LINE_STYLE,
    SERIES_STYLES,
    TEXT_COLOR,
    LegendEntries,
    Plot,
    override_style,
    set_category_ticks,
)
from heldout.report.plots.fonts import fit_labels
from heldout.report.plots.scales import set_limits_above_margin
from heldout.report.review import list_dislocations

_CURVE_POINTS = 400
_LIGHT_GRAY = "#c9d0d7"
_VERDICT_STYLES = {"supported": (BLUE, ""), "inconclusive": (_LIGHT_GRAY, ""), "contradicted": (RED, "///")}


def describe_response(run: ComparisonRun) -> str:
    """Return the axis label of the response's mean."""
    if run.ranking.family == "multinomial":
        return "share of the likeliest class"
    if run.ranking.positive is not None:
        return f"share with {run.response_name} = {run.ranking.positive}"
    return run.response_name + " per unit exposure" * (run.weight_name == "exposure")


def _compute_band_limits(bands: BinnedMeans, run: ComparisonRun) -> Array:
    """Return the limits of the margin, within the range of the response."""
    power = run.setup.dataset.schema.family.power
    lower = -np.inf if power == 0 and compute_exhibits(run).gini is None else 0
    return np.clip(bands.expected[0] + [[-1], [1]] * bands.margin, lower, 1 if power is None else np.inf)


def plot_calibration(run: ComparisonRun) -> Plot:
    """Plot actual against predicted means by band."""
    bands = compute_exhibits(run).calibration

    def draw(ax: Axes) -> LegendEntries:
        x = bands.expected[0]
        band = ax.fill_between(x, *_compute_band_limits(bands, run), color=BLUE, alpha=0.14, linewidth=0)
        (line,) = ax.plot(x, x, **override_style(SERIES_STYLES[0], linewidth=1.1))
        (actual,) = ax.plot(x, bands.actual, "o", color=TEXT_COLOR, ms=5)
        ax.locator_params(axis="x", nbins=6)
        ax.set(xlabel=f"Predicted {describe_response(run)}", ylabel=f"Actual {describe_response(run)}")
        return [(actual, run.leaders[0].label), ((band, line), "actual = predicted")]

    return Plot(
        "Calibration",
        f"Each dot is a band of rows with similar predictions. If the model is right, {100 * run.ranking.level:g}% "
        "of the dots fall in the shading.",
        draw,
    )


def plot_lift(run: ComparisonRun) -> Plot:
    """Plot actual and expected means in bands ordered by prediction."""
    bands = compute_exhibits(run).lift
    bands = bands._replace(expected=bands.expected[:1])
    low, high = bands.actual[[0, -1]]
    ratio = f" The top band's actual is {high / low:,.1f} times the bottom's." if low > 0 else ""
    return Plot(
        f"Lift by equal {run.weight_name}" if run.weight_name != "rows" else "Lift",
        f"Each band is {_describe_band(bands, run)}. The steeper the dots rise, the better the model tells low "
        f"from high.{ratio}",
        lambda ax: _draw_bands(ax, bands, run, "Band, from the lowest prediction to the highest"),
    )


def plot_double_lift(run: ComparisonRun) -> Plot:
    """Plot actual and expected means in bands ordered by the ratio of two candidates' predictions."""
    bands = compute_exhibits(run).double_lift
    assert bands
    return Plot(
        "Double lift",
        f"Each band is {_describe_band(bands, run)}, in order of the best's prediction over its rival's. At the two "
        "ends they disagree most, and the dots side with the better one.",
        lambda ax: _draw_bands(ax, bands, run, "Band, from best below rival to best above rival"),
    )


def plot_factor(run: ComparisonRun, name: str) -> Plot:
    """Plot actual and expected means by the levels or ranges of the column `name`."""
    exhibits = compute_exhibits(run)
    bands = {**exhibits.factors, **exhibits.omitted}[name]

    outside_count = int((np.abs(bands.actual - bands.expected[0]) > bands.margin).sum())
    caption = (
        f"Dots outside the shaded {100 * run.ranking.level:g}% range: {outside_count} of {len(bands.weight)}."
    )
    return Plot(
        f"Actual against expected by {name}", caption, partial(_draw_weighted_bands, bands, run, name), 3.8
    )


def plot_dislocation(run: ComparisonRun, name: str) -> Plot:
    """Plot the share of the weight in each band of change, colored by whether its experience supports the move."""
    dislocation = list_dislocations(run)[name]
    shares, verdicts = dislocation.bins.weight / dislocation.bins.weight.sum(), np.array(dislocation.verdicts)

    def draw(ax: Axes) -> LegendEntries:
        legend: LegendEntries = []
        for verdict, (color, hatch) in _VERDICT_STYLES.items():
            if len(positions := np.flatnonzero(verdicts == verdict)):
                bars = ax.bar(
                    positions, shares[positions], color=color, hatch=hatch, edgecolor="white", linewidth=0
                )
                ax.bar_label(
                    bars,
                    [f"{share:.0%}" if share > 0.005 else "<1%" for share in shares[positions]],
                    size=FONT_SIZE - 1.5,
                )
                legend.append((bars[0], verdict))
        set_category_ticks(ax, dislocation.bins.names)
        ax.margins(y=0.1)
        ax.locator_params(axis="y", steps=[1, 2, 5, 10], nbins=6)
        ax.yaxis.set_major_formatter(PercentFormatter(1, 0))
        ax.set(xlabel=f"Change from {dislocation.reference}", ylabel=f"Share of the {run.weight_name}")
        return legend

    return Plot(
        f"Dislocation under {dislocation.label}" + ", with equal totals" * (name == "rebased"),
        "A move is supported if the band's actual experience is clearly nearer to the new prediction than to the "
        "reference's, and contradicted if the reverse holds.",
        draw,
    )


def _draw_weighted_bands(bands: BinnedMeans, run: ComparisonRun, x_label: str, ax: Axes) -> LegendEntries:
    legend = _draw_bands(ax, bands, run, x_label, bottom_margin=0.25)
    heights, positions = 0.17 * bands.weight / bands.weight.max(), np.arange(len(bands.weight))
    edges, steps = np.add.outer(positions, [-0.35, 0.35]).ravel(), np.outer(heights, [1, 0]).ravel()[:-1]
    bars = ax.stairs(steps, edges, fill=True, color=_LIGHT_GRAY, transform=ax.get_xaxis_transform())
    return [*legend, (bars, f"share of {run.weight_name}")]


def _describe_band(bands: BinnedMeans, run: ComparisonRun) -> str:
    return f"{100 / len(bands.weight):.0f}% of the {run.weight_name}"


def _draw_bands(
    ax: Axes,
    bands: BinnedMeans,
    run: ComparisonRun,
    x_label: str,
    bottom_margin: float = 0,
) -> LegendEntries:
    """Draw actual and expected means per band. `bottom_margin` is the fraction of the height left empty below."""
    positions, expected = np.arange(len(bands.weight)), bands.expected
    lower, upper = _compute_band_limits(bands, run)
    edges = np.add.outer(positions, [-0.35, 0.35, np.nan]).ravel()
    band = ax.fill_between(edges, lower.repeat(3), upper.repeat(3), color=BLUE, alpha=0.16, linewidth=0)
    legend: LegendEntries = [
        (ax.plot(positions, bands.actual, "o", color=TEXT_COLOR, ms=4.5, zorder=4), "actual")
    ]
    for index, (label, means, style) in enumerate(
        zip(compute_exhibits(run).labels, expected, SERIES_STYLES, strict=False)
    ):
        (line,) = ax.plot(
            positions, means, marker="_x"[index], ms=7 - 3 * index, **override_style(style, linewidth=1.2)
        )
        legend += [(line if index else (band, line), label)]
    in_scale = bands.weight >= 0.01 * bands.weight.max()  # exclude tiny bands from the limits
    values = np.concatenate([bands.actual, *expected, lower[in_scale], upper[in_scale]])
    low, high = values.min(), values.max()
    pad = 0.06 * (high - low) or 0.05 * abs(high) or 1
    set_limits_above_margin(ax, low - pad, high + pad, bottom_margin)
    set_category_ticks(ax, bands.names)
    ax.set(xlabel=x_label, ylabel=describe_response(run))
    return legend


def plot_lorenz(run: ComparisonRun) -> Plot:
    """Plot the Lorenz curves with their Gini coefficients."""
    exhibits = compute_exhibits(run)
    assert exhibits.lorenz and exhibits.gini
    labels = [f"Gini {gini:.3f}: {label}" for gini, label in zip(exhibits.gini, exhibits.labels, strict=True)]
    curves = dict(zip(labels, exhibits.lorenz, strict=True))
    x_label = f"Share of the {run.weight_name}, lowest prediction first"
    return Plot(
        "Lorenz curve and Gini",
        "The Gini is twice the area between a curve and the diagonal: 0 for a model that ranks no better "
        "than chance. Rows with the same prediction count as one, in whatever order.",
        lambda ax: _draw_unit_curves(ax, curves, x_label, "Share of the actual total"),
    )


def plot_roc(run: ComparisonRun) -> Plot:
    """Plot the ROC curves."""
    exhibits = compute_exhibits(run)
    assert exhibits.roc
    curves = dict(zip(exhibits.labels, exhibits.roc, strict=True))
    return Plot(
        "ROC curve",
        f"How many rows of class {run.ranking.positive or 1} are caught, against how many others are flagged, as the "
        "threshold falls. The diagonal is chance. Folds are pooled here"
        + ("." if run.ranking.loss == "auc" else "; the table's AUC is a mean over them."),
        lambda ax: _draw_unit_curves(ax, curves, "False positive rate", "True positive rate"),
    )


def plot_precision_recall(run: ComparisonRun) -> Plot:
    """Plot the precision-recall curves, as steps whose area is the average precision."""
    exhibits, best = compute_exhibits(run), run.leaders[0]
    curves = exhibits.precision_recall
    assert curves

    def draw(ax: Axes) -> LegendEntries:
        legend: LegendEntries = []
        for label, (recall, precision), style in zip(exhibits.labels, curves, SERIES_STYLES, strict=False):
            indices = np.unique(recall.searchsorted(np.linspace(0, 1, _CURVE_POINTS)))
            points = np.append(0, recall[indices]), precision[np.append(0, indices)]
            legend += [(ax.plot(*points, drawstyle="steps-pre", **style), label)]
        legend += [(ax.axhline(curves[0][1, -1], **REFERENCE_LINE_STYLE), "chance")]
        false_positives, true_positives = ([*row.values()][1] for row in (best.confusion or {}).values())
        if true_positives:
            point = best.sensitivity or 0.0, true_positives / (true_positives + false_positives)
            legend += [(ax.plot(*point, **HIGHLIGHT_STYLE), "the best's threshold")]
        ax.grid(axis="x", color=GRID_COLOR, linewidth=0.7)
        ax.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.01), xlabel="Recall", ylabel="Precision")
        return legend

    return Plot(
        "Precision and recall",
        f"The share of the flagged rows that are of class {run.ranking.positive or 1}, against the share of that "
        "class that is flagged, as the threshold falls. Folds are pooled.",
        draw,
    )


def _draw_unit_curves(ax: Axes, curves: Mapping[str, Array], x_name: str, y_name: str) -> LegendEntries:
    ax.plot([0, 1], [0, 1], **REFERENCE_LINE_STYLE)
    legend: LegendEntries = []
    for (label, points), style in zip(curves.items(), SERIES_STYLES, strict=False):
        path_length = points.sum(axis=0) / 2
        nearest = path_length.searchsorted(np.linspace(0, 1, _CURVE_POINTS))
        indices = np.unique(np.clip([nearest - 1, nearest], 0, len(path_length) - 1))
        legend += [(ax.plot(*points[:, indices], **style), label)]
    ax.grid(axis="x", color=GRID_COLOR, linewidth=0.7)
    ax.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.01), xlabel=x_name, ylabel=y_name)
    return legend


def plot_confusion(run: ComparisonRun) -> Plot:
    """Plot the confusion matrix, shaded by row proportion."""
    label, counts = run.leaders[0].label, run.leaders[0].confusion or {}
    table = np.array([list(row.values()) for row in counts.values()], dtype=float)
    shares, class_count = table / np.maximum(table.sum(axis=1, keepdims=True), 1e-300), len(table)

    def draw(ax: Axes) -> LegendEntries:
        edges = np.arange(class_count + 1) - 0.5
        colormap = LinearSegmentedColormap.from_list("", ["#f4f8fb", BLUE])
        ax.grid(False)
        ax.pcolormesh(
            edges,
            edges,
            shares,
            cmap=colormap,
            vmin=0,
            vmax=1,
            edgecolors="white",
            linewidth=min(2, 12 / class_count),
        )
        for (row, column), count in np.ndenumerate(table if class_count <= 10 else table[:0]):
            text = f"{count:,.0f}" if count >= 100 else f"{count:.3g}"
            text += f"\n{shares[row, column]:.1%}" * (class_count <= 5)
            color = "white" if shares[row, column] > 0.65 else TEXT_COLOR
            ax.text(
                column, row, text, ha="center", va="center", color=color, size=FONT_SIZE + 1 - class_count / 3
            )
        step = set_category_ticks(ax, list(counts))
        ax.set_yticks(range(0, class_count, step), fit_labels(list(counts), 16)[::step])
        ax.spines[:].set_visible(False)
        ax.set(xlim=edges[[0, -1]], ylim=edges[[-1, 0]], xlabel="Predicted class", ylabel="Actual class")
        return []

    return Plot(
        f"Confusion matrix of {label}",
        "Held-out predictions. The shade shows each cell's share of its actual class.",
        draw,
        3.5 if class_count <= 10 else 4.7,
    )
