"""The mistakes that can be made in a model. Each module here has the rules for one family of them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import nn

from fuselab.diagnosis import Fit, Hypothesis
from fuselab.diagnosis.mistakes import (
    constants,
    dataflow,
    exponentials,
    layouts,
    masks,
    order,
    parameters,
    precision,
    recurrent,
    reductions,
    scans,
    statistics,
    tiles,
    windows,
)
from fuselab.diagnosis.outline import Node

# In a fused kernel these go through one piece of code: the maximum and the sum of a softmax, or a norm's channel index.
SHARED: dict[object, str] = {
    reductions.terms: "reduction in",
    reductions.threads: "reduction in",
    layouts.broadcasts: "step in",
}
FEW = 3  # places; a mistake that could be made in more is tried in each alone only after everything else

# If two mistakes give one result, the first is named, so the more telling rules come first.
RULES: tuple[Callable[[Node], Iterable[Hypothesis]], ...] = (
    statistics.of_a_norm,
    statistics.of_a_batch_norm,
    statistics.of_a_variance,
    exponentials.overflows,
    exponentials.lost_digits,
    masks.masks,
    masks.of_a_softmax,
    windows.windows,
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
    reductions.threads,
    reductions.divisors,
    tiles.k_loop,
    tiles.softmaxes,
    dataflow.replaced,
    dataflow.added,
)


class Found(NamedTuple):
    """A mistake in one place."""

    mistake: Hypothesis | Fit
    title: str
    groups: tuple[str, ...]


def _alter_all(members: Sequence[Hypothesis], model: nn.Module) -> None:
    for member in members:
        if member.before:
            member.before(model)


def _together(title: str, members: Sequence[Hypothesis]) -> Hypothesis:
    changes = {address: change for member in members for address, change in member.changes.items()}
    before = members[0].before and partial(_alter_all, members)
    alters = tuple(name for member in members for name in member.alters)
    text = members[0].text.replace("{}", title)
    milder = members[0].milder and _together(title, [member.milder for member in members if member.milder])
    return replace(members[0], text=text, changes=changes, before=before, alters=alters, milder=milder)


def _merged(title: str, members: Sequence[Hypothesis | Fit]) -> Hypothesis | Fit:
    if fits := [member for member in members if isinstance(member, Fit)]:
        return Fit(fits[0].right, lambda value: _together(title, [fit.at(value) for fit in fits]))
    return _together(title, [member for member in members if isinstance(member, Hypothesis)])


def _spread(found: Iterable[Found]) -> Iterator[tuple[bool, Hypothesis | Fit]]:
    """One kernel usually serves every layer of a kind, so a mistake is tried in all of them as well as in each.

    With each comes whether it is one of many.
    """
    alike: dict[tuple[str, str], list[Found]] = {}
    for one in found:
        text = one.mistake.at(math.pi).text if isinstance(one.mistake, Fit) else one.mistake.text
        for group in dict.fromkeys(one.groups):
            alike.setdefault((text, group), []).append(one)
    seen: set[tuple[int, ...]] = set()
    for (_, group), members in sorted(alike.items(), key=lambda item: item[0][1].startswith(tuple(SHARED.values()))):
        for one in members:
            if (id(one),) not in seen:
                seen.add((id(one),))
                yield len(members) > FEW, _merged(one.title, [one.mistake])
        if (key := tuple(map(id, members))) not in seen:
            seen.add(key)
            yield False, _merged(f"every {group}", [one.mistake for one in members])


def _at_nodes(rule: Callable[[Node], Iterable[Hypothesis | Fit]], nodes: Iterable[Node]) -> Iterator[Found]:
    for node in nodes:
        wider = (f"{SHARED[rule]} {node.step}",) if rule in SHARED and node.inner else ()
        yield from (Found(mistake, node.title, (*node.groups, *wider)) for mistake in rule(node))


def derive(model: nn.Module, nodes: Sequence[Node], fills: Sequence[float]) -> list[Hypothesis | Fit]:
    """The likelier first. `fills` are values of the wrong result that may stand in for an infinity."""
    nodes = [node for node in nodes if not constants.is_half_of_a_scale(node)]
    outer = [node for node in nodes if not node.inner]
    inner = [node for node in nodes if node.inner]
    families = [
        _at_nodes(dataflow.left_out, outer),
        (Found(*one) for one in parameters.of_each(model)),
        (Found(*one) for one in recurrent.of_each(model)),
        _at_nodes(partial(masks.fills, fills), nodes),
        *(_at_nodes(rule, nodes) for rule in RULES),
        _at_nodes(dataflow.left_out, inner),
        *(_at_nodes(rule, nodes) for rule in LATER_RULES),
        (Found(mistake, "", (mistake.text,)) for mistake in parameters.swaps(model)),
        _at_nodes(constants.arguments, outer),
        _at_nodes(constants.factors, outer[::-1]),  # a factor commutes with linear steps, and is named at the last
        # A candidate need not have the parts of PyTorch's decompositions, so these come after a plain factor.
        _at_nodes(constants.arguments, inner),
        _at_nodes(constants.factors, inner[::-1]),
        _at_nodes(constants.operands, nodes),
    ]
    spread = sorted((one for family in families for one in _spread(family)), key=lambda one: one[0])
    # These are many, and some of them have the same effect as a simpler mistake.
    once = [node for node in nodes if len(node.addresses) == 1]  # not those of each time step
    last = [*order.misplaced(once), *(mistake for _, mistake in _spread(_at_nodes(tiles.short_grids, once)))]
    return [*precision.derive(nodes), *statistics.modes(nodes), *(mistake for _, mistake in spread), *last]
