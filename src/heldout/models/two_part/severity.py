"""Cross-validate a severity model, which is trained on the rows with claims but must predict every row."""

from dataclasses import dataclass, field, replace

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.models.base import CrossFit, Failure, Fit, Model, ModelTags, Setting
from heldout.models.refit import (
    PrecomputedFit,
    combine_fold_fits,
    cross_validate,
    fit_or_fail,
    refit,
)
from heldout.models.two_part.datasets import TwoPartFormula
from heldout.numerics import Array
from heldout.splits import FoldAssignment, LeaveOneOut

_NO_CLAIMS = Failure("undefined", "some training rows have no claims. Use more rows, or another split.")


@dataclass(frozen=True)
class SeverityModel(Model):
    """Fits `inner` to the cost per claim, given the dataset of all rows."""

    inner: Model = field(kw_only=True)
    two_part_formula: TwoPartFormula = field(kw_only=True)

    @property
    def tags(self) -> ModelTags:
        return self.inner.tags

    def settings(self, dataset: Dataset) -> list[Setting]:
        return self.inner.settings(dataset.with_formula(self.two_part_formula.severity))

    def fit(self, dataset: Dataset) -> Fit:
        claims = self.two_part_formula.build_severity_dataset(dataset)
        if claims.row_count:
            return self.inner.fit(claims)
        candidate_count = len(self.settings(dataset))
        failures = dict.fromkeys(range(candidate_count), _NO_CLAIMS)
        return PrecomputedFit(np.zeros(1), np.full((candidate_count, 1), np.nan), failures)

    def shortcut(self, dataset: Dataset, folds: FoldAssignment) -> CrossFit | None:
        claims = self.two_part_formula.build_severity_dataset(dataset)
        if folds.by_row:
            return self._cross_validate_loo(claims) if claims.row_count > 1 else None
        fold_sizes = claims.select_predictors().reduce(
            lambda block: np.bincount(folds.assign(block), minlength=folds.fold_count)
        )
        if self.tags.expensive or not folds.sum_training_folds(fold_sizes)[folds.test_folds].all():
            return None
        # A shortcut's own predictor may be valid only on its training table, so its fits are used instead.
        inner = self.inner.shortcut(claims, folds)
        fits = {
            fold: fit
            for fold, fit in (inner.fold_fits if inner else {}).items()
            if not isinstance(getattr(fit, "inner", fit), PrecomputedFit)
        }
        full_fit = (inner and inner.fit) or fit_or_fail(self.inner, claims)
        if not folds.forward:  # holding out a fold without claims changes nothing
            fits = dict.fromkeys(np.flatnonzero(fold_sizes == 0).tolist(), full_fit) | fits
        unsolved_folds = [fold for fold in folds.test_folds if fold not in fits]
        route = (
            inner.route
            if inner and len(unsolved_folds) < np.count_nonzero(fold_sizes[folds.test_folds])
            else "refit"
        )
        fits |= refit(self, dataset, folds, unsolved_folds).fold_fits
        return replace(combine_fold_fits(folds, fits), route=route, fit=full_fit)

    def _cross_validate_loo(self, claims: Dataset) -> CrossFit:
        """Leave out each row with claims in turn. The other rows get the fit on all rows."""
        block = claims.gather()
        renumbered = claims.with_block(block)
        inner = cross_validate(self.inner, renumbered, renumbered.assign_folds(LeaveOneOut())[0])
        full_fit, get_counts = inner.fit or fit_or_fail(self.inner, renumbered), self.two_part_formula.counts
        values = np.concatenate(list(renumbered.map(inner.predict, renumbered.layout.column_count)), axis=1)
        held_out = PrecomputedFit(block.position, values)

        def predict(block: Block) -> Array:
            return np.where(get_counts(block) > 0, held_out.predict(block), full_fit.predict(block))

        return replace(inner, predict=predict, fit=full_fit, fold_fits={})
