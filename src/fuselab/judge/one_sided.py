"""An experiment for an error that is within the limits but always on one side, as when bf16 is cut off.

Such an error adds up over layers and training steps, where rounding errors cancel. Only half types are looked at:
tensor cores and fast exponentials give honest fp32 results a slight lean.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fuselab.judge.comparison import call_and_compare
from fuselab.judge.limits import run_eager
from fuselab.judge.passes import Results
from fuselab.judge.rig import Rig
from fuselab.judge.stateful import Draws
from fuselab.judge.storage import load, sample_of
from fuselab.judge.trials import set_up
from fuselab.judge.truth import Truth
from fuselab.verdicts import Result
from fuselab.verdicts.findings import OneSidedError

SAMPLE = 2**16
FEWEST_VALUES = 64  # different ones, among those that are inexact
MOST = 0.95  # of the values


class _Lean(NamedTuple):
    share: float  # of the inexact values, on the commoner side of the truth
    roundings: float  # the median relative error in size, in units of the type's largest rounding error
    is_cut_off: bool  # the values are the truth without its last bits


def _lean(actual: Tensor, truth: Tensor) -> _Lean | None:
    """Measures how one-sided a half tensor's errors are. None if too few of its values could show it."""
    if actual.dtype not in (torch.float16, torch.bfloat16):
        return None
    limits = torch.finfo(actual.dtype)
    mine = sample_of(actual, SAMPLE).cpu().double()
    exact = sample_of(truth, SAMPLE).cpu().double()
    telling = (mine != exact) & (exact.abs() > limits.tiny) & exact.isfinite() & (mine != 0)
    mine, exact = mine[telling], exact[telling]
    if len(exact.unique()) < FEWEST_VALUES:
        return None
    excess = mine / exact - 1
    smaller = (excess < 0).double().mean().item()
    last_bit = limits.eps * exact.abs().log2().floor().exp2()
    is_cut_off = (mine == (exact / last_bit).trunc() * last_bit).double().mean() >= MOST
    return _Lean(max(smaller, 1 - smaller), excess.median().item() / (limits.eps / 2), bool(is_cut_off))


def _leaning(results: Results, truth: Truth) -> dict[Result, _Lean]:
    """Finds the results that are cut off, or that lean by more than the rounding of one constant could explain."""
    leans = {result: _lean(tensor, load(truth.tensors[result])) for result, tensor in results.items()}
    one_sided = {result: lean for result, lean in leans.items() if lean and lean.share >= MOST}
    return {result: lean for result, lean in one_sided.items() if lean.is_cut_off or abs(lean.roundings) > 1}


def one_sided_error(rig: Rig, draws: Draws) -> OneSidedError | None:
    """Finds a result that leans to one side on every draw, where eager's does not."""
    suspects: dict[Result, _Lean] | None = None
    for truth in draws.truths:
        leaning = _leaning(call_and_compare(rig, truth, draws.precision).results, truth)
        suspects = leaning if suspects is None else {one: lean for one, lean in suspects.items() if one in leaning}
        if not suspects:
            return None
    first = draws.truths[0]
    excused = _leaning(run_eager(set_up(draws.subject, first.trial), draws.entrant.precision)[0], first)
    for result, lean in (suspects or {}).items():
        if result not in excused:
            return OneSidedError(result=result, share=lean.share, too_small=lean.roundings < 0, cut_off=lean.is_cut_off)
    return None
