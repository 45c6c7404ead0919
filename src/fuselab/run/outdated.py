"""Finds the rows of a folder that no longer speak of the user's files, so that only those are measured again."""

import os
from pathlib import Path

from fuselab.run import provenance
from fuselab.store.records import Manifest


def changed_candidates(old: Manifest, new: Manifest) -> set[str]:
    """The candidates of the new command whose file, or a file that it uses, is not as the folder records it."""
    changed = set()
    for name in old.variants.keys() & new.variants.keys():
        roles = provenance.keys_of(f"candidate {name}")
        if any(old.sources.get(role) != new.sources.get(role) for role in roles):
            changed.add(name)
    return changed


def deleted_attempts(old: Manifest, new: Manifest) -> list[str]:
    """The recorded attempts whose run the new command names, and whose file is no longer in it."""
    if not (old.bench and new.bench):
        return []
    deleted = []
    for name in (*old.bench.deleted, *old.bench.attempts):
        run, _, stem = name.rpartition(".")
        if run in new.bench.runs:
            files = (Path(new.bench.runs[run], stem + suffix) for suffix in (".py", ".md"))
            is_gone = not any(map(os.path.lexists, files))
        else:
            is_gone = name in old.bench.deleted
        if is_gone:
            deleted.append(name)
    return deleted
