"""The back end of `torch.compile(model, backend="fuselab")`: Inductor, with its fp32 products on the tuned GEMM."""

import copy
import functools
import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config, list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from fuselab.backends import build
from fuselab.backends.epilogue import launch, nodes, rewrite
from fuselab.backends.epilogue.program import Program, decoded
from fuselab.nn import dispatch, ops, traced


@functools.cache
def _run_of(program: Program, kernel: str | None, device: torch.device) -> launch.Run:
    """Each is a build of its own, so that a later process finds it whichever graphs it takes from Inductor's cache."""
    if kernel:
        return launch.inside([program], kernel, "tuned", device)[0]
    return launch.after([program], None, "tuned", device, fused=True)[0]


def _kernel_for(weight: Tensor) -> str:
    return "transposed" if launch.reads_transposed(weight) else "tuned"


@torch.library.impl(rewrite.library, "gemm", "CompositeExplicitAutograd")
def _gemm(program: str, x: Tensor, weight: Tensor, bias: Tensor | None, operands: Sequence[Tensor]) -> list[Tensor]:
    """A dynamic size may turn out too small for our GEMM. The epilogue is then one pass after PyTorch's."""
    kernel, x_transposed = _kernel_for(weight), not x.is_contiguous()
    ours = dispatch.load().is_faster(x.device, *x.shape, len(weight), x_transposed, kernel == "transposed")
    return _run_of(decoded(program), kernel if ours else None, x.device)(x, weight, bias, *operands)


def _is_faster(product: Node) -> bool:
    x, weight = rewrite.operands_of(product)
    sizes = [size if isinstance(size, int) else traced.ANY_BATCH for size in (*x.shape, weight.shape[0])]
    transposed = nodes.is_transposed(x), nodes.is_transposed(weight)
    return x.device.type in ("cpu", "cuda") and traced.is_faster(x.device, sizes, transposed)


def _builds(fusions: Sequence[rewrite.Fusion]) -> bool:
    """Builds the epilogues side by side. The Triton GEMM takes none, so on its GPUs they stay Inductor's."""
    wanted = {(f.program, _kernel_for(f.weight), f.weight.device) for f in fusions if f.program != Program()}
    if not all(dispatch.takes_epilogues(device) for _, _, device in wanted):
        return False
    try:
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda arguments: _run_of(*arguments), wanted))
    except (RuntimeError, OSError) as error:
        dispatch.warn("its epilogues could not be built", error, instead="Inductor's epilogues")
        return False
    return True


@functools.cache
def _digest_of_sources() -> str:
    files = [Path(__file__), *Path(rewrite.__file__).parent.glob("*.py"), *build.dispatcher_sources()]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


class _OntoTheTunedGemm(CustomGraphPass):
    """It sees the forward and the backward graph, after the decompositions and before Inductor's own patterns."""

    def __init__(self, devices: set[torch.device], users_own: Any) -> None:
        self.devices, self.users_own = devices, users_own

    def __call__(self, graph: Graph) -> None:
        if self.users_own:
            self.users_own(graph)
        with_epilogues = _builds(rewrite.rewrite(copy.deepcopy(graph), _is_faster))
        for fusion in rewrite.rewrite(graph, _is_faster, with_epilogues):
            if fusion.program == Program():  # a plain product needs no build
                (y,) = fusion.outputs
                y.replace_all_uses_with(nodes.insert(fusion.call, ops.linear, *fusion.call.args[1:4]))
                graph.erase_node(y)
                graph.erase_node(fusion.call)

    def uuid(self) -> Any:
        """For Inductor's cache key: all but the graph that decides what the pass does. None turns the cache off."""
        theirs = self.users_own and isinstance(self.users_own, CustomGraphPass) and self.users_own.uuid()
        if self.users_own and not theirs:
            return None
        sides = (8, traced.ANY_BATCH)  # the first tells whether the rule is ignored, the second whether a kernel works
        kernels = [(str(d), [traced.is_faster(d, [side] * 3) for side in sides]) for d in self.devices]
        epilogues = [dispatch.takes_epilogues(device) for device in sorted(self.devices, key=str)]
        return repr((_digest_of_sources(), sorted(kernels), epilogues, torch.get_num_threads(), theirs))


def _pads_in_vain(graph: GraphModule, devices: set[torch.device]) -> bool:
    """Inductor pads a product for cuBLAS's sake, which cuts it off from its epilogue. Only half types still gain."""
    values = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    has_halves = any(isinstance(v, Tensor) and v.dtype in (torch.float16, torch.bfloat16) for v in values)
    return not has_halves and any(traced.is_faster(device, [traced.ANY_BATCH] * 3) for device in devices)


def backend(
    graph: GraphModule, inputs: list[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`mode` and `options` are those of torch.compile, and mean what they do for Inductor."""
    settings = list_mode_options(mode or "default") | {key.replace("-", "_"): v for key, v in (options or {}).items()}
    devices = {given.device for given in inputs if isinstance(given, Tensor) and given.dtype == torch.float32}
    devices = {device for device in devices if device.type in ("cpu", "cuda")}
    if _pads_in_vain(graph, devices):
        settings = {"shape_padding": False} | settings
    hook = "post_grad_custom_pre_pass"
    ours = _OntoTheTunedGemm(devices, settings.get(hook, getattr(config, hook)))
    return compile_fx(graph, inputs, config_patches=settings | {hook: ours})  # type: ignore[return-value]
