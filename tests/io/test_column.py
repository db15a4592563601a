"""Tests of type inference for one column."""

from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from heldout.errors import InputError
from heldout.io.columns.column import to_column


@pytest.mark.parametrize(
    ("cells", "expected", "note"),
    [
        (["1", " 2.5 ", "+3e2", "-.5", "4."], [1, 2.5, 300, -0.5, 4], ""),
        (["1", "NA", "NaN", "", None], [1, None, None, None, None], ""),
        (["1", "?", ".", "#N/A", "n/a", "#DIV/0!"], [1, *[None] * 5], "counted as missing (5 cells)"),
        (["1,234.5", "12", "1,000,000"], [1234.5, 12, 1e6], "comma was read as a thousands"),
        (["1.234,5", "12", "1.000"], [1234.5, 12, 1000], "point was read as a thousands"),
        (["1\u202f234,5", "2\xa0000"], [1234.5, 2000], "decimal mark"),
        (["1'234.5", "12,34,567"], [1234.5, 1234567], "thousands"),
        (["0,125", "1,250"], [0.125, 1.25], "decimal mark"),
        (["$1,000.00", "-$2", "$-3", "($4)", "$ (5)", "6"], [1000, -2, -3, -4, -5, 6], "sign $"),
        ([" $-   ", "$ -", " $7,128.00 ", "$(2.00)"], [0, 0, 7128, -2], "dash was read as zero"),
        ([" -   € ", "€ –", "1,5 €"], [0, 0, 1.5], "dash was read as zero"),
        (["1", "#WERT!", "#¡VALOR!", "#¿NOMBRE?", "#ДЕЛ/0!", "#N/B"], [1, *[None] * 5], "(5 cells)"),
        (["#VALEUR!", "#1", "#yes!", "#FFF"], [None, "#1", "#yes!", "#FFF"], "counted as missing"),
        (["1,5 €", "2 €"], [1.5, 2], "sign €"),
        (["10%", "2.5 %", "(5%)", "0"], [0.1, 0.025, -0.05, 0], "10% is 0.1"),
        (["(3)", "−2", "1.5-"], [-3, -2, -1.5], "brackets"),
        (["50-", "55-"], ["50-", "55-"], ""),
        (["inf", "-Inf", "1"], [np.inf, -np.inf, 1], ""),
        (["-200", "-999", "9999"], [-200, -999, 9999], ""),
        (["007", "010"], [7, 10], "leading zeros"),
        ([1.234, "2,5", 3, None], [1.234, 2.5, 3, None], "decimal mark"),
        ([Decimal("0.1"), Decimal(2)], [0.1, 2], ""),
        ([*range(1, 10), 45], [*range(1, 10), 45], "sum of the others"),
        (["NA", "EU", "", "?"], ["NA", "EU", None, None], "'NA' stayed among the labels"),
        ([" a", "a ", "b  c", "b\xa0c"], ["a", "a", "b c", "b c"], ""),
        (["North", "north", "North."], ["North", "north", "North."], "case or punctuation"),
        (["A", "A-", "A+", "<25", ">25"], ["A", "A-", "A+", "<25", ">25"], ""),
        (["TRUE", "false", "NA"], ["True", "False", None], ""),
        (["a", "b", "1"], ["a", "b", "1"], ""),
        ([f"{n} kg" for n in range(20)], [f"{n} kg" for n in range(20)], "text beside the numbers"),
    ],
)
def test_cells_parse_to_expected_values_and_notes(read_columns, cells, expected, note):
    columns, notes = read_columns({"x": cells})
    assert columns["x"] == expected
    assert note in notes if note else not notes


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "2", "about 31"], "'about 31' in row 3"),
        (["1", "1", "1", "a", "b"], "'a' in row 4, and 1 more"),
        (["1", "2", "-"], "'-' in row 3.*may mean zero.*option na"),
        (["1.5", "2.5", "3,5"], "'3,5' in row 3"),
        (["1", "2", "1,23,4"], "'1,23,4'"),
        (["1", "2", "(3"], r"'\(3'"),
        (["5%", "5"], "mixes units"),
        (["$5", "€5"], "mixes units"),
        (["01/02/2024", "03/04/2024"], "'01/02/2024' in row 1.*dmy or mdy"),
        (["13/02/2024", "14/02/2024", "02/15/2024"], "'02/15/2024' in row 3"),
        (["2024-02-28", "2024-02-29", "2024-02-30"], "'2024-02-30' in row 3"),
        ([[1, 2], [3]], "one number, date or label"),
        (np.ones((2, 2)), "shape"),
    ],
)
def test_parse_error_names_the_cell(cells, message):
    with pytest.raises(InputError, match=message):
        to_column(cells, "x")


@pytest.mark.parametrize(
    "cell",
    [
        *["2024-03-15", "2024/3/15", "15/03/2024", "3/15/2024", "15.03.2024", "15.03.24", "15-Mar-24"],
        *["15MAR2024", "March 15, 2024", "Friday, 15th March 2024", "2024-03-15T00:00:00Z"],
        *["3/15/2024 12:00 AM", "2024-03-15 01:30:00+01:30", date(2024, 3, 15), datetime(2024, 3, 15)],
    ],
)
def test_date_formats_parse_to_same_day(cell):
    column = to_column([cell, None], "x")
    assert column.kind == "date"
    np.testing.assert_array_equal(column.values, [(date(2024, 3, 15) - date(1970, 1, 1)).days, np.nan])


