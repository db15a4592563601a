"""Reduce all candidates' predictions to additive sums in one pass over the rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.dataset import Dataset, Schema
from heldout.data.fold_ids import sort_by_fold
from heldout.inference.classification import compute_confusion_matrix
from heldout.inference.moments import GroupSums, Moments
from heldout.losses import CLASS_LOSSES, Loss, resolve_loss
from heldout.models.base import CrossFit, Fit, Output
from heldout.numerics import Array
from heldout.numerics.blocks import add_summaries
from heldout.numerics.grouping import sum_by_group
from heldout.splits import FoldAssignment

MAX_FOLD_ERROR_COUNT = 1_000


@dataclass(frozen=True, eq=False)
class HeldOutPredictions:
    """Every model's held-out predictions under one fold assignment."""

    folds: FoldAssignment
    cross_fits: Sequence[CrossFit]

    def get_scored_mask(self, block: Block) -> Array | None:
        """Return a mask of the rows that every model predicts, or None if that is all rows."""
        masks = [cross_fit.scored_mask(block) for cross_fit in self.cross_fits if cross_fit.scored_mask]
        if self.folds.forward:
            masks.append(self.folds.is_scored(self.folds.assign(block)))
        return np.logical_and.reduce(masks) if masks else None

    @property
    def is_partial(self) -> bool:
        """Whether some rows may go unscored."""
        return self.folds.forward or any(cross_fit.scored_mask for cross_fit in self.cross_fits)

    @property
    def has_fold_errors(self) -> bool:
        """Whether there are few enough folds to report an error for each."""
        return not self.folds.by_row and self.folds.fold_count <= MAX_FOLD_ERROR_COUNT

    def predict(self, block: Block) -> Array:
        return np.concatenate([cross_fit.predict(block) for cross_fit in self.cross_fits])

    def has_output(self, output: Output) -> bool:
        return any(output in model.outputs for model in self.cross_fits)

    def predict_output(self, output: Output, block: Block) -> Array:
        """Return `output` from the models that have it, and probabilities from the others."""
        return np.concatenate([model.outputs.get(output, model.predict)(block) for model in self.cross_fits])


class ResponseMoments(NamedTuple):
    """Σw, Σw·d and Σw·d², where d is the response minus a fixed center."""

    weight: float
    first: float
    second: float

    @staticmethod
    def from_block(block: Block, center: float) -> "ResponseMoments":
        w, centered = block.weights, block.y - center
        return ResponseMoments(w.sum(), np.dot(w, centered), np.dot(w * centered, centered))

    @property
    def tss(self) -> float:
        total = float(self.second - self.first**2 / self.weight)
        return total if total > 1e-13 * self.second else 0.0  # a constant y leaves only rounding error


class TrainingSums(NamedTuple):
    """The training losses and response moments, additive across blocks."""

    by_fit: dict[str, tuple[Array, ...]]  # Σ w·loss for each fit's candidates, by the loss's name
    response: ResponseMoments

    def get_loss_sums(self, name: str) -> Array | None:
        """Return every candidate's Σ w·loss for the loss `name`, or None if it was not computed."""
        return np.concatenate(self.by_fit[name]) if name in self.by_fit else None

    @property
    def errors(self) -> Array:
        return np.concatenate(self.by_fit["main"]) / self.weight

    def merge_precomputed(self, precomputed: Sequence[Array | None]) -> "TrainingSums":
        """Return a copy with the `precomputed` sums interleaved with the computed ones, in fit order."""

        def merge_sums(computed: Iterator[Array]) -> tuple[Array, ...]:
            return tuple(next(computed) if sums is None else sums for sums in precomputed)

        return self._replace(
            by_fit={name: merge_sums(iter(computed)) for name, computed in self.by_fit.items()}
        )

    @property
    def weight(self) -> float:
        return float(self.response.weight)

    @property
    def tss(self) -> float:
        return self.response.tss


class HeldOutScores(NamedTuple):
    """The sums over held-out rows, additive across blocks."""

    row_count: int = 0
    moments: Moments | None = None
    group_sums: GroupSums | None = None
    secondary_losses: dict[str, Array] | None = None  # Σ w·loss by loss name
    fold_sums: dict[int, Array] | None = None  # by repeat: each fold's Σ w·loss per candidate, then its Σw
    confusion: Array | None = None
    floored_count: int = 0  # of the predictions that are scored at the floor
    auc_inputs: dict[int, list[tuple[Array, ...]]] | None = None  # y, w, predictions and fold IDs
    non_finite: dict[int, "NonFiniteRows"] | None = None
    response: ResponseMoments | None = None  # over the scored rows; None if all rows are scored
    totals: Array | None = None  # each candidate's Σ w·prediction, then Σ w·y; None for three or more classes
    negative_count: int = 0  # of the losses; only a user's own loss can be negative
    # The rest are set only for a metric, which is computed after the sums.
    errors: Array | None = None  # if they are not the means of `moments`
    fold_errors: Array | None = None  # (candidates, folds), if they do not follow from `fold_sums`
    covariance: "ScoreCovariance | None" = None  # if it does not follow from `moments`


