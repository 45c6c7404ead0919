"""The task that runs a candidate under compute-sanitizer, and finds the line of its first bad access."""

import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from fuselab.backends.extensions import build_folder
from fuselab.judge import Trial
from fuselab.judge.trials import make_problem
from fuselab.runtime.diagnostics import LINE_CHARACTERS, line_in, plain
from fuselab.spec.sources import Source
from fuselab.spec.workloads import Case
from fuselab.store.records import Verdict
from fuselab.tasks.state import clean_state, set_up
from fuselab.variants import CandidateVariant
from fuselab.variants.candidate import instance_of

TOOL = "compute-sanitizer"
OPTIONS = ["--tool", "memcheck", "--print-limit", "1", "--report-api-errors", "no"]
POLL_S = 0.2
# A report is a title and indented lines, of which the first is the place.
REPORT = re.compile(r"^=+ (\S.*)\n(=+ +at .*\n(?:=+   .*\n)*)", re.M)
HOST = re.compile(r"(?i)=  +(saved )?host")
FRAME = re.compile(r"^=+ +(?:at|Device Frame:) .*? in (.+):(\d+)$", re.M)


def _own_line(source: Source, folder: Path, name: str, number: int) -> str | None:
    """A frame lies in the candidate's Python (Triton), in a file that it generated, beside it, or in none of these."""
    own = Path(source.path)
    files = [path for path in (*folder.rglob("*"), *own.parent.iterdir()) if path.name == Path(name).name]
    generated = (line_in(source, file, number) for file in files if file.is_relative_to(folder))
    if line := number if own in files else next(filter(None, generated), None):
        file, lines = own, source.text.split("\n")
    elif len(files) == 1:
        file, line, lines = files[0], number, files[0].read_text(errors="replace").split("\n")
    else:
        return None
    return f"line {line} of {file.name}: `{''.join(lines[line - 1 : line]).strip()[:LINE_CHARACTERS]}`"


def with_first_error(verdict: Verdict, log: str, source: Source, folder: Path) -> Verdict:
    """Names the innermost frame in the candidate's own code. `folder` is where it built."""
    if not (report := REPORT.search(log)):
        said = " ".join(re.findall(r"^=+ (?:Error: |ERROR SUMMARY: )(.*)", log, re.M)[:1]) or "nothing"
        return verdict.model_copy(update={"notes": (*verdict.notes, plain(f"{TOOL} found no place; it said: {said}."))})
    places = (_own_line(source, folder, name, int(number)) for name, number in FRAME.findall(report[2]))
    place = next(filter(None, places), None)
    where = f"at {place}" if place else "in a kernel whose source is not the candidate's, or has no line numbers"
    cause = f'{verdict.cause} {TOOL} reports "{report[1][:LINE_CHARACTERS].strip()}" {where}.'
    on_the_device = [line.lstrip("=")[1:] for line in report[0].splitlines() if not HOST.search(line)]
    detail = "\n".join([verdict.detail, *(line[:LINE_CHARACTERS] for line in on_the_device[:12])]).strip()
    return verdict.model_copy(update={"cause": plain(cause), "detail": plain(detail)})


def _run_until_a_report(command: list[str], environment: dict[str, str], log: Path, limit_s: float) -> None:
    """The tool goes on after the error that it prints, which can be slow where millions of threads make it."""
    until = time.monotonic() + limit_s
    with subprocess.Popen(command, env=environment) as process:
        try:
            while process.poll() is None:
                text = log.read_text(errors="replace")
                if (report := REPORT.search(text)) and "\n" in text[report.end() :]:  # a later line shows it is whole
                    return
                if time.monotonic() > until:
                    raise subprocess.TimeoutExpired(TOOL, limit_s)
                time.sleep(POLL_S)
        finally:
            process.kill()  # the program under it ends with this worker


def locate(case: Case, variant: CandidateVariant, trials: Sequence[Trial], verdict: Verdict, limit_s: float) -> Verdict:
    if not (tool := shutil.which(TOOL)):
        return verdict
    source = variant.file.source
    with tempfile.TemporaryDirectory() as scratch:
        job, log = Path(scratch, "job"), Path(scratch, "log")
        job.write_bytes(pickle.dumps((case, variant, trials)))
        log.touch()
        # In torch's own pool a stray access would land in another tensor, and be legal.
        environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        command = [tool, *OPTIONS, "--log-file", str(log), sys.executable, "-P", "-m", __name__, str(job)]
        _run_until_a_report(command, environment, log, limit_s)
        folder = build_folder(source.path, torch.device(case.device))
        return with_first_error(verdict, log.read_text(errors="replace"), source, folder)


def _call_on_each(case: Case, variant: CandidateVariant, trials: Sequence[Trial]) -> None:
    set_up()
    with clean_state(case, [variant]):
        for trial in trials:
            instance_of(variant, make_problem(case, trial))()


if __name__ == "__main__":
    _call_on_each(*pickle.loads(Path(sys.argv[1]).read_bytes()))
