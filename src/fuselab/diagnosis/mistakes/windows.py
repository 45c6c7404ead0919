"""Convolutions and pools whose windows lie elsewhere, or that treat an edge or a group wrongly.

PyTorch's decompositions do not open them, but their arguments have the same names.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import pad

from fuselab.diagnosis import Change, Hypothesis, Kind
from fuselab.diagnosis.mistakes.changes import given, on_argument, strided, without_bias
from fuselab.diagnosis.operators import Call
from fuselab.diagnosis.outline import Node
from fuselab.pytorch.tensors import leaves

Changes = Iterator[tuple[Kind, str, Change]]
EDGES = {
    "replicate": "clamps its index at the edge, and so pads with the nearest value",
    "reflect": "pads with a reflection of its input",
    "circular": "wraps its index around at the edge, and so pads with the other side",
}
TILES = (8, 16, 32, 64, 128, 256)


def _axes(node: Node) -> int:
    return len(node.shape) - 2 if node.name == "convolution" else int(node.name.split("pool")[1][0])


def each_axis(node: Node, key: str, call: Call | None = None) -> list[int]:
    """A pool's stride is its window's size unless it is given."""
    args = (call or node).args
    if key == "kernel_size" and "weight" in args:
        return list(args["weight"].shape[2:])
    values = args.get(key) or (args["kernel_size"] if key == "stride" else [1])
    return list(values) * (_axes(node) // len(values))


def _empty(node: Node) -> float:
    return -math.inf if node.name.startswith("max") else 0.0


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], mode: str = "constant", value: float = 0) -> Tensor:
    sides = [n for both in zip(before[::-1], after[::-1], strict=True) for n in both]
    return pad(x, sides, mode, value if mode == "constant" else None)


def _fitted(node: Node, change: Change, call: Call) -> Tensor:
    """A kernel computes as many results as the model has, from the first on, and adds the bias to them all."""
    call, bias = without_bias(call) if node.name == "convolution" else (call, 0.0)
    result = leaves(change(call))[0]
    missing = [want - have for want, have in zip(node.shape, result.shape, strict=True)]
    return _padded(result, [0] * len(missing), missing) + bias


def _window(node: Node, call: Call, *, mode: str = "constant", value: float | None = None, **changed: Any) -> Any:
    """Pads by hand, at the end as far as the model's last window needs."""
    keys = "padding", "stride", "dilation", "kernel_size"
    before, *steps = (list(changed.get(key) or each_axis(node, key, call)) for key in keys)
    sizes = zip(node.shape[-len(before) :], call.first.shape[-len(before) :], before, *steps, strict=True)
    after = [max(0, (out - 1) * s + (k - 1) * d + 1 - size - p) for out, size, p, s, d, k in sizes]
    x = _padded(call.first, before, after, mode, _empty(node) if value is None else value)
    return call(x, **changed | {"padding": [0] * len(before), "stride": steps[0]})


def _scattered(call: Call, **changed: Any) -> Tensor:
    """Of a transposed convolution. Its padding is cut from the start alone, so that the end serves a longer output."""
    widths = (call.args | changed)["padding"]
    none = [0] * len(widths)
    return _padded(call(**changed | {"padding": none, "output_padding": none}), [-n for n in widths], none)


def _unchecked(node: Node, axes: int, call: Call) -> Any:
    """Along the last `axes` axes the padding is whatever lies beside the input in memory."""
    x, widths = call.first.contiguous(), each_axis(node, "padding", call)
    read = [0] * (x.dim() - axes) + widths[-axes:]
    start = -sum(width * stride for width, stride in zip(read, x.stride(), strict=True))
    shape = [size + 2 * width for size, width in zip(x.shape, read, strict=True)]
    return call(strided(shape, x.stride(), x, start), padding=widths[:-axes] + [0] * axes)


