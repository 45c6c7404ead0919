"""The contender of a solution, which has its outputs filled with zeros outside the timed span."""

from dataclasses import dataclass

from fuselab.formats.kernelbench.candidate import Candidate, CandidateInstance
from fuselab.formats.sol import models
from fuselab.judge.subject import Setup


class SolutionInstance(CandidateInstance):
    """A solution on one trial. Each call that is compared or timed follows a `restore`."""

    model: models.Solution

    def restore(self, setup: Setup) -> None:
        super().restore(setup)
        self.model.prepare()


@dataclass(frozen=True, kw_only=True)
class SolutionCandidate(Candidate):
    """A solution, for the definition of one case."""

    def instance(self, setup: Setup, *, share: bool = False) -> SolutionInstance:
        return SolutionInstance(self, setup, share=share)
