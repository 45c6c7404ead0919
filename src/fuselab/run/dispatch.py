"""Takes workloads with candidates through their builds and on to the devices, each as soon as it can go."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fuselab.plan import memory
from fuselab.plan.cases import CasePlan
from fuselab.run import texts
from fuselab.run.builder import Build, Builder
from fuselab.run.progress import Progress
from fuselab.spec.cases import Case
from fuselab.verdicts.endings import Ending

Baselines = Sequence[bool]  # for each case of a part: False if its baseline has been found not to be correct
LOOK_EVERY_S = 1.0  # a build that is cancelled wakes nobody


class Part(NamedTuple):
    """Those of one workload's rows that can be measured now."""

    plans: list[CasePlan]
    failures: Mapping[str, Ending]  # of building ahead, by variant
    is_last: bool  # of its workload
    holds_truths: bool = False  # for the next part, whatever their size


def _names_in(plans: Iterable[CasePlan]) -> set[str]:
    return {variant.name for planned in plans for variant in planned.variants}


@dataclass(eq=False)
class _Pending:
    """A workload whose rows are not all measured or under way."""

    plans: list[CasePlan]
    builds: dict[str, Build]  # of the variants in those plans, by name
    parts: list[Future[Baselines]] = field(default_factory=list)  # so far. The first has the baseline's rows

    @property
    def names(self) -> set[str]:
        return _names_in(self.plans)

    @property
    def unbuilt(self) -> set[str]:
        return {name for name, build in self.builds.items() if not build.done()}

    @property
    def bytes_of_truths(self) -> int:
        return sum(memory.bytes_of_truths(planned.case) for planned in self.plans)

    def take_part(self) -> Part:
        """Splits off the rows whose variants are built."""
        if self.parts:  # the candidates must not be blamed for a fault of eager's
            pairs = zip(self.plans, self.parts[0].result(), strict=True)
            self.plans = [planned if holds else replace(planned, baseline=None) for planned, holds in pairs]
        unbuilt = self.unbuilt
        now, later = [], []
        for planned in self.plans:
            now.append(replace(planned, variants=tuple(one for one in planned.variants if one.name not in unbuilt)))
            later.append(
                replace(planned, variants=tuple(one for one in planned.variants if one.name in unbuilt), ended=())
            )
        endings = {name: self.builds.pop(name).result() for name in self.builds.keys() - unbuilt}
        self.plans = later
        return Part(now, {name: ending for name, ending in endings.items() if ending}, is_last=not unbuilt)


@dataclass(kw_only=True)
class Dispatcher:
    """Runs the workloads of one call."""

    builder: Builder
    measure: Callable[[Part], Baselines]  # takes a part to its rows
    progress: Progress
    lanes: int  # threads that call it
    ahead: int  # variants that are built, or wait, at a time
    kept_bytes: float  # of truths, from one part of a workload to the next
    has_truths: Callable[[Case], bool]  # True if they are still kept
    holds_a_large_one: bool  # the truths of one workload may be kept beyond that, until it has all its rows
    _large: _Pending | None = None  # the latest such one
    _pending: list[_Pending] = field(default_factory=list)
    _running: set[Future[Baselines]] = field(default_factory=set)

    def _take_in(self, waiting: deque[list[CasePlan]], *, has_company: bool) -> None:
        """Reads further workloads' attempts, and starts their builds."""
        taken: list[list[CasePlan]] = []
        variants = sum(len(one.names) for one in self._pending)
        while waiting and (len(self._pending) + len(taken) < 2 or variants < self.ahead):
            taken.append(list(map(texts.with_texts, waiting.popleft())))
            variants += len(_names_in(taken[-1]))
        self._pending += map(_Pending, taken, self.builder.start(taken, has_company=has_company))

    def _is_large(self, one: _Pending) -> bool:
        """True if its truths are over the limit on those that are kept."""
        return one.bytes_of_truths > self.kept_bytes

    def _is_free(self, one: _Pending) -> bool:
        """True unless its next part must wait for its first, or as a large one for any other large one."""
        if not (self.holds_a_large_one and self._large and self._is_large(one)):
            return self._running.isdisjoint(one.parts[:1])
        return self._running.isdisjoint(self._large.parts) and (one is self._large or self._large not in self._pending)

    def _may_go_in_part(self, one: _Pending) -> bool:
        """True if it has something to measure, and its truths are likely to last until its next part."""
        if not one.names - one.unbuilt:
            return False
        if one.parts:
            return all(self.has_truths(planned.case) for planned in one.plans)
        return self.holds_a_large_one or not self._is_large(one)

    def _next(self) -> _Pending | None:
        """Chooses a workload that is wholly built, or else one that is built in part. A large one goes first.

        The large ones go one at a time, so that the disk holds the truths of only one.
        """
        if len(self._running) >= self.lanes:
            return None
        free = list(filter(self._is_free, self._pending))
        ready = [one for one in free if not one.unbuilt] or list(filter(self._may_go_in_part, free))
        return max(ready, key=lambda one: max(one.bytes_of_truths, self.kept_bytes), default=None)

    def _start(self, chosen: _Pending, threads: ThreadPoolExecutor) -> None:
        """Has what is built of a workload measured."""
        is_large = self._is_large(chosen)
        part = chosen.take_part()
        if is_large and self.holds_a_large_one:
            self._large = chosen
            part = part._replace(holds_truths=not part.is_last)
        chosen.parts.append(threads.submit(self.measure, part))
        self._running.add(chosen.parts[-1])
        if part.is_last:
            self._pending.remove(chosen)

    def _wait(self, building: Sequence[Build]) -> None:
        """Waits until a build or a part ends, and raises what a part has raised."""
        if not self._running:
            self.progress.say(f"building {len(building)} more")
        futures: list[Future[Any]] = [*building, *self._running]
        for future in wait(futures, LOOK_EVERY_S, return_when=FIRST_COMPLETED).done & self._running:
            self._running.remove(future)
            future.result()

    def run(self, cases: Iterable[CasePlan], cancel: Callable[[], None]) -> None:
        """Measures the cases, of which each workload's must be together. On an exception it calls `cancel`."""
        waiting = deque(list(own) for _, own in itertools.groupby(cases, lambda planned: planned.case.workload.name))
        has_company = len(waiting) > 1
        with ThreadPoolExecutor(self.lanes) as threads:
            try:
                while waiting or self._pending or self._running:
                    self._take_in(waiting, has_company=has_company)
                    # Listed before the choice, so that a build which ends in between is not waited for in vain.
                    building = [build for one in self._pending for build in one.builds.values() if not build.done()]
                    if chosen := self._next():
                        self._start(chosen, threads)
                    else:
                        self._wait(building)
            except BaseException:
                cancel()  # or leaving the executor would wait for the workers to finish
                self._drop_builds()
                raise

    def _drop_builds(self) -> None:
        """Cancels the candidates' builds that have not begun. fuselab's own may serve other calls too."""
        for one in self._pending:
            candidates = {variant.name for variant in one.plans[0].variants if variant.family == "candidate"}
            for name in candidates & one.builds.keys():
                one.builds[name].cancel()
