"""An experiment for a contender that takes a sliced, transposed or expanded input to be contiguous."""

from fuselab.judge.comparison import call_and_compare
from fuselab.judge.contender import Contender
from fuselab.judge.subject import Subject
from fuselab.judge.trials import set_up
from fuselab.judge.truth import Truth
from fuselab.pytorch.layout import is_row_major
from fuselab.pytorch.tensors import leaves, mapped
from fuselab.verdicts.findings import FailedTrial, IgnoresStrides, Layout


def ignored_strides(subject: Subject, contender: Contender, truth: Truth, failed: FailedTrial) -> IgnoresStrides | None:
    """Calls the contender on contiguous copies of the inputs that it got wrong. If it is then right, that is why."""
    setup = set_up(subject, truth.trial)
    strided = [x for x in leaves(setup.inputs) if not is_row_major(x)]
    if not strided:
        return None
    dense = setup.with_inputs(mapped(lambda x: x if is_row_major(x) else x.contiguous(), setup.inputs))
    if call_and_compare(contender.instance(dense), dense, truth).symptoms:
        return None
    return IgnoresStrides(failed, tuple(Layout(tuple(x.shape), x.stride()) for x in strided))
