import contextlib
import json

import formulaic
import numpy as np
import pytest
from contract import simulate_table
from hypothesis import given, settings
from hypothesis import strategies as st

import heldout as ho
from heldout.formula.terms import parse_formula

TABLE = simulate_table(40)


def parse_terms(text, columns="abcdy"):
    ((formula, _),) = parse_formula(text, list(columns), str, (), nest=True)
    term_sets = {frozenset(v.label for v in term) for term in formula.terms}
    return term_sets | {frozenset("1")} if formula.intercept else term_sets


TERM_EXPRESSIONS = st.recursive(
    st.sampled_from("abcd"),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from("+*:/"), inner),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    TERM_EXPRESSIONS, st.sampled_from(["", " - a", " - 1", " + 0", " + (a + b + c)^2 - a:b", " + a * b:c"])
)
def test_terms_match_formulaic(right, tail):
    expected = {frozenset(f.expr for f in term.factors) for term in formulaic.Formula(right + tail)}
    assert parse_terms(f"y ~ {right}{tail}") == expected


def test_dot_excludes_roles_and_offsets():
    table = TABLE[["y", "x", "z", "w", "fold", "unit", "years"]]
    best = ho.compare("y ~ . - z + offset(log(years))", table, weights="w", cv="column:fold").best
    assert list(best.coefficients) == ["Intercept", "x", "unit"]


def test_quoted_names_and_comparisons_match_lstsq():
    table = TABLE.rename(columns={"x": "car age", "z": "z.score"})
    formula = (
        'y ~ `car age` + I(-z.score^2) + I(region == "east") + cut(year, c(2000, 2005, Inf)) + C(fold > 2)'
    )
    actual = ho.compare(formula, table).best.coefficients
    design = [np.ones(40), TABLE.x, -(TABLE.z**2), TABLE.region == "east", TABLE.year > 2005, TABLE.fold > 2]
    assert list(actual.values()) == pytest.approx(np.linalg.lstsq(np.array(design, float).T, TABLE.y)[0])
    assert list(actual)[1:4] == ["car age", "I(-z.score^2)", 'I(region == "east")[T.True]']


def test_ranges_make_candidates_and_labels():
    result = ho.compare({"smooth": "y ~ ns(x, 2..3)", "both": "y ~ poly(x, 1..2) * poly(z, 0..1)"}, TABLE)
    assert [candidate.label for candidate in result.candidates[:2]] == ["smooth (df=2)", "smooth (df=3)"]
    assert [candidate.parameters for candidate in result.candidates] == [3, 4, 2, 4, 3, 6]
    assert len({tuple(candidate.setting.items()) for candidate in result.candidates}) == 6


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("y", "not a formula"),
        ("y ~", "at its end"),
        ("y ~ x z", "backticks"),
        ("y ~ regoin", "Did you mean region"),
        ("y ~ x + x^2", r"write I\(x\^2\)"),
        ("y ~ y + x", "also a predictor"),
        ("y ~ sin(x)", "no function sin"),
        ("y ~ I(x * __import__('os'))", "no function __import__"),
        ("y ~ poly(region, 2)", "holds labels"),
        ("y ~ poly(x, 2.5)", "needs an integer"),
        ("y ~ log(claims)", r"log\(claims\) is not finite in rows"),
        ("y ~ cut(x, c(1, 2))", "outside the breaks"),
        ("y ~ (1 | region)", "random effect"),
        ("forrest: y ~ x", "Did you mean forest"),
        ("glm(lnk=log): y ~ x", "no option lnk"),
        ("y ~ " + "(" * 60 + "x" + ")" * 60, "nest at most 50"),
        ("y ~ " + "x + " * 30_000 + "x", "at most 100,000 characters"),
        ("y ~ poly(x, 1..99999999999)", "limit is 2,000"),
        ("y ~ " + " * ".join(f"I(x + {i})" for i in range(40)), "past 50,000 terms"),
        ("y ~ poly(x, 30) * poly(z, 30) * poly(w, 30)", "limit for this model is 6,000"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_formula_raises(model, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare(model, TABLE)


def test_error_names_identifier_column():
    table = {"y": np.arange(20_000.0) % 7, "policy": [f"P{i}" for i in range(20_000)]}
    with pytest.raises(ho.InputError, match=r"policy has 20,000 levels.*- policy"):
        ho.compare("y ~ .", table)


ATOMS = st.sampled_from(
    ["x", "z", "region", "year", "flag", "sold", ".", "0", "1", "2", "0..2", "'a'", "1e999"]
)
CALLS = ["poly", "ns", "bs", "cut", "C", "I", "log", "sqrt", "exp", "offset", "c", "", "-", "!"]
OPERATORS = st.sampled_from(["+", "-", "*", ":", "/", "^", ">", "==", "&", ",", ", knots="])
TREES = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds("{}({})".format, st.sampled_from(CALLS), inner)
        | st.builds("{} {} {}".format, inner, OPERATORS, inner)
        | st.builds(
            "{}({}, {})".format, st.sampled_from(CALLS[:4]), inner, st.sampled_from(["2", "3", "1..3"])
        )
    ),
    max_leaves=5,
)
RESPONSES = st.sampled_from(
    ["y", "a = y", "log(cost)", "sold", "kind", "glm(family=poisson): claims", "linear: sold"]
)


