"""Mistakes in variances, running statistics and modes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fuselab.diagnosis import Change, Hypothesis
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.mistakes.changes import FLAT_INDEX, along, given, index_in_words
from fuselab.diagnosis.mistakes.folding import (
    VARIANCES,
    as_rows,
    count_of,
    degrees_of_freedom,
    dims_of,
    from_rows,
    padded_counts,
)
from fuselab.diagnosis.operators import Call
from fuselab.pytorch.tensors import leaves

RUNNING_SUM_STEPS = 32  # the parts in which a kernel's running sum is imitated
MOST_SINGLE_NORMS = 8  # in a model with more, no norm is tried in the wrong mode alone


def _has_running_statistics(node: Node) -> bool:
    return node.args.get("running_var") is not None


def _by_batch_without_storing(call: Call) -> Any:
    return call(training=True, momentum=call.args["momentum"] if call.args["training"] else 0.0)


def _by_updated_statistics(call: Call) -> Any:
    call()  # which updates them
    return call(training=False)


def modes(nodes: Sequence[Node]) -> Iterator[Hypothesis]:
    """Yields a model whose norms use the statistics of the other mode: all of them, or one that was fused."""
    norms = [node for node in nodes if _has_running_statistics(node)]
    if not norms:
        return
    running = "it is in the wrong mode, and uses the running statistics of eval mode while training"
    batch = "it is in the wrong mode, and uses the batch's statistics in eval mode"
    origins = (node.args["running_var"].origin for node in norms)
    buffers = tuple(origin for origin in origins if isinstance(origin, str))
    yield Hypothesis("mode", running, before=lambda model: model.eval(), alters=buffers)
    yield Hypothesis("mode", batch, before=lambda model: model.train(), alters=buffers)
    addresses = [address for node in norms for address in node.addresses]
    yield Hypothesis("mode", f"{batch}, without storing them", dict.fromkeys(addresses, _by_batch_without_storing))
    yield Hypothesis("mode", f"{running}, once it has updated them", dict.fromkeys(addresses, _by_updated_statistics))
    layers = [name.rpartition(".")[0] for name in buffers]
    for layer, buffer in zip(layers, buffers, strict=True) if 1 < len(layers) <= MOST_SINGLE_NORMS else ():
        text = f"{layer} is in the wrong mode, and uses the running statistics of eval mode while training"
        yield Hypothesis("mode", text, before=partial(_set_to_eval, layer), alters=(buffer,))


def _set_to_eval(layer: str, model: nn.Module) -> None:
    model.get_submodule(layer).eval()


def _stores_biased(call: Call) -> Any:
    """Makes the call, and scales what it added to running_var by (n - 1) / n."""
    stored = call.args["running_var"]
    added = torch.zeros_like(stored)
    call(running_mean=torch.zeros_like(stored), running_var=added)  # another mistake may have changed the momentum
    result = call()
    stored.sub_(added, alpha=call.first.shape[1] / call.first.numel())
    return result


def _batch_norm(call: Call, *, dims: tuple[int, ...], samples: int | None = None, channel: int = 1) -> Tensor:
    """Computes a BatchNorm with statistics over `dims` of the first `samples`, and with `channel` for its index.

    The decomposition would not do: it stores its statistics, and has other operators in each mode.
    """
    call()  # for the running statistics
    x, args = call.first, call.args
    variance, mean = args["running_var"], args["running_mean"]
    if args["training"]:
        variance, mean = torch.var_mean(x[:samples], dims or 1, correction=0, keepdim=True)
    by_channel = partial(along, channel, x.shape)
    if not args["training"] or channel != 1:
        variance, mean = by_channel(variance), by_channel(mean)
    y = (x - mean) * (variance + args["eps"]).rsqrt()
    return y if args["weight"] is None else y * by_channel(args["weight"]) + by_channel(args["bias"])


def _by_runs_in_memory(call: Call) -> Tensor:
    """Computes a BatchNorm whose sums take each channel's values to lie together in memory."""
    x, args = call.first, call.args
    if not args["training"]:
        return call()[0]
    runs = x.reshape(1, x.shape[1], -1)
    call(runs)  # for the running statistics
    variance, mean = torch.var_mean(runs, (0, 2), correction=0)
    return functional.batch_norm(x, mean, variance, args["weight"], args["bias"], eps=args["eps"])


def of_a_batch_norm(node: Node) -> Iterator[Hypothesis]:
    """Yields a BatchNorm that takes its statistics over other values, or its channel from another index."""
    if not node.name.endswith("batch_norm") or node.step != "batch_norm":
        return
    rest = tuple(range(2, len(node.shape)))
    other_dims = {"each sample": rest, "each position": (0,), "all channels together": (0, 1, *rest)}
    for text, dims in other_dims.items():
        yield node.mistake("statistics", f"{{}} takes its statistics over {text}", partial(_batch_norm, dims=dims))
    usual = partial(_batch_norm, dims=(0, *rest))
    yield node.mistake("statistics", "{} takes its statistics from the first sample", partial(usual, samples=1))
    text = "{} takes its statistics over runs in memory, as if the channels were the first dimension"
    yield node.mistake("layout", text, _by_runs_in_memory)
    for dim in (FLAT_INDEX, 0, *rest):
        text = f"{{}} takes its channel from {index_in_words(dim)}"
        yield node.mistake("indexing", text, partial(usual, channel=dim))


