"""Sums, maxima and products of matrices that miss terms, or that threads do not share properly."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.mistakes.changes import given, on_result
from fuselab.diagnosis.mistakes.precision import FACTORS
from fuselab.diagnosis.operators import Call
from fuselab.diagnosis.outline import Node
from fuselab.pytorch.tensors import leaves, mapped

WARP = 32
TILES = (4, 8, 16, 32, 64, 128)
BLOCKS = (32, 64, 128, 256, 512, 1024)
SIZES = sorted({*TILES, *BLOCKS})
SUMS, VARIANCES = ("sum", "mean"), ("var_mean", "var")
MAXIMA, MINIMA = ("amax", "max", "argmax"), ("amin", "min", "argmin")

Fold = Callable[..., Tensor]  # torch.sum, amax or amin
Total = Callable[[Fold, Tensor], Tensor]  # reduces each row to one value, or to one for each of its elements


def _identity(fold: Fold) -> float:
    return 0.0 if fold is torch.sum else -math.inf if fold is torch.amax else math.inf


def _fold_of(name: str) -> Fold:
    return torch.amax if name in MAXIMA else torch.amin if name in MINIMA else torch.sum


def dims_of(dim: Any, rank: int) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(rank)
    return sorted(one % rank for one in dims)


def count_of(node: Node) -> int:
    """The terms of each result; 0 if the node is no reduction."""
    if node.name not in (*SUMS, *VARIANCES, *MAXIMA, *MINIMA) or len(node.operands) != 1:
        return 0
    return node.first.shape.numel() // node.shape.numel() if node.first.dtype.is_floating_point else 0


def as_rows(x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.movedim(tuple(dims), tuple(range(-len(dims), 0))).reshape(-1, math.prod(x.shape[dim] for dim in dims))


def from_rows(rows: Tensor, call: Call) -> Tensor:
    """One value a row has the shape of the call's result, and one an element the shape of its operand."""
    x = call.first
    dims = dims_of(call.args.get("dim"), x.dim())
    others = [size for dim, size in enumerate(x.shape) if dim not in dims]
    if rows.shape[1] > 1:
        return rows.reshape(*others, *(x.shape[dim] for dim in dims)).movedim(tuple(range(-len(dims), 0)), tuple(dims))
    return rows.reshape(
        [1 if dim in dims else size for dim, size in enumerate(x.shape)] if call.args.get("keepdim") else others
    )


def degrees_of_freedom(call: Call, count: int) -> float:
    return count - (1 if call.args["correction"] is None else call.args["correction"])


def _reduced(name: str, total: Total, call: Call) -> Any:
    rows = as_rows(call.first, dims_of(call.args.get("dim"), call.first.dim()))
    return from_rows(total(_fold_of(name), rows) / (rows.shape[1] if name == "mean" else 1), call)


def _whole(fold: Fold, rows: Tensor) -> Tensor:
    return fold(rows, 1, True)


def _moments(name: str, of_values: Total, of_squares: Total, one_pass: bool, call: Call) -> Any:
    rows = as_rows(call.first, dims_of(call.args["dim"], call.first.dim()))
    count = rows.shape[1]
    mean = of_values(torch.sum, rows) / count
    if one_pass:
        squares = of_squares(torch.sum, rows * rows) - count * mean * mean
    else:
        squares = of_squares(torch.sum, (rows - (rows.mean(1, True) if of_squares is _whole else mean)) ** 2)
    variance = from_rows(squares / degrees_of_freedom(call, count), call)
    return variance if name == "var" else (variance, from_rows(mean, call))


def _with_total(node: Node, text: str, total: Total) -> Iterator[Hypothesis]:
    """A variance has two sums, and either may be the faulty one."""
    if node.name not in VARIANCES:
        yield node.mistake("reduction", f"{{}} {text}", partial(_reduced, node.name, total))
        return
    for what, of_values, of_squares, one_pass in (
        ("{}", total, total, False),
        ("{}, in one pass,", total, total, True),
        ("the mean of {}", total, _whole, False),
        ("the variance of {}", _whole, total, False),
    ):
        yield node.mistake("reduction", f"{what} {text}", partial(_moments, node.name, of_values, of_squares, one_pass))


