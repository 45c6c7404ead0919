"""Steps that come in another order, or that take another step's result."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from fuselab.diagnosis import Change, Hypothesis
from fuselab.diagnosis.mistakes.changes import has_bias, without_bias
from fuselab.diagnosis.mistakes.dataflow import ARITHMETIC, carried, in_words, operand_in_words
from fuselab.diagnosis.mistakes.precision import FACTORS
from fuselab.diagnosis.operators import Address, Call
from fuselab.diagnosis.outline import Node
from fuselab.pytorch.tensors import leaves

NEARBY = 4  # earlier results of the same size, any of which an operand may be mistaken for


class Link(NamedTuple):
    """A step, with the argument by which the result of the step before it enters."""

    node: Node
    key: str

    @property
    def words(self) -> str:
        return in_words(self.node, self.key, self.node.title)

    @property
    def earlier(self) -> list["Link"]:
        origin = self.node.args[self.key].origin
        return _links(origin) if isinstance(origin, Node) and not origin.inner else []


def _links(node: Node) -> list[Link]:
    return [Link(node, key) for key, operand in node.operands.items() if operand.age is not None]


def _like(old: Tensor, new: Tensor) -> Tensor:
    """Views lie between some steps, as around the matrix product of a Linear layer."""
    return new.reshape(old.shape) if new.numel() == old.numel() else new


def _put_off(link: Link, call: Call) -> Any:
    call.kept[link] = call
    return call.args[link.key] if link.key in carried(link.node) else call()


def _catch_up(chain: Sequence[Link], order: Sequence[int], call: Call) -> Tensor:
    calls = [*(call.kept[link] for link in chain[:-1]), call]
    x = calls[0].args[chain[0].key]
    for place in order:
        key = chain[place].key
        x = leaves(calls[place](**{key: _like(calls[place].args[key], x)}))[0]
    return x.reshape(chain[-1].node.shape)


def _reordered(chain: Sequence[Link], order: Sequence[int]) -> dict[Address, Change]:
    changes = chain[-1].node.changed(partial(_catch_up, chain, order))
    for link in chain[:-1]:
        changes |= link.node.changed(partial(_put_off, link))
    return changes


def _keep_bias(node: Node, call: Call) -> Tensor:
    unbiased, bias = without_bias(call)
    call.kept[node, "bias"] = bias
    return unbiased()


def _add_bias(node: Node, call: Call) -> Tensor:
    return leaves(call())[0] + call.kept[node, "bias"]


def _orders(link: Link) -> Iterator[tuple[str, str, dict[Address, Change]]]:
    """Each has a text for this place, and one for every place that has the same steps."""
    node, origin = link.node, link.node.args[link.key].origin
    if isinstance(origin, Node) and has_bias(origin):
        changes = origin.changed(partial(_keep_bias, origin)) | node.changed(partial(_add_bias, origin))
        text = "the bias of {} is added after {}, and not before"
        yield text.format(origin.title, link.words), text.format(f"every {origin.step}", f"its {node.step}"), changes
    for before in link.earlier:
        steps, text = (
            (f"every {before.node.step}", f"the {node.step} that follows it"),
            "{} comes after {}, and not before",
        )
        yield text.format(before.words, link.words), text.format(*steps), _reordered([before, link], (1, 0))
        if before.key in carried(before.node):
            text = "{} is done again after {}"
            yield text.format(before.words, link.words), text.format(*steps), _reordered([before, link], (0, 1, 0))
        for first in before.earlier:
            chain = [first, before, link]
            names = [one.words for one in chain], [f"every {one.node.step}" for one in chain]
            for order, text in (
                ((1, 2, 0), "{0} comes after {1} and {2}, and not before"),
                ((2, 0, 1), "{2} comes before {0} and {1}, and not after"),
            ):
                yield text.format(*names[0]), text.format(*names[1]), _reordered(chain, order)


def _keep(node: Node, key: str | None, call: Call) -> Any:
    """Keeps an argument, or else the result."""
    if key:
        call.kept[node, key] = call.args[key].clone()
        return call()
    result = call()
    call.kept[node, key] = leaves(result)[0].clone()
    return result


def _taking(link: Link, source: Node, key: str | None) -> dict[Address, Change]:
    def take(call: Call) -> Any:
        return call(**{link.key: call.kept[source, key].reshape(call.args[link.key].shape)})

    return source.changed(partial(_keep, source, key)) | link.node.changed(take)


def _other_operands(
    link: Link, earlier: Sequence[Node], readers: Counter[int]
) -> Iterator[tuple[str, str, dict[Address, Change]]]:
    node, operand = link.node, link.node.args[link.key]
    origin = operand.origin
    # With one reader, this is the same as leaving that step out.
    for key in carried(origin) if isinstance(origin, Node) and readers[id(origin)] > 1 else ():
        text = "{} takes the value from before {}"
        one = text.format(node.title, origin.title)
        yield one, text.format(f"every {node.step}", f"its {origin.step}"), _taking(link, origin, key)
    if node.name in (*ARITHMETIC, *FACTORS) and not node.inner:
        alike = [one for one in earlier if one.shape.numel() == operand.shape.numel() and one is not origin]
        for source in alike[-NEARBY:]:
            one = f"{node.title} takes the result of {source.title} in place of {operand_in_words(node, link.key)}"
            usual = f"that of the {origin.step}" if isinstance(origin, Node) else origin
            every = f"every {node.step} takes the result of the {source.step} before it in place of {usual}"
            yield one, every, _taking(link, source, None)


def misplaced(outline: Sequence[Node]) -> Iterator[Hypothesis]:
    nodes = [node for node in outline if not node.is_view and node.dtype.is_floating_point]
    readers = Counter(id(operand.origin) for node in nodes for operand in node.operands.values())
    outer: list[Node] = []
    everywhere: dict[str, list[dict[Address, Change]]] = {}
    for node in nodes:
        for link in _links(node):
            orders = () if node.inner else _orders(link)
            for one, every, changes in itertools.chain(_other_operands(link, outer, readers), orders):
                everywhere.setdefault(every, []).append(changes)
                yield Hypothesis("order", one, changes)
        outer += [node] * (node.live and not node.inner)
    for text, places in everywhere.items():
        if len(places) > 1:
            yield Hypothesis(
                "order", text, {address: change for changes in places for address, change in changes.items()}
            )
