import dataclasses
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from heldout.errors import InputError
from heldout.io.options import ReadKwargs, ReadOptions
from heldout.io.table import open_table, read_table

DATA = {"x": [1.5, None], "g": ["b", "a"], "n": ["130", "?"]}
MESSY_CSV = """Policies

id;zip;day;paid;region;open;bad;n
12345678901234567891;01234;13.01.2024;1.234,5;NA;TRUE;1,5;1
12345678901234567892;98765;01.02.2024 08:30;?;EU;FALSE;2,5;2
12345678901234567893;01234;;-200;eu;TRUE;n.k.;3
"""


@pytest.mark.parametrize("make_frame", [dict, pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table])
def test_open_table_accepts_all_frame_libraries(read_columns, make_frame):
    assert read_columns(make_frame(DATA))[0] == {"x": [1.5, None], "g": ["b", "a"], "n": [130, None]}


def test_table_exposes_names_row_count_and_index():
    table = open_table(pd.DataFrame([[1, 2, 3]], index=["r"], columns=[0, "x", "x"]))
    assert (table.names, table.row_count, list(table.index)) == (("0", "x", "x.1"), 1, ["r"])
    assert table.read_columns(["x.1"])[0]["x.1"].values.tolist() == [3]
    assert open_table(table) is table
    assert open_table(DATA).index is None


def test_resolve_name_ignores_whitespace_and_case():
    table = open_table({" Claim  Cost": [1], "age": [1], "Age": [2]})
    assert [table.resolve_name(name) for name in ("claim cost", "age", " Age")] == [
        " Claim  Cost",
        "age",
        "Age",
    ]
    with pytest.raises(InputError, match="'age' or 'Age'"):
        table.resolve_name("AGE")
    with pytest.raises(InputError, match="Did you mean age"):
        table.resolve_name("ages")


def test_identical_column_notes_are_merged(read_columns):
    assert (
        read_columns({"a": ["1%"], "b": ["2%"]})[1]
        == "In a and b, percentages were read as fractions: 10% is 0.1."
    )


def test_factors_option_preserves_cell_text(read_columns):
    data = {"code": ["1.10", "1.1", "NA"], "n": [1, 2, 3]}
    assert read_columns(data, factors=["CODE", "n"])[0] == {
        "code": ["1.10", "1.1", None],
        "n": ["1", "2", "3"],
    }


def test_read_table_converts_only_losslessly(write_file):
    frame = read_table(write_file(MESSY_CSV), na=-200)
    assert frame["id"].tolist()[0] == "12345678901234567891"
    assert frame["zip"].tolist()[0] == "01234"
    assert frame["day"].tolist()[1] == pd.Timestamp("2024-02-01 08:30")
    np.testing.assert_array_equal(frame["paid"], [1234.5, np.nan, np.nan])
    assert [frame[name].dtype for name in ("region", "open", "n")] == ["category", bool, np.int64]
    with pytest.raises(InputError, match=r"'n\.k\.' in row 3"):
        open_table(frame).read_columns(["bad"])


@pytest.mark.parametrize("factor_names", [(), ("id", "zip", "n", "day")])
def test_read_table_frame_matches_its_file(write_file, factor_names):
    path, names = write_file(MESSY_CSV), ["id", "zip", "day", "paid", "region", "open", "n"]
    file_columns, notes = open_table(path, ReadOptions(na=("-200",))).read_columns(names, factor_names)
    frame_columns, frame_notes = open_table(read_table(path, na=-200)).read_columns(names, factor_names)
    assert notes == frame_notes
    for name in names:
        assert (file_columns[name].kind, file_columns[name].levels) == (
            frame_columns[name].kind,
            frame_columns[name].levels,
        )
        np.testing.assert_array_equal(file_columns[name].values, frame_columns[name].values)


def test_frame_with_notes_round_trips_through_parquet(write_file, tmp_path):
    frame = read_table(write_file(MESSY_CSV))
    frame.to_parquet(tmp_path / "saved.parquet")
    pd.testing.assert_frame_equal(read_table(tmp_path / "saved.parquet"), frame)


def test_long_free_text_column_is_not_categorical(write_file, read_columns):
    path = write_file("name,y\n" + "".join(f"P{index},{index % 7}\n" for index in range(120_000)))
    frame = read_table(path)
    assert frame["name"].dtype != "category"
    assert (
        read_columns(frame)
        == read_columns(path)
        == ({"name": frame["name"].tolist(), "y": frame["y"].tolist()}, "")
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": [1], "y": [1, 2]}, "same number of rows"),
        ({"x": 1}, "single value"),
        ({"x": []}, "no rows"),
        (5, "not a table"),
    ],
)
def test_open_table_rejects_non_tabular_data(data, message):
    with pytest.raises(InputError, match=message):
        open_table(data)


@pytest.mark.parametrize(
    "override",
    [
        {"sep": "ab"},
        {"decimal": ";"},
        {"dates": "ydm"},
        {"years_from": 50},
        {"header": -1},
        {"header": 9},
        {"encoding": "?"},
        {"delim": ","},
    ],
)
def test_invalid_option_error_names_the_option(write_file, override):
    with pytest.raises(InputError, match=f"option {next(iter(override))}"):
        read_table(write_file("x,y\n1,2\n"), **override)


def test_read_kwargs_match_read_options_fields():
    assert list(ReadKwargs.__annotations__) == [field.name for field in dataclasses.fields(ReadOptions)]


@pytest.mark.slow
def test_slow_imports_are_lazy(write_file):
    script = """
import sys, heldout.io.options, heldout.io.output
assert not {"numpy", "pandas", "pyarrow"} & set(sys.modules)
from heldout.io.table import read_table
read_table(sys.argv[1])
assert not {"python_calamine", "narwhals", "pyarrow.parquet"} & set(sys.modules)
"""
    process = subprocess.run(
        [sys.executable, "-c", script, write_file("x,g\n1,é\n")], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("markers", ["-200,-999", "-200;-999", "-200 -999"])
def test_joined_na_markers_add_a_note(write_file, read_columns, markers):
    path = write_file("x,y\n-200,1\n-999,2\n3,3\n")
    columns, notes = read_columns(path, na=markers)
    assert columns["x"] == [-200, -999, 3]
    assert f"took '{markers}' as one mark. For several, repeat the flag" in notes
    assert read_columns(path, na=[-200, -999]) == ({"x": [None, None, 3], "y": [1, 2, 3]}, "")


def test_na_marker_and_factor_name_may_contain_comma(write_file, read_columns):
    path = write_file("x;a,b\n-200,0;1\n0,0;2\n")
    assert read_columns(path, na="-200,0", factors="a,b")[0] == {"x": [None, 0], "a,b": ["1", "2"]}
    with pytest.raises(InputError, match=r"took 'x,a' as one name.*repeat the flag"):
        read_columns(path, factors="x,a")
