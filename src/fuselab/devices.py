"""Shares a machine's devices out among one user's commands and jobs. The locks end with their process."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import NamedTuple

from filelock import FileLock, Timeout

from fuselab.cache import lock_file
from fuselab.errors import UsageError
from fuselab.records import Machine
from fuselab.workers.pool import Pool
from fuselab.workers.process import Failure

POLL_S = 0.2


class Claim(NamedTuple):
    machine: Machine
    alone: Callable[[], AbstractContextManager[object]]  # to be held during a timing


def _first_free(identities: dict[str, str], held: ExitStack) -> str:
    waited = False
    while True:
        for device, identity in identities.items():
            with suppress(Timeout):
                held.enter_context(FileLock(lock_file(identity)).acquire(blocking=False))
                return device
        if not waited:
            print(f"Waiting for {' or '.join(identities)}, which another fuselab is using", flush=True)
        waited = True
        time.sleep(POLL_S)


@contextmanager
def claim(pool: Pool, wanted: str, *, whole_cpu: bool) -> Iterator[Claim]:
    """A GPU is held throughout, and so is the CPU by a job. Other commands on the CPU only take turns at timing."""
    with ExitStack() as held:
        try:
            identities = pool.call("build machine", "list_devices", wanted)
            device = "cpu" if "cpu" in identities and not whole_cpu else _first_free(identities, held)
            machine = pool.call("build machine", "describe_machine", device)
        except Failure as failure:
            raise UsageError(f"device={wanted} cannot be used. {failure.verdict.cause}") from None
        pool.retire("build machine")
        if device == "cpu":  # or a candidate could work on a GPU that someone else is timing on
            pool.environment["CUDA_VISIBLE_DEVICES"] = ""
        timing = lock_file(f"{identities[device]}.timing")
        yield Claim(machine, lambda: FileLock(timing) if device == "cpu" else nullcontext())
