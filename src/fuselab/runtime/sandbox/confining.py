"""Has the kernel hold this process, and all that it starts, to its rights. Nothing can undo that.

The bindings are imported only here, and late, so that a sweep needs neither.
"""

import ctypes
import importlib
import resource
from dataclasses import replace
from pathlib import Path

from fuselab.runtime.sandbox.rights import Rights

BINDINGS = {"py_landlock": "py-landlock", "pyseccomp": "pyseccomp"}  # with the names that they are installed by
TRUNCATES_FROM, SIGNALS_FROM = 3, 6  # the versions of Landlock that first guard these
CAPABILITY_VERSION, CAP_DAC_OVERRIDE = 0x20080522, 1  # as in capset(2)


def _has_libseccomp() -> bool:
    try:
        importlib.import_module("pyseccomp")
    except RuntimeError:
        return False
    return True


def gaps() -> list[str]:
    """Says what this machine cannot keep a candidate from. Each is a sentence."""
    from fuselab.runtime.sandbox import landlock

    version = landlock.version()
    found = []
    if not version:
        found.append(
            "This kernel has no Landlock, so candidates can read and write your files, the truths and the results, "
            "and read other processes' environments. It needs Linux 5.13, with landlock among its security modules."
        )
    elif version < TRUNCATES_FROM:
        found.append(
            "This kernel's Landlock is older than Linux 6.2's, so candidates can empty files that they can read."
        )
    if not _has_libseccomp():
        found.append(
            "libseccomp is not installed, so candidates can reach the network and local servers, change the modes of "
            "your files, and disturb other processes."
        )
    return found


def _drop_capabilities() -> None:
    """Leaves root no privilege but to ignore a file's mode, without which it could not read what it was given."""
    header = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0)
    sets = (ctypes.c_uint32 * 6)()  # the effective, permitted and inheritable sets, in two halves
    libc = ctypes.CDLL(None, use_errno=True)
    libc.capget(header, sets)
    kept = sets[1] & (1 << CAP_DAC_OVERRIDE)
    if libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept)):
        raise OSError(ctypes.get_errno(), "capset failed")


def _restrict_all_but_calls(rights: Rights, threads: str) -> None:
    from fuselab.runtime.sandbox import landlock

    Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, Linux ends this process first
    resource.setrlimit(resource.RLIMIT_FSIZE, (rights.most_file_bytes, rights.most_file_bytes))
    _drop_capabilities()
    if landlock.version():
        landlock.restrict(rights, threads)


def confine(rights: Rights) -> None:
    """Confines this process, within any bounds that it has. A thread that it has already keeps its rights on files."""
    has_libseccomp = _has_libseccomp()  # finding it runs a program
    _restrict_all_but_calls(rights, "/proc/self/task")
    if has_libseccomp:
        from fuselab.runtime.sandbox import landlock, seccomp

        seccomp.restrict(signals_too=landlock.version() < SIGNALS_FROM)


def confine_for_a_tool(rights: Rights) -> None:
    """Confines a process that runs no candidate, but starts a debugging tool, whose program then calls `confine`.

    The tool needs all of /proc, and a connection to that program.
    """
    _restrict_all_but_calls(replace(rights, readable=(*rights.readable, "/proc")), "/proc")
