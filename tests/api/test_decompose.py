import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import heldout as ho

ROW_COUNT = 40


def make_table(row_count=ROW_COUNT, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, row_count)
    table = pd.DataFrame({"x": x, "f": np.sin(3 * x), "z": rng.normal(size=row_count)})
    table["w"], table["s"] = rng.integers(1, 5, row_count), rng.uniform(0.1, 0.6, row_count)
    table["g"], table["p"], table["m"] = (
        rng.choice(list("abc"), row_count),
        special.expit(2 * table.f),
        np.exp(table.f),
    )
    return table.assign(
        y=rng.normal(table.f, 0.3),
        n=rng.poisson(table.m),
        cost=rng.gamma(4, table.m / 4),
        c=np.where(rng.random(row_count) < table.p, "yes", "no"),
        share=rng.binomial(table.w, table.p) / table.w,
        tied=x.round(1),
    )


def decompose_smoother_matrix(smoother, f, variances, w):
    """Compute bias², variance, noise and training error from the full n × n `smoother`."""
    bias2, variance = (smoother @ f - f) ** 2, smoother**2 @ variances
    train = bias2 + (smoother - np.eye(len(f))) ** 2 @ variances
    return [np.average(component, weights=w) for component in (bias2, variance, variances, train)]


def get_components(candidate):
    return [candidate.bias2, candidate.variance, candidate.noise, candidate.train_error]


def build_ridge_smoother(x, w, penalty):
    x = x - np.average(x, axis=0, weights=w)
    x = np.column_stack([np.ones(len(x)), x / np.sqrt(np.average(x**2, axis=0, weights=w))])
    penalties = np.diag([0, *[penalty] * (x.shape[1] - 1)])
    return x @ np.linalg.solve(x.T * w @ x + penalties, x.T * w)


def build_knn_smoother(x, w, k):
    distances = np.abs(x[:, None] - x).round(9)
    kth_distance = np.sort(distances, axis=1)[:, [k - 1]]
    closer, tied = distances < kth_distance, distances == kth_distance
    neighbor_weights = (closer + tied * (k - closer.sum(1, keepdims=True)) / tied.sum(1, keepdims=True)) * w
    return neighbor_weights / neighbor_weights.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("noise", [0.3, "s"])
def test_exact_components_match_smoother_matrix(weights, noise):
    table = make_table()
    w = table.w.to_numpy(float) if weights else np.ones(ROW_COUNT)
    powers = np.vander(table.x, 5, increasing=True)[:, 1:]
    matrices = [
        build_ridge_smoother(np.column_stack([table.z, powers[:, :degree]]), w, 0) for degree in (1, 2, 3, 4)
    ]
    matrices += [build_ridge_smoother(powers, w, penalty) for penalty in (0.5, 20)]
    matrices += [build_knn_smoother(table.tied.to_numpy(), w, k) for k in (1, 6)]
    models = [
        "y ~ z + poly(x, 1..4)",
        ho.Ridge("y ~ poly(x, 4)", penalty=[0.5, 20]),
        ho.KNN("y ~ tied", k=[1, 6]),
    ]
    result = ho.decompose(models, table, truth="f", noise_sd=noise, weights=weights)
    variances = (table.s.to_numpy() if noise == "s" else 0.3) ** 2 / w
    for candidate, matrix in zip(result.candidates, matrices, strict=True):
        assert candidate.route == "exact"
        expected = decompose_smoother_matrix(matrix, table.f.to_numpy(), variances, w)
        np.testing.assert_allclose(get_components(candidate), expected, rtol=1e-8, atol=1e-14)
        np.testing.assert_allclose(candidate.pointwise.variance, matrix**2 @ variances, rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        "y ~ g + poly(x, 1..3)",
        "y ~ ns(x, 3) + offset(z)",
        "ridge(penalty=3): y ~ g + poly(x, 3) + offset(z)",
        "knn(k=3..4): y ~ x + g",
    ],
)
def test_exact_and_simulated_agree_within_monte_carlo_error(model):
    options = {"truth": "f", "noise_sd": 0.5, "weights": "w", "refits": 300}
    exact, simulated_result = (
        ho.decompose(model, make_table(), simulate=simulate, **options) for simulate in (False, True)
    )
    for expected, actual in zip(exact.candidates, simulated_result.candidates, strict=True):
        assert (expected.route, actual.route) == ("exact", "simulated")
        for name in ("bias2", "variance", "train_error", "test_error"):
            assert (
                abs(getattr(expected, name) - getattr(actual, name))
                < 4 * actual.monte_carlo_se[name]
                < expected.test_error / 4
            )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"truth": "f", "noise_sd": 0.3, "simulate": True}])
