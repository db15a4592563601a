import json
from pathlib import Path

import pytest

from heldout.cli import main

CURVE = str(Path(__file__).parents[2] / "examples" / "curve.csv")


@pytest.fixture
def run_json(capsys):
    def as_json(*arguments):
        assert main([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return as_json


def test_decompose_reports_variance(run_json):
    output = run_json("decompose", CURVE, "y ~ poly(x, 1..5)", "--truth", "f", "--noise-sd", "0.3")
    assert output["best"] == "y ~ poly(x, 3)"
    assert [record["variance"] for record in output["candidates"]] == pytest.approx(
        [0.0015 * p for p in range(2, 7)]
    )
    assert "differences" in run_json("decompose", CURVE, "y ~ x", "--noise-sd", "differences")["noise_source"]


def test_bootstrap_reports_estimates(run_json):
    assert list(run_json("bootstrap", CURVE, "y ~ x")["estimates"]) == ["Intercept", "x"]
    assert len(run_json("bootstrap", CURVE, "y ~ x", "--at", CURVE, "--resamples", "20")["estimates"]) == 60
    output = run_json(
        "bootstrap", CURVE, "--statistic", "sd(y)", "--statistic", "r = cor(x, y)", "--resamples", "30"
    )
    assert {name: record["valid"] for name, record in output["estimates"].items()} == {"sd(y)": 30, "r": 30}


def test_folds_reports_best_and_steps(run_json):
    output = run_json("folds", "k=1=3,4,5", "B=1,2,3.5", "--train", "B=1", "--steps")
    assert (output["best"], output["candidates"][0]["label"]) == ("B", "k=1")
    assert "(3 + 4 + 5) / 3 = 4" in output["steps"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["folds", "A=1,2", "A=3,4"], "given twice"),
        (["folds", "1,2"], "Write a label"),
        (["folds", "A=1,,2"], "must be numbers"),
        (["bootstrap", CURVE], "either a model"),
        (["bootstrap", CURVE, "y ~ x", "--statistic", "mean(y)"], "either a model"),
        (["decompose", CURVE], "no model"),
    ],
)
def test_invalid_arguments_exit_2(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
