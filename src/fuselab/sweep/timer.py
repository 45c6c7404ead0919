"""Times and traces the variants that were judged correct in one case."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TypeVar

from fuselab.judge import Truth
from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Failure
from fuselab.spec.config import Config
from fuselab.spec.workloads import Case
from fuselab.store.folder import SweepFolder
from fuselab.store.records import Ceilings, Footprint, Timing, Verdict
from fuselab.sweep import plausibility
from fuselab.sweep.prepare import judge_of
from fuselab.tasks import remote
from fuselab.variants import Variant

QUICK_MS = 20  # a call this short is traced several times, and the median kept
ATTEMPTS = 3  # at a timing that is disturbed
SLOW_MS = 100  # a timing with such a call is not made again
BUSY_MACHINE = "FUSELAB_BUSY_MACHINE"  # if this is set, no timing is made again or marked for other programs' load
R = TypeVar("R", Timing, Verdict)


def noted(record: R, *notes: str) -> R:
    return record.model_copy(update={"notes": (*record.notes, *notes)})


def in_brackets(failure: Failure) -> str:
    return f"({failure.verdict.cause.rstrip('.')})"


@dataclass(frozen=True)
class Timer:
    pool: Pool
    config: Config
    folder: SweepFolder
    say: Callable[[str], None]
    alone: Callable[[], AbstractContextManager[object]]  # held while anything is timed
    # By case, eager's latest timing in a process that no candidate has run in.
    untouched: dict[Case, Timing] = field(default_factory=dict)
    ceilings: dict[str, Ceilings | None] = field(default_factory=dict)  # by device, measured when first needed

    def run(
        self, case: Case, variants: Sequence[Variant], baseline: Variant | None, truths: Sequence[Truth], last: bool
    ) -> Iterator[tuple[Variant, Timing | Verdict, Footprint | None]]:
        """A verdict in place of a timing overrules the one before. After the `last` case nothing is timed.

        A candidate's worker lives until its result has been taken.
        """
        where = f"{case.workload.name} {case.shape}"
        # Our own variants share a process. A candidate keeps to the one that judged it.
        own = [variant for variant in variants if variant.family != "candidate"]
        groups = [("timing", "timing" if last and case.has_candidates else "trace", own)]
        groups += [(judge_of(variant), judge_of(variant), [variant]) for variant in variants if variant not in own]
        for timer, tracer, group in groups:
            with self.alone():
                self.say(f"{where}: timing")
                outcomes = self._time_undisturbed(timer, case, group, baseline, truths)
                if baseline and case.has_candidates:
                    outcomes = {v.name: self._vetted(case, v, outcomes[v.name], baseline, truths) for v in group}
                timed = [(v, outcome) for v in group if isinstance(outcome := outcomes[v.name], Timing)]
                outcomes |= self._under_sustained_load(timer, case, timed)
                self.say(f"{where}: tracing")
                footprints, notes = self._trace(tracer, case, timed)
            for variant in group:
                if isinstance(outcome := outcomes[variant.name], Timing):
                    yield variant, noted(outcome, *notes), footprints.get(variant.name)
                else:
                    baseline = None if variant == baseline else baseline  # or others would be blamed for its fault
                    yield variant, outcome, None
            if tracer == timer:
                self.pool.retire(timer)

    def _time_undisturbed(
        self, worker: str, case: Case, variants: Sequence[Variant], baseline: Variant | None, truths: Sequence[Truth]
    ) -> dict[str, Timing | Verdict]:
        """Other programs' load may pass, so a disturbed timing is made again. The last one keeps its mark."""
        for _ in range(ATTEMPTS):
            outcomes = self._time(worker, case, variants, baseline, truths)
            timings = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Timing)}
            if os.environ.get(BUSY_MACHINE):
                return outcomes | {name: t.model_copy(update={"disturbed": ""}) for name, t in timings.items()}
            slow = any(min(timing.samples_ms) > SLOW_MS for timing in timings.values())
            if slow or len(timings) < len(outcomes) or not any(timing.disturbed for timing in timings.values()):
                break
        return outcomes

    def _vetted(
        self, case: Case, variant: Variant, outcome: Timing | Verdict, baseline: Variant, truths: Sequence[Truth]
    ) -> Timing | Verdict:
        if isinstance(outcome, Timing) and variant == baseline:
            self.untouched[case] = outcome
        if isinstance(outcome, Verdict) or variant.family != "candidate":
            return outcome
        outcome = self._against_untouched(case, variant, outcome, baseline, truths)
        return self._against_floor(case, outcome, truths[0]) if isinstance(outcome, Timing) else outcome

    def _against_untouched(
        self, case: Case, variant: Variant, timing: Timing, baseline: Variant, truths: Sequence[Truth]
    ) -> Timing | Verdict:
        """If the eager in a candidate's process is slower than an untouched one, the two are timed by turns.

        The machine's speed changes too, so the candidate is taken to be the cause only if that holds every time.
        """
        earlier = self.untouched.get(case)
        if timing.disturbed or (earlier and not earlier.disturbed and not plausibility.slowed(timing, earlier, case)):
            return timing
        for turn in range(1, ATTEMPTS + 1):
            fresh = self._time_undisturbed("baseline", case, [baseline], baseline, truths)[baseline.name]
            if isinstance(fresh, Verdict):
                return noted(timing, f"Its eager could not be held against an untouched one. {fresh.cause}")
            self.untouched[case] = fresh
            if not plausibility.slowed(timing, fresh, case):
                break
            if turn == ATTEMPTS or min(timing.samples_ms) > max(SLOW_MS, 2 * max(timing.baseline_ms)):
                return plausibility.with_baseline(timing, fresh)
            again = self._time_undisturbed(judge_of(variant), case, [variant], baseline, truths)[variant.name]
            if isinstance(again, Verdict) or again.disturbed:
                return again
            if not plausibility.slowed(timing := again, fresh, case):
                break
        if earlier and not os.environ.get(BUSY_MACHINE) and (drift := plausibility.drift(timing, earlier, case)):
            self.untouched[case] = earlier  # or the slow state would become the standard
            return timing.model_copy(update={"disturbed": drift})
        return timing

    def _against_floor(self, case: Case, timing: Timing, truth: Truth) -> Timing:
        if not plausibility.may_be_under_floor(timing):
            return timing
        if case.device not in self.ceilings:
            try:
                self.ceilings[case.device] = self.pool.call("baseline", remote.timing.measure_ceilings, case, False)
            except Failure:
                self.ceilings[case.device] = None
        ceilings = self.ceilings[case.device]
        note = plausibility.under_floor(timing, truth, ceilings, case) if ceilings else None
        return noted(timing, note) if note else timing

    def _time(
        self, worker: str, case: Case, variants: Sequence[Variant], baseline: Variant | None, truths: Sequence[Truth]
    ) -> dict[str, Timing | Verdict]:
        """After any trouble each is timed alone: the variant that crashed need not be the one that did the damage."""
        if not variants:
            return {}
        timed = [*variants, *([baseline] if baseline and baseline not in variants else [])]
        try:
            results = self.pool.call(worker, remote.timing.time, case, timed, truths, self.config.timing)
        except Failure as failure:
            if len(variants) == 1:
                return {variants[0].name: failure.verdict}
            trouble = f"{failure.verdict.status} in {failure.culprit or 'the harness'}"
        else:
            faults = {name: fault for name, fault in results.items() if isinstance(fault, Verdict)}
            if not faults:
                return {name: timing for name, timing in results.items() if isinstance(timing, Timing)}
            self.pool.retire(worker)
            if len(variants) == 1:
                cause, name = "It corrupts the eager baseline that is timed beside it.", variants[0].name
                return {name: faults.get(name) or Verdict(status="wrong", cause=cause, cause_kind="tampering")}
            trouble = f"a wrong result from {next(iter(faults))}"

        outcomes = {}
        for variant in variants:
            outcome = self._time(worker, case, [variant], None, truths)[variant.name]
            self.pool.retire(worker)
            note = f"Timed alone, because timing all variants together ended with {trouble}."
            outcomes[variant.name] = noted(outcome, note) if isinstance(outcome, Timing) else outcome
        return outcomes

    def _under_sustained_load(
        self, worker: str, case: Case, timed: Sequence[tuple[Variant, Timing]]
    ) -> dict[str, Timing]:
        """The timings that gain a sustained figure: in a sweep, those of the baselines and the tuned variants."""
        chosen = {variant: timing for variant, timing in timed if variant.family in ("baseline", "tuned")}
        if case.has_candidates or not (chosen and case.shape.flops and case.shape.gemm in self.config.sustained_shapes):
            return {}
        self.say(f"{case.workload.name} {case.shape}: timing under sustained load")
        try:
            found = self.pool.call(worker, remote.sustained.time, case, list(chosen))
        except Failure as failure:
            note = f"The timing under sustained load failed {in_brackets(failure)}."
            return {variant.name: noted(timing, note) for variant, timing in chosen.items()}
        return {variant.name: timing.model_copy(update=found[variant.name]) for variant, timing in chosen.items()}

    def _trace(
        self, worker: str, case: Case, timed: Sequence[tuple[Variant, Timing]]
    ) -> tuple[dict[str, Footprint], list[str]]:
        """Never in a worker that will time again: a profiler that has been attached slows every later launch."""
        if not (timed and self.config.trace):
            return {}, []
        variants = [variant for variant, _ in timed]
        calls = [3 if min(timing.samples_ms) < QUICK_MS else 1 for _, timing in timed]
        file = self.folder.trace_of(case.workload.name, case.shape, variants[0].name).absolute()
        try:
            return self.pool.call(worker, remote.timing.trace, case, variants, calls, file), []
        except Failure as failure:
            return {}, [f"There is no peak memory, because the profiled run failed {in_brackets(failure)}."]
