"""Actual against expected by omitted columns, and the dislocation from a reference."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from policy_data import force_streaming, write_table

import heldout as ho
from heldout.report.review import build_omitted_section, find_missed_columns

OPTIONS = {"family": "poisson", "exposure": "years", "cv": 3}


@pytest.fixture(scope="module")
def policies():
    rng, n = np.random.default_rng(1), 20_000
    table = pd.DataFrame(
        {
            "policy": [f"P{index}" for index in range(n)],
            "age": np.round(18 + 70 * rng.beta(2.2, 3, n)),
            "power": rng.lognormal(4, 0.3, n),
            "garage": rng.choice(["no", "yes"], n),
            "color": rng.choice(list("abcde"), n),
            "years": rng.uniform(0.5, 1, n),
        }
    )
    rate = 0.3 * (1 + 2 * (table.age <= 21)) * np.where(table.garage == "no", 1.3, 1) * table.power / 55
    claims = rng.poisson(table.years * rate)
    return table.assign(claims=claims, cost=rng.gamma(claims, 100), current=0.5 * table.years)


def test_omitted_columns_are_ranked_with_outcomes_last(policies):
    result = ho.compare("claims ~ log(power)", policies.drop(columns="current"), **OPTIONS)
    exhibits = result.exhibits()
    assert list(exhibits.factors) == ["power"]
    assert set(find_missed_columns(result._get_subject())) == {"age", "garage"}
    assert list(exhibits.omitted)[2:] == ["color", "cost"]
    sums = (
        policies.assign(expected=result.predictions().iloc[:, 0])
        .groupby("garage")[["claims", "expected"]]
        .sum()
    )
    bins = exhibits.omitted["garage"]
    assert_allclose(bins.weight * [bins.actual, bins.expected[0]], sums.T)
    assert "omitted:garage" in result.pictures() and "omitted:cost" not in result.pictures()


def test_youngest_ages_get_their_own_bands(policies):
    bins = ho.compare("claims ~ cut(age, c(0, 40, 99))", policies, **OPTIONS).exhibits().factors["age"]
    assert (policies.age <= 21).mean() < 0.02
    assert bins.names[0] in ("≤20", "≤21") and bins.actual[0] > 2 * bins.expected[0, 0]


def test_band_edges_are_round_and_in_the_columns_units(policies):
    names = ho.compare("claims ~ log(power)", policies, **OPTIONS).exhibits().factors["power"].names
    edges = [float(name.split()[-1].rstrip("]")) for name in names[1:-1]]
    assert len(names) > 16 and all(edge % 1 == 0 and 20 <= edge <= 150 for edge in edges)


def test_rows_that_were_dropped_or_held_out_stay_aligned(policies):
    table = policies[:3000].assign(power=policies.power.mask(policies.index % 7 == 0))
    for options, scored in (({"cv": 3}, table), ({"test": table[2000:]}, table[2000:])):
        result = ho.compare("claims ~ power", table, family="poisson", **options)
        bins = result.exhibits().omitted["color"]
        assert_allclose(bins.weight * bins.actual, scored.dropna().groupby("color").claims.sum())


@pytest.mark.parametrize("as_dict", [False, True])
def test_later_changes_to_the_table_do_not_alter_the_review(policies, as_dict):
    table = policies[["age", "power", "claims", "years"]][:2000].copy()
    table = {name: column.to_numpy(copy=True) for name, column in table.items()} if as_dict else table
    result = ho.compare("claims ~ power", table, **OPTIONS)
    expected = result.exhibits().omitted["age"]
    if as_dict:
        table["age"][:] = table["age"][::-1]
    else:
        table.loc[:, "age"] = table.age.to_numpy()[::-1]
    assert_allclose(result.exhibits().omitted["age"].actual, expected.actual)


def test_unreadable_columns_are_named(policies, tmp_path, monkeypatch):
    table = policies[["age", "power", "claims", "years"]][:900]
    table.to_csv(path := tmp_path / "policies.csv", index=False)
    from_file = ho.compare("claims ~ power", path, **OPTIONS)
    assert list(from_file.exhibits().omitted) == ["age"]
    path.unlink()
    force_streaming(monkeypatch, 300)
    for result in (from_file, ho.compare("claims ~ power", write_table(table, tmp_path, "file"), **OPTIONS)):
        assert build_omitted_section(result._get_subject()).notes[0].startswith("Not reviewed: age.")


@pytest.mark.slow
def test_dislocation_matches_pandas(policies, tmp_path):
    models = {"current": ho.FixedPredictions("current"), "new": "claims ~ log(power) + garage"}
    result = ho.compare(models, policies, reference="current", **OPTIONS)
    table, exhibits = policies.assign(new=result.predictions()["new"]), result.exhibits()
    edges = [-np.inf, -0.5, -0.3, -0.2, -0.1, -0.05, 0.05, 0.1, 0.2, 0.3, 0.5, np.inf]
    rebasing = table.new.sum() / table.current.sum()
    for dislocation, scale in ((exhibits.dislocation, 1), (exhibits.rebased_dislocation, rebasing)):
        bands = pd.cut(table.new / (scale * table.current) - 1, edges)
        sums = table.groupby(bands, observed=True)[["years", "claims", "new", "current"]].sum()
        bins = dislocation.bins
        assert_allclose(bins.weight, sums.years)
        assert_allclose(
            bins.weight * [bins.actual, *bins.expected], [sums.claims, sums.new, scale * sums.current]
        )
    assert (exhibits.rebased_dislocation.verdicts[1], exhibits.rebased_dislocation.verdicts[-1]) == (
        "supported",
    ) * 2
    assert "current" not in exhibits.omitted
    text = " ".join(str(result).split())
    assert "vs reference (SE)" in text and "predicts better than the reference, current." in text
    assert f"{table.claims.sum() / table.current.sum():.4f}" in text
    result.report(page := tmp_path / "review.html")
    assert f"changes the total by {rebasing - 1:+.1%}" in page.read_text("utf-8")


def test_experience_contradicts_a_move_from_a_better_reference(policies):
    result = ho.compare(
        {"good": "claims ~ power", "poor": "claims ~ color"}, policies, reference="good", **OPTIONS
    )
    dislocation = result.exhibits().dislocation
    assert (dislocation.label, dislocation.reference) == ("poor", "good")
    assert "supported" not in dislocation.verdicts and dislocation.verdicts[-1] == "contradicted"
    assert "Keep good: it is the reference" in str(result)


def test_one_large_claim_in_a_rare_level_is_not_a_pattern(policies):
    is_large = policies.index == policies.cost.idxmax()
    table = policies[["power", "years"]].assign(
        cost=policies.cost + 2e4 * is_large, rare=is_large | (policies.index < 20)
    )
    result = ho.compare("cost ~ power", table, family="tweedie:1.5", exposure="years", cv=3)
    bins = result.exhibits().omitted["rare"]
    assert bins.actual[1] - bins.expected[0, 1] > 5 * bins.margin[1]
    assert find_missed_columns(result._get_subject()) == []


def test_identifiers_are_not_reviewed(policies):
    table = policies[["policy", "age", "power", "claims", "years"]].assign(id=policies.index + 5000)
    assert list(ho.compare("claims ~ power", table, **OPTIONS).exhibits().omitted) == ["age"]
