"""A later table resolves ambiguous cells as the training table did."""

import json
from dataclasses import asdict

import pytest

from heldout.io.conventions import ReadConventions
from heldout.io.table import open_table, read_table

TRAINING = "x;day;y\n1,5;01/13/2024;2,5\n2,25;02/01/2024;3,5\n"


def detect_conventions(data):
    table = open_table(data)
    table.read_columns(table.names)
    return table.get_conventions()


def test_conventions_survive_read_table_and_json(write_file):
    expected = ReadConventions({"x": ",", "y": ","}, {"day": "mdy"})
    assert (
        detect_conventions(write_file(TRAINING))
        == detect_conventions(read_table(write_file(TRAINING)))
        == expected
    )
    assert ReadConventions(**json.loads(json.dumps(asdict(expected)))) == expected


@pytest.mark.parametrize(
    ("text", "expected_x", "expected_day"),
    [
        ("X;Day;y\n1,125;01/02/1970;3\n", 1.125, 1),
        ('x,day,y\n"1,125",01/02/1970,3\n', 1.125, 1),
        ("x;day;y\n1.125;01/02/1970;3\n", 1125, 1),
        ("x,day,y\n1.125,13/01/1970,3.5\n", 1.125, 12),  # its own cells show another locale
    ],
)
def test_conventions_resolve_only_ambiguous_cells(write_file, text, expected_x, expected_day):
    table = open_table(write_file(text, "new.csv")).apply_conventions(
        detect_conventions(write_file(TRAINING))
    )
    columns, _ = table.read_columns(["x", "day"])
    assert (columns["x"].values[0], columns["day"].values[0]) == (expected_x, expected_day)
