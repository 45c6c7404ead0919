"""Tasks that run a candidate and need no truth, so that they run wholly in its sandbox."""

import os
from dataclasses import replace

import torch

from fuselab.build import extensions
from fuselab.diagnosis import divergence
from fuselab.formats.kernelbench import original_test, own_kernel, pairing_doubts
from fuselab.formats.kernelbench.executing import run_reference
from fuselab.formats.kernelbench.loading import subject_of
from fuselab.formats.sol import original_test as sol_test
from fuselab.formats.sol.solutions import SolutionVariant
from fuselab.judge import training
from fuselab.judge.policy import Trial
from fuselab.measure.readings import OwnKernels
from fuselab.profiling import trace as profiler
from fuselab.runtime import heartbeat
from fuselab.spec.cases import Case
from fuselab.store.records import Footprint
from fuselab.tasks.instances import candidate_of, setup_of
from fuselab.tasks.state import phase
from fuselab.variants import CandidateVariant
from fuselab.verdicts import Check
from fuselab.verdicts.findings import Divergence, KernelBenchTest, PairingDoubt, TheirTest

BUILDERS_NICENESS = 10  # so that judging goes first
_traced: dict[Case, OwnKernels] = {}  # on a GPU, what the trace of a case showed


def build(case: Case, variant: CandidateVariant) -> None:
    """Has a candidate build ahead. On a CPU it is called once.

    A GPU may be in use meanwhile, so for one it is only imported, and constructed on the meta device. Nearly all
    candidates build then.
    """
    os.nice(BUILDERS_NICENESS)
    candidate = candidate_of(case, variant)
    if not case.on_gpu:
        with phase("compile", case, variant):
            candidate.instance(setup_of(case), share=True)()
        return
    with extensions.building():
        module, _ = candidate.imported()
    with torch.device("meta"), heartbeat.calling_or_building(variant.name):
        reference = run_reference(case.workload.source, case.workload.assignments(case.shape))
        module.ModelNew(*reference.get_init_inputs())


def build_quickly(case: Case, variant: CandidateVariant) -> None:
    """As `build`, with less for nvcc to parse. What it builds is the same, but a failure says nothing of the code."""
    extensions.shorten_the_device_pass()
    build(case, variant)


def has_own_backward(case: Case, variant: CandidateVariant) -> bool:
    """Finds out whether a candidate's gradients pass through code of its own."""
    return training.has_own_backward(subject_of(case), candidate_of(case, variant))


def find_divergence(case: Case, variant: CandidateVariant, trial: Trial, failed: Check) -> Divergence | None:
    """Finds a candidate's first value that matches no step of the reference. No verdict rests on it."""
    with phase("diagnose", case, variant):
        return divergence.find(subject_of(case), candidate_of(case, variant), trial, failed)


def try_pairing(case: Case, variant: CandidateVariant) -> PairingDoubt | None:
    """Makes the calls that could put a very slow candidate's pairing in doubt. None can make it correct."""
    with phase("diagnose", case, variant):
        candidate = candidate_of(case, variant)
        setup = setup_of(replace(case, backward=False))
        return pairing_doubts.by_calls(candidate, candidate.instance(setup).pairing, setup, is_very_slow=True)


def their_test(case: Case, variant: CandidateVariant) -> TheirTest:
    """Runs the test of the candidate's own benchmark, in which the reference shares its process. Nothing else may."""
    with phase("kernelbench", case, variant):
        if isinstance(variant, SolutionVariant):
            return sol_test.evaluate(candidate_of(case, variant))
        return KernelBenchTest(original_test.candidate_passes(candidate_of(case, variant)))


def trace(case: Case, variant: CandidateVariant, calls: int, *, is_very_slow: bool) -> tuple[Footprint, bytes]:
    """Profiles that many calls of a candidate. Returns its footprint, and the trace's file."""
    instance = candidate_of(case, variant).instance(setup_of(case), share=True)
    recording = profiler.record(case, [instance], [calls], warm_up=not is_very_slow)
    if case.on_gpu:
        _traced[case] = profiler.own_kernels_on_a_gpu(recording.events, variant)
    return profiler.footprint(recording.events, variant, instance.device.type), recording.compressed


def own_kernels(case: Case, variant: CandidateVariant, *, may_profile: bool, is_very_slow: bool) -> OwnKernels:
    """Finds out what a candidate runs beside PyTorch's operators. On a CPU a profiler alone could not tell."""
    if case in _traced:
        return _traced.pop(case)
    instance = candidate_of(case, variant).instance(setup_of(case), share=True)
    if not is_very_slow:
        instance()  # it may build
    if case.on_gpu and may_profile:
        return profiler.own_kernels_on_a_gpu(profiler.record(case, [instance], [1], warm_up=False).events, variant)
    runs_any = own_kernel.from_calls(instance)
    if not (runs_any and may_profile):
        return OwnKernels(runs_any=runs_any, share=0.0 if runs_any is False else None)
    with profiler.profiler_for(case) as running:
        own_kernel.from_calls(instance)
    return OwnKernels(
        runs_any=True, share=profiler.share_on_a_cpu(profiler.recording_of(running).events, own_kernel.RANGE)
    )
