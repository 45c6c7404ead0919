"""Common claims about these kernels, each tested on the sweep's records."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fuselab.analysis.regions import where
from fuselab.analysis.timings import CaseTimings, Effect, gain, is_hand_written, is_ladder, is_library, latency
from fuselab.store.records import Row, Sweep

LARGE_GAIN = 1.2
LESS_ACCURATE = 1.25
GENERAL_CLAIMS = 4
FEW_BLOCKS = 256  # of separate_few_blocks
# Gives the effect in a case, and 1, -1 or 0 for "supports", "contradicts" or "unclear".
Test = Callable[[CaseTimings], tuple[Effect, int] | None]


@dataclass(frozen=True)
class Claim:
    claim: str
    test: str
    verdict: str  # "holds", "holds only where ...", "holds wherever ...", "fails" or "not tested here"
    evidence: str

    @property
    def is_tested(self) -> bool:
        return self.verdict != "not tested here"

    @property
    def in_short(self) -> str:
        return "holds in part" if self.verdict.startswith("holds ") else self.verdict


def _judged(claim: str, description: str, test: Test, cases: Sequence[CaseTimings]) -> Claim:
    trials = [(case, *found) for case in cases if (found := test(case))]
    if not trials:
        return Claim(claim, description, "not tested here", "The sweep has no shape with the rows that this needs.")
    sides = [side for _, _, side in trials]
    if 1 not in sides:
        verdict = "fails" if -1 in sides else "not tested here"  # measured, but too noisy to be a test
    elif set(sides) == {1}:
        verdict = "holds"
    elif -1 not in sides:
        verdict = "holds wherever the noise lets one tell"
    else:
        supporting, others = ([case for case, _, side in trials if (side > 0) == wanted] for wanted in (True, False))
        verdict = f"holds only where {where(supporting, others)}"
    ends = [min(trials, key=lambda trial: trial[1].value), max(trials, key=lambda trial: trial[1].value)]
    low, high = (f"{effect} for {case.workload} at {case.shape}" for case, effect, _ in ends)
    counts = f"Supported in {sides.count(1)} of {len(sides)} cases and contradicted in {sides.count(-1)}"
    counts += f"; in {sides.count(0)} the interval allows either." if 0 in sides else "."
    extent = f"is {low}" if len(trials) == 1 else f"runs from {low} to {high}"
    return Claim(claim, description, verdict, f"{counts} The effect {extent}.")


def _faster(winner: Row | None, loser: Row | None, threshold: float = 1.0) -> tuple[Effect, int] | None:
    return ((effect := gain(winner, loser)), effect.compared_with(threshold)) if winner and loser else None


def _named(winner: str, loser: str, threshold: float = 1.0) -> Test:
    return lambda case: _faster(case.rows.get(winner), case.rows.get(loser), threshold)


def _output_errors(row: Row) -> dict[str, float]:
    return {check.trial: check.error.norm for check in row.verdict.checks if check.tensor == "output"}


def _less_accurate(case: CaseTimings) -> tuple[Effect, int] | None:
    manual, library = case.best(is_ladder), case.rows.get("fused") or case.rows.get("eager")
    if not (manual and library):
        return None
    theirs = _output_errors(library)
    ratios = [mine / theirs[trial] for trial, mine in _output_errors(manual).items() if theirs.get(trial)]
    if not ratios:
        return None
    effect = Effect(statistics.median(ratios), min(ratios), max(ratios))
    return effect, effect.compared_with(LESS_ACCURATE)


def _number_of_blocks(case: CaseTimings) -> tuple[Effect, int] | None:
    many, few, coalesced = (case.rows.get(name) for name in ("separate_strided", "separate_few_blocks", "separate"))
    if not (many and few and coalesced):
        return None
    if case.gemm.out_features <= FEW_BLOCKS or gain(coalesced, many).compared_with() <= 0:
        return None
    halfway = (latency(many).median + latency(coalesced).median) / 2
    return _faster(few, many, latency(many).median / halfway)


class _Omission(NamedTuple):
    left_out: str
    parameters: str  # random, or the defaults
    shows: bool
    errors: str = ""

    def __str__(self) -> str:
        return f"{self.left_out} with {self.parameters} parameters{self.errors}"


def _omissions(sweep: Sweep) -> Iterator[_Omission]:
    for variant, left_out in (("faulty_no_scale", "the scale"), ("faulty_no_affine", "gamma and beta")):
        rows = [row for row in sweep.rows if row.variant == variant and row.verdict.checks]
        if outputs := [check for row in rows for check in row.verdict.checks if check.tensor == "output"]:
            errors = [check.error.norm for check in outputs]
            sizes = f" (errors of {min(errors):.2g} to {max(errors):.2g} in norm)"
            yield _Omission(left_out, "random", any(not check.passed for check in outputs), sizes)
        if casual := [row.verdict.passes_allclose for row in rows if row.verdict.passes_allclose is not None]:
            yield _Omission(left_out, "default", not any(casual))


def _conditions(seen: Sequence[_Omission], unseen: Sequence[_Omission]) -> Iterator[str]:
    """Together they are true of every omission that shows, and of none that does not."""
    for one in seen:
        if all(other.parameters != one.parameters for other in unseen):
            yield f"the parameters are {one.parameters}"
        elif all(other.left_out != one.left_out for other in unseen):
            yield f"what is left out is {one.left_out}"
        else:
            yield f"what is left out is {one.left_out} and the parameters are {one.parameters}"


def _omissions_show(sweep: Sweep) -> Claim:
    seen, unseen = ([one for one in _omissions(sweep) if one.shows == wanted] for wanted in (True, False))
    if seen and unseen:
        verdict = f"holds only where {', or where '.join(dict.fromkeys(_conditions(seen, unseen)))}"
    else:
        verdict = "holds" if seen else "fails" if unseen else "not tested here"
    sides = ("Shows", seen), ("Does not show", unseen)
    return Claim(
        "Leaving out the scale, or gamma and beta, shows in the output.",
        "The two faulty variants, under our judge with random parameters and under allclose at 1e-4 with default ones.",
        verdict,
        " ".join(f"{lead}: {'; '.join(map(str, side))}." for lead, side in sides if side)
        or "The sweep ran neither faulty variant.",
    )


def claims(sweep: Sweep, cases: Sequence[CaseTimings]) -> list[Claim]:
    library = "cuBLAS" if sweep.manifest.machine.capability else "the CPU's BLAS"
    tests: list[tuple[str, str, Test]] = [
        (
            "The library GEMM with a fused epilogue beats fusing everything by hand.",
            "The gain of fused over the fastest manual GEMM. The third claim takes in the tuned kernel.",
            lambda case: _faster(case.rows.get("fused"), case.best(is_ladder)),
        ),
        (
            "Fusing the element-wise steps is a large gain.",
            f"The gain of fused over separate. Large is {LARGE_GAIN}x or more.",
            _named("fused", "separate", LARGE_GAIN),
        ),
        (
            f"No hand-written GEMM can match {library}.",
            f"The gain of the fastest fp32 variant on {library} over the fastest hand-written one, tuned included.",
            lambda case: _faster(case.best(is_library), case.best(is_hand_written)),
        ),
        (
            "A manual GEMM is less accurate.",
            "The error of the fastest manual GEMM over the library's: the median, and the range over the inputs. "
            f"Less accurate is {LESS_ACCURATE}x or more.",
            _less_accurate,
        ),
        (
            "Strided statistics are slower than coalesced ones.",
            "The gain of separate over separate_strided, in the whole call.",
            _named("separate", "separate_strided"),
        ),
        (
            "Atomics are slower than partial sums.",
            "The gain of separate over separate_atomic, in the whole call.",
            _named("separate", "separate_atomic"),
        ),
        (
            "A block per feature is slow because of the number of blocks.",
            f"The gain of the same reads from {FEW_BLOCKS} blocks, at shapes with more features where strided is slow. "
            "It must close half the gap to coalesced reads.",
            _number_of_blocks,
        ),
    ]
    if sweep.manifest.models:  # the others need kernels that only the built-in BatchNorm has
        return [_judged(*test, cases) for test in tests[:GENERAL_CLAIMS]]
    return [*(_judged(*test, cases) for test in tests), _omissions_show(sweep)]
