"""What a worker is doing and since when, in shared memory: the parent can read it when the worker cannot answer."""

import ctypes
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum


class Activity(IntEnum):
    HARNESS = 0
    BUILD = 1
    CALL = 2


class Board(ctypes.Structure):
    _fields_ = (("since", ctypes.c_double), ("activity", ctypes.c_int), ("variant", ctypes.c_char * 256))

    def post(self, activity: Activity, variant: str = "") -> None:
        self.since = time.monotonic()  # first, so that the parent never holds an old time against a shorter limit
        self.activity, self.variant = activity, variant.encode()


board = Board()  # a worker replaces it with the one that its parent reads


@contextmanager
def _doing(activity: Activity, variant: str) -> Iterator[None]:
    board.post(activity, variant)
    yield
    board.post(Activity.HARNESS)  # not after an exception, whose blame the board must keep


def building(variant: str) -> AbstractContextManager[None]:
    return _doing(Activity.BUILD, variant)


def calling(variant: str) -> AbstractContextManager[None]:
    return _doing(Activity.CALL, variant)
