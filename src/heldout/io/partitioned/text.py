"""Partition a regular text file into byte ranges: UTF-8, with one complete row on each line of the body."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from heldout.errors import InputError
from heldout.io.columns.cells import ParseContext, quote_cell
from heldout.io.files import translate_read_errors
from heldout.io.formats.delimited import read_delimited
from heldout.io.options import ReadOptions
from heldout.io.partitioned.base import FileSnapshot, NotStreamableError, Partition, PartitionedTable
from heldout.io.structure.line_rule import is_value
from heldout.io.structure.summary_rows import find_large_end_rows, find_summary_labels
from heldout.io.structure.trimming import find_header_rows, find_text_rows
from heldout.io.table import Table, open_table
from heldout.messages import format_count

PARTITION_BYTES = 16_000_000
_PROBE_BYTES = 1_000_000


@dataclass(frozen=True, eq=False)
class TextPartition(Partition):
    """The lines that start within a range of bytes."""

    file: FileSnapshot
    byte_range: range
    sep: str
    field_names: Sequence[str]

    def iter_batches(self, names: Sequence[str], batch_size: int) -> Iterator[pa.Table]:
        table = self.parse_lines(_read_lines(self.file, self.byte_range), names)
        return (table.slice(start, batch_size) for start in range(0, len(table), batch_size))

    def parse_lines(self, text: bytes, names: Sequence[str]) -> pa.Table:
        """Parse the columns `names` of `text` as strings; raise `NotStreamableError` if the rows are irregular."""
        if not (text := text.strip(b"\r\n")):
            return pa.table({name: pa.array([], pa.string()) for name in names})
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(text),
                pyarrow.csv.ReadOptions(column_names=self.field_names, use_threads=False),
                pyarrow.csv.ParseOptions(delimiter=self.sep),
                pyarrow.csv.ConvertOptions(
                    include_columns=names,
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid as error:
            raise _make_irregular_file_error(self.file.path, str(error).partition("\n")[0][:120]) from error
        if len(table) != text.count(b"\n") + 1:
            raise _make_irregular_file_error(
                self.file.path, "it has empty lines, or cells that run over several"
            )
        empty_row = self.sep.encode() * (len(self.field_names) - 1)
        if all(column.null_count for column in table.columns) and empty_row in text.splitlines():
            raise _make_irregular_file_error(self.file.path, "it has empty rows")
        text_rows = find_text_rows((table[name] for name in names if not is_value(name)), len(table))
        if len(find_header_rows(((name, table[name]) for name in names), text_rows)):
            raise _make_irregular_file_error(self.file.path, "the column names come again")
        return table


def _read_lines(file: FileSnapshot, byte_range: range) -> bytes:
    """Return the complete lines that start within `byte_range`, excluding the header line."""
    with translate_read_errors(str(file.path)), file.get_verified_path().open("rb") as stream:
        if byte_range.start:
            stream.seek(byte_range.start - 1)
            stream.readline()
        text = (
            stream.read(byte_range.stop - 1 - stream.tell()) + stream.readline()
            if stream.tell() < byte_range.stop
            else b""
        )
    file.get_verified_path()
    return text


def _make_irregular_file_error(path: Path, reason: str) -> NotStreamableError:
    return NotStreamableError(
        f"{path} cannot be read in parts: {reason}. Fix the file, or save it as Parquet."
    )


def partition_text(path: Path, options: ReadOptions) -> PartitionedTable | None:
    """Return None unless the file starts as UTF-8 text with one separator and distinct names."""
    with translate_read_errors(str(path)), path.open("rb") as stream:
        file = FileSnapshot.from_path(path)
        head_text = stream.read(_PROBE_BYTES) + stream.readline(_PROBE_BYTES)
    try:
        source = read_delimited(head_text, str(path), options)
    except InputError:
        return None
    grid = source.grid
    assert grid
    if (
        grid.separator == " "
        or source.empty_names
        or len({*source.names}) < len(source.names)
        or b"\0" in head_text
    ):
        return None
    names_by_index = dict(zip(source.field_indices, source.names, strict=True))
    fields = [names_by_index.get(index, f"\t{index}") for index in range(grid.count_fields(0))]
    head = Table(source, options).resolve_options()
    notes = list(head.source.notes)  # `list_partitions` adds one on the footer
    head = replace(head, source=replace(head.source, notes=notes))

    def list_partitions(names: Sequence[str]) -> list[TextPartition]:
        if not {*names} <= {*fields}:
            raise _make_irregular_file_error(path, "its first row has fewer fields than the header")
        partition = TextPartition(file, range(0), grid.separator, fields)
        body, footer = _locate_body(partition, head_text, names, options)
        if footer:
            notes.append(
                f"What is not data was left out: the last {format_count(len(footer), 'line')}, from "
                f"{quote_cell(footer[0].decode(errors='replace').strip())}. The option footer overrides this."
            )
        starts = range(body.start, body.stop, PARTITION_BYTES)
        return [
            replace(partition, byte_range=range(start, min(start + PARTITION_BYTES, body.stop)))
            for start in starts
        ]

    return PartitionedTable(
        head, list_partitions, lambda names: float(file.size), lambda: open_table(path, options)
    )


def _locate_body(
    partition: TextPartition, head_text: bytes, names: Sequence[str], options: ReadOptions
) -> tuple[range, list[bytes]]:
    """Return the body's range of bytes and the footer's lines, as the in-memory reader finds them at both ends."""
    file = partition.file
    text = head_text + _read_lines(file, range(max(file.size - _PROBE_BYTES, len(head_text)), file.size))
    try:
        source = read_delimited(text, str(file.path), options)
    except InputError as error:  # its line numbers omit the middle of the file
        raise _make_irregular_file_error(
            file.path, "it ends in rows that do not fit those at its start"
        ) from error
    grid, lines = source.grid, text.splitlines(keepends=True)
    assert grid
    start, stop = int(grid.line_numbers[0]) - 1, int(grid.line_numbers[-1])
    table = partition.parse_lines(b"".join(lines[start:stop]), names)
    column_pairs = (
        (table[name], source.fetch_column(source.names.index(name))) for name in names if name in source.names
    )
    if source.row_count != len(table) or not all(
        left.equals(right.cast(pa.string())) for left, right in column_pairs
    ):
        raise _make_irregular_file_error(
            file.path, "it has more than rows of data, such as subtotals or padding"
        )
    labels = (
        pc.sum(pc.equal(grid.columns[index], label)).as_py() for index, label in find_summary_labels(grid)
    )
    if options.footer is None and (
        1 in labels
        or find_large_end_rows(grid, ParseContext("", options, source.default_decimal), source.row_count)
    ):
        raise NotStreamableError(
            f"{file.path} starts or ends with what may be a total, which cannot be checked in parts. Remove that "
            "row, or set the option footer (0 if it is data)."
        )
    body = range(sum(map(len, lines[:start])), file.size - sum(map(len, lines[stop:])))
    return body, [line for line in lines[stop:] if line.strip()]
