"""Benchmark all models, splits, sizes and interfaces: python benchmarks/grid.py [WORD ...].

A case runs if its title contains every WORD. The fastest peer receives heldout's precomputed folds.
"""

import json
import subprocess
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from harness import BenchmarkCase, find_data_file, get_test_errors, run_benchmark
from peers import MODELS, compute_peer_errors

import heldout as ho

SPLITS = {
    "10-fold": {"cv": "10"},
    "leave-one-out": {"cv": "loo"},
    "holdout": {"cv": "holdout:0.3"},
    "5x3": {"cv": "5x3"},
    "time": {"cv": "time:day"},
    "weights and groups": {"cv": "10", "weights": "w", "groups": "unit"},
}
# Row counts per model: smaller where the method, or the peer's leave-one-out, is slow.
LARGE_ROW_COUNTS = {"knn": 30_000, "tree": 30_000, "forest": 0, "estimator": 100_000, "spline": 300_000}
LARGE_ROW_COUNTS |= {"lasso": 300_000, "ridge": 300_000}
LOO_ROW_COUNTS = {
    "linear": (30, 3000, 1_000_000),
    "degrees": (30, 3000, 1_000_000),
    "ridge": (30, 3000, 300_000),
}
LOO_ROW_COUNTS |= {"forest": ()}
NEED_MORE_THAN_FIVE_ROWS = ("degrees", "logistic", "knn")  # the first time block has five rows


