"""Takes one variant through every stage but the timing: the trials, its gradients, the probes, and their causes."""

import re
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from fuselab.judge.truth import Truth, Truths
from fuselab.run.builder import may_build
from fuselab.run.explainer import Explainer
from fuselab.run.rows import Dossier
from fuselab.run.truths import CaseTruths
from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Failure
from fuselab.runtime.roles import Moment, Role, WorkerId
from fuselab.spec.cases import Case
from fuselab.spec.config import Config
from fuselab.tasks import remote
from fuselab.variants import CandidateVariant, Variant, facts
from fuselab.verdicts import endings, fold
from fuselab.verdicts import findings as found
from fuselab.verdicts.probes import Probe, Probed, ProbeDropped, ProbeFailed, ProbesAreBinding

BACKWARD = re.compile(r"backward|autograd")
RAN = ("correct", "wrong", "crashed", "invalid", "unjudged")  # KernelBench's test may yet pass a candidate with these
LONG_CALL_SHARE = 0.25  # of timeout_s. A wrong candidate whose call takes longer gets none for KernelBench's test


def suggests_a_bad_access(findings: Sequence[found.Finding]) -> bool:
    """True if compute-sanitizer may find a place for what went wrong."""
    return bool(fold.first(endings.DeviceError, findings) or fold.first(found.StrayWrite, findings))


def _says_nothing_of_the_code(ending: endings.Ending) -> bool:
    return ending.machine_fault or ending.status in ("out_of_memory", "unjudged", "skipped")


def _may_have_a_backward(dossier: Dossier, variant: CandidateVariant) -> bool:
    """True if it is worth a call to find out. For a very slow candidate it is only if its text has a sign of one."""
    file = variant.file
    return not dossier.is_very_slow or bool(file.helpers or BACKWARD.search(file.source.text))


def _added_by_training(findings: Sequence[found.Finding]) -> list[found.Finding]:
    """Keeps what judging a training step adds to the judgement of its forward pass."""
    ending = fold.last(endings.Ending, findings)
    if ending and _says_nothing_of_the_code(ending) and not ending.machine_fault:
        return [found.GradientsNotJudged(ending)]
    added: list[found.Finding] = [found.OwnBackward()]
    for finding in findings:
        if isinstance(finding, found.Compared):
            checks = (check for check in finding.checks if check.role == "gradient" or not check.passed)
            added.append(found.Compared(tuple(checks)))
        else:
            added.append(finding)
    return added


