"""What a worker is doing and since when, in shared memory: the parent can read it when the worker cannot answer."""

import ctypes
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum

SAMPLE_EVERY_S = 0.02
# In the names of files on the stack. An exception from one of the first is a build's, and time in any is.
COMPILERS = (
    r"cpp_extension\.py|build/libraries\.py|triton/(compiler|runtime/build)|_dynamo/convert_frame|_inductor/\w*compile"
)
BUILDING = re.compile(rf"{COMPILERS}|triton/runtime/autotuner|/subprocess\.py|importlib\._bootstrap")


class Activity(IntEnum):
    """What a worker is doing, which decides its time limit, and who is to blame if it fails."""

    HARNESS = 0  # fuselab's own work
    BUILD = 1
    CALL = 2
    WAITING = 3  # for a sandbox, whose time limits it keeps itself


class Heartbeat(ctypes.Structure):
    """A worker's state, laid out so that it can lie in shared memory."""

    _fields_ = (
        ("since", ctypes.c_double),
        ("building_s", ctypes.c_double),  # the part of a call that was spent in a compiler
        ("activity", ctypes.c_int),
        ("variant", ctypes.c_char * 256),
    )

    def post(self, activity: Activity, variant: str = "") -> None:
        """Notes that an activity starts now."""
        self.since = time.monotonic()  # first, so that the parent never compares an old time with a shorter limit
        self.building_s = 0.0
        self.activity = activity
        self.variant = variant.encode()

    @property
    def running_s(self) -> float:
        """How long the activity has lasted, outside a compiler."""
        return time.monotonic() - self.since - self.building_s


current = Heartbeat()  # a worker replaces it with the one that its parent reads


@contextmanager
def _doing(activity: Activity, variant: str) -> Iterator[None]:
    current.post(activity, variant)
    yield
    current.post(Activity.HARNESS)  # not after an exception: the parent then reads who was to blame


def building(variant: str) -> AbstractContextManager[None]:
    """Marks a block as that variant's build."""
    return _doing(Activity.BUILD, variant)


def calling(variant: str) -> AbstractContextManager[None]:
    """Marks a block as a call of that variant."""
    return _doing(Activity.CALL, variant)


@contextmanager
def waiting() -> Iterator[None]:
    """Marks a block as a wait for a sandbox."""
    current.post(Activity.WAITING)
    try:
        yield
    finally:
        current.post(Activity.HARNESS)


def _count_building(thread: int, over: threading.Event) -> None:
    """Samples a thread's stack until `over` is set, and adds up the time that it spends in a compiler."""
    last = time.monotonic()
    while not over.wait(SAMPLE_EVERY_S):
        now = time.monotonic()
        stack = traceback.walk_stack(sys._current_frames()[thread])
        if any(BUILDING.search(frame.f_code.co_filename) for frame, _ in stack):
            current.building_s += now - last
        last = now


def came_from_a_compiler(error: BaseException) -> bool:
    """True if a compiler raised the error, or was on the stack when it was raised."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    # torch.compile cuts its own frames from a traceback.
    from_torch_compile = type(error).__module__.endswith(("_dynamo.exc", "_inductor.exc"))
    return from_torch_compile or any(re.search(COMPILERS, file) for file in files)


@contextmanager
def calling_or_building(variant: str) -> Iterator[None]:
    """Marks a block as a call that may compile at any moment.

    A second thread samples the stack to tell the two apart, so this is not for timed calls.
    """
    over = threading.Event()
    sampler = threading.Thread(target=_count_building, args=(threading.get_ident(), over), daemon=True)
    with calling(variant):
        sampler.start()
        try:
            yield
        except Exception as error:
            if came_from_a_compiler(error):
                current.post(Activity.BUILD, variant)
            raise
        finally:
            over.set()
            sampler.join()
