"""The model protocol: a required `fit` and an optional cross-validation `shortcut`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.errors import InputError
from heldout.families import Family
from heldout.formula.terms import Formula, check_candidate_count
from heldout.messages import format_list
from heldout.models.forms.composite import Form
from heldout.models.term_selection import TermSelection
from heldout.numerics import Array
from heldout.splits import FoldAssignment

# Predictions have shape (candidates, rows): means, rates or positive-class probabilities. With more than
# two classes they are probabilities of shape (candidates, rows, classes). The caller may modify the array.
Predictor: TypeAlias = Callable[[Block], Array]
# What a classifier may supply beside probabilities, and in their shape: "classes" is 1 for the predicted class and 0
# for the others, and "scores" ranks the rows for the AUC. Where an output is absent, the probabilities stand in.
Output: TypeAlias = Literal["classes", "scores"]
Route: TypeAlias = Literal["exact", "approximate", "refit"]
ROUTES = ("exact", "refit", "approximate")  # a mixture of routes is reported as the last of them


class Failure(NamedTuple):
    """The status and reason of a candidate that has no finite test error."""

    status: Literal["undefined", "infinite", "failed", "dropped"]
    reason: str


class FitWarning(NamedTuple):
    """A warning from a fit. The subjects of all warnings that share a `template` are listed in its `{}`."""

    template: str
    subject: str = ""


class Setting(NamedTuple):
    """The hyperparameter values that identify one candidate of a model."""

    values: tuple[tuple[str, Any], ...] = ()  # as in (("depth", 3),)
    flexibility: float = 0.0  # only its order matters


class Estimates(NamedTuple):
    """The coefficients of a candidate and the inputs of its information criteria."""

    parameter_count: float | None = None  # excludes the dispersion
    coefficients: dict[str, float | None] | None = None
    family: Family | None = None  # set only by a maximum-likelihood fit
    deviance: float | None = None  # in that family, if it is not the residual sum of squares
    log_jacobian: float = 0.0
    smearing_factor: float | None = None  # for a log response: prediction = smearing_factor * exp(eta)
    excess_factor: float | None = None  # for a capped response: the factor that restores the excess
    dispersion: float | None = None  # Pearson's χ² over the residual degrees of freedom
    theta: float | None = None  # of a negative binomial
    edf: dict[str, float] | None = None  # the effective degrees of freedom of each penalized term
    terms: tuple[str, ...] | None = None  # those that a selection procedure chose
    threshold: float | None = None  # if it was tuned
    is_overdispersed: bool = False  # a Poisson fit's dispersion is clearly above 1


class Fit(ABC):
    """All candidates of a model, fitted on one training set. A subclass needs only `predict`.

    Examples
    --------
    >>> import numpy as np
    >>> class ZeroFit(Fit):
    ...     def predict(self, block):
    ...         return np.zeros((1, len(block)))
    >>> ZeroFit().failures
    {}
    """

    @abstractmethod
    def predict(self, block: Block) -> Array:
        """Predict a block of rows with every candidate.

        Parameters
        ----------
        block : Block
            The rows, in any order.

        Returns
        -------
        ndarray
            Means, rates or positive-class probabilities, of shape (candidates, rows). With more than two
            classes, probabilities of shape (candidates, rows, classes). The caller may modify the array.
        """

    @property
    def outputs(self) -> Mapping[Output, Predictor]:
        """The predictors of classes or ranking scores, where these do not follow from the probabilities."""
        return {}

    @property
    def failures(self) -> Mapping[int, Failure]:
        """The failure of each candidate that could not be fitted, by index."""
        return {}

    @property
    def warnings(self) -> Sequence[FitWarning]:
        """The warnings, which become notes on the comparison."""
        return ()

    @property
    def selection(self) -> TermSelection | None:
        """The terms that each candidate selected, if the model selects any."""
        return None

    def get_estimates(self, candidate: int) -> Estimates:
        """Return the estimates of the candidate at index `candidate`."""
        return Estimates()

    def export(self, candidate: int) -> Form | None:
        """Return the candidate at index `candidate` in a form that can be saved, or None if it has none."""
        return None

    def compute_rss(self) -> Array | None:
        """Return each candidate's training Σ w·(y − ŷ)², or None if that needs a pass over the rows."""
        return None


