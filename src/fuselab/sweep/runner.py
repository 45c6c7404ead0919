"""Takes one case of a plan through truth, verdict, timing and trace, and yields each row as it is finished."""

import contextlib
import functools
import re
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fuselab.judge import Truth, why_unjudgeable
from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Failure
from fuselab.spec.config import Config
from fuselab.spec.workloads import Case
from fuselab.store.folder import SweepFolder
from fuselab.store.records import Machine, Row, Timing, Verdict
from fuselab.sweep.check_plan import skipped_if_it_needs_a_gpu
from fuselab.sweep.plan import CasePlan, probe_of
from fuselab.sweep.prepare import jobs_for, judge_of
from fuselab.sweep.timer import Timer, in_brackets, noted
from fuselab.tasks import remote
from fuselab.variants import CandidateVariant, Variant
from fuselab.variants.facts import notes_of, work_of

PROBED_FLOPS = 5e9  # under this, even a naive GEMM is quick enough just to run
RAN = ("correct", "wrong", "crashed", "invalid", "unjudged")  # KernelBench's test may yet pass a candidate with these
Truths = tuple[list[Truth] | Verdict, list[str]]


class Judged(NamedTuple):
    verdict: Verdict
    own_kernel: bool | None = None  # of a correct candidate that will not be timed


def suggests_a_bad_access(verdict: Verdict) -> bool:
    crashed = verdict.status == "crashed" and re.search(r"CUDA( error|\])", verdict.cause)  # the second is Triton's
    return bool(crashed) or "out_of_bounds" in verdict.cause_kind


