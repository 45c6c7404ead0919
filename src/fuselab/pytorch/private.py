"""Every use of PyTorch's private API, which any release of it may change. One test calls all of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

NormBase = nn.modules.batchnorm._NormBase  # of the batch and the instance norms
BatchNormBase = nn.modules.batchnorm._BatchNorm
DropoutBase = nn.modules.dropout._DropoutNd


class DispatchMode(TorchDispatchMode):
    """A mode that sees each ATen operator. Unlike its base, it does not import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def active_modes() -> list[Any]:
    """Lists the function modes and the dispatch modes that are active."""
    return [*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]


def schema_of(operator: Any) -> Any:
    """The schema of one overload of an operator."""
    return operator._schema


def arguments_by_name(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Names the arguments that an operator was given, by its schema."""
    names = (argument.name for argument in schema_of(operator).arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}
