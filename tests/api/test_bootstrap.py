import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import heldout as ho
from heldout.numerics.linalg import batched_least_squares
from heldout.resampling.batched_fits import ResampleSolver
from heldout.resampling.model_targets import ModelTarget


def make_table(row_count=60, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.normal(50, 2, row_count), "z": rng.normal(size=row_count)})
    table["g"], table["w"] = np.resize(list("abc"), row_count), rng.uniform(0.5, 2, row_count)
    table["id"], table["n"] = np.arange(row_count) // 3, rng.poisson(3 * table.w)
    return table.assign(
        y=table.x + rng.exponential(size=row_count), c=np.where(rng.normal(table.z, 2) > 0, "u", "v")
    )


def get_replicates(target, table, **options):
    return ho.bootstrap(target, table, **{"resamples": 60, **options}).replicates()


def check_shortcut_and_count_refits(model, table, tolerance, **options):
    """Assert that the shortcut equals refitting, and return the number of refits that it fell back to."""
    refit_calls, original_refit = [], ModelTarget.refit
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelTarget, "refit", lambda *args: refit_calls.append(1) or original_refit(*args))
        shortcut_result, refit_count = ho.bootstrap(model, table, resamples=60, **options), len(refit_calls)
        patch.setattr(ResampleSolver, "from_model", lambda *_: None)
        refit_result = ho.bootstrap(model, table, resamples=60, **options)
    assert shortcut_result.notes == refit_result.notes
    for actual, expected in zip(
        shortcut_result.estimates.values(), refit_result.estimates.values(), strict=True
    ):
        np.testing.assert_allclose(
            actual.replicates, expected.replicates, rtol=1e-9, atol=tolerance * (expected.se or 0)
        )
        np.testing.assert_allclose(
            actual.interval or (),
            expected.interval or (),
            rtol=1e-9,
            atol=10 * tolerance * (expected.se or 0),
        )
    return refit_count


ROLES = [{}, {"weights": "w"}, {"groups": "id"}, {"at": make_table(4, seed=1)}]


@pytest.mark.slow
@pytest.mark.parametrize("roles", ROLES, ids=lambda roles: "".join(roles))
@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ g * x", "y ~ 0 + g + poly(z, 3) + offset(x)"])
def test_least_squares_shortcut_equals_refit(formula, roles):
    assert check_shortcut_and_count_refits(formula, make_table(), 1e-9, **roles) < 5


@pytest.mark.slow
@pytest.mark.parametrize("roles", ROLES, ids=lambda roles: "".join(roles))
@pytest.mark.parametrize(
    "kind", ["linear", "ridge(penalty=3)", "ridge(penalty=3, standardize=false)", "lasso(penalty=0.002)"]
)
@pytest.mark.parametrize(
    "formula", ["y ~ g * z + x", "log(y) ~ g + z + offset(log(x))", "y ~ 0 + g + poly(z, 3)"]
)
def test_penalized_and_log_shortcuts_equal_refit(kind, formula, roles):
    assert check_shortcut_and_count_refits(f"{kind}: {formula}", make_table(), 1e-7, **roles) < 5


@pytest.mark.slow
@pytest.mark.parametrize("roles", ROLES[:3], ids=lambda roles: "".join(roles))
@pytest.mark.parametrize("terms", ["z + rare", "z + z:rare", "z + one", "z + same"])
@pytest.mark.parametrize("kind", ["ridge(penalty=1)", "lasso(penalty=0.01)"])
def test_penalized_shortcut_equals_refit_with_absent_level_or_constant_column(kind, terms, roles):
    table = make_table().assign(rare=["a", "c", *"b" * 58], one=np.eye(60)[0] + 5, same=0.1)
    check_shortcut_and_count_refits(f"{kind}: y ~ {terms}", table, 1e-7, **roles)


@pytest.mark.slow
@pytest.mark.parametrize("roles", ROLES, ids=lambda roles: "".join(roles))
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("n ~ g * x", {"family": "poisson", "exposure": "w"}),
        ("n ~ 0 + g + poly(z, 2) + offset(log(w))", {"family": "tweedie:1.5"}),
        ("y ~ x + g", {"family": "gamma"}),
        ("c ~ z + g", {}),
    ],
)
def test_glm_shortcut_equals_refit(formula, options, roles):
    assert check_shortcut_and_count_refits(formula, make_table(600), 1e-5, **options, **roles) < 15


