"""The task that runs a candidate under compute-sanitizer, in a sandbox, and finds the line of its first bad access."""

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

from fuselab.build import extensions
from fuselab.judge.policy import Trial
from fuselab.runtime.diagnostics import LINE_CHARACTERS, line_in
from fuselab.runtime.sandbox import confining
from fuselab.runtime.sandbox.rights import Rights
from fuselab.spec.cases import Case
from fuselab.spec.files import Source
from fuselab.tasks import entering
from fuselab.tasks.instances import candidate_of, setup_of
from fuselab.tasks.state import clean_state, set_up
from fuselab.variants import CandidateVariant
from fuselab.verdicts.findings import BadAccess, Sanitized, SanitizerSilent, SanitizerTimedOut

TOOL = "compute-sanitizer"
OPTIONS = ["--tool", "memcheck", "--print-limit", "1", "--report-api-errors", "no"]
POLL_S = 0.2
MOST_EXCERPT_LINES = 12
# A report is a title and indented lines, of which the first is the place.
REPORT = re.compile(r"^=+ (\S.*)\n(=+ +at .*\n(?:=+   .*\n)*)", re.M)
SUMMARY = re.compile(r"^=+ (?:Error: |ERROR SUMMARY: )(.*)", re.M)
HOST = re.compile(r"(?i)=  +(saved )?host")
FRAME = re.compile(r"^=+ +(?:at|Device Frame:) .*? in (.+):(\d+)$", re.M)


def _quoted(file: Path, text: str, number: int) -> str:
    line = "".join(text.split("\n")[number - 1 : number])
    return f"line {number} of {file.name}: `{line.strip()[:LINE_CHARACTERS]}`"


def _own_line(source: Source, folder: Path, name: str, number: int) -> str | None:
    """Quotes a frame's line, if it is in the candidate's Python (Triton), a file that it generated, or beside it."""
    own = Path(source.path)
    files = [path for path in (*folder.rglob("*"), own.parent / Path(name).name) if path.name == Path(name).name]
    files = [file for file in files if file.exists()]
    generated = (line_in(source, file, number) for file in files if file.is_relative_to(folder))
    own_number = number if own in files else next(filter(None, generated), None)
    if own_number:
        return _quoted(own, source.text, own_number)
    if len(files) == 1:
        return _quoted(files[0], files[0].read_text(errors="replace"), number)
    return None


def first_error(log: str, source: Source, folder: Path) -> BadAccess | SanitizerSilent:
    """Reads the tool's first report, with its innermost frame in the candidate's code. `folder` is where it built."""
    report = REPORT.search(log)
    if not report:
        summary = SUMMARY.search(log)
        return SanitizerSilent(summary[1] if summary else "")
    places = (_own_line(source, folder, name, int(number)) for name, number in FRAME.findall(report[2]))
    on_the_device = [line.lstrip("=")[1:] for line in report[0].splitlines() if not HOST.search(line)]
    excerpt = "\n".join(line[:LINE_CHARACTERS] for line in on_the_device[:MOST_EXCERPT_LINES]).strip()
    return BadAccess(report[1][:LINE_CHARACTERS].strip(), next(filter(None, places), None), excerpt)


def _run_until_a_report(command: list[str], environment: dict[str, str], log: Path, limit_s: float) -> None:
    """Runs the tool until its log has one whole report. It would go on, slowly where millions of threads err."""
    until = time.monotonic() + limit_s
    with subprocess.Popen(command, env=environment, cwd=log.parent) as process:
        try:
            while process.poll() is None:
                text = log.read_text(errors="replace")
                report = REPORT.search(text)
                if report and "\n" in text[report.end() :]:  # a later line shows it is whole
                    return
                if time.monotonic() > until:
                    raise subprocess.TimeoutExpired(TOOL, limit_s)
                time.sleep(POLL_S)
        finally:
            process.kill()  # the program under it ends with this worker


def locate(case: Case, variant: CandidateVariant, trials: Sequence[Trial], limit_s: float) -> Sanitized:
    """Calls the candidate on each trial under the tool, if that is installed, until its first report."""
    tool = shutil.which(TOOL)
    if not tool:
        return None
    source = variant.file.source
    with tempfile.TemporaryDirectory() as scratch:
        job = Path(scratch, "job")
        log = Path(scratch, "log")
        job.write_bytes(pickle.dumps((case, variant, trials, entering.granted)))
        log.touch()
        # In torch's own pool a stray access would land in another tensor, and be legal.
        environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        command = [tool, *OPTIONS, "--log-file", str(log), sys.executable, "-P", "-m", __name__, str(job)]
        try:
            _run_until_a_report(command, environment, log, limit_s)
        except subprocess.TimeoutExpired:
            return SanitizerTimedOut()
        return first_error(log.read_text(errors="replace"), source, extensions.build_folder())


def _call_on_each(case: Case, variant: CandidateVariant, trials: Sequence[Trial], rights: Rights | None) -> None:
    if rights:
        confining.confine(rights)
    set_up()
    with clean_state(case, [variant]):
        for trial in trials:
            candidate_of(case, variant).instance(setup_of(case, trial))()


if __name__ == "__main__":
    _call_on_each(*pickle.loads(Path(sys.argv[1]).read_bytes()))
