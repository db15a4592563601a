"""Seeded property tests: input is parsed correctly or raises `InputError`."""

from contextlib import suppress
from datetime import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heldout.errors import InputError
from heldout.io.columns.column import to_column
from heldout.io.table import open_table, read_table

deterministic_settings = settings(derandomize=True, database=None, deadline=None, max_examples=150)

TOKENS = [
    *',,;;\t|  ""\n\n\n\r.-+()%$€#?:/\0é',
    "x",
    "y",
    "1",
    "2",
    "000",
    "1e999",
    "NA",
    "inf",
    "true",
    "Total",
]
TOKENS += ["2024-01-31", "1/2/24", "Mar", "sep=;\n", "\r\n"]
file_texts = st.lists(st.sampled_from(TOKENS), max_size=40).map("".join)
cell_texts = st.lists(st.sampled_from(TOKENS), max_size=4).map("".join)
overrides = st.fixed_dictionaries(
    {},
    optional={
        "sep": st.sampled_from(",; \t"),
        "decimal": st.sampled_from(".,"),
        "header": st.integers(0, 3),
        "footer": st.integers(0, 2),
        "row_names": st.booleans(),
        "na": st.sampled_from(["1", "x"]),
        "dates": st.sampled_from(["dmy", "ymd"]),
        "factors": st.just("x"),
    },
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "table.csv"


@deterministic_settings
@given(st.sampled_from([b"", b"x,y\n", b"x;y\n1;2\n"]), file_texts.map(str.encode) | st.binary(), overrides)
def test_arbitrary_file_parses_or_raises_input_error(path, prefix, content, overrides):
    path.write_bytes(prefix + content)
    with suppress(InputError):
        frame = read_table(path, **overrides)
        table = open_table(frame)
        columns, _ = table.read_columns(table.names, table.names)
        assert {len(column.values) for column in columns.values()} == {len(frame)}


@pytest.mark.slow
@deterministic_settings
@given(
    st.lists(cell_texts | st.none() | st.floats() | st.integers() | st.booleans() | st.dates(), max_size=6)
)
def test_arbitrary_cells_parse_or_raise_input_error(values):
    column = to_column(values, "x", as_factor=True)
    assert set(column.values) - {-1} == set(range(len(set(column.levels))))
    with suppress(InputError):
        assert len(to_column(values, "x").values) == len(values)


@pytest.mark.slow
@deterministic_settings
@given(
    st.lists(
        st.tuples(st.integers(-(10**9), 10**9), st.sampled_from(["a", "b c", 'd"', "e,f;g"])), min_size=1
    ),
    st.sampled_from(",;\t| "),
    st.sampled_from([(".", ""), (".", ","), (",", ""), (",", "."), (",", "\xa0")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["", "Claims by region\n\n"]),
    st.booleans(),
)
def test_csv_dialects_round_trip(path, read_columns, rows, sep, marks, encoding, title, index):
    amounts, labels = [cents / 100 for cents, _ in rows], [label for _, label in rows]
    formatted_amounts = [
        f"{amount:,.2f}".translate({ord("."): marks[0], ord(","): marks[1]}) for amount in amounts
    ]
    text = pd.DataFrame({"amount": formatted_amounts, "région": labels}).to_csv(
        sep=sep, index=index and sep != " "
    )
    path.write_bytes((title + text).encode(encoding))
    assert read_columns(path)[0] == {"amount": amounts, "région": labels}


@pytest.mark.slow
@deterministic_settings
@given(st.lists(st.floats(allow_nan=False), min_size=1))
def test_fast_and_general_number_parsers_match_python(numbers):
    for template in ("{!r}", " {!r} ", "${!r}"):
        assert to_column([template.format(number) for number in numbers], "x").values.tolist() == numbers


@deterministic_settings
@given(
    st.lists(st.datetimes(datetime(1900, 1, 1), datetime(2100, 1, 1))),
    st.sampled_from(
        ["%Y-%m-%d %H:%M:%S", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%d%b%Y:%H:%M:%S", "%B %d, %Y"]
    ),
)
def test_date_parser_matches_strptime(timestamps, date_format):
    text = [timestamp.strftime(date_format) for timestamp in [*timestamps, datetime(2000, 1, 31)]]
    days = [
        (datetime.strptime(cell, date_format) - datetime(1970, 1, 1)).total_seconds() / 86_400
        for cell in text
    ]
    np.testing.assert_allclose(to_column(text, "x").values, days, rtol=1e-15)