@pytest.mark.slow
@pytest.mark.parametrize("new_data", [None, make_table(4)], ids=["coefficients", "predictions"])
@pytest.mark.parametrize("response", ["n", "c"])
def test_glm_shortcut_refits_resamples_with_absent_level_or_no_events(response, new_data):
    table = make_table(200)
    table.loc[:2, ["g", "n", "c"]] = [["A", 1, "u"], ["A", 0, "v"], ["A", 0, "v"]]
    new_data = new_data if new_data is None else new_data.assign(g="A")
    options = {"family": "poisson"} if response == "n" else {}
    assert (
        10 < check_shortcut_and_count_refits(f"{response} ~ g + z", table, 1e-5, at=new_data, **options) < 110
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "overrides"),
    [("y ~ g + x", {"g": "new"}), ("y ~ 0 + offset(x + z) + ns(z, 2)", {}), ("ridge(penalty=1): c ~ z", {})],
)
def test_shortcut_falls_back_to_refit_when_unsupported(model, overrides):
    assert check_shortcut_and_count_refits(model, make_table(), 0, at=make_table(4).assign(**overrides)) > 120


def test_shortcut_is_accurate_on_nearly_collinear_columns():
    def fit_cubic_coefficient(sample):
        x = np.column_stack([pd.get_dummies(sample.g).to_numpy(float), np.vander(sample.x - 50, 4)[:, :3]])
        return np.linalg.lstsq(x, sample.y)[0][3]

    actual = get_replicates("y ~ 0 + g + poly(x, 3)", make_table())["x^3"]
    expected = get_replicates(fit_cubic_coefficient, make_table()).fit_cubic_coefficient
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9 * expected.std())


def test_uncached_products_give_same_replicates(monkeypatch):
    expected = get_replicates("y ~ x", make_table(3000))
    monkeypatch.setattr(batched_least_squares, "_MAX_CACHED_CELL_COUNT", 100)
    pd.testing.assert_frame_equal(get_replicates("y ~ x", make_table(3000)), expected)


@pytest.mark.slow
def test_replicates_match_statsmodels():
    def fit_wls(sample):
        return sm.WLS(sample.y, sm.add_constant(sample[["x", "z"]]), sample.w).fit().params

    def fit_poisson(sample):
        years = sample.w.to_numpy()  # statsmodels 0.14 drops the slope if exposure is a Series
        return (
            sm.GLM(sample.n, sm.add_constant(sample[["z"]]), sm.families.Poisson(), exposure=years)
            .fit()
            .params
        )

    table = make_table()
    np.testing.assert_allclose(
        get_replicates("y ~ x + z", table, weights="w"), get_replicates(fit_wls, table), rtol=1e-8
    )
    actual = get_replicates("n ~ z", table, family="poisson", exposure="w")
    np.testing.assert_allclose(actual, get_replicates(fit_poisson, table), atol=1e-6)


def test_intervals_match_scipy_on_same_replicates():
    y = make_table().y.to_numpy()
    estimate = ho.bootstrap(np.std, y, resamples=500, level=0.9)["std"]
    previous_result = SimpleNamespace(bootstrap_distribution=estimate.replicates)
    for method, interval in (("BCa", estimate.bca_interval), ("percentile", estimate.percentile_interval)):
        expected = stats.bootstrap(
            (y,), np.std, n_resamples=0, bootstrap_result=previous_result, method=method, confidence_level=0.9
        )
        assert interval == pytest.approx(tuple(expected.confidence_interval), rel=1e-10)
    assert estimate.se == pytest.approx(expected.standard_error)
    assert estimate.bias == pytest.approx(estimate.replicates.mean() - y.std())


def test_minimum_variance_portfolio_se_matches_theory():
    def compute_allocation(sample):
        (var_x, covariance), (_, var_y) = np.cov(sample.X, sample.Y)
        return (var_y - covariance) / (var_x + var_y - 2 * covariance)

    returns = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.5], [0.5, 1.25]], 400)
    estimate = ho.bootstrap(compute_allocation, dict(zip("XY", returns.T, strict=True)), resamples=400)[
        "compute_allocation"
    ]
    assert estimate.se == pytest.approx(np.sqrt(1 / 1.25**2 / 400), rel=0.15)  # √(det Σ / n) / var(X − Y)
    assert estimate.interval[0] < 0.6 < estimate.interval[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("mean(y)", lambda sample: sample.y.mean()),
        ("median(log(y))", lambda sample: np.log(sample.y).median()),
        ("sd(y) / mean(y)", lambda sample: sample.y.std() / sample.y.mean()),
        ("q = quantile(y, 0.9)", lambda sample: sample.y.quantile(0.9)),
        ("cor(x, y)^2", lambda sample: sample.x.corr(sample.y) ** 2),
        ("cov(x, y) - var(x)", lambda sample: sample.x.cov(sample.y) - sample.x.var()),
        ("sum(n) / sum(w)", lambda sample: sample.n.sum() / sample.w.sum()),
        ('mean(g == "a")', lambda sample: (sample.g == "a").mean()),
    ],
)
def test_statistics_match_pandas(text, function):
    np.testing.assert_allclose(
        get_replicates(text, make_table()), get_replicates(function, make_table()), atol=1e-12
    )


