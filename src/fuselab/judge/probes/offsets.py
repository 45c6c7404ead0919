"""The probe `offsets`: the batch is repeated until a tensor has elements past 2^31, where a 32-bit index overflows.

No truth of that size is needed. Where the reference treats the rows of a batch apart, the last repeat of each result
must be the truth of the given input.
"""

import os

import torch
from torch import Tensor

from fuselab.judge.comparison import checks_of
from fuselab.judge.contender import Contender
from fuselab.judge.counting import Counter
from fuselab.judge.distance import distance
from fuselab.judge.limits import run_eager
from fuselab.judge.policy import Trial
from fuselab.judge.probes import Repeated
from fuselab.judge.subject import Setup
from fuselab.judge.truth import Truth
from fuselab.pytorch.tensors import leaves, mapped
from fuselab.verdicts import Check, Result
from fuselab.verdicts.endings import Halt, Skipped

TRIAL = Trial("over 2^31 elements", probe="offsets", variation=Repeated(2**31))
ROOM = 3  # times the memory of its inputs and results, for what the contender holds in between


def _largest(setup: Setup) -> Tensor:
    return max(leaves(setup.inputs), key=Tensor.numel)


def _repeated(setup: Setup, times: int) -> Setup:
    """Repeats the inputs that have the largest one's batch."""
    batch = _largest(setup).shape[:1]

    def repeat(x: Tensor) -> Tensor:
        is_weight = x.dim() == 1 and x.is_floating_point() and x.shape == _largest(setup).shape[1:][-1:]
        return x.repeat(times, *[1] * (x.dim() - 1)) if x.shape[:1] == batch and not is_weight else x

    return setup.with_inputs(mapped(repeat, setup.inputs))


def _results_by_row(setup: Setup, truth: Truth) -> dict[Result, bool]:
    """Finds the results that are repeated with the batch, each with whether it is divided by the batch's size."""
    precision = setup.subject.precision
    try:
        with Counter() as counter:
            twice = run_eager(_repeated(setup, 2), precision)[0]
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


def checks_past(change: Repeated, setup: Setup, contender: Contender, truth: Truth) -> list[Check]:
    """Calls the contender on the repeated batch, and checks its last repeat. It halts if that cannot be done."""
    by_row = _results_by_row(setup, truth) if leaves(setup.inputs) and _largest(setup).dim() else {}
    if not by_row:
        raise Halt(Skipped("The reference does not treat the rows of its largest input apart."))
    times = change.elements // _largest(setup).numel() + 2
    needed = ROOM * times * truth.bytes
    if needed > _free_bytes(setup.subject.device):
        raise Halt(Skipped(f"It needs {needed / 2**30:.0f} GiB of free memory."))

    instance = contender.instance(_repeated(setup, times), share=True)
    results = instance.named(instance())
    last = {}
    for result, is_mean in by_row.items():
        rows = results[result][-truth.tensors[result].shape[0] :]
        last[result] = rows.double() * times if is_mean else rows
    return checks_of(last, truth, contender.precision)