def _without_halo(node: Node, size: int, call: Call) -> Tensor:
    """Tiles whose numbers have the same parity share no input, so one call serves all of them."""
    x, strides, axes = call.first, each_axis(node, "stride"), _axes(node)

    def tiles(parities: Sequence[int], shape: Sequence[int], steps: Sequence[int]) -> Tensor:
        places = torch.meshgrid([torch.arange(n, device=x.device) for n in shape[-axes:]], indexing="ij")
        each = zip(places, steps, parities, strict=True)
        return torch.stack([place * step // size % 2 == parity for place, step, parity in each]).all(0)

    result = x.new_zeros(node.shape)
    for parities in itertools.product((0, 1), repeat=axes):
        part = leaves(call(x.where(tiles(parities, x.shape, [1] * axes), _empty(node))))[0]
        result = part.where(tiles(parities, node.shape, strides), result)
    return result


def _edges(node: Node) -> Changes:
    widths, axes, window = each_axis(node, "padding"), _axes(node), partial(_window, node)
    if any(widths):
        yield from (("boundary", text, partial(window, mode=mode)) for mode, text in EDGES.items())
        if _empty(node):
            yield "boundary", "pads with 0, and not with -inf", partial(window, value=0.0)
        for count, which in {axes: "its indices", 1: "the index along the last axis"}.items():
            text = f"does not check the bounds of {which}, and so pads with the neighbouring rows"
            yield "boundary", text, partial(_unchecked, node, count)
        if (counted := node.args.get("count_include_pad")) is not None:
            text = f"{'does not count' if counted else 'counts'} the padding in its divisor"
            yield "boundary", text, given(count_include_pad=not counted)
    starts = {
        "starts its windows one place late": [width - 1 for width in widths],
        "starts its windows one place early": [width + 1 for width in widths],
        "centres its windows, as if its padding were half a window": [k // 2 for k in each_axis(node, "kernel_size")],
        "multiplies its padding by the dilation": _times(widths, each_axis(node, "dilation")),
        "subtracts its padding before it multiplies by the stride": _times(widths, each_axis(node, "stride")),
        "adds its padding to the index, and does not subtract it": [-width for width in widths],
        "does not subtract its padding from the index": [0] * axes,
    }
    for before, text in {tuple(before): text for text, before in starts.items() if before != widths}.items():
        yield "boundary", text, partial(window, padding=before)
    for size in TILES:
        if max(each_axis(node, "kernel_size")) <= size < max(node.first.shape[-axes:]):
            yield "boundary", f"loads no halo around its input tiles of {size}", partial(_without_halo, node, size)


def _times(a: Sequence[int], b: Sequence[int]) -> list[int]:
    return [one * other for one, other in zip(a, b, strict=True)]


def _resized(node: Node, steps: Sequence[int], call: Call) -> Any:
    """Each axis of the window gains that many taps at its end. An average keeps its divisor."""
    sizes = each_axis(node, "kernel_size", call)
    if "weight" in call.args:
        return call(
            weight=_padded(_padded(call.args["weight"], [0] * len(steps), steps), [0] * len(steps), [-n for n in steps])
        )
    if node.name.startswith("avg"):
        call = Call(call.function, call.args | {"divisor_override": math.prod(sizes)}, call.kept)
    changed: dict[str, Any] = {
        "kernel_size": [k + n for k, n in zip(sizes, steps, strict=True)],
        "stride": each_axis(node, "stride", call),
    }
    return _window(node, call, **changed) if max(steps) > 0 else call(**changed)


def _taps(node: Node) -> Changes:
    sizes = each_axis(node, "kernel_size")
    long = [axis for axis, size in enumerate(sizes) if size > 1]
    places = {(axis,): f" along spatial axis {axis}" for axis in long} | ({tuple(long): ""} if long else {})
    for axes, where in places.items():
        steps = [-(axis in axes) for axis in range(len(sizes))]
        yield "boundary", f"leaves out the last tap of its window{where}", partial(_resized, node, steps)
    if node.name != "convolution":
        yield "boundary", "takes one tap too many along each axis", partial(_resized, node, [1] * len(sizes))
        other = "avg" if _empty(node) else "max"
        pool = getattr(functional, f"{other}_pool{len(sizes)}d")
        arguments = sizes, each_axis(node, "stride"), each_axis(node, "padding")
        text = f"takes the {'mean' if _empty(node) else 'maximum'} of each window"
        yield "operation", text, lambda call: pool(call.first, *arguments)


def _steps(node: Node) -> Changes:
    def by(**changed: Any) -> Change:
        return partial(_scattered, **changed) if node.args.get("transposed") else partial(_window, node, **changed)

    right = {key: each_axis(node, key) for key in ("dilation", "stride", "padding") if key in node.args}
    for key, values in right.items():
        if key != "padding" and max(values) > 1:
            ones = {key: [1] * len(values)}
            yield "indexing", f"ignores its {key}", by(**ones) if node.args.get("transposed") else given(**ones)
        if len(set(values)) > 1:
            yield "indexing", f"has the {key}s of its axes swapped", by(**{key: values[::-1]})
            for value in dict.fromkeys(values):
                yield "indexing", f"has the {key} {value} along every axis", by(**{key: [value] * len(values)})
    if right.get("dilation", right["stride"]) != right["stride"]:
        yield "indexing", "has its stride and dilation swapped", by(stride=right["dilation"], dilation=right["stride"])
    if node.name != "convolution" and (sizes := each_axis(node, "kernel_size")) != right["stride"]:
        yield "indexing", "moves by the size of its window, and not by its stride", by(stride=sizes)


def _undivided(node: Node, call: Call) -> Any:
    x, strides = call.first, each_axis(node, "stride")
    for axis, stride in enumerate(strides, 2):
        x = x.repeat_interleave(stride, axis)
    return call(x, stride=[1] * len(strides), output_padding=[0] * len(strides))


def _of_a_transposed(node: Node) -> Changes:
    widths = each_axis(node, "padding")
    reaches = _times([size - 1 for size in each_axis(node, "kernel_size")], each_axis(node, "dilation"))
    starts = {
        "writes its results one place early": [width + 1 for width in widths],
        "writes its results one place late": [width - 1 for width in widths],
        "pads as an ordinary convolution does": [reach - width for reach, width in zip(reaches, widths, strict=True)],
        "shifts its results by output_padding": [
            p - n for p, n in zip(widths, each_axis(node, "output_padding"), strict=True)
        ],
        "adds its padding to the output's index, and does not subtract it": [-width for width in widths],
        "ignores its padding": [0] * len(widths),
    }
    for before, text in {tuple(before): text for text, before in starts.items() if before != widths}.items():
        yield "boundary", text, partial(_scattered, padding=before)
    if max(each_axis(node, "stride")) > 1:
        text = "divides by its stride without a test for a remainder, so taps between the inputs count too"
        yield "indexing", text, partial(_undivided, node)


def _first_group(dim: int, groups: int, x: Tensor) -> Tensor:
    return torch.cat([x.chunk(groups, dim)[0]] * groups, dim)


def _groups_in_turn(groups: int, call: Call) -> Tensor:
    weight = call.args["weight"]
    order = torch.arange(len(weight), device=weight.device).view(-1, groups).T.flatten()
    return call(weight=weight[order])[:, order.argsort()]


def _groups(node: Node) -> Changes:
    if (groups := node.args.get("groups", 1)) == 1:
        return
    for key, dim, what in (("input", 1, "input channels"), ("weight", 0, "filters")):
        change = partial(on_argument, key, partial(_first_group, dim, groups))
        yield "indexing", f"reads the first group's {what} for every group", change
    if not node.args["transposed"]:
        text = "takes an output channel's group as its index modulo the number of groups"
        yield "indexing", text, partial(_groups_in_turn, groups)


def _keep_call(node: Node, call: Call) -> Any:
    call.kept[node, "call"] = call
    return call()


def _with_computed_halo(chain: Sequence[Node], widths: Sequence[int], call: Call) -> Any:
    first, *rest = (call.kept[node, "call"] for node in chain)
    own = zip(each_axis(chain[0], "padding"), _times(widths, each_axis(chain[0], "stride")), strict=True)
    x = first(padding=[one + other for one, other in own])
    for step in rest:
        x = leaves(step.again(x))[0]
    return call(x, padding=[0] * len(widths))


def _fused_halo(node: Node) -> Iterator[Hypothesis]:
    """Of a convolution that is fused with an earlier one, through elementwise steps."""
    chain: list[Node] = []
    origin, widths = node.first.origin, each_axis(node, "padding")
    while isinstance(origin, Node) and origin.name != "convolution" and origin.shape == origin.first.shape:
        chain, origin = [origin, *chain], origin.first.origin
    if any(widths) and isinstance(origin, Node) and origin.name == "convolution" and _axes(origin) == _axes(node):
        changes = node.changed(partial(_with_computed_halo, [origin, *chain], widths))
        for step in (origin, *chain):
            changes |= step.changed(partial(_keep_call, step))
        text = "{} pads with what the convolution before it gives outside the image, and not with 0"
        yield Hypothesis("boundary", text, changes)


def windows(node: Node) -> Iterator[Hypothesis]:
    if not {"stride", "padding", "self" if "pool" in node.name else "transposed"} <= node.args.keys():
        return
    for rule in (_of_a_transposed if node.args.get("transposed") else _edges, _steps, _groups, _taps):
        for kind, text, change in rule(node):
            yield node.mistake(kind, f"{{}} {text}", partial(_fitted, node, change))
    if node.name == "convolution" and not node.args["transposed"]:
        yield from _fused_halo(node)
