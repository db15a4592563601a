"""Lines that are not data are left out with a note, and lines that are data never are."""

import csv

import pytest

from heldout.errors import InputError

YEARS, AMOUNTS = list(range(1990, 2010)), [index * index % 17 + 0.5 for index in range(20)]
REGIONS = ["North", "South"] * 10
LAYOUTS = {
    "numbers": {"year": YEARS, "paid": AMOUNTS},
    "label first": {"region": REGIONS, "year": YEARS, "paid": AMOUNTS},
    "label last": {"year": YEARS, "paid": AMOUNTS, "region": REGIONS},
    "one number": {"region": REGIONS, "paid": AMOUNTS},
}
PREAMBLES = [
    "",
    "Claims paid\n",
    "Table 3\nClaims paid by year\n\n",
    "# station: 12\n# height: 40\n#\n",
    "Issued:,2024-01-02\nRows:,20\n\n",
    "2024\n\n",
]
FOOTERS = [
    "",
    "END\n",
    "#\n# Source: simulated\n",
    "\nFigures are provisional, and may be revised\n",
    "Source: simulated,\n",
    "\n1) Provisional\n2) Revised in 2024\n",
    "(20 rows)\n",
]


def format_lines(columns, sep=","):
    return [sep.join(map(str, row)) + "\n" for row in [columns, *zip(*columns.values(), strict=True)]]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sep", ",\t")
@pytest.mark.parametrize("has_units", [False, True])
def test_surrounding_lines_are_left_out(write_file, read_columns, layout, sep, has_units):
    header, *rows = format_lines(expected := LAYOUTS[layout], sep)
    units = sep.join("EUR" if name == "paid" else "" for name in expected) + "\n"
    for preamble, footer in [*((text, "") for text in PREAMBLES), *(("", text) for text in FOOTERS)]:
        text = preamble.replace(",", sep) + header + units * has_units + "".join(rows) + footer
        columns, notes = read_columns(write_file(text))
        assert columns == expected, text
        assert ("left out" in notes) == bool(footer or has_units), text
        assert ("below a title" in notes) == bool(preamble), text


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("preamble", ["", "Claims paid\n\n"])
def test_first_line_that_fits_the_body_is_data(write_file, read_columns, layout, preamble):
    columns, _ = read_columns(write_file(preamble + "".join(format_lines(LAYOUTS[layout])[1:])))
    assert list(columns.values()) == list(LAYOUTS[layout].values())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_repeated_header_is_left_out_whatever_its_spaces_and_case(write_file, read_columns, layout):
    header, *rows = format_lines(LAYOUTS[layout])
    columns, notes = read_columns(
        write_file("".join([header, *rows[:9], header.upper().replace(",", " , "), *rows[9:]]))
    )
    assert columns == LAYOUTS[layout]
    assert "line 11" in notes


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "separator", ["\nBy decade\n{header}", "By decade\n{header}", "\n{other_header}", "\nWomen\n"]
)
@pytest.mark.parametrize("second_row_count", [2, 20])
def test_second_table_is_refused_by_line(write_file, read_columns, layout, separator, second_row_count):
    header, *rows = format_lines(LAYOUTS[layout])
    separator = separator.format(header=header, other_header=header.replace("a", "o"))
    with pytest.raises(InputError, match=r"Line 2[23] is not data"):
        read_columns(write_file("".join([header, *rows, separator, *rows[:second_row_count]])))


def test_small_table_above_a_wider_one_is_refused(write_file, read_columns):
    with pytest.raises(InputError, match="two tables"):
        read_columns(write_file("a,b\n1,2\n3,5\n6,9\n\n" + "".join(format_lines(LAYOUTS["label first"]))))


@pytest.mark.parametrize(
    "names", [["2019", "2020", "2021"], ["12", "24", "36"], ["1/22/20", "1/23/20", "1/24/20"]]
)
def test_values_that_label_columns_are_names(write_file, read_columns, names):
    expected = {"region": REGIONS} | dict.fromkeys(names, AMOUNTS)
    assert read_columns(write_file("".join(format_lines(expected))))[0] == expected


