"""A simulated insurance portfolio, partitioned storage for it, and a comparison of two results."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from heldout.data.streaming import batches
from heldout.data.streaming.source import StreamedSource
from heldout.io.partitioned import parquet, text


def simulate_policies(row_count=1500, seed=0):
    """Simulate policies with missing values, ties, zero exposures, and a level and a class only in the last rows."""
    rng = np.random.default_rng(seed)
    age = rng.integers(18, 80, row_count)
    x = rng.normal(size=row_count)
    years = rng.uniform(0.1, 1, row_count).round(2)
    region = rng.choice(["south", "North", "east"], row_count).astype(object)
    region[-row_count // 10 :: 2] = "Centre"
    frame = pd.DataFrame(
        {
            "policy": rng.integers(0, row_count // 4, row_count),
            "day": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(np.sort(rng.integers(0, 400, row_count)), "D"),
            "age": age,
            "x": x,
            "region": region,
            "band": 12 - np.arange(row_count) * 5 // row_count,
            "years": years,
            "cost": np.exp(1 + np.sin(age / 15) + 0.3 * x + 0.3 * rng.normal(size=row_count)),
            "claims": rng.poisson(years * np.exp(0.4 * x + (region == "east"))),
            "lapsed": (rng.logistic(size=row_count) < x).astype(int),
            "cover": np.where(
                np.arange(row_count) > 0.8 * row_count, "basic", rng.choice(["full", "part"], row_count)
            ),
        }
    )
    frame.loc[rng.choice(row_count // 2, row_count // 50), "x"] = np.nan
    frame.loc[rng.choice(row_count, 3), "years"] = 0.0
    return frame


def force_streaming(monkeypatch, batch_rows=170):
    """Lower every size threshold, so that a small table is streamed in several partitions and batches."""
    monkeypatch.setattr("heldout.data.loading.MIN_STREAMING_BYTES", 0)
    monkeypatch.setattr("heldout.data.loading.STREAMING_THRESHOLD_BYTES", 0)
    monkeypatch.setattr(parquet, "MIN_PARTITION_ROW_COUNT", 1)
    monkeypatch.setattr(parquet, "_MIN_DICTIONARY_ROW_COUNT", 1)
    monkeypatch.setattr(text, "PARTITION_BYTES", 40_000)
    monkeypatch.setattr(batches, "BATCH_ROW_COUNT", batch_rows)


def write_table(frame, directory: Path, file_format, boundaries=(400, 407, 1100)):
    """Write `frame` as one Parquet file of several row groups, a directory split at `boundaries`, or CSV."""
    path = (
        directory / {"file": "policies.parquet", "directory": "policies", "csv": "policies.csv"}[file_format]
    )
    if file_format == "file":
        frame.to_parquet(path, row_group_size=boundaries[0])
    elif file_format == "csv":
        frame.to_csv(path, index=False)
    else:
        path.mkdir()
        for number, (start, stop) in enumerate(zip((0, *boundaries), (*boundaries, len(frame)), strict=True)):
            frame[start:stop].to_parquet(path / f"part.{number + 8}.parquet", index=False)
    return path


def is_streamed(result):
    return isinstance(result._setup.dataset.source, StreamedSource)


def assert_results_equal(actual, expected, tolerance=1e-9):
    """Assert that the JSON values and held-out predictions agree, except the AUC, which streaming omits."""
    _assert_close(actual.to_dict(), expected.to_dict(), tolerance, "result")
    pd.testing.assert_frame_equal(
        actual.predictions(), expected.predictions(), rtol=tolerance, atol=tolerance
    )


def _assert_close(actual, expected, tolerance, path):
    if isinstance(expected, dict):
        assert list(actual) == list(expected), path
        for key in expected.keys() - {"auc", "notes"}:
            _assert_close(actual[key], expected[key], tolerance, f"{path}.{key}")
        if "notes" in expected:
            assert [note for note in actual["notes"] if "AUC" not in note] == [
                note for note in expected["notes"] if "AUC" not in note
            ]
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            _assert_close(*pair, tolerance, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance), path
    else:
        assert actual == expected, path
