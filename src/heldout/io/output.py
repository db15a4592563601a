"""Atomic file output, and escaping of user text for terminals and spreadsheets."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from os import W_OK, access, fspath, fstat
from os.path import samestat
from pathlib import Path
from secrets import token_hex
from typing import TYPE_CHECKING

from heldout.errors import InputError
from heldout.io.provenance import get_input_paths, record_output
from heldout.messages import escape_controls
from heldout.typing import FilePath

if TYPE_CHECKING:
    import pyarrow as pa

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")

_DOUBLE_PERIOD = re.compile(r"([~+*:] ?\.)\.(?!\S)")
_SPREADSHEET_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def clean_prose(text: str) -> str:
    """Escape control characters, and drop the period after a formula's final dot, as in y ~ ."""
    return _DOUBLE_PERIOD.sub(r"\1", escape_controls(text))


def check_writable(path: FilePath, inputs: Iterable[FilePath] = (), suffixes: Collection[str] = ()) -> None:
    """Raise if `path` is not writable, or is one of `inputs` or another file that this process has read."""
    try:
        target = Path(path).expanduser().resolve()
        for input_path in (*inputs, *get_input_paths()):
            source = Path(input_path).expanduser()
            if source.is_dir() and target.is_relative_to(source.resolve()):
                raise InputError(f"{path} is inside the input directory {source}. Choose a path outside it.")
            files = source.rglob("*") if source.is_dir() else [source]
            # Standard input may be a file too, as in: - < in.csv
            is_stdin = fspath(input_path) == "-"
            statuses = [fstat(0)] if is_stdin else (file.stat() for file in files if file.exists())
            if target.exists() and any(samestat(target.stat(), status) for status in statuses):
                raise InputError(f"{path} is an input, and would be overwritten. Choose another name.")
        if target.exists() and not target.is_file():
            raise InputError(f"{path} is a directory or a device. Give the name of a file.")
        if suffixes and Path(path).suffix.lower() not in suffixes:
            raise InputError(f"Cannot infer the format of {path}. End its name in {' or '.join(suffixes)}.")
        if not target.parent.is_dir():
            raise InputError(f"Cannot write {path}: the directory {target.parent} does not exist. Create it.")
        if not access(target.parent, W_OK) or (target.exists() and not access(target, W_OK)):
            raise InputError(f"Cannot write {path}: it or its directory is read-only. Choose another path.")
    except (OSError, RuntimeError) as error:  # Before Python 3.13, a loop of links is a RuntimeError.
        raise InputError(f"Cannot write {path}: {error}. Choose another name.") from error


def write_atomically(
    path: FilePath, write: Callable[[Path], object], *, inputs: Iterable[FilePath] = ()
) -> None:
    """Call `write` on a temporary file beside `path`, then rename it to `path` atomically."""
    check_writable(path, inputs)
    target = Path(path).expanduser().resolve()
    temporary_path = target.with_name(f".heldout-{token_hex(8)}{Path(path).suffix}")
    try:
        write(temporary_path)
        if target.exists():
            temporary_path.chmod(target.stat().st_mode)
        temporary_path.replace(target)
        record_output(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Nothing was changed.") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_tables(tables: Iterator[pa.Table], path: FilePath, *, inputs: Iterable[FilePath] = ()) -> None:
    """Stream `tables`, which share one schema, to `path` in the format that its suffix names."""
    import pyarrow.csv
    import pyarrow.parquet

    check_writable(path, suffixes=TABLE_SUFFIXES)
    suffix = Path(path).suffix.lower()
    csv_options = pyarrow.csv.WriteOptions(delimiter="\t" if suffix == ".tsv" else ",")
    tables = tables if suffix == ".parquet" else map(_escape_table, tables)

    def write(temporary_path: Path) -> None:
        first = next(tables)
        # Trying a dictionary on predictions, which rarely repeat, triples the time.
        text_names = [field.name for field in first.schema if not pyarrow.types.is_primitive(field.type)]
        with (
            pyarrow.parquet.ParquetWriter(temporary_path, first.schema, use_dictionary=text_names)
            if suffix == ".parquet"
            else pyarrow.csv.CSVWriter(str(temporary_path), first.schema, write_options=csv_options)
        ) as writer:
            for table in chain([first], tables):
                writer.write_table(table)

    write_atomically(path, write, inputs=inputs)


def _escape_table(table: pa.Table) -> pa.Table:
    import pyarrow as pa

    def escape_column(column: pa.ChunkedArray) -> pa.Array:
        coded = column.cast(pa.string()).combine_chunks().dictionary_encode()
        return pa.array(map(_escape_cell, coded.dictionary.to_pylist()), pa.string()).take(coded.indices)

    columns = [
        column if pa.types.is_primitive(column.type) else escape_column(column) for column in table.columns
    ]
    return pa.table(columns, list(map(_escape_cell, table.column_names)))


def _escape_cell(cell: object) -> object:
    """Prefix an apostrophe to a cell that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and _SPREADSHEET_FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
