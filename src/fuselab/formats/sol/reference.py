"""Runs a definition's reference as a module."""

import ast
import functools
import re
from types import ModuleType

import torch

from fuselab.formats.kernelbench.executing import run_as_module
from fuselab.pytorch.flags import Flags
from fuselab.spec.files import Source

A_GPU = re.compile(r"cuda(:\d+)?")


def _point_at(tree: ast.Module, device: torch.device) -> None:
    """Puts that device wherever the code names a GPU as `torch.device("cuda")`, `to("cuda")` or `device="cuda"`."""
    for call in ast.walk(tree):
        if not isinstance(call, ast.Call):
            continue
        named = [keyword.value for keyword in call.keywords if keyword.arg == "device"]
        if isinstance(call.func, ast.Attribute) and call.func.attr in ("device", "to") and len(call.args) == 1:
            named += call.args
        for value in named:
            if isinstance(value, ast.Constant) and isinstance(value.value, str) and A_GPU.fullmatch(value.value):
                value.value = str(device)


@functools.cache
def module_of(path: str, code: str, device: torch.device) -> ModuleType:
    """Runs the reference of the definition at that path, once for a process and a device."""
    source = Source(f"{path} (reference)", code)  # a traceback counts lines within that field
    tree = ast.parse(code)
    _point_at(tree, device)
    with Flags().applied(), torch.device("cpu"):  # it sets no flag for others, and has the usual default device
        return run_as_module(source, tree, str(device), {})
