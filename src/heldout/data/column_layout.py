"""The column range of each term. It depends only on the formula and levels, so all folds share it.

Column 0 is the intercept, followed by the numeric terms and then the terms with a factor. Those have a column
for every cell, including base levels: treatment coding selects which columns to fit.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from heldout.caching import cached_property
from heldout.errors import InputError
from heldout.formula.terms import Formula
from heldout.formula.variables import Term, Variable, get_term_label
from heldout.messages import format_list
from heldout.numerics import Array

MAX_LEVELS = 5_000
MAX_RANDOM_EFFECT_LEVELS = 40_000
MAX_COLUMNS = 50_000
MAX_GRAM_COLUMNS = 6_000  # for models that factorize columns × columns


class TermSpan(NamedTuple):
    """A term's columns, as an array with an axis for each numeric variable and then for each factor."""

    term: Term
    numeric: Term
    factors: Term
    shape: tuple[int, ...]
    start: int
    stop: int

    @property
    def cell_count(self) -> int:
        return prod(self.shape[len(self.numeric) :])

    def get_axis(self, variable: Variable) -> int:
        """Return the negative axis index of `variable`, which is valid under any leading axes."""
        return (*self.numeric, *self.factors).index(variable) - len(self.shape)

    def get_view(self, columns: Array, last: Variable | None = None) -> Array:
        """Return a reshaped view of this term's slice of `columns`, with the axis of `last` at the end."""
        view = columns[..., self.start : self.stop].reshape(*columns.shape[:-1], *self.shape)
        return view if last is None else np.moveaxis(view, self.get_axis(last), -1)


