"""`cross_validate`, `cross_val_score` and `cross_val_predict`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from numbers import Real
from typing import Any, Literal

import numpy as np
from sklearn import model_selection
from sklearn.base import clone, is_classifier
from sklearn.metrics import check_scoring
from sklearn.preprocessing import LabelEncoder
from sklearn.utils import indexable

from heldout.model_selection.argument_types import CrossValidator, MatrixLike, Scorer, Scoring
from heldout.model_selection.outcomes import Outcome, Reader, ReaderFactory
from heldout.model_selection.scoring import build_score_function, reads_only_predictions
from heldout.model_selection.shortcuts import Shortcuts
from heldout.model_selection.solvers.predictions import Prediction
from heldout.numerics import Array
from heldout.typing import ArrayLike, SupportsFit

_Splits = list[tuple[Array, Array]]


def cross_validate(
    estimator: SupportsFit,
    X: MatrixLike,
    y: ArrayLike | None = None,
    *,
    groups: ArrayLike | None = None,
    scoring: Scoring = None,
    cv: CrossValidator = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: dict[str, object] | None = None,
    pre_dispatch: int | str = "2*n_jobs",
    return_train_score: bool = False,
    return_estimator: bool = False,
    return_indices: bool = False,
    error_score: float | Literal["raise"] = np.nan,
) -> dict[str, Array]:
    """Score an estimator on each split, as `sklearn.model_selection.cross_validate` does.

    Parameters
    ----------
    estimator : estimator or pipeline
        It is cloned, and never changed.
    X : array-like or sparse matrix of shape (n_samples, n_features)
    y : array-like of shape (n_samples,), optional
    groups : array-like of shape (n_samples,), optional
        Group labels for a splitter such as `GroupKFold`.
    scoring : str, callable, list, tuple or dict, optional
        One or more scorers. The default is the estimator's `score`.
    cv : int, splitter or iterable of (train, test), optional
        The default is 5 folds, stratified for a classifier.
    n_jobs, verbose, pre_dispatch
        As in scikit-learn. The linear solvers use all cores whatever `n_jobs` is.
    params : dict, optional
        Arguments for the estimator's `fit`. Any but the final step's `sample_weight` requires a refit.
    return_train_score, return_estimator, return_indices : bool, default False
        Whether to add those results. `return_estimator` requires a refit.
    error_score : float or "raise", default nan
        The score of a fit that raises.

    Returns
    -------
    dict of ndarray of shape (n_splits,)
        `test_score` or one `test_<name>` for each scorer, `fit_time`, `score_time` and the requested results.
        Where splits share their work, each has an equal part of its time.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> X, y = load_diabetes(return_X_y=True)
    >>> results = cross_validate(Ridge(0.1), X, y, cv=3, scoring=["r2", "neg_mean_absolute_error"])
    >>> results["test_r2"].round(2).tolist()
    [0.46, 0.5, 0.51]
    """
    refit = partial(
        model_selection.cross_validate,
        estimator,
        X,
        y,
        groups=groups,
        scoring=scoring,
        n_jobs=n_jobs,
        verbose=verbose,
        params=params,
        pre_dispatch=pre_dispatch,
        return_train_score=return_train_score,
        return_estimator=return_estimator,
        return_indices=return_indices,
        error_score=error_score,
    )
    shortcuts = None
    with suppress(Exception):  # scikit-learn reports an invalid argument
        if (
            not return_estimator
            and verbose <= 1
            and (error_score == "raise" or isinstance(error_score, Real))
        ):
            scorer = check_scoring(estimator, scoring=scoring)
            shortcuts = _find_shortcuts(estimator, X, y, params) if reads_only_predictions(scorer) else None
    if shortcuts is None:
        return refit(cv=cv)
    splits = _list_splits(estimator, X, y, cv, groups)
    build_reader = partial(build_score_function, scorer, shortcuts.inputs.y, None)
    outcomes = _evaluate_all(shortcuts, splits, build_reader, return_train_score, n_jobs, pre_dispatch)
    if outcomes is None:
        return refit(cv=splits)
    results: dict[str, Any] = {
        "fit_time": np.array([outcome.fit_seconds for outcome in outcomes]),
        "score_time": np.array([outcome.read_seconds for outcome in outcomes]),
    }
    if return_indices:
        results["indices"] = dict(zip(("train", "test"), zip(*splits, strict=True), strict=True))
    scores = [
        [score if isinstance(score, Mapping) else {"score": score} for score in outcome.values]
        for outcome in outcomes
    ]
    for name in scores[0][0]:
        for kind, by_split in zip(("test", "train"), zip(*scores, strict=True), strict=False):
            results[f"{kind}_{name}"] = np.array([split_scores[name] for split_scores in by_split])
    return results


def cross_val_score(
    estimator: SupportsFit,
    X: MatrixLike,
    y: ArrayLike | None = None,
    *,
    groups: ArrayLike | None = None,
    scoring: str | Scorer | None = None,
    cv: CrossValidator = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: dict[str, object] | None = None,
    pre_dispatch: int | str = "2*n_jobs",
    error_score: float | Literal["raise"] = np.nan,
) -> Array:
    """Return an estimator's score on each split, as `sklearn.model_selection.cross_val_score` does.

    Parameters
    ----------
    estimator, X, y, groups, cv, n_jobs, verbose, params, pre_dispatch, error_score
        As for `cross_validate`.
    scoring : str or callable, optional
        One scorer. The default is the estimator's `score`.

    Returns
    -------
    ndarray of shape (n_splits,)

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> cross_val_score(Ridge(0.1), *load_diabetes(return_X_y=True), cv=3).round(2).tolist()
    [0.46, 0.5, 0.51]
    """
    options: dict[str, Any] = {
        "groups": groups,
        "cv": cv,
        "n_jobs": n_jobs,
        "verbose": verbose,
        "params": params,
    }
    options |= {"pre_dispatch": pre_dispatch, "error_score": error_score}
    scorer = None
    with suppress(Exception):  # scikit-learn reports an invalid argument
        if scoring is None or isinstance(scoring, str) or callable(scoring):
            scorer = check_scoring(estimator, scoring=scoring)
    if scorer is None:
        return model_selection.cross_val_score(estimator, X, y, scoring=scoring, **options)
    return cross_validate(estimator, X, y, scoring={"score": scorer}, **options)["test_score"]


def cross_val_predict(
    estimator: SupportsFit,
    X: MatrixLike,
    y: ArrayLike | None = None,
    *,
    groups: ArrayLike | None = None,
    cv: CrossValidator = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: dict[str, object] | None = None,
    pre_dispatch: int | str = "2*n_jobs",
    method: Literal["predict", "predict_proba", "predict_log_proba", "decision_function"] = "predict",
) -> Array:
    """Return each row's held-out prediction, as `sklearn.model_selection.cross_val_predict` does.

    Parameters
    ----------
    estimator, X, y, groups, n_jobs, verbose, params, pre_dispatch
        As for `cross_validate`.
    cv : int, splitter or iterable of (train, test), optional
        It must test every row exactly once.
    method : {"predict", "predict_proba", "predict_log_proba", "decision_function"}, default "predict"
        The estimator's method to call.

    Returns
    -------
    ndarray of shape (n_samples,) or (n_samples, n_classes)
        In the order of the rows of `X`.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> cross_val_predict(Ridge(0.1), *load_diabetes(return_X_y=True), cv=3).shape
    (442,)
    """
    options = {
        "groups": groups,
        "n_jobs": n_jobs,
        "verbose": verbose,
        "params": params,
        "pre_dispatch": pre_dispatch,
    }
    refit = partial(model_selection.cross_val_predict, estimator, X, y, method=method, **options)
    shortcuts = None
    with suppress(Exception):  # scikit-learn reports an invalid argument
        if method == "predict":
            shortcuts = _find_shortcuts(estimator, X, y, params)
        elif (
            method in ("predict_proba", "predict_log_proba", "decision_function") and np.asarray(y).ndim == 1
        ):
            shortcuts = _find_shortcuts(estimator, X, LabelEncoder().fit_transform(y), params)
    if shortcuts is None:
        return refit(cv=cv)
    splits = _list_splits(estimator, X, y, cv, groups)
    test_rows = np.concatenate([test for _, test in splits])
    order = np.argsort(test_rows)
    outcomes = None
    if np.array_equal(test_rows[order], np.arange(len(shortcuts.inputs.y))):
        class_count = None if method == "predict" else len(np.unique(shortcuts.inputs.y))
        build_reader = partial(_build_method_reader, method, class_count)
        outcomes = _evaluate_all(shortcuts, splits, build_reader, False, n_jobs, pre_dispatch)
    if outcomes is None:
        return refit(cv=splits)
    return np.concatenate([outcome.values[0] for outcome in outcomes])[order]


def _build_method_reader(method: str, class_count: int | None, rows: Array) -> Reader:
    def call_method(prediction: Prediction) -> Array:
        if class_count is not None and len(prediction.estimator.classes_) != class_count:
            raise ValueError("The training rows lack a class, whose column scikit-learn fills in.")
        return getattr(prediction.estimator, method)(deepcopy(prediction.X))

    return call_method


def _find_shortcuts(estimator: Any, X: Any, y: Any, params: dict[str, Any] | None) -> Shortcuts | None:
    X, y = indexable(X, y)
    return Shortcuts.find([clone(estimator)], X, y, params or {})


def _list_splits(estimator: Any, X: Any, y: Any, cv: Any, groups: Any) -> _Splits:
    X, y = indexable(X, y)
    return list(
        model_selection.check_cv(cv, y, classifier=is_classifier(estimator)).split(X, y, groups=groups)
    )


def _evaluate_all(
    shortcuts: Shortcuts,
    splits: _Splits,
    build_reader: ReaderFactory,
    include_train: bool,
    n_jobs: int | None,
    pre_dispatch: int | str,
) -> Sequence[Outcome] | None:
    """Return the outcome on each split, or None if any split needs a refit."""
    outcomes = shortcuts.evaluate(
        splits, build_reader, include_train=include_train, n_jobs=n_jobs, pre_dispatch=pre_dispatch
    )
    return [outcomes[0, index] for index in range(len(splits))] if 0 < len(splits) == len(outcomes) else None
