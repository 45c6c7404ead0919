"""Estimates the memory that a case needs, and how many workers can therefore work on it at once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from fuselab.judge.truth import HUGE
from fuselab.spec.cases import Case
from fuselab.spec.methods import Method
from fuselab.spec.workloads import Definition
from fuselab.store.records import Machine

CONTEXT_BYTES = 2**30  # what an idle worker may hold, on the host and on a GPU
COMPILER_BYTES = 3 * 2**30  # of one that includes torch/extension.h
BYTES_TO_CALL = 12  # for each element: a model that runs in fp32, with its intermediate results
# Contenders that are judged side by side each hold tensors of their own, which a shape's elements may leave out.
BYTES_TO_JUDGE_IN_COMPANY = 40
BYTES_OF_A_STEP = 24  # for each element of the largest result: an operand, the result and a temporary, in float64
BYTES_TO_JUDGE_IN_HALF = 12  # two copies in a half type and one in float64, where the elements include the outputs
BYTES_OF_TRUTHS = 32  # four trials in float64, if the results are as large as the inputs
MOST_WORKERS = 12  # in one case
WORKERS_A_CORE_ON_GPU = 2  # in all cases together, since they wait much of the time
ONE_THREAD_ELEMENTS = 2**16  # a smaller problem spends its time in Python


def _contexts(method: Method) -> int:
    """The processes that judging one variant takes: its worker, and a candidate's sandbox."""
    return 2 if method.runs_candidates else 1


def bytes_needed(case: Case, to: Literal["call", "judge", "judge in company"]) -> int:
    """Estimates the device memory for one worker's task in a case."""
    factors = {"call": BYTES_TO_CALL, "judge": case.method.judging_bytes, "judge in company": BYTES_TO_JUDGE_IN_COMPANY}
    if to == "judge" and case.half_type and isinstance(case.workload, Definition):
        factors[to] = BYTES_TO_JUDGE_IN_HALF
    passes = 2 if case.backward else 1  # each tensor has a gradient
    return passes * factors[to] * case.shape.elements


def _bytes_a_worker(case: Case) -> int:
    for_tensors = max(bytes_needed(case, "judge in company"), BYTES_OF_A_STEP * case.largest_step)
    return _contexts(case.method) * CONTEXT_BYTES + for_tensors


def workers_that_fit(case: Case, machine: Machine) -> int:
    """How many workers can judge in this case within two thirds of the free memory."""
    return max(1, machine.free_bytes * 2 // 3 // _bytes_a_worker(case))


def bytes_of_truths(case: Case) -> int:
    """Estimates the disk that a case's truths take. They hold its results, and so no weights unless as gradients."""
    elements = case.shape.elements
    if case.largest_step and not case.backward:
        elements = min(elements, case.largest_step)
    return elements * (BYTES_OF_TRUTHS // 2 if elements > HUGE else BYTES_OF_TRUTHS)  # then they are in fp32


def compilers_that_fit(machine: Machine) -> int:
    """How many builds can run at once, by the cores and the memory."""
    return max(1, min(machine.cores, machine.host_free_bytes // COMPILER_BYTES))


def _workers_by_cores(case: Case, machine: Machine) -> int:
    if case.on_gpu:
        return max(1, machine.cores * 3 // 4)
    if case.method.shares_device and case.shape.elements < ONE_THREAD_ELEMENTS:
        return machine.cores
    return max(1, machine.cores // machine.threads)


def workers_for(case: Case, machine: Machine) -> int:
    """How many workers can work on this case at once, by the cores and the memory."""
    return min(MOST_WORKERS, _workers_by_cores(case, machine), workers_that_fit(case, machine))


def share_of_device(case: Case, variants: int, machine: Machine) -> float:
    """The share of a device that judging so many variants in this case takes, by the cores and the memory."""
    cores = _workers_by_cores(case, machine) * (WORKERS_A_CORE_ON_GPU if case.on_gpu else 1)
    workers = min(variants, workers_for(case, machine))
    return min(1.0, workers * max(1 / cores, _bytes_a_worker(case) / machine.free_bytes))


def share_still_needed(case: Case, machine: Machine, *, unjudged: int, to_time: int) -> float:
    """The share of a device that a case needs once some of its variants are judged. It keeps room for one at work."""
    waiting_bytes = to_time * _contexts(case.method) * CONTEXT_BYTES
    return share_of_device(case, max(1, unjudged), machine) + waiting_bytes / machine.free_bytes


def most_idle_workers(machine: Machine, method: Method) -> int:
    """How many workers may be kept between their tasks. Together they get a third of a GPU."""
    room = min(machine.host_free_bytes, machine.free_bytes // (3 if machine.is_gpu else 1))
    return max(2, room // (_contexts(method) * CONTEXT_BYTES))


class MemoryBudget:
    """Shares half of the free memory among workers that export or compile, so that a large model holds up no other.

    The rest is for the workers' contexts, and for what the estimate misses.
    """

    def __init__(self, machine: Machine) -> None:
        self._whole = self._free = machine.free_bytes // 2
        self._changed = threading.Condition()

    @contextmanager
    def room_for(self, case: Case) -> Iterator[None]:
        """Waits until a call of the case's model fits. One that is over the whole budget runs alone."""
        size = min(self._whole, bytes_needed(case, "call"))
        with self._changed:
            self._changed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._changed:
                self._free += size
                self._changed.notify_all()
