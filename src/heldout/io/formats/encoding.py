"""From bytes to UTF-8."""

import re
from codecs import BOM_UTF8

from heldout.errors import InputError


def to_utf8(data: bytes, name: str, encoding: str | None) -> tuple[bytes, list[str]]:
    """Return `data` in UTF-8, which the parsers take, and a note if it was read as Windows-1252."""
    from charset_normalizer import from_bytes

    notes = []
    if encoding is None:
        # A sample of one byte disables the scoring for prose, which misjudges columns of − or € signs.
        match = from_bytes(
            data,
            steps=1,
            chunk_size=1,
            threshold=100,
            cp_isolation=["utf_8", "utf_16", "cp1252"],
            preemptive_behaviour=False,
        ).best()
        if match is None:
            raise InputError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Set the option encoding.")
        encoding = match.encoding
        if encoding == "cp1252":
            notes.append("The text was read as Windows-1252. The option encoding overrides this.")
    try:
        data = data if encoding == "utf_8" else str(data, encoding).encode()
    except (LookupError, ValueError) as error:
        raise InputError(
            f"Cannot read {name} as {encoding}: {error}. Correct the option encoding."
        ) from error
    if b"\0" in data[:4] or len(re.findall(rb"[\x01-\x08\x0e-\x19]", data[:1000])) > 10:
        raise InputError(
            f"{name} is not a table in a known format. Save it as CSV, Excel or Parquet or, if it is text, "
            "set the option encoding (such as utf-16-le)."
        )
    return data.removeprefix(BOM_UTF8), notes
