"""Tasks that list a case's probes, compute their truths, and try a candidate on them."""

from collections.abc import Collection
from pathlib import Path

from fuselab.formats.kernelbench.loading import subject_of
from fuselab.judge import probing
from fuselab.judge.policy import Trial
from fuselab.judge.truth import Judgement, Truth
from fuselab.profiling.ranges import within
from fuselab.spec.cases import Case
from fuselab.tasks.proxy import in_sandbox
from fuselab.tasks.state import clean_state
from fuselab.variants import CandidateVariant
from fuselab.verdicts import Precision
from fuselab.verdicts.probes import Probe, ProbeDropped


def list_trials(case: Case, probes: Collection[Probe], first: Truth) -> list[Trial | ProbeDropped]:
    """Lists the trials of those probes, with a reason in place of each that the case is too large for."""
    with clean_state(case):
        subject = subject_of(case)
        return probing.affordable(probing.probe_trials(subject, probes), subject, case.policy, first)


def find_truth(case: Case, trial: Trial, first: Truth, precision: Precision, folder: Path) -> Truth | ProbeDropped:
    """Computes the truth of one such trial into `folder`."""
    with clean_state(case), within(case.workload.name, case.shape, "float64", "truth"):
        subject = subject_of(case)
        return probing.probe_truth(subject, trial, first, policy=case.policy, precision=precision, folder=folder)


def try_trial(case: Case, variant: CandidateVariant, truth: Truth) -> Judgement:
    """Tries a candidate on one trial of a probe."""
    with in_sandbox(case, variant, variant.name, "judge") as candidate:
        return probing.try_probe(subject_of(case), candidate, truth)
