"""Tests that variants of a delimited text file parse to the same table."""

import pytest

from heldout.errors import InputError
from heldout.io.table import open_table

PLAIN_CSV = "x,g,y\n0.5,a,3\n1,b,7\n1.5,é,6\n2,a,10\n"
EXPECTED_COLUMNS = {"x": [0.5, 1, 1.5, 2], "g": ["a", "b", "é", "a"], "y": [3, 7, 6, 10]}
LINES = PLAIN_CSV.splitlines()
EUROPEAN_CSV = PLAIN_CSV.replace(",", ";").replace(".", ",")


def format_lines(template):
    """Format every line of `PLAIN_CSV` with `template`, in which `{n}` is the row number."""
    return "".join(
        template.format(*line.split(","), n=index or "") + "\n" for index, line in enumerate(LINES)
    )


VARIANTS = {
    "clean": (PLAIN_CSV, ""),
    "windows": (PLAIN_CSV.replace("\n", "\r\n"), ""),
    "old mac": (PLAIN_CSV.replace("\n", "\r"), ""),
    "no last line end": (PLAIN_CSV.strip(), ""),
    "byte-order mark": (PLAIN_CSV.encode("utf-8-sig"), ""),
    "utf-16": (PLAIN_CSV.replace(",", "\t").encode("utf-16"), "tabs"),
    "windows-1252": (PLAIN_CSV.encode("cp1252"), "Windows-1252"),
    "accents apart": (PLAIN_CSV.replace("é", "e\u0301"), ""),
    "european": (EUROPEAN_CSV, "comma was read as the decimal"),
    "bars": (format_lines("{}|{}|{}"), "bars"),
    "aligned": (format_lines("  {:>6} {:>4}\t{:>5}"), "blanks"),
    "aligned, decimal commas": (format_lines("{:>6} {:>4} {:>5}").replace(".", ","), "decimal"),
    "sep line": ("sep=:\n" + format_lines("{}:{}:{}"), ""),
    "quoted": (format_lines('"{}","{}","{}"'), ""),
    "spaces": (format_lines(" {} , {} , {} "), ""),
    "spaces before quotes": (format_lines('{}, "{}", {}'), ""),
    "title": ("Claims by territory\nExported 2 January\n\n" + PLAIN_CSV, "below a title"),
    "padded title": ("Claims;;\n;;\n" + EUROPEAN_CSV, "below a title"),
    "title with a comma": ("Claims, by territory\n" + PLAIN_CSV, "below a title"),
    "wide title": ("Claims, by territory, yearly\n\n" + PLAIN_CSV, "below a title"),
    "details": ("Report:,Claims\nDate:,2024-01-02\nRows:,4\n" + PLAIN_CSV, "below a title"),
    "comments": ("# made by a, b, c\n# on Monday\n" + PLAIN_CSV, "below a title"),
    "group names": ("inputs,,outcome\n" + PLAIN_CSV, "below a title"),
    "title above blanks": ("Claims by territory and year\n" + format_lines("{} {} {}"), "below a title"),
    "numpy's header": ("# " + format_lines("{} {} {}"), "blanks"),
    "write.csv": (format_lines('"{n}",{},"{}",{}'), "row names"),
    "write.table": (format_lines('"{n}" {} "{}" {}').removeprefix('"" '), "row names"),
    "pandas' index": (format_lines("{n},{},{},{}"), "row names"),
    "empty rows": ("\n" + PLAIN_CSV.replace("7\n", "7\n\n,,\n  \n") + ",,\n\n", ""),
    "empty columns": (format_lines(",{},,{},{},,"), ""),
    "empty column with a name": (format_lines("{},{},{},").replace("y,", "y,z"), "hold nothing"),
    "separator after each row": (LINES[0] + "\n" + ",\n".join(LINES[1:]) + ",\n", ""),
    "joined files": (PLAIN_CSV.replace("7\n", "7\nx,g,y\n"), "left out: line 4"),
    "total": (PLAIN_CSV + "Total,,26\n", "left out: line 6"),
    "total and average": (PLAIN_CSV + "Total,,26\nAverage,,6.5\nMax,,10\n", "lines 6, 7 and 8"),
    "average and total": (
        PLAIN_CSV + "1.25,Average,6.5\nTotal,,26\n",
        "other rows were left out: lines 6 and 7",
    ),
    "total first": (PLAIN_CSV.replace("y\n", "y\n5,Total,26\n"), "other rows were left out: line 2"),
    "rounded margin": (PLAIN_CSV + ",All,26.1\n", "other rows were left out: line 6"),
    "translated total": (EUROPEAN_CSV + "Gesamtergebnis;;26\n", "left out: line 6"),
    "subtotals": (
        PLAIN_CSV.replace("7\n", "7\n,North Total,10\n") + ",South Total,16\n,Grand Total,26\n",
        "lines 4, 7 and 8, from 'North Total'",
    ),
    "subtotals above": (
        PLAIN_CSV.replace("y\n", "y\n,Total Nord,10\n").replace("7\n", "7\n,Total Sud,16\n"),
        "lines 2 and 5",
    ),
    "index saved twice": (
        format_lines("{n},{n},{},{},{}").replace(",,", ",Unnamed: 0,", 1),
        "2 columns hold row names",
    ),
    "index saved as a column": ("Unnamed: 0" + format_lines("{n},{},{},{}"), "row names"),
    "remarks": (PLAIN_CSV + "\nFigures are provisional\nSource: our own, mostly\n", "lines 7 and 8"),
}


