"""posix_spawn for plain jobs, since `subprocess` costs each keeper over 0.3 MiB more.

It is called through ctypes because `os.posix_spawn` cannot name glibc's two own signals, which the
command would then start with ignored.
"""

import ctypes
import os
import sys
from array import array
from functools import cache

Streams = tuple[int, int, int]  # The descriptors that become a command's 0, 1 and 2.

_SET_GROUP, _SET_DEFAULTS, _SET_MASK = 0x02, 0x04, 0x08
_SIGSET_SIZE = 128
_Opaque = ctypes.c_char * 1024  # Room for any of the C library's structures.
# CPython keeps the content of a bytes object, and a NUL after it, this far behind its `id`.
_CONTENT = bytes.__basicsize__ - 1
_NULL = array("L", [0]).tobytes()

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def _make_attributes() -> ctypes.Array[ctypes.c_char]:
    attributes = _Opaque()
    if _libc:
        # Looked up here, so that all keepers share the result.
        for name in ("", "_file_actions_init", "_file_actions_adddup2"):
            getattr(_libc, f"posix_spawn{name}")
        _libc.posix_spawnattr_init(attributes)
        _libc.posix_spawnattr_setsigdefault(attributes, b"\xff" * _SIGSET_SIZE)
        _libc.posix_spawnattr_setflags(attributes, _SET_GROUP | _SET_DEFAULTS | _SET_MASK)
    return attributes


_attributes = _make_attributes()
_pid = ctypes.c_int()
_pid_pointer = ctypes.byref(_pid)


class Environment:
    """The variables that most of a keeper's jobs share, kept ready for `exec`."""

    def __init__(self, base: dict[bytes, bytes]) -> None:
        self.base = base
        self._entries = list(map(b"=".join, base.items()))
        self._pointers = _point_at(self._entries)

    def pointers(self, extra: dict[bytes, bytes]) -> bytes:
        """To the shared variables and these. They are valid until the next call."""
        can_share = self.base.keys().isdisjoint(extra)
        self._extra = list(map(b"=".join, (extra if can_share else self.base | extra).items()))
        return (self._pointers if can_share else b"") + _point_at(self._extra) + _NULL


def quick_spawn(
    argv: list[bytes], environment: Environment, extra: dict[bytes, bytes], streams: Streams
) -> int | None:
    """None leaves the start, and naming its fault, to `subprocess`."""
    program = _find(argv[0], extra.get(b"PATH", environment.base.get(b"PATH")))
    if not (_libc and program and (actions := _redirections(streams))):
        return None
    arguments, variables = _point_at(argv) + _NULL, environment.pointers(extra)
    failed = _libc.posix_spawn(_pid_pointer, program, actions, _attributes, arguments, variables)
    return None if failed else _pid.value


@cache  # A keeper's jobs get the same few descriptors again and again.
def _redirections(streams: Streams) -> ctypes.Array[ctypes.c_char] | None:
    """The keeper's other descriptors close at the exec."""
    assert _libc
    _libc.posix_spawn_file_actions_init(actions := _Opaque())
    for target, source in enumerate(streams):
        if source != target and _libc.posix_spawn_file_actions_adddup2(actions, source, target):
            return None
    return actions


def _find(name: bytes, folders: bytes | None) -> bytes | None:
    if b"/" in name:
        return name
    for folder in folders.split(b":") if folders else ():
        if os.access(path := (folder or b".") + b"/" + name, os.F_OK):
            return path
    return None


def _point_at(words: list[bytes]) -> bytes:
    """A C array of pointers, built several times as fast as by ctypes. Keep the words alive."""
    return array("L", [id(word) + _CONTENT for word in words]).tobytes()
