"""Sentences on a check: how many candidates are right, which is fastest, and why."""

from collections.abc import Sequence

from fuselab.analysis import candidates
from fuselab.analysis.candidates import AgainstEager, Fastest, GapByRole, HiddenFromTrace, NoLibraryGemm, Outcome
from fuselab.analysis.kernels import TraceConflict
from fuselab.analysis.scores import NOT_JUDGED
from fuselab.analysis.timings import gain
from fuselab.report.notation import comparison, comparison_with_interval, digits, duration, is_or_are, listed
from fuselab.report.wording import on_kernels
from fuselab.spec.terms import BASELINE
from fuselab.store.records import Footprint, Row

ROLES = {"gemm": "matrix products", "epilogue": "the other kernels"}
MIB = 2**20


def tally(outcomes: Sequence[Outcome]) -> list[str]:
    """Says how many candidates are correct, and how many wrong ones KernelBench's test would pass."""
    if not outcomes:
        return ["No candidate was judged."]
    if len(outcomes) == 1:
        sentences = [f"The verdict on {outcomes[0].row.variant} is {outcomes[0].status}."]
    else:
        correct = sum(outcome.status == "correct" for outcome in outcomes)
        unjudged = sum(outcome.status in NOT_JUDGED for outcome in outcomes)
        if unjudged == len(outcomes):
            return [f"None of the {unjudged} candidates could be judged."]
        aside = f", and {unjudged} could not be judged" if unjudged else ""
        sentences = [f"{correct} of {len(outcomes)} candidates {is_or_are(correct)} correct{aside}."]
    if missed := len(candidates.missed_by_kernelbench(outcomes)):
        sentences.append(f"KernelBench's test would pass {missed} that {is_or_are(missed)} wrong.")
    return sentences


def headline(fastest: Fastest | None, eager: Row | None) -> list[str]:
    """Names the fastest correct candidate, and holds it against PyTorch, fuselab and the other candidates."""
    if not fastest:
        aside = f", and {BASELINE} takes {duration(eager.latency.median)}" if eager else ""
        return [f"No correct candidate has a timing to rely on{aside}."]
    best = fastest.row
    sentences = [f"The fastest correct candidate is {best.variant}, at {duration(best.latency.median)}."]
    clauses = []
    if baseline := fastest.baseline:
        clauses.append(f"{comparison(gain(best, baseline))} {baseline.variant}, the best {baseline.precision} baseline")
    clauses += [f"{comparison(gain(best, row))} fuselab's own, {row.variant}" for row in fastest.tuned]
    if clauses:
        sentences.append(f"In {best.precision} it is {', and '.join(clauses)}.")
    if fastest.rivals:
        sentences.append(f"It is within the noise of {listed(fastest.rivals)}.")
    return sentences


def _gap(reason: candidates.Reason) -> str:
    """Says where the trace puts the gap."""
    match reason:
        case NoLibraryGemm(own_ms, eagers_gemm_ms):
            return (
                f"It calls no library GEMM: its kernels take {duration(own_ms)}, "
                f"and eager's matrix products {duration(eagers_gemm_ms)}."
            )
        case GapByRole(gap_ms, extra_ms):
            parts = []
            for role, ms in extra_ms.items():
                if ms:
                    parts.append(f"{duration(abs(ms))} {'more' if ms > 0 else 'less'} in {ROLES[role]}")
            return f"Of a gap of {duration(gap_ms)}, it spends {' and '.join(parts)}."
    return "The trace does not show the gap, which lies between the kernels or in the host's work."


def _memory_clause(own: Footprint, eagers: Footprint) -> str:
    return f"holds {digits(own.peak_bytes / MIB)} MiB at its peak against {digits(eagers.peak_bytes / MIB)}"


def _kernels_clause(own: Footprint, eagers: Footprint, device: str) -> str:
    noun = "operator" if device == "cpu" else "kernel"
    plural = "" if len(own.kernels) == 1 else "s"
    return f"runs {len(own.kernels)} {noun}{plural} against {len(eagers.kernels)}"


def against_eager(found: AgainstEager) -> str:
    """Says how a row stands against eager, and what the two traces give as the reason."""
    lead = f"It is {comparison_with_interval(found.effect)} {BASELINE}."
    own, eagers = found.row.footprint, found.eager.footprint
    if not (found.reason and own and eagers):
        return lead
    if isinstance(found.reason, TraceConflict):
        return f"{lead} {on_kernels.trace_conflict(found.reason)}"
    memory = _memory_clause(own, eagers)
    if isinstance(found.reason, HiddenFromTrace):
        return f"{lead} It {memory}. On a CPU the trace does not see inside compiled code, so it gives no reason."
    return f"{lead} {_gap(found.reason)} It {_kernels_clause(own, eagers, found.row.device)}, and {memory}."
