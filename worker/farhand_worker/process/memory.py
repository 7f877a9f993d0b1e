"""How much memory processes hold. Pages of files are left out, since the kernel can drop those."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from farhand_protocol.model.units import KIB


class Held(NamedTuple):
    private: int = 0
    shared: int = 0  # Anonymous shared mappings, and mapped files of /dev/shm.


def held_by(pids: Iterable[int], limit: int) -> dict[int, Held]:
    """It is exact only where the sum is over `limit`. It reads /proc, and so may hang."""
    sizes = {pid: _read(f"/proc/{pid}/status", "RssAnon", "RssShmem") or Held() for pid in pids}
    if sum(map(sum, sizes.values())) > limit and len(sizes) > 1:
        # Forks share pages. Counting each once costs too much to do every time.
        for pid in sizes:
            exact = _read(f"/proc/{pid}/smaps_rollup", "Pss_Anon", "Pss_Shmem")
            sizes[pid] = sizes[pid] if exact is None else exact
    return sizes


def _read(path: str, *fields: str) -> Held | None:
    """None if the file is closed to us."""
    text = b""
    with suppress(FileNotFoundError, ProcessLookupError):
        try:
            text = Path(path).read_bytes()
        except PermissionError:
            return None
    found = (re.search(rb"\n%b:\s+([0-9]+)" % name.encode(), text) for name in fields)
    return Held(*(int(each[1]) * KIB if each else 0 for each in found))
