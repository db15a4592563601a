import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, RegressorMixin

import heldout as ho
from heldout.cli import main

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": RNG.uniform(-2, 2, 300), "noise": RNG.normal(size=300)})
TABLE["y"] = 5 + TABLE.x + RNG.normal(0, 0.2, 300)
TABLE["sold"] = np.where(TABLE.y > 5, "yes", "no")
TABLE["gaps"] = TABLE.x.where(TABLE.index % 9 > 0)
FIT_COUNTS = Counter()


class FixedSlope(RegressorMixin, BaseEstimator):
    def __init__(self, slope=1.0):
        self.slope = slope

    def fit(self, X, y):
        FIT_COUNTS[self.slope] += 1
        self.intercept_ = np.mean(y)
        return self

    def predict(self, X):
        return self.intercept_ + self.slope * np.asarray(X)[:, 0]


def get_statuses(result):
    return [candidate.status for candidate in result.candidates]


def test_dropped_candidate_is_fitted_on_three_folds_only(monkeypatch):
    # Stay in this process, so that every fit is counted.
    monkeypatch.setattr("heldout.parallel.threads.get_core_count", lambda: 1)
    FIT_COUNTS.clear()
    model = ho.Estimator(FixedSlope(), "y ~ x", grid={"slope": [0.0, 1.0, 1.0001]})
    result = ho.compare(model, TABLE, cv="6x2", race=True)
    assert FIT_COUNTS == {0.0: 3, 1.0: 13, 1.0001: 13}
    assert get_statuses(result) == ["dropped", "ok", "ok"]
    assert (result.candidates[0].test_error, result.best.estimator.slope) == (
        None,
        pytest.approx(1, abs=1e-3),
    )
    assert "After 3 of 6 folds" in result.candidates[0].reason
    assert result.predictions().iloc[:, 0].isna().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("models", "options"),
    [
        (["forest(trees=c(3, 5), depth=c(1, 5)): y ~ x"], {}),
        (["tree(depth=c(1, 5)): log(y) ~ x", "tree(depth=2): y ~ noise"], {"groups": np.arange(300) // 2}),
        (["boosting(trees=c(1, 9), learning_rate=c(0.01, 0.5)): y ~ gaps"], {"missing": "impute", "cv": 4}),
        (["tree(depth=2): sold ~ noise", "tree(depth=2): sold ~ x"], {"loss": "auc"}),
        (["tree(depth=2): sold ~ noise", "tree(depth=2): sold ~ x"], {"loss": "neg_brier_score", "cv": 8}),
        (["tree(depth=2, min_samples_leaf=c(1, 200)): sold ~ x"], {"threshold": "tune", "cv": 4}),
        (["tree(depth=1): y ~ x", "y ~ x"], {"cv": "loo"}),
    ],
)
def test_survivors_equal_the_full_search(models, options):
    raced, full = (ho.compare(models, TABLE, **{"cv": 6} | options, race=race) for race in (True, False))
    assert set(get_statuses(raced)) == {"dropped", "ok"}
    assert raced.best.label == full.best.label
    for actual, expected in zip(raced.candidates, full.candidates, strict=True):
        if actual.status == "dropped":
            assert expected.verdict == "worse"
        else:
            assert (actual.test_error, actual.train_error) == pytest.approx(
                (expected.test_error, expected.train_error)
            )
    np.testing.assert_array_equal(raced.best.predict(TABLE), full.best.predict(TABLE))


def test_reference_and_shortcuts_are_never_dropped():
    models = {"stump": "tree(depth=1): y ~ x", "noise": "y ~ noise", "line": "y ~ x"}
    assert get_statuses(ho.compare(models, TABLE, race=True)) == ["dropped", "ok", "ok"]
    assert get_statuses(ho.compare(models, TABLE, race=True, reference="stump")) == ["ok"] * 3


def test_baseline_never_leads():
    result = ho.compare("tree(depth=c(19, 20)): y ~ noise", TABLE, cv=5, race=True)
    assert get_statuses(result) == ["ok", "ok"]


@pytest.mark.parametrize(
    "options",
    [{"cv": 3}, {"cv": "oob"}, {"cv": "time:noise"}, {"test": TABLE}, {"nested": True}, {"race": "yes"}],
)
def test_race_refuses_unsuitable_options(options):
    with pytest.raises(ho.InputError, match="race"):
        ho.compare("forest(trees=2): y ~ x", TABLE, **{"race": True} | options)


def test_command_line_reports_dropped_candidates(tmp_path, capsys):
    TABLE.to_csv(path := tmp_path / "table.csv", index=False)
    main(["compare", str(path), "tree(depth=c(1, 5)): y ~ x", "--race", "--json"])
    candidates = json.loads(capsys.readouterr().out)["candidates"]
    assert [candidate["status"] for candidate in candidates] == ["dropped", "ok"]
