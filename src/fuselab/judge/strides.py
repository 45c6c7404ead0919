"""An experiment for a contender that takes a sliced, transposed or expanded input to be contiguous."""

from dataclasses import replace

from fuselab.judge.comparison import call_and_compare
from fuselab.judge.derived import Dense
from fuselab.judge.rig import Entrant
from fuselab.judge.subject import Subject
from fuselab.judge.trials import set_up
from fuselab.judge.truth import Truth
from fuselab.pytorch.layout import is_row_major
from fuselab.pytorch.tensors import leaves
from fuselab.verdicts.findings import FailedTrial, IgnoresStrides, Layout


def ignored_strides(subject: Subject, entrant: Entrant, truth: Truth, failed: FailedTrial) -> IgnoresStrides | None:
    """Calls the contender on contiguous copies of the inputs that it got wrong. If it is then right, that is why."""
    inputs = leaves(set_up(subject, truth.trial).inputs)
    layouts = tuple(Layout(tuple(x.shape), x.stride()) for x in inputs if not is_row_major(x))
    del inputs
    if not layouts:
        return None
    dense = replace(truth, trial=replace(truth.trial, variation=Dense()))
    if call_and_compare(entrant.rig(subject, dense.trial), dense, entrant.precision, poison=True).symptoms:
        return None
    return IgnoresStrides(failed, layouts)
