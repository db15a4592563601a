"""Typed columns, and the type inference shared by all file formats and frames."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from heldout.caching import cached_property
from heldout.errors import InputError
from heldout.io.columns.arrays import is_text, normalize_array
from heldout.io.columns.cells import (
    MISSING_WORDS,
    EncodedText,
    FloatArray,
    Mask,
    ParseContext,
    PreEncodedText,
    flag_matches,
    format_label,
    quote_cell,
    to_mask,
)
from heldout.io.columns.dates import convert_to_days, format_dates, parse_dates, parse_iso_dates
from heldout.io.columns.numbers import parse_numbers, parse_plain_numbers
from heldout.messages import format_count, format_list
from heldout.numerics.grouping import factorize_integers

LEADING_ZEROS_NOTE = "digits with leading zeros were read as numbers. The option factors keeps codes."
_MAX_COMPARED_LEVEL_COUNT = 10_000
# Signs and decimal marks are significant: A- differs from A, and 1.5 from 15.
_PUNCTUATION = re.compile(r"[\s_'’\"!]|(?<!\d)[.,;:/]|[.,]$|(?<=[^\W\d])-(?=\w)")


@dataclass(frozen=True, eq=False)
class Column:
    """A typed column: floats with NaN for missing (dates as days since 1970), or int32 factor codes with -1."""

    values: NDArray[Any]
    kind: Literal["number", "factor", "date"]
    labels: tuple[str, ...] | NDArray[np.integer] = ()

    @cached_property
    def levels(self) -> tuple[str, ...]:
        """The level names. Integers are formatted lazily, since there may be millions of groups."""
        return self.labels if isinstance(self.labels, tuple) else tuple(map(str, self.labels.tolist()))

    def recode(self, codes: Mapping[str, int]) -> NDArray[np.int32]:
        """Return a factor's values as the `codes` of their levels, with -1 for a missing or unknown one."""
        return np.array([*(codes.get(level, -1) for level in self.levels), -1], np.int32).take(self.values)


def to_column(values: Any, name: str, *, as_factor: bool = False) -> Column:
    """Infer the type of an array, list or series. If `as_factor` is true, the result is always a factor."""
    return parse_column(values, ParseContext(name), as_factor=as_factor)


def parse_column(
    values: Any,
    context: ParseContext,
    *,
    as_factor: bool = False,
    verbatim: bool = False,
    declared_text: bool = False,
) -> Column:
    """Infer the type of `values` and convert them to a `Column`.

    `as_factor` forces a factor, and `verbatim` a factor whose levels are the unparsed cells. `declared_text`
    means that the source declares the column as text, so parsing it as numbers adds a note.
    """
    as_factor = as_factor or verbatim
    array = normalize_array(values, context)
    if isinstance(array, PreEncodedText):
        column = _parse_encoded_text(cells := array.drop_unused(), context, as_factor, verbatim)
        return _note_numeric_text(column, cells.text, context) if declared_text else column
    if isinstance(array, EncodedText):
        cells = _nullify_na_markers(array.normalize(), context).drop_unused()
        return _note_similar_levels(_build_factor_column(cells, np.arange(len(cells.text))), context)
    if isinstance(array, np.ndarray):
        return _build_numeric_column(array, context, as_factor)
    if is_text(array):
        column = _parse_text(array, context, as_factor, verbatim)
        return _note_numeric_text(column, array, context) if declared_text else column
    # Conversion to float would lose digits of an identifier.
    if pa.types.is_integer(array.type) and as_factor and array.null_count:
        cells = EncodedText.from_arrow(array)
        text = EncodedText(cells.codes, cells.text.cast(pa.string()))
        return _build_factor_column(_nullify_na_markers(text, context), cells.text)
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
        return _build_numeric_column(array.to_numpy(), context, as_factor)
    if pa.types.is_duration(array.type):
        context.notes.append("lengths of time were read as days.")
        return _build_numeric_column(convert_to_days(array), context, as_factor)
    return _build_date_column(convert_to_days(array), as_factor)


def _parse_text(text: pa.ChunkedArray, context: ParseContext, as_factor: bool, verbatim: bool) -> Column:
    has_comma_marker = any("," in marker for marker in context.options.na)  # such as -200,0
    if not as_factor and not has_comma_marker and (values := parse_plain_numbers(text, context)) is not None:
        _note_leading_zeros(text, context)
        return _build_numeric_column(values, context, as_factor)
    if not verbatim and not context.options.na and (days := parse_iso_dates(text)) is not None:
        return _build_date_column(days, as_factor)
    return _parse_encoded_text(EncodedText.from_arrow(text), context, as_factor, verbatim)


