"""Response distributions and link functions: support, variance, deviance and likelihood."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from heldout.errors import InputError
from heldout.messages import format_suggestion
from heldout.numerics import Array


class Link(NamedTuple):
    """A link function, its inverse (`mean`) and the derivative of the inverse."""

    link: Callable[[Array], Array]
    mean: Callable[[Array], Array]
    mean_derivative: Callable[[Array, Array], Array]  # dμ/dη, from η and μ


LINKS = {
    "identity": Link(lambda mu: mu, lambda eta: eta, lambda eta, mu: np.ones_like(eta)),
    "log": Link(np.log, np.exp, lambda eta, mu: mu),
    "sqrt": Link(np.sqrt, lambda eta: eta * np.abs(eta), lambda eta, mu: 2 * eta),
    "inverse": Link(np.reciprocal, np.reciprocal, lambda eta, mu: -mu * mu),
    "inverse-square": Link(lambda mu: mu**-2.0, lambda eta: eta**-0.5, lambda eta, mu: -(mu**3) / 2),
    "logit": Link(special.logit, lambda eta: 1 / (1 + np.exp(-eta)), lambda eta, mu: mu * (1 - mu)),
    "probit": Link(special.ndtri, special.ndtr, lambda eta, mu: np.exp(-eta * eta / 2) / np.sqrt(2 * np.pi)),
    "cloglog": Link(
        lambda mu: np.log(-np.log1p(-mu)),
        lambda eta: -np.expm1(-np.exp(eta)),
        lambda eta, mu: np.exp(eta - np.exp(eta)),
    ),
}

_VARIANCE_POWERS = {"gaussian": 0.0, "poisson": 1.0, "gamma": 2.0, "inverse-gaussian": 3.0}
NEGATIVE_BINOMIAL = "negative-binomial"
_OVERDISPERSION_HINT = f"For overdispersed counts, use poisson, or a GLM of the {NEGATIVE_BINOMIAL} family."


def x_log_ratio(x: Array, mean: Array) -> Array:
    """Compute x·log(x / mean), defined as 0 at x = 0."""
    is_zero = x == 0
    return x * np.log((x + is_zero) / (mean + is_zero))


@dataclass(frozen=True)
class Family:
    """A response distribution with its link.

    The variance is μ^power. `power` is None for the binomial and multinomial families. The negative
    binomial adds μ²/θ to the variance of a count, and otherwise acts as the Poisson family, whose deviance scores it.
    """

    name: str
    link: str
    power: float | None = None
    theta: float | None = None  # of the negative binomial, which starts as Poisson at infinity

    @staticmethod
    def from_name(text: str) -> "Family":
        """Parse a family name such as 'poisson' or 'tweedie:1.5'."""
        name, _, power_text = str(text).strip().lower().replace("_", "-").partition(":")
        if name in ("binomial", "multinomial") and not power_text:
            family = Family(name, "logit")
        elif name in _VARIANCE_POWERS and not power_text:
            family = Family(name, "log" if _VARIANCE_POWERS[name] else "identity", _VARIANCE_POWERS[name])
        elif name == NEGATIVE_BINOMIAL and not power_text:
            family = Family(name, "log", 1.0, np.inf)
        elif name == "tweedie":
            power = float(power_text) if power_text.replace(".", "", 1).isdecimal() else -1.0
            if not (power == 0 or 1 <= power <= 10):
                raise InputError("Give Tweedie a power of 0, or from 1 to 10, as in tweedie:1.5.")
            standard_name = {p: n for n, p in _VARIANCE_POWERS.items()}.get(power)
            family = (
                Family.from_name(standard_name)
                if standard_name
                else Family(f"tweedie:{power:g}", "log", power)
            )
        else:
            family_names = [*_VARIANCE_POWERS, "binomial", "multinomial", NEGATIVE_BINOMIAL, "tweedie:1.5"]
            is_overdispersed = name.startswith(("neg", "quasipois", "quasi-pois", "nb"))
            hint = _OVERDISPERSION_HINT if is_overdispersed else format_suggestion(name, family_names)
            raise InputError(f"There is no family {text}. {hint}")
        return family

    def with_link(self, link: str) -> "Family":
        """Return a copy that uses `link`, or raise InputError if the family does not support it."""
        links = {
            "binomial": ["logit", "probit", "cloglog", "log", "identity"],
            "multinomial": ["logit"],
            NEGATIVE_BINOMIAL: ["log"],
        }.get(self.name, ["log", "identity", "sqrt", "inverse", "inverse-square"])
        name = str(link).strip().lower().replace("_", "-")
        if name not in links:
            raise InputError(f"The {self.name} family has no link {link}. {format_suggestion(name, links)}")
        return replace(self, link=name)

    @property
    def has_dispersion(self) -> bool:
        return self.power is not None and self.power != 1

    @property
    def has_likelihood(self) -> bool:
        return self.power is None or self.name in (*_VARIANCE_POWERS, NEGATIVE_BINOMIAL)

    @property
    def scored_name(self) -> str:
        """The name of the family that scores a model of this one, if the comparison names none."""
        return "poisson" if self.name == NEGATIVE_BINOMIAL else self.name

    def flag_out_of_support(self, y: Array) -> tuple[Array, str]:
        """Return a mask of the `y` values outside the family's support, and a description of them."""
        if self.name == "binomial":
            return (y < 0) | (y > 1), "outside 0 to 1"
        if not self.power:
            return np.zeros(len(y), bool), ""
        return (y < 0, "negative") if self.power < 2 else (y <= 0, "zero or negative")

    def variance(self, mean: Array) -> Array:
        return mean * (1 - mean) if self.power is None else mean**self.power

    def deviance(self, y: Array, mean: Array) -> Array:
        """Compute each row's unit deviance. It is infinite if `mean` is invalid or gives `y` zero probability."""
        p = self.power
        if p == 0:
            return np.square(y - mean)
        if self.name == "multinomial":
            return -2 * np.log(mean[..., np.arange(len(y)), y.astype(np.intp)])
        if p is None and not (y * (1 - y)).any():
            # |1 − y − mean| is the probability of the observed class. Subtracting from 0 avoids −0.
            half_deviance = 0 - np.log(np.abs(1 - y - mean))
        elif p is None:
            half_deviance = x_log_ratio(y, mean) + x_log_ratio(1 - y, 1 - mean)
        elif p == 1 and 4 * len(nonzero_indices := (y != 0).nonzero()[0]) < len(y):  # sparse counts
            half_deviance = mean - y
            half_deviance[..., nonzero_indices] += y[nonzero_indices] * np.log(
                y[nonzero_indices] / mean[..., nonzero_indices]
            )
        elif p == 1:
            half_deviance = x_log_ratio(y, mean) + (mean - y)
        elif p == 2:
            ratio = y / mean
            half_deviance = ratio - np.log(ratio) - 1
        else:
            mean_power = (mean + ((y == 0) & (mean == 0))) ** (1 - p)
            half_deviance = y ** (2 - p) / ((1 - p) * (2 - p)) + mean_power * (mean / (2 - p) - y / (1 - p))
        half_deviance *= 2
        if not (mean.min(initial=1) > 0 and mean.max(initial=0) < (1 if p is None else np.inf)):
            half_deviance[np.isnan(half_deviance) | (mean < 0) | (mean > (1 if p is None else np.inf))] = (
                np.inf
            )
        return half_deviance

    def compute_saturated_loglik(
        self, y: Array, w: Array | None, exposure: Array | None, dispersions: Array
    ) -> Array:
        """Compute the saturated log-likelihood for each of `dispersions`, or NaN if it is undefined.

        A fit's log-likelihood is this value − deviance / 2φ. The weights `w` are precisions, except that
        binomial weights count trials. Poisson rates are converted to counts.
        """
        if self.power is None or self.power == 1:
            w = np.ones(len(y)) if w is None else w
            return np.full(len(dispersions), self._compute_discrete_loglik(y, w, exposure))
        log_y = np.log(y).sum() if self.power else 0.0
        if self.power == 2:
            shapes = np.divide.outer(np.ones(1) if w is None else w, dispersions)
            terms = shapes * np.log(shapes) - shapes - special.gammaln(shapes)
            return terms.sum(axis=0) * (len(y) if w is None else 1) - log_y
        log_w = 0.0 if w is None else np.log(w).sum()
        return (log_w - self.power * log_y - len(y) * np.log(2 * np.pi * dispersions)) / 2

    def _compute_discrete_loglik(self, y: Array, w: Array, exposure: Array | None) -> float:
        """Compute the saturated log-likelihood of a discrete family, or NaN for non-integer Poisson counts."""
        if self.name == "multinomial":
            return 0.0
        row_indices = np.flatnonzero((y > 0) & (y < 1) if self.name == "binomial" else y != 0)
        y, w = y[row_indices], w[row_indices]
        if self.name == "binomial":
            log_binomials = (
                special.gammaln(w + 1) - special.gammaln(w * y + 1) - special.gammaln(w - w * y + 1)
            )
            return float((log_binomials + w * (y * np.log(y) + (1 - y) * np.log1p(-y))).sum())
        for scale in (
            1.0 if exposure is None else exposure[row_indices],
            w,
        ):  # weights may act as the exposure
            counts = y * scale
            if (np.abs(counts - (rounded := counts.round())) <= 1e-6 * rounded).all():
                frequencies = w / scale
                if rounded.max(initial=0) < len(rounded):  # evaluate each distinct count once
                    frequencies = np.bincount(rounded.astype(np.intp), frequencies).astype(float)
                    rounded = np.arange(len(frequencies), dtype=float)
                return float(
                    frequencies @ (special.xlogy(rounded, rounded) - rounded - special.gammaln(rounded + 1))
                )
        return np.nan


GAUSSIAN = Family.from_name("gaussian")