def test_contrast_requires_its_level_and_base_level():
    table = pd.DataFrame({"g": list("aaabbc"), "y": [1.0, 2, 3, 5, 6, 20]})

    def compute_contrasts(sample):
        means = sample.groupby("g").y.mean().reindex(list("abc"))
        return {"Intercept": means.a, "g[T.b]": means.b - means.a, "g[T.c]": means.c - means.a}

    result = ho.bootstrap("y ~ g", table, resamples=300)
    pd.testing.assert_frame_equal(
        result.replicates(), get_replicates(compute_contrasts, table, resamples=300)
    )
    rare = result["g[T.c]"]
    assert rare.valid == np.isfinite(rare.replicates).sum() < result["Intercept"].valid < 300
    assert (rare.bca_interval, rare.interval) == (None, rare.percentile_interval)
    assert f"g[T.c] ({rare.valid})" in " ".join(result.notes)


@pytest.mark.parametrize("options", [{}, {"family": "gamma"}])
def test_only_unidentified_coefficients_are_missing(options):
    table = make_table().assign(g=["a", *"bc" * 29, "b"], d=[1.0] * 59 + [0.0])
    is_defined = get_replicates("y ~ z + g + d", table, **options).notna()
    is_present = get_replicates(
        lambda sample: {"base": (sample.g == "a").any(), "zero": (sample.d == 0).any()}, table
    ).astype(bool)
    assert is_defined.z.all()
    assert is_defined["g[T.c]"].equals(is_present.base)
    assert is_defined.d.equals(is_present.zero)
    assert is_defined.Intercept.equals(is_present.base & is_present.zero)


def test_failed_resamples_are_counted_not_imputed():
    def compute_mean_or_raise(sample):
        if sample.y.mean() > make_table().y.mean() + 0.1:
            raise ArithmeticError("too high")
        return sample.y.mean()

    result = ho.bootstrap(compute_mean_or_raise, make_table(), resamples=100)
    failed_count = int(np.isnan(result["compute_mean_or_raise"].replicates).sum())
    assert 10 < failed_count == 100 - result["compute_mean_or_raise"].valid
    assert f"{failed_count} resamples failed, most often with: ArithmeticError: too high." in result.notes


def test_bootstrap_resamples_whole_groups():
    table = make_table(100)
    copies = pd.concat([table] * 9).assign(id=np.tile(np.arange(100), 9))
    by_group, by_row = (
        ho.bootstrap("mean(y)", copies, groups=groups)["mean(y)"].se for groups in ("id", None)
    )
    assert by_group == pytest.approx(table.y.sem(), rel=0.06)
    assert by_row == pytest.approx(table.y.sem() / 3, rel=0.06)


def test_bootstrap_predicts_totals_or_probabilities_for_any_model():
    table = make_table()
    new_data = table.head(2)
    coefficients = get_replicates("y ~ x", table)
    expected = coefficients.Intercept.to_numpy()[:, None] + np.outer(coefficients.x, new_data.x)
    np.testing.assert_allclose(get_replicates("y ~ x", table, at=new_data), expected)
    for model, options, kind in [
        ("n ~ z", {"family": "poisson", "exposure": "w"}, "response"),
        ("c ~ z", {}, "probability"),
        ("tree(depth=2): y ~ x", {}, "response"),
    ]:
        estimates = ho.bootstrap(model, table, at=new_data, resamples=20, **options).table()
        np.testing.assert_allclose(
            estimates.estimate, ho.compare(model, table, **options).best.predict(new_data, kind)
        )
        assert (estimates.se > 0).all()


def test_function_receives_input_table_type(tmp_path):
    table = make_table()
    table.to_parquet(tmp_path / "t.parquet")
    expected = get_replicates("mean(y)", table).to_numpy()
    for function, data in [
        (lambda sample: sample.get_column("y").mean(), pl.from_pandas(table)),
        (lambda sample: sample.column("y").to_numpy().mean(), pa.table(table)),
        (lambda sample: sample.y.mean(), tmp_path / "t.parquet"),
        (lambda x, y: y.mean(), (table[["x"]].to_numpy(), table.y.to_numpy())),
        (np.mean, table.y),
        (np.mean, table.y.tolist()),
    ]:
        np.testing.assert_allclose(get_replicates(function, data), expected)


def test_function_cannot_mutate_input_table():
    def mutate_and_average(sample):
        sample["y"] *= 2
        return sample.y.mean()

    table = make_table()
    assert ho.bootstrap(mutate_and_average, table, resamples=5)[
        "mutate_and_average"
    ].estimate == pytest.approx(2 * table.y.mean())
    pd.testing.assert_frame_equal(table, make_table())


