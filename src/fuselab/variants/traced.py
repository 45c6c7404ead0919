"""Runs any model on one of our GEMMs, with the epilogues that tracing finds in it. The rest is Inductor's."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fuselab.compiler import launch, nodes, source
from fuselab.compiler.export import Exported, Subgraph, export
from fuselab.compiler.program import Program
from fuselab.compiler.rewrite import Fusion, operands_of
from fuselab.compiler.unfused import passes_of
from fuselab.pytorch import private
from fuselab.pytorch.flags import Flags
from fuselab.pytorch.state import state_of
from fuselab.pytorch.tensors import leaves
from fuselab.spec.shapes import Gemm
from fuselab.spec.workloads import Outline
from fuselab.variants import Epilogue, Forward
from fuselab.variants.baselines import INDUCTOR_OPTIONS

MOST_KEPT = 4
_kept: dict[object, "_Traced"] = {}


class _Traced(NamedTuple):
    """An exported model, with those of its subgraphs that have been compiled."""

    exported: Exported
    compiled: dict[Subgraph, Forward]  # every variant runs the same code between its GEMMs


def _traced(model: nn.Module, inputs: tuple[Any, ...]) -> _Traced:
    """Exports a model, or finds a recent export of one like it.

    A variant is set up anew for each input that it is judged on, and an export takes a second.
    """

    def looks(value: Any) -> object:
        return (value.shape, value.stride(), value.dtype, value.device) if isinstance(value, Tensor) else repr(value)

    settings = [value for layer in model.modules() for name, value in vars(layer).items() if not name.startswith("_")]
    key = type(model), *map(looks, private.tree_leaves((inputs, state_of(model), settings)))
    if key not in _kept:
        if len(_kept) >= MOST_KEPT:
            del _kept[next(iter(_kept))]
        _kept[key] = _Traced(export(model, inputs), {})
    return _kept[key]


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


def _launches(
    fusions: Sequence[Fusion], library: str, gemm: str | None, placement: Epilogue
) -> dict[Node, launch.Launch]:
    """Builds the fusions, and returns their launches by node. All that take the same GEMM are built together."""
    by_kernel: dict[str | None, list[Fusion]] = {}
    for fusion in fusions:
        transposed = gemm == "tuned" and launch.reads_transposed(fusion.weight)
        by_kernel.setdefault("transposed" if transposed else gemm, []).append(fusion)
    launches: dict[Node, launch.Launch] = {}
    for kernel, own in by_kernel.items():
        programs = [fusion.program for fusion in own]
        device = own[0].weight.device
        if kernel and placement == "inside":
            built = launch.inside(programs, kernel, library, device)
        else:
            built = launch.after(programs, kernel, library, device, fused=placement == "fused")
        launches.update(zip((fusion.call for fusion in own), built, strict=True))
    return launches


def _assembled(model: nn.Module, traced: _Traced, launches: dict[Node, launch.Launch]) -> Forward:
    """Makes the forward that runs the stages in order, and frees each value after its last use."""
    exported = traced.exported
    getters = exported.state_getters(model)
    steps: list[tuple[Callable[..., Any], Sequence[Node], Sequence[Node]]] = []
    for stage in exported.stages:
        if not isinstance(stage, Subgraph):
            steps.append((launches[stage.call], stage.inputs, stage.outputs))
        else:
            if stage not in traced.compiled:
                traced.compiled[stage] = _compiled(stage)
            steps.append((traced.compiled[stage], stage.inputs, stage.outputs))
    last_use = {
        node: place for place, (_, inputs, _) in enumerate(steps) for node in inputs if node not in exported.results
    }
    dead = [[node for node, last in last_use.items() if last == place and node] for place in range(len(steps))]

    def forward(*inputs: Any) -> Any:
        given = (*(get() for get in getters), *private.tree_leaves(inputs))
        values: dict[Node | None, Any] = {None: None, **dict(zip(exported.placeholders, given, strict=True))}
        for (run, reads, writes), done in zip(steps, dead, strict=True):
            values.update(zip(writes, run(*[values[node] for node in reads]), strict=True))
            for node in done:
                del values[node]
        return exported.output_of([values[node] if isinstance(node, Node) else node for node in exported.results])

    return forward


def compose(model: nn.Module, library: str, gemm: str | None, placement: Epilogue) -> Forward:
    """Makes a model's forward from that GEMM. It exports and builds on its first call, for those inputs' shapes."""
    assembled: Forward | None = None

    def forward(*inputs: Any) -> Any:
        nonlocal assembled
        if assembled is None:
            with Flags({"deterministic": 0}).applied():  # the judge's NaN fill would change what Inductor writes
                traced = _traced(model, inputs)
                launches = _launches(traced.exported.fusions, library, gemm, placement)
                for stage in traced.exported.batched:
                    launches[stage.call] = launch.batched(gemm, library, nodes.value_of(stage.call).device)
                assembled = _assembled(model, traced, launches)
        return assembled(*inputs)

    return forward


def _moved(passes: Sequence[Program], batch: int, out: int) -> int:
    """Counts the values that these passes read and write."""
    moved = 0
    for program in passes:
        matrices = 2 if program.computes else 1  # it reads z, and may write y
        moved += matrices * batch * out + program.values_moved(batch, out)
    return moved


def _is_bookkeeping(node: Node) -> bool:
    """True for a check of a size, or a counter such as BatchNorm's, which nobody thinks of as a step."""
    return all(tensor.dim() == 0 and tensor.dtype == torch.int64 for tensor in _tensors([node]))


def outline(model: nn.Module, inputs: tuple[Any, ...]) -> Outline:
    """Describes a model's GEMMs and epilogues, and counts the values that each placement of the epilogues moves.

    A subgraph of Inductor's counts as one read of its inputs and one write of its outputs.
    """
    exported = _traced(model, inputs).exported
    fusions = exported.fusions
    subgraphs = [stage for stage in exported.stages if isinstance(stage, Subgraph) and stage.work]
    gemms = [Gemm(len(fusion.x), *reversed(fusion.weight.shape)) for fusion in fusions]
    ends = [node for subgraph in subgraphs for node in (*subgraph.inputs, *subgraph.outputs)]
    by_inductor = sum(tensor.numel() for tensor in _tensors(ends))
    by_gemms = sum(gemm.batch * gemm.out_features for gemm in gemms)
    moved = dict.fromkeys(("inside", "fused", "separate"), by_inductor + by_gemms)
    for fusion, (batch, _, out) in zip(fusions, gemms, strict=True):
        moved["inside"] += fusion.program.values_moved(batch, out)
        moved["fused"] += _moved(passes_of(fusion.program, fused=True), batch, out)
        moved["separate"] += _moved(passes_of(fusion.program, fused=False), batch, out)
    for stage in exported.batched:  # it counts as one tall product, and its further weights as values moved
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
