"""Counts a computation's operations and its longest sums, from the ATen operators that it dispatches.

At that level an einsum, an attention and a backward pass are made of the same few operators as any other code.
"""

from typing import Any

import torch
from torch import Tensor

from fuselab.judge.policy import LONGEST_SERIAL_SUM
from fuselab.pytorch import private
from fuselab.pytorch.tensors import leaves, share_memory

# The matrix products, each with the position of its left factor among its tensors.
LEFT_FACTORS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "vdot": 0, "addmm": 1, "baddbmm": 1, "addbmm": 1, "addmv": 1}
CONVOLUTIONS = ("convolution", "convolution_backward")
ALONG_AN_AXIS = ("softmax", "cum")  # in the names of operators that sum, and keep the shape


def _product_terms(name: str, operands: list[Tensor]) -> int:
    return operands[LEFT_FACTORS[name]].shape[-1]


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


def _attention_flops(args: dict[str, Any]) -> int:
    """Counts attention's two products. PyTorch's counter lacks the CPU's operator, and counts masked scores too."""
    query, key, value = args["query"], args["key"], args["value"]
    scores = query.shape[:-1].numel() * key.shape[-2]
    if args.get("is_causal"):
        scores //= 2
    return 2 * scores * (query.shape[-1] + value.shape[-1])


def _flops_by_pytorch(func: Any, args: Any, kwargs: Any, output: Any) -> int:
    # It imports Triton, which must not be in a process before a candidate has set Triton's environment variables.
    from torch.utils.flop_counter import flop_registry

    formula = flop_registry.get(func.overloadpacket)
    return formula(*args, **kwargs, out_val=output) if formula else 0


class Counter(private.DispatchMode):
    """Counts whatever runs within its `with` block."""

    supports_higher_order_operators = True  # it lets them through, without counting what they run

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0  # of the matrix products, convolutions and attention
        self.largest = 0  # elements of a result
        self.longest_sum = 0  # terms
        self.longest_batch_sum = 0  # terms of a batch statistic, which `longest_sum` leaves out

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "overloadpacket"):
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # in which `linear` and the like arrive whole
            with self:
                output = func.decompose(*args, **kwargs)
            if output is not NotImplemented:
                return output
        output = func(*args, **kwargs)
        operands = leaves((args, kwargs))
        results = leaves(output)
        if results:
            self.largest = max(self.largest, results[0].numel())
        if not (operands and results and results[0].numel()) or results[0].is_nested:
            return output

        name = func.overloadpacket.__name__.strip("_")
        named = private.arguments_by_name(func, args, kwargs)
        self._count_sums(name, named, operands, results[0])
        if name in LEFT_FACTORS:
            self.flops += 2 * results[0].numel() * _product_terms(name, operands)
        elif name.startswith("scaled_dot_product") and "backward" not in name:
            self.flops += _attention_flops(named)
        elif name in CONVOLUTIONS or "attention" in name:
            self.flops += _flops_by_pytorch(func, args, kwargs, output)
        return output

    def count_as_one_loop(self, name: str, operands: list[Tensor], result: Tensor) -> None:
        """Counts a whole torch call as one sum, as a kernel may add up a loss or a norm that ATen takes in stages."""
        if not (operands and result.numel()) or result.is_nested or name.startswith("conv") or name == "batch_norm":
            return
        self._count_reduction(name, operands, result)

    def _count_reduction(self, name: str, operands: list[Tensor], result: Tensor) -> None:
        if name.startswith("new_") or any(share_memory(result, operand) for operand in operands):
            return
        terms = min(_reduction_terms(name, operands, result), LONGEST_SERIAL_SUM)
        self.longest_sum = max(self.longest_sum, terms)

    def _count_sums(self, name: str, args: dict[str, Any], operands: list[Tensor], result: Tensor) -> None:
        if name in LEFT_FACTORS:
            self.longest_sum = max(self.longest_sum, _product_terms(name, operands))
        elif name in CONVOLUTIONS:
            self.longest_sum = max(self.longest_sum, _convolution_terms(args))
        elif "batch_norm" not in name:
            self._count_reduction(name, operands, result)
        elif args.get("training", args.get("train", "no_" not in name)):
            # Atomic additions may take the samples one by one, however many there are, but not their pixels too.
            terms = min(result.numel() // result.shape[1], LONGEST_SERIAL_SUM)
            self.longest_batch_sum = max(self.longest_batch_sum, terms, len(result))
