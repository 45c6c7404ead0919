"""Mistakes that come with tiles: in masked lanes, the loop along K, an online softmax, or the size of the grid."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.mistakes.changes import Rewrite, by_flat_block, on_argument, strided
from fuselab.diagnosis.mistakes.dataflow import carried
from fuselab.diagnosis.mistakes.folding import BLOCKS, TILES, WARP, padded_counts
from fuselab.diagnosis.mistakes.precision import FACTORS
from fuselab.diagnosis.operators import Call
from fuselab.pytorch.tensors import leaves

SOFTMAXES = ("softmax", "safe_softmax", "log_softmax")
# What wrong bounds on K leave out of a square factor, each with what they keep.
TRIANGLES: dict[str, Rewrite] = {
    "the diagonal": lambda x: x.tril(-1) + x.triu(1),
    "the upper triangle": Tensor.tril,
    "the lower triangle": Tensor.triu,
    "all but the diagonal": lambda x: x.tril().triu(),
}
ELEMENTWISE_BLOCKS = (4, *BLOCKS[2:])  # elements: of a float4, or of a block of threads
SHARED_TILES = (16, 32)  # of a block with a thread for each element
OUTPUT_TILES = (4, 16, 32)


def _along_k(node: Node, first: list[int], second: list[int], call: Call) -> Any:
    """Multiplies matrices with each factor read at those places along K."""
    keys = FACTORS[node.name]
    a, b = (call.args[key] for key in keys)
    b_is_matrix = b.dim() > 1
    depth_of_b = b.shape[-2] if b_is_matrix else len(b)
    if not a.shape[-1] == depth_of_b == node.args[keys[0]].shape[-1]:
        raise ValueError("another mistake has changed K")  # on a GPU, an index past it would end the CUDA context
    return call(**{keys[0]: a[..., first], keys[1]: b[..., second, :] if b_is_matrix else b[second]})


def _running_on(node: Node, spare: int, call: Call) -> Any:
    """Multiplies with `spare` more terms, from the next row of each factor. K is last in memory, as in a Linear."""
    keys = FACTORS[node.name]
    a = call.args[keys[0]].contiguous()
    b = call.args[keys[1]].mT.contiguous()
    a, b = (strided([*x.shape[:-1], x.shape[-1] + spare], x.stride(), x) for x in (a, b))
    return call(**{keys[0]: a, keys[1]: b.mT})


def _loops(count: int) -> Iterator[tuple[str, list[int], list[int]]]:
    """Yields wrong loops over that many terms, each with the places along K at which it reads the two factors."""
    right = list(range(count))
    for size in TILES:
        if size >= count:
            break
        again = [k % size for k in right]
        yield f"does not advance its first operand along K, and so reuses the first tile of {size}", again, right
        yield f"does not advance its second operand along K, and so reuses the first tile of {size}", right, again
        yield f"does not advance along K, and so reuses the first tiles of {size}", again, again
        if spare := -count % size:  # these texts have no count, so that layers of different sizes can share them
            whole = right[: count - count % size]
            stale = right + right[count - size :][:spare]
            clamped = right + [count - 1] * spare
            yield f"takes only whole tiles of {size} along K", whole, whole
            yield f"does not zero the rest of its last tile of {size}, so the tile before counts again", stale, stale
            yield f"clamps K in its last tile of {size}, so the last term counts again", clamped, clamped
    for size in BLOCKS:
        if size // 2 >= count:
            break
        for who, lanes in {"warp": WARP, "thread": 1}.items():
            own = [k for k in right if k % size < lanes]
            if own != right:
                yield f"has only the first {who}'s part, in a block of {size} threads", own, own


def k_loop(node: Node) -> Iterator[Hypothesis]:
    """Yields the mistakes in a matrix product's loop along K."""
    if node.name not in FACTORS or node.name == "convolution":
        return
    a, b = (node.args[key] for key in FACTORS[node.name])
    count = a.shape[-1]
    for text, first, second in _loops(count):
        yield node.mistake("reduction", f"{{}} {text}", partial(_along_k, node, first, second))
    for size in TILES:
        if b.transposed and count % size:
            text = f"{{}} does not mask its last tile of {size} along K, and so runs on into the next rows"
            yield node.mistake("mask", text, partial(_running_on, node, -count % size))
    for key, place in zip(FACTORS[node.name], ("first", "second"), strict=True):
        operand = node.args[key]
        is_square = len(operand.shape) > 1 and operand.shape[-1] == operand.shape[-2]
        if is_square and operand.live:
            for part, rewrite in TRIANGLES.items():
                text = f"{{}} has bounds on K that leave out {part} of its {place} operand"
                yield node.mistake("reduction", text, partial(on_argument, key, rewrite))


