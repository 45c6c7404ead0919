"""Steps that come in another order, or that take another step's result."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from fuselab.diagnosis import Change, Hypothesis
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.mistakes.changes import has_bias, without_bias
from fuselab.diagnosis.mistakes.dataflow import ARITHMETIC, carried, in_words, operand_in_words
from fuselab.diagnosis.mistakes.precision import FACTORS
from fuselab.diagnosis.operators import Address, Call
from fuselab.pytorch.tensors import leaves

NEARBY = 4  # earlier results of the same size, any of which an operand may be mistaken for


class Link(NamedTuple):
    """A step, with the argument by which the result of the step before it enters."""

    node: Node
    key: str

    @property
    def words(self) -> str:
        """Names the step, by what it does to that argument."""
        return in_words(self.node, self.key, self.node.title)

    @property
    def earlier(self) -> list["Link"]:
        """The links of the step that computes that argument."""
        origin = self.node.args[self.key].origin
        return _links(origin) if isinstance(origin, Node) and not origin.inner else []


class Misplacing(NamedTuple):
    """A mistake in one place, which may also be made in every place that has the same steps."""

    here: str  # its text for this place
    everywhere: str  # its text for all of them
    changes: dict[Address, Change]


def _links(node: Node) -> list[Link]:
    return [Link(node, key) for key, operand in node.operands.items() if operand.live]


def _like(old: Tensor, new: Tensor) -> Tensor:
    """Gives a value the shape of the one that it replaces, since views lie between some steps."""
    return new.reshape(old.shape) if new.numel() == old.numel() else new


def _put_off(link: Link, call: Call) -> Any:
    """Keeps a step's call for `_catch_up`, and passes its argument on, if that has the result's shape."""
    call.kept[link] = call
    return call.args[link.key] if link.key in carried(link.node) else call()


def _catch_up(chain: Sequence[Link], order: Sequence[int], call: Call) -> Tensor:
    """Makes the last call of a chain and those that were put off, in that order of their places."""
    calls = [*(call.kept[link] for link in chain[:-1]), call]
    x = calls[0].args[chain[0].key]
    for place in order:
        key = chain[place].key
        x = leaves(calls[place](**{key: _like(calls[place].args[key], x)}))[0]
    return x.reshape(chain[-1].node.shape)


def _reordered(chain: Sequence[Link], order: Sequence[int]) -> dict[Address, Change]:
    """The changes that run a chain of steps in another order. A place may come twice in `order`."""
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


def _late_bias(link: Link) -> Iterator[Misplacing]:
    node, origin = link.node, link.node.args[link.key].origin
    if isinstance(origin, Node) and has_bias(origin):
        text = "the bias of {} is added after {}, and not before"
        yield Misplacing(
            here=text.format(origin.title, link.words),
            everywhere=text.format(f"every {origin.step}", f"its {node.step}"),
            changes=origin.changed(partial(_keep_bias, origin)) | node.changed(partial(_add_bias, origin)),
        )


def _orders_of_two(before: Link, link: Link) -> Iterator[Misplacing]:
    orders: dict[str, tuple[int, ...]] = {"{} comes after {}, and not before": (1, 0)}
    if before.key in carried(before.node):
        orders["{} is done again after {}"] = (0, 1, 0)
    for text, order in orders.items():
        yield Misplacing(
            here=text.format(before.words, link.words),
            everywhere=text.format(f"every {before.node.step}", f"the {link.node.step} that follows it"),
            changes=_reordered([before, link], order),
        )


def _orders_of_three(chain: Sequence[Link]) -> Iterator[Misplacing]:
    orders = {
        "{0} comes after {1} and {2}, and not before": (1, 2, 0),
        "{2} comes before {0} and {1}, and not after": (2, 0, 1),
    }
    for text, order in orders.items():
        yield Misplacing(
            here=text.format(*(link.words for link in chain)),
            everywhere=text.format(*(f"every {link.node.step}" for link in chain)),
            changes=_reordered(chain, order),
        )


def _orders(link: Link) -> Iterator[Misplacing]:
    """Yields other orders of a step and the one or two before it."""
    yield from _late_bias(link)
    for before in link.earlier:
        yield from _orders_of_two(before, link)
        for first in before.earlier:
            yield from _orders_of_three([first, before, link])


def _keep(node: Node, key: str | None, call: Call) -> Any:
    """Makes the call, and keeps an argument for a later step, or without a key the result."""
    if key:
        call.kept[node, key] = call.args[key].clone()
        return call()
    result = call()
    call.kept[node, key] = leaves(result)[0].clone()
    return result


def _taking(link: Link, source: Node, key: str | None) -> dict[Address, Change]:
    """The changes by which a step takes an argument of `source`, or without a key its result, in place of its own."""

    def take(call: Call) -> Any:
        return call(**{link.key: call.kept[source, key].reshape(call.args[link.key].shape)})

    return source.changed(partial(_keep, source, key)) | link.node.changed(take)


def _other_operands(link: Link, earlier: Sequence[Node], readers: Counter[int]) -> Iterator[Misplacing]:
    """Yields other values that a step may take for an operand. `readers` counts the uses of each origin, by its id."""
    node, operand = link.node, link.node.args[link.key]
    origin = operand.origin
    if isinstance(origin, Node) and readers[id(origin)] > 1:  # with one reader, this would be leaving that step out
        for key in carried(origin):
            yield Misplacing(
                here=f"{node.title} takes the value from before {origin.title}",
                everywhere=f"every {node.step} takes the value from before its {origin.step}",
                changes=_taking(link, origin, key),
            )
    if node.inner or node.name not in (*ARITHMETIC, *FACTORS):
        return
    usual = f"that of the {origin.step}" if isinstance(origin, Node) else origin
    alike = [one for one in earlier if one.shape.numel() == operand.shape.numel() and one is not origin]
    for source in alike[-NEARBY:]:
        yield Misplacing(
            here=f"{node.title} takes the result of {source.title} in place of {operand_in_words(node, link.key)}",
            everywhere=f"every {node.step} takes the result of the {source.step} before it in place of {usual}",
            changes=_taking(link, source, None),
        )


def _misplacings(nodes: Sequence[Node]) -> Iterator[Misplacing]:
    readers = Counter(id(operand.origin) for node in nodes for operand in node.operands.values())
    earlier: list[Node] = []
    for node in nodes:
        for link in _links(node):
            yield from _other_operands(link, earlier, readers)
            if not node.inner:
                yield from _orders(link)
        if node.live and not node.inner:
            earlier.append(node)


def misplaced(nodes: Sequence[Node]) -> Iterator[Hypothesis]:
    """Yields each mistake of order in its own place, and then in all the places that have the same steps."""
    places: dict[str, list[Misplacing]] = {}
    for one in _misplacings([node for node in nodes if node.computes_real_values]):
        places.setdefault(one.everywhere, []).append(one)
        yield Hypothesis("order", one.here, one.changes)
    for text, alike in places.items():
        if len(alike) > 1:
            changes = {address: change for one in alike for address, change in one.changes.items()}
            yield Hypothesis("order", text, changes)
