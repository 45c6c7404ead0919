"""Gives plain names to all that fuselab uses of PyTorch's private API, which any release of it may change.

Dynamo and Inductor take seconds to import, so only the functions that need them import them.
Dynamo traces `fuselab.nn`, and knows some of torch's objects by identity. Those are renamed here, and not wrapped.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table as decomposition_table
from torch._guards import TracingContext as TracingContext
from torch._guards import detect_fake_mode as detect_fake_mode
from torch._guards import tracing as tracing
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch._subclasses import FakeTensor as FakeTensor
from torch._subclasses import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
from torch.autograd import forward_ad
from torch.fx import GraphModule, Node
from torch.nn.modules import module as module_globals
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext as DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import TreeSpec as TreeSpec
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

F = TypeVar("F", bound=Callable[..., Any])

# Layers.

NormBase = nn.modules.batchnorm._NormBase  # of the batch and the instance norms
BatchNormBase = nn.modules.batchnorm._BatchNorm
DropoutBase = nn.modules.dropout._DropoutNd
original_linear = torch._C._nn.linear  # `functional.linear`, unless a library has replaced that


def parameter_table(layer: nn.Module) -> dict[str, Any]:
    """Returns the dict in which a layer keeps its own parameters."""
    return layer._parameters


def buffer_table(layer: nn.Module) -> dict[str, Any]:
    """Returns the dict in which a layer keeps its own buffers."""
    return layer._buffers


def child_table(layer: nn.Module) -> dict[str, Any]:
    """Returns the dict in which a layer keeps the layers directly inside it."""
    return layer._modules


def has_forward_hooks(layer: nn.Module) -> bool:
    """True if a hook runs before or after the layer's `forward`: its own, or one for all layers."""
    if layer._forward_hooks or layer._forward_pre_hooks:
        return True
    if module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks:  # noqa: SIM103
        return True
    return False


def has_backward_hooks(layer: nn.Module) -> bool:
    """The same for the hooks around its backward pass, which a call of the layer sets up."""
    if layer._backward_hooks or layer._backward_pre_hooks:
        return True
    return bool(module_globals._global_backward_hooks or module_globals._global_backward_pre_hooks)


# Modes, autograd and the device.

function_modes = _get_current_function_mode_stack
without_dispatch_modes = _disable_current_modes
without_autocast = torch._C._DisableAutocast
below_autograd = torch._C._AutoDispatchBelowAutograd  # within it, an operator's call skips its Autograd kernel
any_requires_grad = torch._C._any_requires_grad
is_profiling = torch._C._autograd._profiler_enabled  # True while torch.profiler records this thread
ProfiledTensor = torch._C._profiler._TensorMetadata
profiled_as_operator = torch._C._profiler._RecordFunctionFast  # within it, the profiler sees an operator of that name


class DispatchMode(TorchDispatchMode):
    """A mode that sees each ATen operator. Unlike its base, it does not import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def active_modes() -> list[Any]:
    """Lists the function modes and the dispatch modes that are active."""
    return [*function_modes(), *_get_current_dispatch_mode_stack()]


def is_transforming() -> bool:
    """True within a transform of `torch.func`, or within forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def profiled_arguments(profiler: torch.autograd.profiler.profile) -> dict[int, list[Any]]:
    """Returns the arguments of each operator in a profile that recorded shapes, by its event's id.

    A tensor comes as a `ProfiledTensor`, which has its `sizes`, `strides`, `dtype` and `device`.
    """
    found = {}
    pending = list(profiler.kineto_results.experimental_event_tree())  # type: ignore[union-attr]
    while pending:
        event = pending.pop()
        pending += event.children
        if isinstance(event.extra_fields, torch._C._profiler._ExtraFields_TorchOp):
            found[event.correlation_id] = event.extra_fields.inputs
    return found


def spin_gpu(cycles: int) -> None:
    """Launches a kernel that keeps the current stream busy for that many clock cycles."""
    torch.cuda._sleep(cycles)


def elementwise_kernel(source: str) -> Callable[[Tensor], Tensor]:
    """Makes a GPU kernel of a C++ function template with one argument. It is compiled at its first call."""
    return torch.cuda.jiterator._create_jit_fn(source)


# Operators and graphs.

OpOverload = torch._ops.OpOverload
aten_softmax = torch.ops.aten._softmax.default
aten_efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention.default
aten_efficient_attention_backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default
unfused_attention = torch.ops.aten._scaled_dot_product_attention_math.default
aten_assert_metadata = torch.ops.aten._assert_tensor_metadata.default


def operator_name(operator: Any) -> str:
    """Returns "add" for aten.add.Tensor."""
    return operator._opname


def overload_name(operator: Any) -> str:
    """Returns "Tensor" for aten.add.Tensor."""
    return operator._overloadname


def is_composite(operator: Any) -> bool:
    """True if PyTorch itself defines the operator by other operators."""
    return operator._can_decompose()


def schema_of(operator: Any) -> Any:
    """The schema of one overload of an operator."""
    return operator._schema


