"""Estimate one model's bias and variance by refitting on simulated responses or resampled rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from heldout.bias_variance.divergences import SquaredDivergence, ZeroOneDivergence
from heldout.bias_variance.noise import TrueDistribution
from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.data.sources import InMemorySource
from heldout.errors import InputError
from heldout.models.base import Failure, Fit, FitWarning, Model
from heldout.models.refit import fit_or_fail, get_workload_key
from heldout.numerics import Array
from heldout.numerics.blocks import add_summaries
from heldout.parallel import Workload, map_tasks
from heldout.resampling.replicates import ResampleBatch, ResamplingUnits, expand_counts, make_batches

_BATCH_COUNT = 25
_BURN_IN_REFITS = 30  # after this many resamples, all but one row in 50,000 have been left out twice


class ErrorComponents(NamedTuple):
    """The bias-variance components of one model's candidates.

    The systematic component is the error of the average prediction: bias² when measured against the truth,
    and bias² plus noise when measured against y.
    """

    route: Literal["exact", "simulated", "resampled"]
    means: Array  # (3, candidates): systematic, variance and training error
    pointwise: Array  # (3, candidates, points): systematic, variance and the average prediction
    failures: Mapping[int, Failure]
    warnings: Sequence[FitWarning]
    # (draws, 3, candidates), on the scale of the Monte Carlo error
    monte_carlo_deviations: Array | None = None
    unscored_count: int = 0  # rows that were out of bag in fewer than two resamples


def replace_rows(dataset: Dataset, block: Block) -> Dataset:
    """Return an in-memory copy of `dataset` that holds `block` and has no executor."""
    return replace(dataset, source=InMemorySource(block), executor=None)


class _RefitSums(NamedTuple):
    """Sums over refits, additive across batches."""

    score_counts: Array  # how many refits scored each row
    coordinates: Array
    errors: Array
    train_errors: Array
    refit_count: int
    failures: list[tuple[int, Failure]]
    warnings: list[FitWarning]


@dataclass(frozen=True, eq=False)
class RefitSampler(ABC):
    """Base class that refits a model on random training sets and accumulates its errors."""

    model: Model
    dataset: Dataset  # in memory
    divergence: SquaredDivergence

    @abstractmethod
    def generate_fits(self, batch: ResampleBatch) -> Iterator[tuple[Fit, Array, Array, Array]]:
        """Yield each refit with its training response, its row counts and a mask of the rows to score."""

    @abstractmethod
    def compute_error(self, predictions: Array) -> Array: ...

    def sum_batch(self, batch: ResampleBatch) -> _RefitSums:
        """Run the refits of `batch` and sum their predictions and errors."""
        block, total = self.dataset.gather(), None
        for fit, y, counts, scored_mask in self.generate_fits(batch):
            predictions, w = np.concatenate(list(self._predict_blocks(fit)), axis=1), block.weights * counts
            train_errors = np.where(w > 0, self.dataset.schema.loss(y, predictions), 0) @ w / w.sum()
            coordinates, errors = self.divergence.to_coordinates(predictions), self.compute_error(predictions)
            coordinates[:, ~scored_mask], errors[:, ~scored_mask] = 0, 0
            diagnostics = list(fit.failures.items()), list(fit.warnings)
            total = add_summaries(
                total,
                _RefitSums(scored_mask.astype(np.intp), coordinates, errors, train_errors, 1, *diagnostics),
            )
        assert total
        return total

    def _predict_blocks(self, fit: Fit) -> Iterator[Array]:
        predict = (
            fit.outputs.get("classes", fit.predict)
            if isinstance(self.divergence, ZeroOneDivergence)
            else fit.predict
        )
        return self.dataset.map(predict, self.dataset.layout.numeric_column_count)

    def compute_components(self, sums: _RefitSums, *, clip_bias: bool) -> tuple[Array, Array]:
        """Return the `means` and `pointwise` arrays of `ErrorComponents`.

        If `clip_bias` is true, the mean bias² is clipped at zero.
        """
        score_counts = np.where(sums.score_counts > 1, sums.score_counts, np.nan)
        is_multiclass = self.divergence.is_multiclass
        average = self.divergence.to_prediction(
            sums.coordinates / (score_counts[:, None] if is_multiclass else score_counts)
        )
        w = np.where(sums.score_counts > 1, self.dataset.gather().weights, 0)

        def compute_mean(values: Array) -> Array:
            return values[:, w > 0] @ w[w > 0] / w.sum()

        systematic = self.compute_error(average)
        variance = sums.errors / score_counts - systematic
        if not isinstance(self.divergence, ZeroOneDivergence):
            # The average of finitely many refits has variance that inflates bias², so reassign it.
            variance = np.maximum(variance, 0)
            bias_correction = variance / (score_counts - 1)
            bias_correction *= (
                np.fmin(1, compute_mean(systematic) / compute_mean(bias_correction))[:, None]
                if clip_bias
                else 1
            )
            systematic, variance = systematic - bias_correction, variance + bias_correction
        pointwise = np.array([systematic, variance, average.argmax(axis=-1) if is_multiclass else average])
        pointwise[..., w == 0] = np.nan
        means = np.array(
            [compute_mean(systematic), compute_mean(variance), sums.train_errors / sums.refit_count]
        )
        means[0] = np.maximum(means[0], 0 if clip_bias else -np.inf)
        return means, pointwise


@dataclass(frozen=True, eq=False)
class SimulationSampler(RefitSampler):
    """Refit on responses simulated at the observed rows. All models share the same draws."""

    truth: TrueDistribution

    def generate_fits(self, batch: ResampleBatch) -> Iterator[tuple[Fit, Array, Array, Array]]:
        block, rng = self.dataset.gather(), np.random.default_rng([self.dataset.seed, 3, batch.start])
        all_rows = np.ones(len(block), bool)
        for _ in range(batch.size):
            y = self.truth.sample(rng)
            if self.dataset.formula.log_response and y.min() <= 0:
                raise InputError(
                    "Some simulated responses are zero or negative, and have no logarithm. "
                    "Use the gamma family, or model the response itself."
                )
            fit = fit_or_fail(self.model, self.dataset.with_block(block.with_response(y)))
            yield fit, y, all_rows, all_rows

    def compute_error(self, predictions: Array) -> Array:
        return self.divergence.compute_excess_loss(self.truth.mean, predictions)


@dataclass(frozen=True, eq=False)
class BootstrapSampler(RefitSampler):
    """Refit on bootstrap resamples, and score each refit on its out-of-bag rows."""

    units: ResamplingUnits

    def generate_fits(self, batch: ResampleBatch) -> Iterator[tuple[Fit, Array, Array, Array]]:
        block = self.dataset.gather()
        for counts in self.units.generate_counts(batch):
            fit = fit_or_fail(self.model, self.dataset.with_block(block.take(expand_counts(counts))))
            yield fit, block.y, counts, counts == 0

    def compute_error(self, predictions: Array) -> Array:
        return self.dataset.schema.loss(self.dataset.gather().y, predictions)


def decompose_by_refitting(
    sampler: RefitSampler, refit_count: int, point_indices: Array, executor: Any
) -> ErrorComponents:
    """Estimate the error components from `refit_count` refits.

    The Monte Carlo error is estimated from each batch's change to the running means. Going from m refits to n
    changes a mean with variance σ²(1/m − 1/n), and its final error has variance σ²/n.
    """
    total, cumulative_counts, running_means = None, [], []
    refit_batches = make_batches(refit_count, refit_count // _BATCH_COUNT)
    for sums in map_tasks(
        sampler.sum_batch,
        refit_batches,
        executor=executor,
        workload=Workload(get_workload_key([sampler.model], sampler.dataset)),
    ):
        total = add_summaries(total, sums)
        if total.refit_count >= _BURN_IN_REFITS:
            cumulative_counts.append(total.refit_count)
            running_means.append(sampler.compute_components(total, clip_bias=False)[0])
    assert total
    means, pointwise = sampler.compute_components(total, clip_bias=True)
    scales = np.sqrt(-refit_count * np.diff(1 / np.array(cumulative_counts)))
    return ErrorComponents(
        "simulated" if isinstance(sampler, SimulationSampler) else "resampled",
        means,
        pointwise[..., point_indices],
        dict(reversed(total.failures)),
        list(dict.fromkeys(total.warnings)),
        np.diff(running_means, axis=0) / scales[:, None, None],
        int((total.score_counts < 2).sum()),
    )
