"""Counts a computation's operations and its longest sums, from the ATen operators that it dispatches.

At that level an einsum, an attention and a backward pass are made of the same few operators as any other code.
"""

from typing import Any

from torch import Tensor
from torch.utils import flop_counter

from fuselab.judge.policy import LONGEST_SERIAL_SUM
from fuselab.pytorch import private
from fuselab.pytorch.tensors import leaves, share_memory

# The matrix products, each with the position of its left factor among its tensors.
LEFT_FACTORS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "vdot": 0, "addmm": 1, "baddbmm": 1, "addbmm": 1, "addmv": 1}
ALONG_AN_AXIS = ("softmax", "cum", "attention")  # in the names of operators that sum, and keep the shape


def _convolution_terms(args: dict[str, Any]) -> int:
    weight = args["weight"]
    terms = weight.numel() // weight.shape[1 if args["transposed"] else 0]
    if "grad_output" not in args:
        return terms
    gradient = args["grad_output"]  # the weight's gradient sums over the batch and the image
    return max(terms, gradient.numel() // gradient.shape[1])


def _reduction_terms(name: str, operands: list[Tensor], result: Tensor) -> int:
    """The longest sum of an operator that multiplies no matrices, as far as its shapes tell."""
    if name.removesuffix("_backward").endswith("_norm") and result.dim() > 1 and result.shape == operands[0].shape:
        return result.numel() // len(result)
    if "attention" in name:  # over the keys, of which there may be more than queries
        return max(size for operand in operands[:3] for size in operand.shape)
    if any(word in name for word in ALONG_AN_AXIS):
        return max(result.shape, default=0)
    return operands[0].numel() // result.numel()


class Counter(private.DispatchMode):
    """Counts whatever runs within its `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0  # of the matrix products, convolutions and attention
        self.largest = 0  # elements of a result
        self.longest_sum = 0  # terms
        self.longest_batch_sum = 0  # terms of a batch statistic, which `longest_sum` leaves out

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        operands, results = leaves((args, kwargs)), leaves(output)
        if results:
            self.largest = max(self.largest, results[0].numel())
        if operands and results and results[0].numel() and not results[0].is_nested:
            name = func.overloadpacket.__name__.strip("_")
            self._count_sums(name, private.arguments_by_name(func, args, kwargs), operands, results[0])
            self._count_flops(name, func, args, kwargs, output)
        return output

    def _count_sums(self, name: str, args: dict[str, Any], operands: list[Tensor], result: Tensor) -> None:
        if name in LEFT_FACTORS:
            terms = operands[LEFT_FACTORS[name]].shape[-1]
        elif name in ("convolution", "convolution_backward"):
            terms = _convolution_terms(args)
        elif "batch_norm" in name:
            if args.get("training", args.get("train", "no_" not in name)):
                self.longest_batch_sum = max(self.longest_batch_sum, result.numel() // result.shape[1])
            return
        elif any(share_memory(result, operand) for operand in operands) or name.startswith("new_"):
            return
        else:
            terms = min(_reduction_terms(name, operands, result), LONGEST_SERIAL_SUM)
        self.longest_sum = max(self.longest_sum, terms)

    def _count_flops(self, name: str, func: Any, args: Any, kwargs: Any, output: Any) -> None:
        if formula := flop_counter.flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=output)
        elif name == "scaled_dot_product_flash_attention_for_cpu":  # PyTorch's counter knows only the GPU's
            query, key, value = args[:3]
            self.flops += 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])