def test_monte_carlo_se_matches_sd_across_seeds(options):
    runs = [ho.decompose("y ~ x", make_table(), refits=60, seed=seed, **options).best for seed in range(25)]
    for name in ("variance", "test_error"):
        reported_se = np.sqrt(np.mean([run.monte_carlo_se[name] ** 2 for run in runs]))
        assert 0.6 < np.std([getattr(run, name) for run in runs], ddof=1) / reported_se < 1.4


def test_large_monte_carlo_error_adds_note():
    assert "poly(x, 12) imprecise" in ho.decompose(["y ~ x", "y ~ poly(x, 12)"], make_table()).notes[0]


def test_noise_does_not_inflate_bias():
    table = make_table(200).assign(f=lambda frame: 1 + 2 * frame.x)
    exact, simulated_result = (
        ho.decompose("y ~ x", table, truth="f", noise_sd=2, simulate=simulate).best
        for simulate in (False, True)
    )
    assert exact.bias2 < 1e-20
    assert (exact.variance, exact.noise) == pytest.approx((0.04, 4))
    assert 0 <= simulated_result.bias2 < 0.001


LOSSES = [
    ("tree(depth=2): y ~ x", {"truth": "f", "noise_sd": 0.3}),
    ("n ~ x", {"truth": "m", "family": "poisson"}),
    ("n ~ x", {"truth": "m", "family": "poisson", "loss": "mse"}),
    ("n ~ x", {"truth": "m", "family": "poisson", "exposure": "w"}),
    ("cost ~ x", {"truth": "m", "family": "gamma", "dispersion": 0.25}),
    ("log(cost) ~ x", {"truth": "m", "family": "gamma"}),
    ("cost ~ x", {"truth": "m", "family": "inverse-gaussian", "dispersion": 0.1}),
    ("cost ~ x", {"truth": "m", "family": "tweedie:1.5", "dispersion": 0.5}),
    ("share ~ x", {"truth": "p", "family": "binomial", "weights": "w"}),
    *[("c ~ x", {"truth": "p", "loss": loss}) for loss in ("error-rate", "deviance", "log-loss", "brier")],
    *[
        (
            "g ~ x",
            {"truth": lambda frame: special.softmax(np.outer(frame.x, [-1, 0, 1]), axis=1), "loss": loss},
        )
        for loss in ("error-rate", "log-loss", "brier")
    ],
]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "options"), LOSSES)
def test_components_sum_to_loss_on_new_responses(model, options, monkeypatch):
    """Measure the total independently of the decomposition, by scoring the same fits on new draws."""
    from heldout.bias_variance import refitting

    samplers, fits, original = [], [], refitting.SimulationSampler.generate_fits

    def record_fits(sampler, batch):
        samplers.append(sampler)
        for refit in original(sampler, batch):
            fits.append(refit[0])
            yield refit

    monkeypatch.setattr(refitting.SimulationSampler, "generate_fits", record_fits)
    result = ho.decompose(model, make_table(100), refits=50, **options)
    dataset, truth, best, rng = samplers[0].dataset, samplers[0].truth, result.best, np.random.default_rng(99)
    block = dataset.gather()
    predictions = np.concatenate([fit.predict(block) for fit in fits])
    with np.errstate(all="ignore"):
        losses = [dataset.schema.loss(truth.sample(rng), predictions).mean(axis=0) for _ in range(600)]
    totals = np.average(losses, axis=1, weights=block.weights)
    assert best.bias2 + best.variance + best.noise == pytest.approx(best.test_error, rel=1e-12)
    assert best.test_error == pytest.approx(totals.mean(), abs=4 * stats.sem(totals))
    for name in ("bias2", "variance", "noise", "test_error"):
        by_row = getattr(best.pointwise, name)
        assert np.average(by_row, weights=result.points.weight) == pytest.approx(getattr(best, name))


