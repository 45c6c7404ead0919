"""Records how a sweep was made (configuration, machine, sources, commits), and compares two such records."""

import hashlib
import subprocess
import uuid
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

from fuselab.backends import KERNELS
from fuselab.spec.config import NOT_RECORDED, Config, parse
from fuselab.spec.sources import File, Files, printable
from fuselab.store.records import Bench, Machine, Manifest
from fuselab.sweep.plan import Selection
from fuselab.variants import CandidateVariant
from fuselab.variants.facts import declaration

KERNEL_SUFFIXES = (".h", ".cpp", ".cu", ".cuh", ".py")
NO_CODE = hashlib.sha256().hexdigest()  # what some folders record for any file that is not Python
HELPER = "a file used by "


def roles_of(role: str) -> tuple[str, str]:
    """The keys in a manifest's `sources` of a user's file, and of the files beside it that it uses."""
    return role, f"{HELPER}{role}"


def _sources(selection: Selection, references: Mapping[str, File]) -> dict[str, str]:
    kernels = (file for file in sorted(KERNELS.rglob("*")) if file.suffix in KERNEL_SUFFIXES)
    contents = {f"kernels/{file.relative_to(KERNELS)}": file.read_bytes() for file in kernels}
    contents |= {f"model {model.name}": model.source.text.encode() for model in selection.models}
    found = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    candidates = {f"candidate {v.name}": v.file for v in selection.variants if isinstance(v, CandidateVariant)}
    for role, file in {**references, **candidates}.items():  # by their roles, so that a folder of them can move
        found |= {role: file.checksum} | ({f"{HELPER}{role}": file.helpers} if file.helpers else {})
    return found


def _commit(folder: Path) -> str | None:
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True, timeout=10)
        return done.stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def _git() -> dict[str, str]:
    checkout = KERNELS.resolve().parent  # has no .git in an installed package, even inside another repository
    found = {"fuselab": (checkout / ".git").exists() and _commit(checkout), "working folder": _commit(Path.cwd())}
    return {name: commit for name, commit in found.items() if commit}


def manifest(
    config: Config,
    overrides: Sequence[str],
    selection: Selection,
    machine: Machine,
    planned_rows: int,
    files: Files | None,
    references: Mapping[str, File],
    bench: Bench | None,
) -> Manifest:
    return Manifest(
        id=uuid.uuid4().hex,
        started=datetime.now(UTC),
        overrides=[text for text in overrides if parse(text).key_or_group.partition(".")[0] not in NOT_RECORDED],
        config=config.model_dump(mode="json", exclude=NOT_RECORDED),
        machine=machine,
        workloads={workload.name: workload.formula for workload in selection.workloads},
        variants={variant.name: declaration(variant, machine.back_end) for variant in selection.variants},
        planned_rows=planned_rows,
        files=tuple(printable(file.source.path) for file in (files.reference, *files.candidates)) if files else (),
        models=tuple(printable(model.source.path) for model in selection.models),
        bench=bench,
        sources=_sources(selection, references),
        git=_git(),
    )


def conditions(made: Manifest) -> dict[str, object]:
    """All that can make one row differ between two sweeps, by name."""
    machine = made.machine
    return {
        "command": made.command,
        "device": machine.name,
        **({"threads": machine.threads} if machine.back_end == "cpu" else {"processor": machine.processor}),
        **{key: made.config.get(key) for key in ("seed", "precision", "mode", "mapping", "timing")},
        **machine.versions,
        **{f"commit of {name}": commit for name, commit in made.git.items()},
    }


def differences(old: Manifest, new: Manifest) -> dict[str, str]:
    """By the condition's name. A source that only one of the two has is no difference."""
    was, now = conditions(old), conditions(new)
    found = {
        name: f"{name} was {was.get(name, 'missing')} and is {now.get(name, 'missing')}"
        for name in was | now
        if was.get(name) != now.get(name)
    }
    edited = [name for name, digest in old.sources.items() if digest not in (new.sources.get(name, digest), NO_CODE)]
    return found | {f"source {name}": f"the source of {name} has changed" for name in edited}
