"""The inputs that a contender can be judged on, and the choices that decide how hard the judge looks."""

import math
from dataclasses import dataclass, field, replace

from fuselab.judge.probes import Variation
from fuselab.verdicts.probes import Label, Probe


@dataclass(frozen=True)
class Trial:
    """One input, in one mode. It is made from what the subject draws."""

    name: str = field(compare=False)
    signed: bool = False  # standardised to mean 0 and variance 1
    offset: float = 0.0
    scale: float = 1.0
    spread: float = 1.0  # x's columns are scaled over this range, and the weight's undo it
    eval_mode: bool = False  # otherwise the model is in the mode in which it is timed
    draw: int = 0  # another gives other inputs for the same parameters
    only: int | None = None  # the place of the one input tensor that is shifted, if not all are
    probe: Probe | None = None  # that it belongs to
    variation: Variation | None = None

    @property
    def label(self) -> Label:
        """The name of a probe's trial."""
        assert self.probe
        return Label(self.probe, self.name)

    @property
    def is_shifted(self) -> bool:
        """True if its values lie elsewhere than the subject draws them."""
        return self.signed or bool(self.offset) or self.scale != 1


TIMED = Trial("timed")
SECOND = Trial("second", draw=1)
OFFSET = Trial("offset", offset=100.0)
SIGNED = Trial("signed", signed=True)
EVAL = Trial("signed (eval mode)", signed=True, eval_mode=True)
WIDE = Trial("wide 1e4", signed=True, spread=1e4), Trial("wide 1e20", signed=True, spread=1e20)
# It has no truth. On it exp overflows for some values only, which tells an overflow from other causes of NaN.
LARGE_VALUES = Trial("large values", signed=True, scale=60.0)

LONGEST_SERIAL_SUM = 2**16  # no kernel adds more terms than this one by one, unless it multiplies matrices


@dataclass(frozen=True, kw_only=True)
class Policy:
    """How hard the judge looks. The defaults suit a kernel and a reference of which nothing is known."""

    trials: tuple[Trial, ...] = (TIMED, SECOND, OFFSET, EVAL)  # at any size. The timed one comes first
    small_trials: tuple[Trial, ...] = (SIGNED, *WIDE)  # left out where the subject is large
    most_small_flops: float = math.inf  # a subject with more counts as large
    refuses_random: bool = True  # a reference that is random judges nobody
    refuses_constant: bool = True  # nor does one whose output is the same on every trial
    exact_zeros: bool = False  # where the truth and the plain model are all zeros, a contender must be too
    longest_batch_sum: float = LONGEST_SERIAL_SUM  # the most terms of a batch statistic that the limits allow for
    holds_wide_results: bool = True  # to fp32's limits, where a reference in a half type returns them in fp32
    finds_lower_class: bool = True  # says which lower accuracy class a wrong contender meets
    experiments: bool = True  # looks for cached results, races, stray writes, drift and one-sided errors

    def for_trusted_code(self) -> "Policy":
        """The same trials and limits, for a contender that is known not to cheat."""
        return replace(self, finds_lower_class=False, experiments=False)
