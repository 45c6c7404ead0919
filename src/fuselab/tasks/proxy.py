"""Stands, in a worker, for a candidate that runs in a sandbox. The truths and all comparisons stay on this side."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple, TypeVar

import torch

from fuselab.formats.kernelbench.review import Review
from fuselab.judge.passes import Results
from fuselab.judge.policy import Trial
from fuselab.judge.rig import Order, Returned, Rig
from fuselab.judge.subject import Subject
from fuselab.judge.truth import HUGE
from fuselab.profiling.ranges import within
from fuselab.pytorch.gpu import make_room
from fuselab.pytorch.window import Window, as_bytes
from fuselab.runtime import heartbeat
from fuselab.runtime.blame import Failure
from fuselab.runtime.sandbox import answers, opening
from fuselab.runtime.sandbox.process import Occupant, Sandbox
from fuselab.spec.cases import Case
from fuselab.tasks import entering, rigs
from fuselab.tasks.rigs import Declined, Pace, Packed
from fuselab.tasks.state import clean_state
from fuselab.variants import CandidateVariant
from fuselab.verdicts.endings import Garbled, Refusal, Tampering

R = TypeVar("R")
Calls = tuple[Packed, ...]
CALLS_A_REQUEST = 16  # of a candidate whose calls take at most QUICK_S, and give at most SMALL_ELEMENTS
QUICK_S, SMALL_ELEMENTS = 2e-3, 2**18
TYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
answers.learn(None, bool, tuple[Calls, Pace], tuple[bool, Pace], answers.NoResult)
answers.learn(Review, rigs.Timings, Tampering | None, tuple[Calls, Pace] | Declined, Declined | None)


class _Link(NamedTuple):
    sandbox: Sandbox
    window: Window


_links: dict[CandidateVariant, _Link] = {}  # a worker has one candidate in its life, and its sandbox lasts as long


def _link_to(case: Case, variant: CandidateVariant) -> _Link:
    if variant not in _links:
        sandbox = opening.open_sandbox(Occupant(variant.file, partial(entering.enter, case, variant)))
        sandbox.prepare(partial(rigs.start_device, case.device))
        rigs.start_device(case.device)
        wide = case.shape.elements > HUGE
        window, descriptor = Window.create(torch.device(case.device), wide=wide)
        sandbox.prepare(partial(rigs.open_window, case.device, wide=wide), [descriptor])
        os.close(descriptor)
        _links[variant] = _Link(sandbox, window)
    return _links[variant]


def garbled() -> Failure:
    """The failure for an answer that is well-formed, and that fuselab's code would never give."""
    return Failure(Garbled())


class RemoteCandidate:
    """A candidate in its sandbox, as an `Entrant`."""

    def __init__(self, case: Case, variant: CandidateVariant) -> None:
        self.name = variant.name
        self.precision = variant.precision
        self.device = torch.device(case.device)
        self._sandbox, self._window = _link_to(case, variant)
        self._is_forgiving = False
        self._may_fill_the_gpu = case.on_gpu and case.shape.elements > HUGE

    def ask(self, returns: Any, task: Callable[[], R], extra_s: float = 0) -> R:
        """Has the sandbox run a task that `returns` that type."""
        if self._may_fill_the_gpu:  # the two processes work by turns, and each may need most of it
            make_room(self.device)
            task = partial(rigs.then_making_room, task, self.device)
        with heartbeat.waiting():
            if not self._is_forgiving:
                return self._sandbox.run(returns, task, extra_s=extra_s)
            answer = self._sandbox.run(Declined | returns, partial(rigs.forgiving, task), extra_s=extra_s)
        if isinstance(answer, Declined):
            raise Refusal(answer.error)
        return answer

    def rig(self, subject: Subject, trial: Trial) -> "RemoteRig":
        """Has a new instance set up. The sandbox makes the same subject from the case."""
        self.ask(None, partial(rigs.new_rig, trial))
        return RemoteRig(self, self.name, Pace())

    @contextmanager
    def forgiving(self, device: str) -> Iterator[None]:
        self._is_forgiving = True
        try:
            yield
        finally:
            self._is_forgiving = False

    def _room_for(self, packed: Packed, order: Order) -> Results:
        """Allocates the results of a call. Their shapes, and so the memory that they take, are the ordered ones."""
        if packed.incomparable:
            return {}
        dtypes = {result: TYPES.get(name) for result, name in packed.dtypes}
        outputs = {result for result in order.shapes if result.is_output}
        if not (outputs <= dtypes.keys() <= order.shapes.keys() and all(dtypes.values())):
            raise garbled()
        return {one: torch.empty(order.shapes[one], dtype=dtypes[one], device=self.device) for one in dtypes}

    def _returned(self, packed: Packed, order: Order, results: Results) -> Returned:
        if packed.incomparable:
            return Returned(incomparable=packed.incomparable, stray=packed.stray)
        # Leaving a gradient out must not spare it the comparison.
        left_out = [result for result in order.shapes if result.role == "gradient" and result not in results]
        results |= {result: torch.zeros(order.shapes[result], device=self.device) for result in left_out}
        return Returned(
            results=results, changed=packed.changed, missing=(*packed.missing, *left_out), stray=packed.stray
        )

    def unpacked(self, calls: Sequence[Packed], orders: Sequence[Order]) -> list[Returned]:
        """Fetches the results of the calls that were made for those orders."""
        if len(calls) != len(orders):
            raise garbled()
        results = list(map(self._room_for, calls, orders))
        parts = [as_bytes(tensor) for own in results for tensor in own.values()]
        for page in range(self._window.pages_for(parts)):
            if page:
                self.ask(None, partial(rigs.show_page, page))
            self._window.empty_into(parts, page)
        return list(map(self._returned, calls, orders, results))


