"""Sums, maxima and products of matrices that miss terms, divide by another count, or run along another axis."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.mistakes.changes import first_values, given
from fuselab.diagnosis.mistakes.folding import (
    BLOCKS,
    IDENTITIES,
    MAXIMA,
    MINIMA,
    SIZES,
    TILES,
    VARIANCES,
    Fold,
    count_of,
    dims_of,
    fold_of,
    padded_counts,
    whole,
    with_total,
)
from fuselab.diagnosis.mistakes.precision import FACTORS
from fuselab.diagnosis.operators import Call
from fuselab.pytorch.tensors import leaves, mapped

MOST_PADDED_COUNTS = 4  # that are tried as divisors


def _either(sizes: Iterable[int]) -> str:
    """Lists the sizes of a tile that have one effect, since the result cannot show which of them a kernel has."""
    *others, last = map(str, sizes)
    return f"{', '.join(others)} or {last}" if others else last


def _ranges(count: int, noun: str, *, tiled: bool) -> dict[tuple[int, int], str]:
    """Describes the ranges of terms that a loop with a wrong bound takes, by their starts and stops.

    Where two mistakes take the same range, the later text is kept.
    """
    if count < 2:
        return {}
    its_terms = f"its {count:,} {noun}"
    smaller = [size for size in SIZES if size < count]
    found = {(1, count): f"leaves out the first of {its_terms}"}
    for tile in smaller:
        found[0, tile] = f"covers only the first {tile:,} of {its_terms}"
        sizes = _either(size for size in smaller if (count - 1) % size == (count - 1) % tile)
        last_start = (count - 1) // tile * tile
        found[last_start, count] = (
            f"keeps only the last tile of {sizes} of {its_terms}, and overwrites the earlier ones"
        )
    for tile in smaller:
        rest = count % tile
        # A plain reduction that stops at a block's size is likelier to have one block and no loop.
        if 2 * tile < count and rest and (tiled or count - rest not in BLOCKS):
            sizes = _either(size for size in smaller if count % size == rest)
            found[0, count - rest] = f"takes only whole tiles of {sizes}, and drops the last {rest} of {its_terms}"
    for tile in TILES:
        if 2 * tile < count and count % tile == 0:
            found.setdefault((0, count - tile), f"leaves out the last tile of {tile} of {its_terms}")
    found[0, 1] = f"takes only the first of {its_terms}"
    found[count - 1, count] = f"keeps only the last of {its_terms}, and overwrites the earlier ones"
    found[0, count - 1] = f"leaves out the last term of its {count:,}"
    return found


def _masked(key: str, dims: Sequence[int], start: int, stop: int, call: Call, *, identity: float) -> Any:
    """Makes the call with only that range of an argument's terms along `dims`. The others become `identity`."""
    x = call.args[key]
    shape = [size if dim in dims else 1 for dim, size in enumerate(x.shape)]
    places = torch.arange(math.prod(shape), device=x.device).view(shape)
    return call(**{key: x.masked_fill((places < start) | (places >= stop), identity)})


def _some_terms(start: int, stop: int, fold: Fold, rows: Tensor) -> Tensor:
    return whole(fold, rows[:, start:stop])


def terms(node: Node) -> Iterator[Hypothesis]:
    """Yields a reduction or a product that takes only a range of its terms."""
    if node.name == "convolution":
        key, dims = "input", [1]
    elif node.name in FACTORS:
        key = FACTORS[node.name][0]
        dims = [len(node.args[key].shape) - 1]
    elif count_of(node) > 1:
        key = "self"
        dims = dims_of(node.args.get("dim"), len(node.first.shape))
    else:
        return
    count = math.prod(node.args[key].shape[dim] for dim in dims)
    noun = "input channels" if node.name == "convolution" else "terms"
    for (start, stop), text in _ranges(count, noun, tiled=node.name in FACTORS).items():
        if node.name in VARIANCES:
            yield from with_total(node, text, partial(_some_terms, start, stop))
        else:
            change = partial(_masked, key, dims, start, stop, identity=IDENTITIES[fold_of(node.name)])
            yield node.mistake("reduction", f"{{}} {text}", change)


def _opposite(name: str, call: Call) -> Tensor:
    """Takes the minimum for a maximum, or the other way round."""
    result = leaves(call(-call.first))[0]
    return result if name.startswith("arg") else -result


def _of_an_extreme(node: Node) -> Iterator[Hypothesis]:
    if node.name in MINIMA:
        opposite, right_start, bound = "maximum", "inf", "max"
    else:
        opposite, right_start, bound = "minimum", "-inf", "min"
    yield node.mistake("operation", f"{{}} takes the {opposite}", partial(_opposite, node.name))
    text = f"{{}} starts from 0, and not from {right_start}"
    yield node.mistake("reduction", text, lambda call: call(call.first.clamp(**{bound: 0})))


def _times_count(node: Node, call: Call, *, power: int) -> Tensor:
    return call() * (call.first.numel() / node.shape.numel()) ** power