class ScoreCovariance(NamedTuple):
    """The covariance of the candidates' errors under an opaque scorer."""

    matrix: Array
    degrees_of_freedom: int


class NonFiniteRows(NamedTuple):
    """The number of rows with a non-finite loss, and the first few input indices of each block."""

    row_count: int
    input_indices: list[int]


@dataclass(frozen=True, eq=False)
class BlockScorer:
    """Compute the training sums and held-out scores of a block."""

    schema: Schema
    repeats: Sequence[HeldOutPredictions]
    fits: Sequence[Fit]  # on all rows, for the training error
    candidate_count: int
    center: float
    group_count: int  # 0 without groups
    with_auc: bool  # retain the predictions for the AUC

    @cached_property
    def secondary_losses(self) -> list[Loss]:
        family = self.schema.family
        names = CLASS_LOSSES if family.power is None else ("mse",)
        losses = (
            resolve_loss(name, family, has_classes=False, threshold=self.schema.threshold) for name in names
        )
        return [
            loss for loss in losses if loss.name != self.schema.loss.name or not self.schema.loss.built_in
        ]

    def __call__(self, block: Block) -> tuple[TrainingSums, HeldOutScores]:
        if len(self.repeats) == 1 and not self.repeats[0].folds.forward:
            block = self._arrange_block(0, block, None)[0]  # so that both errors share a design
        return self.score_training(block), self.score_held_out(block)

    def score_training(self, block: Block) -> TrainingSums:
        """Sum the training losses of `block`."""
        family, w = self.schema.family, block.weights
        losses = {"main": self.schema.loss}
        for name in ("mse", "deviance") if family.power else ("mse",) if family.power == 0 else ("deviance",):
            losses[name] = resolve_loss(name, family, has_classes=False)
        main_name = self.schema.loss.name if self.schema.loss.built_in else None
        fitted = [fit.predict(block) for fit in self.fits]
        classes = [
            fit.outputs["classes"](block) if "classes" in fit.outputs else probabilities
            for fit, probabilities in zip(self.fits, fitted, strict=True)
        ]
        sums = {
            key: tuple(
                np.dot(loss(block.y, predictions), w)
                for predictions in (classes if loss.uses_classes else fitted)
            )
            for key, loss in losses.items()
            if key != main_name
        }
        if main_name in losses:
            sums[main_name] = sums["main"]
        return TrainingSums(sums, ResponseMoments.from_block(block, self.center))

    def score_held_out(self, block: Block) -> HeldOutScores:
        """Score the held-out predictions of `block`, averaging each row's loss over repeats first."""
        if not self.repeats:
            return HeldOutScores()
        masks = [predictions.get_scored_mask(block) for predictions in self.repeats]
        if len(masks) == 1:
            block = self._arrange_block(0, block, masks[0])[0]
            scores, u = self._score_repeat(0, block, block.w) if len(block) else (HeldOutScores(), None)
            return scores if u is None else self._add_unit_sums(scores, block, u)
        score_counts = np.sum([np.ones(len(block)) if mask is None else mask for mask in masks], axis=0)
        scores, total = HeldOutScores(), None
        for repeat, mask in enumerate(masks):
            scored_block, row_indices = self._arrange_block(repeat, block, mask)
            if len(scored_block):
                repeat_scores, u = self._score_repeat(
                    repeat,
                    scored_block,
                    scored_block.weights
                    / (score_counts if row_indices is None else score_counts[row_indices]),
                )
                total = add_summaries(total, _scatter_losses(u, row_indices, len(block)))
                scores = add_summaries(scores, repeat_scores)
        if total is None:
            return scores
        if not score_counts.all():
            block = block.take(score_counts > 0)
            total = total[:, score_counts > 0]
            score_counts = score_counts[score_counts > 0]
        return self._add_unit_sums(scores, block, total / score_counts)

    def _arrange_block(
        self, repeat: int, block: Block, scored_mask: Array | None
    ) -> tuple[Block, Array | None]:
        """Return the scored rows in the fastest order to predict, and their indices, or None if unchanged."""
        predictions = self.repeats[repeat]
        if predictions.has_fold_errors and self.candidate_count > 2 * len(
            predictions.cross_fits
        ):  # else sorting costs more than it saves
            return sort_by_fold(block, predictions.folds.assign, scored_mask)
        return (
            (block, None)
            if scored_mask is None
            else (block.take_lazily(row_indices := scored_mask.nonzero()[0]), row_indices)
        )

    def _score_repeat(
        self, repeat: int, block: Block, repeat_weights: Array | None
    ) -> tuple[HeldOutScores, Array]:
        """Return the sums that need the predictions of `repeat`, and each row's weighted loss."""
        folds, predictions = self.repeats[repeat].folds, self.repeats[repeat].predict(block)
        held_out, is_classification = self.repeats[repeat], self.schema.family.power is None
        classes = held_out.predict_output("classes", block) if held_out.has_output("classes") else predictions
        has_scores = self.with_auc and held_out.has_output("scores")
        ranks = held_out.predict_output("scores", block) if has_scores else predictions

        def compute_losses(loss: Loss) -> Array:
            return loss(block.y, classes if loss.uses_classes else predictions)

        u = compute_losses(self.schema.loss)
        if block.w is not None:
            u *= block.w
        repeat_weights = np.ones(len(block)) if repeat_weights is None else repeat_weights
        has_fold_errors = self.repeats[repeat].has_fold_errors
        fold_ids = folds.assign(block) if has_fold_errors else np.zeros(len(block), np.int8)
        is_floored = self.schema.find_floored(block.y, predictions)
        scores = HeldOutScores(
            floored_count=0 if is_floored is None else int(is_floored.sum()),
            secondary_losses={
                loss.name: np.dot(compute_losses(loss), repeat_weights) for loss in self.secondary_losses
            },
            fold_sums={repeat: sum_by_group(u, block.w, fold_ids, folds.fold_count)}
            if has_fold_errors
            else None,
            confusion=compute_confusion_matrix(self.schema, block.y, repeat_weights, classes)
            if is_classification
            else None,
            totals=None
            if predictions.ndim > 2
            else np.append(predictions @ repeat_weights, block.y @ repeat_weights),
            auc_inputs={repeat: [(block.y, block.weights, ranks, fold_ids)]} if self.with_auc else None,
        )
        return scores, u

    def _add_unit_sums(self, scores: HeldOutScores, block: Block, u: Array) -> HeldOutScores:
        """Add to `scores` the moments or group sums of the weighted losses `u`, and any non-finite rows."""
        if self.group_count:
            scores = scores._replace(
                group_sums=GroupSums.from_losses(u, block.weights, block.unit_index, self.group_count)
            )
        else:
            scores = scores._replace(moments=Moments.from_losses(u, block.w))
        non_finite = {}
        for candidate in np.flatnonzero(
            ~np.isfinite(scores.moments.mean if scores.moments else u.sum(axis=1))
        ):
            input_indices = np.sort(block.input_index[~np.isfinite(u[candidate])])
            non_finite[int(candidate)] = NonFiniteRows(len(input_indices), input_indices[:5].tolist())
        response = (
            ResponseMoments.from_block(block, self.center)
            if all(repeat.is_partial for repeat in self.repeats)
            else None
        )
        negative_count = 0 if self.schema.loss.built_in else np.count_nonzero(u < 0)
        return scores._replace(
            row_count=len(block), non_finite=non_finite, response=response, negative_count=int(negative_count)
        )


