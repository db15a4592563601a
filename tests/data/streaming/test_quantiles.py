"""Tests that streamed knots and time cuts equal the in-memory ones, for any memory limit of the tally."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heldout.data.options import DataOptions
from heldout.data.streaming import quantiles
from heldout.design.knots import find_knot_variants
from heldout.evaluation.setup import build_setup
from heldout.splits import KFold, LeaveOneOut, TimeSplit

DISTRIBUTIONS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "heavy tails": lambda rng, n: rng.standard_cauchy(n) ** 5,
    "crowded": lambda rng, n: 1.6e9 + np.sort(rng.integers(0, 5000, n)) / 1000,
    "ties": lambda rng, n: rng.integers(-3, 4, n) * rng.choice([-1.0, 1.0], n),
    "mostly first": lambda rng, n: 1e6 + rng.random(n) * (rng.random(n) < 0.1),
    "mostly last": lambda rng, n: 1e6 - rng.random(n) * (rng.random(n) < 0.1),
}


@pytest.mark.slow
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@settings(derandomize=True, max_examples=3, deadline=None, database=None)
@given(
    seed=st.integers(0, 99),
    partition_count=st.integers(1, 3),
    max_value_count=st.sampled_from([0, 50, 10_000]),
)
def test_streamed_knots_and_time_cuts_match_memory(distribution, seed, partition_count, max_value_count):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": DISTRIBUTIONS[distribution](rng, 600), "y": rng.normal(size=600)})

    def compute_knots_and_fold_ids(table):
        dataset = build_setup("y ~ ns(x, 4)", table, DataOptions(seed=seed), [TimeSplit("x")]).dataset
        fold_assignments = [
            dataset.assign_folds(split)[0] for split in (KFold(3), LeaveOneOut(), TimeSplit("x"))
        ]
        return [find_knot_variants(dataset, folds).knots for folds in fold_assignments], fold_assignments[
            -1
        ].assign(dataset.gather()).tolist()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantiles, "MAX_EXACT_VALUE_COUNT", max_value_count)
        assert compute_knots_and_fold_ids(
            dd.from_pandas(frame, npartitions=partition_count)
        ) == compute_knots_and_fold_ids(frame)


def test_tally_is_much_smaller_than_column(monkeypatch):
    monkeypatch.setattr(quantiles, "MAX_EXACT_VALUE_COUNT", 1000)
    x = np.random.default_rng(0).normal(5, size=200_000)
    dataset = build_setup(
        "y ~ x", dd.from_pandas(pd.DataFrame({"x": x, "y": x}), npartitions=2), DataOptions()
    ).dataset
    values, counts = dataset.count_distinct("x", np.array([0.5]))
    assert values[np.cumsum(counts).searchsorted(100_000)] == np.sort(x)[99_999]
    assert len(values) < len(x) / 10
