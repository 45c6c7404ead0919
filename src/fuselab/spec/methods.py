"""The two ways to measure: one for fuselab's own variants, and one for code that nobody vouches for."""

import math
from dataclasses import dataclass, replace

from fuselab.judge.policy import EVAL, OFFSET, TIMED, Policy, Trial
from fuselab.spec.workloads import Definition, Workload

# Outputs that are all whole numbers may have so few values that two draws agree by chance.
MORE_DRAWS = (Trial("third", draw=2), Trial("fourth", draw=3), Trial("fifth", draw=4))


@dataclass(frozen=True, kw_only=True)
class Method:
    """All that a command chooses about how its cases are judged, timed and run."""

    policy: Policy
    fresh_inputs: bool  # each timed call gets new inputs, so that caching a result gains nothing
    judging_bytes: int  # for each of a shape's elements: the copies in fp32 and in float64, and the steps between
    runs_candidates: bool  # each in a sandbox
    shares_device: bool  # it holds a GPU only in turns, and builds without it, since its builds can take long
    isolates_workloads: bool  # no process serves two workloads, whose code may damage it
    explains_speed: bool  # it counts each variant's work, measures the ceilings, and times under sustained load

    def policy_for(self, workload: Workload) -> Policy:
        """The policy for one workload. One with batch statistics is always judged in eval mode too."""
        if isinstance(workload, Definition):  # its free inputs are signed as they are
            return replace(self.policy, small_trials=MORE_DRAWS if workload.has_whole_outputs else ())
        if workload.batch_statistics and EVAL not in self.policy.trials:
            return replace(self.policy, trials=(*self.policy.trials, EVAL))
        return self.policy


FOR_VARIANTS = Method(
    policy=Policy(
        trials=(TIMED, OFFSET),
        most_small_flops=30e9,  # there are naive GEMMs to wait for
        refuses_random=False,
        refuses_constant=False,
        exact_zeros=True,
        longest_batch_sum=math.inf,  # one variant adds up a whole batch by atomic additions
    ).for_trusted_code(),
    fresh_inputs=False,
    judging_bytes=40,
    runs_candidates=False,
    shares_device=False,
    isolates_workloads=False,
    explains_speed=True,
)
FOR_CANDIDATES = Method(
    policy=Policy(),
    fresh_inputs=True,
    judging_bytes=20,
    runs_candidates=True,
    shares_device=True,
    isolates_workloads=True,
    explains_speed=False,
)
