"""Convolutions whose loops are those of another operator, or that confuse their input's sizes with their output's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fuselab.diagnosis import Hypothesis
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.mistakes.changes import first_values, without_bias
from fuselab.diagnosis.mistakes.windows import each_axis, padded
from fuselab.diagnosis.operators import Call
from fuselab.judge.passes import Results

MOST_ENLARGED = 8  # times its size; a result that a mistake makes larger still may not fit in memory


def _gathered(call: Call, sizes: Sequence[int], before: Sequence[int]) -> Tensor:
    """Makes an ordinary convolution with results of those sizes. Its windows start `before` ahead of the input."""
    strides, dilations = call.args["stride"], call.args["dilation"]
    each = zip(sizes, call.first.shape[2:], before, strides, dilations, call.args["weight"].shape[2:], strict=True)
    after, unreached = [], []
    for outputs, inputs, width, stride, dilation, taps in each:
        reached = min(outputs, math.ceil((inputs + width) / stride))  # the later windows lie wholly past the input
        after.append((reached - 1) * stride + (taps - 1) * dilation + 1 - inputs - width)
        unreached.append(outputs - reached)
    none = [0] * len(sizes)
    unbiased, bias = without_bias(call)
    return padded(unbiased(padded(call.first, before, after), padding=none), none, unreached) + bias


def _as_large_as_the_input(before: Sequence[int], call: Call) -> Tensor:
    return _gathered(call, call.first.shape[2:], before)


def _split_by_input_sizes(node: Node, before: Sequence[int], call: Call) -> Tensor:
    return first_values(node.shape, _as_large_as_the_input(before, call))


def _outputs_cut(shape: torch.Size, results: Results) -> None:
    """Keeps as many of each output's values as the model has, if the larger size has lasted to the end."""
    for name, values in results.items():
        if name.is_output and values.numel() > shape.numel():
            results[name] = first_values(shape, values)


def _read_with_output_sizes(node: Node, call: Call) -> Tensor:
    x = first_values((*call.first.shape[:2], *node.shape[2:]), call.first)
    return _gathered(call.with_arguments(input=x), node.shape[2:], each_axis(node, "padding", call))


def sizes(output: torch.Size, node: Node) -> Iterator[Hypothesis]:
    """Yields a convolution that has one set of sizes for its input and its result. `output` is the model's shape."""
    if node.name != "convolution" or node.args["transposed"]:
        return
    if not 1 < node.first.shape[2:].numel() / node.shape[2:].numel() <= MOST_ENLARGED:
        return
    text = "{} indexes its input with the sizes of its result"
    yield node.mistake("indexing", text, partial(_read_with_output_sizes, node))
    widths = each_axis(node, "padding")
    halves = [size // 2 for size in each_axis(node, "kernel_size")]
    starts = {"": widths}
    if halves != widths:
        starts[", and centres its windows"] = halves
    for also, before in starts.items():
        text = f"{{}} splits the flat index of its result by the sizes of its input{also}"
        yield node.mistake("indexing", text, partial(_split_by_input_sizes, node, before))
        text = f"{{}} gives the steps after it a result with the sizes of its input{also}"
        larger = node.mistake("indexing", text, partial(_as_large_as_the_input, before))
        yield replace(larger, after=partial(_outputs_cut, output))


def _as_ordinary(node: Node, strides: Sequence[int], call: Call) -> Tensor:
    """Computes a transposed convolution by the loops of an ordinary one."""
    ordinary = call.with_arguments(
        weight=call.args["weight"].transpose(0, 1),
        stride=strides,
        transposed=False,
        output_padding=[0] * len(strides),
    )
    return _gathered(ordinary, node.shape[2:], each_axis(node, "padding", call))


def _own_channel_alone(call: Call) -> Tensor:
    """Makes the call with each output channel reading only the input channel of its own index."""
    weight = call.args["weight"]
    inputs = call.first.shape[1]
    rows, columns = (torch.arange(size, device=weight.device) % inputs for size in weight.shape[:2])
    is_own = rows[:, None] == columns
    return call(weight=weight * is_own.view(*is_own.shape, *[1] * (weight.dim() - 2)))


def _never_reset(dim: int, call: Call) -> Tensor:
    unbiased, bias = without_bias(call)
    return unbiased().cumsum(dim) + bias


def loops(node: Node) -> Iterator[Hypothesis]:
    """Yields a convolution that lacks a loop, keeps its sum across one, or has those of the other kind."""
    if node.name != "convolution":
        return
    for dim, what in enumerate(("sample", "output channel")):
        text = f"{{}} does not reset its sum from one {what} to the next"
        yield node.mistake("reduction", text, partial(_never_reset, dim))
    if node.args["groups"] > 1:
        return
    text = "{} has no loop over its input channels, and reads only the one with the output channel's index"
    yield node.mistake("reduction", text, _own_channel_alone)
    if not node.args["transposed"]:
        return
    strides = each_axis(node, "stride")
    text = "{} gathers its inputs as an ordinary convolution does"
    yield node.mistake("indexing", text, partial(_as_ordinary, node, strides))
    if max(strides) > 1:
        yield node.mistake("indexing", f"{text}, with no stride", partial(_as_ordinary, node, [1] * len(strides)))
