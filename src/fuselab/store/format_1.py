"""All that is known of how format 1 differs on disk from the records in memory.

The releases that wrote this format kept some facts in other fields, or not at all. Each function here takes the fields
of one record as they were read, and returns them as they are written today.
"""

import hashlib
from typing import Any

STORED_NAMES = {"diagnosis": "autopsy", "error": "loss"}  # by the name in memory
NO_CODE = hashlib.sha256().hexdigest()  # the checksum that 7f1ae41 gave any file that was not Python
DOUBT = "Its "  # how 9b4e10f began a timing's note that casts doubt on the speed-up

Fields = dict[str, Any]


def _command(fields: Fields) -> str:
    if fields.get("bench"):
        return "bench"
    return "check" if fields.get("files") else "sweep"


def manifest(fields: Fields) -> Fields:
    """Adds the command, and moves users' paths out of the fields for a formula and an idea."""
    if "command" in fields:
        return fields
    command = _command(fields)
    workloads = fields.get("workloads", {})
    variants = dict(fields.get("variants", {}))
    are_users = command != "sweep" or bool(fields.get("models"))
    for name, declared in variants.items():
        if command != "sweep" and declared["idea"].startswith("/"):
            variants[name] = declared | {"idea": "", "path": declared["idea"]}
    sources = {role: checksum for role, checksum in fields.get("sources", {}).items() if checksum != NO_CODE}
    return fields | {
        "command": command,
        "workloads": dict.fromkeys(workloads, "") if are_users else workloads,
        "workload_paths": workloads if are_users else {},
        "variants": variants,
        "sources": sources,
    }


def _check(fields: Fields) -> Fields:
    is_output = fields["tensor"].partition(" ")[0] == "output"
    return {"role": "output" if is_output else "buffer"} | fields


def row(fields: Fields) -> Fields:
    """Moves `own_kernel` out of the footprint, gives each check its role, and takes the doubts out of the notes."""
    upgraded = dict(fields)
    verdict, timing, footprint = (fields.get(part) or {} for part in ("verdict", "timing", "footprint"))
    if "own_kernel" in footprint:
        upgraded["own_kernel"] = footprint["own_kernel"]
    if "checks" in verdict:
        upgraded["verdict"] = verdict | {"checks": [_check(check) for check in verdict["checks"]]}
    if doubts := [note for note in timing.get("notes", ()) if note.startswith(DOUBT)]:
        upgraded["timing"] = timing | {
            "doubts": doubts,
            "notes": [note for note in timing["notes"] if note not in doubts],
        }
    return upgraded
