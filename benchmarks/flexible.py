"""Benchmark trees, kNN and other estimators against scikit-learn's cross-validation, on simulated and public data."""

from functools import partial

import numpy as np
import pandas as pd
from harness import BenchmarkCase, Workload, find_data_file, get_test_errors
from scipy.special import xlogy
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import GridSearchCV, LeaveOneOut, PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

import heldout as ho


def simulate_data(row_count, column_count, loo=False):
    """Return X, y and the same equal-sized folds, as heldout's `cv` and as a scikit-learn splitter."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, column_count))
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + rng.normal(0, 0.5, row_count)
    folds = rng.permutation(row_count) % 10
    return (x, y, "loo", LeaveOneOut()) if loo else (x, y, folds, PredefinedSplit(folds))


def build_grid_search(model, estimator, grid, data, tolerance):
    x, y, folds, splitter = data
    cross_val_predict(estimator, x[:30], y[:30], n_jobs=-1)  # warms up the peer's process pool
    search = GridSearchCV(estimator, grid, cv=splitter, scoring="neg_mean_squared_error", n_jobs=-1)
    return BenchmarkCase(
        lambda: get_test_errors(ho.compare(model, (x, y), cv=folds)),
        lambda: -search.fit(x, y).cv_results_["mean_test_score"],
        tolerance,
        x.nbytes,
    )


def build_knn(row_count, max_k, loo=False):
    ks, pipeline = range(1, max_k + 1), make_pipeline(StandardScaler(), KNeighborsRegressor())
    return build_grid_search(
        ho.KNN(k=ks),
        pipeline,
        {"kneighborsregressor__n_neighbors": ks},
        simulate_data(row_count, 8, loo),
        1e-9,
    )


def build_tree(row_count, max_depth, loo=False):
    """Build the tree benchmark. Only `max_depth` is checked: scikit-learn breaks ties differently per depth."""
    depths, tree = range(1, max_depth + 1), DecisionTreeRegressor(random_state=0)
    benchmark = build_grid_search(
        ho.Tree(depth=depths), tree, {"max_depth": depths}, simulate_data(row_count, 10, loo), 1e-9
    )
    x, y, _, splitter = simulate_data(row_count, 10, loo)
    expected_predictions = cross_val_predict(
        clone(tree).set_params(max_depth=max_depth), x, y, cv=splitter, n_jobs=-1
    )
    return benchmark._replace(
        check=lambda test_errors: np.testing.assert_allclose(
            test_errors[-1], np.mean((expected_predictions - y) ** 2)
        )
    )


def build_refit(estimator, row_count, loo=False, model=None):
    x, y, folds, splitter = simulate_data(row_count, 10, loo)

    cross_val_predict(estimator, x[:30], y[:30], n_jobs=-1)  # warms up the peer's process pool

    def run_peer():
        predictions = cross_val_predict(estimator, x, y, cv=splitter, n_jobs=-1)
        clone(estimator).fit(x, y)
        return [np.mean((predictions - y) ** 2)]

    return BenchmarkCase(
        lambda: get_test_errors(ho.compare(model or ho.Estimator(estimator), (x, y), cv=folds)),
        run_peer,
        1e-6,
        x.nbytes,
    )


def build_lightgbm():
    from lightgbm import LGBMRegressor

    # One thread per peer process: by default, LightGBM oversubscribes the cores.
    benchmark = build_refit(LGBMRegressor(random_state=0, verbose=-1, n_jobs=1), 50_000)
    return benchmark._replace(run_heldout=build_refit(LGBMRegressor(verbose=-1), 50_000).run_heldout)


def build_out_of_bag():
    x, y, _, _ = simulate_data(3_000, 10)
    forest = RandomForestRegressor(oob_score=True, random_state=0, n_jobs=-1)
    return BenchmarkCase(
        lambda: get_test_errors(ho.compare(ho.Forest(), (x, y), cv="oob")),
        lambda: [np.mean((forest.fit(x, y).oob_prediction_ - y) ** 2)],
    )


def build_boosting():
    """Both report the test error along a path of 200 trees. Ours must be no higher, at its minimum and at the end."""
    import lightgbm

    if (path := find_data_file("beMTPL97.parquet")) is None:
        return None
    factors = ["coverage", "sex", "fuel", "use", "fleet", "postcode"]
    columns = ["ageph", "bm", "power", "agec", *factors]
    table = pd.read_parquet(path).astype(dict.fromkeys(factors, "category"))
    rates, folds = table.nclaims / table.expo, list(PredefinedSplit(pd.factorize(table.fold)[0]).split())
    # LightGBM's metric is the mean of mu - y log(mu), which is half the deviance, apart from this constant.
    saturated = np.average(rates - xlogy(rates, rates), weights=table.expo)
    model, peer_errors = ho.Boosting(f"nclaims ~ {' + '.join(columns)}"), []

    def run_peer():
        dataset = lightgbm.Dataset(table[columns], rates, weight=table.expo)
        history = lightgbm.cv({"objective": "poisson", "verbose": -1}, dataset, 200, folds=folds)
        peer_errors[:] = 2 * (np.array(history["valid poisson-mean"]) - saturated)
        return peer_errors

    def check_errors(errors):
        np.testing.assert_array_less([min(errors), errors[-1]], [min(peer_errors), peer_errors[-1]])

    options = {"family": "poisson", "exposure": "expo", "cv": "column:fold"}
    return BenchmarkCase(
        lambda: get_test_errors(ho.compare(model, table, **options)), run_peer, check=check_errors
    )


def build_race(row_count=3_000):
    """The winner of the race must be best, or tied with the best, when every candidate is evaluated in full."""
    x, y, folds, splitter = simulate_data(row_count, 10)
    grid = {"min_samples_leaf": [1, 3, 10, 30, 100], "max_features": [1, 3, 10]}
    model, forest = ho.Forest(trees=[20, 50], **grid), RandomForestRegressor(random_state=0)
    search = GridSearchCV(
        forest, grid | {"n_estimators": [20, 50]}, cv=splitter, scoring="neg_mean_squared_error", n_jobs=-1
    )
    cross_val_predict(forest, x[:30], y[:30], n_jobs=-1)  # warms up the peer's process pool

    def check_winner(setting):
        peer_setting = dict(search.best_params_)
        peer_setting["trees"] = peer_setting.pop("n_estimators")
        if setting != peer_setting:
            winners = ho.compare([ho.Forest(**setting), ho.Forest(**peer_setting)], (x, y), cv=folds)
            np.testing.assert_equal(winners.candidates[0].verdict == "worse", False)

    return BenchmarkCase(
        lambda: ho.compare(model, (x, y), cv=folds, race=True).best.setting,
        lambda: search.fit(x, y).best_params_,
        check=check_winner,
    )


GRID_SEARCH_PEER, PREDICT_PEER = "GridSearchCV(n_jobs=-1)", "cross_val_predict on all cores, and one fit"
FOREST = RandomForestRegressor(10, random_state=0)
NETWORK = make_pipeline(StandardScaler(), MLPRegressor(hidden_layer_sizes=(16,), tol=0.01, random_state=0))
SHALLOW_TREE = DecisionTreeRegressor(max_depth=3, random_state=0)
KNN_PIPELINE = make_pipeline(StandardScaler(), KNeighborsRegressor(5))

WORKLOADS = [
    Workload(
        "knn", "kNN, k = 1 to 50, 10-fold, 20,000 × 8", GRID_SEARCH_PEER, 25, partial(build_knn, 20_000, 50)
    ),
    Workload(
        "tree",
        "Tree, depth 1 to 20, 10-fold, 20,000 × 10",
        GRID_SEARCH_PEER,
        10,
        partial(build_tree, 20_000, 20),
    ),
    Workload(
        "estimator",
        "Estimator: a random forest, 10-fold, 5,000 × 10",
        PREDICT_PEER,
        0.95,
        partial(build_refit, FOREST, 5_000),
    ),
    Workload("lightgbm", "Estimator: LightGBM, 10-fold, 50,000 × 10", PREDICT_PEER, 0.95, build_lightgbm),
    Workload(
        "network",
        "Estimator: a network that holds the interpreter lock, 20,000 × 10",
        PREDICT_PEER,
        0.95,
        partial(build_refit, NETWORK, 20_000),
    ),
    Workload(
        "oob",
        "Forest, out-of-bag, 3,000 × 10",
        "RandomForestRegressor(oob_score=True)",
        0.95,
        build_out_of_bag,
    ),
    Workload(
        "boosting",
        "Boosting, 200 trees, 10-fold, 163,212 policies in 583 postcodes",
        "lightgbm.cv",
        1.2,
        build_boosting,
    ),
    Workload("race", "Forest, 30 settings, raced, 10-fold, 3,000 × 10", GRID_SEARCH_PEER, 3, build_race),
    Workload("knn-30", "kNN, k = 1 to 10, 10-fold, 30 × 8", GRID_SEARCH_PEER, 2, partial(build_knn, 30, 10)),
    Workload(
        "knn-3000", "kNN, k = 1 to 10, 10-fold, 3,000 × 8", GRID_SEARCH_PEER, 2, partial(build_knn, 3_000, 10)
    ),
    Workload(
        "knn-loo",
        "kNN, k = 5, leave-one-out, 3,000 × 10",
        PREDICT_PEER,
        2,
        partial(build_refit, KNN_PIPELINE, 3_000, True, ho.KNN(k=5)),
    ),
    Workload(
        "tree-30", "Tree, depth 1 to 5, 10-fold, 30 × 10", GRID_SEARCH_PEER, 2, partial(build_tree, 30, 5)
    ),
    Workload(
        "tree-3000",
        "Tree, depth 1 to 10, 10-fold, 3,000 × 10",
        GRID_SEARCH_PEER,
        2,
        partial(build_tree, 3_000, 10),
    ),
    Workload(
        "tree-loo",
        "Tree, depth 1 to 5, leave-one-out, 30 × 10",
        GRID_SEARCH_PEER,
        2,
        partial(build_tree, 30, 5, True),
    ),
]