def simulate_table(row_count, model, column_count=8, level_count=0):
    rng = np.random.default_rng(row_count)
    column_count = (
        1 if model in ("degrees", "spline") else min(column_count, 2) if row_count == 30 else column_count
    )
    table = pd.DataFrame(rng.uniform(-1, 1, (row_count, column_count))).add_prefix("x")
    signal = 0.4 * np.sin(3 * table.x0) + 0.3 * table.iloc[:, -1]
    if level_count:
        table["level"] = pd.Categorical(rng.integers(0, level_count, row_count))
    table["y"] = {
        "poisson": rng.poisson(3 * np.exp(signal)),
        "logistic": (rng.random(row_count) < 0.5 + signal / 2) * 1,
    }.get(model.split()[0], signal + rng.normal(0, 0.3, row_count))
    return table.assign(
        w=rng.uniform(0.5, 2, row_count),
        unit=rng.integers(0, row_count // 2, row_count),
        day=rng.permutation(row_count),
    )


@dataclass
class GridCase:
    """One combination of model, split, interface and data set."""

    model: str
    split: str
    interface: str
    data_label: str
    make_table: object  # a callable that returns the table

    @property
    def title(self):
        return f"{self.model} | {self.split} | {self.data_label} | {self.interface}"

    def build_benchmark(self, directory):
        table, (make_model, options, tolerance) = self.make_table(), MODELS[self.model]
        options = {**options, **SPLITS[self.split]}
        used_names = [name for name in table if name not in ("w", "unit", "day")]
        roles = [
            value.removeprefix("time:") for value in options.values() if value in ("w", "unit", "time:day")
        ]
        table, names = table[used_names + roles], [name for name in used_names if name != "y"]
        data = table
        if self.interface == "arrays":
            data = np.ascontiguousarray(table[names]), table.y.to_numpy()
            options |= {
                key: table[options[key]].to_numpy() for key in ("weights", "groups") if key in options
            }
        model = make_model(data)
        evaluation = ho.compare(model, data, **options)._evaluation
        splits = None if self.split == "leave-one-out" else _list_splits(evaluation)
        w = table.w.to_numpy() if "w" in table else None
        if self.interface == "command":
            return _build_cli_benchmark(self.model, model, table, options, splits, tolerance, Path(directory))

        def run_peer():
            x = data[0] if self.interface == "arrays" else table[names]
            return compute_peer_errors(self.model, x, table.y.to_numpy(), w, splits)

        return BenchmarkCase(lambda: get_test_errors(ho.compare(model, data, **options)), run_peer, tolerance)


def _list_splits(evaluation):
    """Return the training and test row indices of every fold of `evaluation`."""
    block = evaluation.dataset.gather()
    assignments = [(repeat.folds, repeat.folds.assign(block)) for repeat in evaluation.repeats]
    return [
        (np.flatnonzero(folds.is_training(fold_ids, fold)), np.flatnonzero(fold_ids == fold))
        for folds, fold_ids in assignments
        for fold in folds.test_folds
    ]


def _build_cli_benchmark(name, model, table, options, splits, tolerance, directory):
    table.to_csv(directory / "table.csv", index=False)
    pd.to_pickle(splits, directory / "splits.pickle")
    flags = [argument for key, value in options.items() for argument in (f"--{key}", value)]
    heldout_command = [
        sys.executable,
        "-m",
        "heldout",
        "compare",
        directory / "table.csv",
        model,
        "--json",
        *flags,
    ]
    peer_command = [sys.executable, Path(__file__).with_name("peers.py"), name, directory]
    return BenchmarkCase(
        lambda: [
            candidate["test_error"]
            for candidate in json.loads(subprocess.check_output(heldout_command))["candidates"]
        ],
        lambda: json.loads(subprocess.check_output(peer_command)),
        tolerance,
    )


def iter_cases():
    def make_case(model, split, interface, row_count, title="", **shape):
        return GridCase(
            model,
            split,
            interface,
            f"{row_count:,} rows{title}",
            lambda: simulate_table(row_count, model, **shape),
        )

    for model in (model for model in MODELS if model != "logistic ridge"):
        sizes = [size for size in (30, 3000, LARGE_ROW_COUNTS.get(model, 1_000_000)) if size]
        for split in SPLITS:
            for row_count in LOO_ROW_COUNTS.get(model, (30, 300)) if split == "leave-one-out" else sizes:
                if (split, row_count) != ("time", 30) or model not in NEED_MORE_THAN_FIVE_ROWS:
                    yield make_case(model, split, "frame", row_count)
        yield from (make_case(model, "10-fold", "arrays", row_count) for row_count in sizes)
        if model != "estimator":
            yield from (make_case(model, "10-fold", "command", row_count) for row_count in sizes[1:])
    for model in ("linear", "poisson"):
        yield make_case(model, "10-fold", "frame", 100_000, ", 500 levels", level_count=500)
        yield make_case(model, "10-fold", "arrays", 5000, " × 500", column_count=500)
    for model in ("ridge", "lasso"):
        yield make_case(model, "10-fold", "arrays", 200, " × 2,000", column_count=2000)
        yield make_case(model, "10-fold", "arrays", 5000, " × 500", column_count=500)
    yield make_case("logistic ridge", "10-fold", "arrays", 200, " × 2,000", column_count=2000)
    for model, file, response, names in [
        ("linear", "Carseats.csv", "Sales", ["Price", "Income", "Age", "ShelveLoc", "Urban"]),
        ("degrees", "Auto.csv", "mpg", ["horsepower"]),
        ("logistic", "Default.csv", "default", ["balance", "income", "student"]),
        ("poisson", "beMTPL97.parquet", "nclaims", ["bm", "ageph", "power", "fuel", "coverage"]),
        ("tree", "AutoClaims.csv", "PAID", ["AGE"]),
    ]:
        if path := find_data_file(file):
            yield GridCase(
                model, "10-fold", "frame", file, lambda a=(path, response, names): _load_public_table(*a)
            )


def _load_public_table(path, response, names):
    table = ho.read_table(path)
    y = table[response] if table[response].dtype.kind in "if" else (table[response] == "Yes") * 1
    return table[names].set_axis([f"x{j}" for j in range(len(names))], axis=1).assign(y=y)


def main(keywords):
    warnings.simplefilter("ignore")
    print("| Model | Split | Data | Interface | Peer (s) | heldout (s) | Ratio |", "|---" * 7 + "|", sep="\n")
    for case in (case for case in iter_cases() if all(keyword in case.title for keyword in keywords)):
        with tempfile.TemporaryDirectory() as directory:
            try:
                timing = run_benchmark(
                    case.build_benchmark(directory), budget_seconds=0.15, trace_memory=False
                )
            except AssertionError as error:
                print(f"| {case.title} | the results differ: {' '.join(str(error).split())[:250]} |")
                continue
        speedup = timing.peer_seconds / timing.heldout_seconds
        print(f"| {case.title} | {timing.peer_seconds:.3g} | {timing.heldout_seconds:.3g} | {speedup:.3g} |")


if __name__ == "__main__":
    main(sys.argv[1:])
