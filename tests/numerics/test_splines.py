"""Expected values are from R 4.6's splines package and lm."""

import numpy as np
import pytest

import heldout as ho
from heldout.numerics.splines import build_spline_basis, shift_boundary_knots

X = np.array([1, 2, 3, 5, 8, 13, 21, 34, 40, 41.0])
TABLE = {"x": X, "y": [1, 4, 2, 8, 5, 7, 9, 3, 4, 6]}


def test_natural_spline_matches_r_including_extrapolation():
    basis = build_spline_basis(1, [5, 21], 41, degree=3, natural=True)(np.array([0, 4, 50.0]))
    assert basis[:, 0] == pytest.approx([0.0354753700384197, -0.0993310361075752, 0.0638556660691555])
    assert basis[:, 1] == pytest.approx([-0.0923015120513899, 0.282069233743892, -0.181330221692502])
    assert basis[:, 2] == pytest.approx([-0.663079470198675, 0.506622516556291, 1.15645695364238])


def test_bspline_matches_r_and_extrapolates_linearly():
    basis = build_spline_basis(1, [5, 21], 41, degree=3, natural=False)
    assert basis(np.array([4.0]))[:, 0] == pytest.approx([0.748125, 0.2278125, 0.0084375, 0, 0])
    extrapolated = basis(np.array([41 - 1e-6, 41, 42, 43]))
    assert extrapolated[:, 3] - extrapolated[:, 2] == pytest.approx(
        (extrapolated[:, 1] - extrapolated[:, 0]) * 1e6, abs=1e-6
    )


def test_boundary_knots_are_shifted_inward():
    knots = shift_boundary_knots(50, [50, 50, 63], 150)
    assert knots == [51.625, 51.625, 63]
    expected = [-0.301105288633099, 0.197605635086194, 0.465822081126273, 0.259513020178271]
    assert build_spline_basis(50, knots, 150, degree=3, natural=True)(np.array([95.0]))[
        :3, 0
    ] == pytest.approx(expected[1:])


@pytest.mark.parametrize(
    ("formula", "expected_error", "coefficients"),
    [
        (
            "y ~ ns(x, 3)",
            9.53993469507044,
            [1.85300492850416, 2.7495332963728, 9.19433426107217, -1.25946261105551],
        ),
        ("y ~ ns(x, knots=c(5, 20))", 9.67019114189349, [1.854207022, 2.981845553, 9.07631368, -1.083193069]),
    ],
)
def test_spline_loo_error_matches_r(formula, expected_error, coefficients):
    best = ho.compare(formula, TABLE, cv="loo").best
    assert best.test_error == pytest.approx(expected_error, rel=1e-10)
    assert list(best.coefficients.values()) == pytest.approx(coefficients)


def test_cut_coefficients_and_spline_aic_match_r():
    binned, smooth = ho.compare(["y ~ cut(x, 3)", "y ~ bs(x, 5)"], TABLE, cv=5).candidates
    assert list(binned.coefficients.values()) == pytest.approx([4.5, 4.5, -1 / 6])
    assert smooth.aic == pytest.approx(47.4187926632476)
