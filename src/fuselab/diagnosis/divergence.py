"""Finds where a contender leaves the reference: its first value that matches no step. It needs no hypothesis."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fuselab.diagnosis import operators
from fuselab.diagnosis.graph import Node, Operand, list_operators
from fuselab.diagnosis.mistakes.changes import has_bias, without_bias
from fuselab.diagnosis.operators import Operation
from fuselab.diagnosis.sketch import Sketch, sketch_of
from fuselab.diagnosis.watching import Value, values_of
from fuselab.judge import steps
from fuselab.judge.contender import Contender
from fuselab.judge.policy import Trial
from fuselab.judge.subject import Setup, Subject
from fuselab.judge.trials import set_up
from fuselab.pytorch import private
from fuselab.pytorch.tensors import leaves
from fuselab.verdicts import Check
from fuselab.verdicts.findings import Divergence


class _Step(NamedTuple):
    """A value that the reference computes."""

    sketch: Sketch
    node: Node | None  # None for a part of an operator, which a contender may have without being any further


def _steps_of(setup: Setup, nodes: Sequence[Node]) -> list[_Step]:
    """Runs the reference in float64, and sketches each operator's result, its parts, and a product without its bias."""
    by_address = {address: node for node in nodes for address in node.addresses}
    found = []

    def take(operation: Operation) -> Any:
        node = by_address.get(operation.address)
        call = operation.as_call({}, opened=True)
        if node and has_bias(node):
            found.append(_Step(sketch_of(without_bias(call)[0]()), None))
        result = call() if operation.can_be_opened and not operation.in_place else operation()
        if node and node.live and node.computes_real_values:
            found.append(_Step(sketch_of(leaves(result)[0]), None if node.inner else node))
        return result

    operators.run(steps.converted(setup, torch.float64), take)
    return [step for step in found if step.sketch.norms[1]]  # any tensor of zeros would match


def _with_ancestors(nodes: Collection[Node]) -> set[Node]:
    found: set[Node] = set()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            origins = (one.origin for one in private.tree_leaves(node.args) if isinstance(one, Operand))
            waiting += [origin for origin in origins if isinstance(origin, Node)]
    return found


def _matches(value: Value, known: Sequence[_Step], tolerance: float) -> Iterator[_Step]:
    return (
        step for step in known if value.sketch.matches(step.sketch, tolerance) or value.sketch.rearranges(step.sketch)
    )


def _first_stray(values: Sequence[Value], known: Sequence[_Step], tolerance: float) -> Divergence:
    """Finds the first value that matches no step, and from which the contender does not find its way back."""
    reached: dict[Node, int] = {}  # each step that was matched, with the number of the first value that did
    strays = []
    for number, value in enumerate(values):
        matched = list(_matches(value, known, tolerance))
        if not matched:
            strays.append(number)
        for step in matched:
            if step.node:
                reached.setdefault(step.node, number)

    # A step whose result leads to a matched one was computed rightly, within some fused kernel.
    right = _with_ancestors(reached)
    first_missed = [step.node for step in known if step.node and step.node not in right][:1]
    leading_up = [node for node in _with_ancestors(first_missed) if node in reached]
    since = max((reached[node] for node in leading_up), default=-1)
    place = next((number for number in strays if number > since), len(values) - 1)
    while earlier := values[place].operands.intersection(strays):  # it only passes on the error of another branch
        place = min(earlier)
    before = [node for node in leading_up if reached[node] < place]
    last_right = max(before, key=lambda node: (reached[node], node.number), default=None)
    stray = values[place]
    return Divergence(line=stray.line, operator=stray.operator, after=last_right.title if last_right else None)


@torch.no_grad()
def find(subject: Subject, contender: Contender, trial: Trial, failed: Check) -> Divergence | None:
    """Compares the values of the contender's forward pass with the reference's, on the trial that it failed."""
    setup = set_up(replace(subject, passes=subject.passes.forward_only), trial)
    known = _steps_of(setup, list_operators(steps.converted(setup, torch.float64)))
    values = values_of(contender.instance(setup), setup)
    # Between what an honest step loses and what the faulty one does.
    error = failed.error.norm if failed.error.norm < 1 else 1.0
    tolerance = math.sqrt(min(failed.limit.norm, error / 4) * error)
    return _first_stray(values, known, tolerance) if values else None
