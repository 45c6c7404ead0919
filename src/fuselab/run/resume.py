"""Opens a sweep folder for writing: a new one, or one whose rows were made under the same conditions."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fuselab.run import merging, outdated, provenance
from fuselab.spec.errors import UsageError
from fuselab.store.folder import Damaged, SweepFolder
from fuselab.store.records import Evidence, Manifest, Row

# The conditions that forbid a resume if they change. A job that was pre-empted may come back on another host, so the
# processor and the driver are not among them.
SETTINGS_THAT_MUST_STAY = ("command", "benchmark", "device", "threads", "seed", "precision", "mode", "timing", "call")
TOOLS_THAT_MUST_STAY = ("torch", "triton", "cuda", "nvcc", "c++")
MUST_STAY = SETTINGS_THAT_MUST_STAY + TOOLS_THAT_MUST_STAY
SETTINGS_OF_VERDICTS = ("backward", "probes", "strict")  # if one changes, candidates are measured again
SETTINGS_OF_FAILURES = ("confine", "allow", "limits")  # if one changes, those that were not correct are
FIRST_COMMANDS_FIELDS = ("id", "started", "machine", "git")  # of the manifest; a resume leaves them as they are
MOST_LISTED = 5
OUTDATED = ".outdated"


@dataclass(frozen=True, kw_only=True)
class _Recorded:
    """What a resume needs to know of a row in the folder."""

    path: Path
    workload: str
    variant: str
    machine_fault: bool  # so it holds no verdict
    lacks_its_timing: bool  # it is correct, and was judged with timed=false
    is_candidate: bool
    is_correct: bool

    @classmethod
    def of(cls, row: Row, path: Path) -> "_Recorded":
        is_correct = row.verdict.status == "correct"
        return cls(
            path=path,
            workload=row.workload,
            variant=row.variant,
            machine_fault=row.verdict.machine_fault,
            lacks_its_timing=is_correct and row.family != "faulty" and not row.timing,
            is_candidate=row.family == "candidate",
            is_correct=is_correct,
        )

    def is_finished(self, *, timed: bool) -> bool:
        return not (self.machine_fault or (timed and self.lacks_its_timing))


Rows = Mapping[str, _Recorded]  # by their keys


def _refusal(folder: SweepFolder, reasons: list[str]) -> UsageError:
    listed = "; ".join(reasons[:MOST_LISTED])
    if len(reasons) > MOST_LISTED:
        listed += f"; and {len(reasons) - MOST_LISTED} more"
    return UsageError(f"cannot resume {folder.path}: {listed}. Choose another out=")


@contextmanager
def _renamed_if_damaged(path: Path) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        print(f"{error.flaw}; it is kept as {path.name}.damaged", flush=True)
        path.replace(f"{path}.damaged")


def _read_rows(folder: SweepFolder, manifest: Manifest) -> Rows:
    """Reads every record. A damaged one is renamed, and so is measured again."""
    for kind, path in folder.extras.items():
        with _renamed_if_damaged(path):
            folder.extra(kind)
    rows = {}
    for path in folder.row_files():
        with _renamed_if_damaged(path):
            row = folder.read_row(path, manifest)
            rows[row.key] = _Recorded.of(row, path)
    return rows


def _outdated_rows(old: Manifest, new: Manifest, rows: Rows, deleted: Collection[str]) -> dict[str, str]:
    """Finds the rows that no longer hold. Gives each one's key with what to say of its variant."""
    changed = outdated.changed_candidates(old, new)
    has_new_mapping = old.config.get("mapping") != new.config.get("mapping")
    settings = [key for key in SETTINGS_OF_VERDICTS if old.config.get(key) != new.config.get(key)]
    terms = [key for key in SETTINGS_OF_FAILURES if key in old.config and old.config[key] != new.config[key]]
    reasons = {}
    for key, row in rows.items():
        is_named_candidate = row.is_candidate and row.variant in new.variants
        if row.variant in deleted:
            reasons[key] = "was deleted, and leaves the scores"
        elif row.variant in changed:
            reasons[key] = "has changed, and is measured again"
        elif has_new_mapping and is_named_candidate and not row.is_correct:
            reasons[key] = "is measured again with the new mapping"
        elif terms and is_named_candidate and not row.is_correct:
            reasons[key] = f"is measured again with the new value of {terms[0]}"
        elif settings and is_named_candidate:
            reasons[key] = f"is measured again with the new value of {settings[0]}"
    return reasons


