"""Lists the operators of one call of the reference: their names in words, their arguments, and what feeds each."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fuselab.diagnosis import Change, Hypothesis, Kind, operators
from fuselab.diagnosis.operators import Address, Operation
from fuselab.judge import steps
from fuselab.judge.subject import Setup
from fuselab.pytorch import private
from fuselab.pytorch.state import state_of
from fuselab.pytorch.tensors import leaves

INPUT = "the input"
COPIES = ("clone", "to_copy", "unsafe_view", "unsafe_split", "copy")  # like views, they compute nothing
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
MOST_NODES = 4000


@dataclass(frozen=True)
class Operand:
    """A tensor among an operator's arguments, without its values."""

    shape: torch.Size
    dtype: torch.dtype
    origin: "Node | str | None"  # what computed it, through any views; or INPUT, or a tensor of the model by name
    contiguous: bool
    transposed: bool  # it is the transpose of contiguous matrices

    @property
    def age(self) -> int | None:
        """The number of the node that computed it, or 0 for the input. None unless it depends on the input."""
        if isinstance(self.origin, Node):
            return self.origin.number if self.origin.live else None
        return 0 if self.origin == INPUT else None

    @property
    def live(self) -> bool:
        """True if it depends on the input."""
        return self.age is not None


@dataclass(eq=False)
class Node:
    """An operator without its tensors, which would take too much memory to keep."""

    number: int  # from 1, in the order in which they run
    addresses: list[Address]  # several in a recurrent layer, one for each time step
    args: Mapping[str, Any]  # with an Operand for each tensor
    step: str  # the torch call that it belongs to
    is_view: bool
    live: bool  # it depends on the input
    shape: torch.Size = field(default_factory=torch.Size)  # of its first result
    dtype: torch.dtype = torch.float64
    title: str = ""  # its name in a sentence, such as "linear (fc)" or "exp in softmax #2"
    is_backward: bool = False
    groups: tuple[str, ...] = ()  # names for it and others like it, which one kernel may compute; the widest first

    @property
    def name(self) -> str:
        return self.addresses[0][-1][0]

    @property
    def is_entry(self) -> bool:
        """True if it only marks where the gradient enters a step's backward pass. It has that step's title."""
        return self.is_backward and self.name == operators.ENTRY

    @property
    def inner(self) -> bool:
        """True if it is part of a decomposition."""
        return len(self.addresses[0]) > 1

    @property
    def operands(self) -> dict[str, Operand]:
        return {key: value for key, value in self.args.items() if isinstance(value, Operand)}

    @property
    def first(self) -> Operand:
        """Its first operand. For an operator that takes a list, such as cat, that is the first in the list."""
        return next(value for value in private.tree_leaves(self.args) if isinstance(value, Operand))

    @property
    def computes_real_values(self) -> bool:
        """True if it is no view, and its result has real numbers."""
        return not self.is_view and self.dtype.is_floating_point

    def changed(self, change: Change) -> dict[Address, Change]:
        """Applies a change wherever this node runs."""
        return dict.fromkeys(self.addresses, change)

    def mistake(self, kind: Kind, text: str, change: Change, *, is_factor: bool = False) -> Hypothesis:
        """Makes a hypothesis that changes this node. In `text`, {} stands for its title, or for a group's."""
        return Hypothesis(kind, text, self.changed(change), is_factor=is_factor)


def is_transposed(x: Tensor) -> bool:
    """True if a tensor is the transpose of contiguous matrices."""
    return not x.is_contiguous() and x.dim() > 1 and x.mT.is_contiguous()


def _numbered(names: list[str]) -> list[str]:
    """Tells equal names apart, as in "relu #1" and "relu #2"."""
    totals = Counter(names)
    seen = Counter[str]()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(f"{name} #{seen[name]}" if totals[name] > 1 else name)
    return numbered


@dataclass(eq=False)
class _Call:
    """A torch call, or its backward pass."""

    step: str
    title: str
    nodes: list[Node] = field(default_factory=list)
    forward: "_Call | None" = None  # the call that this is the backward pass of


def _entitle_nodes(nodes: list[Node], title: str, group: str) -> None:
    """The one operator that does a call's work has the call's title, and any other is named as a part of it."""
    outer = [node for node in nodes if not node.inner]
    working = [node for node in outer if not node.is_view] or outer
    parts = [node for node in nodes if [node] != working]
    names = [re.sub("^(native|safe|linalg|unsafe)_|_forward$|_with_indices$", "", node.name) for node in parts]
    for node in working:
        node.title, node.groups = title, (group,)
    for node, name, numbered in zip(parts, names, _numbered(names), strict=True):
        node.title = f"{numbered} in {title}"
        node.groups = f"{name} in {group}", f"{numbered} in {group}"


