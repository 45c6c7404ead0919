"""The back end's passes over a graph, which put our operators in place of those that we are faster at."""

import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fuselab.compiler import nodes, rewrite
from fuselab.compiler.program import Program
from fuselab.compiler.scopes import asks_for_pytorch
from fuselab.nn import attention, dispatch, fused_gemm, ops, rule
from fuselab.nn.failures import warn
from fuselab.pytorch import private

TWINS = {
    private.aten_efficient_attention: attention.forward,
    private.aten_efficient_attention_backward: attention.backward,
}
MOST_IN_A_HALF_TYPE = 42  # instructions for each value of z. GELU has fewer, and its derivative more
PRODUCTS = (rewrite.GEMM.default, rewrite.GEMM.several, rewrite.GEMM.updating, rewrite.BMM, ops.linear_fp32)
OPERATORS = (*PRODUCTS, *attention.IN_COMPILED_GRAPHS)


def _is_faster(product: Node, *, has_epilogue: bool = False) -> bool:
    """True if the dispatch heuristic gives this product to our GEMM."""
    x, weight = rewrite.operands_of(product)
    return not rule.objection(rule.Product.of(x, weight, indirect=True, has_epilogue=has_epilogue), x.device)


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
        warn("its epilogues could not be built", error, instead="Inductor's epilogues")
        return False
    return True


def _rehearsed(graph: Graph, dtype: torch.dtype, among: set[str] | None = None) -> dict[str, rewrite.Fusion]:
    """Rewrites a copy of the graph at each product that is ours if it has an epilogue, and returns those by name."""
    names = []

    def is_wanted(product: Node) -> bool:
        if (among is not None and product.name not in among) or not _is_faster(product, has_epilogue=True):
            return False
        names.append(product.name)
        return True

    fusions = rewrite.rewrite(copy.deepcopy(graph), is_wanted, dtype)
    return dict(zip(names, fusions, strict=True))


def suits_a_half_type(program: Program) -> bool:
    """True for the kind of epilogue that was measured to gain inside our GEMM for half types.

    One that keeps z for a backward pass spares only a read, and a long one holds the tensor cores up.
    """
    return not (program.saved or program.statistics) and program.instructions <= MOST_IN_A_HALF_TYPE


def _gains(fusion: rewrite.Fusion, product: Node) -> bool:
    """True if our GEMM is faster for this product, now that its epilogue is known."""
    if fusion.program == Program():
        return _is_faster(product)
    if fusion.x.dtype == torch.float32:
        return True
    if not fusion.program.computes:
        return False
    # In a half type all the gain is a pass that Inductor need not make. If any step is left, it makes one all the same.
    spares_a_pass = nodes.is_read_only_by_libraries(fusion.outputs[0])
    return (spares_a_pass and suits_a_half_type(fusion.program)) or rule.setting() == "always"


def _products_to_fuse(graph: Graph, dtype: torch.dtype) -> set[str] | None:
    """Names the products that are ours with the epilogues that they turn out to have, and builds those.

    It returns None if they cannot be built. It works on copies, since a rewrite cannot be undone.
    """
    by_name = {node.name: node for node in graph.nodes}
    fusions = _rehearsed(graph, dtype)
    names = {name for name, fusion in fusions.items() if _gains(fusion, by_name[name])}
    if names != fusions.keys():
        fusions = _rehearsed(graph, dtype, among=names)
    return names if _build_epilogues(list(fusions.values())) else None


def _fuse_named(graph: Graph, names: set[str], dtype: torch.dtype) -> list[rewrite.Fusion]:
    """Replaces the products of those names, and their epilogues, with calls of our GEMM."""
    return rewrite.rewrite(graph, lambda product: product.name in names, dtype)


def move_products(graph: Graph) -> None:
    """Puts each fp32 product that we are faster at on the tuned GEMM, with its epilogue where that can be built."""
    rewrite.rewrite_batched(graph, _is_faster)
    names = None if _eagers_rounding_is_asked_for() else _products_to_fuse(graph, torch.float32)
    if names is None:
        fusions = rewrite.rewrite(graph, _is_faster, with_epilogues=False)
    else:
        fusions = _fuse_named(graph, names, torch.float32)
    for fusion in fusions:
        if fusion.program == Program():  # a plain product needs no build
            fusion.call.target = ops.linear_fp32
            fusion.call.args = fusion.call.args[1:4]


