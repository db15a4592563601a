"""Benchmark writing a report against running its comparison."""

from pathlib import Path
from tempfile import TemporaryDirectory

from harness import BenchmarkCase, Workload, find_data_file

import heldout as ho

MAX_REPORT_BYTES = 2_000_000
TERMS = (
    "Area + C(VehPower) + VehBrand + VehGas + Region + VehAge + poly(DrivAge, 2) + BonusMalus + log(Density)"
)
MODELS = {"tariff": f"ClaimNb ~ {TERMS}", "plain": "ClaimNb ~ VehAge + DrivAge + BonusMalus"}


def build_report() -> BenchmarkCase | None:
    if (path := find_data_file("freMTPL2freq.parquet")) is None:
        return None
    policies = ho.read_table(path)

    def run_comparison():
        return ho.compare(MODELS, policies, family="poisson", exposure="Exposure")

    result = run_comparison()

    def write_report() -> int:
        with TemporaryDirectory() as directory:
            result.report(path := Path(directory) / "review.html")
            return path.stat().st_size

    def check_size(byte_count: int) -> None:
        assert byte_count < MAX_REPORT_BYTES, f"The page takes {byte_count:,} bytes."

    return BenchmarkCase(write_report, run_comparison, check=check_size)


WORKLOADS = [
    Workload("report", "Report on 678,013 policies, two GLMs", "the comparison itself", 0.2, build_report)
]
