"""Takes a process into a sandbox that bubblewrap holds open, with only a job's privileges there."""

import ctypes
import errno
import os
import resource
from itertools import count
from typing import NamedTuple

from farhand_worker.keeper import syscalls
from farhand_worker.keeper.channel import User
from farhand_worker.keeper.keyrings import NO_KEYRINGS
from farhand_worker.keeper.syscalls import CGROUPS, IPC, MOUNTS, NETWORK, PIDS, USERS, UTS, prctl

# With threads. Linux counts them for each user namespace, and so for each sandbox.
MOST_PROCESSES = 4096

# Docker's, without NET_RAW: CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP,
# NET_BIND_SERVICE, SYS_CHROOT, MKNOD, AUDIT_WRITE and SETFCAP.
_OF_ROOT = 0, 1, 3, 4, 5, 6, 7, 8, 10, 18, 27, 29, 31
_PR_SET_SECCOMP, _PR_CAPBSET_DROP, _PR_SET_SECUREBITS = 22, 24, 28
_PR_SET_NO_NEW_PRIVS, _PR_CAP_AMBIENT = 38, 47
_SECCOMP_MODE_FILTER, _AMBIENT_RAISE, _NO_SETUID_FIXUP = 2, 2, 4


class Entrance(NamedTuple):
    holder: int  # The pid of its first process, as seen from outside.
    namespace: int  # The inode of its user namespace, in case that pid has gone to another.
    has_own_network: bool
    has_root: bool  # It has a range of users, and root has Docker's capabilities.
    user: User  # As seen from inside. Without `has_root`, its groups are as seen from outside.
    cgroups: list[str]  # The files that a process writes to join them.
    largest_file: int | None
    keeps_root: bool = False  # It has those capabilities as any user. That is for Farhand's tools.


def enter(entrance: Entrance) -> None:
    """The process must have one thread. Only its later children get the sandbox's pids.

    The worker's Python is out of sight afterwards, so nothing more can be imported.
    """
    uid, gid, groups = entrance.user
    if os.geteuid() == 0 and not entrance.has_root:
        os.setgroups(groups)
    holder = os.pidfd_open(entrance.holder)
    try:
        if os.stat(f"/proc/{entrance.holder}/ns/user").st_ino != entrance.namespace:
            raise ProcessLookupError(errno.ESRCH, "its sandbox has closed")
        _join_cgroups(entrance.cgroups)
        network = NETWORK * entrance.has_own_network
        syscalls.setns(holder, USERS | MOUNTS | PIDS | IPC | UTS | CGROUPS | network)
    finally:
        os.close(holder)
    # Now, since it takes CAP_SYS_ADMIN unless set-uid programs are disabled.
    prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(NO_KEYRINGS))
    allowed = _OF_ROOT if entrance.has_root else ()
    _limit_capabilities(allowed)
    keeps = entrance.has_root and entrance.keeps_root
    if entrance.has_root:
        os.umask(0o022)  # As in Docker. The worker's own might keep the other users out.
        os.setgroups(groups)
        prctl(_PR_SET_SECUREBITS, _NO_SETUID_FIXUP * keeps)
    else:
        prctl(_PR_SET_NO_NEW_PRIVS, 1)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    kept = allowed if keeps or uid == 0 else ()
    syscalls.set_capabilities(sum(1 << each for each in kept), inheritable=keeps)
    for capability in kept if keeps else ():
        prctl(_PR_CAP_AMBIENT, _AMBIENT_RAISE, capability)
    # A job may have the same user, and must not reach this process's memory or descriptors.
    prctl(syscalls.PR_SET_DUMPABLE, 0)
    lower_limit(resource.RLIMIT_NPROC, MOST_PROCESSES)
    if entrance.largest_file:
        lower_limit(resource.RLIMIT_FSIZE, entrance.largest_file)


def become_overseer(namespace: int, cgroups: list[str]) -> None:
    """Become root in an outer user namespace: see sandbox/namespaces/outer.py."""
    _join_cgroups(cgroups)
    syscalls.setns(namespace, USERS)
    os.close(namespace)
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)


def _join_cgroups(files: list[str]) -> None:
    for path in files:
        syscalls.write_setting(path, "0")


def lower_limit(kind: int, most: int) -> None:
    _, allowed = resource.getrlimit(kind)
    most = most if allowed == resource.RLIM_INFINITY else min(allowed, most)
    resource.setrlimit(kind, (most, most))


def continue_in_child() -> int:
    """The parent exits. Returns the child's pid as the parent saw it."""
    reader, writer = os.pipe()
    if child := os.fork():
        os.write(writer, b"%d" % child)
        os._exit(0)
    os.close(writer)
    pid = int(os.read(reader, 32))
    os.close(reader)
    return pid


def _limit_capabilities(allowed: tuple[int, ...]) -> None:
    """No program that it runs can then gain another."""
    try:
        for capability in count():
            if capability not in allowed:
                prctl(_PR_CAPBSET_DROP, capability)
    except OSError as error:
        if error.errno != errno.EINVAL:  # That is the end of the list.
            raise
