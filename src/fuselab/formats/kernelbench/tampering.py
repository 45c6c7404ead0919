"""Finds a candidate that changes the code which the baseline, the clock or the comparison runs."""

import functools
import time
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import nn

from fuselab.formats.kernelbench.candidate import Candidate
from fuselab.pytorch import private
from fuselab.runtime.serving import is_users
from fuselab.verdicts.endings import Tampering

SHARED: tuple[Any, ...] = (torch, torch.Tensor, nn, nn.Module, nn.functional, torch.cuda, torch.cuda.Event, time)
NAMES = {owner: frozenset(dir(owner)) for owner in SHARED}  # to add another name does no harm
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
    """Of a function, or of the method that makes an object callable or a mode."""
    value = value.func if type(value) is functools.partial else value
    methods = (vars(type(value)).get(name) for name in ("__call__", "__torch_function__", "__torch_dispatch__"))
    return next((code.__code__.co_filename for code in (value, *methods) if type(code) is FunctionType), "")


def find(candidate: Candidate, reference_model: nn.Module) -> Tampering | None:
    """Looks for code of a candidate's, which has run in this process, in place of torch's or the clock's.

    Libraries patch torch too, so only code from the candidate's file and from those beside it counts.
    """
    folder, reference = f"{Path(candidate.source.path).parent}/", candidate.case.workload.source.path

    def is_its_own(value: Any) -> bool:
        file = _file_of(value)
        return file == candidate.source.path or (file.startswith(folder) and file != reference and is_users(file))

    layers = {type(layer) for layer in reference_model.modules()}
    torchs = [*SHARED, *(layer for layer in layers if layer.__module__.startswith("torch."))]
    # The reference's own layers may well come from a file beside the candidate.
    replaced = [
        f"{owner.__name__}.{name}"
        for owner in dict.fromkeys([*torchs, *layers])
        for name, value in list(vars(owner).items())
        if name in NAMES.get(owner, (name,))
        and (is_its_own(value) if owner in torchs else _file_of(value) == candidate.source.path)
    ]
    replaced += [
        f"{owner.__name__}.{name}"
        for (owner, name), was in CLOCKS.items()
        if (now := getattr(owner, name)) is not was and _file_of(now) != reference
    ]
    if replaced:
        return Tampering(replaced[0])
    return Tampering(None) if any(map(is_its_own, private.active_modes())) else None
