"""Bootstrap standard errors, biases and confidence intervals."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from heldout.api.call_record import record_call
from heldout.api.report_mixin import ReportMixin
from heldout.data.options import DataOptions
from heldout.errors import InputError
from heldout.evaluation.setup import EvaluationSetup
from heldout.io.options import ReadOptions
from heldout.losses import Loss
from heldout.messages import format_count, format_list
from heldout.models.refit import get_workload_key
from heldout.parallel import Workload, map_tasks
from heldout.parallel.limits import one_blas_thread
from heldout.resampling.replicates import (
    ResampleBatch,
    ResamplingUnits,
    check_resample_count,
    make_batches,
    make_jackknife_batches,
    summarize_replicates,
)
from heldout.resampling.resolve_target import BootstrapProblem, build_problem
from heldout.resampling.targets import BootstrapTarget, FunctionTarget, Replicates
from heldout.results.variability import BootstrapEstimate, BootstrapRecord
from heldout.typing import ClassLabel, ColumnLike, ExecutorLike, ModelLike, TableLike

if TYPE_CHECKING:
    import pandas as pd

_MAX_REPLICATE_COUNT = 25_000_000  # over all estimates
_MIN_RELIABLE_UNIT_COUNT = 20
_MIN_TAIL_COUNT = 10


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Bootstrap(BootstrapRecord, ReportMixin):
    """The result of `bootstrap`. Indexing by name gives a `BootstrapEstimate`.

    Attributes
    ----------
    estimates : mapping of str to BootstrapEstimate
        The estimates by name.
    notes : tuple of str
        Warnings, such as on resamples that gave no value.
    level, rows, rows_dropped, resamples, seed
        The confidence level, the numbers of rows used and dropped, and the resampling options.

    Examples
    --------
    >>> import heldout as ho
    >>> result = ho.bootstrap(["mean(x)", "sd(x)"], {"x": list(range(100))}, resamples=400)
    >>> result.replicates().shape
    (400, 2)
    """

    _setup: EvaluationSetup | None  # None for a function or a statistic

    def table(self) -> "pd.DataFrame":
        """Tabulate the estimates with their standard errors, biases and intervals.

        Returns
        -------
        DataFrame
            One row for each estimate. `lower` and `upper` bound the recommended interval.

        Examples
        --------
        >>> import heldout as ho
        >>> result = ho.bootstrap(["mean(x)", "sd(x)"], {"x": list(range(100))}, resamples=400)
        >>> result.table()["name"].tolist()
        ['mean(x)', 'sd(x)']
        """
        import pandas as pd

        def get_bounds(prefix: str, interval: tuple[float, float] | None) -> dict[str, float | None]:
            return dict(zip((f"{prefix}lower", f"{prefix}upper"), interval or (None, None), strict=True))

        return pd.DataFrame(
            {name: getattr(estimate, name) for name in ("name", "estimate", "se", "bias", "valid")}
            | get_bounds("", estimate.interval)
            | get_bounds("percentile_", estimate.percentile_interval)
            | get_bounds("bca_", estimate.bca_interval)
            for estimate in self.estimates.values()
        )

    def replicates(self) -> "pd.DataFrame":
        """Tabulate the value of each estimate in each resample.

        Returns
        -------
        DataFrame
            One row for each resample and one column for each estimate, with NaN where a value is undefined.

        Examples
        --------
        >>> import heldout as ho
        >>> result = ho.bootstrap(["mean(x)", "sd(x)"], {"x": list(range(100))}, resamples=400)
        >>> len(result.replicates()["sd(x)"])
        400
        """
        import pandas as pd

        return pd.DataFrame({name: estimate.replicates for name, estimate in self.estimates.items()})


@record_call
def bootstrap(
    model_or_function: ModelLike | Sequence[str] | Callable[..., object],
    data: TableLike,
    *,
    resamples: int = 2000,
    at: TableLike | None = None,
    family: str | None = None,
    loss: str | Loss | None = None,
    weights: ColumnLike | None = None,
    exposure: ColumnLike | None = None,
    groups: ColumnLike | None = None,
    positive: ClassLabel | None = None,
    missing: str = "drop",
    level: float = 0.95,
    seed: int = 0,
    executor: ExecutorLike | None = None,
    read: ReadOptions | None = None,
) -> Bootstrap:
    """Estimate standard errors, biases and intervals by resampling rows or groups.

    Parameters
    ----------
    model_or_function : str, Model, list of str or callable
        A model with one candidate, for its coefficients or predictions; one or more statistics, such as
        ``"median(x)"``; or a function of the table that returns a number, an array, or a dict of numbers.
    data : path, data frame, dict of columns or (X, y)
        The table. All rows are held in memory.
    resamples : int, default 2000
        The number of resamples.
    at : table, optional
        New rows. The model's predictions for them are resampled instead of its coefficients.
    family, loss, weights, exposure, positive, missing, read
        As in `compare`. The first five apply only to a model.
    groups : str or array, optional
        Each row's group. Groups are then resampled instead of rows.
    level : float, default 0.95
        The confidence level of the intervals.
    seed : int, default 0
        The seed of the resamples.
    executor : Executor or Dask client, optional
        Where the resamples run. Without it, a function is called from one thread.

    Returns
    -------
    Bootstrap
        A `BootstrapEstimate` for each coefficient, prediction or statistic, by name.

    Examples
    --------
    >>> import heldout as ho
    >>> result = ho.bootstrap("mean(x)", {"x": list(range(100))})
    >>> result["mean(x)"].estimate, round(result["mean(x)"].se)
    (49.5, 3)
    """
    option_values = (family, loss, weights, exposure, groups, positive, 0.5, missing, level, seed, executor)
    options = DataOptions(*option_values, read or ReadOptions())
    options.check_plain_procedure("bootstrap")
    check_resample_count(resamples, "resamples", 2)
    with one_blas_thread(), np.errstate(all="ignore"):
        problem = build_problem(model_or_function, data, at, options)
        units = ResamplingUnits.from_groups(problem.row_counts.usable, problem.groups, int(seed))
        estimates, errors = _compute_estimates(problem, units, int(resamples), options)
    unit_text = (
        "rows" if groups is None else f"{units.count:,} groups" + f" by {groups}" * isinstance(groups, str)
    )
    rows_text = format_count(problem.row_counts.usable, "row")
    return Bootstrap(
        estimates={estimate.name: estimate for estimate in estimates},
        notes=(*problem.notes, *_generate_notes(estimates, errors, units, resamples, level)),
        subject=problem.description,
        method=f"{rows_text}, {resamples:,} resamples of the {unit_text}, seed {seed}",
        level=level,
        rows=problem.row_counts.usable,
        rows_dropped=problem.row_counts.total - problem.row_counts.usable,
        resamples=int(resamples),
        seed=int(seed),
        _setup=problem.setup,
    )


def _compute_estimates(
    problem: BootstrapProblem, units: ResamplingUnits, resamples: int, options: DataOptions
) -> tuple[list[BootstrapEstimate], list[str]]:
    """Run the bootstrap and the jackknife, and return the estimates and the failed resamples' messages."""
    names = list(problem.point_estimates)
    values = np.array(list(problem.point_estimates.values()), dtype=float)
    if not np.isfinite(values).any():
        cause = " ".join(problem.notes) or "Check for missing values, constant columns and division by zero."
        raise InputError(
            f"There is nothing to resample: {format_list(names) or 'the result'} has no finite value on the "
            f"original data. {cause}"
        )
    if len(names) * resamples > _MAX_REPLICATE_COUNT:
        raise InputError(f"{len(names):,} estimates are too many for {resamples:,} resamples. Ask for fewer.")
    task = partial(_compute_replicates, problem.target, units, names)
    bootstrap_batches, deletion_batches = make_batches(resamples), make_jackknife_batches(units, resamples)
    # A user function may mutate shared state, so it runs serially unless `executor` is set.
    run_serially = isinstance(problem.target, FunctionTarget) and options.executor is None
    workload_key = problem.setup and get_workload_key(
        [problem.setup.candidate_groups[0].model], problem.setup.dataset
    )
    all_batches = bootstrap_batches + deletion_batches
    results = list(
        map(task, all_batches)
        if run_serially
        else map_tasks(task, all_batches, executor=options.executor, workload=Workload(workload_key))
    )
    replicates, jackknife = np.split(
        np.concatenate([result.values for result in results]).T, [resamples], axis=1
    )
    replicates[~np.isfinite(values)] = np.nan
    estimates = map(partial(summarize_replicates, level=options.level), names, values, replicates, jackknife)
    return list(estimates), [error for result in results[: len(bootstrap_batches)] for error in result.errors]


