"""What a worker is for, and when it is retired. A worker whose task fails is always ended.

No worker runs a candidate itself. It opens a sandbox for that, which ends with it.
"""

import threading
from enum import Enum, auto
from typing import NamedTuple


class Role(Enum):
    """The kind of task that a worker runs."""

    MACHINE = auto()  # finds the devices and the toolchain
    PLANNER = auto()  # runs users' models for their sizes
    BUILDER = auto()  # builds libraries, exports models and fills the compilers' caches
    TRUTH = auto()  # computes truths and ceilings
    JUDGE = auto()  # judges one variant. A candidate is also timed and traced in its sandbox
    PROBE = auto()  # tries one candidate on the probes, which may damage a process without a sign
    DIAGNOSIS = auto()  # searches for causes, where no variant has run
    WATCHER = auto()  # judges a wrong candidate at a smaller size
    TIMER = auto()  # times fuselab's own variants together
    TRACER = auto()  # profiles them. A profiler that has been attached slows every later launch
    BASELINE = auto()  # times eager where no candidate has run


class WorkerId(NamedTuple):
    """A role, and a name among the workers that have it."""

    role: Role
    name: str = ""

    @classmethod
    def of_this_thread(cls, role: Role) -> "WorkerId":
        """For tasks that run side by side, any of which may follow another in one process."""
        return cls(role, str(threading.get_ident()))


class Moment(Enum):
    """A point in a command at which workers are retired."""

    TASK_ENDED = auto()
    STAGE_ENDED = auto()
    RESULT_WAS_WRONG = auto()
    TIMED_FOR_THE_LAST_TIME = auto()
    TURN_ENDED = auto()


EVERY_ROLE = frozenset(Role)
RETIRED_AT: dict[Moment, frozenset[Role]] = {
    # It runs a wrong candidate, so nothing else may follow.
    Moment.TASK_ENDED: frozenset({Role.WATCHER}),
    # No later stage needs these, and each holds memory.
    Moment.STAGE_ENDED: frozenset({Role.MACHINE, Role.PLANNER, Role.BUILDER, Role.PROBE}),
    # An unknown fault may have damaged the process in which it showed.
    Moment.RESULT_WAS_WRONG: frozenset({Role.JUDGE, Role.PROBE, Role.TIMER, Role.BASELINE}),
    # The profiler may have been attached to it.
    Moment.TIMED_FOR_THE_LAST_TIME: frozenset({Role.JUDGE, Role.TIMER}),
    # Another command gets the GPU, and an idle worker would keep its CUDA context and its memory.
    Moment.TURN_ENDED: EVERY_ROLE,
}
