"""The refit loop, which defines every held-out prediction, and helpers that merge refits into shortcuts."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import BrokenExecutor, CancelledError
from dataclasses import dataclass, field, replace
from functools import partial
from pickle import PicklingError
from textwrap import shorten
from typing import TypeVar

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.data.sources import InMemorySource
from heldout.errors import InputError
from heldout.models.adapters.features import make_nan_predictions
from heldout.models.base import CrossFit, Failure, Fit, FitWarning, Model, Output, Predictor
from heldout.models.term_selection import TermSelection
from heldout.numerics import Array
from heldout.numerics.grouping import iter_groups
from heldout.parallel import Workload, map_tasks
from heldout.splits import FoldAssignment

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_PROCESS_CELL_COUNT = 5e6  # larger data is not worth copying to worker processes
# Smaller fits are dominated by Python overhead; larger data is too big to copy for each thread.
_THREADED_CELL_RANGE = range(20_000, 50_000_000)


@dataclass(frozen=True, eq=False)
class PrecomputedFit(Fit):
    """Stored predictions for the rows at `positions` (ascending)."""

    positions: Array
    values: Array
    candidate_failures: Mapping[int, Failure] = field(default_factory=dict)
    fit_warnings: Sequence[FitWarning] = ()
    output_values: Mapping[Output, Array] = field(default_factory=dict)
    selection: TermSelection | None = None

    def predict(self, block: Block) -> Array:
        return self.values.take(self.positions.searchsorted(block.position), axis=1, mode="clip")

    @property
    def outputs(self) -> Mapping[Output, Predictor]:
        return {
            output: PrecomputedFit(self.positions, values).predict
            for output, values in self.output_values.items()
        }

    @property
    def failures(self) -> Mapping[int, Failure]:
        return self.candidate_failures

    @property
    def warnings(self) -> Sequence[FitWarning]:
        return self.fit_warnings


@dataclass(frozen=True, eq=False)
class DispatchPredictor:
    """Predicts each row with the entry of `cases` for its `key`, or with `default` if there is none."""

    key: Callable[[Block], Array]
    cases: Mapping[int, Predictor]
    default: Predictor | None = None

    def __call__(self, block: Block) -> Array:
        keys = self.key(block)
        result = self.default(block) if self.default else None
        case_indices = (
            np.flatnonzero(np.isin(keys, list(self.cases))) if self.default else np.arange(len(block))
        )
        for key, index in iter_groups(keys[case_indices]):
            predictions = self.cases[key](block.take(case_indices[index]))
            if result is None:
                result = np.empty((len(predictions), len(block), *predictions.shape[2:]))
            result[:, case_indices[index]] = predictions
        assert result is not None
        return result


def cross_validate(
    model: Model, dataset: Dataset, folds: FoldAssignment, *, with_full_fit: bool = False
) -> CrossFit:
    """Return held-out predictions from the model's shortcut if it has one for `folds`, else by refitting."""
    try:
        return model.shortcut(dataset, folds) or refit(model, dataset, folds, with_full_fit=with_full_fit)
    except InputError:
        raise
    except Exception as error:
        failed_fit = _make_failed_fit(model, dataset, error)
        return CrossFit(failed_fit.predict, "refit", failed_fit.failures)


def fit_or_fail(model: Model, dataset: Dataset) -> Fit:
    """Fit `model`, converting an exception to failed candidates so that other models still run."""
    try:
        return model.fit(dataset)
    except InputError:
        raise
    except Exception as error:
        return _make_failed_fit(model, dataset, error)


def make_failure(error: Exception) -> Failure:
    """Return `error` as a model's failure, without the advice that libraries append to the cause.

    A cancellation, or a fault of the worker processes that an estimator starts itself, is raised instead.
    """
    if isinstance(error, CancelledError):
        raise error
    if isinstance(error, BrokenExecutor | PicklingError):
        raise InputError(f"A model's worker processes failed ({error!r}). Set its n_jobs to 1.") from error
    message = shorten(str(error).strip().partition("\n\n")[0], 300, placeholder=" ...")
    return Failure("failed", f"{type(error).__name__}: {message}")


def make_nan_fit(dataset: Dataset, failures: Sequence[Failure]) -> Fit:
    """Return a fit that has one candidate for each of `failures`, and predicts NaN."""
    values = make_nan_predictions(len(failures), 1, len(dataset.schema.classes))
    return PrecomputedFit(np.zeros(1), values, dict(enumerate(failures)))


def _make_failed_fit(model: Model, dataset: Dataset, error: Exception) -> Fit:
    return make_nan_fit(dataset, [make_failure(error)] * len(model.settings(dataset)))


