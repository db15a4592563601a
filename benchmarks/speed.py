"""Benchmark the main workloads against their peers: python benchmarks/speed.py [--busy] [NAME ...].

With --busy, time every workload while another process is busy; a slowdown of more than three times fails.
"""

import subprocess
import sys
from importlib import import_module

from harness import measure_best_time, run_benchmark

WORKLOAD_MODULES = [
    "least_squares",
    "glms",
    "penalized",
    "additive",
    "selection",
    "auto",
    "flexible",
    "pricing",
    "predict",
    "model_selection",
    "explain",
    "pages",
    "startup",
]


def measure_against_peer(workload, benchmark):
    timing = run_benchmark(benchmark)
    ratio = timing.peer_seconds / timing.heldout_seconds
    missed_target = ratio < workload.target_speedup or timing.extra_bytes > timing.allowed_bytes
    times = f"{timing.peer_seconds:.3g} | {timing.heldout_seconds:.3g} | **{ratio:.3g}×**"
    target = f"{workload.target_speedup:g}×{' (missed)' * missed_target}"
    return f"{workload.peer_name} | {times} | {target} | {timing.extra_bytes / 1e6:.0f} MB", missed_target


def measure_under_load(workload, benchmark):
    idle_seconds = measure_best_time(benchmark.run_heldout, 1.5)[0]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            busy_seconds = measure_best_time(benchmark.run_heldout, 1.5)[0]
        finally:
            busy_process.kill()
    return (
        f"{idle_seconds:.3g} | {busy_seconds:.3g} | {busy_seconds / idle_seconds:.2f}×",
        busy_seconds > 3 * idle_seconds,
    )


HEADINGS = {
    measure_against_peer: ["Peer", "Peer (s)", "heldout (s)", "Ratio", "Target", "Extra memory"],
    measure_under_load: ["Idle (s)", "Busy (s)", "Slower by"],
}


def main(arguments: list[str]) -> int:
    measure = measure_under_load if "--busy" in arguments else measure_against_peer
    names = set(arguments) - {"--busy"}
    print(
        f"| Workload | {' | '.join(HEADINGS[measure])} |",
        "|---" * (1 + len(HEADINGS[measure])) + "|",
        sep="\n",
    )
    failed = False
    for module_name, workload in (
        (name, workload) for name in WORKLOAD_MODULES for workload in import_module(name).WORKLOADS
    ):
        if names and not names & {workload.name, module_name}:
            continue
        benchmark = workload.build()
        cells, missed_target = (
            measure(workload, benchmark)
            if benchmark
            else ("skipped: its file is not in $HELDOUT_DATA", False)
        )
        print(f"| {workload.title} | {cells} |", flush=True)
        failed |= missed_target
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
