"""Relativities, and premiums recomputed from a written rating table by plain lookups."""

import pickle

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import heldout as ho
from heldout.cli import main

OPTIONS = {"family": "poisson", "exposure": "years"}
FULL_FORMULA = "claims ~ fuel * region + cut(power, c(0, 60, 90, Inf)) + s(age) + re(postcode)"


@pytest.fixture(scope="module")
def policies():
    rng, n = np.random.default_rng(0), 4000
    table = pd.DataFrame(
        {
            "age": rng.integers(18, 80, n),
            "power": rng.integers(30, 150, n),
            "region": rng.choice(["east", "north", "west"], n, p=[0.2, 0.5, 0.3]),
            "fuel": rng.choice(["diesel", "petrol"], n, p=[0.3, 0.7]),
            "postcode": rng.integers(0, 60, n),
            "density": rng.lognormal(4, 1, n),
            "years": rng.uniform(0.2, 1, n),
        }
    )
    eta = (
        8 / table.age
        + table.power / 300
        + 0.3 * (table.region == "east")
        + rng.normal(0, 0.3, 60)[table.postcode]
    )
    claims = rng.poisson(table.years * np.exp(eta - 1 + 0.1 * np.log(table.density)))
    return table.assign(claims=claims, cost=rng.gamma(2 * claims, 3 * table.power))


def look_up_rates(path, policies):
    """Follow the instructions of a CSV rating table, without heldout."""
    cells = pd.read_csv(path, dtype={"level": str, "level_2": str})
    rates = np.full(len(policies), cells.relativity[0])
    for _, table in cells[1:].groupby("term"):
        matches = np.ones((len(policies), len(table)), bool)
        for suffix in ("", "_2"):
            if f"column{suffix}" not in table or table[f"column{suffix}"].isna().all():
                continue
            values, levels = policies[table[f"column{suffix}"].iloc[0]], table[f"level{suffix}"].to_numpy()
            if f"up_to{suffix}" in table and table[f"up_to{suffix}"].notna().all():
                levels = table[f"up_to{suffix}"].to_numpy()
                keys = [levels[levels >= value].min() for value in values]
            elif "(new level)" in levels:
                keys = [str(value) if str(value) in levels else "(new level)" for value in values]
            else:
                levels = levels.astype(float)
                keys = [levels[levels <= value].max() for value in values]
            matches &= np.array(keys, object)[:, None] == levels
        assert (matches.sum(axis=1) == 1).all()
        rates *= table.relativity.to_numpy()[matches.argmax(axis=1)]
    return rates


@pytest.mark.parametrize(
    "model",
    [
        FULL_FORMULA,
        "claims ~ 1",
        "claims ~ 0 + region + fuel",
        "claims ~ region:age + region:fuel",
        "claims ~ age + I(age^2) + log(power) + cut(age, c(0, 25, Inf))",
        "claims ~ cut(power, 4) + poly(age, 3)",
        'claims ~ relevel(cut(age, c(0, 25, 60, Inf)), ref="(25, 60]") * fuel',
        "claims ~ fuel + s(age, by=fuel)",
        "claims ~ te(age, power)",
        "cap(claims, 2) ~ region + age",
        ho.Ridge("claims ~ region + ns(age, 3)", penalty=30),
        ho.Lasso("claims ~ region + fuel + age", penalty=0.01),
    ],
    ids=str,
)
def test_lookups_reproduce_predict(policies, tmp_path, model):
    fitted = ho.fit_model(model, policies, **OPTIONS)
    fitted.write_rating_table(path := tmp_path / "tariff.csv")
    sample = policies[:200]
    assert_allclose(look_up_rates(path, sample) * sample.years, fitted.predict(sample), rtol=1e-9)


