"""Profiles one step of a model, and finds whose kernel did each product and attention, and why."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.profiler import profile, record_function
from torch.autograd.profiler_util import FunctionEvent

from fuselab.nn import rule, switch
from fuselab.nn.explanation import Entry, Explanation, Standing
from fuselab.pytorch import private
from fuselab.pytorch.tensors import leaves

STEP = "fuselab.nn.explain"
OUR_KERNEL = re.compile(r"fuselab_(?:cpu|cuda|triton)\w*::(?!traced_pass)(\w+)")
THEIR_PRODUCT = re.compile(r"aten::(mm|addmm_?|_addmm_activation|bmm|baddbmm_?)")
THEIR_ATTENTION = re.compile(r"aten::_scaled_dot_product_\w*attention\w*")
OUR_ATTENTION = {"forward": "attention", "backward": "attention, backward"}
WITH_EPILOGUE = ("sigmoid_residual", "scale_batchnorm", "traced_gemm")


class _Kind(NamedTuple):
    """What calls must share to be listed together."""

    operator: str
    shape: str
    standing: Standing
    why: str


def _shape(*sizes: int) -> str:
    return " x ".join(map(str, sizes))


def _shape_of_product(x: Tensor, weight: Tensor) -> str:
    return _shape(*x.shape, weight.shape[-2])


def _shape_of_attention(query: Tensor, key: Tensor) -> str:
    other_length = f", {key.shape[-2]} keys" if key.shape[-2] != query.shape[-2] else ""
    return _shape(*query.shape) + other_length


def _on_meta(recorded: Any) -> Tensor:
    """Makes a tensor without memory that is laid out as a recorded one was."""
    return torch.empty_strided(recorded.sizes, recorded.strides, dtype=recorded.dtype, device="meta")


def _ours(function: str, first: Tensor, second: Tensor) -> _Kind:
    why = "FUSELAB_KERNELS is always" if rule.setting() == "always" else "ours is faster at this shape"
    if function in OUR_ATTENTION:
        return _Kind(OUR_ATTENTION[function], _shape_of_attention(first, second), "ours", why)
    operator = (
        "product with epilogue" if function in WITH_EPILOGUE else "batched product" if first.dim() == 3 else "product"
    )
    return _Kind(operator, _shape_of_product(first, second), "ours", why)


def _theirs(operator: str, shape: str, dtype: torch.dtype, objection: str | None) -> _Kind:
    if dtype != torch.float32:
        return _Kind(operator, shape, "out of reach", f"its type is {str(dtype).removeprefix('torch.')}")
    if objection:
        return _Kind(operator, shape, "out of reach", objection)
    if switch.is_enabled():
        return _Kind(operator, shape, "out of reach", "its operands, or the free memory, did not suit our kernel")
    return _Kind(operator, shape, "within reach", "fuselab.nn.enable() would take it")


def _is_copied(operand: Tensor) -> bool:
    """True if we would copy a matrix, or a stack of them, that PyTorch reads where it lies."""
    matrix = operand.as_strided(operand.shape[-2:], operand.stride()[-2:])
    return 1 in matrix.stride() and not (matrix.is_contiguous() or matrix.mT.is_contiguous())


def _their_product(name: str, tensors: Sequence[Tensor], device: torch.device) -> _Kind:
    x, right = tensors[1:3] if "add" in name else tensors[:2]
    product = rule.Product.of(x, right.mT, copied=sum(one.numel() for one in (x, right) if _is_copied(one)))
    operator = "batched product" if x.dim() == 3 else "product"
    kind = _theirs(operator, _shape_of_product(x, right.mT), x.dtype, rule.objection(product, device))
    if x.dtype in rule.HALF_TYPES:
        return kind._replace(why=f"{kind.why}, in which only the back end takes some products, on Hopper")
    return kind


def _their_attention(name: str, tensors: Sequence[Tensor], arguments: Sequence[Any], device: torch.device) -> _Kind:
    is_backward = name.endswith("backward")
    query, key, value = tensors[1:4] if is_backward else tensors[:3]
    if query.dim() != 4:
        objection: str | None = "it is not in four dimensions"
    else:
        dropout = next((one for one in arguments if isinstance(one, float)), 0.0)
        objection = rule.objection(rule.Attention.of(query, value, has_dropout=dropout > 0), device)
        if not objection and "efficient" not in name and key.shape[1] == query.shape[1]:
            objection = "PyTorch's fused kernel, which ours stands in for, is off or refuses it"
    operator = OUR_ATTENTION["backward" if is_backward else "forward"]
    return _theirs(operator, _shape_of_attention(query, key), query.dtype, objection)


def _contains_ours(event: FunctionEvent) -> bool:
    return any(OUR_KERNEL.fullmatch(child.name) or _contains_ours(child) for child in event.cpu_children)


def _kind_of(event: FunctionEvent, arguments: Sequence[Any]) -> _Kind | None:
    """Describes an operator's call if it is a product or attention, and has none of our kernels further down."""
    ours = OUR_KERNEL.fullmatch(event.name)
    is_product = THEIR_PRODUCT.fullmatch(event.name)
    if not (ours or is_product or THEIR_ATTENTION.fullmatch(event.name)) or _contains_ours(event):
        return None
    recorded = [one for one in arguments if isinstance(one, private.ProfiledTensor)]
    if len(recorded) < 2 or any(one.layout != torch.strided for one in recorded):  # nested or sparse
        return None
    tensors = list(map(_on_meta, recorded))
    if ours:
        return _ours(ours[1], *tensors[:2])
    if is_product:
        return _their_product(event.name, tensors, recorded[0].device)
    return _their_attention(event.name, tensors, arguments, recorded[0].device)