def refit(
    model: Model,
    dataset: Dataset,
    folds: FoldAssignment,
    test_folds: Iterable[int] | None = None,
    *,
    with_full_fit: bool = False,
) -> CrossFit:
    """Run the whole procedure on the training rows of each of `test_folds` (default: all folds).

    If `with_full_fit` is true, an expensive model is also fitted on all rows, in parallel with the folds.
    """
    test_folds = list(folds.test_folds if test_folds is None else test_folds)
    if not model.tags.expensive:
        fit = partial(_fit_fold, model, folds, replace(dataset, executor=None))
        # Other inexpensive fits are threaded over blocks, but wide data has only one block.
        use_threads = (
            dataset.is_wide and dataset.row_count * dataset.layout.column_count in _THREADED_CELL_RANGE
        )
        fits = list(
            map_tasks(fit, test_folds) if use_threads and model.tags.thread_safe else map(fit, test_folds)
        )
    else:
        task = partial(_fit_fold, model, folds)
        fits = map_over_dataset(
            task,
            dataset,
            [*test_folds, *[None] * with_full_fit],
            get_workload_key([model], dataset),
            model.tags.single_threaded,
        )
    result = combine_fold_fits(folds, dict(zip(test_folds, fits, strict=False)))
    return replace(result, route="refit", fit=fits[-1] if fits[len(test_folds) :] else None)


def map_over_dataset(
    task: Callable[[Dataset, Item], Result],
    dataset: Dataset,
    items: Sequence[Item],
    workload_key: Hashable,
    single_threaded: bool = False,
) -> list[Result]:
    """Return `task(dataset, item)` for each item, in parallel. Rows are sent separately, so a cluster gets
    them once.
    """
    empty_dataset = strip_rows(dataset)

    def run_task(block: Block, item: Item) -> Result:
        return task(replace(empty_dataset, source=InMemorySource(block)), item)

    return list(
        map_tasks(
            run_task,
            items,
            executor=dataset.executor,
            shared=dataset.gather(),
            workload=Workload(workload_key, single_threaded),
        )
    )


def strip_rows(dataset: Dataset) -> Dataset:
    return replace(dataset, source=InMemorySource(Block({})), executor=None)


def unwrap_model(model: Model) -> Model:
    """Return `model` without its wrappers, such as `LogResponse`."""
    return unwrap_model(model.inner) if hasattr(model, "inner") else model


def get_workload_key(models: Iterable[Model], dataset: Dataset) -> Hashable:
    """Return the key under which GIL contention is recorded, or None if the fits must stay in this process."""
    cell_count = dataset.row_count * (1 + len(dataset.formula.inputs))  # a factor is sent as codes
    engines = frozenset(getattr(unwrap_model(model), "engine", None) for model in models) - {None}
    return (
        (engines, cell_count.bit_length() // 2) if engines and cell_count <= MAX_PROCESS_CELL_COUNT else None
    )


def _fit_fold(model: Model, folds: FoldAssignment, dataset: Dataset, fold: int | None) -> Fit:
    """Fit on the training rows of `fold` (all rows if None), storing only predictions where fits would be large."""
    fit = fit_or_fail(model, dataset if fold is None else dataset.select_training_rows(folds, fold))
    if fold is None or (not model.tags.expensive and not folds.by_row):
        return fit

    def select_recorded_rows(block: Block) -> Block:
        """A validation set also reports the training error of this fit, so its training rows are recorded too."""
        fold_ids = folds.assign(block)
        return block.take(fold_ids <= fold if folds.is_validation_set else fold_ids == fold)

    block = dataset.transform_blocks(select_recorded_rows).gather()
    try:
        output_values = {output: predict(block) for output, predict in fit.outputs.items()}
        return PrecomputedFit(
            block.position, fit.predict(block), fit.failures, fit.warnings, output_values, fit.selection
        )
    except InputError:
        raise
    except Exception as error:
        return _make_failed_fit(model, dataset, error)


def combine_fold_fits(
    folds: FoldAssignment, fits: Mapping[int, Fit], predict: Predictor | None = None
) -> CrossFit:
    """Build a `CrossFit` from each fold's fit. `predict`, if given, is a faster equivalent predictor."""
    return CrossFit(
        predict or DispatchPredictor(folds.assign, {fold: fit.predict for fold, fit in fits.items()}),
        failures={i: failure for fit in reversed(list(fits.values())) for i, failure in fit.failures.items()},
        warnings=list(dict.fromkeys(warning for fit in fits.values() for warning in fit.warnings)),
        fold_fits=fits,
        outputs={
            output: DispatchPredictor(
                folds.assign,
                {fold: fit.outputs.get(output, fit.predict) for fold, fit in fits.items()},
            )
            for output in {output for fit in fits.values() for output in fit.outputs}
        },
    )


def override_folds(shortcut: CrossFit, folds: FoldAssignment, patch: CrossFit) -> CrossFit:
    """Return `shortcut` with the folds in `patch` replaced by the fits of `patch`."""
    if not patch.fold_fits:
        return shortcut
    cases = {fold: fit.predict for fold, fit in patch.fold_fits.items()}
    covers_all_folds = len(cases) == len(folds.test_folds)
    return replace(
        shortcut,
        predict=DispatchPredictor(folds.assign, cases, None if covers_all_folds else shortcut.predict),
        failures={**shortcut.failures, **patch.failures},
        warnings=[*shortcut.warnings, *patch.warnings],
        fold_fits={**shortcut.fold_fits, **patch.fold_fits},
    )


def declining(
    shortcut: CrossFit, model: Model, dataset: Dataset, folds: FoldAssignment, test_folds: Sequence[int]
) -> CrossFit:
    """Return `shortcut` with the declined `test_folds` refitted."""
    return (
        override_folds(shortcut, folds, refit(model, dataset, folds, test_folds)) if test_folds else shortcut
    )
