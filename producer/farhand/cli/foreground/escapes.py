"""The escape sequences in a terminal job's output that concern us. No I/O."""

import re

# Device attributes, cursor position, mode, colour and capability queries.
_QUERY = re.compile(
    rb"\x1b\[[>=]?0?c|\x1b\[\??[56]n|\x1b\[\??\d+\$p|\x1b\[>0?q|\x1b\[\?(?:u|\d+m)|\x1b\[1[489]t"
    rb"|\x1b\][\d;]+;\?(?:\x07|\x1b\\)|\x1bP[+$]q[^\x1b]*\x1b\\"
)
_SWITCH = re.compile(rb"\x1b\[\?([\d;]{1,40})([hl])")
_LONGEST_SWITCH = 44
# The modes that would trouble a shell, each with its usual setting: cursor keys, the cursor, the
# other screen, the mouse, focus reports and bracketed paste.
_USUAL = dict.fromkeys(b"1 47 1047 1049 1000 1002 1003 1004 1006 2004".split(), b"l") | {
    b"25": b"h"
}


def without_queries(output: bytes) -> bytes:
    """For a replay: the terminal would answer old questions, and the job take that for keys."""
    return _QUERY.sub(b"", output)


class ScreenModes:
    """Follows what a program switches on, to undo it if we leave while it still runs."""

    def __init__(self) -> None:
        self._unusual: set[bytes] = set()
        self._ending = b""

    def note(self, output: bytes) -> None:
        output = self._ending + output
        self._ending = output[-_LONGEST_SWITCH:]
        for modes, setting in _SWITCH.findall(output):
            for mode in modes.split(b";"):
                if _USUAL.get(mode, setting) == setting:
                    self._unusual.discard(mode)
                else:
                    self._unusual.add(mode)

    def undo(self) -> bytes:
        modes, self._unusual, self._ending = sorted(self._unusual), set(), b""
        return b"".join(b"\x1b[?" + mode + _USUAL[mode] for mode in modes)
