"""Mistakes in the loop of an RNN, an LSTM or a GRU. Those within one time step are found in its operators."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fuselab.diagnosis import Hypothesis, Kind
from fuselab.pytorch import private

State = tuple[Tensor, Tensor]  # the hidden state and the cell state, which only an LSTM uses
GATES = {"LSTM": "ifgo", "GRU": "rzn"}  # in PyTorch's order


class Slip(Enum):
    """A mistake in the loop: its kind, its text, and the layers that can have it."""

    FROZEN = "recurrence", "never updates its hidden state, so each step reads the initial one", "any"
    FROZEN_BOTH = "recurrence", "never updates its states, so each step reads the initial ones", "LSTM"
    FROZEN_CELL = "recurrence", "never updates its cell state, so each step reads the initial one", "LSTM"
    ZERO_START = "omission", "ignores the initial state, and starts from zeros", "any"
    ZERO_CELL = "omission", "ignores the initial cell state, and starts it from zeros", "LSTM"
    STATES_SWAPPED = "order", "has its initial hidden and cell states swapped", "LSTM"
    SHARED_START = "indexing", "starts every layer and direction from the first one's initial state", "several"
    CARRIED_OVER = "recurrence", "starts each layer or direction from the final state of the one before", "several"
    OLD_CELL = "recurrence", "computes its hidden state from the cell state of the step before", "LSTM"
    LATE = "recurrence", "stores each state before its update, so the outputs are a step late", "any"
    NO_LAST_STEP = "recurrence", "leaves out the last time step", "any"
    NO_FIRST_STEP = "recurrence", "leaves out the first time step", "any"
    BIAS_OUTSIDE = "order", "adds the candidate's hidden bias after the reset gate, and not before", "GRU"
    EARLY_RESET = "order", "applies its reset gate to the hidden state, and not to the product with it", "GRU"
    WIDE_RESET = "order", "applies its reset gate to the input's part of the candidate too", "GRU"
    OTHER_UPDATE = "operation", "has its update gate z and 1 - z the other way round", "GRU"
    NOT_REVERSED = "recurrence", "stores the backward direction's outputs in reverse order of time", "bidirectional"
    FORWARD_TWICE = "recurrence", "runs its backward direction forward in time", "bidirectional"
    FORWARD_WEIGHTS = "indexing", "uses the forward direction's weights in the backward one", "bidirectional"

    def __init__(self, kind: Kind, text: str, layers: str) -> None:
        self.kind, self.text, self.layers = kind, text, layers


def _lstm_step(slips: set[Slip], gates: Tensor, c: Tensor) -> State:
    i, f, g, o = gates.chunk(4, -1)
    new_c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    shown = c if Slip.OLD_CELL in slips else new_c
    return o.sigmoid() * shown.tanh(), new_c


def _gru_step(slips: set[Slip], of_x: Tensor, h: Tensor, w_h: Tensor, b_h: Tensor) -> Tensor:
    of_h = linear(h, w_h, b_h)
    r, z, _ = (of_x + of_h).sigmoid().chunk(3, -1)
    n_x, n_h, bias = (part.chunk(3, -1)[2] for part in (of_x, of_h, b_h))
    if Slip.BIAS_OUTSIDE in slips:
        gated = r * (n_h - bias) + bias
    elif Slip.EARLY_RESET in slips:
        gated = linear(r * h, w_h.chunk(3)[2], bias)
    else:
        gated = r * n_h
    if Slip.WIDE_RESET in slips:
        n_x = r * n_x
    if Slip.OTHER_UPDATE in slips:
        z = 1 - z
    return torch.lerp((n_x + gated).tanh(), h, z)


def _step(mode: str, slips: set[Slip], weights: Sequence[Tensor], x: Tensor, state: State) -> State:
    """Takes one time step, by the formulas and with the names in PyTorch's documentation."""
    h, c = state
    w_x, w_h, *biases = weights
    zeros = w_h.new_zeros(len(w_h))
    b_x, b_h = biases or (zeros, zeros)
    of_x = linear(x, w_x, b_x)
    if mode == "GRU":
        return _gru_step(slips, of_x, h, w_h, b_h), c
    total = of_x + linear(h, w_h, b_h)
    if mode == "LSTM":
        return _lstm_step(slips, total, c)
    return total.tanh() if mode == "RNN_TANH" else total.relu(), c


