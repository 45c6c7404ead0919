"""Finds the rows of a folder that no longer speak of the user's files, so that only those are measured again."""

import os
from pathlib import Path

from fuselab.formats.sol import solutions
from fuselab.formats.sol.reading import Broken
from fuselab.run import provenance
from fuselab.store.records import Bench, Manifest, run_and_stem


def changed_candidates(old: Manifest, new: Manifest) -> set[str]:
    """Names the new command's candidates whose file, or a file that it uses, is not as the folder records it."""
    changed = set()
    for name in old.variants.keys() & new.variants.keys():
        keys = provenance.keys_of(f"candidate {name}")
        if any(old.sources.get(key) != new.sources.get(key) for key in keys):
            changed.add(name)
    return changed


def _solution_is_gone(name: str, old: Bench, new: Bench, folder: str) -> bool:
    """True unless the solution of that name is still in the folder, and still attempts a problem as it did."""
    if name in new.attempts:
        return False
    if name not in old.attempts:
        return True
    attempt = old.attempts[name]
    try:
        return solutions.definition_named_in(Path(folder, attempt.file)) != old.written[attempt.workload].definition
    except Broken:
        return True


def deleted_attempts(old: Manifest, new: Manifest) -> list[str]:
    """Names the recorded attempts whose files are gone. It looks only into the runs that the new command names."""
    if not old.command == new.command == "bench":
        return []
    recorded, folders = old.its_bench, new.its_bench.runs
    deleted = []
    for name in (*recorded.deleted, *recorded.attempts):
        run, stem = run_and_stem(name)
        if run in folders and recorded.benchmark != "KernelBench":
            is_gone = _solution_is_gone(name, recorded, new.its_bench, folders[run])
        elif run in folders:
            files = (Path(folders[run], stem + suffix) for suffix in (".py", ".md"))
            is_gone = not any(map(os.path.lexists, files))
        else:
            is_gone = name in recorded.deleted
        if is_gone:
            deleted.append(name)
    return deleted
