"""Keeps a user's commands and jobs from timing on one device at once. The locks end with their process."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import NamedTuple

from filelock import FileLock, Timeout

from fuselab.build.cache import lock_file
from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Failure
from fuselab.runtime.roles import Moment, Role, WorkerId
from fuselab.spec.errors import UsageError
from fuselab.store.records import Machine
from fuselab.tasks import remote
from fuselab.verdicts import wording

POLL_S = 0.2


class Reservation(NamedTuple):
    machine: Machine
    alone: Callable[[], AbstractContextManager[object]]  # to be held during a timing
    turn: Callable[[], AbstractContextManager[object]] = nullcontext  # while anything runs on the device


def _first_free(identities: dict[str, str], held: ExitStack, *, wait: bool) -> str:
    """If none is free and it need not wait, any of them."""
    waited = False
    while True:
        for device, identity in identities.items():
            with suppress(Timeout):
                held.enter_context(FileLock(lock_file(identity)).acquire(blocking=False))
                return device
        if not wait:
            return list(identities)[os.getpid() % len(identities)]
        if not waited:
            print(f"Waiting for {' or '.join(identities)}, which another fuselab is using", flush=True)
        waited = True
        time.sleep(POLL_S)


@contextmanager
def _turn(pool: Pool, device: str, identity: str) -> Iterator[None]:
    with ExitStack() as held:
        _first_free({device: f"{identity}.turn"}, held, wait=True)
        try:
            yield
        finally:
            pool.reach(Moment.TURN_ENDED)


@contextmanager
def reserve(pool: Pool, wanted: str, *, whole_cpu: bool, in_turns: bool = False) -> Iterator[Reservation]:
    """Locks a GPU, or with `whole_cpu` the CPU, for the whole run. Otherwise the CPU is locked only for each timing.

    With `in_turns` a GPU is locked only for each `turn`, so that another command can use it while this one builds.
    A job, which asks for the `whole_cpu`, still waits for a GPU that no other job has, or all would build at once.
    """
    with ExitStack() as held:
        try:
            identities = pool.call(WorkerId(Role.MACHINE), remote.machine.devices, wanted)
            shared_cpu, wait = "cpu" in identities and not whole_cpu, whole_cpu or not in_turns
            device = "cpu" if shared_cpu else _first_free(identities, held, wait=wait)
            turn: Callable[[], AbstractContextManager[object]] = nullcontext
            if device != "cpu" and in_turns:
                turn = partial(_turn, pool, device, identities[device])
            elif device != "cpu":
                held.enter_context(_turn(pool, device, identities[device]))
            with turn():
                machine = pool.call(WorkerId(Role.MACHINE), remote.machine.describe, device)
        except Failure as failure:
            raise UsageError(f"device={wanted} cannot be used. {wording.of_ending(failure.ending)}") from None
        pool.reach(Moment.STAGE_ENDED)
        if device == "cpu":  # or a candidate could work on a GPU that someone else is timing on
            pool.environment["CUDA_VISIBLE_DEVICES"] = ""
        timing = lock_file(f"{identities[device]}.timing")
        yield Reservation(machine, lambda: FileLock(timing) if device == "cpu" else nullcontext(), turn)
