"""The decimal marks and date orders of a training table, which resolve ambiguous cells in later tables."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ReadConventions:
    """By column name: "." or "," for numbers stored as text, and "dmy", "mdy" or "ymd" for dates.

    `dataclasses.asdict` gives JSON values, and `ReadConventions(**values)` restores them.
    """

    decimal_marks: dict[str, str] = field(default_factory=dict)
    date_orders: dict[str, str] = field(default_factory=dict)
