"""Which estimators and inputs the solvers model. Anything that is not listed here is refitted."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from inspect import signature
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from sklearn.base import is_classifier
from sklearn.linear_model import (
    ElasticNet,
    GammaRegressor,
    Lasso,
    LinearRegression,
    LogisticRegression,
    PoissonRegressor,
    Ridge,
    TweedieRegressor,
)
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, PolynomialFeatures, StandardScaler
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, validate_data

from heldout.numerics import Array

SolverName: TypeAlias = Literal["least_squares", "glm", "neighbors"]
_Rules: TypeAlias = Mapping[str, Callable[[Any], bool]]


def _accept(*names: str) -> _Rules:
    return dict.fromkeys(names, lambda _: True)


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and float(value) > 0


_LASSO: _Rules = {"alpha": _is_positive} | dict(
    _accept("fit_intercept", "copy_X", "max_iter", "tol", "positive", "selection", "random_state")
)
_GLM: _Rules = {"max_iter": _is_positive, **_accept("alpha", "fit_intercept", "tol")}
_NEIGHBORS: _Rules = {
    "n_neighbors": _is_positive,
    "weights": lambda weights: weights in ("uniform", "distance"),
    "metric": lambda metric: metric in ("minkowski", "euclidean", "manhattan"),
    "p": lambda p: p in (1, 2),
    **_accept("algorithm", "leaf_size", "n_jobs"),
}

# For each exact class, the parameters that may differ from their defaults, and the values that they may take.
_FINAL_RULES: Mapping[type, tuple[SolverName, _Rules]] = {
    LinearRegression: ("least_squares", _accept("fit_intercept", "copy_X", "tol", "n_jobs")),
    Ridge: (
        "least_squares",
        {
            "alpha": lambda alpha: isinstance(alpha, Real),
            "solver": lambda solver: solver in ("cholesky", "svd"),
            **_accept("fit_intercept", "copy_X", "max_iter", "tol", "random_state"),
        },
    ),
    Lasso: ("least_squares", _LASSO),
    ElasticNet: ("least_squares", {"l1_ratio": _is_positive, **_LASSO}),
    LogisticRegression: (
        "glm",
        {
            "max_iter": _is_positive,
            **_accept("C", "fit_intercept", "tol", "class_weight", "random_state"),
        },
    ),
    PoissonRegressor: ("glm", _GLM),
    GammaRegressor: ("glm", _GLM),
    TweedieRegressor: ("glm", {**_GLM, **_accept("power", "link")}),
    KNeighborsRegressor: ("neighbors", _NEIGHBORS),
    KNeighborsClassifier: ("neighbors", _NEIGHBORS),
}
_SCALER_RULES: Mapping[type, _Rules] = {
    StandardScaler: _accept("with_mean", "with_std"),
    MinMaxScaler: {},
    MaxAbsScaler: {},
}
_POLYNOMIAL_RULES: _Rules = {
    "degree": lambda degree: isinstance(degree, Integral) and int(degree) > 0,
    **_accept("interaction_only", "include_bias"),
}


class Tail(NamedTuple):
    """The last steps of a pipeline, which a solver fits as one model: [polynomial,] [scaler,] estimator."""

    solver: SolverName
    polynomial: PolynomialFeatures | None
    scaler: Any
    estimator: Any

    @property
    def step_count(self) -> int:
        return 1 + (self.polynomial is not None) + (self.scaler is not None)


class Arrays(NamedTuple):
    """Validated inputs for a solver."""

    X: Array  # dense, finite float64
    y: Array  # float64, or indices into `classes`
    weights: Array | None
    classes: Array | None


@cache
def _get_defaults(estimator_class: Any) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in signature(estimator_class).parameters.items()}


def _follows_rules(estimator: Any, rules: _Rules) -> bool:
    """Return whether all parameters are valid and modelled, and the instance has no other state, such as callbacks."""
    defaults, state = _get_defaults(estimator.__class__), vars(estimator)
    if not state.keys() <= vars(type(estimator)()).keys() | {"_sklearn_output_config"}:
        return False
    try:
        estimator._validate_params()
    except ValueError:
        return False
    return all(
        (type(state[name]) is type(default) and state[name] == default)
        or (name in rules and rules[name](state[name]))
        for name, default in defaults.items()
    )


def match_tail(steps: Sequence[Any]) -> Tail | None:
    """Return the longest run at the end of `steps` that a solver models, or None."""
    *transformers, estimator = steps
    solver, rules = _FINAL_RULES.get(type(estimator), (None, {}))
    if solver is None or not _follows_rules(estimator, rules):
        return None
    if solver == "neighbors":  # rounding breaks ties in distance, so scikit-learn must do the scaling
        return Tail(solver, None, None, estimator)

    def pop_transformer(rules_by_class: Mapping[type, _Rules]) -> Any:
        rules = rules_by_class.get(type(transformers[-1])) if transformers else None
        return transformers.pop() if rules is not None and _follows_rules(transformers[-1], rules) else None

    scaler = pop_transformer(_SCALER_RULES)
    return Tail(solver, pop_transformer({PolynomialFeatures: _POLYNOMIAL_RULES}), scaler, estimator)


def convert_features(X: Any) -> Array:
    """Return `X` as float64. Raise ValueError or TypeError unless scikit-learn would compute in float64 too."""
    values = validate_data(StandardScaler(), X, dtype="numeric")
    if values.dtype != np.float64 and values.dtype.kind not in "iub":
        raise TypeError(f"X has dtype {values.dtype}, and the solvers model only float64.")
    return values.astype(np.float64, copy=False)


def convert_inputs(estimator: Any, X: Any, y: Any, weights: Any) -> Arrays:
    """Return the inputs as arrays. Raise ValueError or TypeError for those that the solvers do not model."""
    X, y, classes = convert_features(X), check_array(y, ensure_2d=False, dtype=None), None
    if y.ndim != 1:
        raise ValueError(f"y has shape {y.shape}, and the solvers model only one output.")
    if is_classifier(estimator):
        check_classification_targets(y)
        classes, y = np.unique(y, return_inverse=True)
    else:
        y = convert_features(y[:, None])[:, 0]
    if weights is not None:
        weights = check_array(weights, ensure_2d=False, dtype=np.float64, ensure_non_negative=True)
        if weights.shape != y.shape:
            raise ValueError(f"sample_weight has shape {weights.shape}, and y has shape {y.shape}.")
    return Arrays(X, y, weights, classes)