@dataclass(frozen=True, eq=False)
class CrossFit:
    """Held-out predictions under one fold assignment. `predict` is called only on scored rows."""

    predict: Predictor
    route: Route = "exact"
    failures: Mapping[int, Failure] = field(default_factory=dict)
    warnings: Sequence[FitWarning] = ()
    fit: Fit | None = None  # the fit on all rows, if the shortcut computed it
    fold_fits: Mapping[int, Fit] = field(default_factory=dict)  # by fold, where the fits are retained
    scored_mask: Callable[[Block], Array] | None = None  # set if some rows have no prediction
    outputs: Mapping[Output, Predictor] = field(default_factory=dict)


class ModelTags(NamedTuple):
    """What a model accepts, and what its fits cost. The caller checks them once, before `Model.settle`."""

    accepts_missing: bool = False  # missing predictor values, under missing="keep"
    accepts_weights: bool = True  # weights or an exposure
    accepts_multiclass: bool = True  # a response with more than two classes
    accepts_streaming: bool = True  # it reads rows only through `Dataset.reduce` and `Dataset.map`
    needs_original_columns: bool = False  # it reads `Block.original`
    fits_all_degrees: bool = False  # one fit covers every degree in `formula.degrees`
    smooth: bool = False  # a fit is a smooth function of its rows, so its optimism measures fold dependence
    bagged: bool = False  # its fits give out-of-bag predictions
    expensive: bool = False  # fits are slow or large: parallelize them, and discard fold fits
    single_threaded: bool = False  # one fit cannot use several cores
    thread_safe: bool = False  # inexpensive fits may also run concurrently


@dataclass(frozen=True)
class Model(ABC):
    """Base class of model specifications.

    A subclass is a frozen dataclass whose fields are its hyperparameters. It needs only `fit`, and reads its
    parsed formula from ``dataset.formula``.

    Parameters
    ----------
    formula : str, optional
        The response and terms, such as ``"y ~ x"``. With ``(X, y)`` data, it defaults to every column.

    Examples
    --------
    >>> import numpy as np
    >>> import heldout as ho
    >>> class ZeroFit(Fit):
    ...     def predict(self, block):
    ...         return np.zeros((1, len(block)))
    >>> class Zero(Model):
    ...     def fit(self, dataset):
    ...         return ZeroFit()
    >>> ho.compare(Zero("y ~ x"), {"x": [1, 2, 3, 4], "y": [1, -1, 3, -3]}, cv=2).best.test_error
    5.0
    """

    formula: str | None = None

    @property
    def tags(self) -> ModelTags:
        """The model's capabilities. A subclass overrides them with ``tags = ModelTags(...)``, or a property."""
        return ModelTags()

    def get_name(self) -> str:
        """Return the name used when the model has no label."""
        return type(self).__name__.lower()

    def fitted_family(self, dataset: Dataset) -> Family:
        """Return the family on whose link scale the model adds an offset. It defaults to the comparison's."""
        return dataset.schema.family

    def settle(self, dataset: Dataset) -> Self:
        """Validate the data and resolve any automatic path. It is called once, before any split.

        Parameters
        ----------
        dataset : Dataset
            All rows.

        Returns
        -------
        Model
            A model of the same class.

        Raises
        ------
        InputError
            If the model cannot be fitted to `dataset`.
        """
        return self

    def settings(self, dataset: Dataset) -> list[Setting]:
        """Return one `Setting` for each candidate, in the order of the predictions."""
        return [Setting()] * max(1, len(dataset.formula.degrees))

    @abstractmethod
    def fit(self, dataset: Dataset) -> Fit:
        """Fit every candidate.

        Parameters
        ----------
        dataset : Dataset
            The training rows, from which everything must be learnt.

        Returns
        -------
        Fit
            One object for all candidates.
        """

    def shortcut(self, dataset: Dataset, folds: FoldAssignment) -> CrossFit | None:
        """Compute the held-out predictions of refitting by a faster route.

        Parameters
        ----------
        dataset : Dataset
            All rows.
        folds : FoldAssignment
            The fold of each row, and the folds that are scored.

        Returns
        -------
        CrossFit or None
            The predictions, or None to request the refit.
        """
        return None


