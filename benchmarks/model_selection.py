"""The scikit-learn drop-ins and `Estimator`'s grids beside scikit-learn on all cores, on simulated data."""

from functools import partial

import numpy as np
from harness import BenchmarkCase, Workload, get_test_errors
from lightgbm import LGBMRegressor
from sklearn import model_selection as reference
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.tree import DecisionTreeRegressor

import heldout as ho
from heldout import model_selection as drop_in

PEER = "scikit-learn on all cores"
SCORING = "neg_mean_squared_error"


def simulate_data(row_count, column_count, is_binary=False):
    """Return X, y and a splitter of ten equal folds."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, column_count))
    y = (
        X @ rng.normal(size=column_count) / column_count**0.5
        + np.sin(2 * X[:, 0])
        + rng.normal(size=row_count)
    )
    reference.cross_val_score(Ridge(), X[:30], y[:30], n_jobs=-1)  # starts the worker processes, untimed
    return (
        X,
        (y > 0).astype(int) if is_binary else y,
        reference.PredefinedSplit(rng.permutation(row_count) % 10),
    )


def build_score_case(estimator, *shape):
    X, y, cv = simulate_data(*shape)
    run_heldout, run_peer = (
        partial(module.cross_val_score, estimator, X, y, cv=cv, n_jobs=-1) for module in (drop_in, reference)
    )
    return BenchmarkCase(run_heldout, run_peer, input_bytes=X.nbytes)


def run_search(module, estimator, grid, X, y, cv, scoring=None):
    search = module.GridSearchCV(estimator, grid, cv=cv, scoring=scoring, n_jobs=-1)
    return search.fit(X, y).cv_results_["mean_test_score"]


def build_search_case(estimator, grid, *shape):
    data = simulate_data(*shape)
    run_heldout, run_peer = (
        partial(run_search, module, estimator, grid, *data) for module in (drop_in, reference)
    )
    return BenchmarkCase(run_heldout, run_peer, input_bytes=data[0].nbytes)


def build_compare_case(estimator, grid, *shape):
    X, y, cv = simulate_data(*shape)
    return BenchmarkCase(
        lambda: get_test_errors(ho.compare(ho.Estimator(estimator, grid=grid), (X, y), cv=cv.test_fold)),
        lambda: -run_search(reference, estimator, grid, X, y, cv, SCORING),
        input_bytes=X.nbytes,
    )


def scale(estimator):
    return make_pipeline(StandardScaler(), estimator)


LIGHTGBM = (
    LGBMRegressor(n_jobs=1, verbose=-1, random_state=0),
    {"num_leaves": [7, 15, 31], "n_estimators": [40, 80, 120, 160, 200]},
    50_000,
    20,
)
PCA_PIPELINE = (
    make_pipeline(StandardScaler(), PCA(20, random_state=0), Ridge()),
    {"ridge__alpha": np.logspace(-2, 5, 10)},
    50_000,
    100,
)
POLYNOMIAL = make_pipeline(PolynomialFeatures(), StandardScaler(), LinearRegression())

WORKLOADS = [
    Workload(f"drop-in-{name}", title, PEER, target, partial(*build))
    for name, title, target, build in [
        (
            "score-ridge",
            "`cross_val_score`, a scaler and `Ridge`, 200,000 × 50",
            5,
            (build_score_case, scale(Ridge()), 200_000, 50),
        ),
        (
            "score-logistic",
            "`cross_val_score`, a scaler and `LogisticRegression`, 200,000 × 50",
            5,
            (build_score_case, scale(LogisticRegression()), 200_000, 50, True),
        ),
        (
            "search-alpha",
            "`GridSearchCV`, 20 values of `alpha`, 200,000 × 50",
            20,
            (build_search_case, scale(Ridge()), {"ridge__alpha": np.logspace(-2, 5, 20)}, 200_000, 50),
        ),
        (
            "search-c",
            "`GridSearchCV`, 20 values of `C`, 200,000 × 50",
            20,
            (
                build_search_case,
                scale(LogisticRegression()),
                {"logisticregression__C": np.logspace(-4, 2, 20)},
                200_000,
                50,
                True,
            ),
        ),
        (
            "search-neighbors",
            "`GridSearchCV`, `n_neighbors` from 1 to 30, 20,000 × 8",
            20,
            (
                build_search_case,
                scale(KNeighborsRegressor()),
                {"kneighborsregressor__n_neighbors": range(1, 31)},
                20_000,
                8,
            ),
        ),
        (
            "search-degree",
            "`GridSearchCV`, polynomial degrees 1 to 10, 200,000 × 1",
            20,
            (build_search_case, POLYNOMIAL, {"polynomialfeatures__degree": range(1, 11)}, 200_000, 1),
        ),
        (
            "score-other",
            "`cross_val_score`, a forest, 5,000 × 10",
            0.95,
            (build_score_case, RandomForestRegressor(20, random_state=0), 5_000, 10),
        ),
        (
            "search-other",
            "`GridSearchCV`, 8 depths of a tree, 20,000 × 10",
            0.95,
            (
                build_search_case,
                DecisionTreeRegressor(random_state=0),
                {"max_depth": range(1, 9)},
                20_000,
                10,
            ),
        ),
        (
            "search-lightgbm",
            "`GridSearchCV`, LightGBM, 3 `num_leaves` × 5 `n_estimators`, 50,000 × 20",
            3,
            (build_search_case, *LIGHTGBM),
        ),
        (
            "search-pca",
            "`GridSearchCV`, a PCA pipeline with 10 final settings, 50,000 × 100",
            3,
            (build_search_case, *PCA_PIPELINE),
        ),
    ]
]
WORKLOADS += [
    Workload(
        "grid-lightgbm",
        "`Estimator`, the same LightGBM grid",
        PEER,
        3,
        partial(build_compare_case, *LIGHTGBM),
    ),
    Workload(
        "grid-pca", "`Estimator`, the same PCA pipeline", PEER, 3, partial(build_compare_case, *PCA_PIPELINE)
    ),
]
