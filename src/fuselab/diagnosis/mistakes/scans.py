"""Cumulative sums and products that lose their carry, or start or run differently."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.mistakes.folding import BLOCKS
from fuselab.diagnosis.operators import Call

SCAN_BLOCKS = (*BLOCKS, 2048, 4096)  # a thread of a scan often takes several terms
# Each scan's operation, and the value that it starts from.
SCANS: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], float]] = {
    "cumsum": (torch.add, 0.0),
    "cumprod": (torch.mul, 1.0),
}


def _in_blocks(name: str, size: int, call: Call, *, from_end: bool, carries: bool) -> Tensor:
    """Scans each block alone. With `carries`, each then takes the total of the one block before it."""
    combine, identity = SCANS[name]
    x = call.first.movedim(call.args["dim"], -1)
    length = x.shape[-1]
    spare = -length % size
    before, after = (spare, 0) if from_end else (0, spare)
    blocks = call(pad(x, (before, after), value=identity).unflatten(-1, (-1, size)), -1)
    if carries:
        totals = blocks[..., :-1, -1:]
        blocks = combine(blocks, pad(totals, (0, 0, 1, 0), value=identity))
    return blocks.flatten(-2).narrow(-1, before, length).movedim(-1, call.args["dim"])


def _exclusive(identity: float, call: Call) -> Tensor:
    return pad(call().movedim(call.args["dim"], -1), (1, -1), value=identity).movedim(-1, call.args["dim"])


def _backwards(call: Call) -> Tensor:
    return call(call.first.flip(call.args["dim"])).flip(call.args["dim"])


def scans(node: Node) -> Iterator[Hypothesis]:
    """Yields the mistakes in a cumsum or a cumprod."""
    if node.name not in SCANS or not node.shape:
        return
    _, identity = SCANS[node.name]
    yield node.mistake("scan", "{} is exclusive: each result lacks its own term", partial(_exclusive, identity))
    yield node.mistake("scan", "{} runs in the other direction", _backwards)
    sizes = [size for size in SCAN_BLOCKS if size < node.shape[node.args["dim"]]]
    for size in sizes:
        for from_end in (False, True):  # a reverse scan's blocks are counted from its last term
            block = f"block of {size}, counted from the end" if from_end else f"block of {size}"
            in_blocks = partial(_in_blocks, node.name, size, from_end=from_end)
            text = f"{{}} loses its carry, and starts again in each {block}"
            yield node.mistake("scan", text, partial(in_blocks, carries=False))
            text = f"{{}} carries only the total of the previous {block}, and not of all earlier ones"
            yield node.mistake("scan", text, partial(in_blocks, carries=True))
