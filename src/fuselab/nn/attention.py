"""Defines operators for attention and for grouped queries, which run on our kernels even without `enable`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fuselab.nn import dispatch
from fuselab.pytorch import private

# PyTorch's fused kernel takes anything lower for -inf, and its unfused attention does not.
LOWEST_UNMASKED = -2.3e38
MASK_ALIGNMENT = 16  # values, of the rows that the fused kernel reads

_library = torch.library.Library("fuselab", "FRAGMENT")


def _twin_of(theirs: Any, name: str) -> Any:
    """Defines an operator with the arguments and results of one of ATen's, to which it leaves what is not ours."""
    schema = private.schema_of(theirs)
    _library.define(name + str(schema).removeprefix(schema.name))

    def compute(*args: Any, **kwargs: Any) -> Any:
        given = private.arguments_by_name(theirs, args, kwargs)
        in_order = [given.get(argument.name, argument.default_value) for argument in schema.arguments]
        return getattr(dispatch.load(), name)(*in_order) or theirs(*args, **kwargs)

    _library.impl(name, compute, "CompositeExplicitAutograd")
    ours = getattr(torch.ops.fuselab, name).default
    torch.library.register_fake(ours, theirs, lib=_library)
    return ours


forward = _twin_of(private.aten_efficient_attention, "attention")
backward = _twin_of(private.aten_efficient_attention_backward, "attention_backward")
# These two treat a NaN or an Inf as PyTorch's unfused attention does, which is what grouped queries get in PyTorch.
forward_like_unfused = _twin_of(private.aten_efficient_attention, "attention_like_unfused")
backward_like_unfused = _twin_of(private.aten_efficient_attention_backward, "attention_like_unfused_backward")


def _additive(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    """Returns a mask as the fused kernels take it: added to the scores, of their shape, and with aligned rows."""
    if mask is None:
        return None
    keys = key.shape[2]
    if mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -math.inf)
    else:
        mask = torch.where(mask.isneginf(), mask, mask.clamp_min(LOWEST_UNMASKED))
    padded = functional.pad(mask.expand(*mask.shape[:-1], keys), (0, MASK_ALIGNMENT - keys % MASK_ALIGNMENT))
    return padded.contiguous()[..., :keys].expand(*query.shape[:3], keys)


def _for_each_query_head(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    group = query.shape[1] // key.shape[1]
    return key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)


class _GroupedAttention(torch.autograd.Function):
    """Attention whose keys and values have fewer heads than its queries. Like PyTorch's, it has second derivatives."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
    ) -> Tensor:
        repeated = _for_each_query_head(query, key, value)
        bias = _additive(mask, query, key)
        results = forward_like_unfused(query, *repeated, bias, True, 0.0, is_causal, scale=scale)
        ctx.save_for_backward(query, key, value, bias, *results)
        ctx.is_causal = is_causal
        ctx.scale = scale
        return results[0].clone(memory_format=torch.contiguous_format)  # as PyTorch's lies, and free to be changed

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = grads
        query, key, value, bias, *results = ctx.saved_tensors
        if torch.is_grad_enabled() or private.is_transforming():  # our backward pass has no derivative of its own

            def unfused(*operands: Tensor) -> Tensor:
                return private.unfused_attention(*operands, bias, 0.0, ctx.is_causal, scale=ctx.scale, enable_gqa=True)[
                    0
                ]

            with private.without_autocast():
                _, pull_back = torch.func.vjp(unfused, query, key, value)[:2]
                return *pull_back(grad), None, None, None
        repeated = _for_each_query_head(query, key, value)
        is_wanted = [True, True, True, False]
        found = backward_like_unfused(
            grad, query, *repeated, bias, *results, 0.0, is_wanted, ctx.is_causal, scale=ctx.scale
        )
        of_key, of_value = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in found[1:3])
        return found[0], of_key, of_value, None, None, None


_library.define(
    "grouped_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale) -> Tensor"
)
_library.impl("grouped_attention", _GroupedAttention.apply, "CompositeImplicitAutograd")
grouped = torch.ops.fuselab.grouped_attention.default
IN_COMPILED_GRAPHS = (forward, backward, forward_like_unfused, backward_like_unfused)
