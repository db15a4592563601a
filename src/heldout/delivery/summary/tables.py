"""Tabulate a model's summary: its coefficients, and a base rate times one table of relativities for each term."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from msgspec.structs import replace
from scipy import special

from heldout.data.block import INPUT_INDEX, Block
from heldout.delivery.summary.records import NEW_LEVEL, ModelSummary, RatingAxis, RatingStructure, TermTotals
from heldout.errors import InputError
from heldout.io.columns.cells import format_label
from heldout.messages import format_suggestion
from heldout.models.forms.linear import LinearForm
from heldout.numerics import Array
from heldout.numerics.blocks import split_into_blocks

VALUE_COLUMNS = ("relativity", "lower", "upper", "exposure", "actual", "expected")
_ROUNDING_TOL = 1e-12  # of a log relativity
_ALIASING_TOL = 1e-7


class RelativityTable(NamedTuple):
    """One term's relativities, with a row for each combination of its axes' levels."""

    term: str
    axes: list[RatingAxis]
    base_levels: list[str]
    codes: Array  # (axes, rows): indices into their levels
    columns: dict[str, Array]  # those of `VALUE_COLUMNS`


def build_coefficient_frame(summary: ModelSummary) -> pd.DataFrame:
    """Return each coefficient's estimate, standard error, Wald interval and two-sided p-value."""
    if not summary.coefficients:
        raise InputError("This model has no coefficients. Use a linear model, a GLM, ridge or the lasso.")
    rows = [
        (record.estimate, record.se, record.degrees_of_freedom or np.inf) for record in summary.coefficients
    ]
    estimate, se, degrees_of_freedom = np.array(rows, float).T
    margin = se * special.stdtrit(degrees_of_freedom, (1 + summary.level) / 2)
    with np.errstate(all="ignore"):
        p_value = 2 * special.stdtr(degrees_of_freedom, -np.abs(estimate / se))
    frame = pd.DataFrame(
        {
            "estimate": estimate,
            "se": se,
            "lower": estimate - margin,
            "upper": estimate + margin,
            "p_value": p_value,
        },
        pd.Index([record.name for record in summary.coefficients], name="name"),
    )
    frame.attrs["note"] = summary.se_note
    return frame


def serialize_coefficients(summary: ModelSummary) -> dict[str, dict[str, float | None]] | None:
    """Return the rows of `build_coefficient_frame` by name, with None for undefined values."""
    if not summary.coefficients:
        return None
    frame = build_coefficient_frame(summary)
    return dict(frame.astype(object).where(np.isfinite(frame), None).to_dict("index"))


def format_coefficients(summary: ModelSummary, max_count: int = 40) -> list[list[str]]:
    """Return the header and rows of a coefficient table. The levels of `re` terms are only counted."""
    frame = build_coefficient_frame(summary)
    listed = frame[[not record.is_random_effect for record in summary.coefficients]][:max_count]
    rows = [["", "estimate", "SE", f"{100 * summary.level:g}% interval", "p"]]
    for name, estimate, se, lower, upper, p_value in listed.itertuples():
        cells = [
            f"{se:.3g}",
            f"{lower:.4g} to {upper:.4g}",
            f"{p_value:.3f}" if p_value >= 0.001 else "<0.001",
        ]
        rows.append(
            [name, f"{estimate:.6g}" if np.isfinite(estimate) else "-", *(cells if se > 0 else ["-"] * 3)]
        )
    rows = rows if frame.se.any() else [row[:2] for row in rows]
    omitted_count = len(frame) - len(listed)
    return rows + [[f"... and {omitted_count:,} more, in get_coefficients()"]] * bool(omitted_count)


def build_relativity_frame(summary: ModelSummary, base_levels: Mapping[str, object] | None) -> pd.DataFrame:
    """Return one row for each level of each term, with the base rate in `attrs`."""
    tariff = Tariff.from_summary(summary, base_levels)
    rows = [
        (table.term, ":".join(levels), *values)
        for table in tariff.compute_tables(summary.level)
        for codes, *values in zip(table.codes.T.tolist(), *table.columns.values(), strict=True)
        if NEW_LEVEL
        not in (levels := [axis.levels[code] for axis, code in zip(table.axes, codes, strict=True)])
    ]
    frame = pd.DataFrame(rows, columns=["term", "level", *VALUE_COLUMNS])
    frame.attrs |= {"base_rate": tariff.compute_base_rate(), "note": summary.se_note}
    return frame