def _forbidden_changes(old: Manifest, new: Manifest, rows: Rows) -> list[str]:
    """Words the differences that forbid a resume. A user's file may change if none of these verdicts rests on it."""
    judged = [row for row in rows.values() if not row.machine_fault]
    free_roles = [f"candidate {name}" for name in old.variants.keys() - {row.variant for row in judged}]
    free_roles += [f"problem {name}" for name in old.workloads.keys() - {row.workload for row in judged}]
    free_keys = {key for role in free_roles for key in provenance.keys_of(role)}
    conditions = [change for change in provenance.changed_conditions(old, new) if change.name in MUST_STAY]
    sources = [change for change in provenance.changed_sources(old, new) if change.key not in free_keys]
    return [str(change) for change in (*conditions, *sources)]


def _stays_unnamed(row: _Recorded, new: Manifest) -> bool:
    """True for a row that stays in the folder although the new command does not name its variant or its problem."""
    match new.command:
        case "sweep":
            return False
        case "check":
            return row.variant not in new.variants
        case "bench":
            return row.variant not in new.variants or row.workload not in new.workloads


def _unplanned(new: Manifest, rows: Rows, planned: Collection[str]) -> Rows:
    """Finds the rows that the new command should have planned, and has not."""
    unplanned = {key: row for key, row in rows.items() if key not in planned and not _stays_unnamed(row, new)}
    if new.command != "bench":
        return unplanned
    # A job of a bench plans only its own problems.
    own_problems = {key.partition("/")[0] for key in planned}
    return {key: row for key, row in unplanned.items() if row.workload in own_problems}


def _set_aside(rows: Rows, reasons: Mapping[str, str]) -> None:
    """Renames the records of the rows that have a reason, and says so."""
    if not reasons:
        return
    for key in reasons:
        rows[key].path.replace(f"{rows[key].path}{OUTDATED}")
    lines = list(dict.fromkeys(f"{rows[key].variant} {reason}." for key, reason in reasons.items()))
    for line in lines[:MOST_LISTED]:
        print(line, flush=True)
    if len(lines) > MOST_LISTED:
        print(f"... and {len(lines) - MOST_LISTED:,} more.", flush=True)
    print(f"The earlier records are kept as *.json{OUTDATED}.", flush=True)


def _manifest_to_save(old: Manifest, new: Manifest, rows: Rows, deleted: Sequence[str]) -> Manifest:
    kept = [(row.workload, row.variant) for row in rows.values() if _stays_unnamed(row, new)]
    merged = merging.with_kept_rows(old, new, kept) if kept else new
    update = {field: getattr(old, field) for field in FIRST_COMMANDS_FIELDS}
    if merged.command == "bench":
        update["bench"] = merged.its_bench.model_copy(update={"deleted": tuple(deleted)})
    return merged.model_copy(update=update)


def _resume(folder: SweepFolder, new: Manifest, planned: Collection[str]) -> set[str]:
    old = folder.read_manifest()
    every_row = _read_rows(folder, old)
    deleted = outdated.deleted_attempts(old, new)
    reasons = _outdated_rows(old, new, every_row, set(deleted))
    rows = {key: row for key, row in every_row.items() if key not in reasons}

    if changes := _forbidden_changes(old, new, rows):
        raise _refusal(folder, changes)
    unplanned = _unplanned(new, rows, planned)
    if left_out := sorted(key for key, row in unplanned.items() if not row.machine_fault):
        raise _refusal(folder, [f"this command leaves out its row {key}" for key in left_out])

    # These hold no verdict. A problem that could not be set up has such rows, at sizes that were not yet known.
    for row in unplanned.values():
        row.path.unlink()
    _set_aside(every_row, reasons)  # before the manifest is saved, which would vouch for them
    manifest = _manifest_to_save(old, new, rows, deleted)
    if manifest != old:
        folder.save(manifest)
    return {key for key, row in rows.items() if row.is_finished(timed=new.config["timed"])}


def open_for_writing(folder: SweepFolder, manifest: Manifest, planned: Collection[str]) -> set[str]:
    """Saves the manifest, and returns the keys of the finished rows. `planned` are the keys of the command's rows.

    The plan may have grown. It may leave out whole candidates, baselines beside them and problems, but no other row.
    The rows of a candidate that has changed are not finished, and those of a deleted attempt are set aside.
    """
    with folder.shared_lock():
        if folder.manifest.exists():
            return _resume(folder, manifest, planned)
        folder.save(manifest)
        return set()


def add_evidence(folder: SweepFolder, new: Evidence) -> None:
    """Adds to the folder's evidence. The first ceilings stay, since the earlier rows were measured beside them."""
    with folder.shared_lock():
        old = folder.extra(Evidence)
        merged = Evidence(
            ceilings=old.ceilings or new.ceilings,
            resources=old.resources | new.resources,
            outlines=old.outlines | new.outlines,
            notes=new.notes,
        )
        folder.save(merged)