def _parse_encoded_text(cells: EncodedText, context: ParseContext, as_factor: bool, verbatim: bool) -> Column:
    """Parse `cells` as numbers, dates or booleans if possible, and otherwise as a factor."""
    cells = _nullify_na_markers(cells.normalize(), context)
    is_symbol = cells.is_missing_symbol
    is_marker = is_symbol | cells.flag_markers(MISSING_WORDS)
    unmarked = cells.nullify(is_marker)
    column = None
    is_rating = np.count_nonzero(flag_matches(cells.text, r"\*+")) > 1  # such as *, ** and *** alone
    if unmarked.is_valid.any() or not (as_factor or is_rating):
        trial_context = replace(context, notes=[])
        with suppress(*[InputError] if as_factor else []):
            column = _parse_values(unmarked, trial_context, as_factor, verbatim)
            context.notes.extend([] if verbatim else trial_context.notes)
    if column is not None:
        _note_missing_markers(cells, is_marker & ~cells.flag_markers(frozenset({"na", "nan"})), context)
        return column

    if not verbatim:
        is_symbol = is_symbol | flag_matches(cells.text, "NaN|nan")
        _note_missing_markers(cells, is_symbol, context)
        cells = cells.nullify(is_symbol)
        _note_ambiguous_labels(
            cells, is_marker & ~is_symbol & ~cells.flag_markers(frozenset({"none"})), context, as_factor
        )
    return _note_similar_levels(_build_factor_column(cells, cells.text), context)


def _parse_values(
    cells: EncodedText, context: ParseContext, as_factor: bool, verbatim: bool
) -> Column | None:
    """Parse `cells` as numbers, dates or booleans; return None for other text."""
    if not cells.is_valid.any():
        return Column(np.full(len(cells.codes), np.nan), "number")
    if (cells.flag_markers(frozenset({"true", "false"})) == cells.is_valid).all():
        booleans = cells.text if verbatim else pc.utf8_capitalize(cells.text)
        return _build_factor_column(EncodedText(cells.codes, booleans), booleans)
    if (numbers := parse_numbers(cells, context)) is not None:
        if not as_factor:
            _note_leading_zeros(cells.text, context)
            return _build_numeric_column(cells.expand_to_rows(numbers, np.nan), context, as_factor)
        cells = cells.nullify(np.isin(numbers, _parse_numeric_na_markers(context)))
        return _build_factor_column(cells if verbatim else _normalize_numeric_labels(cells, numbers), numbers)
    if (days := parse_dates(cells, context)) is not None:
        return (
            _build_factor_column(cells, days)
            if verbatim
            else _build_date_column(cells.expand_to_rows(days, np.nan), as_factor)
        )
    return None


def _build_numeric_column(values: NDArray[Any], context: ParseContext, as_factor: bool) -> Column:
    if as_factor and values.dtype.kind != "f":
        distinct, codes = factorize_integers(values)
        column = Column(codes.astype(np.int32, copy=False), "factor", distinct)
        if missing_codes := [
            column.levels.index(marker) for marker in context.options.na if marker in column.levels
        ]:
            return parse_column(pa.array(values, mask=np.isin(codes, missing_codes)), context, as_factor=True)
        return column
    if context.options.na:
        precision = values.dtype if values.dtype.kind == "f" else np.float64
        values = np.where(
            np.isin(values, np.array(_parse_numeric_na_markers(context), precision)), np.nan, values
        )
    if not as_factor:
        values = values.astype(np.float64, copy=False)
        _note_total(values, context)
        return Column(values, "number")
    codes, distinct = pd.factorize(values, sort=True)
    return Column(codes.astype(np.int32), "factor", tuple(map(format_label, distinct)))


def _build_date_column(days: FloatArray, as_factor: bool) -> Column:
    if not as_factor:
        return Column(days, "date")
    codes, distinct = pd.factorize(days)
    return _build_factor_column(EncodedText(codes, pa.array(format_dates(distinct), pa.string())), distinct)


def _build_factor_column(cells: EncodedText, sort_keys: Any) -> Column:
    """Build a factor with one level per distinct text, ordered by `sort_keys`."""
    keys = pa.table({"rank": sort_keys, "text": cells.text})
    order = pc.sort_indices(keys, [("rank", "ascending"), ("text", "ascending")]).to_numpy()
    levels = EncodedText.from_arrow(pa.chunked_array([cells.text.take(order)]))
    codes = np.empty(len(order), np.int32)
    codes[order] = levels.codes
    return Column(
        cells.expand_to_rows(codes, -1), "factor", tuple(levels.text.to_numpy(zero_copy_only=False))
    )