def padded_counts(count: int) -> list[int]:
    """Up to a multiple of a tile or a block, or to a power of two."""
    sizes = (*TILES[1:], *BLOCKS, 1 << (count - 1).bit_length())
    return sorted({count + -count % size for size in sizes} - {count})


def _either(sizes: Iterable[int]) -> str:
    """Lists the sizes of a tile that have one effect, since the result cannot show which of them a kernel has."""
    *others, last = map(str, sizes)
    return f"{', '.join(others)} or {last}" if others else last


def _ranges(count: int, *, tiled: bool) -> dict[tuple[int, int], str]:
    """The terms that a loop with a wrong bound takes. Where two mistakes take the same, the later text is kept."""
    found = {(1, count): f"leaves out the first of its {count:,} terms"}
    for tile in (tile for tile in (*TILES, *BLOCKS) if tile < count):
        found[0, tile] = f"covers only the first {tile:,} of its {count:,} terms"
        sizes = _either(size for size in SIZES if (count - 1) % size == (count - 1) % tile and size < count)
        text = f"keeps only the last tile of {sizes} of its {count:,} terms, and overwrites the earlier ones"
        found[(count - 1) // tile * tile, count] = text
    for tile in (tile for tile in SIZES if 2 * tile < count and count % tile):
        sizes = _either(size for size in SIZES if count % size == count % tile and size < count)
        text = f"takes only whole tiles of {sizes}, and drops the last {count % tile} of its {count:,} terms"
        if tiled or count // tile * tile not in BLOCKS:  # a plain reduction is likelier to have one block and no loop
            found[0, count // tile * tile] = text
    for tile in (tile for tile in TILES if 2 * tile < count and count % tile == 0):
        found.setdefault((0, count - tile), f"leaves out the last tile of {tile} of its {count:,} terms")
    found[0, 1] = f"takes only the first of its {count:,} terms"
    found[count - 1, count] = f"keeps only the last of its {count:,} terms, and overwrites the earlier ones"
    found[0, count - 1] = f"leaves out the last term of its {count:,}"
    return found if count > 1 else {}


def _masked(key: str, dims: Sequence[int], start: int, stop: int, identity: float, call: Call) -> Any:
    x = call.args[key]
    shape = [size if dim in dims else 1 for dim, size in enumerate(x.shape)]
    places = torch.arange(math.prod(shape), device=x.device).view(shape)
    return call(**{key: x.masked_fill((places < start) | (places >= stop), identity)})


def _some_terms(start: int, stop: int, fold: Fold, rows: Tensor) -> Tensor:
    return _whole(fold, rows[:, start:stop])


def terms(node: Node) -> Iterator[Hypothesis]:
    if node.name in FACTORS:
        key = FACTORS[node.name][0]
        dims = [1 if node.name == "convolution" else len(node.args[key].shape) - 1]
    elif count_of(node) > 1:
        key, dims = "self", dims_of(node.args.get("dim"), len(node.first.shape))
    else:
        return
    count = math.prod(node.args[key].shape[dim] for dim in dims)
    for (start, stop), text in _ranges(count, tiled=node.name in FACTORS).items():
        if node.name in VARIANCES:
            yield from _with_total(node, text, partial(_some_terms, start, stop))
        else:
            change = partial(_masked, key, dims, start, stop, _identity(_fold_of(node.name)))
            text = text.replace("terms", "input channels") if node.name == "convolution" else text
            yield node.mistake("reduction", f"{{}} {text}", change)


def _tiled(fold: Fold, rows: Tensor, size: int) -> Tensor:
    return pad(rows, (0, -rows.shape[1] % size), value=_identity(fold)).unflatten(1, (-1, size))


def _by_thread(fold: Fold, rows: Tensor, threads: int) -> Tensor:
    """Each thread's part, from a loop whose stride is the block's size."""
    return fold(_tiled(fold, rows, threads), 1)


def _handed_back(values: Tensor, rows: Tensor) -> Tensor:
    """Each thread uses its own value for the elements that it read."""
    return values.repeat(1, -(-rows.shape[1] // values.shape[1]))[:, : rows.shape[1]]


def _each_block(size: int, fold: Fold, rows: Tensor) -> Tensor:
    return fold(_tiled(fold, rows, size), 2).repeat_interleave(size, 1)[:, : rows.shape[1]]


def _first_warp(threads: int, fold: Fold, rows: Tensor) -> Tensor:
    return _whole(fold, _by_thread(fold, rows, threads)[:, :WARP])


def _first_thread(threads: int, fold: Fold, rows: Tensor) -> Tensor:
    return _whole(fold, rows[:, ::threads])


def _each_warp(threads: int, fold: Fold, rows: Tensor) -> Tensor:
    return _handed_back(_each_block(WARP, fold, _by_thread(fold, rows, threads)), rows)


def _not_broadcast(fold: Fold, rows: Tensor) -> Tensor:
    """A lane that shuffles down from beyond the warp gets its own value."""
    lanes = _by_thread(fold, rows, WARP)
    for step in (16, 8, 4, 2, 1):
        lanes = fold(torch.stack([lanes, torch.cat([lanes[:, step:], lanes[:, -step:]], 1)]), 0)
    return _handed_back(lanes, rows)


def _halving(fold: Fold, rows: Tensor) -> Tensor:
    """A block of one thread a value, up to 1024, that halves its count as if it were a power of two."""
    values = _by_thread(fold, rows, min(rows.shape[1], BLOCKS[-1]))
    while (half := values.shape[1] // 2) > 0:
        values = fold(values[:, : 2 * half].unflatten(1, (2, half)), 1)
    return values


def _pooled(size: int, fold: Fold, rows: Tensor) -> Tensor:
    return torch.cat([part.mean(0).expand_as(part) for part in _whole(fold, rows).split(size)])


def _mean_of_means(size: int, fold: Fold, rows: Tensor) -> Tensor:
    return torch.stack([part.mean(1, True) for part in rows.split(size, 1)]).mean(0) * rows.shape[1]


def _roots_added(size: int, fold: Fold, rows: Tensor) -> Tensor:
    return _whole(fold, fold(_tiled(fold, rows, size), 2).sqrt()) ** 2


def _totals(node: Node, count: int) -> Iterator[tuple[str, Total]]:
    shared = node.args.get("keepdim") or not node.shape  # the result is broadcast to the terms' own threads
    if count & (count - 1) and count < BLOCKS[-1]:
        yield "reduces with a tree over a count that is no power of two, which drops values", _halving
    if shared:
        yield "is never broadcast after its warp's shuffles, so only lane 0 has the whole result", _not_broadcast
    for size in (size for size in BLOCKS if size // 2 < count):
        if size > WARP:
            yield f"has only the first warp's part, in a block of {size} threads", partial(_first_warp, size)
        yield f"has only the first thread's part, in a block of {size} threads", partial(_first_thread, size)
        if shared and size < count:
            yield f"stays within each block of {size} elements", partial(_each_block, size)
            if size > WARP:
                yield f"stays within each warp, in a block of {size} threads", partial(_each_warp, size)
        if node.name in SUMS and size < count and count % size:
            yield f"averages the means of blocks of {size}, though the last is shorter", partial(_mean_of_means, size)
    if node.name in VARIANCES:
        results, what = node.shape.numel(), "features" if node.step == "batch_norm" else "groups"
        for size in (*(size for size in SIZES if size < results), results):
            yield f"sums {size} different {what} together in one reduction", partial(_pooled, size)


def threads(node: Node) -> Iterator[Hypothesis]:
    if (count := count_of(node)) > 1 and node.dtype.is_floating_point:
        for text, total in _totals(node, count):
            yield from _with_total(node, text, total)
    origin, is_root = node.first.origin, node.name in ("sqrt", "rsqrt") or node.args.get("exponent") == 0.5
    if is_root and isinstance(origin, Node) and origin.name == "sum":
        for size in (size for size in BLOCKS if size < count_of(origin)):
            text = f"{{}} takes the root of each block of {size} terms, before their sums are added"
            yield origin.mistake("reduction", text, partial(_reduced, "sum", partial(_roots_added, size)))
    if node.name.startswith("arg"):
        for size in (size for size in BLOCKS if size < count_of(node)):
            text = f"{{}} gives the index within a block of {size}, without the block's offset"
            yield node.mistake("indexing", text, partial(on_result, partial(torch.remainder, other=size)))
            text = f"{{}} gives the number of a block of {size}, and not the index"
            yield node.mistake("indexing", text, partial(on_result, partial(torch.floor_divide, other=size)))


def _opposite(name: str, call: Call) -> Tensor:
    result = leaves(call(-call.first))[0]
    return result if name.startswith("arg") else -result


def counts(node: Node) -> Iterator[Hypothesis]:
    """What is reduced is right, but the start, the divisor or the operation is not."""
    count, extreme = count_of(node), node.name in (*MAXIMA, *MINIMA) or node.name.startswith("max_pool")
    if node.name.startswith("avg_pool"):
        text = "{} does not divide by the count"
        yield node.mistake("reduction", text, lambda call: call(divisor_override=1), is_factor=True)
    elif node.name in SUMS and count > 1:
        text, power = ("takes the mean", -1) if node.name == "sum" else ("does not divide by the count", 1)

        def miscounted(call: Call) -> Tensor:
            return call() * (call.first.numel() / node.shape.numel()) ** power

        yield node.mistake("reduction", f"{{}} {text}", miscounted, is_factor=True)
    elif extreme and len(node.operands) == 1:
        least = node.name in MINIMA
        yield node.mistake(
            "operation", f"{{}} takes the {'maximum' if least else 'minimum'}", partial(_opposite, node.name)
        )
        bound, right = ("max", "inf") if least else ("min", "-inf")
        text = f"{{}} starts from 0, and not from {right}"
        yield node.mistake("reduction", text, lambda call: call(call.first.clamp(**{bound: 0})))


def _scaled_total(factor: float, fold: Fold, rows: Tensor) -> Tensor:
    return _whole(fold, rows) * factor


def _other_counts(node: Node) -> list[int]:
    """Only some of a reduction's sizes, or its count with the padding."""
    count, shape = count_of(node), node.first.shape
    sizes = [shape[dim] for dim in dims_of(node.args.get("dim"), len(shape))]
    return sorted({count, *sizes, *(count // size for size in sizes), *padded_counts(count)[:4]} - {1})


def divisors(node: Node) -> Iterator[Hypothesis]:
    origin, right, text = node.first.origin, node.args.get("other"), "divides by {:,}, and not by {:,}"
    if node.name in ("mean", *VARIANCES) and (count := count_of(node)) > 1:
        for divisor in (divisor for divisor in _other_counts(node) if divisor != count):
            mistakes = _with_total(node, text.format(divisor, count), partial(_scaled_total, count / divisor))
            yield from (replace(mistake, is_factor=True) for mistake in mistakes)
    if node.name == "div" and isinstance(right, int) and isinstance(origin, Node) and count_of(origin) > 1:
        for divisor in _other_counts(origin):
            yield node.mistake("reduction", f"{{}} {text.format(divisor, right)}", given(other=divisor), is_factor=True)


def _neighbours(node: Node, count: int, broadcast: bool, call: Call) -> Any:
    x = call.first
    result = call(x.reshape(-1, count), dim=1 if isinstance(call.args["dim"], int) else [1])
    if broadcast:
        return mapped(lambda rows: rows.view(len(rows), -1).expand(-1, count).reshape(x.shape), result)
    return mapped(lambda rows: rows.reshape(node.shape), result)


def axes(node: Node) -> Iterator[Hypothesis]:
    dim, rank = node.args.get("dim"), len(node.first.shape)
    if node.is_view or dim is None or len(node.operands) != 1 or not rank:
        return
    right = dims_of(dim, rank)
    others = [] if node.inner and len(right) == 1 else [[other] for other in range(rank)]
    if not isinstance(dim, int):
        others += [sorted({*right} ^ {other}) for other in range(rank)] + [list(range(rank))]
    for dims in dict.fromkeys(tuple(dims) for dims in others if dims and dims != right):
        text = f"{{}} runs along dimension{'s' * (len(dims) > 1)} {', '.join(map(str, dims))}"
        yield node.mistake("indexing", text, given(dim=dims[0] if isinstance(dim, int) else list(dims)))
    if right[0] != rank - len(right):
        count = math.prod(node.first.shape[dim] for dim in right)
        text = f"{{}} takes {count:,} neighbours in memory, as if its dimension were the last"
        for broadcast in (False, True) if node.args.get("keepdim") else (False,):  # to the terms' own places
            yield node.mistake("indexing", text, partial(_neighbours, node, count, broadcast))
