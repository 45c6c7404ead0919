"""Adds to a candidate's judgement what only a file can be asked: whether it tampered, and how its weights paired."""

from fuselab.formats.kernelbench import caught_builds, pairing_doubts, tampering
from fuselab.formats.kernelbench.candidate import Candidate
from fuselab.formats.kernelbench.loading import loaded
from fuselab.formats.kernelbench.weights import Pairing
from fuselab.judge.policy import TIMED
from fuselab.judge.subject import Setup
from fuselab.judge.trials import set_up
from fuselab.judge.truth import Judgement
from fuselab.verdicts import findings as found
from fuselab.verdicts import fold
from fuselab.verdicts.endings import Ending


def _without_search(judgement: Judgement, findings: list[found.Finding]) -> Judgement:
    if judgement.wrong:
        judgement.wrong.discard()
    return Judgement(findings)


def _with_pairing(candidate: Candidate, pairing: Pairing, setup: Setup, judgement: Judgement) -> Judgement:
    """Adds what the pairing of the tensors has to do with a wrong result."""
    findings = list(judgement.findings)
    if guessed := pairing_doubts.guesses(pairing):
        findings.append(found.PairedByOrder(guessed))
    if not judgement.wrong or all(check.passed for check in judgement.wrong.checks if check.role != "gradient"):
        return Judgement(findings, judgement.wrong)  # a right forward pass vouches for the pairing
    if lacking := pairing_doubts.lacking(candidate, pairing, setup):  # no mapping could make it right
        return Judgement([*findings, lacking], judgement.wrong)
    findings.append(pairing_doubts.renamed(pairing))
    # A result that meets a lower class cannot have the wrong weights.
    doubt = None if fold.first(found.MeetsLowerClass, findings) else pairing_doubts.doubt(candidate, pairing, setup)
    if doubt and pairing.may_hold_unpaired:  # no mutation of the reference could stand for values that we never set
        return _without_search(judgement, [*findings, doubt])
    return Judgement([*findings, doubt] if doubt else findings, judgement.wrong)


def reviewed(candidate: Candidate, judgement: Judgement) -> Judgement:
    """Completes the judgement of a candidate that has just been judged in this process."""
    if fold.first(Ending, judgement.findings):  # it was not run
        return judgement
    setup = set_up(loaded(candidate.case).subject, TIMED)
    if tampered := tampering.find(candidate, setup.model):
        return _without_search(judgement, [tampered])
    if error := caught_builds.first_errors.get(candidate.source):
        judgement.findings.append(found.CaughtBuild(error))
    if fold.first(found.Fault, judgement.findings) or fold.first_violation(judgement.findings):
        return judgement
    return _with_pairing(candidate, candidate.instance(setup).pairing, setup, judgement)
