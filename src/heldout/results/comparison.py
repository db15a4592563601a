"""Plain result records of a comparison, and their JSON."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeAlias

from heldout import __version__
from heldout.delivery.candidate_fit import CandidateFit
from heldout.delivery.fitted_model import FittedModel
from heldout.errors import InputError
from heldout.numerics import Array
from heldout.typing import ColumnLike, PredictionKind, TableLike

SelectionRule: TypeAlias = Literal["cv", "aic", "aicc", "bic"]
RULE_TITLES = {"cv": "cross-validation", "aic": "AIC", "aicc": "AICc", "bic": "BIC"}

NOT_SERIALIZED: dict[str, bool] = {"json": False}


def _make_no_repr_field() -> Any:
    return field(default=None, repr=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class Candidate:
    """The results of one model with one setting. Undefined values are None.

    Attributes
    ----------
    label, model, setting
        Its name, the model whose path it is on, and its hyperparameter values.
    status, reason
        ``"ok"``, or why it has no test error: ``"undefined"``, ``"infinite"``, ``"failed"`` or, in a race,
        ``"dropped"``.
    route : str
        How it was cross-validated: ``"exact"``, ``"approximate"`` or ``"refit"``.
    train_error, test_error, interval, rows_scored
        The loss or metric on training rows and held-out rows, and a confidence interval for the true error.
    fold_errors, fold_mean, repeat_errors, also
        The test error in each fold, their mean, that in each repeat, and that under each further split.
    difference, difference_se, verdict
        Its test error minus that of the best or of the reference, the paired SE, and what they establish.
    parameters, coefficients, edf
        The effective parameter count, the coefficients by name, and each penalized term's degrees of freedom.
    smearing_factor, dispersion, theta
        The factor that retransforms a log response, Pearson's dispersion, and the negative binomial's θ.
    excess_factor : float or None
        For a capped response, the factor on its predictions that restores the excess above the limit.
    terms, selection_frequency
        The terms that it selects on all rows, and the fraction of the folds that selected each term.
    actual_to_expected : float
        The total response over the total held-out prediction.
    rss, train_r2, test_r2, log_likelihood, aic, aicc, bic
        Measures of fit. All but `test_r2` describe the fit on all rows.
    error_rate, log_loss, brier, auc, sensitivity, specificity, confusion
        Held-out measures for classes.
    threshold : float or None
        Under ``threshold="tune"``, the threshold that was learnt on all rows.

    Examples
    --------
    >>> import heldout as ho
    >>> best = ho.compare("y ~ x", {"x": [0, 1, 2, 3, 4], "y": [1, 3, 4, 7, 9]}, cv="loo").best
    >>> best.verdict, round(best.train_error, 6)
    ('best', 0.16)
    """

    label: str
    status: Literal["ok", "undefined", "infinite", "failed", "dropped"] = "ok"
    reason: str | None = None
    route: str | None = _make_no_repr_field()
    train_error: float | None = None
    test_error: float | None = None
    interval: tuple[float, float] | None = None
    rows_scored: int | None = _make_no_repr_field()
    fold_errors: tuple[float | None, ...] | None = _make_no_repr_field()
    fold_mean: float | None = _make_no_repr_field()
    repeat_errors: tuple[float | None, ...] | None = _make_no_repr_field()
    also: Mapping[str, float | None] = field(default_factory=dict, repr=False)
    difference: float | None = _make_no_repr_field()
    difference_se: float | None = _make_no_repr_field()
    verdict: Literal["best", "reference", "better", "tied", "worse"] | None = None
    parameters: float | None = _make_no_repr_field()
    coefficients: Mapping[str, float | None] | None = _make_no_repr_field()
    smearing_factor: float | None = _make_no_repr_field()
    excess_factor: float | None = _make_no_repr_field()
    dispersion: float | None = _make_no_repr_field()
    theta: float | None = _make_no_repr_field()
    edf: Mapping[str, float] | None = _make_no_repr_field()
    terms: tuple[str, ...] | None = _make_no_repr_field()
    selection_frequency: Mapping[str, float] | None = _make_no_repr_field()
    actual_to_expected: float | None = _make_no_repr_field()
    rss: float | None = _make_no_repr_field()
    train_r2: float | None = _make_no_repr_field()
    test_r2: float | None = _make_no_repr_field()
    log_likelihood: float | None = _make_no_repr_field()
    aic: float | None = _make_no_repr_field()
    aicc: float | None = _make_no_repr_field()
    bic: float | None = _make_no_repr_field()
    error_rate: float | None = _make_no_repr_field()
    log_loss: float | None = _make_no_repr_field()
    brier: float | None = _make_no_repr_field()
    auc: float | None = _make_no_repr_field()
    sensitivity: float | None = _make_no_repr_field()
    specificity: float | None = _make_no_repr_field()
    confusion: Mapping[str, Mapping[str, float]] | None = _make_no_repr_field()
    threshold: float | None = _make_no_repr_field()
    model: str | None = _make_no_repr_field()  # shared by the candidates of one path
    setting: Mapping[str, Any] = field(default_factory=dict, repr=False)
    flexibility: float = field(default=0.0, repr=False, metadata=NOT_SERIALIZED)  # orders a path
    predictor: CandidateFit | None = field(default=None, repr=False, metadata=NOT_SERIALIZED)
    greater_is_better: bool = field(default=False, repr=False, metadata=NOT_SERIALIZED)

    @property
    def sort_key(self) -> float:
        """A number that orders candidates from the best test error to the worst; infinite without one."""
        if self.test_error is None:
            return math.inf
        return -self.test_error if self.greater_is_better else self.test_error

    def predict(
        self, data: TableLike, kind: PredictionKind = "response", *, exposure: ColumnLike | None = None
    ) -> Array:
        """Predict new rows with this candidate, fitted on all rows.

        Parameters
        ----------
        data : path, data frame, dict of columns or array
            The rows to predict.
        kind : {"response", "rate", "probability"}, default "response"
            ``"response"`` gives totals in the response's units, or classes.
        exposure : str or array, optional
            Replaces the exposure column of the comparison.

        Returns
        -------
        ndarray
            One prediction for each row; NaN or None where a predictor is missing.

        Examples
        --------
        >>> import heldout as ho
        >>> best = ho.compare("y ~ x", {"x": [0, 1, 2, 3], "y": [1, 3, 5, 7]}, cv="loo").best
        >>> best.predict({"x": [2.5]}).round(6)
        array([6.])
        """
        return self._get_predictor().predict(data, kind, exposure)

    @property
    def fitted_model(self) -> FittedModel:
        """This candidate fitted on all rows, as a model that stands alone and can be saved."""
        return self._get_predictor().fitted_model

    @property
    def estimator(self) -> Any:
        """The scikit-learn estimator fitted on all rows; None for another kind, a log response or an offset."""
        return self.predictor and self.predictor.get_estimator()

    def _get_predictor(self) -> CandidateFit:
        if self.predictor is None:
            raise InputError(f"{self.label} has no fitted model to predict with. {self.reason or ''}".strip())
        return self.predictor

    def to_dict(self) -> dict[str, Any]:
        """Return the candidate as a JSON-serializable dict."""
        values = serialize_fields(self)
        return {key: value for key, value in values.items() if value is not None or key != "fold_errors"}


@dataclass(frozen=True)
class NestedResult:
    """The test error of model selection, and the number of outer folds that selected each candidate."""

    test_error: float | None
    interval: tuple[float, float] | None
    chosen: Mapping[str, int]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Ranking:
    """The compared candidates and the selection among them."""

    candidates: tuple[Candidate, ...]
    baseline: Candidate | None = None
    best: Candidate | None  # None when no candidate has a test error
    simplest: Candidate | None = None
    reference: Candidate | None = None  # if set, differences and verdicts are against it, not `best`
    select_by: SelectionRule = "cv"
    critical_value: float | None = None  # in SEs, for all verdicts; None if they are against the lowest error
    selection_bias: float | None = None  # the expected optimism of the best's test error
    nested: NestedResult | None = None
    notes: tuple[str, ...] = ()
    loss: str
    greater_is_better: bool = False  # for every error of the candidates, which is then a score
    cv: str
    measure: str  # display name of the loss
    method: str  # description of the rows and the split
    level: float = 0.95
    rows: int | None = None
    rows_dropped: int | None = None
    seed: int | None = None
    family: str | None = None
    positive: str | None = None
    threshold: float | None = None

    def __getitem__(self, label: str) -> Candidate:
        return {candidate.label: candidate for candidate in (self.baseline, *self.candidates) if candidate}[
            label
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the result as a JSON-serializable dict."""
        scalar_fields = (
            "rows",
            "rows_dropped",
            "loss",
            "greater_is_better",
            "cv",
            "seed",
            "level",
            "family",
            "positive",
            "threshold",
        )
        return {
            **{name: getattr(self, name) for name in scalar_fields},
            "version": __version__,
            "best": self.best and self.best.label,
            "simplest": self.simplest and self.simplest.label,
            "reference": self.reference and self.reference.label,
            "select_by": self.select_by,
            "selection_bias": self.selection_bias,
            "notes": list(self.notes),
            "baseline": self.baseline and self.baseline.to_dict(),
            "nested": self.nested and to_strict_json(vars(self.nested)),
            "candidates": [candidate.to_dict() for candidate in self.candidates],
        }


def serialize_fields(record: Any) -> dict[str, Any]:
    """Return the fields of the dataclass `record` as strict JSON, except those marked `NOT_SERIALIZED`."""
    names = (record_field.name for record_field in fields(record) if not record_field.metadata)
    return {name: to_strict_json(getattr(record, name)) for name in names}


def to_finite_or_none(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def to_strict_json(value: Any) -> Any:
    """Convert `value` to strict JSON types: tuples become lists and non-finite numbers become None."""
    if isinstance(value, float):
        return to_finite_or_none(value)
    if isinstance(value, Mapping):
        return {str(key): to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_strict_json(item) for item in value]
    if hasattr(value, "tolist"):
        return to_strict_json(value.tolist())
    return value if value is None or isinstance(value, int | str) else str(value)
