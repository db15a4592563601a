"""Paired verdicts and selection bias, from the joint distribution of the candidates' test errors."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import special

from heldout.caching import cached_property
from heldout.inference.intervals import compute_t_quantile
from heldout.inference.moments import Moments
from heldout.numerics import Array

DRAW_PAIR_COUNT = 400  # each draw is also used with its sign reversed
REFERENCE_DRAW_COUNT = 10_000
MAX_SIMULATED_CANDIDATES = 300
_OUT_OF_RANGE = 40.0  # Φ(40) is 1, so this normal quantile selects Bonferroni's bound
_JITTER = 1e-12  # exceeds the rounding error of a covariance computed from raw sums, relative to the error²


@lru_cache(maxsize=4)
def _draw_standard_normals(row_count: int) -> Array:
    """Return a constant, read-only table, so that verdicts depend on the losses alone."""
    normals = np.random.default_rng(0).standard_normal((row_count, DRAW_PAIR_COUNT))
    normals.flags.writeable = False
    return normals


def find_best_index(errors: Array) -> int | None:
    """Return the index of the first minimal error, within rounding, or None if all are NaN."""
    min_error = np.fmin.reduce(errors, initial=np.nan)
    return None if np.isnan(min_error) else int((errors <= min_error + 1e-12 * abs(min_error)).argmax())


@dataclass(frozen=True, eq=False)
class ErrorDistribution:
    """The normal approximation to the joint sampling distribution of the test errors."""

    errors: Array  # NaN for a candidate without a test error
    covariance: Array  # of `errors`: Σ/n
    degrees_of_freedom: int
    candidate_count: int  # later entries, such as the baseline, get a verdict but cannot be selected
    se_floor: float = 0.0  # the minimum SE of a difference, as a fraction of the pair's mean error
    signed: bool = False  # the loss takes negative values
    by_row: "ErrorDistribution | None" = None  # if the units are time blocks, no SE is below the rows' own

    @staticmethod
    def from_moments(
        moments: Moments, errors: Array, candidate_count: int, *, signed: bool = False
    ) -> "ErrorDistribution":
        """The floor 4/n allows for nested models, whose differences vanish faster than their errors converge."""
        n = moments.unit_count
        return ErrorDistribution(errors, moments.covariance / n, n - 1, candidate_count, 4 / n, signed)

    @staticmethod
    def from_fold_errors(fold_errors: Array) -> "ErrorDistribution":
        """Nadeau and Bengio's covariance, Σ·(1/K + 1/(K − 1)), from `fold_errors` of shape (candidates, K)."""
        candidate_count, fold_count = fold_errors.shape
        covariance = np.atleast_2d(np.cov(fold_errors)) * (1 / fold_count + 1 / (fold_count - 1))
        return ErrorDistribution(fold_errors.mean(axis=1), covariance, fold_count - 1, candidate_count)

    def compute_difference_se(self, indices: Array | int, references: Array | int) -> Array:
        """Return the SE of errors[indices] − errors[references]. The two arguments broadcast."""
        variances = self.covariance.diagonal()
        variance = variances[indices] + variances[references] - 2 * self.covariance[indices, references]
        floor = self.se_floor * (self.errors[indices] + self.errors[references]) / 2
        se = np.sqrt(np.maximum(variance, 0) + floor**2)
        return np.maximum(se, self.by_row.compute_difference_se(indices, references)) if self.by_row else se

    def flag_worse(self, best_index: int, level: float) -> Array:
        """Return a mask of the entries whose difference from the best exceeds their critical value times its SE."""
        indices = np.arange(len(self.errors))
        excess = self.errors - self.errors[best_index] - 1e-12 * abs(self.errors[best_index])
        with np.errstate(divide="ignore", invalid="ignore"):
            statistics = excess / self.compute_difference_se(indices, best_index)
        worse = statistics > compute_t_quantile(level, self.degrees_of_freedom)
        # A critical value lies between t and Bonferroni's bound, so only statistics in that range need draws.
        undecided = np.flatnonzero(worse & (statistics <= self._compute_bonferroni_bounds(indices, level)))
        if len(undecided):
            worse[undecided] = statistics[undecided] > self.compute_critical_values(undecided, level)
        return worse

    def compute_critical_values(self, indices: Array, level: float) -> Array:
        """Return, for each j in `indices`, the (1 + level)/2 quantile of maxₖ (Zⱼ − Zₖ) / SEⱼₖ, on the t scale.

        The maximum is over the candidates k, because any of them could have been selected as the best.
        An entry outside the simulated ones gets Bonferroni's bound.
        """
        draws, leaders = self._draws, self._leader_indices
        draw_rows = {index: row for row, index in enumerate(self._simulated_indices.tolist())}
        inverse_ses = self._invert_difference_se(indices[:, None], leaders)
        maxima = np.full((len(indices), 2, DRAW_PAIR_COUNT), _OUT_OF_RANGE)
        for position, index in enumerate(indices.tolist()):
            if index in draw_rows:
                statistics = draws[draw_rows[index]] - draws[: len(leaders)]
                statistics *= inverse_ses[position, :, None]
                maxima[position] = statistics.max(axis=0, initial=0), -statistics.min(axis=0, initial=0)
        rank = min(int((1 + level) * DRAW_PAIR_COUNT), 2 * DRAW_PAIR_COUNT - 1)
        quantiles = np.partition(maxima.reshape(len(indices), 2 * DRAW_PAIR_COUNT), rank)[:, rank]
        return self._convert_to_t(quantiles, self._compute_bonferroni_bounds(indices, level), level)

    def compute_reference_critical_value(self, reference: int, level: float) -> float:
        """Return Dunnett's critical value: the `level` quantile of maxₖ |Zₖ − Z_reference| / SEₖ, on the t scale.

        With it, the probability of any false verdict against the entry `reference` is at most 1 − `level`.
        """
        leaders, draw_rows = self._leader_indices, np.flatnonzero(self._simulated_indices == reference)
        quantile = np.float64(_OUT_OF_RANGE)
        if len(draw_rows) and len(leaders) < MAX_SIMULATED_CANDIDATES:
            # Signs do not matter here, so antithetic pairs add nothing, and more draws are needed.
            normals = np.random.default_rng(0).standard_normal((len(self._factor), REFERENCE_DRAW_COUNT))
            contrasts = self._factor[: len(leaders)] - self._factor[draw_rows]
            statistics = contrasts * self._invert_difference_se(leaders, reference)[:, None] @ normals
            quantile = np.quantile(np.abs(statistics).max(axis=0, initial=0), level)
        bound = self._compute_bonferroni_bounds(np.array(reference), level)
        return float(self._convert_to_t(np.array(quantile), bound, level))

    def _invert_difference_se(self, indices: Array, references: Array | int) -> Array:
        """Return 1/SE. Duplicate candidates have an SE of zero, and their draws differ by the jitter alone."""
        se = self.compute_difference_se(indices, references)
        return 1 / np.sqrt(se**2 + 100 * (_JITTER * self.errors[indices] ** 2 + 1e-300))

    def _convert_to_t(self, quantiles: Array, bounds: Array, level: float) -> Array:
        """Return the t quantiles with the tail probabilities of the normal `quantiles`, since SEs are estimates."""
        values = np.abs(special.stdtrit(self.degrees_of_freedom, special.ndtr(-quantiles)))
        return np.maximum(np.fmin(values, bounds), compute_t_quantile(level, self.degrees_of_freedom))

    @cached_property
    def selection_bias(self) -> float:
        """The expected amount by which the minimum of `errors` understates the selected candidate's true error.

        Each draw Z selects j = argmin(log e + Z/e), whose error without that noise is log eⱼ − Zⱼ/eⱼ. On a linear
        scale, a candidate with an extreme error and variance would win half of the draws.
        """
        leaders = self._leader_indices
        if len(leaders) < 2:
            return 0.0
        errors = self.errors[leaders]
        if self.signed:  # zero has no meaning, so put the origin one per-unit SD below the minimum
            best_variance = max(self.covariance[leaders[0], leaders[0]], 0)
            errors = errors - errors[0] + np.sqrt(best_variance * (self.degrees_of_freedom + 1))
        if errors[0] <= 0:  # the best candidate's loss is constant, so there is no noise to select on
            return 0.0
        draws, log_ratios = self._draws[: len(leaders)], np.log(errors / errors[0])
        noise = np.divide(draws.T, errors, order="C")  # argmin is fastest along the last axis
        winners = np.array([(log_ratios + noise).argmin(axis=1), (log_ratios - noise).argmin(axis=1)])
        winning_noise = noise[np.arange(DRAW_PAIR_COUNT), winners].sum(axis=1)
        log_bias = (log_ratios[winners].sum() - winning_noise[0] + winning_noise[1]) / winners.size
        return float(errors[0] * np.expm1(log_bias)) if log_bias > 2e-5 else 0.0  # less may be jitter alone

    def _compute_bonferroni_bounds(self, indices: Array, level: float) -> Array:
        count = int(np.isfinite(self.errors[: self.candidate_count]).sum())
        rival_counts = np.maximum([count, count - 1], 1)
        bounds = compute_t_quantile(1 - (1 - level) / rival_counts, self.degrees_of_freedom)
        return np.where(indices < self.candidate_count, bounds[1], bounds[0])

    @cached_property
    def _simulated_indices(self) -> Array:
        """The leading candidates in order of error, then the entries that cannot be selected."""
        finite = np.flatnonzero(np.isfinite(self.errors**2 + self.covariance.diagonal()))
        candidates = finite[finite < self.candidate_count]
        leaders = candidates[self.errors[candidates].argsort(kind="stable")[:MAX_SIMULATED_CANDIDATES]]
        return np.concatenate([leaders, finite[len(candidates) :]])

    @cached_property
    def _leader_indices(self) -> Array:
        return self._simulated_indices[self._simulated_indices < self.candidate_count]

    @cached_property
    def _draws(self) -> Array:
        """Z ~ N(0, covariance): (simulated entries, DRAW_PAIR_COUNT)."""
        return self._factor @ _draw_standard_normals(len(self._factor))

    @cached_property
    def _factor(self) -> Array:
        """The Cholesky factor of the simulated entries' covariance."""
        indices = self._simulated_indices
        covariance = self.covariance[indices[:, None], indices]
        jitter = _JITTER * (10 * np.abs(covariance.diagonal()) + self.errors[indices] ** 2) + 1e-300
        return np.linalg.cholesky(covariance + np.diag(jitter))