@pytest.mark.slow
def test_bootstrap_depends_on_seed_not_executor():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        for target in ("y ~ g + x", "median(y)", lambda sample: sample.y.mean()):
            expected = get_replicates(target, make_table())
            pd.testing.assert_frame_equal(get_replicates(target, make_table(), executor=pool), expected)
            assert not expected.equals(get_replicates(target, make_table(), seed=1))


def test_bootstrap_text_and_json_output():
    table = make_table().assign(
        y=lambda sample: sample.y.mask(sample.index < 2), twice=lambda sample: 2 * sample.x
    )
    result = ho.bootstrap("y ~ x + twice", table, resamples=20)
    assert "not test error" in " ".join(str(result).split())
    assert max(map(len, str(result).splitlines())) <= 80
    payload = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert (payload["rows_dropped"], payload["estimates"]["x"]["valid"]) == (2, 20)
    assert payload["estimates"]["twice"]["estimate"] is None


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.floats(1e-6, 1e6))
def test_bootstrap_is_scale_equivariant(seed, scale):
    table = make_table(seed=seed)
    original, scaled = (
        ho.bootstrap("y ~ x", sample, resamples=200)["x"]
        for sample in (table, table.assign(x=table.x / scale))
    )
    np.testing.assert_allclose(
        [scaled.se, *scaled.interval], np.multiply([original.se, *original.interval], scale), rtol=1e-7
    )
    assert (
        original.replicates.min() <= original.interval[0] < original.interval[1] <= original.replicates.max()
    )


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("y ~ poly(x, 1..3)", {}, "one candidate"),
        ("tree(depth=2): y ~ x", {}, "no coefficients"),
        ("y ~ poly(x, 70)", {}, "cannot be fitted"),
        ("y ~ x", {"resamples": 1}, "from 2"),
        ("y ~ x", {"at": {"z": [1.0]}}, "rows to predict"),
        ("y ~ x", {"groups": np.zeros(60)}, "only one group"),
        ("y", {}, "outside a summary"),
        ("mode(y)", {}, "mean, median"),
        ("open(mean(y))", {}, "no function open"),
        ("mean(g)", {}, "holds labels"),
        ("mean(yy)", {}, "no column named yy"),
        ("cor(x)", {}, r"cor\(x, y\)"),
        ("quantile(y, 90)", {}, "between 0 and 1"),
        ("mean(y - mean(y))", {}, "cannot stand inside"),
        ("mean(log(z))", {}, "not finite"),
        ("mean(y) / sum(0 * y)", {}, "no finite value"),
        ("mean(y)", {"weights": "w"}, "Only a model"),
        (lambda sample: "high", {}, "must return a number"),
        (lambda sample: None, {}, "must return a number"),
    ],
)
def test_bootstrap_rejects_invalid_input(target, options, message):
    with pytest.raises(ho.InputError, match=message):
        ho.bootstrap(target, make_table(), **options)


@pytest.mark.parametrize("kind", ["linear", "tree(depth=3)"])
def test_prediction_is_missing_when_level_is_absent(kind):
    table = {"g": ["a"] * 49 + ["b"] * 49 + ["rare"] * 2, "y": [10.0] * 98 + [100, 101]}
    result = ho.bootstrap(f"{kind}: y ~ g", table, at={"g": ["rare", "a"]}, resamples=200)
    assert 150 < result["row 1"].valid < result["row 2"].valid == 200
    assert np.nanmin(result["row 1"].replicates) == pytest.approx(100)


def test_wide_ridge_drops_contrasts_when_base_level_is_absent():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 12))).add_prefix("x")
    table = table.assign(g=["a"] + ["b"] * 10 + ["c"] * 9, y=[0] + [10.0] * 19)
    coefficients = get_replicates("ridge(penalty=0.01): y ~ .", table)
    base_absent = coefficients["g[T.b]"].isna()
    assert base_absent.any()
    assert coefficients.loc[base_absent, ["Intercept", "g[T.c]"]].isna().all(axis=None)
    assert coefficients.x0.notna().all()


@pytest.mark.parametrize("response", ["y", "g"])
def test_cut_bins_are_matched_by_index(response):
    table = make_table(300).assign(x=np.arange(300.0))
    assert get_replicates(f"{response} ~ cut(x, 3)", table).notna().all(axis=None)


def test_error_names_separation_when_no_estimate_is_finite():
    with pytest.raises(ho.InputError, match=r"(?i)separat"):
        ho.bootstrap("b ~ x", {"x": np.arange(20), "b": np.arange(20) > 9})
