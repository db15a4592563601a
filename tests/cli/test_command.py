import json
import os
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from contract import simulate_table

from heldout.cli import main


@pytest.fixture
def file(tmp_path):
    simulate_table().rename(columns={"z": "z\x1b[31m"}).to_csv(tmp_path / "t.csv", index=False)
    return str(tmp_path / "t.csv")


def test_text_fits_80_columns_and_holds_no_control_codes(file, capsys):
    models = ["y ~ poly(x, 1..3) + region + year + rare + huge + tiny + flag + `z\x1b[31m`", "line = y ~ x"]
    assert main(["compare", file, *models, "--also", "loo", "--also", "holdout:0.5", "--cv", "5x2"]) == 0
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text
    assert "Use " in text


def test_json_reports_options(file, capsys):
    assert main(["compare", file, "sold ~ x", "--json", "--seed", "3", "--threshold", "0.3"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["best"], result["seed"], result["positive"], result["threshold"]) == (
        "sold ~ x",
        3,
        "yes",
        0.3,
    )


@pytest.mark.parametrize(
    "arguments", [["y ~ nothing"], [], ["y ~ x", "--seed", "one"], ["y ~ x", "--sed", "1"]]
)
def test_invalid_input_prints_one_line_and_exits_2(file, arguments, capsys):
    assert main(["compare", file, *arguments]) == 2
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)


def test_help_does_not_import_the_numerical_stack():
    code = "import sys, heldout.cli as c; c.main(['--help']); c.main(['compare', '--help'])"
    code += "; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_help_describes_each_command_and_the_flags_that_repeat(capsys):
    main(["--help"])
    described = re.findall(r"^. (\w+) +[A-Z]\w+ ", capsys.readouterr().out, re.MULTILINE)
    assert set(described) >= {"compare", "decompose", "bootstrap", "folds", "lesson"}
    main(["compare", "--help"])
    text = capsys.readouterr().out
    assert all(
        phrase in text for phrase in ("say which to use", "Show the working", "Repeat --na or --factors")
    )


@pytest.mark.parametrize("command", ["compare", "decompose", "bootstrap", "lesson"])
def test_unknown_flag_is_not_parsed_as_file(command, file, capsys):
    assert main([command, "--jsno", file, "y ~ x"]) == 2
    assert re.search("Unknown option.*--jsno", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("flag", "is_dropped"), [("--row-names", True), ("--row-names TRUE", True), ("--row-names false", False)]
)
def test_boolean_flag_accepts_separate_value(flag, is_dropped, tmp_path, capsys):
    (path := tmp_path / "t.csv").write_text(",x,y\na,1,3\nb,2,7\nc,3,6\nd,4,10\n")
    assert main(["compare", str(path), "y ~ x", "--cv", "loo", *flag.split(), "--json", "yes"]) == 0
    notes = json.loads(capsys.readouterr().out)["notes"]
    assert any("V1" in note for note in notes) != is_dropped


def test_hyphen_reads_stdin_and_output_is_utf8():
    process = subprocess.run(
        [sys.executable, "-m", "heldout", "compare", "-", "y ~ x", "--cv", "loo", "--steps"],
        input=b"x,y\n1,3\n2,7\n3,6\n4,10\n",
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert "x̄ = Σx / n = 2.5" in process.stdout.decode()


def test_test_sheet_selects_test_set(tmp_path, capsys):
    train, test = simulate_table(60)[["x", "y"]], simulate_table(25, seed=1)[["x", "y"]]
    with pd.ExcelWriter(tmp_path / "book.xlsx") as workbook:
        train.to_excel(workbook, sheet_name="old", index=False)
        test.to_excel(workbook, sheet_name="new", index=False)
    assert (
        main(
            [
                "compare",
                str(tmp_path / "book.xlsx"),
                "y ~ x",
                "--sheet",
                "old",
                "--test-sheet",
                "new",
                "--json",
            ]
        )
        == 0
    )
    errors = test.y - np.polyval(np.polyfit(train.x, train.y, 1), test.x)
    assert json.loads(capsys.readouterr().out)["candidates"][0]["test_error"] == pytest.approx(
        (errors**2).mean()
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("book.xlsx", "another sheet"), ("book.xlsx --sheet new", "another sheet"), ("a.csv", "not a workbook")],
)
def test_test_sheet_must_differ_from_training_sheet(arguments, message, capsys):
    file, *options = arguments.split()
    assert main(["compare", file, "y ~ x", "--test-sheet", "new", *options]) == 2
    assert message in capsys.readouterr().err
