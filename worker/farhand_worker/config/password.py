"""Keeps the worker's Redis password from its jobs, which may have the same user."""

import ctypes
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from farhand_protocol.environment import own_environment
from farhand_worker.config.logs import log

_PR_SET_DUMPABLE = 4
# A job can learn these anyway, and needs them even if the password is the same word.
_PUBLIC = {"USER", "LOGNAME", "HOSTNAME"}
# In a URL: after the user's name, or as an option such as `password` or `sentinel_password`.
_PASSWORD = re.compile(r"://[^:/?#]*:([^/?#]+)@|[?&]\w*password=([^&#]+)")


def hide_password(url: str) -> None:
    """Call before the worker starts a keeper or takes a job."""
    own_environment()  # Its first call reads /proc/self/environ, which is about to be closed.
    if sys.platform == "linux":
        # Only root may then read this process's memory, variables or descriptors, or trace it.
        # Its children start other programs, which undoes this and gives them fresh memory.
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, *map(ctypes.c_ulong, (0, 0, 0, 0)))
        _mask_arguments()
    os.environ.pop("FARHAND_URL", None)
    if not (passwords := _passwords_in(url)):
        return
    # As a word of its own, as in `--requirepass PASSWORD`, and not as a part of a path or a name.
    word = re.compile(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, passwords))})(?![\w./-])")
    # A deployment often builds the URL from another variable, such as REDIS_PASSWORD.
    for name, value in list(os.environ.items()):
        if name not in _PUBLIC and (word.search(value) or passwords & _passwords_in(value)):
            del os.environ[name]
            log.info("jobs do not get the variable %s, which holds Redis's password", name)


def _passwords_in(text: str) -> set[str]:
    written = {login or option for login, option in _PASSWORD.findall(text)}
    return written | set(map(unquote, written))


def _mask_arguments() -> None:
    """Everyone can read a command line, but the kernel takes it from the process's own memory.

    setproctitle will not do: it fails in silence if Python has set the first variable, LC_CTYPE.
    """
    with suppress(OSError, ValueError):
        fields = Path("/proc/self/stat").read_bytes().rpartition(b") ")[2].split()
        start, end = map(int, fields[45:47])  # arg_start and arg_end: see proc_pid_stat(5).
        for argument in ctypes.string_at(start, end - start).split(b"\0") if start else ():
            if _PASSWORD.search(os.fsdecode(argument)):
                scheme = argument.partition(b"://")[0]
                masked = (scheme + b"://").ljust(len(argument), b"*")
                ctypes.memmove(start, masked, len(argument))
            start += len(argument) + 1
