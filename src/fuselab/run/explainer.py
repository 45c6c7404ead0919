"""Explains a wrong result: by a search for its cause, at a smaller size if need be, or else by its place."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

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

    def explain(self, case: Case, variant: Variant, wrong: WrongResult, truths: Sequence[Truth]) -> list[found.Finding]:
        """As `search`. Where that finds nothing, a candidate is run again for what else it can show."""
        searched = self.search(case, variant, wrong, truths)
        if isinstance(searched, found.SearchFailed) or not isinstance(variant, CandidateVariant):
            return [searched]
        if not searched.mistakes:
            searched = self._at_a_smaller_size(case, variant, searched)
        if not searched.needs_a_place:
            return [searched]
        return [searched, *self._place(case, variant, wrong.truth.trial, searched)]

    def _at_a_smaller_size(self, case: Case, variant: CandidateVariant, whole: found.Searched) -> found.Searched:
        """Searches where a run of the reference costs less, if the candidate fails there too."""
        small = self.truths.smaller(case)
        truths = self.truths.of_trials(small) if small else None
        if not (small and isinstance(truths, Truths)):
            return whole
        worker = WorkerId(Role.WATCHER, variant.name)
        with suppress(Failure):
            wrong = self.pool.call(worker, remote.judging.judge_values, small, variant, truths.found)
            searched = self.search(small, variant, wrong, truths.found) if wrong else None
            if isinstance(searched, found.Searched) and searched.mistakes:
                return _with_cause_from(searched, str(small.shape), whole)
        return whole

    def _place(
        self, case: Case, variant: CandidateVariant, trial: Trial, searched: found.Searched
    ) -> list[found.Finding]:
        task = partial(remote.sandboxed.find_divergence, case, variant, trial, searched.check)
        with suppress(Failure):
            if divergence := self.pool.call_in_sandbox(remote.occupant(case, variant), found.Divergence | None, task):
                return [divergence]
        return []