def _by_tile(size: int, change: Rewrite, x: Tensor) -> Tensor:
    """Changes each square tile of a matrix. The ragged ones are filled with zeros, as a masked load does."""
    rows, columns = x.shape[-2:]
    padded = pad(x, (0, -columns % size, 0, -rows % size))
    tiles = padded.unflatten(-1, (-1, size)).unflatten(-3, (-1, size)).transpose(-3, -2)
    changed = change(tiles).transpose(-3, -2).reshape(padded.shape)
    return changed[..., :rows, :columns]


def _transposed(tiles: Tensor) -> Tensor:
    return tiles.mT


def _diagonal_in_each_column(tiles: Tensor) -> Tensor:
    return tiles.diagonal(dim1=-2, dim2=-1).unsqueeze(-1).expand(tiles.shape)


def _diagonal_in_each_row(tiles: Tensor) -> Tensor:
    return _diagonal_in_each_column(tiles).mT


def shared_tiles(node: Node) -> Iterator[Hypothesis]:
    """Yields a product that mixes up its two thread indices when it loads a tile into shared memory."""
    if node.name not in FACTORS or node.name in ("convolution", "mv"):
        return
    diagonal = "takes one thread index for both the row and the column, and so loads only the diagonal of"
    for size in SHARED_TILES:
        for key, place in zip(FACTORS[node.name], ("first", "second"), strict=True):
            tiles = f"each tile of {size} of its {place} operand"
            loads = {
                f"transposes {tiles}": _transposed,
                f"{diagonal} {tiles}": _diagonal_in_each_column if place == "second" else _diagonal_in_each_row,
            }
            for text, change in loads.items():
                yield node.mistake("layout", f"{{}} {text}", partial(on_argument, key, partial(_by_tile, size, change)))


def _with_zeros(spare: int, call: Call) -> Tensor:
    """Takes a softmax over that many zeros as well."""
    x, dim = call.first, call.args["dim"]
    padded = pad(x.movedim(dim, -1), (0, spare)).movedim(-1, dim)
    return call(padded).narrow(dim, 0, x.shape[dim])


def _online(name: str, size: int, call: Call, *, stale_weights: bool = False, stale_sum: bool = False) -> Tensor:
    """Takes a softmax a tile at a time. What is stale keeps the maximum that its tile met, and not the last one."""
    x = call.first.movedim(call.args["dim"], -1)
    count = x.shape[-1]
    tiles = pad(x, (0, -count % size), value=-torch.inf).unflatten(-1, (-1, size))
    running = tiles.amax(-1).cummax(-1).values.repeat_interleave(size, -1)[..., :count]
    final = running[..., -1:]
    in_weights = x - (running if stale_weights else final)
    in_sum = x - (running if stale_sum else final)
    logs = (in_weights - in_sum.logsumexp(-1, keepdim=True)).movedim(-1, call.args["dim"])
    return logs if name == "log_softmax" else logs.exp()


def _over_flat_blocks(size: int, call: Call) -> Tensor:
    return by_flat_block(size, partial(call, dim=1), call.first)


