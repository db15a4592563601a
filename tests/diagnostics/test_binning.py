import numpy as np

from heldout.data.block import Block
from heldout.diagnostics.binning import LevelBinning, RangeBinning


def count_by_bin(binning, values):
    values = np.array(values)
    names, totals = binning.label_bins(binning.sum_by_bin(Block({"x": values}), np.ones((1, len(values)))))
    return dict(zip(names, totals[0].tolist(), strict=True))


def test_range_binning_keeps_few_values_and_labels_unseen_ones():
    ranges = RangeBinning.from_sample("x", "x", np.array([1.0, 2, 2, 5, np.nan]), 5)
    assert count_by_bin(ranges, [1, 2, 2, 4, 5, 9, np.nan]) == {
        "1": 1,
        "2": 2,
        "3–5": 2,
        ">5": 1,
        "(missing)": 1,
    }


def test_range_binning_gives_deciles_distinct_labels():
    x = 1000 + np.arange(1, 101) / 100
    bin_counts = count_by_bin(RangeBinning.from_sample("x", "x", x, 100), x)
    assert list(bin_counts.values()) == [10] * 10
    assert list(bin_counts)[::9] == ["≤1000.1", ">1000.9"]


def test_range_binning_formats_dates():
    assert count_by_bin(RangeBinning.from_sample("x", "x", np.array([1.0]), 1, is_date=True), [1.0]) == {
        "1970-01-02": 1
    }


def test_level_binning_pools_lowest_weight_levels():
    levels = LevelBinning("x", "x", [f"L{i}" for i in range(30)])
    bin_counts = count_by_bin(levels, np.repeat(np.arange(30), np.arange(1, 31)))
    assert bin_counts == {f"L{i}": i + 1 for i in range(7, 30)} | {"(7 others)": 28}
    assert count_by_bin(levels, [-1, 3]) == {"(unknown)": 1, "L3": 1}
