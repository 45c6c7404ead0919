"""Times our products against PyTorch's at random shapes, and finds the limits for the dispatch heuristic in rule.h.

fit_rule.py time products.csv   on the GPU, or else on the CPU
fit_rule.py fit products.csv    prints the limits, and changes no file
"""

import argparse
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch

import operators
import subjects
import tables
from fuselab.models import SigmoidResidual
from fuselab.nn import rule
from subjects import Subject

KINDS = ("plain", "x transposed", "weight transposed", "training", "epilogue", "batched")
SIDES = ["batch", "in", "out"]
TRIED_LIMITS = (1, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024)  # for each side
LOSS = 0.95  # a speed-up under this is a loss, and no noise
BURST_S = 0.003


def random_subjects(kind: str, count: int, seed: int, device: str) -> Iterator[tuple[Subject, rule.Product]]:
    """Yields products of that kind, each with the description that the rule is given."""
    if kind == "batched":
        for subject in operators.random_batched_products(count, seed, gpu=device == "cuda"):
            (stack,) = subject.model.to(device).parameters()
            yield subject._replace(x=subject.x.to(device)), rule.Product.of(subject.x, stack.mT)
        return
    for name, model, x in subjects.random_layers(count, seed, gpu=device == "cuda"):
        weight = next(model.to(device).parameters())
        x = x.to(device)
        if kind == "x transposed":
            x = x.T.contiguous().T
        elif kind == "weight transposed":
            weight.data = weight.data.T.contiguous().T
        elif kind == "epilogue":
            model = SigmoidResidual(weight.shape[1], weight.shape[0], 2.0).to(device)
        product = rule.Product.of(x, weight, indirect=kind == "training", has_epilogue=kind == "epilogue")
        yield Subject(name, model, x), product


def time_one(kind: str, subject: Subject, product: rule.Product) -> dict[str, Any]:
    """Returns a row with our speed-up where the rule is ignored, and whether the present rule takes the product."""
    way = tables.by_fusing if kind == "epilogue" else tables.by_enable
    with mock.patch.dict(os.environ, FUSELAB_KERNELS="always"):
        plain, ours = tables.times(subject, way, training=kind == "training", burst_s=BURST_S)
        if plain < LOSS * ours < 2 * plain:  # one false loss would move a limit, so a narrow one is timed again
            plain, ours = tables.times(subject, way, training=kind == "training", burst_s=3 * BURST_S)
    with mock.patch.dict(os.environ, FUSELAB_KERNELS="auto"):
        taken = rule.objection(product, subject.x.device) is None
    sizes = map(int, (product.matrices, product.batch, product.in_features, product.out_features))
    return {
        "kind": kind,
        **dict(zip(["matrices", *SIDES], sizes, strict=True)),
        "speed_up": plain / ours,
        "taken": taken,
    }


def fit(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns the rows that the best limits take, with a column of their flops.

    Limits are a least size for each side and a least number of flops. The best take no row that lost, and of those
    that do not, they have the largest product of speed-ups.
    """
    sides = rows[SIDES].to_numpy()
    flops = 2.0 * rows["matrices"].to_numpy() * sides.prod(axis=1)
    speed_ups = rows["speed_up"].to_numpy()

    def taken_with(limits: tuple[int, ...]) -> np.ndarray:
        long_enough = (sides >= limits).all(axis=1)
        largest_loser = flops[long_enough & (speed_ups < LOSS)].max(initial=0)
        return long_enough & (flops > largest_loser)

    choices = map(taken_with, itertools.product(TRIED_LIMITS, repeat=len(SIDES)))
    best = max(choices, key=lambda taken: np.log(speed_ups[taken]).sum())
    return rows.assign(flops=flops)[best]


def _outcome(taken: pd.DataFrame) -> str:
    if taken.empty:
        return "none"
    return f"{len(taken)}, from {taken['speed_up'].min():.2f}x"


def _summary(kind: str, rows: pd.DataFrame) -> list[str]:
    """The limits are the least that a taken row has, so they claim nothing for shapes below those measured."""
    taken = fit(rows)
    limits = ["" if taken.empty else f"{taken[name].min():.4g}" for name in ("flops", *SIDES)]
    return [kind, str(len(rows)), *limits, _outcome(taken), _outcome(rows[rows["taken"]])]


def report(rows: pd.DataFrame) -> None:
    """Prints the limits for each kind of product, and what they take beside what the present rule does."""
    columns = ["shapes", *(f"least {name}" for name in ("flops", *SIDES)), "these take", "the present rule takes"]
    tables.table("product", columns, (_summary(str(kind), own) for kind, own in rows.groupby("kind", sort=False)))


def main() -> None:
    """Runs the step that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("time", "fit"))
    parser.add_argument("csv", type=Path)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shapes", type=int, default=300, help="of each kind")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if given.step == "fit":
        report(pd.read_csv(given.csv))
        return
    rows: list[dict[str, Any]] = []
    for kind in given.only:
        rows += (time_one(kind, *one) for one in random_subjects(kind, given.shapes, given.seed, given.device))
        pd.DataFrame(rows).to_csv(given.csv, index=False)


if __name__ == "__main__":
    main()
