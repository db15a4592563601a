"""Target encoding: a factor with many levels becomes a few numeric columns, its levels' shrunken effects."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from heldout.data.block import Block
from heldout.data.dataset import Dataset
from heldout.formula.variables import Variable
from heldout.models.adapters.features import FeatureEncoder
from heldout.models.forms.export import export_factor
from heldout.models.forms.variables import Columns, LevelScores
from heldout.models.trees.fit import get_random_state, get_unit_indices
from heldout.numerics import Array

MAX_INDICATOR_LEVELS = 8
_INNER_FOLD_COUNT = 5
_ADJUSTMENT_BIN_COUNT = 16
_MAX_SLOPE_COUNT, _MIN_SLOPE_Z = 3, 4.0
# Within these limits a score has little noise, and without cross-fitting it also identifies its level.
_MAX_IN_SAMPLE_LEVELS, _MIN_IN_SAMPLE_ROWS_PER_LEVEL = 64, 200


def find_scored_factors(dataset: Dataset) -> list[Variable]:
    """Return the main effects that are factors with more than MAX_INDICATOR_LEVELS levels in the table."""
    layout = dataset.layout
    return [
        term[0]
        for term in layout.formula.terms
        if len(term) == 1 and layout.factors.get(term[0], 0) - layout.extra_level_count > MAX_INDICATOR_LEVELS
    ]


class _RandomEffect(NamedTuple):
    """The model residual = b[code]·z + noise, where the variance of b is estimated by the method of moments."""

    codes: Array
    gradients: Array  # w·z·residual, by row
    curvatures: Array  # w·z²
    penalty: float  # the variance of the noise over that of b
    z_score: float  # the evidence that b varies
    values: Array  # the posterior mean of b

    @staticmethod
    def fit(
        codes: Array, code_count: int, residuals: Array, w: Array, z: Array | float = 1.0
    ) -> "_RandomEffect":
        gradients, curvatures = w * z * residuals, w * z * z
        squares = np.square(gradients)
        g, h, noise = (
            np.bincount(codes, row_values, code_count) for row_values in (gradients, curvatures, squares)
        )
        if not noise.any():
            return _RandomEffect(codes, gradients, curvatures, 1.0, 0.0, np.zeros(code_count))
        # These sums are over pairs of distinct rows in one level, so that one outlier is no evidence.
        covariance, pair_weight = g @ g - noise.sum(), h @ h - curvatures @ curvatures
        covariance_se = np.sqrt(2 * max(noise @ noise - squares @ squares, 1e-12 * noise @ noise))
        penalty = 100 * h.max()
        if covariance > 0 and pair_weight > 0:
            penalty = min(penalty, noise.sum() / h.sum() * pair_weight / covariance)
        return _RandomEffect(
            codes, gradients, curvatures, penalty, covariance / covariance_se, g / (h + penalty)
        )

    def cross_fit(self, inner_folds: Array) -> Array:
        """Return each row's b, estimated without the rows of its inner fold."""
        cells, shape = self.codes * _INNER_FOLD_COUNT + inner_folds, (len(self.values), _INNER_FOLD_COUNT)
        g, h = (
            np.bincount(cells, row_values, shape[0] * shape[1]).reshape(shape) @ (1 - np.eye(shape[1]))
            for row_values in (self.gradients, self.curvatures)
        )
        return (g / (h + self.penalty)).take(cells)


def _standardize(values: Array, w: Array) -> Array:
    centered = values - np.average(values, weights=w)
    return centered / (np.abs(centered).max() or 1)


