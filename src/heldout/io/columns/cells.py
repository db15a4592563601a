"""Dictionary-encoded text columns, so that type inference runs per distinct value instead of per row."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from heldout.errors import InputError
from heldout.io.conventions import ReadConventions
from heldout.io.options import DEFAULT_READ_OPTIONS, ReadOptions
from heldout.messages import format_count

Mask = NDArray[np.bool_]
FloatArray = NDArray[np.float64]

# Lowercase markers of a missing value. Symbols are never labels, but the word NA may mean North America.
MISSING_SYMBOLS = frozenset(
    {
        "?",
        ".",
        "<na>",
        "\\n",
        "#n/a",
        "#na",
        "#nv",
        "#div/0!",
        "#value!",
        "#ref!",
        "#num!",
        "#name?",
        "#null!",
        "#puuttuu",
        "#hiányzik",
        "#yok",
        "#není_k_dispozici",
    }
)
# Localized Excel errors match this too: #WERT!, #¿NOMBRE?, #DEEL/0! and #N/B.
EXCEL_ERROR_PATTERN = r"#(?:[^\s\da-z]{2,}0?[!?]|[^\s\da-z]/[^\s\da-z])"
MISSING_WORDS = frozenset(
    {"na", "n/a", "n.a.", "n.a", "(na)", "nan", "nat", "null", "none", "missing", "(null)"}
    # Statistical publishers' placeholders. One dash is excluded, because it may mean zero.
    | {"…", ":", "[x]", "[z]", "[c]"}
    | {symbol * length for symbol in ".*-" for length in range(1, 13)} - {"-"}
)
DASH_PATTERN = "[-−–—]"

_MAX_CACHED_VALUE_COUNT = 100
_INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\0\x1a\u00ad\u200b\u200e\u200f\u2060\ufeff"))


def normalize_text(text: str) -> str:
    """Remove invisible characters, collapse whitespace and apply Unicode NFC normalization."""
    return unicodedata.normalize("NFC", " ".join(text.translate(_INVISIBLE_CHARACTERS).split()))


def format_label(value: object) -> str:
    """Format `value` as a label. Integral floats have no decimal point, so that 1 and 1.0 are one level."""
    if isinstance(value, float | np.floating) and value.is_integer() and abs(float(value)) < 1e21:
        return str(int(value))
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def quote_cell(text: str) -> str:
    """Quote `text` for a message, truncated to 40 characters."""
    return repr(text if len(text) <= 40 else text[:40] + "...")


def to_mask(flags: pa.Array) -> Mask:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def get_first_bytes(column: pa.ChunkedArray) -> NDArray[np.uint8]:
    """Return the first byte of each text cell, or 0 only if it is empty. This is far faster than a string kernel."""
    first_bytes, start = np.zeros(len(column), np.uint8), 0
    offset_type: Any = np.int64 if pa.types.is_large_string(column.type) else np.int32
    for chunk in column.chunks:
        _, offset_buffer, data = chunk.buffers()
        if len(chunk) and data is not None and data.size:
            offsets = np.frombuffer(offset_buffer, offset_type)[chunk.offset : chunk.offset + len(chunk) + 1]
            values = np.frombuffer(data, np.uint8).take(offsets[:-1], mode="clip")
            first_bytes[start : start + len(chunk)] = np.maximum(values, 1) * (offsets[1:] > offsets[:-1])
        start += len(chunk)
    return first_bytes


def flag_matches(text: pa.Array, pattern: str) -> Mask:
    """Return a mask of the entries of `text` that fully match `pattern`.

    Results for short arrays are cached: compiling dominates their cost, and batches repeat the same labels.
    """
    if len(text) > _MAX_CACHED_VALUE_COUNT:
        return _flag_matches_uncached(text, pattern)
    cells = text.to_pylist()
    matching = _filter_matches_cached(frozenset(cells), pattern)
    return np.array([cell in matching for cell in cells], bool)


def _flag_matches_uncached(text: pa.Array, pattern: str) -> Mask:
    return to_mask(pc.match_substring_regex(text, f"^(?:{pattern})$"))


@lru_cache(512)
def _filter_matches_cached(cells: frozenset[str | None], pattern: str) -> frozenset[str | None]:
    return frozenset(compress(cells, _flag_matches_uncached(pa.array(cells, pa.string()), pattern)))


def flag_used_codes(codes: NDArray[Any], count: int) -> Mask:
    """Return a mask of the values in `range(count)` that occur in `codes`."""
    is_used = np.zeros(count + 1, bool)
    is_used[codes[:2000]] = True
    if not is_used[:-1].all():  # the first rows often contain all codes
        is_used[codes] = True
    return is_used[:-1]


@dataclass(frozen=True)
class ParseContext:
    """The inputs and notes of type inference for one column.

    `default_decimal` is the decimal mark inferred from the rest of the table, if any. Each note is a clause that
    follows "In <column>,", so that columns can share one. `date_order` resolves ambiguous dates, and
    `detected` receives the decimal mark or date order that was used.
    """

    name: str
    options: ReadOptions = DEFAULT_READ_OPTIONS
    default_decimal: str | None = "."
    format_location: Callable[[int], str] = lambda row: f"row {row + 1:,}"
    notes: list[str] = field(default_factory=list)
    date_order: str | None = None
    detected: ReadConventions = field(default_factory=ReadConventions)


@dataclass(frozen=True, eq=False)
class EncodedText:
    """Dictionary-encoded text: row i holds `text[codes[i]]`. An empty cell has code -1 or null text."""

    codes: NDArray[Any]
    text: pa.Array

    @classmethod
    def from_arrow(cls, column: pa.ChunkedArray) -> "EncodedText":
        encoded = column.dictionary_encode().combine_chunks()
        return cls(encoded.indices.fill_null(-1).to_numpy(), encoded.dictionary)

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def is_valid(self) -> Mask:
        return to_mask(self.text.is_valid())

    def normalize(self) -> "EncodedText":
        needs_normalizing = pc.match_substring_regex(self.text, "^ | $|  |[^ -~]")
        normalized = pa.array(
            [normalize_text(cell) for cell in self.text.filter(needs_normalizing).to_pylist()], self.text.type
        )
        return EncodedText(
            self.codes, pc.replace_with_mask(self.text, needs_normalizing.fill_null(False), normalized)
        )

    def flag_markers(self, markers: frozenset[str]) -> Mask:
        """Return a mask of the distinct values whose lowercase form is in `markers`."""
        return to_mask(pc.is_in(pc.utf8_lower(self.text), pa.array(markers, self.text.type)))

    @property
    def is_missing_symbol(self) -> Mask:
        """A mask of the distinct values that denote a missing value even in a column of labels."""
        return self.flag_markers(MISSING_SYMBOLS) | flag_matches(self.text, EXCEL_ERROR_PATTERN)

    def nullify(self, selection: Mask) -> "EncodedText":
        """Return a copy in which the distinct values in `selection` are null."""
        return EncodedText(self.codes, pc.if_else(selection, None, self.text)) if selection.any() else self

    def drop_unused(self) -> "EncodedText":
        """Return a copy in which the distinct values that no row uses are null."""
        return self.nullify(~flag_used_codes(self.codes, len(self.text)))

    def expand_to_rows(self, values: NDArray[Any], fill_value: float) -> NDArray[Any]:
        """Expand `values` from one per distinct value to one per row, with `fill_value` for code -1."""
        return np.append(values, np.array(fill_value, values.dtype)).take(self.codes)

    def count_rows(self, selection: Mask) -> int:
        return int(np.count_nonzero(self.expand_to_rows(selection, False))) if selection.any() else 0

    def covers_half(self, selection: Mask) -> bool:
        """Return whether the values in `selection` cover at least half of the non-empty rows."""
        return bool(selection.any()) and 2 * self.count_rows(selection) >= self.count_rows(self.is_valid)

    def describe_first(self, selection: Mask, context: ParseContext) -> str:
        """Describe the first cell in `selection` with its location, such as "'about 31' in line 32"."""
        row = int(self.expand_to_rows(selection, False).argmax())
        return f"{quote_cell(self.text[self.codes[row]].as_py())} in {context.format_location(row)}"

    def check_all_parsed(self, values: FloatArray, description: str, context: ParseContext) -> None:
        """Raise `InputError` if a non-empty cell is NaN in the parsed `values`."""
        is_unparsed = self.is_valid & np.isnan(values)
        if unparsed_count := self.count_rows(is_unparsed):
            suffix = (
                f", and {format_count(unparsed_count - 1, 'more such cell')}" if unparsed_count > 1 else ""
            )
            has_dash = (
                description.startswith("numbers")
                and (is_unparsed & flag_matches(self.text, DASH_PATTERN)).any()
            )
            remedy = "A dash may mean zero: write 0 if it does" if has_dash else "Correct it"
            example = self.describe_first(is_unparsed, context)
            raise InputError(
                f"The column {context.name} holds {description}, but also {example}{suffix}. {remedy}, "
                "give it to the option na if it means missing, or give the column to the option factors if "
                "it holds labels."
            )


class PreEncodedText(EncodedText):
    """Text stored with dictionary codes. Unlike a categorical, it declares no levels and is typed as text."""