def _scatter_losses(u: Array, row_indices: Array | None, row_count: int) -> Array:
    """Scatter `u` to `row_indices` among `row_count` rows, with zero for unscored rows."""
    if row_indices is None:
        return u
    inverse = np.full(row_count, len(row_indices))
    inverse[row_indices] = np.arange(len(row_indices))
    return (u if len(row_indices) == row_count else np.pad(u, [(0, 0), (0, 1)])).take(
        inverse, axis=1, mode="clip"
    )


def reduce_losses(
    dataset: Dataset,
    repeats: Sequence[HeldOutPredictions],
    fits: Sequence[Fit],
    candidate_count: int,
    *,
    with_auc: bool = False,
) -> tuple[TrainingSums, HeldOutScores]:
    """Compute the training sums of `fits` and the held-out scores of `repeats` in one pass over `dataset`."""
    group_count = int(dataset.strata.sum()) if dataset.grouped else 0
    loss = dataset.schema.loss
    is_squared_error = dataset.schema.family.power == 0 and loss.built_in and loss.name in ("mse", "deviance")
    precomputed = [fit.compute_rss() if is_squared_error else None for fit in fits]
    predictors = [fit for fit, sums in zip(fits, precomputed, strict=True) if sums is None]
    scorer = BlockScorer(
        dataset.schema,
        repeats,
        predictors,
        candidate_count,
        float(dataset.source.sample().y[0]),
        group_count,
        with_auc,
    )
    width = 3 * candidate_count * max(
        1, len(dataset.schema.classes) - 1
    ) + dataset.layout.choose_dense_column_count(dataset.row_count)
    training, scores = dataset.reduce(scorer, column_count=width)
    if scores.group_sums:
        scores = scores._replace(moments=scores.group_sums.compute_moments(), group_sums=None)
    return training.merge_precomputed(precomputed), scores
