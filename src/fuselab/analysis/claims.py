"""Tests common claims about these kernels on a sweep's records."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from fuselab.analysis.regions import Region, region_of
from fuselab.analysis.timings import CaseTimings, gain, is_hand_written, is_library, is_manual
from fuselab.store.records import Row, Sweep
from fuselab.store.speedups import Effect
from fuselab.verdicts import HALF_TYPES

LARGE_GAIN = 1.2
LESS_ACCURATE = 1.25
FEW_BLOCKS = 256  # of separate_few_blocks
OMITTING_VARIANTS = ("faulty_no_scale", "faulty_no_affine")


class Claim(Enum):
    """A claim that is tested case by case."""

    LIBRARY_BEATS_MANUAL = auto()
    FUSION_GAINS_MUCH = auto()
    LIBRARY_IS_UNMATCHED = auto()
    MANUAL_IS_LESS_ACCURATE = auto()
    STRIDED_IS_SLOWER = auto()
    ATOMICS_ARE_SLOWER = auto()
    BLOCKS_ARE_TOO_MANY = auto()


class Outcome(Enum):
    """What the records make of a claim."""

    HOLDS = auto()
    HOLDS_WHERE_CLEAR = auto()  # nothing contradicts it, but some cases are too noisy to support it
    HOLDS_IN_PART = auto()
    FAILS = auto()
    UNTESTED = auto()  # the rows are missing, or too noisy to be a test


class Observation(NamedTuple):
    """The effect that a claim is about in one case, and the least that it must be for the claim to hold."""

    case: CaseTimings
    effect: Effect
    threshold: float

    @property
    def supports(self) -> bool:
        return self.effect.compared_with(self.threshold) > 0

    @property
    def contradicts(self) -> bool:
        return self.effect.compared_with(self.threshold) < 0


@dataclass(frozen=True)
class ClaimEvidence:
    """A claim, with an observation for each case that has the rows to test it."""

    claim: Claim
    observations: Sequence[Observation]

    @property
    def supporting(self) -> int:
        return sum(one.supports for one in self.observations)

    @property
    def contradicting(self) -> int:
        return sum(one.contradicts for one in self.observations)

    @property
    def unclear(self) -> int:
        return len(self.observations) - self.supporting - self.contradicting

    @property
    def outcome(self) -> Outcome:
        if not self.supporting:
            return Outcome.FAILS if self.contradicting else Outcome.UNTESTED
        if self.contradicting:
            return Outcome.HOLDS_IN_PART
        return Outcome.HOLDS_WHERE_CLEAR if self.unclear else Outcome.HOLDS

    def region(self) -> Region:
        """Describes the cases that support a claim which holds in part."""
        inside = [one.case for one in self.observations if one.supports]
        outside = [one.case for one in self.observations if not one.supports]
        return region_of(inside, outside)


Observer = Callable[[CaseTimings], Observation | None]


def _faster(case: CaseTimings, winner: Row | None, loser: Row | None, threshold: float = 1.0) -> Observation | None:
    return Observation(case, gain(winner, loser), threshold) if winner and loser else None


def _beats(winner: str, loser: str, threshold: float = 1.0) -> Observer:
    """Makes the test that one variant is at least `threshold` times as fast as another."""
    return lambda case: _faster(case, case.rows.get(winner), case.rows.get(loser), threshold)


def _library_beats_manual(case: CaseTimings) -> Observation | None:
    return _faster(case, case.rows.get("fused"), case.best(is_manual))


def _library_is_unmatched(case: CaseTimings) -> Observation | None:
    return _faster(case, case.best(is_library), case.best(is_hand_written))


def _output_errors(row: Row) -> dict[str, float]:
    return {check.trial: check.error.norm for check in row.verdict.checks if check.tensor == "output"}


def _manual_is_less_accurate(case: CaseTimings) -> Observation | None:
    """The effect is the ratio of the errors: its median, and its range over the trials."""
    manual = case.best(is_manual)
    library = case.rows.get("fused") or case.eager
    if not (manual and library):
        return None
    of_library = _output_errors(library)
    ratios = [own / of_library[trial] for trial, own in _output_errors(manual).items() if of_library.get(trial)]
    if not ratios:
        return None
    return Observation(case, Effect(statistics.median(ratios), low=min(ratios), high=max(ratios)), LESS_ACCURATE)


def _blocks_are_too_many(case: CaseTimings) -> Observation | None:
    """Where strided reads are slow, the same reads from fewer blocks must close half the gap to coalesced ones."""
    many = case.rows.get("separate_strided")
    few = case.rows.get("separate_few_blocks")
    coalesced = case.rows.get("separate")
    if not (many and few and coalesced):
        return None
    if case.gemm.out_features <= FEW_BLOCKS or not gain(coalesced, many).is_clear_gain:
        return None
    halfway_ms = (many.latency.median + coalesced.latency.median) / 2
    return _faster(case, few, many, threshold=many.latency.median / halfway_ms)


IN_ANY_TYPE: dict[Claim, Observer] = {
    Claim.LIBRARY_BEATS_MANUAL: _library_beats_manual,
    Claim.FUSION_GAINS_MUCH: _beats("fused", "separate", LARGE_GAIN),
    Claim.MANUAL_IS_LESS_ACCURATE: _manual_is_less_accurate,
}
IN_FP32: dict[Claim, Observer] = {  # these need the tuned kernel, or the hand-written ones for BatchNorm
    Claim.LIBRARY_IS_UNMATCHED: _library_is_unmatched,
    Claim.STRIDED_IS_SLOWER: _beats("separate", "separate_strided"),
    Claim.ATOMICS_ARE_SLOWER: _beats("separate", "separate_atomic"),
    Claim.BLOCKS_ARE_TOO_MANY: _blocks_are_too_many,
}


@dataclass(frozen=True, kw_only=True)
class Omission:
    """Whether the output shows what a faulty variant leaves out."""

    variant: str
    random_parameters: bool  # as under our judge. Otherwise they are the defaults, as under KernelBench's test
    shows: bool
    errors: Sequence[float] = ()  # in norm, under our judge


class Condition(NamedTuple):
    """A set of omissions. None stands for any."""

    variant: str | None = None
    random_parameters: bool | None = None


@dataclass(frozen=True)
class OmissionEvidence:
    """The test of the claim that leaving out the scale, or gamma and beta, shows in the output."""

    seen: Sequence[Omission]
    unseen: Sequence[Omission]

    @property
    def outcome(self) -> Outcome:
        if self.seen:
            return Outcome.HOLDS_IN_PART if self.unseen else Outcome.HOLDS
        return Outcome.FAILS if self.unseen else Outcome.UNTESTED

    def _widest_condition(self, seen: Omission) -> Condition:
        if all(other.random_parameters != seen.random_parameters for other in self.unseen):
            return Condition(random_parameters=seen.random_parameters)
        if all(other.variant != seen.variant for other in self.unseen):
            return Condition(variant=seen.variant)
        return Condition(seen.variant, seen.random_parameters)

    def conditions(self) -> list[Condition]:
        """Lists conditions that together are true of every omission that shows, and of none that does not."""
        return list(dict.fromkeys(map(self._widest_condition, self.seen)))


def _omissions_of(variant: str, sweep: Sweep) -> Iterator[Omission]:
    verdicts = [row.verdict for row in sweep.rows if row.variant == variant and row.verdict.checks]
    outputs = [check for verdict in verdicts for check in verdict.checks if check.tensor == "output"]
    if outputs:
        shows = not all(check.passed for check in outputs)
        errors = [check.error.norm for check in outputs]
        yield Omission(variant=variant, random_parameters=True, shows=shows, errors=errors)
    passes = [verdict.passes_allclose for verdict in verdicts if verdict.passes_allclose is not None]
    if passes:
        yield Omission(variant=variant, random_parameters=False, shows=not any(passes))


def _tested_omissions(sweep: Sweep) -> OmissionEvidence:
    omissions = [omission for variant in OMITTING_VARIANTS for omission in _omissions_of(variant, sweep)]
    return OmissionEvidence(
        seen=[omission for omission in omissions if omission.shows],
        unseen=[omission for omission in omissions if not omission.shows],
    )


def _tested(tests: dict[Claim, Observer], cases: Sequence[CaseTimings]) -> list[ClaimEvidence]:
    in_order = [claim for claim in Claim if claim in tests]
    return [ClaimEvidence(claim, [one for one in map(tests[claim], cases) if one]) for claim in in_order]


def claims(sweep: Sweep, cases: Sequence[CaseTimings]) -> Sequence[ClaimEvidence | OmissionEvidence]:
    """Tests the claims on those cases of built-in workloads. Some need kernels that exist only in fp32."""
    if sweep.manifest.config.get("precision") in HALF_TYPES:
        return _tested(IN_ANY_TYPE, cases)
    return [*_tested(IN_ANY_TYPE | IN_FP32, cases), _tested_omissions(sweep)]
