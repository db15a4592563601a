"""Tests that summary rows are dropped, and that data rows with similar labels are retained."""

import numpy as np
import pandas as pd
import pytest

import heldout as ho


def make_sales(seed, group_count=4):
    rng = np.random.default_rng(seed)
    group_ids = np.repeat(np.arange(group_count), [3, *rng.integers(1, 6, group_count - 1)])
    columns = {
        "year": rng.integers(2010, 2024, len(group_ids)),
        "y": rng.uniform(10, 99, len(group_ids)).round(2),
    }
    return pd.DataFrame({"name": [f"N{group_id}" for group_id in group_ids], **columns})


def make_summary_row(rows, name, aggregation):
    return pd.DataFrame([{"name": name, **rows[["year", "y"]].agg(aggregation)}])


def round_trip_y(tmp_path, *frames):
    """Write the concatenated `frames` as CSV, and return the `y` values that `read_table` retains."""
    pd.concat(frames).to_csv(tmp_path / "t.csv", index=False)
    return ho.read_table(tmp_path / "t.csv").y.tolist()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("label", "aggregation"), [("Total", "sum"), ("Average", "mean")])
@pytest.mark.parametrize("direction", [1, -1])
def test_group_summary_rows_are_dropped(tmp_path, seed, label, aggregation, direction):
    table = make_sales(seed)
    table.loc[1, "name"] = "Total Wine"
    groups = table.groupby(table.name.replace("Total Wine", "N0"))
    frames = [
        frame
        for name, rows in groups
        for frame in (rows, make_summary_row(rows, f"{name} {label}", aggregation))
    ]
    with_summaries = pd.concat([*frames, make_summary_row(table, f"Grand {label}", aggregation)])
    assert round_trip_y(tmp_path, with_summaries[::direction]) == table.y.tolist()[::direction]


def test_nested_subtotals_are_dropped(tmp_path):
    table, frames = make_sales(0, 6), []
    for region, cities in table.groupby(table.name < "N3", sort=False):
        for name, rows in cities.groupby("name"):
            frames += [rows, make_summary_row(rows, f"{name} Total", "sum")]
        frames.append(make_summary_row(cities, f"{region} Total", "sum"))
    assert round_trip_y(tmp_path, *frames) == table.y.tolist()


@pytest.mark.parametrize("labels", ["Mean Min Max", "Mean Median Max", "Min Max"])
def test_statistics_footer_is_dropped(tmp_path, labels):
    table = make_sales(1)
    assert (
        round_trip_y(
            tmp_path, table, *(make_summary_row(table, label, label.lower()) for label in labels.split())
        )
        == table.y.tolist()
    )


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("row_count", [8, 1000])
@pytest.mark.parametrize("label", ["Total loss", "Above average", "Max"])
def test_data_rows_with_summary_labels_are_retained(tmp_path, seed, row_count, label):
    rng = np.random.default_rng(seed)
    has_label = [np.arange(row_count) % 2 == 1, rng.random(row_count) < 0.3, np.zeros(row_count, bool)][
        seed % 3
    ]
    has_label[-1] = True
    columns = {"id": 90_000 + np.arange(row_count), "year": np.sort(rng.integers(2020, 2024, row_count))}
    table = pd.DataFrame(
        {"name": np.where(has_label, label, "Other"), **columns, "y": rng.integers(0, 900, row_count)}
    )
    assert round_trip_y(tmp_path, table) == table.y.tolist()
