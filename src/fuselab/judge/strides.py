"""Finds a candidate that is wrong because it takes a sliced, transposed or expanded input to be contiguous."""

from fuselab.judge import Fault, WrongResult
from fuselab.judge.comparison import call_and_compare
from fuselab.judge.trials import make_problem
from fuselab.reference.layout import is_row_major
from fuselab.reference.tensors import leaves, mapped
from fuselab.spec.workloads import Case
from fuselab.variants import CandidateVariant
from fuselab.variants.candidate import Candidate


def ignored(case: Case, variant: CandidateVariant, wrong: WrongResult) -> Fault | None:
    """Calls the candidate on contiguous copies of the inputs that it got wrong. If it is then right, that is why."""
    problem = make_problem(case, wrong.truth.trial)
    strided = [x for x in leaves(problem.inputs) if not is_row_major(x)]
    if not strided:
        return None
    dense = problem._replace(inputs=mapped(lambda x: x if is_row_major(x) else x.contiguous(), problem.inputs))
    if call_and_compare(Candidate(variant, dense), dense, wrong.truth).fault:
        return None
    layouts = " and ".join(f"the shape {list(x.shape)} with the strides {list(x.stride())}" for x in strided[:3])
    return Fault(
        "layout",
        f"The cause is that it ignores the strides of its input: {wrong.symptom}. "
        f"It is given {layouts}, and is right on a contiguous copy.",
    )