def _other_momentum(call: Call) -> Any:
    return call(momentum=1 - call.args["momentum"])


def _eps_under_root(node: Node) -> float | None:
    """The constant that is added to the operand of a sqrt or an rsqrt, if there is one."""
    origin = node.first.origin
    if node.name not in ("sqrt", "rsqrt") or not isinstance(origin, Node) or origin.name != "add":
        return None
    return origin.args["other"] if isinstance(origin.args["other"], float) else None


def of_a_norm(node: Node) -> Iterator[Hypothesis]:
    """Yields the mistakes in a norm's running statistics, and in its eps."""
    changes: dict[str, Change] = {}
    if _has_running_statistics(node):
        changes = {
            "stores the biased variance in running_var": _stores_biased,
            "never updates its running statistics": given(momentum=0.0),
            "overwrites its running statistics with the batch's": given(momentum=1.0),
            "applies its momentum to the old running statistics, and not to the new": _other_momentum,
        }
    if node.args.get("eps"):
        changes["leaves eps out"] = given(eps=0.0)
    eps = _eps_under_root(node)
    if eps is not None:
        power = 1 if node.name == "sqrt" else -1
        changes["adds eps after the square root"] = lambda call: ((call.first - eps).sqrt() + eps) ** power
    for text, change in changes.items():
        yield node.mistake("statistics", f"{{}} {text}", change)


def _sequential_sum(terms: Tensor) -> Tensor:
    total = terms.new_zeros(len(terms), 1)
    for part in terms.chunk(RUNNING_SUM_STEPS, dim=1):
        total += part.sum(1, keepdim=True)
    return total


def _one_pass(name: str, call: Call) -> Any:
    """Computes a variance as E[z^2] - E[z]^2 in fp32, with the roundings that a kernel's running sums have."""
    rows = as_rows(call.first, dims_of(call.args["dim"], call.first.dim()))
    short = rows.float()
    count = rows.shape[1]
    mean, squares = (_sequential_sum(terms) / count for terms in (short, short * short))
    exact_variance, exact_mean = torch.var_mean(rows, 1, correction=0, keepdim=True)
    # Where the mean is below the spread nothing cancels, and the rounding that is left is no evidence of this mistake.
    cancels = exact_mean**2 > exact_variance
    biased = torch.where(cancels, (squares - mean * mean).double(), exact_variance)
    variance = from_rows(biased * count / degrees_of_freedom(call, count), call)
    return variance if name == "var" else (variance, from_rows(torch.where(cancels, mean.double(), exact_mean), call))


def _rows_of(node: Node, output: Tensor) -> Tensor | None:
    """Lays an output out with one row for each of the node's variances, if it has their terms' size."""
    shape = node.first.shape
    fits = output.numel() == shape.numel()
    return as_rows(output.reshape(shape), dims_of(node.args["dim"], len(shape))) if fits else None


def _about_zero(call: Call, *, share: float = 1, without_mean: bool = False) -> Any:
    """Adds a share of the squared mean to the variance."""
    result = call()
    mean = call.first.mean(call.args["dim"], call.args["keepdim"])
    variance = leaves(result)[0] + share * mean * mean
    if isinstance(result, Tensor):
        return variance
    return variance, (0 * mean if without_mean else result[1])


def of_a_variance(node: Node) -> Iterator[Hypothesis]:
    """Yields a variance with another divisor, another centre, or a formula that cancels."""
    if node.name not in VARIANCES or count_of(node) < 2:
        return
    biased = node.args["correction"] == 0
    text = "unbiased variance, dividing by n - 1 and not by n" if biased else "biased variance, dividing by n"
    yield node.mistake("statistics", f"{{}} takes the {text}", given(correction=1 if biased else 0))
    yield node.mistake("statistics", "{} takes the mean square, and not the variance", _about_zero)
    text = "{} leaves the mean out altogether, as RMSNorm does"
    yield node.mistake("statistics", text, partial(_about_zero, without_mean=True))
    count = count_of(node)
    for padded in padded_counts(count):
        text = f"{{}} counts the squared mean for the masked lanes that pad its {count:,} terms to {padded:,}"
        yield node.mistake("mask", text, partial(_about_zero, share=padded / count - 1))
    text = "{} takes its variance as E[z^2] - E[z]^2, which cancels when the mean dwarfs the spread"
    yield replace(node.mistake("cancellation", text, partial(_one_pass, node.name)), rows=partial(_rows_of, node))