@pytest.mark.parametrize(("content", "note"), VARIANTS.values(), ids=VARIANTS)
def test_variant_parses_like_plain_csv(write_file, read_columns, content, note):
    columns, notes = read_columns(write_file(content))
    assert columns == EXPECTED_COLUMNS
    assert note in notes if note else not notes


@pytest.mark.parametrize(
    ("content", "overrides", "expected"),
    [
        ("x\n1,5\n2,5\n", {}, {"x": [1.5, 2.5]}),
        ("Claim amount\n1\n2\n", {}, {"Claim amount": [1, 2]}),
        ("1,2\n3,4\n", {}, {"V1": [1, 3], "V2": [2, 4]}),
        ("1,2\n3,4\n", {"header": 1}, {"1": [3], "2": [4]}),
        ("a,2\nb,4\n", {"header": 0}, {"V1": ["a", "b"], "V2": [2, 4]}),
        (
            "g,2019,2020\nNew York,1,2\nSan Jose,3,4\n",
            {},
            {"g": ["New York", "San Jose"], "2019": [1, 3], "2020": [2, 4]},
        ),
        ("a,b\nx,y\n1,2\n", {"header": 2}, {"x": [1], "y": [2]}),
        ("x,x,x.1\n1,2,3\n", {}, {"x": [1], "x.2": [2], "x.1": [3]}),
        ("x,,y\n1,2,3\n", {}, {"x": [1], "V2": [2], "y": [3]}),
        (",y\n0.5,1\n0.7,2\n", {}, {"V1": [0.5, 0.7], "y": [1, 2]}),
        (",y\n1,5\n2,6\n", {"row_names": False}, {"V1": [1, 2], "y": [5, 6]}),
        ("x,y\na,1,5\nb,2,6\n", {"row_names": True}, {"x": [1, 2], "y": [5, 6]}),
        ("g,y\na,1\nTotal,1\n", {"footer": 0}, {"g": ["a", "Total"], "y": [1, 1]}),
        ("g,y\nTotal,1\na,2\nTotal,3\n", {}, {"g": ["Total", "a", "Total"], "y": [1, 2, 3]}),
        ("x,y\n1,2\nall of them, more, or less\n", {"footer": 1}, {"x": [1], "y": [2]}),
        ("g,y\nTotal,9\nBP,2\nEni,3\n", {}, {"g": ["Total", "BP", "Eni"], "y": [9, 2, 3]}),
        (
            "g,y\nGood,3\nAverage,2\nPoor,1\nAverage,2\n",
            {},
            {"g": ["Good", "Average", "Poor", "Average"], "y": [3, 2, 1, 2]},
        ),
        (
            "g,x,y\nGood,3,1\nPoor,1,2\nAverage,2,7\n",
            {},
            {"g": ["Good", "Poor", "Average"], "x": [3, 1, 2], "y": [1, 2, 7]},
        ),
        ("g,y\nDent,0\nGlass,0\nTotal loss,0\n", {}, {"g": ["Dent", "Glass", "Total loss"], "y": [0, 0, 0]}),
        ("x,y\n1,2\n3\n", {}, {"x": [1, 3], "y": [2, None]}),
        ("g,y\na,1\nb,\n", {}, {"g": ["a", "b"], "y": [1, None]}),
        ('g,y\n"a\nb",1\n"c,""d""",2\n', {}, {"g": ["a b", 'c,"d"'], "y": [1, 2]}),
        ('g,y\n5" pipe,1\nb,2\n', {}, {"g": ['5" pipe', "b"], "y": [1, 2]}),
        ("g,y\na;b,1\nc;d,2\n", {}, {"g": ["a;b", "c;d"], "y": [1, 2]}),
        ("g\th\n2,4-D\ta\n2,4-D\tb\n", {}, {"g": ["2,4-D", "2,4-D"], "h": ["a", "b"]}),
        (",g,y\nr1,a,NA\nr2,b,3\n", {}, {"g": ["a", "b"], "y": [None, 3]}),
        ("x:y\n1:2\n", {"sep": ":"}, {"x": [1], "y": [2]}),
        ("g,y\nŁódź,1\n".encode("cp1250"), {"encoding": "cp1250"}, {"g": ["Łódź"], "y": [1]}),
        ("x,y\n€1,2\n€3,4\n".encode("cp1252"), {}, {"x": [1, 3], "y": [2, 4]}),
        ("x,y\n" + "−0.164,1\n" * 20, {}, {"x": [-0.164] * 20, "y": [1] * 20}),
        ("x;y\n1.234;0,5\n", {}, {"x": [1234], "y": [0.5]}),
        ("x;y\n1,234;0.5\n", {}, {"x": [1234], "y": [0.5]}),
        ("x;y\n1,234;5\n", {"decimal": ","}, {"x": [1.234], "y": [5]}),
        ('x,y\n"1,234",5\n', {}, {"x": [1234], "y": [5]}),
    ],
)
def test_layouts_and_options_give_expected_columns(write_file, read_columns, content, overrides, expected):
    assert read_columns(write_file(content), **overrides)[0] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (" \n,,\n", "is empty"),
        ("x,y\n", "no rows"),
        ("x,y\n1,2\n\n3,4,5\n6,7\n", "Line 4 has 3 fields, but the header has 2"),
        ("x,y\n1,2,3,4,5\n", "Line 2 has 5 fields"),
        ("x,y\n1,5,3\n2,5,7\n", "Line 2 has 3 fields"),
        ("name,y\nLee, Ann,3\nKay, Bo,7\n", "Line 2 has 3 fields"),
        ("x,y\n" + "1,2\n" * 300 + "1,000,2\n", "Line 302 has 3 fields"),
        ('x,g\n1,a\n2,"b\n3,c\n4,d\n', "Line 3 opens a quote"),
        ('x,g\n1,"a\n2,b\n3,"c\n4,d\n', "Line 2 opens a quote"),
        ("x y z\n1 2 3\n4 6\n7 8 9\n", "Line 3 has 2 fields"),
        ('Title\n\nx,g\n1,"a\nb"\n\n2,c\nabout 3,d\n', "'about 3' in line 8"),
        ("x;y\n1.234;5\n", "'1.234' in line 2.*option decimal"),
        ('x,y\n"1,234","0,5"\n', "option decimal"),
        ("x,y\n1,2\n".encode("utf-16-le"), "option encoding"),
    ],
)
def test_read_error_names_the_cause(write_file, read_columns, content, message):
    with pytest.raises(InputError, match=message):
        read_columns(write_file(content))


