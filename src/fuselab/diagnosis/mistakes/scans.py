"""Cumulative sums and products that lose their carry, or start or run differently."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.mistakes.reductions import BLOCKS
from fuselab.diagnosis.operators import Call
from fuselab.diagnosis.outline import Node

SCANS: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], float]] = {
    "cumsum": (torch.add, 0.0),
    "cumprod": (torch.mul, 1.0),
}


def _in_blocks(name: str, size: int, from_end: bool, carries: bool, call: Call) -> Tensor:
    (combine, identity), x = SCANS[name], call.first.movedim(call.args["dim"], -1)
    spare, length = -x.shape[-1] % size, x.shape[-1]
    blocks = call(pad(x, (spare, 0) if from_end else (0, spare), value=identity).unflatten(-1, (-1, size)), -1)
    if carries:
        blocks = combine(blocks, pad(blocks[..., :-1, -1:], (0, 0, 1, 0), value=identity))
    return blocks.flatten(-2).narrow(-1, spare * from_end, length).movedim(-1, call.args["dim"])


def _exclusive(identity: float, call: Call) -> Tensor:
    return pad(call().movedim(call.args["dim"], -1), (1, -1), value=identity).movedim(-1, call.args["dim"])


def _backwards(call: Call) -> Tensor:
    return call(call.first.flip(call.args["dim"])).flip(call.args["dim"])


def scans(node: Node) -> Iterator[Hypothesis]:
    if node.name not in SCANS or not node.shape:
        return
    yield node.mistake(
        "scan", "{} is exclusive: each result lacks its own term", partial(_exclusive, SCANS[node.name][1])
    )
    yield node.mistake("scan", "{} runs in the other direction", _backwards)
    for size in (size for size in (*BLOCKS, 2048, 4096) if size < node.shape[node.args["dim"]]):
        for from_end in (False, True):  # a reverse scan's blocks are counted from its last term
            blocks = f"block of {size}" + ", counted from the end" * from_end
            text = f"{{}} loses its carry, and starts again in each {blocks}"
            yield node.mistake("scan", text, partial(_in_blocks, node.name, size, from_end, False))
            text = f"{{}} carries only the total of the previous {blocks}, and not of all earlier ones"
            yield node.mistake("scan", text, partial(_in_blocks, node.name, size, from_end, True))
