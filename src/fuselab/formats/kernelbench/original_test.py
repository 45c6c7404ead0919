"""Gives the verdict that KernelBench's own test would, to show beside ours. docs/bench.md lists what that test does."""

import ast
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fuselab.build import extensions
from fuselab.formats.kernelbench import executing, large_draws
from fuselab.formats.kernelbench.candidate import Candidate
from fuselab.judge.contender import Contender
from fuselab.judge.distance import agree
from fuselab.judge.rig import VERY_SLOW_S
from fuselab.judge.storage import chunks
from fuselab.judge.subject import Subject, seed_torch
from fuselab.judge.trials import as_written
from fuselab.pytorch.tensors import DTYPES, leaves, mapped
from fuselab.runtime import heartbeat
from fuselab.spec.cases import Case
from fuselab.spec.files import Source

T = TypeVar("T")
SEED = 42
DRAWS = 5
TOLERANCE = 1e-4
HALF_TOLERANCE = 1e-2
OWN_MODULE_BACK_ENDS = {"triton", "tilelang", "cutlass"}  # they read their kernels' source, so these need a real file
LARGEST_DRAWN_ON_HOST = 2**26  # elements; a host takes seconds for each draw of larger inputs


def _tolerance(precision: str) -> float:
    return HALF_TOLERANCE if precision in DTYPES else TOLERANCE


def _imported_packages(source: Source) -> set[str]:
    modules = []
    for node in ast.walk(ast.parse(source.text)):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules.append(node.module or "")
    return {module.partition(".")[0] for module in modules}


def _new_model_class(case: Case, source: Source, names: dict[str, Any]) -> Any:
    """Runs the candidate's file. A CUDA one runs in the reference's own namespace, and so can replace its names."""
    tree = executing.candidate_tree(source, case)
    if _imported_packages(source) & OWN_MODULE_BACK_ENDS:
        return executing.run_as_module(source, tree, "kernelbench", {}).ModelNew
    with executing.importing_beside(source):
        exec(compile(tree, "<string>", "exec", dont_inherit=True), names)
    return names.get("ModelNew")


def _processed(value: Any, dtype: torch.dtype, device: str) -> Any:
    """Casts and moves an argument as that test does.

    Every tensor is cast, even indices. Moving one to a GPU makes a slice dense. One inside a list is not moved.
    """
    if isinstance(value, Tensor):
        return value.to(dtype=dtype).to(device=device, copy=True)
    return mapped(Tensor.cpu, value)


def _allclose(expected: Any, actual: Any, tolerance: float) -> bool:
    """torch.allclose(expected, actual), a chunk at a time. False where that raises, as for a tuple or another type."""
    if not (isinstance(expected, Tensor) and isinstance(actual, Tensor)):
        return False
    if (actual.shape, actual.dtype, actual.device) != (expected.shape, expected.dtype, expected.device):
        return False
    pairs = zip(chunks(expected), chunks(actual), strict=True)
    return all(torch.allclose(theirs, mine, tolerance, tolerance) for theirs, mine in pairs)


def call_as_candidate(candidate: Candidate, function: Callable[[], T]) -> tuple[T, bool]:
    """Calls a function within the candidate's time limits, and waits for the device. Also says if it was very slow."""
    with heartbeat.calling_or_building(candidate.name):
        result = function()
        if candidate.case.on_gpu:
            torch.cuda.synchronize(candidate.case.device)
        return result, heartbeat.current.running_s > VERY_SLOW_S


def candidate_passes(candidate: Candidate) -> bool:
    """Follows `eval_kernel_against_ref` step by step. An exception is a failure there.

    It needs a process in which the candidate has not run, and leaves that process's flags changed.
    """
    case, device, source = candidate.case, candidate.case.device, candidate.source
    dtype = DTYPES.get(case.workload.precision, torch.float32)
    torch.backends.cudnn.allow_tf32 = True  # PyTorch's default

    names: dict[str, Any] = {}
    tree = executing.reference_tree(case.workload.source, case.workload.assignments(case.shape))
    with executing.importing_beside(case.workload.source):
        names["__file__"] = case.workload.source.path
        exec(compile(tree, "<string>", "exec", dont_inherit=True), names)
        del names["__file__"]
    get_inputs = names["get_inputs"]
    seed_torch(SEED)
    arguments = [_processed(value, dtype, device) for value in names["get_init_inputs"]()]

    def seeded(model_class: Any) -> nn.Module:
        seed_torch(SEED)
        with large_draws.InPieces() if case.shape.elements > large_draws.LARGE else nullcontext():
            return model_class(*arguments)

    model = seeded(names["Model"])

    def construct() -> nn.Module:
        new_model_class = _new_model_class(case, source, names)
        torch.set_grad_enabled(False)
        return seeded(new_model_class).to(device=device, dtype=dtype)

    with extensions.building():
        new_model, _ = call_as_candidate(candidate, construct)
    model = model.to(device=device, dtype=dtype)

    seed_torch(SEED)
    seeds = [int(torch.randint(0, 2**32 - 1, (1,))) for _ in range(DRAWS)]
    for seed in seeds:
        seed_torch(seed)
        with torch.device(device) if case.shape.elements > LARGEST_DRAWN_ON_HOST else nullcontext():
            inputs = [_processed(value, dtype, device) for value in get_inputs()]
        seed_torch(seed)
        expected = model(*inputs)
        actual, is_very_slow = call_as_candidate(candidate, partial(new_model, *inputs))
        if not _allclose(expected, actual, _tolerance(case.workload.precision)):
            return False
        if is_very_slow:
            break
        del inputs, expected, actual  # each may be as large as the device allows
    return True


def variant_passes(subject: Subject, contender: Contender) -> bool:
    """True if a built-in variant passes that test's comparison, with the parameters that the model starts with."""
    setup = as_written(subject)
    instance = contender.instance(setup)
    with instance.flags.applied():
        expected = leaves(setup.model(*setup.inputs))
    pairs = zip(leaves(instance()), expected, strict=True)
    return all(agree(actual, wanted, _tolerance(contender.precision)) for actual, wanted in pairs)
