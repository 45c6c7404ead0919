"""Finds the rows of a folder that no longer speak of the user's files, so that only those are measured again."""

import os
from pathlib import Path

from fuselab.run import provenance
from fuselab.store.records import Manifest, run_and_stem


def changed_candidates(old: Manifest, new: Manifest) -> set[str]:
    """Names the new command's candidates whose file, or a file that it uses, is not as the folder records it."""
    changed = set()
    for name in old.variants.keys() & new.variants.keys():
        keys = provenance.keys_of(f"candidate {name}")
        if any(old.sources.get(key) != new.sources.get(key) for key in keys):
            changed.add(name)
    return changed


def deleted_attempts(old: Manifest, new: Manifest) -> list[str]:
    """Names the recorded attempts whose files are gone. It looks only into the runs that the new command names."""
    if not old.command == new.command == "bench":
        return []
    recorded, folders = old.its_bench, new.its_bench.runs
    deleted = []
    for name in (*recorded.deleted, *recorded.attempts):
        run, stem = run_and_stem(name)
        if run in folders:
            files = (Path(folders[run], stem + suffix) for suffix in (".py", ".md"))
            is_gone = not any(map(os.path.lexists, files))
        else:
            is_gone = name in recorded.deleted
        if is_gone:
            deleted.append(name)
    return deleted
