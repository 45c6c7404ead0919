"""Folds a variant's findings into its verdict. All the rules for which finding prevails are here."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from fuselab.text import plain
from fuselab.verdicts import (
    Diagnosis,
    LimitAmongTies,
    Precision,
    ProbeResult,
    Status,
    Verdict,
    endings,
    probes,
    wording,
)
from fuselab.verdicts import findings as found
from fuselab.verdicts.findings import Finding
from fuselab.verdicts.symptoms import Violation, WrongType

F = TypeVar("F", bound=Finding)
AMONG_TIES = endings.Unjudged(
    "It differs from the reference, but by no more than other choices among the near ties of a top-k would give."
)


class _Decision(NamedTuple):
    status: Status
    sentences: Sequence[str] = ()
    kinds: Sequence[str] = ()
    meets: Precision | None = None


def every(kind: type[F], findings: Iterable[Finding]) -> list[F]:
    """The findings of that type, in the order in which they were made."""
    return [finding for finding in findings if isinstance(finding, kind)]


def first(kind: type[F], findings: Iterable[Finding]) -> F | None:
    return next(iter(every(kind, findings)), None)


def last(kind: type[F], findings: Iterable[Finding]) -> F | None:
    return next(reversed(every(kind, findings)), None)


def first_violation(findings: Iterable[Finding]) -> found.FailedTrial | None:
    """The first trial on which a rule other than accuracy was broken."""
    return next((one for one in every(found.FailedTrial, findings) if isinstance(one.symptom, Violation)), None)


def first_wrong_values(findings: Iterable[Finding]) -> found.FailedTrial | None:
    """The first trial on which a result was inaccurate or of another type."""
    return next((one for one in every(found.FailedTrial, findings) if not isinstance(one.symptom, Violation)), None)


def _searched_kinds(searched: found.Searched) -> list[str]:
    kinds = [mistake.kind for mistake in searched.mistakes]
    if searched.unexplained or not searched.mistakes:
        kinds.append("unknown")
    return kinds


def leaves_room_for_a_doubt(findings: Sequence[Finding]) -> bool:
    """True unless the search has explained a wrong result in a way that no pairing of the tensors could."""
    searched = first(found.Searched, findings)
    if not (searched and (searched.mistakes or searched.location.confined)):
        return True
    # A constructor that folds a factor into a weight gives the same result as a wrong constant.
    return "constant" in _searched_kinds(searched)


def _blamed_on_pairing(findings: Sequence[Finding]) -> str | None:
    """The sentence that says why our pairing of the tensors may be to blame for a wrong result, if it may."""
    searched = first(found.Searched, findings)
    doubt = first(found.PairingDoubt, findings)
    renamed = first(found.Renamed, findings)
    for mistake in searched.mistakes if searched else ():
        if renamed and renamed.own_names.keys() & set(mistake.confusable):
            return wording.of_confusable_mistake(mistake, renamed)
    return wording.of_pairing_doubt(doubt) if doubt and leaves_room_for_a_doubt(findings) else None


def _may_come_from_ties(findings: Sequence[Finding]) -> bool:
    """True if every error is one that other choices among the reference's near ties would give."""
    failed = [check for compared in every(found.Compared, findings) for check in compared.checks if not check.passed]
    has_wrong_type = any(isinstance(one.symptom, WrongType) for one in every(found.FailedTrial, findings))
    if has_wrong_type or not failed:
        return False
    return all(
        isinstance(check.limit, LimitAmongTies) and check.error.norm <= check.limit.settled_otherwise
        for check in failed
    )


def _on_wrong_values(failed: found.FailedTrial, findings: Sequence[Finding]) -> _Decision:
    """Decides on a variant whose only known fault is in its results."""
    if sentence := _blamed_on_pairing(findings):
        return _Decision("unjudged", [sentence], ["mapping"])
    if _may_come_from_ties(findings):
        return _Decision("unjudged", [wording.of_ending(AMONG_TIES)], ["reference"])
    searched = first(found.Searched, findings)
    lacking = first(found.LacksTensors, findings)
    kinds = []
    if any(isinstance(one.symptom, WrongType) for one in every(found.FailedTrial, findings)):
        kinds.append("dtype")
    if lacking:
        kinds.append("missing_tensor")
    lower = first(found.MeetsLowerClass, findings)
    meets = lower.precision if lower else None
    if not searched:
        return _Decision("wrong", [wording.of_wrong_values(failed, lacking, meets)], kinds, meets)
    # A kernel with a logical mistake meets no lower class, even if the mistake's effect is small.
    if any(mistake.kind not in ("precision", "approximation") for mistake in searched.mistakes):
        meets = None
    sentences = [wording.of_cause(searched, failed, lacking, meets), *wording.of_open_questions(searched)]
    if divergence := first(found.Divergence, findings):
        sentences.append(wording.of_divergence(divergence))
    return _Decision("wrong", sentences, [*kinds, *_searched_kinds(searched)], meets)


