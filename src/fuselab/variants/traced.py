"""Runs any model on one of our GEMMs, with the epilogues that tracing finds in it. The rest is Inductor's."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar, get_args

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fuselab.compiler import launch, nodes, source, training
from fuselab.compiler.export import Exported, export
from fuselab.compiler.program import SECOND_PASS
from fuselab.compiler.rewrite import Fusion, operands_of
from fuselab.compiler.stages import Stages, Subgraph, type_of_products
from fuselab.compiler.unfused import passes_of
from fuselab.pytorch import private
from fuselab.pytorch.flags import Flags
from fuselab.pytorch.state import state_of
from fuselab.pytorch.tensors import leaves
from fuselab.spec.shapes import Gemm
from fuselab.spec.workloads import Outline
from fuselab.variants import Epilogue, Forward
from fuselab.variants.baselines import INDUCTOR_OPTIONS
from fuselab.variants.facts import WHOLE_BATCH
from fuselab.verdicts.endings import Halt, Skipped

T = TypeVar("T")
MOST_KEPT = 4
_kept: dict[object, Any] = {}


class _Way(NamedTuple):
    """A variant's GEMM, and where its epilogues run."""

    library: str
    gemm: str | None
    placement: Epilogue


class _Traced(NamedTuple):
    """An exported model, with those of its subgraphs that have been compiled."""

    exported: Exported
    compiled: dict[Subgraph, Forward]  # every variant runs the same code between its GEMMs


def _remembered(purpose: object, model: nn.Module, inputs: tuple[Any, ...], make: Callable[[], T]) -> T:
    """Returns what `make` does, or what it recently did for a model and inputs like these.

    A variant is set up anew for each input that it is judged on, and tracing takes a second.
    """

    def looks(value: Any) -> object:
        if not isinstance(value, Tensor):
            return repr(value)
        return value.shape, value.stride(), value.dtype, value.device, value.requires_grad

    settings = [value for layer in model.modules() for name, value in vars(layer).items() if not name.startswith("_")]
    key = purpose, type(model), *map(looks, private.tree_leaves((inputs, state_of(model), settings)))
    if key not in _kept:
        if len(_kept) >= MOST_KEPT:
            del _kept[next(iter(_kept))]
        _kept[key] = make()
    return _kept[key]


def _traced(model: nn.Module, inputs: tuple[Any, ...]) -> _Traced:
    return _remembered("export", model, inputs, lambda: _Traced(export(model, inputs), {}))


def _tensors(graph_nodes: Iterable[Node]) -> list[Tensor]:
    return leaves([node.meta.get("val") for node in graph_nodes])


def _compiled(subgraph: Subgraph) -> Forward:
    """Compiles a subgraph with Inductor, unless it only takes views."""
    if not subgraph.work:
        return subgraph.module.forward
    with private.FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True) as mode:
        examples = private.tree_map_only(
            Tensor,
            lambda like: torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device),
            [node.meta.get("val") for node in subgraph.inputs],
        )
    # Without a context, Inductor takes no data-dependent size, and caches no graph.
    with private.tracing(private.TracingContext(mode)):
        compiled = private.compile_aten_graph(subgraph.module, examples, dict(INDUCTOR_OPTIONS))
    name = f"inductor::{'_'.join(nodes.step_names(map(nodes.step_of, subgraph.work)))}"

    def run(*inputs: Any) -> Any:
        with private.profiled_as_operator(name):  # a CPU's trace would not show Inductor's loops
            return compiled(*inputs)

    return run


def _placed(fusion: Fusion, wanted: Epilogue, gemm: str | None) -> Epilogue:
    """Returns where an epilogue runs in a variant with that GEMM, which wants it there."""
    fits = launch.fits_inside(fusion.program, gemm, fusion.weight.device)
    return "fused" if wanted == "inside" and not fits else wanted


def _launches(stages: Stages, way: _Way) -> dict[Node, launch.Launch]:
    """Builds the products, and returns their launches by node. All that take the same GEMM are built together."""
    library, gemm, _ = way
    by_kernel: dict[tuple[str | None, Epilogue], list[Fusion]] = {}
    for fusion in stages.fusions:
        transposed = gemm == "tuned" and launch.reads_transposed(fusion.weight)
        placement = _placed(fusion, way.placement, gemm)
        by_kernel.setdefault(("transposed" if transposed else gemm, placement), []).append(fusion)
    launches: dict[Node, launch.Launch] = {}
    for (kernel, placement), own in by_kernel.items():
        programs = [fusion.program for fusion in own]
        device = own[0].weight.device
        if kernel and placement == "inside":
            built = launch.inside(programs, kernel, library, device)
        else:
            built = launch.after(programs, kernel, library, device, fused=placement == "fused")
        launches.update(zip((fusion.call for fusion in own), built, strict=True))
    for stage in stages.batched:
        result = nodes.value_of(stage.call)
        launches[stage.call] = launch.batched(gemm, nodes.TYPES[result.dtype], library, result.device)
    return launches


def _assembled(stages: Stages, way: _Way, compiled: dict[Subgraph, Forward] | None = None) -> training.Run:
    """Makes the function that runs the stages, with the products on that GEMM.

    `compiled` has the subgraphs that need no compiling again, and gets the others.
    """
    compiled = {} if compiled is None else compiled
    with Flags({"deterministic": 0}).applied():  # the judge's NaN fill would change what Inductor writes
        launches = _launches(stages, way)
        compiled.update({stage: _compiled(stage) for stage in stages.subgraphs if stage not in compiled})
    runs = [compiled[stage] if isinstance(stage, Subgraph) else launches[stage.call] for stage in stages.in_order]
    return stages.joined(runs)


