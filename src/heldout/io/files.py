"""Open a path as a column source. The format is detected from the magic bytes, not from the suffix."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import fspath
from pathlib import Path

from heldout.errors import InputError
from heldout.io.compression import decompress
from heldout.io.formats import binary
from heldout.io.formats.delimited import read_delimited
from heldout.io.formats.r_data import read_r_data
from heldout.io.formats.workbook import read_workbook
from heldout.io.options import ReadOptions
from heldout.io.provenance import check_file_version, get_file_version, record_input
from heldout.io.source import ColumnSource
from heldout.messages import format_suggestion
from heldout.typing import FilePath

# Each binary format's reader, by the pattern of its first bytes. A reader takes the content, the name for
# messages and the options. Any other content is delimited text.
_READERS: dict[bytes, Callable[[bytes, str, ReadOptions], ColumnSource]] = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": read_workbook,
    binary.PARQUET_MAGIC: binary.read_parquet,
    rb"ARROW1|\xff{4}": binary.read_arrow,
    rb"<stata_dta>|.[\x01\x02]\x01": binary.read_stata,  # old releases: version, byte order and a 1
    rb"\x00{12}\xc2\xea\x81\x60": binary.read_sas,
    rb"HEADER RECORD\*{7}LIB": binary.read_sas_transport,
    rb"\$FL[23]": binary.read_spss,
    rb"RD[XA][23]\n|X\n\0\0|A\n[23]\n\d{6}\n\d{6}\n": read_r_data,
}
_UNSUPPORTED_FORMATS = {
    rb"%PDF": "a PDF",
    rb"<!DOCTYPE|<!doctype|<html|<table|<\?xml": "a web page or XML",
    rb'\{"|\[\{|[{\[][\r\n]': "JSON",
    rb"version https://git-lfs": "a pointer to a file in Git LFS",
}


def read_path(path: FilePath, options: ReadOptions) -> ColumnSource:
    """Read a file, a Parquet directory or, if `path` is "-", standard input."""
    is_stdin = fspath(path) == "-"
    name = "Standard input" if is_stdin else fspath(path)
    with translate_read_errors(name):
        file = Path(path).expanduser()
        if not is_stdin:
            if not name or not file.exists():
                raise InputError(_format_not_found_message(name, file))
            record_input(file)
            if file.is_dir():
                return binary.read_parquet_directory(file.resolve())
            if file.is_file() and binary.is_parquet(file):  # its columns load on demand
                return binary.read_parquet_file(file.resolve())
        data = decompress(_read_stdin() if is_stdin else _read_bytes(file), name)
        for pattern, read_format in _READERS.items():
            if re.match(pattern, data, re.DOTALL):
                return read_format(data, name, options)
    for pattern, description in _UNSUPPORTED_FORMATS.items():
        if re.match(pattern, data):
            raise InputError(f"{name} is {description}. Save the table as CSV, Excel or Parquet.")
    return read_delimited(data, name, options)


def _read_stdin() -> bytes:
    if sys.stdin.isatty():
        raise InputError("Nothing is piped to standard input. Pipe a table in, or name a file.")
    return sys.stdin.buffer.read()


def _read_bytes(file: Path) -> bytes:
    """Read the whole file. A memory map would save a copy, but raises SIGBUS if the file is truncated."""
    if not file.is_file():  # a pipe has no version
        return file.read_bytes()
    version = get_file_version(file)
    data = file.read_bytes()
    check_file_version(file, version)
    return data


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert any read error to `InputError`: a truncated file raises anything from EOFError to struct.error."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except PermissionError as error:
        raise InputError(
            f"Cannot open {name}: permission denied. Check its permissions, or close it."
        ) from error
    except Exception as error:
        cause = str(error).partition("\n")[0][:200].rstrip(". ") or type(error).__name__
        raise InputError(f"Cannot read {name}: {cause}. If it is damaged, export it again.") from error


def _format_not_found_message(name: str, file: Path) -> str:
    if "://" in name:
        return f"{name} is a web address. Download the file, and give its path."
    if not file.parent.is_dir():
        return f"There is no file {name}: the directory {file.parent} does not exist."
    hint = format_suggestion(file.name, [other.name for other in file.parent.iterdir()])
    return f"There is no file {name}. {hint if hint.endswith('?') else 'Check the path.'}"
