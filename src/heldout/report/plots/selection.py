"""The plot of the terms that a model selects, on all rows and in its training folds."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from heldout.diagnostics.run import RankingRun
from heldout.report.plots.canvas import BLUE, GRAY, GRID_COLOR, LegendEntries, Plot
from heldout.report.plots.fonts import fit_labels
from heldout.report.tables import get_error_key
from heldout.results.comparison import Candidate

_MAX_TERM_COUNT = 25


def find_selecting_candidates(run: RankingRun) -> dict[str, Candidate]:
    """Return the best candidate of each model that selects terms, by model, best first."""
    ranking, leaders = run.ranking, dict[str, Candidate]()
    for candidate in sorted(ranking.candidates, key=lambda c: (c is not ranking.best, get_error_key(c))):
        if candidate.selection_frequency:
            leaders.setdefault(str(candidate.model), candidate)
    return leaders


def plot_selection(run: RankingRun, model: str) -> Plot:
    """Plot the fraction of folds in which the best candidate of `model` selects each term."""
    candidate = find_selecting_candidates(run)[model]
    frequencies, selected = candidate.selection_frequency or {}, set(candidate.terms or ())
    names = sorted(frequencies, key=lambda name: (-frequencies[name], name not in selected))[:_MAX_TERM_COUNT]
    values = np.array([frequencies[name] for name in names])
    is_selected = np.array([n in selected for n in names])

    def draw(ax: Axes) -> LegendEntries:
        legend: LegendEntries = []
        for mask, color, fill, text in (
            (is_selected, BLUE, BLUE, "selected on all rows"),
            (~is_selected, GRAY, "white", "not selected on all rows"),
        ):
            if len(positions := np.flatnonzero(mask)):
                ax.hlines(positions, 0, values[positions], color=color, linewidth=1.5)
                legend += [(ax.plot(values[positions], positions, "o", color=color, mfc=fill, ms=5.5), text)]
        ax.set(
            xlim=(-0.02, 1.03), ylim=(len(names) - 0.5, -0.5), xlabel="Training folds that select the term"
        )
        ax.set_yticks(range(len(names)), fit_labels(names, 25, 1))
        ax.tick_params(axis="y", length=0)
        ax.xaxis.set_major_formatter(PercentFormatter(1))
        ax.grid(axis="x", color=GRID_COLOR, linewidth=0.7)
        return legend

    omitted_text = f" It shows {len(names)} of the {len(frequencies):,} terms." * (
        len(names) < len(frequencies)
    )
    return Plot(
        "How often each term is selected",
        f"By {candidate.label}{'' if candidate.label.endswith('.') else '.'} Folds share most of their rows, so "
        f"even a noise term can be selected in all of them.{omitted_text}",
        draw,
        max(2.6, 1.3 + 0.19 * len(names)),
    )
