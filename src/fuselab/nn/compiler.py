"""The back end of `torch.compile(model, backend="fuselab")`: Inductor, with its fp32 products on the tuned GEMM."""

import copy
import functools
import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from fuselab.build import libraries
from fuselab.compiler import nodes, rewrite
from fuselab.compiler.program import Program
from fuselab.compiler.ties import Ties
from fuselab.nn import dispatch, fused_gemm, ops, traced
from fuselab.pytorch import private

HOOK = "post_grad_custom_pre_pass"
_PlainPass, _InferenceAwarePass = private.graph_pass_classes()
_Pass: Any = _InferenceAwarePass or _PlainPass

for _operator in (rewrite.GEMM.default, rewrite.GEMM.several, ops.linear_fp32):
    # As Inductor would by itself, unless its option implicit_fallbacks is off.
    private.register_with_inductor(_operator)


def _is_faster(product: Node) -> bool:
    """True if the dispatch heuristic gives this product to our GEMM."""
    x, weight = rewrite.operands_of(product)
    sizes = [size if isinstance(size, int) else traced.ANY_BATCH for size in (*x.shape, weight.shape[0])]
    transposed = (nodes.is_transposed(x), nodes.is_transposed(weight))
    return x.device.type in ("cpu", "cuda") and traced.is_faster(x.device, sizes, transposed)


def _eagers_rounding_is_asked_for() -> bool:
    """True if one of Inductor's options wants elementwise steps to round as eager's do. An epilogue's do not."""
    config = private.inductor_config()
    numerics = ("division_rounding", "disable_ftz", "use_pytorch_libdevice")
    chosen = [getattr(config.eager_numerics, name, False) for name in numerics]
    return config.emulate_precision_casts or config.fallback_by_default or any(chosen)


def _build_epilogues(fusions: Sequence[rewrite.Fusion]) -> bool:
    """Builds the epilogues side by side. Returns False if that fails, or if the GEMM takes none, as Triton's."""
    with_epilogues = [fusion for fusion in fusions if fusion.program != Program()]
    wanted = {(fusion.program, fused_gemm.kernel_for(fusion.weight), fusion.weight.device) for fusion in with_epilogues}
    if not all(dispatch.takes_epilogues(device) for _, _, device in wanted):
        return False
    try:
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda arguments: fused_gemm.built(*arguments), wanted))
    except (RuntimeError, OSError) as error:
        dispatch.warn("its epilogues could not be built", error, instead="Inductor's epilogues")
        return False
    return True


def _move_products(graph: Graph) -> None:
    """Puts each product that we are faster at on the tuned GEMM, with its epilogue where that can be built."""
    with_epilogues = not _eagers_rounding_is_asked_for()
    if with_epilogues:  # a copy is rewritten first, since a rewrite cannot be undone if a build fails
        rehearsal = rewrite.rewrite(copy.deepcopy(graph), _is_faster)
        with_epilogues = _build_epilogues(rehearsal)
    for fusion in rewrite.rewrite(graph, _is_faster, with_epilogues=with_epilogues):
        if fusion.program == Program():  # a plain product needs no build
            fusion.call.target = ops.linear_fp32
            fusion.call.args = fusion.call.args[1:4]


@functools.cache
def _digest_of_sources() -> str:
    """Hashes the code that decides what the pass does."""
    folders = (Path(__file__).parent, Path(rewrite.__file__).parent)
    files = [*(file for folder in folders for file in folder.glob("*.py")), *libraries.dispatcher_sources()]
    files.append(Path(private.__file__))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


class _OntoTheTunedGemm(_Pass):
    """Runs the user's own passes, and then ours.

    It sees the forward and the backward graph, after the decompositions and before Inductor's own patterns.
    """

    def __init__(self, devices: set[torch.device], users_own: Any) -> None:
        self.devices = sorted(devices, key=str)
        if users_own is None:
            self.users_own = []
        else:
            self.users_own = list(users_own) if isinstance(users_own, list | tuple) else [users_own]

    def __call__(self, graph: Graph, is_inference: bool = False) -> None:
        for theirs in self.users_own:
            if _InferenceAwarePass and isinstance(theirs, _InferenceAwarePass):
                theirs(graph, is_inference=is_inference)
            else:
                theirs(graph)
        _move_products(graph)

    def uuid(self) -> Any:
        """Returns, for Inductor's cache key, all but the graph that decides what the pass does.

        None turns the cache off, as a pass of the user's that has no key does.
        """
        theirs = [isinstance(one, _PlainPass) and one.uuid() for one in self.users_own]
        if not all(theirs):
            return None
        large = [traced.ANY_BATCH] * 3
        kernels = [(str(d), traced.is_faster(d, large), dispatch.takes_epilogues(d)) for d in self.devices]
        return repr((_digest_of_sources(), dispatch.setting(), kernels, torch.get_num_threads())), *theirs


def _pads_in_vain(graph: GraphModule, devices: set[torch.device]) -> bool:
    """True if no product would gain from Inductor's padding.

    Padding is for cuBLAS's sake, and cuts a product off from its epilogue. Beside our GEMM, only half types gain.
    """
    values = private.tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    has_halves = any(isinstance(v, Tensor) and v.dtype in (torch.float16, torch.bfloat16) for v in values)
    return not has_halves and any(traced.is_faster(device, [traced.ANY_BATCH] * 3) for device in devices)


def _compile_one_pass(graph: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Compiles a forward or a backward graph with autocast off, and so that it loses no tie.

    A backward graph is compiled at its first call. Inside autocast, its fp32 products would pass for half ones.
    On a GPU, one copy of `a * b + c` may be contracted into an FMA and another not, so that the two differ.
    """
    has_ties = dispatch.setting() != "never" and Ties(graph.graph).exist
    with private.without_autocast(), private.without_fma_contraction() if has_ties else nullcontext():
        return private.compile_one_pass(graph, *args, **kwargs)


def backend(
    graph: GraphModule, inputs: list[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Compiles a graph of Dynamo's. `mode` and `options` are torch.compile's, and mean what they do for Inductor."""
    settings = private.inductor_options_for(mode, options)
    if traced.guarded_setting() != "never":
        devices = {given.device for given in inputs if isinstance(given, Tensor) and given.dtype == torch.float32}
        devices = {device for device in devices if device.type in ("cpu", "cuda")}
        if _pads_in_vain(graph, devices):
            settings.setdefault("shape_padding", False)
        settings[HOOK] = _OntoTheTunedGemm(devices, settings.get(HOOK, getattr(private.inductor_config(), HOOK)))
    return private.compile_dynamo_graph(graph, inputs, settings, inner=_compile_one_pass)


# torch.compiler.reset calls it, as it does for Inductor.
backend.reset = private.reset_cuda_graphs  # type: ignore[attr-defined]
