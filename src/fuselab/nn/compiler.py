"""The back end of `torch.compile(model, backend="fuselab")`: Inductor, with our products and fp32 attention."""

import functools
import hashlib
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from fuselab.build import libraries
from fuselab.compiler import rewrite
from fuselab.compiler.ties import Ties
from fuselab.nn import passes, rule, traced
from fuselab.pytorch import private

HOOK = "post_grad_custom_pre_pass"
_PlainPass, _InferenceAwarePass = private.graph_pass_classes()
_Pass: Any = _InferenceAwarePass or _PlainPass

for _operator in passes.OPERATORS:
    # As Inductor would by itself, unless its option implicit_fallbacks is off.
    private.register_with_inductor(_operator)


@functools.cache
def _digest_of_sources() -> str:
    """Hashes the code that decides what the pass does."""
    folders = (Path(__file__).parent, Path(rewrite.__file__).parent)
    files = [*(file for folder in folders for file in folder.glob("*.py")), *libraries.dispatcher_sources()]
    files.append(Path(private.__file__))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


@functools.cache
def _toolchain() -> tuple[object, ...]:
    """Describes what decides whether our kernels can be built, without building them."""
    return rule.library() is not None, libraries.cxx_version(), libraries.nvcc_version()


class _OntoOurKernels(_Pass):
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
        passes.move_products(graph)
        passes.move_half_type_products(graph)
        passes.move_attention(graph)

    def uuid(self) -> Any:
        """Returns, for Inductor's cache key, all but the graph that decides what the pass does.

        None turns the cache off, as a pass of the user's that has no key does.
        """
        theirs = [isinstance(one, _PlainPass) and one.uuid() for one in self.users_own]
        if not all(theirs):
            return None
        kernels = [(str(one), rule.kernels_of(one), rule.takes_large_products(one)) for one in self.devices]
        return repr((_digest_of_sources(), _toolchain(), rule.setting(), kernels, torch.get_num_threads())), *theirs


def _pads_in_vain(graph: GraphModule, devices: set[torch.device]) -> bool:
    """True if no product would gain from Inductor's padding.

    Padding is for cuBLAS's sake, and cuts a product off from its epilogue. Our GEMM replaces it only in fp32.
    """
    values = private.tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    types = {value.dtype for value in values if isinstance(value, Tensor)}
    is_in_fp32 = torch.float32 in types and types.isdisjoint(rule.HALF_TYPES)
    return is_in_fp32 and any(map(rule.takes_large_products, devices))


def _compile_one_pass(graph: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Compiles a forward or a backward graph with autocast off, and so that it loses no tie.

    A backward graph is compiled at its first call. Inside autocast, its fp32 products would pass for half ones.
    On a GPU, one copy of `a * b + c` may be contracted into an FMA and another not, so that the two differ.
    """
    has_ties = rule.setting() != "never" and Ties(graph.graph).exist
    with private.without_autocast(), private.without_fma_contraction() if has_ties else nullcontext():
        return private.compile_one_pass(graph, *args, **kwargs)


def backend(
    graph: GraphModule, inputs: list[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Compiles a graph of Dynamo's. `mode` and `options` are torch.compile's, and mean what they do for Inductor."""
    settings = private.inductor_options_for(mode, options)
    if traced.guarded_setting() != "never":
        devices = {given.device for given in inputs if isinstance(given, Tensor) and given.is_floating_point()}
        devices = {device for device in devices if device.type in ("cpu", "cuda")}
        if _pads_in_vain(graph, devices):
            settings.setdefault("shape_padding", False)
        passes.move_grouped_attention(graph)
        settings[HOOK] = _OntoOurKernels(devices, settings.get(HOOK, getattr(private.inductor_config(), HOOK)))
    return private.compile_dynamo_graph(graph, inputs, settings, inner=_compile_one_pass)


# torch.compiler.reset calls it, as it does for Inductor.
backend.reset = private.reset_cuda_graphs  # type: ignore[attr-defined]
