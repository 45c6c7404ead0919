"""Operands and results that are rounded to a lower precision."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuselab.diagnosis import Change, Hypothesis
from fuselab.diagnosis.graph import INPUT, Node
from fuselab.diagnosis.operators import Address, Call
from fuselab.judge.passes import Results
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
ACCUMULATED_TILES = (1, 8, 16, 32, 64, 128)  # terms along K, after which a short accumulator is rounded
MOST_TILES = 512  # along K; a product with more would take too long to imitate
TF32_STEP = 0x2000  # TF32 lacks the last 13 bits of an fp32 value
Shorten = Callable[[Tensor], Tensor]
HALVES: dict[str, Shorten] = {"bf16": Tensor.bfloat16, "fp16": Tensor.half}


def _to_tf32(values: Tensor, *, to_nearest: bool) -> Tensor:
    bits = values.float().view(torch.int32)
    if to_nearest:
        bits = bits + TF32_STEP // 2
    return (bits & -TF32_STEP).view(torch.float32)


def _rounded(shorten: Shorten, values: Any) -> Any:
    """Rounds each real tensor in a nest, and widens it to float64 again."""
    return mapped(lambda tensor: shorten(tensor).double() if tensor.is_floating_point() else tensor, values)


def _operands_rounded(shorten: Shorten, keys: Sequence[str], call: Call) -> Any:
    return call(**{key: _rounded(shorten, call.args[key]) for key in keys})


def _result_rounded(shorten: Shorten, call: Call) -> Any:
    return _rounded(shorten, call())


def _all_rounded(shorten: Shorten, call: Call) -> Any:
    operands = [key for key in call.args if not key.startswith("running_")]  # those are updated in place
    return _rounded(shorten, _operands_rounded(shorten, operands, call))


def _short_accumulator(shorten: Shorten, size: int, keys: Sequence[str], call: Call) -> Tensor:
    """Multiplies matrices a tile along K at a time, and rounds the sum after each."""
    a, b = (call.args[key] for key in keys)
    total = torch.zeros((), dtype=a.dtype, device=a.device)
    for one, other in zip(a.split(size, -1), b.split(size, max(0, b.dim() - 2)), strict=True):
        total = shorten(total + one @ other).double()
    return total + call(**{keys[0]: 0 * a})  # the bias


def _outputs_rounded(shorten: Shorten, results: Results) -> None:
    results.update({name: _rounded(shorten, tensor) for name, tensor in results.items() if name.is_output})


def _short_factors(products: Sequence[Node]) -> Iterator[Hypothesis]:
    """Yields products whose factors are rounded, as a tensor core's are."""
    roundings: dict[str, Shorten] = {
        "rounded to bf16": HALVES["bf16"],
        "rounded to TF32's or fp16's 11 bits": partial(_to_tf32, to_nearest=True),
        "cut off at TF32's 11 bits": partial(_to_tf32, to_nearest=False),
    }
    sides = {"operands": slice(2), "its first operand": slice(1), "its second operand": slice(1, 2)}
    for (what, which), (how, shorten) in itertools.product(sides.items(), roundings.items()):
        changes: dict[Address, Change] = {}
        for node in products:
            changes |= node.changed(partial(_operands_rounded, shorten, FACTORS[node.name][which]))
        yield Hypothesis("precision", f"it multiplies in lower precision, with {what} {how}", changes)


def _short_throughout(half: str, verb: str, nodes: Sequence[Node]) -> Iterator[Hypothesis]:
    """Yields those operators with all their operands and results in a half type, if there are any."""
    if addresses := [address for node in nodes for address in node.addresses]:
        changes = dict.fromkeys(addresses, partial(_all_rounded, HALVES[half]))
        yield Hypothesis("precision", f"it {verb} in the lower precision {half}", changes)


def _short_sums(half: str, products: Sequence[Node]) -> Iterator[Hypothesis]:
    """Yields products of matrices that accumulate in a half type."""
    depths = {node: node.args[FACTORS[node.name][0]].shape[-1] for node in products if node.name != "convolution"}
    for size in ACCUMULATED_TILES:
        if size >= max(depths.values(), default=0):  # with one tile nothing is accumulated
            return
        changes: dict[Address, Change] = {}
        for node, depth in depths.items():
            if depth <= size * MOST_TILES:
                changes |= node.changed(partial(_short_accumulator, HALVES[half], size, FACTORS[node.name]))
        if changes:
            text = f"it accumulates in the lower precision {half}, rounding after each tile of {size} along K"
            yield Hypothesis("precision", text, changes)


def _short_inputs(half: str, nodes: Sequence[Node]) -> Iterator[Hypothesis]:
    """Yields a kernel that loads its inputs in a half type, and one that stores its outputs so too."""
    changes: dict[Address, Change] = {}
    for node in nodes:
        if keys := [key for key, operand in node.operands.items() if operand.origin == INPUT]:
            changes |= node.changed(partial(_operands_rounded, HALVES[half], keys))
    if changes:
        yield Hypothesis("precision", f"its inputs are rounded to the lower precision {half}", changes)
        text = f"its inputs and outputs are rounded to the lower precision {half}"
        yield Hypothesis("precision", text, changes, after=partial(_outputs_rounded, HALVES[half]))


def derive(nodes: Sequence[Node]) -> Iterator[Hypothesis]:
    """Yields the roundings that can be made in a model with those operators."""
    outer = [node for node in nodes if node.computes_real_values and not node.inner]
    products = [node for node in outer if node.name in FACTORS]
    if products:
        yield from _short_factors(products)
    for half, shorten in HALVES.items():
        yield from _short_throughout(half, "computes", outer)
        yield from _short_throughout(half, "multiplies", products)
        yield from _short_sums(half, products)
        yield from _short_inputs(half, outer)
        for node in outer[-LAST_STEPS:]:
            text = f"the result of {node.title} is rounded to the lower precision {half}"
            yield node.mistake("precision", text, partial(_result_rounded, shorten))
