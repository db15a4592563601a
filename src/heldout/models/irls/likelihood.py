"""Per-row likelihood derivatives for Newton's method.

Linear predictors have shape (..., eta_count, rows): one for each class but the first in a multinomial, else
one. A fit whose maximum is at infinity also has `limit_etas`: the linear predictors of the directions along
which it diverges.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from heldout.caching import cached_property
from heldout.families import LINKS, Family
from heldout.numerics import Array

LIMIT_TOLERANCE = 1e-3  # a direction is a Newton step, which moves the rows that it separates by about 1


class LikelihoodTerms(NamedTuple):
    """Each row's log-likelihood derivatives in η, and the total deviance up to a constant."""

    score: Array
    curvature: dict[tuple[int, int], Array]  # keyed by a ≤ b; negated off the diagonal
    objective: float


@dataclass(frozen=True)
class Likelihood:
    """The likelihood of `family`, with `eta_count` linear predictors per row."""

    family: Family
    eta_count: int = 1

    @staticmethod
    def from_family(family: Family, class_count: int, has_l1_penalty: bool = False) -> "Likelihood":
        if family.name != "multinomial":
            return Likelihood(family) if family.theta is None else NegativeBinomialLikelihood(family)
        if has_l1_penalty:
            return SymmetricMultinomialLikelihood(family, class_count)
        return MultinomialLikelihood(family, class_count - 1)

    def with_theta(self, theta: Any) -> Self:
        """Return the likelihood at `theta`, which may be an array that broadcasts with η."""
        return replace(self, family=replace(self.family, theta=theta))

    @property
    def reported_likelihood(self) -> "Likelihood":
        """The likelihood in whose parametrization a fit stores its coefficients."""
        return self

    def convert_to_reported(self, values: Array) -> Array:
        """Convert the coefficients `values` to the parametrization of `reported_likelihood`."""
        return values

    @property
    def accepts_zero_eta(self) -> bool:
        """Whether η = 0 gives a valid mean."""
        return self.infinite_bounds[1] or (self.family.link == "log" and self.family.power is not None)

    @cached_property
    def infinite_bounds(self) -> tuple[bool, bool]:
        """Whether the link maps a response of 0, and of 1, to infinity."""
        power, link = self.family.power, self.family.link
        upper = link in ("logit", "probit", "cloglog")
        return upper or (link == "log" and (power is None or 1 <= power < 2)), upper

    @cached_property
    def penalty_coupling(self) -> Array:
        """The matrix M for which the ridge penalty on one column's coefficients β is βᵀMβ."""
        return np.ones((1, 1))

    def encode_outcomes(self, y: Array) -> Array:
        """Return `y` as (outcomes, rows). A level in which an outcome never occurs has an infinite effect."""
        return np.array([y, 1 - y]) if self.infinite_bounds[1] else y[None]

    def get_limit_direction(self, is_absent: Array) -> Array:
        """Return the (eta_count, columns) direction that drives each outcome to zero where `is_absent`."""
        return (is_absent[1:].sum(axis=0) - 1.0 * is_absent[0] * self.infinite_bounds[0])[None]

    def compute_intercepts(self, means: Array) -> Array:
        """Return the intercepts that predict the outcome `means`."""
        with np.errstate(all="ignore"):
            eta = LINKS[self.family.link].link(means[:1])
        return np.where(np.isfinite(eta), eta, 0.0)

    def compute_violation(self, y: Array, limit_eta: Array) -> Array:
        """Return how far `limit_eta` moves each row in a direction that lowers its likelihood."""
        at_lower_bound = (y == 0) & self.infinite_bounds[0]
        at_upper_bound = (y == 1) & self.infinite_bounds[1]
        return np.where(
            at_lower_bound, limit_eta[0], np.where(at_upper_bound, -limit_eta[0], np.abs(limit_eta[0]))
        )

    def compute_mean(self, eta: Array, limit_etas: Sequence[Array] = ()) -> Array:
        """Return μ at `eta`, taken to its limit along each of `limit_etas`."""
        for limit_eta in reversed(limit_etas):
            eta = np.where(np.abs(limit_eta) > LIMIT_TOLERANCE, np.copysign(np.inf, limit_eta), eta)
        return LINKS[self.family.link].mean(eta[..., 0, :])

    def compute_score(
        self,
        y: Array,
        w: Array | None,
        eta: Array,
        limit_etas: Sequence[Array],
        *,
        exposure: Array | None = None,
    ) -> Array:
        """Return the weighted score, which is zero for rows at a limit. May overwrite `eta`."""
        family = self.family
        if family.link == "log" and family.power == 1:
            score = np.subtract(y, np.exp(eta, out=eta), out=eta)
        else:
            mean = LINKS[family.link].mean(eta)
            score = y - mean
            if family.link != "logit":
                score *= self._compute_score_factor(eta, mean)
        if w is not None:
            score *= w
        return _zero_limit_rows(score, limit_etas)

    def _compute_score_factor(self, eta: Array, mean: Array) -> Array:
        """Return (dμ/dη) / V(μ)."""
        family = self.family
        if family.link == "log" and family.power is not None:
            return 1 / mean if family.power == 2 else np.exp((1 - family.power) * eta)
        variance = family.variance(mean)
        return LINKS[family.link].mean_derivative(eta, mean) / (
            variance if family.power is not None else np.maximum(variance, 1e-16)
        )

    @cached_property
    def convex(self) -> bool:
        """Whether the deviance of every row is known to be convex in η."""
        return self.family.link == "logit" or (
            self.family.link == "log" and 1 <= (self.family.power or 0) <= 2
        )

    def compute_terms(
        self,
        y: Array,
        w: Array,
        eta: Array,
        limit_etas: Sequence[Array],
        *,
        fisher: bool = False,
        exposure: Array | None = None,
    ) -> LikelihoodTerms:
        """Return the score, curvature and deviance, ignoring rows of zero weight even if their mean is invalid.

        `fisher` selects the expected curvature, which is positive whatever the response.
        """
        family, power, eta = self.family, self.family.power, eta[0]
        mean = LINKS[family.link].mean(eta)
        score = y - mean
        if family.link == "logit":
            curvature = mean * (complement := 1 - mean)
            half_deviance = (
                np.maximum(eta, 0)
                - y * eta
                - np.log(np.maximum(mean, complement, out=complement), out=complement)
            )
        elif family.link == "log" and power == 1:
            curvature, half_deviance = mean, mean - y * eta
        elif family.link == "log" and power is not None and 1 < power <= 2:
            ratio = self._compute_score_factor(eta, mean)
            score *= ratio
            curvature = ratio * (mean if fisher else (2 - power) * mean + (power - 1) * y)
            half_deviance = y * ratio / (power - 1) + (eta if power == 2 else ratio * mean / (2 - power))
        else:
            ratio = self._compute_score_factor(eta, mean)
            curvature = ratio * LINKS[family.link].mean_derivative(eta, mean)
            if not fisher:
                step = 1e-5 * (1 if family.link in ("log", "probit", "cloglog") else np.abs(eta) + 1e-300)
                above, below = (
                    self._compute_score_factor(shifted_eta, LINKS[family.link].mean(shifted_eta))
                    for shifted_eta in (eta + step, eta - step)
                )
                curvature -= score * np.nan_to_num((above - below) / (2 * step), posinf=0, neginf=0)
            score *= ratio
            half_deviance = (
                family.deviance(y, mean.clip(1e-300, 1 - 1e-16) if self.infinite_bounds[1] else mean) / 2
            )
        return _weight_terms(w, limit_etas, score, curvature, half_deviance)


