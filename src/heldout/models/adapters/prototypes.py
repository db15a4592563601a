"""Expand an estimator and a grid into one seeded, unfitted estimator for each candidate."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from inspect import signature
from numbers import Integral
from typing import Any, Protocol, TypeAlias

import numpy as np

from heldout.errors import InputError
from heldout.formula.terms import check_candidate_count
from heldout.messages import format_suggestion
from heldout.numerics import Array

_THREAD_OPTIONS = ("n_jobs", "num_threads", "nthread", "thread_count")
_BOOSTERS = ("lightgbm", "xgboost", "sklearn.ensemble._hist_gradient_boosting")
_ARGMAX_CLASSIFIERS = ("KNeighborsClassifier", "RandomForestClassifier", "ExtraTreesClassifier")
_COLUMN_SELECTORS = ("sklearn.compose._column_transformer", "sklearn.preprocessing._function_transformer")


class Distribution(Protocol):
    def rvs(self, *args: Any, **kwargs: Any) -> object: ...


ParameterSpace: TypeAlias = Mapping[str, Sequence[object] | Array | Distribution]


@dataclass(frozen=True, eq=False)
class Prototype:
    """An unfitted estimator configured for one grid point, to be cloned for each fit."""

    setting: Mapping[str, Any]
    estimator: Any
    serial_estimator: Any  # configured to start no threads or processes
    single_thread_params: Mapping[str, int]  # the parameters that configure it so
    needs_lock: bool  # must not be fitted concurrently within a process
    is_booster: bool  # its frame goes to a boosting library, and no step can select columns by name or dtype
    needs_class_codes: bool  # it accepts only the classes 0, 1, 2...

    @staticmethod
    def from_setting(estimator: Any, setting: Mapping[str, Any], seed: int) -> "Prototype":
        from sklearn.base import clone

        try:
            configured = clone(estimator).set_params(**clone(dict(setting), safe=False))
        except ValueError as error:
            param_names = list(estimator.get_params())
            hints = [format_suggestion(name, param_names) for name in setting if name not in param_names]
            raise InputError(
                f"grid has an invalid parameter for {get_estimator_name(estimator)}. {hints[0] if hints else error}"
            ) from error
        parts = list(_iterate_parts(configured))
        for part in parts:
            _set_seed(part, seed)
        params = configured.get_params()
        single_thread_params = {}
        for key, value in params.items():
            owner, _, name = key.rpartition("__")
            # To scikit-learn None is one thread; to LightGBM and XGBoost it is all of them.
            constructor_module = getattr(type(params.get(owner, configured)).__init__, "__module__", "")
            if name in _THREAD_OPTIONS and (
                value is not None or not constructor_module.startswith("sklearn.")
            ):
                single_thread_params[key] = 1
        serial_estimator = (
            clone(configured).set_params(**single_thread_params) if single_thread_params else configured
        )
        is_booster = any(inherits_from(part, _BOOSTERS) for part in parts) and not any(
            map(_may_select_columns, parts)
        )
        needs_class_codes = any(inherits_from(part, ("xgboost",)) for part in parts)
        return Prototype(
            setting,
            configured,
            serial_estimator,
            single_thread_params,
            uses_global_rng(configured),
            is_booster,
            needs_class_codes,
        )


def _iterate_parts(value: Any) -> Iterator[Any]:
    """Yield the estimators and splitters in `value`, including those that a search only lists in its grid."""
    if isinstance(value, list | tuple | dict):
        for element in value.values() if isinstance(value, dict) else value:
            yield from _iterate_parts(element)
    elif isinstance(value, type) or inherits_from(value, ("sklearn.frozen",)):
        return  # `clone` does not copy these, so they are the caller's own objects
    elif hasattr(value, "get_params"):
        yield value
        yield from _iterate_parts(value.get_params(deep=False))
    elif hasattr(value, "get_n_splits"):
        yield value


def _set_seed(part: Any, seed: int) -> None:
    """Set the `random_state` of an estimator or splitter to `seed`, if it is None."""
    if not hasattr(part, "get_params"):
        if getattr(part, "random_state", seed) is None:
            part.random_state = seed
    elif part.get_params(deep=False).get("random_state", seed) is None:
        part.set_params(random_state=seed)


def inherits_from(part: Any, module_prefixes: tuple[str, ...]) -> bool:
    return any(base.__module__.startswith(module_prefixes) for base in type(part).__mro__)


def _may_select_columns(part: Any) -> bool:
    """Return whether `part` may refer to columns by name or dtype, as any third-party estimator may."""
    is_known = _is_sklearn_estimator(part) or inherits_from(part, _BOOSTERS)
    return hasattr(part, "fit") and (not is_known or inherits_from(part, _COLUMN_SELECTORS))


def _list_grid_points(grid: Any, n_iter: int | None, seed: int) -> list[dict[str, Any]]:
    from sklearn.model_selection import ParameterGrid, ParameterSampler

    if n_iter is not None and (isinstance(n_iter, bool) or not isinstance(n_iter, Integral) or n_iter < 1):
        raise InputError(f"n_iter must be an integer of at least 1, not {n_iter!r}.")
    if n_iter is not None and not grid:
        raise InputError(
            "n_iter samples candidates from grid, which is empty. Pass a grid, or remove n_iter."
        )
    try:
        points = (
            ParameterGrid(grid or {})
            if n_iter is None
            else ParameterSampler(grid, n_iter, random_state=seed % 2**32)
        )
        check_candidate_count(len(points), "The grid")
        return list(points)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f'grid must be a dict of lists, as in {{"alpha": [0.1, 1]}}; a distribution requires n_iter. {error}'
        ) from error


def build_prototypes(estimator: Any, grid: Any, n_iter: int | None, seed: int) -> tuple[Prototype, ...]:
    """Return one `Prototype` for each point of `grid`, or for `n_iter` samples of it, in scikit-learn's order."""
    from sklearn.base import clone

    try:
        clone(estimator)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"{get_estimator_name(estimator)} cannot be cloned for each fold: {error}"
        ) from error
    settings = (
        {name: value.item() if isinstance(value, np.generic) else value for name, value in point.items()}
        for point in _list_grid_points(grid, n_iter, seed)
    )
    return tuple(Prototype.from_setting(estimator, setting, seed) for setting in settings)


