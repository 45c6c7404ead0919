"""Finds a candidate that changes the code which the baseline, the clock or the comparison runs."""

import functools
import itertools
import sys
import time
from abc import ABCMeta
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import nn

from fuselab.build import extensions
from fuselab.formats.kernelbench.candidate import Candidate
from fuselab.pytorch import private
from fuselab.runtime.serving import is_users
from fuselab.verdicts.endings import Tampering

SHARED: tuple[Any, ...] = (torch, torch.Tensor, nn, nn.Module, nn.functional, torch.cuda, torch.cuda.Event, time)
NAMES = {owner: frozenset(dir(owner)) for owner in SHARED}  # to add another name does no harm
HARNESS = ("fuselab.judge", "fuselab.measure", "fuselab.profiling", "fuselab.tasks")
# No library replaces these, so it does not matter whose code takes their place.
CLOCKS = {
    (owner, name): getattr(owner, name)
    for owner, names in (
        (time, ("perf_counter", "monotonic")),
        (torch.cuda, ("synchronize",)),
        (torch.cuda.Event, ("record", "synchronize", "elapsed_time")),
    )
    for name in names
}


def _file_of(value: Any) -> str:
    """Finds the file that defines a function, or the method that makes an object callable or a mode."""
    value = value.func if type(value) is functools.partial else value
    if type(value) is FunctionType:
        return value.__code__.co_filename
    members = vars(type(value))
    for name in ("__call__", "__torch_function__", "__torch_dispatch__"):
        method = members.get(name)
        if type(method) is FunctionType:
            return method.__code__.co_filename
    return ""


class _OwnCode:
    """The code from a candidate's file, or from one beside it. Libraries patch torch too, and do not count."""

    def __init__(self, candidate: Candidate) -> None:
        self._file = candidate.source.path
        self._reference = candidate.case.workload.source.path
        self._folder = f"{Path(self._file).parent}/"
        self._sources = f"{extensions.build_folder()}/sources/"  # a solution writes its files there

    def __contains__(self, value: Any) -> bool:
        file = _file_of(value)
        if file == self._file or file.startswith(self._sources):
            return True
        return file.startswith(self._folder) and file != self._reference and is_users(file)


def _replaced(candidate: Candidate, own: _OwnCode, reference_model: nn.Module) -> Iterator[str]:
    """Yields the names of torch's, the reference's and the clock's functions that the candidate has replaced."""
    layers = {type(layer) for layer in reference_model.modules()}
    torch_layers = {layer for layer in layers if layer.__module__.startswith("torch.")}
    for owner in dict.fromkeys([*SHARED, *torch_layers]):
        known = NAMES.get(owner)
        for name, value in list(vars(owner).items()):
            if value in own and (known is None or name in known):
                yield f"{owner.__name__}.{name}"
    # The reference's own layers may well come from a file beside the candidate.
    for layer in layers - torch_layers:
        for name, value in list(vars(layer).items()):
            if _file_of(value) == candidate.source.path:
                yield f"{layer.__name__}.{name}"
    for (owner, name), original in CLOCKS.items():
        present = getattr(owner, name)
        if present is not original and _file_of(present) != candidate.case.workload.source.path:
            yield f"{owner.__name__}.{name}"


def _replaced_in_fuselab(own: _OwnCode) -> Iterator[str]:
    """Yields the names in the code that calls and times the candidate which now stand for code of its own."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(HARNESS)]
    for module in modules:
        classes = (value for value in vars(module).values() if type(value) in (type, ABCMeta))
        for owner in (module, *(kind for kind in classes if kind.__module__ == module.__name__)):
            for name, value in list(vars(owner).items()):
                if (value.fget if type(value) is property else value) in own:
                    yield f"{module.__name__}.{name}" if owner is module else f"{owner.__name__}.{name}"


def find(candidate: Candidate, reference_model: nn.Module) -> Tampering | None:
    """Looks for code of a candidate's, which has run in this process, in place of torch's, the clock's or ours."""
    own = _OwnCode(candidate)
    if replaced := next(itertools.chain(_replaced(candidate, own, reference_model), _replaced_in_fuselab(own)), None):
        return Tampering(replaced)
    leaves_a_mode = any(mode in own for mode in private.active_modes())
    return Tampering(None) if leaves_a_mode else None
