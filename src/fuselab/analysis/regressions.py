"""Compares each row of one sweep with the same row of another, and finds the regressions."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean
from typing import Literal

from fuselab.analysis.noise import RatioChange, Rows, change_of, noise_of, together
from fuselab.analysis.overview import CAUGHT
from fuselab.spec.cases import row_key
from fuselab.spec.terms import BASELINE
from fuselab.store.records import Row, Sweep
from fuselab.store.speedups import Effect, ratio
from fuselab.verdicts import Status, Verdict

Outcome = Literal["faster", "slower", "same", "unclear", "verdict", "new", "gone", "baseline"]


@dataclass(frozen=True)
class InOneFolder:
    """Only one of the sweeps has the row."""

    status: Status


@dataclass(frozen=True)
class NewVerdict:
    """The row's status changed."""

    was: Status
    now: Verdict


@dataclass(frozen=True)
class Disturbed:
    """One of the row's two timings was disturbed."""

    why: str  # as it was recorded


@dataclass(frozen=True)
class BaselineTime:
    """Eager's own time, new over old."""

    effect: Effect


class NoBaseline:
    """Eager was not timed in both sweeps, so there is no ratio to compare."""


class TimedOnce:
    """Only one of the sweeps timed the row."""


class SameSamples:
    """Both sweeps hold one and the same timing of the row, as where a folder was copied."""


@dataclass(frozen=True)
class RelativeTime:
    """The time as a ratio to eager's, new over old, of one row or of several together."""

    effect: Effect
    rows: int
    eager_moved: bool = False  # the ratio changed clearly, and the variant's own time did not
    confirmed_by: str | None = None  # the group whose clear change settles this row's unclear one


Basis = InOneFolder | NewVerdict | Disturbed | BaselineTime | NoBaseline | TimedOnce | SameSamples | RelativeTime


@dataclass(frozen=True)
class Change:
    """What became of one row or one group of rows, and what that rests on."""

    key: str
    outcome: Outcome
    basis: Basis
    regression: bool = False
    undecided: bool = False  # a regression is neither shown nor ruled out


@dataclass(frozen=True)
class Changes:
    """All that changed between two sweeps."""

    rows: list[Change]
    groups: list[Change]  # each variant's rows together, and those of each of its workloads
    noise: float  # run-to-run, as a factor

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.rows if change.regression]

    @property
    def undecided(self) -> list[Change]:
        return [change for change in self.rows if change.undecided]


@dataclass(frozen=True, kw_only=True)
class _SpeedRules:
    """Decides whether rows have become faster or slower."""

    threshold: float
    noise: float
    on_one_cpu: bool  # both sweeps ran on it, so their times can be compared too, and not only their ratios

    def _outcome(self, effect: Effect) -> Outcome:
        bound = 1 + self.threshold
        if effect.low > bound:
            return "slower"
        if effect.high < 1 / bound:
            return "faster"
        return "same" if 1 / bound <= effect.low and effect.high <= bound else "unclear"

    def _direction(self, value: float) -> Outcome:
        """The outcome that a change would have if it were known exactly."""
        return self._outcome(Effect(value, low=value, high=value))

    def of_moves(self, moves: Sequence[RatioChange]) -> tuple[Outcome, RelativeTime]:
        """Decides on some rows together."""
        basis = RelativeTime(together(moves, self.noise), rows=len(moves))
        outcome = self._outcome(basis.effect)
        own_direction = self._direction(geometric_mean(move.own_time for move in moves))
        if self.on_one_cpu and outcome in ("slower", "faster") and own_direction != outcome:
            return "unclear", replace(basis, eager_moved=True)
        return outcome, basis

    def of_row(self, key: str, move: RatioChange, groups: Iterable[Change]) -> Change:
        """Decides on one row. An unclear change counts if one of the row's groups clearly moved the same way.

        No group clears a row that may be slower by its own interval.
        """
        outcome, basis = self.of_moves([move])
        may_be_slower = basis.effect.high > 1 + self.threshold
        direction = self._direction(move.sampled.value)
        can_be_confirmed = direction == "slower" or (direction == "faster" and not may_be_slower)
        confirming = [group.key for group in groups if group.outcome == direction]
        if outcome == "unclear" and can_be_confirmed and confirming:
            outcome = direction
            basis = RelativeTime(basis.effect, rows=1, confirmed_by=confirming[-1])
        is_slower = outcome == "slower"
        return Change(key, outcome, basis, regression=is_slower, undecided=may_be_slower and not is_slower)


def _groups(rows: Iterable[Row]) -> dict[str, list[str]]:
    """Names the sets of rows that one change to a kernel would move together, and lists their keys."""
    found = defaultdict(list)
    for row in rows:
        for workload in ("*", row.workload):
            found[row_key(workload, "*", row.variant)].append(row.key)
    # A variant with one workload has the same rows twice. They keep the narrower name.
    names = {tuple(keys): name for name, keys in found.items() if len(keys) > 1}
    return {name: list(keys) for keys, name in names.items()}


