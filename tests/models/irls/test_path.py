import numpy as np
import pytest
from contract import SPLITS, assert_shortcut_is_refit, simulate_table
from policy_data import assert_results_equal, force_streaming, is_streamed, write_table
from scipy.special import expit, softmax

import heldout as ho
from heldout.models import approximate_loo
from heldout.models.irls import batch_passes
from heldout.models.irls.penalized import path
from heldout.numerics.linalg.cell_matrix import CellMatrix

PENALTIES = [0.2, 0.002, 0.03]
MODELS = {
    "poisson": (
        ho.Lasso("claims ~ x + z + region + rare", PENALTIES),
        {"family": "poisson", "exposure": "years"},
    ),
    "binomial": (ho.Lasso("sold ~ ns(x, 3) + z + flag", PENALTIES, 0.5), {"weights": "w"}),
    "multinomial": (ho.Lasso("kind ~ x + z + region", PENALTIES), {}),
    "tweedie": (ho.Lasso("claims ~ 0 + x + region + offset(z / 4)", [0, 0.05]), {"family": "tweedie:1.5"}),
    "inverse link": (ho.Lasso("cost ~ x + z", PENALTIES, link="inverse"), {"family": "gamma"}),
    "negative binomial": (
        ho.Lasso("I(claims * (1 + 2 * (w > 2))) ~ x + z + region", PENALTIES, family="negative-binomial"),
        {"exposure": "years"},
    ),
}


def simulate_policies(row_count):
    """Simulate counts with a skewed factor, whose rarest levels have no claims in some folds."""
    table, rng = simulate_table(row_count), np.random.default_rng(1)
    zone = np.minimum(rng.geometric(0.4, row_count), 16)
    return table.assign(
        zone=zone, claims=rng.poisson(0.3 * table.years * np.exp(0.3 * table.z + 0.05 * zone))
    )


@pytest.mark.slow
@pytest.mark.parametrize("split", ["k-fold", "time"])
@pytest.mark.parametrize("case", MODELS)
def test_lasso_glm_shortcut_matches_refit(case, split):
    model, options = MODELS[case]
    assert_shortcut_is_refit(model, simulate_table(72), tolerance=1e-7, **options, **SPLITS[split])


@pytest.mark.slow
@pytest.mark.parametrize("split", sorted(SPLITS.keys() - {"k-fold", "time"}))
def test_poisson_lasso_shortcut_matches_refit_under_other_splits(split):
    model, options = MODELS["poisson"]
    assert_shortcut_is_refit(model, simulate_table(60), tolerance=1e-7, **options, **SPLITS[split])


@pytest.mark.parametrize("kind", [ho.Lasso, ho.Ridge])
def test_path_with_quadratic_bulk_matches_refit(monkeypatch, kind):
    """Most rows enter through the quadratic model and the compressed design, and no fold needs full Newton steps."""
    newton_calls, cell_matrices = [], []
    minimize_newton, from_matrix = path.minimize_newton, CellMatrix.from_matrix

    def record_newton(dataset, objective, start):
        newton_calls.append(objective.training_mask)
        return minimize_newton(dataset, objective, start)

    def record_matrix(*arguments):
        cell_matrices.append(from_matrix(*arguments))
        return cell_matrices[-1]

    monkeypatch.setattr(path, "minimize_newton", record_newton)
    monkeypatch.setattr(CellMatrix, "from_matrix", record_matrix)
    monkeypatch.setattr(batch_passes, "_MAX_EXACT_ROWS", 1000)
    penalties = np.geomspace(0.03, 1e-4, 6) * (1 if kind is ho.Lasso else 1e5)
    model = kind("claims ~ z + region + factor(zone)", penalties)
    options = {"family": "poisson", "exposure": "years"}
    assert_shortcut_is_refit(model, simulate_policies(9000), cv=4, tolerance=1e-6, **options)
    assert not any(newton_calls)
    assert cell_matrices and all(cell_matrices)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("l1_ratio", [1, 0.5])
