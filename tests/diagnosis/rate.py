"""Measures how many of the corpus's attempts get their true cause.

PYTHONPATH=tests/helpers python tests/diagnosis/rate.py [development | held_out | traps | lookalikes | right | NAME]...
"""

import functools
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import blind
import torch
from corpus import RIGHT, TRAPS, WRONG
from fuselab.judge.verdict import judge
from lookalikes import LOOKALIKES

from attempts import write
from fuselab.formats.kernelbench import files
from fuselab.formats.kernelbench.sizes import shapes_of
from fuselab.judge.float64 import compute_truth
from fuselab.judge.trials import trials_for
from fuselab.spec.cases import Case
from fuselab.spec.errors import EarlyVerdict
from fuselab.spec.workloads import Workload
from fuselab.tasks.judging import diagnose
from fuselab.variants import CandidateVariant

ATTEMPTS = LOOKALIKES | WRONG | TRAPS | RIGHT | blind.HELD_OUT | blind.OTHERS
PARTS = {
    "development": [*WRONG, *blind.OTHERS],
    "held_out": list(blind.HELD_OUT),
    "traps": list(TRAPS),
    "lookalikes": list(LOOKALIKES),
    "right": list(RIGHT),
}


@functools.cache
def _truths(workload, folder, device):
    case, truths = Case(workload, shapes_of(workload, [()])[0], device, 0, has_candidates=True), []
    for trial in trials_for(case):
        try:
            truths.append(compute_truth(case, trial, ["fp32"], folder, truths[0] if truths else None))
        except EarlyVerdict:  # the input is outside the model's domain
            continue
    return case, truths


@torch.no_grad()
def verdict_on(problem, source, folder, device="cpu"):
    """As `fuselab check` gives it, but in this process. Calls with one folder share each problem's truths."""
    folder = folder / files.digest(problem.reference)
    reference, attempts = write(folder, problem, {"attempt": source})
    files = files.read(reference, [attempts])
    case, truths = _truths(Workload("model", "", files.reference.source), folder, device)
    variant = CandidateVariant("attempt", "candidate", "", file=files.candidates[0])
    verdict, wrong = judge(case, variant, truths)
    return diagnose(case, "fp32", verdict, wrong, truths) if wrong else verdict


def grade(attempt, verdict):
    """`true` if every fault is named and nothing else, and `false` if anything else is."""
    if verdict.status != "wrong":
        return verdict.status
    explained = verdict.autopsy and verdict.cause_kind != "unknown"
    named = verdict.autopsy.mistake.split(", and that ") if explained else []
    matches = [[bool(re.search(fault, mistake)) for fault in attempt.faults] for mistake in named]
    if not all(map(any, matches)):
        return "false"
    return "unknown" if not named else "true" if all(map(any, zip(*matches, strict=True))) else "partial"


def main(parts):
    with tempfile.TemporaryDirectory() as folder:
        for part in parts:
            grades = Counter()
            for name in PARTS.get(part, [part]):
                attempt, start = ATTEMPTS[name], time.process_time()
                verdict = verdict_on(attempt.problem, attempt.source, Path(folder))
                grades[mark := grade(attempt, verdict)] += 1
                said = f"[{verdict.cause_kind}] {verdict.cause}"
                print(f"{mark:8}{time.process_time() - start:5.1f} s  {name}: {said}", flush=True)
            if part in PARTS:
                print(f"{part}, of {grades.total()}:", ", ".join(f"{n} {mark}" for mark, n in grades.most_common()))


if __name__ == "__main__":
    main(sys.argv[1:] or PARTS)
