"""The operators of one run of the reference: their names in words, their arguments, and where each came from."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fuselab.diagnosis import Change, Hypothesis, Kind, operators
from fuselab.diagnosis.operators import Address, Operation
from fuselab.judge import steps
from fuselab.judge.subject import Setup
from fuselab.pytorch.state import state_of
from fuselab.pytorch.tensors import leaves

INPUT = "the input"
COPIES = ("clone", "to_copy", "unsafe_view", "unsafe_split", "copy")  # like views, they compute nothing
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
MOST_NODES = 4000


@dataclass(frozen=True)
class Operand:
    shape: torch.Size
    dtype: torch.dtype
    origin: "Node | str | None"  # what computed it, through any views; or INPUT, or a tensor of the model by name
    contiguous: bool
    transposed: bool  # it is the transpose of contiguous matrices

    @property
    def age(self) -> int | None:
        """When it came to be, if it depends on the input."""
        if isinstance(self.origin, Node):
            return self.origin.number if self.origin.live else None
        return 0 if self.origin == INPUT else None


@dataclass(eq=False)
class Node:
    """An operator without its tensors, which would take too much memory to keep."""

    number: int
    addresses: list[Address]  # several in a recurrent layer, one for each time step
    args: Mapping[str, Any]  # with an Operand for each tensor
    step: str  # the torch call that it belongs to
    is_view: bool
    live: bool  # it depends on the input
    shape: torch.Size = field(default_factory=torch.Size)  # of its first result
    dtype: torch.dtype = torch.float64
    title: str = ""
    groups: tuple[str, ...] = ()  # names for it and others like it, which one kernel may compute; the widest first

    @property
    def name(self) -> str:
        return self.addresses[0][-1][0]

    @property
    def inner(self) -> bool:
        """It is part of a decomposition."""
        return len(self.addresses[0]) > 1

    @property
    def operands(self) -> dict[str, Operand]:
        return {key: value for key, value in self.args.items() if isinstance(value, Operand)}

    @property
    def first(self) -> Operand:
        """For an operator that takes a list, such as cat, the first of those."""
        return next(value for value in tree_leaves(self.args) if isinstance(value, Operand))

    def changed(self, change: Change) -> dict[Address, Change]:
        return dict.fromkeys(self.addresses, change)

    def mistake(self, kind: Kind, text: str, change: Change, *, is_factor: bool = False) -> Hypothesis:
        """In `text`, {} stands for the title of this node or of a group."""
        return Hypothesis(kind, text, self.changed(change), is_factor=is_factor)


def is_transposed(x: Tensor) -> bool:
    return not x.is_contiguous() and x.dim() > 1 and x.mT.is_contiguous()


def _numbered(names: list[str]) -> list[str]:
    totals, seen = Counter(names), Counter[str]()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(f"{name} #{seen[name]}" if totals[name] > 1 else name)
    return numbered


def _entitle(calls: list[tuple[str, list[Node]]]) -> None:
    """The one operator that does a torch call's work has the call's name, and any other is named as a part of it."""
    for title, (_, nodes) in zip(_numbered([name for name, _ in calls]), calls, strict=True):
        outer = [node for node in nodes if not node.inner]
        working = [node for node in outer if not node.is_view] or outer
        parts = [node for node in nodes if [node] != working]
        names = [re.sub("^(native|safe|linalg|unsafe)_|_forward$|_with_indices$", "", node.name) for node in parts]
        for node in working:
            node.title, node.groups = title, (node.step,)
        for node, name, numbered in zip(parts, names, _numbered(names), strict=True):
            node.title = f"{numbered} in {title}"
            node.groups = f"{name} in {node.step}", f"{numbered} in {node.step}"


class _Recorder:
    def __init__(self, setup: Setup) -> None:
        named = (*((INPUT, x) for x in leaves(setup.inputs)), *state_of(setup.model).items())
        self.origins: dict[int, Node | str | None] = {tensor.data_ptr(): name for name, tensor in named}
        self.calls: list[tuple[str, list[Node]]] = []
        self.repeated: dict[Hashable, Node] = {}
        self.step, self.count = "", 0

    def enter(self, step: steps.Step) -> None:
        origins = (self.origins.get(tensor.data_ptr()) for tensor in leaves((step.args, step.kwargs)))
        layer = next(filter(None, (name.rpartition(".")[0] for name in origins if isinstance(name, str))), None)
        self.step = "transpose" if step.name == "get" else step.name.removesuffix("_forward")  # `get` reads .T or .mT
        self.repeated = {}
        self.calls.append((f"{self.step} ({layer})" if layer else self.step, []))

    def _operand(self, x: Tensor) -> Operand:
        return Operand(x.shape, x.dtype, self.origins.get(x.data_ptr()), x.is_contiguous(), is_transposed(x))

    def _node(self, operation: Operation, given: Mapping[str, Any]) -> Node:
        args = tree_map_only(Tensor, self._operand, given)
        tensors, name = leaves(given), operation.address[-1][0]
        origins = [self.origins.get(tensor.data_ptr()) for tensor in tensors]
        key: Hashable = operation.address
        matrix = next((tensor for tensor in tensors if tensor.dim() > 1), None)
        if self.step in RECURRENT and matrix is not None:  # the gates are told apart by their columns
            width = max(matrix.stride(-2), 1)
            weights = tuple(origin for origin in origins if isinstance(origin, str) and origin != INPUT)
            key = name, width, matrix.storage_offset() % width, matrix.shape, weights
        if node := self.repeated.get(key):
            node.addresses.append(operation.address)
            return node
        self.count += 1
        live = any(origin.live if isinstance(origin, Node) else origin == INPUT for origin in origins)
        node = Node(
            self.count, [operation.address], args, self.step, operation.operator.is_view or name in COPIES, live
        )
        self.repeated[key] = node
        if self.count <= MOST_NODES:
            self.calls[-1][1].append(node)
        return node

    def take(self, operation: Operation) -> Any:
        call = operation.as_call({}, opened=True)
        node = self._node(operation, call.args) if leaves(call.args) and self.calls else None
        result = call() if operation.can_be_opened else operation()
        if operation.can_be_opened and operation.in_place:
            result = call.first.copy_(result)
        if node and (results := leaves(result)):
            node.shape, node.dtype = results[0].shape, results[0].dtype
        source = self.origins.get(leaves(call.args)[node.name == "copy"].data_ptr()) if node and node.is_view else node
        self.origins |= {tensor.data_ptr(): source for tensor in leaves(result) if tensor.numel()}
        return result


def outline(setup: Setup) -> list[Node]:
    """`setup` is in float64, and the run may change it."""
    recorder = _Recorder(setup)
    operators.run(setup, recorder.take, recorder.enter)
    calls = [(name, nodes) for name, nodes in recorder.calls if nodes]
    _entitle(calls)
    return [node for _, nodes in calls for node in nodes if node.shape.numel()]
