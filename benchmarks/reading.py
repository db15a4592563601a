"""Benchmark `read_table` against pandas' pyarrow engine on a simulated CSV: python benchmarks/reading.py"""

from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from heldout.io.table import read_table

ROWS_PER_MEGABYTE = 10_900


def write_simulated_csv(path: Path, megabytes: float, quoted: bool) -> None:
    """Write nine float columns, one integer column and one label column, quoted as R does if `quoted`."""
    rng, row_count = np.random.default_rng(0), int(megabytes * ROWS_PER_MEGABYTE)
    columns = {f"x{index}": rng.normal(size=row_count).round(6) for index in range(8)} | {
        "count": rng.integers(0, 1000, row_count),
        "region": pa.array(["North", "South", "East", "West"]).take(rng.integers(0, 4, row_count)),
        "cost": rng.gamma(2, 500, row_count).round(2),
    }
    write_options = pyarrow.csv.WriteOptions(quoting_style="needed" if quoted else "none")
    pyarrow.csv.write_csv(pa.table(columns), path, write_options)


def time_reading(megabytes: float = 100, repeats: int = 7, quoted: bool = False) -> dict[str, float]:
    """Check that both readers give the same table, and return their best times over alternating runs."""
    with TemporaryDirectory() as directory:
        path = Path(directory) / "simulated.csv"
        write_simulated_csv(path, megabytes, quoted)
        readers = {"heldout": lambda: read_table(path), "pandas": lambda: pd.read_csv(path, engine="pyarrow")}
        actual, expected = (read().astype({"region": object}) for read in readers.values())
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)
        del actual, expected
        runs = [[timeit(read, number=1) for read in readers.values()] for _ in range(repeats)]
        best_seconds = dict(zip(readers, np.min(runs, axis=0).tolist(), strict=True))
        return {
            "megabytes": path.stat().st_size / 1e6,
            **best_seconds,
            "ratio": best_seconds["heldout"] / best_seconds["pandas"],
        }


if __name__ == "__main__":
    line = "{megabytes:.0f} MB: heldout {heldout:.3f} s, pandas {pandas:.3f} s, ratio {ratio:.2f}"
    print("Without quotes,", line.format(**time_reading()))
    print("With quotes,", line.format(**time_reading(quoted=True)))
