"""Run the commands of the pricing guide that lead from the policy file to the quotes, and check their files."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from python_calamine import CalamineWorkbook

import heldout as ho
from heldout.cli import main

ROOT = Path(__file__).parents[2]


@pytest.mark.integration
def test_commands_deliver_the_best_model(tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/glms.md").read_text("utf-8").replace("\\\n", " ")
    compare, predict = (shlex.split(line) for line in re.findall(r"(?m)^heldout (.*tariff\.json.*)", text))

    assert main([*compare, "--json"]) == 0
    verdicts = {row["label"]: row["verdict"] for row in json.loads(capsys.readouterr().out)["candidates"]}
    assert verdicts == {"current": "reference", "tweedie": "better", "two-part": "better"}
    assert "dislocation" in Path("review.html").read_text("utf-8").lower()
    assert {"age", "region", "vehicle"} < set(CalamineWorkbook.from_path("tariff.xlsx").sheet_names)

    assert main(predict) == 0
    quotes, renewals = pd.read_csv("quotes.csv"), pd.read_csv("examples/renewals.csv")
    two_part = next(argument for argument in compare if argument.startswith("two-part"))
    expected = ho.fit_model(two_part, "examples/motor.csv", family="tweedie:1.5", exposure="years")
    assert quotes.policy.equals(renewals.policy)
    np.testing.assert_allclose(quotes.prediction, expected.predict(renewals), rtol=1e-5)
