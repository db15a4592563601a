"""Errors and predictions where the training rows leave coefficients undetermined. The data are simulated."""

import numpy as np
import pandas as pd
import pytest

import heldout as ho


def simulate_table(seed, row_count=150):
    rng = np.random.default_rng(seed)
    codes, x, z = rng.integers(0, 40, row_count), rng.normal(10, 3, row_count), rng.normal(size=row_count)
    return pd.DataFrame(
        {
            "postcode": [f"P{code}" for code in codes],
            "region": [f"R{code % 4}" for code in codes],
            "density": 100 * np.sin(codes),
            "income": np.cos(2 * codes),
            "x": x,
            "z": z,
            "double": 2 * x + 5 * (np.arange(row_count) == 3),
            "y": codes % 4 * x + z + rng.normal(size=row_count),
            "claims": rng.poisson(np.exp(0.3 * z - 0.3)),
            "separated": np.where(z + codes % 4 / 2 > 0.7, "yes", "no"),
        }
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize(
    ("response", "terms"),
    [
        ("y", ("postcode*x", "region*x")),
        ("y", ("postcode:z", "region:z", "x")),
        ("y", ("postcode", "density", "income")),
        ("y", ("x", "double", "z")),
        ("claims", ("postcode", "density", "income")),
        ("claims", ("postcode", "region", "z")),
        ("separated", ("postcode", "density", "income")),
        ("separated", ("region*z", "x", "double")),
    ],
)
def test_error_is_independent_of_term_order(response, terms, seed):
    options = {"claims": {"family": "poisson"}, "separated": {"loss": "log-loss"}}.get(response, {})
    formulas = [f"{response} ~ {' + '.join(order)}" for order in (terms, terms[::-1])]
    forward, backward = ho.compare(formulas, simulate_table(seed), cv=4, **options).candidates
    assert forward.status == "ok"
    assert forward.test_error == pytest.approx(backward.test_error, rel=1e-6)


@pytest.mark.parametrize("terms", ["postcode*x + region*x", "region*x + postcode*x"])
@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_postcode_with_one_row_gets_its_regions_slope(terms, unit):
    slopes = {"a": 1.0, "b": 3.0, "single": 0.0, "c": 10.0, "d": 20.0}
    table = pd.DataFrame(
        [
            (name, x, slope * x)
            for name, slope in slopes.items()
            for x in ([2] if name == "single" else range(8))
        ],
        columns=["postcode", "x", "y"],
    )
    table = table.assign(region=np.where(table.postcode.isin(["c", "d"]), "south", "north"), x=table.x * unit)
    new_rows = {"postcode": ["single"] * 2, "region": ["north"] * 2, "x": [2 * unit, 5 * unit]}
    assert ho.compare(f"y ~ {terms}", table).best.predict(new_rows) == pytest.approx([0, 6], abs=1e-7)


def test_polynomial_path_aliased_with_a_factor_matches_single_degrees():
    table = simulate_table(0)
    path = ho.compare("y ~ postcode + poly(income, 1..3)", table, cv=4)
    separate_result = ho.compare(
        [f"y ~ poly(income, {degree}) + postcode" for degree in (1, 2, 3)], table, cv=4
    )
    assert path.table().test_error.tolist() == pytest.approx(separate_result.table().test_error.tolist())
