"""The handle on a sandbox: a worker that runs a candidate, and of which nothing is believed."""

import shutil
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from fuselab.build import cache
from fuselab.runtime.blame import LastState, refusal_behind
from fuselab.runtime.forkserver import Forker
from fuselab.runtime.process import Limits, Worker
from fuselab.runtime.sandbox import Place, Terms, answers, rights, usage
from fuselab.runtime.serving import Raised
from fuselab.spec.files import File
from fuselab.text import digest
from fuselab.verdicts.endings import Confined, Ending, Garbled, Halt, OverLimit, SetUpFailed, TimedOut

R = TypeVar("R")
MOST_CALLS = 20  # that one task makes of a candidate that takes nearly all the time that it may
LOOK_EVERY_S = 0.2  # at its memory and its disk


class Occupant(NamedTuple):
    """The candidate that a sandbox is for."""

    file: File
    enter: Callable[[Place], None]  # is the sandbox's first task, and confines it


@dataclass(frozen=True)
class Grounds:
    """All that a pool's sandboxes have in common. Without `terms` they run with the user's rights."""

    limits: Limits
    scratch: Path
    environment: Mapping[str, str]
    terms: Terms | None
    toolchain: str  # a hash of all that a build depends on, beside its sources


class Sandbox(Worker):
    """One candidate's process. Its heartbeat only decides which limit applies; what it says cannot lift them."""

    longest_answer = 2**26
    encode = staticmethod(answers.encode)

    def __init__(self, forker: Forker, grounds: Grounds, occupant: Occupant) -> None:
        terms, file = grounds.terms, occupant.file
        environment = rights.needed_variables(grounds.environment, terms.variables) if terms else grounds.environment
        # Another text at the same path is another candidate, and must find nothing of this one's.
        version = digest(grounds.toolchain, file.checksum, file.helpers)
        self.place = Place(
            terms=terms,
            build=cache.candidate_folder(file.source.path, version) / "work",
            temporary=Path(tempfile.mkdtemp(dir=grounds.scratch)),
            headers=cache.headers_folder(grounds.toolchain),
        )
        super().__init__(forker, grounds.limits, grounds.scratch, environment)
        self._began = self._looked = time.monotonic()
        self._extra_s = 0.0
        self.prepare(partial(occupant.enter, self.place))

    def run(self, returns: Any, task: Callable[..., R], *, descriptors: Sequence[int] = (), extra_s: float = 0) -> R:
        """Runs a task that `returns` that type, and that may take `extra_s` beside its calls of the candidate.

        If the task halts, so does this, and the sandbox goes on. If it fails in any other way, this raises Failure.
        """
        self._began = time.monotonic()
        self._extra_s = extra_s
        answer = self._exchange(task, descriptors, partial(answers.decode, returns=returns))
        if isinstance(answer, Raised) and (excess := self._excess()):  # as when a file has reached its limit
            answer = excess
        if isinstance(answer, SetUpFailed) and self.place.terms:
            self._read_output()
            answer = refusal_behind(answer.error, self._printed.decode(errors="replace"), answer.detail) or answer
        if isinstance(answer, Ending) and not isinstance(answer, Confined | Garbled | OverLimit):
            raise Halt(answer)
        return self._result_of(answer)

    def call(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a sandbox's answer is not unpickled; use run")

    def _take_prepared(self, message: bytes) -> None:
        self._result_of(answers.decode(message, None))

    def _excess(self) -> OverLimit | None:
        """Looks at its memory and its disk. A build folder that is too large is removed."""
        place = self.place
        excess = usage.excess(self.pid, [place.build, place.temporary], place.terms) if place.terms else None
        self._looked = time.monotonic()
        if excess and excess.resource == "disk":
            self.stop()
            shutil.rmtree(place.build, ignore_errors=True)
        return excess

    def _overrun(self) -> Ending | None:
        if self._clock() - self._began > self.limits.build_s + MOST_CALLS * self.limits.call_s + self._extra_s:
            return TimedOut("call", self.limits.call_s)
        is_due = time.monotonic() - self._looked > LOOK_EVERY_S
        return super()._overrun() or (self._excess() if is_due else None)

    def _end(self) -> LastState:
        return replace(super()._end(), build_folder=self.place.build, is_confined=self.place.terms is not None)

    def close(self) -> None:
        super().close()
        shutil.rmtree(self.place.temporary, ignore_errors=True)
