"""Lets a worker open sandboxes of its own, on its pool's terms."""

import socket
from collections.abc import Callable
from functools import partial

from fuselab.runtime.forkserver import Forker
from fuselab.runtime.sandbox.process import Grounds, Occupant, Sandbox

open_sandbox: Callable[[Occupant], Sandbox]  # `allow` sets it


def allow(grounds: Grounds, control: int) -> None:
    """Is a worker's first task. `control` is the descriptor of the socket on which the fork server takes requests."""
    global open_sandbox
    open_sandbox = partial(Sandbox, Forker(socket.socket(fileno=control)), grounds)
