"""A formula with fitted bases, which converts a block to a design matrix."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

from heldout.data.block import Block
from heldout.data.column_layout import ColumnLayout, TermSpan
from heldout.data.dataset import Dataset
from heldout.design.knots import Knots, fit_knots, get_knot_variables
from heldout.errors import InputError
from heldout.formula.variables import Term, TrainingSummary, Transform, Variable, get_term_label
from heldout.numerics import Array
from heldout.numerics.grouping import sum_by_group
from heldout.numerics.linalg.factorization import ROUNDING_TOL, compute_r_factor, compute_whitening
from heldout.numerics.linalg.matrix import CodedColumns, DesignMatrix, multiply_columnwise
from heldout.numerics.polynomials import PolynomialTransform, ValueSketch
from heldout.numerics.splines import SplineTransform

LevelWeights: TypeAlias = dict[Variable, Array]  # each factor's weight by level, along the last axis


@dataclass(frozen=True, eq=False)
class Design:
    """A column layout with fitted bases.

    Numeric columns are centered by `shift` and transformed by `whitening`; neither changes the model.
    """

    layout: ColumnLayout
    transforms: Mapping[Variable, Transform]  # the learned bases
    dense_column_count: int
    knots: Knots = ()
    shift: Array | None = None
    whitening: Array | None = None  # upper triangular, over the intercept and the numeric columns
    # As `whitening` on the training rows, but by the same collinear columns whatever the order of the terms.
    canonical_whitening: Array | None = None
    distinct_counts: Mapping[Variable, int] = field(default_factory=dict)  # capped at a few hundred
    centers: Mapping[Term, Array] = field(default_factory=dict)  # the training means of each smooth's columns

    @staticmethod
    def learn(
        dataset: Dataset, knots: Knots | None = None, *, raw: bool = False, penalized: bool = False
    ) -> "Design":
        """Fit the formula's bases on `dataset`.

        With `raw`, columns are as written (poly gives x, x², ...), as penalties and distances require. Only a
        caller that applies the penalties of `s`, `te` and `re` terms may pass `penalized`.
        """
        if dataset.layout.penalized_spans and not penalized:
            raise InputError(
                f"{get_term_label(dataset.layout.penalized_spans[0].term)} is a penalized term, which only Linear "
                "and GLM can fit, because its penalty is chosen by their likelihood. In another model, use the "
                "column itself, or ns(x, 4) for a spline."
            )
        layout, transforms, distinct_counts = dataset.layout, dict[Variable, Transform](), {}
        sample = dataset.source.sample()
        interacting = {variable for term in dataset.formula.terms if len(term) > 1 for variable in term}
        sketched = [
            variable for variable in dataset.formula.variables if variable.basis.needs_distinct_values
        ]
        keys = list(dict.fromkeys(variable.key for variable in sketched))
        tasks: list[Callable[[], Any]] = [partial(_get_sketch, dataset, key) for key in keys]
        tasks.append(lambda: fit_knots(dataset) if knots is None else knots)
        *sketches, learnt_knots = dataset.source.map_sharing_passes(operator.call, tasks, 1)
        for variable in dataset.formula.variables:
            basis, is_centerable = variable.basis, variable in layout.centerable_variables
            if basis.needs_distinct_values:
                sketch = sketches[keys.index(variable.key)]
                distinct_counts[variable] = len(sketch.values)
                if basis.quantile_probabilities is None:
                    transforms[variable] = basis.learn(TrainingSummary((), sketch, raw, is_centerable))
            elif (
                variable in interacting
                and variable.is_plain
                and is_centerable
                and not raw
                and variable not in layout.factors
            ):
                median = np.median(sample[variable.key], keepdims=True)
                transforms[variable] = PolynomialTransform(median, np.zeros(1), np.ones(1))
        dense_column_count = layout.choose_dense_column_count(dataset.row_count)
        design = Design(layout, transforms, dense_column_count, distinct_counts=distinct_counts)
        design = design.with_knots(learnt_knots)
        can_center = dataset.formula.intercept if raw else layout.constant_term is not None
        return design.center(sample, raw) if can_center else design

    def center(self, sample: Block, raw: bool) -> "Design":
        """Return a centered design if some column of `sample` is far from zero. Centering costs a copy."""
        if not raw and all(
            len(span.term) == 1 and span.term[0] in self.transforms
            for span in self.layout.spans.values()
            if not span.factors
        ):
            return self  # bases are near zero by construction, and `whiten` corrects any that are not
        x = self._build_numeric_columns(sample.take(slice(0, None, 1 + len(sample) // 256)), {})
        mean = x.mean(axis=0)
        is_off_center = 5 * mean**2 > 4 * np.einsum("ij,ij->j", x, x) / len(x)
        # Shift by an observed value, so that a constant column becomes exactly zero.
        nearest = x[np.abs(x - mean).argmin(axis=0), np.arange(x.shape[1])] if is_off_center.any() else None
        if nearest is not None:  # a smooth has its `centers`
            nearest[self.layout.penalized_mask[1 : 1 + len(nearest)]] = 0
        return replace(self, shift=nearest)

    def with_knots(self, knots: Knots) -> "Design":
        """Return a copy of the design that uses `knots`."""
        if knots == self.knots:
            return self
        pairs = zip(get_knot_variables(self.layout.formula), knots, strict=True)
        transforms = {
            variable: variable.basis.learn(TrainingSummary(quantiles)) for variable, quantiles in pairs
        }
        return replace(self, transforms={**self.transforms, **transforms}, knots=knots)

    def whiten(self, dataset: Dataset) -> "Design":
        """Return a design whose numeric columns are orthonormal on `dataset`, by merging per-block QR factors."""
        first = 1 if self.layout.constant_term is None else 0

        def factorize_block(block: Block) -> Array:
            x = np.column_stack(
                [np.ones(len(block)), self.get_matrix(block).dense[:, : self.layout.numeric_column_count]]
            )
            return compute_r_factor(x[:, first:] * np.sqrt(block.weights)[:, None])

        upper = dataset.reduce(factorize_block, compute_r_factor, self.dense_column_count)
        floor = np.zeros(upper.shape[1])
        if self.shift is not None:
            floor[1:] = ROUNDING_TOL * np.abs(self.shift * upper[0, 0])
        transform = np.eye(1 + self.layout.numeric_column_count)
        transform[first:, first:] = compute_whitening(upper, floor)
        transform[0, 0] = 1
        if transform.diagonal().all():
            return replace(self, whitening=transform)
        order = self.layout.sort_canonically(np.arange(first, len(transform))) - first
        inverse = compute_whitening(compute_r_factor(upper[:, order]), floor[order])
        if np.count_nonzero(inverse.diagonal()) != np.count_nonzero(transform.diagonal()[first:]):
            return replace(self, whitening=transform)  # the rank is a matter of rounding
        canonical = transform.copy()
        canonical[order + first, 1:] = (
            inverse @ (upper[:, order] @ inverse).T @ (upper @ transform[first:, 1:])
        )
        is_same = np.array_equal(inverse.diagonal() != 0, transform.diagonal()[order + first] != 0)
        return replace(self, whitening=transform, canonical_whitening=None if is_same else canonical)

    def get_matrix(self, block: Block) -> DesignMatrix:
        """Return the design matrix of `block`. The block caches the last one, so that a pass builds it once."""
        design, matrix = block.cache.get("design", (None, None))
        if design is not self:
            matrix = self._build_matrix(block)
            block.cache["design"] = self, matrix
        return matrix

    def compute_eta(self, block: Block, values: Array) -> Array:
        """Return Xβ for every β along the last axis of `values`: (..., rows)."""
        if not self.layout.penalized_spans or values.size > self.layout.column_count:
            return self.get_matrix(block).matvec(values)
        # Smooths make the matrix wide, and one β does without it.
        beta, eta = values.ravel(), np.zeros(len(block))
        for span in self.layout.spans.values():
            eta += self.compute_term(span, block, beta)
        eta += beta[0] if self.shift is None else beta[0] - beta[1 : 1 + len(self.shift)] @ self.shift
        return eta.reshape(*values.shape[:-1], -1)

    def compute_term(self, span: TermSpan, block: Block, beta: Array) -> Array:
        """Return what `span` adds to each row's linear predictor, apart from the constant of `shift`."""
        table = beta[span.start : span.stop].reshape(-1, span.cell_count)
        if span.factors:
            by_row = table.take(self.compute_cell_codes(span, block), axis=1)
            return (
                np.einsum("ji,ji->i", by_row, self.multiply_columns(span, block))
                if span.numeric
                else by_row[0]
            )
        center = self.centers[span.term] @ table[:, 0] if span.term in self.centers else 0.0
        if len(span.term) == 1 and isinstance(spline := self.transforms.get(span.term[0]), SplineTransform):
            return spline.evaluate_combination(table[:, 0], block[span.term[0].key]) - center
        if len(span.term) == 2:
            first, second = (self.transform_variable(variable, block) for variable in span.term)
            return np.einsum("ji,ji->i", first, table.reshape(span.shape) @ second) - center
        return table[:, 0] @ self.multiply_columns(span, block)

    def _build_matrix(self, block: Block) -> DesignMatrix:
        values: dict[Variable, Array] = {}
        dense = self._build_numeric_columns(block, values)
        if self.shift is not None:
            dense = dense - self.shift
        transform = self.whitening if self.canonical_whitening is None else self.canonical_whitening
        if transform is not None:
            dense = (np.dot(transform[1:, 1:].T, dense.T) + transform[:1, 1:].T).T
        codes = {variable: self.encode_factor(variable, block) for variable in self.layout.factors}
        coded_terms = []
        for span in (span for span in self.layout.spans.values() if span.factors):
            cell = self.compute_cell_codes(span, block, codes)
            scales = list(self.multiply_columns(span, block, values)) if span.numeric else [None]
            coded_terms += [
                CodedColumns(cell, scale, span.start + i * span.cell_count, span.cell_count)
                for i, scale in enumerate(scales)
            ]
        dense_terms = [
            coded for coded in coded_terms if coded.start + coded.size <= 1 + self.dense_column_count
        ]
        if dense_terms:
            expanded = np.empty((dense_terms[-1].start + dense_terms[-1].size - 1, len(block)))
            expanded[: dense.shape[1]] = dense.T
            for coded in dense_terms:
                columns = expanded[coded.start - 1 : coded.start - 1 + coded.size]
                np.equal(coded.codes, np.arange(coded.size)[:, None], out=columns, casting="unsafe")
                if coded.values is not None:
                    columns *= coded.values
            dense = expanded.T
        return DesignMatrix(dense, tuple(coded_terms[len(dense_terms) :]))

    def compute_cell_codes(
        self, span: TermSpan, block: Block, codes: Mapping[Variable, Array] | None = None
    ) -> Array:
        """Return each row's combination of the factors of `span`. `codes` saves encoding them again."""
        codes = codes or {variable: self.encode_factor(variable, block) for variable in span.factors}
        cell_codes = codes[span.factors[0]]
        for variable in span.factors[1:]:
            cell_codes = cell_codes * self.layout.factors[variable] + codes[variable]
        return cell_codes

    def sum_by_cell(self, block: Block, z: Array, fold_ids: Array, fold_count: int) -> Array:
        """Compute Xᵀz per fold, for the intercept and indicator columns only: (fold_count, columns)."""
        if self.layout.factors and 2 * len(nonzero := (z != 0).nonzero()[0]) < len(z):
            block, z, fold_ids = block.take_lazily(nonzero), z[nonzero], fold_ids[nonzero]
        codes = {variable: self.encode_factor(variable, block) for variable in self.layout.factors}
        totals = np.zeros((fold_count, self.layout.column_count))
        totals[:, 0] = sum_by_group(z[None], None, fold_ids, fold_count)[0]
        for span in (span for span in self.layout.spans.values() if not span.numeric):
            cells = fold_ids.astype(np.intp) * span.cell_count + self.compute_cell_codes(span, block, codes)
            sums = np.bincount(cells, z, fold_count * span.cell_count)
            totals[:, span.start : span.stop] = sums.reshape(fold_count, -1)
        return totals

    def _build_numeric_columns(self, block: Block, values: dict[Variable, Array]) -> Array:
        keys = self.layout.plain_keys
        if keys is not None and not self.transforms:
            return block.stack_columns(keys)
        spans = [span for span in self.layout.spans.values() if not span.factors]
        columns = [self.multiply_columns(span, block, values) for span in spans]
        return (columns[0] if len(spans) == 1 else np.concatenate([np.empty((0, len(block))), *columns])).T

    def transform_variable(self, variable: Variable, block: Block) -> Array:
        """Return the basis columns of a numeric `variable`: (columns, rows)."""
        x = block[variable.key]
        return self.transforms[variable](x) if variable in self.transforms else x[None]

    def multiply_columns(
        self, span: TermSpan, block: Block, values: dict[Variable, Array] | None = None
    ) -> Array:
        """Compute every product of one column from each numeric variable of the term: (columns, rows)."""
        values = {} if values is None else values
        for variable in span.numeric:
            if variable not in values:
                values[variable] = self.transform_variable(variable, block)
        columns = multiply_columnwise(values[variable] for variable in span.numeric)
        return columns - self.centers[span.term][:, None] if span.term in self.centers else columns

    def encode_factor(self, factor: Variable, block: Block) -> Array:
        """Return the level code of `factor` for each row."""
        if factor.basis.is_binned:
            return self.transforms[factor](block[factor.key])
        codes = block[factor.key].astype(np.intp)
        return codes % self.layout.factors[factor] if self.layout.extra_level_count else codes

    def compute_offset(self, block: Block) -> Array | None:
        """Return the sum of the formula's offsets, or None if it has none."""
        offsets = [block[offset.key] for offset in self.layout.formula.offsets]
        return reduce(np.add, offsets) if offsets else None

    def sum_level_weights(
        self, block: Block, fold_ids: Array | None = None, fold_count: int = 1
    ) -> LevelWeights:
        """Compute the total weight of each factor's levels per fold: (fold_count, levels)."""
        weights = {}
        for variable, level_count in self.layout.factors.items():
            cells = self.encode_factor(variable, block)
            if fold_ids is not None:
                cells = fold_ids.astype(np.intp) * level_count + cells
            sums = np.bincount(cells, block.w, fold_count * level_count)
            weights[variable] = sums.reshape(fold_count, level_count).astype(float)
        return weights

    def describe_rank_deficiency(self, degree: int | None = None) -> str | None:
        """Return a message if a basis has too few distinct input values, or else None.

        `degree` truncates the polynomial of a degree path.
        """
        formula = self.layout.formula
        for variable, count in self.distinct_counts.items():
            size = degree if degree is not None and (variable,) == formula.terms[-1] else variable.basis.size
            if count < size + formula.intercept:
                return (
                    f"it needs {size + formula.intercept} distinct values of {variable.input.label}, and the "
                    f"training rows have {count}. Use a lower {variable.basis.size_parameter}."
                )
        return None


def _get_sketch(dataset: Dataset, key: str) -> ValueSketch:
    if (ValueSketch, key) not in dataset.cache:
        dataset.cache[ValueSketch, key] = dataset.select_predictors([key]).reduce(
            lambda block: ValueSketch.from_values(block[key]), ValueSketch.merge
        )
    return dataset.cache[ValueSketch, key]
