"""Runs a model one ATen operator at a time, and opens fused operators through PyTorch's decompositions."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fuselab.judge import steps
from fuselab.judge.passes import Results
from fuselab.judge.subject import Setup
from fuselab.pytorch import bounds, private
from fuselab.pytorch.tensors import leaves, mapped

aten = torch.ops.aten

# An operator's name and how many of that name came before it, after those of the fused operators that it is inside.
# Counting by name keeps an address valid in the other mode, and when a mistake adds or removes other operators.
Address = tuple[tuple[str, int], ...]

# The decompositions of scans and pools are left out: they take memory of the square of a row, or of every window.
FUSED = re.compile(
    r"norm$|softmax$|loss|entropy|logsumexp|^std|xlogy|^(ge|si|ce|e|g)lu$|.relu|^hard|^soft|mish|_sigmoid"
    r"|(norm|softmax|silu|gelu)_backward"
)
ENTRY = "alias_copy"  # an operator that we add where the gradient enters the backward pass of a torch call
LARGEST_OPENED = {"cpu": 2**26, "cuda": 2**29}  # elements of an operand; a decomposition holds a few such tensors


@dataclass(frozen=True)
class Call:
    """An operator with its arguments, by their names in its schema. It never works in place."""

    function: Callable[..., Any]
    args: dict[str, Any]
    kept: dict[Any, Any] = field(default_factory=dict)  # what one change leaves for a later one in the same mutant

    @property
    def first(self) -> Tensor:
        """Its first argument."""
        return next(iter(self.args.values()))

    def __call__(self, /, *first: Any, **changed: Any) -> Any:
        """Makes the call, with other values for its first arguments or for named ones."""
        leading = dict(zip(self.args, first, strict=False))
        return self.function(**self.args | leading | changed)

    def with_arguments(self, /, **changed: Any) -> "Call":
        """The same call with other values for named arguments, not yet made."""
        return Call(self.function, self.args | changed, self.kept)

    def again(self, /, *first: Any) -> Any:
        """Makes the call without updating running statistics."""
        buffers = {key: value for key, value in self.args.items() if key.startswith("running_")}
        return self(*first, **mapped(Tensor.clone, buffers))


@functools.cache
def name_of(operator: Any) -> str:
    """An operator's name, which is the same for all its overloads and its in-place form."""
    return operator.overloadpacket.__name__.strip("_")


@functools.cache
def _schema(operator: Any) -> tuple[dict[str, Any], int]:
    """The arguments' defaults, and how many may be given by position."""
    arguments = private.schema_of(operator).arguments
    return {one.name: one.default_value for one in arguments}, sum(not one.kwarg_only for one in arguments)


@functools.cache
def _out_of_place(operator: Any) -> Any:
    """The form of an operator that returns a new tensor. For most that is the operator itself."""
    packet = getattr(aten, operator.overloadpacket.__name__.removesuffix("_"), None)
    return getattr(packet, private.overload_name(operator), operator)


def _group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes_and_eps: Any) -> tuple[Tensor, ...]:
    """Decomposes a GroupNorm as PyTorch does on a GPU. On a CPU it folds the statistics into the weight and bias."""
    y, *statistics = private.decomposition_table[aten.native_group_norm.default](x, None, None, *sizes_and_eps)
    by_channel = (-1, *[1] * (x.dim() - 2))
    if weight is not None:
        y = y * weight.view(by_channel)
    if bias is not None:
        y = y + bias.view(by_channel)
    return y, *statistics


@functools.cache
def _decomposition(operator: Any) -> Callable[..., Any] | None:
    """The function that computes a fused operator from simpler ones, if it is worth opening."""
    if name_of(operator) == "safe_softmax":  # it differs from softmax only on a row that is masked throughout
        return lambda x, dim, dtype=None: private.decomposition_table[private.aten_softmax](x, dim, False)
    if name_of(operator) == "native_group_norm":
        return _group_norm
    return private.decomposition_table.get(operator) if FUSED.search(name_of(operator)) else None


