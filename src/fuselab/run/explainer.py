"""Explains a wrong result: by a search for its cause, with the help of a smaller size, or else by its place."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from fuselab.judge.policy import Trial
from fuselab.judge.truth import Truth, Truths, WrongResult
from fuselab.run.truths import CaseTruths
from fuselab.runtime.pool import Pool
from fuselab.runtime.process import Failure
from fuselab.runtime.roles import Role, WorkerId
from fuselab.spec.cases import Case
from fuselab.tasks import remote
from fuselab.variants import CandidateVariant, Variant
from fuselab.verdicts import Check
from fuselab.verdicts import findings as found

ALIKE_RATIO = 4  # between the errors of one fault at two sizes
FP32_BYTES = 4


class _Work(NamedTuple):
    """The size of one call of a reference."""

    flops: float
    bytes: float  # of its inputs and outputs, of its inputs and weights, or of its largest intermediate result


# From either of these on, a float64 run takes so long that a search's budget lasts for only a few thousand.
COSTLY_ON_A_GPU = _Work(flops=1e11, bytes=2**28)
COSTLY_ON_A_CPU = _Work(flops=1e9, bytes=2**24)


class _Failed(NamedTuple):
    """A trial that a candidate got wrong, and the search for its cause."""

    case: Case
    trial: Trial
    searched: found.Searched


def _is_costly(case: Case, truth: Truth) -> bool:
    costly = COSTLY_ON_A_GPU if case.on_gpu else COSTLY_ON_A_CPU
    largest_bytes = max(truth.bytes, FP32_BYTES * case.most_elements)
    return truth.flops >= costly.flops or largest_bytes >= costly.bytes


def _are_of_one_result(one: Check, other: Check) -> bool:
    return (one.trial, one.result) == (other.trial, other.result)


def _fail_alike(one: Check, other: Check) -> bool:
    """True if two checks are of the same result on the same trial, and their errors are of about the same size."""
    least, most = sorted(check.error.norm if math.isfinite(check.error.norm) else math.inf for check in (one, other))
    return _are_of_one_result(one, other) and most <= ALIKE_RATIO * least


def _explains_more(small: found.Searched, whole: found.Searched) -> bool:
    """True if the search at the smaller size has a cause that the other lacks, or had no time to complete."""
    completes_it = whole.cut_short and not small.unexplained
    return bool(small.mistakes) and (not whole.mistakes or completes_it)


def _with_cause_from(small: found.Searched, size: str, whole: found.Searched) -> found.Searched:
    """Gives a search the mistakes of one at a smaller size. If the two fail otherwise, they may have other causes."""
    is_same_place = _are_of_one_result(small.check, whole.check) and small.location.confined == whole.location.confined
    return replace(
        whole,
        mistakes=small.mistakes,
        rivals=small.rivals,
        unexplained=small.unexplained,
        approximate=small.approximate,
        probable=small.probable or not is_same_place,
        smaller_size=size,
    )


@dataclass(frozen=True)
class Explainer:
    """Explains the wrong results of one case."""

    pool: Pool
    truths: CaseTruths

    def search(
        self,
        case: Case,
        variant: Variant,
        wrong: WrongResult,
        truths: Sequence[Truth],
        lead: found.Searched | None = None,
    ) -> found.Searched | found.SearchFailed:
        """Searches for the mistakes behind a wrong result, which is then discarded. `lead` is as in `cause.search`."""
        task = partial(remote.judging.diagnose, case, variant.name, wrong, truths, lead)
        try:
            return self.pool.call(WorkerId(Role.DIAGNOSIS), task)
        except Failure as failure:
            return found.SearchFailed(failure.ending)
        finally:
            wrong.discard()

    def explain(
        self, case: Case, variant: Variant, wrong: WrongResult, truths: Sequence[Truth], *, is_very_slow: bool
    ) -> list[found.Finding]:
        """As `search`, but a candidate is run again for what else it can show.

        It is searched at a smaller size too: first if the case is costly, and otherwise only if nothing is found.
        One that `is_very_slow` is run again only at that size.
        """
        if not isinstance(variant, CandidateVariant):
            return [self.search(case, variant, wrong, truths)]
        starts_small = _is_costly(case, wrong.truth)
        small = self._at_a_smaller_size(case, variant) if starts_small else None
        lead = small.searched if small and _fail_alike(small.searched.check, wrong.first_failure) else None
        searched = self.search(case, variant, wrong, truths, lead)
        if isinstance(searched, found.SearchFailed):
            return [searched]
        if not (starts_small or searched.mistakes):
            small = self._at_a_smaller_size(case, variant)
        if small and _explains_more(small.searched, searched):
            searched = _with_cause_from(small.searched, str(small.case.shape), searched)
        watched = small if is_very_slow else _Failed(case, wrong.truth.trial, searched)
        return [searched, *self._place(watched, variant)] if watched and searched.needs_a_place else [searched]

    def _at_a_smaller_size(self, case: Case, variant: CandidateVariant) -> _Failed | None:
        """Searches where a run of the reference costs less, if the candidate fails there too."""
        small = self.truths.smaller(case)
        truths = self.truths.of_trials(small) if small else None
        if not (small and isinstance(truths, Truths)):
            return None
        worker = WorkerId(Role.WATCHER, variant.name)
        with suppress(Failure):
            if wrong := self.pool.call(worker, remote.judging.judge_values, small, variant, truths.found):
                searched = self.search(small, variant, wrong, truths.found)
                return _Failed(small, wrong.truth.trial, searched) if isinstance(searched, found.Searched) else None
        return None

    def _place(self, failed: _Failed, variant: CandidateVariant) -> list[found.Finding]:
        task = partial(remote.sandboxed.find_divergence, failed.case, variant, failed.trial, failed.searched.check)
        with suppress(Failure):
            occupant = remote.occupant(failed.case, variant)
            if divergence := self.pool.call_in_sandbox(occupant, found.Divergence | None, task):
                return [divergence]
        return []
