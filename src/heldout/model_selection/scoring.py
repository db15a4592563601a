"""scikit-learn's scorers, applied to a `Prediction`."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, TypeAlias

import numpy as np
from sklearn import metrics
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics._scorer import _MultimetricScorer, _PassthroughScorer, _Scorer
from sklearn.utils import _safe_indexing

from heldout.losses import absolute_error, squared_error
from heldout.model_selection.solvers.predictions import Prediction
from heldout.numerics import Array

Score: TypeAlias = float | dict[str, float]
_Metric: TypeAlias = Callable[[Array, Array, Array | None], float]


def _average(values: Array, weights: Array | None) -> float:
    return float(values.sum() / len(values) if weights is None else np.average(values, weights=weights))


def _compute_mse(y: Array, predicted: Array, weights: Array | None) -> float:
    return _average(squared_error(y, predicted), weights)


def _compute_r2(y: Array, predicted: Array, weights: Array | None) -> float:
    variance = _average(np.square(y - _average(y, weights)), weights)
    return 1 - _compute_mse(y, predicted, weights) / variance if variance > 0 else np.nan


# scikit-learn's versions spend most of their time validating, which would dominate a search that needs no refit.
_METRICS: Mapping[Any, _Metric] = {
    metrics.r2_score: _compute_r2,
    metrics.mean_squared_error: _compute_mse,
    metrics.root_mean_squared_error: lambda *arguments: _compute_mse(*arguments) ** 0.5,
    metrics.mean_absolute_error: lambda y, predicted, weights: _average(
        absolute_error(y, predicted), weights
    ),
    metrics.accuracy_score: lambda y, predicted, weights: _average(y == predicted, weights),
}
_DEFAULT_METRICS = {RegressorMixin.score: metrics.r2_score, ClassifierMixin.score: metrics.accuracy_score}


def reads_only_predictions(scorer: Any) -> bool:
    """Return whether `scorer` is scikit-learn's own. Any other callable may inspect the estimator or `X`."""
    if type(scorer) is _MultimetricScorer:
        return all(map(reads_only_predictions, scorer._scorers.values()))
    return type(scorer) in (_Scorer, _PassthroughScorer)


def build_score_function(scorer: Any, y: Any, weights: Any, rows: Array) -> Callable[[Prediction], Score]:
    """Return a function that scores a prediction for `rows`, and raises wherever `scorer` fails."""
    y, weights = _safe_indexing(y, rows), None if weights is None else np.asarray(weights)[rows]
    y_values, params = np.asarray(y), {} if weights is None else {"sample_weight": weights}
    is_multimetric = type(scorer) is _MultimetricScorer
    scorers = scorer._scorers if is_multimetric else {"score": scorer}

    def score(prediction: Prediction) -> Score:
        scores = _score_directly(scorers, prediction, y_values, weights)
        if scores is None:
            result = scorer(prediction.estimator, deepcopy(prediction.X), deepcopy(y), **params)
            scores = result if is_multimetric else {"score": result}
        # A multimetric scorer reports a failure as a traceback, which `float` rejects.
        return (
            {name: float(value) for name, value in scores.items()}
            if is_multimetric
            else float(scores["score"])
        )

    return score


def _find_metric(scorer: Any, estimator: Any) -> tuple[Any, int]:
    """Return the metric that `scorer` applies to `predict` with default arguments, or None, and its sign."""
    if type(scorer) is _PassthroughScorer:
        return _DEFAULT_METRICS.get(getattr(type(estimator), "score", None)), 1
    is_plain = scorer._response_method == "predict" and not scorer._kwargs
    return scorer._score_func if is_plain else None, scorer._sign


def _score_directly(
    scorers: Mapping[str, Any], prediction: Prediction, y: Array, weights: Array | None
) -> dict[str, float] | None:
    """Return the scores by `_METRICS`, or None if a metric or an input needs scikit-learn's own handling."""
    signed_metrics = {name: _find_metric(scorer, prediction.estimator) for name, scorer in scorers.items()}
    if y.ndim != 1 or len(y) < 2 or not all(metric in _METRICS for metric, _ in signed_metrics.values()):
        return None
    has_accuracy = any(metric is metrics.accuracy_score for metric, _ in signed_metrics.values())
    if y.dtype.kind not in "iub" if has_accuracy else y.dtype not in (np.float64, np.int64):
        return None
    predicted = np.asarray(prediction.estimator.predict(deepcopy(prediction.X)))
    if predicted.shape != y.shape or predicted.dtype != (y.dtype if has_accuracy else np.float64):
        return None
    scores = {
        name: sign * _METRICS[metric](y, predicted, weights)
        for name, (metric, sign) in signed_metrics.items()
    }
    return scores if all(map(math.isfinite, scores.values())) else None