def move_half_type_products(graph: Graph) -> None:
    """Puts each bf16 or fp16 product whose epilogue makes us faster on the tuned GEMM."""
    if _eagers_rounding_is_asked_for():
        return
    types = {nodes.value_of(node).dtype for node in graph.nodes if nodes.is_tensor(node)}
    for dtype in rule.HALF_TYPES:
        if dtype in types and (names := _products_to_fuse(graph, dtype)):
            _fuse_named(graph, names, dtype)


def move_attention(graph: Graph) -> None:
    """Puts each call of PyTorch's memory-efficient attention that we are faster at on our kernels."""
    for theirs, ours in TWINS.items():
        for node in graph.find_nodes(op="call_function", target=theirs):
            given = private.arguments_by_name(theirs, node.args, node.kwargs)
            query, value = nodes.value_of(given["query"]), nodes.value_of(given["value"])
            of_mask = given["attn_bias"] is not None and given.get("grad_input_mask", [False])[-1]
            work = rule.Attention.of(
                query, value, has_dropout=bool(given.get("dropout_p")), mask_wants_gradient=of_mask
            )
            if query.dtype == torch.float32 and not asks_for_pytorch(node) and not rule.objection(work, query.device):
                node.target = ours


def _is_grouped_and_ours(node: Node, given: dict[str, object]) -> bool:
    """True if a call of `scaled_dot_product_attention` in Dynamo's graph has grouped queries, and is ours."""
    examples: dict[str, Any] = {
        name: one.meta.get("example_value") for name, one in given.items() if isinstance(one, Node)
    }
    mask = examples.pop("attn_mask", None)
    tensors = [*examples.values(), node.meta.get("example_value")]
    if not given.get("enable_gqa") or len(examples) != 3:  # or an option is only known at run time
        return False
    if not all(
        isinstance(one, private.FakeTensor) and one.dtype == torch.float32 and one.dim() == 4 for one in tensors
    ):
        return False
    if not (mask is None or (isinstance(mask, private.FakeTensor) and mask.dtype in (torch.bool, torch.float32))):
        return False
    query, key, value = (examples[name] for name in ("query", "key", "value"))
    agree = nodes.same_shape(key.shape[:3], value.shape[:3]) and nodes.equal(query.shape[0], key.shape[0])
    if not agree or not all(nodes.equal(one.stride(3), 1) for one in (query, key, value)):
        return False
    of_mask = mask is not None and mask.requires_grad
    work = rule.Attention.of(query, value, has_dropout=bool(given.get("dropout_p")), mask_wants_gradient=of_mask)
    return not rule.objection(work, query.device)


def _chooses_its_own_way(graph: Graph) -> bool:
    """True if the traced code picks attention's kernel, or differentiates in forward mode."""
    calls = (node.target for node in graph.nodes if node.op == "call_function")
    return any(getattr(call, "__module__", "") == "torch.nn.attention" or "dual_level" in str(call) for call in calls)


def move_grouped_attention(root: GraphModule) -> None:
    """Gives us the grouped queries in Dynamo's graph. A later pass would only see the steps of unfused attention."""
    modules = [module for module in root.modules() if isinstance(module, GraphModule)]
    if not torch.backends.cuda.mem_efficient_sdp_enabled() or any(_chooses_its_own_way(m.graph) for m in modules):
        return
    theirs = torch.nn.functional.scaled_dot_product_attention
    for module in modules:
        for node in module.graph.find_nodes(op="call_function", target=theirs):
            given = private.arguments_by_name(
                torch.ops.aten.scaled_dot_product_attention.default, node.args, node.kwargs
            )
            if _is_grouped_and_ours(node, given):
                operands = given["query"], given["key"], given["value"], given.get("attn_mask")
                node.target = attention.grouped
                node.args = *operands, given.get("is_causal", False), given.get("scale")
                node.kwargs = {}
                module.recompile()