def softmaxes(node: Node) -> Iterator[Hypothesis]:
    """Yields a softmax that counts its masked lanes, that runs over a block of threads, or that does not rescale."""
    if node.name not in SOFTMAXES or not node.shape:
        return
    count = node.shape[node.args["dim"]]
    for padded in padded_counts(count):
        text = f"{{}} loads 0, and not -inf, in the masked lanes that pad its {count:,} terms to {padded:,}"
        yield node.mistake("mask", text, partial(_with_zeros, padded - count))
    if len(node.shape) > 2:
        for first, what in ((2, "the positions of each channel"), (1, "the whole of each sample")):
            change = partial(_over_flat_blocks, node.shape[first:].numel())
            yield node.mistake("indexing", f"{{}} runs over {what}, and not along its dimension", change)
    for size in BLOCKS:
        if size < node.shape.numel():
            text = f"{{}} runs over each block of {size} neighbours in memory, and not along its dimension"
            yield node.mistake("indexing", text, partial(_over_flat_blocks, size))
    for size in sorted({1, *TILES[1:], *BLOCKS}):
        if size >= count:
            break
        online = partial(_online, node.name, size)
        changes = {
            "earlier tiles": partial(online, stale_weights=True, stale_sum=True),
            "the sum": partial(online, stale_sum=True),
            "earlier weights": partial(online, stale_weights=True),
        }
        for what, change in changes.items():
            text = f"{{}} keeps a running maximum over tiles of {size}, and does not rescale {what} when it grows"
            yield node.mistake("reduction", text, change)


class _Tail(NamedTuple):
    """The elements from an index on."""

    dim: int | None  # None is the flat index
    start: int

    def length_in(self, shape: torch.Size) -> int:
        return (shape.numel() if self.dim is None else shape[self.dim]) - self.start


def _unwritten(key: str | None, tails: tuple[_Tail, ...], call: Call) -> Tensor:
    """Makes the call, but leaves the tails as that argument has them, or without a key at 0."""
    result = leaves(call())[0]
    skipped = torch.zeros(result.shape, dtype=torch.bool, device=result.device)
    for dim, start in tails:
        along_dim = skipped.view(-1) if dim is None else skipped.movedim(dim, 0)
        along_dim[start:] = True
    return torch.where(skipped, call.args[key] if key else 0, result)


def _uncovered(node: Node) -> dict[tuple[_Tail, ...], str]:
    """Describes the parts of a result that a grid may miss. Where two are the same, the later text is kept."""
    count = node.shape.numel()
    width = node.shape[-1]
    found: dict[tuple[_Tail, ...], str] = {}
    for size in ELEMENTWISE_BLOCKS:
        elements = _Tail(None, count // size * size)
        found[(elements,)] = f"the elements past the last whole block of {size}"
    for size in OUTPUT_TILES:
        columns = _Tail(-1, width // size * size)
        if node.name in FACTORS and len(node.shape) > 1:
            rows = _Tail(-2, node.shape[-2] // size * size)
            found[(rows, columns)] = f"the partial tiles of {size} at its edges"
            found[(rows,)] = f"the rows past the last whole tile of {size}"
        found[(columns,)] = f"the columns past the last whole tile of {size}"
    for size in BLOCKS:
        found[(_Tail(-1, size),)] = f"the columns from {size} on, past its one block"
    if len(node.shape) > 1:
        found[(_Tail(0, 1),)] = "the samples after the first"
    return found


def short_grids(node: Node) -> Iterator[Hypothesis]:
    """Yields an operator whose grid is too small for its result.

    Where a model's last step leaves zeros, `unwritten` reads their place from the output instead.
    """
    if node.inner or not (node.live and node.computes_real_values and node.shape):
        return
    for tails, what in _uncovered(node).items():
        writes_some = all(tail.start > 0 for tail in tails)
        misses_some = any(tail.length_in(node.shape) > 0 for tail in tails)
        if not (writes_some and misses_some):
            continue
        yield node.mistake("unwritten", f"{{}} never writes {what}", partial(_unwritten, None, tails))
        if keys := carried(node):
            text = f"{{}} works in place, and never reaches {what}"
            yield node.mistake("unwritten", text, partial(_unwritten, keys[0], tails))
