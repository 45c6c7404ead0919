"""The text that tells a generator what became of its attempt, to put into its next prompt."""

from collections import Counter
from collections.abc import Iterator

from fuselab.analysis.timings import digits, duration, latency
from fuselab.measure.statistics import estimate
from fuselab.store.records import Row, Timing
from fuselab.store.results import notes_on_its_kernels

MOST_KERNELS, LONGEST_NAME = 5, 80


def _where_time_goes(row: Row) -> str:
    times: dict[str, float] = {}
    kernels = row.footprint.kernels if row.footprint else ()
    for kernel in kernels:
        times[kernel.name] = times.get(kernel.name, 0) + kernel.duration_ms
    calls, longest = Counter(kernel.name for kernel in kernels), sorted(times, key=times.__getitem__, reverse=True)
    lines = [
        f"  {duration(times[name])} in {name[:LONGEST_NAME]}" + f", called {calls[name]} times" * (calls[name] > 1)
        for name in longest[:MOST_KERNELS]
    ]
    if rest := longest[MOST_KERNELS:]:
        lines.append(f"  {duration(sum(times[name] for name in rest))} in {len(rest)} others")
    return "\n".join(lines)


def _on_speed(row: Row, timing: Timing, eager: Row | None) -> Iterator[str]:
    mine = latency(row).median
    if timing.disturbed:
        yield f"Its timing was disturbed, so do not rely on it: {timing.disturbed}"
    if timing.baseline_ms:
        theirs = estimate(timing.baseline_ms).median
        yield f"A call takes {duration(mine)}, and eager's {duration(theirs)}: a speed-up of {digits(theirs / mine)}x."
    else:
        yield f"A call takes {duration(mine)}."
    if kernels := _where_time_goes(row):
        yield f"Where its time goes, under the profiler:\n{kernels}"
    if row.own_kernel and row.device == "cpu":
        yield "On a CPU the profiler sees PyTorch's operators only; the rest of the time is in its own code."
    if eager and (kernels := _where_time_goes(eager)):
        yield f"Where eager's time goes:\n{kernels}"


def feedback(row: Row, eager: Row | None) -> str:
    verdict = row.verdict
    sizes = f" at {row.shape}" if row.shape.chosen else ""
    lines = [f"Verdict{sizes}: {verdict.status}.", verdict.cause]
    if verdict.machine_fault:
        lines.append("This is a failure of the machine, and says nothing of the code.")
    if verdict.diagnosis and verdict.diagnosis.location not in verdict.cause:
        lines.append(verdict.diagnosis.location)
    if verdict.status != "correct":
        lines.append(verdict.detail.strip("\n"))
    lines += notes_on_its_kernels(row)
    if row.timing:
        lines += _on_speed(row, row.timing, eager)
    return "\n".join(filter(None, lines))
