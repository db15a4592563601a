"""Call a scikit-learn scorer on stored predictions, so that it can score a model of any kind."""

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from heldout.errors import InputError
from heldout.losses import predict_class
from heldout.metrics.base import Metric, ScoredRows
from heldout.numerics import Array

_warnings_lock = threading.Lock()  # overlapping `catch_warnings` would leave their filter in place


class _Features:
    """Stands for X, which a scorer may only pass to the estimator."""

    def __init__(self, row_count: int) -> None:
        self.shape = (row_count,)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: object) -> NoReturn:
        raise TypeError("X is unavailable, because a scorer is given only the held-out predictions")


class _StoredRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    def __init__(self, rows: ScoredRows) -> None:
        self.rows = rows

    def predict(self, X: _Features) -> Array:
        return self.rows.predictions


class _StoredClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Its `classes_` are `labels` in sorted order, which scikit-learn's metrics assume."""

    def __init__(self, rows: ScoredRows, labels: Array, threshold: float) -> None:
        self.rows, self.labels, self.threshold = rows, labels, threshold
        self.classes_, self.order = np.unique(labels, return_index=True)

    def predict(self, X: _Features) -> Array:
        classes = self.rows.classes
        return self.labels[predict_class(classes, self.threshold if classes.ndim == 1 else None).astype(int)]

    def predict_proba(self, X: _Features) -> Array:
        values = self.rows.predictions
        return (np.column_stack([1 - values, values]) if values.ndim == 1 else values)[:, self.order]

    def decision_function(self, X: _Features) -> Array:
        scores = self.rows.scores
        return scores[:, self.order] if scores.ndim > 1 else scores if self.order[1] else -scores


@dataclass(frozen=True, kw_only=True)
class ScorerMetric(Metric):
    """A `scorer(estimator, X, y)`, for which greater is better. Its error is minus its score."""

    scorer: Callable[..., float]
    labels: tuple[Any, ...]  # the value of y for each class; empty for regression
    threshold: float

    def compute_error(self, rows: ScoredRows) -> float:
        labels = np.array(self.labels)
        estimator = _StoredClassifier(rows, labels, self.threshold) if self.labels else _StoredRegressor(rows)
        y = labels[rows.y.astype(np.intp)] if self.labels else rows.y
        keywords = {} if (rows.w == 1).all() else {"sample_weight": rows.w}
        try:
            with _warnings_lock, warnings.catch_warnings(action="ignore"):
                return -float(self.scorer(estimator, _Features(len(y)), y, **keywords))
        except Exception as error:
            raise InputError(
                f"The scorer {self.name} failed on {len(y):,} rows ({type(error).__name__}: {error}). It gets an "
                "estimator with only predict, predict_proba and decision_function, and any weights as "
                "sample_weight. Correct it, or use another loss."
            ) from error
