"""Turns the way in which a task ended into a verdict: the variant's fault, or the machine's."""

import re
import signal
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fuselab.backends.cache import cache_folder
from fuselab.runtime import diagnostics, host
from fuselab.runtime.heartbeat import Activity
from fuselab.runtime.serving import Raised
from fuselab.spec.errors import UsageError
from fuselab.store.records import Status, Verdict

GRACE_S = 1.0  # if a signal is meant for the whole command, the main process gets it in this time, and records nothing
DETAIL_CHARACTERS = 3000
OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemoryError|MemoryError|can't allocate memory|bad_alloc|ALLOC_FAILED")
BAD_ADDRESS = re.compile(r"illegal memory access|global/shared address space|misaligned address")
BUILD_KILLED = re.compile(r"^ninja: build stopped: interrupted|Killed signal terminated program", re.M)


class Failure(Exception):
    """A task ended badly, and its worker is gone. `culprit` is the variant that was running, if any was."""

    def __init__(self, status: Status, cause: str, detail: str = "", culprit: str = "", kind: str = "") -> None:
        super().__init__(cause := " ".join(diagnostics.plain(cause).split()))
        detail, self.culprit = diagnostics.plain(detail[-DETAIL_CHARACTERS:]), culprit
        self.verdict = Verdict(
            status=status, cause=cause, detail=detail, cause_kind=kind, machine_fault=kind == "machine"
        )


@dataclass(frozen=True)
class Ending:
    """What is known of a worker at the moment when its task failed."""

    activity: int
    variant: str
    printed: str
    scratch: Path
    environment: Mapping[str, str]

    def failure(self, status: Status, cause: str, detail: str = "", kind: str = "") -> Failure:
        printed = diagnostics.without_library_frames(self.printed)
        return Failure(status, cause, printed + detail, self.variant, kind)

    def _of_the_machine(self, what: str, detail: str = "", status: Status = "unjudged") -> Failure:
        cause = f"The machine is at fault, so a resumed run tries again: {what}."
        return self.failure(status, cause, detail, "machine")

    def _machines_part(self, error: Raised, message: str, summary: str) -> Failure | None:
        if host.WRITE_FAILED.search(message) or (error.in_harness and "[Errno " in message):
            if why := host.why_unwritable(self.scratch):  # no other row could be made either
                raise UsageError(f"{why}, under {self.scratch.parent}: {summary}")
            if why := host.why_unwritable(cache_folder() / "candidates"):
                return self._of_the_machine(f"the cache {cache_folder()} cannot be written ({why})", error.traceback)
            if error.in_harness and not error.source:
                return self._of_the_machine(f"fuselab's own work failed with {summary}", error.traceback)
        if error.in_harness and OUT_OF_MEMORY.search(message):
            what = f"fuselab's own work ran out of memory ({summary.partition('. GPU')[0]})"
            return self._of_the_machine(what, error.traceback)
        if self.activity == Activity.BUILD and (tool := host.missing_tool(message, self.environment)):
            return self._of_the_machine(f"the build needs {tool}, which is missing or broken", status="skipped")
        if self.activity == Activity.BUILD and BUILD_KILLED.search(message):  # ninja does listen to signals
            time.sleep(GRACE_S)
            return self._of_the_machine("a signal ended the build, as happens when memory runs out")
        return None

    def raised(self, error: Raised) -> Failure:
        message, detail = error.message, error.traceback
        if re.search(r"Error building extension '[^']*'$", message):  # with verbose=True the reason is only printed
            message += f"\n{self.printed}"
        message = diagnostics.TERMINAL_CODE.sub("", message)
        summary = diagnostics.summary(message)
        if failure := self._machines_part(error, message, summary):
            return failure
        if error.lacks_a_gpu:
            cause = "It is written for a GPU, so check it with device=cuda; here torch sees none to build it for."
            return self.failure("skipped", cause, detail)
        if OUT_OF_MEMORY.search(summary if self.activity == Activity.BUILD else message):
            return self.failure("out_of_memory", f"It ran out of memory: {summary.partition('. GPU')[0]}.", detail)
        if message.startswith("ModuleNotFoundError") and self.variant:
            return self.failure("invalid", f"It needs a package that is not installed: {summary}.", detail)
        if error.source and self.variant and Path(error.missing_file).suffix:
            cause = (
                f"Its file {error.missing_file} was not found: a candidate runs in a build folder of its own, so name "
                f"a file beside it as os.path.join(os.path.dirname(__file__), {error.missing_file!r})."
            )
            return self.failure("invalid", cause, detail)
        if self.activity == Activity.BUILD:
            detail = diagnostics.first_errors(message, error.source) or f"{detail}\n{message[1000:][-1500:]}"
            return Failure("build_failed", f"It did not build: {summary}.", detail, self.variant)
        if BAD_ADDRESS.search(summary):
            cause = f"It raised {summary}, which means that a kernel went out of bounds."
            return self.failure("crashed", cause, detail, "out_of_bounds")
        return self.failure("crashed", f"It raised {summary}.", detail)

    def died(self, code: int | None) -> Failure:
        """`code` is as in subprocess, and None if the fork server died first."""
        if code is None or code == -signal.SIGKILL:
            time.sleep(GRACE_S)
            if code is None:
                return self._of_the_machine("the process that starts the workers was killed")
            if self.activity == Activity.HARNESS:
                return self._of_the_machine("fuselab's own work got SIGKILL, which Linux sends when memory runs out")
            return self.failure("out_of_memory", "Its process got SIGKILL, which Linux sends when memory runs out.")
        if code >= 0:
            return self.failure("crashed", f"Its process exited with status {code}.")
        names = {number.value: number.name for number in signal.Signals}
        return self.failure("crashed", f"Its process was ended by {names.get(-code, f'signal {-code}')}.")
