"""Combinations of levels that the training rows lack."""

import itertools

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from contract import SPLITS, assert_shortcut_is_refit, simulate_table

import heldout as ho


def simulate_zones(row_count=200, zone_count=60, seed=0):
    table = simulate_table(row_count, seed)
    zone = np.random.default_rng(seed).integers(0, zone_count, row_count)
    return table.assign(
        zone=[f"z{i}" for i in zone], area=[f"a{i % 4}" for i in zone], y=table.y + 5 * (zone % 4)
    )


@pytest.mark.parametrize("formula", ["y ~ zone + area", "y ~ area + zone", "y ~ 0 + zone + area"])
def test_unseen_nested_level_gets_parent_mean(formula):
    table = simulate_zones()
    best, areas = ho.compare(formula, table, weights="w").best, sorted(set(table.area))
    with pytest.warns(UserWarning, match="never saw"):
        actual = best.predict({"zone": ["new"] * 4, "area": areas})
    expected = [np.average(frame.y, weights=frame.w) for _, frame in table.groupby("area")]
    np.testing.assert_allclose(actual, expected)
    assert best.test_error < 1


@pytest.mark.parametrize("terms", ["region * rare", "rare * region", "0 + region * rare"])
def test_empty_cell_uses_main_effects(terms):
    table = simulate_table(120).query("rare != 'alone'")
    empty = (table.region == "east") & (table.rare == "common")
    expected = (
        smf.wls("y ~ region + rare", table[~empty], weights=table.w[~empty]).fit().predict(table[empty])
    )
    for order in itertools.permutations(["east", "north", "south"]):
        frame = table.assign(region=pd.Categorical(table.region, order))
        best = ho.compare(f"y ~ {terms}", frame[~empty], weights="w").best
        np.testing.assert_allclose(best.predict(frame[empty]), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("response", "family"), [("y", None), ("cost", "gamma")])
@pytest.mark.parametrize("seed", range(3))
def test_errors_ignore_term_and_level_order(response, family, seed):
    table = simulate_zones(seed=seed)
    reordered = table.assign(
        **{c: pd.Categorical(table[c], sorted(set(table[c]))[::-1]) for c in ("zone", "area")}
    )
    models = [f"{response} ~ {terms}" for terms in ("zone + area * rare + x", "x + rare * area + zone")]
    errors = [
        c.test_error
        for frame in (table, reordered)
        for c in ho.compare(models, frame, family=family).candidates
    ]
    np.testing.assert_allclose(errors, errors[0], rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("split", SPLITS)
def test_aliased_shortcut_matches_refit(split):
    table = simulate_zones(80, 20)
    models = [
        "y ~ zone + area + poly(x, 1..3)",
        "y ~ huge + area * region",
        "y ~ 0 + area + region:rare + year",
    ]
    assert_shortcut_is_refit(models, table, max_refit_count=int(split == "loo"), **SPLITS[split])
    assert_shortcut_is_refit(
        "cost ~ zone + area * rare", table, family="gamma", tolerance=1e-7, **SPLITS[split]
    )