def test_wide_lasso_glm_satisfies_optimality_conditions(class_count, l1_ratio):
    rng = np.random.default_rng(2)
    x = rng.normal(size=(40, 400))
    y = (2 * x[:, :class_count] + rng.gumbel(size=(40, class_count))).argmax(axis=1)
    model = ho.Lasso(penalty=[0.2, 0.02], l1_ratio=l1_ratio, standardize=False)
    for candidate in ho.compare(model, (x, y), loss="log-loss", cv=2).candidates:
        values = np.reshape(list(candidate.coefficients.values()), (-1, 401))
        penalty = candidate.setting["penalty"]
        eta = values[:, :1] + values[:, 1:] @ x.T
        if class_count == 2:
            residuals, slopes = y - expit(eta), values[:, 1:]
        else:  # the penalty is on the slopes of all classes, of which one is zero in each column here
            residuals = np.eye(3)[y].T - softmax(np.vstack([0 * y, eta]), axis=0)
            slopes = np.vstack([np.zeros(400), values[:, 1:]])
            slopes -= np.median(slopes, axis=0)
        gradient = residuals @ x / 40 - penalty * (1 - l1_ratio) * slopes
        assert (candidate.route, slopes.any()) == ("refit", True)
        np.testing.assert_allclose(residuals.sum(axis=1), 0, atol=1e-8)
        np.testing.assert_allclose(
            gradient[slopes != 0], penalty * l1_ratio * np.sign(slopes[slopes != 0]), atol=1e-8
        )
        assert np.abs(gradient).max() < penalty * l1_ratio + 1e-8


def test_lasso_glm_refits_fold_in_which_columns_become_collinear():
    """The held-out row alone tells the two columns apart, so it must not choose between them."""
    table = simulate_table(60).assign(copy=lambda table: table.z + 3 * table.flag)
    model = ho.Lasso("claims ~ z + copy", 0.01, standardize=False)
    assert_shortcut_is_refit(model, table, family="poisson", cv=5, tolerance=1e-7, max_refit_count=1)


def test_lasso_glm_handles_fold_without_claims():
    table = simulate_table(40).assign(claims=lambda table: 2 * table.flag)
    model = ho.Lasso("claims ~ x + z", [0.1, 0.02])
    assert_shortcut_is_refit(model, table, family="poisson", cv=4, tolerance=1e-7, max_refit_count=1)


def test_lasso_glm_approximate_loo_is_within_tolerance(monkeypatch):
    model, table = ho.Lasso("claims ~ x + z + region", 0.03), simulate_table(200)
    options = MODELS["poisson"][1]
    expected = ho.compare(model, table, cv="loo", loss="deviance", **options).candidates
    monkeypatch.setattr(approximate_loo, "MAX_EXACT_LOO_ROWS", 100)
    actual = ho.compare(model, table, cv="loo", loss="deviance", **options).candidates
    assert (actual[0].route, expected[0].route) == ("approximate", "exact")
    np.testing.assert_allclose([c.test_error for c in actual], [c.test_error for c in expected], rtol=1e-4)


def test_streamed_paths_and_negative_binomial_match_in_memory(monkeypatch, tmp_path):
    file = write_table(simulate_policies(1500), tmp_path, "file")
    formula = "I(claims * (1 + (w > 2))) ~ z + region"
    models = [ho.Lasso(formula, PENALTIES), ho.GLM(formula, "negative-binomial")]
    monkeypatch.setattr(batch_passes, "_MAX_EXACT_ROWS", 300)
    expected = ho.compare(models, file, exposure="years", cv=3)
    force_streaming(monkeypatch, 500)
    actual = ho.compare(models, file, exposure="years", cv=3)
    assert is_streamed(actual)
    assert_results_equal(actual, expected, 1e-6)


def test_lasso_with_four_classes_converges_despite_tied_solutions():
    """With an even class count, a column's coefficients can shift together at no cost in the L1 penalty."""
    table = simulate_table(120).assign(kind=lambda table: table.kind.where(table.w < 2.3, "d"))
    assert_shortcut_is_refit(
        ho.Lasso("kind ~ x + z + w + region", [0.05, 0.01, 0.001]), table, cv=3, tolerance=1e-7
    )
