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
from lookalikes import LOOKALIKES

from attempts import write
from cases import candidate_in, reference_case, truths_of, verdict_of
from fuselab.formats.kernelbench import files
from fuselab.text import digest

ATTEMPTS = LOOKALIKES | WRONG | TRAPS | RIGHT | blind.HELD_OUT | blind.OTHERS
PARTS = {
    "development": [*WRONG, *blind.OTHERS],
    "held_out": list(blind.HELD_OUT),
    "traps": list(TRAPS),
    "lookalikes": list(LOOKALIKES),
    "right": list(RIGHT),
}


@functools.cache
def _case_and_truths(reference, folder, device):
    case = reference_case(reference, device)
    return case, truths_of(case, folder)


@torch.no_grad()
def verdict_on(problem, source, folder, device="cpu"):
    """As `fuselab check` gives it, but in this process. Calls with one folder share each problem's truths."""
    folder = folder / digest(problem.reference)
    reference, attempts = write(folder, problem, {"attempt": source})
    case, truths = _case_and_truths(files.read_reference(reference), folder, device)
    return verdict_of(case, candidate_in(Path(attempts, "attempt.py")), truths)


def grade(attempt, verdict):
    """`true` if every fault is named and nothing else, and `false` if anything else is."""
    if verdict.status != "wrong":
        return verdict.status
    explained = verdict.diagnosis and verdict.cause_kind != "unknown"
    named = verdict.diagnosis.mistake.split(", and that ") if explained else []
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
