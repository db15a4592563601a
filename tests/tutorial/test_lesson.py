import json

import numpy as np
import pandas as pd
import pytest
from numpy.polynomial import Polynomial

import heldout as ho
from heldout.tutorial.records import FoldSimulation

CURVE = pd.read_csv("examples/curve.csv")


@pytest.fixture(scope="module")
def lesson():
    return ho.lesson(simulations=30)


def test_lesson_train_error_decreases_while_test_error_is_u_shaped(lesson):
    train, test = np.array(
        [(candidate.train_error, candidate.test_error) for candidate in lesson.tested.candidates]
    ).T
    x, y_train, y_test = lesson.data.train["x"], lesson.data.train["y"], lesson.data.test["y"]
    assert len(x) == 30 and (np.diff(train) <= 0).all() and train[-1] < 1e-20
    assert test[3] == pytest.approx(np.mean((Polynomial.fit(x, y_train, 4)(x) - y_test) ** 2))
    assert test[-1] == pytest.approx(np.mean((y_train - y_test) ** 2))
    assert test.min() < min(test[0], test[-1])


def test_lesson_text_fits_80_columns_and_includes_results(lesson):
    text = str(lesson)
    assert max(map(len, text.splitlines())) <= 80
    for expected in (
        "simulated",
        "This is interpolation.",
        "Textbooks say",
        f"{lesson.tested.best.test_error:.4f}",
    ):
        assert expected in " ".join(text.split())
    assert (
        json.loads(json.dumps(lesson.to_dict(), allow_nan=False))["folds"]["loo"]["sd"] == lesson.folds.sd[-1]
    )


def test_fold_simulation_matches_worked_example():
    simulation = FoldSimulation(
        1, 30, "", ("2", "loo"), np.array([[3.0, 1], [5, 2], [10, 3]]), np.array([1.0, 2, 3])
    )
    assert (simulation.bias.tolist(), simulation.error_quantiles[1].tolist()) == ([4, 0], [3, 0])
    assert simulation.sd == pytest.approx([13**0.5, 1])


@pytest.mark.slow
def test_true_error_of_correct_model_matches_theory():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=100)
    data = {"x": x, "f": x, "y": x + 0.1 * (-1) ** x.argsort().argsort()}
    simulation = ho.lesson(data, "y ~ poly(x, 2)", test=data, truth="f", simulations=100).folds
    assert simulation.true_errors.mean() == pytest.approx(
        0.01 * (1 + (simulation.degree + 1) / 100), rel=0.01
    )


def test_lesson_accepts_quoted_names_and_missing_values():
    data = CURVE.rename(columns={"x": "my $x$"}).assign(y=CURVE.y.mask(CURVE.index < 3))
    result = ho.lesson(data, "y ~ poly(`my $x$`, 1..6)", simulations=20)
    x_sets = [set(columns["my $x$"]) for columns in (result.data.train, result.data.test)]
    assert (result.degrees[-1], result.rows, result.rows_dropped) == (6, 57, 3)
    assert len(x_sets[1]) == 19 and not x_sets[0] & x_sets[1]
    assert result.trade_off.approximate and "Left out" in str(result)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": CURVE}, "a table and a formula"),
        ({"truth": "f"}, "a table and a formula"),
        ({"data": CURVE, "formula": "y ~ x + f"}, "polynomials in one column"),
        ({"data": CURVE[:9], "formula": "y ~ x"}, "needs 12 rows"),
        ({"data": "examples/motor.csv", "formula": "cost ~ region"}, "region holds labels"),
        ({"simulations": 1}, "from 20"),
    ],
)
def test_lesson_rejects_invalid_input(arguments, message):
    with pytest.raises(ho.InputError, match=message):
        ho.lesson(**arguments)


def test_lesson_noise_estimate_ignores_steep_signal():
    x = np.linspace(0, 10, 60)
    table = {"x": x, "y": 20 * x + np.random.default_rng(0).normal(0, 0.5, 60)}
    lesson = ho.lesson(table, "y ~ poly(x, 4)", simulations=20)
    assert lesson.trade_off.best.noise == pytest.approx(0.25, rel=0.5)


@pytest.mark.slow
def test_lesson_shows_plots_in_notebook(lesson):
    assert lesson._repr_html_().count('<img src="data:image/png;base64,iVBOR') >= 7