def _weight_terms(
    w: Array, limit_etas: Sequence[Array], score: Array, curvature: Array, half_deviance: Array
) -> LikelihoodTerms:
    w = _zero_limit_rows(w[None], limit_etas)[0]
    if not np.isfinite(objective := 2 * float(w @ half_deviance)):
        score, curvature, half_deviance = (
            np.where(w > 0, term, 0.0) for term in (score, curvature, half_deviance)
        )
        objective = 2 * float(w @ half_deviance)
    return LikelihoodTerms((w * score)[None], {(0, 0): w * curvature}, objective)


def _zero_limit_rows(values: Array, limit_etas: Sequence[Array]) -> Array:
    for limit_eta in limit_etas:
        values = np.where(np.abs(limit_eta) > LIMIT_TOLERANCE, 0.0, values)
    return values


class NegativeBinomialLikelihood(Likelihood):
    """The negative binomial likelihood of a rate, at a fixed θ. The variance depends on the count's mean."""

    def _compute_overdispersion(self, exposure: Array | None) -> Any:
        """Return exposure / θ: the variance of a rate μ is proportional to μ·(1 + μ·exposure / θ)."""
        assert self.family.theta is not None
        return (1.0 if exposure is None else exposure) / self.family.theta

    def compute_score(
        self,
        y: Array,
        w: Array | None,
        eta: Array,
        limit_etas: Sequence[Array],
        *,
        exposure: Array | None = None,
    ) -> Array:
        return _zero_limit_rows(self.compute_score_at_mean(y, w, np.exp(eta, out=eta), exposure), limit_etas)

    def compute_score_at_mean(self, y: Array, w: Array | None, mean: Array, exposure: Array | None) -> Array:
        score = (y - mean) / (1 + mean * self._compute_overdispersion(exposure))
        return score if w is None else np.multiply(score, w, out=score)

    def compute_terms(
        self,
        y: Array,
        w: Array,
        eta: Array,
        limit_etas: Sequence[Array],
        *,
        fisher: bool = False,
        exposure: Array | None = None,
    ) -> LikelihoodTerms:
        mean = np.exp(eta[0])
        overdispersion = np.maximum(self._compute_overdispersion(exposure), 1e-100)  # θ may be infinite
        excess = mean * overdispersion
        curvature = mean * (1 + y * overdispersion) / np.square(1 + excess)
        half_deviance = (y + 1 / overdispersion) * np.log1p(excess) - y * eta[0]
        return _weight_terms(w, limit_etas, (y - mean) / (1 + excess), curvature, half_deviance)