@dataclass(frozen=True, eq=False)
class ColumnLayout:
    """The position of each term's columns in the design matrix."""

    formula: Formula
    levels: Mapping[str, tuple[str, ...]]
    extra_level_count: int = 0  # per factor, for levels that occur only in new data

    @cached_property
    def factors(self) -> dict[Variable, int]:
        """Each factor's number of levels."""
        return {
            variable: (variable.basis.size if variable.basis.is_binned else len(self.levels[variable.key]))
            + self.extra_level_count
            for variable in self.formula.variables
            if variable.basis.is_binned or variable.key in self.levels
        }

    @cached_property
    def spans(self) -> dict[Term, TermSpan]:
        """The span of each term, in column order."""
        levels, spans, start = self.factors, {}, 1

        def get_sort_key(term: Term) -> tuple[bool, int]:
            """Random effects come last, so that the widest of them makes the Hessian's last block diagonal."""
            counts = [levels[variable] - self.extra_level_count for variable in term if variable in levels]
            return len(counts) == len(term) and term[0].basis.is_penalized, prod(counts) if counts else 0

        for term in sorted(self.formula.terms, key=get_sort_key) if levels else self.formula.terms:
            factors = tuple([variable for variable in term if variable in levels]) if levels else ()
            numeric = tuple([variable for variable in term if variable not in factors]) if factors else term
            shape = tuple(
                [variable.basis.size for variable in numeric] + [levels[variable] for variable in factors]
            )
            spans[term] = TermSpan(term, numeric, factors, shape, start, start := start + prod(shape))
        return spans

    @cached_property
    def penalized_spans(self) -> list[TermSpan]:
        """The spans of the penalized terms, in formula order."""
        return [self.spans[term] for term in self.formula.terms if term[0].basis.is_penalized]

    @cached_property
    def penalized_mask(self) -> Array:
        """A mask of the columns of the penalized terms."""
        mask = np.zeros(self.column_count, bool)
        for span in self.penalized_spans:
            mask[span.start : span.stop] = True
        return mask

    @cached_property
    def canonical_spans(self) -> list[TermSpan]:
        """The spans from the coarsest to the finest, in an order that does not depend on the formula's.

        Among numeric terms the polynomial of a path comes last, since its candidates are nested.
        """

        def get_sort_key(span: TermSpan) -> tuple[int, bool, int, int, list[tuple[int, str]]]:
            is_path = bool(self.formula.degrees) and span.term == self.formula.terms[-1]
            labels = sorted((len(variable.label), variable.label) for variable in span.term)
            return span.cell_count, is_path, len(span.numeric), len(span.term), labels

        return sorted(self.spans.values(), key=get_sort_key)

    def sort_canonically(self, columns: Array) -> Array:
        """Return `columns` in the order of `canonical_spans`, after the intercept."""
        order = np.concatenate([[0], *(np.arange(span.start, span.stop) for span in self.canonical_spans)])
        return order[np.isin(order, columns)]

    @cached_property
    def column_count(self) -> int:
        return max((span.stop for span in self.spans.values()), default=1)

    @cached_property
    def numeric_column_count(self) -> int:
        """The number of columns that hold no factor. They follow the intercept."""
        return sum(span.stop - span.start for span in self.spans.values() if not span.factors)

    @cached_property
    def plain_keys(self) -> list[str] | None:
        """The keys of the numeric columns if all are untransformed inputs, or else None."""
        terms = [span.term for span in self.spans.values() if not span.factors]
        is_plain = all(len(term) == 1 and term[0].is_plain for term in terms)
        return [term[0].key for term in terms] if is_plain else None

    @cached_property
    def indicator_mask(self) -> Array:
        """A mask of the columns that hold only zeros and ones."""
        mask = np.zeros(self.column_count, bool)
        for span in self.spans.values():
            mask[span.start : span.stop] = not span.numeric
        return mask

    @cached_property
    def constant_term(self) -> Term | None:
        """The term that spans a constant column: the intercept (the empty term), a factor, or None."""
        main_effects = (
            term for term in self.formula.terms if len(term) == 1 and not term[0].basis.is_penalized
        )
        factors = (term for term in main_effects if term[0] in self.factors)
        return () if self.formula.intercept else next(factors, None)

    def get_marginal_term(self, term: Term, variable: Variable) -> Term | None:
        """Return `term` without `variable` if the model contains it. The empty term is the constant."""
        remaining = tuple(other for other in term if other != variable)
        return (
            remaining if (remaining in self.spans if remaining else self.constant_term is not None) else None
        )

    @cached_property
    def centerable_variables(self) -> set[Variable]:
        """The variables that can be shifted without changing which models the formula spans."""
        uncenterable = {
            variable
            for term in self.formula.terms
            for variable in term
            if self.get_marginal_term(term, variable) is None
        }
        return set(self.formula.variables) - uncenterable if self.constant_term is not None else set()

    @cached_property
    def contrasted_factors(self) -> dict[Term, list[Variable]]:
        """For each term, the factors whose base level is dropped because other terms span it."""
        contrasted: dict[Term, list[Variable]] = {}
        for term in self.formula.terms:
            factors = self.spans[term].factors
            if term[0].basis.is_penalized:
                contrasted[term] = []
            elif len(term) == 1 and factors:
                contrasted[term] = [] if term == self.constant_term else list(factors)
            elif factors:
                contrasted[term] = [
                    variable for variable in factors if self.get_marginal_term(term, variable) is not None
                ]
        return contrasted

    def select_columns(self, present: Mapping[Variable, Array]) -> Array:
        """Return the indices of the columns to fit, in formula order. A factor's base is its first present level."""
        if all(mask.all() for mask in present.values()):
            return self._default_columns
        return self._select_columns(present)

    @cached_property
    def _default_columns(self) -> Array:
        return self._select_columns(
            {variable: np.ones(count, bool) for variable, count in self.factors.items()}
        )

    def _select_columns(self, present: Mapping[Variable, Array]) -> Array:
        columns = [0] if self.formula.intercept else []
        for term in self.formula.terms:
            span = self.spans[term]
            if not span.factors:
                columns += range(span.start, span.stop)
                continue
            table = np.arange(span.start, span.stop).reshape(span.shape)
            for variable in span.factors:
                table = table.take(
                    np.flatnonzero(present[variable])[variable in self.contrasted_factors[term] :],
                    span.get_axis(variable),
                )
            columns += table.ravel().tolist()
        return np.array(columns, dtype=np.intp)

    def check_size(self, row_count: int, max_columns: int = MAX_COLUMNS) -> None:
        """Raise InputError if the design has too many levels or columns to fit in memory."""
        for variable, count in self.factors.items():
            max_levels = MAX_RANDOM_EFFECT_LEVELS if variable.basis.is_penalized else MAX_LEVELS
            is_identifier = count > max_levels or (row_count >= 50 and count > 0.9 * row_count)
            if is_identifier and not variable.basis.is_binned:
                examples = format_list(self.levels[variable.key], max_items=3)
                raise InputError(
                    f"{variable.input.label} has {count:,} levels ({examples}) in {row_count:,} rows, as an "
                    f"identifier would; a factor may have {max_levels:,}, and fewer than its rows. "
                    f"Leave it out, as in ~ . - {variable.input.expression}, or use it as the groups."
                )
        if self.column_count > max_columns:
            widest = max(self.spans.values(), key=lambda span: span.stop - span.start)
            raise InputError(
                f"The design has {self.column_count:,} columns, and the limit for this model is "
                f"{max_columns:,}. Its widest term, {get_term_label(widest.term)}, has "
                f"{widest.stop - widest.start:,}. Use fewer terms or levels."
            )

    def estimate_row_size(self, row_count: int) -> int:
        """Estimate how many numbers one row of the design occupies, including factor codes."""
        dense = self.choose_dense_column_count(row_count)
        return dense + sum(
            3 * (span.stop - span.start) // span.cell_count
            for span in self.spans.values()
            if span.stop > 1 + dense
        )

    def choose_dense_column_count(self, row_count: int) -> int:
        """Return how many columns to store densely instead of as codes. Dense is faster for few levels."""
        sizes = [
            span.cell_count
            for span in self.spans.values()
            if span.factors
            for _ in range((span.stop - span.start) // span.cell_count)
        ]
        if not sizes:
            return self.numeric_column_count
        widths = np.cumsum([self.numeric_column_count, *sizes])
        coded = np.arange(len(sizes), -1, -1)
        pairs = coded * (coded + 1) / 2
        # Nanoseconds per row for one set of cross-products, including amortized Python call overhead.
        cost = 0.025 * widths**2 + (1 + 0.6 * coded) * widths + 3 * pairs + 3 * coded
        return int(widths[(cost + (coded > 0) * (1e5 + 1e4 * pairs) / min(row_count, 16_000)).argmin()])