class RemoteRig(Rig):
    """The sandbox's rig of the variant of that name."""

    def __init__(self, candidate: RemoteCandidate, name: str, pace: Pace) -> None:
        self.on_gpu = candidate.device.type == "cuda"
        self._candidate = candidate
        self._name = name
        self._pace = pace

    @property
    def calls(self) -> int:
        return self._pace.calls

    @property
    def fastest_s(self) -> float:
        return self._pace.fastest_s

    def _ask(self, returns: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        task = partial(rigs.on_rig, self._name, methodcaller(method, *args, **kwargs))
        result, self._pace = self._candidate.ask(tuple[returns, Pace], task)
        return result

    def _results(self, method: str, order: Order, **kwargs: Any) -> Returned:
        return self._candidate.unpacked(self._ask(Calls, method, order, **kwargs), [order])[0]

    def call(self, order: Order, *, poison: bool = False) -> Returned:
        return self._results("call", order, poison=poison)

    def call_again(self, order: Order) -> Returned:
        return self._results("call_again", order)

    def calls_again(self, orders: Sequence[Order]) -> Iterator[Returned]:
        """Asks for quick calls with small results several at a time, since a request takes longer than such a call."""
        elements = max(sum(map(math.prod, order.shapes.values())) for order in orders)
        if self.fastest_s > QUICK_S or elements > SMALL_ELEMENTS:
            yield from super().calls_again(orders)
            return
        for start in range(0, len(orders), CALLS_A_REQUEST):
            some = orders[start : start + CALLS_A_REQUEST]
            calls, self._pace = self._candidate.ask(tuple[Calls, Pace], partial(rigs.calls_again, self._name, some))
            yield from self._candidate.unpacked(calls, some)

    def call_late(self, order: Order) -> Returned:
        return self._results("call_late", order)

    def call_for_last_rows(self, order: Order) -> Returned:
        return self._results("call_for_last_rows", order)

    def wrote_later(self, wait_s: float) -> bool:
        return self._ask(bool, "wrote_later", wait_s)

    def returns_spoilt_output(self) -> bool:
        return self._ask(bool, "returns_spoilt_output")

    def call_guarded(self, order: Order) -> Returned:
        return self._results("call_guarded", order)


@contextmanager
def in_sandbox(case: Case, variant: CandidateVariant, *ranges: str) -> Iterator[RemoteCandidate]:
    """Wraps a task on a candidate. Both processes start from a clean state, within the case's ranges and those."""
    candidate = RemoteCandidate(case, variant)
    with clean_state(case), within(case.workload.name, case.shape, *ranges):
        candidate.ask(None, partial(rigs.begin, case, variant, ranges))
        yield candidate
        candidate.ask(None, rigs.end)
