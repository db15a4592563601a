"""Write a rating table: a workbook with a sheet for each term, or one long CSV table."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from heldout.delivery.summary import RATING_TABLE_SUFFIXES
from heldout.delivery.summary.records import NEW_LEVEL, ModelSummary, RatingAxis
from heldout.delivery.summary.tables import VALUE_COLUMNS, RelativityTable, Tariff, build_coefficient_frame
from heldout.io.output import check_writable, write_atomically, write_tables
from heldout.numerics import Array
from heldout.typing import FilePath

BASE_RATE_TERM = "(base rate)"
_HEADER_ROW = 3  # below a sheet's title and subtitle
_MAX_SHEET_NAME_LENGTH = 31
_MAX_CHARTED_LEVEL_COUNT = 40  # of a factor
_NUMBER_FORMATS = dict.fromkeys(("relativity", "lower", "upper", "A/E"), "0.0000") | dict.fromkeys(
    ("exposure", "actual", "expected"), "#,##0.0"
)
_NUMBER_FORMATS |= dict.fromkeys(("estimate", "se", "p_value"), "0.0000")


def write_rating_table(
    path: FilePath,
    summary: ModelSummary,
    base_levels: Mapping[str, object] | None,
    facts: Mapping[str, str],
) -> None:
    """Write the tables of `summary` to `path`. `facts` describe the model on a workbook's first sheet."""
    check_writable(path, suffixes=RATING_TABLE_SUFFIXES)
    tariff = Tariff.from_summary(summary, base_levels)
    base_rate, tables = tariff.compute_base_rate(), tariff.compute_tables(summary.level)
    notes = _describe_lookups(summary, tables)
    if Path(path).suffix.lower() == ".csv":
        frame = _build_long_frame(base_rate, tables, " ".join(notes))
        write_tables(iter([pa.Table.from_pandas(frame, preserve_index=False)]), path)
    else:
        content = _WorkbookWriter().serialize(base_rate, tables, summary, facts, notes)
        write_atomically(path, lambda temporary_path: temporary_path.write_bytes(content))


def _describe_lookups(summary: ModelSummary, tables: Sequence[RelativityTable]) -> list[str]:
    assert summary.rating
    kinds = {axis.kind for table in tables for axis in table.axes}
    offsets = "".join(f" × exp({offset})" for offset in summary.rating.offsets)
    notes = [
        f"Rate = base rate × one relativity from each table{offsets}. A total is the rate × any exposure."
    ]
    if "factor" in kinds:
        notes.append(f"A level that is not listed takes the row {NEW_LEVEL}.")
    if "band" in kinds:
        notes.append("A band includes its upper limit.")
    if kinds & {"number", "date"}:
        accuracy = "That is exact for every training value."
        if grids := [axis.column for axis in summary.rating.axes if axis.is_grid]:
            accuracy = (
                f"The values of {', '.join(grids)} are on a grid, so the largest error of a training row's rate "
                f"is {summary.rating.max_error:.3%}."
            )
        notes.append(f"A number takes the last listed value at or below it, or else the first. {accuracy}")
    return [*notes, summary.se_note]


def _get_upper_limits(axis: RatingAxis) -> Array:
    """Return the upper limits of bands, with 1e300 for infinity, which a spreadsheet cannot compare with."""
    return np.minimum(axis.values, 1e300)


def _build_long_frame(base_rate: float, tables: Sequence[RelativityTable], note: str) -> pd.DataFrame:
    """Return one row per cell. An interaction's further axes have the columns column_2, level_2 and so on."""
    frames = [pd.DataFrame({"term": [BASE_RATE_TERM], "relativity": base_rate, "note": note})]
    for table in tables:
        columns: dict[str, object] = {"term": table.term}
        for number, (axis, indices) in enumerate(zip(table.axes, table.codes, strict=True), 1):
            suffix = f"_{number}" * (number > 1)
            columns |= {
                f"column{suffix}": axis.column,
                f"level{suffix}": np.array(axis.levels, object)[indices],
            }
            columns |= {f"up_to{suffix}": _get_upper_limits(axis)[indices]} if axis.kind == "band" else {}
        frames.append(pd.DataFrame(columns | table.columns))
    frame = pd.concat(frames, ignore_index=True)
    value_names = [name for name in (*VALUE_COLUMNS, "note") if name in frame]
    return frame[
        [
            *sorted(frame.columns.drop(value_names), key=lambda name: name[-1] * name[-1].isdigit()),
            *value_names,
        ]
    ]


