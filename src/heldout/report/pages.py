"""Build the page of any result, and the sections that a written report adds to it."""

import platform
from collections.abc import Iterator
from importlib.metadata import version
from typing import TypeAlias

from heldout import __version__
from heldout.delivery.summary.records import NEW_LEVEL, ModelSummary
from heldout.delivery.summary.tables import Tariff, format_coefficients
from heldout.diagnostics.run import ComparisonRun, RankingRun
from heldout.evaluation.setup import EvaluationSetup
from heldout.messages import format_list
from heldout.models.refit import unwrap_model
from heldout.report.page import Page, PageTable, Section, TableRow
from heldout.report.ranking_page import build_ranking_page
from heldout.report.variability_pages import build_bootstrap_page, build_decomposition_page
from heldout.results.variability import BootstrapRecord, DecompositionRecord

Subject: TypeAlias = RankingRun | DecompositionRecord | BootstrapRecord

MAX_COEFFICIENT_COUNT = 100
MAX_LEVEL_COUNT = 30
_LIBRARIES = ("numpy", "scipy", "pandas", "pyarrow", "scikit-learn", "matplotlib")


def build_page(subject: Subject) -> Page:
    """Build the summary that is printed, displayed in a notebook and put at the top of a report."""
    if isinstance(subject, BootstrapRecord):
        return build_bootstrap_page(subject)
    return (
        build_ranking_page(subject) if isinstance(subject, RankingRun) else build_decomposition_page(subject)
    )


def generate_model_sections(setup: EvaluationSetup | None) -> Iterator[Section]:
    """Yield a section with the command-line definition of each model whose label omits its formula."""
    definitions: dict[str, None] = {}
    for group in setup.candidate_groups if setup else ():
        model = unwrap_model(group.model)
        if model.formula and model.formula not in group.path:
            definitions[f"{group.path} = {model.get_name()}: {model.formula}"] = None
    if definitions:
        yield Section("Models", notes=list(definitions))


def generate_coefficient_sections(subject: object) -> Iterator[Section]:
    """Yield the relativities and the coefficients of a comparison's best candidate, if it has any."""
    if not (isinstance(subject, ComparisonRun) and (best := subject.ranking.best) and best.coefficients):
        return
    summary, caption = best.fitted_model.summary, f"{best.label}, fitted on all rows"
    if summary.rating and subject.setup.dataset.schema.family.power is not None:
        yield from _generate_relativity_sections(summary, caption, subject.weight_name)
    header, *rows = format_coefficients(summary, MAX_COEFFICIENT_COUNT)
    yield Section(
        "Coefficients", tables=[PageTable(header, list(map(TableRow, rows)), caption, summary.se_note)]
    )


def _generate_relativity_sections(summary: ModelSummary, caption: str, weight_name: str) -> Iterator[Section]:
    """Yield a section with the tables of factors and bands, if there are any short ones."""
    tariff, rows, omitted_terms = Tariff.from_summary(summary), [], []
    for term, (axis, *other_axes), (base_level, *_), _, columns in tariff.compute_tables(summary.level):
        if other_axes or axis.kind not in ("factor", "band") or len(axis.levels) > MAX_LEVEL_COUNT:
            omitted_terms.append(term)
            continue
        rows.append(TableRow([term]))
        for level, relativity, lower, upper, *totals in zip(axis.levels, *columns.values(), strict=True):
            interval = "base" if level == base_level else f"{lower:.3f} to {upper:.3f}" if upper > 0 else "-"
            cells = [
                level,
                f"{relativity:.3f}",
                interval,
                *(f"{total:,.{int(total < 100)}f}" for total in totals),
            ]
            rows += [TableRow(cells, "indented")] * (level != NEW_LEVEL)
    header = ["level", "relativity", f"{100 * summary.level:g}% interval", weight_name, "actual", "expected"]
    footer = f"The rating table also lists {format_list(omitted_terms, max_items=12)}." * bool(omitted_terms)
    if rows:
        caption += f". The base rate is {tariff.compute_base_rate():.5g}"
        yield Section("Relativities", tables=[PageTable(header, rows, caption, footer)])


def build_reproduction_section(subject: object, code: str) -> Section:
    """Build the section with the row counts, the seed, the versions and `code`."""
    record, facts = subject.ranking if isinstance(subject, RankingRun) else subject, []
    if (row_count := getattr(record, "rows", None)) is not None:
        facts += [
            ("Rows used", f"{row_count:,}"),
            ("Rows left out", f"{getattr(record, 'rows_dropped', 0):,}"),
        ]
    if isinstance(subject, ComparisonRun):
        facts += [
            ("Rows scored", f"{subject.evaluation.scores.row_count:,}"),
            ("Family", f"{subject.ranking.family}"),
        ]
    if (seed := getattr(record, "seed", None)) is not None:
        facts += [("Seed", str(seed))]
    versions = [f"heldout {__version__}", f"Python {platform.python_version()}"]
    facts += [("Versions", ", ".join([*versions, *(f"{name} {version(name)}" for name in _LIBRARIES)]))]
    return Section("To reproduce this", facts=facts, code=code)
