"""The mistakes that can be made in a model. Each module here has the rules for one family of them.

A rule takes one of the reference's operators, and yields the hypotheses that can be made there.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import nn

from fuselab.diagnosis import Fit, Hypothesis
from fuselab.diagnosis.graph import Node
from fuselab.diagnosis.mistakes import (
    constants,
    convolutions,
    dataflow,
    exponentials,
    fast_math,
    gradients,
    layouts,
    masks,
    norms,
    order,
    parameters,
    precision,
    recurrent,
    reductions,
    scans,
    statistics,
    threads,
    tiles,
    trees,
    windows,
)

# A fused kernel may have one piece of code for several parts of a torch call: the maximum and the sum of a softmax, or
# a norm's channel index. So these rules' mistakes are also tried in all the parts at once, under these names.
SHARED: dict[object, str] = {
    reductions.terms: "reduction in",
    threads.threads: "reduction in",
    trees.unstored: "reduction in",
    layouts.broadcasts: "step in",
}
FEW = 3  # places; a mistake that could be made in more is tried in each alone only after everything else

# If two mistakes give one result, the first is named, so the more telling rules come first.
RULES: tuple[Callable[[Node], Iterable[Hypothesis]], ...] = (
    statistics.of_a_norm,
    statistics.of_a_batch_norm,
    statistics.of_a_variance,
    norms.other_statistics,
    exponentials.overflows,
    exponentials.lost_digits,
    fast_math.instructions,
    masks.masks,
    masks.of_a_softmax,
    windows.windows,
    convolutions.loops,
    reductions.counts,
    constants.scales,
    scans.scans,
)
LATER_RULES: tuple[Callable[[Node], Iterable[Hypothesis]], ...] = (
    layouts.transposes,
    layouts.views,
    layouts.broadcasts,
    layouts.operands,
    layouts.results,
    layouts.parts,
    layouts.indices,
    reductions.axes,
    reductions.terms,
    threads.threads,
    trees.unstored,
    trees.reused,
    reductions.divisors,
    reductions.skipped,
    tiles.k_loop,
    tiles.shared_tiles,
    tiles.softmaxes,
    dataflow.replaced,
    dataflow.added,
)


class Found(NamedTuple):
    """A mistake in one place."""

    mistake: Hypothesis | Fit
    title: str  # of the place
    groups: tuple[str, ...]  # names for this place and others like it
    shared_group: str | None = None  # the name for all the parts of its torch call, if its rule is in SHARED


def _alter_all(members: Sequence[Hypothesis], model: nn.Module) -> None:
    for member in members:
        if member.before:
            member.before(model)


def _together(title: str, members: Sequence[Hypothesis]) -> Hypothesis:
    """Joins hypotheses that make one mistake in different places, and puts the title of those into the text."""
    first = members[0]
    milder = zip(*(member.milder for member in members), strict=False)
    return replace(
        first,
        text=first.text.replace("{}", title),
        changes={address: change for member in members for address, change in member.changes.items()},
        before=partial(_alter_all, members) if first.before else None,
        alters=tuple(name for member in members for name in member.alters),
        milder=tuple(_together(title, parts) for parts in milder),
    )


def _merged(title: str, members: Sequence[Hypothesis | Fit]) -> Hypothesis | Fit:
    """As `_together`, also for mistakes with a number to fit, which is then the same in all the places."""
    if fits := [member for member in members if isinstance(member, Fit)]:
        return Fit(fits[0].right, lambda value: _together(title, [fit.at(value) for fit in fits]))
    return _together(title, [member for member in members if isinstance(member, Hypothesis)])


class _Group(NamedTuple):
    """Places of one kind, in which one mistake can be made."""

    text: str
    name: str
    is_shared: bool


class _Placed(NamedTuple):
    """A mistake whose text names its place, or all the places of a kind."""

    mistake: Hypothesis | Fit
    is_one_of_many: bool


def _grouped(found: Iterable[Found]) -> dict[_Group, list[Found]]:
    groups: dict[_Group, list[Found]] = {}
    for one in found:
        text = one.mistake.at(math.pi).text if isinstance(one.mistake, Fit) else one.mistake.text  # any number will do
        for name in dict.fromkeys(one.groups):
            groups.setdefault(_Group(text, name, is_shared=False), []).append(one)
        if one.shared_group:
            groups.setdefault(_Group(text, one.shared_group, is_shared=True), []).append(one)
    return groups


def _spread(found: Iterable[Found]) -> Iterator[_Placed]:
    """Yields each mistake in its own place, and in all places of a kind, since one kernel usually serves them."""
    groups = _grouped(found)
    seen: set[tuple[int, ...]] = set()
    for group in sorted(groups, key=lambda group: group.is_shared):
        members = groups[group]
        for one in members:
            if (id(one),) not in seen:
                seen.add((id(one),))
                yield _Placed(_merged(one.title, [one.mistake]), is_one_of_many=len(members) > FEW)
        all_of_them = tuple(map(id, members))
        if all_of_them not in seen:
            seen.add(all_of_them)
            yield _Placed(_merged(f"every {group.name}", [one.mistake for one in members]), is_one_of_many=False)


def _at_nodes(rule: Callable[[Node], Iterable[Hypothesis | Fit]], nodes: Iterable[Node]) -> Iterator[Found]:
    for node in nodes:
        shared_group = f"{SHARED[rule]} {node.step}" if rule in SHARED and node.inner else None
        yield from (Found(mistake, node.title, node.groups, shared_group) for mistake in rule(node))


def derive(model: nn.Module, nodes: Sequence[Node], fills: Sequence[float]) -> list[Hypothesis | Fit]:
    """Lists the mistakes that can be made in a model with those operators, the likelier first.

    `fills` are values of the wrong result that may stand in for an infinity.
    """
    entries = [node for node in nodes if node.is_entry]
    nodes = [node for node in nodes if not (node.is_entry or constants.is_half_of_a_scale(node))]
    backward = [node for node in nodes if node.is_backward and not node.is_view]
    outer = [node for node in nodes if not node.inner]
    inner = [node for node in nodes if node.inner]
    families = [
        _at_nodes(gradients.dropped, entries),  # a chain of steps passes one gradient, and is named by its last
        _at_nodes(gradients.lost_terms, backward),
        _at_nodes(gradients.misread, backward),
        _at_nodes(gradients.short_sums, backward),
        _at_nodes(dataflow.left_out, outer),
        _at_nodes(norms.without_statistics, outer),
        (Found(*one) for one in parameters.of_each(model)),
        (Found(*one) for one in recurrent.of_each(model)),
        _at_nodes(partial(masks.fills, fills), nodes),
        *(_at_nodes(rule, nodes) for rule in RULES),
        _at_nodes(partial(convolutions.sizes, outer[-1].shape), outer) if outer else (),
        _at_nodes(dataflow.left_out, inner),
        *(_at_nodes(rule, nodes) for rule in LATER_RULES),
        (Found(mistake, "", (mistake.text,)) for mistake in parameters.swaps(model)),
        _at_nodes(gradients.factors, entries),
        _at_nodes(constants.arguments, outer),
        _at_nodes(constants.factors, outer[::-1]),  # a factor commutes with linear steps, and is named at the last
        # A candidate need not have the parts of PyTorch's decompositions, so these come after a plain factor.
        _at_nodes(constants.arguments, inner),
        _at_nodes(constants.factors, inner[::-1]),
        _at_nodes(constants.operands, nodes),
    ]
    placed = [one for family in families for one in _spread(family)]
    placed.sort(key=lambda one: one.is_one_of_many)
    # These come last, since they are many, and some have the same effect as a simpler mistake.
    once = [node for node in nodes if len(node.addresses) == 1]  # not those of each time step
    short_grids = [one.mistake for one in _spread(_at_nodes(tiles.short_grids, once))]
    offsets = [one.mistake for one in _spread(_at_nodes(constants.offsets, outer))]
    last = [*order.misplaced(once), *short_grids, *offsets]
    return [*precision.derive(nodes), *statistics.modes(nodes), *(one.mistake for one in placed), *last]