@pytest.mark.parametrize(
    "line", ["West,,", "West,NA,NA", "Alien: Romulus,2010,3", "Total,2010,3", "West,2010"]
)
@pytest.mark.parametrize("index", [1, 21])
def test_unusual_end_row_is_kept(write_file, read_columns, line, index):
    lines = format_lines(LAYOUTS["label first"])
    lines.insert(index, line + "\n")
    assert read_columns(write_file("".join(lines)))[0]["region"][index - 1] == line.partition(",")[0]


@pytest.mark.parametrize("line", ["about 3,4", "2010,n.k.", "2010p,3.5e", "<1,<2"])
@pytest.mark.parametrize("index", [1, 21])
def test_end_row_with_a_bad_cell_is_refused(write_file, read_columns, line, index):
    lines = format_lines(LAYOUTS["numbers"])
    lines.insert(index, line + "\n")
    with pytest.raises(InputError, match=f"in line {index + 1}"):
        read_columns(write_file("".join(lines)))


@pytest.mark.parametrize("label", ["", "Yhteensä"])
def test_exact_total_needs_no_known_label(write_file, read_columns, label):
    text = "".join(format_lines(LAYOUTS["label first"])) + f"{label},{sum(YEARS)},{sum(AMOUNTS)}\n"
    assert read_columns(write_file(text))[0] == LAYOUTS["label first"]


@pytest.mark.parametrize("marker", ["***", "*", "...", "…", ":", "--", "[x]"])
def test_publishers_marker_is_missing_among_numbers(write_file, read_columns, marker):
    assert read_columns(write_file(f"x,y\n1,{marker}\n2,5\n3,6\n4,{marker}\n"))[0] == {
        "x": [1, 2, 3, 4],
        "y": [None, 5, 6, None],
    }


def test_separator_may_change(write_file, read_columns):
    lines = format_lines(LAYOUTS["numbers"], "\t")
    assert (
        read_columns(write_file("".join(lines[:8]) + "".join(lines[8:]).replace("\t", "   ")))[0]
        == LAYOUTS["numbers"]
    )


def test_csv_field_limit_is_unchanged(write_file, read_columns):
    read_columns(write_file(f"remark,y\n{'a' * 200_000},1\n"))
    assert csv.field_size_limit() == 131_072


@pytest.mark.parametrize("line", [",-,-", "------,----,----", "======", "name,yyyy,EUR"])
def test_ruler_or_units_below_the_header_are_left_out(write_file, read_columns, line):
    header, *rows = format_lines(LAYOUTS["label first"])
    assert read_columns(write_file("".join([header, line + "\n", *rows])))[0] == LAYOUTS["label first"]


def test_units_may_include_a_number(write_file, read_columns):
    expected = {"year": YEARS, "paid": AMOUNTS, "weight": AMOUNTS}
    header, *rows = format_lines(expected)
    assert read_columns(write_file("".join([header, "yyyy,1000,kg\n", *rows])))[0] == expected


def test_sparse_first_row_without_a_header_is_data(write_file, read_columns):
    assert read_columns(write_file(",,,1,2\n" + "1.5,2,3,4,7\n" * 9))[0]["V4"] == [1] + [4] * 9


def test_sorted_labels_without_a_header_lose_no_row(write_file, read_columns):
    assert read_columns(write_file("a,yes\n" * 30 + "b,no\n" * 300))[0]["V1"] == ["a"] * 30 + ["b"] * 300


def test_star_ratings_are_labels(write_file, read_columns):
    assert read_columns(write_file("stars,y\n*,1\n***,2\n**,3\n"))[0]["stars"] == ["*", "***", "**"]


@pytest.mark.parametrize(
    "head",
    [
        "# year paid rate\n# yyyy EUR %\n",
        "# three plain words\n# made by us in 2024\n# year paid rate\n",
        "year paid rate\n4n 12n 8n\n",
        "year paid rate\nIssued 2024-01-02 10:00\n",
    ],
)
def test_header_is_found_among_comments_and_formats(write_file, read_columns, head):
    expected = {"year": YEARS, "paid": AMOUNTS, "rate": AMOUNTS}
    assert read_columns(write_file(head + "".join(format_lines(expected, " ")[1:])))[0] == expected


def test_many_rows_of_another_type_are_not_a_footer(write_file, read_columns):
    with pytest.raises(InputError, match="Line 302"):
        read_columns(
            write_file("a,b\n" + "1,2\n" * 300 + "".join(f"A{index},B{index}\n" for index in range(99)))
        )