class _WorkbookWriter:
    """Writes every string as text, so that nothing from the data can become a formula or a link."""

    def __init__(self) -> None:
        from xlsxwriter import Workbook  # type: ignore[import-untyped]

        self.file = BytesIO()
        options = {"in_memory": True, "strings_to_formulas": False, "strings_to_urls": False}
        self.workbook = Workbook(self.file, options)
        self.formats: dict[str, Any] = {}
        self.sheet_names = {"history"}  # which Excel reserves

    def serialize(
        self,
        base_rate: float,
        tables: Sequence[RelativityTable],
        summary: ModelSummary,
        facts: Mapping[str, str],
        notes: Sequence[str],
    ) -> bytes:
        overview = self._add_sheet("Summary", "Rating table", "")
        overview.set_column(0, 0, 28)
        overview.set_column(1, 1, 100)
        rows: list[tuple[str, str | float]] = [("Base rate", base_rate), *facts.items(), ("", "")]
        rows += [("How to use it" * (index == 0), note) for index, note in enumerate(notes)]
        rows += [("", ""), ("Sheet", "Term, and its base level")]
        heading_index = len(rows) - 1
        rows += [
            (self._write_table(table, summary.level), f"{table.term}, at {' and '.join(table.base_levels)}")
            for table in tables
        ]
        for index, (name, value) in enumerate(rows):
            style = {
                "valign": "top",
                "align": "left",
                "text_wrap": True,
                "num_format": "#,##0.00######",
                "bottom": int(index == heading_index),
            }
            self._write_cell(overview, index + 2, 0, name, bold=index <= heading_index, **style)
            self._write_cell(overview, index + 2, 1, value, bold=index in (0, heading_index), **style)
            overview.set_row(index + 2, 15 * (1 + len(str(value)) // 85))
        coefficients = build_coefficient_frame(summary).reset_index()
        sheet = self._add_sheet("Coefficients", "Coefficients", summary.se_note)
        self._write_columns(sheet, [(name, values.tolist()) for name, values in coefficients.items()], 1)
        self.workbook.close()
        return self.file.getvalue()

    def _write_table(self, table: RelativityTable, level: float) -> str:
        """Write the sheet of `table`, and return its name."""
        base_text = ", ".join(
            f"{axis.column} = {base}" for axis, base in zip(table.axes, table.base_levels, strict=True)
        )
        subtitle = f"Base: {base_text}. Lower and upper bound a {100 * level:g}% interval."
        sheet = self._add_sheet(" x ".join(axis.column for axis in table.axes), table.term, subtitle)
        columns: list[tuple[str, list[Any]]] = []
        is_base = np.ones(table.columns["relativity"].size, bool)
        for axis, indices, base_level in zip(table.axes, table.codes, table.base_levels, strict=True):
            levels = axis.values if axis.kind == "number" else np.array(axis.levels, object)
            columns.append((axis.column, levels[indices].tolist()))
            columns += [(f"{axis.column} up to", _get_upper_limits(axis)[indices].tolist())] * (
                axis.kind == "band"
            )
            is_base &= indices == axis.levels.index(base_level)
        key_count = len(columns)
        with np.errstate(all="ignore"):
            values = table.columns | {"A/E": table.columns["actual"] / table.columns["expected"]}
        columns += [(name, column.tolist()) for name, column in values.items()]
        self._write_columns(sheet, columns, key_count, int(is_base.argmax()))
        axis = table.axes[0]
        if not table.axes[1:] and (axis.kind != "factor" or len(axis.levels) <= _MAX_CHARTED_LEVEL_COUNT):
            self._add_chart(sheet, axis, key_count, len(columns))
        return str(sheet.name)

    def _add_sheet(self, name: str, title: str, subtitle: str) -> Any:
        stem = name = (
            re.sub(r"[\[\]:*?/\\'\x00-\x1f]", " ", name)[: _MAX_SHEET_NAME_LENGTH - 4].strip() or "Term"
        )
        for number in range(2, len(self.sheet_names) + 2):
            name = f"{stem} {number}" if name.lower() in self.sheet_names else name
        self.sheet_names.add(name.lower())
        sheet = self.workbook.add_worksheet(name)
        sheet.hide_gridlines(2)
        sheet.set_landscape()
        sheet.fit_to_pages(1, 0)
        sheet.ignore_errors({"number_stored_as_text": "A1:XFD1048576"})
        self._write_cell(sheet, 0, 0, title, bold=True, font_size=14)
        self._write_cell(sheet, 1, 0, subtitle, font_color="#56616E")
        return sheet

    def _write_columns(
        self,
        sheet: Any,
        columns: Sequence[tuple[str, list[Any]]],
        key_count: int,
        base_index: int | None = None,
    ) -> None:
        """Write `columns` under a frozen header. The first `key_count` identify a row, and the others are numbers."""
        for column_index, (name, values) in enumerate(columns):
            is_key = column_index < key_count
            write = partial(self._write_cell, sheet, align="left" if is_key else "right")
            write(_HEADER_ROW, column_index, name, bold=True, font_color="white", bg_color="#1D2733")
            number_format = '[>=1E+300]"no limit";General' if is_key else _NUMBER_FORMATS[name]
            for index, value in enumerate(values):
                style = {"bold": True, "bg_color": "#EEF6FB"} if index == base_index else {}
                write(_HEADER_ROW + 1 + index, column_index, value, num_format=number_format, **style)
            width = max(len(str(value)) for value in [name, *values]) if is_key else 0
            sheet.set_column(column_index, column_index, min(max(width + 2, 14), 50))
        sheet.freeze_panes(_HEADER_ROW + 1, 0)
        sheet.repeat_rows(_HEADER_ROW)

    def _write_cell(self, sheet: Any, row: int, column: int, value: str | float, **style: object) -> None:
        if (key := repr(style)) not in self.formats:
            self.formats[key] = self.workbook.add_format(style)
        if not isinstance(value, str) and np.isfinite(value):
            sheet.write_number(row, column, value, self.formats[key])
        elif isinstance(value, str) and value.startswith("<r>"):  # `write_string` would take it for markup
            sheet.write_rich_string(row, column, value[:1], self.formats[key], value[1:], self.formats[key])
        elif value == value and value != "":
            sheet.write_string(row, column, str(value), self.formats[key])

    def _add_chart(self, sheet: Any, axis: RatingAxis, key_count: int, column_count: int) -> None:
        """Chart the relativity and its interval beside a table of one axis."""
        first_row, last_row = _HEADER_ROW + 1, _HEADER_ROW + len(axis.levels) - (axis.kind == "factor")
        is_number = axis.kind == "number"
        chart = self.workbook.add_chart(
            {"type": "scatter", "subtype": "straight"} if is_number else {"type": "line"}
        )
        for offset, (color, width, marker) in enumerate(
            [("#0072B2", 2.25, "circle"), *[("#9AA4AE", 1, "long_dash")] * 2]
        ):
            column = key_count + offset
            marker_style = {"type": marker, "size": 7, "fill": {"color": color}, "border": {"color": color}}
            has_markers = axis.kind in ("factor", "band")
            series = {
                "name": [sheet.name, _HEADER_ROW, column],
                "categories": [sheet.name, first_row, 0, last_row, 0],
                "values": [sheet.name, first_row, column, last_row, column],
                "line": {"none": True} if axis.kind == "factor" else {"color": color, "width": width},
                "marker": marker_style if has_markers else {"type": "none"},
            }
            chart.add_series(series)
        limits = {"min": axis.values[0], "max": axis.values[-1]} if is_number and len(axis.values) > 1 else {}
        chart.set_x_axis({"name": [sheet.name, _HEADER_ROW, 0], **limits})
        gridlines = {"visible": True, "line": {"color": "#E3E7EB"}}
        chart.set_y_axis({"name": "relativity", "num_format": "0.00", "major_gridlines": gridlines})
        chart.set_legend({"position": "bottom"})
        chart.set_size({"width": 560, "height": 340})
        sheet.insert_chart(first_row, column_count + 1, chart)
