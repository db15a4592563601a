import pytest

from heldout.io.options import ReadOptions
from heldout.io.table import open_table


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or bytes to a temporary file and returns its path."""

    def write_file(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture(scope="session")
def read_columns():
    """Return a function that reads all columns as lists, with None for missing, and the notes as one string."""

    def to_list(column):
        if column.kind == "factor":
            return [None if code < 0 else column.levels[code] for code in column.values]
        return [None if value != value else value for value in column.values.tolist()]

    def read_columns(data, **overrides):
        table = open_table(data, ReadOptions(**overrides))
        columns, notes = table.read_columns(table.names)
        return {name: to_list(column) for name, column in columns.items()}, " ".join(notes)

    return read_columns
