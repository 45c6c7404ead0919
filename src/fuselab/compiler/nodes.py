"""Answers the matcher's questions about an ATen graph's nodes. Sizes may be symbolic, and nothing here guards them."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fuselab.compiler import operators
from fuselab.compiler.program import HALF_TYPES, Type
from fuselab.pytorch import private

Size = int | torch.SymInt
TYPES: dict[torch.dtype, Type] = {
    torch.float32: "float",
    torch.bool: "bool",
    torch.bfloat16: "Bf16",
    torch.float16: "Fp16",
}
DTYPES = {name: dtype for dtype, name in TYPES.items()}
WITH_SIZES = ("view", "reshape", "_unsafe_view")  # their second argument is the new shape
# They keep the order of the elements.
RESHAPES = (*WITH_SIZES, "unsqueeze", "squeeze", "alias", "detach")
VIEWS = (*RESHAPES, "permute", "t", "transpose", "expand", "slice", "select")
# The entries of a node's meta that describe its own value or arguments. The rest say where it is from and how it runs.
_OF_ITS_VALUE = ("val", "tensor_meta", "example_value", "eager_input_vals", "unbacked_bindings")


def operator_of(node: Node) -> str:
    """Returns "add" for a call of aten.add.Tensor, and "" for any node but a call of PyTorch's own."""
    is_aten = isinstance(node.target, private.OpOverload) and node.target.namespace in ("aten", "prims")
    return private.operator_name(node.target) if is_aten else ""


def value_of(node: Node) -> Tensor:
    """Returns the node's fake tensor, which has its shape, strides, type and device."""
    return node.meta["val"]


def is_tensor(node: Any) -> bool:
    """True for a node whose value is a tensor."""
    return isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor)


def is_reshape(node: Node) -> bool:
    """True if the node has its input's values in their order. A view as another type has not."""
    if operator_of(node) not in RESHAPES or not (is_tensor(node) and is_tensor(node.args[0])):
        return False
    return value_of(node).dtype == value_of(node.all_input_nodes[0]).dtype


def is_widening(node: Node) -> bool:
    """True if the node casts a half type to float32, as decompositions do before they compute."""
    if operator_of(node) not in operators.COPIES or not (is_tensor(node) and is_tensor(node.args[0])):
        return False
    narrow, wide = value_of(node.all_input_nodes[0]), value_of(node)
    return TYPES.get(narrow.dtype) in HALF_TYPES and wide.dtype == torch.float32 and wide.device == narrow.device


def is_silu(node: Node) -> bool:
    """True for the last step of `a / (exp(-a) + 1)`, which is how SiLU is decomposed."""

    def first_argument(call: Any, operator: str, *rest: Any) -> Any:
        matches = isinstance(call, Node) and operator_of(call) == operator and call.args[1:] == rest and not call.kwargs
        return call.args[0] if matches else None

    if operator_of(node) != "div" or node.kwargs or not isinstance(node.args[0], Node):
        return False
    power = first_argument(node.args[1], "add", 1)
    return first_argument(first_argument(power, "exp"), "neg") is node.args[0]


def rounds(node: Node) -> bool:
    """True if two correct kernels for the node can differ in the last bits."""
    return operator_of(node) not in (*VIEWS, *operators.COPIES, *operators.EXACT)


def step_of(node: Node) -> str:
    """Returns the numbered name of the torch call that the node was decomposed from, such as gelu_2."""
    if call := node.meta.get("torch_fn"):
        return str(call[0])
    operator = node.meta.get("original_aten")  # all that a training step's graphs record
    if isinstance(operator, private.OpOverload):
        return f"{private.operator_name(operator)}_{node.meta.get('seq_nr', 0)}"
    return f"{operator_of(node)}_0"


def step_names(steps: Iterable[str]) -> tuple[str, ...]:
    """Lists the names of the steps, each once and without its number."""
    return tuple(dict.fromkeys(step.rpartition("_")[0].strip("_") for step in steps))


def equal(one: Size, other: Size) -> bool:
    """True if two sizes are known to be equal, whatever values their symbols take."""
    return statically_known_true(one == other)


def same_shape(one: Sequence[Size], other: Sequence[Size]) -> bool:
    """True if two shapes are known to be equal."""
    return len(one) == len(other) and all(map(equal, one, other))


def split_of(shape: Sequence[Size], out: Size) -> int | None:
    """Finds the first dimension that belongs to the features, if the shape is rows and then `out` features."""
    for at in reversed(range(len(shape) + 1)):
        if equal(math.prod(shape[at:]), out):
            return at
    return None


def is_transposed(matrix: Tensor) -> bool:
    """True if the matrix is the transpose of a contiguous one, and is not contiguous itself."""
    rows, columns = matrix.shape
    wide = not (equal(rows, 1) or equal(columns, 1))
    return wide and equal(matrix.stride(0), 1) and equal(matrix.stride(1), rows)


def is_contiguous(tensor: Tensor) -> bool:
    """True if the tensor is known to be contiguous."""
    strides = (math.prod(tensor.shape[at + 1 :]) for at in range(tensor.dim()))
    triples = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(equal(size, 1) or equal(stride, wanted) for size, stride, wanted in triples)


def sizes_for_reshape(tensor: Tensor) -> list[int] | None:
    """Returns the tensor's shape with -1 for a symbolic size, or None if it has more than one of those."""
    sizes = [size if isinstance(size, int) else -1 for size in tensor.shape]
    return sizes if sizes.count(-1) < 2 else None


def _readers(node: Node) -> Iterator[Node]:
    """Yields the nodes that read a node or a view of it."""
    for user in node.users:
        if operator_of(user) in VIEWS:
            yield from _readers(user)
        else:
            yield user


def _is_beyond_inductor(node: Node) -> bool:
    """True for the graph's output and for a library's kernel, into which Inductor can fuse nothing."""
    operator = operator_of(node)
    return not operator or operator.endswith(("mm", "convolution")) or "attention" in operator


def is_stored_anyway(node: Node) -> bool:
    """True if the node leaves the graph or feeds a library's kernel, so that Inductor too would have to store it."""
    return any(map(_is_beyond_inductor, _readers(node)))


def is_read_only_by_libraries(node: Node) -> bool:
    """True if that is all that becomes of the node, so that no kernel of Inductor's reads it."""
    return all(map(_is_beyond_inductor, _readers(node)))


def insert(before: Node, target: Any, *args: Any, like: Node) -> Node:
    """Adds a call that does part of the work of `like`, and so takes its meta: its stream, its step, its stack trace.

    The call also gets the fake value that Inductor needs of every node.
    """
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    node.meta = {key: copy.copy(entry) for key, entry in like.meta.items() if key not in _OF_ITS_VALUE}
    inputs = torch.fx.node.map_arg(args, value_of)
    with private.detect_fake_mode(inputs) or value_of(like).fake_mode:  # type: ignore[attr-defined]
        node.meta["val"] = target(*inputs)
    return node
