"""Statistical packages' formats, Parquet dialects, size limits and files that change."""

import gzip
import lzma
import zipfile
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import rdata
from policy_data import force_streaming, is_streamed

import heldout as ho
from heldout.io.table import open_table


def test_r_classes_keep_their_meaning(read_columns):
    """R wrote frame.rds, with saveRDS, from columns of class integer, factor, Date, POSIXct and difftime."""
    columns, _ = read_columns(Path(__file__).with_name("frame.rds"))
    assert columns == {
        "n": [1, None],
        "f": [None, "a"],
        "day": [2, None],
        "time": [0.5, None],
        "span": [1.5, None],
    }


def test_r_file_of_several_frames_needs_a_name(tmp_path, read_columns):
    rdata.write_rda(
        path := tmp_path / "a.rda", {"one": pd.DataFrame({"x": [1.0]}), "two": pd.DataFrame({"x": [2.0]})}
    )
    assert read_columns(path, sheet="two")[0] == {"x": [2]}
    with pytest.raises(ho.InputError, match="one and two"):
        read_columns(path)


def test_spss_labels_and_user_missing_values(tmp_path, read_columns):
    pyreadstat.write_sav(
        pd.DataFrame({"sex": [2.0, 1, 1], "age": [30.0, 99, 85]}),
        str(path := tmp_path / "a.sav"),
        variable_value_labels={"sex": {1: "man", 2: "woman"}, "age": {85: "85 or over"}},
        missing_ranges={"age": [99]},
    )
    assert read_columns(path)[0] == {"sex": ["woman", "man", "man"], "age": [30, None, 85]}


@pytest.mark.parametrize("version", [5, 8])
def test_xport_keeps_rows_that_end_in_blanks(tmp_path, read_columns, version):
    expected = {"Y": list(range(50)), "G": ["a" * 30] + ["b"] * 49}
    pyreadstat.write_xport(pd.DataFrame(expected), str(tmp_path / "a.xpt"), file_format_version=version)
    assert read_columns(tmp_path / "a.xpt")[0] == expected


def test_int96_dates_past_2262(tmp_path, read_columns):
    table = pa.table({"end": pa.array([datetime(2500, 1, 1)], pa.timestamp("us"))})
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    expected = {"end": [(datetime(2500, 1, 1) - datetime(1970, 1, 1)).days]}
    assert read_columns(tmp_path / "a.parquet")[0] == read_columns(tmp_path)[0] == expected


@pytest.mark.parametrize("partition_by", [None, "year"])
def test_polars_parquet_equals_its_frame(tmp_path, monkeypatch, partition_by):
    groups = pl.Series(list("zma") * 20, dtype=pl.Categorical)
    frame = pl.DataFrame({"g": groups, "year": np.repeat([2023, 2024], 30), "y": np.sin(np.arange(60))})
    frame.write_parquet(path := tmp_path / "table", partition_by=partition_by)
    expected = pytest.approx(dict(ho.compare("y ~ .", frame).best.coefficients))
    assert dict(ho.compare("y ~ .", path).best.coefficients) == expected
    force_streaming(monkeypatch)
    assert is_streamed(result := ho.compare("y ~ .", path))
    assert dict(result.best.coefficients) == expected


def save_workbook(path, stray_cell=None):
    workbook = openpyxl.Workbook()
    for row in [("y", "span"), (1, timedelta(hours=6)), (2, timedelta(hours=36))]:
        workbook.active.append(row)
    if stray_cell:
        workbook.create_sheet("Notes")[stray_cell] = "checked"
    workbook.save(path)
    return path


@pytest.mark.parametrize("cell", ["XFD1048576", "Z1048576"])
def test_sheet_extent_has_a_limit(tmp_path, read_columns, cell):
    path = save_workbook(tmp_path / "a.xlsx", cell)
    with pytest.raises(ho.InputError, match="Notes extends to row 1,048,576"):
        read_columns(path)
    assert read_columns(path, sheet=1)[0]["y"] == [1, 2]


def test_workbook_durations_are_days(tmp_path, read_columns):
    assert read_columns(save_workbook(tmp_path / "a.xlsx"))[0]["span"] == [0.25, 1.5]


def test_decompressed_size_has_a_limit(tmp_path, write_file, monkeypatch):
    monkeypatch.setattr("heldout.io.compression.MIN_SIZE_LIMIT", 100_000)
    text = b"x,y\n" + b"1,2\n" * 200_000
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", text)
    for path in (
        tmp_path / "a.zip",
        write_file(gzip.compress(text), "a.gz"),
        write_file(lzma.compress(text), "a.xz"),
    ):
        with pytest.raises(ho.InputError, match="decompresses to more than"):
            open_table(path)


def test_parquet_file_truncated_after_opening_is_refused(tmp_path):
    pq.write_table(pa.table({"x": np.random.default_rng(0).random(300_000)}), path := tmp_path / "a.parquet")
    table = open_table(path)
    path.write_bytes(b"")
    with pytest.raises(ho.InputError, match=r"Cannot read|changed"):
        table.read_columns(["x"])


def test_text_file_truncated_during_the_read_is_refused(write_file, monkeypatch):
    path = write_file("x,y\n1,2\n3,4\n")

    def truncate_and_read(file):
        file.write_text("x,y\n1,2\n")
        return file.read_text().encode()

    monkeypatch.setattr(Path, "read_bytes", truncate_and_read)
    with pytest.raises(ho.InputError, match="changed while it was being read"):
        open_table(path)


def test_read_table_accepts_lists():
    assert ho.read_table({"x": [1, 2], "g": ["a", "b"]}).to_dict("list") == {"x": [1, 2], "g": ["a", "b"]}


def test_streamed_training_file_lends_its_conventions(write_file, monkeypatch):
    rows = "".join(f"{index},5;{index % 28 + 1}/03/2024;{2 * index + 1}\n" for index in range(100))
    training = write_file("x;day;y\n" + rows)
    test = write_file("x;day;y\n1,125;1/2/2024;2,25\n2,500;3/4/2024;5\n", "test.csv")
    force_streaming(monkeypatch)
    result = ho.compare("y ~ x + day", training, test=test)
    assert is_streamed(result)
    assert result.best.test_error == pytest.approx(0, abs=1e-12)
