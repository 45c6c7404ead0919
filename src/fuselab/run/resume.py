"""Opens a sweep folder for writing: a new one, or one whose rows were made under the same conditions."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fuselab.run import outdated, provenance
from fuselab.spec.errors import UsageError
from fuselab.store.folder import Damaged, SweepFolder
from fuselab.store.records import Bench, Evidence, Manifest

# A job that was pre-empted may come back on another host, so its processor and its driver may change.
MUST_STAY = (
    *("command", "device", "threads", "seed", "precision", "mode", "timing"),
    *("torch", "triton", "cuda", "nvcc", "c++"),
)
MOST_LISTED = 5
OUTDATED = ".outdated"


def _refusal(folder: SweepFolder, reasons: list[str]) -> UsageError:
    more = f"; and {len(reasons) - MOST_LISTED} more" if reasons[MOST_LISTED:] else ""
    return UsageError(f"cannot resume {folder.path}: {'; '.join(reasons[:MOST_LISTED])}{more}. Choose another out=")


class _Found(NamedTuple):
    path: Path
    workload: str
    variant: str
    faulted: bool  # the machine failed, so it holds no verdict
    untimed: bool  # it is correct, and was judged with timed=false
    failed_candidate: bool  # another mapping of its weights could make it right


@contextmanager
def _renamed_if_damaged(path: Path) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        print(f"{error.flaw}; it is kept as {path.name}.damaged", flush=True)
        path.replace(f"{path}.damaged")


def _rows_in(folder: SweepFolder, manifest: Manifest) -> dict[str, _Found]:
    """By key. A damaged record is renamed, and so is measured again."""
    found = {}
    for kind, path in folder.extras.items():
        with _renamed_if_damaged(path):
            folder.extra(kind)
    for path in folder.row_files():
        with _renamed_if_damaged(path):
            row = folder.read_row(path, manifest)
            untimed = row.verdict.status == "correct" and row.family != "faulty" and not row.timing
            failed_candidate = row.family == "candidate" and row.verdict.status != "correct"
            faulted = row.verdict.machine_fault
            found[row.key] = _Found(path, row.workload, row.variant, faulted, untimed, failed_candidate)
    return found


def _changes(old: Manifest, new: Manifest, rows: Collection[_Found]) -> list[str]:
    """The differences that forbid a resume. A user's file may have changed if no verdict that stays rests on it."""
    judged = [row for row in rows if not row.faulted]
    roles = {f"candidate {name}" for name in old.variants.keys() - {row.variant for row in judged}}
    roles |= {f"problem {name}" for name in old.workloads.keys() - {row.workload for row in judged}}
    free = {key for role in roles for key in provenance.keys_of(role)}
    conditions = [change for change in provenance.changed_conditions(old, new) if change.name in MUST_STAY]
    sources = [change for change in provenance.changed_sources(old, new) if change.key not in free]
    return [str(change) for change in (*conditions, *sources)]


def _outdated(old: Manifest, new: Manifest, rows: Mapping[str, _Found], deleted: Collection[str]) -> dict[str, str]:
    """By key, the rows that no longer hold, each with the reason."""
    changed = outdated.changed_candidates(old, new)
    remapped = old.config.get("mapping") != new.config.get("mapping")
    reasons = {}
    for key, row in rows.items():
        if row.variant in deleted:
            reasons[key] = "was deleted, and leaves the scores"
        elif row.variant in changed:
            reasons[key] = "has changed, and is measured again"
        elif remapped and row.failed_candidate and row.variant in new.variants:
            reasons[key] = "is measured again with the new mapping"
    return reasons


def _set_aside(rows: Mapping[str, _Found], reasons: Mapping[str, str]) -> None:
    """Renames those rows' records, and says so."""
    for key in reasons:
        rows[key].path.replace(f"{rows[key].path}{OUTDATED}")
    lines = list(dict.fromkeys(f"{rows[key].variant} {reason}." for key, reason in reasons.items()))
    for line in lines[:MOST_LISTED]:
        print(line, flush=True)
    if lines[MOST_LISTED:]:
        print(f"... and {len(lines) - MOST_LISTED:,} more.", flush=True)
    if lines:
        print(f"The earlier records are kept as *.json{OUTDATED}.", flush=True)


def _both_benches(old: Bench, new: Bench) -> Bench:
    merged = {key: getattr(old, key) | getattr(new, key) for key in ("runs", "attempts", "whole_levels")}
    problems = dict(sorted((old.problems | new.problems).items(), key=lambda item: item[1]))
    left_out = (*(text for text in old.left_out if text.partition("/")[0] not in new.runs), *new.left_out)
    return new.model_copy(update={**merged, "problems": problems, "left_out": left_out})


