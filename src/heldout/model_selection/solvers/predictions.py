"""Held-out predictions in the form that scikit-learn's scorers take: an estimator and its input."""

from collections.abc import Callable, Iterator
from copy import copy
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier

from heldout.numerics import Array


class Prediction(NamedTuple):
    """`estimator.predict(X)`, and its other methods, give what the candidate's refit would give for some rows."""

    estimator: Any
    X: Any


# From some rows of a solver's input to the predictions of the candidates that it fitted on one split.
SplitPredictor: TypeAlias = Callable[[Array], Iterator[tuple[int, Prediction]]]


class IdentityRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Its input is its prediction."""

    def predict(self, X: Array) -> Array:
        return X


class IdentityClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Its input is its class probabilities."""

    def __init__(self, classes_: Array) -> None:
        self.classes_ = classes_

    def predict_proba(self, X: Array) -> Array:
        return X.copy()

    def predict(self, X: Array) -> Array:
        return self.classes_.take(X.argmax(axis=1))


def build_link_estimator(estimator: Any, classes: Array | None, output_count: int) -> Any:
    """Return a copy of the GLM `estimator` with identity coefficients, whose input is the linear predictor."""
    link_estimator = copy(estimator)
    if is_classifier(estimator):
        link_estimator.classes_, link_estimator.coef_ = classes, np.eye(output_count)
    else:
        link_estimator._base_loss, link_estimator.coef_ = estimator._get_loss(), np.ones(1)
    link_estimator.intercept_ = 0.0
    return link_estimator
