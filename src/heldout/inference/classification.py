"""A classifier's confusion matrix and AUC."""

import numpy as np

from heldout.data.dataset import Schema
from heldout.losses import predict_class
from heldout.numerics import Array
from heldout.numerics.grouping import iter_groups


def compute_confusion_matrix(schema: Schema, y: Array, w: Array, predictions: Array) -> Array:
    """Return total weights indexed by [candidate, actual, predicted]. A proportion counts towards both classes."""
    if schema.family.name == "binomial":
        actual = np.array([w - w * y, w * y])
        positive = np.dot(predict_class(predictions, schema.threshold).astype(float), actual.T)
        return np.stack([actual.sum(axis=1) - positive, positive], axis=-1)
    class_count = len(schema.classes)
    cells = y.astype(np.intp) * class_count + predict_class(predictions, None)
    return np.array(
        [np.bincount(candidate_cells, w, class_count * class_count) for candidate_cells in cells]
    ).reshape(-1, class_count, class_count)


def sum_by_score(scores: Array, *amounts: Array) -> Array:
    """Sum each of `amounts` by distinct score, in ascending order of score."""
    order = scores.argsort()
    sorted_scores = scores[order]
    starts = np.flatnonzero(np.concatenate([[True], sorted_scores[1:] != sorted_scores[:-1]]))
    return np.array([np.add.reduceat(amount[order], starts) for amount in amounts])


def compute_auc(y: Array, w: Array, scores: Array) -> float:
    """Compute the probability that a positive row outscores a negative one, ties counting half; NaN for one class."""
    # Casting to float32 ties scores that differ only by rounding error.
    negative, positive = sum_by_score(scores.astype(np.float32), w - w * y, w * y)
    pair_weight = negative.sum() * positive.sum()
    return float(positive @ (np.cumsum(negative) - negative / 2) / pair_weight) if pair_weight > 0 else np.nan


def compute_mean_auc(y: Array, w: Array, predictions: Array, fold_ids: Array) -> Array:
    """Compute each candidate's AUC, averaged over the folds that hold both classes.

    Pooling would compare scores from different fits, which biases the AUC downwards.
    """
    by_fold = np.array(
        [
            [compute_auc(y[row_indices], w[row_indices], scores[row_indices]) for scores in predictions]
            for _, row_indices in iter_groups(fold_ids)
        ]
    )
    usable = ~np.isnan(by_fold)
    return np.where(usable, by_fold, 0).sum(axis=0) / usable.sum(axis=0)
