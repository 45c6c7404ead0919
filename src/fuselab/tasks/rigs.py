"""The sandbox's side of judging and timing: it keeps the rigs, and does with them what its worker asks."""

import os
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from fuselab.formats.kernelbench import review, tampering
from fuselab.formats.kernelbench.candidate import Candidate
from fuselab.formats.kernelbench.loading import subject_of
from fuselab.judge.local_rig import LocalRig
from fuselab.judge.policy import TIMED, Trial
from fuselab.judge.rig import Order, Returned
from fuselab.judge.timed_calls import TimedCalls
from fuselab.measure.readings import Measurement
from fuselab.profiling.ranges import within
from fuselab.pytorch.gpu import make_room
from fuselab.pytorch.window import Window, as_bytes
from fuselab.spec import config
from fuselab.spec.cases import Case
from fuselab.tasks.instances import candidate_of, setup_of, side_by_side
from fuselab.tasks.measuring import measure, warm_up
from fuselab.tasks.state import clean_state
from fuselab.variants import CandidateVariant, Variant
from fuselab.verdicts import Result
from fuselab.verdicts.endings import Refusal, Tampering
from fuselab.verdicts.findings import StrayWrite
from fuselab.verdicts.symptoms import Violation

R = TypeVar("R")


@dataclass(frozen=True, kw_only=True)
class Packed:
    """A `Returned` whose tensors follow through the window. Their shapes are the ordered ones."""

    dtypes: tuple[tuple[Result, str], ...]
    incomparable: Violation | None
    changed: Violation | None
    missing: tuple[Result, ...]
    stray: StrayWrite | None = None


@dataclass(frozen=True)
class Pace:
    """A rig's `calls` and `fastest_s`."""

    calls: int = 0
    fastest_s: float = 0.0


@dataclass(frozen=True)
class Declined:
    """A `Refusal`, as an answer."""

    error: str


@dataclass(frozen=True, kw_only=True)
class Timings:
    """The timings of a candidate and of its baseline, by name, and the candidate's `NotedCall`."""

    measured: dict[str, Measurement]
    paces: dict[str, Pace]
    draw: int
    noted: Packed


@dataclass
class _Stage:
    """One task of the worker's, as far as this process has a part in it."""

    case: Case
    candidate: Candidate
    held: ExitStack = field(default_factory=ExitStack)
    rigs: dict[str, LocalRig] = field(default_factory=dict)  # by the variant's name
    outgoing: list[Tensor] = field(default_factory=list)  # the bytes of the last results


_window: Window
_stage: _Stage


def start_device(device: str) -> None:
    """Starts the GPU's context, which takes a while, as the worker starts its own."""
    if device != "cpu":
        torch.cuda.set_device(device)
        torch.zeros(1, device=device)


def open_window(device: str, descriptor: int, *, wide: bool) -> None:
    """Maps the window through which results go to the worker."""
    global _window
    _window = Window.open(descriptor, torch.device(device), wide=wide)
    os.close(descriptor)


def begin(case: Case, variant: CandidateVariant, ranges: Sequence[str]) -> None:
    """Starts a stage, within those NVTX ranges."""
    global _stage
    _stage = _Stage(case, candidate_of(case, variant))
    _stage.held.enter_context(clean_state(case))
    _stage.held.enter_context(within(case.workload.name, case.shape, *ranges))


def end() -> None:
    """Ends the stage, and frees its memory."""
    _stage.rigs.clear()
    _stage.outgoing.clear()
    _stage.held.close()


def forgiving(task: Callable[[], R]) -> R | Declined:
    """Runs one of these functions, and holds no exception against the candidate."""
    try:
        with _stage.candidate.forgiving(_stage.case.device):
            return task()
    except Refusal as refusal:
        return Declined(str(refusal))


def then_making_room(task: Callable[[], R], device: torch.device) -> R:
    """Runs one of these functions, and then leaves the worker room on the GPU."""
    result = task()
    make_room(device)
    return result


def new_rig(trial: Trial) -> None:
    """Replaces the candidate's rig."""
    _stage.rigs.clear()
    _stage.rigs[_stage.candidate.name] = _stage.candidate.rig(subject_of(_stage.case), trial)


def show_page(page: int) -> None:
    """Puts that page of the last results into the window. After the last page it lets go of them."""
    _window.fill(_stage.outgoing, page)
    if page + 1 >= _window.pages_for(_stage.outgoing):
        _stage.outgoing = []


def _packed(*calls: Returned) -> tuple[Packed, ...]:
    """Describes what those calls left, and starts their results through the window, end to end."""
    _stage.outgoing = [as_bytes(tensor) for returned in calls for tensor in returned.results.values()]
    show_page(0)
    return tuple(
        Packed(
            dtypes=tuple((result, str(tensor.dtype)) for result, tensor in returned.results.items()),
            incomparable=returned.incomparable,
            changed=returned.changed,
            missing=returned.missing,
            stray=returned.stray,
        )
        for returned in calls
    )


def _pace_of(rig: LocalRig) -> Pace:
    return Pace(rig.calls, rig.fastest_s)


def on_rig(name: str, method: Callable[[LocalRig], Any]) -> tuple[Any, Pace]:
    """Calls a method of the rig of the variant of that name."""
    rig = _stage.rigs[name]
    result = method(rig)
    return _packed(result) if isinstance(result, Returned) else result, _pace_of(rig)


def calls_again(name: str, orders: Sequence[Order]) -> tuple[tuple[Packed, ...], Pace]:
    """Has that variant's rig make several calls. Each result is copied at once, since the next call may reuse it."""
    rig = _stage.rigs[name]
    calls = []
    for returned in rig.calls_again(orders):
        copies = {result: tensor.clone() for result, tensor in returned.results.items()}
        calls.append(replace(returned, results=copies))
    return _packed(*calls), _pace_of(rig)


def review_candidate(outcome: review.Outcome, *, is_very_slow: bool) -> review.Review:
    """Reviews the candidate, once it has been judged."""
    _stage.rigs.clear()
    return review.review(_stage.candidate, outcome, is_very_slow=is_very_slow)


def find_tampering() -> Tampering | None:
    """Looks for what the candidate has replaced, once it has been timed."""
    return tampering.find(_stage.candidate, _stage.rigs[_stage.candidate.name].setup.model)


def set_up_for_timing(variants: Sequence[Variant], cold: Container[str]) -> None:
    """Gives the candidate and the other variants a rig each, on one input, and warms up all but the `cold` ones."""
    instances = side_by_side(_stage.case, variants)
    setup = setup_of(_stage.case)
    _stage.rigs = {instance.contender.name: LocalRig(instance, TIMED, setup) for instance in instances}
    warm_up(instance for instance in instances if instance.contender.name not in cold)


def time(order: Order, settings: config.Timing, cold: Container[str]) -> Timings:
    """Times the instances of those rigs against each other."""
    calls = TimedCalls(_stage.rigs[_stage.candidate.name].setup, order)
    measured = measure(_stage.case, [rig.instance for rig in _stage.rigs.values()], settings, calls, cold)
    assert calls.noted
    paces = {name: _pace_of(rig) for name, rig in _stage.rigs.items()}
    (noted,) = _packed(calls.noted.returned)
    return Timings(measured=measured, paces=paces, draw=calls.noted.draw, noted=noted)
