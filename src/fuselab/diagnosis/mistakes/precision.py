"""Operands and results that are rounded to a lower precision."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuselab.diagnosis import Change, Hypothesis
from fuselab.diagnosis.operators import Address, Call
from fuselab.diagnosis.outline import INPUT, Node
from fuselab.judge.subject import Results
from fuselab.pytorch.tensors import mapped

# The two factors of each operator that multiplies matrices.
FACTORS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "mv": ("self", "vec"),
    "convolution": ("input", "weight"),
}
LAST_STEPS = 6  # of which each alone is tried in lower precision
ACCUMULATED_TILES, MOST_TILES = (1, 8, 16, 32, 64, 128), 512
Shorten = Callable[[Tensor], Tensor]


def _to_tf32(nudge: int, values: Tensor) -> Tensor:
    return ((values.float().view(torch.int32) + nudge) & -0x2000).view(torch.float32)


def _rounded(shorten: Shorten, values: Any) -> Any:
    return mapped(lambda tensor: shorten(tensor).double() if tensor.is_floating_point() else tensor, values)


def _operands_rounded(shorten: Shorten, keys: Sequence[str], call: Call) -> Any:
    return call(**{key: _rounded(shorten, call.args[key]) for key in keys})


def _result_rounded(shorten: Shorten, call: Call) -> Any:
    return _rounded(shorten, call())


def _all_rounded(shorten: Shorten, call: Call) -> Any:
    operands = [key for key in call.args if not key.startswith("running_")]  # those are updated in place
    return _rounded(shorten, _operands_rounded(shorten, operands, call))


def _short_accumulator(shorten: Shorten, size: int, keys: Sequence[str], call: Call) -> Tensor:
    a, b = (call.args[key] for key in keys)
    total = torch.zeros((), dtype=a.dtype, device=a.device)
    for one, other in zip(a.split(size, -1), b.split(size, max(0, b.dim() - 2)), strict=True):
        total = shorten(total + one @ other).double()
    return total + call(**{keys[0]: 0 * a})  # the bias


def _outputs_rounded(shorten: Shorten, results: Results) -> None:
    results.update({name: _rounded(shorten, tensor) for name, tensor in results.items() if name.is_output})


def derive(outline: Sequence[Node]) -> Iterator[Hypothesis]:
    nodes = [node for node in outline if not (node.is_view or node.inner) and node.dtype.is_floating_point]
    products = [node for node in nodes if node.name in FACTORS]
    matrices = [node for node in products if node.name != "convolution"]
    deepest = max((node.args[FACTORS[node.name][0]].shape[-1] for node in matrices), default=0)
    halves: dict[str, Shorten] = {"bf16": Tensor.bfloat16, "fp16": Tensor.half}
    operands: dict[str, Shorten] = {
        "rounded to bf16": halves["bf16"],
        "rounded to TF32's or fp16's 11 bits": partial(_to_tf32, 0x1000),
        "cut off at TF32's 11 bits": partial(_to_tf32, 0),
    }
    sides = {"operands": slice(2), "its first operand": slice(1), "its second operand": slice(1, 2)}
    for (what, which), (how, shorten) in itertools.product(sides.items(), operands.items()) if products else ():
        changes: dict[Address, Change] = {}
        for node in products:
            changes |= node.changed(partial(_operands_rounded, shorten, FACTORS[node.name][which]))
        yield Hypothesis("precision", f"it multiplies in lower precision, with {what} {how}", changes)
    for name, shorten in halves.items():
        for some, text in ((nodes, "computes"), (products, "multiplies")):
            if addresses := [address for node in some for address in node.addresses]:
                changes = dict.fromkeys(addresses, partial(_all_rounded, shorten))
                yield Hypothesis("precision", f"it {text} in the lower precision {name}", changes)
        # With one tile nothing is accumulated: that is a result which is rounded once.
        for size in (size for size in ACCUMULATED_TILES if size < deepest):
            sums: dict[Address, Change] = {}
            for node in matrices:
                if node.args[(factors := FACTORS[node.name])[0]].shape[-1] <= size * MOST_TILES:
                    sums |= node.changed(partial(_short_accumulator, shorten, size, factors))
            text = f"it accumulates in the lower precision {name}, rounding after each tile of {size} along K"
            yield from [Hypothesis("precision", text, sums)] * bool(sums)
        loads: dict[Address, Change] = {}
        for node in nodes:
            keys = [key for key, operand in node.operands.items() if operand.origin == INPUT]
            loads |= node.changed(partial(_operands_rounded, shorten, keys)) if keys else {}
        if loads:
            yield Hypothesis("precision", f"its inputs are rounded to the lower precision {name}", loads)
            text = f"its inputs and outputs are rounded to the lower precision {name}"
            yield Hypothesis("precision", text, loads, after=partial(_outputs_rounded, shorten))
        for node in nodes[-LAST_STEPS:]:
            text = f"the result of {node.title} is rounded to the lower precision {name}"
            yield node.mistake("precision", text, partial(_result_rounded, shorten))
