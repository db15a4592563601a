"""Format the lists, counts, settings and suggestions in messages, and escape their text."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

_CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_controls(text: str) -> str:
    """Escape the control codes and bidirectional overrides in `text`, which a terminal would obey. Newlines stay."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_list(items: Iterable[object], total: int | None = None, max_items: int = 5) -> str:
    """Format `items` as 'a, b and c', or as 'a, b, c, d, e and 7 more' beyond `max_items`.

    `total` is the full item count, if `items` holds only the first ones.
    """
    texts = [str(item) for item in items]
    omitted_count = (len(texts) if total is None else total) - len(texts[:max_items])
    texts = [*texts[:max_items], f"{omitted_count:,} more"] if omitted_count > 0 else texts
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def format_count(count: int, noun: str) -> str:
    """Format `count` with `noun`, as in '1 row' or '2,074 rows'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_suggestion(word: str, choices: Sequence[str], max_items: int = 12) -> str:
    """Return a sentence that suggests the closest match to `word`, or else lists `choices`."""
    matches = get_close_matches(word, choices, n=1)
    return (
        f"Did you mean {matches[0]}?"
        if matches
        else f"Choose from {format_list(choices, max_items=max_items)}."
    )


def format_setting(values: Iterable[tuple[str, object]]) -> str:
    """Format `values` in command-line syntax: depth=3, standardize=false."""

    def format_value(value: object) -> str:
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, float):
            return f"{value:.0f}" if 1e4 <= value < 1e7 else f"{value:.4g}"
        return str(value)

    return ", ".join(f"{name}={format_value(value)}" for name, value in values)


def format_warnings(warnings: Iterable[tuple[str, str]]) -> list[str]:
    """Merge (template, subject) pairs into one sentence per template."""
    subjects: dict[str, dict[str, None]] = {}
    for template, subject in warnings:
        subjects.setdefault(template, {})[subject] = None
    return [template.replace("{}", format_list(names, max_items=8)) for template, names in subjects.items()]
