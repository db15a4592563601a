"""Parse formatted numbers such as 1,234.5, 1.234,5, $12, 10% and (3)."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.errors import InputError
from heldout.io.columns.cells import (
    DASH_PATTERN,
    EncodedText,
    FloatArray,
    Mask,
    ParseContext,
    flag_matches,
    to_mask,
)

_CURRENCY_PATTERN = r"(?:[A-Z]{1,2}\$|\p{Sc}|USD|EUR|GBP|CHF|JPY|CAD|AUD|SEK|NOK|DKK|kr\.?|zł)"
_NUMBER_PATTERN = (
    rf"^(?P<sign>[-+−–]?) ?(?P<before>{_CURRENCY_PATTERN}?) ?(?P<open>\(?)(?P<inner>[-+−–]?)"
    rf"(?P<inside>{_CURRENCY_PATTERN}?) ?"
    r"(?P<digits>[.,]?\d(?:[\d.,'’ ]*[\d.,])?(?:[eE][-+]?\d+)?|(?i:inf|infinity)|∞)"
    rf" ?(?P<unit>%|{_CURRENCY_PATTERN}|)(?P<close>[-)]?) ?(?P<after>%|{_CURRENCY_PATTERN}|)$"
)
# Excel's accounting format writes zero as a dash beside the currency symbol.
_ACCOUNTING_ZERO_PATTERN = rf"^({_CURRENCY_PATTERN}) ?{DASH_PATTERN}$|^{DASH_PATTERN} ?({_CURRENCY_PATTERN})$"


def _build_digits_pattern(decimal: str, grouping: str) -> str:
    thousands = rf"[1-9]\d{{0,2}}(?:(?:{grouping}\d{{3}})+|(?:[ '’]\d{{3}})+)"
    lakhs = rf"[1-9]\d?(?:{grouping}\d\d)+{grouping}\d{{3}}" if decimal == r"\." else thousands
    ungrouped = rf"(?:\d+(?:{decimal}\d*)?|{decimal}\d+)(?:[eE][-+]?\d+)?"
    return rf"{ungrouped}|(?:{thousands}|{lakhs})(?:{decimal}\d*)?|(?i:inf|infinity)|∞"


_DIGITS_PATTERNS = {".": _build_digits_pattern(r"\.", ","), ",": _build_digits_pattern(",", r"\.")}
_THOUSANDS_MARKS = {".": ",", ",": "."}
_OVERRIDE_HINT = "The option decimal overrides this."
_COMMA_NOTE = f"the comma was read as the decimal mark. {_OVERRIDE_HINT}"
_MIN_SAMPLED_CELL_COUNT = 500
_MARK_NAMES = {".": "point", ",": "comma"}


def parse_plain_numbers(text: pa.ChunkedArray, context: ParseContext) -> FloatArray | None:
    """Parse a column of plain numbers with the table's decimal mark and R's NA, or return None."""
    mark = context.options.decimal or context.default_decimal

    def cast_cells(cells: pa.ChunkedArray) -> FloatArray | None:
        values = _try_cast_to_float(cells, mark)
        return _try_cast_to_float(_nullify_na(cells), mark) if values is None else values

    if len(text) > _MIN_SAMPLED_CELL_COUNT and cast_cells(text[:100]) is None:  # fail fast on a sample
        return None
    values = cast_cells(text)
    if values is not None and mark == "," and _contains(text, ",") and not context.options.decimal:
        context.notes.append(_COMMA_NOTE)
    if values is not None and mark:
        context.detected.decimal_marks[context.name] = mark
    return values


def _try_cast_to_float(text: pa.ChunkedArray, mark: str | None) -> FloatArray | None:
    if mark != "." and _contains(text, "."):
        return None
    try:
        normalized = pc.replace_substring(text, ",", ".") if mark == "," else text
        return normalized.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def _nullify_na(text: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(pc.equal(text, "NA"), None, text)


def _contains(text: pa.ChunkedArray, mark: str) -> bool:
    return bool(pc.any(pc.match_substring(text, mark)).as_py())


def infer_decimal_mark(text: pa.Array) -> str | None:
    """Return the decimal mark of most unambiguous cells (2,5 but not 2,500), or None on a tie."""
    point, comma = (flag_matches(_extract_digits(text), _DIGITS_PATTERNS[mark]) for mark in ".,")
    point_excess = int(point.sum()) - int(comma.sum())
    return None if point_excess == 0 else "." if point_excess > 0 else ","


def parse_numbers(cells: EncodedText, context: ParseContext) -> FloatArray | None:
    """Return the number per distinct value, or None if under half of the cells are numbers."""
    if (values := parse_plain_numbers(cells.text, context)) is not None:
        return values
    if not cells.covers_half(
        flag_matches(cells.text, f"{_NUMBER_PATTERN}|{_ACCOUNTING_ZERO_PATTERN}")
    ):  # faster than extraction
        return None
    text = pc.replace_substring_regex(cells.text, _ACCOUNTING_ZERO_PATTERN, r"\10\2")
    parts = pc.extract_regex(text, _NUMBER_PATTERN)
    sign, prefix, open_bracket, inner_sign, inner_prefix, digits, unit, closing, suffix = parts.flatten()
    signs = pc.binary_join_element_wise(sign, open_bracket, inner_sign, closing, pa.scalar("", sign.type))
    units = pc.binary_join_element_wise(prefix, inner_prefix, unit, suffix, pa.scalar("", sign.type))
    is_valid = flag_matches(signs, r"[-+−–]?|\(\)") & flag_matches(units, f"%|{_CURRENCY_PATTERN}|")
    # In accounting, 12.50- is a debit, but 50- alone is an age band.
    if not (to_mask(pc.equal(closing, "-")) & flag_matches(digits, ".*[.,].*")).any():
        is_valid &= ~to_mask(pc.equal(closing, "-"))
    valid_by_mark = {
        mark: is_valid & flag_matches(digits, pattern) for mark, pattern in _DIGITS_PATTERNS.items()
    }
    if not cells.covers_half(valid_by_mark["."] | valid_by_mark[","]):
        return None

    mark = context.detected.decimal_marks[context.name] = _choose_decimal_mark(
        cells, digits, valid_by_mark, context
    )
    digits = pc.if_else(valid_by_mark[mark], digits, None)
    grouping = f"[{_THOUSANDS_MARKS[mark]} '’]"
    plain_digits = pc.replace_substring(pc.replace_substring_regex(digits, grouping, ""), mark, ".")
    values = pc.replace_substring(plain_digits, "∞", "inf").cast(pa.float64()).to_numpy(zero_copy_only=False)
    has_decimal_comma = mark == "," and _contains(digits, ",")
    cells.check_all_parsed(values, "numbers with decimal commas" if has_decimal_comma else "numbers", context)

    if has_decimal_comma and not context.options.decimal:
        context.notes.append(_COMMA_NOTE)
    if _contains(digits, _THOUSANDS_MARKS[mark]) and not context.options.decimal:
        context.notes.append(
            f"the {_MARK_NAMES[_THOUSANDS_MARKS[mark]]} was read as a thousands mark. {_OVERRIDE_HINT}"
        )
    if not text.equals(cells.text):
        context.notes.append("a currency sign with a dash was read as zero.")
    if to_mask(pc.equal(signs, "()")).any():
        context.notes.append("numbers in brackets were read as negative.")
    if to_mask(pc.equal(closing, "-")).any():
        context.notes.append("numbers that end in a minus were read as negative.")
    return _apply_unit(cells, np.where(flag_matches(signs, r"[-−–]|\(\)"), -values, values), units, context)


def _extract_digits(text: pa.Array) -> pa.Array:
    return pc.struct_field(pc.extract_regex(pc.utf8_trim_whitespace(text), _NUMBER_PATTERN), "digits")


def _choose_decimal_mark(
    cells: EncodedText, digits: pa.Array, valid_by_mark: dict[str, Mask], context: ParseContext
) -> str:
    """Return the decimal mark from the option `decimal`, else from the column, else from the rest of the table."""
    if context.options.decimal:
        return context.options.decimal
    point_count, comma_count = (
        cells.count_rows(valid_by_mark[mark] & ~valid_by_mark[_THOUSANDS_MARKS[mark]]) for mark in ".,"
    )
    if point_count or comma_count:
        return "." if point_count >= comma_count else ","
    is_ambiguous = valid_by_mark["."] & flag_matches(digits, ".*[.,].*")
    if context.default_decimal is None and is_ambiguous.any():
        raise InputError(
            f"The column {context.name} holds {cells.describe_first(is_ambiguous, context)}, and nothing in the table "
            'shows whether that mark is for decimals or thousands. Set the option decimal to "." or ",".'
        )
    return context.default_decimal or "."


def _apply_unit(cells: EncodedText, values: FloatArray, units: pa.Array, context: ParseContext) -> FloatArray:
    """Check that `values` share one unit, and convert percentages to fractions.

    A number without a unit is accepted among currency amounts, but among percentages 5 could be 5% or 500%.
    """
    distinct_units = [unit for unit in units.unique().to_pylist() if unit]
    if not distinct_units:
        return values
    has_unit = to_mask(pc.equal(units, distinct_units[0]))
    is_unitless = to_mask(pc.equal(units, "")) & ((values == 0) | (distinct_units[0] != "%"))
    if (is_mismatched := cells.is_valid & ~has_unit & ~is_unitless).any():
        raise InputError(
            f"The column {context.name} mixes units: {cells.describe_first(has_unit, context)} and "
            f"{cells.describe_first(is_mismatched, context)}. Write all its cells in one."
        )
    if distinct_units[0] != "%":
        context.notes.append(f"the currency sign {distinct_units[0]} was left off.")
        return values
    context.notes.append("percentages were read as fractions: 10% is 0.1.")
    return values / 100