def _bin_column(column: Array) -> Array:
    """Return quantile bins from 0 to _ADJUSTMENT_BIN_COUNT. Missing values sort last."""
    sample = np.sort(column[:: 1 + len(column) // 10_000])
    edges = np.unique(sample[np.arange(_ADJUSTMENT_BIN_COUNT) * len(sample) // _ADJUSTMENT_BIN_COUNT])
    return edges.searchsorted(column)


def _fit_level_effects(
    codes: Array, code_count: int, residuals: Array, w: Array, slope_columns: list[Array]
) -> Iterator[_RandomEffect]:
    """Yield the levels' intercepts, then their slopes on the columns that they clearly interact with."""
    yield (intercepts := _RandomEffect.fit(codes, code_count, residuals, w))
    residuals = residuals - intercepts.values[codes]
    slopes: list[_RandomEffect] = []
    level_weights = np.maximum(np.bincount(codes, w, code_count), 1e-300)
    for column in slope_columns:
        z = column - (np.bincount(codes, w * column, code_count) / level_weights)[codes]
        slope = _RandomEffect.fit(codes, code_count, residuals, w, np.where(np.abs(z) > 1e-9, z, 0.0))
        if slope.z_score > _MIN_SLOPE_Z:
            slopes = sorted([*slopes, slope], key=lambda effect: -effect.z_score)[:_MAX_SLOPE_COUNT]
    yield from slopes


@dataclass(frozen=True, eq=False)
class TargetEncoder:
    """The columns of `features`, followed by the `scores` of the factors that it excludes."""

    features: FeatureEncoder
    scores: Mapping[Variable, LevelScores]

    @staticmethod
    def fit_transform(
        dataset: Dataset, block: Block, y: Array, w: Array | None
    ) -> "tuple[TargetEncoder, Array]":
        """Learn from the training `block`, and return the encoder and the training matrix.

        Scores that depend much on a row's own `y` would be overfitted, so in that matrix they are cross-fitted.
        """
        features = FeatureEncoder.learn(dataset, block)
        # Each class needs a score.
        max_indicator_count = max(MAX_INDICATOR_LEVELS, len(dataset.schema.classes))
        level_counts = {
            factor: level_count
            for factor in find_scored_factors(dataset)
            if (level_count := np.count_nonzero(features.level_proportions[factor])) > max_indicator_count
        }
        features = replace(features, excluded_terms=frozenset((factor,) for factor in level_counts))
        x = features(block)
        if not level_counts:
            return TargetEncoder(features, {}), x
        w = np.ones(len(y)) if w is None else w / w.mean()
        targets = [y == label for label in np.unique(y)] if len(dataset.schema.classes) > 2 else [y]
        residuals, slope_columns = [_standardize(target, w) for target in targets], []
        for column in x.T:  # one backfitting pass, so that a level's score does not repeat the other columns
            bins = _bin_column(column)
            for residual in residuals:
                residual -= _RandomEffect.fit(bins, _ADJUSTMENT_BIN_COUNT + 1, residual, w).values[bins]
            slope_columns.append(_standardize(bins, w))
        unit_indices = get_unit_indices(block)
        unit_folds = get_random_state(dataset.seed).permutation(unit_indices.max() + 1) % _INNER_FOLD_COUNT
        scores, columns = {}, [x.T]
        for factor, level_count in level_counts.items():
            stored_factor = export_factor(features.design, factor)
            codes = stored_factor.encode(block).astype(np.intp) + 1  # 0 is a missing value
            code_count = len(features.level_proportions[factor]) + 1
            effects = [
                effect
                for residual in residuals
                for effect in _fit_level_effects(codes, code_count, residual, w, slope_columns)
            ]
            scores[factor] = LevelScores(
                stored_factor,
                np.array([effect.values[1:] for effect in effects]),
                factor.key in features.incomplete,
            )
            training_scores = scores[factor].evaluate(block)
            if level_count > min(_MAX_IN_SAMPLE_LEVELS, len(y) / _MIN_IN_SAMPLE_ROWS_PER_LEVEL):
                cross_fitted = [effect.cross_fit(unit_folds[unit_indices]) for effect in effects]
                training_scores = np.where(codes > 0, cross_fitted, training_scores)
            columns.append(training_scores)
        return TargetEncoder(features, scores), np.concatenate(columns).T

    def __call__(self, block: Block) -> Array:
        x = self.features(block)
        return (
            np.hstack([x, *(scores.evaluate(block).T for scores in self.scores.values())])
            if self.scores
            else x
        )

    def export(self) -> list[list[Columns]]:
        """Return the stored variables of each term."""
        score_terms: list[list[Columns]] = [[scores] for scores in self.scores.values()]
        return self.features.export() + score_terms
