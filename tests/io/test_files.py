"""Round-trip tests of the supported file formats."""

import bz2
import gzip
import io
import lzma
import struct
import zipfile
from datetime import datetime

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from heldout.errors import InputError
from heldout.io.table import open_table, read_table

FRAME = pd.DataFrame({"x": [0.0, None, 1.5], "g": ["a", "b", "a"], "y": [3, 7, 6]})
EXPECTED_COLUMNS = {"x": [0, None, 1.5], "g": ["a", "b", "a"], "y": [3, 7, 6]}
CSV = FRAME.to_csv(index=False).encode()


def write_to_bytes(write, **options):
    buffer = io.BytesIO()
    write(buffer, **options)
    return buffer.getvalue()


def make_zip(*names):
    def write(buffer):
        with zipfile.ZipFile(buffer, "w") as archive:
            for name in names:
                archive.writestr(name, CSV)

    return write_to_bytes(write)


def make_workbook(**sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return write_to_bytes(workbook.save)


def make_sas_transport():
    """Return `FRAME` in the SAS transport format, which pandas cannot write. Numbers are IBM floats."""

    def make_record(text):
        return text.ljust(80).encode()

    def make_header(kind, counts="0" * 30):
        return make_record(f"HEADER RECORD*******{kind:8}HEADER RECORD!!!!!!!{counts}")

    def pad_to_record(data):
        return data + b" " * (-len(data) % 80)

    timestamp = "01JAN24:00:00:00"
    variables = [(1, b"x"), (2, b"g"), (1, b"y")]
    names = b"".join(
        struct.pack(">hhhh8s68xl52x", kind, 0, 8, index + 1, name.ljust(8), 8 * index)
        for index, (kind, name) in enumerate(variables)
    )
    rows = [(b"\0", b"a", b"\x41\x30"), (b".", b"b", b"\x41\x70"), (b"\x41\x18", b"a", b"\x41\x60")]
    return b"".join(
        [
            make_header("LIBRARY")
            + make_record(f"{'SAS     SAS     SASLIB  9.4':64}{timestamp}")
            + make_record(timestamp),
            make_header("MEMBER", "000000000000000001600000000140") + make_header("DSCRPTR"),
            make_record(f"{'SAS     DATA    SASDATA 9.4':64}{timestamp}") + make_record(timestamp),
            make_header("NAMESTR", "000000000300000000000000000000")
            + pad_to_record(names)
            + make_header("OBS"),
            pad_to_record(b"".join(x.ljust(8, b"\0") + g.ljust(8) + y.ljust(8, b"\0") for x, g, y in rows)),
        ]
    )


FORMATS = {
    "gzip": gzip.compress(CSV),
    "bzip2": bz2.compress(CSV),
    "xz": lzma.compress(CSV),
    "zstd": pa.compress(CSV, "zstd", asbytes=True),
    "zip": make_zip("table.csv", "__MACOSX/._table.csv"),
    "parquet": write_to_bytes(FRAME.set_axis([5, 3, 9]).to_parquet),
    "arrow": write_to_bytes(FRAME.to_feather),
    "excel": write_to_bytes(FRAME.to_excel),
    "old stata": write_to_bytes(FRAME.to_stata, write_index=False, version=114),
    "stata": write_to_bytes(FRAME.to_stata, write_index=False, version=118),
    "sas": make_sas_transport(),
}


@pytest.mark.parametrize("name", FORMATS)
def test_format_is_detected_from_file_or_stdin_content(write_file, read_columns, monkeypatch, name):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(FORMATS[name])))
    assert read_columns(write_file(FORMATS[name], "table"))[0] == read_columns("-")[0] == EXPECTED_COLUMNS


