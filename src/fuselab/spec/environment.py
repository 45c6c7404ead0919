"""The settings that come from the environment, and not from an override."""

import os


def machine_is_busy() -> bool:
    """True if the user knows that other programs run, and wants no timing made again or marked for it."""
    return bool(os.environ.get("FUSELAB_BUSY_MACHINE"))
