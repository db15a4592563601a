"""Benchmark the full CLI process on a small file, where imports dominate the time."""

import json
import subprocess
import sys

from harness import BenchmarkCase, Workload, find_data_file

PEER_SCRIPT = """
import json, sys
import numpy as np, pandas as pd
from sklearn.linear_model import RidgeCV

cars = pd.read_csv(sys.argv[1])
x = np.interp(cars.horsepower, [cars.horsepower.min(), cars.horsepower.max()], [-1, 1])
basis = np.polynomial.chebyshev.chebvander(x, 10)
print(json.dumps([-RidgeCV([1e-9]).fit(basis[:, 1 : d + 1], cars.mpg).best_score_ for d in range(1, 11)]))
"""


def build_cli_benchmark():
    if (path := find_data_file("Auto.csv")) is None:
        return None

    def run_python(*arguments):
        return json.loads(subprocess.check_output([sys.executable, *arguments]))

    heldout_arguments = [
        "-m",
        "heldout",
        "compare",
        path,
        "mpg ~ poly(horsepower, 1..10)",
        "--cv",
        "loo",
        "--json",
    ]
    return BenchmarkCase(
        lambda: [candidate["test_error"] for candidate in run_python(*heldout_arguments)["candidates"]],
        lambda: run_python("-c", PEER_SCRIPT, path),
        1e-6,
    )


WORKLOADS = [
    Workload(
        "command",
        "`heldout compare` on `Auto.csv`, whole process",
        "A pandas and scikit-learn script",
        1.5,
        build_cli_benchmark,
    )
]
