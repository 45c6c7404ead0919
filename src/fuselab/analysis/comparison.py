"""Holds each row of one sweep against the same row of another."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Literal

from fuselab.analysis.overview import CAUGHT
from fuselab.analysis.shifts import Shift, shift_of, swing_of, together
from fuselab.analysis.study import Effect, latency, ratio
from fuselab.errors import UsageError
from fuselab.records import Row, Sweep
from fuselab.variants import BASELINE

Outcome = Literal["faster", "slower", "same", "unclear", "verdict", "new", "gone", "baseline"]


@dataclass(frozen=True)
class Change:
    key: str
    outcome: Outcome
    detail: str
    regression: bool = False


@dataclass(frozen=True)
class Comparison:
    rows: list[Change]
    groups: list[Change]  # each variant's rows together, and those of each of its workloads
    swing: float


def _outcome(effect: Effect, threshold: float) -> Outcome:
    bound = 1 + threshold
    if effect.low > bound:
        return "slower"
    if effect.high < 1 / bound:
        return "faster"
    return "same" if 1 / bound <= effect.low and effect.high <= bound else "unclear"


def _direction(value: float, threshold: float) -> Outcome:
    return _outcome(Effect(value, value, value), threshold)


def _groups(rows: Iterable[Row]) -> dict[str, list[str]]:
    """The keys of the rows that one change to a kernel would move together."""
    found = defaultdict(list)
    for row in rows:
        for workload in ("*", row.workload):
            found[f"{workload}/*/{row.variant}"].append(row.key)
    names = {tuple(keys): name for name, keys in found.items() if len(keys) > 1}
    return {name: list(keys) for keys, name in names.items()}


def _judge(shifts: Sequence[Shift], swing: float, threshold: float, one_cpu: bool) -> tuple[Outcome, str]:
    effect = together(shifts, swing)
    outcome, own = _outcome(effect, threshold), geometric_mean(shift.own for shift in shifts)
    if one_cpu and outcome in ("slower", "faster") and _direction(own, threshold) != outcome:
        return "unclear", f"{effect} the time, but it is mostly {BASELINE} that moved"
    return outcome, f"{effect} the time"


def _speed(key: str, shift: Shift, groups: Iterable[Change], swing: float, threshold: float, one_cpu: bool) -> Change:
    outcome, detail = _judge([shift], swing, threshold, one_cpu)
    direction = _direction(shift.sampled.value, threshold)
    if outcome == "unclear" and direction != "same":
        for group in groups:
            if group.outcome == direction:
                outcome, detail = direction, f"{together([shift], swing)} the time, borne out by {group.key}"
    return Change(key, outcome, detail, outcome == "slower")


def _verdict(was: Row, now: Row) -> Change:
    before, after = was.verdict.status, now.verdict.status
    wanted = CAUGHT if now.family == "faulty" else ("correct",)
    worse = before in wanted and after not in (*wanted, "skipped")
    return Change(now.key, "verdict", f"{before} -> {after}. {now.verdict.cause}".strip(), worse)


def _sort_out(olds: Mapping[str, Row], news: Mapping[str, Row], cpu: bool) -> tuple[list[Change], dict[str, Shift]]:
    """The rows that have no ratio to compare, and the shifts of those that have."""
    changes, shifts = [], {}
    for key in {**olds, **news}:
        was, now = olds.get(key), news.get(key)
        if not (was and now):
            changes.append(Change(key, "new" if now else "gone", (now or olds[key]).verdict.status))
        elif was.verdict.status != now.verdict.status:
            changes.append(_verdict(was, now))
        elif not (was.timing and now.timing):
            continue
        elif now.variant == BASELINE:
            changes.append(Change(key, "baseline", f"{ratio(latency(now), latency(was))} the time, not as a ratio"))
        elif shift := shift_of(key, olds, news, cpu=cpu):
            shifts[key] = shift
        else:
            changes.append(Change(key, "unclear", f"{BASELINE} was not timed in both"))
    return changes, shifts


def compare(old: Sweep, new: Sweep, threshold: float) -> Comparison:
    olds, news = ({row.key: row for row in sweep.rows} for sweep in (old, new))
    if not olds.keys() & news.keys():
        raise UsageError("the two folders have no row in common: no variant has the same workload and sizes in both")
    before, after = old.manifest.machine, new.manifest.machine
    cpu = "cpu" in (before.back_end, after.back_end)
    one_cpu = cpu and before.name == after.name
    swing = swing_of(olds, news) if cpu else 1
    changes, shifts = _sort_out(olds, news, cpu)

    groups, groups_of = [], defaultdict(list)
    for name, keys in _groups(news[key] for key in shifts).items():
        outcome, detail = _judge([shifts[key] for key in keys], swing, threshold, one_cpu)
        groups.append(Change(name, outcome, f"over {len(keys)} rows, {detail}"))
        for key in keys:
            groups_of[key].append(groups[-1])
    changes += [_speed(key, shift, groups_of[key], swing, threshold, one_cpu) for key, shift in shifts.items()]
    return Comparison(changes, groups, swing)
