"""Switches dropout off. No two kernels draw the same mask, so only without it can their results be compared."""

import ast
import re

from torch import nn

from fuselab.pytorch import private

RATE_ATTRIBUTES = {private.DropoutBase: "p", nn.RNNBase: "dropout", nn.MultiheadAttention: "dropout"}
# torch's functions by their full names, each with the position and the keyword of its rate.
RATE_ARGUMENTS = {
    r"torch\.(nn\.functional\.)?(feature_)?(alpha_)?dropout([123]d|_)?": (1, "p"),
    r"torch\.nn\.functional\.scaled_dot_product_attention": (4, "dropout_p"),
}


def _rate_attributes(model: nn.Module) -> list[tuple[nn.Module, str]]:
    return [
        (layer, name) for layer in model.modules() for kind, name in RATE_ATTRIBUTES.items() if isinstance(layer, kind)
    ]


def rates(model: nn.Module) -> set[float]:
    """Collects the rates of a model's dropout layers, but for those that are zero."""
    return {getattr(layer, name) for layer, name in _rate_attributes(model)} - {0}


def switch_off_layers(model: nn.Module) -> None:
    """Sets the rate of each of a model's dropout layers to zero."""
    for layer, name in _rate_attributes(model):
        setattr(layer, name, 0.0)


def _imported_names(tree: ast.Module) -> dict[str, str]:
    """Maps the names that a file imports to what they stand for, as `F` to `torch.nn.functional`."""
    names = {"F": "torch.nn.functional", "nn": "torch.nn"}  # a candidate may rely on the reference's imports
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.asname: alias.name for alias in node.names if alias.asname}
        elif isinstance(node, ast.ImportFrom):
            names |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    return names


def _zero_rate(call: ast.Call, position: int, keyword: str) -> bool:
    """Sets the rate in a call to zero, and returns whether it may have been anything else."""
    zero = ast.copy_location(ast.Constant(0.0), call)
    is_unpacked = any(isinstance(one, ast.Starred) for one in call.args) or not all(one.arg for one in call.keywords)
    named = next((argument for argument in call.keywords if argument.arg == keyword), None)
    if named:
        rate, named.value = named.value, zero
    elif is_unpacked:  # the rate may be anywhere
        return False
    elif len(call.args) > position:
        rate, call.args[position] = call.args[position], zero
    else:
        call.keywords.append(ast.copy_location(ast.keyword(keyword, zero), call))
        return keyword == "p"  # dropout's default rate is a half, and attention's zero
    return not (isinstance(rate, ast.Constant) and rate.value == 0)


def switch_off_calls(tree: ast.Module) -> bool:
    """Sets the rate in calls such as `F.dropout(x, 0.1)` to zero, and says whether there was one to set.

    Changing the source costs a call no time, and torch.export and torch.compile see the same model as eager does.
    """
    names = _imported_names(tree)
    found = False
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute | ast.Name):
            first, dot, rest = ast.unparse(call.func).partition(".")
            full_name = names.get(first, first) + dot + rest
            for pattern, (position, keyword) in RATE_ARGUMENTS.items():
                if re.fullmatch(pattern, full_name):
                    found |= _zero_rate(call, position, keyword)
    return found
