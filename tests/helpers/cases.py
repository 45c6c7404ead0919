"""Makes cases, and judges variants in them, without a worker."""

import os
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from fuselab.formats.kernelbench import files, sizes, workloads
from fuselab.judge.truth import collect_truths
from fuselab.runtime.process import Limits
from fuselab.runtime.sandbox import Terms, opening
from fuselab.runtime.sandbox.process import Grounds
from fuselab.spec import config
from fuselab.spec.cases import Case
from fuselab.spec.methods import FOR_CANDIDATES, FOR_VARIANTS
from fuselab.spec.shapes import Shape
from fuselab.spec.workloads import Reference
from fuselab.tasks import judging, measuring, proxy, remote
from fuselab.tasks.instances import side_by_side
from fuselab.variants import CandidateVariant
from fuselab.variants.registry import VARIANTS
from fuselab.verdicts import fold


def built_in_case(workload="sigmoid_residual", shape=(48, 80, 56), device="cpu", seed=0):
    return Case(workloads.BUILT_IN[workload], Shape.of_gemm(*shape), device, seed, FOR_VARIANTS)


def reference_case(file, device="cpu", chosen=()):
    """A check's case of a file that has been read."""
    workload = workloads.workload_of(Reference, "model", file)
    sized = sizes.shapes_of(workload, [chosen])
    return Case(workload, sized.shapes[0], device, 0, FOR_CANDIDATES, sized.half_type)


def candidate_in(path):
    """The candidate in that file, for a `reference_case`."""
    file = files.read_file(Path(path), "ModelNew")
    return CandidateVariant(file.stem, "candidate", file=file, reference="model")


def truths_of(case, folder, precisions=("fp32",)):
    compute = partial(judging.find_truth, case, precisions, folder)
    return collect_truths(judging.list_trials(case), compute, case.policy).found


@contextmanager
def sandboxes():
    """Lets this process open confined sandboxes, as a worker does, and ends them afterwards."""
    terms = Terms(memory_bytes=2**34, disk_bytes=2**32)
    with remote.new_pool(Limits(120, 900), terms) as pool:
        grounds = Grounds(pool.limits, pool.scratch, pool.environment, terms, "tests")
        opening.allow(grounds, os.dup(pool._server.control.fileno()))
        try:
            yield
        finally:
            del opening.open_sandbox
            while proxy._links:
                proxy._links.popitem()[1].sandbox.close()


def verdict_of(case, variant, truths, *, search=True):
    """Judges a variant and searches for the cause, as a command's workers do."""
    with sandboxes():
        findings, wrong = judging.judge(case, variant, truths)
    if wrong and search:
        findings.append(judging.diagnose(case, variant.name, wrong, truths))
    return fold.verdict_of(findings)


def timed_with(case, forwards, budget_s=0.001):
    """Times the variants of those names as a worker does. One that is given a function runs that in its own place."""
    instances = side_by_side(case, [VARIANTS[name] for name in forwards])
    for instance, forward in zip(instances, forwards.values(), strict=True):
        instance.forward = forward or instance.forward
    measuring.warm_up(instances)
    return measuring.measure(case, instances, config.load([f"timing.budget_s={budget_s}"]).timing)
