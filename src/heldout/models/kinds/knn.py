"""k-nearest neighbors: the weighted mean response or class proportions of the neighbors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import POSITION, Block
from heldout.data.dataset import Dataset
from heldout.design.knots import get_knot_variables
from heldout.errors import InputError
from heldout.messages import format_count
from heldout.models.adapters.features import FeatureEncoder, OffsetTransform, check_feature_matrix
from heldout.models.base import (
    CrossFit,
    Failure,
    Fit,
    FitWarning,
    Model,
    ModelTags,
    Setting,
    check_flag,
    validate_tuning_values,
)
from heldout.models.refit import declining
from heldout.numerics import Array
from heldout.numerics.neighbors.sums import NeighborExclusion, NeighborIndex, NeighborSums
from heldout.splits import FoldAssignment

DEFAULT_K_VALUES = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 75, 100)
_MIN_VARIANCE_FRACTION = 1e-4  # downdating is inexact if a column retains less variance than this
_MAX_FOLD_FRACTION = 0.25


@dataclass(frozen=True, eq=False)
class KNNFit(Fit):
    """A neighbor index over the training rows, with one candidate for each of `k_values`."""

    features: FeatureEncoder
    target: OffsetTransform
    neighbors: NeighborIndex
    values: Array  # (values, rows): the weight, then w·y, or w for each class
    k_values: Array
    class_count: int

    @cached_property
    def sums(self) -> Array:
        return self.neighbors.sum_by_point(self.values)

    @property
    def _clipped_k_values(self) -> Array:
        return self.k_values.clip(max=self.values.shape[1])

    def predict(self, block: Block, exclusion: NeighborExclusion | None = None) -> Array:
        def compute_means(neighborhood: NeighborSums, _: Array) -> Array:
            total = neighborhood.total
            return np.moveaxis(total[2:] / total[1], 0, -1)

        x, position_hint = self.features(block), block.columns.get(POSITION)
        predictions = self.neighbors.query(
            x, self.sums, self._clipped_k_values, compute_means, exclusion, position_hint
        )
        predictions = predictions.swapaxes(0, 1) if self.class_count > 2 else predictions[..., 0].T
        predictions = np.ascontiguousarray(
            predictions.clip(0, 1) if self.target.power is None else predictions
        )
        return self.target.restore_offset(predictions, block)

    def propagate_noise(self, block: Block, variances: Array) -> tuple[Array, Array]:
        """Return Σⱼ Sᵢⱼ²·variancesⱼ and Sᵢᵢ for the training rows, where ŷ = Sy. Each has shape (candidates, rows)."""
        w = self.values[0]
        scales = (
            self.target.restore_offset(np.ones(len(block)), block)
            if self.target.power
            else np.ones(len(block))
        )
        if (scales != 1).any():
            raise InputError("The exact split needs a model without a multiplicative offset. Remove it.")

        def compute_smoother_terms(neighborhood: NeighborSums, row_indices: Array) -> Array:
            weight, tie_weight = neighborhood.total[1], neighborhood.tie_weight
            self_weight = (
                np.where(neighborhood.closer[0] > 0, 1, tie_weight) * block.weights[row_indices, None]
            )
            variance = (neighborhood.closer[2] + tie_weight**2 * neighborhood.tied[2]) / weight**2
            return np.stack([variance, self_weight / weight], axis=-1)

        sums = self.neighbors.sum_by_point(np.array([w, w * w * variances]))
        variance, self_weights = self.neighbors.query(
            self.features(block), sums, self._clipped_k_values, compute_smoother_terms
        ).T
        return variance, self_weights

    @property
    def failures(self) -> Mapping[int, Failure]:
        return _get_k_failures(self.k_values, self.values.shape[1])

    @property
    def warnings(self) -> Sequence[FitWarning]:
        return self.features.warnings


def _get_k_failures(k_values: Array, row_count: int) -> dict[int, Failure]:
    """Return an "undefined" failure for each k above `row_count`."""
    failure = Failure(
        "undefined", f"k exceeds the {format_count(row_count, 'training row')}. Use a smaller k."
    )
    return dict.fromkeys(np.flatnonzero(k_values > row_count).tolist(), failure)


def _center_columns(x: Array, w: Array) -> Array:
    shifted = x - x[0]  # shift by an observed value first, so a constant column is exactly zero
    return shifted - w @ shifted / w.sum()


@dataclass(frozen=True)
class KNN(Model):
    """k-nearest neighbors by Euclidean distance.

    Parameters
    ----------
    formula : str, optional
        The response and predictors. With ``(X, y)`` data, it defaults to every column.
    k : int or iterable of int, optional
        The neighbor counts to compare. The default is 1 up to 100, and at most a third of the rows.
    standardize : bool, default True
        Whether to divide each column by its standard deviation in the training rows.

    Examples
    --------
    >>> import heldout as ho
    >>> table = {"x": list(range(30)), "y": [x + x % 3 for x in range(30)]}
    >>> ho.compare(KNN("y ~ x", k=[3, 15]), table, cv=3).best.label
    'knn(k=3): y ~ x'
    """

    k: int | Iterable[int] | None = None
    standardize: bool = True

    tags = ModelTags(accepts_streaming=False, expensive=True)

    def settle(self, dataset: Dataset) -> Self:
        check_feature_matrix(dataset, "kNN")
        check_flag(self.standardize, "standardize")
        default_k_values = [k for k in DEFAULT_K_VALUES if k <= max(1, dataset.row_count // 3)]
        return replace(
            self,
            k=validate_tuning_values(
                default_k_values if self.k is None else self.k, "k", minimum=1, integer=True
            ),
        )

    @property
    def _k_values(self) -> Array:
        return np.array(self.k)

    def settings(self, dataset: Dataset) -> list[Setting]:
        return [Setting((("k", k),), -k) for k in self._k_values.tolist()]

    def fit(self, dataset: Dataset) -> KNNFit:
        block, class_count = dataset.gather(), len(dataset.schema.classes)
        features, target = FeatureEncoder.learn(dataset, block), OffsetTransform.from_dataset(dataset)
        x, (y, w) = features(block), target.remove_offset(block)
        std = np.sqrt(block.weights @ np.square(_center_columns(x, block.weights)) / block.weights.sum())
        scale = (std > 0) / (np.where(std > 0, std, 1) if self.standardize else 1.0)
        values = np.vstack([np.ones(len(y)), y == np.arange(class_count)[:, None] if class_count > 2 else y])
        values = values if w is None else values * w
        k_values = self._k_values.clip(max=len(y) + 1).astype(np.intp)
        return KNNFit(features, target, NeighborIndex.from_rows(x, scale), values, k_values, class_count)

    def shortcut(self, dataset: Dataset, folds: FoldAssignment) -> CrossFit | None:
        """Search all rows once, and re-rank each row's neighbors under its fold's training scales."""
        block = dataset.gather()
        fold_ids = folds.assign(block).astype(np.intp)
        fold_sizes = np.bincount(fold_ids, minlength=folds.fold_count)
        if (
            folds.forward
            or get_knot_variables(dataset.formula)
            or fold_sizes.max() > _MAX_FOLD_FRACTION * len(block)
        ):
            return None
        cache_key = KNN, self._k_values.tobytes(), self.standardize
        if cache_key not in dataset.cache:  # one search serves every repeat, and the training error
            fit = self.fit(dataset)
            dataset.cache[cache_key] = replace(
                fit, neighbors=fit.neighbors.precompute_candidates(int(fit.k_values.max()))
            )
        full_fit = dataset.cache[cache_key]
        variance_ratios, is_inexact = _compute_variance_ratios(
            full_fit.features(block), block.weights, fold_ids, folds.fold_count
        )
        variance_ratios[is_inexact | (not self.standardize)] = 1
        fold_sums = _FoldPointSums.from_fit(full_fit, fold_ids, folds.fold_count)

        def predict(block: Block) -> Array:
            row_folds = folds.assign(block).astype(np.intp)
            return clipped_fit.predict(
                block,
                NeighborExclusion(
                    lambda row_indices, points: fold_sums(row_folds[row_indices], points),
                    variance_ratios[row_folds],
                ),
            )

        min_training_rows = len(block) - int(fold_sizes.max())
        clipped_fit = replace(full_fit, k_values=full_fit.k_values.clip(max=min_training_rows))
        shortcut = CrossFit(
            predict,
            failures=_get_k_failures(full_fit.k_values, min_training_rows),
            warnings=full_fit.warnings,
            fit=full_fit,
        )
        return declining(shortcut, self, dataset, folds, np.flatnonzero(is_inexact).tolist())


def _compute_variance_ratios(x: Array, w: Array, fold_ids: Array, fold_count: int) -> tuple[Array, Array]:
    """Return each column's variance divided by its variance without each fold, and a mask of the inexact folds."""
    centered = _center_columns(x, w)
    remaining_weight = w.sum() - np.bincount(fold_ids, w, fold_count)[:, None]
    sums, square_sums = (
        np.array([np.bincount(fold_ids, w * column, fold_count) for column in powers.T]).T
        for powers in (centered, np.square(centered))
    )
    total = square_sums.sum(axis=0)
    remaining_fraction = np.where(
        total > 0,
        (total - square_sums - sums**2 / remaining_weight) / np.where(total > 0, total, 1),
        remaining_weight / w.sum(),
    )
    is_inexact = ~(remaining_fraction > _MIN_VARIANCE_FRACTION).all(axis=1) | (
        remaining_weight[:, 0] < _MIN_VARIANCE_FRACTION * w.sum()
    )
    return remaining_weight / w.sum() / np.where(is_inexact[:, None], 1, remaining_fraction), is_inexact