class MultinomialLikelihood(Likelihood):
    """The multinomial likelihood, with the first class as the reference."""

    reference_count = 1  # the number of leading classes whose linear predictor is fixed at zero

    @cached_property
    def infinite_bounds(self) -> tuple[bool, bool]:
        return True, True

    @cached_property
    def penalty_coupling(self) -> Array:
        """The centering matrix, which makes the penalty independent of the reference class."""
        return np.eye(self.eta_count) - 1 / (self.eta_count + 1)

    def encode_outcomes(self, y: Array) -> Array:
        return (y == np.arange(self.eta_count + self.reference_count)[:, None]).astype(float)

    def get_limit_direction(self, is_absent: Array) -> Array:
        return 1.0 * is_absent[0] - is_absent[1:]

    def compute_intercepts(self, means: Array) -> Array:
        logs = np.log(np.where(means > 0, means, 1.0))
        return logs[1:] - logs[0]

    def compute_violation(self, y: Array, limit_eta: Array) -> Array:
        limit_eta = self._prepend_reference_class(limit_eta)
        return limit_eta.max(axis=0) - limit_eta[y.astype(np.intp), np.arange(len(y))]

    def _compute_log_probabilities(self, eta: Array, limit_etas: Sequence[Array]) -> Array:
        logits = self._prepend_reference_class(eta)
        for limit_eta in limit_etas:
            limit_eta = np.where(logits > -np.inf, self._prepend_reference_class(limit_eta), -np.inf)
            logits = np.where(
                limit_eta < limit_eta.max(axis=-2, keepdims=True) - LIMIT_TOLERANCE, -np.inf, logits
            )
        logits -= logits.max(axis=-2, keepdims=True)
        return logits - np.log(np.exp(logits).sum(axis=-2, keepdims=True))

    def compute_mean(self, eta: Array, limit_etas: Sequence[Array] = ()) -> Array:
        return np.exp(self._compute_log_probabilities(eta, limit_etas)).swapaxes(-1, -2)

    def compute_score(
        self,
        y: Array,
        w: Array | None,
        eta: Array,
        limit_etas: Sequence[Array],
        *,
        exposure: Array | None = None,
    ) -> Array:
        score = self.encode_outcomes(y)[self.reference_count :] - np.exp(
            self._compute_log_probabilities(eta, limit_etas)[..., self.reference_count :, :]
        )
        return score if w is None else score * w

    def compute_terms(
        self,
        y: Array,
        w: Array,
        eta: Array,
        limit_etas: Sequence[Array],
        *,
        fisher: bool = False,
        exposure: Array | None = None,
    ) -> LikelihoodTerms:
        log_probabilities = self._compute_log_probabilities(eta, limit_etas)
        p = np.exp(log_probabilities[self.reference_count :])
        log_likelihoods = log_probabilities[y.astype(np.intp), np.arange(len(y))]
        pairs = ((a, b) for a in range(self.eta_count) for b in range(a, self.eta_count))
        curvature = {(a, b): w * p[a] * (1 - p[a] if a == b else p[b]) for a, b in pairs}
        return LikelihoodTerms(
            w * (self.encode_outcomes(y)[self.reference_count :] - p),
            curvature,
            -2 * float(w @ np.where(w > 0, log_likelihoods, 0.0)),
        )

    def _prepend_reference_class(self, eta: Array) -> Array:
        return np.concatenate([np.zeros_like(eta[..., : self.reference_count, :]), eta], axis=-2)


class SymmetricMultinomialLikelihood(MultinomialLikelihood):
    """The multinomial likelihood with a linear predictor for every class, which an L1 penalty identifies."""

    reference_count = 0

    @property
    def reported_likelihood(self) -> Likelihood:
        return MultinomialLikelihood(self.family, self.eta_count - 1)

    def convert_to_reported(self, values: Array) -> Array:
        return values[..., 1:, :] - values[..., :1, :]

    @cached_property
    def penalty_coupling(self) -> Array:
        return np.eye(self.eta_count)

    def get_limit_direction(self, is_absent: Array) -> Array:
        return -1.0 * is_absent

    def compute_intercepts(self, means: Array) -> Array:
        return np.append(0.0, super().compute_intercepts(means))
