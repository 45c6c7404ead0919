"""Takes one cell of a plan through truth, verdict, timing and trace, and yields each row as it is finished."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path

from fuselab.config import Config
from fuselab.judge import Truth
from fuselab.plan import Cell
from fuselab.prepare import jobs_for, judge_of
from fuselab.records import Footprint, Machine, Row, SweepFolder, Timing, Verdict
from fuselab.variants import Variant
from fuselab.variants.facts import work_of
from fuselab.workers.pool import Pool
from fuselab.workers.process import Failure
from fuselab.workloads import Case

QUICK_MS = 20  # a call this short is traced several times, and the median kept
PROBED_FLOPS = 5e9  # under this, even a naive GEMM is quick enough just to run


def _row(case: Case, variant: Variant, verdict: Verdict, timing: Timing | None = None) -> Row:
    return Row(
        workload=case.workload.name,
        shape=case.shape,
        variant=variant.name,
        family=variant.family,
        precision=variant.precision,
        verdict=verdict,
        work=work_of(variant, case),
        timing=timing,
    )


class Runner:
    def __init__(
        self, pool: Pool, config: Config, machine: Machine, folder: SweepFolder, say: Callable[[str], None]
    ) -> None:
        self.pool, self.config, self.machine, self.folder, self.say = pool, config, machine, folder, say

    def run(self, cell: Cell, unbuilt: Mapping[str | None, Verdict]) -> Generator[Row]:
        """`unbuilt` has the verdict for the variants of each library that failed to build."""
        case = cell.case
        yield from (_row(case, variant, Verdict(status="skipped", cause=why)) for variant, why in cell.skipped)
        yield from (_row(case, v, unbuilt[v.library]) for v in cell.variants if v.library in unbuilt)
        if built := [variant for variant in cell.variants if variant.library not in unbuilt]:
            with tempfile.TemporaryDirectory(dir=self.pool.scratch) as folder:
                yield from self._measure(case, built, Path(folder))

    def _measure(self, case: Case, variants: Sequence[Variant], folder: Path) -> Iterator[Row]:
        where = f"{case.workload.name} {case.shape}"
        self.say(f"{where}: truth")
        try:
            truths = self.pool.call("truth", "find_truth", case, sorted({v.precision for v in variants}), folder)
        except Failure as failure:
            cause = f"The float64 truth could not be computed ({failure.verdict.cause.rstrip('.')})."
            verdict = failure.verdict.model_copy(update={"status": "unjudged", "cause": cause})
            yield from (_row(case, variant, verdict) for variant in variants)
            return

        self.say(f"{where}: judging")
        verdicts = {}
        for variant, verdict in self._verdicts(case, variants, truths):
            if verdict.status == "correct" and variant.family != "faulty":
                verdicts[variant.name] = verdict
            else:
                yield _row(case, variant, verdict)

        self.say(f"{where}: timing")
        outcomes = self._time(case, [variant for variant in variants if variant.name in verdicts], truths)
        timed = [(v, outcome) for v in variants if isinstance(outcome := outcomes.get(v.name), Timing)]
        self.say(f"{where}: tracing")
        footprints, notes = self._trace(case, timed)
        for variant in variants:
            match outcomes.get(variant.name):
                case Timing() as timing:
                    row = _row(case, variant, verdicts[variant.name], _noted(timing, *notes))
                    yield row.model_copy(update={"footprint": footprints.get(variant.name)})
                case Verdict() as late:
                    yield _row(case, variant, late.model_copy(update={"checks": verdicts[variant.name].checks}))

    def _verdicts(
        self, case: Case, variants: Sequence[Variant], truths: Sequence[Truth]
    ) -> Iterator[tuple[Variant, Verdict]]:
        """Each variant has a process of its own. Whatever depends on a time, or on free memory, is settled alone."""
        jobs, together, alone = jobs_for(case, self.machine), [], []
        for variant in variants:
            if verdict := self._too_slow(case, variant):
                yield variant, verdict
            elif variant.autotunes:
                alone.append(variant)
            else:
                together.append(variant)
        judge = functools.partial(self._judge, case, truths)
        with contextlib.closing(self.pool.each(judge, together, jobs)) as results:
            for variant, verdict in results:
                if jobs > 1 and verdict.status in ("timeout", "out_of_memory"):
                    alone.append(variant)
                else:
                    yield variant, verdict
        yield from ((variant, judge(variant)) for variant in alone)

    def _too_slow(self, case: Case, variant: Variant) -> Verdict | None:
        if variant.family != "manual_gemm" or case.shape.flops < PROBED_FLOPS:
            return None
        limit = self.config.timing.max_call_s
        try:
            seconds = self.pool.call(judge_of(variant), "project", case, variant, limit)
        except Failure as failure:
            return failure.verdict
        if seconds is None:
            return None
        return Verdict(
            status="skipped", cause=f"A call would take about {seconds:.2g} s; raise timing.max_call_s={limit:g}."
        )

    def _judge(self, case: Case, truths: Sequence[Truth], variant: Variant) -> Verdict:
        try:
            verdict: Verdict = self.pool.call(judge_of(variant), "judge", case, variant, truths)
        except Failure as failure:
            return failure.verdict
        if verdict.status == "wrong" and variant.family != "faulty":  # an unknown fault may have damaged its process
            self.pool.retire(judge_of(variant))
        return verdict

    def _time(self, case: Case, variants: Sequence[Variant], truths: Sequence[Truth]) -> dict[str, Timing | Verdict]:
        """After any trouble each is timed alone: the variant that crashed need not be the one that did the damage."""
        if not variants:
            return {}
        try:
            results = self.pool.call("timing", "time", case, variants, truths, self.config.timing)
        except Failure as failure:
            if len(variants) == 1:
                return {variants[0].name: failure.verdict}
            trouble = f"{failure.verdict.status} in {failure.culprit or 'the harness'}"
        else:
            faults = {name: fault for name, fault in results.items() if isinstance(fault, str)}
            if not faults:
                return dict(results)
            self.pool.retire("timing")
            if len(variants) == 1:
                return {name: Verdict(status="wrong", cause=f"After timing {fault}.") for name, fault in faults.items()}
            trouble = f"a wrong result from {next(iter(faults))}"

        outcomes = {}
        for variant in variants:
            outcome = self._time(case, [variant], truths)[variant.name]
            self.pool.retire("timing")
            note = f"Timed alone, because timing all variants together ended with {trouble}."
            outcomes[variant.name] = _noted(outcome, note) if isinstance(outcome, Timing) else outcome
        return outcomes

    def _trace(self, case: Case, timed: Sequence[tuple[Variant, Timing]]) -> tuple[dict[str, Footprint], list[str]]:
        """In a worker of its own, because a profiler that has once been attached slows every later launch."""
        if not (timed and self.config.trace):
            return {}, []
        calls = [3 if min(timing.samples_ms) < QUICK_MS else 1 for _, timing in timed]
        file = self.folder.trace_of(case.workload.name, case.shape).absolute()
        try:
            return self.pool.call("trace", "trace", case, [variant for variant, _ in timed], calls, file), []
        except Failure as failure:
            return {}, [
                f"There is no peak memory, because the profiled run failed ({failure.verdict.cause.rstrip('.')})."
            ]


def _noted(timing: Timing, *notes: str) -> Timing:
    return timing.model_copy(update={"notes": (*timing.notes, *notes)})