def _added_to(old: Manifest, new: Manifest, kept: Collection[_Found]) -> Manifest:
    """`kept` are the rows of the candidates and problems that the new command does not name."""
    names = {row.variant for row in kept} - new.variants.keys()
    paths = [declared.path for name, declared in old.variants.items() if name in names and declared.path]
    renewed = {key for name in new.variants for key in provenance.keys_of(f"candidate {name}")}
    update = {
        "variants": {name: v for name, v in old.variants.items() if name in names or name in new.variants}
        | new.variants,
        "sources": {role: checksum for role, checksum in old.sources.items() if role not in renewed} | new.sources,
        "planned_rows": new.planned_rows + len(kept),
        "files": new.files and tuple(dict.fromkeys((new.files[0], *paths, *new.files[1:]))),
    }
    if old.bench and new.bench:
        attempts = {name: attempt for name, attempt in old.bench.attempts.items() if name in names}
        problems = {row.workload: old.bench.problems[row.workload] for row in kept}
        runs = {run: path for run, path in old.bench.runs.items() if run in {a.run for a in attempts.values()}}
        earlier = old.bench.model_copy(update={"attempts": attempts, "problems": problems, "runs": runs})
        bench, ranges = _both_benches(earlier, new.bench), [made.config["problems"] for made in (old, new)]
        update |= {
            "bench": bench,
            "workloads": {name: (old.workloads | new.workloads)[name] for name in bench.problems},
            "workload_paths": {name: (old.workload_paths | new.workload_paths)[name] for name in bench.problems},
            "config": new.config | {"problems": list(dict.fromkeys(ranges[0] + ranges[1])) if all(ranges) else None},
        }
    return new.model_copy(update=update)


def open_for_writing(folder: SweepFolder, manifest: Manifest, planned: Collection[str]) -> set[str]:
    """Saves the manifest, and returns the keys of the finished rows.

    The plan may have grown. It may leave out whole candidates, baselines beside them and problems, but no other row.
    The rows of a candidate that has changed are not finished, and those of a deleted attempt are set aside.
    """
    with folder.shared_lock():
        if not folder.manifest.exists():
            folder.save(manifest)
            return set()
        old = folder.read_manifest()
        every_row, deleted = _rows_in(folder, old), outdated.deleted_attempts(old, manifest)
        reasons = _outdated(old, manifest, every_row, set(deleted))
        rows = {key: row for key, row in every_row.items() if key not in reasons}
        if changed := _changes(old, manifest, rows.values()):
            raise _refusal(folder, changed)
        # A job of a bench plans only its own problems.
        workloads = {key.partition("/")[0] for key in planned} if manifest.bench else old.workloads
        adds = manifest.command in ("check", "bench")
        kept = {
            key: row
            for key, row in rows.items()
            if adds
            and (row.variant not in manifest.variants or (manifest.bench and row.workload not in manifest.workloads))
        }
        unplanned = [
            key for key, row in rows.items() if row.workload in workloads and key not in planned and key not in kept
        ]
        if left_out := sorted(key for key in unplanned if not rows[key].faulted):
            raise _refusal(folder, [f"this command leaves out its row {key}" for key in left_out])
        for key in unplanned:  # such as those of a problem that could not be set up, whose sizes were not known
            rows[key].path.unlink()
        _set_aside(every_row, reasons)  # before the manifest is saved, which would vouch for them
        manifest = _added_to(old, manifest, kept.values()) if kept else manifest
        if manifest.bench:
            bench = manifest.bench.model_copy(update={"deleted": tuple(deleted)})
            manifest = manifest.model_copy(update={"bench": bench})
        manifest = manifest.model_copy(update={key: getattr(old, key) for key in ("id", "started", "machine", "git")})
        if manifest != old:
            folder.save(manifest)
        return {key for key, row in rows.items() if not (row.faulted or (row.untimed and manifest.config["timed"]))}


def add_evidence(folder: SweepFolder, new: Evidence) -> None:
    """The first ceilings stay, since the rows that are there were measured beside them."""
    with folder.shared_lock():
        old = folder.extra(Evidence)
        if new != Evidence():
            merged = {"resources": old.resources | new.resources, "outlines": old.outlines | new.outlines}
            folder.save(new.model_copy(update={"ceilings": old.ceilings or new.ceilings, **merged}))