def _compute_replicates(
    target: BootstrapTarget, units: ResamplingUnits, names: Sequence[str], batch: ResampleBatch
) -> Replicates:
    return target.compute_replicates(units.generate_counts(batch), names)


def _generate_notes(
    estimates: Sequence[BootstrapEstimate],
    errors: Sequence[str],
    units: ResamplingUnits,
    resamples: int,
    level: float,
) -> Iterator[str]:
    """Yield notes on undefined estimates, failed resamples and unreliable intervals."""
    finite_estimates = [estimate for estimate in estimates if estimate.estimate is not None]
    if undefined_names := [estimate.name for estimate in estimates if estimate.estimate is None]:
        yield f"The original data give no finite estimate of {format_list(undefined_names)}."
    if errors:
        cause = Counter(errors).most_common(1)[0][0][:200].rstrip(".")
        yield f"{format_count(len(errors), 'resample')} failed, most often with: {cause}."
    if incomplete_names := [
        f"{estimate.name} ({estimate.valid:,})" for estimate in finite_estimates if estimate.valid < resamples
    ]:
        yield (
            f"Only some resamples give a value for {format_list(incomplete_names)}. The others are omitted, so these "
            "results describe samples in which the estimate exists, and may understate its variability."
        )
    if percentile_names := [
        estimate.name for estimate in finite_estimates if estimate.interval and not estimate.bca_interval
    ]:
        yield (
            f"The interval is the percentile one for {format_list(percentile_names)}: BCa needs replicates on "
            f"both sides of the estimate, and a value whichever {units.noun} is left out."
        )
    if units.count < _MIN_RELIABLE_UNIT_COUNT:
        yield f"With only {format_count(units.count, units.noun)}, bootstrap intervals tend to be too narrow."
    if resamples < (min_resamples := round(2 * _MIN_TAIL_COUNT / (1 - level))):
        yield f"With resamples={resamples:,}, the interval limits are imprecise. Use at least {min_resamples:,}."
