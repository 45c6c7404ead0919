"""The contender of a solution: what is done for it before a call, outside the timed span."""

from dataclasses import dataclass

from fuselab.formats.kernelbench.candidate import Candidate, CandidateInstance
from fuselab.formats.sol import models
from fuselab.judge.subject import Setup
from fuselab.pytorch.tensors import leaves


class SolutionInstance(CandidateInstance):
    """A solution on one trial. Each call that is compared or timed follows a `restore`."""

    model: models.Solution

    def restore(self, setup: Setup) -> None:
        """Also takes the setup's numbers, which may have been drawn with its tensors, and prepares the outputs."""
        super().restore(setup)
        pairs = zip(self.inputs, setup.inputs, strict=True)
        self.inputs = tuple(mine if leaves(mine) else theirs for mine, theirs in pairs)
        self.model.prepare()


@dataclass(frozen=True, kw_only=True)
class SolutionCandidate(Candidate):
    """A solution, for the definition of one case."""

    def instance(self, setup: Setup, *, share: bool = False) -> SolutionInstance:
        return SolutionInstance(self, setup, share=share)
