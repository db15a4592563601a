"""Plain result records of the decomposition and the bootstrap, and their JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from heldout import __version__
from heldout.numerics import Array
from heldout.results.comparison import NOT_SERIALIZED, serialize_fields


@dataclass(frozen=True, eq=False, kw_only=True)
class PointwiseComponents:
    """One candidate's components at each of `points`. Their weighted means are its `CandidateDecomposition`."""

    mean_prediction: Array  # over training sets; for classes, the index of the modal class
    bias2: Array | None
    variance: Array
    noise: Array | None
    bias2_plus_noise: Array
    test_error: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class CandidateDecomposition:
    """One candidate's expected test error as bias² + variance + noise.

    Attributes
    ----------
    route : {"exact", "simulated", "resampled"}
        How the components were computed.
    bias2, variance, noise, bias2_plus_noise : float or None
        The components. `bias2` and `noise` are None where only their sum is identifiable, and all are None
        unless `status` is ``"ok"``.
    train_error, test_error : float or None
        The expected errors.
    monte_carlo_se : mapping of str to float
        The Monte Carlo standard error of each component, by name; empty for the exact route.
    """

    label: str
    status: Literal["ok", "undefined", "infinite", "failed", "dropped"] = "ok"
    reason: str | None = None
    route: Literal["exact", "simulated", "resampled"]
    bias2: float | None = None
    variance: float | None = None  # for the error rate, the net variance, which may be negative
    noise: float | None = None
    bias2_plus_noise: float | None = None
    train_error: float | None = None
    test_error: float | None = None
    monte_carlo_se: Mapping[str, float | None] = field(default_factory=dict, repr=False)
    model: str | None = field(default=None, repr=False)  # shared by the candidates of one path
    setting: Mapping[str, Any] = field(default_factory=dict, repr=False)
    flexibility: float = field(default=0.0, repr=False, metadata=NOT_SERIALIZED)  # orders a path
    pointwise: PointwiseComponents | None = field(default=None, repr=False, metadata=NOT_SERIALIZED)

    def to_dict(self) -> dict[str, Any]:
        return serialize_fields(self)


@dataclass(frozen=True, eq=False, kw_only=True)
class EvaluationPoints:
    """The rows at which the error is decomposed, in input order."""

    row: Array  # zero-based input indices
    x: Array | None  # the predictor, if there is exactly one and it is numeric
    x_name: str | None
    y: Array  # the observed response: a rate with an exposure, a class index for classes
    y_name: str
    truth: Array | None  # the true mean, or the positive class's true probability
    weight: Array


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class DecompositionRecord:
    """Bias², variance and noise along a path of candidates."""

    candidates: tuple[CandidateDecomposition, ...]
    best: CandidateDecomposition | None  # the lowest expected test error
    points: EvaluationPoints
    approximate: bool  # true if the truth is unknown, so that the rows were resampled
    noise_source: str | None  # description of the source of the noise estimate
    notes: tuple[str, ...] = ()
    loss: str
    measure: str  # display name of the loss
    method: str  # description of the rows and the route
    rows: int
    rows_dropped: int
    refits: int | None  # simulated responses or resamples; None if every route is exact
    seed: int
    family: str

    def __getitem__(self, label: str) -> CandidateDecomposition:
        return {candidate.label: candidate for candidate in self.candidates}[label]

    def to_dict(self) -> dict[str, Any]:
        """Return the result as a JSON-serializable dict."""
        scalar_fields = (
            "rows",
            "rows_dropped",
            "loss",
            "family",
            "seed",
            "refits",
            "approximate",
            "noise_source",
        )
        return {
            **{name: getattr(self, name) for name in scalar_fields},
            "version": __version__,
            "best": self.best and self.best.label,
            "notes": list(self.notes),
            "candidates": [candidate.to_dict() for candidate in self.candidates],
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class BootstrapEstimate:
    """One statistic and its bootstrap distribution. Undefined values are None.

    Attributes
    ----------
    estimate, se, bias : float or None
        The value on the original data, the SD of the replicates, and their mean minus `estimate`.
    interval : (float, float) or None
        The recommended interval: `bca_interval` if it is defined, and otherwise `percentile_interval`.
    valid : int
        The number of finite replicates.
    replicates : ndarray
        The value on each resample, or NaN.
    """

    name: str = field(metadata=NOT_SERIALIZED)
    estimate: float | None
    se: float | None
    bias: float | None
    interval: tuple[float, float] | None
    percentile_interval: tuple[float, float] | None = field(repr=False)
    bca_interval: tuple[float, float] | None = field(repr=False)
    valid: int
    replicates: Array = field(repr=False, metadata=NOT_SERIALIZED)

    def to_dict(self) -> dict[str, Any]:
        return serialize_fields(self)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class BootstrapRecord:
    """Estimates with their bootstrap standard errors and intervals."""

    estimates: Mapping[str, BootstrapEstimate]
    notes: tuple[str, ...] = ()
    subject: str  # description of what was estimated
    method: str  # description of the rows and the resampling
    level: float
    rows: int
    rows_dropped: int
    resamples: int
    seed: int

    def __getitem__(self, name: str) -> BootstrapEstimate:
        return self.estimates[name]

    def to_dict(self) -> dict[str, Any]:
        """Return the result as a JSON-serializable dict."""
        scalar_fields = ("subject", "rows", "rows_dropped", "resamples", "seed", "level")
        return {
            **{name: getattr(self, name) for name in scalar_fields},
            "version": __version__,
            "notes": list(self.notes),
            "estimates": {name: estimate.to_dict() for name, estimate in self.estimates.items()},
        }
