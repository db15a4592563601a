"""The plots of the lesson."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from heldout.report.plots import errors, variability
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
from heldout.report.plots.catalog import PlotSpec
from heldout.report.plots.fits import draw_points, fit_y_limits
from heldout.report.plots.scales import (
    compute_error_cutoff,
    mark_off_scale,
    set_error_limits,
    set_path_axis,
    to_float_array,
)
from heldout.results.comparison import Candidate
from heldout.tutorial.records import LessonRecord
from heldout.tutorial.text import format_split_name

_MAX_POINTS, _GRID_SIZE = 1_500, 800


def _make_spec(
    kind: str, title: str, caption: str, draw: Callable[..., LegendEntries]
) -> PlotSpec[LessonRecord]:
    return PlotSpec(kind, lambda lesson: Plot(title, caption, partial(draw, lesson)))


def _draw_curves(kind: str, lesson: LessonRecord, ax: Axes) -> LegendEntries:
    fitted = [candidate for candidate in lesson.tested.candidates if candidate.predictor]
    candidates = {
        "line": fitted[:1],
        "degrees": [fitted[0], *fitted[2:3], *fitted[:-1][9:10]],
        "highest": fitted[-1:],
        "tomorrow": list(dict.fromkeys([lesson.tested.best or fitted[0], fitted[-1]])),
    }[kind]
    day = "tomorrow" if kind == "tomorrow" else "yesterday"
    lesson_data = lesson.data
    table = lesson_data.train if day == "yesterday" else lesson_data.test
    step = -(-len(table[lesson_data.x_name]) // _MAX_POINTS)
    x, y = table[lesson_data.x_name][::step], table[lesson_data.y_name][::step]
    grid = np.union1d(np.linspace(x.min(), x.max(), _GRID_SIZE), x[:100])
    legend: LegendEntries = [(draw_points(ax, x, y, TEXT_COLOR if len(x) <= 100 else GRAY), day)]
    for candidate, style in zip(candidates, SERIES_STYLES, strict=False):
        span = np.ptp(y)
        fit = np.clip(
            candidate.predict({lesson_data.x_name: grid}), y.min() - 100 * span, y.max() + 100 * span
        )
        degree = candidate.setting["degree"]
        thin_style = override_style(style, linestyle="-", linewidth=0.9, alpha=0.7, zorder=1.5)
        legend += [(ax.plot(grid, fit, **(thin_style if degree > 15 else style)), f"degree {degree}")]
    fit_y_limits(ax, y, 0.2)
    ax.set(xlabel=lesson_data.x_name, ylabel=lesson_data.y_name)
    return legend


def _select_low_degrees(candidates: Sequence[Candidate]) -> Sequence[Candidate]:
    """Return the first twelve degrees, or up to one past the best if that is more."""
    return candidates[
        : max([12, *(index + 2 for index, candidate in enumerate(candidates) if candidate.verdict == "best")])
    ]


def _draw_validation(lesson: LessonRecord, ax: Axes) -> LegendEntries:
    runs = [run.candidates for run in lesson.validations if run.best]
    count = max(len(_select_low_degrees(run)) for run in runs)
    x = set_path_axis(ax, runs[0][:count])
    values = np.array([to_float_array(candidate.test_error for candidate in run[:count]) for run in runs])
    lines = ax.plot(x, values.T, color=BLUE, alpha=0.55, linewidth=1.2)
    minima = np.nanmin(values, axis=1)
    (rings,) = ax.plot(x[np.nanargmin(values, axis=1)], minima, **override_style(HIGHLIGHT_STYLE, ms=7))
    set_error_limits(ax, values.ravel(), minima.min(), max(1.5 * minima.max(), 1.5 * np.nanmax(values[:, 0])))
    ax.set_ylabel("Validation error")
    return [(lines[0], "one split"), (rings, "its choice")]


def _draw_cross_validation(lesson: LessonRecord, ax: Axes) -> LegendEntries:
    candidates = _select_low_degrees(lesson.validated.candidates)
    x = set_path_axis(ax, candidates)
    tomorrow = to_float_array(
        candidate.test_error for candidate in lesson.tested.candidates[: len(candidates)]
    )
    series = {"loo": to_float_array(candidate.test_error for candidate in candidates)}
    series |= {
        split: to_float_array(candidate.also[split] for candidate in candidates)
        for split in reversed(list(candidates[0].also))
    }
    legend: LegendEntries = [(ax.plot(x, tomorrow, "o-", color=GRAY, ms=3.5, linewidth=1.1), "tomorrow")]
    legend += [
        (ax.plot(x, values, **style), format_split_name(split))
        for (split, values), style in zip(series.items(), SERIES_STYLES, strict=False)
    ]
    best, values = np.nanmin(series["loo"]), np.array([tomorrow, *series.values()])
    set_error_limits(ax, values.ravel(), best, compute_error_cutoff(best, series["loo"][0]))
    ax.set_ylabel("Mean squared error")
    return legend + mark_off_scale(ax, x, np.fmax.reduce(values))


def _draw_criteria(lesson: LessonRecord, ax: Axes) -> LegendEntries:
    candidates = lesson.validated.candidates
    x, legend = set_path_axis(ax, candidates), []
    for name, style in zip(("aic", "bic"), SERIES_STYLES, strict=False):
        legend += [
            (
                ax.plot(x, to_float_array(getattr(candidate, name) for candidate in candidates), **style)[0],
                name.upper(),
            )
        ]
    ax.set_ylabel("Information criterion")
    return legend


def _draw_fold_study(lesson: LessonRecord, ax: Axes) -> LegendEntries:
    (low, median, high), positions = (
        lesson.folds.error_quantiles,
        np.arange(len(lesson.folds.splits)),
    )
    ax.axhline(0, **REFERENCE_LINE_STYLE)
    spans = ax.vlines(positions, low, high, color=BLUE, linewidth=3, alpha=0.45)
    (medians,) = ax.plot(positions, median, "o", color=BLUE, ms=6)
    top = min(high.max(), max(8 * (high - low).min(), 1.2 * median.max()))
    fit_y_limits(ax, np.array([low.min(), 0, top]), 0.06)
    ax.set_xticks(positions, [split.replace("loo", "leave-\none-out") for split in lesson.folds.splits])
    ax.set(xlabel="Number of folds, K", ylabel="Estimate − true error", xlim=(-0.5, positions[-1] + 0.5))
    return [(medians, "median"), (spans, "middle 80%"), *mark_off_scale(ax, positions, high)]


LESSON_PLOTS: list[PlotSpec[LessonRecord]] = [
    PlotSpec("path", lambda lesson: errors.plot_path(lesson.tested, lesson.tested.candidates)),
    *(
        _make_spec(kind, title, caption, partial(_draw_curves, kind))
        for kind, title, caption in [
            (
                "line",
                "Yesterday's data and a line",
                "No other line has a smaller mean squared gap from the dots.",
            ),
            ("degrees", "Rising degrees", "Each curve passes closer to the dots than the one before."),
            (
                "highest",
                "The highest degree",
                "The best fit to yesterday. Watch what it does between the dots.",
            ),
            (
                "tomorrow",
                "Yesterday's curves, tomorrow's data",
                "The dots are new, and the curves have not seen them.",
            ),
        ]
    ),
    PlotSpec(
        "trade-off",
        lambda lesson: variability.plot_trade_off(lesson.trade_off, lesson.trade_off.candidates),
        is_available=lambda lesson: lesson.trade_off.best,
    ),
    _make_spec(
        "validation",
        "One curve for each split",
        "Each ring is the degree that one split would choose.",
        _draw_validation,
    ),
    _make_spec(
        "cross-validation",
        "Cross-validation against tomorrow",
        "Cross-validation must predict beyond the ends of its rows, where high degrees go wild.",
        _draw_cross_validation,
    ),
    _make_spec("criteria", "AIC and BIC", "Lower is better. Only differences matter.", _draw_criteria),
    _make_spec(
        "folds",
        "The estimate's gap from the true error",
        "Above zero, the error is overstated. A long line means an unsteady estimate.",
        _draw_fold_study,
    ),
]
