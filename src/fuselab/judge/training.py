"""Makes a subject's training step, and finds out whether a contender has a backward pass of its own."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from fuselab.judge.contender import Contender
from fuselab.judge.passes import ForwardAndBackward
from fuselab.judge.policy import TIMED
from fuselab.judge.subject import Setup, Subject
from fuselab.judge.trials import set_up
from fuselab.judge.values import is_continuous
from fuselab.pytorch.flags import without_compiling
from fuselab.pytorch.tensors import leaves

# The names of inputs that nobody trains, and for which a kernel therefore gives no gradient.
CONSTANT_INPUT = re.compile(r"(^|_)(targets?|labels?|true|teacher|masks?|cos|sin|freqs)($|_)")
# How a backward pass says that it was never written. The last is torch's message for a custom operator.
UNWRITTEN = re.compile(r"(?i)not ?(implemented|supported)|inference|forward.only|no autograd formula")


def _unmarked_places(setup: Setup) -> list[int]:
    """Chooses the inputs that want a gradient, where the user has marked none."""
    places = []
    for place, (x, name) in enumerate(zip(leaves(setup.inputs), setup.input_names, strict=True)):
        if is_continuous(x) and not (place and CONSTANT_INPUT.search(name)):
            places.append(place)
    return places


def _training_passes(setup: Setup, *, unmarked_inputs: bool) -> ForwardAndBackward | None:
    subject = setup.subject
    with torch.device(subject.device):
        places = [place for place, x in enumerate(leaves(subject.draw_inputs())) if x.requires_grad]
    if unmarked_inputs and not places:
        places = _unmarked_places(setup)
    names = setup.input_names
    parameters = tuple(name for name, parameter in setup.model.named_parameters() if parameter.requires_grad)
    inputs = {place: f"input {names[place]}" if names[place] in parameters else names[place] for place in places}
    if not (inputs or parameters):
        return None
    return ForwardAndBackward(keywords=subject.passes.keywords, inputs=inputs, parameters=parameters)


@torch.no_grad()
def in_training(subject: Subject, *, unmarked_inputs: bool) -> Subject | None:
    """Adds the backward pass to a subject. Returns None if nothing wants a gradient, or no output has one.

    Inputs and parameters want one if they require one. If no input does, then with `unmarked_inputs` all do that are
    continuous, but for targets and the like.
    """
    passes = _training_passes(set_up(subject, TIMED), unmarked_inputs=unmarked_inputs)
    if not passes:
        return None
    training = replace(subject, passes=passes)
    return training if leaves(set_up(training, TIMED).inputs[-1]) else None


def _custom_nodes(outputs: Sequence[Tensor]) -> list[Node]:
    """Finds the nodes of the autograd graph that are not PyTorch's, whether they are written in Python or in C++."""
    seen: set[Node] = set()
    waiting = [output.grad_fn for output in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node for node in seen if isinstance(node, BackwardCFunction) or "CppNode" in node.name()]


def _is_written(nodes: Sequence[Node], outputs: Sequence[Tensor]) -> bool:
    """Runs the backward pass. False if those nodes give no gradient at all, or say that they were never written."""
    given: list[Tensor] = []
    for node in nodes:
        node.register_hook(lambda gradients, _: given.extend(leaves(gradients)))
    try:
        torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
    except Exception as error:
        return not UNWRITTEN.search(f"{type(error).__name__}: {error}")
    return bool(given)


@torch.no_grad()
def has_own_backward(subject: Subject, contender: Contender) -> bool:
    """True if the contender's gradients pass through code of its own. `subject` is that of the forward pass."""
    setup = set_up(subject, TIMED)
    passes = _training_passes(setup, unmarked_inputs=True)
    if not passes:
        return False
    instance = contender.instance(setup)
    del setup
    with instance.watched(), without_compiling():
        try:
            outputs, _ = passes.forward_with_graph(instance.forward, instance.inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # as with `out=` or `numpy()`, which refuse a tensor that wants a gradient
            return False
        outputs = [output for output in outputs if output.requires_grad]
        nodes = _custom_nodes(outputs)
        return bool(nodes) and _is_written(nodes, outputs)