def counts(node: Node) -> Iterator[Hypothesis]:
    """Yields reductions of the right terms that have the wrong start, divisor or operation."""
    undivided = "{} does not divide by the count"
    is_extreme = node.name in (*MAXIMA, *MINIMA) or node.name.startswith("max_pool")
    if node.name.startswith("avg_pool"):
        yield node.mistake("reduction", undivided, given(divisor_override=1), is_factor=True)
    elif node.name == "mean" and count_of(node) > 1:
        yield node.mistake("reduction", undivided, partial(_times_count, node, power=1), is_factor=True)
    elif node.name == "sum" and count_of(node) > 1:
        yield node.mistake("reduction", "{} takes the mean", partial(_times_count, node, power=-1), is_factor=True)
    elif is_extreme and len(node.operands) == 1:
        yield from _of_an_extreme(node)


def skipped(node: Node) -> Iterator[Hypothesis]:
    """Yields a reduction or a pool that is left out, in a kernel whose grid still has the size of its result."""
    reduces = count_of(node) > 1 or node.name == "logsumexp" or "pool" in node.name
    if reduces and not node.inner and node.computes_real_values and 1 < node.shape.numel() < node.first.shape.numel():
        text = "the step {} is left out, and the first values in memory stand for its results"
        yield node.mistake("omission", text, lambda call: first_values(node.shape, call.first))


def _scaled_total(factor: float, fold: Fold, rows: Tensor) -> Tensor:
    return whole(fold, rows) * factor


def _other_counts(node: Node) -> list[int]:
    """Lists what a reduction might divide by: its count, the product of only some of its sizes, or a padded count."""
    count = count_of(node)
    shape = node.first.shape
    sizes = [shape[dim] for dim in dims_of(node.args.get("dim"), len(shape))]
    padded = padded_counts(count)[:MOST_PADDED_COUNTS]
    return sorted({count, *sizes, *(count // size for size in sizes), *padded} - {1})


def divisors(node: Node) -> Iterator[Hypothesis]:
    """Yields a mean, a variance or the division of a sum with another count."""
    text = "divides by {:,}, and not by {:,}"
    count = count_of(node)
    if node.name in ("mean", *VARIANCES) and count > 1:
        for divisor in _other_counts(node):
            if divisor != count:
                mistakes = with_total(node, text.format(divisor, count), partial(_scaled_total, count / divisor))
                yield from (replace(mistake, is_factor=True) for mistake in mistakes)
    origin = node.first.origin
    right = node.args.get("other")
    if node.name == "div" and isinstance(right, int) and isinstance(origin, Node) and count_of(origin) > 1:
        for divisor in _other_counts(origin):
            yield node.mistake("reduction", f"{{}} {text.format(divisor, right)}", given(other=divisor), is_factor=True)


def _neighbours(node: Node, count: int, call: Call, *, broadcast: bool) -> Any:
    """Reduces each `count` neighbours in memory. With `broadcast` each result goes to its terms' own places."""
    x = call.first
    result = call(x.reshape(-1, count), dim=1 if isinstance(call.args["dim"], int) else [1])
    if broadcast:
        return mapped(lambda rows: rows.view(len(rows), -1).expand(-1, count).reshape(x.shape), result)
    return mapped(lambda rows: rows.reshape(node.shape), result)


def _other_axes(node: Node, right: list[int]) -> list[tuple[int, ...]]:
    """Lists each single dimension and, if the operator takes several, one more or fewer and all from any one on."""
    every = list(range(len(node.first.shape)))
    others = []
    if not node.inner or len(right) > 1:  # otherwise its outer operator has the same mistake
        others += [[dim] for dim in every]
    if not isinstance(node.args["dim"], int):
        others += [sorted({*right} ^ {dim}) for dim in every]
        others += [every[first:] for first in every]
    return list(dict.fromkeys(tuple(dims) for dims in others if dims and dims != right))


def axes(node: Node) -> Iterator[Hypothesis]:
    """Yields an operator that runs along other dimensions, or that takes its own to be the last in memory."""
    dim = node.args.get("dim")
    shape = node.first.shape
    if node.is_view or dim is None or len(node.operands) != 1 or not shape:
        return
    right = dims_of(dim, len(shape))
    for dims in _other_axes(node, right):
        noun = "dimensions" if len(dims) > 1 else "dimension"
        text = f"{{}} runs along {noun} {', '.join(map(str, dims))}"
        yield node.mistake("indexing", text, given(dim=dims[0] if isinstance(dim, int) else list(dims)))
    are_last = right[0] == len(shape) - len(right)
    if not are_last:
        count = math.prod(shape[one] for one in right)
        text = f"{{}} takes {count:,} neighbours in memory, as if its dimension were the last"
        yield node.mistake("indexing", text, partial(_neighbours, node, count, broadcast=False))
        if node.args.get("keepdim"):
            yield node.mistake("indexing", text, partial(_neighbours, node, count, broadcast=True))
