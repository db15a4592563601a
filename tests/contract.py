"""The model contract: a shortcut must equal the refit loop."""

from unittest.mock import patch

import numpy as np
import pandas as pd
from sklearn.model_selection import ShuffleSplit

from heldout.data.options import DataOptions
from heldout.evaluation.setup import build_setup
from heldout.models import refit as refit_module
from heldout.models.refit import cross_validate, refit
from heldout.splits import resolve_split

ALL_FOLDS = np.inf  # a `max_refit_count` for data that a numerical guard must decline
SPLITS = {
    "k-fold": {"cv": 5},
    "repeated": {"cv": "3x2"},
    "loo": {"cv": "loo"},
    "holdout": {"cv": "holdout:0.3"},
    "time": {"cv": "time:day"},
    "given": {"cv": "column:fold"},
    "grouped": {"cv": 4, "groups": "unit"},
    "grouped loo": {"cv": "loo", "groups": "unit"},
    "splitter": {"cv": ShuffleSplit(2, train_size=0.7, test_size=0.2, random_state=0)},
}


def simulate_table(row_count=90, seed=0):
    """Simulate columns for every model kind, with collinearity, bad scaling and a rare level."""
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(0, 3, row_count), rng.normal(size=row_count)
    region = rng.choice(["east", "north", "south"], row_count)
    signal = 0.6 * np.sin(2 * x) + 0.3 * z + 0.4 * (region == "north")
    years = rng.uniform(0.3, 2, row_count)
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "twice": 2 * x - z,  # collinear with x and z
            "huge": 1e9 + 1e3 * rng.normal(size=row_count),
            "tiny": 1e-9 * rng.normal(size=row_count),
            "year": rng.integers(2001, 2013, row_count),
            "flag": (np.arange(row_count) == 7) * 1.0,  # constant once its row is held out
            "region": region,
            "rare": np.where(np.arange(row_count) == 3, "alone", rng.choice(["common", "usual"], row_count)),
            "y": signal + rng.normal(0, 0.3, row_count),
            "cost": rng.gamma(4, np.exp(signal) / 4),
            "claims": rng.poisson(2 * years * np.exp(signal)),
            "sold": np.where(rng.random(row_count) < 1 / (1 + np.exp(-2 * signal)), "yes", "no"),
            "kind": np.array(["a", "b", "c"])[
                (signal[:, None] * [0, 1, -1] + rng.gumbel(size=(row_count, 3))).argmax(1)
            ],
            "w": rng.uniform(0.5, 3, row_count),
            "years": years,
            "day": rng.integers(0, 40, row_count),
            "fold": rng.integers(1, 5, row_count),
            "unit": rng.integers(0, row_count // 3, row_count),
        }
    )


def iter_cross_validations(model, table, cv, options):
    """Yield (candidate group, fold assignment, scored rows) for each model and each repeat of `cv`."""
    split = resolve_split(cv)
    setup = build_setup(model, table, DataOptions(**options), [split])
    block = setup.dataset.gather()
    for folds in setup.dataset.assign_folds(split):
        for candidate_group in setup.candidate_groups:
            yield candidate_group, folds, block.take(folds.is_scored(folds.assign(block)))


@np.errstate(all="ignore")
def assert_shortcut_is_refit(
    model, table, *, cv, tolerance=1e-9, route="exact", max_refit_count=0, **options
):
    """Assert that the shortcut reports `route` and agrees with the refit.

    `tolerance` is relative to the predictions or the response's SD. The shortcut may decline at most
    `max_refit_count` folds of each repeat: a declined fold compares a refit with a refit.
    """
    for group, folds, block in iter_cross_validations(model, table, cv, options):
        with patch.object(refit_module, "_fit_fold", wraps=refit_module._fit_fold) as fit_fold:
            shortcut = cross_validate(group.model, group.dataset, folds)
        refit_count = len({call.args[-1] for call in fit_fold.call_args_list})
        fold_count = len(folds.test_folds)
        assert shortcut.route == route, f"route is {shortcut.route!r}, expected {route!r}"
        assert refit_count <= max_refit_count, (
            f"{refit_count} of {fold_count} folds were refitted, with {max_refit_count=}"
        )
        refitted = refit(group.model, group.dataset, folds)
        assert all(failure.status != "failed" for failure in refitted.failures.values()), refitted.failures
        assert shortcut.failures.keys() == refitted.failures.keys(), (shortcut.failures, refitted.failures)
        valid_indices = [i for i in range(len(group.labels)) if i not in refitted.failures]
        assert valid_indices, refitted.failures
        expected = refitted.predict(block)[valid_indices]
        assert not np.isnan(expected).any()
        np.testing.assert_allclose(
            shortcut.predict(block)[valid_indices], expected, rtol=tolerance, atol=tolerance * block.y.std()
        )


def assert_refit_matches_oracle(model, table, oracle, *, cv, tolerance=1e-9, **options):
    """Assert that `model` takes the route "refit" and predicts each fold as `oracle` does.

    `oracle(train, test)` takes two data frames and returns predictions of shape (candidates, test rows).
    """
    for group, folds, block in iter_cross_validations(model, table, cv, options):
        cross_fit = cross_validate(group.model, group.dataset, folds)
        assert (cross_fit.route, dict(cross_fit.failures)) == ("refit", {})
        for fold in folds.test_folds:
            train = group.dataset.select_training_rows(folds, fold).gather()
            test = block.take(folds.assign(block) == fold)
            assert not np.isin(test.position, train.position).any()
            expected = oracle(table.iloc[train.position], table.iloc[test.position])
            np.testing.assert_allclose(cross_fit.predict(test), expected, rtol=tolerance, atol=tolerance)