@dataclass(frozen=True)
class DelegatingModel(Model):
    """A model that is fitted by one of several solvers, which are internal models."""

    _solver: Model | None = field(default=None, init=False, repr=False, compare=False)

    @abstractmethod
    def select_solver(self, dataset: Dataset) -> Model:
        """Return the solver for the family, formula and shape of `dataset`."""

    def settle(self, dataset: Dataset) -> Self:
        return self.bind_solver(dataset)

    def bind_solver(self, dataset: Dataset) -> Self:
        """Return a copy that uses the solver for `dataset` on every training set."""
        model = replace(self)
        object.__setattr__(model, "_solver", self.select_solver(dataset).settle(dataset))
        return model

    def get_solver(self, dataset: Dataset) -> Model:
        """Return the bound solver. Another model may call this one without `settle`."""
        return self._solver or self.settle(dataset).get_solver(dataset)

    def fit(self, dataset: Dataset) -> Fit:
        return self.get_solver(dataset).fit(dataset)

    def shortcut(self, dataset: Dataset, folds: FoldAssignment) -> CrossFit | None:
        return self.get_solver(dataset).shortcut(dataset, folds)


def check_model_tags(name: str, tags: ModelTags, dataset: Dataset) -> None:
    """Raise `InputError` if `dataset` has something that the `tags` of the model called `name` do not accept."""
    check_accepts_missing(
        name, tags, dataset.formula, dataset.schema.incomplete_keys - dataset.schema.imputed_keys
    )
    if not tags.accepts_multiclass and len(dataset.schema.classes) > 2:
        raise InputError(f"{name} cannot predict more than two classes. Use glm.")
    if not tags.accepts_weights and dataset.source.sample().w is not None:
        raise InputError(f"{name} does not accept weights or an exposure. Omit them, or use another model.")


def check_accepts_missing(
    name: str, tags: ModelTags, formula: Formula, incomplete_keys: frozenset[str]
) -> None:
    """Raise `InputError` if `formula` uses one of `incomplete_keys` and `tags` reject missing values."""
    labels = sorted(formula.inputs[key].label for key in incomplete_keys & formula.inputs.keys())
    if labels and not tags.accepts_missing:
        raise InputError(
            f"{name} cannot take missing values, and missing='keep' leaves some in {format_list(labels)}. "
            "Leave that option out, use missing='impute', or use an estimator that accepts them."
        )


def check_flag(value: Any, name: str) -> None:
    """Raise `InputError` unless `value`, the argument called `name`, is a boolean."""
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} is true or false, not {value!r}.")


def validate_tuning_values(
    argument: Any, name: str, *, minimum: float = 0, integer: bool = False
) -> tuple[Any, ...]:
    """Return `argument`, one number or several, as a tuple of distinct finite values of at least `minimum`."""
    if isinstance(argument, Sized):
        check_candidate_count(len(argument), name)
    values = (
        list(argument) if isinstance(argument, Iterable) and not isinstance(argument, str) else [argument]
    )
    type_name = "integers" if integer else "numbers"
    for value in values or [argument]:
        in_range = (
            isinstance(value, Real) and not isinstance(value, bool) and minimum <= float(value) < np.inf
        )
        if not in_range or (integer and not isinstance(value, Integral) and value % 1):
            raise InputError(f"{name} takes one or more {type_name} of at least {minimum:g}, not {value!r}.")
    return tuple(dict.fromkeys(int(value) if integer else float(value) for value in values))
