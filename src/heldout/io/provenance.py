"""The paths that this process has read, which no output may replace.

The record is per process because a frame loses its `attrs` in a merge or in a conversion to arrays.
"""

from pathlib import Path

from heldout.errors import InputError

_input_paths: set[Path] = set()
_output_versions: set[tuple[int, ...]] = set()


def get_file_version(path: Path) -> tuple[int, ...]:
    """Return a value that changes when the file is modified or replaced."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def check_file_version(path: Path, version: tuple[int, ...]) -> None:
    if get_file_version(path) != version:
        raise InputError(f"{path} changed while it was being read. Run this again.")


def record_input(path: Path) -> None:
    """Protect `path`, unless it is an unmodified output of this process, which may be regenerated."""
    if get_file_version(path) not in _output_versions:
        _input_paths.add(path.resolve())


def record_output(path: Path) -> None:
    _output_versions.add(get_file_version(path))


def get_input_paths() -> list[Path]:
    return list(_input_paths)
