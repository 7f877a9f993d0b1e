"""What a client and a worker tell each other while they sync a workspace, in that order."""

import os
import re
import struct
from typing import NamedTuple

from msgspec import Struct

from farhand_protocol.model.errors import InvalidInput

DEFAULT_DEPTH = 50
ALL_COMMITS = 2**31 - 1  # As git spells it.

_STAMP = struct.Struct(">QqqI")
_SECOND = 10**9
_TICK = _SECOND // 50


class Stamp(NamedTuple):
    """What a file looks like from outside. While it stays the same, so does the content."""

    size: int
    mtime: int  # In nanoseconds.
    ctime: int  # 0 if the file is so fresh that another write might leave its times as they are.
    mode: int


def pack_stamp(found: os.stat_result, now: int) -> bytes:
    ctime = found.st_ctime_ns
    resolution = _TICK if ctime % _SECOND else 2 * _SECOND
    ctime = ctime if abs(now - ctime) > resolution else 0
    mtime = max(-(2**63), min(found.st_mtime_ns, 2**63 - 1))
    return _STAMP.pack(found.st_size, mtime, ctime, found.st_mode)


def unpack_stamp(stamp: bytes) -> Stamp:
    return Stamp(*_STAMP.unpack(stamp))


def is_reliable(stamp: bytes) -> bool:
    return stamp[16:24] != bytes(8)


def is_inside(name: bytes) -> bool:
    """Whether it names something in the synced folder, other than git's own files."""
    return b"\0" not in name and {b"", b".", b"..", b".git"}.isdisjoint(name.split(b"/"))


def parse_git_depth(depth: object) -> int | None:
    if depth is None or depth == "all":
        return ALL_COMMITS if depth else None
    if isinstance(depth, int | str) and re.fullmatch(r"[0-9]{1,18}", str(depth)):
        return min(int(depth), ALL_COMMITS)
    raise InvalidInput(f"git depth (--git-depth) must be 0 or more, or all, not {depth!r:.60}")


class Origin(Struct, frozen=True):
    """Tells the folder that was synced, and its repository, from others."""

    folder: str = ""  # A digest of its path.
    remotes: list[str] = []  # Digests of the repository's URLs.
    commits: list[str] = []  # Another clone is likely to have one of these.


class Remembered(Struct, frozen=True):
    """What the earlier syncs left. The worker opens the conversation with it."""

    origin: Origin = Origin()
    include: list[bytes] = []
    exclude: list[bytes] = []


class Repository(Struct, frozen=True):
    """The caller's. Objects are named by their ids, and refs in full."""

    head: str | None  # None before the first commit.
    branch: bytes | None = None  # None while HEAD is detached.
    prefix: bytes = b""  # The synced folder inside it, with a final slash.
    object_format: str = "sha1"
    tags: dict[bytes, tuple[str, str]] = {}  # The tag's own object, and what it leads to.
    settings: dict[str, bytes] = {}
    others: dict[bytes, str] = {}  # The default branch and the upstream, local and remote.
    aliases: dict[bytes, bytes] = {}  # Symbolic refs that lead to those, such as origin/HEAD.
    upstream: bytes | None = None
    ignored: bytes = b""  # The ignore rules that are in no file of the synced folder.
    attributes: bytes = b""  # Its `info/attributes`.
    global_attributes: bytes = b""
    filtered: dict[bytes, str] = {}  # For each tracked file that has a filter, its name.
    unwatched: list[bytes] = []  # Files on disk whose changes git is told to overlook.


class Offer(Struct, frozen=True):
    files: dict[bytes, bytes]  # Their stamps. Links count as files.
    folders: dict[bytes, int]  # Their modes.
    repository: Repository | None = None
    git_depth: int | None = None  # None for the same as last time.
    origin: Origin = Origin()
    include: list[bytes] = []  # These two are to be remembered.
    exclude: list[bytes] = []


class History(Struct, frozen=True):
    """Asks for the commits that a checkout lacks."""

    depth: int
    tips: list[str] = []  # It has these, and their ancestors as far as `shallow`.
    shallow: list[str] = []
    lacking: list[str] = []  # Objects of those commits that it was never sent.
    tags: list[bytes] = []  # The caller's tags whose own objects it lacks.


class Request(Struct, frozen=True):
    """Unless it is empty, an `Answer`, the files and the history follow it.

    The worker ends the conversation with its notices.
    """

    files: list[bytes] = []  # To be sent.
    missing: list[bytes] = []  # No longer offered.
    history: History | None = None
    is_first: bool = False  # Nothing has been synced yet.

    @property
    def is_empty(self) -> bool:
        return not (self.files or self.missing or self.history)


class Answer(Struct, frozen=True):
    deleted: list[bytes] = []  # Of the missing files. The others are only left out.
    waiting: str | None = None  # A job that has yet to start on the tree of an earlier sync.


class Commits(Struct, frozen=True):
    """Comes ahead of their pack."""

    shallow: list[str] = []  # Those whose parents may have been left out.
    left_out: list[bytes] = []  # Tracked files that are neither synced nor deleted.
    is_partial: bool = False  # The pack lacks the content of some files.
    stored: dict[bytes, str] = {}  # The blob that HEAD has for each filtered file.
    smudged: dict[bytes, bytes] = {}  # What that blob is on disk, for those that have been edited.
