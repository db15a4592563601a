import json

import numpy as np
import pandas as pd
import pytest
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import precision_recall_curve
from sklearn.model_selection import KFold

import heldout as ho
from heldout.cli import main


def make_table():
    rng = np.random.default_rng(0)
    x, z, noise = rng.normal(size=(3, 600))
    table = pd.DataFrame({"x": x, "z": z, "noise": noise, "zone": rng.choice(["a", "b", "c"], 600)})
    return table.assign(y=2 * x + z + rng.normal(size=600), product=x * z + 3 * (table.zone == "a"))


TABLE = make_table()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "y", "loss", "scoring"),
    [
        (LinearRegression(), TABLE.y, "mse", "neg_mean_squared_error"),
        (LogisticRegression(), TABLE.y > 0, "auc", "roc_auc"),
        (LinearRegression(), TABLE.y, "r2", "r2"),
    ],
)
def test_importance_matches_sklearn(estimator, y, loss, scoring):
    X, split = TABLE[["x", "z", "noise"]].to_numpy(), KFold(2)
    importance = ho.compare(estimator, (X, y), cv=split, loss=loss).compute_importance(permutations=20)
    by_fold = [
        permutation_importance(
            estimator.fit(X[train], y[train]), X[test], y[test], scoring=scoring, n_repeats=20, random_state=0
        ).importances_mean
        for train, test in split.split(X)
    ]
    assert importance.column.tolist() == ["x0", "x1", "x2"]
    np.testing.assert_allclose(importance.importance, np.mean(by_fold, axis=0), rtol=0.08, atol=0.003)
    assert (importance.lower < importance.importance).all() and importance.lower[2] < 0 < importance.upper[2]


@pytest.mark.parametrize("options", [{"cv": "loo"}, {"test": TABLE[:300]}, {"cv": "holdout:0.5"}])
def test_importance_is_by_original_column(options):
    """A term of two columns is recomputed, so it has the importance of the equivalent interaction."""
    models = {"expression": "product ~ I(x * z) + zone", "interaction": "product ~ x:z + zone"}
    result = ho.compare(models, TABLE, **options)
    importance = result.compute_importance("expression")
    assert importance.column[0] == "zone" and {*importance.column} == {"zone", "x", "z"}
    assert (importance.lower > 0).all()
    pd.testing.assert_frame_equal(importance, result.compute_importance("interaction"))


def test_importance_uses_held_out_rows():
    importance = ho.compare("tree(depth=20): y ~ x + noise", TABLE, cv=3).compute_importance()
    assert importance.lower[1] < 0 < importance.lower[0]


def test_learning_curve_ends_at_test_score():
    result = ho.compare("I(y > 0) ~ x + z", TABLE, loss="gini", cv=3)
    curve = result.compute_learning_curve()
    assert curve.train_rows.is_monotonic_increasing and curve.train_rows.iloc[-1] == 400
    assert curve.test_error.iloc[-1] == pytest.approx(result.best.test_error)


def test_precision_recall_equals_sklearn():
    result = ho.compare("I(y > 2) ~ x", TABLE, loss="average-precision", cv=3)
    precision, recall, _ = precision_recall_curve(TABLE.y > 2, result.predictions("probability").iloc[:, 0])
    np.testing.assert_allclose(result.exhibits().precision_recall[0], [recall[-2::-1], precision[-2::-1]])
    assert result.plot("precision-recall").axes[0].get_ylabel() == "Precision"
    assert [label.get_text() for label in result.plot("importance").axes[0].get_yticklabels()] == ["x"]


def test_command_line_prints_importance_and_learning_curve(tmp_path, capsys):
    table = TABLE.assign(event=TABLE.y > 0, x=TABLE.x.mask(TABLE.noise > 1))[:80]
    table.to_csv(path := tmp_path / "table.csv", index=False)
    options = "--cv 2 --loss f1 --threshold tune --missing impute --importance --learning-curve --json"
    assert main(["compare", str(path), "event ~ x + noise", *options.split()]) == 0
    output = json.loads(capsys.readouterr().out)
    assert output["rows"] == 80 and output["threshold"] == output["candidates"][0]["threshold"] != 0.5
    assert [row["column"] for row in output["importance"]] == ["x", "noise"]
    assert output["learning_curve"][-1]["test_error"] == pytest.approx(output["candidates"][0]["test_error"])
