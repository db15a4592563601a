from pathlib import Path

import numpy as np
import pandas as pd

import heldout as ho
from heldout.api.call_record import format_argument


def test_recorded_call_reproduces_result():
    models = {
        "a rather long label": ho.Linear("y ~ poly(x, 1..3)"),
        "tree": ho.Tree("y ~ x", depth=range(1, 3)),
    }
    result = ho.compare(models, Path("examples/curve.csv"), cv=ho.KFold(4, repeats=2), seed=np.int64(7))
    assert eval(result._call.text, {"ho": ho}).to_dict() == result.to_dict()


def test_format_argument_summarizes_tables_arrays_and_functions():
    assert format_argument(pd.DataFrame({"a": [1, 2]})) == "<DataFrame of 2 × 1>"
    assert (
        format_argument((np.zeros((1000, 2)), np.zeros(1000))) == "(<ndarray of 1,000 × 2>, <1,000 values>)"
    )
    assert format_argument(ho.Loss("gap", abs)) == "ho.Loss(name='gap', function=<function abs>)"


def test_recorded_call_lists_stdin_as_input(monkeypatch):
    with Path("examples/curve.csv").open() as file:
        monkeypatch.setattr("sys.stdin", file)
        assert ho.compare("y ~ x", "-")._call.inputs == ("-",)
