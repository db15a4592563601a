"""Summarize each predictor on the training rows, and build the terms that it can take part in."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from heldout.caching import cached_property
from heldout.data.block import Block
from heldout.data.column_layout import MAX_RANDOM_EFFECT_LEVELS
from heldout.data.dataset import Dataset
from heldout.formula.smooths import RandomEffectBasis
from heldout.formula.variables import Basis, Term, TrainingSummary, Variable
from heldout.models.auto.bases import LearnedBasis, build_curve_basis, build_margin_basis, build_value_basis
from heldout.models.base import FitWarning
from heldout.numerics import Array
from heldout.numerics.splines import select_knots

CONSTANT_WARNING = "auto left out {}: constant in the training rows."
IDENTIFIER_WARNING = (
    "auto left out {}: nearly every row has its own value, as in an identifier. To use such a column of numbers, "
    "name it in the formula."
)
LEVELS_WARNING = "auto left out {}: too many levels beside the other factors. Merge the rare levels."

_QUANTILE_COUNT = 721
_MAX_VALUE_COUNT, _MIN_ROWS_PER_VALUE = 3_000, 5
_BIN_COUNT, _PAIR_BIN_COUNT = 128, 32
_MIN_RANK_CORRELATION = 0.95  # a normal column has 0.98 with its ranks, and an exponential one 0.87
_MIN_IDENTIFIER_ROWS = 10
MAX_DENSE_LEVELS = 1_500  # of all factors but the largest, whose block of the Hessian is diagonal
_IDENTIFIER_NAME = re.compile(r"(?i:(?<![a-z])(u?id|key|no|number|serial)(?![a-z]))|^ID|[a-z]I[dD]$")


class BinnedValues(NamedTuple):
    """The bin of each training row, and for a number the mean of each bin."""

    codes: Array
    size: int
    means: Array | None = None

    def tabulate(self, basis: Basis) -> Array | None:
        """Return the columns of `basis` at each bin, or None if they are the bins' indicators."""
        if not isinstance(basis, LearnedBasis) or basis.is_binned:
            return None
        assert basis.transform is not None and self.means is not None
        return basis.transform(self.means).T


@dataclass(frozen=True, eq=False)
class Predictor:
    """A plain variable of the formula with its training values."""

    variable: Variable
    values: Array
    level_count: int  # 0 for a number

    _main_terms: dict[int, Term] = field(default_factory=dict, init=False)  # by knot count

    @cached_property
    def _value_counts(self) -> tuple[Array, Array]:
        return np.unique(self.values, return_counts=True)

    @property
    def distinct_count(self) -> int:
        return len(self._value_counts[0])

    @cached_property
    def quantiles(self) -> Array:
        """Evenly spaced order statistics, from the minimum to the maximum."""
        (values, counts), row_count = self._value_counts, len(self.values)
        ranks = np.linspace(0, row_count - 1, min(row_count, _QUANTILE_COUNT)).astype(np.intp)
        return values[counts.cumsum().searchsorted(ranks, "right")]

    @cached_property
    def common_values(self) -> Array:
        """The values that get an effect of their own. A number has none unless its values recur."""
        (values, counts), row_count = self._value_counts, len(self.values)
        has_repeats = 2 < len(values) <= row_count / _MIN_ROWS_PER_VALUE and not self.level_count
        is_common = counts * _MAX_VALUE_COUNT >= row_count
        return values[is_common & has_repeats & (2 * counts[is_common].sum() > row_count)]

    @cached_property
    def is_skewed(self) -> bool:
        ranks = self.quantiles.searchsorted(self.quantiles) + self.quantiles.searchsorted(
            self.quantiles, "right"
        )
        return bool(np.corrcoef(ranks, self.quantiles)[0, 1] < _MIN_RANK_CORRELATION)

    @cached_property
    def bins(self) -> BinnedValues:
        """The bins on which a term of this predictor alone is screened."""
        if self.level_count:
            return BinnedValues(self.values, self.level_count)
        centers = self.common_values if len(self.common_values) > 2 else self._select_knots(_BIN_COUNT)
        codes = build_value_basis(centers).learn(TrainingSummary())(self.values)
        return _average_bins(codes.astype(np.uint16), self.values)

    @cached_property
    def pair_bins(self) -> BinnedValues:
        """The coarser bins on which its interactions are screened."""
        codes, size, means = self.bins
        if means is None or size <= _PAIR_BIN_COUNT:
            return self.bins
        coarse_codes = self._select_knots(_PAIR_BIN_COUNT)[:-1].searchsorted(means)
        return _average_bins(
            np.unique(coarse_codes, return_inverse=True)[1].astype(np.uint8)[codes], self.values
        )

    def build_main_term(self, knot_count: int) -> Term:
        """Return a factor's random effect, or a number's smooth, which is a line if it has two knots."""
        if self.level_count:
            return self._build_term(f"re({self.variable.label})", RandomEffectBasis())
        if knot_count not in self._main_terms:
            knots = self._select_knots(knot_count, favors_tails=knot_count > 2 and self.is_skewed)
            label = self.variable.label
            basis = build_curve_basis(self.quantiles, knots, is_skewed=len(knots) > 2 and self.is_skewed)
            self._main_terms[knot_count] = self._build_term(f"s({label})" if basis.size > 1 else label, basis)
        return self._main_terms[knot_count]

    def build_value_term(self) -> Term:
        return self._build_term(f"re({self.variable.label})", build_value_basis(self.common_values))

    def build_margin(self, knot_count: int) -> Basis:
        """Return this predictor's side of an interaction."""
        if self.level_count:
            return RandomEffectBasis()
        return build_margin_basis(self.quantiles, self._select_knots(knot_count), is_skewed=self.is_skewed)

    def _select_knots(self, count: int, *, favors_tails: bool = False) -> Array:
        """Return up to `count` quantiles: evenly spaced, or with `favors_tails` at Chebyshev's probabilities."""
        quantiles = self.quantiles
        if len(values := np.unique(quantiles) if count > 2 else quantiles[[0, -1]]) <= count:
            return values
        if favors_tails:
            probabilities = np.sin(np.linspace(0, np.pi / 2, len(quantiles))) ** 2
            quantiles = quantiles[(probabilities * (len(quantiles) - 1)).round().astype(np.intp)]
        return np.array(select_knots(quantiles.tolist(), count))

    def _build_term(self, label: str, basis: Basis) -> Term:
        return (replace(self.variable, label=label, basis=basis, term_label=label),)


