import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor

import heldout as ho


def simulate_zones(row_count, level_count, intercept_sd=1.0, slope_sd=0.0):
    rng = np.random.default_rng(0)
    x, z, codes = *rng.normal(size=(2, row_count)), rng.integers(level_count, size=row_count)
    intercepts, slopes = rng.normal(size=(2, level_count))[:, codes]
    y = np.sin(2 * x) + intercept_sd * intercepts + slope_sd * slopes * z + rng.normal(size=row_count)
    zone = pd.Categorical([f"z{code}" for code in codes])
    w, fold = rng.uniform(0.5, 2, row_count), np.arange(row_count) % 2
    return pd.DataFrame({"x": x, "z": z, "zone": zone, "y": y, "w": w, "fold": fold})


@pytest.mark.parametrize(
    ("level_count", "intercept_sd", "slope_sd"), [(300, 1, 0), (100, 0.5, 1), (12, 1, 1)]
)
def test_error_is_no_higher_than_with_lightgbm_categoricals(level_count, intercept_sd, slope_sd):
    lightgbm = pytest.importorskip("lightgbm")
    table = simulate_zones(8000, level_count, intercept_sd, slope_sd)
    train, test, columns = table[:6000], table[6000:], ["x", "z", "zone"]
    peer = lightgbm.LGBMRegressor(n_estimators=40, verbose=-1, n_jobs=1).fit(train[columns], train.y)
    actual = ho.compare("boosting(trees=40): y ~ x + z + zone", train, test=test).best.test_error
    assert actual <= np.mean((peer.predict(test[columns]) - test.y) ** 2)


def test_uninformative_factor_with_tiny_levels_is_not_overfitted():
    table = simulate_zones(3000, 1200, intercept_sd=0)
    models = ["boosting(trees=20): y ~ x + zone", "boosting(trees=20): y ~ x + z"]
    with_factor, with_noise = ho.compare(models, table, cv=2).candidates
    assert with_factor.test_error < 1.03 * with_noise.test_error


@pytest.mark.parametrize("formula", ["y ~ x + zone", "y ~ zone"])
def test_held_out_responses_do_not_reach_the_scores(formula):
    table = simulate_zones(600, 40)
    changed = table.assign(y=table.y.where(table.fold == 0, -5 * table.y))
    before, after = (
        ho.compare(ho.Boosting(formula, trees=3), rows, cv="column:fold").predictions().iloc[:, 0]
        for rows in (table, changed)
    )
    np.testing.assert_array_equal(before[table.fold == 1], after[table.fold == 1])
    assert not np.allclose(before[table.fold == 0], after[table.fold == 0])


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + zone + offset(z)", {"weights": "w", "missing": "keep"}),
        ("y ~ z + cut(w, 12) + zone", {"groups": "zone"}),
        ("count ~ x + zone", {"family": "poisson", "exposure": "w"}),
        ("exp(y) ~ x + zone", {"family": "gamma"}),
        ("share ~ x + zone", {"family": "binomial", "missing": "keep"}),
        ("grade ~ x + zone", {"weights": "w"}),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_saved_model_predicts_as_the_fit_that_was_scored(formula, options, tmp_path):
    table = simulate_zones(900, 30)
    table = table.assign(
        count=np.exp(table.y / 2).round(),
        share=1 / (1 + np.exp(-table.y)),
        grade=pd.qcut(table.y, 3, list("abc")),
    ).astype({"zone": object})
    test = table[600:].copy()
    test["zone"] = np.where(test.index % 10 == 0, "new", "new " * ("groups" in options) + test.zone)
    train = table[:600].copy()
    if "missing" in options:
        train.loc[::7, "zone"] = train.loc[::5, "x"] = test.loc[::11, "zone"] = test.loc[::13, "x"] = None
    result = ho.compare(ho.Boosting(formula, trees=4), train, test=test, **options)
    ho.save_model(result.best.fitted_model, tmp_path / "model.json")
    actual = ho.load_model(tmp_path / "model.json").predict(test)
    np.testing.assert_array_equal(actual, result.best.fitted_model.predict(test))
    assert_equal = np.testing.assert_array_equal if "grade" in formula else np.testing.assert_allclose
    assert_equal(actual, result.predictions().iloc[:, 0])


def test_weighted_bins_match_sklearn():
    pytest.importorskip("sklearn", "1.9")  # earlier versions ignore the weights in binning
    table = simulate_zones(1200, 2)
    train, test = table[:800], table[800:]
    reference = HistGradientBoostingRegressor(max_iter=5).fit(train[["x", "z"]], train.y, train.w)
    result = ho.compare("boosting(trees=5): y ~ x + z", train, test=test, weights="w")
    np.testing.assert_allclose(
        result.predictions().iloc[:, 0], reference.predict(test[["x", "z"]]), atol=1e-6
    )