def test_net_variance_is_negative_where_modal_class_is_wrong():
    table = make_table(100)
    points = ho.decompose("knn(k=5): c ~ z", table, truth="p", refits=50).pointwise()
    is_misclassified = points.mean_prediction != (points.truth > 0.5)
    assert (points.variance[is_misclassified] <= 0).all()
    assert points.variance[is_misclassified].min() < 0 <= points.variance[~is_misclassified].min()
    np.testing.assert_allclose(points.noise, np.minimum(table.p, 1 - table.p))


def test_decompose_without_truth_reports_only_bias_plus_noise():
    table = make_table(600).assign(y=lambda frame: frame.x + np.random.default_rng(1).normal(size=600))
    result = ho.decompose("y ~ x", table)
    best = result.best
    assert result.approximate
    assert (best.bias2, best.noise) == (None, None)
    assert best.variance == pytest.approx(2 / 600, rel=0.3)
    assert best.bias2_plus_noise + best.variance == pytest.approx(best.test_error)
    assert best.test_error == pytest.approx(ho.compare("y ~ x", table, cv="loo").best.test_error, rel=0.01)
    assert "cannot tell bias² from noise" in " ".join(str(result).split())


@pytest.mark.parametrize("source", ["replicates", "differences", 0.3])
def test_noise_sd_separates_bias_from_noise(source):
    table = make_table(1500).assign(y=lambda frame: np.random.default_rng(1).normal(frame.tied**2, 0.3))
    result = ho.decompose("y ~ tied", table.sort_values("y"), noise_sd=source, refits=50)
    assert result.best.noise == pytest.approx(0.09, rel=0.12)
    assert result.best.bias2 == pytest.approx(np.var(table.tied**2), rel=0.15)
    assert ("given" if source == 0.3 else source) in result.noise_source


def test_decompose_resamples_whole_groups():
    table = make_table(60)
    copies = pd.concat([table] * 4).assign(id=np.tile(np.arange(60), 4))
    ungrouped, grouped = (
        ho.decompose("knn(k=1): y ~ z", copies, groups=groups, refits=50).best for groups in (None, "id")
    )
    assert ungrouped.test_error < grouped.test_error / 5


def test_truth_accepts_column_array_or_function_with_dropped_rows():
    table = make_table()[["x", "y", "f"]].set_axis(np.arange(ROW_COUNT) * 2)
    table.loc[4, "y"] = np.nan
    without_truth = table.drop(columns="f")
    results = [
        ho.decompose("y ~ .", table, truth="f", noise_sd=1),
        ho.decompose("y ~ .", without_truth, truth=table.f.to_numpy(), noise_sd=1),
        ho.decompose("y ~ .", without_truth, truth=lambda frame: np.sin(3 * frame.x), noise_sd=1),
        ho.decompose(
            ho.Linear(),
            (without_truth[["x"]].to_numpy(), without_truth.y),
            truth=lambda x: np.sin(3 * x[:, 0]),
            noise_sd=1,
        ),
    ]
    expected = get_components(ho.decompose("y ~ x", table.dropna(), truth="f", noise_sd=1).best)
    np.testing.assert_allclose([get_components(result.best) for result in results], [expected] * 4)
    assert results[0].pointwise().index.equals(table.dropna().index)
    assert results[0].rows_dropped == 1


