"""Builds candidates in the background, on all cores, while others are judged."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from fuselab.build import builds_tuned, cache
from fuselab.plan import memory
from fuselab.plan.cases import CasePlan
from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Failure
from fuselab.runtime.roles import Moment, Role, WorkerId
from fuselab.spec.cases import Case
from fuselab.store.records import Machine
from fuselab.tasks import remote
from fuselab.variants import CandidateVariant, Variant
from fuselab.verdicts import endings

MAY_BUILD = re.compile(r"cpp_extension|load_inline|subprocess|os\.system|torch\.compile")
EXTENSION = re.compile(r"cpp_extension|load_inline")
LOADING = re.compile(r"\bload(_inline)?\(")
OPTIMISED = re.compile(r"extra_cflags\s*=\s*\[[^\]]{0,200}-O[123]")
HEADER = "torch/extension.h"
HEADER_PAYS_FROM = 4  # extensions. Precompiling torch's header takes about as long as building one
Build = Future[endings.Ending | None]  # it has an ending if that is final


def may_build(candidate: CandidateVariant) -> bool:
    """True if its text suggests that it runs a compiler other than Triton."""
    return bool(candidate.file.helpers or MAY_BUILD.search(candidate.file.source.text))


class _Job(NamedTuple):
    """A variant to build."""

    workload: int  # its place among those that are started together
    case: Case
    variant: Variant

    @property
    def text(self) -> str:
        return self.variant.file.source.text if isinstance(self.variant, CandidateVariant) else ""

    @property
    def extensions(self) -> int:
        """How many it seems to build, which it does one after another."""
        return max(1, len(LOADING.findall(self.text))) if EXTENSION.search(self.text) else 0

    @property
    def includes_the_header(self) -> bool:
        return bool(self.extensions) and (HEADER in self.text or "no_implicit_headers=True" not in self.text)

    @property
    def urgency(self) -> tuple[int, int]:
        """Puts first what would otherwise end last: a long build, and then a case that takes long to judge."""
        return max(1, self.extensions), self.case.most_elements


class Builder:
    """Builds in the order in which it is asked to, and by urgency within one request. It holds no device."""

    def __init__(self, pool: Pool, machine: Machine) -> None:
        self.pool = pool
        self._machine = machine
        self._threads = ThreadPoolExecutor(memory.compilers_that_fit(machine))
        self._budget = memory.MemoryBudget(machine)
        self._lock = threading.Lock()
        self._extensions: Counter[bool] = Counter()  # by whether their host code is optimised
        self._libraries: dict[str, Build] = {}

    def close(self) -> None:
        """Ends the builds that are under way, and drops the others."""
        self.pool.cancel()
        self._threads.shutdown(cancel_futures=True)

    def _in_a_worker(self, *tasks: Callable[[], object]) -> None:
        """Runs fuselab's own builds. A failure is ignored: it will recur where it matters, and be recorded there."""
        worker = WorkerId.of_this_thread(Role.BUILDER)
        for task in tasks:
            with suppress(Failure):
                self.pool.call(worker, task)
        self.pool.reach(Moment.STAGE_ENDED, worker)

    def _in_a_sandbox(
        self, task: Callable[[Case, CandidateVariant], None], case: Case, variant: CandidateVariant
    ) -> endings.Ending | None:
        """Runs a candidate's build, and returns its failure if that does not depend on the sizes."""
        try:
            self.pool.call_in_sandbox(remote.occupant(case, variant), None, partial(task, case, variant))
        except Failure as failure:
            if isinstance(failure.ending, endings.TimedOut | endings.CompilerRefused | endings.OverLimit):
                return failure.ending
        return None  # any other failure is met again when it is judged

    def _candidate(self, case: Case, variant: CandidateVariant) -> endings.Ending | None:
        if not case.on_gpu:
            with self._budget.room_for(case):
                return self._in_a_sandbox(remote.sandboxed.build, case, variant)
        ending = self._in_a_sandbox(remote.sandboxed.build_quickly, case, variant)
        if isinstance(ending, endings.CompilerRefused):  # ninja keeps the files that did compile
            return self._in_a_sandbox(remote.sandboxed.build, case, variant)
        return ending

    def _precompile(self, case: Case, variant: Variant) -> None:
        with self._budget.room_for(case):
            self._in_a_worker(partial(remote.building.precompile, case, variant))

    def _count_extension(self, text: str) -> None:
        """Has torch's header precompiled for the flags in that text, once enough candidates have had them."""
        optimised = bool(OPTIMISED.search(text))
        self._extensions[optimised] += 1
        if self._extensions[optimised] == HEADER_PAYS_FROM:
            headers = cache.headers_folder(self.pool.toolchain)
            self._threads.submit(
                self._in_a_worker, partial(remote.building.precompile_header, headers, optimised=optimised)
            )

    def _library(self, variant: Variant) -> Build | None:
        """Builds the kernels of one of fuselab's own variants, once."""
        machine = self._machine
        runs_tuned = not machine.is_gpu or (machine.capability == 90 and builds_tuned(machine.versions.get("nvcc")))
        library = variant.library or ("tuned" if variant.family == "tuned" and runs_tuned else None)
        if library and variant.name not in self._libraries:
            tasks = [partial(remote.building.build_library, library, machine.device)]
            if not variant.library:
                tasks.append(partial(remote.building.build_dispatcher))
            self._libraries[variant.name] = self._threads.submit(self._in_a_worker, *tasks)
        return self._libraries.get(variant.name)

    def _start_one(self, case: Case, variant: Variant, *, has_company: bool) -> Build | None:
        if isinstance(variant, CandidateVariant):
            return self._threads.submit(self._candidate, case, variant) if may_build(variant) else None
        if case.on_gpu:  # whatever else it compiles needs the GPU
            return self._library(variant)
        # On its own it builds sooner in the worker that judges it, which need not import the compiler again.
        builds = variant.compiles or bool(variant.library) or variant.family == "tuned"
        return self._threads.submit(self._precompile, case, variant) if builds and has_company else None

    def start(self, workloads: Sequence[Sequence[CasePlan]], *, has_company: bool) -> list[dict[str, Build]]:
        """Starts the builds of some workloads' variants, each at its first size, and gives each workload's by name.

        `has_company` means that the command has more than one workload to build for.
        """
        jobs: list[_Job] = []
        for place, plans in enumerate(workloads):
            firsts = {one.name: _Job(place, planned.case, one) for planned in plans[::-1] for one in planned.variants}
            jobs += firsts.values()
        builds: list[dict[str, Build]] = [{} for _ in workloads]
        with self._lock:
            for job in jobs:  # first, so that the header is ready for most of them
                if job.includes_the_header:
                    self._count_extension(job.text)
            for job in sorted(jobs, key=lambda job: job.urgency, reverse=True):
                if build := self._start_one(job.case, job.variant, has_company=has_company):
                    builds[job.workload][job.variant.name] = build
        return builds
