"""Works out from the way in which a task ended what is to blame: the variant, or the machine."""

import re
import signal
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from fuselab.build.cache import cache_folder
from fuselab.runtime import diagnostics, host
from fuselab.runtime.heartbeat import Activity
from fuselab.runtime.serving import SHOWN_CHARACTERS, Raised
from fuselab.spec.errors import UsageError
from fuselab.text import TERMINAL_CODE
from fuselab.verdicts import endings

GRACE_S = 1.0  # if a signal is meant for the whole command, the main process gets it in this time, and records nothing
DETAIL_CHARACTERS = 3000
MESSAGE_END_CHARACTERS = 1500  # of a failed build in which no compiler names an error
# In the messages of torch, CUDA, Triton, ninja and the compilers.
OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemoryError|MemoryError|can't allocate memory|bad_alloc|ALLOC_FAILED")
BAD_ADDRESS = re.compile(r"illegal memory access|global/shared address space|misaligned address")
DEVICE_ERROR = re.compile(r"CUDA error|CUDA\]")
BUILD_KILLED = re.compile(r"^ninja: build stopped: interrupted|Killed signal terminated program", re.M)
# The errors with which a sandbox refuses, as Python and other programs word them.
REFUSED: dict[endings.Wanted, re.Pattern[str]] = {
    "the network": re.compile(r"Network is down|Connection refused|in name resolution|Name or service not known"),
    "a file": re.compile(r"Permission denied|Invalid cross-device link"),
    "a process": re.compile(r"Operation not permitted"),
}
REASON_ONLY_PRINTED = re.compile(r"Error building extension '[^']*'$")  # as with load_inline's verbose=True


class Failure(endings.ProcessLost):
    """A task ended badly, and its worker is gone. `culprit` is the variant that was running, if any was."""

    def __init__(self, ending: endings.Ending, culprit: str = "") -> None:
        super().__init__(replace(ending, detail=ending.detail[-DETAIL_CHARACTERS:]))
        self.culprit = culprit


def refusal_behind(error: str, printed: str, detail: str) -> endings.Confined | None:
    """Finds one of a sandbox's refusals in an exception's first line, or in what the program that failed printed."""
    if error.startswith("CalledProcessError") and printed.strip():
        error = diagnostics.summary(printed.strip().splitlines()[-1])
    wanted = next((wanted for wanted, words in REFUSED.items() if words.search(error)), None)
    return endings.Confined(wanted, error, detail=detail) if wanted else None


def _without_advice(summary: str) -> str:
    """Cuts off the figures and the advice that torch adds when a GPU runs out of memory."""
    return summary.partition(". GPU")[0]


@dataclass(frozen=True)
class LastState:
    """What is known of a worker at the moment when its task failed."""

    activity: int
    variant: str
    printed: str
    scratch: Path
    environment: Mapping[str, str]
    build_folder: Path | None = None  # of a candidate
    is_confined: bool = False

    def failure(self, ending: endings.Ending) -> Failure:
        """Puts what the worker printed before the ending's own detail."""
        printed = diagnostics.without_library_frames(self.printed)
        return Failure(replace(ending, detail=printed + ending.detail), self.variant)

    def _machines_part(self, error: Raised, message: str, summary: str) -> endings.Ending | None:
        """Finds a failure of the machine behind an exception, by looking at the machine where the text points to it."""
        if host.WRITE_FAILED.search(message) or (error.in_harness and "[Errno " in message):
            if why := host.why_unwritable(self.scratch):  # no other row could be made either
                raise UsageError(f"{why}, under {self.scratch.parent}: {summary}")
            if why := host.why_unwritable(cache_folder() / "candidates"):
                what = f"the cache {cache_folder()} cannot be written ({why})"
                return endings.MachineFailed(what, detail=error.traceback)
            if error.in_harness and not error.source:
                return endings.MachineFailed(f"fuselab's own work failed with {summary}", detail=error.traceback)
        if error.in_harness and OUT_OF_MEMORY.search(message):
            what = f"fuselab's own work ran out of memory ({_without_advice(summary)})"
            return endings.MachineFailed(what, detail=error.traceback)
        if self.activity != Activity.BUILD:
            return None
        if tool := host.missing_tool(message, self.environment):
            return endings.MissingTool(tool)
        if BUILD_KILLED.search(message):  # ninja does listen to signals
            time.sleep(GRACE_S)
            return endings.MachineFailed("a signal ended the build, as happens when memory runs out")
        return None

    def _refusal(self, error: Raised, summary: str) -> endings.Ending | None:
        """Finds that its sandbox has refused the variant something."""
        if not self.is_confined:
            return None
        if error.lacks_a_variable:
            return endings.Confined("a variable", summary, detail=error.traceback)
        return refusal_behind(summary, self.printed, error.traceback)

    def _lack(self, error: Raised, message: str, summary: str) -> endings.Ending | None:
        """Finds something that the variant needs and does not get."""
        detail = error.traceback
        if error.lacks_a_gpu:
            return endings.NeedsGpu("no target", detail=detail)
        if OUT_OF_MEMORY.search(summary if self.activity == Activity.BUILD else message):
            return endings.OutOfMemory(_without_advice(summary), detail=detail)
        if message.startswith("ModuleNotFoundError") and self.variant:
            return endings.MissingPackage(summary, detail=detail)
        if error.source and self.variant and Path(error.missing_file).suffix:
            return endings.MissingFile(error.missing_file, detail=detail)
        return None

    def raised(self, error: Raised) -> Failure:
        """Blames an exception."""
        message = error.message
        if REASON_ONLY_PRINTED.search(message):
            message += f"\n{self.printed}"
        message = TERMINAL_CODE.sub("", message)
        summary = diagnostics.summary(message)
        ending = self._refusal(error, summary) or self._machines_part(error, message, summary)
        if ending := ending or self._lack(error, message, summary):
            return self.failure(ending)
        if self.activity == Activity.BUILD:
            rest = message[SHOWN_CHARACTERS:][-MESSAGE_END_CHARACTERS:]  # the traceback has the message's start
            detail = diagnostics.first_errors(message, error.source, self.build_folder) or f"{error.traceback}\n{rest}"
            kind = endings.CompilerRefused if "ninja" in message else endings.BuildFailed
            return Failure(kind(summary, detail=detail), self.variant)
        if BAD_ADDRESS.search(summary):
            return self.failure(endings.BadAddress(summary, detail=error.traceback))
        crash = endings.DeviceError if DEVICE_ERROR.search(summary) else endings.Crashed
        return self.failure(crash(summary, detail=error.traceback))

    def died(self, code: int | None) -> Failure:
        """Blames the end of the process. `code` is as in subprocess, and None if the fork server died first."""
        if code is None or code == -signal.SIGKILL:
            time.sleep(GRACE_S)
        if code is None:
            return self.failure(endings.MachineFailed("the process that starts the workers was killed"))
        if code == -signal.SIGKILL and self.activity == Activity.HARNESS:
            what = "fuselab's own work got SIGKILL, which Linux sends when memory runs out"
            return self.failure(endings.MachineFailed(what))
        if code == -signal.SIGKILL:
            return self.failure(endings.Killed())
        if code >= 0:
            return self.failure(endings.Exited(code))
        names = {number.value: number.name for number in signal.Signals}
        return self.failure(endings.Signalled(names.get(-code, f"signal {-code}")))