def _checked(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    bounds.check(name_of(operator), args)
    return operator(*args, **kwargs)


@dataclass(frozen=True)
class Operation:
    """One operator with its arguments, as a call of the model meets it."""

    address: Address
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    take: Callable[["Operation"], Any]  # runs the operators of its decomposition

    def __call__(self) -> Any:
        return _checked(self.operator, *self.args, **self.kwargs)

    @property
    def name(self) -> str:
        return name_of(self.operator)

    @property
    def in_place(self) -> bool:
        return _out_of_place(self.operator) is not self.operator

    @property
    def can_be_opened(self) -> bool:
        """True if it has a decomposition, and is small enough for that."""
        small = (x.numel() <= LARGEST_OPENED[x.device.type] for x in self.args if isinstance(x, Tensor))
        return _decomposition(_out_of_place(self.operator)) is not None and all(small)

    def as_call(self, kept: dict[Any, Any], *, opened: bool = False) -> Call:
        """Names its arguments. If it is `opened`, the call runs its decomposition, whose operators go to `take`."""
        operator = _out_of_place(self.operator)
        defaults, positional = _schema(self.operator)
        decomposition = _decomposition(operator) if opened and self.can_be_opened else None

        def by_name(**given: Any) -> Any:
            args = list(given.values())[:positional]
            kwargs = {key: given[key] for key in list(defaults)[positional:] if given[key] is not None}
            if not decomposition:
                return _checked(operator, *args, **kwargs)
            with _Dispatching(self.take, self.address):
                return decomposition(*args, **kwargs)

        return Call(by_name, defaults | dict(zip(defaults, self.args, strict=False)) | self.kwargs, kept)


class _Dispatching(private.TorchDispatchMode):
    """Gives each ATen operator an address, and hands it to `take`."""

    def __init__(self, take: Callable[[Operation], Any], within: Address = ()) -> None:
        super().__init__()
        self.take, self.within = take, within
        self.counts = Counter[str]()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would import it, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_counter = args and isinstance(args[0], Tensor) and not args[0].dim() and args[0].dtype == torch.int64
        if func.namespace != "aten" or is_counter:  # BatchNorm counts its batches in one mode only
            return func(*args, **kwargs)
        name = name_of(func)
        if self.within and name in ("var", "var_mean") and private.overload_name(func) != "correction":
            with self:  # a decomposition may call an older overload, which a model's call is never dispatched to
                return func.decompose(*args, **kwargs)
        self.counts[name] += 1
        address = (*self.within, (name, self.counts[name]))
        return self.take(Operation(address, func, args, kwargs, self.take))


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Switches cuDNN off. Its norms and recurrent layers are operators of their own, with no decomposition."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def _backend_for(step: steps.Step) -> Any:
    """Chooses the form of a torch call that is made of operators which can be told apart."""
    if step.name == "scaled_dot_product_attention":
        query, key = leaves((step.args, step.kwargs))[:2]
        if query.shape[:-1].numel() * key.shape[-2] <= LARGEST_OPENED[query.device.type]:
            return sdpa_kernel(SDPBackend.MATH)
    return _without_cudnn() if step.name.endswith(("_norm", "lstm", "gru", "rnn_tanh", "rnn_relu")) else nullcontext()


class Listener:
    """Is told which torch call the operators that follow belong to."""

    def enter(self, step: steps.Step) -> int:
        """A torch call starts. Returns a number for it."""
        return 0

    def enter_backward(self, number: int) -> None:
        """The backward pass of the torch call with that number starts."""


def _entering(listener: Listener, number: int, gradient: Tensor | None) -> Tensor | None:
    listener.enter_backward(number)
    return None if gradient is None else getattr(aten, ENTRY)(gradient)


def run(setup: Setup, take: Callable[[Operation], Any], listener: Listener | None = None) -> Results:
    """Calls a model that is in float64, with `take` running each of its operators."""
    listener = listener or Listener()

    def take_step(step: steps.Step) -> Any:
        number = listener.enter(step)
        earlier = [x.grad_fn for x in leaves((step.args, step.kwargs))] if torch.is_grad_enabled() else []
        with _backend_for(step):
            result = step()
        for x in leaves(result) if earlier else ():
            if x.grad_fn and x.grad_fn not in earlier:
                x.register_hook(functools.partial(_entering, listener, number))
        return result

    with _Dispatching(take):
        return steps.run(setup, torch.float64, take_step)
