"""The fastest known implementations of the grid's cases without heldout. As a script, it is the CLI's peer."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

DEGREES, NEIGHBOR_COUNTS, DEPTHS = range(1, 11), range(1, 11), range(1, 7)
RIDGE_PENALTIES, LASSO_PENALTIES = np.geomspace(1e-2, 1e3, 20), np.geomspace(0.3, 3e-3, 20)
CLASSIFIER_OPTIONS = {"family": "binomial", "loss": "brier"}


def _format_vector(values):
    return f"c({', '.join(repr(float(value)) for value in values)})"


def _make_estimator(table):
    from sklearn.linear_model import BayesianRidge

    import heldout as ho

    return ho.Estimator(BayesianRidge(), "y ~ ." if isinstance(table, pd.DataFrame) else None)


# Per model: a factory of heldout's model, its options, and the relative tolerance.
MODELS = {
    "linear": (lambda table: "y ~ .", {}, 1e-7),
    "degrees": (lambda table: "y ~ poly(x0, 1..10)", {}, 1e-2),  # RidgeCV's penalty matters at degree 10
    "spline": (lambda table: "y ~ ns(x0, 4)", {}, 1e-7),
    "poisson": (lambda table: "y ~ .", {"family": "poisson"}, 1e-5),
    "logistic": (lambda table: "y ~ .", CLASSIFIER_OPTIONS, 1e-5),
    "ridge": (
        lambda table: f"ridge(penalty={_format_vector(RIDGE_PENALTIES)}, standardize=false): y ~ .",
        {},
        1e-7,
    ),
    "lasso": (
        lambda table: f"lasso(penalty={_format_vector(LASSO_PENALTIES)}, standardize=false): y ~ .",
        {},
        1e-3,
    ),
    "knn": (lambda table: "knn(k=1..10, standardize=false): y ~ .", {}, 1e-7),
    "tree": (lambda table: "tree(depth=1..6): y ~ .", {}, 0.25),  # ties are broken differently
    "forest": (lambda table: "forest(trees=20): y ~ .", {}, 0.25),
    "estimator": (_make_estimator, {}, 1e-7),
    "logistic ridge": (
        lambda table: f"ridge(penalty={_format_vector(RIDGE_PENALTIES[::-2])}, standardize=false): y ~ .",
        CLASSIFIER_OPTIONS,
        1e-3,
    ),
}


def build_natural_spline(x, training, df):
    from scipy.interpolate import BSpline

    knots = np.quantile(training, np.linspace(0, 1, df + 1))
    spline = BSpline(np.r_[[knots[0]] * 3, knots, [knots[-1]] * 3], np.eye(df + 3)[:, 1:], 3)
    null_space = np.linalg.qr(spline(knots[[0, -1]], nu=2).T, mode="complete")[0][:, 2:]
    clipped = x.clip(knots[0], knots[-1])
    basis, outside_indices = spline(clipped), np.flatnonzero(x != clipped)
    basis[outside_indices] += (x - clipped)[outside_indices, None] * spline(clipped[outside_indices], nu=1)
    return basis @ null_space


def _predict_with_cvmatrix(x, y, w, splits, solve):
    """Yield predictions per split. `solve` maps centered cross-products to one slope column per candidate."""
    from cvmatrix.cvmatrix import CVMatrix

    cv_matrix = CVMatrix(center_X=True, center_Y=True, scale_X=False, scale_Y=False, copy=False)
    cv_matrix.fit(x, y[:, None], w)
    for train, test in splits:
        excluded_indices = test if len(train) + len(test) == len(y) else np.delete(np.arange(len(y)), train)
        (xx, xy), (x_mean, _, y_mean, _) = cv_matrix.training_XTX_XTY(excluded_indices)
        slopes = solve(xx, xy)
        yield (x[test] @ slopes + (y_mean - x_mean @ slopes)).T


def _predict_by_refit(estimators, x, y, w, splits, parallel=False):
    def fit_predict(train, test):
        weights = {} if w is None else {"sample_weight": w[train]}
        fits = (estimator.fit(x[train], y[train], **weights) for estimator in estimators)
        return np.array(
            [
                fitted.predict_proba(x[test])[:, 1]
                if hasattr(fitted, "classes_")
                else fitted.predict(x[test])
                for fitted in fits
            ]
        )

    if not parallel:
        return [fit_predict(*split) for split in splits]
    from joblib import Parallel, delayed

    return Parallel(-1)(delayed(fit_predict)(*split) for split in splits)


def _predict_splits(model, x, y, w, splits):
    """Return the predictions of every split, with shape (candidates, rows)."""
    from sklearn import linear_model as lm

    if model == "linear":
        return _predict_with_cvmatrix(x, y, w, splits, np.linalg.solve)
    if model == "degrees":

        def solve_nested(xx, xy):
            return np.hstack(
                [
                    np.pad(np.linalg.solve(xx[:degree, :degree], xy[:degree]), ((0, 10 - degree), (0, 0)))
                    for degree in DEGREES
                ]
            )

        return _predict_with_cvmatrix(x, y, w, splits, solve_nested)
    if model == "ridge" and x.shape[1] < len(x):

        def solve_ridge_path(xx, xy):
            values, vectors = np.linalg.eigh(xx)
            return vectors @ (vectors.T @ xy / (values[:, None] + RIDGE_PENALTIES))

        return _predict_with_cvmatrix(x, y, w, splits, solve_ridge_path)
    if model == "ridge":
        multi_target_ridge = lm.Ridge(RIDGE_PENALTIES, solver="svd")
        return (
            multi_target_ridge.fit(x[train], np.tile(y[train, None], len(RIDGE_PENALTIES))).predict(x[test]).T
            for train, test in splits
        )
    if model == "spline":
        bases = (build_natural_spline(x[:, 0], x[train, 0], 4) for train, _ in splits)
        return (
            _predict_by_refit([lm.Ridge(0)], basis, y, w, [split])[0]
            for basis, split in zip(bases, splits, strict=True)
        )
    if model == "lasso":
        return (
            _predict_lasso_path(lm, x, y, np.ones(len(y)) if w is None else w, *split) for split in splits
        )
    if model in ("poisson", "logistic"):
        solver_options = {"solver": "newton-cholesky", "warm_start": True, "tol": 1e-7}
        glm = (
            lm.PoissonRegressor(alpha=0, **solver_options)
            if model == "poisson"
            else lm.LogisticRegression(C=np.inf, **solver_options)
        )
        return _predict_by_refit([glm], x, y, w, splits)
    if model == "logistic ridge":
        from joblib import Parallel, delayed

        return Parallel(-1)(delayed(_predict_logistic_path)(x, y, *split) for split in splits)
    if model == "knn":
        return (_predict_knn(x, y, np.ones(len(y)) if w is None else w, *split) for split in splits)
    from sklearn.ensemble import RandomForestRegressor
    from sklearn.tree import DecisionTreeRegressor

    estimators = {
        "tree": [DecisionTreeRegressor(max_depth=depth, random_state=0) for depth in DEPTHS],
        "forest": [RandomForestRegressor(20, random_state=0)],
        "estimator": [lm.BayesianRidge()],
    }[model]
    full_split = (np.arange(len(y)), np.arange(len(y)))  # heldout also fits on all rows
    parallel = model != "estimator" and len(y) * len(splits) > 1000
    return _predict_by_refit(estimators, x, y, w, [*splits, full_split], parallel)[:-1]


def _predict_lasso_path(lm, x, y, w, train, test):
    x_mean, y_mean = np.average(x[train], axis=0, weights=w[train]), np.average(y[train], weights=w[train])
    sqrt_weights = np.sqrt(w[train] / w[train].mean())
    slopes = lm.lasso_path(
        (x[train] - x_mean) * sqrt_weights[:, None],
        (y[train] - y_mean) * sqrt_weights,
        alphas=LASSO_PENALTIES,
        tol=1e-6,
    )[1]
    return ((x[test] - x_mean) @ slopes + y_mean).T


def _predict_logistic_path(x, y, train, test):
    from sklearn.linear_model import LogisticRegression

    glm, x_train = LogisticRegression(warm_start=True, tol=1e-7, max_iter=1000), x[train]
    fits = (glm.set_params(C=1 / penalty).fit(x_train, y[train]) for penalty in RIDGE_PENALTIES[::-2])
    return np.array([fit.predict_proba(x[test])[:, 1] for fit in fits])


def _predict_knn(x, y, w, train, test):
    """Predict for all k from one search per fold, which is much faster than `GridSearchCV`."""
    from sklearn.neighbors import NearestNeighbors

    search = NearestNeighbors(n_neighbors=max(NEIGHBOR_COUNTS), n_jobs=-1 if len(y) > 10_000 else None).fit(
        x[train]
    )
    neighbor_indices = train[search.kneighbors(x[test], return_distance=False)]
    return ((w * y)[neighbor_indices].cumsum(axis=1) / w[neighbor_indices].cumsum(axis=1)).T


def compute_peer_errors(model, x, y, w, splits):
    """Return the pooled test errors. `splits` lists training and test indices, or is None for leave-one-out."""
    if isinstance(x, pd.DataFrame):
        x = (
            x if all(dtype.kind == "f" for dtype in x.dtypes) else pd.get_dummies(x, drop_first=True)
        ).to_numpy(float)
    if model == "degrees":
        x = np.polynomial.chebyshev.chebvander(np.interp(x[:, 0], [x.min(), x.max()], [-1, 1]), max(DEGREES))[
            :, 1:
        ]
    if splits is None and model in ("linear", "degrees", "ridge"):
        from sklearn.linear_model import RidgeCV

        if model == "ridge":
            return RidgeCV(RIDGE_PENALTIES, store_cv_results=True).fit(x, y).cv_results_.mean(axis=0)
        return [
            -RidgeCV([1e-9]).fit(x[:, :degree], y).best_score_
            for degree in (DEGREES if model == "degrees" else [None])
        ]
    row_indices = np.arange(len(y))
    splits = splits or [(np.delete(row_indices, i), row_indices[i : i + 1]) for i in row_indices]
    total = weight = 0.0
    for (_, test), predicted in zip(splits, _predict_splits(model, x, y, w, splits), strict=True):
        actual, weights = y[test], np.ones(len(test)) if w is None else w[test]
        losses = (predicted - actual) ** 2
        if model == "poisson":
            losses = 2 * (actual * np.log(np.maximum(actual, 1e-300) / predicted) - actual + predicted)
        total, weight = total + losses @ weights, weight + weights.sum()
    return total / weight


if __name__ == "__main__":
    table = pd.read_csv(Path(sys.argv[2], "table.csv"), engine="pyarrow")
    cli_splits = pd.read_pickle(Path(sys.argv[2], "splits.pickle"))
    print(
        json.dumps(
            list(
                compute_peer_errors(
                    sys.argv[1], table.drop(columns="y"), table.y.to_numpy(), None, cli_splits
                )
            )
        )
    )