def _scan(step: Callable[[Tensor, State], State], slips: set[Slip], xs: Tensor, start: State) -> tuple[Tensor, State]:
    """Runs one direction of one layer over a sequence. Returns its outputs and its last state."""
    skipped = {0: Slip.NO_FIRST_STEP, len(xs) - 1: Slip.NO_LAST_STEP}
    states = [start]
    for time, x in enumerate(xs):
        h, c = states[-1]
        if slips & {Slip.FROZEN, Slip.FROZEN_BOTH}:
            h = start[0]
        if slips & {Slip.FROZEN_CELL, Slip.FROZEN_BOTH}:
            c = start[1]
        states.append(states[-1] if skipped.get(time) in slips else step(x, (h, c)))
    stored = states[:-1] if Slip.LATE in slips else states[1:]
    return torch.stack([h for h, _ in stored]), states[-1]


def _initial(slips: set[Slip], given: Any, zeros: Tensor) -> list[State]:
    """Returns the first state of each layer and direction, from what the caller has given."""
    h, c = given if isinstance(given, tuple | list) else (given, None)
    if h is None or Slip.ZERO_START in slips:
        h = zeros
    if c is None or slips & {Slip.ZERO_START, Slip.ZERO_CELL}:
        c = zeros
    if Slip.STATES_SWAPPED in slips:
        h, c = c, h
    states = list(zip(h, c, strict=True))
    return [states[0]] * len(states) if Slip.SHARED_START in slips else states


def _stack(layer: Any, slips: set[Slip], x: Tensor, starts: Sequence[State]) -> tuple[Tensor, list[State]]:
    """Runs every layer and direction on a sequence with time first. Returns the output, and each one's last state."""
    directions = 2 if layer.bidirectional else 1
    ends: list[State] = []
    for first in range(0, len(starts), directions):
        outputs = []
        for place in range(first, first + directions):
            weights = layer.all_weights[first if Slip.FORWARD_WEIGHTS in slips else place]
            start = ends[-1] if ends and Slip.CARRIED_OVER in slips else starts[place]
            backwards = place > first and Slip.FORWARD_TWICE not in slips
            step = partial(_step, layer.mode, slips, weights)
            y, end = _scan(step, slips, x.flip(0) if backwards else x, start)
            outputs.append(y.flip(0) if backwards and Slip.NOT_REVERSED not in slips else y)
            ends.append(end)
        x = torch.cat(outputs, -1)
    return x, ends


def _forward(layer: Any, slips: set[Slip], x: Tensor, hx: Any = None) -> Any:
    """Stands in for a recurrent layer's `forward`, with those slips."""
    is_lstm = layer.mode == "LSTM"

    def time_first(sequence: Tensor) -> Tensor:  # which is its own inverse
        return sequence.transpose(0, 1) if layer.batch_first else sequence

    # The layer's own operators run too, and these unseen, so that every later operator keeps its address.
    _, usual = type(layer).forward(layer, x, hx)
    with private.without_dispatch_modes():
        starts = _initial(slips, hx, torch.zeros_like(usual[0] if is_lstm else usual))
        y, ends = _stack(layer, slips, time_first(x), starts)
        h, c = map(torch.stack, zip(*ends, strict=True))
        return time_first(y), ((h, c) if is_lstm else h)


def _add_slip(name: str, slip: Slip, model: nn.Module) -> None:
    layer = model.get_submodule(name)
    earlier = layer.forward.args[1] if isinstance(layer.forward, partial) else set()
    layer.forward = partial(_forward, layer, earlier | {slip})


def _reorder_gates(name: str, order: Sequence[int], model: nn.Module) -> None:
    for tensor in model.get_submodule(name).parameters():
        tensor.copy_(tensor.unflatten(0, (len(order), -1))[list(order)].flatten(0, 1))


def _of_a_layer(name: str, layer: nn.RNNBase) -> Iterator[Hypothesis]:
    traits = {
        "any": True,
        layer.mode: True,
        "several": len(layer.all_weights) > 1,
        "bidirectional": layer.bidirectional,
    }
    for slip in Slip:
        if traits.get(slip.layers):
            yield Hypothesis(slip.kind, f"{{}} {slip.text}", before=partial(_add_slip, name, slip), alters=(name,))
    gates = GATES.get(layer.mode, "")
    _, *other_orders = itertools.permutations(gates)
    for own in other_orders:
        text = f"{{}} takes its gates in the order {', '.join(own)}, and not {', '.join(gates)}"
        before = partial(_reorder_gates, name, [own.index(gate) for gate in gates])
        yield Hypothesis("order", text, before=before, alters=(name,))


def of_each(model: nn.Module) -> Iterator[tuple[Hypothesis, str, tuple[str, ...]]]:
    """Yields each mistake in a recurrent layer, with a title for that layer and one for its kind."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.RNNBase) and not layer.proj_size:
            kind = type(layer).__name__
            yield from ((mistake, f"{kind.lower()} ({name})", (kind,)) for mistake in _of_a_layer(name, layer))
