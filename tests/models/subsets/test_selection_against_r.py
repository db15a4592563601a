"""Subset and Stepwise against R's leaps and step, on the simulated data of make_expected.R."""

import json
from collections import Counter
from pathlib import Path

import pytest

import heldout as ho

TABLE = Path(__file__).with_name("simulated.csv")
EXPECTED = json.loads(Path(__file__).with_name("expected.json").read_text())


def normalize_term(name):
    return ":".join(sorted(name.replace("[T.", "").replace("]", "").split(":")))


def assert_matches_r(candidate, expected, tolerance):
    full_terms, *fold_terms = ([normalize_term(name) for name in terms] for terms in expected["terms"])
    counts = Counter(name for terms in fold_terms for name in terms)
    frequencies = {
        normalize_term(name): value for name, value in candidate.selection_frequency.items() if value
    }
    assert candidate.route == "exact"
    assert sorted(map(normalize_term, candidate.terms)) == sorted(full_terms)
    assert frequencies == {name: count / len(fold_terms) for name, count in counts.items()}
    assert candidate.test_error == pytest.approx(expected["test_error"], rel=tolerance)


@pytest.mark.parametrize("method", EXPECTED["subset"])
def test_subset_matches_leaps_at_every_size(method):
    model = ho.Subset("y ~ x1 + x2 + x3 + x4 + x5 + x6 + x7 + x8 + region", method=method)
    result = ho.compare(model, TABLE, cv="column:fold", weights="w")
    for size, (candidate, expected) in enumerate(
        zip(result.candidates, EXPECTED["subset"][method], strict=True), 1
    ):
        assert_matches_r(candidate, expected, 1e-9)
        assert (candidate.parameters, list(candidate.coefficients)) == (
            size + 1,
            ["Intercept", *candidate.terms],
        )


def test_expected_values_distinguish_the_methods():
    assert len({json.dumps(path) for path in EXPECTED["subset"].values()}) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "expected", EXPECTED["stepwise"], ids=lambda case: f"{case['family']}-{case['criterion']}"
)
def test_stepwise_matches_step(expected):
    model = ho.Stepwise(expected["formula"], expected["criterion"], expected["family"], expected["link"])
    best = ho.compare(model, TABLE, cv="column:fold", loss="deviance").best
    assert_matches_r(best, expected, 1e-7)
    assert best.aic == pytest.approx(expected["aic"], rel=1e-7)
