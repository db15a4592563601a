"""The baseline model: the training mean, or the class proportions."""

from dataclasses import dataclass

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.families import LINKS, Family
from heldout.models.base import CrossFit, Estimates, Fit, Model, ModelTags
from heldout.models.forms.composite import Form
from heldout.models.forms.linear import LinearForm
from heldout.numerics import Array
from heldout.numerics.grouping import sum_by_group
from heldout.splits import FoldAssignment


@dataclass(frozen=True, eq=False)
class ConstantFit(Fit):
    """A fit that predicts `mean` for every row."""

    mean: Array
    family: Family

    def predict(self, block: Block) -> Array:
        return np.full((1, len(block), *self.mean.shape), self.mean)

    def export(self, candidate: int) -> Form:
        return LinearForm(np.array(self.mean, float, ndmin=1))

    def get_estimates(self, candidate: int) -> Estimates:
        if self.mean.ndim:
            return Estimates(len(self.mean) - 1, None, self.family)
        return Estimates(1, {"Intercept": float(LINKS[self.family.link].link(self.mean))}, self.family)


@dataclass(frozen=True)
class MeanModel(Model):
    """The intercept-only model."""

    tags = ModelTags(smooth=True)

    def fit(self, dataset: Dataset) -> Fit:
        return ConstantFit(_compute_means(_sum_by_fold(dataset, None)[0]), dataset.schema.family)

    def shortcut(self, dataset: Dataset, folds: FoldAssignment) -> CrossFit:
        sums = _sum_by_fold(dataset, None if folds.by_row else folds)
        class_count = len(dataset.schema.classes)
        full_fit = ConstantFit(_compute_means(sums.sum(axis=0)), dataset.schema.family)
        if not folds.by_row:
            means = _compute_means(folds.sum_training_folds(sums))
            scored_folds = folds.test_folds if folds.is_validation_set else ()  # for their training error
            return CrossFit(
                lambda block: means.take(folds.assign(block), axis=0)[None],
                fit=full_fit,
                fold_fits={fold: ConstantFit(means[fold], full_fit.family) for fold in scored_folds},
            )

        def predict(block: Block) -> Array:
            weight = sums[0, 0] - (1 if block.w is None else block.w)
            loo_means = (sums[0, 1:, None] - _weight_response(block, class_count)) / weight
            return loo_means.T[None] if class_count > 2 else loo_means

        return CrossFit(predict, fit=full_fit)


def _weight_response(block: Block, class_count: int) -> Array:
    """Return w·y, with one array row per class if `class_count` exceeds 2."""
    y = block.y == np.arange(class_count)[:, None] if class_count > 2 else block.y[None]
    return y if block.w is None else y * block.w


def _sum_by_fold(dataset: Dataset, folds: FoldAssignment | None) -> Array:
    """Return each fold's total weight, followed by its weighted response totals."""
    class_count = len(dataset.schema.classes)

    def kernel(block: Block) -> Array:
        if folds is None:
            return np.array(
                [
                    [
                        len(block) if block.w is None else block.w.sum(),
                        *_weight_response(block, class_count).sum(axis=1),
                    ]
                ]
            )
        *totals, weights = sum_by_group(
            _weight_response(block, class_count), block.w, folds.assign(block), folds.fold_count
        )
        return np.array([weights, *totals]).T

    return dataset.reduce(kernel)


def _compute_means(sums: Array) -> Array:
    means = sums[..., 1:] / sums[..., :1]
    return means if means.shape[-1] > 1 else means[..., 0]
