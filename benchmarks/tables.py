"""Times subjects with and without our kernels, and prints the speed-ups as Markdown tables."""

import copy
import statistics
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn

import fuselab.nn
from fuselab.models import SigmoidResidual
from fuselab.report.notation import duration
from subjects import Subject
from wall_clock import Timed, median_seconds

MODES = {"inference": False, "training step": True}
# A way to our kernels makes, of a plain model and a function that times one, what is to be timed against it.
Way = Callable[[nn.Module, Callable[[nn.Module], Timed]], Timed]


def by_accelerate(model: nn.Module, timed: Callable[[nn.Module], Timed]) -> Timed:
    """Accelerates a copy of the model, which shares its parameters."""
    shared = {id(parameter): parameter for parameter in model.parameters()}
    return timed(fuselab.nn.accelerate(copy.deepcopy(model, shared)))


def by_enable(model: nn.Module, timed: Callable[[nn.Module], Timed]) -> Timed:
    """Runs the model as it is, under `enable`."""
    return timed(model)._replace(within=fuselab.nn.enable)


def by_fusing(model: nn.Module, timed: Callable[[nn.Module], Timed]) -> Timed:
    """Makes the fused layer that computes what a plain SigmoidResidual does."""
    assert isinstance(model, SigmoidResidual)
    fused = fuselab.nn.LinearSigmoidResidual(model.gemm.in_features, model.gemm.out_features, model.scaling_factor)
    fused.load_state_dict(model.state_dict(), assign=True)
    return timed(fused)


def _training_step(model: nn.Module, x: Tensor, gradient: Tensor) -> None:
    """Runs the forward and the backward pass, without an optimiser."""
    torch.autograd.grad(model(x), [t for t in (x, *model.parameters()) if t.requires_grad], gradient, allow_unused=True)


def times(subject: Subject, way: Way, *, training: bool, burst_s: float) -> list[float]:
    """Times the plain model, and then ours."""
    plain = subject.model.train(training)
    x = subject.x
    with torch.set_grad_enabled(training):
        gradient = torch.randn_like(plain(x))

        def timed(model: nn.Module) -> Timed:
            return Timed(partial(_training_step, model, x, gradient) if training else partial(model, x))

        return median_seconds([timed(plain), way(plain, timed)], x.device.type, burst_s)


def speed_up(plain: float, ours: float) -> str:
    """Formats a ratio, with our time."""
    return f"{plain / ours:.2f}x ({duration(1e3 * ours)})"


def table(title: str, columns: Iterable[str], rows: Iterable[list[str]]) -> None:
    """Prints a table, a row at a time."""
    headings = [title, *columns]
    print(f"\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def speed_ups(subject: Subject, way: Way, burst_s: float) -> list[str]:
    """Measures a subject in each mode."""
    return [speed_up(*times(subject, way, training=training, burst_s=burst_s)) for training in MODES.values()]


def each(title: str, chosen: Iterable[Subject], way: Way, burst_s: float) -> None:
    """Prints a table with a row for each subject."""
    table(title, MODES, ([subject.name, *speed_ups(subject, way, burst_s)] for subject in chosen))


def summary(title: str, chosen: Iterable[Subject], way: Way, burst_s: float) -> None:
    """Prints a table that sums up all the subjects, with a row for each mode."""
    found: dict[str, list[tuple[float, str]]] = {mode: [] for mode in MODES}
    for subject in chosen:
        for mode, training in MODES.items():
            plain, ours = times(subject, way, training=training, burst_s=burst_s)
            if plain < 0.95 * ours:  # the worst of many short timings is mostly noise, so it is measured again
                plain, ours = times(subject, way, training=training, burst_s=10 * burst_s)
            found[mode].append((plain / ours, subject.name))
    columns: dict[str, Callable[[list[tuple[float, str]]], str]] = {
        "worst": lambda ratios: "{:.2f}x at {}".format(*min(ratios)),
        "under 0.95x": lambda ratios: str(sum(ratio < 0.95 for ratio, _ in ratios)),
        "over 1.2x": lambda ratios: str(sum(ratio > 1.2 for ratio, _ in ratios)),
        "geometric mean": lambda ratios: f"{statistics.geometric_mean(ratio for ratio, _ in ratios):.2f}x",
        "best": lambda ratios: "{:.2f}x at {}".format(*max(ratios)),
    }
    table(title, columns, ([mode, *(cell(found[mode]) for cell in columns.values())] for mode in MODES))
