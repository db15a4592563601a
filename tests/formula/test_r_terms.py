"""Formula expansion against values recorded from R."""

from pathlib import Path

from heldout.formula.terms import parse_formula


def expand_formula(text):
    ((formula, _),) = parse_formula(text, list("yabcde"), str, [], nest=False)
    labels = (":".join(variable.label for variable in term) for term in formula.terms)
    return " ".join([str(int(formula.intercept)), *labels])


def test_terms_and_intercept_match_r():
    lines = Path(__file__).with_name("r_terms.tsv").read_text().splitlines()[1:]
    expected = dict(line.split("\t") for line in lines)
    assert len(expected) == 300
    assert {text: expand_formula(text) for text in expected} == expected
