"""Chooses the request of a bench by the layout of its problems."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from fuselab.formats.sol.problems import benchmark_of
from fuselab.plan.bench import Bench, KernelBench
from fuselab.plan.sol import SolBench
from fuselab.spec.errors import UsageError
from fuselab.spec.terms import Benchmark
from fuselab.text import printable

BENCHES: dict[Benchmark, type[Bench]] = {
    "KernelBench": KernelBench,
    "SOL-ExecBench": SolBench,
    "flashinfer-bench": SolBench,
}


def _read(problems: str, runs: Sequence[str]) -> Bench:
    return BENCHES[benchmark_of(Path(problems))].of_folders(problems, runs)


def _refuse_swapped(first: str, others: Sequence[str]) -> None:
    """Refuses folders that would make a bench if one of the others came first."""
    for problems in others:
        runs = [first, *(other for other in others if other != problems)]
        try:
            _read(problems, runs)
        except (UsageError, OSError):
            continue
        order = printable(shlex.join([problems, *runs]))
        raise UsageError(f"the arguments are swapped, for the problems come first: fuselab bench {order}")


def bench_of(problems: str, runs: Sequence[str]) -> Bench:
    """Reads a folder of problems and the runs' folders, in whichever format the problems are."""
    try:
        return _read(problems, runs)
    except UsageError:
        _refuse_swapped(problems, runs)
        raise
