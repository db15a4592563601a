"""The plot of permutation importance."""

import numpy as np
from matplotlib.axes import Axes

from heldout.diagnostics.importance import compute_importance
from heldout.diagnostics.run import ComparisonRun
from heldout.report.plots.canvas import BLUE, GRID_COLOR, REFERENCE_LINE_STYLE, LegendEntries, Plot
from heldout.report.plots.fonts import fit_labels

_MAX_COLUMN_COUNT = 20


def plot_importance(run: ComparisonRun) -> Plot:
    """Plot the importance of the best candidate's leading columns, with intervals."""
    importance, ranking = compute_importance(run, run.leaders[0]), run.ranking
    count = min(len(importance.columns), _MAX_COLUMN_COUNT)

    def draw(ax: Axes) -> LegendEntries:
        positions = np.arange(count)
        ax.axvline(0, **REFERENCE_LINE_STYLE)
        bars = ax.hlines(positions, *importance.bounds[:count].T, color=BLUE, linewidth=1.5)
        (points,) = ax.plot(importance.values[:count], positions, "o", color=BLUE, ms=5.5)
        ax.set_yticks(positions, fit_labels(importance.columns[:count], 25, 1))
        ax.tick_params(axis="y", length=0)
        ax.locator_params(axis="x", nbins=6)
        ax.grid(axis="x", color=GRID_COLOR, linewidth=0.7)
        change = "fall" if ranking.greater_is_better else "rise"
        ax.set(ylim=(count - 0.5, -0.5), xlabel=f"{ranking.measure}: {change} when the column is permuted")
        return [((bars, points), f"importance, {100 * ranking.level:g}% interval")]

    return Plot(
        f"Permutation importance in {importance.label}",
        "Each column is shuffled among the held-out rows. This measures how much the model relies on it, not what "
        "a model refitted without it would lose, since correlated columns can stand in for each other."
        + f" It shows {count} of the {len(importance.columns):,} columns."
        * (count < len(importance.columns)),
        draw,
        max(2.4, 1.2 + 0.23 * count),
    )