@dataclass(frozen=True)
class Runner:
    pool: Pool
    config: Config
    machine: Machine
    folder: SweepFolder
    say: Callable[[str], None]
    failed_builds: Mapping[str, Verdict] = field(default_factory=dict)  # by variant, from `prepare`
    alone: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext  # held while anything is timed
    kept: dict[Case, Truths] | None = None  # where cases come again with new candidates, their truths stay on disk
    timer: Timer | None = None  # and so does what it knows of eager

    @functools.cached_property
    def _timer(self) -> Timer:
        return self.timer or Timer(self.pool, self.config, self.folder, self.say, self.alone)

    def run(self, planned: CasePlan, last: bool = False) -> Generator[Row]:
        """After the `last` case nothing is timed."""
        unbuilt = {name: verdict for name, verdict in self.failed_builds.items() if verdict.status != "timeout"}
        case = planned.case
        yield from (self._row(case, variant, verdict) for variant, verdict in planned.decided)
        yield from (self._row(case, v, unbuilt[v.name]) for v in planned.variants if v.name in unbuilt)
        if built := [variant for variant in planned.variants if variant.name not in unbuilt]:
            with tempfile.TemporaryDirectory(dir=self.pool.scratch) as folder:
                yield from self._measure(planned, built, Path(folder), last)

    def _row(self, case: Case, variant: Variant, verdict: Verdict) -> Row:
        return Row(
            workload=case.workload.name,
            shape=case.shape,
            variant=variant.name,
            family=variant.family,
            precision=variant.precision,
            device=case.device,
            verdict=noted(
                skipped_if_it_needs_a_gpu(variant, verdict, self.machine),
                *(notes_of(variant, case) if verdict.checks else ()),
            ),
            work=work_of(variant, case),
        )

    def _measure(self, planned: CasePlan, variants: Sequence[Variant], folder: Path, last: bool) -> Iterator[Row]:
        case, where = planned.case, f"{planned.case.workload.name} {planned.case.shape}"
        self.say(f"{where}: truth")
        known = {} if self.kept is None else self.kept
        if case not in known:
            folder = folder if self.kept is None else Path(tempfile.mkdtemp(dir=self.pool.scratch))
            known[case] = self._truths(case, [*variants, *filter(None, [planned.baseline])], folder)
        truths, notes = known[case]
        if isinstance(truths, Verdict):
            ask = functools.partial(self._with_kernelbench, case, truths)
            with contextlib.closing(self.pool.each(ask, variants, jobs_for(case, self.machine))) as results:
                yield from (self._row(case, variant, verdict) for variant, verdict in results)
            return

        self.say(f"{where}: judging")
        verdicts = {}
        for variant, (verdict, own_kernel) in self._verdicts(case, variants, truths):
            verdict = noted(verdict, *notes) if verdict.checks else verdict
            if verdict.status == "correct" and variant.family != "faulty" and self.config.timed:
                verdicts[variant.name] = verdict
            else:
                yield self._row(case, variant, verdict).model_copy(update={"own_kernel": own_kernel})

        if not verdicts:
            return
        correct = [variant for variant in variants if variant.name in verdicts]
        baseline = None if planned.baseline in variants and planned.baseline not in correct else planned.baseline
        for variant, outcome, footprint in self._timer.run(case, correct, baseline, truths, last):
            verdict = verdicts[variant.name]
            if isinstance(outcome, Timing):
                measured = {"timing": outcome, "footprint": footprint, "own_kernel": self._own_kernel(case, variant)}
                yield self._row(case, variant, verdict).model_copy(update=measured)
            else:
                overruled = outcome.model_dump(include={"status", "cause", "cause_kind", "machine_fault", "detail"})
                yield self._row(case, variant, verdict.model_copy(update=overruled))

    def _truths(self, case: Case, variants: Sequence[Variant], folder: Path) -> Truths:
        """The truths, and a note for each input that the model cannot take. It must take the first, the timed one."""
        precisions = sorted({variant.precision for variant in variants})
        truths: list[Truth] = []
        notes = []
        try:
            for trial in self.pool.call("truth", remote.judging.list_trials, case):
                try:
                    first = truths[0] if truths else None
                    truth = self.pool.call("truth", remote.judging.find_truth, case, trial, precisions, folder, first)
                    truths.append(truth)
                except Failure as failure:
                    if not truths:
                        raise
                    notes.append(f"The {trial.name} input was dropped, since it has no truth {in_brackets(failure)}.")
        except Failure as failure:
            cause = f"The float64 truth could not be computed {in_brackets(failure)}."
            return failure.verdict.model_copy(update={"status": "unjudged", "cause": cause}), []
        if case.has_candidates and (reason := why_unjudgeable(truths)):
            return Verdict(status="unjudged", cause=reason, cause_kind="reference"), []
        return truths, notes

    def _verdicts(
        self, case: Case, variants: Sequence[Variant], truths: Sequence[Truth]
    ) -> Iterator[tuple[Variant, Judged]]:
        """Each variant has a process of its own. After a time-out or a lack of memory, it is judged again alone."""
        jobs, together, alone = jobs_for(case, self.machine), [], []
        for variant in variants:
            if verdict := self._too_slow(case, variant):
                yield variant, Judged(verdict)
            elif variant.autotunes or variant.name in self.failed_builds:
                alone.append(variant)
            else:
                together.append(variant)

        def judge(variant: Variant) -> Judged:
            verdict, own_kernel = self._judge(case, truths, variant), None
            if variant.family == "candidate" and not self.config.timed:
                own_kernel = self._own_kernel(case, variant) if verdict.status == "correct" else None
                self.pool.retire(judge_of(variant))
            verdict = self._sanitized(case, truths, variant, verdict)
            return Judged(self._with_kernelbench(case, verdict, variant), own_kernel)

        with contextlib.closing(self.pool.each(judge, together, jobs)) as results:
            for variant, judged in results:
                if jobs > 1 and (judged.verdict.status in ("timeout", "out_of_memory") or judged.verdict.machine_fault):
                    alone.append(variant)
                else:
                    yield variant, judged
        yield from ((variant, judge(variant)) for variant in alone)

    def _own_kernel(self, case: Case, variant: Variant) -> bool | None:
        """Whether a candidate runs a kernel of its own. It is its worker's last task, since it may use the profiler."""
        if not isinstance(variant, CandidateVariant):
            return None
        try:
            return self.pool.call(judge_of(variant), remote.timing.runs_own_kernel, case, variant, self.config.trace)
        except Failure:
            return None

    def _sanitized(self, case: Case, truths: Sequence[Truth], variant: Variant, verdict: Verdict) -> Verdict:
        """Adds the line at which a candidate's kernel made a bad access."""
        if not (isinstance(variant, CandidateVariant) and case.device != "cpu" and suggests_a_bad_access(verdict)):
            return verdict
        worker, trials = f"sanitizer {variant.name}/", [truth.trial for truth in truths]
        try:
            return self.pool.call(
                worker, remote.sanitizing.locate, case, variant, trials, verdict, self.config.timeout_s
            )
        except Failure as failure:
            why = "it took longer than timeout_s" if "TimeoutExpired" in str(failure) else "it failed"
            return noted(verdict, f"compute-sanitizer found no place, because {why}.")
        finally:
            self.pool.retire(worker)

    def _with_kernelbench(self, case: Case, verdict: Verdict, variant: Variant) -> Verdict:
        """Adds KernelBench's verdict. Its test differs from ours, so a candidate that crashed here may pass there."""
        status, worker = (
            skipped_if_it_needs_a_gpu(variant, verdict, self.machine).status,
            f"kernelbench {variant.name}/",
        )
        if not isinstance(variant, CandidateVariant) or status not in RAN or verdict.machine_fault:
            return verdict
        try:
            passes: bool | None = self.pool.call(worker, remote.kernelbench.passes, case, variant)
        except Failure as failure:
            needs_a_gpu = skipped_if_it_needs_a_gpu(variant, failure.verdict, self.machine).status == "skipped"
            passes = None if needs_a_gpu or failure.verdict.machine_fault else False
        self.pool.retire(worker)
        return verdict.model_copy(update={"passes_allclose": passes})

    def _too_slow(self, case: Case, variant: Variant) -> Verdict | None:
        if variant.family != "manual_gemm":
            return None
        case, variant = probe_of(case, variant)
        if case.shape.flops < PROBED_FLOPS:
            return None
        limit = self.config.timing.max_call_s
        try:
            seconds = self.pool.call(judge_of(variant), remote.timing.projected_call_s, case, variant, limit)
        except Failure as failure:
            return failure.verdict
        if seconds is None:
            return None
        cause = f"A call would take about {seconds:.2g} s; raise timing.max_call_s={limit:g}."
        return Verdict(status="skipped", cause=cause)

    def _judge(self, case: Case, truths: Sequence[Truth], variant: Variant) -> Verdict:
        try:
            verdict, wrong = self.pool.call(judge_of(variant), remote.judging.judge, case, variant, truths)
        except Failure as failure:
            return failure.verdict
        damaged = verdict.status != "correct" and variant.family != "faulty"  # an unknown fault may have done that
        if damaged:
            self.pool.retire(judge_of(variant))
        if not wrong:
            return verdict
        try:
            return self.pool.call("diagnosis", remote.judging.diagnose, case, variant, verdict, wrong, truths)
        except Failure as failure:
            ambiguous = {"status": "unjudged", "cause": wrong.ambiguity, "cause_kind": "mapping"}
            note = f"The search for the cause failed {in_brackets(failure)}."
            return noted(verdict.model_copy(update=ambiguous) if wrong.ambiguity else verdict, note)
        finally:
            wrong.discard()
