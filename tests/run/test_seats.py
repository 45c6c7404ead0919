"""Cases share a device while they are judged, and have it alone while they are timed."""

import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest

from commands import eventually
from fuselab.run.locks import Turn
from fuselab.run.seats import Seats

GPUS = {"cuda:0": "gpu-a", "cuda:1": "gpu-b"}


@pytest.fixture(autouse=True)
def own_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def give_up():
    raise CancelledError


def gets_a_seat(seats, share):
    try:
        with seats.take(share, give_up):
            return True
    except CancelledError:
        return False


def test_cases_go_to_every_free_gpu_before_they_share_one():
    seats = Seats(GPUS)
    with ExitStack() as held:
        taken = [held.enter_context(seats.take(0.5)) for _ in range(3)]
        assert [(seat.device, seat.had_company) for seat in taken] == [
            ("cuda:0", True),
            ("cuda:1", False),
            ("cuda:0", True),
        ]
        assert gets_a_seat(seats, 0.5) and not gets_a_seat(seats, 0.6)


def test_a_gpu_that_another_command_has_is_left_alone_and_ours_is_given_up_at_the_end():
    theirs = Turn("gpu-a")
    assert theirs.take()
    with Seats(GPUS).take(0.1) as seat:
        assert seat.device == "cuda:1" and not Turn("gpu-b").take()
    assert Turn("gpu-b").take()


def test_no_case_starts_on_a_gpu_that_another_command_waits_for():
    seats, theirs = Seats({"cuda:0": "gpu-a"}), Turn("gpu-a")
    with seats.take(0.1):
        assert gets_a_seat(seats, 0.1) and not theirs.take()
        assert not gets_a_seat(seats, 0.1)
    assert not gets_a_seat(seats, 0.1) and theirs.take()


def test_a_timing_waits_for_those_at_work_and_cases_join_only_while_the_first_of_those_last():
    seats, timed = Seats({"cpu": "cpu"}), threading.Event()

    def time_one():
        with seats.take(0.1) as seat, seat.alone():
            timed.set()

    with ThreadPoolExecutor(1) as threads:
        with ExitStack() as latecomer:
            with seats.take(0.1):
                timing = threads.submit(time_one)
                eventually(lambda: seats._devices[0].wanting_it_alone, 10)
                latecomer.enter_context(seats.take(0.1, give_up))
            assert not gets_a_seat(seats, 0.1) and not timed.is_set()
        timing.result(10)
    assert timed.is_set() and gets_a_seat(seats, 1)


def test_timings_never_overlap_each_other_or_any_work():
    seats, at_work, seen = Seats({"cpu": "cpu"}), set(), []

    def case(number):
        with seats.take(0.3) as seat:
            at_work.add(number)
            threading.Event().wait(0.002)
            at_work.remove(number)
            with seat.alone():
                at_work.add(number)
                threading.Event().wait(0.002)
                seen.append(set(at_work))
                at_work.remove(number)

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(case, range(40)))
    assert sorted(map(tuple, seen)) == [(number,) for number in range(40)]


def test_a_seat_that_shrinks_makes_room_and_cannot_grow_again():
    seats = Seats({"cuda:0": "gpu-a"})
    with seats.take(0.8) as seat:
        assert not gets_a_seat(seats, 0.5)
        seat.shrink(0.5)
        seat.shrink(0.7)
        assert gets_a_seat(seats, 0.5) and not gets_a_seat(seats, 0.6)


@pytest.mark.parametrize(("timed_share", "gives_way"), [(0.6, True), (0.2, False)])
def test_a_case_gives_way_between_its_steps_to_timings_that_hold_more_room(timed_share, gives_way):
    seats, events = Seats({"cuda:0": "gpu-a"}), []
    (device,) = seats._devices

    def time_one():
        with seats.take(timed_share) as seat, seat.alone(), seat.step():
            eventually(lambda: not gives_way or slow.steps_waiting)
            events.append("timing")

    with ThreadPoolExecutor(1) as thread, seats.take(0.3) as slow:
        with slow.step():
            timing = thread.submit(time_one)
            eventually(lambda: device.wanting_it_alone)
            with slow.step():
                events.append("inner step")
        with slow.step():
            events.append("next step")
    timing.result()
    assert events == (["inner step", "timing", "next step"] if gives_way else ["inner step", "next step", "timing"])


def test_no_step_is_ever_under_way_during_a_timing():
    seats, at_work, overlaps = Seats({"cuda:0": "gpu-a"}), set(), []

    def step(seat, name):
        with seat.step():
            at_work.add(name)
            time.sleep(0.001)
            at_work.remove(name)

    def case(number):
        with seats.take(0.05 + number % 7 / 10) as seat:
            with ThreadPoolExecutor(2) as threads:
                list(threads.map(partial(step, seat), [(number, one) for one in range(1 + number % 9)]))
            with seat.alone():
                overlaps.extend(at_work)
                time.sleep(0.002)
                overlaps.extend(at_work)

    with ThreadPoolExecutor(8) as lanes:
        assert len(list(lanes.map(case, range(100), timeout=60))) == 100
    assert not overlaps