def _entitle(calls: list[_Call]) -> None:
    """Sets the nodes' titles and groups."""
    forward = [call for call in calls if not call.forward]
    for call, title in zip(forward, _numbered([call.title for call in forward]), strict=True):
        call.title = title
        _entitle_nodes(call.nodes, title, call.step)
    for call in calls:
        if call.forward:
            steps = [node for node in call.nodes if not node.is_entry]
            _entitle_nodes(steps, f"the backward pass of {call.forward.title}", f"backward pass of {call.step}")
            for node in set(call.nodes) - set(steps):
                node.title, node.groups = call.forward.title, (call.step,)


class _Recorder(operators.Listener):
    """Makes a node for each operator that runs, and follows each tensor by its address."""

    def __init__(self, setup: Setup) -> None:
        self.origins: dict[int, Node | str | None] = {x.data_ptr(): INPUT for x in leaves(setup.inputs)}
        self.origins |= {tensor.data_ptr(): name for name, tensor in state_of(setup.model).items()}
        self.calls: list[_Call] = []
        self.step = ""  # the name of the present torch call
        self.repeated: dict[Hashable, Node] = {}  # the nodes of that call, by `_identity`
        self.count = 0

    def _origin(self, x: Tensor) -> Node | str | None:
        return self.origins.get(x.data_ptr())

    def enter(self, step: steps.Step) -> int:
        """Starts a torch call. Its title names the layer whose tensors it reads, if there is one."""
        origins = map(self._origin, leaves((step.args, step.kwargs)))
        layers = (name.rpartition(".")[0] for name in origins if isinstance(name, str))
        layer = next(filter(None, layers), None)
        self.step = "transpose" if step.name == "get" else step.name.removesuffix("_forward")  # `get` reads .T or .mT
        self.repeated = {}
        self.calls.append(_Call(self.step, f"{self.step} ({layer})" if layer else self.step))
        return len(self.calls) - 1

    def enter_backward(self, number: int) -> None:
        forward = self.calls[number]
        self.step, self.repeated = f"backward pass of {forward.step}", {}
        self.calls.append(_Call(forward.step, forward.title, forward=forward))

    def _operand(self, x: Tensor) -> Operand:
        return Operand(x.shape, x.dtype, self._origin(x), contiguous=x.is_contiguous(), transposed=is_transposed(x))

    def _identity(self, operation: Operation, tensors: list[Tensor]) -> Hashable:
        """What an operator of a recurrent layer has in common with its repeats in the other time steps."""
        matrix = next((tensor for tensor in tensors if tensor.dim() > 1), None)
        if self.step not in RECURRENT or matrix is None:
            return operation.address
        width = max(matrix.stride(-2), 1)
        column = matrix.storage_offset() % width  # which tells the gates apart
        weights = tuple(origin for origin in map(self._origin, tensors) if isinstance(origin, str) and origin != INPUT)
        return operation.name, width, column, matrix.shape, weights

    def _node(self, operation: Operation, given: Mapping[str, Any]) -> Node:
        """Finds the node that an operator repeats, or else adds one."""
        tensors = leaves(given)
        key = self._identity(operation, tensors)
        if node := self.repeated.get(key):
            node.addresses.append(operation.address)
            return node
        self.count += 1
        origins = map(self._origin, tensors)
        node = Node(
            number=self.count,
            addresses=[operation.address],
            args=private.tree_map_only(Tensor, self._operand, given),
            step=self.step,
            is_backward=self.calls[-1].forward is not None,
            is_view=operation.operator.is_view or operation.name in COPIES,
            live=any(origin.live if isinstance(origin, Node) else origin == INPUT for origin in origins),
        )
        self.repeated[key] = node
        if self.count <= MOST_NODES:
            self.calls[-1].nodes.append(node)
        return node

    def take(self, operation: Operation) -> Any:
        """Runs an operator, opened if it can be, and notes it as the origin of its results."""
        call = operation.as_call({}, opened=True)
        operands = leaves(call.args)
        node = self._node(operation, call.args) if operands and self.calls else None
        result = call() if operation.can_be_opened else operation()
        if operation.can_be_opened and operation.in_place:
            result = call.first.copy_(result)

        results = leaves(result)
        if node and results:
            node.shape, node.dtype = results[0].shape, results[0].dtype
        origin: Node | str | None = node
        if node and node.is_view:
            origin = self._origin(operands[1] if node.name == "copy" else operands[0])
        self.origins |= {tensor.data_ptr(): origin for tensor in results if tensor.numel()}
        return result


def list_operators(setup: Setup) -> list[Node]:
    """Calls a model that is in float64, which may change it, and returns its operators in order."""
    recorder = _Recorder(setup)
    operators.run(setup, recorder.take, recorder)
    calls = [call for call in recorder.calls if call.nodes]
    _entitle(calls)
    return [node for call in calls for node in call.nodes if node.shape.numel()]
