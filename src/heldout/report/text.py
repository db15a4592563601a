"""Render a page as 80-column text."""

from heldout.io.plain_text import LINE_WIDTH, format_grid, wrap_paragraph
from heldout.report.page import Page, PageTable


def render_text(page: Page) -> str:
    """Render `page` without its plots. The first table's caption, if any, replaces the title."""
    title = page.tables[0].caption if page.tables else ""
    sentences = [*page.verdict, *(f"Note: {note}" for note in page.notes)]
    blocks = [
        f"{wrap_paragraph(title or page.title)}\n{wrap_paragraph(page.subtitle)}",
        *(format_table(table, with_caption=index > 0) for index, table in enumerate(page.tables)),
        "\n".join(wrap_paragraph(sentence, "  ") for sentence in sentences),
    ]
    for section in page.sections:
        blocks += [f"\n{wrap_paragraph(section.heading)}\n{'-' * min(len(section.heading), LINE_WIDTH)}"]
        blocks += [*map(wrap_paragraph, section.text), *map(format_table, section.tables)]
        blocks += (wrap_paragraph(f"- {note}", "  ") for note in section.notes)
    return "\n\n".join(filter(None, blocks))


def format_table(table: PageTable, *, with_caption: bool = True) -> str:
    rows = [["  " * ("indented" in row.style) + row.cells[0], *row.cells[1:]] for row in table.rows]
    grid = format_grid([table.header, *rows], [i for i, heading in enumerate(table.header) if not heading])
    return "\n".join(
        filter(None, [wrap_paragraph(table.caption * with_caption), grid, wrap_paragraph(table.footer)])
    )
