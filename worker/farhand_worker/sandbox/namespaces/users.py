"""The machine's ids that a sandbox's users have."""

import os
import pwd
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from farhand_protocol.model.errors import FarhandError

RANGE = 65536
# A root worker's range starts here. Neither useradd nor systemd hands out ids this high.
_OF_ROOT = 0x70000000


class Users(NamedTuple):
    """So many uids and gids, from these on. In the outer namespace they are the ones from 0 on."""

    uid: int
    gid: int
    size: int = 1

    @property
    def is_range(self) -> bool:
        return self.size > 1


class Extent(NamedTuple):
    """One line of a map."""

    inside: int
    outside: int
    size: int


def find_range() -> Users:
    """Raises FarhandError with the cure."""
    if os.geteuid() == 0:
        uid, gid = (min(_OF_ROOT, _own_ids(kind)[-1].stop - RANGE) for kind in ("uid", "gid"))
        if min(uid, gid) < RANGE:
            raise FarhandError(f"give the worker's container at least {2 * RANGE} uids and gids")
        return Users(uid, gid, RANGE)
    names = [str(os.geteuid())]
    with suppress(KeyError):
        names.append(pwd.getpwuid(os.geteuid()).pw_name)
    uids, gids = (_subordinate_ids(f"/etc/sub{kind}") for kind in ("uid", "gid"))
    own = [[ids for name, ids in it if name in names and len(ids) >= RANGE] for it in (uids, gids)]
    if not all(own):
        first = max([100_000, *(ids.stop for _, ids in uids + gids)])
        free = f"{first}-{first + RANGE - 1}"
        raise FarhandError(
            f"/etc/subuid or /etc/subgid has no {RANGE} ids for its user; "
            f"run `sudo usermod --add-subuids {free} --add-subgids {free} {names[-1]}`"
        )
    return Users(own[0][0].start, own[1][0].start, RANGE)


def outer_map(kind: str, first: int, count: int) -> list[Extent]:
    """The sandbox's ids, and after them all that the worker may act as. `kind` is uid or gid."""
    own = os.geteuid() if kind == "uid" else os.getegid()
    extents = [Extent(0, first, count)]
    for ids in _own_ids(kind) if os.geteuid() == 0 else [range(own, own + 1)]:
        below, above = (
            range(ids.start, min(ids.stop, first)),
            range(max(ids.start, first + count), ids.stop),
        )
        for part in filter(None, (below, above)):
            extents.append(Extent(extents[-1].inside + extents[-1].size, part.start, len(part)))
    return extents


def format_map(extents: list[Extent]) -> str:
    return "".join("{} {} {}\n".format(*each) for each in extents)


def _own_ids(kind: str) -> list[range]:
    """Those that exist where the worker runs, which may be in a container."""
    lines = (
        map(int, each.split()) for each in Path(f"/proc/self/{kind}_map").read_text().splitlines()
    )
    return [range(start, start + count) for start, _, count in sorted(map(tuple, lines))]


def _subordinate_ids(path: str) -> list[tuple[str, range]]:
    found = []
    with suppress(FileNotFoundError):
        for line in Path(path).read_text(errors="replace").splitlines():
            with suppress(ValueError):
                name, first, count = line.split(":")
                found.append((name, range(int(first), int(first) + int(count))))
    return found
