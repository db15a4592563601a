"""Bootstrap targets: the base class, user functions and column statistics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from heldout.data.user_tables import call_with_table, take_rows
from heldout.errors import InputError
from heldout.numerics import Array
from heldout.numerics.resampled_statistics import ResampleStatistic
from heldout.resampling.replicates import expand_counts

NamedStatistics = Mapping[str, float | None]

_BATCH_CELL_COUNT = 400_000  # so that the counts stay in cache


class Replicates(NamedTuple):
    """The statistics of a batch of resamples."""

    values: Array  # (resamples, names); NaN where undefined
    errors: list[str]  # messages of the resamples that raised


class BootstrapTarget(ABC):
    """Base class for the statistics that a bootstrap recomputes on each resample."""

    @abstractmethod
    def evaluate(self, row_indices: Array) -> NamedStatistics:
        """Compute the statistics on `row_indices`, which may repeat."""

    def compute_replicates(self, resamples: Iterable[Array], names: Sequence[str]) -> Replicates:
        """Compute the statistics `names` on each of `resamples`, an array of counts per row."""
        values, errors = [], []
        for counts in resamples:
            try:
                statistics = self.evaluate(expand_counts(counts))
            except Exception as error:
                statistics = {}
                errors.append(
                    str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
                )
            values.append([statistics.get(name) for name in names])
        return Replicates(np.array(values, dtype=float).reshape(-1, len(names)), errors)


@dataclass(frozen=True, eq=False)
class StatisticTarget(BootstrapTarget):
    """Statistics of columns, vectorized over resamples."""

    statistics: Mapping[str, ResampleStatistic]
    row_count: int

    def evaluate(self, row_indices: Array) -> NamedStatistics:
        counts = np.bincount(row_indices, minlength=self.row_count)[None]
        return {name: float(statistic(counts)[0]) for name, statistic in self.statistics.items()}

    def compute_replicates(self, resamples: Iterable[Array], names: Sequence[str]) -> Replicates:
        values, remaining = [], iter(resamples)
        while len(counts := np.array(list(islice(remaining, 1 + _BATCH_CELL_COUNT // self.row_count)))):
            values.append([self.statistics[name](counts) for name in names])
        return Replicates(np.hstack(values).T, [])


@dataclass(frozen=True, eq=False)
class FunctionTarget(BootstrapTarget):
    """A user function of the table."""

    function: Callable[..., Any]
    table: Any
    input_indices: Array  # the table's rows that are in use

    @property
    def name(self) -> str:
        name = getattr(self.function, "__name__", "")
        return name if name.isidentifier() else "statistic"

    def evaluate(self, row_indices: Array) -> NamedStatistics:
        result = call_with_table(self.function, take_rows(self.table, self.input_indices[row_indices]))
        keys = list(result.keys()) if hasattr(result, "keys") else getattr(result, "_fields", None)
        try:
            values = np.asarray(list(result.values()) if isinstance(result, Mapping) else result, dtype=float)
        except (TypeError, ValueError) as error:
            raise self._make_return_type_error(result) from error
        if result is None or (keys is not None and values.shape != (len(keys),)):
            raise self._make_return_type_error(result)
        if keys is None:
            keys = [self.name + (str(list(index)) if index else "") for index in np.ndindex(values.shape)]
        statistics = dict(zip(map(str, keys), values.ravel().tolist(), strict=True))
        if len(statistics) < len(keys):
            raise InputError("The function gives two values the same name. Name each one differently.")
        return statistics

    def _make_return_type_error(self, result: Any) -> InputError:
        return InputError(
            f"The function must return a number, an array, or a dict or Series of numbers, "
            f"not this {type(result).__name__}."
        )
