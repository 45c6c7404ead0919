"""Mistakes in variances, running statistics and modes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuselab.diagnosis import Change, Hypothesis
from fuselab.diagnosis.mistakes.changes import along, index_in_words
from fuselab.diagnosis.mistakes.reductions import (
    VARIANCES,
    as_rows,
    count_of,
    degrees_of_freedom,
    dims_of,
    from_rows,
    padded_counts,
)
from fuselab.diagnosis.operators import Call
from fuselab.diagnosis.outline import Node
from fuselab.pytorch.tensors import leaves


def _has_running_statistics(node: Node) -> bool:
    return node.args.get("running_var") is not None


def modes(nodes: Sequence[Node]) -> Iterator[Hypothesis]:
    if not (norms := [address for node in nodes if _has_running_statistics(node) for address in node.addresses]):
        return
    wrong = "it is in the wrong mode, and uses"
    running, batch = f"{wrong} the running statistics of eval mode while training", f"{wrong} the batch's statistics"
    origins = (node.args["running_var"].origin for node in nodes if _has_running_statistics(node))
    buffers = tuple(origin for origin in origins if isinstance(origin, str))
    yield Hypothesis("mode", running, before=lambda model: model.eval(), alters=buffers)
    yield Hypothesis("mode", f"{batch} in eval mode", before=lambda model: model.train(), alters=buffers)
    changes: dict[str, Change] = {
        f"{batch} in eval mode, without storing them": lambda call: call(
            training=True, momentum=call.args["momentum"] * call.args["training"]
        ),
        f"{running}, once it has updated them": lambda call: call() and call(training=False),
    }
    for text, change in changes.items():
        yield Hypothesis("mode", text, dict.fromkeys(norms, change))


def _stores_biased(call: Call) -> Any:
    stored = call.args["running_var"]
    old, result = (1 - call.args["momentum"]) * stored, call()
    if call.args["training"]:
        stored.lerp_(old, call.first.shape[1] / call.first.numel())
    return result


def _batch_norm(call: Call, *, dims: tuple[int, ...], samples: int | None = None, channel: int = 1) -> Tensor:
    """By hand, since the decomposition stores its statistics, and has other operators in each mode."""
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


def of_a_batch_norm(node: Node) -> Iterator[Hypothesis]:
    if not node.name.endswith("batch_norm") or node.step != "batch_norm":
        return
    rest = tuple(range(2, len(node.shape)))
    for text, dims in {"each sample": rest, "each position": (0,), "all channels together": (0, 1, *rest)}.items():
        yield node.mistake("statistics", f"{{}} takes its statistics over {text}", partial(_batch_norm, dims=dims))
    usual = partial(_batch_norm, dims=(0, *rest))
    yield node.mistake("statistics", "{} takes its statistics from the first sample", partial(usual, samples=1))
    for dim in (-1, 0, *rest):
        yield node.mistake(
            "indexing", f"{{}} takes its channel from {index_in_words(dim)}", partial(usual, channel=dim)
        )


def of_a_norm(node: Node) -> Iterator[Hypothesis]:
    changes: dict[str, Change] = {}
    if _has_running_statistics(node):
        changes = {
            "stores the biased variance in running_var": _stores_biased,
            "never updates its running statistics": lambda call: call(momentum=0.0),
            "overwrites its running statistics with the batch's": lambda call: call(momentum=1.0),
            "applies its momentum to the old running statistics, and not to the new": lambda call: call(
                momentum=1 - call.args["momentum"]
            ),
        }
    if node.args.get("eps"):
        changes["leaves eps out"] = lambda call: call(eps=0.0)
    origin, power = node.first.origin, {"sqrt": 1, "rsqrt": -1}.get(node.name)
    if power and isinstance(origin, Node) and origin.name == "add" and isinstance(eps := origin.args["other"], float):
        changes["adds eps after the square root"] = lambda call: ((call.first - eps).sqrt() + eps) ** power
    for text, change in changes.items():
        yield node.mistake("statistics", f"{{}} {text}", change)


def _sequential_sum(terms: Tensor) -> Tensor:
    total = terms.new_zeros(len(terms), 1)
    for part in terms.chunk(32, dim=1):
        total += part.sum(1, True)
    return total


def _one_pass(name: str, call: Call) -> Any:
    """In fp32, with a rounding for each term, as a kernel's running sums have."""
    rows = as_rows(call.first, dims_of(call.args["dim"], call.first.dim()))
    short, count = rows.float(), rows.shape[1]
    mean, squares = (_sequential_sum(terms) / count for terms in (short, short * short))
    exact_variance, exact_mean = torch.var_mean(rows, 1, correction=0, keepdim=True)
    # Where the mean is below the spread nothing cancels, and the rounding that is left is no evidence of this mistake.
    cancels = exact_mean**2 > exact_variance
    biased = torch.where(cancels, (squares - mean * mean).double(), exact_variance)
    variance = from_rows(biased * count / degrees_of_freedom(call, count), call)
    return variance if name == "var" else (variance, from_rows(torch.where(cancels, mean.double(), exact_mean), call))


def _rows_of(node: Node, output: Tensor) -> Tensor | None:
    shape = node.first.shape
    fits = output.numel() == shape.numel()
    return as_rows(output.reshape(shape), dims_of(node.args["dim"], len(shape))) if fits else None


def _about_zero(without_mean: bool, call: Call, share: float = 1) -> Any:
    """Adds a share of the squared mean to the variance."""
    result, mean = call(), call.first.mean(call.args["dim"], call.args["keepdim"])
    variance = leaves(result)[0] + share * mean * mean
    return variance if isinstance(result, Tensor) else (variance, 0 * mean if without_mean else result[1])


def of_a_variance(node: Node) -> Iterator[Hypothesis]:
    if node.name not in VARIANCES or count_of(node) < 2:
        return
    biased = node.args["correction"] == 0
    text = "unbiased variance, dividing by n - 1 and not by n" if biased else "biased variance, dividing by n"
    yield node.mistake("statistics", f"{{}} takes the {text}", lambda call: call(correction=int(biased)))
    yield node.mistake("statistics", "{} takes the mean square, and not the variance", partial(_about_zero, False))
    text = "{} leaves the mean out altogether, as RMSNorm does"
    yield node.mistake("statistics", text, partial(_about_zero, True))
    for padded in padded_counts(count := count_of(node)):
        text = f"{{}} counts the squared mean for the masked lanes that pad its {count:,} terms to {padded:,}"
        yield node.mistake("mask", text, partial(_about_zero, False, share=padded / count - 1))
    text = "{} takes its variance as E[z^2] - E[z]^2, which cancels when the mean dwarfs the spread"
    yield replace(node.mistake("cancellation", text, partial(_one_pass, node.name)), rows=partial(_rows_of, node))