def _normalize_numeric_labels(cells: EncodedText, numbers: FloatArray) -> EncodedText:
    """Reformat numbers so that 1.0 and 1 are one label. Plain digits are unchanged, to preserve codes like 007."""
    is_formatted = cells.is_valid & ~flag_matches(cells.text, r"-?\d+")
    normalized = pa.array(map(format_label, numbers[is_formatted].tolist()), cells.text.type)
    return EncodedText(cells.codes, pc.replace_with_mask(cells.text, is_formatted, normalized))


def _parse_numeric_na_markers(context: ParseContext) -> list[float]:
    """Return the numeric entries of the option `na` as floats, so that -200 also matches -200.0."""
    numbers = (
        marker for marker in context.options.na if re.fullmatch(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", marker, re.I)
    )
    return [float(marker) for marker in numbers]


def _nullify_na_markers(cells: EncodedText, context: ParseContext) -> EncodedText:
    return cells.nullify(to_mask(pc.is_in(cells.text, pa.array(["", *context.options.na], cells.text.type))))


def _format_examples(cells: EncodedText, selection: Mask) -> str:
    return format_list(
        sorted({quote_cell(cell) for cell in cells.text.filter(selection).to_pylist()}), max_items=3
    )


def _note_missing_markers(cells: EncodedText, is_marker: Mask, context: ParseContext) -> None:
    if count := cells.count_rows(is_marker):
        context.notes.append(
            f"{_format_examples(cells, is_marker)} counted as missing ({format_count(count, 'cell')})."
        )


def _note_total(values: FloatArray, context: ParseContext) -> None:
    """Add a note if the last value is the sum of the others. A cheap test skips the sum for most columns."""
    if len(values) > 8 and (last := values.item(-1)) > 2 * max(values[-4:-1].tolist()) > 0:
        with np.errstate(all="ignore"):
            total = values[:-1].sum()  # several times as fast as nansum
            if abs((np.nansum(values[:-1]) if np.isnan(total) else total) / last - 1) < 1e-9:
                context.notes.append("the last row is the sum of the others. If it is a total, remove it.")


def _note_leading_zeros(text: pa.Array, context: ParseContext) -> None:
    sample = text[:1000]  # a prefix test is cheaper than compiling the pattern
    if pc.any(pc.starts_with(sample, "0")).as_py() and flag_matches(sample, r"0\d+").any():
        context.notes.append(LEADING_ZEROS_NOTE)


def _note_ambiguous_labels(
    cells: EncodedText, is_marker: Mask, context: ParseContext, as_factor: bool
) -> None:
    if is_marker.any():
        context.notes.append(
            f"{_format_examples(cells, is_marker)} stayed among the labels. The option na makes a label missing."
        )
    has_unit = flag_matches(cells.text, r"[-+]?\d[\d.,]* ?[^\d.,]\D{0,12}[23]?")
    if not as_factor and has_unit.sum() > 10 and cells.covers_half(has_unit):
        context.notes.append(
            f"cells such as {cells.text.filter(has_unit)[0].as_py()!r} were read as labels, because of the "
            "text beside the numbers. Remove it if they are amounts."
        )


def _note_numeric_text(column: Column, text: pa.Array | pa.ChunkedArray, context: ParseContext) -> Column:
    if column.kind == "number" and pc.all(pc.utf8_is_digit(text[:1000])).as_py():
        context.notes.append("text was read as numbers. If they are codes, use C() or the option factors.")
    return column


def _note_similar_levels(column: Column, context: ParseContext) -> Column:
    """Add a note on levels that differ only in case or punctuation, and return `column`."""
    if len(column.levels) <= _MAX_COMPARED_LEVEL_COUNT:
        levels_by_key = defaultdict(list)
        for level in column.levels:
            key = _PUNCTUATION.sub("", level)
            levels_by_key[unicodedata.normalize("NFKC", key).casefold()].append(level)
        if groups := [
            " / ".join(map(quote_cell, group[:4])) for group in levels_by_key.values() if group[1:]
        ]:
            context.notes.append(
                f"levels that differ only in case or punctuation were kept apart: {format_list(groups, max_items=3)}."
            )
    return column