@dataclass(frozen=True)
class Examiner:
    """Judges the variants of one case."""

    pool: Pool
    config: Config
    probes: Sequence[Probe]
    truths: CaseTruths

    def examine(self, case: Case, variant: Variant, *, has_room: bool = False) -> Dossier:
        """Judges a variant. If the device `has_room` for one more process, a candidate's own test runs meanwhile."""
        with ThreadPoolExecutor(1) as thread:
            begun = None
            # Two processes could get in each other's way in an extension that is built on the first call.
            if has_room and isinstance(variant, CandidateVariant) and not may_build(variant):
                begun = thread.submit(self._their_test, case, variant)
            dossier = self._in_stages(case, variant)
            self.add_their_test(dossier, begun)
        return dossier

    def _in_stages(self, case: Case, variant: Variant) -> Dossier:
        """Only a candidate that is right so far goes on to each further stage."""
        dossier = Dossier(case, variant, self._on_trials(case, variant))
        if fold.first(found.Compared, dossier.findings):
            dossier.findings += facts.fused_steps(variant, case)
        if not isinstance(variant, CandidateVariant):
            return dossier
        if dossier.status == "correct" and self.config.backward == "auto" and _may_have_a_backward(dossier, variant):
            dossier.findings += self._on_own_backward(case, variant)
        if dossier.status == "correct" and self.probes:
            probed = replace(case, backward=True) if fold.first(found.OwnBackward, dossier.findings) else case
            dossier.findings += self._on_probes(probed, variant)
        if not self.config.timed:
            self.finish_candidate(dossier)
        return dossier

    def _on_trials(self, case: Case, variant: Variant) -> list[found.Finding]:
        """Judges a variant on the policy's trials, and explains a wrong result."""
        truths = self.truths.of_trials(case)
        if not isinstance(truths, Truths):
            return [truths]
        worker = WorkerId(Role.JUDGE, variant.name)
        try:
            findings, wrong = self.pool.call(worker, remote.judging.judge, case, variant, truths.found)
        except Failure as failure:
            findings, wrong = [failure.ending], None
        if fold.first(found.Compared, findings):
            findings += truths.dropped
        if fold.status_of(findings) != "correct" and variant.family != "faulty":  # its fault is a known one
            self.pool.reach(Moment.RESULT_WAS_WRONG, worker)
        if wrong:
            explainer = Explainer(self.pool, self.truths)
            is_very_slow = bool(fold.first(found.VerySlow, findings))
            findings += explainer.explain(case, variant, wrong, truths.found, is_very_slow=is_very_slow)
        if not isinstance(variant, CandidateVariant):
            return findings
        if fold.first(found.PairingUntried, findings) and fold.leaves_room_for_a_doubt(findings):
            findings += self._pairing_doubt(case, variant)
        if case.on_gpu and suggests_a_bad_access(findings):
            findings += self._bad_access(case, variant, truths.found)
        return findings

    def _pairing_doubt(self, case: Case, variant: CandidateVariant) -> list[found.Finding]:
        """Finds out whether the way in which a very slow candidate got its weights may be to blame."""
        task = partial(remote.sandboxed.try_pairing, case, variant)
        with suppress(Failure):
            if doubt := self.pool.call_in_sandbox(remote.occupant(case, variant), found.PairingDoubt | None, task):
                return [doubt]
        return []

    def _bad_access(self, case: Case, variant: CandidateVariant, truths: Sequence[Truth]) -> list[found.Finding]:
        """Looks for the line at which a candidate's kernel made a bad access."""
        limit_s = self.config.timeout_s
        task = partial(remote.sanitizing.locate, case, variant, [truth.trial for truth in truths], limit_s)
        try:
            located = self.pool.call_in_sandbox(
                remote.occupant(case, variant, starts_a_tool=True), found.Sanitized, task
            )
        except Failure as failure:
            return [found.SanitizerFailed(failure.ending)]
        return [located] if located else []

    def _on_own_backward(self, case: Case, variant: CandidateVariant) -> list[found.Finding]:
        """Judges a candidate's training step, if it has a backward pass of its own."""
        try:
            if not self.pool.call(WorkerId(Role.JUDGE, variant.name), remote.judging.has_own_backward, case, variant):
                return []
        except Failure as failure:  # if its backward pass crashes, judging will show that again
            if _says_nothing_of_the_code(failure.ending):
                return [found.GradientsNotJudged(failure.ending)]
        return _added_by_training(self._on_trials(replace(case, backward=True), variant))

    def _on_probes(self, case: Case, variant: CandidateVariant) -> list[found.Finding]:
        """Tries a candidate on each trial of each probe, until that probe fails."""
        worker = WorkerId(Role.PROBE, variant.name)
        findings: list[found.Finding] = [ProbesAreBinding()] if self.config.strict else []
        for truth in self.truths.of_probes(case, self.probes, variant.precision):
            if isinstance(truth, ProbeDropped):
                findings.append(truth)
            elif all(failed.label.probe != truth.trial.probe for failed in fold.every(ProbeFailed, findings)):
                findings.append(self._on_probe(worker, case, variant, truth))
        self.pool.reach(Moment.STAGE_ENDED, worker)
        return findings

    def _on_probe(self, worker: WorkerId, case: Case, variant: CandidateVariant, truth: Truth) -> Probed:
        """Tries one trial. A crash must repeat in a new worker, since an earlier trial may have done the damage."""
        label = truth.trial.label
        for is_repeat in (False, True):
            try:
                (finding,), wrong = self.pool.call(worker, remote.probing.try_trial, case, variant, truth)
                break
            except Failure as failure:
                if _says_nothing_of_the_code(failure.ending):
                    return ProbeDropped(label, failure.ending)
                if is_repeat or failure.ending.status == "timeout":
                    return ProbeFailed(label, failure.ending)
        assert isinstance(finding, Probed)
        if not isinstance(finding, ProbeFailed):
            return finding
        self.pool.reach(Moment.RESULT_WAS_WRONG, worker)
        searched = Explainer(self.pool, self.truths).search(case, variant, wrong, [truth]) if wrong else None
        return replace(finding, searched=searched) if isinstance(searched, found.Searched) else finding

    def finish_candidate(self, dossier: Dossier) -> None:
        """Finds out whether a correct candidate runs a kernel of its own, as its worker's last task."""
        case, variant = dossier.case, dossier.variant
        if not isinstance(variant, CandidateVariant) or dossier.status != "correct":
            return
        worker = WorkerId(Role.JUDGE, variant.name)
        task = partial(remote.tracing.own_kernels, may_profile=self.config.trace, is_very_slow=dossier.is_very_slow)
        with suppress(Failure):
            dossier.own_kernels = self.pool.call(worker, task, case, variant)
        self.pool.reach(Moment.TIMED_FOR_THE_LAST_TIME, worker)

    def _their_test(self, case: Case, variant: CandidateVariant) -> found.TheirTest | endings.Ending:
        task = partial(remote.sandboxed.their_test, case, variant)
        try:
            return self.pool.call_in_sandbox(remote.occupant(case, variant), found.TheirTest, task)
        except Failure as failure:
            return failure.ending

    def add_their_test(self, dossier: Dossier, begun: Future[found.TheirTest | endings.Ending] | None = None) -> None:
        """Runs a candidate's own benchmark's test. That differs from ours, so one that crashed here may pass there."""
        case, variant = dossier.case, dossier.variant
        if not isinstance(variant, CandidateVariant) or dossier.status not in RAN or dossier.machine_fault:
            return
        slow = fold.first(found.VerySlow, dossier.findings)
        if slow and slow.call_s > LONG_CALL_SHARE * self.config.timeout_s and dossier.status == "wrong" and not begun:
            dossier.findings.append(found.TheirTestLeftOut(slow.call_s))
            return
        outcome = begun.result() if begun else self._their_test(case, variant)
        if not isinstance(outcome, endings.Ending):
            dossier.findings.append(outcome)
            return
        there = Dossier(case, variant, [outcome])
        dossier.ran_short = there.status == "out_of_memory"
        if there.status != "skipped" and not there.machine_fault:
            dossier.findings.append(found.KernelBenchTest(passes=False))
