"""Linux's calls for namespaces, mounts and capabilities that Python lacks. Each raises OSError."""

import ctypes
import os
import struct

MOUNTS, CGROUPS, UTS, IPC = 0x20000, 0x2000000, 0x4000000, 0x8000000
USERS, PIDS, NETWORK = 0x10000000, 0x20000000, 0x40000000
# These bits mean the same to `mount` and to `mount_setattr`.
READ_ONLY, NO_SUID, NO_DEVICES, NO_EXEC = 1, 2, 4, 8
PR_SET_DUMPABLE, _PR_SET_NAME = 4, 15

_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442  # The same on every processor.
_AT_FDCWD, _OPEN_TREE_CLONE, _FROM_DESCRIPTOR, _RECURSIVE = -100, 1, 4, 0x8000
_DETACH, _NO_FOLLOW = 2, 8
_MS_REC, _MS_SLAVE = 1 << 14, 1 << 19
_CAPABILITY_VERSION = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)


def unshare(kinds: int) -> None:
    _check(_libc.unshare(kinds))


def setns(descriptor: int, kinds: int) -> None:
    _check(_libc.setns(descriptor, kinds))


def prctl(option: int, *values: int) -> None:
    _check(_libc.prctl(option, *map(ctypes.c_ulong, (*values, 0, 0, 0)[:4])))


def mount(kind: str, target: str, flags: int = 0, options: str = "") -> None:
    name = kind.encode()
    _check(_libc.mount(name, os.fsencode(target), name, ctypes.c_ulong(flags), options.encode()))


def stop_sharing_mounts() -> None:
    """In a new mount namespace. It still gets the machine's later mounts, but keeps its own."""
    _check(_libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_SLAVE), None))


def become_sole_user(uid: int, gid: int) -> None:
    """Enter a new user namespace, in which this process has these ids and every capability."""
    maps = {"uid_map": f"{uid} {os.geteuid()} 1", "gid_map": f"{gid} {os.getegid()} 1"}
    prctl(PR_SET_DUMPABLE, 1)  # Or its own files in /proc are closed to it.
    unshare(USERS)
    for name, text in {"setgroups": "deny", **maps}.items():
        write_setting(f"/proc/self/{name}", text)


def unmount(target: str) -> None:
    _check(_libc.umount2(os.fsencode(target), _DETACH | _NO_FOLLOW))


def change_mount(path: str, *, add: int = 0, clear: int = 0) -> None:
    change = struct.pack("4Q", add, clear, 0, 0)
    _call(_MOUNT_SETATTR, _AT_FDCWD, os.fsencode(path), 0, change, len(change))


def clone_mount(path: str) -> int:
    """A descriptor that `attach_mount` can bind in any mount namespace."""
    flags = _OPEN_TREE_CLONE | _RECURSIVE | os.O_CLOEXEC
    return _call(_OPEN_TREE, _AT_FDCWD, os.fsencode(path), flags)


def attach_mount(clone: int, target: str) -> None:
    _call(_MOVE_MOUNT, clone, b"", _AT_FDCWD, os.fsencode(target), _FROM_DESCRIPTOR)


def set_capabilities(mask: int, *, inheritable: bool) -> None:
    """Only the first 32 can be kept."""
    sets = (ctypes.c_uint32 * 6)(mask, mask, mask * inheritable)
    _check(_libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION), sets))


def write_setting(path: str, text: str) -> None:
    """To a file of /proc or of a cgroup, which takes a value only in one write."""
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, text.encode())
    finally:
        os.close(descriptor)


def _call(number: int, *arguments: int | bytes) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    return _check(_libc.syscall(ctypes.c_long(number), *words))


def _check(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


def rename_process(name: bytes) -> None:
    """Both its name and its command line, which must be longer than the new one."""
    with open("/proc/self/stat", "rb") as file:
        start, end = map(int, file.read().rpartition(b") ")[2].split()[45:47])  # arg_start, arg_end
    ctypes.memmove(start, name.ljust(end - start, b"\0"), end - start)
    prctl(_PR_SET_NAME, start)
