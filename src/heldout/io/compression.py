"""Decompression, within a size limit."""

from io import BytesIO
from typing import Any

import pyarrow as pa

from heldout.errors import InputError
from heldout.messages import format_list

MAX_EXPANSION_RATIO = 100
MIN_SIZE_LIMIT, MAX_SIZE_LIMIT = 500_000_000, 10_000_000_000
ZIP_SIGNATURE = b"PK\3\4"
_CODECS = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f": "zstd", b"BZh": "bz2"}
_CHUNK_BYTES = 2**24


def decompress(data: bytes, name: str) -> bytes:
    """Return the content of a compressed file or of an archive of one file. Other data are unchanged."""
    if codec := _CODECS.get(data[:3]):
        return _read_stream(pa.input_stream(pa.py_buffer(data), compression=codec), len(data), name)
    if data.startswith(b"\xfd7zXZ"):
        import lzma

        with lzma.open(BytesIO(data)) as stream:
            return _read_stream(stream, len(data), name)
    if data.startswith(ZIP_SIGNATURE):
        from zipfile import ZipFile

        with ZipFile(BytesIO(data)) as archive:
            _check_size(sum(member.file_size for member in archive.infolist()), len(data), name)
            paths = (path for path in archive.namelist() if not path.startswith("__MACOSX"))
            members = [path for path in paths if not path.endswith("/")]
            if len(members) == 1:
                return _read_stream(archive.open(members[0]), len(data), name)
            if not {"[Content_Types].xml", "mimetype"} & set(members):  # A workbook is an archive too.
                raise InputError(
                    f"{name} holds several files: {format_list(members)}. Unpack the one to read."
                )
    return data


def _read_stream(stream: Any, compressed_size: int, name: str) -> bytes:
    buffer = BytesIO()
    while buffer.write(stream.read(_CHUNK_BYTES)):
        _check_size(buffer.tell(), compressed_size, name)
    return buffer.getvalue()


def _check_size(size: int, compressed_size: int, name: str) -> None:
    limit = min(max(MIN_SIZE_LIMIT, MAX_EXPANSION_RATIO * compressed_size), MAX_SIZE_LIMIT)
    if size > limit:
        raise InputError(
            f"{name} decompresses to more than {limit / 1e6:,.0f} MB, the limit for a compressed file of its "
            "size. Decompress it first, or save it as CSV or Parquet, which can be streamed."
        )
