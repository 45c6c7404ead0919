"""Gives a candidate the reference's weights, even while its constructor runs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as hooks
from torch.overrides import TorchFunctionMode

from fuselab.judge.matching import Pair, Slot, match
from fuselab.judge.pairing import laid_out, slots_of
from fuselab.pytorch.state import state_of
from fuselab.pytorch.tensors import leaves, share_memory
from fuselab.variants import StatedPair
from fuselab.verdicts.endings import Halt, Unjudged


class PinnedValues(TorchFunctionMode):
    """Keeps the reference's values in a model's tensors while its constructor runs.

    So whatever the constructor derives from them, such as a transposed copy, is derived from the right values.
    A tensor is identified by its index in the order of registration, which is the same in every construction.
    """

    def __init__(self, values: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.values = values
        self.registered: list[Tensor] = []

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Hold this while the constructor runs."""
        with (
            hooks.register_module_parameter_registration_hook(self._register),
            hooks.register_module_buffer_registration_hook(self._register),
            self,
        ):
            yield

    def index_of(self, tensor: Tensor) -> int | None:
        """The place at which a tensor was first registered, if it was."""
        return next((index for index, registered in enumerate(self.registered) if registered is tensor), None)

    def _register(self, _module: nn.Module, _name: str, tensor: Tensor | None) -> None:
        if tensor is not None:
            self.registered.append(tensor)
            self._refill(tensor)

    def _refill(self, changed: Tensor) -> None:
        for index, tensor in enumerate(self.registered):
            if index in self.values and share_memory(tensor, changed) and tensor.shape == self.values[index].shape:
                tensor.data.copy_(self.values[index])

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        works_in_place = name == "__set__" or (name.endswith("_") and not name.endswith("__"))
        tensors = leaves((args, kwargs)) if works_in_place else []
        if tensors:
            self._refill(tensors[0])
        return result


@dataclass(frozen=True, kw_only=True)
class Pairing:
    """Which of a candidate's tensors stands for which of the reference's. All go by the reference's names."""

    pairs: Mapping[str, Pair] = field(default_factory=dict)
    stated: frozenset[str] = frozenset()  # by the user
    unpaired: tuple[str, ...] = ()
    may_hold_unpaired: bool = False  # the candidate has spare tensors, which may hold one packed, padded or in pieces


def _require_fitting(stated: Sequence[StatedPair], own: Mapping[str, Slot], reference: Mapping[str, Slot]) -> None:
    if len({pair.reference for pair in stated}) < len(stated):
        raise Halt(Unjudged("mapping= gives one tensor of the reference to two of its own."))
    for mine, theirs, transposed in stated:
        if theirs not in reference:
            raise Halt(Unjudged(f"mapping= names {theirs}, but the reference has only {', '.join(reference)}."))
        can_be_laid_out = not transposed or sum(size > 1 for size in reference[theirs].shape) <= 2
        if math.prod(own[mine].shape) != math.prod(reference[theirs].shape) or not can_be_laid_out:
            shapes = f"{mine} is {list(own[mine].shape)} and {theirs} is {list(reference[theirs].shape)}"
            raise Halt(Unjudged(f"mapping= does not fit: {shapes}."))


def pairing_of(candidate: nn.Module, reference: nn.Module, mapping: Sequence[StatedPair]) -> Pairing:
    """Pairs two models' tensors. It halts if an entry of `mapping` names one of the candidate's and does not fit."""
    own = slots_of(candidate)
    theirs = slots_of(reference)
    stated = [entry for entry in mapping if entry.own in own]
    _require_fitting(stated, own, theirs)
    pairs = match(own, theirs, stated)
    unpaired = tuple(name for name in theirs if name not in pairs)
    spare = sum(math.prod(own[name].shape) for name in own.keys() - {pair.own for pair in pairs.values()})
    return Pairing(
        pairs=pairs,
        stated=frozenset(entry.reference for entry in stated),
        unpaired=unpaired,
        may_hold_unpaired=any(math.prod(theirs[name].shape) <= spare for name in unpaired),
    )


def with_weights(
    construct: Callable[[PinnedValues], nn.Module], reference: nn.Module, mapping: Sequence[StatedPair]
) -> tuple[nn.Module, Pairing]:
    """Constructs a candidate twice: once to see its tensors, and once with the reference's values in them."""
    recorder = PinnedValues({})
    draft = construct(recorder)
    pairing = pairing_of(draft, reference, mapping)
    own = state_of(draft)
    given = state_of(reference)
    values = {pair.own: laid_out(given[name], pair, own[pair.own].shape) for name, pair in pairing.pairs.items()}
    indices = {name: recorder.index_of(own[name]) for name in values}
    model = construct(PinnedValues({index: values[name] for name, index in indices.items() if index is not None}))
    for name, tensor in state_of(model).items():
        if name in values:
            tensor.data.copy_(values[name])
    return model, pairing
