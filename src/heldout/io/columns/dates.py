"""Parse dates in common formats to days since 1970."""

import re
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heldout.errors import InputError
from heldout.io.columns.cells import EncodedText, FloatArray, ParseContext, flag_matches

MICROSECONDS_PER_DAY = 86_400_000_000

_MONTH_NAMES = "january february march april may june july august september october november december"
MONTHS = {name[:n]: month for month, name in enumerate(_MONTH_NAMES.split(), 1) for n in (3, 4, len(name))}
_MONTH_PATTERN = f"(?:{'|'.join(MONTHS)})"
_DAY_PATTERN = r"\d\d?(?:st|nd|rd|th)?"
_DATE_PATTERN = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<day>"
    r"(?:\d{4}|\d\d?)[-/.] ?\d\d?[-/.] ?(?:\d{4}|\d\d?)"
    rf"|(?:\d{{4}}|{_DAY_PATTERN})[-/. ]*{_MONTH_PATTERN}[-/., ]*(?:\d{{4}}|\d\d)"
    rf"|{_MONTH_PATTERN}[-/. ]+(?:{_DAY_PATTERN}[-/., ]+(?:\d{{4}}|\d\d)|\d{{4}})"
    r")(?:[t ,:]+(?P<time>\d\d?[:.]\d\d.*))?$"
)
_TIME_PATTERN = re.compile(
    r"([01]?\d|2[0-3])[:.]([0-5]\d)(?:[:.]([0-5]\d(?:[.,]\d+)?))? ?([ap]m)?"
    r" ?(?:z|utc|gmt)?(?:([-+])(\d\d):?(\d\d)?)?"
)
_ORDER_DESCRIPTIONS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
_DEFAULT_FIRST_YEAR = 1969  # as in POSIX; an inferred value would differ between batches and test sets


def convert_to_days(timestamps: pa.ChunkedArray) -> FloatArray:
    """Convert Arrow dates, timestamps or durations to days. Timestamps with a time zone use UTC."""
    unit = pa.duration("us") if pa.types.is_duration(timestamps.type) else pa.timestamp("us")
    return timestamps.cast(unit, safe=False).cast(pa.int64()).to_numpy() / MICROSECONDS_PER_DAY


def parse_iso_dates(text: pa.ChunkedArray) -> FloatArray | None:
    """Parse a column of ISO 8601 dates by the fast path; return None if any cell has another format."""
    try:
        text[:100].cast(pa.timestamp("us"))  # fail fast on a sample
        return convert_to_days(text.cast(pa.timestamp("us")))
    except pa.ArrowInvalid:
        return None


def format_dates(days: FloatArray) -> list[str]:
    timestamps = np.round(days * 86_400_000).astype("datetime64[ms]")
    return [text.removesuffix(".000").removesuffix("T00:00:00") for text in timestamps.astype(str).tolist()]


def parse_dates(cells: EncodedText, context: ParseContext) -> FloatArray | None:
    """Return the days since 1970 per distinct value, or None if under half of the cells are dates."""
    lowercase = pc.utf8_lower(cells.text)
    if not cells.covers_half(flag_matches(lowercase, _DATE_PATTERN)):
        return None
    parts = pc.extract_regex(lowercase, _DATE_PATTERN)
    # A million distinct timestamps have only thousands of distinct dates and times.
    days, times = (EncodedText.from_arrow(pa.chunked_array([part])) for part in parts.flatten())
    time_of_day = times.expand_to_rows(
        np.array([_parse_time(time) for time in times.text.to_pylist()]), np.nan
    )
    date_strings, first_year = days.text.to_pylist(), int(context.options.years_from or _DEFAULT_FIRST_YEAR)

    def parse_in_order(order: str) -> FloatArray:
        day_numbers = days.expand_to_rows(
            np.array([_parse_date(text, order, first_year) for text in date_strings]), np.nan
        )
        return (day_numbers * MICROSECONDS_PER_DAY + time_of_day) / MICROSECONDS_PER_DAY

    days_by_order = {order: parse_in_order(order) for order in _ORDER_DESCRIPTIONS}
    counts = {order: cells.count_rows(~np.isnan(values)) for order, values in days_by_order.items()}
    best_order = max(counts, key=lambda order: (counts[order], order == context.date_order))
    if not cells.covers_half(~np.isnan(days_by_order[best_order])):
        return None
    if not context.options.years_from and (days.is_valid & ~flag_matches(days.text, r".*\d{4}.*")).any():
        context.notes.append(
            f"years of two digits were read as {first_year} to {first_year + 99}. The option years_from "
            "overrides this."
        )
    if order := context.options.dates:
        cells.check_all_parsed(days_by_order[order], f"dates ({_ORDER_DESCRIPTIONS[order]})", context)
        return days_by_order[order]

    cells.check_all_parsed(days_by_order[best_order], "dates", context)
    is_order_dependent = cells.is_valid & (days_by_order["dmy"] != days_by_order["mdy"])
    if (
        counts["dmy"] == counts["mdy"] == counts[best_order]
        and is_order_dependent.any()
        and best_order != context.date_order
    ):
        raise InputError(
            f"The column {context.name} holds dates such as {cells.describe_first(is_order_dependent, context)}, and "
            "none shows whether the day or the month comes first. Set the option dates to dmy or mdy."
        )
    if is_order_dependent.any():
        context.notes.append(
            f"dates were read {_ORDER_DESCRIPTIONS[best_order]}. The option dates overrides this."
        )
    if min(counts.values()) < counts[best_order] or is_order_dependent.any():
        context.detected.date_orders[context.name] = best_order
    return days_by_order[best_order]


def expand_year(digits: str, first_year: int = _DEFAULT_FIRST_YEAR) -> int:
    """Return the year that `digits` denotes, mapping two digits to the 100 years from `first_year`."""
    return int(digits) if len(digits) == 4 else first_year + (int(digits) - first_year) % 100


def _parse_date(text: str, order: str, first_year: int) -> float:
    """Return the days since 1970, or NaN. A four-digit year or a month name takes precedence over `order`."""
    parts = re.findall(rf"\d+|{_MONTH_PATTERN}[a-z]*", text)
    if len(parts) == 2:
        parts.insert(1, "1")
    if parts[0].isalpha():
        order = "mdy"
    elif len(parts[0]) == 4:
        order = "ymd"
    elif parts[1].isalpha() and (order == "mdy" or len(parts[2]) == 4):
        order = "dmy"
    year, month, day = (parts[order.index(letter)] for letter in "ymd")
    if len(year) == 1:
        return np.nan
    full_year = expand_year(year, first_year)
    try:
        return float((date(full_year, MONTHS.get(month) or int(month), int(day)) - date(1970, 1, 1)).days)
    except ValueError:
        return np.nan


def _parse_time(time: str) -> float:
    """Return the microseconds since midnight, in UTC if `time` has an offset, or NaN if it is invalid."""
    if not (match := _TIME_PATTERN.fullmatch(time or "0:00")):
        return np.nan
    hour, minute, second, meridiem, sign, offset_hours, offset_minutes = match.groups("0")
    hours = int(hour) if meridiem == "0" else int(hour) % 12 + 12 * (meridiem == "pm")
    offset = (60 * int(offset_hours) + int(offset_minutes)) * (-1 if sign == "-" else 1)
    return float(round(1e6 * (60 * (60 * hours + int(minute) - offset) + float(second.replace(",", ".")))))
