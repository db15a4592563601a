import csv

import pandas as pd
import pyarrow as pa
import pytest

import heldout as ho
from heldout.errors import InputError
from heldout.io.output import check_writable, clean_prose, write_atomically, write_tables
from heldout.messages import escape_controls


def test_failed_write_keeps_original_and_removes_temp_file(tmp_path):
    path = tmp_path / "out.txt"
    path.write_text("old")

    def fail(temp_path):
        temp_path.write_text("half")
        raise OSError(28, "No space left on device")

    with pytest.raises(InputError, match="No space left"):
        write_atomically(path, fail)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


def test_write_uses_default_or_existing_permissions(tmp_path):
    path, ordinary = tmp_path / "out.svg", tmp_path / "ordinary"
    ordinary.touch()
    write_atomically(path, lambda temp_path: temp_path.write_text(temp_path.suffix))
    assert (path.read_text(), path.stat().st_mode) == (".svg", ordinary.stat().st_mode)
    path.chmod(0o600)
    write_atomically(path, lambda temp_path: temp_path.write_text("new"))
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


@pytest.mark.parametrize("name", ["in.csv", "parts/../in.csv", "soft.csv", "hard.csv", "parts/new.csv"])
def test_input_is_never_overwritten(tmp_path, name):
    source, directory = tmp_path / "in.csv", tmp_path / "parts"
    source.write_text("data")
    directory.mkdir()
    (tmp_path / "soft.csv").symlink_to(source)
    (tmp_path / "hard.csv").hardlink_to(source)
    with pytest.raises(InputError, match="input"):
        write_tables(iter([pa.table({"x": [1]})]), tmp_path / name, inputs=["-", source, directory])
    assert source.read_text() == "data"


@pytest.mark.parametrize(
    ("name", "message"), [("no/out.csv", "does not exist"), ("out.doc", r"\.csv"), (".", "directory")]
)
def test_unwritable_path_raises(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        check_writable(tmp_path / name, (), [".csv"])


@pytest.mark.parametrize(("name", "sep"), [("out.csv", ","), ("out.TSV", "\t")])
@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_spreadsheet_formulas_are_escaped(tmp_path, name, sep, dtype):
    formulas, literals = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t=1"], ["-2.5", "a-b", "a\r=1"]
    frame = pd.DataFrame({"=name": pd.Series(formulas + literals, dtype=dtype), "y": -1.5})
    write_tables(map(pa.table, [frame[:2], frame[2:]]), tmp_path / name)
    with (tmp_path / name).open(newline="") as file:
        rows = list(csv.reader(file, delimiter=sep))
    assert rows == [
        ["'=name", "y"],
        *[[cell, "-1.5"] for cell in ["'" + cell for cell in formulas] + literals],
    ]


def test_parquet_text_is_not_escaped(tmp_path):
    frame = pd.DataFrame({"=name": ["=1"], "y": [-1.5]})
    write_tables(iter([pa.table(frame)]), tmp_path / "out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet"), frame)


def test_control_characters_are_escaped():
    assert escape_controls("é\x1b[2J\r\x9b\u202e\nnext") == "é\\x1b[2J\\r\\x9b\\u202e\nnext"


def test_clean_prose_drops_period_after_formula_dot():
    assert clean_prose("Not y ~ .. Nor y ~ x + ..") == "Not y ~ . Nor y ~ x + ."
    assert clean_prose(text := "y ~ Rate.. + poly(x, 1 .. 5) + ... + ..z") == text


def test_file_read_by_read_table_is_protected_after_chdir_and_conversion(tmp_path, monkeypatch):
    text = "x,y\n" + "".join(f"{index},{index % 7}\n" for index in range(30))
    (tmp_path / "in.csv").write_text(text)
    monkeypatch.chdir(tmp_path)
    values = ho.read_table("in.csv").to_numpy()
    monkeypatch.chdir(tmp_path.parent)
    with pytest.raises(InputError, match="is an input"):
        ho.compare("y ~ .", (values[:, :1], values[:, 1])).write_predictions(tmp_path / "in.csv")
    assert (tmp_path / "in.csv").read_text() == text


def test_own_output_can_be_read_and_regenerated(tmp_path):
    for value in (1, 2):
        write_tables(iter([pa.table({"x": [value]})]), tmp_path / "out.csv")
        assert ho.read_table(tmp_path / "out.csv")["x"].tolist() == [value]
