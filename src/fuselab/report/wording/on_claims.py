"""The common claims in words, each with its test, its verdict and the evidence."""

from dataclasses import dataclass

from fuselab.analysis.claims import (
    FEW_BLOCKS,
    LARGE_GAIN,
    LESS_ACCURATE,
    Claim,
    ClaimEvidence,
    Condition,
    Observation,
    Omission,
    OmissionEvidence,
    Outcome,
)
from fuselab.report.notation import with_interval
from fuselab.report.wording import on_regions
from fuselab.store.records import Machine

# Each claim, and its test. `{library}` stands for the name of the machine's library.
CLAIMS = {
    Claim.LIBRARY_BEATS_MANUAL: (
        "The library GEMM with a fused epilogue beats fusing everything by hand.",
        "The gain of fused over the fastest manual GEMM, which leaves out the tuned kernel.",
    ),
    Claim.FUSION_GAINS_MUCH: (
        "Fusing the element-wise steps is a large gain.",
        f"The gain of fused over separate. Large is {LARGE_GAIN}x or more.",
    ),
    Claim.LIBRARY_IS_UNMATCHED: (
        "No hand-written GEMM can match {library}.",
        "The gain of the fastest fp32 variant on {library} over the fastest hand-written one, tuned included.",
    ),
    Claim.MANUAL_IS_LESS_ACCURATE: (
        "A manual GEMM is less accurate.",
        "The error of the fastest manual GEMM over the library's: the median, and the range over the inputs. "
        f"Less accurate is {LESS_ACCURATE}x or more.",
    ),
    Claim.STRIDED_IS_SLOWER: (
        "Strided statistics are slower than coalesced ones.",
        "The gain of separate over separate_strided, in the whole call.",
    ),
    Claim.ATOMICS_ARE_SLOWER: (
        "Atomics are slower than partial sums.",
        "The gain of separate over separate_atomic, in the whole call.",
    ),
    Claim.BLOCKS_ARE_TOO_MANY: (
        "A block per feature is slow because of the number of blocks.",
        f"The gain of the same reads from {FEW_BLOCKS} blocks, at shapes with more features where strided is slow. "
        "It must close half the gap to coalesced reads.",
    ),
}
VERDICTS = {  # one that holds in part says where instead
    Outcome.HOLDS: "holds",
    Outcome.HOLDS_WHERE_CLEAR: "holds wherever the noise lets one tell",
    Outcome.FAILS: "fails",
    Outcome.UNTESTED: "not tested here",
}
LEFT_OUT = {"faulty_no_scale": "the scale", "faulty_no_affine": "gamma and beta"}  # by variant


@dataclass(frozen=True, kw_only=True)
class WordedClaim:
    """A claim as the report shows it."""

    claim: str
    test: str
    outcome: Outcome
    verdict: str
    evidence: str

    @property
    def is_tested(self) -> bool:
        return self.outcome != Outcome.UNTESTED

    @property
    def in_short(self) -> str:
        """The verdict, for a badge."""
        is_qualified = self.outcome in (Outcome.HOLDS_IN_PART, Outcome.HOLDS_WHERE_CLEAR)
        return "holds in part" if is_qualified else self.verdict


def library(machine: Machine) -> str:
    """Names the library that PyTorch's GEMM comes from on that machine."""
    return "cuBLAS" if machine.is_gpu else "the CPU's BLAS"


def _observed(observation: Observation) -> str:
    return f"{with_interval(observation.effect)} for {observation.case.workload} at {observation.case.shape}"


def _evidence(found: ClaimEvidence) -> str:
    observations = found.observations
    if not observations:
        return "The sweep has no shape with the rows that this needs."
    counts = f"Supported in {found.supporting} of {len(observations)} cases and contradicted in {found.contradicting}"
    if found.unclear:
        counts += f"; in {found.unclear} the interval allows either"
    least = _observed(min(observations, key=lambda one: one.effect.value))
    most = _observed(max(observations, key=lambda one: one.effect.value))
    extent = f"is {least}" if len(observations) == 1 else f"runs from {least} to {most}"
    return f"{counts}. The effect {extent}."


def _of_claim(found: ClaimEvidence, machine: Machine) -> WordedClaim:
    claim, test = (text.format(library=library(machine)) for text in CLAIMS[found.claim])
    if found.outcome == Outcome.HOLDS_IN_PART:
        verdict = f"holds only where {on_regions.where(found.region())}"
    else:
        verdict = VERDICTS[found.outcome]
    return WordedClaim(claim=claim, test=test, outcome=found.outcome, verdict=verdict, evidence=_evidence(found))


def _parameters(are_random: bool) -> str:
    return "random" if are_random else "default"


def _condition_clause(condition: Condition) -> str:
    clauses = []
    if condition.variant:
        clauses.append(f"what is left out is {LEFT_OUT[condition.variant]}")
    if condition.random_parameters is not None:
        clauses.append(f"the parameters are {_parameters(condition.random_parameters)}")
    return " and ".join(clauses)


def _omission(omission: Omission) -> str:
    text = f"{LEFT_OUT[omission.variant]} with {_parameters(omission.random_parameters)} parameters"
    if omission.errors:
        text += f" (errors of {min(omission.errors):.2g} to {max(omission.errors):.2g} in norm)"
    return text


def _of_omissions(found: OmissionEvidence) -> WordedClaim:
    if found.outcome == Outcome.HOLDS_IN_PART:
        verdict = f"holds only where {', or where '.join(map(_condition_clause, found.conditions()))}"
    else:
        verdict = VERDICTS[found.outcome]
    sentences = []
    if found.seen:
        sentences.append(f"Shows: {'; '.join(map(_omission, found.seen))}.")
    if found.unseen:
        sentences.append(f"Does not show: {'; '.join(map(_omission, found.unseen))}.")
    return WordedClaim(
        claim="Leaving out the scale, or gamma and beta, shows in the output.",
        test="The two faulty variants, under our judge with random parameters "
        "and under allclose at 1e-4 with default ones.",
        outcome=found.outcome,
        verdict=verdict,
        evidence=" ".join(sentences) or "The sweep ran neither faulty variant.",
    )


def worded(found: ClaimEvidence | OmissionEvidence, machine: Machine) -> WordedClaim:
    """Words one claim, as it was tested on that machine."""
    return _of_claim(found, machine) if isinstance(found, ClaimEvidence) else _of_omissions(found)
