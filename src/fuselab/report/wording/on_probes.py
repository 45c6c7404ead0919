"""Sentences on what a candidate's probes showed."""

from collections.abc import Sequence

from fuselab.verdicts import ProbeResult

LEADS = {"passed": "Probes passed", "refused": "Refused", "dropped": "Not tried"}


def _tally(results: Sequence[ProbeResult], outcome: str) -> list[str]:
    """Names each probe with that outcome, and counts the trials where only some of them had it."""
    failed = {result.probe for result in results if result.outcome == "failed"}
    parts = []
    for probe in dict.fromkeys(result.probe for result in results):
        outcomes: list[str] = [result.outcome for result in results if result.probe == probe]
        count = outcomes.count(outcome)
        if count and not (outcome == "passed" and probe in failed):
            parts.append(probe if count == len(outcomes) else f"{probe} ({count} of {len(outcomes)} trials)")
    return parts


def summary(results: Sequence[ProbeResult]) -> str:
    """Says which probes a candidate passed, which it refused, and which were not tried."""
    tallies = {lead: _tally(results, outcome) for outcome, lead in LEADS.items()}
    return " ".join(f"{lead}: {', '.join(parts)}." for lead, parts in tallies.items() if parts)
