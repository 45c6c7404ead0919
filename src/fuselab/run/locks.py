"""The lock by which a user's commands take turns on a GPU. It ends with its process."""

from contextlib import suppress

from filelock import FileLock, Timeout

from fuselab.build.cache import lock_file

POLL_S = 0.2


def _take(lock: FileLock) -> bool:
    """Takes a lock if it is free, and returns True if it is held."""
    if not lock.is_locked:
        with suppress(Timeout):
            lock.acquire(blocking=False)
    return lock.is_locked


class Turn:
    """The turn on one GPU, which is held while anything runs on it.

    Whoever waits for it holds the place of the next, so a command that gives it up cannot take it straight back.
    """

    def __init__(self, identity: str) -> None:
        self._turn = FileLock(lock_file(f"{identity}.turn"), thread_local=False)
        self._next = FileLock(lock_file(f"{identity}.next"), thread_local=False)

    def take(self) -> bool:
        """Takes the turn and returns True, or else lines up for it. Call `step_back` to wait no longer."""
        is_taken = _take(self._next) and _take(self._turn)
        if is_taken:
            self.step_back()
        return is_taken

    def step_back(self) -> None:
        self._next.release()

    def is_wanted(self) -> bool:
        """True if another command waits for it."""
        is_wanted = not _take(self._next)
        self.step_back()
        return is_wanted

    def give_up(self) -> None:
        self._turn.release()
