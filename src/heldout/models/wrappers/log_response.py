"""Fit any model to log(y), and retransform with Duan's smearing factor: the mean of exp(residual)."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.families import GAUSSIAN
from heldout.losses import resolve_loss
from heldout.models.approximate_loo import MAX_EXACT_LOO_ROWS, refine_approximate_loo
from heldout.models.base import CrossFit, Estimates, Fit
from heldout.models.forms.composite import Form, LinkForm, multiply_forms
from heldout.models.refit import PrecomputedFit, refit
from heldout.models.term_selection import TermSelection
from heldout.models.wrappers.base import ModelWrapper, WrappedFit
from heldout.numerics import Array
from heldout.splits import FoldAssignment


@dataclass(frozen=True, eq=False)
class SmearedFit(WrappedFit):
    """A fit to log(y) that predicts on the scale of y."""

    total_weight: float
    exp_residual_sums: Array  # Σ w·exp(residual), for each candidate
    rss: Array  # on the log scale
    log_y_sum: float

    @staticmethod
    def from_log_fit(inner: Fit, log_dataset: Dataset) -> "SmearedFit":
        def kernel(block: Block) -> tuple[float, Array, Array, float]:
            residuals, w = block.y - inner.predict(block), block.weights
            return w.sum(), np.exp(residuals) @ w, np.square(residuals) @ w, block.y.sum()

        return SmearedFit(
            inner, *log_dataset.reduce(kernel, column_count=log_dataset.layout.numeric_column_count)
        )

    def predict(self, block: Block) -> Array:
        return np.exp(self.inner.predict(block)) * (self.exp_residual_sums / self.total_weight)[:, None]

    def export(self, candidate: int) -> Form | None:
        inner = self.inner.export(candidate)
        return multiply_forms(
            inner and LinkForm("log", inner), self.exp_residual_sums[candidate] / self.total_weight
        )

    @property
    def selection(self) -> TermSelection | None:
        return self.inner.selection

    def get_estimates(self, candidate: int) -> Estimates:
        inner = self.inner.get_estimates(candidate)
        family = GAUSSIAN if inner.family == GAUSSIAN else None
        return inner._replace(
            family=family,
            deviance=float(self.rss[candidate]),
            log_jacobian=-self.log_y_sum,
            smearing_factor=float(self.exp_residual_sums[candidate] / self.total_weight),
        )


@dataclass(frozen=True)
class LogResponse(ModelWrapper):
    """Wraps `inner` to fit log(y) and predict y."""

    def transform_dataset(self, dataset: Dataset) -> Dataset:
        return to_log_scale(dataset)

    def fit(self, dataset: Dataset) -> Fit:
        log_dataset = to_log_scale(dataset)
        return SmearedFit.from_log_fit(self.inner.fit(log_dataset), log_dataset)

    def shortcut(self, dataset: Dataset, folds: FoldAssignment) -> CrossFit | None:
        is_oob = folds.out_of_bag and self.tags.expensive
        if folds.by_row and dataset.row_count <= MAX_EXACT_LOO_ROWS and not is_oob:
            return None
        log_dataset = to_log_scale(dataset)
        inner = self.inner.shortcut(log_dataset, folds)
        if inner is None:
            return None
        full_fit = SmearedFit.from_log_fit(inner.fit or self.inner.fit(log_dataset), log_dataset)
        if folds.by_row or inner.scored_mask:
            return self._cross_validate_loo(dataset, folds, inner, full_fit)
        fits = [inner.fold_fits.get(fold) for fold in folds.test_folds]
        if any(fit is None or isinstance(fit, PrecomputedFit) for fit in fits):
            return None

        def kernel(block: Block) -> tuple[Array, Array]:
            w = folds.is_training(folds.assign(block), np.array(folds.test_folds)[:, None]) * block.weights
            exp_residual_sums = [
                np.exp(np.where(fold_weights > 0, block.y - inner.fold_fits[fold].predict(block), 0))
                @ fold_weights
                for fold, fold_weights in zip(folds.test_folds, w, strict=True)
            ]
            return np.array(exp_residual_sums).T, w.sum(axis=1)

        factors = np.divide(
            *log_dataset.reduce(kernel, column_count=dataset.layout.numeric_column_count + len(fits))
        )

        def predict(block: Block) -> Array:
            row_factors = factors[:, folds.assign(block) - folds.test_folds.start]
            return np.exp(inner.predict(_log_transform(block))) * row_factors

        fold_fits = {
            fold: SmearedFit(inner.fold_fits[fold], 1.0, fold_factors, np.nan * fold_factors, np.nan)
            for fold, fold_factors in zip(folds.test_folds, factors.T, strict=True)
        }
        return replace(inner, predict=predict, fit=full_fit, fold_fits=fold_fits)

    def _cross_validate_loo(
        self, dataset: Dataset, folds: FoldAssignment, inner: CrossFit, full_fit: SmearedFit
    ) -> CrossFit:
        """Approximate each row's held-out smearing factor from `full_fit`, then refine by refitting."""
        loss = dataset.schema.loss

        def predict(block: Block) -> Array:
            # Removing the row shifts the other residuals equally, so that they still sum to zero.
            log_block, w = _log_transform(block), block.weights
            residuals = log_block.y - full_fit.inner.predict(log_block)
            remaining_weight = full_fit.total_weight - w
            factor = (full_fit.exp_residual_sums[:, None] - w * np.exp(residuals)) / remaining_weight
            return np.exp(inner.predict(log_block) + w * residuals / remaining_weight) * factor

        def predict_with_risk(block: Block) -> tuple[Array, Array]:
            predictions = predict(block)
            changes = np.abs(loss(block.y, predictions) - loss(block.y, full_fit.predict(block)))
            return predictions, changes.max(axis=0) * block.weights

        approximate = replace(inner, predict=predict, fit=full_fit, fold_fits={})
        if inner.scored_mask:  # out-of-bag predictions have no equivalent refit
            return approximate
        return refine_approximate_loo(
            dataset,
            folds,
            approximate,
            predict_with_risk,
            partial(refit, self, dataset, folds),
            dataset.layout.column_count,
        )


def _log_transform(block: Block) -> Block:
    return block.with_response(np.log(block.y))


def to_log_scale(dataset: Dataset) -> Dataset:
    """Return `dataset` with log(y) as a Gaussian response."""
    schema = replace(dataset.schema, family=GAUSSIAN, loss=resolve_loss(None, GAUSSIAN, has_classes=False))
    return replace(dataset.transform_blocks(_log_transform), schema=schema)