def test_lookups_reproduce_frequency_severity_and_log_response(policies, tmp_path):
    two_part = ho.FrequencySeverity("claims ~ s(age) + region", "cap(cost, 900) ~ log(power) + region")
    claimants = policies.query("claims > 0")
    for fitted in (
        ho.fit_model(two_part, policies, family="tweedie:1.5", exposure="years"),
        ho.fit_model("log(cost) ~ power + fuel", claimants),
    ):
        fitted.write_rating_table(path := tmp_path / "tariff.csv")
        assert_allclose(
            look_up_rates(path, claimants[:99]), fitted.predict(claimants[:99], "rate"), rtol=1e-9
        )


def test_lookups_reproduce_new_levels_under_other_bases_after_loading(policies, tmp_path):
    fitted = ho.fit_model(FULL_FORMULA, policies, **OPTIONS)
    bases = {"region": "west", "age": 40, "postcode": 7}
    ho.save_model(fitted, tmp_path / "model.json")
    loaded = ho.load_model(tmp_path / "model.json")
    for restored in (loaded, pickle.loads(pickle.dumps(fitted))):
        pd.testing.assert_frame_equal(restored.get_relativities(bases), fitted.get_relativities(bases))
        pd.testing.assert_frame_equal(restored.get_coefficients(), fitted.get_coefficients())
    loaded.write_rating_table(path := tmp_path / "tariff.csv", base_levels=bases)
    renewals = policies[:50].assign(region=["south", "east"] * 25, postcode=[3] * 25 + [999] * 25)
    with pytest.warns(UserWarning, match="never saw"):
        assert_allclose(look_up_rates(path, renewals), fitted.predict(renewals, "rate"), rtol=1e-9)


def test_level_without_claims_has_relativity_zero(policies, tmp_path):
    table = policies.assign(claims=policies.claims * (policies.region != "north"))
    table["claims"] *= (table.region != "east") | (table.fuel != "diesel")
    fitted = ho.fit_model("claims ~ region * fuel + age", table, **OPTIONS)
    regions = fitted.get_relativities().query("term == 'region'").set_index("level").relativity
    assert (regions["north"], regions["west"]) == (0, 1)
    fitted.write_rating_table(path := tmp_path / "tariff.csv")
    assert_allclose(look_up_rates(path, table[:200]), fitted.predict(table[:200], "rate"), rtol=1e-9)
    with pytest.raises(ho.InputError, match="expected total is zero"):
        fitted.get_relativities({"region": "north"})


def test_grid_states_its_largest_error(policies, tmp_path):
    fitted = ho.fit_model("claims ~ log(density) + offset(log(power))", policies, **OPTIONS)
    fitted.write_rating_table(path := tmp_path / "tariff.csv")
    cells = pd.read_csv(path)
    error = np.abs(
        look_up_rates(path, policies) * policies.power / fitted.predict(policies, "rate") - 1
    ).max()
    assert len(cells) <= 501 and 0 < error < 0.05
    assert f"{error:.3%}" in cells.note[0] and "exp(log(power))" in cells.note[0]


def test_one_factor_matches_closed_form(policies):
    sums = policies.groupby("region")[["years", "claims"]].sum()
    fitted, rates = ho.fit_model("claims ~ region", policies, **OPTIONS), sums.claims / sums.years
    for base_levels, base in ((None, "north"), ({"region": "east"}, "east")):
        table = fitted.get_relativities(base_levels)
        se = np.sqrt(1 / sums.claims + 1 / sums.claims[base]) * (sums.index != base)
        assert table.level.tolist() == sums.index.tolist()
        assert_allclose(table.attrs["base_rate"], rates[base], rtol=1e-8)
        assert_allclose(table.relativity, rates / rates[base], rtol=1e-8)
        assert_allclose(table.upper, rates / rates[base] * np.exp(1.959964 * se), rtol=1e-6)
        assert_allclose(
            table[["exposure", "actual", "expected"]], sums[["years", "claims", "claims"]], rtol=1e-7
        )