def _is_as_wanted(row: Row) -> bool:
    """True if the row is correct, or is a faulty variant's and was caught."""
    return row.verdict.status in (CAUGHT if row.family == "faulty" else ("correct",))


def _new_verdict(was: Row, now: Row) -> Change:
    basis = NewVerdict(was.verdict.status, now.verdict)
    is_worse = _is_as_wanted(was) and not _is_as_wanted(now)
    if now.verdict.status == "skipped" or now.verdict.machine_fault:
        return Change(now.key, "verdict", basis, undecided=is_worse)
    return Change(now.key, "verdict", basis, regression=is_worse)


def _gone(was: Row, new: Sweep) -> Change:
    """Notes a row that the new sweep lacks. If that sweep is finished, the row was left out on purpose."""
    is_unfinished = len(new.rows) < new.manifest.planned_rows
    return Change(was.key, "gone", InOneFolder(was.verdict.status), undecided=is_unfinished and _is_as_wanted(was))


def _has_same_samples(key: str, old_rows: Rows, new_rows: Rows) -> bool:
    """True if both sweeps hold the same timing of the row, and of the eager that it is held against."""
    was = old_rows[key]
    if not was.timing or was.timing != new_rows[key].timing:
        return False
    eager = row_key(was.workload, was.shape, BASELINE)
    return bool(was.timing.baseline_ms) or old_rows.get(eager) == new_rows.get(eager)


def _compare_row(key: str, old_rows: Rows, new_rows: Rows, *, on_cpu: bool) -> Change | RatioChange | None:
    """Returns how a row's ratio to eager moved, or else what became of the row. None if there is nothing to say."""
    if key not in old_rows:
        return Change(key, "new", InOneFolder(new_rows[key].verdict.status))
    was, now = old_rows[key], new_rows[key]
    if was.verdict.status != now.verdict.status:
        return _new_verdict(was, now)
    if not (was.timing or now.timing):
        return None
    can_be_slower = now.variant != BASELINE  # every time is a ratio to eager's
    if not (was.timing and now.timing):
        return Change(key, "unclear", TimedOnce(), undecided=can_be_slower)
    if why := was.timing.disturbed or now.timing.disturbed:
        return Change(key, "unclear", Disturbed(why), undecided=can_be_slower)
    if now.variant == BASELINE:
        return Change(key, "baseline", BaselineTime(ratio(now.latency, was.latency)))
    return change_of(key, old_rows, new_rows, on_cpu=on_cpu) or Change(key, "unclear", NoBaseline(), undecided=True)


def paired_with(old: Sweep, new: Sweep) -> Sweep:
    """Gives the old bench's attempts the new one's names, if each has one run, so that they compare by sample."""
    if not old.manifest.command == new.manifest.command == "bench":
        return old
    was, now = old.manifest.its_bench, new.manifest.its_bench
    if not len(was.runs) == len(now.runs) == 1:
        return old
    by_place = {(attempt.workload, attempt.sample): name for name, attempt in now.attempts.items()}
    names = {name: by_place.get((attempt.workload, attempt.sample), name) for name, attempt in was.attempts.items()}
    bench = was.model_copy(update={"attempts": {names[name]: attempt for name, attempt in was.attempts.items()}})
    rows = [row.model_copy(update={"variant": names.get(row.variant, row.variant)}) for row in old.rows]
    return old.model_copy(update={"rows": rows, "manifest": old.manifest.model_copy(update={"bench": bench})})


def compare(old: Sweep, new: Sweep, threshold: float) -> Changes:
    """Finds what became of each row. A time has changed if its ratio to eager's has, by more than `threshold`."""
    old_rows = {row.key: row for row in old.rows}
    new_rows = {row.key: row for row in new.rows}
    old_machine, new_machine = old.manifest.machine, new.manifest.machine
    on_cpu = "cpu" in (old_machine.back_end, new_machine.back_end)
    rules = _SpeedRules(
        threshold=threshold,
        noise=noise_of(old_rows, new_rows) if on_cpu else 1,
        on_one_cpu=on_cpu and old_machine.name == new_machine.name,
    )

    compared = {key: _compare_row(key, old_rows, new_rows, on_cpu=on_cpu) for key in new_rows}
    changes = [found for found in compared.values() if isinstance(found, Change)]
    moves = {key: found for key, found in compared.items() if isinstance(found, RatioChange)}

    groups = []
    groups_by_row = defaultdict(list)
    for name, keys in _groups(new_rows[key] for key in moves).items():
        outcome, basis = rules.of_moves([moves[key] for key in keys])
        group = Change(name, outcome, basis)
        groups.append(group)
        for key in keys:
            groups_by_row[key].append(group)
    changes += [rules.of_row(key, move, groups_by_row[key]) for key, move in moves.items()]
    for place, change in enumerate(changes):
        if change.undecided and _has_same_samples(change.key, old_rows, new_rows):
            changes[place] = Change(change.key, "same", SameSamples())
    changes += [_gone(was, new) for key, was in old_rows.items() if key not in new_rows]
    return Changes(changes, groups, rules.noise)