def _for_inference(model: nn.Module, inputs: tuple[Any, ...], way: _Way) -> Forward:
    with Flags({"deterministic": 0}).applied():
        exported, compiled = _traced(model, inputs)
    return exported.forward_of(model, inputs, _assembled(exported.stages, way, compiled))


def _for_training(model: nn.Module, inputs: tuple[Any, ...], way: _Way) -> Forward:
    purpose = way, torch.are_deterministic_algorithms_enabled()
    assemble = partial(_assembled, way=way)
    step = _remembered(purpose, model, inputs, lambda: training.differentiable(model, inputs, assemble))
    return lambda *given: step(model, given)


def _halt_unless_it_multiplies(gemm: str | None, dtype: torch.dtype) -> None:
    if gemm and nodes.TYPES[dtype] not in source.GEMMS[gemm].elements:
        raise Halt(Skipped(f"The model is in {str(dtype).removeprefix('torch.')}, which this GEMM does not multiply."))


def compose(model: nn.Module, library: str, gemm: str | None, placement: Epilogue) -> Forward:
    """Makes a model's forward from that GEMM. It traces and builds on its first call, for those inputs' shapes.

    Where gradients are on, its backward pass runs on that GEMM too.
    """
    made: dict[tuple[bool, bool], Forward] = {}

    def forward(*inputs: Any) -> Any:
        is_training = torch.is_grad_enabled()
        # The judge turns determinism on for some calls, and AOTAutograd refuses those unless it traced under it.
        mode = is_training, is_training and torch.are_deterministic_algorithms_enabled()
        if mode not in made:
            _halt_unless_it_multiplies(gemm, type_of_products(model, inputs))
            make = _for_training if is_training else _for_inference
            made[mode] = make(model, inputs, _Way(library, gemm, placement))
        return made[mode](*inputs)

    return forward


def _moved(fusion: Fusion, placement: Epilogue) -> int:
    """Counts the values that a GEMM writes, and that its epilogue reads and writes."""
    whole = fusion.program
    batch, out = nodes.value_of(fusion.outputs[0]).shape
    if placement == "inside":
        return batch * out + whole.values_moved(batch, out)
    moved = batch * out * whole.sides
    for program in passes_of(whole, fused=placement == "fused"):
        matrices = len(program.arguments_read()) + program.computes  # it reads its source, and may write y
        moved += matrices * batch * out + program.values_moved(batch, out)
    return moved


def _moved_by_tuned(fusion: Fusion) -> int:
    """Counts the same for the tuned GEMM. On a GPU it takes a gate too, and may normalise without a second pass."""
    y = nodes.value_of(fusion.outputs[0])
    is_one_pass = fusion.program.normalisation and y.is_cuda and len(y) <= WHOLE_BATCH
    return _moved(fusion, "inside") - (SECOND_PASS * y.numel() if is_one_pass else 0)


def _is_bookkeeping(node: Node) -> bool:
    """True for a check of a size, or a counter such as BatchNorm's, which nobody thinks of as a step."""
    return all(tensor.dim() == 0 and tensor.dtype == torch.int64 for tensor in _tensors([node]))


def outline(model: nn.Module, inputs: tuple[Any, ...]) -> Outline:
    """Describes the GEMMs and epilogues of a model's forward pass."""
    return _outline_of([_traced(model, inputs).exported.stages])


def outline_of_training(model: nn.Module, inputs: tuple[Any, ...]) -> Outline:
    """Describes those of both passes, for the gradients that the model's parameters and those inputs require."""
    return _outline_of(training.both_passes(model, inputs))


def _outline_of(passes: Sequence[Stages]) -> Outline:
    """Lists the GEMMs and their epilogues, and counts the values that each placement of the epilogues moves.

    A subgraph of Inductor's counts as one read of its inputs and one write of its outputs.
    """
    fusions = [fusion for stages in passes for fusion in stages.fusions]
    subgraphs = [subgraph for stages in passes for subgraph in stages.subgraphs if subgraph.work]
    gemms = [Gemm(len(fusion.x), *reversed(fusion.weight.shape)) for fusion in fusions]
    ends = [node for subgraph in subgraphs for node in (*subgraph.inputs, *subgraph.outputs)]
    by_inductor = sum(tensor.numel() for tensor in _tensors(ends))
    moved: dict[str, int] = {
        placement: by_inductor + sum(_moved(fusion, _placed(fusion, placement, gemm=None)) for fusion in fusions)
        for placement in get_args(Epilogue)
    }
    if (least := by_inductor + sum(map(_moved_by_tuned, fusions))) != moved["inside"]:
        moved["tuned"] = least
    # A batched product counts as one tall product, and its further weights as values moved.
    for stage in (stage for stages in passes for stage in stages.batched):
        x, weight = operands_of(stage.call)
        gemms.append(Gemm(len(x) * x.shape[1], x.shape[2], weight.shape[1]))
        for placement in moved:
            moved[placement] += nodes.value_of(stage.call).numel() + (len(weight) - 1) * weight.shape[1:].numel()
    left = (node for subgraph in subgraphs for node in subgraph.work if not _is_bookkeeping(node))
    programs = dict.fromkeys(fusion.program for fusion in fusions)
    return Outline(
        gemms=tuple(gemms),
        inside=nodes.step_names(step for fusion in fusions for step in fusion.inside),
        gathered=nodes.step_names(step for fusion in fusions for step in fusion.gathered),
        left=nodes.step_names(map(nodes.step_of, left)),
        moved=tuple(moved.items()),
        source="\n\n".join(source.functor(program, f"Epilogue{n}") for n, program in enumerate(programs)),
    )
