"""The metric protocol. Inference works on a metric's error, for which lower is always better."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from heldout.numerics import Array


class MetricScale(NamedTuple):
    """The map from an error to the reported value, `origin` + `slope`·error."""

    origin: float = 0.0
    slope: float = 1.0

    @property
    def greater_is_better(self) -> bool:
        return self.slope < 0

    def to_value(self, errors: Array) -> Array:
        return self.origin + self.slope * errors

    def to_bounds(self, bounds: Array) -> Array:
        """Convert intervals of errors, whose last axis is (lower, upper)."""
        return self.to_value(bounds[..., ::-1] if self.greater_is_better else bounds)


IDENTITY_SCALE = MetricScale()


class ScoredRows(NamedTuple):
    """Responses and weights, with one candidate's outputs for them, as `Fit` defines those."""

    y: Array
    w: Array
    predictions: Array
    classes: Array
    scores: Array

    def take(self, index: Array) -> "ScoredRows":
        return ScoredRows(*(values[index] for values in self))


@dataclass(frozen=True, kw_only=True)
class Metric(ABC):
    """A function of a whole set of rows."""

    name: str
    title: str
    loss_name: str  # of the per-row loss that detects failures and bounds approximations
    scale: MetricScale = IDENTITY_SCALE
    uses_classes: bool = False  # it may depend on the threshold
    uses_ranks: bool = False  # it depends only on the order of the scores
    is_rate: bool = False  # its error lies between 0 and 1

    @abstractmethod
    def compute_error(self, rows: ScoredRows) -> float:
        """Return the error on `rows`, or NaN if it is undefined there."""


@dataclass(frozen=True, kw_only=True)
class InfluenceMetric(Metric):
    """A metric with known influence values, which take the place of losses."""

    function: Callable[[ScoredRows], tuple[float, Array]]  # the error, and its gradient in the weights

    def compute_error(self, rows: ScoredRows) -> float:
        return self.compute_influence(rows)[0]

    @np.errstate(all="ignore")
    def compute_influence(self, rows: ScoredRows) -> tuple[float, Array]:
        """Return the error and each row's influence, Σw·∂error/∂wᵢ, whose weighted mean is zero."""
        error, gradient = self.function(rows)
        return float(error), gradient * rows.w.sum()
