"""Adds to a candidate's judgement what only a file can be asked: whether it tampered, and how its weights paired.

The questions are answered in the candidate's process. No answer can make a wrong candidate correct.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from fuselab.formats.kernelbench import caught_builds, pairing_doubts, seeding, tampering
from fuselab.formats.kernelbench.candidate import Candidate
from fuselab.formats.kernelbench.loading import loaded
from fuselab.judge.policy import TIMED
from fuselab.judge.subject import Setup
from fuselab.judge.trials import set_up
from fuselab.judge.truth import Judgement
from fuselab.verdicts import findings as found
from fuselab.verdicts import fold
from fuselab.verdicts.endings import Ending, Tampering

# How its forward pass came out. `faulty` is a fault that no pairing explains, and `rounded` meets a lower class.
Outcome = Literal["faulty", "right", "rounded", "wrong"]
OnPairing = found.PairedByOrder | found.LacksTensors | found.Renamed | found.PairingDoubt | found.PairingUntried


@dataclass(frozen=True, kw_only=True)
class Review:
    """What the candidate's own process knows of it."""

    tampered: Tampering | None = None
    caught: found.CaughtBuild | None = None
    on_pairing: tuple[OnPairing, ...] = ()
    rules_out_a_search: bool = False


def _outcome_of(judgement: Judgement) -> Outcome:
    if fold.first(found.Fault, judgement.findings) or fold.first_violation(judgement.findings):
        return "faulty"
    if not judgement.wrong or all(check.passed for check in judgement.wrong.checks if check.role != "gradient"):
        return "right"
    return "rounded" if fold.first(found.MeetsLowerClass, judgement.findings) else "wrong"


def _on_pairing(
    candidate: Candidate, setup: Setup, outcome: Outcome, *, is_very_slow: bool
) -> tuple[list[OnPairing], bool]:
    """Finds what the pairing of the tensors has to do with a wrong result, and whether that rules out a search."""
    pairing = candidate.instance(setup).pairing
    findings: list[OnPairing] = []
    if guessed := pairing_doubts.guesses(pairing):
        findings.append(found.PairedByOrder(guessed))
    if outcome == "right":  # a right forward pass vouches for the pairing
        return findings, False
    lacking = pairing_doubts.lacking(candidate, pairing, setup, is_very_slow=is_very_slow)
    if lacking:  # no mapping could make it right
        return [*findings, lacking], False
    findings.append(pairing_doubts.renamed(pairing))
    if outcome == "rounded":  # a result that meets a lower class cannot have the wrong weights
        return findings, False
    if doubt := pairing_doubts.evident(pairing):
        # No mutation of the reference could stand for values that we never set.
        return [*findings, doubt], pairing.may_hold_unpaired
    if is_very_slow:
        findings.append(found.PairingUntried())
    elif doubt := pairing_doubts.by_calls(candidate, pairing, setup, is_very_slow=False):
        findings.append(doubt)
    return findings, False


def review(candidate: Candidate, outcome: Outcome, *, is_very_slow: bool) -> Review:
    """Looks at a candidate that has just been judged in this process."""
    setup = set_up(loaded(candidate.case).subject, TIMED)
    if tampered := tampering.find(candidate, setup.model):
        return Review(tampered=tampered)
    error = caught_builds.first_errors.get(candidate.source)
    caught = found.CaughtBuild(error) if error else None
    if outcome == "faulty":
        return Review(caught=caught)
    # What a new instance holds says nothing of the values that it draws when it is called.
    spares_calls = is_very_slow and candidate.source not in seeding.draws_in_a_call
    findings, rules_out_a_search = _on_pairing(candidate, setup, outcome, is_very_slow=spares_calls)
    return Review(caught=caught, on_pairing=tuple(findings), rules_out_a_search=rules_out_a_search)


def reviewed(judgement: Judgement, ask: Callable[[Outcome], Review]) -> Judgement:
    """Completes the judgement of a candidate. `ask` has its process make the `review`."""
    if fold.first(Ending, judgement.findings):  # it was not run
        return judgement
    answer = ask(_outcome_of(judgement))
    wrong = judgement.wrong
    if wrong and (answer.tampered or answer.rules_out_a_search):
        wrong.discard()
        wrong = None
    if answer.tampered:
        return Judgement([answer.tampered])
    caught = [answer.caught] if answer.caught else []
    return Judgement([*judgement.findings, *caught, *answer.on_pairing], wrong)
