"""Draw resamples as row counts, and summarize bootstrap replicates."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import numpy as np
from scipy import special

from heldout.errors import InputError
from heldout.numerics import Array
from heldout.results.comparison import to_finite_or_none
from heldout.results.variability import BootstrapEstimate

BATCH_SIZE = 50  # resamples that share a random stream; seeded results depend on it
MAX_JACKKNIFE_SET_COUNT = 100  # the acceleration's error is then 1/4 of that of 2,000 resamples
MAX_RESAMPLE_COUNT = 1_000_000
_DRAW_CHUNK_SIZE = 100_000  # limits GIL contention; seeded results depend on it


def check_resample_count(count: object, name: str, minimum: int) -> None:
    if not isinstance(count, Integral) or not minimum <= int(count) <= MAX_RESAMPLE_COUNT:
        raise InputError(
            f"{name} must be an integer from {minimum} to {MAX_RESAMPLE_COUNT:,}, not {count!r}."
        )


class ResampleBatch(NamedTuple):
    """A contiguous range of bootstrap or jackknife resamples."""

    start: int
    size: int
    jackknife_set_count: int = 0  # if nonzero, a jackknife omits each of this many sets in turn


def make_batches(count: int, size: int = BATCH_SIZE) -> list[ResampleBatch]:
    return [ResampleBatch(start, min(size, count - start)) for start in range(0, count, size)]


@dataclass(frozen=True, eq=False)
class ResamplingUnits:
    """The units that are resampled: rows, or groups of rows."""

    count: int
    row_groups: Array | None  # each row's group
    seed: int

    @staticmethod
    def from_groups(row_count: int, groups: Array | None, seed: int) -> "ResamplingUnits":
        codes = None if groups is None else np.unique(groups, return_inverse=True)[1]
        units = ResamplingUnits(row_count if codes is None else int(codes.max()) + 1, codes, seed)
        if units.count < 2:
            raise InputError(f"There is only one {units.noun} to resample. Give at least two.")
        return units

    @property
    def noun(self) -> str:
        return "row" if self.row_groups is None else "group"

    def generate_counts(self, batch: ResampleBatch) -> Iterator[Array]:
        """Yield the count of each row for each resample of `batch`."""
        for unit_counts in (
            self._make_jackknife_counts(batch)
            if batch.jackknife_set_count
            else self._draw_bootstrap_counts(batch)
        ):
            yield unit_counts if self.row_groups is None else unit_counts[self.row_groups]

    def _draw_bootstrap_counts(self, batch: ResampleBatch) -> Iterator[Array]:
        """Draw the count in each bucket of 256 units, then the offsets, which take one byte and stay in cache."""
        rng, starts = np.random.default_rng([self.seed, 1, batch.start]), np.arange(0, self.count, 256)
        sizes = np.diff(starts, append=self.count)
        for chunk in make_batches(batch.size, 1 + _DRAW_CHUNK_SIZE // self.count):
            bucket_counts = rng.multinomial(self.count, sizes / self.count, chunk.size).T
            indices = np.add.outer(starts, self.count * np.arange(chunk.size)).repeat(bucket_counts.ravel())
            full_count = bucket_counts[:-1].sum()  # the last bucket may be short
            indices[:full_count] += rng.bit_generator.random_raw(full_count // 8 + 1).view(np.uint8)[
                :full_count
            ]
            indices[full_count:] += rng.integers(sizes[-1], size=len(indices) - full_count)
            yield from np.bincount(indices, minlength=len(indices)).reshape(chunk.size, -1)

    def _make_jackknife_counts(self, batch: ResampleBatch) -> Iterator[Array]:
        set_ids = np.random.default_rng([self.seed, 2]).permutation(self.count) % batch.jackknife_set_count
        return (
            (set_ids != set_id).astype(np.intp) for set_id in range(batch.start, batch.start + batch.size)
        )


def make_jackknife_batches(units: ResamplingUnits, resamples: int) -> list[ResampleBatch]:
    """Return batches that omit one unit at a time or, for many units, one random set at a time."""
    set_count = min(units.count, resamples, MAX_JACKKNIFE_SET_COUNT)
    return [batch._replace(jackknife_set_count=set_count) for batch in make_batches(set_count)]


def expand_counts(counts: Array) -> Array:
    """Return a resample's row indices, in ascending order."""
    return np.repeat(np.arange(len(counts)), counts)


def summarize_replicates(
    name: str, estimate: float, replicates: Array, jackknife: Array, level: float
) -> BootstrapEstimate:
    """Compute the standard error, bias and intervals. Non-finite `replicates` are dropped, not imputed."""
    replicates = np.where(np.isfinite(replicates), replicates, np.nan)
    valid, probabilities = replicates[~np.isnan(replicates)], np.array([1 - level, 1 + level]) / 2
    usable = len(valid) > 1 and np.isfinite(estimate)
    percentile = _compute_quantiles(valid, probabilities) if usable else None
    bca = (
        _compute_quantiles(valid, _compute_bca_levels(probabilities, estimate, valid, jackknife))
        if usable
        else None
    )
    return BootstrapEstimate(
        name=name,
        estimate=to_finite_or_none(estimate),
        se=to_finite_or_none((valid - estimate).std(ddof=1)) if usable else None,
        bias=to_finite_or_none((valid - estimate).mean()) if usable else None,
        interval=bca or percentile,
        percentile_interval=percentile,
        bca_interval=bca,
        valid=len(valid),
        replicates=replicates,
    )


def _compute_quantiles(values: Array, probabilities: Array) -> tuple[float, float] | None:
    return tuple(np.quantile(values, probabilities).tolist()) if np.isfinite(probabilities).all() else None


def _compute_bca_levels(probabilities: Array, estimate: float, replicates: Array, jackknife: Array) -> Array:
    """Compute Efron's BCa levels Φ(z₀ + (z₀ + z) / (1 − a(z₀ + z))), or NaN where undefined."""
    # Ties count half, and rounding error must not break them.
    tied = np.abs(replicates - estimate) <= 1e-9 * np.ptp(replicates)
    bias = special.ndtri(np.where(tied, 0.5, replicates < estimate).mean())
    deviations = jackknife - estimate
    influence = (
        (deviations.mean() - deviations) / np.ptp(deviations) if np.ptp(deviations) else 0 * deviations
    )
    acceleration = (influence**3).sum() / (6 * (influence @ influence) ** 1.5 or 1.0)
    z = bias + special.ndtri(probabilities)
    return np.where(acceleration * z < 1, special.ndtr(bias + z / (1 - acceleration * z)), np.nan)