def test_date_order_is_inferred_or_set_by_option(read_columns):
    assert read_columns({"x": ["02/01/1970", "13/01/1970 6:00 pm"]})[0] == {"x": [1, 12.75]}
    assert read_columns({"x": ["02/01/1970"]}, dates="mdy")[0] == {"x": [31]}
    assert read_columns({"x": ["70/01/02"]}, dates="ymd")[0] == {"x": [1]}


@pytest.mark.parametrize("cells", [["13/03/50", "14/03/79"], ["13-Mar-50", "14/03/1979"]])
def test_two_digit_years_follow_years_from(read_columns, cells):
    def to_days(*dates):
        return {"x": [(day - date(1970, 1, 1)).days for day in dates]}

    columns, notes = read_columns({"x": cells})
    assert columns == to_days(date(2050, 3, 13), date(1979, 3, 14))
    assert "read as 1969 to 2068. The option years_from" in notes
    columns, notes = read_columns({"x": cells}, years_from=1950)
    assert columns == to_days(date(1950, 3, 13), date(1979, 3, 14))
    assert "years_from" not in notes + read_columns({"x": ["13/03/1950", None, "?"]})[1]


def test_na_option_applies_to_all_column_kinds(read_columns):
    data = {
        "text": ["-200,0", "1,5", "-"],
        "whole": np.array([-200, 1, 2]),
        "labels": ["NA", "EU", "EU"],
        "declared": pd.Categorical(["NA", "EU", "EU"]),
    }
    assert read_columns(data, na=(-200, "-", "NA"))[0] == {
        "text": [None, 1.5, None],
        "whole": [None, 1, 2],
        "labels": [None, "EU", "EU"],
        "declared": [None, "EU", "EU"],
    }


@pytest.mark.parametrize(
    ("cells", "levels", "codes"),
    [
        (np.array([10, 2.5, 1, np.nan]), ("1", "2.5", "10"), [2, 1, 0, -1]),
        (["10", "2.50", "1.0", "1", "NA"], ("1", "2.5", "10"), [2, 1, 0, 0, -1]),
        (["007", "7"], ("007", "7"), [0, 1]),
        (["1", "2", "3+"], ("1", "2", "3+"), [0, 1, 2]),
        (["01/02/2024", "NA"], ("01/02/2024", "NA"), [0, 1]),
        (["13/02/2024", "14/01/2024"], ("2024-01-14", "2024-02-13"), [1, 0]),
        (np.array([2**62 + 1, 2**62]), (str(2**62), str(2**62 + 1)), [1, 0]),
        (pd.array([2**62 + 1, None, 2**62]), (str(2**62), str(2**62 + 1)), [1, -1, 0]),
        ([10**30 + 1, 10**30], (str(10**30), str(10**30 + 1)), [1, 0]),
        ([None, None], (), [-1, -1]),
    ],
)
def test_as_factor_gives_sorted_levels_and_codes(cells, levels, codes):
    column = to_column(cells, "x", as_factor=True)
    assert (column.kind, column.levels, column.values.tolist()) == ("factor", levels, codes)
    assert column.values.dtype == np.int32


@pytest.mark.parametrize(
    ("values", "levels", "codes"),
    [
        (pd.Categorical(["lo", "hi", None], ["lo", "mid", "hi"]), ("lo", "hi"), [0, 1, -1]),
        (pd.Series([2, 1], dtype="category"), ("1", "2"), [1, 0]),
        (pd.cut([1, 15], [0, 5, 20]), ("(0, 5]", "(5, 20]"), [0, 1]),
        (pl.Series(["lo", "hi"], dtype=pl.Enum(["lo", "hi"])), ("lo", "hi"), [0, 1]),
        (pl.Series(["lo", "hi"], dtype=pl.Categorical), ("hi", "lo"), [1, 0]),
        (pa.chunked_array([pa.array([c]).dictionary_encode() for c in "ba"]), ("b", "a"), [0, 1]),
        (np.array([True, False]), ("False", "True"), [1, 0]),
        (pd.array([True, None]), ("True",), [0, -1]),
        (np.array([b"b", b"a"]), ("a", "b"), [1, 0]),
    ],
)
def test_library_categoricals_become_factors(values, levels, codes):
    column = to_column(values, "x")
    assert (column.kind, column.levels, column.values.tolist()) == ("factor", levels, codes)


@pytest.mark.parametrize(
    "values",
    [
        pd.array([1, None], "Int8"),
        pd.array([1, None], "float32[pyarrow]"),
        pd.Series([1, pd.NA], dtype=object),
        pd.Series([1, np.nan], dtype="Sparse[float]"),
        pl.Series(["1", None]),
        pa.array([Decimal("1.00"), None]),
        np.ma.array([1, 5], mask=[False, True]),
        np.array([[1], [np.nan]], ">f4"),
        pd.Series(["1970-01-02", None], dtype="datetime64[ns]")
        .dt.tz_localize("UTC")
        .dt.tz_convert("Asia/Tokyo"),
        pa.array([date(1970, 1, 2), None]),
        pd.Series([timedelta(days=1), None]),
    ],
)
def test_library_arrays_become_floats(values):
    column = to_column(values, "x")
    np.testing.assert_array_equal(column.values, np.array([1, np.nan]), strict=True)


def test_floats_are_not_copied():
    series = pd.Series([1.5, 2.5])
    assert np.shares_memory(to_column(series, "x").values, series.to_numpy())
