"""Fit any model to min(y, limit), and restore the training rows' excess as the factor Σy / Σmin(y, limit)."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.errors import InputError
from heldout.models.base import CrossFit, Estimates, Fit
from heldout.models.forms.composite import Form, multiply_forms
from heldout.models.wrappers.base import ModelWrapper, WrappedFit
from heldout.numerics import Array
from heldout.numerics.grouping import sum_by_group
from heldout.splits import FoldAssignment


@dataclass(frozen=True, eq=False)
class CappedFit(WrappedFit):
    """A fit to the capped response that predicts the full one."""

    excess_factor: float

    def predict(self, block: Block) -> Array:
        return self.inner.predict(block) * self.excess_factor

    def export(self, candidate: int) -> Form | None:
        return multiply_forms(self.inner.export(candidate), float(self.excess_factor))

    def get_estimates(self, candidate: int) -> Estimates:
        # The likelihood is that of another response, so it gives no comparable information criteria.
        estimates = self.inner.get_estimates(candidate)
        return estimates._replace(family=None, deviance=None, excess_factor=self.excess_factor)


@dataclass(frozen=True)
class _Cap:
    """Limits each row's total or, if `per_claim`, its average per unit of exposure."""

    limit: float
    per_claim: bool

    @staticmethod
    def from_dataset(dataset: Dataset) -> "_Cap":
        """A family without zeros models severity, whose exposure is the claim count."""
        assert dataset.formula.limit
        return _Cap(dataset.formula.limit, (dataset.schema.family.power or 0) >= 2)

    def cap_response(self, block: Block) -> Array:
        exposure = None if self.per_claim else block.exposure
        return np.minimum(block.y, self.limit if exposure is None else self.limit / exposure)

    def transform_block(self, block: Block) -> Block:
        return block.with_response(self.cap_response(block))

    def split_response(self, block: Block) -> Array:
        """Return each row's weighted capped response and weighted excess, of shape (2, rows)."""
        capped = self.cap_response(block)
        return np.array([capped, block.y - capped]) * block.weights

    def sum_by_fold(self, block: Block, folds: FoldAssignment | None = None) -> Array:
        """Return the sums of `split_response`, of shape (folds, 2). Without `folds`, all rows are one fold."""
        values = self.split_response(block)
        if folds is None:
            return values.sum(axis=1)[None]
        return sum_by_group(values, None, folds.assign(block), folds.fold_count)[:2].T


@dataclass(frozen=True)
class CappedResponse(ModelWrapper):
    """Wraps `inner` to fit min(y, `Formula.limit`) and predict y."""

    def transform_dataset(self, dataset: Dataset) -> Dataset:
        return dataset.transform_blocks(_Cap.from_dataset(dataset).transform_block)

    def settle(self, dataset: Dataset) -> Self:
        name, per_claim = dataset.formula.response.label, _Cap.from_dataset(dataset).per_claim
        if dataset.schema.family.power is None:
            raise InputError(f"cap needs amounts, but {name} holds classes or proportions. Remove cap.")

        def count_invalid_rows(block: Block) -> tuple[int, int]:
            exposure = block.exposure if per_claim else None
            return int((block.y < 0).sum()), 0 if exposure is None else int(np.count_nonzero(exposure % 1))

        negative_count, fractional_count = dataset.select_predictors().reduce(count_invalid_rows)
        if negative_count:
            raise InputError(
                f"cap restores the excess in proportion to {name}, which is negative in {negative_count:,} of "
                "the rows. Correct or remove them, or remove cap."
            )
        if fractional_count:
            raise InputError(
                f"In a severity model, cap limits {name} per claim, but the claim count (the exposure) is not "
                f"an integer in {fractional_count:,} of the rows. To limit each row's total, use the family "
                "tweedie:1.5."
            )
        return super().settle(dataset)

    def fit(self, dataset: Dataset) -> Fit:
        sums = dataset.select_predictors().reduce(_Cap.from_dataset(dataset).sum_by_fold)
        return CappedFit(self.inner.fit(self.transform_dataset(dataset)), float(_compute_factors(*sums[0])))

    def shortcut(self, dataset: Dataset, folds: FoldAssignment) -> CrossFit | None:
        inner = self.inner.shortcut(self.transform_dataset(dataset), folds)
        if inner is None:
            return None
        cap = _Cap.from_dataset(dataset)
        kernel = partial(cap.sum_by_fold, folds=None if folds.by_row else folds)
        sums = dataset.select_predictors().reduce(kernel)
        totals, factors = sums.sum(axis=0), _compute_factors(*folds.sum_training_folds(sums).T)

        def predict(block: Block) -> Array:
            row_factors = (
                _compute_factors(*(totals[:, None] - cap.split_response(block)))
                if folds.by_row
                else factors[folds.assign(block)]
            )
            return inner.predict(cap.transform_block(block)) * row_factors

        fold_fits = {} if folds.by_row else inner.fold_fits
        return replace(
            inner,
            predict=predict,
            fit=inner.fit and CappedFit(inner.fit, float(_compute_factors(*totals))),
            fold_fits={fold: CappedFit(fit, float(factors[fold])) for fold, fit in fold_fits.items()},
        )


def _compute_factors(capped_sums: Array, excess_sums: Array) -> Array:
    return 1 + excess_sums / np.where(capped_sums > 0, capped_sums, np.inf)