def _is_sklearn_estimator(estimator: Any) -> bool:
    return type(estimator).__module__.startswith("sklearn.")


def get_final_estimator(estimator: Any) -> Any:
    return get_final_estimator(estimator.steps[-1][1]) if hasattr(estimator, "steps") else estimator


def is_estimator(estimator: Any) -> bool:
    """A stacking estimator exposes `predict` only once it is fitted, so its class is checked too."""
    if isinstance(estimator, type) or not (hasattr(estimator, "fit") and hasattr(estimator, "get_params")):
        return False
    return hasattr(estimator, "predict") or hasattr(type(get_final_estimator(estimator)), "predict")


def get_estimator_name(estimator: Any) -> str:
    return type(get_final_estimator(estimator)).__name__


def is_classifier(estimator: Any) -> bool:
    """Return whether `estimator` is a classifier, even if it has no scikit-learn tags."""
    from sklearn import base

    final_estimator = get_final_estimator(estimator)
    tagged = hasattr(final_estimator, "__sklearn_tags__") and base.is_classifier(final_estimator)
    return (
        tagged
        or hasattr(final_estimator, "predict_proba")
        or getattr(final_estimator, "_estimator_type", "") == "classifier"
    )


def get_weight_keyword(estimator: Any) -> str | None:
    """Return the `fit` keyword that passes weights to `estimator` or its final step, or None."""
    from sklearn import get_config

    arguments = signature(estimator.fit).parameters.values()
    if any(argument.name == "sample_weight" for argument in arguments):
        return "sample_weight"
    routed = get_config()["enable_metadata_routing"]
    if hasattr(estimator, "steps"):
        name, final_estimator = estimator.steps[-1]
        inner = get_weight_keyword(final_estimator)
        return inner and (inner if routed else f"{name}__{inner}")
    if _is_sklearn_estimator(estimator) and any(
        argument.kind == argument.VAR_KEYWORD for argument in arguments
    ):
        # Meta-estimators, such as searches and voting ensembles, forward their arguments.
        wrapped = getattr(estimator, "estimator", getattr(estimator, "regressor", None))
        return "sample_weight" if wrapped is None else get_weight_keyword(wrapped)
    return None


def rejects_missing_values(estimator: Any) -> bool:
    """Return whether `estimator` rejects NaN. Only the tags of non-nested scikit-learn estimators are trusted."""
    has_reliable_tags = _is_sklearn_estimator(estimator) and not any(
        "__" in key for key in estimator.get_params()
    )
    return has_reliable_tags and not estimator.__sklearn_tags__().input_tags.allow_nan


def list_components(estimator: Any) -> list[Any]:
    """Return `estimator` and the values of all its nested parameters."""
    return [estimator, *estimator.get_params().values()]


def uses_global_rng(estimator: Any) -> bool:
    """Return whether `estimator` uses liblinear's or libsvm's global RNG, so concurrent fits are not reproducible."""
    return any(
        type(part).__name__ in ("LinearSVC", "LinearSVR")
        or (
            _is_sklearn_estimator(part)
            and (getattr(part, "solver", "") == "liblinear" or getattr(part, "probability", 0) is True)
        )
        for part in list_components(estimator)
    )


def predicts_likeliest_class(estimator: Any) -> bool:
    """Return whether `predict` is known to be the argmax of `predict_proba`, and slow enough to skip."""
    classifier = get_final_estimator(estimator)
    is_known = type(classifier).__name__ in _ARGMAX_CLASSIFIERS
    return is_known and _is_sklearn_estimator(classifier) and _is_sklearn_estimator(estimator)


def supports_oob(estimator: Any) -> bool:
    """Return whether `estimator` is a scikit-learn ensemble whose members each omit some rows."""
    subsamples = getattr(estimator, "max_samples", None) not in (None, 1.0)
    return hasattr(type(estimator), "estimators_samples_") and (
        getattr(estimator, "bootstrap", False) or subsamples
    )


def has_class_weights(estimator: Any) -> bool:
    """Return whether an ensemble has class weights that can affect which rows its bags draw."""
    return getattr(estimator, "class_weight", None) not in (None, "balanced_subsample")
