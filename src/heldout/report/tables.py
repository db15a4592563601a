"""The table of candidates that comparisons and decompositions share."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from heldout.messages import format_list, format_setting
from heldout.report.page import PageTable, TableRow
from heldout.results.comparison import Candidate
from heldout.results.variability import CandidateDecomposition

CandidateT = TypeVar("CandidateT", bound=Candidate | CandidateDecomposition)

EMPTY_CELLS = {"", "-"}
_MAX_ROW_COUNT = 32
_MAX_REASON_COUNT = 6


def get_error_key(candidate: Candidate | CandidateDecomposition) -> float:
    if isinstance(candidate, Candidate):
        return candidate.sort_key
    return math.inf if candidate.test_error is None else candidate.test_error


def group_by_model(candidates: Iterable[CandidateT]) -> list[list[CandidateT]]:
    """Return each model's path of candidates, in input order."""
    paths: dict[str | None, list[CandidateT]] = {}
    for candidate in candidates:
        paths.setdefault(candidate.model, []).append(candidate)
    return list(paths.values())


def subsample_paths(paths: Sequence[list[CandidateT]], required: Collection[object]) -> list[CandidateT]:
    """Keep about ten candidates of a long path, including its ends, its lowest error and the `required` ones."""
    total_count = sum(map(len, paths))
    visible: list[CandidateT] = []
    for path in paths:
        step = -(-len(path) // 10) if len(path) > 12 and total_count > _MAX_ROW_COUNT else 1
        selected = {*path[::step], path[-1], min(path, key=get_error_key), *required}
        visible += [candidate for candidate in path if candidate in selected]
    return visible


def build_candidate_table(
    candidates: Sequence[CandidateT],
    visible: Sequence[CandidateT],
    best: CandidateT | None,
    columns: Mapping[str, Callable[[CandidateT], str]],
    *,
    show_counts: bool = True,
) -> PageTable:
    """Tabulate the `visible` ones of `candidates`, with a heading per path and without blank columns."""
    columns = {heading: column for heading, column in columns.items() if any(map(column, visible))}
    path_sizes = Counter(candidate.model for candidate in candidates)
    rows: list[TableRow] = []
    for path in group_by_model(visible):
        size = path_sizes[path[0].model]
        if is_indented := size > 1 and bool(path[0].setting):
            count_text = f" ({len(path)} of {size} shown)" * (show_counts and len(path) < size)
            rows.append(TableRow([f"{path[0].model}{count_text}"]))
        for candidate in path:
            label = format_setting(candidate.setting.items()) if is_indented else candidate.label
            style = "indented " * is_indented + "best" * (candidate is best) + "baseline" * (not size)
            rows.append(TableRow([label, *(column(candidate) for column in columns.values())], style.strip()))
    return PageTable(["model", *columns], rows)


def format_failures(candidates: Iterable[Candidate | CandidateDecomposition | None]) -> list[str]:
    """Return one sentence for each reason why candidates have no test error."""
    labels_by_reason: dict[str, list[str]] = {}
    for candidate in candidates:
        if candidate and candidate.reason:
            labels_by_reason.setdefault(f"{candidate.status}. {candidate.reason}", []).append(candidate.label)
    sentences = [
        f"{format_list(labels, max_items=3)}: {reason}" for reason, labels in labels_by_reason.items()
    ]
    if omitted := sentences[_MAX_REASON_COUNT:]:
        sentences[_MAX_REASON_COUNT:] = [f"{len(omitted)} more reasons are in the JSON."]
    return sentences