def _calls(events: Sequence[FunctionEvent], arguments: dict[int, list[Any]]) -> Iterator[tuple[_Kind, FunctionEvent]]:
    """Yields the outermost products and calls of attention, among those events and under them."""
    for event in events:
        if kind := _kind_of(event, arguments.get(event.id, [])):
            yield kind, event
        else:
            yield from _calls(event.cpu_children, arguments)


@contextmanager
def _leaving_no_trace(model: object) -> Iterator[None]:
    """Puts a module's buffers, such as BatchNorm's statistics, and the random number generators back afterwards."""
    buffers = list(model.buffers()) if isinstance(model, nn.Module) else []
    before = [buffer.clone() for buffer in buffers]
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        with torch.no_grad():
            for buffer, values in zip(buffers, before, strict=True):
                buffer.copy_(values)


def _step(model: Callable[..., Any], inputs: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Calls the model. A module that is training also gets a backward pass, and then this returns True."""
    outputs = [one for one in leaves(model(*inputs, **keywords)) if one.requires_grad]
    if not (isinstance(model, nn.Module) and model.training and outputs):
        return False
    sources = [one for one in (*leaves((inputs, keywords)), *model.parameters()) if one.requires_grad]
    torch.autograd.grad(outputs, sources, [one.detach() for one in outputs], allow_unused=True)
    return True


def explain(model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Explanation:
    """Runs a model as it is now, and tells whose kernel does each product and attention, why, and at what cost.

    The model is called twice. A module's buffers and gradients stay as they were.
    """
    with _leaving_no_trace(model):
        _step(model, inputs, keywords)  # whatever must be built or compiled is, here
        use_device = "cuda" if torch.cuda.is_initialized() else None
        with profile(record_shapes=True, use_kineto=True, use_device=use_device) as profiler, record_function(STEP):
            has_backward = _step(model, inputs, keywords)

    on_host = [event for event in profiler.function_events if event.device_type == torch.autograd.DeviceType.CPU]
    roots = [event for event in on_host if not event.cpu_parent]
    on_gpu = any(event.device_time_total for event in roots)
    if on_gpu:
        whole_us = sum(kernel.duration for event in on_host for kernel in event.kernels if kernel.name != STEP)
    else:
        whole_us = next(event.cpu_time_total for event in roots if event.name == STEP)
    times_us = defaultdict(list)
    for kind, event in _calls(roots, private.profiled_arguments(profiler)):
        times_us[kind].append(event.device_time_total if on_gpu else event.cpu_time_total)
    entries = [Entry(calls=len(us), share=sum(us) / whole_us, **kind._asdict()) for kind, us in times_us.items()]
    entries.sort(key=lambda entry: -entry.share)
    return Explanation(tuple(entries), whole_us / 1e6, on_gpu=on_gpu, has_backward=has_backward)
