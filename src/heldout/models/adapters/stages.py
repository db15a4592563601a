"""Ensembles whose first k members are the ensemble of size k, so that one fit serves a grid over the size."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from copy import copy
from functools import cache
from numbers import Integral
from typing import Any, NamedTuple

from heldout.models.adapters.pipelines import compute_fingerprint, group_by

# LightGBM parameters outside its constructor that do not override the size, drop trees or change `predict`.
_LIGHTGBM_EXTRA_PARAMS = {
    *("verbose", "verbosity", "deterministic", "force_row_wise", "force_col_wise", "num_threads", "seed"),
    *("max_bin", "metric", "extra_trees", "feature_fraction", "bagging_fraction", "bagging_freq"),
    *(
        "min_data_in_leaf",
        "min_gain_to_split",
        "lambda_l1",
        "lambda_l2",
        "monotone_constraints",
        "path_smooth",
    ),
    *("cat_smooth", "cat_l2", "is_unbalance", "scale_pos_weight", "alpha", "tweedie_variance_power"),
}


class _Staging(NamedTuple):
    size_param: str
    is_prefix_stable: Callable[[Any], bool]  # whether the first members are independent of the size
    truncate: Callable[[Any, int], None]  # rebinds the attributes of a shallow copy


def _truncate_members(ensemble: Any, size: int) -> None:
    for name in (
        "estimators_",
        "estimator_weights_",
        "estimator_errors_",
        "train_score_",
        "oob_improvement_",
        "oob_scores_",
    ):
        if name in vars(ensemble):
            setattr(ensemble, name, getattr(ensemble, name)[:size])
    if "n_estimators_" in vars(ensemble):
        ensemble.n_estimators_ = len(ensemble.estimators_)
    if "oob_scores_" in vars(ensemble):
        ensemble.oob_score_ = ensemble.oob_scores_[-1]


def _truncate_histogram_boosting(ensemble: Any, size: int) -> None:
    ensemble._predictors = ensemble._predictors[:size]
    ensemble.train_score_ = ensemble.train_score_[: size + 1]
    ensemble.validation_score_ = ensemble.validation_score_[: size + 1]


def _truncate_lightgbm(ensemble: Any, size: int) -> None:
    booster = ensemble.booster_
    ensemble._Booster = type(booster)(model_str=booster.model_to_string(num_iteration=size))


def _truncate_xgboost(ensemble: Any, size: int) -> None:
    ensemble._Booster = ensemble.get_booster()[:size]


@cache
def _get_param_names(estimator_class: Any) -> frozenset[str]:
    return frozenset(estimator_class().get_params())


def _is_lightgbm_stable(estimator: Any) -> bool:
    extra_params = estimator._other_params.keys() - _get_param_names(estimator.__class__)
    return estimator.boosting_type in ("gbdt", "goss") and extra_params <= _LIGHTGBM_EXTRA_PARAMS


def _is_xgboost_stable(estimator: Any) -> bool:
    has_hooks = estimator.callbacks or estimator.early_stopping_rounds or getattr(estimator, "kwargs", None)
    return estimator.booster in (None, "gbtree") and not has_hooks


_FOREST = _Staging("n_estimators", lambda forest: not forest.oob_score, _truncate_members)
_BOOSTING = _Staging("n_estimators", lambda _: True, _truncate_members)
_STAGINGS = {
    (package, name + task): staging
    for package, name, staging in [
        ("sklearn", "RandomForest", _FOREST),
        ("sklearn", "ExtraTrees", _FOREST),
        ("sklearn", "GradientBoosting", _BOOSTING),
        ("sklearn", "AdaBoost", _BOOSTING),
        (
            "sklearn",
            "HistGradientBoosting",
            _Staging("max_iter", lambda _: True, _truncate_histogram_boosting),
        ),
        ("lightgbm", "LGBM", _Staging("n_estimators", _is_lightgbm_stable, _truncate_lightgbm)),
        ("xgboost", "XGB", _Staging("n_estimators", _is_xgboost_stable, _truncate_xgboost)),
    ]
    for task in ("Regressor", "Classifier")
}


def get_class_key(estimator: Any) -> tuple[str, str]:
    """Return the package and name of the exact class, which needs no import of an optional library."""
    return type(estimator).__module__.partition(".")[0], type(estimator).__name__


def _find_staging(estimator: Any) -> _Staging | None:
    """Match the exact class: a subclass may fit or predict differently."""
    staging = _STAGINGS.get(get_class_key(estimator))
    if staging is None:
        return None
    size = getattr(estimator, staging.size_param)
    return (
        staging
        if isinstance(size, Integral) and int(size) > 0 and staging.is_prefix_stable(estimator)
        else None
    )


def group_stages(estimators: Mapping[int, Any]) -> list[list[int]]:
    """Return the keys of `estimators` in groups that one fit serves, each with its largest ensemble first."""
    from sklearn.base import clone

    stagings = {index: _find_staging(estimator) for index, estimator in estimators.items()}

    def get_key(index: int) -> Hashable:
        if (staging := stagings[index]) is None:
            return index
        return compute_fingerprint(clone(estimators[index]).set_params(**{staging.size_param: 1}))

    def get_size(index: int) -> int:
        return getattr(estimators[index], staging.size_param) if (staging := stagings[index]) else 0

    return [sorted(group, key=get_size, reverse=True) for group in group_by(estimators, get_key)]


def fit_stages(
    estimators: Mapping[int, Any], fit: Callable[[int], Any]
) -> Iterator[tuple[int, Any | Exception]]:
    """Yield each key of `estimators` with its fitted estimator, or with the exception that `fit(key)` raised.

    `estimators` is one group from `group_stages`, in its order. `fit` is called only for the largest ensemble
    or, if that fails, for the next largest.
    """
    largest = None
    for index, template in estimators.items():
        try:
            if largest is None:
                result = largest = fit(index)
            else:
                result = _truncate(largest, template)
        except Exception as error:
            result = error
        yield index, result


def _truncate(fitted: Any, template: Any) -> Any:
    """Return the ensemble that fitting `template` would give, from the larger ensemble `fitted`."""
    staging = _find_staging(template)
    assert staging
    size, ensemble = getattr(template, staging.size_param), copy(fitted)
    setattr(ensemble, staging.size_param, size)
    staging.truncate(ensemble, int(size))
    return ensemble
