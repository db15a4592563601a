"""Parse period labels such as 2024-03, Mar-24 or Q1 2024 into chronological order."""

import re

import numpy as np

from heldout.io.columns.column import Column
from heldout.io.columns.dates import MONTHS, expand_year

_MONTH, _YEAR = rf"(?P<part>{'|'.join(MONTHS)})[a-z]*", r"(?P<year>\d{4})"
_PERIOD_PATTERNS = (
    rf"{_YEAR}(?:[-/ ]?[qhmw]|[-/ ])(?P<part>\d\d?)",
    rf"[qhmw]?(?P<part>\d\d?)[-/ ]{_YEAR}",
    rf"{_YEAR}[-/ ]{_MONTH}",
    rf"{_MONTH}[-/ ](?P<year>\d{{4}}|\d\d)",
)


def parse_periods(column: Column) -> Column | None:
    """Return a column that increases with time, or None unless all labels match one period format."""
    for pattern in _PERIOD_PATTERNS:
        matches = [re.fullmatch(pattern, level.lower()) for level in column.levels]
        if all(matches) and not _may_be_days([int(match["year"]) for match in matches if match]):
            return Column(
                np.array([*map(_to_ordinal, filter(None, matches)), np.nan])[column.values], "number"
            )
    return None


def _may_be_days(years: list[int]) -> bool:
    """Return whether `years` may be days of the month, as in Oct-28 and Nov-04.

    Days or weeks that cross the end of a month differ by 21 or more.
    """
    return bool(years) and min(years) >= 1 and min(years) + 21 <= max(years) <= 31


def _to_ordinal(period: re.Match[str]) -> int:
    return 100 * expand_year(period["year"]) + (MONTHS.get(period["part"]) or int(period["part"]))
