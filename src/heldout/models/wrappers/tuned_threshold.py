"""Fit any classifier, and learn its threshold by cross-validation within the training rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset, Schema
from heldout.losses import predict_class
from heldout.metrics.base import InfluenceMetric, ScoredRows
from heldout.metrics.influence import compute_balanced_error
from heldout.models.base import Estimates, Failure, Fit, Output, Predictor
from heldout.models.refit import cross_validate
from heldout.models.wrappers.base import DelegatingFit, ModelWrapper
from heldout.numerics import Array
from heldout.splits import KFold

INNER_FOLD_COUNT = 5
MAX_THRESHOLD_COUNT = 200
_MIN_THRESHOLD = 1e-12  # a threshold on probabilities lies strictly between 0 and 1


@dataclass(frozen=True, eq=False)
class ThresholdFit(DelegatingFit):
    """A fit that predicts the positive class where a candidate's score exceeds its threshold."""

    thresholds: Array
    tuning_failures: Mapping[int, Failure]

    @property
    def failures(self) -> Mapping[int, Failure]:
        return {**self.tuning_failures, **self.inner.failures}

    def predict(self, block: Block) -> Array:
        return self.inner.predict(block)

    @property
    def outputs(self) -> Mapping[Output, Predictor]:
        return {**self.inner.outputs, "classes": self._predict_classes}

    def _predict_classes(self, block: Block) -> Array:
        scores = self.inner.outputs.get("scores", self.inner.predict)(block)
        return np.array(list(map(predict_class, scores, self.thresholds.tolist()))) + 0 * scores

    def get_estimates(self, candidate: int) -> Estimates:
        return self.inner.get_estimates(candidate)._replace(threshold=float(self.thresholds[candidate]))


@dataclass(frozen=True)
class TunedThreshold(ModelWrapper):
    """Wraps `inner` to choose each candidate's threshold from its held-out scores in each training set."""

    def transform_dataset(self, dataset: Dataset) -> Dataset:
        return dataset

    def fit(self, dataset: Dataset) -> Fit:
        fit, training = self.inner.fit(dataset), dataset.with_block(dataset.gather())
        if (unit_count := int(training.strata.sum())) < 2:
            raise ValueError("threshold='tune' needs at least two training rows or groups.")
        (folds,) = training.assign_folds(KFold(min(INNER_FOLD_COUNT, unit_count)))
        cross_fit, block = cross_validate(self.inner, training, folds), training.gather()
        scores = cross_fit.outputs.get("scores", cross_fit.predict)(block)
        thresholds = np.array([select_threshold(dataset.schema, block, values) for values in scores])
        if "scores" not in cross_fit.outputs:
            thresholds = thresholds.clip(_MIN_THRESHOLD, 1 - _MIN_THRESHOLD)
        return ThresholdFit(fit, thresholds, cross_fit.failures)


def select_threshold(schema: Schema, block: Block, scores: Array) -> float:
    """Return the threshold on `scores` with the lowest error on `block`; of equal ones, the nearest to 0.5."""
    if not len(distinct := np.unique(scores[np.isfinite(scores)])):
        return 0.5
    ends = distinct[[0, -1]] + np.abs(distinct[[0, -1]]) * [-0.5, 0.5]
    thresholds = np.concatenate([ends[:1], (distinct[1:] + distinct[:-1]) / 2, ends[1:]])
    if len(thresholds) > MAX_THRESHOLD_COUNT:
        # Half follow all rows and half the rarer class, among whose scores the optimum usually lies.
        rare_scores = scores[(block.y > 0.5) == (block.y.mean() < 0.5)]
        probabilities = np.linspace(0, 1, MAX_THRESHOLD_COUNT // 2 - 1)
        quantiles = [np.nanquantile(values, probabilities) for values in (scores, rare_scores) if len(values)]
        indices = distinct.searchsorted(np.concatenate(quantiles))
        thresholds = thresholds[np.unique([0, *indices, len(distinct)])]
    errors = np.nan_to_num(_compute_errors(schema, block, scores, thresholds), nan=np.inf)
    optimal = thresholds[errors <= errors.min() + 1e-12 * abs(errors.min())]
    return float(optimal[np.abs(optimal - 0.5).argmin()])


def _compute_errors(schema: Schema, block: Block, scores: Array, thresholds: Array) -> Array:
    """Return the error at each threshold. An objective that ignores classes gives way to balanced accuracy."""
    metric, y, w = schema.metric, block.y, block.weights
    if metric and not isinstance(metric, InfluenceMetric):
        indicators = ((scores > threshold).astype(float) for threshold in thresholds)
        return np.array([metric.compute_error(ScoredRows(y, w, scores, c, scores)) for c in indicators])
    # The other objectives depend only on the confusion matrix, which is four weighted rows.
    bins = thresholds.searchsorted(scores)
    below = np.array([np.bincount(bins, part, len(thresholds) + 1).cumsum() for part in (w - w * y, w * y)])
    weights = np.vstack([below, below[:, -1:] - below])[:, :-1].T
    y, classes = np.array([0.0, 1, 0, 1]), np.array([0.0, 0, 1, 1])
    if not metric and schema.loss.uses_classes:
        errors: Array = weights @ schema.loss(y, classes[None])[0]
        return errors
    matrices = (ScoredRows(y, counts, classes, classes, classes) for counts in weights)
    if metric and metric.uses_classes:
        return np.array(list(map(metric.compute_error, matrices)))
    return np.array([compute_balanced_error(rows, 0.5)[0] for rows in matrices])
