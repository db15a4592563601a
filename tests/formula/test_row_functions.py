"""The expected values are those of R 4, except that a missing value stays missing and labels stay labels."""

import numpy as np
import pytest
from policy_data import assert_results_equal, force_streaming, simulate_policies, write_table

import heldout as ho
from heldout.formula.bases import parse_input
from heldout.formula.expressions import evaluate_expression
from heldout.formula.parser import parse_expression
from heldout.io.columns.column import to_column

COLUMNS = {"x": [-1.5, 0.15, 2, 2.5, 0.35, None], "region": ["A", "B", "C", "A", None, "B"]}


def evaluate(text):
    columns = {name: to_column(values, name) for name, values in COLUMNS.items()}
    column = evaluate_expression(parse_input(parse_expression(text)).expression, columns, 6)
    if column.kind == "factor":
        return " ".join([*column.levels, "NA"][code] for code in column.values)
    return " ".join("NA" if np.isnan(value) else f"{value:g}" for value in column.values + 0.0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("floor(x)", "-2 0 2 2 0 NA"),
        ("ceiling(x)", "-1 1 2 3 1 NA"),
        ("round(x)", "-2 0 2 2 0 NA"),
        ("round(x, 1)", "-1.5 0.1 2 2.5 0.3 NA"),
        ("round(10 * x, digits=-1)", "-20 0 20 20 0 NA"),
        ('region %in% c("A", "C")', "True False True True NA False"),
        ('!region %in% "A"', "False True True False NA True"),
        ("x %in% c(-1.5, 1:3)", "True False True False False NA"),
        ("ifelse(x > 0, sqrt(x^2), 9)", "9 0.15 2 2.5 0.35 NA"),
        ("ifelse(x > 1, log2(x - 1) < 0.1, 5)", "5 5 1 0 5 NA"),
        ('ifelse(x < 1, "low", ifelse(x > 2, "high", "mid"))', "low low mid high low NA"),
        ('ifelse(region %in% c("A", "B"), no=region, yes="AB")', "AB AB C AB NA AB"),
    ],
)
def test_function_values(text, expected):
    assert evaluate(text) == expected


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ('region %in% c("east", "south")', r"write I\(region %in%"),
        ('I(region %in% c("east", "suoth"))', "Did you mean south"),
        ('I(age %in% c("a"))', "age has no label 'a'"),
        ("I(age %in% band)", "fixed values"),
        ("ifelse(age > 30, 1)", "three arguments"),
        ('ifelse(age > 30, "old", age)', "mixes labels and numbers"),
        ("ifelse(age > 30, ns(x, 2), 0)", "term of its own"),
        ("round(age, 0.5)", "needs an integer"),
        ("floor(region)", "holds labels"),
    ],
)
def test_invalid_term_is_refused(term, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare(f"cost ~ {term}", simulate_policies(100))


def test_streamed_levels_match_in_memory(tmp_path, monkeypatch):
    table = simulate_policies(500)
    formula = 'cost ~ ifelse(region %in% c("east", "south"), "rest", region) + C(floor(age / 20))'
    expected = ho.compare(formula, table)
    force_streaming(monkeypatch)
    assert_results_equal(ho.compare(formula, write_table(table, tmp_path, "file", [200])), expected)


@pytest.mark.parametrize(
    "term", ['I(zone %in% c("01", "03"))', 'I(zone != "02")', 'ifelse(zone == "02", 0, 1)']
)
@pytest.mark.parametrize("other_zone", ["03", "X"])
def test_a_column_compared_with_text_is_read_as_labels(term, other_zone, tmp_path):
    table = {"zone": ["01", "02", other_zone] * 2, "y": [1, 5, 1, 3, 7, 3]}
    ho.save_model(ho.fit_model(f"y ~ {term.replace('03', other_zone)}", table), tmp_path / "model.json")
    (tmp_path / "new.csv").write_text("id,zone\n1,01\n2,02\n")  # only digits, whatever the training rows held
    assert ho.load_model(tmp_path / "model.json").predict(tmp_path / "new.csv") == pytest.approx([2, 6])
