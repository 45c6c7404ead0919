"""Mistakes that come with tiles: in masked lanes, the loop along K, an online softmax, or the size of the grid."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.mistakes.changes import Rewrite, on_argument, strided
from fuselab.diagnosis.mistakes.dataflow import carried
from fuselab.diagnosis.mistakes.precision import FACTORS
from fuselab.diagnosis.mistakes.reductions import BLOCKS, TILES, WARP, padded_counts
from fuselab.diagnosis.operators import Call
from fuselab.diagnosis.outline import Node
from fuselab.pytorch.tensors import leaves

SOFTMAXES = ("softmax", "safe_softmax", "log_softmax")
TRIANGLES: dict[str, Rewrite] = {
    "the diagonal": lambda x: x.tril(-1) + x.triu(1),
    "the upper triangle": Tensor.tril,
    "the lower triangle": Tensor.triu,
    "all but the diagonal": lambda x: x.tril().triu(),
}


def _along_k(node: Node, first: list[int], second: list[int], call: Call) -> Any:
    a, b = (call.args[key] for key in FACTORS[node.name])
    if not a.shape[-1] == b.shape[-min(2, b.dim())] == node.args[FACTORS[node.name][0]].shape[-1]:
        raise ValueError("another mistake has changed K")  # on a GPU, an index past it would end the CUDA context
    factors = a[..., first], b[..., second, :] if b.dim() > 1 else b[second]
    return call(**dict(zip(FACTORS[node.name], factors, strict=True)))


def _running_on(node: Node, spare: int, call: Call) -> Any:
    """K is the last dimension of both factors in memory, as in a Linear layer."""
    keys = FACTORS[node.name]
    a, b = call.args[keys[0]].contiguous(), call.args[keys[1]].mT.contiguous()
    a, b = (strided([*x.shape[:-1], x.shape[-1] + spare], x.stride(), x) for x in (a, b))
    return call(**{keys[0]: a, keys[1]: b.mT})


def _loops(count: int) -> Iterator[tuple[str, list[int], list[int]]]:
    """With the places along K at which each factor is read."""
    right = list(range(count))
    for size in (size for size in TILES if size < count):
        spare, again = -count % size, [k % size for k in right]
        yield f"does not advance its first operand along K, and so reuses the first tile of {size}", again, right
        yield f"does not advance its second operand along K, and so reuses the first tile of {size}", right, again
        yield f"does not advance along K, and so reuses the first tiles of {size}", again, again
        if spare:  # These texts have no count, so that layers of different sizes can share the mistake.
            whole = right[: count - count % size]
            stale, clamped = right + right[count - size :][:spare], right + right[-1:] * spare
            yield f"takes only whole tiles of {size} along K", whole, whole
            yield f"does not zero the rest of its last tile of {size}, so the tile before counts again", stale, stale
            yield f"clamps K in its last tile of {size}, so the last term counts again", clamped, clamped
    for size in (size for size in BLOCKS if size // 2 < count):
        for who, lanes in {"warp": WARP, "thread": 1}.items():
            if (own := [k for k in right if k % size < lanes]) != right:
                yield f"has only the first {who}'s part, in a block of {size} threads", own, own


def k_loop(node: Node) -> Iterator[Hypothesis]:
    if node.name not in FACTORS or node.name == "convolution":
        return
    a, b = (node.args[key] for key in FACTORS[node.name])
    for text, first, second in _loops(count := a.shape[-1]):
        yield node.mistake("reduction", f"{{}} {text}", partial(_along_k, node, first, second))
    for size in (size for size in TILES if b.transposed and count % size):
        text = f"{{}} does not mask its last tile of {size} along K, and so runs on into the next rows"
        yield node.mistake("mask", text, partial(_running_on, node, -count % size))
    for key, place in zip(FACTORS[node.name], ("first", "second"), strict=True):
        operand = node.args[key]
        if len(operand.shape) > 1 and operand.shape[-1] == operand.shape[-2] and operand.age is not None:
            for part, rewrite in TRIANGLES.items():
                text = f"{{}} has bounds on K that leave out {part} of its {place} operand"
                yield node.mistake("reduction", text, partial(on_argument, key, rewrite))


def _with_zeros(spare: int, call: Call) -> Tensor:
    x, dim = call.first, call.args["dim"]
    return call(pad(x.movedim(dim, -1), (0, spare)).movedim(-1, dim)).narrow(dim, 0, x.shape[dim])


def _online(name: str, size: int, stale: tuple[bool, bool], call: Call) -> Tensor:
    """`stale` says of the numerators and of their sum whether each tile keeps the maximum that it met."""
    x = call.first.movedim(call.args["dim"], -1)
    tiles = pad(x, (0, -x.shape[-1] % size), value=-torch.inf).unflatten(-1, (-1, size))
    running = tiles.amax(-1).cummax(-1).values.repeat_interleave(size, -1)[..., : x.shape[-1]]
    above, below = (x - (running if old else running[..., -1:]) for old in stale)
    logs = (above - below.logsumexp(-1, True)).movedim(-1, call.args["dim"])
    return logs if name == "log_softmax" else logs.exp()


def softmaxes(node: Node) -> Iterator[Hypothesis]:
    if node.name not in SOFTMAXES or not node.shape:
        return
    count = node.shape[node.args["dim"]]
    for padded in padded_counts(count):
        text = f"{{}} loads 0, and not -inf, in the masked lanes that pad its {count:,} terms to {padded:,}"
        yield node.mistake("mask", text, partial(_with_zeros, padded - count))
    for size in (size for size in sorted({1, *TILES[1:], *BLOCKS}) if size < count):
        for what, stale in {
            "earlier tiles": (True, True),
            "the sum": (False, True),
            "earlier weights": (True, False),
        }.items():
            text = f"{{}} keeps a running maximum over tiles of {size}, and does not rescale {what} when it grows"
            yield node.mistake("reduction", text, partial(_online, node.name, size, stale))


def _unwritten(key: str | None, starts: dict[int | None, int], call: Call) -> Tensor:
    """From each start on, along its dimension or the flat index, the result is 0 or else still the argument."""
    result = leaves(call())[0]
    skipped = torch.zeros(result.shape, dtype=torch.bool, device=result.device)
    for dim, start in starts.items():
        (skipped.view(-1) if dim is None else skipped.movedim(dim, 0))[start:] = True
    return torch.where(skipped, call.args[key] if key else 0, result)


def short_grids(node: Node) -> Iterator[Hypothesis]:
    """Where a model's last step leaves zeros, `unwritten` reads their place from the output."""
    if node.inner or node.is_view or not (node.live and node.dtype.is_floating_point and node.shape):
        return
    count, width = node.shape.numel(), node.shape[-1]
    tails: dict[tuple[tuple[int | None, int], ...], str] = {}
    for size in (4, *BLOCKS[2:]):
        tails[(None, count // size * size),] = f"the elements past the last whole block of {size}"
    for size in (4, 16, 32):
        if node.name in FACTORS and len(node.shape) > 1:
            rows, columns = (-2, node.shape[-2] // size * size), (-1, width // size * size)
            tails[rows, columns] = f"the partial tiles of {size} at its edges"
            tails[rows,] = f"the rows past the last whole tile of {size}"
        tails[(-1, width // size * size),] = f"the columns past the last whole tile of {size}"
    tails |= {((-1, size),): f"the columns from {size} on, past its one block" for size in BLOCKS}
    for starts, text in tails.items():
        if all(start > 0 for _, start in starts) and any(
            start < (node.shape[dim] if dim else count) for dim, start in starts
        ):
            yield node.mistake("unwritten", f"{{}} never writes {text}", partial(_unwritten, None, dict(starts)))
            for key in carried(node)[:1]:
                text = f"{{}} works in place, and never reaches {text}"
                yield node.mistake("unwritten", text, partial(_unwritten, key, dict(starts)))
