"""Keeps a user's commands and jobs from timing on one device at once. The locks end with their process.

Each device has a claim, by which commands spread over the devices. A GPU also has a turn, which is held while anything
runs on it, and the CPU has a lock that is held during each timing.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import NamedTuple, TypeVar

from filelock import FileLock, Timeout

from fuselab.build.cache import lock_file
from fuselab.run.locks import POLL_S, Turn
from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Failure, Hold
from fuselab.runtime.roles import Moment, Role, WorkerId
from fuselab.spec.errors import UsageError
from fuselab.store.records import Machine
from fuselab.tasks import remote
from fuselab.verdicts import wording

T = TypeVar("T")

LockNames = Mapping[str, str]  # by device


class Reservation(NamedTuple):
    """A device, and what must be held to use it."""

    machine: Machine
    alone: Hold  # during a timing
    identities: LockNames  # of it and then of the other devices that would do, by which their turns go


def say_waiting(devices: Iterable[str]) -> None:
    print(f"Waiting for {' or '.join(devices)}, which another fuselab is using", flush=True)


def _lock_a_free_one(locks: LockNames, held: ExitStack) -> str | None:
    """Takes the first lock that is free into `held`, and returns its device."""
    for device, name in locks.items():
        with suppress(Timeout):
            held.enter_context(FileLock(lock_file(name)).acquire(blocking=False))
            return device
    return None


def _wait_for_one(locks: LockNames, held: ExitStack) -> str:
    """Takes the first lock that becomes free into `held`, and returns its device."""
    device = _lock_a_free_one(locks, held)
    if not device:
        say_waiting(locks)
    while not device:
        time.sleep(POLL_S)
        device = _lock_a_free_one(locks, held)
    return device


def _claim(identities: LockNames, held: ExitStack, *, is_job: bool, in_turns: bool) -> str:
    """Chooses one of the devices, and claims it if that is needed and possible."""
    if is_job:
        return _wait_for_one(identities, held)
    if "cpu" in identities:
        return "cpu"
    if not in_turns:
        return _wait_for_one(identities, held)
    devices = list(identities)
    return _lock_a_free_one(identities, held) or devices[os.getpid() % len(devices)]


@contextmanager
def _turn(pool: Pool, device: str, identity: str) -> Iterator[None]:
    """Holds a GPU's turn, and leaves no worker on it afterwards."""
    turn = Turn(identity)
    try:
        if not turn.take():
            say_waiting([device])
            while not turn.take():
                time.sleep(POLL_S)
        yield
    finally:
        pool.reach(Moment.TURN_ENDED)
        turn.step_back()
        turn.give_up()


def _ask(pool: Pool, wanted: str, task: Callable[[str], T], device: str) -> T:
    """Asks a worker about a device, and refuses `device=wanted` if that fails."""
    try:
        return pool.call(WorkerId(Role.MACHINE), task, device)
    except Failure as failure:
        raise UsageError(f"device={wanted} cannot be used. {wording.of_ending(failure.ending)}") from None


@contextmanager
def reserve(pool: Pool, wanted: str, *, is_job: bool = False, in_turns: bool = False) -> Iterator[Reservation]:
    """Reserves a device that fits `device=wanted`.

    A GPU is held for the whole command. With `in_turns` the caller must take its `Turn` to use it, so that another
    command can use it while this one builds. The CPU is held only for each timing. But a job always waits for a device
    that no other job has claimed, or all of them would build at once.
    """
    with ExitStack() as held:
        identities = _ask(pool, wanted, remote.machine.devices, wanted)
        device = _claim(identities, held, is_job=is_job, in_turns=in_turns)
        identity = identities[device]
        with ExitStack() as turn:
            if device != "cpu":
                (turn if in_turns else held).enter_context(_turn(pool, device, identity))
            machine = _ask(pool, wanted, remote.machine.describe, device)
            alike = _ask(pool, wanted, remote.machine.like, device) if len(identities) > 1 else []
        pool.reach(Moment.STAGE_ENDED)
        alone: Hold = nullcontext
        if device == "cpu":
            alone = partial(FileLock, lock_file(f"{identity}.timing"))
            pool.environment["CUDA_VISIBLE_DEVICES"] = ""  # or a candidate could work on a GPU that another times on
        yield Reservation(machine, alone, {one: identities[one] for one in (device, *alike)})
