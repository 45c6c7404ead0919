"""Memory to share with a process that is not trusted."""

import fcntl
import os


def sealed_memory(size: int) -> int:
    """Makes memory that can be mapped by the descriptor that this returns. No process can take a page of it away."""
    descriptor = os.memfd_create("fuselab", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    return descriptor
