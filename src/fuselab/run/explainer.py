"""Explains a wrong result: by a search for its cause, at a smaller size if need be, or else by its place."""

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
from fuselab.verdicts import findings as found


class _Failed(NamedTuple):
    """A trial that a candidate got wrong, and the search for its cause."""

    case: Case
    trial: Trial
    searched: found.Searched


def _with_cause_from(small: found.Searched, size: str, whole: found.Searched) -> found.Searched:
    """Gives a search the mistakes of one at a smaller size. If the two fail otherwise, they may have other causes."""
    fails_alike = (small.check.trial, small.check.result) == (whole.check.trial, whole.check.result)
    return replace(
        whole,
        mistakes=small.mistakes,
        rivals=small.rivals,
        unexplained=small.unexplained,
        approximate=small.approximate,
        probable=small.probable or not fails_alike or small.location.confined != whole.location.confined,
        smaller_size=size,
    )


@dataclass(frozen=True)
class Explainer:
    """Explains the wrong results of one case."""

    pool: Pool
    truths: CaseTruths

    def search(
        self, case: Case, variant: Variant, wrong: WrongResult, truths: Sequence[Truth]
    ) -> found.Searched | found.SearchFailed:
        """Searches for the mistakes behind a wrong result, which is then discarded."""
        try:
            return self.pool.call(WorkerId(Role.DIAGNOSIS), remote.judging.diagnose, case, variant.name, wrong, truths)
        except Failure as failure:
            return found.SearchFailed(failure.ending)
        finally:
            wrong.discard()

    def explain(
        self, case: Case, variant: Variant, wrong: WrongResult, truths: Sequence[Truth], *, is_very_slow: bool
    ) -> list[found.Finding]:
        """As `search`. Where that finds nothing, a candidate is run again for what else it can show.

        One that `is_very_slow` is run again only at a smaller size.
        """
        searched = self.search(case, variant, wrong, truths)
        if isinstance(searched, found.SearchFailed) or not isinstance(variant, CandidateVariant):
            return [searched]
        small = None if searched.mistakes else self._at_a_smaller_size(case, variant)
        if small and small.searched.mistakes:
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
