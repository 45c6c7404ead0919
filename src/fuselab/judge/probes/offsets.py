"""The probe `offsets`: the batch is repeated until a tensor has elements past 2^31, where a 32-bit index overflows.

No truth of that size is needed. Where the reference treats the rows of a batch apart, the last repeat of each result
must be the truth of the given input.
"""

import os

import torch

from fuselab.judge.comparison import Comparison, checks_of
from fuselab.judge.counting import Counter
from fuselab.judge.derived import largest_of, repeated, repeats_for
from fuselab.judge.distance import distance
from fuselab.judge.limits import run_eager
from fuselab.judge.policy import TIMED, Trial
from fuselab.judge.probes import Repeated
from fuselab.judge.rig import Entrant, Order
from fuselab.judge.subject import Setup, Subject
from fuselab.judge.trials import set_up
from fuselab.judge.truth import Truth
from fuselab.pytorch.tensors import leaves
from fuselab.verdicts import Result
from fuselab.verdicts.endings import Halt, Skipped
from fuselab.verdicts.symptoms import Inaccuracy

TRIAL = Trial("over 2^31 elements", probe="offsets", variation=Repeated(2**31))
ROOM = 3  # times the memory of its inputs and results, for what the contender holds in between


def _results_by_row(setup: Setup, truth: Truth) -> dict[Result, bool]:
    """Finds the results that are repeated with the batch, each with whether it is divided by the batch's size."""
    precision = setup.subject.precision
    try:
        with Counter() as counter:
            twice = run_eager(setup.with_inputs(repeated(setup.inputs, 2)), precision)[0]
    except Exception:
        return {}
    if counter.flops > 2 * truth.flops:  # as with attention over what looked like a batch
        return {}
    found = {}
    for result, kept in truth.tensors.items():
        if not kept.shape or twice[result].shape != (2 * kept.shape[0], *kept.shape[1:]):
            continue
        last, limit = twice[result][kept.shape[0] :], truth.limits[precision][result]
        if distance(last, kept).error.norm <= limit.norm:
            found[result] = False
        elif precision != "fp16" and distance(2 * last, kept).error.norm <= limit.norm:  # fp16 would underflow
            found[result] = True
    return found


def _free_bytes(device: str) -> int:
    if device == "cpu":
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def compared_past(change: Repeated, subject: Subject, entrant: Entrant, truth: Truth) -> Comparison:
    """Calls the contender on the repeated batch, and checks its last repeat. It halts if that cannot be done."""
    setup = set_up(subject, TIMED)
    by_row = _results_by_row(setup, truth) if leaves(setup.inputs) and largest_of(setup.inputs).dim() else {}
    if not by_row:
        raise Halt(Skipped("The reference does not treat the rows of its largest input apart."))
    times = repeats_for(change, setup.inputs)
    needed = ROOM * times * truth.bytes
    if needed > _free_bytes(subject.device):
        raise Halt(Skipped(f"It needs {needed / 2**30:.0f} GiB of free memory."))

    order = Order(truth.trial, {result: truth.tensors[result].shape for result in by_row})
    returned = entrant.rig(subject, truth.trial).call_for_last_rows(order)
    last = {result: rows.double() * times if by_row[result] else rows for result, rows in returned.results.items()}
    checks = checks_of(last, truth, entrant.precision)
    failed = next((check for check in checks if not check.passed), None)
    return Comparison({}, checks, returned.incomparable, inaccuracy=Inaccuracy(failed) if failed else None)
