"""Cases share a device while they are judged, and have it alone while they are timed."""

import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack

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
