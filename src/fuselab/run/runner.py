"""Takes one case through its stages: truth, judging, the search for a cause, and timing."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from fuselab.formats.kernelbench.workloads import BUILT_IN
from fuselab.judge.truth import Truth
from fuselab.plan.cases import CasePlan
from fuselab.plan.memory import share_still_needed, workers_for
from fuselab.run.examiner import Examiner
from fuselab.run.progress import Progress
from fuselab.run.rows import Dossier
from fuselab.run.seats import Seat
from fuselab.run.timer import Timer
from fuselab.run.truths import Keeping, TruthStore
from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Failure
from fuselab.runtime.roles import Role, WorkerId
from fuselab.spec.cases import Case
from fuselab.spec.config import Config
from fuselab.spec.shapes import Shape
from fuselab.store.records import Machine, Row
from fuselab.tasks import remote
from fuselab.variants import Variant
from fuselab.variants.registry import VARIANTS
from fuselab.verdicts import endings
from fuselab.verdicts.probes import Probe

PROJECTED_FLOPS = 5e9  # under this, even a naive GEMM is quick enough just to run


def _stand_in(case: Case, variant: Variant) -> tuple[Case, Variant]:
    """Chooses what to run for a manual GEMM's projected time. A built-in workload stands in for a user's model."""
    if not (case.outline and case.outline.gemms):
        return case, variant
    shape = Shape.of_gemm(*max(case.outline.gemms, key=lambda gemm: gemm.flops))
    stand_in = replace(VARIANTS[variant.declared_name], name=variant.name)
    return Case(BUILT_IN["sigmoid_residual"], shape, case.device, case.seed, case.method), stand_in


@dataclass(frozen=True)
class CaseRunner:
    """Runs cases in one pool, on one seat."""

    pool: Pool
    config: Config
    probes: Sequence[Probe]
    machine: Machine
    progress: Progress
    truths: TruthStore
    timer: Timer
    seat: Seat
    failures: Mapping[str, endings.Ending]  # of building ahead, by variant

    def rows(self, planned: CasePlan, *, is_last: bool, keep_truths: Keeping = "no") -> Generator[Row]:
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
        precisions = sorted({variant.precision for variant in taking_part})
        with self.truths.of(self.pool, case, precisions, keep=keep_truths) as truths:
            examiner = Examiner(self.pool, self.config, self.probes, truths)
            of_trials = truths.of_trials(case)
            if self.seat.had_company and truths.may_have_lacked_room(case):
                with self.seat.alone():
                    of_trials = truths.once_more(case)
            if isinstance(of_trials, endings.Ending):
                dossiers = self._unjudged(planned, examiner, of_trials)
            else:
                dossiers = self._judged_and_timed(planned, examiner, of_trials.found[0], is_last)
            with closing(dossiers):
                yield from (dossier.row() for dossier in dossiers)

    def _say(self, case: Case, doing: str) -> None:
        self.progress.say(f"{case.workload.name} {case.shape}: {doing}")

    def _unjudged(self, planned: CasePlan, examiner: Examiner, ending: endings.Ending) -> Generator[Dossier]:
        """Gives every variant that ending. KernelBench's test needs no truth, so it still runs."""
        dossiers = [Dossier(planned.case, variant, [ending]) for variant in planned.variants]
        with closing(
            self.pool.each(examiner.add_their_test, dossiers, workers_for(planned.case, self.machine))
        ) as done:
            yield from (dossier for dossier, _ in done)

    def _judged_and_timed(
        self, planned: CasePlan, examiner: Examiner, truth: Truth, is_last: bool
    ) -> Generator[Dossier]:
        self._say(planned.case, "judging")
        to_time: dict[Variant, Dossier] = {}
        for judged, dossier in enumerate(self._judge_all(planned, examiner), 1):
            if self.config.timed and dossier.status == "correct" and dossier.variant.family != "faulty":
                to_time[dossier.variant] = dossier
            else:
                yield dossier
            if is_last:  # so that other cases can start beside a long search or a slow attempt
                unjudged = len(planned.variants) - judged
                needed = share_still_needed(planned.case, self.machine, unjudged=unjudged, to_time=len(to_time))
                self.seat.shrink(needed)
        if not to_time:
            return

        self._say(planned.case, "timing")
        baseline_is_wrong = planned.baseline in planned.variants and planned.baseline not in to_time
        in_order = [to_time[variant] for variant in planned.variants if variant in to_time]
        baseline = None if baseline_is_wrong else planned.baseline
        with self.seat.alone():
            for dossier in self.timer.run(in_order, baseline, truth, examiner.truths.untouched, is_last=is_last):
                examiner.finish_candidate(dossier)
                yield dossier

    def _judge_all(self, planned: CasePlan, examiner: Examiner) -> Iterator[Dossier]:
        """Judges each variant in a process of its own, side by side. One that may suffer from that runs alone."""
        case = planned.case
        workers = workers_for(planned.case, self.machine)
        together, alone = [], []
        for variant in planned.variants:
            if ending := self._too_slow(case, variant):
                yield Dossier(case, variant, [ending])
            elif variant.autotunes or variant.name in self.failures:
                alone.append(variant)
            else:
                together.append(variant)

        may_need_cores = bool(alone)
        has_room = workers >= 2 * len(together) and not self.seat.had_company
        examine = partial(examiner.examine, case, has_room=has_room)
        with closing(self.pool.each(examine, together, workers)) as judged:
            for variant, dossier in judged:
                had_company = min(workers, len(together)) > 1 or self.seat.had_company
                if (had_company or (has_room and dossier.status != "timeout")) and dossier.may_have_lacked_room:
                    alone.append(variant)
                    may_need_cores |= dossier.status == "timeout"
                else:
                    yield dossier
        if alone:
            with self.seat.alone(), self.pool.quiet() if may_need_cores else nullcontext():
                yield from (examiner.examine(case, variant) for variant in alone)

    def _too_slow(self, case: Case, variant: Variant) -> endings.Ending | None:
        """Ends a manual GEMM whose call is projected to take too long. That for half types is never so slow."""
        if variant.family != "manual_gemm" or case.half_type:
            return None
        case, variant = _stand_in(case, variant)
        if case.shape.flops < PROJECTED_FLOPS:
            return None
        worker = WorkerId(Role.JUDGE, variant.name)
        limit_s = self.config.timing.max_call_s
        try:
            seconds = self.pool.call(worker, remote.timing.projected_call_s, case, variant, limit_s)
        except Failure as failure:
            return failure.ending
        if seconds is None:
            return None
        return endings.Skipped(f"A call would take about {seconds:.2g} s; raise timing.max_call_s from {limit_s:g}.")
