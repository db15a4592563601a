"""The interface of large tables: partitions that any worker can read independently, in batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from heldout.errors import InputError
from heldout.io.table import Table

_MEMORY_FACTOR = 3  # rows are copied about twice: for a fold's training rows and their design


class Partition(Protocol):
    """A range of rows that can be read independently."""

    def iter_batches(self, names: Sequence[str], batch_size: int) -> Iterator[Any]:
        """Yield the columns `names` as tables of any type with at most `batch_size` rows."""

    def compute_checksums(self, names: Sequence[str]) -> dict[str, int]:
        """Return a checksum for each column. A file needs none, since `FileSnapshot` guards it."""
        return {}


@dataclass(frozen=True, eq=False)
class PartitionedTable:
    """A table that is read by partition. Nothing is read until one of its functions is called."""

    head: Table  # column names and read options; may hold only the first rows
    list_partitions: Callable[[Sequence[str]], Sequence[Any]]  # Partition or Dask Delayed objects
    estimate_bytes: Callable[[Sequence[str]], float]  # memory that the named columns need
    load: Callable[[], Table]
    executor: Any = None  # the cluster that holds the partitions
    force_streaming: bool = False  # regardless of size
    find_complete_columns: Callable[[Any], set[str]] = lambda partition: set()  # numeric, no nulls


class NotStreamableError(InputError):
    """The table cannot be read by partition. The message gives the cause and the remedy."""


class FileSnapshot(NamedTuple):
    """The path, size and modification time of a file, which must not change between passes."""

    path: Path
    size: int
    mtime: int

    @staticmethod
    def from_path(path: str | Path) -> "FileSnapshot":
        status = Path(path).stat()
        return FileSnapshot(Path(path).resolve(), status.st_size, status.st_mtime_ns)

    def get_verified_path(self) -> Path:
        """Return `path`; raise `InputError` if the file is missing or has changed."""
        if not self.path.exists():
            raise InputError(
                f"Cannot find {self.path}. It must stay until the work is done and, on a cluster, every "
                "worker must see it under this path."
            )
        if FileSnapshot.from_path(self.path)[1:] != self[1:]:
            raise InputError(f"{self.path} changed while it was being read. Run this again.")
        return self.path


def get_available_memory() -> float:
    import psutil

    return float(psutil.virtual_memory().available)


def check_available_memory(byte_count: float, reason: str) -> None:
    """Raise `InputError` with `reason` if processing `byte_count` bytes of rows would exhaust the memory."""
    if (required_bytes := _MEMORY_FACTOR * byte_count) > (available_bytes := get_available_memory()):
        raise InputError(
            f"{reason} All the rows at once would need about {required_bytes / 1e9:,.3g} GB of memory, and "
            f"{available_bytes / 1e9:,.3g} GB is free."
        )
