"""A tutorial on test error and its estimation. Every fit in it comes from `compare` or `decompose`."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

import heldout as ho
from heldout.api.call_record import record_call
from heldout.api.report_mixin import ReportMixin
from heldout.data.options import DataOptions
from heldout.formula.parser import Name
from heldout.numerics import Array
from heldout.report.page import Page
from heldout.tutorial.datasets import (
    NOISE_SD,
    choose_degrees,
    compute_signal,
    load_lesson_data,
    simulate_lesson_data,
)
from heldout.tutorial.records import FoldSimulation, LessonData, LessonRecord
from heldout.tutorial.text import build_lesson_page
from heldout.typing import TableLike

if TYPE_CHECKING:
    from heldout.report.plots.catalog import PlotCatalog

_HOLDOUT_REPEAT_COUNT = 8
_SIMULATED_SPLITS = ("2", "3", "5", "10", "loo")
_MAX_SIMULATED_ROW_COUNT, _MAX_POPULATION_SIZE = 200, 2_000


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Lesson(LessonRecord, ReportMixin):
    """The result of `lesson`."""

    def _build_page(self) -> Page:
        return build_lesson_page(self)

    def _get_plot_catalog(self) -> "PlotCatalog[Any]":
        from heldout.report.plots.catalog import PlotCatalog
        from heldout.tutorial.plots import LESSON_PLOTS

        return PlotCatalog(self, LESSON_PLOTS)


@record_call
def lesson(
    data: TableLike | None = None,
    formula: str | None = None,
    *,
    test: TableLike | None = None,
    truth: str | None = None,
    simulations: int = 300,
    seed: int = 0,
    read: ho.ReadOptions | None = None,
) -> Lesson:
    """Run a tutorial from linear regression to cross-validation, on simulated points or on `data`.

    Parameters
    ----------
    data : path or table, optional
        The rows to fit. By default, 30 points are simulated.
    formula : str, optional
        "y ~ x", or "y ~ poly(x, 1..10)" to limit the degree. Required with `data`.
    test : path or table, optional
        The test rows. By default, a random third of `data` is held out.
    truth : str, optional
        The column of `data` that holds the true mean of the response.
    simulations : int, default 300
        The number of simulated data sets on which the numbers of folds are compared, from 20 to 100,000.
    seed : int, default 0
        The seed of the simulations and the splits.
    read : ReadOptions, optional
        How to read `data` and `test`, if they are files.

    Returns
    -------
    Lesson
        It prints as the lesson's text. `report` writes it with its plots.

    Examples
    --------
    >>> import heldout as ho
    >>> result = ho.lesson(simulations=20)
    >>> result.tested.best.setting["degree"] < result.degrees[-1]
    True
    """
    rng = np.random.default_rng(DataOptions(seed=seed).seed)
    if not isinstance(simulations, int) or not 20 <= simulations <= 100_000:
        raise ho.InputError(f"simulations must be an integer from 20 to 100,000, not {simulations!r}.")
    if data is not None and isinstance(formula, str):
        lesson_data = load_lesson_data(data, formula, test, truth, read or ho.ReadOptions(), rng)
    elif all(argument is None for argument in (data, formula, test, truth)):
        lesson_data = simulate_lesson_data(rng)
    else:
        raise ho.InputError('A lesson on your own data needs a table and a formula, as in cars.csv "y ~ x".')
    degrees, train_data = choose_degrees(formula, lesson_data), lesson_data.train
    path_formula = f"{Name(lesson_data.y_name)} ~ poly({Name(lesson_data.x_name)}, 1..{degrees[-1]})"
    y = train_data[lesson_data.y_name]
    validated = ho.compare(path_formula, train_data, cv="loo", also=[5, 10], seed=seed)
    if (best := validated.best) is None:
        raise ho.InputError(f"No polynomial can be cross-validated here. {validated.candidates[0].reason}")
    if lesson_data.truth is None:
        noise_sd = float(np.sqrt((best.rss or 0) / max(len(y) - (best.parameters or 0), 1)))
        trade_off = ho.decompose(path_formula, train_data, noise_sd=noise_sd, seed=seed)
        trade_off = replace(trade_off, noise_source="estimated from the residuals of the chosen degree")
    else:
        noise_sd = NOISE_SD if data is None else float(np.sqrt(np.mean((y - lesson_data.truth) ** 2)))
        trade_off = ho.decompose(
            path_formula, train_data, truth=lesson_data.truth, noise_sd=noise_sd, seed=seed
        )
    fold_simulation = _simulate_fold_counts(
        _build_population(lesson_data, best, data is None), noise_sd, best, len(y), simulations, rng
    )
    holdout_results = (
        ho.compare(path_formula, train_data, cv="holdout:0.5", seed=(seed + i) % 2**32)
        for i in range(_HOLDOUT_REPEAT_COUNT)
    )
    return Lesson(
        data=lesson_data,
        degrees=tuple(degrees),
        tested=ho.compare(path_formula, train_data, test=lesson_data.test, seed=seed),
        trade_off=trade_off,
        validations=tuple(holdout_results),
        validated=validated,
        folds=fold_simulation,
        rows=len(y) + len(lesson_data.test[lesson_data.y_name]),
        rows_dropped=lesson_data.rows_dropped,
        seed=seed,
    )


def _build_population(
    lesson_data: LessonData, best: ho.Candidate, is_simulated: bool
) -> tuple[Array, Array, str]:
    """Return the x values to sample from, the signal at those values, and a description of the signal."""
    x = lesson_data.train[lesson_data.x_name]
    if is_simulated:
        x = np.linspace(x.min(), x.max(), _MAX_POPULATION_SIZE)
        return x, compute_signal(x), "the same signal"
    row_indices = x.argsort()[:: -(-len(x) // _MAX_POPULATION_SIZE)]
    if lesson_data.truth is None:
        return (
            x[row_indices],
            best.predict({lesson_data.x_name: x[row_indices]}),
            "the chosen fit, which stands in for the truth",
        )
    return x[row_indices], lesson_data.truth[row_indices], "your true signal"


def _simulate_fold_counts(
    population: tuple[Array, Array, str],
    noise_sd: float,
    best: ho.Candidate,
    row_count: int,
    simulations: int,
    rng: np.random.Generator,
) -> FoldSimulation:
    """Compare each split's estimate with the true error on simulated data sets.

    A fit's true error is its mean squared distance from the signal plus the noise variance.
    """
    (x, f, signal_description), row_count = population, min(row_count, _MAX_SIMULATED_ROW_COUNT)
    degree = min(best.setting["degree"], row_count // 6)  # so that half of the rows can still be fitted

    def simulate_errors() -> list[float | None]:
        row_indices = rng.integers(len(x), size=row_count)
        sample = {"x": x[row_indices], "y": f[row_indices] + rng.normal(0, noise_sd, row_count)}
        (candidate,) = ho.compare(
            f"y ~ poly(x, {degree})", sample, test={"x": x, "y": f}, also=_SIMULATED_SPLITS
        ).candidates
        return [candidate.test_error, *candidate.also.values()]

    errors = np.array([simulate_errors() for _ in range(simulations)], dtype=float)
    errors = errors[np.isfinite(errors).all(axis=1)]
    if len(errors) < 2:
        raise ho.InputError(
            "The predictor has too few different values to study the choice of K. Give more data."
        )
    return FoldSimulation(
        degree, row_count, signal_description, _SIMULATED_SPLITS, errors[:, 1:], errors[:, 0] + noise_sd**2
    )
