"""Validation rows for an estimator that stops early. They come from its training rows, in whole groups."""

from inspect import signature
from numbers import Real
from typing import Any

import numpy as np

from heldout.models.adapters.prototypes import inherits_from
from heldout.numerics import Array

UNGROUPED_VALIDATION_WARNING = (
    "{} draws its early-stopping rows without regard to groups, so it may stop late. Its test error is still "
    "valid. LightGBM, XGBoost and, from scikit-learn 1.7, histogram boosting validate on whole groups."
)
_DEFAULT_FRACTION = 0.1  # as in scikit-learn
_HISTOGRAM_BOOSTING = ("sklearn.ensemble._hist_gradient_boosting",)
_MIN_AUTO_ROW_COUNT = 10_001  # from which histogram boosting's early_stopping="auto" is on
_LIGHTGBM_PARAMS = ("early_stopping_round", "early_stopping_rounds", "early_stopping", "n_iter_no_change")


def _uses_internal_validation(estimator: Any, row_count: int) -> bool:
    """Return whether one of scikit-learn's estimators would draw its own validation rows, ignoring any groups."""
    if not inherits_from(estimator, ("sklearn.",)) or getattr(estimator, "validation_fraction", None) is None:
        return False
    if not hasattr(estimator, "early_stopping"):
        return getattr(estimator, "n_iter_no_change", None) is not None
    return (
        row_count >= _MIN_AUTO_ROW_COUNT
        if estimator.early_stopping == "auto"
        else bool(estimator.early_stopping)
    )


def ignores_groups(estimator: Any, row_count: int) -> bool:
    """Return whether `estimator` stops early, and its `fit` has no argument for validation rows."""
    return (
        _uses_internal_validation(estimator, row_count) and "X_val" not in signature(estimator.fit).parameters
    )


def get_validation_fraction(estimator: Any, row_count: int, has_groups: bool) -> float | None:
    """Return the share of the training rows that `fit` must be given for validation, or None if it needs none."""
    if inherits_from(estimator, ("lightgbm",)):
        params = estimator.get_params()
        stops_early = any(
            isinstance(params.get(name), Real) and params[name] > 0 for name in _LIGHTGBM_PARAMS
        )
        return _DEFAULT_FRACTION if stops_early else None
    if inherits_from(estimator, ("xgboost",)):
        return _DEFAULT_FRACTION if estimator.early_stopping_rounds else None
    if (
        has_groups
        and _uses_internal_validation(estimator, row_count)
        and not ignores_groups(estimator, row_count)
    ):
        fraction = estimator.validation_fraction
        return fraction if fraction < 1 else fraction / row_count
    return None


def choose_validation_rows(unit_ids: Array, class_codes: Array | None, fraction: float, seed: int) -> Array:
    """Return a mask of about `fraction` of the units' rows. Every class keeps a training row."""
    units = np.unique(unit_ids)
    first_indices = [0] if class_codes is None else np.unique(class_codes, return_index=True)[1]
    eligible_units = np.setdiff1d(units, unit_ids[first_indices])
    if not len(eligible_units):
        raise ValueError("early stopping needs validation rows, and the training rows have too few groups.")
    shuffled_units = np.random.default_rng(seed).permutation(eligible_units)
    return np.isin(unit_ids, shuffled_units[: max(1, round(fraction * len(units)))])


def fit_with_validation(
    estimator: Any,
    X: Any,
    y: Array,
    fit_params: dict[str, Any],
    X_val: Any,
    y_val: Array,
    weights_val: Array | None,
) -> None:
    """Fit `estimator`, passing the validation rows as its library takes them."""
    weight_list = None if weights_val is None else [weights_val]
    if inherits_from(estimator, _HISTOGRAM_BOOSTING):
        estimator.set_params(early_stopping=True)
        estimator.fit(X, y, X_val=X_val, y_val=y_val, sample_weight_val=weights_val, **fit_params)
    elif inherits_from(estimator, ("xgboost",)):
        estimator.fit(
            X, y, eval_set=[(X_val, y_val)], sample_weight_eval_set=weight_list, verbose=False, **fit_params
        )
    elif "eval_X" in signature(estimator.fit).parameters:  # LightGBM 4.7 deprecates eval_set
        estimator.fit(X, y, eval_X=X_val, eval_y=y_val, eval_sample_weight=weight_list, **fit_params)
    else:
        estimator.fit(X, y, eval_set=[(X_val, y_val)], eval_sample_weight=weight_list, **fit_params)
