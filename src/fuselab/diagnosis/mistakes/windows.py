"""Convolutions and pools whose windows lie elsewhere, or that treat an edge or a group wrongly.

PyTorch's decompositions do not open them, but their arguments have the same names.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import pad

from fuselab.diagnosis import Change, Hypothesis, Kind
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.mistakes.changes import given, on_argument, strided, without_bias
from fuselab.diagnosis.operators import Call
from fuselab.pytorch.tensors import leaves

Changes = Iterator[tuple[Kind, str, Change]]  # each with a predicate, as in "ignores its stride"
EDGES = {  # by the mode of `pad` that has the same effect
    "replicate": "clamps its index at the edge, and so pads with the nearest value",
    "reflect": "pads with a reflection of its input",
    "circular": "wraps its index around at the edge, and so pads with the other side",
}
TILES = (8, 16, 32, 64, 128, 256)


def _spatial_axes(node: Node) -> int:
    """Counts the axes that the window moves along. A pool has that in its name, as in max_pool2d."""
    if node.name == "convolution":
        return len(node.shape) - 2
    return int(node.name.partition("pool")[2][0])


def each_axis(node: Node, key: str, call: Call | None = None) -> list[int]:
    """Gives an argument such as `stride` for each spatial axis, as the node has it or else that call."""
    args = (call or node).args
    if key == "kernel_size" and "weight" in args:
        return list(args["weight"].shape[2:])
    default = args.get("kernel_size") if key == "stride" else [1]  # a pool's stride is its window's size
    values: Any = args.get(key) or default
    return list(values) * (_spatial_axes(node) // len(values))


def _takes_maximum(node: Node) -> bool:
    return node.name.startswith("max")


def _padding_value(node: Node) -> float:
    return -math.inf if _takes_maximum(node) else 0.0


def padded(x: Tensor, before: Sequence[int], after: Sequence[int], mode: str = "constant", value: float = 0) -> Tensor:
    """Pads the last axes by those widths. A negative width cuts values off."""
    sides = [n for both in zip(before[::-1], after[::-1], strict=True) for n in both]
    return pad(x, sides, mode, value if mode == "constant" else None)


def _in_model_shape(node: Node, change: Change, call: Call) -> Tensor:
    """Cuts or pads a changed result to the model's shape, and adds the bias to all of it, as a kernel would."""
    call, bias = without_bias(call) if node.name == "convolution" else (call, 0.0)
    result = leaves(change(call))[0]
    missing = [want - have for want, have in zip(node.shape, result.shape, strict=True)]
    return padded(result, [0] * len(missing), missing) + bias


def _window(node: Node, call: Call, *, mode: str = "constant", value: float | None = None, **changed: Any) -> Any:
    """Makes the call with changed arguments on an input that is padded here, as far as the last window needs."""
    keys = "padding", "stride", "dilation", "kernel_size"
    before, strides, dilations, sizes = (list(changed.get(key) or each_axis(node, key, call)) for key in keys)
    axes = len(before)
    each = zip(node.shape[-axes:], call.first.shape[-axes:], before, strides, dilations, sizes, strict=True)
    after = []
    for outputs, inputs, width, stride, dilation, size in each:
        reach = (outputs - 1) * stride + (size - 1) * dilation + 1
        after.append(max(0, reach - inputs - width))
    x = padded(call.first, before, after, mode, _padding_value(node) if value is None else value)
    return call(x, **changed | {"padding": [0] * axes, "stride": strides})


def _scattered(call: Call, **changed: Any) -> Tensor:
    """Makes a transposed convolution whose padding is cut from the start alone, so the end serves a longer output."""
    widths = (call.args | changed)["padding"]
    none = [0] * len(widths)
    return padded(call(**changed | {"padding": none, "output_padding": none}), [-n for n in widths], none)


def _unchecked(node: Node, axes: int, call: Call) -> Any:
    """Makes the call with whatever lies beside the input in memory for padding, along the last `axes` axes."""
    x = call.first.contiguous()
    widths = each_axis(node, "padding", call)
    read = [0] * (x.dim() - axes) + widths[-axes:]
    start = -sum(width * stride for width, stride in zip(read, x.stride(), strict=True))
    shape = [size + 2 * width for size, width in zip(x.shape, read, strict=True)]
    return call(strided(shape, x.stride(), x, start), padding=widths[:-axes] + [0] * axes)