def arguments_by_name(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Names the arguments that an operator was given, by its schema."""
    names = (argument.name for argument in schema_of(operator).arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def promoted_type(*operands: Tensor | complex) -> torch.dtype:
    """Returns the type to which an elementwise operator promotes these tensors and numbers."""
    _, result_type = elementwise_dtypes(*operands, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)
    return result_type


def is_erased(node: Node) -> bool:
    """True if the node has been removed from its graph."""
    return node._erased


# Dynamo and AOTAutograd.


def runs_while_tracing(function: F) -> F:
    """Has Dynamo call the function and take its result as a constant. `assume_constant_result` would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def guard_on_result_of(dotted_name: str) -> None:
    """Has Dynamo compile the frame that it is tracing again whenever that function's result changes.

    The function takes no arguments, and is named from its top package down.
    """
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, ImportSource

    package, *attributes = dotted_name.split(".")
    source: Any = ImportSource(package)
    for attribute in attributes:
        source = AttrSource(source, attribute)
    install_guard(CallFunctionNoArgsSource(source).make_guard(GuardBuilder.EQUALS_MATCH))


def with_compiled_derivative(
    function: Callable[..., Any],
    compile_graph: Callable[..., Any],
    partition: Callable[..., Any],
    decompositions: dict[Any, Any],
) -> Callable[..., Any]:
    """Wraps a function of nested tensors in AOTAutograd.

    `partition` cuts its joint graph in two. `compile_graph(module, inputs)` makes the callable for each.
    """
    from torch._functorch.aot_autograd import aot_function, make_boxed_compiler

    return aot_function(function, make_boxed_compiler(compile_graph), None, partition, decompositions)


def partition_as_inductor_does(*args: Any, **kwargs: Any) -> Any:
    """Cuts a joint graph into a forward and a backward one, which computes again what is cheaper than to save."""
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    return min_cut_rematerialization_partition(*args, **kwargs)


def has_activation_budget() -> bool:
    """True if the user limits the memory that a compiled forward pass may keep for its backward pass."""
    from torch._functorch import config

    return config.activation_memory_budget < 1


# Inductor.


def inductor_config() -> Any:
    """Returns the module whose attributes are the current values of Inductor's options."""
    from torch._inductor import config

    return config


def inductor_options_for(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """Checks torch.compile's `mode` and `options`, and returns the options of Inductor's that they set."""
    return torch._TorchCompileInductorWrapper(mode, options, dynamic=None).config


def inductor_decompositions() -> dict[Any, Callable[..., Any]]:
    """Returns the decompositions that Inductor applies, by operator."""
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


def graph_pass_classes() -> tuple[Any, Any]:
    """Returns the base class of a pass for Inductor, and that of a pass that is told if its graph is for inference.

    The second is None before torch 2.13.
    """
    from torch._inductor import custom_graph_pass

    return custom_graph_pass.CustomGraphPass, getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", None)


def register_with_inductor(operator: Any) -> None:
    """Has Inductor call the operator as it is, with the strides that it was traced with."""
    from torch._inductor import lowering

    lowering.make_fallback(operator, lowering.constrain_to_fake_tensors, warn=False)


def compile_aten_graph(graph: GraphModule, inputs: list[Any], options: dict[str, Any]) -> Any:
    """Compiles a graph of ATen operators with Inductor, and returns the callable."""
    from torch._inductor import compile

    return compile(graph, inputs, options)


def compile_dynamo_graph(graph: GraphModule, inputs: list[Any], options: dict[str, Any], inner: Any) -> Any:
    """Compiles a graph as torch.compile's default back end does, but with `inner` in place of `compile_one_pass`."""
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, inputs, inner, config_patches=options)


def compile_one_pass(*args: Any, **kwargs: Any) -> Any:
    """Compiles the forward or the backward graph that `compile_dynamo_graph` has made."""
    from torch._inductor.compile_fx import compile_fx_inner

    return compile_fx_inner(*args, **kwargs)


@contextmanager
def without_fma_contraction() -> Iterator[None]:
    """Within this, the Triton kernels that Inductor generates round a product before they add to it.

    Its one option for that, `emulate_precision_casts`, also changes the whole process's libdevice, and warns.
    """
    from torch._inductor.codegen.triton import TritonKernel

    usual = vars(TritonKernel)["triton_meta_common"]
    uncontracted = classmethod(lambda kernel: usual.__func__(kernel) | {"enable_fp_fusion": False})
    with mock.patch.object(TritonKernel, "triton_meta_common", uncontracted):
        yield


def write_ninja_file(file: Path, source: Path, flags: list[str]) -> None:
    """Writes the ninja file with which torch would build that C++ source into an extension, of no name."""
    from torch.utils.cpp_extension import _write_ninja_file_to_build_library

    no_more: list[str] = []
    _write_ninja_file_to_build_library(
        str(file), source.stem, [str(source)], flags, no_more, no_more, no_more, no_more, False, False, False
    )
    file.write_text(file.read_text().replace(f"-DTORCH_EXTENSION_NAME={source.stem}", ""))


def reset_cuda_graphs() -> None:
    """Frees the CUDA graphs that Inductor has recorded."""
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()
