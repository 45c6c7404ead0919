"""A user's ModelNew, holding the reference's weights."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks
from torch.overrides import TorchFunctionMode

from fuselab.backends import extensions
from fuselab.reference import dropout
from fuselab.reference.flags import Flags
from fuselab.reference.loading import execute_candidate, seed_all, sizes_in
from fuselab.reference.tensors import DTYPES, Problem, leaves, mapped, share_memory, state_of
from fuselab.runtime import heartbeat
from fuselab.runtime.blame import OUT_OF_MEMORY
from fuselab.spec.errors import EarlyVerdict
from fuselab.spec.sources import Source
from fuselab.spec.workloads import Case
from fuselab.variants import CandidateVariant, StatedPair, Variant, caught_builds
from fuselab.variants.instance import Instance
from fuselab.variants.matching import Pair, Slot, match

COUNTER = "num_batches_tracked"  # BatchNorm's. It is neither paired nor judged, since few kernels keep it
_imported: dict[tuple[Source, object], tuple[ModuleType, dict[str, Any]]] = {}  # with the flags that the import left


class _PinnedValues(TorchFunctionMode):
    """Keeps the reference's values in a model's tensors while its constructor runs.

    So whatever the constructor derives from them, such as a transposed copy, is derived from the right values.
    A tensor is identified by its index in the order of registration, which is the same in every construction.
    """

    def __init__(self, values: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.values = values
        self.registered: list[Tensor] = []

    def register(self, _module: nn.Module, _name: str, tensor: Tensor | None) -> None:
        if tensor is not None:
            self.registered.append(tensor)
            self._refill(tensor)

    def _refill(self, changed: Tensor) -> None:
        for index, tensor in enumerate(self.registered):
            if index in self.values and share_memory(tensor, changed) and tensor.shape == self.values[index].shape:
                tensor.data.copy_(self.values[index])

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name == "__set__" or (name.endswith("_") and not name.endswith("__")):
            for tensor in leaves((args, kwargs))[:1]:
                self._refill(tensor)
        return result


def _slots(model: nn.Module) -> dict[str, Slot]:
    owners = {prefix: type(module) for prefix, module in model.named_modules()}
    found = {}
    for name, tensor in state_of(model).items():
        owner = owners.get(name.rpartition(".")[0], object)
        if not name.endswith(COUNTER):
            found[name] = Slot(tuple(tensor.shape), owner.__name__ if owner.__module__.startswith("torch.") else "")
    return found


def _laid_out(value: Tensor, pair: Pair, shape: torch.Size) -> Tensor:
    return (value.squeeze().t() if pair.transposed else value).reshape(shape)


@contextlib.contextmanager
def _running(variant: CandidateVariant, flags: Flags, failure: str) -> Iterator[None]:
    with heartbeat.calling_or_building(variant.name), flags.applied(), caught_builds.recording(variant.file):
        try:
            yield
        except Exception as error:
            said = f"{type(error).__name__}: {error}"
            environmental = isinstance(error, ModuleNotFoundError | OSError) or OUT_OF_MEMORY.search(said)
            if environmental or heartbeat.came_from_a_compiler(error):
                raise
            raise EarlyVerdict("invalid", f"{failure}: {said.splitlines()[0][:300].rstrip('.')!r}.") from error


def _import(variant: CandidateVariant, case: Case) -> tuple[ModuleType, Flags]:
    source = variant.file.source
    if (key := (source, sizes_in(source, case))) not in _imported:
        with _running(variant, flags := Flags(), "Importing it failed"):
            module = execute_candidate(source, case)
        _imported[key] = module, flags.values
    module, values = _imported[key]
    if not callable(getattr(module, "ModelNew", None)):
        raise EarlyVerdict("invalid", "It defines no class ModelNew.")
    return module, Flags(values)


def import_only(variant: CandidateVariant, case: Case) -> ModuleType:
    """Imports a candidate, and so builds what it builds at import, without making a model or an input."""
    folder = extensions.build_folder(variant.file.source.path, torch.device(case.device))
    with extensions.move_into(folder):
        return _import(variant, case)[0]


def _keeping_the_stream(model: nn.Module, device: torch.device, *inputs: Any) -> Any:
    stream = torch.cuda.current_stream(device)
    output = model(*inputs)
    torch.cuda.set_stream(stream)  # or the timer's end event would be recorded on the candidate's stream
    return output


class Candidate(Instance):
    """A user's model on one problem. Where the reference is cast to a half type, so is it, once it is constructed.

    `seed` is that of its constructor. Without `weights` it keeps those that it draws itself.
    """

    variant: CandidateVariant

    def __init__(
        self, variant: CandidateVariant, problem: Problem, *, share: bool = False, seed: int = 0, weights: bool = True
    ) -> None:
        self.source = variant.file.source
        self.seed, self.weights = seed, weights
        self.pairs: dict[str, Pair] = {}
        super().__init__(variant, problem, share=share)

    def _running(self, failure: str) -> contextlib.AbstractContextManager[None]:
        return _running(self.variant, self.flags, failure)

    def _construct(self, module: ModuleType, problem: Problem, pinned: _PinnedValues) -> nn.Module:
        arguments = mapped(torch.clone, problem.arguments)
        seed_all(self.seed)
        with (
            self._running("ModelNew could not be built from the reference's get_init_inputs"),
            hooks.register_module_parameter_registration_hook(pinned.register),
            hooks.register_module_buffer_registration_hook(pinned.register),
            torch.device(self.device),
            pinned,
        ):
            model = module.ModelNew(*arguments)
        if not isinstance(model, nn.Module):
            raise EarlyVerdict("invalid", "Its ModelNew is not a torch.nn.Module.")
        return model

    def _stated(self, own: Mapping[str, Slot], reference: Mapping[str, Slot]) -> list[StatedPair]:
        stated = [entry for entry in self.variant.mapping if entry.own in own]
        if len({theirs for _, theirs, _ in stated}) < len(stated):
            raise EarlyVerdict("unjudged", "mapping= gives one tensor of the reference to two of its own.")
        for mine, theirs, transposed in stated:
            if theirs not in reference:
                names = ", ".join(reference)
                raise EarlyVerdict("unjudged", f"mapping= names {theirs}, but the reference has only {names}.")
            flippable = not transposed or sum(size > 1 for size in reference[theirs].shape) <= 2
            if math.prod(own[mine].shape) != math.prod(reference[theirs].shape) or not flippable:
                shapes = f"{mine} is {list(own[mine].shape)} and {theirs} is {list(reference[theirs].shape)}"
                raise EarlyVerdict("unjudged", f"mapping= does not fit: {shapes}.")
        return stated

    def _with_weights(
        self, module: ModuleType, problem: Problem, draft: nn.Module, indices: Mapping[int, int]
    ) -> nn.Module:
        own, reference, given = _slots(draft), _slots(problem.model), state_of(problem.model)
        self.stated = self._stated(own, reference)
        self.pairs = match(own, reference, self.stated)
        self.unpaired = [name for name in reference if name not in self.pairs]
        spare = sum(math.prod(own[name].shape) for name in own.keys() - {pair.own for pair in self.pairs.values()})
        # Its unpaired tensors may hold one of the reference's: packed, padded or in pieces.
        self.may_hold_unpaired = any(math.prod(reference[name].shape) <= spare for name in self.unpaired)
        state = state_of(draft)
        values = {pair.own: _laid_out(given[name], pair, state[pair.own].shape) for name, pair in self.pairs.items()}
        pins = {indices[id(state[name])]: value for name, value in values.items() if id(state[name]) in indices}
        model = self._construct(module, problem, _PinnedValues(pins))
        for name, tensor in state_of(model).items():
            if name in values:
                tensor.data.copy_(values[name])
        return model

    def set_up(self, problem: Problem, share: bool) -> None:
        self.folder = extensions.build_folder(self.source.path, self.device)
        with extensions.move_into(self.folder):
            module, self.flags = _import(self.variant, problem.case)
            model = self._construct(module, problem, pinned := _PinnedValues({}))
            if self.weights:
                indices = {id(tensor): index for index, tensor in reversed(list(enumerate(pinned.registered)))}
                model = self._with_weights(module, problem, model, indices)
        with self._running("Moving it to the device failed"):
            model.to(device=self.device, dtype=DTYPES.get(problem.case.workload.precision))
            model.train(problem.model.training)
        if problem.without_dropout:
            dropout.switch_off_layers(model)
        self.model = model
        self.forward = partial(_keeping_the_stream, model, self.device) if self.device.type == "cuda" else model
        given = state_of(problem.model).items()
        self.shapes = {name: tensor.shape for name, tensor in given if not isinstance(tensor, nn.Parameter)}

    def state(self) -> dict[str, Tensor]:
        """Its counterparts of the reference's buffers and attributes, as views in the reference's layout."""
        own = state_of(self.model)
        found = {name: (own[pair.own], pair) for name, pair in self.pairs.items() if pair.own in own}
        return {
            name: _laid_out(tensor, pair, self.shapes[name])
            for name, (tensor, pair) in found.items()
            if name in self.shapes and tensor.numel() == self.shapes[name].numel()
        }

    def restore(self, problem: Problem) -> None:
        super().restore(problem)
        for name, count in self.model.named_buffers():
            if name.endswith(COUNTER):
                count.data.zero_()

    def parameters(self) -> dict[str, Tensor]:
        """None: it may repack them on its first call. Real damage shows in the calls that follow."""
        return {}

    def __call__(self, around: contextlib.AbstractContextManager[object] | None = None) -> Any:
        if self.calls:
            return super().__call__(around)
        with caught_builds.recording(self.variant.file):  # it may build on its first call
            return super().__call__(around)


def instance_of(variant: Variant, problem: Problem, *, share: bool = False) -> Instance:
    if isinstance(variant, CandidateVariant):
        return Candidate(variant, problem, share=share)
    return Instance(variant, problem, share=share)
