"""Turns the arguments of `assert_correct` into a subject and a contender for the judge."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn

from fuselab.judge.contender import Contender
from fuselab.judge.matching import match
from fuselab.judge.pairing import PairedInstance, laid_out, slots_of
from fuselab.judge.passes import Forward
from fuselab.judge.subject import Function, Setup, Subject
from fuselab.pytorch.state import copy_of, state_of
from fuselab.pytorch.tensors import leaves
from fuselab.verdicts import Precision

Inputs = Sequence[Any] | Mapping[str, Any] | Tensor
CLASS_OF: dict[torch.dtype, Precision] = {
    torch.float64: "fp32",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
}


def _arguments(inputs: Inputs) -> tuple[tuple[Any, ...], Forward]:
    if isinstance(inputs, Mapping):
        return tuple(inputs.values()), Forward(keywords=tuple(inputs))
    if isinstance(inputs, Tensor):
        return (inputs,), Forward()
    if isinstance(inputs, tuple | list):
        return tuple(inputs), Forward()
    raise TypeError(f"inputs must be a tuple of arguments or a dict of keywords, and is a {type(inputs).__name__}")


def _device(tensors: Sequence[Tensor]) -> torch.device:
    """The device that the kernel runs on. Some of its inputs, such as lengths, may be on the CPU."""
    if not tensors:
        raise ValueError("there is no tensor among the inputs")
    others = {x.device for x in tensors if x.device.type != "cpu"}
    if len(others) > 1 or any(device.type != "cuda" for device in others):
        raise ValueError(f"the tensors must be on the CPU or on one CUDA device, and are on {sorted(map(str, others))}")
    return others.pop() if others else torch.device("cpu")


def _accuracy_class(tensors: Sequence[Tensor], stated: Precision | None) -> Precision:
    """The stated class, or else that of the least accurate type among the tensors."""
    classes: tuple[Precision, ...] = get_args(Precision)
    if stated not in (None, *classes):
        raise ValueError(f"precision must be one of {', '.join(classes)}, and is {stated!r}")
    types = {x.dtype for x in tensors if x.is_floating_point()}
    if unknown := types - CLASS_OF.keys():
        raise ValueError(f"there is no accuracy class for {unknown.pop()}: convert to it inside the two functions")
    return stated or max((CLASS_OF[dtype] for dtype in types), key=classes.index, default="fp32")


def _seed(device: torch.device, seed: int) -> None:
    """Seeds the CPU's generator and that device's. `torch.manual_seed` would also seed those that are not restored."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def are_modules(kernel: Callable[..., Any], reference: Callable[..., Any]) -> bool:
    """True if the judge can give both the same weights. Otherwise each keeps whatever it holds."""
    return isinstance(kernel, nn.Module) and isinstance(reference, nn.Module)


def _without_weights(function: Callable[..., Any]) -> Function:
    """Wraps any callable so that the judge sees no parameters to vary."""
    return Function(function.__call__ if isinstance(function, nn.Module) else function)


def subject_of(
    kernel: Callable[..., Any], reference: Callable[..., Any], inputs: Inputs, precision: Precision | None, seed: int
) -> Subject:
    """Makes the subject of the forward pass."""
    for role, function in {"kernel": kernel, "reference": reference}.items():
        if not callable(function):
            raise TypeError(f"{role} must be a function or a module, and is a {type(function).__name__}")
    arguments, passes = _arguments(inputs)
    weights = list(reference.parameters()) if isinstance(reference, nn.Module) else []
    tensors = [*leaves(arguments), *weights]
    device = _device(tensors)
    model = reference if isinstance(reference, nn.Module) and are_modules(kernel, reference) else None
    return Subject(
        make_model=partial(copy_of, _without_weights(reference) if model is None else model),
        draw_inputs=lambda: arguments,
        passes=passes,
        device=str(device),
        seed=seed,
        reseed=partial(_seed, device),
        training=model is not None and model.training,
        precision=_accuracy_class(tensors, precision),
    )


@dataclass(frozen=True, kw_only=True)
class ModuleContender(Contender):
    """A module of the user's. Each instance is a copy of it, with the reference's weights."""

    module: nn.Module

    def instance(self, setup: Setup, *, share: bool = False) -> "_ModuleInstance":
        return _ModuleInstance(self, setup, share=share)


class _ModuleInstance(PairedInstance):
    contender: ModuleContender

    def build(self, setup: Setup, share: bool) -> None:
        model = copy_of(self.contender.module).train(setup.model.training)
        pairs = match(slots_of(model), slots_of(setup.model), ())
        own = state_of(model)
        given = state_of(setup.model)
        if lacking := [name for name, _ in setup.model.named_parameters() if name not in pairs]:
            raise ValueError(f"the kernel has no tensor that fits the reference's {', '.join(lacking)}")
        for name, pair in pairs.items():
            own[pair.own].data.copy_(laid_out(given[name], pair, own[pair.own].shape))
        self.adopt(model, pairs, setup)
        self.forward = model


def contender_of(kernel: Callable[..., Any], reference: Callable[..., Any], precision: Precision) -> Contender:
    """Makes the contender, which never changes the user's own module."""
    name = getattr(kernel, "__name__", type(kernel).__name__)
    if not isinstance(kernel, nn.Module):
        return Contender(name=name, precision=precision, make=lambda _: kernel)
    if are_modules(kernel, reference):
        return ModuleContender(name=name, precision=precision, module=kernel)
    return Contender(name=name, precision=precision, make=lambda _: copy_of(kernel))