@pytest.mark.parametrize("name", FORMATS)
def test_truncated_file_raises(write_file, read_columns, name):
    with pytest.raises(InputError, match="Cannot read"):
        read_columns(write_file(FORMATS[name][: len(FORMATS[name]) // 2]))


def test_parquet_directory_preserves_order_partitions_and_widest_types(tmp_path, read_columns):
    for year, x in [(2, 1), (10, 2.5)]:
        (tmp_path / f"year={year}").mkdir()
        pd.DataFrame({"x": [x]}).to_parquet(tmp_path / f"year={year}" / "part.parquet")
    (tmp_path / "README.txt").write_text("Not data")
    assert read_columns(tmp_path)[0] == {"x": [1, 2.5], "year": [2, 10]}


def test_stata_column_is_factor_only_if_fully_labeled(write_file, read_columns):
    labels = {"sex": {1: "man", 2: "woman"}, "age": {99: "refused"}}
    frame = pd.DataFrame({"sex": [2, 1], "age": [30, 99]})
    columns, notes = read_columns(
        write_file(write_to_bytes(frame.to_stata, write_index=False, value_labels=labels))
    )
    assert columns == {"sex": ["woman", "man"], "age": [30, 99]}
    assert "some values of age" in notes


def test_workbook_skips_cover_and_title_and_types_cells(write_file, read_columns):
    rows = [
        [None, "Claims"],
        [],
        [None, "day", "paid ", "open", 2024],
        [None, datetime(1970, 1, 2, 12), 1.234, True, 1],
        [],
        [None, datetime(1970, 1, 3), "2,5", False, "#N/A"],
        [None, "Total", 3.734],
    ]
    path = write_file(make_workbook(About=[["Read me"]], Data=rows))
    columns, notes = read_columns(path)
    assert columns == {"day": [1.5, 2], "paid": [1.234, 2.5], "open": ["True", "False"], "2024": [1, None]}
    assert "The sheet Data was read, not About" in notes


def test_sheet_is_selected_by_name_or_number(write_file, read_columns):
    path = write_file(make_workbook(One=[["x"], [1]], Two=[["x"], [2], [3], ["three"]]))
    assert read_columns(path)[0] == {"x": [1]}
    for sheet in ("two", 2):
        with pytest.raises(InputError, match="'three' in sheet row 4"):
            read_columns(path, sheet=sheet)
    with pytest.raises(InputError, match="Did you mean Two"):
        read_columns(path, sheet="Twoo")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_zip("a.csv", "b.csv"), "several files: a.csv and b.csv"),
        (b'[{"x": 1}]', "JSON"),
        (b"<!DOCTYPE html>", "web page"),
        (gzip.compress(b"RDX3\nX\n"), "Cannot read"),
        (bytes(range(256)), "encoding"),
        (make_workbook(Blank=[]), "empty"),
    ],
    ids=["archive", "json", "html", "r", "binary", "blank"],
)
def test_unsupported_format_error_names_the_format(write_file, content, message):
    with pytest.raises(InputError, match=message):
        open_table(write_file(content))


def test_invalid_path_error_names_the_cause(write_file, tmp_path):
    write_file(CSV, "claims.csv")
    for path, message in [
        (tmp_path / "claim.csv", "Did you mean claims.csv"),
        (tmp_path / "no" / "claims.csv", "does not exist"),
        (tmp_path, "without Parquet files"),
    ]:
        with pytest.raises(InputError, match=message):
            open_table(path)


@pytest.mark.parametrize("labels", [[10, 2, None, 10], [2.5, 1, 1, None], [True, False, True, True]], ids=str)
def test_parquet_categorical_round_trips_as_factor(tmp_path, labels):
    frame = pd.DataFrame({"zone": pd.Categorical(labels), "n": [1, 2, 3, 4]})
    frame.to_parquet(tmp_path / "part.parquet")
    expected = open_table(frame).read_columns(["zone"])[0]["zone"]
    for data in (tmp_path / "part.parquet", tmp_path, read_table(tmp_path)):
        zone, n = open_table(data).read_columns(["zone", "n"])[0].values()
        assert (zone.kind, zone.levels, n.kind) == ("factor", expected.levels, "number")
        assert zone.values.tolist() == expected.values.tolist()


def test_parquet_directory_reports_skipped_files(tmp_path, read_columns):
    (directory := tmp_path / "_id=7").mkdir()
    for x, name in enumerate(["000000_0", "000001_0.snappy", "b.parquet", "_metadata", ".b.parquet"]):
        pd.DataFrame({"x": [x]}).to_parquet(directory / name)
    for name in ("_SUCCESS", "b.parquet.crc", "README.md"):
        (directory / name).touch()
    assert read_columns(tmp_path) == ({"x": [0, 1, 2], "_id": [7, 7, 7]}, "")
    (directory / "000002_0").write_text("x\n3\n")
    assert "not _id=7/000002_0." in read_columns(tmp_path)[1]
    (directory / "c.parquet").write_text("damaged")
    with pytest.raises(InputError, match="Cannot read"):
        read_columns(tmp_path)
