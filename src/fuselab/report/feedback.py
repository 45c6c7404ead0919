"""The text that tells a generator what became of its attempt, to put into its next prompt."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from fuselab.report.notation import digits, duration
from fuselab.store.records import Row, Timing
from fuselab.store.results import notes_on_failed_probes, notes_on_its_kernels
from fuselab.store.speedups import baseline_latency, speedup

MOST_KERNELS = 5
LONGEST_NAME = 80


def _where_time_goes(row: Row) -> str:
    """Gives a line for each of the kernels that take the longest, and one for the rest."""
    kernels = row.footprint.kernels if row.footprint else ()
    calls = Counter(kernel.name for kernel in kernels)
    total_ms: dict[str, float] = defaultdict(float)
    for kernel in kernels:
        total_ms[kernel.name] += kernel.duration_ms
    longest_first = sorted(total_ms, key=lambda name: total_ms[name], reverse=True)
    lines = []
    for name in longest_first[:MOST_KERNELS]:
        repeats = f", called {calls[name]} times" if calls[name] > 1 else ""
        lines.append(f"  {duration(total_ms[name])} in {name[:LONGEST_NAME]}{repeats}")
    if rest := longest_first[MOST_KERNELS:]:
        lines.append(f"  {duration(sum(total_ms[name] for name in rest))} in {len(rest)} others")
    return "\n".join(lines)


def _on_latency(row: Row) -> str:
    lead = f"A {'training step' if row.backward else 'call'} takes {duration(row.latency.median)}"
    baseline = baseline_latency(row)
    effect = speedup(row)
    if not (baseline and effect):
        return f"{lead}."
    return f"{lead}, and eager's {duration(baseline.median)}: a speed-up of {digits(effect.value)}x."


def _on_speed(row: Row, timing: Timing, eager: Row | None) -> Iterator[str]:
    if timing.disturbed:
        yield f"Its timing was disturbed, so do not rely on it: {timing.disturbed}"
    yield _on_latency(row)
    if kernels := _where_time_goes(row):
        yield f"Where its time goes, under the profiler:\n{kernels}"
    if row.own_kernel_share:
        yield f"Kernels of its own take {row.own_kernel_share:.0%} of its time."
    if row.own_kernel and row.device == "cpu":
        yield "On a CPU the profiler sees PyTorch's operators only; the rest of the time is in its own code."
    eagers_kernels = _where_time_goes(eager) if eager else ""
    if eagers_kernels:
        yield f"Where eager's time goes:\n{eagers_kernels}"


def feedback(row: Row, eager: Row | None) -> str:
    """Words a candidate's row: its verdict, and then where it went wrong or where its time goes."""
    verdict = row.verdict
    sizes = f" at {row.shape}" if row.shape.chosen else ""
    lines = [f"Verdict{sizes}: {verdict.status}.", verdict.cause]
    if verdict.machine_fault:
        lines.append("This is a failure of the machine, and says nothing of the code.")
    if verdict.diagnosis:
        lines.append(verdict.diagnosis.location)
    if verdict.status != "correct":
        lines.append(verdict.detail.strip("\n"))
    lines += notes_on_failed_probes(row)
    lines += notes_on_its_kernels(row)
    if row.timing:
        lines += _on_speed(row, row.timing, eager)
    return "\n".join(filter(None, lines))
