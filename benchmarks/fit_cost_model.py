"""Times every plan of the tuned CUDA GEMM at random shapes, and fits the constants of cost_model.h to the timings.

fit_cost_model.py time plans.csv   needs a Hopper GPU
fit_cost_model.py fit plans.csv    needs only a C++ compiler. It prints the constants, and changes no file
"""

import argparse
import csv
import math
import random
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import least_squares

from fuselab.build import libraries, plans
from fuselab.build.plans import Config, CostModel, Descriptor, ElementType, EpilogueKind, Method
from fuselab.compiler import launch
from fuselab.compiler.program import Program
from fuselab.measure.timing import Timed, TimingPolicy, time_together

CONSTANTS = [field[0] for field in CostModel._fields_]
COLUMNS = ["batch", "in", "out", "element", "epilogue", "sm_count", *Config._fields, "ns"]
MOST_FLOPS = 2e11
KINDS: dict[str, dict[str, Any]] = {
    "linear": {},
    "batchnorm": {"epilogue": EpilogueKind.NORMALISING},
    "half": {"element": ElementType.HALF},
}
POLICY = TimingPolicy(precision=0.01, budget_s=0.02, is_warm=True)


class Timings(NamedTuple):
    """The nanoseconds that each config took for one problem."""

    descriptor: Descriptor
    ns: dict[Config, float]


def random_problems(count: int, seed: int, sm_count: int, kinds: Sequence[str] = (*KINDS,)) -> Iterator[Descriptor]:
    """Yields problems of log-uniform sizes, of each of those kinds in turn."""
    draw = random.Random(seed)
    while count:
        batch, depth, out = (round(2 ** draw.uniform(least, most)) for least, most in ((4, 16), (6, 13), (6, 13)))
        depth, out = (16 * math.ceil(size / 16) for size in (depth, out))  # the model does not know misaligned rows
        if 2 * batch * depth * out <= MOST_FLOPS:
            count -= 1
            yield plans.describe(batch, depth, out, sm_count=sm_count, **KINDS[kinds[count % len(kinds)]])


def call_of(problem: Descriptor, device: torch.device) -> Callable[[], object]:
    """Makes the problem's operands, and returns a call of the tuned GEMM on them."""
    library = libraries.operators("tuned", device)
    with device:
        x, weight = torch.randn(problem.m, problem.k), torch.randn(problem.n, problem.k)
        y = torch.empty(problem.m, problem.n)
        bias, *norm = (torch.ones(problem.n) for _ in range(6))
        batches_tracked = torch.tensor(0)
    if problem.operand_type == ElementType.HALF:
        (product,) = launch.inside([Program(element="Bf16")], "tuned", "tuned", device)
        return partial(product, x.bfloat16(), weight.bfloat16(), bias.bfloat16())
    if problem.epilogue == EpilogueKind.ELEMENTWISE:
        return partial(library.linear, "tuned", x, weight, bias, y)
    return partial(library.scale_batchnorm, "tuned", x, weight, bias, y, *norm, batches_tracked, 0.1, 1e-5, True)


def time_every_plan(problem: Descriptor, device: torch.device) -> Timings:
    """Forces each candidate in turn, and times them with a sweep's stopwatch."""
    call = call_of(problem, device)

    def timed(config: Config) -> Timed:
        with plans.forced(config, device):
            call()  # loads its kernel
        return Timed(call, guard=lambda _: plans.forced(config, device))

    configs = [plan.config for plan in plans.candidates(problem)]
    measured = time_together({str(config): timed(config) for config in configs}, str(device), POLICY)
    return Timings(problem, {config: 1e6 * statistics.median(measured[str(config)].samples_ms) for config in configs})


def write(file: Path, timings: Iterable[Timings]) -> None:
    """Writes a row for each problem and config, as they come."""
    with file.open("w", newline="", buffering=1) as stream:
        rows = csv.writer(stream)
        rows.writerow(COLUMNS)
        for problem, times in timings:
            kind = ElementType(problem.operand_type).name, EpilogueKind(problem.epilogue).name
            start = [problem.m, problem.k, problem.n, *kind, problem.sm_count]
            for (method, tile_rows, k_splits), ns in times.items():
                rows.writerow([*start, method.name, tile_rows, k_splits, round(ns)])


def read(file: Path) -> list[Timings]:
    """Reads what `write` wrote."""
    found: dict[bytes, Timings] = {}
    for row in csv.DictReader(file.read_text().splitlines()):
        sizes = (int(row[name]) for name in ("batch", "in", "out"))
        element, epilogue = ElementType[row["element"]], EpilogueKind[row["epilogue"]]
        problem = plans.describe(*sizes, element=element, epilogue=epilogue, sm_count=int(row["sm_count"]))
        config = Config(Method[row["method"]], int(row["tile_rows"]), int(row["k_splits"]))
        found.setdefault(bytes(problem), Timings(problem, {})).ns[config] = float(row["ns"])
    return list(found.values())


def fit(timings: list[Timings]) -> CostModel:
    """Returns the constants with the least relative error. A time that all plans pay is fitted beside them."""
    tiled = [
        (problem, plan, times[plan.config])
        for problem, times in timings
        for plan in plans.candidates(problem)
        if plan.method != Method.SMALL and plan.config in times
    ]
    measured = np.array([ns for *_, ns in tiled])
    present = plans.cost_model()
    start = np.array([measured.min() / 2, *(getattr(present, name) for name in CONSTANTS)])

    def errors(factors: np.ndarray) -> np.ndarray:
        common, *constants = start * factors
        model = CostModel(*constants)
        predicted = np.array([plans.cost_ns(problem, plan, model) for problem, plan, _ in tiled])
        return np.log((common + predicted) / measured)

    # Costs are whole nanoseconds, so the derivatives need a long step. Errors over 5% count for less, as outliers.
    result = least_squares(errors, np.ones_like(start), bounds=(0.01, 100), diff_step=0.02, loss="huber", f_scale=0.05)
    return CostModel(*(start * result.x)[1:])


def regrets(timings: list[Timings], model: CostModel) -> list[float]:
    """Returns, for each problem, the time of the plan that the model chooses over that of the fastest."""
    chosen = ((times.get(plans.choose(problem, model).config), times) for problem, times in timings)
    return [ns / min(times.values()) for ns, times in chosen if ns]


def report(timings: list[Timings]) -> None:
    """Fits on three problems in four, and prints the constants and how well they choose for the fourth."""
    held_out = timings[::4]
    models = plans.cost_model(), fit([one for index, one in enumerate(timings) if index % 4])
    print("| | present | fitted |\n|---|---|---|")
    for name in CONSTANTS:
        print(f"| {name} |", *(f"{getattr(model, name):.4g} |" for model in models))
    for name, summary in (("geometric mean", statistics.geometric_mean), ("worst", max)):
        cells = (f"{summary(regrets(held_out, model)):.3f}x |" for model in models)
        print(f"| the choice over the fastest, at {len(held_out)} other shapes: {name} |", *cells)


def main() -> None:
    """Runs the step that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("time", "fit"))
    parser.add_argument("csv", type=Path)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--shapes", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if given.step == "fit":
        report(read(given.csv))
        return
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("timing needs a Hopper GPU")
    device = torch.device("cuda:0")
    sm_count = torch.cuda.get_device_properties(device).multi_processor_count
    problems = random_problems(given.shapes, given.seed, sm_count, given.only)
    write(given.csv, (time_every_plan(problem, device) for problem in problems))


if __name__ == "__main__":
    main()