def test_credibility_intervals_match_dense_posterior(policies):
    fitted = ho.fit_model("claims ~ fuel + re(postcode)", policies, **OPTIONS)
    effects = fitted.get_coefficients().estimate.to_numpy()[2:]
    mu = fitted.predict(policies)
    x = np.column_stack([np.ones(len(mu)), policies.fuel == "petrol", np.eye(60)[policies.postcode]])
    penalty = (x[:, 2:].T @ (policies.claims - mu)) @ effects / (effects @ effects)  # from stationarity
    covariance = np.linalg.inv(x.T @ (x * mu[:, None]) + np.diag([0, 0] + [penalty] * 60))
    assert_allclose(fitted.get_coefficients().se, np.sqrt(covariance.diagonal()), rtol=1e-3)
    table = fitted.get_relativities({"postcode": 0}).query("term == 're(postcode)'")
    variances = covariance.diagonal()[2:] + covariance[2, 2] - 2 * covariance[2, 2:]
    assert_allclose(np.log(table.upper / table.relativity), 1.959964 * np.sqrt(variances), rtol=1e-3)


@pytest.mark.parametrize(
    ("base_levels", "message"),
    [
        ({"regoin": "east"}, "Did you mean region"),
        ({"region": "East"}, "Did you mean east"),
        (["east"], "must map"),
    ],
)
def test_invalid_base_levels_are_refused(policies, base_levels, message):
    with pytest.raises(ho.InputError, match=message):
        ho.fit_model("claims ~ region", policies, **OPTIONS).get_relativities(base_levels)


@pytest.mark.parametrize("model", ["cost ~ age", "tree(depth=2): cost ~ age"])
def test_model_that_does_not_multiply_is_refused(policies, tmp_path, model):
    with pytest.raises(ho.InputError, match="link='log'"):
        ho.fit_model(model, policies).write_rating_table(tmp_path / "tariff.xlsx")
    assert not list(tmp_path.iterdir())


def test_workbook_keeps_text_as_text(tmp_path):
    levels, name = ["007", "<r>&</r>", "=1+1", "@SUM(A1)", "https://example.com"], "=a/[b]"
    table = {name: levels * 4, "Summary": [1, 2] * 10, "y": np.arange(20) % 7 + 1}
    fitted = ho.fit_model(f"y ~ `{name}` + Summary", table, family="poisson")
    fitted.write_rating_table(tmp_path / "tariff.xlsx")
    workbook = openpyxl.load_workbook(tmp_path / "tariff.xlsx")
    assert workbook.sheetnames == ["Summary", "=a  b", "Summary 2", "Coefficients"]
    cells = [cell for sheet in workbook for row in sheet.iter_rows() for cell in row]
    assert {cell.data_type for cell in cells} == {"s", "n"} and not any(cell.hyperlink for cell in cells)
    by_level, by_number = (
        {row[0]: row[1] for row in list(sheet.values)[4:]} for sheet in workbook.worksheets[1:3]
    )
    rates = [
        workbook["Summary"]["B3"].value * by_level[a] * by_number[b]
        for a, b in zip(table[name], table["Summary"], strict=True)
    ]
    assert_allclose(rates, fitted.predict(table))
    fitted.write_rating_table(tmp_path / "tariff.csv")
    assert '"\'=1+1"' in (tmp_path / "tariff.csv").read_text("utf-8")


@pytest.mark.parametrize("command", ["fit", "compare"])
def test_command_writes_rating_table(policies, tmp_path, command):
    policies.to_parquet(data := tmp_path / "policies.parquet")
    path = tmp_path / "tariff.csv"
    arguments = [command, str(data), "claims ~ region + age", "--family", "poisson", "--exposure", "years"]
    assert main([*arguments, "--rating-table", str(tmp_path / "tariff.pdf")]) == 2
    assert main([*arguments, "--json", "--rating-table", str(path)]) == 0
    expected = ho.fit_model("claims ~ region + age", policies, **OPTIONS).predict(policies[:50], "rate")
    assert_allclose(look_up_rates(path, policies[:50]), expected, rtol=1e-6)
