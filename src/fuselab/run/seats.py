"""Shares devices among the threads that measure: several cases are judged side by side, and one is timed alone."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

from fuselab.run.devices import say_waiting
from fuselab.run.locks import POLL_S, Turn

ROOM = 1.001  # a whole device, and the rounding of the shares


@dataclass(eq=False)
class Seat:
    """A share of one device. This one has the device to itself."""

    device: str
    share: float = 1.0
    had_company: bool = False  # another seat has been taken on the device meanwhile
    alone: Callable[[], AbstractContextManager[object]] = nullcontext  # within it, no other seat's holder is at work
    # Wraps each step of work, which first waits if timings are to go ahead of it. A step may be inside another.
    step: Callable[[], AbstractContextManager[object]] = nullcontext
    shrink: Callable[[float], None] = lambda _: None  # gives back whatever it has beyond that share
    steps_under_way: int = 0
    steps_waiting: int = 0


@dataclass
class _Device:
    name: str
    turn: Turn | None  # a CPU has none
    seats: list[Seat] = field(default_factory=list)
    wanting_it_alone: list[Seat] = field(default_factory=list)  # in order. The first has it once all the others wait
    awaited: set[Seat] = field(default_factory=set)  # those that have been at work since before any wanted it alone
    is_timing: bool = False  # one has had it alone, and the last that wants it has not yet finished

    def must_give_way(self, seat: Seat) -> bool:
        """True if a seat may start no step, because the timings have begun or hold more room than those at work."""
        waiting = sum(one.share for one in self.wanting_it_alone)
        at_work = sum(one.share for one in self.seats) - waiting
        return seat not in self.wanting_it_alone and (self.is_timing or waiting > at_work)

    def is_quiet(self) -> bool:
        """True if every seat either wants it alone, or has given way."""
        others = (seat for seat in self.seats if seat not in self.wanting_it_alone)
        return all(seat.steps_waiting and not seat.steps_under_way for seat in others)

    def admits(self, share: float) -> bool:
        """True if another case may start here now. If that takes the device's turn, a case must."""
        if not self.seats:
            return not self.turn or self.turn.take()
        has_room = sum(seat.share for seat in self.seats) + share <= ROOM
        would_delay_a_timing = self.wanting_it_alone and not self.awaited
        return has_room and not would_delay_a_timing and not (self.turn and self.turn.is_wanted())


class Seats:
    """Hands out seats in the order in which they are asked for.

    The cases go in waves: all are judged, and then each is timed. A case joins a wave only while one that the first
    timing found at work still is, so a slow one does not leave the device idle, and no timing waits for ever. Once
    most of the room is held by cases that only wait, the rest give way between their steps. A GPU's turn is held only
    while it has a seat taken.
    """

    def __init__(self, identities: Mapping[str, str]) -> None:
        self._devices = [_Device(name, None if name == "cpu" else Turn(one)) for name, one in identities.items()]
        self._changed = threading.Condition()
        self._waiting: deque[object] = deque()
        self._in_a_step: set[int] = set()  # threads

    def __len__(self) -> int:
        """The number of devices."""
        return len(self._devices)

    def _admitting(self, share: float) -> _Device | None:
        """Finds a device for a case: a free one if it can, and else the least loaded."""
        by_load = sorted(self._devices, key=lambda device: sum(seat.share for seat in device.seats))
        return next((device for device in by_load if device.admits(share)), None)

    def _wait_for_room(self, share: float, check: Callable[[], None]) -> _Device:
        ticket = object()
        has_said = False
        self._waiting.append(ticket)
        try:
            while not (self._waiting[0] is ticket and (device := self._admitting(share))):
                if self._waiting[0] is ticket and not (has_said or any(one.seats for one in self._devices)):
                    say_waiting(one.name for one in self._devices)
                    has_said = True
                self._changed.wait(POLL_S)
                check()
            return device
        finally:
            self._waiting.remove(ticket)
            for turn in (one.turn for one in self._devices if one.turn and not self._waiting):
                turn.step_back()
            self._changed.notify_all()

    @contextmanager
    def _alone(self, device: _Device, seat: Seat, check: Callable[[], None]) -> Iterator[None]:
        queue = device.wanting_it_alone
        try:
            with self._changed:
                if not queue:
                    device.awaited = set(device.seats)
                device.awaited.discard(seat)
                queue.append(seat)
                self._changed.notify_all()
                while not (queue[0] is seat and device.is_quiet()):
                    self._changed.wait(POLL_S)
                    check()
                device.is_timing = True
            yield
        finally:
            with self._changed:
                queue.remove(seat)
                device.is_timing &= bool(queue)
                self._changed.notify_all()

    def _give_way(self, device: _Device, seat: Seat, check: Callable[[], None]) -> None:
        """Waits for as long as timings go first."""
        seat.steps_waiting += 1
        try:
            if device.must_give_way(seat):
                self._changed.notify_all()
            while device.must_give_way(seat):
                self._changed.wait(POLL_S)
                check()
        finally:
            seat.steps_waiting -= 1

    @contextmanager
    def _step(self, device: _Device, seat: Seat, check: Callable[[], None]) -> Iterator[None]:
        thread = threading.get_ident()
        if thread in self._in_a_step:
            yield
            return
        with self._changed:
            self._give_way(device, seat, check)
            seat.steps_under_way += 1
            self._in_a_step.add(thread)
        try:
            yield
        finally:
            with self._changed:
                seat.steps_under_way -= 1
                self._in_a_step.remove(thread)
                self._changed.notify_all()

    def _shrink(self, seat: Seat, share: float) -> None:
        with self._changed:
            seat.share = min(seat.share, share)
            self._changed.notify_all()

    @contextmanager
    def take(self, share: float, check: Callable[[], None] = lambda: None) -> Iterator[Seat]:
        """Waits for that share of any device. `check` is called while it waits, and may raise to give up."""
        with self._changed:
            device = self._wait_for_room(share, check)
            seat = Seat(device.name, share)
            seat.alone = lambda: self._alone(device, seat, check)
            seat.step = lambda: self._step(device, seat, check)
            seat.shrink = lambda share: self._shrink(seat, share)
            device.seats.append(seat)
            for one in device.seats if len(device.seats) > 1 else ():
                one.had_company = True
        try:
            yield seat
        finally:
            with self._changed:
                device.seats.remove(seat)
                device.awaited.discard(seat)
                if device.turn and not device.seats:
                    device.turn.give_up()
                self._changed.notify_all()
