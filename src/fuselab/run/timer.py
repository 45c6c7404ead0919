"""Times and traces the variants that were judged correct in one case."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from fuselab.judge.truth import Truth
from fuselab.measure.readings import Ceilings, Measurement, Sustained
from fuselab.run import plausibility
from fuselab.run.rows import Dossier
from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Failure, Hold
from fuselab.runtime.roles import Moment, Role, WorkerId
from fuselab.spec.cases import Case
from fuselab.spec.config import Config
from fuselab.spec.environment import machine_is_busy
from fuselab.spec.shapes import Gemm
from fuselab.store.folder import SweepFolder
from fuselab.tasks import remote
from fuselab.variants import CandidateVariant, Variant
from fuselab.verdicts import remarks
from fuselab.verdicts.endings import Ending
from fuselab.verdicts.findings import CorruptsBaseline, Finding

QUICK_MS, QUICK_CALLS = 20, 3  # a call this short is traced several times, and the median kept
ATTEMPTS = 3  # at a timing that is disturbed
SLOW_MS = 100  # a timing with such a call is not made again
UNTOUCHED = WorkerId(Role.BASELINE)
Outcome = Measurement | Finding  # a finding overrules the verdict from before the timing


class _Contest(NamedTuple):
    """What every timing of one case shares."""

    case: Case
    baseline: Variant | None
    truth: Truth  # of the timed trial
    untouched: dict[Case, Measurement]  # eager's latest timing in a process that no candidate has run in
    is_very_slow: bool = False  # the candidate that is being timed is


@dataclass(frozen=True)
class Timer:
    """Times cases in one pool."""

    pool: Pool
    config: Config
    folder: SweepFolder | None  # that the traces go into
    alone: Hold  # keeps other commands from timing
    ceilings: dict[str, Ceilings | None] = field(default_factory=dict)  # by device, measured when first needed
    _three_fp16_gemms: dict[Gemm, Sustained] = field(default_factory=dict)  # models often share their product's size

    def run(
        self,
        dossiers: Sequence[Dossier],
        baseline: Variant | None,
        truth: Truth,
        untouched: dict[Case, Measurement],
        *,
        is_last: bool,
    ) -> Iterator[Dossier]:
        """Adds a timing or a finding to each dossier, and yields it.

        fuselab's own variants are timed together in one worker. A candidate is timed in the sandbox that it was judged
        in, which is left alive. `is_last` means that no case follows, so the timing worker may also run the profiler.
        """
        contest = _Contest(dossiers[0].case, baseline, truth, untouched)
        if own := [dossier for dossier in dossiers if not isinstance(dossier.variant, CandidateVariant)]:
            self._run_own(contest, own, is_last)
            yield from own
        if any(dossier.variant == baseline and not dossier.measurement for dossier in own):
            contest = contest._replace(baseline=None)  # or the candidates would be blamed for its fault
        for dossier in dossiers:
            if isinstance(dossier.variant, CandidateVariant):
                self._run_candidate(contest._replace(is_very_slow=dossier.is_very_slow), dossier)
                yield dossier

    def _run_own(self, contest: _Contest, dossiers: Sequence[Dossier], is_last: bool) -> None:
        worker = WorkerId(Role.TIMER)
        with self.alone():
            outcomes = self._time_undisturbed(worker, contest, [dossier.variant for dossier in dossiers])
            for dossier in dossiers:
                _record(dossier, outcomes[dossier.variant.name])
                if dossier.variant == contest.baseline and dossier.measurement:
                    contest.untouched[contest.case] = dossier.measurement
            self._add_sustained(worker, contest.case, dossiers)
            self._add_footprints(worker if is_last else WorkerId(Role.TRACER), contest.case, dossiers)
        if is_last:
            self.pool.reach(Moment.TIMED_FOR_THE_LAST_TIME, worker)

    def _run_candidate(self, contest: _Contest, dossier: Dossier) -> None:
        variant = dossier.variant
        worker = WorkerId(Role.JUDGE, variant.name)
        with self.alone():
            outcome = self._time_undisturbed(worker, contest, [variant])[variant.name]
            if contest.baseline and isinstance(outcome, Measurement):
                outcome = self._against_untouched(contest, contest.baseline, variant, outcome)
            if contest.baseline and isinstance(outcome, Measurement):
                outcome = self._against_floor(contest, outcome)
            _record(dossier, outcome)
            self._add_footprints(worker, contest.case, [dossier])

    def _time(self, worker: WorkerId, contest: _Contest, variants: Sequence[Variant]) -> dict[str, Outcome]:
        """Times the variants beside the baseline.

        After any trouble each is timed alone: the variant that crashed need not be the one that did the damage.
        """
        timed = list(dict.fromkeys([*variants, contest.baseline] if contest.baseline else variants))
        try:
            task = partial(remote.timing.time, is_very_slow=contest.is_very_slow)
            outcomes = self.pool.call(worker, task, contest.case, timed, contest.truth, self.config.timing)
        except Failure as failure:
            if len(variants) == 1:
                return {variants[0].name: failure.ending}
            return self._time_each(worker, contest, variants, remarks.TimedAlone(failure.culprit, failure.ending))
        faults = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Finding)}
        if not faults:
            return outcomes
        self.pool.reach(Moment.RESULT_WAS_WRONG, worker)
        if len(variants) == 1:
            return {variants[0].name: faults.get(variants[0].name) or CorruptsBaseline()}
        return self._time_each(worker, contest, variants, remarks.TimedAlone(next(iter(faults)), None))

    def _time_each(
        self, worker: WorkerId, contest: _Contest, variants: Sequence[Variant], why: remarks.TimedAlone
    ) -> dict[str, Outcome]:
        """Times each variant alone, in a new process, since any of them may be the one that does damage."""
        outcomes = {}
        for variant in variants:
            outcome = self._time(worker, contest._replace(baseline=None), [variant])[variant.name]
            self.pool.reach(Moment.RESULT_WAS_WRONG, worker)
            outcomes[variant.name] = outcome.with_remark(why) if isinstance(outcome, Measurement) else outcome
        return outcomes

    def _time_undisturbed(self, worker: WorkerId, contest: _Contest, variants: Sequence[Variant]) -> dict[str, Outcome]:
        """Makes a disturbed timing again, since other programs' load may pass. The last one keeps its mark."""
        for _ in range(ATTEMPTS):
            outcomes = self._time(worker, contest, variants)
            measured = [outcome for outcome in outcomes.values() if isinstance(outcome, Measurement)]
            is_slow = any(min(one.samples_ms) > SLOW_MS for one in measured)
            if is_slow or len(measured) < len(outcomes) or not any(one.disturbance for one in measured):
                break
        return outcomes

    def _against_untouched(self, contest: _Contest, eager: Variant, variant: Variant, measured: Measurement) -> Outcome:
        """Times eager in a clean process too. If it is slower beside the candidate, the clean time is the baseline.

        The machine's speed changes as well, so the two are timed by turns, and that must hold every time.
        """
        case = contest.case
        earlier = contest.untouched.get(contest.case)
        is_vouched_for = earlier and not earlier.disturbance and not plausibility.slowed(measured, earlier, case)
        if measured.disturbance or is_vouched_for:
            return measured
        for turn in range(1, ATTEMPTS + 1):
            fresh = self._time_undisturbed(UNTOUCHED, contest, [eager])[eager.name]
            if not isinstance(fresh, Measurement):
                return measured.with_remark(remarks.UncheckedBaseline(fresh if isinstance(fresh, Ending) else None))
            contest.untouched[case] = fresh
            if not plausibility.slowed(measured, fresh, case):
                break
            is_hopeless = min(measured.samples_ms) > max(SLOW_MS, 2 * max(measured.baseline_ms))
            if turn == ATTEMPTS or is_hopeless:
                return plausibility.with_baseline(measured, fresh)
            again = self._time_undisturbed(WorkerId(Role.JUDGE, variant.name), contest, [variant])[variant.name]
            if not isinstance(again, Measurement) or again.disturbance:
                return again
            measured = again
            if not plausibility.slowed(measured, fresh, case):
                break
        drifted = plausibility.drift(measured, earlier, case) if earlier and not machine_is_busy() else None
        if earlier and drifted:
            contest.untouched[case] = earlier  # or the slow state would become the standard
            return replace(measured, disturbance=drifted)
        return measured

    def _against_floor(self, contest: _Contest, measured: Measurement) -> Measurement:
        """Adds a doubt to a time that the device's ceilings do not allow."""
        case = contest.case
        if not plausibility.may_be_under_floor(measured):
            return measured
        if case.device not in self.ceilings:
            self.ceilings[case.device] = None
            with suppress(Failure):
                task = remote.timing.measure_ceilings
                self.ceilings[case.device] = self.pool.call(UNTOUCHED, task, case, with_own_kernel=False)
        ceilings = self.ceilings[case.device]
        doubt = plausibility.under_floor(measured, contest.truth, ceilings, case) if ceilings else None
        return measured.with_remark(doubt) if doubt else measured

    def _add_sustained(self, worker: WorkerId, case: Case, dossiers: Sequence[Dossier]) -> None:
        """Times the baselines and the tuned variants under sustained load, at the shapes that ask for it."""
        chosen = [one for one in dossiers if one.measurement and one.variant.family in ("baseline", "tuned")]
        is_asked_for = case.shape.flops and case.is_among(self.config.sustained_shapes)
        if not (case.method.explains_speed and is_asked_for and chosen):
            return
        has_tuned = any(dossier.variant.family == "tuned" for dossier in chosen)
        try:
            found = self.pool.call(worker, remote.timing.time_sustained, case, [dossier.variant for dossier in chosen])
            ceiling = self._ceiling_of_splitting(worker, case) if has_tuned else None
        except Failure as failure:
            _remark_on(chosen, remarks.NotSustained(failure.ending))
            return
        for dossier in chosen:
            assert dossier.measurement is not None
            own_ceiling = ceiling if dossier.variant.family == "tuned" else None
            sustained = found[dossier.variant.name]
            dossier.measurement = replace(dossier.measurement, sustained=sustained, three_fp16_gemms=own_ceiling)

    def _ceiling_of_splitting(self, worker: WorkerId, case: Case) -> Sustained | None:
        """Times three fp16 products in cuBLAS, for a call on a GPU that has one product, in fp32."""
        has_one_product = not case.backward and (not case.outline or len(case.outline.gemms) == 1)
        if not case.on_gpu or case.half_type or not has_one_product:
            return None
        gemm = case.shape.gemm
        if gemm not in self._three_fp16_gemms:
            self._three_fp16_gemms[gemm] = self.pool.call(worker, remote.timing.time_three_fp16_gemms, case)
        return self._three_fp16_gemms[gemm]

    def _add_footprints(self, worker: WorkerId, case: Case, dossiers: Sequence[Dossier]) -> None:
        """Profiles the variants that have a timing. The worker must time nothing afterwards."""
        fastest_ms = {one.variant: min(one.measurement.samples_ms) for one in dossiers if one.measurement}
        if not (fastest_ms and self.config.trace):
            return
        variants = list(fastest_ms)
        calls = [QUICK_CALLS if ms < QUICK_MS else 1 for ms in fastest_ms.values()]
        first = variants[0]
        file = self.folder.trace_of(case.workload.name, case.shape, first.name).absolute() if self.folder else None
        if isinstance(first, CandidateVariant):
            is_very_slow = dossiers[0].is_very_slow
            task = partial(remote.tracing.trace_candidate, case, first, calls[0], file, is_very_slow=is_very_slow)
        else:
            task = partial(remote.tracing.trace, case, variants, calls, file)
        try:
            with nullcontext() if case.on_gpu else self.pool.quiet():  # a busy host does not slow a GPU's kernels
                footprints = self.pool.call(worker, task)
        except Failure as failure:
            _remark_on(dossiers, remarks.NotTraced(failure.ending))
            return
        for dossier in dossiers:
            dossier.footprint = footprints.get(dossier.variant.name)


def _record(dossier: Dossier, outcome: Outcome) -> None:
    if isinstance(outcome, Measurement):
        dossier.measurement = outcome
    else:
        dossier.findings.append(outcome)


def _remark_on(dossiers: Sequence[Dossier], remark: remarks.Remark) -> None:
    for dossier in dossiers:
        if dossier.measurement:
            dossier.measurement = dossier.measurement.with_remark(remark)
