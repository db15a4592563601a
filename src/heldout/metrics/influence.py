"""Each function returns a metric's error, and the gradient of that error in the rows' weights."""

import numpy as np

from heldout.losses import predict_class
from heldout.metrics.base import ScoredRows
from heldout.numerics import Array

_TIE_BIT_COUNT = 12  # scores that differ only in their last bits are tied


def rank_scores(scores: Array) -> Array:
    """Return the index of each score among the distinct scores, in ascending order."""
    mantissas, exponents = np.frexp(scores)
    precision = 2.0 ** (53 - _TIE_BIT_COUNT)
    return np.unique(np.ldexp(np.rint(mantissas * precision), exponents), return_inverse=True)[1]


def _compute_discordance(rows: ScoredRows, high: Array, low: Array) -> tuple[float, Array]:
    """The probability that a row drawn by w·`high` scores below one drawn by w·`low`. Ties count half."""
    ranks = rank_scores(rows.scores)
    high_totals, low_totals = np.bincount(ranks, rows.w * high), np.bincount(ranks, rows.w * low)
    high_sum, low_sum = high_totals.sum(), low_totals.sum()
    high_below = (high_totals.cumsum() - high_totals / 2) / high_sum
    low_above = 1 - (low_totals.cumsum() - low_totals / 2) / low_sum
    error = high_totals @ low_above / high_sum
    return error, high * (low_above[ranks] - error) / high_sum + low * (high_below[ranks] - error) / low_sum


def compute_auc_error(rows: ScoredRows) -> tuple[float, Array]:
    """1 − AUC. Its influence values give DeLong's variance."""
    return _compute_discordance(rows, rows.y, 1 - rows.y)


def compute_lorenz_area(rows: ScoredRows) -> tuple[float, Array]:
    """The area under the Lorenz curve of y ordered by the scores, which is (1 − Gini) / 2."""
    error, gradient = _compute_discordance(rows, rows.y, np.ones(len(rows.y)))
    return error if rows.y.min() >= 0 else np.nan, gradient


def compute_average_precision_error(rows: ScoredRows) -> tuple[float, Array]:
    """1 − Σₖ precisionₖ·(recallₖ − recallₖ₋₁), over the distinct scores in descending order."""
    ranks, y = rank_scores(-rows.scores), rows.y
    positives, flagged = np.bincount(ranks, rows.w * y), np.bincount(ranks, rows.w).cumsum()
    precisions, positive_sum = positives.cumsum() / flagged, positives.sum()
    value = positives @ precisions / positive_sum
    # A row also enters the precision at every lower threshold.
    shares = positives / flagged
    share_sums, precision_sums = (terms[::-1].cumsum()[::-1] for terms in (shares, shares * precisions))
    gradient = y * (precisions + share_sums - value)[ranks] - precision_sums[ranks]
    return 1 - value, -gradient / positive_sum


def _encode_classes(rows: ScoredRows, threshold: float) -> tuple[Array, Array]:
    """Return the actual and the predicted indicators, each (classes, rows). A proportion counts towards both."""
    if rows.classes.ndim == 1:
        is_positive = predict_class(rows.classes, threshold)
        return np.array([1 - rows.y, rows.y]), np.array([~is_positive, is_positive])
    codes = np.arange(rows.classes.shape[1])[:, None]
    return (rows.y == codes).astype(float), predict_class(rows.classes, None) == codes


def _compute_mean_ratio_error(numerators: Array, denominators: Array, w: Array) -> tuple[float, Array]:
    """1 − the mean of Σw·numerator / Σw·denominator, over the classes that have a denominator."""
    totals = denominators @ w
    if not (is_defined := totals > 0).any():
        return 1.0, np.zeros(len(w))
    numerators, denominators, totals = numerators[is_defined], denominators[is_defined], totals[is_defined]
    ratios = numerators @ w / totals
    return 1 - ratios.mean(), ((ratios / totals) @ denominators - (1 / totals) @ numerators) / len(ratios)


def compute_f1_error(rows: ScoredRows, threshold: float) -> tuple[float, Array]:
    """1 − F1: that of the positive class or, for more than two classes, the macro average."""
    actual, predicted = (values[rows.classes.ndim == 1 :] for values in _encode_classes(rows, threshold))
    return _compute_mean_ratio_error(2 * actual * predicted, actual + predicted, rows.w)


def compute_balanced_error(rows: ScoredRows, threshold: float) -> tuple[float, Array]:
    """1 − the mean recall of the classes that occur."""
    actual, predicted = _encode_classes(rows, threshold)
    return _compute_mean_ratio_error(actual * predicted, actual, rows.w)


def compute_rmse(rows: ScoredRows) -> tuple[float, Array]:
    squares, weight = np.square(rows.predictions - rows.y), rows.w.sum()
    error = np.sqrt(squares @ rows.w / weight)
    return error, (squares - error**2) / (2 * weight * (error or 1))