def _without_halo(node: Node, size: int, call: Call) -> Tensor:
    """Makes the call with each tile of that size seeing only its own inputs.

    Tiles whose numbers have the same parity share no input, so one call serves all of them.
    """
    x = call.first
    strides = each_axis(node, "stride")
    axes = _spatial_axes(node)

    def tiles(parities: Sequence[int], shape: Sequence[int], steps: Sequence[int]) -> Tensor:
        places = torch.meshgrid([torch.arange(n, device=x.device) for n in shape[-axes:]], indexing="ij")
        each = zip(places, steps, parities, strict=True)
        return torch.stack([place * step // size % 2 == parity for place, step, parity in each]).all(0)

    result = x.new_zeros(node.shape)
    for parities in itertools.product((0, 1), repeat=axes):
        part = leaves(call(x.where(tiles(parities, x.shape, [1] * axes), _padding_value(node))))[0]
        result = part.where(tiles(parities, node.shape, strides), result)
    return result


def _wrong_paddings(node: Node) -> Changes:
    """Yields the ways to pad with other values, or to count the padding otherwise."""
    for mode, text in EDGES.items():
        yield "boundary", text, partial(_window, node, mode=mode)
    if _takes_maximum(node):
        yield "boundary", "pads with 0, and not with -inf", partial(_window, node, value=0.0)
    for count, which in {_spatial_axes(node): "its indices", 1: "the index along the last axis"}.items():
        text = f"does not check the bounds of {which}, and so pads with the neighbouring rows"
        yield "boundary", text, partial(_unchecked, node, count)
    counted = node.args.get("count_include_pad")
    if counted is not None:
        text = f"{'does not count' if counted else 'counts'} the padding in its divisor"
        yield "boundary", text, given(count_include_pad=not counted)


def _wrong_ones(paddings: Mapping[str, list[int]], right: list[int]) -> dict[tuple[int, ...], str]:
    """Keeps the paddings that differ from the right one. Where two are the same, the later text is kept."""
    return {tuple(widths): text for text, widths in paddings.items() if widths != right}


def _edges(node: Node) -> Changes:
    """Yields the mistakes at the edges of a pool's or an ordinary convolution's input, and of its tiles."""
    widths = each_axis(node, "padding")
    sizes = each_axis(node, "kernel_size")
    if any(widths):
        yield from _wrong_paddings(node)
    paddings = {
        "starts its windows one place late": [width - 1 for width in widths],
        "starts its windows one place early": [width + 1 for width in widths],
        "centres its windows, as if its padding were half a window": [size // 2 for size in sizes],
        "multiplies its padding by the dilation": _times(widths, each_axis(node, "dilation")),
        "subtracts its padding before it multiplies by the stride": _times(widths, each_axis(node, "stride")),
        "adds its padding to the index, and does not subtract it": [-width for width in widths],
        "does not subtract its padding from the index": [0] * len(widths),
    }
    for padding, text in _wrong_ones(paddings, widths).items():
        yield "boundary", text, partial(_window, node, padding=padding)
    longest_side = max(node.first.shape[-_spatial_axes(node) :])
    for tile in TILES:
        if max(sizes) <= tile < longest_side:
            yield "boundary", f"loads no halo around its input tiles of {tile}", partial(_without_halo, node, tile)


def _times(a: Sequence[int], b: Sequence[int]) -> list[int]:
    return [one * other for one, other in zip(a, b, strict=True)]


def _resized(node: Node, more_taps: Sequence[int], call: Call) -> Any:
    """Makes the call with that many more taps, or fewer, at the end of each axis. An average keeps its divisor."""
    if "weight" in call.args:  # which can only lose taps, and then has zeros for them
        none = [0] * len(more_taps)
        shorter = padded(call.args["weight"], none, more_taps)
        return call(weight=padded(shorter, none, [-taps for taps in more_taps]))
    sizes = each_axis(node, "kernel_size", call)
    if node.name.startswith("avg"):
        call = call.with_arguments(divisor_override=math.prod(sizes))
    changed: dict[str, Any] = {
        "kernel_size": [size + taps for size, taps in zip(sizes, more_taps, strict=True)],
        "stride": each_axis(node, "stride", call),
    }
    return _window(node, call, **changed) if max(more_taps) > 0 else call(**changed)


def _taps(node: Node) -> Changes:
    """Yields windows of another size, and a pool of the other kind."""
    sizes = each_axis(node, "kernel_size")
    long_axes = [axis for axis, size in enumerate(sizes) if size > 1]
    places: dict[tuple[int, ...], str] = {(axis,): f" along spatial axis {axis}" for axis in long_axes}
    if long_axes:
        places[tuple(long_axes)] = ""
    for axes, where in places.items():
        more_taps = [-1 if axis in axes else 0 for axis in range(len(sizes))]
        yield "boundary", f"leaves out the last tap of its window{where}", partial(_resized, node, more_taps)
    if node.name == "convolution":
        return
    yield "boundary", "takes one tap too many along each axis", partial(_resized, node, [1] * len(sizes))
    other, what = ("avg", "mean") if _takes_maximum(node) else ("max", "maximum")
    pool = getattr(functional, f"{other}_pool{len(sizes)}d")
    arguments = sizes, each_axis(node, "stride"), each_axis(node, "padding")
    yield "operation", f"takes the {what} of each window", lambda call: pool(call.first, *arguments)


def _steps(node: Node) -> Changes:
    """Yields a dilation, a stride or a padding that is ignored, or taken for another."""
    is_transposed = node.args.get("transposed")

    def by(**changed: Any) -> Change:
        return partial(_scattered, **changed) if is_transposed else partial(_window, node, **changed)

    right = {key: each_axis(node, key) for key in ("dilation", "stride", "padding") if key in node.args}
    for key, values in right.items():
        if key != "padding" and max(values) > 1:
            ones = {key: [1] * len(values)}
            yield "indexing", f"ignores its {key}", by(**ones) if is_transposed else given(**ones)
        if len(set(values)) > 1:
            yield "indexing", f"has the {key}s of its axes swapped", by(**{key: values[::-1]})
            for value in dict.fromkeys(values):
                yield "indexing", f"has the {key} {value} along every axis", by(**{key: [value] * len(values)})
    if "dilation" in right and right["dilation"] != right["stride"]:
        yield "indexing", "has its stride and dilation swapped", by(stride=right["dilation"], dilation=right["stride"])
    sizes = each_axis(node, "kernel_size")
    if node.name != "convolution" and sizes != right["stride"]:
        yield "indexing", "moves by the size of its window, and not by its stride", by(stride=sizes)


def _undivided(node: Node, call: Call, *, towards_zero: bool = False) -> Any:
    """Makes a transposed convolution in which each input also counts at the places between it and the next.

    With `towards_zero` the first input also counts just before its place, since C rounds a quotient that way.
    """
    x = call.first
    strides = each_axis(node, "stride")
    for axis, stride in enumerate(strides, 2):
        x = x.repeat_interleave(stride, axis)
    early = [stride - 1 if towards_zero else 0 for stride in strides]
    x = padded(x, early, [0] * len(early), "replicate")
    widths = [width + more for width, more in zip(each_axis(node, "padding", call), early, strict=True)]
    return _scattered(call.with_arguments(input=x), stride=[1] * len(strides), padding=widths)


def _of_a_transposed(node: Node) -> Changes:
    """Yields a transposed convolution whose results are shifted, or that has too many taps."""
    widths = each_axis(node, "padding")
    reaches = _times([size - 1 for size in each_axis(node, "kernel_size")], each_axis(node, "dilation"))
    extras = each_axis(node, "output_padding")
    paddings = {
        "writes its results one place early": [width + 1 for width in widths],
        "writes its results one place late": [width - 1 for width in widths],
        "pads as an ordinary convolution does": [reach - width for reach, width in zip(reaches, widths, strict=True)],
        "shifts its results by output_padding": [width - extra for width, extra in zip(widths, extras, strict=True)],
        "adds its padding to the output's index, and does not subtract it": [-width for width in widths],
        "subtracts its padding twice": [2 * width for width in widths],
        "ignores its padding": [0] * len(widths),
    }
    for padding, text in _wrong_ones(paddings, widths).items():
        yield "boundary", text, partial(_scattered, padding=padding)
    if max(each_axis(node, "stride")) > 1:
        text = "divides by its stride without a test for a remainder, so taps between the inputs count too"
        yield "indexing", text, partial(_undivided, node)
        yield "indexing", f"{text}, as do those just before the first", partial(_undivided, node, towards_zero=True)


def _first_group(dim: int, groups: int, x: Tensor) -> Tensor:
    """Repeats the first group's part of a tensor for every group."""
    return torch.cat([x.chunk(groups, dim)[0]] * groups, dim)


def _groups_in_turn(groups: int, call: Call) -> Tensor:
    """Makes a convolution whose output channels take the groups in turn."""
    weight = call.args["weight"]
    order = torch.arange(len(weight), device=weight.device).view(-1, groups).T.flatten()
    return call(weight=weight[order])[:, order.argsort()]


def _groups(node: Node) -> Changes:
    """Yields the mistakes in a grouped convolution's indices."""
    groups = node.args.get("groups", 1)
    if groups == 1:
        return
    for key, dim, what in (("input", 1, "input channels"), ("weight", 0, "filters")):
        change = partial(on_argument, key, partial(_first_group, dim, groups))
        yield "indexing", f"reads the first group's {what} for every group", change
    if not node.args["transposed"]:
        text = "takes an output channel's group as its index modulo the number of groups"
        yield "indexing", text, partial(_groups_in_turn, groups)


def _keep_call(node: Node, call: Call) -> Any:
    """Makes the call, and keeps it for `_with_computed_halo`."""
    call.kept[node, "call"] = call
    return call()


def _with_computed_halo(chain: Sequence[Node], widths: Sequence[int], call: Call) -> Any:
    """Makes the call without padding, on what the chain of steps before it gives for a larger image."""
    first, *rest = (call.kept[node, "call"] for node in chain)
    own = zip(each_axis(chain[0], "padding"), _times(widths, each_axis(chain[0], "stride")), strict=True)
    x = first(padding=[one + other for one, other in own])
    for step in rest:
        x = leaves(step.again(x))[0]
    return call(x, padding=[0] * len(widths))


def _fused_halo(node: Node) -> Iterator[Hypothesis]:
    """Yields a convolution that is fused with an earlier one, through elementwise steps, and so gets a wrong halo."""
    chain: list[Node] = []
    origin = node.first.origin
    widths = each_axis(node, "padding")
    while isinstance(origin, Node) and origin.name != "convolution" and origin.shape == origin.first.shape:
        chain.insert(0, origin)
        origin = origin.first.origin
    if (
        any(widths)
        and isinstance(origin, Node)
        and origin.name == "convolution"
        and _spatial_axes(origin) == _spatial_axes(node)
    ):
        changes = node.changed(partial(_with_computed_halo, [origin, *chain], widths))
        for step in (origin, *chain):
            changes |= step.changed(partial(_keep_call, step))
        text = "{} pads with what the convolution before it gives outside the image, and not with 0"
        yield Hypothesis("boundary", text, changes)


def windows(node: Node) -> Iterator[Hypothesis]:
    """Yields the mistakes in a convolution or a pool."""
    needed = {"stride", "padding", "self" if "pool" in node.name else "transposed"}
    if not needed <= node.args.keys():
        return
    is_transposed = node.args.get("transposed")
    for rule in (_of_a_transposed if is_transposed else _edges, _steps, _groups, _taps):
        for kind, text, change in rule(node):
            yield node.mistake(kind, f"{{}} {text}", partial(_in_model_shape, node, change))
    if node.name == "convolution" and not is_transposed:
        yield from _fused_halo(node)
