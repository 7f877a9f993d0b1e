"""The surroundings that this process would hand to a child."""

import fcntl
import os
import re
import sys
import termios
from contextlib import suppress
from functools import cache
from pathlib import Path

from farhand_protocol.model.spec import from_bytes


def own_environment() -> dict[str, str]:
    variables = dict(os.environb)
    if variables.get(b"LC_CTYPE") == b"C.UTF-8" and _python_set_the_locale():
        del variables[b"LC_CTYPE"]
    return {from_bytes(name): from_bytes(value) for name, value in variables.items()}


@cache
def _python_set_the_locale() -> bool:
    # In the C locale Python adds LC_CTYPE for itself (PEP 538), which changes what tools print.
    with suppress(OSError):
        at_start = Path("/proc/self/environ").read_bytes().split(b"\0")
        return not any(entry.startswith(b"LC_CTYPE=") for entry in at_start)
    return False


def own_umask() -> int | None:
    # os.umask can only read by writing, which other threads would feel.
    with suppress(OSError):
        if found := re.search(rb"Umask:\s*(\d+)", Path("/proc/self/status").read_bytes()):
            return int(found[1], 8)
    return None


def unread_bytes(pipe: int) -> int:
    """How much a pipe holds, by its read end."""
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
