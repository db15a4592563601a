"""Subset and Stepwise: shortcuts, screening, honesty on noise, refusals, and use as fitted models."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from contract import SPLITS, assert_shortcut_is_refit, simulate_table

import heldout as ho
from heldout.models.subsets import columns
from heldout.models.subsets.screening import MoveScreen

TABLE = simulate_table()
SMALL_TABLE = TABLE[:52]  # more rows than one batch of folds


def simulate_noise(row_count, column_count, seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(row_count, column_count)), rng.normal(size=row_count)


@pytest.mark.slow
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("method", ["best", "forward", "backward"])
def test_subset_shortcut_is_refit(method, split):
    model = ho.Subset("y ~ x * z + huge + tiny + flag + region + rare", size=[0, 1, 3, 6, 10], method=method)
    assert_shortcut_is_refit(model, SMALL_TABLE, weights="w", **SPLITS[split])


@pytest.mark.slow
@pytest.mark.parametrize("split", SPLITS)
def test_stepwise_least_squares_shortcut_is_refit(split):
    model = ho.Stepwise("y ~ poly(x, 3) + z * region + huge + flag + rare")
    assert_shortcut_is_refit(model, SMALL_TABLE, weights="w", **SPLITS[split])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("subset(method=forward): y ~ x + z + twice", {}),
        ("subset: log(cost) ~ ns(x, 3) + z + offset(years)", {}),
        ("stepwise: y ~ x + z + twice + ns(years, 2)", {}),
        ("stepwise: claims ~ x * region + z + rare + C(unit)", {"family": "poisson", "exposure": "years"}),
        ("stepwise(criterion=bic): cost ~ x + z + region", {"family": "gamma", "weights": "w"}),
        ("stepwise(family=negative-binomial): claims ~ x + z", {"family": "poisson"}),
        ("stepwise: sold ~ x + z + region + rare + flag", {}),
        ("stepwise: kind ~ x + z", {}),
    ],
)
def test_selection_shortcut_is_refit_in_every_family(model, options):
    assert_shortcut_is_refit(model, TABLE, cv=3, tolerance=1e-7, **options)


def test_subset_refits_fold_whose_centering_depends_on_held_out_outlier():
    table = TABLE.assign(shifted=np.where(TABLE.index == 0, 1e10, 1e6 + TABLE.z))
    assert_shortcut_is_refit("subset: y ~ shifted + x", table, cv=5, tolerance=1e-7, max_refit_count=1)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gaussian", "poisson", "gamma", "binomial"])
@pytest.mark.parametrize("seed", range(2))
def test_screening_selects_as_fitting_every_move(family, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(300, 4)) + rng.normal(size=(300, 1)), columns=list("abcd"))
    table["level"] = rng.choice(list("pqrst"), 300, p=[0.4, 0.3, 0.2, 0.07, 0.03])
    mean = np.exp(0.4 * table.a - 0.3 * table.b + 0.3 * table.c - (table.level == "s"))
    responses = {"poisson": rng.poisson(mean), "binomial": rng.random(300) < mean / (1 + mean)}
    table["y"] = responses.get(family, rng.gamma(1, mean))
    table.loc[table.y.idxmin(), "c"] = -300  # its leverage makes the score statistic of c far too small

    def run_search():
        model = "stepwise: y ~ a * b + c + d + level"
        best = ho.compare(model, table, family=family, loss="mse", cv=3).candidates[0]
        return best.terms, best.selection_frequency

    screened = run_search()
    with patch.object(
        MoveScreen, "bound_changes", lambda *args: np.outer([-np.inf, -1], np.ones(len(args[-1])))
    ):
        assert run_search() == screened
    assert screened[0]


def test_stepwise_drops_term_that_a_finer_one_makes_redundant():
    rng = np.random.default_rng(0)
    postcode = np.arange(400) % 8
    table = {
        "postcode": postcode,
        "region": postcode // 4,
        "y": postcode // 4 * 6 + postcode % 2 + rng.normal(size=400),
    }
    assert ho.compare("stepwise: y ~ C(region) + C(postcode)", table).best.terms == ("C(postcode)",)


def test_stepwise_stops_at_exact_fit():
    x, _ = simulate_noise(40, 5, 0)
    assert ho.compare(ho.Stepwise(), (x, 3 + x[:, 1]), cv=4).best.parameters == 2


@pytest.mark.parametrize(
    "model",
    [
        ho.Subset(size=[1, 5, 20], method="forward"),
        ho.Subset(size=[1, 5, 20], method="backward"),
        ho.Subset(f"y ~ {' + '.join(f'x{index}' for index in range(1, 13))}", size=[1, 5]),
        ho.Stepwise(),
        ho.Stepwise(criterion="bic"),
        ho.Lasso(penalty=[0.1, 0.05]),
    ],
    ids=["forward", "backward", "best", "aic", "bic", "lasso"],
)
def test_selection_on_noise_does_not_beat_baseline(model):
    results = [ho.compare(model, simulate_noise(400, 100, seed), cv=3) for seed in range(6)]
    test_gains, train_gains = (
        np.mean(
            [[getattr(r.baseline, name) - getattr(c, name) for c in r.candidates] for r in results], axis=0
        )
        for name in ("test_error", "train_error")
    )
    assert (test_gains <= 0).all()
    assert (train_gains > 0).all()


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        (ho.Subset(), (200, 60), "at most 40 columns, and the formula has 60. Use method=forward"),
        (ho.Subset(method="backward"), (20, 30), "fit 20 rows exactly. Use method=forward"),
        (ho.Subset(size=4), (20, 3), "size=4 exceeds the formula's 3 columns"),
        (ho.Subset(size=1.5), (20, 3), "size takes one or more integers"),
        (ho.Subset(method="both"), (20, 3), "method must be best, forward or backward"),
        (ho.Subset("y ~ 1"), (20, 3), "at least one predictor"),
        (ho.Subset("y ~ s(x1)"), (50, 3), r"columns of s\(\)"),
        (ho.Stepwise(), (20, 501), "at most 500 terms, and the formula has 501. Use lasso"),
        (ho.Stepwise(criterion="cv"), (20, 3), "criterion must be aic or bic"),
        (ho.Stepwise("y ~ 0 + x1"), (20, 3), "an intercept"),
        (ho.Stepwise("I(y^2) ~ x1", family="tweedie:1.5"), (20, 3), "needs a likelihood"),
    ],
)
def test_selection_refuses_bad_input(model, shape, message):
    with pytest.raises(ho.InputError, match=message):
        ho.compare(model, simulate_noise(*shape, 0))


def test_long_best_subset_search_runs_separately_and_then_stops():
    data = simulate_noise(100, 12, 0)
    expected = ho.compare(ho.Subset(), data, cv=3).table().test_error.tolist()
    with patch.object(columns, "_MAX_STACKED_NODE_COUNT", 1):
        assert ho.compare(ho.Subset(), data, cv=3).table().test_error.tolist() == expected
        with (
            patch.object(columns, "MAX_NODE_COUNT", 1),
            pytest.raises(ho.InputError, match="Use method=forward"),
        ):
            ho.compare(ho.Subset(), data, cv=3)


@pytest.mark.parametrize(
    ("model", "family"),
    [("subset(size=2): y", None), ("stepwise: y", None), ("stepwise(criterion=bic): claims", "poisson")],
)
def test_selected_model_is_ordinary_fit_and_can_be_saved(model, family, tmp_path):
    table = TABLE.assign(north=1.0 * (TABLE.region == "north"))
    best = ho.compare(f"{model} ~ x + z + north + huge + tiny + year", table, family=family).best
    ordinary = ho.compare(f"{model.split()[-1]} ~ {' + '.join(best.terms)}", table, family=family).best
    assert best.coefficients == pytest.approx(ordinary.coefficients, rel=1e-7)
    assert (best.aic, best.dispersion) == pytest.approx((ordinary.aic, ordinary.dispersion))
    ho.save_model(best.fitted_model, tmp_path / "model.json")
    np.testing.assert_allclose(
        ho.load_model(tmp_path / "model.json").predict(table), ordinary.predict(table), 1e-7
    )


@pytest.mark.parametrize("model", ["subset(size=1): y ~ .", "stepwise(criterion=bic): y ~ ."])
def test_bootstrap_repeats_the_selection(model):
    x, noise = simulate_noise(60, 2, 0)
    table = {
        "a": x[:, 0],
        "b": x[:, 0] + 1e-3 * x[:, 1],
        "y": x[:, 0] + noise - x[:, 1] * (noise @ x[:, 1]) / 60,
    }
    estimate = list(ho.bootstrap(model, table, resamples=40).estimates.values())[1]
    assert estimate.valid == 40
    assert 0 < np.mean(estimate.replicates == 0) < 1


@pytest.mark.parametrize(("response", "family"), [("y", None), ("log(cost)", None), ("claims", "poisson")])
def test_lasso_reports_nonzero_columns_of_each_fold(response, family):
    def run_lasso(table, **options):
        return ho.compare(
            f"lasso(penalty=0.06): {response} ~ x + z + year + region", table, family=family, **options
        )

    def list_nonzero(table):
        return [
            name
            for name, value in run_lasso(table).best.coefficients.items()
            if value and name != "Intercept"
        ]

    best = run_lasso(TABLE, cv="column:fold").best
    fold_terms = [list_nonzero(TABLE[TABLE.fold != fold]) for fold in range(1, 5)]
    names = ["x", "z", "year", "region[T.north]", "region[T.south]"]
    assert list(best.terms) == list_nonzero(TABLE)
    assert best.selection_frequency == {
        name: np.mean([name in terms for terms in fold_terms]) for name in names
    }


def test_selection_plot_shows_frequencies():
    result = ho.compare("stepwise: y ~ x + z + tiny + region", TABLE)
    ax = result.plot("selection").axes[0]
    frequencies = result.best.selection_frequency
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert {labels[y]: x for line in ax.lines for x, y in zip(*line.get_data(), strict=True)} == frequencies
