"""Learning curves: score the same test rows with fits on increasing fractions of the training rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.diagnostics.run import ComparisonRun, cache_diagnostic, make_subsample_mask
from heldout.evaluation.evaluate import evaluate_split
from heldout.inference.intervals import compute_t_quantile
from heldout.models.base import Fit, Model, ModelTags, Setting
from heldout.numerics import Array
from heldout.splits import FoldAssignment, KFold, LeaveOneOut

TRAIN_FRACTIONS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1.0)
_MIN_TRAIN_SIZE = 5
_MAX_LOO_FOLD_COUNT = 60  # above this count, 10-fold replaces leave-one-out


class LearningCurve(NamedTuple):
    """Test error against training size. Undefined errors are NaN."""

    labels: tuple[str, ...]
    train_sizes: Array  # the mean number of training rows
    errors: Array  # (candidates, sizes)
    margins: Array  # margin of error of the paired difference from the largest size
    split: str  # description of the split


@dataclass(frozen=True)
class SubsampledModel(Model):
    """A model fitted on a seeded `fraction` of its training rows or groups."""

    inner: Model = field(kw_only=True)
    fraction: float = 1.0

    @property
    def tags(self) -> ModelTags:
        return self.inner.tags

    def settings(self, dataset: Dataset) -> list[Setting]:
        return self.inner.settings(dataset)

    def fit(self, dataset: Dataset) -> Fit:
        in_subsample = _make_subsample_filter(dataset, self.fraction)
        return self.inner.fit(dataset.transform_blocks(lambda block: block.take(in_subsample(block))))


def _make_subsample_filter(dataset: Dataset, fraction: float) -> Callable[[Block], Array]:
    unit_count, seed = int(dataset.strata.sum()), dataset.seed
    return lambda block: make_subsample_mask(block.unit_index, unit_count, seed, fraction)


@cache_diagnostic
def compute_learning_curve(run: ComparisonRun) -> LearningCurve:
    """Refit the best candidate and its rival on each training fraction, under the comparison's split."""
    evaluation, dataset, split = run.evaluation, run.setup.dataset, run.evaluation.split
    if isinstance(split, LeaveOneOut):
        unit_count = int(dataset.strata.sum())
        is_affordable = unit_count <= _MAX_LOO_FOLD_COUNT and str(split) == "loo"
        split = LeaveOneOut() if is_affordable else KFold(min(10, unit_count))
    fold_assignments = [] if split is None else dataset.assign_folds(split)
    sizes = {
        fraction: row_counts.mean()
        for fraction in TRAIN_FRACTIONS
        if (row_counts := _count_training_rows(dataset, fraction, fold_assignments)).min() >= _MIN_TRAIN_SIZE
        or fraction == 1
    }
    fit_indices = run.get_fit_indices(run.leaders)
    groups = {index: evaluation.candidate_groups[index] for index, _ in fit_indices}
    subsampled_groups = [
        replace(group, model=SubsampledModel(inner=group.model, fraction=fraction))
        for group in groups.values()
        for fraction in sizes
    ]
    if split is None:
        curve = evaluate_split(subsampled_groups, dataset, evaluation.dataset)
    else:
        curve = evaluate_split(subsampled_groups, dataset, split, with_details=False)
    indices = np.array(
        [
            [
                curve.candidate_indices.index(
                    (list(groups).index(group_index) * len(sizes) + step, setting_index)
                )
                for step in range(len(sizes))
            ]
            for group_index, setting_index in fit_indices
        ]
    )
    t = compute_t_quantile(run.ranking.level, curve.distribution.degrees_of_freedom)
    margins = t * curve.distribution.compute_difference_se(indices, indices[:, -1:])
    margins[:, -1] = 0
    return LearningCurve(
        tuple(candidate.label for candidate in run.leaders),
        np.array(list(sizes.values())),
        dataset.schema.scale.to_value(curve.errors[indices]),
        abs(dataset.schema.scale.slope) * margins,
        "the test set" if split is None else split.describe(fold_assignments),
    )


def _count_training_rows(dataset: Dataset, fraction: float, fold_assignments: list[FoldAssignment]) -> Array:
    """Count the subsampled training rows of each fold."""
    in_subsample = _make_subsample_filter(dataset, fraction)

    def count_by_fold(folds: FoldAssignment, block: Block) -> Array:
        return np.bincount(folds.assign(block)[in_subsample(block)], minlength=folds.fold_count)

    if not fold_assignments:
        return np.array([dataset.reduce(lambda block: in_subsample(block).sum())])
    return np.concatenate(
        [
            folds.sum_training_folds(dataset.reduce(partial(count_by_fold, folds)))[folds.test_folds]
            for folds in fold_assignments
        ]
    )
