"""Takes one case through its stages: truth, judging, the search for a cause, and timing."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from fuselab.formats.kernelbench.workloads import BUILT_IN
from fuselab.judge.truth import Truths, WrongResult
from fuselab.plan.cases import CasePlan
from fuselab.plan.memory import workers_for
from fuselab.run.progress import Progress
from fuselab.run.rows import Dossier
from fuselab.run.timer import Timer
from fuselab.run.truths import TruthStore
from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Failure
from fuselab.runtime.roles import Moment, Role, WorkerId
from fuselab.spec.cases import Case
from fuselab.spec.config import Config
from fuselab.spec.shapes import Shape
from fuselab.store.records import Machine, Row
from fuselab.tasks import remote
from fuselab.variants import CandidateVariant, Variant, facts
from fuselab.variants.registry import VARIANTS
from fuselab.verdicts import endings, fold
from fuselab.verdicts import findings as found

PROBED_FLOPS = 5e9  # under this, even a naive GEMM is quick enough just to run
RAN = ("correct", "wrong", "crashed", "invalid", "unjudged")  # KernelBench's test may yet pass a candidate with these


def suggests_a_bad_access(findings: Sequence[found.Finding]) -> bool:
    """True if compute-sanitizer may find a place for what went wrong."""
    return bool(fold.first(endings.DeviceError, findings) or fold.first(found.StrayWrite, findings))


def _probe_of(case: Case, variant: Variant) -> tuple[Case, Variant]:
    """Chooses what to run for a manual GEMM's projected time. A built-in workload stands in for a user's model."""
    if not (case.outline and case.outline.gemms):
        return case, variant
    shape = Shape.of_gemm(*max(case.outline.gemms, key=lambda gemm: gemm.flops))
    stand_in = replace(VARIANTS[variant.declared_name], name=variant.name)
    return Case(BUILT_IN["sigmoid_residual"], shape, case.device, case.seed, case.method), stand_in


@dataclass(frozen=True)
class CaseRunner:
    """Runs the cases of one batch."""

    pool: Pool
    config: Config
    machine: Machine
    progress: Progress
    truths: TruthStore
    timer: Timer
    failures: Mapping[str, endings.Ending]  # of building ahead, by variant

    def rows(self, planned: CasePlan, *, is_last: bool) -> Generator[Row]:
        """Yields one row for each variant.

        `is_last` means that no case follows in these workers, so the one that times may also run the profiler.
        """
        case = planned.case
        # A time-out may have come from the other builds' load, so it gets a second chance.
        unbuilt = {name: ending for name, ending in self.failures.items() if ending.status != "timeout"}
        planned = planned.without(lambda variant: unbuilt.get(variant.name))
        for variant, ending in planned.ended:
            yield Dossier(case, variant, [ending]).row()
        if not planned.variants:
            return

        self._say(case, "truth")
        taking_part = [*planned.variants, planned.baseline] if planned.baseline else planned.variants
        with self.truths.of(case, sorted({variant.precision for variant in taking_part})) as truths:
            if isinstance(truths, endings.Ending):
                dossiers = self._unjudged(planned, truths)
            else:
                dossiers = self._judged_and_timed(planned, truths, is_last)
            with closing(dossiers):
                yield from (dossier.row() for dossier in dossiers)

    def _say(self, case: Case, doing: str) -> None:
        self.progress.say(f"{case.workload.name} {case.shape}: {doing}")

    def _unjudged(self, planned: CasePlan, ending: endings.Ending) -> Generator[Dossier]:
        """Gives every variant that ending. KernelBench's test needs no truth, so it still runs."""
        dossiers = [Dossier(planned.case, variant, [ending]) for variant in planned.variants]
        with closing(self.pool.each(self._add_kernelbench, dossiers, workers_for(planned.case, self.machine))) as done:
            yield from (dossier for dossier, _ in done)

    def _judged_and_timed(self, planned: CasePlan, truths: Truths, is_last: bool) -> Generator[Dossier]:
        self._say(planned.case, "judging")
        to_time: dict[Variant, Dossier] = {}
        for dossier in self._judge_all(planned, truths):
            if self.config.timed and dossier.status == "correct" and dossier.variant.family != "faulty":
                to_time[dossier.variant] = dossier
            else:
                yield dossier
        if not to_time:
            return

        self._say(planned.case, "timing")
        baseline_is_wrong = planned.baseline in planned.variants and planned.baseline not in to_time
        in_order = [to_time[variant] for variant in planned.variants if variant in to_time]
        baseline = None if baseline_is_wrong else planned.baseline
        for dossier in self.timer.run(in_order, baseline, truths.found[0], is_last=is_last):
            self._finish_candidate(dossier)
            yield dossier

    def _judge_all(self, planned: CasePlan, truths: Truths) -> Iterator[Dossier]:
        """Judges each variant in a process of its own, side by side. One that may suffer from that runs alone."""
        case, workers = planned.case, workers_for(planned.case, self.machine)
        together, alone = [], []
        for variant in planned.variants:
            if ending := self._too_slow(case, variant):
                yield Dossier(case, variant, [ending])
            elif variant.autotunes or variant.name in self.failures:
                alone.append(variant)
            else:
                together.append(variant)

        with closing(self.pool.each(lambda variant: self._judge(case, variant, truths), together, workers)) as judged:
            for variant, dossier in judged:
                if workers > 1 and (dossier.status in ("timeout", "out_of_memory") or dossier.machine_fault):
                    alone.append(variant)
                else:
                    yield dossier
        yield from (self._judge(case, variant, truths) for variant in alone)

    def _too_slow(self, case: Case, variant: Variant) -> endings.Ending | None:
        """Ends a manual GEMM whose call is projected to take too long."""
        if variant.family != "manual_gemm":
            return None
        case, variant = _probe_of(case, variant)
        if case.shape.flops < PROBED_FLOPS:
            return None
        worker, limit_s = WorkerId(Role.JUDGE, variant.name), self.config.timing.max_call_s
        try:
            seconds = self.pool.call(worker, remote.timing.projected_call_s, case, variant, limit_s)
        except Failure as failure:
            return failure.ending
        if seconds is None:
            return None
        return endings.Skipped(f"A call would take about {seconds:.2g} s; raise timing.max_call_s={limit_s:g}.")

    def _judge(self, case: Case, variant: Variant, truths: Truths) -> Dossier:
        """Takes one variant through every stage but the timing."""
        dossier = Dossier(case, variant)
        worker = WorkerId(Role.JUDGE, variant.name)
        wrong = None
        try:
            dossier.findings, wrong = self.pool.call(worker, remote.judging.judge, case, variant, truths.found)
        except Failure as failure:
            dossier.findings.append(failure.ending)
        if fold.first(found.Compared, dossier.findings):
            dossier.findings += [*truths.dropped, *facts.fused_steps(variant, case)]
        if dossier.status != "correct" and variant.family != "faulty":  # a faulty variant's fault is a known one
            self.pool.reach(Moment.RESULT_WAS_WRONG, worker)
        elif not self.config.timed:
            self._finish_candidate(dossier)
        if wrong:
            self._add_cause(dossier, wrong, truths)
        self._add_bad_access(dossier, truths)
        self._add_kernelbench(dossier)
        return dossier

    def _finish_candidate(self, dossier: Dossier) -> None:
        """Finds out whether a correct candidate runs a kernel of its own, as its worker's last task."""
        case, variant = dossier.case, dossier.variant
        if not isinstance(variant, CandidateVariant) or dossier.status != "correct":
            return
        worker, task = WorkerId(Role.JUDGE, variant.name), remote.tracing.runs_own_kernel
        with suppress(Failure):
            dossier.own_kernel = self.pool.call(worker, task, case, variant, may_profile=self.config.trace)
        self.pool.reach(Moment.TIMED_FOR_THE_LAST_TIME, worker)

    def _add_cause(self, dossier: Dossier, wrong: WrongResult, truths: Truths) -> None:
        worker, name = WorkerId(Role.DIAGNOSIS), dossier.variant.name
        try:
            dossier.findings.append(
                self.pool.call(worker, remote.judging.diagnose, dossier.case, name, wrong, truths.found)
            )
        except Failure as failure:
            dossier.findings.append(found.SearchFailed(failure.ending))
        finally:
            wrong.discard()

    def _add_bad_access(self, dossier: Dossier, truths: Truths) -> None:
        """Looks for the line at which a candidate's kernel made a bad access."""
        case, variant = dossier.case, dossier.variant
        if not (isinstance(variant, CandidateVariant) and case.on_gpu and suggests_a_bad_access(dossier.findings)):
            return
        worker, trials = WorkerId(Role.SANITIZER, variant.name), [truth.trial for truth in truths.found]
        try:
            dossier.findings += self.pool.call(
                worker, remote.sanitizing.locate, case, variant, trials, self.config.timeout_s
            )
        except Failure:
            dossier.findings.append(found.SanitizerFailed(timed_out=False))

    def _add_kernelbench(self, dossier: Dossier) -> None:
        """Runs KernelBench's test on a candidate. It differs from ours, so one that crashed here may pass there."""
        case, variant = dossier.case, dossier.variant
        if not isinstance(variant, CandidateVariant) or dossier.status not in RAN or dossier.machine_fault:
            return
        worker = WorkerId(Role.KERNELBENCH, variant.name)
        try:
            dossier.findings.append(self.pool.call(worker, remote.judging.kernelbench_test, case, variant))
        except Failure as failure:
            there = Dossier(case, variant, [failure.ending])
            if there.status != "skipped" and not there.machine_fault:
                dossier.findings.append(found.KernelBenchTest(passes=False))
