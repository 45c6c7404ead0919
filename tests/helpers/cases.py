"""Makes cases, and judges variants in them, without a worker."""

from functools import partial

from fuselab.formats.kernelbench import sizes, workloads
from fuselab.judge.truth import collect_truths
from fuselab.spec.cases import Case
from fuselab.spec.methods import FOR_CANDIDATES, FOR_VARIANTS
from fuselab.spec.shapes import Shape
from fuselab.spec.workloads import Reference
from fuselab.tasks import judging
from fuselab.verdicts import fold


def built_in_case(workload="sigmoid_residual", shape=(48, 80, 56), device="cpu", seed=0):
    return Case(workloads.BUILT_IN[workload], Shape.of_gemm(*shape), device, seed, FOR_VARIANTS)


def reference_case(file, device="cpu", chosen=()):
    """A check's case of a file that has been read."""
    workload = workloads.workload_of(Reference, "model", file)
    sized = sizes.shapes_of(workload, [chosen])
    return Case(workload, sized.shapes[0], device, 0, FOR_CANDIDATES, sized.half_type)


def truths_of(case, folder, precisions=("fp32",)):
    compute = partial(judging.find_truth, case, precisions, folder)
    return collect_truths(judging.list_trials(case), compute, case.policy).found


def verdict_of(case, variant, truths):
    """Judges a variant and searches for the cause, as a command's workers do."""
    findings, wrong = judging.judge(case, variant, truths)
    if wrong:
        findings.append(judging.diagnose(case, variant.name, wrong, truths))
    return fold.verdict_of(findings)
