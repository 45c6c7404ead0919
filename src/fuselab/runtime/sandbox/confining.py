"""Has the kernel hold this process, and all that it starts, to its rights. Nothing can undo that.

Landlock guards files and other processes. A seccomp filter refuses what Landlock does not see: UDP, local servers,
a file's mode, and another process's limits.
"""

import ctypes
import errno
import fcntl
import os
import resource
import socket
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from py_landlock import AccessFs, Landlock, LandlockError, get_abi_version

from fuselab.runtime.sandbox.rights import Rights

TRUNCATES_FROM, SIGNALS_FROM = 3, 6  # the versions of Landlock that first guard these
SPECULATION_FROM = 4  # the level of seccomp that lets a filter leave speculative execution alone
READ_FILE = AccessFs.READ_FILE | AccessFs.EXECUTE
WRITE_FILE = AccessFs.WRITE_FILE | AccessFs.TRUNCATE
USE_DEVICE = AccessFs.READ_FILE | WRITE_FILE | AccessFs.IOCTL_DEV
USE_FOLDER = AccessFs(sum(AccessFs) & ~(AccessFs.MAKE_CHAR | AccessFs.MAKE_BLOCK | AccessFs.IOCTL_DEV))

REFUSED = {
    errno.EPERM: (
        "ptrace", "process_vm_readv", "process_vm_writev", "pidfd_getfd", "io_uring_setup", "bpf", "perf_event_open",
        "keyctl", "add_key", "request_key", "unshare", "setns", "mq_open", "mq_unlink",
        "shmget", "shmat", "shmctl", "msgget", "msgsnd", "msgrcv", "msgctl", "semget", "semop", "semtimedop", "semctl",
    ),
    errno.EACCES: ("truncate",),
    errno.ECONNREFUSED: ("connect",),
    errno.EOPNOTSUPP: ("fallocate",),  # it would fill a disk before anyone could look
    # These succeed and do nothing, since compilers make them too. So all stays in one process group, which is paused
    # and killed as one, and no file's owner, mode or time changes.
    0: (
        "setsid", "setpgid", "ioprio_set", "chmod", "fchmod", "fchmodat", "fchmodat2", "chown", "fchown", "lchown",
        "fchownat", "utime", "utimes", "futimesat", "setxattr", "lsetxattr", "fsetxattr", "setxattrat",
        "removexattr", "lremovexattr", "fremovexattr", "removexattrat",
    ),
}  # fmt: skip
SCHEDULING = ("sched_setaffinity", "sched_setscheduler", "sched_setparam", "sched_setattr")  # they take a process id
SIGNALLING = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")  # and so do these
NUMBERS = {"fchmodat2": 452, "setxattrat": 463, "removexattrat": 466}  # which an older libseccomp does not know
SOCKET_TYPE_BITS, INT_BITS = 0xF, 0xFFFFFFFF
F_SETOWN_EX = 15
CAPABILITY_VERSION, CAP_DAC_OVERRIDE = 0x20080522, 1  # as in capset(2)


def _landlock_version() -> int:
    """The version of the kernel's Landlock, or 0 if it has none."""
    try:
        return get_abi_version()
    except (LandlockError, OSError):
        return 0


def _seccomp() -> ModuleType | None:
    """The binding of libseccomp, if that library is installed."""
    try:
        import pyseccomp
    except RuntimeError:
        return None
    return pyseccomp


def gaps() -> list[str]:
    """Says what this machine cannot keep a candidate from. Each is a sentence."""
    version = _landlock_version()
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
    if not _seccomp():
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


def _restrict_files(rights: Rights, threads: str) -> None:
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


def _restrict_calls(seccomp: ModuleType) -> None:
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    rules.set_attr(seccomp.Attr.CTL_TSYNC, 1)  # for every thread
    if seccomp.get_api() >= SPECULATION_FROM:  # some kernels would turn on a mitigation that slows the timing
        rules.set_attr(seccomp.Attr.CTL_SSB, 1)

    def refuse(error: int, call: str, *conditions: object) -> None:
        rules.add_rule(seccomp.ERRNO(error), NUMBERS.get(call, call), *conditions)

    for error, calls in REFUSED.items():
        for call in calls:
            refuse(error, call)
    for call in ("socket", "socketpair"):  # CUDA needs a local socket to listen on. A datagram needs no connection
        refuse(errno.ENETDOWN, call, seccomp.Arg(0, seccomp.NE, socket.AF_UNIX))
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
            refuse(errno.ENETDOWN, call, seccomp.Arg(1, seccomp.MASKED_EQ, SOCKET_TYPE_BITS, kind))
    # Asked to set a path's time to now, it must fail: `Path.touch` would take success to mean that the file exists.
    path, times = 1, 2
    refuse(errno.EPERM, "utimensat", seccomp.Arg(path, seccomp.NE, 0), seccomp.Arg(times, seccomp.EQ, 0))
    refuse(0, "utimensat", seccomp.Arg(path, seccomp.NE, 0), seccomp.Arg(times, seccomp.NE, 0))
    refuse(0, "utimensat", seccomp.Arg(path, seccomp.EQ, 0))
    for call in SCHEDULING:
        refuse(0, call, seccomp.Arg(0, seccomp.NE, 0))
    for place in (0, 1):
        refuse(0, "setpriority", seccomp.Arg(place, seccomp.NE, 0))
    refuse(errno.EPERM, "prlimit64", seccomp.Arg(0, seccomp.NE, 0))
    if _landlock_version() < SIGNALS_FROM:  # a filter cannot tell its children from strangers, so it refuses both
        for call in SIGNALLING:
            refuse(errno.EPERM, call, seccomp.Arg(0, seccomp.NE, os.getpid()))
        refuse(errno.EPERM, "pidfd_send_signal")
        for command in (fcntl.F_SETOWN, F_SETOWN_EX):
            refuse(errno.EPERM, "fcntl", seccomp.Arg(1, seccomp.MASKED_EQ, INT_BITS, command))
    rules.load()


def _restrict_all_but_calls(rights: Rights, threads: str) -> None:
    """CUDA does not start unless it can name its threads, by writing beneath `threads`."""
    Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, Linux ends this process first
    resource.setrlimit(resource.RLIMIT_FSIZE, (rights.most_file_bytes, rights.most_file_bytes))
    _drop_capabilities()
    if _landlock_version():
        _restrict_files(rights, threads)


def confine(rights: Rights) -> None:
    """Confines this process, within any bounds that it has. A thread that it has already keeps its rights on files."""
    seccomp = _seccomp()
    _restrict_all_but_calls(rights, "/proc/self/task")
    if seccomp:
        _restrict_calls(seccomp)


def confine_for_a_tool(rights: Rights) -> None:
    """Confines a process that runs no candidate, but starts a debugging tool, whose program then calls `confine`.

    The tool needs all of /proc, and a connection to that program.
    """
    _restrict_all_but_calls(replace(rights, readable=(*rights.readable, "/proc")), "/proc")
