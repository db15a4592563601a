"""Keep the typed columns of a text file in a temporary file, so that only the first pass parses the text."""

import pickle
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from io import SEEK_END
from typing import IO, Any, NamedTuple, TypeAlias

from heldout.io.columns.column import Column
from heldout.io.table import Table

MIN_FREE_BYTES = 1e9  # of the temporary directory; below it, further partitions are parsed in every pass

ColumnKey: TypeAlias = tuple[str, bool]  # the name, and whether the column was read as a factor


class CachedBatch(NamedTuple):
    """The row count of a batch, and the position of each of its columns in the temporary file."""

    row_count: int
    byte_ranges: Mapping[ColumnKey, range]


class ColumnCache:
    """The batches of each cached partition. The file has no name, so the system deletes it on every exit."""

    def __init__(self) -> None:
        self.batches: dict[object, list[CachedBatch]] = {}
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ColumnCache, ()  # a copy parses the text again

    def write_batch(self, row_count: int, columns: Mapping[ColumnKey, Column]) -> CachedBatch | None:
        """Append `columns` to the file. Return None if the temporary directory cannot take them."""
        payloads = {key: pickle.dumps(column, pickle.HIGHEST_PROTOCOL) for key, column in columns.items()}
        with self._lock, suppress(OSError):
            if shutil.disk_usage(tempfile.gettempdir()).free < MIN_FREE_BYTES:
                return None
            if self._file is None:
                # Unbuffered, so that a failed write cannot fail a later read.
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            byte_ranges = {}
            for key, payload in payloads.items():
                start = self._file.seek(0, SEEK_END)
                if self._file.write(payload) != len(payload):
                    return None
                byte_ranges[key] = range(start, start + len(payload))
            return CachedBatch(row_count, byte_ranges)
        return None

    def read_column(self, batch: CachedBatch, key: ColumnKey) -> Column:
        assert self._file
        with self._lock:
            self._file.seek(batch.byte_ranges[key].start)
            payload = self._file.read(len(batch.byte_ranges[key]))
        column: Column = pickle.loads(payload)
        return column


@dataclass(frozen=True, eq=False)
class CachedTable(Table):
    """A batch whose typed columns come from `read_column`."""

    read_column: Callable[[ColumnKey], Column] = field(kw_only=True)

    def read_columns(
        self, names: Iterable[str], factor_names: Iterable[str] = ()
    ) -> tuple[dict[str, Column], list[str]]:
        factor_set = set(factor_names)
        return {name: self.read_column((name, name in factor_set)) for name in names}, []
