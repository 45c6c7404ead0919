"""Runs a user's model without data, to find the shapes and the type that it has at given sizes."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import torch

from fuselab.formats.kernelbench.executing import run_reference
from fuselab.formats.kernelbench.loading import as_arguments
from fuselab.formats.kernelbench.shrinking import shrunk
from fuselab.pytorch import private
from fuselab.pytorch.flags import Flags
from fuselab.pytorch.state import state_of
from fuselab.pytorch.tensors import DTYPES, leaves
from fuselab.spec.shapes import Assignments, Gemm, Shape
from fuselab.spec.workloads import Definition, SweptModel, Workload
from fuselab.verdicts import Precision

MOST_TRIED = 24  # top-level names, in the search for those that set the GEMM's sizes


class Sized(NamedTuple):
    """A workload's shapes, and the half type that it runs in, if any."""

    shapes: list[Shape]
    half_type: Precision | None = None


class _DryRun(NamedTuple):
    """What a call on the meta device showed."""

    gemms: list[Gemm]
    elements: int  # of the inputs, the model and the GEMMs' outputs
    normalises_batches: bool


class _Products(private.DispatchMode):
    """Appends each matrix product to `gemms`."""

    def __init__(self, gemms: list[Gemm]) -> None:
        super().__init__()
        self.gemms = gemms

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            batch, in_features = args[-2].shape
            self.gemms.append(Gemm(batch, in_features, result.shape[1]))
        return result


def _elements(tree: Any) -> int:
    return sum(tensor.numel() for tensor in leaves(tree))


def _dry_run(workload: Workload, sizes: Assignments) -> _DryRun:
    """Calls the model on the meta device, as far as it gets. One that refuses these sizes says so when it is run."""
    gemms: list[Gemm] = []
    elements = 0
    normalises = False
    with contextlib.suppress(Exception), Flags().applied(), torch.device("meta"):
        module = run_reference(workload.source, sizes)
        inputs = as_arguments(module.get_inputs())
        elements = _elements(inputs)
        model = module.Model(*module.get_init_inputs())
        elements += _elements(state_of(model))
        normalises = any(isinstance(layer, private.BatchNormBase) for layer in model.modules())
        with _Products(gemms):
            model(*inputs)
    return _DryRun(gemms, elements + sum(gemm.batch * gemm.out_features for gemm in gemms), normalises)


class _Results(private.DispatchMode):
    """Notes the most elements that any operator's result has. A view takes no memory, and does not count."""

    largest = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.largest = max(self.largest, _elements(result))
        return result


def largest_step(workload: Workload, shape: Shape) -> int:
    """Counts the elements of a model's largest intermediate result, as far as a call on the meta device gets."""
    results = _Results()
    with contextlib.suppress(Exception), Flags().applied(), torch.device("meta"):
        module = run_reference(workload.source, workload.assignments(shape))
        model = module.Model(*module.get_init_inputs())
        inputs = as_arguments(module.get_inputs())
        with results:
            model(*inputs)
    return results.largest


def examine(model: SweptModel) -> SweptModel:
    """Finds the names that set a GEMM's sizes, however they are spelt, by doubling each. Earlier GEMMs come first."""
    module = run_reference(model.source)
    own = _dry_run(model, ())
    found = model.size_names
    names = [name for name in model.top_level_names if type(getattr(module, name, None)) is int]

    @functools.cache
    def doubled(name: str) -> dict[int, Gemm]:
        return dict(enumerate(_dry_run(model, ((name, 2 * getattr(module, name)),)).gemms))

    for (index, gemm), size, name in itertools.product(enumerate(own.gemms), Gemm._fields, names[:MOST_TRIED]):
        is_free = size not in found and name not in found.values()
        if is_free and getattr(doubled(name).get(index, gemm), size) == 2 * getattr(gemm, size):
            found[size] = name
    return replace(model, gemm_names=tuple(found.items()), batch_statistics=own.normalises_batches)


def _by_largest_gemm(model: SweptModel, chosen: Assignments, defaults: ModuleType) -> Shape:
    """A shape with the sizes of the largest GEMM. It goes by those alone if they say all that was set."""
    dry = _dry_run(model, chosen)
    values = vars(defaults) | dict(chosen)
    gemm = max(dry.gemms, key=lambda gemm: gemm.flops, default=None)
    named: list[Any] = [values.get(model.size_names.get(size, "")) for size in Gemm._fields]
    only_those = dict(chosen).keys() <= set(model.size_names.values()) and all(type(size) is int for size in named)
    if only_those and (gemm is None or tuple(named) == gemm):
        return Shape.of_gemm(*named)
    return replace(Shape(*gemm or ()), elements=dry.elements, chosen=chosen)


def _by_names(workload: Workload, chosen: Assignments) -> Shape:
    """A shape with the sizes that the file names. The model is built, and not called, since it may be of any kind."""
    module = run_reference(workload.source, chosen)
    values = {size: getattr(module, name, None) for size, name in workload.gemm_names}
    try:
        with torch.device("meta"):
            elements = _elements((module.get_inputs(), state_of(module.Model(*module.get_init_inputs()))))
    except (RuntimeError, NotImplementedError, AssertionError) as error:
        if "overflow" in str(error):
            raise
        elements = 0  # a file that needs real values counts as small
    sizes = {size: value for size, value in values.items() if type(value) is int}
    return Shape(**sizes, elements=elements, chosen=chosen)


def _commonest_type(module: ModuleType) -> torch.dtype | None:
    """The type of most of the real numbers in the inputs, or else in the parameters."""
    real = [x for x in leaves(module.get_inputs()) if x.is_floating_point()]
    real = real or [x for x in module.Model(*module.get_init_inputs()).parameters() if x.is_floating_point()]
    counts: Counter[torch.dtype] = Counter()
    for x in real:
        counts[x.dtype] += x.numel()
    return max(counts, key=counts.__getitem__, default=None)


def _half_type(workload: Workload, shape: Shape) -> Precision | None:
    if workload.precision in DTYPES:
        return workload.precision
    dtype = None
    for device in ("meta", "cpu"):  # a file may need real values. One that fails on both says why when it is run
        with contextlib.suppress(Exception), torch.device(device):
            dtype = _commonest_type(run_reference(workload.source, workload.assignments(shape)))
            break
    return next((name for name, half in DTYPES.items() if half == dtype), None)


def shapes_of(workload: Workload, grid: Sequence[Assignments], *, shrink: bool = False) -> Sized:
    """Gives a user's model a shape for each set of sizes. With `shrink`, its other sizes are made smaller first."""
    if isinstance(workload, Definition):  # it can shrink only to the smallest that it lists
        return Sized([next(one.shape for one in workload.listed if not one.ending)], workload.half_type)
    if isinstance(workload, SweptModel):
        defaults = run_reference(workload.source)
        shapes = [_by_largest_gemm(workload, chosen, defaults) for chosen in grid]
    else:
        shapes = [_by_names(workload, shrunk(workload.source, chosen) if shrink else chosen) for chosen in grid]
    return Sized(shapes, _half_type(workload, min(shapes, key=lambda shape: shape.order)))