@pytest.mark.slow
@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.builds("{} ~ {}".format, RESPONSES | TREES, TREES) | st.text("yx~+(:=`, 1.)", max_size=12))
def test_any_model_string_succeeds_or_raises_input_error(model):
    with contextlib.suppress(ho.InputError):
        result = ho.compare(
            model, TABLE[["y", "x", "z", "region", "year", "flag", "sold", "cost", "kind", "claims"]], cv=3
        )
        json.dumps(result.to_dict(), allow_nan=False)
        assert str(result)
        assert all(
            candidate.status != "failed" or "converge" in candidate.reason for candidate in result.candidates
        )


def test_pmin_and_pmax_clip_values():
    table = TABLE.assign(capped=TABLE.x.clip(1, 2), least=TABLE[["x", "z"]].min(axis=1))
    models = ["y ~ pmax(pmin(x, 2), 1) + pmin(x, z, 9)", "y ~ capped + least"]
    actual, expected = ho.compare(models, table).candidates
    assert actual.test_error == pytest.approx(expected.test_error)


@pytest.mark.parametrize(
    ("term", "column", "base"),
    [
        ('relevel(region, ref="north")', "region", "north"),
        ('relevel(as.factor(fold), "3")', "fold", 3),
        ("relevel(fold, ref=2)", "fold", 2),
    ],
)
def test_relevel_sets_base_level(term, column, base):
    best, means = ho.compare(f"y ~ {term}", TABLE).best, TABLE.groupby(column).y.mean()
    assert list(best.coefficients.values()) == pytest.approx([means[base], *(means.drop(base) - means[base])])
    np.testing.assert_allclose(best.predict(TABLE[::-1]), means[TABLE[column][::-1]])


@pytest.mark.parametrize(
    ("term", "remedy"),
    [
        ('relevel(region, "North")', "Did you mean north"),
        ("relevel(region)", "one of its levels"),
        ('relevel(poly(x, 2), "a")', "needs a factor"),
        ('I(region == "North")', "no label 'North'. Did you mean north"),
        ('I(x * ("west" != region))', "no label 'west'"),
        ("pmin(x)", "two or more"),
        ("poly(x, 1:5)", r"as 1\.\.5"),
        ("fold %in% c(1, 2)", "To group levels"),
        ("scale(x)", "standardise in each fold"),
        ("tanh(x)", "pmin, pmax and ifelse"),
    ],
)
def test_invalid_term_error_gives_hint(term, remedy):
    with pytest.raises(ho.InputError, match=remedy):
        ho.compare(f"y ~ {term}", TABLE)


def test_statistic_rejects_unknown_label():
    with pytest.raises(ho.InputError, match="Did you mean north"):
        ho.bootstrap("mean(region == 'North')", TABLE)


def test_note_names_constant_factor():
    assert "I(x > 9) is False in every row in use" in ho.compare("y ~ z + I(x > 9)", TABLE).notes[0]


@pytest.mark.parametrize("name", ["CO(GT)", "km/h", "car-age"])
def test_name_with_operators_suggests_backticks(name):
    with pytest.raises(ho.InputError, match="needs its backticks"):
        ho.compare(f"y ~ {name}", {"y": range(20), name: range(20)})
