"""Records how a sweep was made (configuration, machine, sources, commits), and compares two such records."""

import hashlib
import subprocess
import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from fuselab.build import KERNELS
from fuselab.plan.experiment import Experiment
from fuselab.plan.request import Selection
from fuselab.run import confinement
from fuselab.spec.config import NOT_RECORDED
from fuselab.spec.overrides import parse
from fuselab.spec.workloads import BuiltInWorkload
from fuselab.store.records import Machine, Manifest
from fuselab.variants.facts import declaration

KERNEL_SUFFIXES = (".h", ".cpp", ".cu", ".cuh", ".py")
GIT_TIMEOUT_S = 10


def keys_of(role: str) -> tuple[str, str]:
    """The keys in a manifest's `sources` of a user's file, and of the files beside it that it uses."""
    return role, f"a file used by {role}"


def _sources(selection: Selection) -> dict[str, str]:
    """Checksums every kernel source and every file of the user's. Those go by their roles, so that they can move."""
    found = {}
    for path in sorted(KERNELS.rglob("*")):
        if path.suffix in KERNEL_SUFFIXES:
            found[f"kernels/{path.relative_to(KERNELS)}"] = hashlib.sha256(path.read_bytes()).hexdigest()
    candidates = {f"candidate {candidate.name}": candidate.file for candidate in selection.candidates}
    for role, file in {**selection.roles, **candidates}.items():
        own, helpers = keys_of(role)
        found[own] = file.checksum
        if file.helpers:
            found[helpers] = file.helpers
    return found


def _commit(folder: Path) -> str | None:
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True, timeout=GIT_TIMEOUT_S)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()


def _commits() -> dict[str, str]:
    checkout = KERNELS.resolve().parent  # has no .git in an installed package, even inside another repository
    found = {"fuselab": _commit(checkout) if (checkout / ".git").exists() else None}
    found["working folder"] = _commit(Path.cwd())
    return {name: commit for name, commit in found.items() if commit}


def manifest(experiment: Experiment, machine: Machine, planned_rows: int) -> Manifest:
    """Makes the manifest of an experiment that starts now."""
    selection = experiment.selection
    formulas = {one.name: one.formula for one in selection.workloads if isinstance(one, BuiltInWorkload)}
    groups = {text: parse(text).key_or_group.partition(".")[0] for text in experiment.overrides}
    return Manifest(
        id=uuid.uuid4().hex,
        command=experiment.request.command,
        started=datetime.now(UTC),
        overrides=[text for text in experiment.overrides if groups[text] not in NOT_RECORDED],
        config=experiment.config.model_dump(mode="json", exclude=NOT_RECORDED) | {"probes": list(experiment.probes)},
        machine=machine,
        workloads={one.name: formulas.get(one.name, "") for one in selection.workloads},
        workload_paths={one.name: one.file.path for one in selection.workloads if one.name not in formulas},
        variants={variant.name: declaration(variant, machine.back_end) for variant in selection.variants},
        planned_rows=planned_rows,
        files=selection.files,
        models=selection.models,
        bench=selection.bench,
        sources=_sources(selection),
        git=_commits(),
        gaps=confinement.gaps(experiment),
    )


class ChangedCondition(NamedTuple):
    """A setting, a version or a fact of the machine in which two sweeps differ."""

    name: str
    was: object
    now: object

    def __str__(self) -> str:
        return f"{self.name} was {self.was} and is {self.now}"


class ChangedSource(NamedTuple):
    """A file that two sweeps both have, with different contents."""

    key: str  # in the manifests' `sources`

    @property
    def is_users(self) -> bool:
        return not self.key.startswith("kernels/")

    def __str__(self) -> str:
        return f"the source of {self.key} has changed"


def _conditions(made: Manifest) -> dict[str, object]:
    """All that can make one row differ between two sweeps, by name, but for the sources."""
    machine = made.machine
    return {
        "command": made.command,
        **({"benchmark": made.bench.benchmark} if made.bench else {}),
        "device": machine.name,
        **({"threads": machine.threads} if machine.back_end == "cpu" else {"processor": machine.processor}),
        **{key: made.config.get(key) for key in ("seed", "precision", "mode", "mapping", "timing")},
        "call": "a training step" if made.config.get("backward") is True else "a forward pass",
        **machine.versions,
        **{f"commit of {name}": commit for name, commit in made.git.items()},
    }


def changed_conditions(old: Manifest, new: Manifest) -> list[ChangedCondition]:
    """Lists the conditions that differ, including those that only one of the two has."""
    was = _conditions(old)
    now = _conditions(new)
    names = [name for name in was | now if was.get(name) != now.get(name)]
    return [ChangedCondition(name, was.get(name, "missing"), now.get(name, "missing")) for name in names]


def changed_sources(old: Manifest, new: Manifest) -> list[ChangedSource]:
    """Lists the files that differ. One that only one of the two has is no difference."""
    return [ChangedSource(key) for key, checksum in old.sources.items() if new.sources.get(key, checksum) != checksum]


def differences(old: Manifest, new: Manifest) -> list[str]:
    """Words all that differs between two sweeps and can make a row differ."""
    return [str(change) for change in (*changed_conditions(old, new), *changed_sources(old, new))]
