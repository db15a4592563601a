"""Axis scaling for errors of very different magnitudes, and the x-axis of a model path."""

from collections.abc import Iterable, Sequence
from numbers import Real

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from heldout.messages import format_setting
from heldout.numerics import Array
from heldout.report.plots.canvas import RED, LegendEntries, set_category_ticks
from heldout.results.comparison import Candidate
from heldout.results.variability import CandidateDecomposition

_LOG_SCALE_RATIO = 40


def to_float_array(values: Iterable[float | None]) -> Array:
    return np.array(list(values), dtype=float)  # None becomes NaN, which is not drawn


def format_compact(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.3g}"


def compute_error_cutoff(best: float, baseline: float | None = None, *, is_score: bool = False) -> float:
    """Return the error above which values are left off the scale. No score is too high."""
    return np.inf if is_score else max(best + 3 * abs(best), 1.5 * (baseline or 0))


def set_error_limits(
    ax: Axes, values: Array, best: float, cutoff: float, *, include_zero: bool = False
) -> None:
    """Fit the y-axis to the `values` up to `cutoff`, on a log scale if they far exceed `best`."""
    visible = np.append(values[values <= cutoff], best)
    low, high = visible.min(), visible.max()
    if 0 < _LOG_SCALE_RATIO * best < high < 1e12 * best and not include_zero:
        set_log_scale(ax.yaxis, low := max(low, best / 100), high)
        pad = (high / low) ** 0.06
        ax.set_ylim(low / pad, high * pad)
    else:
        low = min(low, 0) if include_zero else low
        pad = 0.07 * (high - low) or 0.05 * abs(high) or 1
        ax.set_ylim(low - pad * (low != 0), high + pad)
        ax.ticklabel_format(axis="y", useOffset=False)


def set_limits_above_margin(ax: Axes, low: float, high: float, bottom_margin: float) -> None:
    """Fit the y-axis to `low` and `high`, above a strip without ticks of `bottom_margin` times that range."""
    ax.set_ylim(low - bottom_margin * (high - low), high)
    if bottom_margin:
        ax.set_yticks([tick for tick in ax.get_yticks() if low <= tick <= high])


def mark_off_scale(ax: Axes, x: Array, values: Array) -> LegendEntries:
    """Mark the `values` above the y-axis limit on the top edge, and return their legend entry."""
    is_above = values > ax.get_ylim()[1]
    if not is_above.any():
        return []
    edge = ax.get_xaxis_transform()
    (marker,) = ax.plot(
        x[is_above], np.ones(is_above.sum()), "^", color=RED, ms=5, transform=edge, clip_on=False
    )
    return [
        (
            marker,
            f"off the scale{', up to' if is_above.sum() > 1 else ':'} {format_compact(values[is_above].max())}",
        )
    ]


def set_log_scale(axis: Axis, low: float, high: float) -> None:
    """Give `axis` a log scale with plain numeric tick labels."""
    (axis.axes.set_xscale if axis is axis.axes.xaxis else axis.axes.set_yscale)("log")
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,), numticks=7))
    axis.set_major_formatter(lambda value, _: format_compact(value))
    axis.set_minor_locator(NullLocator())


def set_path_axis(ax: Axes, path: Sequence[Candidate | CandidateDecomposition]) -> Array:
    """Set up the x-axis for `path`, which is ordered by flexibility, and return the x positions."""
    varying = [
        name for name in path[0].setting if len({repr(candidate.setting.get(name)) for candidate in path}) > 1
    ]
    values = [candidate.setting.get(name) for candidate in path for name in varying]
    ordered = " (more flexible to the right)" * (path[0].flexibility != path[-1].flexibility)
    ax.set_xlabel((", ".join(varying) or "model") + ordered)
    if len(varying) == 1 and all(isinstance(value, Real) and not isinstance(value, bool) for value in values):
        x = to_float_array(values)
        steps, wide = np.diff(x), x.max() > 60 * x[x > 0].min(initial=np.inf)
        is_uniform = np.allclose(steps, steps[0])
        if ((steps > 0).all() or (steps < 0).all()) and (is_uniform or not wide or x.min() > 0):
            if wide and not is_uniform:
                set_log_scale(ax.xaxis, x.min(), x.max())
            else:
                ax.xaxis.set_major_locator(MaxNLocator(12, steps=[1, 2, 5, 10], integer=not (x % 1).any()))
            ax.xaxis.set_inverted(bool(steps[0] < 0))
            return x
    texts = [
        ", ".join(format_setting([("", candidate.setting.get(name))])[1:] for name in varying)
        or candidate.label
        for candidate in path
    ]
    set_category_ticks(ax, texts)
    return np.arange(len(path))
