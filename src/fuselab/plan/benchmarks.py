"""Chooses the request of a bench by the layout of its problems."""

from collections.abc import Sequence
from pathlib import Path

from fuselab.formats.sol.problems import benchmark_of
from fuselab.plan.bench import Bench, KernelBench
from fuselab.plan.sol import SolBench
from fuselab.spec.terms import Benchmark

BENCHES: dict[Benchmark, type[Bench]] = {
    "KernelBench": KernelBench,
    "SOL-ExecBench": SolBench,
    "flashinfer-bench": SolBench,
}


def bench_of(problems: str, runs: Sequence[str]) -> Bench:
    """Reads a folder of problems and the runs' folders, in whichever format the problems are."""
    return BENCHES[benchmark_of(Path(problems))].of_folders(problems, runs)
