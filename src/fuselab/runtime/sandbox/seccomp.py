"""Refuses the system calls that Landlock does not see: UDP, local servers, a file's mode, another process's limits."""

import errno
import fcntl
import os
import socket

import pyseccomp as seccomp

SPECULATION_FROM = 4  # the level of seccomp that lets a filter leave speculative execution alone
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


def restrict(*, signals_too: bool) -> None:
    """Restricts every thread of this process, and all that it starts."""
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
    if signals_too:  # a filter cannot tell its children from strangers, so it refuses both
        for call in SIGNALLING:
            refuse(errno.EPERM, call, seccomp.Arg(0, seccomp.NE, os.getpid()))
        refuse(errno.EPERM, "pidfd_send_signal")
        for command in (fcntl.F_SETOWN, F_SETOWN_EX):
            refuse(errno.EPERM, "fcntl", seccomp.Arg(1, seccomp.MASKED_EQ, INT_BITS, command))
    rules.load()