@dataclass(frozen=True, eq=False)
class _FoldPointSums:
    """The sums over each fold's rows at each distinct point."""

    pairs: Array  # point * fold_count + fold_id, ascending
    sums: Array  # with a last column of zeros, for the pairs that have no rows
    fold_count: int
    fold_bits: Array  # a bit mask of the folds at each point

    @staticmethod
    def from_fit(fit: KNNFit, fold_ids: Array, fold_count: int) -> "_FoldPointSums":
        pairs, index = np.unique(fit.neighbors.row_to_point * fold_count + fold_ids, return_inverse=True)
        sums = np.array(
            [np.bincount(index, values, len(pairs) + 1) for values in [None, *fit.values]], dtype=float
        )
        fold_bits = np.zeros(len(fit.neighbors.points), np.int64)
        np.bitwise_or.at(fold_bits, pairs // fold_count, _get_fold_bit(pairs % fold_count))
        return _FoldPointSums(pairs, sums, fold_count, fold_bits)

    def __call__(self, fold_ids: Array, points: Array) -> Array:
        # The bit mask avoids a binary search for most points.
        cells = np.flatnonzero(self.fold_bits.take(points) & _get_fold_bit(fold_ids)[:, None])
        pair_keys = points.take(cells) * self.fold_count + fold_ids.take(cells // points.shape[1])
        pair_indices, columns = self.pairs.searchsorted(pair_keys), np.full(points.shape, -1)
        columns.put(
            cells, np.where(self.pairs.take(pair_indices, mode="clip") == pair_keys, pair_indices, -1)
        )
        return self.sums.take(columns, axis=1)


def _get_fold_bit(fold_ids: Array) -> Array:
    return 1 << (fold_ids % 64)