@pytest.mark.parametrize(("sep", "last_value"), [(",", "0.5"), (";", "0,5"), ("\t", "0.5")])
def test_decimal_after_40_000_integers_is_parsed(write_file, read_columns, sep, last_value):
    columns, _ = read_columns(write_file(f"x{sep}y\n" + f"1{sep}2\n" * 40_000 + f"{last_value}{sep}2\n"))
    assert columns["x"] == [1] * 40_000 + [0.5]


def test_multiline_cells_parse_across_blocks(write_file, read_columns):
    columns, _ = read_columns(write_file("g,y\n" + f'"{"a" * 90},1\nb",2\n' * 25_000))
    assert columns == {"g": ["a" * 90 + ",1 b"] * 25_000, "y": [2] * 25_000}


def test_unused_column_causes_no_error_or_note(write_file):
    table = open_table(write_file("x,bad,day,y\n1,1,01/02/2024,5%\n2,2,03/04/2024,6%\n3,two,05/06/2024,7%\n"))
    columns, notes = table.read_columns(["x"])
    assert columns["x"].values.tolist() == [1, 2, 3]
    assert notes == []


def test_very_long_cell_is_read(write_file, read_columns):
    assert read_columns(write_file(f"remark,y\n{'a' * 200_000},1\n"))[0] == {
        "remark": ["a" * 200_000],
        "y": [1],
    }
