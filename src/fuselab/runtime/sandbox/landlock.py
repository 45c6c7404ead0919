"""Holds this process to its rights on files, and keeps it from other processes, with Landlock."""

import os
from pathlib import Path

from py_landlock import AccessFs, Landlock, LandlockError, get_abi_version

from fuselab.runtime.sandbox.rights import Rights

READ_FILE = AccessFs.READ_FILE | AccessFs.EXECUTE
WRITE_FILE = AccessFs.WRITE_FILE | AccessFs.TRUNCATE
USE_DEVICE = AccessFs.READ_FILE | WRITE_FILE | AccessFs.IOCTL_DEV
USE_FOLDER = AccessFs(sum(AccessFs) & ~(AccessFs.MAKE_CHAR | AccessFs.MAKE_BLOCK | AccessFs.IOCTL_DEV))


def version() -> int:
    """The version of the kernel's Landlock, or 0 if it has none."""
    try:
        return get_abi_version()
    except (LandlockError, OSError):
        return 0


def restrict(rights: Rights, threads: str) -> None:
    """Restricts this thread, and all that it starts. CUDA must be able to name its threads, in `threads`."""
    rules = Landlock(strict=False)
    granted = [
        *((path, READ_FILE) for path in rights.readable),
        *((path, AccessFs.READ_DIR) for path in rights.listable),
        *((path, USE_DEVICE) for path in rights.devices),
        *((path, USE_FOLDER) for path in rights.writable),
        (threads, AccessFs.READ_FILE | WRITE_FILE),
    ]
    for path, access in granted:
        if not os.path.exists(path):  # noqa: PTH110  (it raises without permission)
            continue
        if path.startswith("/proc"):  # a rule is for an inode, and /proc makes another once it has forgotten one
            os.open(path, os.O_PATH)
        rules.add_path_rule(path, access=access | AccessFs.READ_DIR if Path(path).is_dir() else access)
    rules.apply()