@dataclass(frozen=True, eq=False)
class Tariff:
    """A rating structure with a base level on each axis."""

    rating: RatingStructure
    base_codes: Sequence[int]

    @staticmethod
    def from_summary(summary: ModelSummary, base_levels: Mapping[str, object] | None = None) -> "Tariff":
        """Take each axis's base from `base_levels`, or else the level with the most exposure."""
        if (rating := summary.rating) is None:
            raise InputError(summary.rating_note)
        if not isinstance(base_levels, Mapping | None):
            raise InputError('base_levels must map columns to levels, as in {"region": "North"}.')
        axes, totals = rating.axes, [_sum_by_level(rating, index) for index in range(len(rating.axes))]
        base_codes = [int((weight * (expected > 0)).argmax()) for weight, _, expected in totals]
        for name, level in (base_levels or {}).items():
            indices = [index for index, axis in enumerate(axes) if name in (axis.name, axis.column)]
            indices += [
                term.axis_indices[0]
                for term in rating.terms
                if term.term == name and not term.axis_indices[1:]
            ]
            if not indices:
                suggestion = format_suggestion(str(name), [axis.name for axis in axes])
                raise InputError(f"base_levels names {name}, which is not a predictor. {suggestion}")
            problem = f"base_levels gives {name} the level {(text := format_label(level))!r}"
            if not (matches := [index for index in indices if text in axes[index].levels]):
                raise InputError(
                    f"{problem}, which it lacks. {format_suggestion(text, axes[indices[0]].levels)}"
                )
            for index in matches:
                base_codes[index] = axes[index].levels.index(text)
                if not totals[index][2, base_codes[index]] > 0:
                    raise InputError(f"{problem}, whose expected total is zero. Choose another.")
        return Tariff(rating, base_codes)

    def compute_base_rate(self) -> float:
        block = self._build_block({})
        return self.rating.scale * float(
            np.exp(sum(part.eta.evaluate(block)[0, 0] for part in self.rating.parts))
        )

    def compute_tables(self, level: float | None) -> list[RelativityTable]:
        """Return each term's table, with Wald intervals at `level` if the model has a covariance."""
        parts, quantile = self.rating.parts, None
        if level is not None and all(part.covariance_root for part in parts):
            quantile = float(
                special.stdtrit(min(part.degrees_of_freedom or np.inf for part in parts), (1 + level) / 2)
            )
        return [self._compute_table(term, quantile) for term in self.rating.terms]

    def _compute_table(self, term: TermTotals, quantile: float | None) -> RelativityTable:
        axes, parts = [self.rating.axes[index] for index in term.axis_indices], self.rating.parts
        codes = np.indices(term.totals.shape[1:]).reshape(len(axes), -1)
        cells = self._build_block(dict(zip(term.axis_indices, codes, strict=True)))
        effects, unresolved_effects = np.sum(
            [self._contrast(part.eta, term, codes, np.asarray) for part in parts], 0
        )
        is_zero = np.zeros(len(effects), bool)
        for form in filter(None, (part.zero_cells for part in parts)):
            is_zero |= (
                self._select_terms(form, lambda indices: indices == {*term.axis_indices}).evaluate(cells)[0]
                > 0
            )
        exposure, actual, expected = term.totals.reshape(3, -1)
        margins = np.full(len(effects), np.nan)
        if quantile is not None:
            is_empty = (exposure == 0) & all(axis.kind in ("factor", "band") for axis in axes)
            is_estimable = ~(is_zero | is_empty) & (np.abs(effects - unresolved_effects) < _ALIASING_TOL)
            margins[is_estimable] = (
                quantile * np.sqrt(self._compute_variances(term, codes, cells))[is_estimable]
            )
        effects[np.abs(effects) < _ROUNDING_TOL] = margins[margins < _ROUNDING_TOL] = 0
        with np.errstate(over="ignore"):
            relativity, lower, upper = np.exp([effects, effects - margins, effects + margins])
        values = np.where(is_zero, 0.0, relativity), lower, upper, exposure, actual, expected
        base_levels = [self.rating.axes[index].levels[self.base_codes[index]] for index in term.axis_indices]
        return RelativityTable(
            term.term, axes, base_levels, codes, dict(zip(VALUE_COLUMNS, values, strict=True))
        )

    def _compute_variances(self, term: TermTotals, codes: Array, cells: Block) -> Array:
        variances, base = np.zeros(codes.shape[1]), self._build_block({})
        for part in self.rating.parts:
            assert part.covariance_root
            variances += self._contrast(
                part.covariance_root, term, codes, lambda roots: np.square(roots).sum(axis=0)
            )
            if part.level_variances and len(codes) == 1:
                form = self._select_terms(
                    part.level_variances, lambda indices: indices == {*term.axis_indices}
                )
                is_base = codes[0] == self.base_codes[term.axis_indices[0]]
                variances += np.where(is_base, 0, form.evaluate(cells)[0] + form.evaluate(base)[0])
        return variances

    def _contrast(
        self, form: LinearForm, term: TermTotals, codes: Array, reduce: Callable[[Array], Array]
    ) -> Array:
        """Evaluate `form` with the axes of `term` varied, less the base and the tables of subsets of those axes."""
        axis_set, signs = frozenset(term.axis_indices), dict[frozenset[int], int]()
        subsets = {
            frozenset(other.axis_indices) for other in self.rating.terms if axis_set >= {*other.axis_indices}
        }
        for subset in sorted({*subsets, frozenset()}, key=lambda subset: (-len(subset), sorted(subset))):
            signs[subset] = (subset == axis_set) - sum(
                sign for other, sign in signs.items() if subset < other
            )
        form = self._select_terms(form, axis_set.issubset)  # the other terms cancel
        width = len(form.intercept) * max([1, *(member.coefficients.shape[1] for member in form.terms)])
        results = []
        for row_slice in split_into_blocks(codes.shape[1], width, parallel=False):
            varied = dict(zip(term.axis_indices, codes[:, row_slice], strict=True))
            blocks = (self._build_block({index: varied[index] for index in subset}) for subset in signs)
            contrasts = sum(
                sign * form.evaluate(block) for sign, block in zip(signs.values(), blocks, strict=True)
            )
            results.append(reduce(np.asarray(contrasts)))
        return np.concatenate(results, axis=-1)

    def _select_terms(self, form: LinearForm, is_selected: Callable[[Collection[int]], bool]) -> LinearForm:
        """Return `form` without its intercept, and with the terms whose set of axis indices is selected."""
        indices = {key: index for index, axis in enumerate(self.rating.axes) for key in axis.inputs}
        terms = [
            term
            for term in form.terms
            if is_selected(
                {indices[getattr(variable, "input", "")] for variable in (*term.columns, *term.factors)}
            )
        ]
        return replace(form, intercept=0 * form.intercept, terms=terms)

    def _build_block(self, codes: Mapping[int, Array]) -> Block:
        """Return rows with the levels `codes` on some axes, and the base level on the others."""
        row_count = max(map(len, codes.values()), default=1)
        columns = {}
        for index, axis in enumerate(self.rating.axes):
            for key, values in axis.inputs.items():
                selected = values[codes.get(index, self.base_codes[index])].astype(
                    np.intp if axis.is_coded else float
                )
                columns[key] = np.broadcast_to(selected, row_count)
        return Block({**columns, INPUT_INDEX: np.arange(row_count)})


def _sum_by_level(rating: RatingStructure, axis_index: int) -> Array:
    term = next(term for term in rating.terms if axis_index in term.axis_indices)
    totals = np.moveaxis(term.totals, 1 + term.axis_indices.index(axis_index), 1)
    return totals.reshape(*totals.shape[:2], -1).sum(axis=2)
