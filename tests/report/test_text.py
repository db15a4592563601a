import pytest

import heldout as ho
from heldout.io.plain_text import format_grid


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-9, 1e-2, 1, 1e4, 3e4, 1e6, 1e30])
def test_every_table_fits_80_columns_at_any_scale(scale):
    table = ho.read_table("examples/curve.csv").assign(y=lambda table: table.y * scale)
    models = ["y ~ poly(x, 1..3)", "y ~ x + I(x^2) + I(x > 0.5)"]
    results = [
        ho.compare(models, table, cv="5x2", also=["loo", "holdout:0.5x5", "3"]),
        ho.decompose(models, table, noise_sd=0.1 * scale, refits=50),
        ho.bootstrap(models[1], table, resamples=20),
    ]
    steps = ho.compare("y ~ poly(x, 3)", table.assign(x=table.x * scale), cv="loo").steps()
    for result in [*results, steps]:
        assert max(map(len, str(result).splitlines())) <= 80, result


def test_large_errors_use_scaled_unit():
    text = str(ho.compare_folds({"A": [1e12, 2e12, 3e12], "B": [2e12, 3e12, 5e12]}))
    assert "in units of 1e+12" in text and " 2.00000 " in text


def test_grid_splits_wide_table():
    a, b, c = (letter * 30 for letter in "abc")
    assert format_grid([["", a, b, c], ["label", "1", "2", "3"]]).split() == [
        a,
        b,
        "label",
        "1",
        "2",
        c,
        "label",
        "3",
    ]


def test_grid_puts_long_label_on_separate_line():
    assert format_grid([["a", "1"], ["b" * 77, "22"]]).splitlines() == ["  a   1", "  " + "b" * 77, "     22"]
