"""Times our bf16 GEMM against cuBLAS and one pass, at random shapes, and finds the limits for half types in rule.h.

fit_half_rule.py time halves.csv   needs a Hopper GPU
fit_half_rule.py fit halves.csv    prints the limits, and changes no file
"""

import argparse
import itertools
import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional

import tables
from fuselab.compiler import launch
from fuselab.compiler.export import export
from fuselab.compiler.program import Program
from fuselab.measure.timing import Timed, TimingPolicy, time_together
from fuselab.nn import passes, rule

MOST_FLOPS = 8e11
POLICY = TimingPolicy(precision=0.02, budget_s=0.01, is_warm=True)
TRIED_DEPTHS = (256, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192)
TRIED_OUTPUTS = tuple(2**power for power in range(21, 28))


def _swiglu(z: Tensor) -> Tensor:
    gate, up = z.chunk(2, -1)
    return functional.silu(gate) * up


# Each takes z and a further matrix. Those that return z too are as a training step's forward pass has them.
EPILOGUES: dict[str, Callable[[Tensor, Tensor], Any]] = {
    "sigmoid": lambda z, _: z + 2 * z.sigmoid(),
    "residual": lambda z, matrix: z + matrix,
    "SwiGLU": lambda z, _: _swiglu(z),
    "SwiGLU, keeping z": lambda z, _: (_swiglu(z), z),
    "GELU": lambda z, _: functional.gelu(z),
    "GELU, keeping z": lambda z, _: (functional.gelu(z), z),
    "GELU's derivative": lambda z, matrix: torch.ops.aten.gelu_backward(z, matrix),
}


class _Layers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 32) for _ in EPILOGUES)

    def forward(self, x: Tensor, matrix: Tensor) -> list[Any]:
        return [epilogue(layer(x), matrix) for layer, epilogue in zip(self.layers, EPILOGUES.values(), strict=True)]


def programs() -> list[Program]:
    """Traces each of the epilogues. A program serves every shape."""
    inputs = torch.ones(4, 8).bfloat16(), torch.ones(4, 32).bfloat16()
    with torch.no_grad():
        return [fusion.program for fusion in export(_Layers().bfloat16(), inputs).stages.fusions]


def random_shapes(count: int, seed: int) -> Iterator[tuple[int, int, int]]:
    """Yields a log-uniform batch, and features in and out that are multiples of 64."""
    draw = random.Random(seed)
    while count:
        batch = round(2 ** draw.uniform(9, 16))
        depth, out = (64 * round(2 ** draw.uniform(least, most)) for least, most in ((0, 7), (2, 8.5)))
        if 2 * batch * depth * out <= MOST_FLOPS and 2**21 <= batch * out <= 2**28:
            count -= 1
            yield batch, depth, out


def timed_rows(count: int, seed: int, device: torch.device) -> Iterator[dict[str, Any]]:
    """Yields each epilogue's speed-up on the device at each shape, and whether the present rule takes it."""
    traced = programs()
    ours = {gemm: launch.inside(traced, gemm, "tuned", device) for gemm in launch.TUNED_GEMMS}
    theirs = launch.after(traced, None, "tuned", device, fused=True)
    for (batch, depth, out), gemm in zip(random_shapes(count, seed), itertools.cycle(ours)):
        shapes = (batch, depth), (out, depth), (out,), (batch, out)
        x, weight, bias, matrix = (torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes)
        weight /= depth**0.5
        if gemm == "transposed":
            weight = weight.T.contiguous().T
        suits = not rule.objection(rule.Product.of(x, weight, indirect=True, has_epilogue=True), device)
        for name, program, *ways in zip(EPILOGUES, traced, ours[gemm], theirs, strict=True):
            calls = [partial(way, x, weight, bias, *(matrix for _ in program.operands)) for way in ways]
            for call in calls:
                call()
            measured = time_together({"ours": Timed(calls[0]), "theirs": Timed(calls[1])}, str(device), POLICY)
            our_ms, their_ms = (statistics.median(measured[side].samples_ms) for side in ("ours", "theirs"))
            taken = suits and passes.suits_a_half_type(program)
            sizes = {"batch": batch, "in": depth, "out": out, "gemm": gemm}
            yield {"epilogue": name, **sizes, "their_ms": their_ms, "speed_up": their_ms / our_ms, "taken": taken}


def within(rows: pd.DataFrame, most_in: int, least_outputs: int) -> pd.DataFrame:
    """Returns the rows that those limits take."""
    return rows[(rows["in"] <= most_in) & (rows["batch"] * rows["out"] >= least_outputs)]


def fit(rows: pd.DataFrame) -> tuple[int, int] | None:
    """Returns the most features in and the fewest outputs that gain most, and take no row that lost."""
    taken = {limits: within(rows, *limits)["speed_up"] for limits in itertools.product(TRIED_DEPTHS, TRIED_OUTPUTS)}
    gains = {limits: np.log(speed_ups).sum() for limits, speed_ups in taken.items() if speed_ups.min() >= 1}
    return max(gains, key=gains.__getitem__, default=None)


def _outcome(taken: pd.DataFrame) -> str:
    speed_ups = taken["speed_up"]
    return "none" if taken.empty else f"{len(taken)}, {speed_ups.min():.2f}x to {speed_ups.max():.2f}x"


def _summary(name: str, rows: pd.DataFrame) -> list[str]:
    limits = fit(rows)
    fitted = [*map(str, limits), _outcome(within(rows, *limits))] if limits else ["", "", "none"]
    return [name, str(len(rows)), *fitted, _outcome(rows[rows["taken"]])]


def report(rows: pd.DataFrame) -> None:
    """Prints the limits for each epilogue, and what they take beside what the present rule does."""
    columns = ["shapes", "most in", "fewest outputs", "these take", "the present rule takes"]
    tables.table("epilogue", columns, (_summary(str(name), own) for name, own in rows.groupby("epilogue", sort=False)))


def main() -> None:
    """Runs the step that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("time", "fit"))
    parser.add_argument("csv", type=Path)
    parser.add_argument("--shapes", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if given.step == "fit":
        report(pd.read_csv(given.csv))
        return
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("timing needs a Hopper GPU")
    pd.DataFrame(timed_rows(given.shapes, given.seed, torch.device("cuda:0"))).to_csv(given.csv, index=False)


if __name__ == "__main__":
    main()
