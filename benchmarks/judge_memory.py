"""Gives one Judge 2,000 attempts at 200 small problems, and prints the memory of its processes as it goes."""

import time

import psutil

from fuselab import Judge

PROBLEMS, ATTEMPTS_A_PROBLEM, PROBLEMS_A_BATCH = 200, 10, 10
REFERENCE = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.tanh(x) * {factor}

def get_inputs():
    return [torch.randn(16, 32)]

def get_init_inputs():
    return []
"""
ATTEMPT = """
class ModelNew(torch.nn.Module):  # sample {sample}
    def forward(self, x):
        {body}
"""
BODIES = ("return torch.tanh(x) * {factor}", "return x.tanh()", "return x @ x", "return x[1:]", "return (")


def pairs_of(problem: int) -> list[tuple[str, str]]:
    """Makes a problem's attempts: as many right, wrong, crashing, misshapen and unreadable ones."""
    factor = problem + 2
    bodies = [BODIES[sample % len(BODIES)].format(factor=factor) for sample in range(ATTEMPTS_A_PROBLEM)]
    attempts = [ATTEMPT.format(sample=f"{problem}.{sample}", body=body) for sample, body in enumerate(bodies)]
    return [(REFERENCE.format(factor=factor), attempt) for attempt in attempts]


def main() -> None:
    """Prints a line after each batch."""
    own = psutil.Process()
    start = time.monotonic()
    with Judge(device="cpu", timed=False, trace=False) as judge:
        for first in range(0, PROBLEMS, PROBLEMS_A_BATCH):
            problems = range(first, first + PROBLEMS_A_BATCH)
            results = judge.check_many(pair for problem in problems for pair in pairs_of(problem))
            correct = sum(result.status == "correct" for result in results)
            others_mib = sum(child.memory_info().rss for child in own.children(recursive=True)) / 2**20
            print(
                f"{problems.stop * ATTEMPTS_A_PROBLEM:>5} attempts, {correct} of the last {len(results)} correct, "
                f"{time.monotonic() - start:.0f} s: {own.memory_info().rss / 2**20:.1f} MiB, "
                f"{own.num_fds()} open files, {own.num_threads()} threads; {others_mib:.0f} MiB in other processes",
                flush=True,
            )


if __name__ == "__main__":
    main()