def build_pair_term(predictors: Sequence[Predictor], margins: Sequence[Basis]) -> Term:
    """Return the interaction whose columns are the products of the `margins` of two `predictors`."""
    label = f"ti({', '.join(predictor.variable.label for predictor in predictors)})"
    return tuple(
        replace(
            predictor.variable, label=f"{label}[{predictor.variable.label}]", basis=basis, term_label=label
        )
        for predictor, basis in zip(predictors, margins, strict=True)
    )


def is_plain_term(term: Term) -> bool:
    """Return whether `term` is a column or a row-wise expression, whose form the search chooses."""
    return len(term) == 1 and term[0].is_plain


def find_predictors(
    dataset: Dataset, named_columns: Collection[str]
) -> tuple[list[Predictor], list[FitWarning]]:
    """Return the usable predictors among the plain terms, and a warning for each of the others.

    A number that is in `named_columns`, or is the only term, is never taken for an identifier.
    """
    block, schema, terms = dataset.gather(), dataset.schema, dataset.formula.terms
    predictors, warnings = [], []
    expanded_inputs = {
        variable.input.expression for variable in dataset.formula.variables if not variable.is_plain
    }
    for (variable,) in filter(is_plain_term, terms):
        if variable.input.expression in expanded_inputs:  # the formula has chosen its form
            continue
        predictor = Predictor(variable, block[variable.key], len(schema.levels.get(variable.key, ())))
        is_exempt = (
            len(terms) == 1
            or variable.key in schema.date_keys
            or set(variable.input.names) <= set(named_columns)
        )
        if predictor.distinct_count < 2:
            warnings.append(FitWarning(CONSTANT_WARNING, variable.label))
        elif (predictor.level_count or not is_exempt) and _is_identifier(predictor, block):
            warnings.append(FitWarning(IDENTIFIER_WARNING, variable.label))
        else:
            predictors.append(predictor)
    while oversized := _find_oversized_factor(predictors):
        predictors.remove(oversized)
        warnings.append(FitWarning(LEVELS_WARNING, oversized.variable.label))
    return predictors, warnings


def _is_identifier(predictor: Predictor, block: Block) -> bool:
    """Return whether it has labels that hardly repeat, row numbers, or distinct integers and a name like `id`."""
    values = predictor.values
    if len(values) < _MIN_IDENTIFIER_ROWS:
        return False
    if predictor.level_count:
        return predictor.distinct_count > 0.9 * len(values)
    if predictor.distinct_count < len(values) or (values % 1).any():
        return False
    is_row_number = any(np.array_equal(values, block.input_index + first) for first in (0, 1))
    return is_row_number or bool(_IDENTIFIER_NAME.search(predictor.variable.label))


def _find_oversized_factor(predictors: Sequence[Predictor]) -> Predictor | None:
    """Return a factor to leave out if the Hessian would be too large. Factors of two levels count as numbers."""
    factors = sorted((p for p in predictors if p.level_count > 2), key=lambda factor: -factor.level_count)
    if factors and factors[0].level_count > MAX_RANDOM_EFFECT_LEVELS:
        return factors[0]
    return factors[1] if sum(factor.level_count for factor in factors[1:]) > MAX_DENSE_LEVELS else None


def _average_bins(codes: Array, values: Array) -> BinnedValues:
    counts = np.bincount(codes)
    return BinnedValues(codes, len(counts), np.bincount(codes, values) / counts)
