import html
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from heldout.cli import main

COMPARE = ["compare", "examples/curve.csv", "y ~ poly(x, 1..3)"]
FOLDS = ["folds", "A=1,2,3", "B=2,3,5"]


def run_cli(*arguments, **streams):
    command = [sys.executable, "-m", "heldout", *map(str, arguments)]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, **streams)


@pytest.mark.slow
def test_plot_is_written_and_report_records_command(tmp_path, capsys):
    plot, page = tmp_path / "a.svg", tmp_path / "a.html"
    arguments = [*COMPARE, "--plot", str(plot), "--picture", "learning", "--report", str(page)]
    assert main(arguments) == 0
    assert "Use y ~" in capsys.readouterr().out
    assert all("Would more data help?" in path.read_text("utf-8") for path in (plot, page))
    assert shlex.join(["heldout", *arguments]) in html.unescape(page.read_text("utf-8"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--plot", "a.jpg"], ".png or .svg or .pdf"),
        (["--report", "nowhere/a.html"], "does not exist"),
        (["--picture", "roc"], "Add --plot"),
        (["--plot", "a.png", "--picture", "lyft"], "Did you mean lift?"),
    ],
)
def test_output_options_are_validated_before_reading(options, message, capsys):
    assert main(["compare", "missing.csv", "y ~ x", *options]) == 2
    assert message in capsys.readouterr().err


def test_lesson_accepts_file(capsys):
    arguments = ["examples/curve.csv", "y ~ x", "--truth", "f", "--simulations", "20"]
    assert main(["lesson", *arguments]) == 0
    assert "your true signal" in " ".join(capsys.readouterr().out.split())


def test_folds_writes_plot_and_report(tmp_path):
    plot, page = tmp_path / "a.svg", tmp_path / "a.html"
    assert main([*FOLDS, "--plot", str(plot), "--report", str(page)]) == 0
    assert all("How far each is behind the best" in path.read_text("utf-8") for path in (plot, page))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("in.csv", ["compare", "-", "y ~ x", "--predictions"]),
        ("in.csv", [*COMPARE, "--test", "-", "--predictions"]),
        ("in.svg", ["decompose", "-", "y ~ x", "--plot"]),
        ("in.svg", ["bootstrap", "examples/curve.csv", "y ~ x", "--at", "-", "--plot"]),
        ("in.html", ["lesson", "-", "y ~ x", "--report"]),
    ],
)
def test_redirected_stdin_file_is_never_overwritten(name, arguments, tmp_path):
    path = shutil.copy("examples/curve.csv", tmp_path / name)
    with path.open() as stdin:
        process = run_cli(*arguments, path, stdin=stdin)
    assert (process.returncode, "is an input" in process.stderr) == (2, True)
    assert path.read_bytes() == Path("examples/curve.csv").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        COMPARE,
        FOLDS,
        ["decompose", "examples/curve.csv", "y ~ x"],
        ["bootstrap", "examples/curve.csv", "y ~ x", "--resamples", "20"],
        ["lesson", "--simulations", "20"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_failed_plot_keeps_other_outputs(arguments, tmp_path, capsys):
    plot, page = tmp_path / "a.png", tmp_path / "a.html"
    assert main([*arguments, "--json", "--plot", str(plot), "--picture", "roc", "--report", str(page)]) == 2
    out, err = capsys.readouterr()
    assert json.loads(out)
    assert (err.count("\n"), err.count("no plot roc, which needs")) == (1, 1)
    assert list(tmp_path.iterdir()) == [page]


def test_failed_plot_prints_notes(tmp_path, capsys):
    (path := tmp_path / "t.csv").write_text("x,y\n1,3\n2,7\n3,6\n4,10\n")
    assert (
        main(["compare", str(path), "y ~ poly(x, 3)", "--cv", "loo", "--plot", str(tmp_path / "a.png")]) == 2
    )
    out, err = capsys.readouterr()
    assert "Note: y ~ poly(x, 3): undefined" in out and "The notes say why" in err


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="There is no device that is always full")
def test_full_stdout_prints_one_error_and_writes_files(tmp_path):
    with Path("/dev/full").open("w") as full:
        runs = [
            run_cli(*arguments, stdout=full)
            for arguments in (["--help"], [*COMPARE, "--predictions", tmp_path / "a.csv"])
        ]
    for process in runs:
        assert (process.returncode, process.stderr.count("\n")) == (2, 1)
        assert process.stderr.startswith("heldout: Cannot write to standard output")
    assert (tmp_path / "a.csv").exists()


@pytest.mark.slow
def test_broken_pipe_exits_0_and_writes_files(tmp_path):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    process = run_cli(*COMPARE, "--predictions", tmp_path / "a.csv", stdout=write_fd)
    os.close(write_fd)
    assert (process.returncode, process.stderr, (tmp_path / "a.csv").exists()) == (0, "", True)


def test_missing_font_prints_one_warning(tmp_path, capsys):
    assert main([*FOLDS, "\U0010fff0=1,2,4", "--plot", str(tmp_path / "a.png")]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("heldout: warning: No installed font has")
