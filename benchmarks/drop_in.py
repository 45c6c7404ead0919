"""Prints the wall-clock speed-up of `fuselab.nn.accelerate(model)` over the plain model, as Markdown tables."""

import argparse
import copy
import statistics
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

import fuselab.nn
import subjects
from fuselab.report.notation import duration
from subjects import Subject
from wall_clock import median_seconds

SECTIONS = ("layers", "data", "models", "random")


def _training_step(model: nn.Module, x: Tensor, gradient: Tensor) -> None:
    """Runs the forward and the backward pass, without an optimiser."""
    torch.autograd.grad(model(x), [t for t in (x, *model.parameters()) if t.requires_grad], gradient, allow_unused=True)


def _times(subject: Subject, *, training: bool, burst_s: float) -> list[float]:
    """Times the plain model and the accelerated one, which share their parameters."""
    plain = subject.model.train(training)
    x = subject.x
    shared = {id(parameter): parameter for parameter in plain.parameters()}
    pair = plain, fuselab.nn.accelerate(copy.deepcopy(plain, shared))
    with torch.set_grad_enabled(training):
        gradient = torch.randn_like(plain(x))
        calls = [partial(_training_step, model, x, gradient) if training else partial(model, x) for model in pair]
        return median_seconds(calls, x.device.type, burst_s)


def _made_on(device: str, made: Iterator[Subject]) -> Iterator[Subject]:
    """Makes each subject on that device. It is the default only meanwhile, since a default slows every torch call."""
    while True:
        with torch.device(device):
            subject = next(made, None)
        if subject is None:
            return
        yield subject


def _table(title: str, columns: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n| {' | '.join([title, *columns])} |\n|{'---|' * (1 + len(columns))}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def _each(title: str, chosen: Iterable[Subject], modes: dict[str, bool], burst_s: float) -> None:
    """Prints a table with a row for each subject."""

    def row(subject: Subject) -> list[str]:
        pairs = (_times(subject, training=training, burst_s=burst_s) for training in modes.values())
        return [subject.name, *(f"{plain / ours:.2f}x ({duration(1e3 * ours)})" for plain, ours in pairs)]

    _table(title, list(modes), map(row, chosen))


def _summary(title: str, chosen: Iterable[Subject], modes: dict[str, bool], burst_s: float) -> None:
    """Prints a table that sums up all the subjects, with a row for each mode."""
    found: dict[str, list[tuple[float, str]]] = {mode: [] for mode in modes}
    for subject in chosen:
        for mode, training in modes.items():
            plain, ours = _times(subject, training=training, burst_s=burst_s)
            if plain < 0.95 * ours:  # the worst of many short timings is mostly noise, so it is measured again
                plain, ours = _times(subject, training=training, burst_s=10 * burst_s)
            found[mode].append((plain / ours, subject.name))
    columns: dict[str, Callable[[list[tuple[float, str]]], str]] = {
        "worst": lambda ratios: "{:.2f}x at {}".format(*min(ratios)),
        "under 0.95x": lambda ratios: str(sum(ratio < 0.95 for ratio, _ in ratios)),
        "over 1.2x": lambda ratios: str(sum(ratio > 1.2 for ratio, _ in ratios)),
        "geometric mean": lambda ratios: f"{statistics.geometric_mean(ratio for ratio, _ in ratios):.2f}x",
        "best": lambda ratios: "{:.2f}x at {}".format(*max(ratios)),
    }
    _table(title, list(columns), ([mode, *(cell(found[mode]) for cell in columns.values())] for mode in modes))


def main() -> None:
    """Runs the sections that the command line asks for."""
    parser = argparse.ArgumentParser(prog="make benchmark ARGS=", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=(*SECTIONS, "compiled"), default=SECTIONS)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shapes", type=int, default=300, help="how many random ones")
    parser.add_argument("--data-shape", type=int, nargs=3, metavar=("BATCH", "IN", "OUT"))
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    torch.manual_seed(given.seed)
    gpu = given.device == "cuda"
    on_device = partial(_made_on, given.device)
    where = torch.cuda.get_device_name() if gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"Speed-up over the plain model, and our time, on {where} with torch {torch.__version__}.")
    both = {"inference": False, "training step": True}
    shape = given.data_shape or ((2048, 4096, 4096) if gpu else (256, 1024, 1024))
    if "layers" in given.only:
        _each("Linear, batch x in x out", on_device(subjects.layers(gpu=gpu)), both, burst_s=0.03)
    if "data" in given.only:
        _each("data, at {} x {} x {}".format(*shape), on_device(subjects.data(*shape)), both, burst_s=0.01)
    if "models" in given.only:
        _each("model", on_device(subjects.models(gpu=gpu)), both, burst_s=0.03)
    if "compiled" in given.only:
        import compiled  # seconds of imports

        chosen = on_device(subjects.language_models(gpu=gpu))
        _table("training step, compiled", compiled.COLUMNS, map(compiled.row, chosen))
    if "random" in given.only:
        chosen = on_device(subjects.random_layers(given.shapes, given.seed, gpu=gpu))
        _summary(f"{given.shapes} random layers", chosen, both, burst_s=0.003)


if __name__ == "__main__":
    main()