def _with_second_fault(sentence: str, kind: str, findings: Sequence[Finding]) -> _Decision:
    """Decides on a variant with a fault that may stand beside a mistake in its arithmetic.

    An error that no mistake explains may well come from that fault, and so is not named.
    """
    searched = first(found.Searched, findings)
    failed = first_wrong_values(findings)
    if not (searched and searched.mistakes and failed):
        return _Decision("wrong", [sentence], [kind])
    sentences = [sentence, wording.of_further_cause(searched, failed), *wording.of_open_questions(searched)]
    return _Decision("wrong", sentences, [kind, *_searched_kinds(searched)])


def _decide(findings: Sequence[Finding]) -> _Decision:
    """The strongest finding decides: an ending, a fault, a violation, wrong values, and then a probe."""
    if ending := last(endings.Ending, findings):
        blamed = ending.because if isinstance(ending, endings.NoTruth) else ending
        return _Decision(ending.status, [wording.of_ending(ending)], [blamed.kind])
    if fault := first(found.Fault, findings):
        return _with_second_fault(wording.of_fault(fault), fault.kind, findings)
    if violated := first_violation(findings):
        assert isinstance(violated.symptom, Violation)
        return _with_second_fault(wording.of_failed_trial(violated), violated.symptom.kind, findings)
    if failed := first_wrong_values(findings):
        return _on_wrong_values(failed, findings)
    failed_probe = first(probes.ProbeFailed, findings)
    if failed_probe and first(probes.ProbesAreBinding, findings):
        return _Decision("wrong", [wording.of_failed_probe(failed_probe)], ["probe", *_probe_kinds(failed_probe)])
    return _Decision("correct")


def _probe_kinds(failed: probes.ProbeFailed) -> list[str]:
    if failed.searched:
        return [mistake.kind for mistake in failed.searched.mistakes]
    return [failed.how.kind] if isinstance(failed.how, Violation | endings.Ending) else []


def _probe_result(probed: probes.Probed) -> ProbeResult:
    result = partial(ProbeResult, probe=probed.label.probe, trial=plain(probed.label.trial))
    match probed:
        case probes.ProbeFailed():
            return result(outcome="failed", reason=plain(wording.of_probe_failure(probed)))
        case probes.ProbeRefused(error=error):
            return result(outcome="refused", reason=plain(wording.of_ending(endings.Crashed(error))))
        case probes.ProbeDropped(because=because):
            return result(outcome="dropped", reason=plain(wording.of_ending(because)))
    return result(outcome="passed")


def _diagnosis(searched: found.Searched) -> Diagnosis:
    return Diagnosis(
        trial=searched.check.trial,
        mistake=plain(wording.of_mistakes(searched.mistakes)),
        approximate=searched.approximate,
        tried=searched.tried,
        location=plain(wording.of_location(searched)),
        tensor=searched.check.tensor,
        size=searched.location.size,
        error_map=searched.location.error_map,
    )


def status_of(findings: Sequence[Finding]) -> Status:
    """The status that the findings so far would give."""
    return _decide(findings).status


def verdict_of(findings: Sequence[Finding]) -> Verdict:
    """Returns the verdict that follows from all that was found. Names from a user's code are made safe to print."""
    decision = _decide(findings)
    ending = last(endings.Ending, findings)
    sentences = list(decision.sentences)
    details = [ending.detail if ending else ""]
    if access := first(found.BadAccess, findings):
        sentences.append(wording.of_bad_access(access))
        details.append(access.excerpt)
    searched = first(found.Searched, findings)
    kernelbench = first(found.KernelBenchTest, findings)
    sol_test = first(found.SolTest, findings)
    caught = first(found.CaughtBuild, findings)
    notes = [sentence for note in every(found.Note, findings) for sentence in wording.of_note(note)]
    return Verdict(
        status=decision.status,
        cause=plain(" ".join(sentences)),
        cause_kind="+".join(dict.fromkeys(kind for kind in decision.kinds if kind)),
        machine_fault=bool(ending and ending.machine_fault),
        detail=plain("\n".join(filter(None, details))),
        checks=tuple(check for compared in every(found.Compared, findings) for check in compared.checks),
        meets=decision.meets,
        passes_allclose=kernelbench.passes if kernelbench else None,
        evaluation=sol_test.evaluation if sol_test else None,
        caught_build=plain(caught.error) if caught else "",
        diagnosis=_diagnosis(searched) if searched else None,
        notes=tuple(dict.fromkeys(map(plain, notes))),
        probes=tuple(map(_probe_result, every(probes.Probed, findings))),
    )