def test_failed_and_infinite_candidates_have_reasons_and_are_never_best():
    table = make_table(8)
    result = ho.decompose("y ~ poly(x, 7..8)", table, truth="f", noise_sd=0.1)
    assert [candidate.status for candidate in result.candidates] == ["ok", "undefined"]
    infinite_result = ho.decompose(
        "tree(depth=8): c ~ x", make_table(), truth="p", loss="log-loss", refits=50
    )
    assert (infinite_result.best, infinite_result.candidates[0].status) == (None, "infinite")
    for decomposition in (result, infinite_result):
        json.dumps(decomposition.to_dict(), allow_nan=False)
        assert decomposition.candidates[-1].reason[:20] in " ".join(str(decomposition).split())
        assert max(map(len, str(decomposition).splitlines())) <= 80
        assert len(decomposition.table()) == len(decomposition.candidates)


@pytest.mark.slow
def test_decompose_depends_on_seed_not_executor():
    def run_decompose(**options):
        return ho.decompose("y ~ poly(x, 1..2)", make_table(), refits=55, **options).to_dict()["candidates"]

    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert run_decompose(executor=pool) == run_decompose() != run_decompose(seed=1)


def test_large_input_subsamples_points_but_keeps_exact_totals():
    x = np.linspace(-1, 1, 150_000)
    result = ho.decompose("y ~ poly(x, 1..20)", {"x": x, "y": x, "f": x}, truth="f", noise_sd=1)
    assert len(result.points.row) == len(result.best.pointwise.bias2) == 75_000
    np.testing.assert_allclose(
        [candidate.variance for candidate in result.candidates], np.arange(2, 22) / len(x)
    )


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.floats(1e-3, 1e3), st.floats(-1e3, 1e3))
def test_decompose_is_invariant_to_units_and_row_order(seed, scale, shift):
    table = make_table(seed=seed)
    transformed = table.assign(x=table.x / scale + shift, f=table.f * scale).sample(frac=1, random_state=seed)
    original = ho.decompose("y ~ poly(x, 1..5)", table, truth="f", noise_sd=1)
    rescaled = ho.decompose("y ~ poly(x, 1..5)", transformed, truth="f", noise_sd=scale)
    np.testing.assert_allclose(original.table().test_error * scale**2, rescaled.table().test_error, rtol=1e-6)
    assert original.table().bias2.is_monotonic_decreasing
    assert original.table().variance.is_monotonic_increasing


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("y ~ x", {"truth": "ff"}, "no column named ff"),
        ("y ~ x", {"truth": "g"}, "holds labels"),
        ("y ~ x", {"truth": "y"}, "shows no noise"),
        ("y ~ x", {"truth": [1.0, 2.0]}, "has 2 values"),
        ("y ~ x", {"truth": lambda frame: frame.x * np.nan}, "finite number"),
        ("y ~ x", {"truth": "f", "noise_sd": -1}, "not negative"),
        ("y ~ x", {"truth": "f", "loss": "mae"}, "no bias and variance"),
        ("y ~ x", {"truth": "f", "dispersion": 1}, "gamma"),
        ("y ~ x", {"noise_sd": "replicates"}, "no replicates"),
        ("y ~ x + z", {"noise_sd": "differences"}, "one numeric predictor"),
        ("y ~ x", {"simulate": True}, "need a truth to simulate around"),
        ("y ~ x", {"refits": 3}, "from 50"),
        ("c ~ x", {"truth": "f"}, "a probability"),
        ("c ~ x", {"noise_sd": 1}, "squared error"),
        ("g ~ x", {"truth": "p"}, "a, b and c"),
        ("n ~ x", {"truth": "m", "family": "poisson", "noise_sd": 1}, "follows from the truth"),
        ("log(cost) ~ x", {"truth": "m", "noise_sd": 1}, "no logarithm"),
    ],
)
def test_decompose_rejects_invalid_input(model, options, message):
    with pytest.raises(ho.InputError, match=message):
        ho.decompose(model, make_table(), **options)


def test_truth_series_is_excluded_from_predictors():
    x = np.linspace(0, 3, 30)
    table = pd.DataFrame({"x": x, "f": np.sin(x), "y": np.sin(x) + np.resize([0.1, -0.1], 30)})
    actual, expected = (ho.decompose("y ~ .", table, truth=truth).best.bias2 for truth in (table.f, "f"))
    assert actual == expected > 0.05
