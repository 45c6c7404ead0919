"""Takes workloads with candidates through their builds and on to the devices, each as soon as it can go."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fuselab.plan.cases import CasePlan
from fuselab.run import texts
from fuselab.run.builder import Build, Builder
from fuselab.run.progress import Progress
from fuselab.verdicts.endings import Ending


class Part(NamedTuple):
    """Those of one workload's rows that can be measured now."""

    plans: list[CasePlan]
    failures: Mapping[str, Ending]  # of building ahead, by variant
    is_last: bool  # of its workload


@dataclass
class _Pending:
    """A workload whose rows are not all measured or under way."""

    plans: list[CasePlan]
    builds: dict[str, Build]  # of the variants in those plans, by name
    running: Future[bool] | None = None  # its latest part

    @property
    def names(self) -> set[str]:
        return {variant.name for planned in self.plans for variant in planned.variants}

    @property
    def unbuilt(self) -> set[str]:
        return {name for name, build in self.builds.items() if not build.done()}

    def take_part(self) -> Part:
        """Splits off the rows whose variants are built."""
        if self.running and not self.running.result():  # or the candidates would be blamed for eager's fault
            self.plans = [replace(planned, baseline=None) for planned in self.plans]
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


class Dispatcher:
    """Runs the workloads of one call.

    `measure` takes a part to its rows, in one of `lanes` threads, and returns False if the baseline was not correct.
    `ahead` variants are built, or wait, at a time.
    """

    def __init__(self, builder: Builder, measure: Callable[[Part], bool], progress: Progress, lanes: int, ahead: int):
        self._builder = builder
        self._measure = measure
        self._progress = progress
        self._lanes = lanes
        self._ahead = ahead
        self._pending: list[_Pending] = []
        self._running: set[Future[bool]] = set()

    def _take_in(self, waiting: deque[list[CasePlan]], *, has_company: bool) -> None:
        """Reads further workloads' attempts, and starts their builds."""
        while waiting and (len(self._pending) < 2 or sum(len(one.names) for one in self._pending) < self._ahead):
            plans = list(map(texts.with_texts, waiting.popleft()))
            self._pending.append(_Pending(plans, self._builder.start(plans, has_company=has_company)))

    def _next(self) -> _Pending | None:
        """Chooses a workload that is wholly built. Rather than leave the device idle, it takes one that is in part."""
        free = [one for one in self._pending if one.running not in self._running]
        whole = (one for one in free if not one.unbuilt)
        in_part = (one for one in free if one.names - one.unbuilt and not self._running)
        return next(itertools.chain(whole, in_part), None) if len(self._running) < self._lanes else None

    def _wait(self, building: Sequence[Build]) -> None:
        """Waits until a build or a part ends, and raises what a part has raised."""
        if not self._running:
            self._progress.say(f"building {len(building)} more")
        futures: list[Future[Any]] = [*building, *self._running]
        for future in wait(futures, return_when=FIRST_COMPLETED).done & self._running:
            self._running.remove(future)
            future.result()

    def run(self, cases: Iterable[CasePlan], cancel: Callable[[], None]) -> None:
        """Measures the cases, of which each workload's must be together. On an exception it calls `cancel`."""
        waiting = deque(list(own) for _, own in itertools.groupby(cases, lambda planned: planned.case.workload.name))
        has_company = len(waiting) > 1
        with ThreadPoolExecutor(self._lanes) as threads:
            try:
                while waiting or self._pending or self._running:
                    self._take_in(waiting, has_company=has_company)
                    # Listed before the choice, so that a build which ends in between is not waited for in vain.
                    building = [build for one in self._pending for build in one.builds.values() if not build.done()]
                    if chosen := self._next():
                        part = chosen.take_part()
                        chosen.running = threads.submit(self._measure, part)
                        self._running.add(chosen.running)
                        self._pending = [one for one in self._pending if one is not chosen or not part.is_last]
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
